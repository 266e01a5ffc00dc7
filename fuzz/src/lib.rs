//! Fuzz targets. Each takes any bytes, and panics only on a bug. `just fuzz TARGET` feeds one
//! from libFuzzer, and `tests/seeded.rs` feeds them all briefly.

mod cranelift;
mod cwasm;
#[cfg(feature = "files")]
mod files;
mod pipeline;
mod policy;
#[cfg(feature = "files")]
mod wasm;

pub use cwasm::cwasm;
#[cfg(feature = "files")]
pub use files::{binaries, profiles, samples};
pub use pipeline::{lifters, pass};
pub use policy::flags;
#[cfg(feature = "files")]
pub use wasm::{Trial, wasm};
