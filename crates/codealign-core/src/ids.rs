//! The three kinds of number that must not be mixed up.

use std::ops::{Add, Index, IndexMut, Range, Sub};

macro_rules! offset {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl $name {
            /// The bytes of `range`.
            #[inline]
            pub fn slice(bytes: &[u8], range: Range<Self>) -> &[u8] {
                &bytes[range.start.0 as usize..range.end.0 as usize]
            }
        }

        impl Add<u32> for $name {
            type Output = Self;

            #[inline]
            fn add(self, bytes: u32) -> Self {
                Self(self.0 + bytes)
            }
        }

        impl Sub for $name {
            type Output = u32;

            #[inline]
            fn sub(self, earlier: Self) -> u32 {
                self.0 - earlier.0
            }
        }
    };
}

offset! {
    /// A place in a function as it was handed to us.
    SourceOffset
}
offset! {
    /// A place in a function as we write it, from its symbol.
    OutputOffset
}

/// A block of a [`Cfg`](crate::Cfg). Blocks are numbered in the host's order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub(crate) u32);

impl BlockId {
    /// The block that a call enters.
    pub const ENTRY: Self = Self(0);

    /// Its place in the host's order.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The block after it in the host's order.
    #[inline]
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub(crate) fn all(
        count: usize,
    ) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + Clone {
        (0..count as u32).map(Self)
    }
}

impl<T> Index<BlockId> for Vec<T> {
    type Output = T;

    #[inline]
    fn index(&self, block: BlockId) -> &T {
        &self[block.index()]
    }
}

impl<T> IndexMut<BlockId> for Vec<T> {
    #[inline]
    fn index_mut(&mut self, block: BlockId) -> &mut T {
        &mut self[block.index()]
    }
}

/// Resets `list` to `len` copies of `value`, keeping its allocation.
pub(crate) fn refill<T: Clone>(list: &mut Vec<T>, len: usize, value: T) {
    list.clear();
    list.resize(len, value);
}
