//! The pass on what Cranelift compiles. It is built once for each release: see `releases/`.

mod cache;
mod facts;
mod frame;
mod isa;
#[cfg(feature = "jit")]
mod jit;
pub(super) mod machine_code;
mod marks;
#[cfg(any(feature = "jit", feature = "object"))]
pub(super) mod module;
mod mover;
mod pass;

use super::crates::*;
use super::release;
pub use isa::{opt_level_of, with_block_info};
pub use marks::BlockMarks;
#[cfg(any(feature = "jit", feature = "object"))]
pub use module::{AlignedModule, Backend};
pub use pass::Pass;
