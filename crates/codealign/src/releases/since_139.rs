//! The ways of Cranelift 0.139, which may put a function's constants in a buffer of their own.

#[path = "debugging.rs"]
mod debugging;
#[path = "inner_buffer.rs"]
mod inner_buffer;

use super::cranelift::{self, machine_code::MachineCode};
use super::crates::{self, cranelift_codegen};
use cranelift_codegen::isa::unwind::UnwindInst;
use cranelift_codegen::{CompiledCode, MachConstantRef};
pub(super) use debugging::*;
pub(super) use inner_buffer::*;
use serde::Serialize;

pub(super) const HAS_INTERRUPT_POLLS: bool = true;

/// The fields of `CompiledCode`, in its order.
pub(super) fn fields<'a>(code: &'a MachineCode) -> impl Serialize + 'a {
    let constants = code.stock.constants.as_ref().map(|constants| {
        let moved = constants.refs.iter().zip(&code.constant_references);
        let mut references: Vec<_> =
            moved.map(|(reference, &offset)| MachConstantRef { offset, ..*reference }).collect();
        references.sort_by_key(|reference| reference.offset);
        (&constants.buffer, &constants.offsets, references)
    });
    (
        buffer_fields(code),
        constants,
        &code.listing,
        &code.value_labels,
        &code.block_starts,
        &code.block_edges,
    )
}

/// Where the code names constants that lie apart from it, if they do.
pub(super) fn constant_references(code: &CompiledCode) -> Option<Vec<u32>> {
    Some(code.constants.as_ref()?.refs.iter().map(|reference| reference.offset).collect())
}

pub(super) fn unwind(code: &CompiledCode) -> Vec<(u32, UnwindInst)> {
    code.buffer.unwind_info().to_vec()
}
