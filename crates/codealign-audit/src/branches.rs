//! Points branches between functions at their new targets. Within one section the
//! assembler resolves them, and leaves no relocation.

use crate::Section;
use crate::extents::within;
use crate::relayout::Moved;
use crate::relayout::Relayout;
use anyhow::{Context, Result, ensure};
use codealign_core::Side;
use codealign_core::arch::{Decoder, word_at};

pub(super) fn mend(section: &Section, layout: &mut Relayout) -> Result<()> {
    let mut decoder = Decoder::new(section.arch, section.bytes);
    let mut bytes = std::mem::take(&mut layout.bytes);
    for unit in &layout.moved {
        let live = std::cell::LazyCell::new(|| section.live_words(unit));
        for at in unit.old.clone().step_by(4) {
            let Some(operand) = decoder.decode(at).and_then(|inst| inst.operand) else { continue };
            // A word that leaves the section with no relocation can only be data.
            let target = u32::try_from(i64::from(at) + operand.distance)
                .ok()
                .filter(|&target| u64::from(target) < section.size());
            let is_relocated =
                || !within(&section.relocations, at..at + 1, |&(offset, _)| offset).is_empty();
            let Some(target) =
                target.filter(|target| !unit.old.contains(target) && !is_relocated())
            else {
                continue;
            };
            let new_at = layout.map(at, Side::Start);
            let distance = i64::from(layout.map(target, Side::Start)) - i64::from(new_at);
            if distance == operand.distance {
                continue;
            }
            // In code that we do not understand, a word of data could look like a branch.
            let is_sure = unit.doubt.is_none()
                || section.is_call_of(at, target)
                || live[(at - unit.old.start) as usize / 4];
            ensure!(is_sure, "the word at {}+{at:#x} may be a branch or data", section.name);
            let patched = operand.field.patch(&mut bytes[new_at as usize..][..4], distance);
            patched.with_context(|| {
                format!("the branch at {}+{at:#x} would not reach its target", section.name)
            })?;
        }
    }
    layout.bytes = bytes;
    Ok(())
}

impl Section<'_> {
    /// Whether the word at `at` is a usual call or tail call of a function that starts at
    /// `offset`, or has just loaded its gp there. A small negative number would pass for any
    /// other branch.
    fn is_call_of(&self, at: u32, offset: u32) -> bool {
        const BSR_RA: u32 = 0x34 << 5 | 26;
        const BR: u32 = 0x30 << 5 | 31;
        if !word_at(self.bytes, at).is_some_and(|word| matches!(word >> 21, BSR_RA | BR)) {
            return false;
        }
        let candidates = within(&self.stretches, offset.saturating_sub(8)..offset + 1, |stretch| {
            stretch.extent.range.start as u32
        });
        candidates.iter().any(|stretch| {
            stretch.is_function && (offset - stretch.extent.range.start as u32).is_multiple_of(8)
        })
    }

    /// For each word of `unit`, whether control is seen to reach it from a function's entry.
    fn live_words(&self, unit: &Moved) -> Vec<bool> {
        let mut decoder = Decoder::new(self.arch, self.bytes);
        let mut live = vec![false; unit.old.len() / 4];
        let stretches = within(&self.stretches, unit.old.clone(), |stretch| stretch.range().start);
        for range in
            stretches.iter().filter(|stretch| stretch.is_function).map(|stretch| stretch.range())
        {
            let mut pending = vec![range.start];
            while let Some(at) = pending.pop() {
                let is_new = range.contains(&at)
                    && !std::mem::replace(&mut live[(at - unit.old.start) as usize / 4], true);
                if !is_new {
                    continue;
                }
                let Some(inst) = decoder.decode(at) else { continue };
                pending.extend(inst.flow.falls_through().then_some(at + 4));
                pending.extend(inst.operand.map(|it| at.wrapping_add(it.distance as u32)));
            }
        }
        live
    }
}
