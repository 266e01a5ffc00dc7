//! The ways of Cranelift 0.137, which has no accessor for unwind rules.

#[path = "debugging.rs"]
mod debugging;
#[path = "inline_constants.rs"]
mod inline_constants;
#[path = "inner_buffer.rs"]
mod inner_buffer;

use super::cranelift::{self, machine_code::MachineCode};
use super::crates::{self, cranelift_codegen};
use cranelift_codegen::ir::{DebugTag, UserStackMap};
use cranelift_codegen::isa::unwind::UnwindInst;
use cranelift_codegen::{CompiledCode, MachCallSite, MachDebugTagPos, MachReloc, MachTrap};
pub(super) use debugging::*;
pub(super) use inline_constants::*;
pub(super) use inner_buffer::*;
use serde::Serialize;
use std::ops::Range;

pub(super) const HAS_INTERRUPT_POLLS: bool = false;

/// The fields of `CompiledCode`, in its order.
pub(super) fn fields<'a>(code: &'a MachineCode) -> impl Serialize + 'a {
    (buffer_fields(code), &code.listing, &code.value_labels, &code.block_starts, &code.block_edges)
}

pub(super) fn unwind(code: &CompiledCode) -> Vec<(u32, UnwindInst)> {
    type EarlierFields<'a> = (
        &'a [u8],
        Vec<MachTrap>,
        Vec<MachReloc>,
        Vec<ExceptionHandler>,
        Vec<MachCallSite>,
        Vec<(u32, u32)>,
        Vec<(u32, MachDebugTagPos, Range<u32>)>,
        Vec<DebugTag>,
        Vec<(u32, u32, UserStackMap)>,
    );
    let bytes = postcard::to_stdvec(&code.buffer).expect("a buffer can be serialised");
    let (_, unwind): (EarlierFields, _) =
        postcard::from_bytes(&bytes).expect("its layout was tried at start-up");
    unwind
}
