//! A set of offsets within one function.

use std::ops::Range;

/// One bit for each offset of a function, its end included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetSet {
    words: Vec<u64>,
    /// The members before each word; valid after [`Self::index`].
    ranks: Vec<u32>,
}

/// The words that `range` touches, each with its bits.
#[inline]
fn masks(range: Range<u32>) -> impl Iterator<Item = (usize, u64)> {
    let words = if range.is_empty() { 0..0 } else { range.start / 64..range.end.div_ceil(64) };
    words.map(move |word| {
        let low = range.start.saturating_sub(word * 64);
        let high = (word * 64 + 64).saturating_sub(range.end);
        (word as usize, u64::MAX << low & u64::MAX >> high)
    })
}

impl OffsetSet {
    /// Empties it, for a function of `len` bytes.
    pub fn reset(&mut self, len: u32) {
        crate::ids::refill(&mut self.words, len as usize / 64 + 1, 0);
    }

    /// Adds `offset`, which must lie in the function.
    #[inline]
    pub fn insert(&mut self, offset: u32) {
        self.words[offset as usize / 64] |= 1 << (offset % 64);
    }

    /// Adds all of `range`, which must lie in the function.
    #[inline]
    pub fn insert_all(&mut self, range: Range<u32>) {
        masks(range).for_each(|(word, bits)| self.words[word] |= bits);
    }

    /// Unmarks `offset`, which must lie in the function.
    pub fn remove(&mut self, offset: u32) {
        self.words[offset as usize / 64] &= !(1 << (offset % 64));
    }

    /// Unmarks all of `range`, which must lie in the function.
    #[inline]
    pub fn remove_all(&mut self, range: Range<u32>) {
        masks(range).for_each(|(word, bits)| self.words[word] &= !bits);
    }

    /// Whether `offset` is marked.
    #[inline]
    pub fn contains(&self, offset: u32) -> bool {
        self.words.get(offset as usize / 64).is_some_and(|word| word >> (offset % 64) & 1 == 1)
    }

    /// Whether anything in `range` is marked.
    #[inline]
    pub fn contains_any(&self, range: Range<u32>) -> bool {
        masks(range).any(|(word, bits)| self.words.get(word).is_some_and(|word| word & bits != 0))
    }

    /// The lowest mark at or above `offset`.
    #[inline]
    pub fn next_from(&self, offset: u32) -> Option<u32> {
        let mut index = offset as usize / 64;
        let mut word = self.words.get(index)? & (u64::MAX << (offset % 64));
        while word == 0 {
            index += 1;
            word = *self.words.get(index)?;
        }
        Some(index as u32 * 64 + word.trailing_zeros())
    }

    /// The highest mark below `offset`, which must lie in the function.
    #[inline]
    pub fn previous(&self, offset: u32) -> Option<u32> {
        let mut index = offset as usize / 64;
        let mut word = self.words[index] & !(u64::MAX << (offset % 64));
        while word == 0 {
            index = index.checked_sub(1)?;
            word = self.words[index];
        }
        Some(index as u32 * 64 + word.ilog2())
    }

    /// The marks in `range`, which must lie in the function, in order.
    #[inline]
    pub fn within(&self, range: Range<u32>) -> impl Iterator<Item = u32> {
        let mut words = masks(range);
        let mut base = 0;
        let mut left = 0u64;
        std::iter::from_fn(move || {
            while left == 0 {
                let (word, bits) = words.next()?;
                base = word as u32 * 64;
                left = self.words[word] & bits;
            }
            let bit = left.trailing_zeros();
            left &= left - 1;
            Some(base + bit)
        })
    }

    /// Prepares [`Self::rank`].
    pub(crate) fn index(&mut self) {
        self.ranks.clear();
        let mut before = 0;
        self.ranks.extend(self.words.iter().map(|word| {
            let own = word.count_ones();
            before += own;
            before - own
        }));
    }

    /// The number of marks at or below `offset`, less one: the index of the last of them.
    #[inline]
    pub(crate) fn rank(&self, offset: u32) -> usize {
        let index = offset as usize / 64;
        (self.ranks[index] + (self.words[index] << (63 - offset % 64)).count_ones()) as usize - 1
    }
}
