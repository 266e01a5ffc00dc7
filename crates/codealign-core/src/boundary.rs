//! A validated power-of-two alignment.

use std::fmt;

/// The size of an instruction cache line, for counting crossings.
pub const CACHE_LINE: u32 = 64;
/// Past this size one more line hardly matters to a loop.
pub(crate) const LARGEST_COUNTED_LOOP: u32 = 4 * CACHE_LINE;

/// A power-of-two alignment of 1 to 4096 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Boundary {
    log2: u8,
}

impl Boundary {
    /// One byte: no alignment.
    pub const NONE: Self = Self { log2: 0 };
    /// The largest boundary. Loaders and JIT allocators promise no more than a page.
    pub const MAX: Self = Self { log2: 12 };

    /// The boundary of 2<sup>`log2`</sup> bytes, unless that is above [`Self::MAX`].
    pub const fn from_log2(log2: u32) -> Option<Self> {
        if log2 <= Self::MAX.log2 as u32 { Some(Self { log2: log2 as u8 }) } else { None }
    }

    /// The smallest boundary of at least `bytes`, capped at [`Self::MAX`].
    pub const fn covering(bytes: u32) -> Self {
        if bytes >= Self::MAX.bytes() {
            return Self::MAX;
        }
        Self { log2: bytes.next_power_of_two().trailing_zeros() as u8 }
    }

    /// The largest boundary that `address` lies on, capped at [`Self::MAX`].
    pub fn of_address(address: u64) -> Self {
        Self::from_log2(address.trailing_zeros()).unwrap_or(Self::MAX)
    }

    /// The exponent.
    pub const fn log2(self) -> u32 {
        self.log2 as u32
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        1 << self.log2
    }

    /// Bytes from `offset` to the next boundary; zero when on one.
    pub const fn padding_at(self, offset: u32) -> u32 {
        offset.wrapping_neg() & (self.bytes() - 1)
    }

    /// Whether `address` lies on this boundary.
    pub const fn holds(self, address: u64) -> bool {
        self.padding_at(address as u32) == 0
    }
}

impl fmt::Display for Boundary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}
