//! From 0.137, a buffer has the same fields and types whether it is finished or not.

use super::cranelift::machine_code::MachineCode;
use super::crates::cranelift_codegen;
use super::debugging::debug_tag_fields;
use cranelift_codegen::ir::{MaybeRelSourceLoc, RelSourceLoc};
use cranelift_codegen::{CompiledCode, LabelOrOffset, MachCallSiteItem, MachSrcLoc};
pub use cranelift_codegen::{
    MachExceptionHandler as ExceptionHandler,
    RelocTarget::{ExternalName as ExternalTarget, Label as OwnTarget},
};
use serde::Serialize;
use serde_bytes::Bytes;

/// The source locations from here up stand for the marks of blocks. A location has 31 bits.
pub const FIRST_MARK: u32 = 0x7000_0000;

/// The fields of `MachBufferFinalized` and its `MachBufferInner`, in their order.
pub fn buffer_fields<'a>(code: &'a MachineCode) -> impl Serialize + 'a {
    (
        Bytes::new(&code.bytes),
        &code.traps,
        &code.relocations,
        &code.handlers,
        &code.call_sites,
        &code.patchable_calls,
        debug_tag_fields(code),
        &code.stack_maps,
        &code.unwind,
        code.stock.buffer.frame_layout(),
        code.stored_ranges(|location| MaybeRelSourceLoc::rel(RelSourceLoc::new(location))),
        code.alignment,
        &code.stock.buffer.nop_units,
    )
}

pub fn alignment(code: &CompiledCode) -> u32 {
    code.buffer.min_alignment
}

pub fn offset_of_label(label: LabelOrOffset) -> u32 {
    label.as_offset()
}

pub fn location(range: &MachSrcLoc) -> u32 {
    range.loc.as_abs().bits()
}

pub fn frame_offset(call: &MachCallSiteItem) -> Option<u32> {
    call.frame_offset
}
