//! What a policy or a host may ask of one place in the code.

use crate::{Boundary, Setting};
use std::{fmt, str::FromStr};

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
