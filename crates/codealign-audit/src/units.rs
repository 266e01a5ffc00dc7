//! Divides a section into the units that can move apart.

use crate::section::Section;
use std::ops::Range;

/// A function that can be re-padded, or a run of pieces that must move as they are.
pub(crate) struct Unit {
    /// Indices of the section's pieces.
    pub pieces: Range<usize>,
    /// Its bytes.
    pub range: Range<u32>,
    /// Why it must move whole, if it must.
    pub doubt: Option<&'static str>,
}

impl Section<'_> {
    pub(crate) fn units(&self) -> Vec<Unit> {
        let mut units: Vec<Unit> = Vec::with_capacity(self.pieces.len());
        for (index, piece) in self.pieces.iter().enumerate() {
            let range = piece.extent.range.start as u32..piece.extent.range.end as u32;
            let seam = range.start - piece.gap..range.start;
            let tie =
                self.hazards.as_ref().and_then(|hazards| hazards.tie(self, index, seam.clone()));
            match (units.last_mut(), tie) {
                (Some(last), Some(reason)) => {
                    *last = Unit {
                        pieces: last.pieces.start..index + 1,
                        range: last.range.start..range.end,
                        doubt: last.doubt.or(Some(reason)),
                    }
                }
                (None, Some(reason)) => units.push(Unit {
                    pieces: index..index + 1,
                    range: seam.start..range.end,
                    doubt: Some(reason),
                }),
                (_, None) => {
                    let hazard = || self.hazards.as_ref()?.doubt(self.bytes, range.clone());
                    let doubt =
                        if piece.is_function { hazard() } else { Some("no function covers it") };
                    units.push(Unit { pieces: index..index + 1, range, doubt });
                }
            }
        }
        let tail = units.last().map_or(0, |last| last.range.end)..self.bytes.len() as u32;
        if let Some(reason) = self
            .hazards
            .as_ref()
            .filter(|_| !tail.is_empty())
            .and_then(|hazards| hazards.tie(self, self.pieces.len(), tail.clone()))
        {
            let last = units.pop().unwrap_or(Unit { pieces: 0..0, range: 0..0, doubt: None });
            units.push(Unit {
                range: last.range.start..tail.end,
                doubt: last.doubt.or(Some(reason)),
                ..last
            });
        }
        units
    }
}
