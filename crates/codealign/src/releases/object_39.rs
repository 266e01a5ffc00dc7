//! The ways of cranelift-object 0.133 to 0.135, which write with `object` 0.39.

#[path = "standard_sections.rs"]
mod standard_sections;
#[path = "untyped_flags.rs"]
mod untyped_flags;

use super::crates;
pub(super) use standard_sections::*;
pub(super) use untyped_flags::*;
