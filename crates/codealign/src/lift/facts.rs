//! Reads from Cranelift's metadata the facts that the lifter needs.

use crate::mirror::Mirror;
use codealign_core::front_end::{Data, DataKind, Mobility};
use codealign_core::{Arch, Boundary, Code};
use cranelift_codegen::FinalizedMachExceptionHandler as Handler;
use cranelift_codegen::binemit::Reloc;
use std::ops::Range;

/// Refills `code` with the function in `mirror`.
pub(crate) fn describe(mirror: &Mirror, code: &mut Code) {
    code.clear();
    // A debug tag may stand between two instructions, and does not say which block it belongs to.
    code.mobility = if mirror.debug_tags.is_empty() { Mobility::Free } else { Mobility::Fixed };

    // `br_table` declares both of its registers as scratch, and no flag outlives a block.
    code.allows_case_tests = true;
    code.bytes.extend_from_slice(mirror.data);
    code.alignment = Boundary::covering(mirror.alignment);
    code.relocations.extend(mirror.relocs.iter().map(|reloc| reloc.offset));
    code.relocations.sort_unstable();

    let (len, code_end) = (mirror.data.len() as u32, code_end(mirror, code.arch));
    // The last block start may be stale, and then lies at or past the end of the body.
    code.block_hints.extend(mirror.block_starts.iter().filter(|&&start| start < code_end));
    // On aarch64, veneers may follow; there the lifter follows control flow instead.
    if code.arch == Arch::X86_64 && code_end < len {
        code.data.push(Data { range: code_end..len, kind: DataKind::Constants });
    }

    for call in &mirror.call_sites {
        for handler in &mirror.handlers[call.handlers.start as usize..call.handlers.end as usize] {
            if let Handler::Tag(_, offset) | Handler::Default(offset) = *handler {
                code.edges.push((call.return_address, offset));
            }
        }
    }

    // Windows keeps unwind offsets in one byte, so a pad in the prologue could overflow them.
    let prologue_end =
        mirror.unwind.last().map(|&(offset, _)| offset).max(mirror.block_starts.first().copied());
    code.whole.extend(prologue_end.map(|end| 0..end));
    // Cranelift gives every x86-64 function a frame pointer, and its long aarch64 veneer overwrites
    // `x16` and `x17` on any jump.
    code.probes_from = prologue_end;
    code.whole.extend(
        mirror
            .patchable_calls
            .iter()
            .map(|call| call.return_address - call.len..call.return_address),
    );
    code.whole
        .extend(mirror.relocs.iter().filter_map(|reloc| tls_sequence(reloc.kind, reloc.offset)));
    code.whole.sort_unstable_by_key(|range| range.start);
}

/// The end of the last instruction. Every instruction of the body lies in a source range,
/// known or not, and every stub after it has a trap record.
fn code_end(mirror: &Mirror, arch: Arch) -> u32 {
    let body = mirror.source_ranges.last().map(|&(_, end, _)| end);
    body.max(mirror.traps.last().map(|(offset, _)| offset + arch.trap_len())).unwrap_or(0)
}

/// The TLS sequence that a relocation opens. Linkers match and rewrite these whole.
fn tls_sequence(kind: Reloc, offset: u32) -> Option<Range<u32>> {
    let (before, after) = match kind {
        Reloc::ElfX86_64TlsGd => (4, 12),
        Reloc::MachOX86_64Tlv => (3, 6),
        Reloc::Aarch64TlsDescAdrPage21 | Reloc::MachOAarch64TlsAdrPage21 => (0, 16),
        _ => return None,
    };
    Some(offset - before..offset + after)
}
