//! Lays out the code of a finished `.cwasm`, for whichever Wasmtime compiled it.
//!
//! The host compiles with the Wasmtime and the settings that it already has, and loads the result as it
//! would have loaded its own. This crate depends on neither Wasmtime nor Cranelift.
//!
//! ```no_run
//! let stock = std::fs::read("app.cwasm")?; // or `engine.precompile_module(&wasm)?`
//! let fast = codealign_cwasm::rewrite(&stock, &"--preset=fit".parse()?)?;
//! std::fs::write("fast.cwasm", fast.bytes)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Cwasm`] also takes the Wasm itself, which profiles and branch hints need, and can count.

mod dwarf;
mod engine;
mod error;
mod file;
mod frame;
mod function;
mod info;
mod inlining;
mod layout;
mod link;
mod links;
mod provenance;
mod read_back;
mod release;
mod rewrite;
mod samples;
mod tables;
mod unwind;
mod wasm;

#[doc(hidden)]
pub use codealign_core::Spacing;
pub use codealign_core::{Arch, Detail, Policy, Profile, Report, Rules};
pub use codealign_counters::Counters;
pub use error::Error;
pub use file::{Cwasm, is_cwasm};
pub use info::Function;
pub use provenance::Provenance;
pub use release::ReleaseOptions;
pub use rewrite::{Counting, Debugging, Options, Rewritten};
pub use samples::Samples;

/// Lays out `cwasm`, a module or a component, by `policy`.
pub fn rewrite(cwasm: &[u8], policy: &Policy) -> Result<Rewritten, Error> {
    Cwasm::read(cwasm, ReleaseOptions::default())?.rewrite(policy, &Options::default())
}
