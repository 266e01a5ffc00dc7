//! Up to 0.138, a function's constants lie among its code.

use super::crates::cranelift_codegen::CompiledCode;

pub fn constant_references(_: &CompiledCode) -> Option<Vec<u32>> {
    None
}
