//! The tables that name places in the code. They are read into each function's [`Metadata`], which moves
//! with that function, and are written from it again.

mod addresses;
mod exceptions;
mod frames;
mod packed;
mod stack_maps;
mod traps;
mod words;

use crate::Error;
use crate::engine::Engine;
use crate::file::{ADDRESS_MAP, EXCEPTIONS, FRAMES, STACK_MAPS, Sections, TRAPS};
use crate::info::Function;
use crate::release::Packing;
use crate::unwind::Unwind;
use codealign_core::Side;
pub(crate) use exceptions::GuardedCall;
use frames::{Breakpoint, Frames};
use std::ops::Range;

/// The position of code that came from no part of the Wasm.
pub(crate) const NO_POSITION: u32 = u32::MAX;

/// What the tables say of one function. Offsets are from its start, and each list is in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata {
    /// Each instruction that may trap, and the trap's code.
    pub traps: Vec<(u32, u8)>,
    /// The offset in the Wasm that the code came from, up to the next entry. The first is at 0, and no two
    /// neighbours say the same. Empty if the file has no address map.
    pub positions: Vec<(u32, u32)>,
    /// Each return address that has a stack map, and where that is in the section's pool.
    pub stack_maps: Vec<(u32, u32)>,
    pub guarded_calls: Vec<GuardedCall>,
    /// For guest debugging: each place at which the Wasm's state is known.
    pub program_points: Vec<(u32, Side)>,
    pub breakpoints: Vec<Breakpoint>,
    /// The end of each instruction that an unwind rule is about, in the order of the rules.
    pub unwind_points: Vec<u32>,
}

impl Metadata {
    /// Visits every offset but those of the positions, with the instruction that it belongs to. A stack map is at
    /// the end of a call, or at the start of one of `polls`, which are in order.
    pub fn for_each_offset(&mut self, polls: &[u32], mut visit: impl FnMut(&mut u32, Side)) {
        // No `..`: a new field must be thought about here.
        let Self {
            traps,
            positions: _,
            stack_maps,
            guarded_calls,
            program_points,
            breakpoints,
            unwind_points,
        } = self;
        traps.iter_mut().for_each(|(offset, _)| visit(offset, Side::Start));
        for (offset, _) in stack_maps {
            visit(
                offset,
                if polls.binary_search(offset).is_ok() { Side::Start } else { Side::End },
            );
        }
        for call in guarded_calls {
            visit(&mut call.return_address, Side::End);
            call.handlers.iter_mut().for_each(|handler| visit(&mut handler.offset, Side::Landing));
        }
        program_points.iter_mut().for_each(|(offset, side)| visit(offset, *side));
        breakpoints.iter_mut().for_each(|it| visit(&mut it.offset, Side::Start));
        unwind_points.iter_mut().for_each(|offset| visit(offset, Side::End));
    }

    /// Puts the lists back in order, after blocks have changed places. Code for debugging keeps its order.
    pub fn sort(&mut self) {
        self.traps.sort_by_key(|&(offset, _)| offset);
        self.stack_maps.sort_by_key(|&(return_address, _)| return_address);
        self.guarded_calls.sort_by_key(|call| call.return_address);
    }
}

/// A function in the output: where it lies, and its metadata.
pub(crate) type Placed<'a> = (Range<u32>, &'a Metadata);

/// What the tables hold besides the metadata of functions.
#[derive(Debug)]
pub(crate) struct Tables<'a> {
    packing: Packing,
    pub has_address_map: bool,
    /// The stack maps themselves.
    stack_map_pool: Option<&'a [u8]>,
    has_exceptions: bool,
    frames: Option<Frames<'a>>,
    pub unwind: Unwind<'a>,
}

impl<'a> Tables<'a> {
    pub fn read(
        sections: &Sections<'a>,
        engine: &Engine,
        functions: &[Function],
    ) -> Result<(Self, Vec<Metadata>), Error> {
        let mut metadata = vec![Metadata::default(); functions.len()];
        let mut owners = Owners { functions, metadata: &mut metadata, last: 0 };
        let damaged = |name| move || Error::damaged(format!("{name} does not describe its code"));
        let packing = engine.release.packing;

        traps::read(sections.require(TRAPS)?, packing, &mut owners).ok_or_else(damaged(TRAPS))?;
        if let Some(section) = sections.get(ADDRESS_MAP) {
            addresses::read(section, packing, &mut owners).ok_or_else(damaged(ADDRESS_MAP))?;
        }
        let mut stack_map_pool = None;
        if let Some(section) = sections.get(STACK_MAPS) {
            stack_map_pool =
                Some(stack_maps::read(section, &mut owners).ok_or_else(damaged(STACK_MAPS))?);
        }
        if let Some(section) = sections.get(EXCEPTIONS) {
            exceptions::read(section, &mut owners).ok_or_else(damaged(EXCEPTIONS))?;
        }
        let mut frames = None;
        if let Some(section) = sections.get(FRAMES) {
            frames = Some(Frames::read(section, engine, &mut owners).ok_or_else(damaged(FRAMES))?);
        }
        let unwind = Unwind::read(sections, engine.arch, functions, &mut metadata)?;
        let tables = Self {
            packing,
            has_address_map: sections.get(ADDRESS_MAP).is_some(),
            stack_map_pool,
            has_exceptions: sections.get(EXCEPTIONS).is_some(),
            frames,
            unwind,
        };
        Ok((tables, metadata))
    }

    /// The offsets from the stack pointer of the references in the stack map at `map`.
    pub fn references_in(&self, map: u32) -> impl Iterator<Item = u32> {
        stack_maps::references_in(self.stack_map_pool.unwrap_or_default(), map)
    }

    pub fn has_guest_debugging(&self) -> bool {
        self.frames.is_some()
    }

    /// The sections for `functions`, by name. The unwind rules will lie `unwind_base` bytes after the text's start.
    pub fn write(
        &self,
        functions: &[Placed],
        unwind_base: u32,
    ) -> Result<Vec<(&'static str, Vec<u8>)>, Error> {
        let mut sections = self.unwind.write(functions, unwind_base)?;
        sections.push((TRAPS, traps::write(functions, self.packing)));
        if self.has_address_map {
            sections.push((ADDRESS_MAP, addresses::write(functions, self.packing)));
        }
        if let Some(pool) = self.stack_map_pool {
            sections.push((STACK_MAPS, stack_maps::write(functions, pool)));
        }
        if self.has_exceptions {
            sections.push((EXCEPTIONS, exceptions::write(functions)));
        }
        if let Some(frames) = &self.frames {
            sections.push((FRAMES, frames.write(functions)?));
        }
        Ok(sections)
    }

    /// Whether the parts that belong to no function are the same in both.
    pub fn has_same_pools(&self, other: &Self) -> bool {
        self.stack_map_pool == other.stack_map_pool
            && self.has_exceptions == other.has_exceptions
            && self.frames.as_ref().map(Frames::without_places)
                == other.frames.as_ref().map(Frames::without_places)
    }
}

/// Finds the function that each entry of a table belongs to.
struct Owners<'a> {
    functions: &'a [Function],
    metadata: &'a mut [Metadata],
    /// The owner of the last entry, which mostly owns the next too.
    last: usize,
}

impl Owners<'_> {
    /// The metadata of the function that has the instruction at `side` of `offset`, and its offset there.
    #[inline]
    fn of(&mut self, offset: u32, side: Side) -> Option<(&mut Metadata, u32)> {
        let byte = offset.checked_sub((side == Side::End).into())?;
        if !self.functions.get(self.last)?.range.contains(&byte) {
            self.last = self.functions.partition_point(|it| it.range.end <= byte);
        }
        let function = self.functions.get(self.last).filter(|it| it.range.contains(&byte))?;
        Some((&mut self.metadata[self.last], offset - function.range.start))
    }
}
