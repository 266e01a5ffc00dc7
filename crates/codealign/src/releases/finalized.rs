//! Up to 0.136, a finished buffer has types of its own for relocations and handlers.

use super::crates::cranelift_codegen;
use cranelift_codegen::isa::unwind::UnwindInst;
use cranelift_codegen::{CompiledCode, Final, MachSrcLoc};
pub use cranelift_codegen::{
    FinalizedMachExceptionHandler as ExceptionHandler,
    FinalizedRelocTarget::{ExternalName as ExternalTarget, Func as OwnTarget},
};

/// The source locations from here up stand for the marks of blocks.
pub const FIRST_MARK: u32 = 0xf000_0000;

pub fn alignment(code: &CompiledCode) -> u32 {
    code.buffer.alignment
}

pub fn unwind(code: &CompiledCode) -> Vec<(u32, UnwindInst)> {
    code.buffer.unwind_info.to_vec()
}

pub fn offset_of_label(label: u32) -> u32 {
    label
}

pub fn location(range: &MachSrcLoc<Final>) -> u32 {
    range.loc.bits()
}
