//! What the `codealign` commands share: loading an input, setting up the ISA, compiling,
//! running and listing.

pub mod clif;
mod compile;
mod input;
pub mod listing;
pub mod run;
mod target;
pub mod wasm;

pub use compile::{Compiled, compile};
pub use input::{Input, Source, without_panics};
pub use target::Target;
