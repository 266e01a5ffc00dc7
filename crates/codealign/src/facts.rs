//! Reads from Cranelift's metadata the facts that the lifter needs.

use crate::mirror::Mirror;
use codealign_core::front_end::{self, Linkage, Mobility};
use codealign_core::{Boundary, Cfg, Code, Error};
use cranelift_codegen::FinalizedMachExceptionHandler as Handler;
use cranelift_codegen::binemit::Reloc;
use std::ops::Range;

/// Working memory, reused from function to function.
#[derive(Debug, Default)]
pub(crate) struct Lifter {
    front_end: front_end::Lifter,
    call_ends: Vec<u32>,
}

impl Lifter {
    /// Makes `cfg` the function in `mirror`.
    pub fn lift(&mut self, mirror: &Mirror, cfg: &mut Cfg) -> Result<(), Error> {
        describe(mirror, &mut cfg.source);
        self.call_ends.clear();
        self.call_ends.extend(mirror.call_sites.iter().map(|call| call.return_address));
        self.front_end.lift(cfg, Linkage::Relocated { call_ends: &self.call_ends })
    }
}

/// Refills `code` with the function in `mirror`.
fn describe(mirror: &Mirror, code: &mut Code) {
    code.clear();
    // A debug tag may stand between two instructions, and does not say which block it belongs to.
    code.mobility = if mirror.debug_tags.is_empty() { Mobility::Free } else { Mobility::Fixed };
    code.bytes.extend_from_slice(mirror.data);
    code.alignment = Boundary::covering(mirror.alignment);
    code.relocations.extend(mirror.relocs.iter().map(|reloc| reloc.offset));
    code.relocations.sort_unstable();

    for call in &mirror.call_sites {
        for handler in &mirror.handlers[call.handlers.start as usize..call.handlers.end as usize] {
            if let Handler::Tag(_, offset) | Handler::Default(offset) = *handler {
                code.edges.push((call.return_address, offset));
            }
        }
    }

    // Every unwind rule is in the prologue.
    code.probes_from = mirror.unwind.last().map(|&(offset, _)| offset);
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
