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

/// Maps source offsets to output offsets, both from the function's symbol. The default moves
/// nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetMap {
    /// None, or the seams between one that moves nothing and one that no offset reaches.
    shifts: Vec<Shift>,
    /// For each source offset, the last of them at or before it. Metadata has an offset for
    /// most instructions, and a search for each would mispredict.
    passed: Vec<u32>,
}

impl OffsetMap {
    /// The new start of the instruction that started at `offset`.
    #[inline]
    pub fn start(&self, offset: u32) -> u32 {
        self.map(offset, Side::Start)
    }

    /// The new end of the instruction that ended at `offset`.
    #[inline]
    pub fn end(&self, offset: u32) -> u32 {
        self.map(offset, Side::End)
    }

    /// Whether nothing moved.
    pub fn is_identity(&self) -> bool {
        self.shifts.is_empty()
    }

    /// The image of `offset`.
    #[inline]
    pub fn map(&self, offset: u32, side: Side) -> u32 {
        let Some(&passed) = self.passed.get(offset as usize).or(self.passed.last()) else {
            return offset;
        };
        let passed = passed as usize;
        let (shift, next) = (self.shifts[passed], self.shifts[passed + 1]);
        let stays_before = (side == Side::End) & (offset <= shift.old.1);
        let image = if stays_before {
            shift.new.0
        } else {
            shift.new.1.saturating_add(offset.saturating_sub(shift.old.1))
        };
        // An offset inside a branch that shrank must not pass the branch's end.
        image.min(next.new.0)
    }

    pub(crate) fn begin(&mut self) {
        self.passed.clear();
        self.shifts.clear();
        self.shifts.push(Shift { old: (0, 0), new: (0, 0) });
    }

    /// Adds a seam at or after the last.
    #[inline]
    pub(crate) fn push(&mut self, shift: Shift) {
        if let [_, .., last] = &mut self.shifts[..]
            && last.old.0 == shift.old.0
        {
            return *last = shift;
        }
        self.shifts.push(shift);
    }

    pub(crate) fn finish(&mut self, source_len: u32) {
        if self.shifts.len() == 1 {
            return self.shifts.clear();
        }
        let ends = self.shifts[1..].iter().map(|next| next.old.0).chain([source_len + 1]);
        (0..).zip(ends).for_each(|(index, end)| self.passed.resize(end as usize, index));
        self.shifts.push(Shift { old: (u32::MAX, u32::MAX), new: (u32::MAX, u32::MAX) });
    }
}
