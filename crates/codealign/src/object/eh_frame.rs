//! Writes call frame information.

use super::cranelift_codegen::gimli::write::{
    Address, CommonInformationEntry, EhFrame, EndianVec, FrameDescriptionEntry, FrameTable,
    RelocateWriter, Relocation, RelocationTarget,
};
use super::cranelift_codegen::gimli::{DW_EH_PE_pcrel, DW_EH_PE_sdata4, LittleEndian};
use super::cranelift_object::object::write::{self, Object, SymbolId};
use super::cranelift_object::object::{
    BinaryFormat, RelocationEncoding, RelocationFlags, RelocationKind,
};

struct Section {
    bytes: EndianVec<LittleEndian>,
    relocations: Vec<Relocation>,
}

impl RelocateWriter for Section {
    type Writer = EndianVec<LittleEndian>;

    fn writer(&self) -> &Self::Writer {
        &self.bytes
    }

    fn writer_mut(&mut self) -> &mut Self::Writer {
        &mut self.bytes
    }

    fn relocate(&mut self, relocation: Relocation) {
        self.relocations.push(relocation);
    }
}

/// Adds an `.eh_frame` section for a 64-bit little-endian target, unless there are no frames.
///
/// Each frame is a function's symbol, and how to describe that function at an address.
pub fn write_eh_frame<F: FnOnce(Address) -> FrameDescriptionEntry>(
    object: &mut Object,
    mut cie: CommonInformationEntry,
    frames: Vec<(SymbolId, F)>,
) {
    if frames.is_empty() {
        return;
    }
    // Relative addresses keep the section free of dynamic relocations in a PIE.
    let (kind, size) = if object.format() == BinaryFormat::Elf {
        cie.fde_address_encoding = DW_EH_PE_pcrel | DW_EH_PE_sdata4;
        (RelocationKind::Relative, 32)
    } else {
        (RelocationKind::Absolute, 64)
    };
    let mut table = FrameTable::default();
    let cie = table.add_cie(cie);
    let mut symbols = Vec::with_capacity(frames.len());
    for (symbol, describe) in frames {
        table.add_fde(cie, describe(Address::Symbol { symbol: symbols.len(), addend: 0 }));
        symbols.push(symbol);
    }
    let mut frame =
        EhFrame(Section { bytes: EndianVec::new(LittleEndian), relocations: Vec::new() });
    table.write_eh_frame(&mut frame).expect("prologues have small, aligned offsets");

    let section = super::release::eh_frame_section(object);
    let base = object.append_section_data(section, frame.0.bytes.slice(), 8);
    for Relocation { offset, target, addend, .. } in frame.0.relocations {
        let RelocationTarget::Symbol(index) = target else {
            unreachable!("frames name only symbols")
        };
        let flags = RelocationFlags::Generic { kind, encoding: RelocationEncoding::Generic, size };
        // A global symbol could be preempted in a shared library, so name its section.
        let mut symbol = symbols[index];
        let mut addend = addend;
        if object.format() == BinaryFormat::Elf
            && let Some(text) = object.symbol(symbol).section.id()
        {
            addend += object.symbol(symbol).value as i64;
            symbol = object.section_symbol(text);
        }
        let relocation = write::Relocation { offset: base + offset as u64, symbol, addend, flags };
        object.add_relocation(section, relocation).expect("every format has these relocations");
    }
}
