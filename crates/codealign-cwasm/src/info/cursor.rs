//! Reads postcard from any offset, on a budget that keeps a search linear.

use std::cell::Cell;
use std::ops::Range;

/// The bytes that all the attempts of a search may read together.
pub(super) struct Budget(Cell<usize>);

impl Budget {
    /// Most attempts fail within a few bytes, so only a section made to defeat the search uses this up.
    pub fn for_section(section: &[u8]) -> Self {
        Self(Cell::new(section.len() * 256 + (1 << 20)))
    }

    pub fn is_spent(&self) -> bool {
        self.0.get() == 0
    }
}

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
    budget: &'a Budget,
}

impl<'a> Cursor<'a> {
    /// A cursor at each offset of `bytes` from `start` on.
    pub fn everywhere(
        bytes: &'a [u8],
        start: usize,
        budget: &'a Budget,
    ) -> impl Iterator<Item = Self> {
        Self::within(bytes, start..bytes.len(), budget)
    }

    /// A cursor at each of `offsets`.
    pub fn within(
        bytes: &'a [u8],
        offsets: Range<usize>,
        budget: &'a Budget,
    ) -> impl DoubleEndedIterator<Item = Self> {
        offsets.map(move |at| Self { bytes, at, budget })
    }

    pub fn remaining(&self) -> usize {
        self.bytes.len() - self.at
    }

    #[inline]
    pub fn byte(&mut self) -> Option<u8> {
        self.budget.0.set(self.budget.0.get().checked_sub(1)?);
        let byte = *self.bytes.get(self.at)?;
        self.at += 1;
        Some(byte)
    }

    /// A `bool`, or the tag of an `Option`.
    pub fn flag(&mut self) -> Option<bool> {
        self.byte().filter(|&byte| byte <= 1).map(|byte| byte == 1)
    }

    #[inline]
    pub fn number(&mut self) -> Option<u32> {
        let mut number = 0u64;
        for shift in [0, 7, 14, 21, 28] {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(number).ok();
            }
        }
        None
    }

    /// Passes a number of up to 128 bits.
    pub fn skip_number(&mut self) -> Option<()> {
        for _ in 0..19 {
            if self.byte()? < 0x80 {
                return Some(());
            }
        }
        None
    }

    pub fn skip(&mut self, len: usize) -> Option<()> {
        self.at += Some(len).filter(|&len| len <= self.remaining())?;
        Some(())
    }

    /// The length of a list, which cannot have more items than there are bytes left.
    #[inline]
    pub fn len(&mut self) -> Option<usize> {
        self.number().map(|len| len as usize).filter(|&len| len <= self.remaining())
    }

    /// A start and a length: the code that they name, and their own bytes.
    pub fn location(&mut self) -> Option<(Range<u32>, Range<usize>)> {
        let at = self.at;
        let start = self.number()?;
        let end = start.checked_add(self.number()?)?;
        Some((start..end, at..self.at))
    }
}
