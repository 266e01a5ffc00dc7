//! Where every offset of an object's text went.

use crate::relayout::Relayout;
use codealign_core::Side;
use object::SectionIndex;
use std::collections::HashMap;

/// The new layout of each text section.
pub(super) struct Moves<'a>(HashMap<usize, &'a Relayout>);

impl<'a> Moves<'a> {
    pub fn new(layouts: impl Iterator<Item = (SectionIndex, &'a Relayout)>) -> Self {
        Self(layouts.map(|(index, layout)| (index.0, layout)).collect())
    }

    /// `None` for a section that is not text, where nothing moves.
    pub fn of(&self, section: usize) -> Option<&'a Relayout> {
        self.0.get(&section).copied()
    }
}

impl Relayout {
    /// The image of a section offset. One in a gap goes with the unit on its `side`, though
    /// the very end of a unit stays its end.
    pub(super) fn map(&self, offset: u32, side: Side) -> u32 {
        let begun = self.moved.partition_point(|unit| {
            unit.old.start < offset || (unit.old.start == offset && side != Side::End)
        });
        let Some(unit) = self.moved[..begun].last() else {
            return if side == Side::End {
                0
            } else {
                self.moved.first().map_or(0, |first| first.new.start)
            };
        };
        match self.moved.get(begun) {
            _ if offset <= unit.old.end => {
                unit.new.start + unit.offsets.map(offset - unit.old.start, side)
            }
            _ if side == Side::End => unit.new.end,
            Some(next) => next.new.start,
            None => self.size as u32,
        }
    }
}
