//! Divides a section into the units that can move apart.

use crate::section::Section;
use codealign_core::{Boundary, Rules, Setting};
use std::ops::Range;

/// A function that can be re-padded, or a run of stretches that must move as they are.
pub(crate) struct Unit {
    /// Indices of the section's stretches.
    pub stretches: Range<usize>,
    /// Its bytes.
    pub range: Range<u32>,
    /// Why it must move whole, if it must.
    pub doubt: Option<&'static str>,
}

impl Section<'_> {
    /// Its stretches, with those that a hold touches joined.
    pub(crate) fn units(&self) -> Vec<Unit> {
        let first_from =
            |offset| self.stretches.partition_point(|stretch| stretch.range().start < offset);
        let stretches = self.stretches.iter().map(|stretch| {
            (stretch.range(), (!stretch.is_function).then_some("no function covers it"))
        });
        let holds = self.hazards.iter().flat_map(|hazards| &hazards.holds);
        // A hold may start or end a byte into a word.
        let holds = holds.map(|hold| {
            (
                hold.range.start & !3..hold.range.end.next_multiple_of(4).min(self.size() as u32),
                Some(hold.reason),
            )
        });
        let mut parts: Vec<_> = stretches.chain(holds).collect();
        parts.sort_by_key(|(range, _)| range.start);
        let mut units: Vec<Unit> = Vec::with_capacity(self.stretches.len());
        for (range, doubt) in parts {
            match units.last_mut().filter(|last| range.start < last.range.end) {
                Some(last) => {
                    last.range.end = last.range.end.max(range.end);
                    last.doubt = last.doubt.or(doubt);
                }
                None => units.push(Unit { stretches: 0..0, range, doubt }),
            }
        }
        for unit in &mut units {
            unit.stretches = first_from(unit.range.start)..first_from(unit.range.end);
        }
        units
    }

    /// The boundary that a function of an object which can be rewritten stays on under `rules`.
    #[doc(hidden)]
    pub fn kept_alignment(&self, stretch: usize, rules: &Rules) -> Boundary {
        match &self.hazards {
            None => Boundary::NONE,
            Some(_) if rules.keeps_found(Setting::Functions) => {
                Boundary::of_address(self.stretches[stretch].range().start.into())
                    .min(self.alignment)
            }
            Some(hazards) => hazards.asked[stretch],
        }
    }
}
