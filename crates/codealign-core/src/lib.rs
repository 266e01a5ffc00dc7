//! Code layout for compiler back ends: block order, alignment, emission and a checker.
//!
//! This crate does not depend on Cranelift, and reads no file but a profile. Describe a function
//! with a [`Builder`], resolve a [`Policy`] into [`Rules`], and give both to an [`Aligner`].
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
//! `docs/architecture.md` follows one function through the phases, and defines the words used here.

#[doc(hidden)]
pub mod arch;
mod boundary;
mod builder;
mod cfg;
mod check;
mod code;
mod coverage;
mod cranelift;
mod describe;
mod dominance;
mod edit_map;
mod elide;
mod emit;
mod error;
mod fit;
mod frame;
mod ids;
mod limits;
mod loops;
#[doc(hidden)]
pub mod names;
#[doc(hidden)]
pub mod odds;
mod offset_set;
mod offsets;
mod order;
mod origins;
mod phases;
mod pipeline;
mod plan;
mod policy;
#[doc(hidden)]
pub mod profile;
mod ranges;
mod relax;
mod report;
mod request;
mod sequence;
mod survey;
mod tally;
mod weigh;

pub use arch::Arch;
pub use boundary::Boundary;
pub use builder::{Builder, Label};
pub use cfg::Cfg;
pub use code::{Data, DataKind};
pub use coverage::{Coverage, Loss, ProfileTotals};
pub use emit::Aligned;
pub use error::{CheckError, Error};
pub use offsets::{OffsetMap, Side};
pub use pipeline::Aligner;
pub use policy::{Explanation, HostFlags, Note, OptLevel, Policy, PolicyError, Rules};
pub use profile::{FunctionKey, FunctionSummary, Profile, ProfileError};
pub use relax::Start;
pub use report::{
    BlockReport, Cause, Change, Counts, Detail, Edit, FunctionReport, GivenUp, Jump, LoopDecision,
    LoopReport, Pad, Reason, Report, Totals,
};
pub use request::{Extent, Fill, Request, Setting};

// What is hidden is for this project's own front ends and tools, and may change in any release.
#[doc(hidden)]
pub use {
    boundary::CACHE_LINE,
    check::Checker,
    code::Code,
    coverage::Scope,
    emit::CounterRelocation,
    ids::{OutputOffset, SourceOffset},
    limits::{MAX_FUNCTION_BYTES, MAX_OUTPUT_BYTES},
    pipeline::{ChooseSpacer, Extras, SampledInstruction},
    plan::{Opening, Spacer, Spacing},
    policy::Host,
};

/// For a front end that lifts assembled code, and moves its metadata. A host of [`Builder`] needs none of it.
#[doc(hidden)]
pub mod front_end {
    pub use crate::cfg::{Block, Exit, Outline, Site, Terminator};
    pub use crate::check::{Anchor, Tagged};
    pub use crate::code::{Data, DataKind, Hint, Irregularities, Mobility, Origin, OriginKind};
    pub use crate::cranelift::{Lifter, Linkage, is_interrupt_poll};
    pub use crate::edit_map::{EditMap, Elision, Image};
    pub use crate::frame::{CallEffect, Convention, Conventions, Frame, Moves, Registers};
    pub use crate::ids::BlockId;
    pub use crate::offset_set::OffsetSet;
    pub use crate::offsets::{Fate, Segment};
    pub use crate::survey::Surveyor;
}
