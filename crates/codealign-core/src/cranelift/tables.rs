//! Proves the length of a jump table.
//!
//! Nothing marks a table's end, and the instruction after it may look like one more entry. But Cranelift
//! clamps each index to a constant, which gives the length. Register allocation may copy or spill both the
//! constant and the clamped index, so this follows them backwards from the dispatch.

use crate::arch::Dispatch;
use crate::arch::clamp::{Holder, Limit, MOST_STEPS, Step};
use crate::code::Code;
use std::ops::Range;

/// What the code ahead of a dispatch shows.
pub(super) struct Clamp {
    pub entries: u32,
    /// The first instruction that the proof rests on.
    pub start: u32,
}

impl Clamp {
    /// The bytes of the table at `start`, if it has any and they end by `limit`.
    pub fn table_at(&self, start: u32, limit: u32) -> Option<Range<u32>> {
        let end = start.checked_add(self.entries.checked_mul(4)?)?;
        (start < end && end <= limit).then_some(start..end)
    }
}

/// `earlier` has the offsets of the instructions that run before `dispatch`, the latest first.
pub(super) fn read_clamp(
    code: &Code,
    dispatch: Dispatch,
    earlier: impl Iterator<Item = u32>,
) -> Option<Clamp> {
    let read = |at: u32| Some((at, code.arch.read_step(&code.bytes[at as usize..])?));
    let mut steps = earlier.take(MOST_STEPS).map_while(read);
    let mut index = Holder::Register(dispatch.index);
    loop {
        match last_write(&mut steps, index)? {
            (_, Step::Copy { from, .. }) => index = from,
            (_, Step::ClampToLast { last, .. }) => {
                let (start, last) = constant_in(&mut steps, last)?;
                return Some(Clamp { entries: last.checked_add(1)?, start });
            }
            (_, Step::ClampToFirst { .. }) => break,
            _ => return None,
        }
    }
    // In this older shape the default is no entry, and only the comparison has the length.
    let (compared_at, limit) = steps.find_map(|(at, step)| match step {
        Step::Compare(limit) => Some((at, limit)),
        _ => None,
    })?;
    let (start, entries) = match limit {
        Limit::Immediate(entries) => (compared_at, entries),
        Limit::In(holder) => constant_in(&mut steps, holder)?,
    };
    Some(Clamp { entries, start })
}

fn last_write(steps: &mut impl Iterator<Item = (u32, Step)>, to: Holder) -> Option<(u32, Step)> {
    steps.find(|(_, step)| step.destination() == Some(to))
}

/// The constant that `holder` has after `steps`, and the offset of the first instruction that makes it.
fn constant_in(
    steps: &mut impl Iterator<Item = (u32, Step)>,
    mut holder: Holder,
) -> Option<(u32, u32)> {
    let mut known_mask = 0;
    let mut known_bits = 0;
    loop {
        match last_write(steps, holder)? {
            (_, Step::Copy { from, .. }) => holder = from,
            (_, Step::Insert { mask, bits, .. }) => {
                known_bits |= bits & !known_mask;
                known_mask |= mask;
            }
            (at, Step::Constant { value, .. }) => {
                return Some((at, value & !known_mask | known_bits));
            }
            _ => return None,
        }
    }
}
