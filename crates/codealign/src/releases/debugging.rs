//! From 0.133, code may have patchable calls and debug tags, and comes with the layout of its frame.

use super::cranelift::machine_code::{MachineCode, PatchableCall};
use super::crates::cranelift_codegen;
use codealign_core::Side;
use cranelift_codegen::ir::StackSlot;
use cranelift_codegen::{CompiledCode, MachDebugTagPos};
use serde::Serialize;

pub fn patchable_calls(code: &CompiledCode) -> Vec<PatchableCall> {
    let calls = code.buffer.patchable_call_sites();
    calls.map(|call| PatchableCall { return_address: call.ret_addr, len: call.len }).collect()
}

pub fn debug_tags(code: &CompiledCode) -> Vec<(u32, Side)> {
    let side = |position| if position == MachDebugTagPos::Pre { Side::Start } else { Side::End };
    code.buffer.debug_tags().map(|list| (list.offset, side(list.pos))).collect()
}

/// The buffer's `debug_tags` and `debug_tag_pool`.
pub fn debug_tag_fields<'a>(code: &'a MachineCode) -> impl Serialize + 'a {
    let mut lists = Vec::new();
    let mut pool = Vec::new();
    for (list, &(offset, _)) in code.stock.buffer.debug_tags().zip(&code.debug_tags) {
        let first = pool.len() as u32;
        pool.extend(list.tags);
        lists.push((offset, list.pos, first..pool.len() as u32));
    }
    (lists, pool)
}

/// Its distance from the stack pointer.
pub fn slot_offset(code: &CompiledCode, slot: StackSlot) -> Option<u32> {
    Some(code.buffer.frame_layout()?.stackslots[slot].offset)
}

/// Whether it has a stack slot that a debugger may look up.
pub fn has_keyed_slot(code: &CompiledCode) -> bool {
    let layout = code.buffer.frame_layout();
    layout.is_some_and(|it| it.stackslots.values().any(|slot| slot.key.is_some()))
}
