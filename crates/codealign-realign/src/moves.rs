//! Where every offset of an object's text went.

use codealign_audit::for_realign::Relayout;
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
