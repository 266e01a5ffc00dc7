//! A code-layout pass for Cranelift and Wasmtime.
//!
//! Wrap a `JITModule` or an `ObjectModule`, and use the wrapper as you used the module:
//!
//! ```
//! use cranelift_jit::{JITBuilder, JITModule};
//!
//! let names = cranelift_module::default_libcall_names();
//! let builder = JITBuilder::with_flags(&[("opt_level", "speed")], names)?;
//! let policy: codealign::Policy = "--preset=speed".parse()?;
//! let mut module = codealign::AlignedModule::new(JITModule::new(builder), policy)?;
//! // Declare and define functions here.
//! module.finalize_definitions()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Say how code is laid out | [`Policy`], parsed from flags |
//! | Lay out what a module defines | [`AlignedModule`] |
//! | Lay out what `Context::compile` gave | [`Pass`], and [`BlockMarks`] for `cold` blocks |
//! | See what was done | [`Report`], and the types in [`report`] |
//! | Count, and lay out by the counts | `Counters` and [`Profile`] |
//!
//! | Feature | Gives |
//! |---|---|
//! | `cranelift-123`, and `cranelift-133` to `cranelift-139` | Those types for that release. Each has a module of its own, and the plain names are 0.135's if that is on, or else the newest's |
//! | `jit`, `object` | [`AlignedModule`] over a `JITModule`, and over an `ObjectModule` up to 0.138 |
//! | `wasmtime-unwinder` | Exception tables for a JIT's `try_call` |
//! | `counters` | Counting in this process |
//! | `demangle` | Readable names for Rust's and C++'s symbols, in reports and for `--for` |
//! | `wasmtime`, `wasmtime-components` | The module `wasmtime`, which compiles with Wasmtime 48 |
//!
//! The defaults are `cranelift-135`, `jit`, `object`, `counters` and `demangle`.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![allow(clippy::result_large_err, reason = "`ModuleError` is Cranelift's")]
#![cfg_attr(
    not(all(
        feature = "cranelift-135",
        feature = "jit",
        feature = "object",
        not(feature = "cranelift-139")
    )),
    allow(dead_code, unused_imports, reason = "the code is shared, and each back end uses a part")
)]

mod arch;
mod counting;
mod error;
mod releases;
#[cfg(feature = "wasmtime")]
pub mod wasmtime;

/// The parts of a [`Report`].
pub mod report {
    pub use codealign_core::{
        BlockReport, Boundary, Cause, Change, Counts, Coverage, Data, DataKind, Edit, Explanation,
        Fill, FunctionReport, GivenUp, Jump, LoopDecision, LoopReport, Loss, Note, Pad,
        ProfileTotals, Reason, Setting, Totals,
    };
}

pub use arch::arch_of;
pub use codealign_core::{
    Arch, Detail, FunctionKey, FunctionSummary, HostFlags, OptLevel, Policy, PolicyError, Profile,
    ProfileError, Report, Rules,
};
#[doc(hidden)]
pub use codealign_core::{Opening, Spacer, Spacing};
#[cfg(feature = "counters")]
pub use codealign_counters::{Counters, SaveError, check_profile_output};
pub use error::Error;
pub use releases::*;
#[doc(hidden)]
pub use report::*;

#[cfg(all(doctest, feature = "jit"))]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
