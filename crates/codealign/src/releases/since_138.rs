//! The ways of Cranelift 0.138.

#[path = "debugging.rs"]
mod debugging;
#[path = "inline_constants.rs"]
mod inline_constants;
#[path = "inner_buffer.rs"]
mod inner_buffer;

use super::cranelift::{self, machine_code::MachineCode};
use super::crates::{self, cranelift_codegen};
use cranelift_codegen::CompiledCode;
use cranelift_codegen::isa::unwind::UnwindInst;
pub(super) use debugging::*;
pub(super) use inline_constants::*;
pub(super) use inner_buffer::*;
use serde::Serialize;

pub(super) const HAS_INTERRUPT_POLLS: bool = true;

/// The fields of `CompiledCode`, in its order.
pub(super) fn fields<'a>(code: &'a MachineCode) -> impl Serialize + 'a {
    (buffer_fields(code), &code.listing, &code.value_labels, &code.block_starts, &code.block_edges)
}

pub(super) fn unwind(code: &CompiledCode) -> Vec<(u32, UnwindInst)> {
    code.buffer.unwind_info().to_vec()
}
