//! Code alignment for compiler back ends: policies, layout, emission and a checker.
//!
//! This crate knows nothing of Cranelift and does no I/O. Describe a function with a
//! [`Builder`] (or as already assembled [`Code`]), resolve a [`Policy`] into [`Rules`],
//! and give both to an [`Aligner`].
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
//! - **Request**: a wish that a block start on a boundary.
//! - **Pad**: bytes put before a block. It is *executed* if control can fall into it.
//! - **Gap**: the pad before a function's entry, which lies outside its symbol.

mod boundary;
mod builder;
mod check;
mod code;
mod dominance;
mod emit;
mod error;
mod fit;
mod function;
mod lift;
mod loops;

mod offsets;
mod pipeline;
mod plan;
mod policy;
mod relax;
mod report;
mod request;
mod shift;
pub mod target;

pub use boundary::Boundary;
pub use builder::{Builder, Label};
pub use check::{Anchor, CheckError, Checker};
pub use code::{Code, Origin, Span, SpanKind};
pub use emit::Aligned;
pub use error::Error;
pub use offsets::{OffsetMap, Side};
pub use pipeline::{Aligner, MAX_FUNCTION_BYTES, MAX_OUTPUT_BYTES, Start};
pub use policy::{Explanation, Host, Note, OptLevel, Policy, PolicyError, Rules, Setting};
pub use report::{
    BlockReport, CACHE_LINE, Cause, Detail, FunctionReport, LoopDecision, LoopReport, Pad, Reason,
    Report, Totals,
};
pub use request::{Extent, Fill, Request};
pub use target::Arch;
