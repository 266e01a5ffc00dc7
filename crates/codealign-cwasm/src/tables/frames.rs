//! `.wasmtime.frames`, for guest debugging: the places at which the Wasm's state is known, and the calls that
//! a debugger patches over NOPs to set a breakpoint. Such code keeps its order, so the section keeps its shape.

use super::{Owners, Placed, words};
use crate::Error;
use crate::engine::Engine;
use crate::release::FramesLayout;
use codealign_core::Side;
use codealign_core::arch::{Decoder, Field, Flow};
use std::ops::Range;

/// NOPs that a debugger may replace by a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Breakpoint {
    pub offset: u32,
    /// Its place in the section's lists.
    index: usize,
    /// The bytes of the call in the section, their operand, and the function that they call.
    pub patch: Range<usize>,
    field: Field,
    callee: usize,
}

/// The section, and the bytes of each of its lists that name code.
#[derive(Debug)]
pub(super) struct Frames<'a> {
    section: &'a [u8],
    program_points: Range<usize>,
    breakpoints: Range<usize>,
    function_starts: Range<usize>,
    patches: Range<usize>,
}

impl<'a> Frames<'a> {
    pub fn read(section: &'a [u8], engine: &Engine, owners: &mut Owners) -> Option<Self> {
        let has = |part: FramesLayout| engine.release.frames >= part;
        let mut header = section;
        let mut count = |is_there: bool| {
            if is_there { words::take_one(&mut header).map(|it| it as usize) } else { Some(0) }
        };
        let descriptors = count(true)?;
        let points = count(true)?;
        let breakpoints = count(has(FramesLayout::Breakpoints))?;
        let functions = count(has(FramesLayout::FunctionStarts))?;
        let descriptor_pool = count(true)?;
        let point_pool = count(true)?;
        let patch_pool = count(has(FramesLayout::Breakpoints))?;

        let mut at = section.len() - header.len();
        let mut next = |len: usize| {
            at += len;
            at - len..at
        };
        next(12 * descriptors);
        let program_points = next(4 * points);
        next(4 * points);
        // Each breakpoint's module, in later releases, and its offset in the Wasm.
        next(4 * breakpoints * (1 + usize::from(has(FramesLayout::BreakpointModules))));
        let breakpoint_offsets = next(4 * breakpoints);
        let patch_ends = next(4 * breakpoints);
        let function_starts = next(4 * functions);
        next(descriptor_pool + 4 * point_pool);
        let patches = Some(next(patch_pool)).filter(|last| last.end == section.len())?;
        let frames = Self {
            section,
            program_points,
            breakpoints: breakpoint_offsets,
            function_starts,
            patches,
        };

        let starts = owners.functions.iter().map(|it| it.range.start);
        if has(FramesLayout::FunctionStarts)
            && !frames.words(&frames.function_starts).into_iter().eq(starts)
        {
            return None;
        }
        for point in Some(frames.words(&frames.program_points)).filter(|it| it.is_sorted())? {
            let side = if point & 1 == 1 { Side::Start } else { Side::End };
            let (metadata, offset) = owners.of(point >> 1, side)?;
            metadata.program_points.push((offset, side));
        }
        frames.read_breakpoints(&frames.words(&patch_ends), engine, owners)?;
        Some(frames)
    }

    fn words(&self, bytes: &Range<usize>) -> Vec<u32> {
        words::take(&mut &self.section[bytes.clone()], bytes.len() as u32 / 4).unwrap_or_default()
    }

    fn read_breakpoints(
        &self,
        patch_ends: &[u32],
        engine: &Engine,
        owners: &mut Owners,
    ) -> Option<()> {
        let mut start = self.patches.start;
        for (index, in_text) in self.words(&self.breakpoints).into_iter().enumerate() {
            let patch = start..self.patches.start + patch_ends[index] as usize;
            let call = Decoder::new(engine.arch, self.section.get(patch.clone())?).decode(0)?;
            if call.flow != Flow::Call || call.len as usize != patch.len() {
                return None;
            }
            let operand = call.operand?;
            let target = i64::from(in_text) + operand.distance;
            let callee =
                owners.functions.binary_search_by_key(&target, |it| it.range.start.into()).ok()?;
            let (metadata, offset) = owners.of(in_text, Side::Start)?;
            start = patch.end;
            metadata.breakpoints.push(Breakpoint {
                offset,
                index,
                patch,
                field: operand.field,
                callee,
            });
        }
        Some(())
    }

    pub fn write(&self, functions: &[Placed]) -> Result<Vec<u8>, Error> {
        let mut section = self.section.to_vec();
        let mut points = Vec::new();
        let mut starts = Vec::new();
        for (range, metadata) in functions {
            words::put(&mut starts, [range.start]);
            let encode = |&(offset, side): &(u32, Side)| {
                (range.start + offset) << 1 | u32::from(side == Side::Start)
            };
            words::put(&mut points, metadata.program_points.iter().map(encode));
            for breakpoint in &metadata.breakpoints {
                let at = range.start + breakpoint.offset;
                section[self.breakpoints.start + 4 * breakpoint.index..][..4]
                    .copy_from_slice(&at.to_le_bytes());
                let distance = i64::from(functions[breakpoint.callee].0.start) - i64::from(at);
                let patched =
                    breakpoint.field.patch(&mut section[breakpoint.patch.clone()], distance);
                patched.ok_or(Error::TooLarge("a breakpoint is out of reach of its trampoline"))?;
            }
        }
        section[self.program_points.clone()].copy_from_slice(&points);
        section[self.function_starts.clone()]
            .copy_from_slice(&starts[..self.function_starts.len()]);
        Ok(section)
    }

    /// The section with zeros for all that names code.
    pub fn without_places(&self) -> Vec<u8> {
        let mut section = self.section.to_vec();
        for part in [&self.program_points, &self.breakpoints, &self.function_starts, &self.patches]
        {
            section[part.clone()].fill(0);
        }
        section
    }
}
