//! Finds the functions of a linked file that no symbol or table covers.
//!
//! A function starts where something calls, or after the last. It ends once control cannot go on
//! and no branch leads further. Bytes are taken for one only if they all decode, end so, and
//! branch nowhere but into the file's code. The rest stay unknown.

use super::{Extent, skip_fill};
use crate::conventions::msvc_table_entries;
use codealign_core::Arch;
use codealign_core::arch::{Decoder, Flow, Role};
use rayon::prelude::*;
use std::ops::Range;

/// Where the tables leave out less than this share of a section, its calls are not worth reading.
const WORTH_FOLLOWING: usize = 1000;

/// A jump that goes further is taken to leave its function.
const TAIL_CALL: u32 = 4096;
/// Data hardly ever decodes for this many bytes.
const TOO_LONG_FOR_CHANCE: u32 = 256;

/// One section.
pub(crate) struct Search<'a> {
    pub arch: Arch,
    pub bytes: &'a [u8],
    /// The offsets from its start that the file's code lies within.
    pub code: Range<i64>,
    /// In a PE file, its address from the image's base.
    pub image_offset: Option<u32>,
}

impl Search<'_> {
    /// Adds to `extents` the functions between them. `exports` are starts and names, by offset.
    pub fn complete<'n>(&self, extents: &mut Vec<Extent<'n>>, exports: &[(u32, &'n [u8])]) {
        let mut decoder = Decoder::new(self.arch, self.bytes);
        let ends = [0].into_iter().chain(extents.iter().map(|it| it.range.end as u32));
        let starts =
            extents.iter().map(|it| it.range.start as u32).chain([self.bytes.len() as u32]);
        let holes: Vec<_> = ends
            .zip(starts)
            .map(|(end, start)| end..start)
            .filter(|hole| skip_fill(&mut decoder, hole.clone()) < hole.end)
            .collect();
        let mut entries: Vec<_> = exports.iter().map(|&(at, _)| at).collect();
        if holes.iter().map(|hole| hole.len()).sum::<usize>() > self.bytes.len() / WORTH_FOLLOWING {
            let known =
                extents.par_iter().map(|it| (it.range.start as u32..it.range.end as u32, true));
            let ranges = known.chain(holes.par_iter().map(|hole| (hole.clone(), false)));
            entries.par_extend(
                ranges.flat_map_iter(|(range, is_function)| self.callees(range, is_function)),
            );
        }
        entries.par_sort_unstable();
        entries.dedup();
        let found =
            holes.par_iter().flat_map_iter(|hole| self.functions_in(hole.clone(), &entries));
        extents.par_extend(found.map(|range| Extent {
            is_sized: false,
            ..Extent::unnamed(range.start as usize..range.end as usize)
        }));
        extents.sort_by_key(|extent| extent.range.start);
        self.join_tables(extents);
        for &(at, name) in exports {
            if let Ok(index) = extents.binary_search_by_key(&(at as usize), |it| it.range.start)
                && extents[index].name.is_empty()
            {
                extents[index].name = String::from_utf8_lossy(name);
            }
        }
    }

    /// The places that `range` calls or, if it is a function, leaves by a jump for.
    fn callees(&self, range: Range<u32>, is_function: bool) -> Vec<u32> {
        let mut decoder = Decoder::new(self.arch, self.bytes);
        let mut at = range.start;
        let mut callees = Vec::new();
        while at < range.end {
            if let Some(len) = decoder.skim(at) {
                at += len;
                continue;
            }
            let Some(inst) = decoder.decode(at) else { break };
            // Through memory, x86-64's operand is the address of a pointer.
            let operand = if inst.len <= 5 { inst.operand } else { None };
            let target = operand.and_then(|it| u32::try_from(i64::from(at) + it.distance).ok());
            at += inst.len;
            callees.extend(target.filter(|target| match inst.flow {
                Flow::Call => *target != at,
                Flow::Jump => is_function && !range.contains(target),
                _ => false,
            }));
        }
        callees
    }

    /// Each runs on over the fill after it, as a symbol with no size does.
    fn functions_in(&self, hole: Range<u32>, entries: &[u32]) -> Vec<Range<u32>> {
        let mut decoder = Decoder::new(self.arch, self.bytes);
        let mut at = hole.start;
        let mut found = Vec::new();
        while at < hole.end {
            let next = entries.partition_point(|&entry| entry <= at);
            let limit = entries.get(next).map_or(hole.end, |&entry| entry.min(hole.end));
            let start = if entries[..next].last() == Some(&at) {
                at
            } else {
                skip_fill(&mut decoder, at..limit)
            };
            at = match self.end_of_function(&mut decoder, start..limit) {
                Ok(end) => {
                    found.push(start..end);
                    end
                }
                Err(stop) => self.after_data(&mut decoder, stop..limit),
            };
        }
        found
    }

    /// The end of the function that `room` starts with; or where it turned out to be none.
    fn end_of_function(&self, decoder: &mut Decoder, room: Range<u32>) -> Result<u32, u32> {
        let mut at = room.start;
        let mut furthest = room.start;
        let mut literals = 0;
        let mut has_branched = false;
        let mut has_switch = false;
        let mut end = None;
        while at < room.end {
            let Some(inst) = decoder.decode(at).filter(|inst| inst.len <= room.end - at) else {
                break;
            };
            let target = inst.operand.map(|it| i64::from(at) + it.distance);
            let is_direct = matches!(inst.flow, Flow::Branch | Flow::Jump)
                || (inst.flow == Flow::Call && inst.len <= 5);
            let is_zero = self.bytes[at as usize..].starts_with(&[0, 0]);
            let is_data = if self.arch == Arch::X86_64 {
                is_zero
            } else {
                inst.flow == Flow::Trap && self.arch == Arch::Aarch64
            };
            if is_data || (is_direct && target.is_some_and(|it| !self.code.contains(&it))) {
                break;
            }
            let ahead = target.and_then(|it| u32::try_from(it).ok()).filter(|it| room.contains(it));
            match (inst.flow, ahead) {
                (Flow::Jump, Some(target)) if target > at + TAIL_CALL => {}
                (Flow::Branch | Flow::Jump, Some(target)) => furthest = furthest.max(target),
                (Flow::Next, Some(target)) if inst.role != Role::Address => {
                    literals = literals.max(target + 8)
                }
                _ => {}
            }
            has_branched |= inst.flow == Flow::Branch;
            has_switch |= has_branched && inst.flow == Flow::IndirectJump && target.is_none();
            at += inst.len;
            if !matches!(inst.flow, Flow::Next | Flow::Branch) {
                let next = skip_fill(decoder, at..room.end);
                let is_fenced =
                    next == room.end || self.bytes[at as usize..next as usize].ends_with(&[0xcc]);
                if let Some(table_end) = self.end_of_tables(room.start, next..room.end) {
                    return Ok(table_end);
                }
                if inst.flow == Flow::Call && !is_fenced {
                    continue;
                }
                if furthest < at && (next..next + 64).contains(&literals) {
                    return Ok(skip_fill(decoder, literals.min(room.end)..room.end));
                }
                // A switch's cases follow one another, where a function follows fill.
                let is_aligned = next > at && next.is_multiple_of(16);
                if furthest < at && (is_fenced || is_aligned || !has_switch) || next == room.end {
                    return Ok(next);
                }
                if furthest < at || at - room.start >= TOO_LONG_FOR_CHANCE {
                    end = Some(next);
                }
                at = next;
            }
        }
        end.ok_or(at)
    }

    /// The next place at which a function could start, after bytes that are none.
    fn after_data(&self, decoder: &mut Decoder, Range { start, end }: Range<u32>) -> u32 {
        if self.arch != Arch::X86_64 {
            return end;
        }
        let rest = &self.bytes[start as usize..end as usize];
        // A `ret` or an `int3`, and then fill up to a boundary.
        let mut starts = memchr::memchr2_iter(0xc3, 0xcc, rest).filter_map(|index| {
            let after = start + index as u32 + 1;
            let next = skip_fill(decoder, after..after.next_multiple_of(16).min(end));
            (next > after && next.is_multiple_of(16) && rest[index + 1] != 0).then_some(next)
        });
        starts.next().unwrap_or(end)
    }

    /// Where MSVC's jump tables end, if `rest` starts with one of the function at `start`. Their
    /// entries count from the image's base, and tables of bytes may follow, up to the fill.
    fn end_of_tables(&self, start: u32, rest: Range<u32>) -> Option<u32> {
        let tables = &self.bytes[rest.start as usize..rest.end as usize];
        let base = self.image_offset?;
        let words =
            msvc_table_entries(tables, base.wrapping_add(start)..base.wrapping_add(rest.start));
        if words == 0 {
            return None;
        }
        let len = 4 * words
            + memchr::memchr(0xcc, &tables[4 * words..]).unwrap_or(tables.len() - 4 * words);
        let end = rest.start + len as u32;
        Some(skip_fill(&mut Decoder::new(self.arch, self.bytes), end..rest.end))
    }

    /// Lengthens each function whose jump tables lie just past its stated end.
    fn join_tables(&self, extents: &mut [Extent]) {
        let mut decoder = Decoder::new(self.arch, self.bytes);
        if self.image_offset.is_some() {
            for index in 0..extents.len() {
                let limit =
                    extents.get(index + 1).map_or(self.bytes.len(), |next| next.range.start) as u32;
                let Extent { range, is_sized, .. } = &mut extents[index];
                let next = skip_fill(&mut decoder, range.end as u32..limit);
                if next < limit
                    && let Some(end) = self.end_of_tables(range.start as u32, next..limit)
                {
                    range.end = end as usize;
                    *is_sized = false;
                }
            }
        }
    }
}
