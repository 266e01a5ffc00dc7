//! A set of offsets within one function.

/// One bit for each offset, the function's end included.
#[derive(Debug, Default)]
pub(super) struct Marks {
    words: Vec<u64>,
    /// Marks before each word; valid after [`Self::index`].
    ranks: Vec<u32>,
}

impl Marks {
    pub fn reset(&mut self, len: u32) {
        self.words.clear();
        self.words.resize(len as usize / 64 + 1, 0);
    }

    #[inline]
    pub fn insert(&mut self, offset: u32) {
        self.words[offset as usize / 64] |= 1 << (offset % 64);
    }

    pub fn remove(&mut self, offset: u32) {
        self.words[offset as usize / 64] &= !(1 << (offset % 64));
    }

    #[inline]
    pub fn contains(&self, offset: u32) -> bool {
        self.words.get(offset as usize / 64).is_some_and(|word| word >> (offset % 64) & 1 == 1)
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

    /// The highest mark below `offset`, within the size of an instruction.
    pub fn just_before(&self, offset: u32) -> Option<u32> {
        (offset.saturating_sub(15)..offset).rev().find(|&at| self.contains(at))
    }

    /// Prepares [`Self::rank`].
    pub fn index(&mut self) {
        self.ranks.clear();
        let mut before = 0;
        self.ranks.extend(self.words.iter().map(|word| {
            before += word.count_ones();
            before - word.count_ones()
        }));
    }

    /// The number of marks below `offset`.
    #[inline]
    pub fn rank(&self, offset: u32) -> u32 {
        let index = offset as usize / 64;
        self.ranks[index] + (self.words[index] & !(u64::MAX << (offset % 64))).count_ones()
    }
}
