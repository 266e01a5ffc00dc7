//! What the rest of a file says of bytes that could be padding or not.

use crate::extents::Extent;
use codealign_core::Arch;
use codealign_core::arch::{Decoder, Role};
use object::{BinaryFormat, Object, ObjectKind, ObjectSection};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Habits {
    /// It has no trace of an assembler or a C compiler, so it is from Cranelift or from us, and
    /// holds no NOP but padding.
    pub is_bare: bool,
    /// A linker has been at it, and may have left a NOP where it shortened an instruction.
    pub is_linked: bool,
    /// A NOP after a call keeps the return address within its unwind region.
    pub is_for_windows: bool,
    /// An `int3` follows each return, against straight-line speculation.
    pub is_hardened: bool,
    /// In a PE file, the address that MSVC's jump tables count from.
    pub image_base: Option<u64>,
}

impl Habits {
    /// All but `is_hardened`, which takes [`Endings`].
    pub fn of(file: &object::File) -> Self {
        let is_a_trace = |section: object::Section| match section.name().unwrap_or_default() {
            ".comment" | ".llvm_addrsig" | "__compact_unwind" | ".drectve" => true,
            ".data" | ".bss" => section.size() == 0,
            _ => false,
        };
        let is_linked = file.kind() != ObjectKind::Relocatable;
        Self {
            is_bare: !is_linked && !file.sections().any(is_a_trace),
            is_linked,
            is_for_windows: matches!(file.format(), BinaryFormat::Coff | BinaryFormat::Pe),
            is_hardened: false,
            image_base: (file.format() == BinaryFormat::Pe).then(|| file.relative_address_base()),
        }
    }
}

/// How a file's x86-64 functions end.
#[derive(Default)]
pub(crate) struct Endings {
    /// In `ret`.
    plain: usize,
    /// In `ret` and an `int3` that is no padding: it counts towards the function's size, NOPs
    /// follow it, or it ends on no boundary.
    hardened: usize,
}

impl Endings {
    pub fn count(&mut self, bytes: &[u8], Extent { range, is_sized, .. }: &Extent) {
        let function = &bytes[range.clone()];
        let tail = &function[function.len().saturating_sub(if *is_sized { 2 } else { 64 })..];
        self.plain += usize::from(tail.ends_with(b"\xc3"));
        let Some(at) = tail.windows(2).rposition(|pair| pair == b"\xc3\xcc") else { return };
        let rest = &tail[at + 2..];
        let mut len = 0;
        let mut decoder = Decoder::new(Arch::X86_64, rest);
        while let Some(nop) = decoder.decode(len).filter(|inst| inst.role == Role::Nop) {
            len += nop.len;
        }
        let is_no_padding = *is_sized || len > 0 || range.end % 4 != 0 || range.end == bytes.len();
        self.hardened += usize::from(len as usize == rest.len() && is_no_padding);
    }

    /// Start-up code and libraries may be built without, and a few bytes look so by chance.
    pub fn are_hardened(&self) -> bool {
        self.hardened > 0 && self.hardened * 8 >= self.plain
    }
}
