//! Where each source offset ended up.

/// Which instruction an offset belongs to, where a pad has come between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The start of the instruction after it: a trap, a handler, a label.
    Start,
    /// The end of the instruction before it: a return address, a stack map.
    End,
    /// Like `Start`, but it may lie inside an instruction: a relocation, a debug range.
    Within,
}

/// A seam at which bytes were added or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shift {
    /// The end of what comes before and the start of what follows, in the source.
    pub old: (u32, u32),
    /// The same in the output.
    pub new: (u32, u32),
}

/// Maps source offsets to output offsets, both from the function's symbol.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetMap {
    pub(crate) shifts: Vec<Shift>,
}

impl OffsetMap {
    /// The new start of the instruction that started at `offset`.
    pub fn start(&self, offset: u32) -> u32 {
        self.cursor().map(offset, Side::Start)
    }

    /// The new end of the instruction that ended at `offset`.
    pub fn end(&self, offset: u32) -> u32 {
        self.cursor().map(offset, Side::End)
    }

    /// Whether nothing moved.
    pub fn is_identity(&self) -> bool {
        self.shifts.is_empty()
    }

    /// A reader that is fastest on ascending offsets.
    pub fn cursor(&self) -> OffsetCursor<'_> {
        OffsetCursor { shifts: &self.shifts, passed: 0 }
    }
}

/// Reads an [`OffsetMap`], remembering its place.
#[derive(Clone, Debug)]
pub struct OffsetCursor<'a> {
    shifts: &'a [Shift],
    /// The number of shifts at or before the last offset.
    passed: usize,
}

impl OffsetCursor<'_> {
    /// The image of `offset`.
    #[inline]
    pub fn map(&mut self, offset: u32, side: Side) -> u32 {
        let shifts = self.shifts;
        let is_passed = |index: usize| shifts.get(index).is_some_and(|shift| shift.old.0 <= offset);
        if is_passed(self.passed) {
            self.passed += 1;
        }
        if is_passed(self.passed) || (self.passed > 0 && !is_passed(self.passed - 1)) {
            self.passed = shifts.partition_point(|shift| shift.old.0 <= offset);
        }
        let image = match shifts[..self.passed].last() {
            None => offset,
            Some(shift) if side == Side::End && offset <= shift.old.1 => shift.new.0,
            Some(shift) => shift.new.1 + offset.saturating_sub(shift.old.1),
        };
        // An offset inside a branch that shrank must not pass the branch's end.
        shifts.get(self.passed).map_or(image, |next| image.min(next.new.0))
    }
}
