//! Code layout for compiler back ends: block order, alignment, emission and a checker.
//!
//! This crate knows nothing of Cranelift, and reads no file but a profile. Describe a function
//! with a [`Builder`], resolve a [`Policy`] into [`Rules`], and give both to an [`Aligner`]. A
//! front end for code that is already assembled makes its [`Cfg`] with an [`Outline`].
//!
//! ```
//! use codealign_core::{Aligner, Arch, Builder, OptLevel, Policy, Start};
//!
//! let mut function = Builder::new(Arch::X86_64);
//! let top = function.label();
//! function.code(&[0x89, 0xf8]); // mov eax, edi
//! function.bind(top);
//! function.code(&[0xff, 0xc8]); // dec eax
//! function.refer(&[0x75, 0], top); // jne top
//! function.code(&[0xc3]); // ret
//!
//! let policy: Policy = "-malign-loops=4".parse()?;
//! let rules = policy.resolve(Arch::X86_64, OptLevel::Speed)?;
//! let mut aligner = Aligner::default();
//! let aligned = aligner.align(&function.finish()?, &rules, Start::At(0))?;
//! assert_eq!(aligned.offsets.start(2), 16);
//! assert_eq!(aligned.bytes[16..], [0xff, 0xc8, 0x75, 0xfc, 0xc3]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Vocabulary
//!
//! - **Source**: the code as it was handed to us. Input offsets are source offsets.
//! - **Block**: a span of source bytes with at most one branch, at its end.
//! - **Piece**: a block, part of one, or something added, in its place in the final order.
//! - **Segment**: a run of source bytes, with the place that it went to.
//! - **Probe**: added code that counts.
//! - **Request**: a wish that a block start on a boundary.
//! - **Pad**: bytes put before a block. It is *executed* if control can fall into it.
//! - **Gap**: the pad before a function's entry, which lies outside its symbol.

mod boundary;
mod builder;
mod cfg;
mod check;
mod code;
mod coverage;
mod describe;
mod dominance;
mod emit;
mod error;
mod fit;
mod ids;
mod loops;
mod marks;
pub mod names;
mod offsets;
mod order;
mod pipeline;
mod plan;
mod policy;
mod profile;
mod relax;
mod report;
mod request;
mod sequence;
pub mod target;
mod weigh;

pub use boundary::Boundary;
pub use builder::{Builder, Label};
pub use cfg::{Block, Cfg, Outline, Site, Terminator};
pub use check::{Anchor, CheckError, Checker, Tagged};
pub use code::{Code, Liberties, MAX_FUNCTION_BYTES, MAX_OUTPUT_BYTES, Mobility, Span, SpanKind};
pub use coverage::{Coverage, ProfileTotals};
pub use emit::Aligned;
pub use error::Error;
pub use ids::{BlockId, OutputOffset, SourceOffset};
pub use marks::Marks;
pub use offsets::{Fate, OffsetMap, Segment, Side};
pub use pipeline::{Aligner, Extras, Spacing};
pub use plan::{Opening, Spacer};
pub use policy::{
    Explanation, Host, HostFlags, Note, OptLevel, Policy, PolicyError, Rules, Setting,
};
pub use profile::{FunctionKey, Profile, ProfileError, ProfileHeader};
pub use relax::Start;
pub use report::{
    BlockReport, CACHE_LINE, Cause, Change, Counts, Detail, Edit, FunctionReport, GivenUp, Jump,
    LoopDecision, LoopReport, Pad, Reason, Report, Totals,
};
pub use request::{Extent, Fill, Request};
pub use target::Arch;
