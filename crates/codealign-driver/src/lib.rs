//! What the `codealign` commands share: loading an input, setting up the ISA, compiling,
//! running and listing.

pub mod assembly;
pub mod clif;
mod compile;
mod cwasm;
mod input;
pub mod run;
mod saving;
mod target;
mod temporary;
pub mod wasm;

pub use compile::{Compiled, compile};
pub use cwasm::CwasmSettings;
pub use input::{Input, Source, without_panics};
pub use target::Target;
pub use temporary::{temporary_file, temporary_folder};

/// The release of Wasmtime that compiles Wasm, and that its `.cwasm` files are for.
pub const WASMTIME_VERSION: &str = wasmtime_environ::VERSION;

/// This crate has every dependency that the page's examples use.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/embedding.md")]
struct EmbeddingPage;
