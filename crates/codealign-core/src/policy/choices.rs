//! The choices that rules make besides alignments: order, fitting and the JCC rule.

use crate::arch::Guarded;
use crate::boundary::{Boundary, CACHE_LINE, LARGEST_COUNTED_LOOP};
use std::{fmt, str::FromStr};

/// How blocks get a new order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ordering {
    ByWeight,
    /// At random from a seed, to test that nothing depends on order.
    Shuffled(u64),
}

impl Ordering {
    /// Whether cases of jump tables may get tests. Even seeds leave the tables, so that moving them is tested too.
    pub fn tests_cases(self) -> bool {
        !matches!(self, Self::Shuffled(seed) if seed % 2 == 0)
    }
}

/// How loops are placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fitting {
    /// Every inner loop touches as few lines of this size as it can.
    Lines(Boundary),
    /// Small inner loops do, and other paths where that pays for its bytes.
    Flow,
    /// RyuJIT's rule.
    Adaptive,
}

impl Fitting {
    pub const fn line(self) -> Boundary {
        match self {
            Self::Lines(line) => line,
            Self::Flow => Boundary::covering(CACHE_LINE),
            Self::Adaptive => Boundary::covering(32),
        }
    }

    /// The size of the largest loop that is fitted as a whole.
    pub const fn max_size(self) -> u32 {
        match self {
            Self::Lines(_) => LARGEST_COUNTED_LOOP,
            Self::Flow => CACHE_LINE,
            Self::Adaptive => 128,
        }
    }
}

/// The size that resizable branches start from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BranchSizes {
    Keep,
    Short,
    /// Short where they reach in the source's layout, so that a binary whose alignments all
    /// stand does not settle differently from how its assembler left it.
    ShortInPlace,
    Long,
}

/// A compiler whose thresholds for cold blocks a preset follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Gcc,
    Llvm,
}

const GUARDED_NAMES: [(&str, Guarded); 6] = [
    ("fused", Guarded::Fused),
    ("jcc", Guarded::Jcc),
    ("jmp", Guarded::Jmp),
    ("call", Guarded::Call),
    ("ret", Guarded::Ret),
    ("indirect", Guarded::Indirect),
];

/// A set of [`Guarded`] kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Guards(u8);

impl Guards {
    pub const NONE: Self = Self(0);
    /// What `-mbranches-within-32B-boundaries` guards in gas and Clang.
    pub const USUAL: Self = Self::NONE.and(Guarded::Fused).and(Guarded::Jcc).and(Guarded::Jmp);

    const fn and(self, kind: Guarded) -> Self {
        Self(self.0 | 1 << kind as u8)
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn has(self, kind: Guarded) -> bool {
        self.and(kind) == self
    }
}

impl FromStr for Guards {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(['+', ',']).try_fold(Self::NONE, |guards, word| {
            let kind = GUARDED_NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
            kind.map(|&(_, kind)| guards.and(kind))
                .ok_or_else(|| format!("needs some of {}, joined by + or ,", Self(u8::MAX)))
        })
    }
}

impl fmt::Display for Guards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = GUARDED_NAMES.iter().filter(|&&(_, kind)| self.has(kind));
        f.write_str(&names.map(|&(name, _)| name).collect::<Vec<_>>().join(", "))
    }
}
