//! What a policy or a host may ask of one place in the code.

use crate::boundary::Boundary;
use serde::Serialize;
use std::{fmt, str::FromStr};

/// Who asked for an alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Setting {
    /// `-malign-functions`, `-falign-functions`, `-align-all-functions`, or the preset's.
    Functions,
    /// `-fmin-function-alignment`.
    MinFunctions,
    /// `-prefalign`.
    Prefalign,
    /// `-malign-jumps`, `-falign-jumps`, or the preset's.
    Jumps,
    /// `-malign-loops`, `-falign-loops`, or the preset's.
    Loops,
    /// `-falign-labels`.
    Labels,
    /// `-align-all-blocks`.
    AllBlocks,
    /// `-align-all-nofallthru-blocks`.
    NoFallthroughBlocks,
    /// `-ffit-loops`, or the preset's way of placing loops.
    Fit,
    /// `-mbranches-within-32B-boundaries`.
    Branches,
    /// `-freorder-blocks`, a profile, or the preset's order. It asks for no pad.
    Order,
    /// `-felide-moves`, or the preset's. It asks for no pad.
    Moves,
    /// A [`Spacer`](crate::Spacer), such as a benchmark's stand-in for an unrelated edit.
    #[serde(rename = "shift")]
    Spacer,
    /// Correctness or the host: constants, instruction width, Wasmtime's floor.
    Required,
    /// Whoever made an existing binary.
    Found,
    /// The compiler, through [`Builder::align`](crate::Builder::align).
    Host,
}

impl Setting {
    /// Whether it aligns function entries.
    pub fn is_for_functions(self) -> bool {
        matches!(self, Self::Functions | Self::MinFunctions | Self::Prefalign)
    }
}

/// The bytes of a pad that never runs. A pad that runs is always NOPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// The target's NOPs.
    Nop,
    /// The target's breakpoint instruction.
    Trap,
    /// A repeated pattern, in memory order. Make one with [`Fill::pattern`].
    #[non_exhaustive]
    Pattern {
        /// The pattern, in the first `len` bytes.
        bytes: [u8; 16],
        /// The pattern's length.
        len: u8,
    },
}

impl Fill {
    /// What Cranelift leaves between functions and before constants.
    pub const ZEROS: Self = Self::Pattern { bytes: [0; 16], len: 4 };

    /// A repeated pattern of 1 to 16 bytes.
    pub fn pattern(pattern: &[u8]) -> Option<Self> {
        let mut bytes = [0; 16];
        bytes.get_mut(..pattern.len())?.copy_from_slice(pattern);
        (!pattern.is_empty()).then_some(Self::Pattern { bytes, len: pattern.len() as u8 })
    }
}

impl FromStr for Fill {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "nop" => Ok(Self::Nop),
            "trap" => Ok(Self::Trap),
            _ => hex::decode(text.trim_start_matches("0x"))
                .ok()
                .and_then(|pattern| Self::pattern(&pattern))
                .ok_or("is not nop, trap or 1 to 16 bytes in hex, such as cc or 00010203"),
        }
    }
}

impl fmt::Display for Fill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nop => f.write_str("nop"),
            Self::Trap => f.write_str("trap"),
            Self::Pattern { bytes, len } => f.write_str(&hex::encode(&bytes[..*len as usize])),
        }
    }
}

/// How a request depends on the final size of the code from its place to a source offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// It does not.
    Any,
    /// The boundary is at most that size rounded up to a power of two, as with `.prefalign`.
    Proportional(u32),
    /// The pad is smaller than that size, as with `-flimit-function-alignment`.
    Limited(u32),
    /// The pad is made only if that code would cross or end on the boundary.
    Clear(u32),
}

impl Extent {
    /// The source offset at which the code that matters ends.
    pub(crate) fn end(self) -> Option<u32> {
        match self {
            Self::Any => None,
            Self::Proportional(end) | Self::Limited(end) | Self::Clear(end) => Some(end),
        }
    }

    /// The same, with that offset moved by `map`.
    pub(crate) fn with_end(self, map: impl Fn(u32) -> u32) -> Self {
        match self {
            Self::Any => Self::Any,
            Self::Proportional(end) => Self::Proportional(map(end)),
            Self::Limited(end) => Self::Limited(map(end)),
            Self::Clear(end) => Self::Clear(map(end)),
        }
    }
}

/// A wish that some place start on a boundary, like one `.p2align` directive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The boundary.
    pub boundary: Boundary,
    /// If more bytes than this are needed, none are added.
    pub max_skip: Option<u32>,
    /// The pad's bytes if it never runs; `None` leaves that to the policy.
    pub fill: Option<Fill>,
    /// How the request depends on the size of what follows.
    pub extent: Extent,
    /// The offset from the boundary to aim for. Constants and code found in a binary may have one.
    pub residue: u32,
    /// Who asked.
    pub setting: Setting,
}

impl Request {
    /// An unconditional request for `boundary`.
    pub const fn new(boundary: Boundary) -> Self {
        Self {
            boundary,
            max_skip: None,
            fill: None,
            extent: Extent::Any,
            residue: 0,
            setting: Setting::Host,
        }
    }

    /// The same request, given up where it would take more than `bytes`.
    pub const fn max_skip(self, bytes: u32) -> Self {
        Self { max_skip: Some(bytes), ..self }
    }

    /// The same request, with its own fill.
    pub const fn fill(self, fill: Fill) -> Self {
        Self { fill: Some(fill), ..self }
    }

    pub(crate) const fn by(self, setting: Setting) -> Self {
        Self { setting, ..self }
    }
}
