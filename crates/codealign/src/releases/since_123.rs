//! The ways of Cranelift 0.123, which has no patchable calls, debug tags or frame layout.

#[path = "finalized.rs"]
mod finalized;
#[path = "inline_constants.rs"]
mod inline_constants;

use super::cranelift::machine_code::{MachineCode, PatchableCall};
use super::crates::{self, cranelift_codegen};
use codealign_core::Side;
use cranelift_codegen::ir::StackSlot;
use cranelift_codegen::{CompiledCode, FinalizedMachCallSite};
pub(super) use finalized::*;
pub(super) use inline_constants::*;
use serde::Serialize;
use serde_bytes::Bytes;

pub(super) const HAS_INTERRUPT_POLLS: bool = false;

/// The fields of `CompiledCodeBase`, in its order.
pub(super) fn fields<'a>(code: &'a MachineCode) -> impl Serialize + 'a {
    let calls = code.call_sites.iter().map(|call| (call.return_address, &call.handlers));
    let buffer = (
        Bytes::new(&code.bytes),
        &code.relocations,
        &code.traps,
        calls.collect::<Vec<_>>(),
        &code.handlers,
        code.stored_ranges(|location| location),
        &code.stack_maps,
        &code.unwind,
        code.alignment,
    );
    (
        buffer,
        code.stock.frame_size,
        &code.listing,
        &code.value_labels,
        &code.stock.sized_stackslot_offsets,
        &code.stock.dynamic_stackslot_offsets,
        &code.block_starts,
        &code.block_edges,
    )
}

pub(super) fn frame_offset(_: &FinalizedMachCallSite) -> Option<u32> {
    None
}

pub(super) fn patchable_calls(_: &CompiledCode) -> Vec<PatchableCall> {
    Vec::new()
}

pub(super) fn debug_tags(_: &CompiledCode) -> Vec<(u32, Side)> {
    Vec::new()
}

/// Its offsets of slots leave out the outgoing arguments, whose size it does not give.
pub(super) fn slot_offset(_: &CompiledCode, _: StackSlot) -> Option<u32> {
    None
}

pub(super) fn has_keyed_slot(_: &CompiledCode) -> bool {
    false
}
