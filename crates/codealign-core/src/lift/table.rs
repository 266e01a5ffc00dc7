//! Recognises the jump tables that Cranelift puts right after an indirect jump.

use crate::target::word_at;
use crate::{Arch, Code};
use std::ops::Range;

/// Whether the instruction at `address`, which takes the address just past the indirect
/// jump that ends at `jump_end`, opens a table dispatch.
pub(super) fn is_dispatch(code: &Code, address: Range<u32>, jump_end: u32) -> bool {
    match code.arch {
        // `lea; movsxd; add; jmp`. A stack switch takes the same address, but stores it.
        Arch::X86_64 => matches!(code.slice(address.end..jump_end), [0x48..=0x4f, 0x63, ..]),
        // `adr; ldrsw; add; br`.
        Arch::Aarch64 => jump_end - address.start == 16,
        Arch::Alpha => false,
    }
}

/// The target of the word at `at`, if it can be an entry of the table at `table`.
pub(super) fn entry(code: &Code, table: u32, at: u32) -> Option<u32> {
    let target = table.checked_add_signed(word_at(&code.bytes, at)? as i32)?;
    let outside_table = target < table || target >= at + 4;
    let aligned = code.arch.instruction_boundary().holds(target.into());
    (outside_table && aligned && target < code.len()).then_some(target)
}

/// The length of the aarch64 table at `table`, read from its dispatch: `mov` of the
/// default's index; `csel`; perhaps `csdb`; `adr`; `ldrsw`; `add`; `br`.
pub(super) fn aarch64_entries(code: &Code, table: u32) -> Option<u32> {
    const CSDB: u32 = 0xd503_229f;
    let mut earlier = (5..).map_while(|back| word_at(&code.bytes, table.checked_sub(back * 4)?));
    earlier.find(|&word| word != CSDB).filter(|word| word & 0x7fe0_0c00 == 0x1a80_0000)?;
    let mut last_index = 0;
    for word in earlier.take(2) {
        last_index |= u64::from(word >> 5 & 0xffff) << ((word >> 21 & 3) * 16);
        match word & 0x7f80_0000 {
            0x5280_0000 => {
                return u32::try_from(last_index + 1).ok().filter(|&len| len < code.len() / 4);
            }
            0x7280_0000 => {}
            _ => break,
        }
    }
    None
}
