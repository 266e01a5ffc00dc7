//! What the pass did to one function: each pad and why, each edit, and each loop and where it lies.

use crate::boundary::{Boundary, CACHE_LINE, LARGEST_COUNTED_LOOP};
use crate::code::Data;
use crate::names;
use crate::odds::Facts;
use crate::policy::Rules;
use crate::profile::Match;
use crate::request::Setting;
use serde::Serialize;
use std::fmt;

/// What a pad aligns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A function's entry.
    Function,
    /// The top of a loop.
    Loop,
    /// A block that nothing falls into.
    JumpTarget,
    /// Any other block.
    #[serde(rename = "other_block")]
    Block,
    /// A pool of constants.
    Constant,
}

impl Cause {
    /// Every cause.
    pub const ALL: [Self; 5] =
        [Self::Function, Self::Loop, Self::JumpTarget, Self::Block, Self::Constant];
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Function => "function",
            Self::Loop => "loop",
            Self::JumpTarget => "jump target",
            Self::Block => "other block",
            Self::Constant => "constant",
        })
    }
}

/// Padding within a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pad {
    /// Its offset from the function's symbol.
    pub offset: u32,
    /// Its size.
    #[serde(rename = "bytes")]
    pub len: u32,
    /// What it aligns.
    pub cause: Cause,
    /// Who asked for it.
    pub setting: Setting,
    /// Whether control can fall into it.
    pub executed: bool,
    /// How often it runs, by the profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs: Option<u64>,
}

/// A place left off its boundary, because the pad would have been over the max skip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GivenUp {
    /// Its offset from the function's symbol.
    pub offset: u32,
    /// The boundary, in bytes.
    pub boundary: u32,
    /// The most that the pad could be.
    pub max_skip: u32,
    /// Who asked for it.
    pub setting: Setting,
}

/// What ordering or counting did at one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Edit {
    /// Its offset from the function's symbol.
    pub offset: u32,
    /// What was done.
    #[serde(flatten)]
    pub change: Change,
}

/// The kinds of [`Edit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "change")]
#[non_exhaustive]
pub enum Change {
    /// The blocks that start here lay elsewhere in the host's order.
    Moved {
        /// Their source offset.
        from: u32,
    },
    /// The branch here tests the opposite of what it did.
    Inverted,
    /// The jump here is new.
    AddedJump,
    /// A move that stood before the instruction here is gone, or has been sunk.
    ElidedMove,
    /// The move here has come from an earlier block.
    SunkMove,
    /// The instruction here uses other registers or slots.
    OtherOperands,
    /// The code here counts.
    Probe,
    /// The comparison and branch here take these entries of a jump table.
    CaseTest {
        /// The first entry.
        first: u32,
        /// The last.
        last: u32,
        /// Whether a profile chose it. If not, it is one of the tests that replace the table.
        is_hot: bool,
    },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Moved { from } => write!(f, "block moved here from +{from:#x}"),
            Self::Inverted => f.write_str("branch inverted"),
            Self::AddedJump => f.write_str("jump added"),
            Self::ElidedMove => f.write_str("move elided"),
            Self::SunkMove => f.write_str("move sunk to here"),
            Self::OtherOperands => f.write_str("operands changed"),
            Self::Probe => f.write_str("probe"),
            &Self::CaseTest { first, last, is_hot } => {
                let cases = if first == last {
                    format!("case {first}")
                } else {
                    format!("cases {first} to {last}")
                };
                if is_hot {
                    write!(f, "hot {cases} tested first")
                } else {
                    write!(f, "{cases} tested in place of a table")
                }
            }
        }
    }
}

/// What a profile says of one function, as it is laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// How often it was entered.
    pub calls: u64,
    /// The direct branches and jumps that the profile's run would take in it.
    pub taken_branches: u64,
    /// The jumps through a table that it would make.
    pub dispatches: u64,
    /// The instructions that the run would execute in this output.
    pub instructions: u64,
    /// The bytes of its source that the run went through, which stands for its share of the time.
    pub bytes_run: u64,
}

/// An innermost loop of at most [`LoopReport::MAX_SIZE`] bytes from its first block to its last.
/// Other blocks that lie among its own count towards its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LoopReport {
    /// Its offset from the function's symbol.
    pub offset: u32,
    /// Bytes from its first to its last, padding included.
    pub span: u32,
    /// Its size without its own padding.
    pub size: u32,
    /// 1 for a loop with none around it.
    pub depth: u32,
    /// Its iterations, by the profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs: Option<u64>,
}

impl LoopReport {
    /// Larger loops are not counted.
    pub const MAX_SIZE: u32 = LARGEST_COUNTED_LOOP;

    /// Whether it touches more lines than its size needs, in a function at `address`.
    pub fn crosses_needlessly(&self, address: u64) -> bool {
        let within_line = ((address + u64::from(self.offset)) % u64::from(CACHE_LINE)) as u32;
        (within_line + self.span).div_ceil(CACHE_LINE) > self.size.div_ceil(CACHE_LINE)
    }
}

/// What loop fitting made of one loop, counted or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LoopDecision {
    /// Its offset from the function's symbol.
    pub offset: u32,
    /// Bytes from its first to its last.
    pub span: u32,
    /// Why it was or was not moved.
    pub reason: Reason,
}

/// Why a loop was or was not moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It would not have fitted, and now does.
    Moved,
    /// It would have fitted anyway.
    Fits,
    /// It is no small inner loop, and the crossings on its paths were weighed against padding.
    Weighed,
    /// Fitting it would cost more than it saves.
    NotWorthIt,
    /// No place before it may be padded enough, or its own padding is too much.
    NoRoom,
    /// It holds another loop.
    Outer,
    /// Other blocks lie among its own, and RyuJIT's rule passes over such loops.
    Scattered,
    /// It is so large that one more line hardly matters.
    TooLarge,
    /// It never ran, or is marked cold.
    Cold,
    /// It makes a call, and RyuJIT's rule passes over such loops.
    Calls,
    /// It is part of a sequence that must stay whole.
    Whole,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Moved => "moved to fit",
            Self::Fits => "needed no moving",
            Self::Weighed => "placed by its paths, where that pays",
            Self::NotWorthIt => "not fitted: that would cost more than it saves",
            Self::NoRoom => "not fitted: no padding before it would do",
            Self::Outer => "not moved: it holds another loop",
            Self::Scattered => "not moved: other blocks lie among its own",
            Self::TooLarge => "not moved: it is too large to gain",
            Self::Cold => "not moved: it is cold",
            Self::Calls => "not moved: it makes a call",
            Self::Whole => "not moved: it is inside a sequence that stays whole",
        })
    }
}

/// A block of code, for drawing and listing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockReport {
    /// Its offset from the function's symbol.
    pub offset: u32,
    /// Its size.
    pub len: u32,
    /// Whether control can run off its end.
    pub falls_through: bool,
    /// How often it does, by the profile.
    pub falls: Option<u64>,
    /// Where it can jump to.
    pub jumps: Vec<Jump>,
    /// The number of loops around it.
    pub loop_depth: u32,
    /// If it is the first block of a loop, where that ends; of several loops, the innermost.
    pub loop_end: Option<u32>,
}

/// An edge that does not fall through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Jump {
    /// The offset of the block that it goes to.
    pub to: u32,
    /// How often it is taken, by the profile.
    pub count: Option<u64>,
}

/// How much a [`FunctionReport`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Sizes only, which costs nothing.
    #[default]
    Sizes,
    /// Pads, data and loops too.
    Pads,
    /// The blocks too.
    Blocks,
}

/// The records that a function was found in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matches {
    /// Those of the profile that guides the layout.
    pub guiding: Vec<Match>,
    /// Those of the profile that only judges it.
    pub judging: Vec<Match>,
}

/// One function's layout.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FunctionReport {
    /// Its symbol. [`readable_name`](Self::readable_name) is for people, and JSON has both.
    #[serde(flatten, serialize_with = "name_and_symbol")]
    pub name: String,
    /// Its address, or its offset in its section.
    pub address: u64,
    /// Its size, from the symbol on.
    pub size: u32,
    /// The padding before its symbol.
    pub gap: u32,
    /// Who asked for that gap, if it was our pass that made it.
    pub gap_setting: Option<Setting>,
    /// The boundary that its section, or with a hidden offset the function, must lie on.
    #[serde(skip)]
    pub alignment: Boundary,
    /// Why it kept its source bytes, if it did.
    pub skipped: Option<String>,
    /// How many of its instructions `-felide-moves` removed.
    #[serde(skip_serializing_if = "is_zero")]
    pub elided_moves: u32,
    /// Why it kept its moves, if that flag applies to it and it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unelided: Option<String>,
    /// The pads within it.
    pub pads: Vec<Pad>,
    /// The pads that a max skip gave up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub given_up: Vec<GivenUp>,
    /// Its parts that are neither code nor padding.
    pub data: Vec<Data>,
    /// Its counted loops.
    pub loops: Vec<LoopReport>,
    /// Its innermost loops that span too much to be counted.
    pub uncounted_loops: u32,
    /// The offsets that those span.
    #[serde(skip)]
    #[doc(hidden)]
    pub long_loops: Vec<std::ops::Range<u32>>,
    /// What ordering and counting did to it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub edits: Vec<Edit>,
    /// What the profile says of it, if that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<Counts>,
    /// The records of the profiles that it was found in.
    #[serde(skip)]
    #[doc(hidden)]
    pub matches: Matches,
    /// Under [`Policy::keeping_branches`](crate::Policy::keeping_branches), the facts and the counts of
    /// the two ways of each branch.
    #[serde(skip)]
    #[doc(hidden)]
    pub branches: Vec<([Facts; 2], [f64; 2])>,
    /// Under loop fitting, what became of each of its loops.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub loop_decisions: Vec<LoopDecision>,
    /// Its blocks, at [`Detail::Blocks`].
    #[serde(skip)]
    pub blocks: Vec<BlockReport>,
}

impl FunctionReport {
    /// That of a function of which no more is known.
    #[doc(hidden)]
    pub fn bare(name: &str, size: u32) -> Self {
        Self { name: name.into(), size, ..Self::default() }
    }

    /// Whether it took counts that were made on other machine code. Those do not reach what is inlined in it.
    #[doc(hidden)]
    pub fn has_inexact_counts(&self) -> bool {
        self.matches.guiding.iter().any(|found| !found.is_exact)
    }

    /// Says that it is inlined in such a function, so that its counts are as good as lost.
    #[doc(hidden)]
    pub fn note_unguided_copy(&mut self) {
        self.matches.guiding.iter_mut().for_each(|found| found.is_inlined = true);
    }

    /// Its name, as its source language writes it.
    pub fn readable_name(&self) -> String {
        names::readable(&self.name).into_owned()
    }

    /// Under `--strict`, fails with the reason if it was skipped.
    pub fn judge(&self, rules: &Rules) -> Result<(), String> {
        match &self.skipped {
            Some(reason) if rules.is_strict() => Err(reason.clone()),
            _ => Ok(()),
        }
    }
}

fn is_zero<T: Default + PartialEq>(count: &T) -> bool {
    *count == T::default()
}

fn name_and_symbol<S: serde::Serializer>(symbol: &str, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map([("name", names::readable(symbol)), ("symbol", symbol.into())])
}
