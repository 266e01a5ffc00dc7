//! The choices that rules make besides alignments: order, fitting and the JCC rule.

use crate::target::{Flow, Inst};
use crate::{Boundary, CACHE_LINE, LoopReport};
use std::{fmt, str::FromStr};

/// Which functions get a new order, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ordering {
    Everywhere,
    /// Only functions that have a loop.
    AroundLoops,
    /// At random from a seed, to test that nothing depends on order.
    Shuffled(u64),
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
            Self::Lines(_) => LoopReport::MAX_SIZE,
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

/// A kind of instruction that the JCC rule can keep off a boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guarded {
    /// The instruction that a guarded conditional branch fuses with. As in gas, it is nothing alone.
    Fused,
    Jcc,
    Jmp,
    Call,
    Ret,
    /// A jump or call through a register or memory.
    Indirect,
}

impl Guarded {
    const NAMES: [(&str, Self); 6] = [
        ("fused", Self::Fused),
        ("jcc", Self::Jcc),
        ("jmp", Self::Jmp),
        ("call", Self::Call),
        ("ret", Self::Ret),
        ("indirect", Self::Indirect),
    ];

    /// The kind of the x86-64 instruction `inst`, whose bytes start `bytes`.
    pub fn of(inst: Inst, bytes: &[u8]) -> Option<Self> {
        match inst.flow {
            Flow::Branch => Some(Self::Jcc),
            Flow::Jump => Some(Self::Jmp),
            Flow::Call => match bytes.iter().find(|byte| matches!(byte, 0xe8 | 0xff | 0x0f)) {
                Some(0xe8) => Some(Self::Call),
                Some(0xff) => Some(Self::Indirect),
                _ => None,
            },
            Flow::Return => Some(Self::Ret),
            Flow::IndirectJump => Some(Self::Indirect),
            Flow::Next | Flow::Trap => None,
        }
    }
}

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
            let kind = Guarded::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
            kind.map(|&(_, kind)| guards.and(kind))
                .ok_or_else(|| format!("needs some of {}, joined by + or ,", Self(u8::MAX)))
        })
    }
}

impl fmt::Display for Guards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Guarded::NAMES.iter().filter(|&&(_, kind)| self.has(kind));
        f.write_str(&names.map(|&(name, _)| name).collect::<Vec<_>>().join(", "))
    }
}
