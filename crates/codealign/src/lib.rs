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
#[cfg(feature = "jit")]
mod jit;
mod mirror;
#[cfg(any(feature = "jit", feature = "object"))]
mod module;
#[cfg(feature = "object")]
pub mod object;
mod pass;
mod scatter;
#[cfg(feature = "wasmtime")]
pub mod wasmtime;

pub use codealign_core::{
    Arch, Boundary, Cause, Detail, FunctionReport, LoopDecision, LoopReport, Note, OptLevel, Pad,
    Policy, PolicyError, Reason, Report, Rules, Setting, Totals,
};
pub use error::Error;
#[cfg(any(feature = "jit", feature = "object"))]
pub use module::{AlignedModule, Backend};
pub use pass::{Pass, arch_of, opt_level_of, with_block_info};
pub use scatter::Scatter;

#[cfg(all(doctest, feature = "jit"))]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
