//! A code-alignment pass for Cranelift and Wasmtime.
//!
//! Wrap a `JITModule` or an `ObjectModule`, and use the wrapper as you used the module:
//!
//! ```
//! use cranelift_jit::{JITBuilder, JITModule};
//!
//! let names = cranelift_module::default_libcall_names();
//! let builder = JITBuilder::with_flags(&[("opt_level", "speed")], names)?;
//! let policy: codealign::Policy = "--preset=gcc -malign-loops=6".parse()?;
//! let mut module = codealign::AlignedModule::new(JITModule::new(builder), policy)?;
//! // Declare and define functions here.
//! module.finalize_definitions()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A host that calls `Context::compile` itself uses a [`Pass`]. For Wasmtime, turn on the
//! `wasmtime` feature and see the module of that name.

#![cfg_attr(
    any(feature = "jit", feature = "object"),
    expect(clippy::result_large_err, reason = "`ModuleError` is Cranelift's")
)]
#![cfg_attr(
    not(any(feature = "jit", feature = "object")),
    expect(dead_code, reason = "some of the pass's outcome is only for `AlignedModule`")
)]

mod error;
mod facts;
mod frame;
mod isa;
#[cfg(feature = "jit")]
mod jit;
mod marks;
mod metadata;
mod mirror;
#[cfg(any(feature = "jit", feature = "object"))]
mod module;
#[cfg(feature = "object")]
pub mod object;
mod pass;
#[cfg(feature = "wasmtime")]
pub mod wasmtime;

pub use codealign_core::profile::FunctionSummary;
pub use codealign_core::{
    Arch, Boundary, Cause, Coverage, Detail, FunctionReport, HostFlags, LoopDecision, LoopReport,
    Loss, Note, Opening, OptLevel, Pad, Policy, PolicyError, Profile, ProfileError, ProfileTotals,
    Reason, Report, Rules, Setting, Spacer, Spacing, Totals,
};
pub use codealign_counters::{Counters, SaveError, check_profile_output};
pub use error::Error;
pub use isa::{arch_of, opt_level_of, with_block_info};
pub use marks::BlockMarks;
#[cfg(any(feature = "jit", feature = "object"))]
pub use module::{AlignedModule, Backend};
pub use pass::Pass;

#[cfg(all(doctest, feature = "jit"))]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
