//! The ways of Cranelift 0.133 to 0.136.

#[path = "debugging.rs"]
mod debugging;
#[path = "finalized.rs"]
mod finalized;
#[path = "inline_constants.rs"]
mod inline_constants;

use super::cranelift::{self, machine_code::MachineCode};
use super::crates::{self, cranelift_codegen::FinalizedMachCallSite};
pub(super) use debugging::*;
pub(super) use finalized::*;
pub(super) use inline_constants::*;
use serde::Serialize;
use serde_bytes::Bytes;

pub(super) const HAS_INTERRUPT_POLLS: bool = false;

/// The fields of `CompiledCodeBase`, in its order.
pub(super) fn fields<'a>(code: &'a MachineCode) -> impl Serialize + 'a {
    let buffer = (
        Bytes::new(&code.bytes),
        &code.relocations,
        &code.traps,
        &code.call_sites,
        &code.patchable_calls,
        &code.handlers,
        code.stored_ranges(|location| location),
        debug_tag_fields(code),
        &code.stack_maps,
        code.stock.buffer.frame_layout(),
        &code.unwind,
        code.alignment,
        &code.stock.buffer.nop_units,
    );
    (buffer, &code.listing, &code.value_labels, &code.block_starts, &code.block_edges)
}

pub(super) fn frame_offset(call: &FinalizedMachCallSite) -> Option<u32> {
    call.frame_offset
}
