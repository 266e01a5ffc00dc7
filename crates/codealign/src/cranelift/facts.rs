//! Reads from Cranelift's metadata the facts that the lifter needs.

use super::cranelift_codegen::binemit::Reloc;
use super::machine_code::{Handler, MachineCode};
use codealign_core::front_end::{self, Linkage, Mobility};
use codealign_core::{Boundary, Cfg, Code, Error};
use std::ops::Range;

/// Working memory, reused from function to function.
#[derive(Debug, Default)]
pub(super) struct Lifter {
    front_end: front_end::Lifter,
    call_ends: Vec<u32>,
}

impl Lifter {
    /// Makes `cfg` the function in `machine`.
    pub fn lift(&mut self, machine: &MachineCode, cfg: &mut Cfg) -> Result<(), Error> {
        describe(machine, &mut cfg.source);
        self.call_ends.clear();
        self.call_ends.extend(machine.call_sites.iter().map(|call| call.return_address));
        self.front_end.lift(cfg, Linkage::Relocated { call_ends: &self.call_ends })
    }
}

/// Refills `code` with the function in `machine`.
fn describe(machine: &MachineCode, code: &mut Code) {
    code.clear();
    // A debug tag may stand between two instructions, and does not say which block it belongs to.
    code.mobility = if machine.debug_tags.is_empty() { Mobility::Free } else { Mobility::Fixed };
    code.bytes.extend_from_slice(&machine.bytes);
    code.alignment = Boundary::covering(machine.alignment);
    code.relocations.extend(machine.relocations.iter().map(|reloc| reloc.offset));
    code.relocations.extend(&machine.constant_references);
    code.relocations.sort_unstable();

    for call in &machine.call_sites {
        for handler in &machine.handlers[call.handlers.start as usize..call.handlers.end as usize] {
            if let Handler::Tag(_, offset) | Handler::Default(offset) = *handler {
                code.edges.push((call.return_address, offset));
            }
        }
    }

    // Every unwind rule is in the prologue.
    code.probes_from = machine.unwind.last().map(|&(offset, _)| offset);
    code.whole.extend(
        machine
            .patchable_calls
            .iter()
            .map(|call| call.return_address - call.len..call.return_address),
    );
    code.whole.extend(
        machine.relocations.iter().filter_map(|reloc| tls_sequence(reloc.kind, reloc.offset)),
    );
    // Where a call returns to a poll, a stack map may be either's. It suits both while nothing comes between them.
    for &index in &machine.maps_of_polls {
        let poll = machine.stack_maps[index].offset;
        if machine.call_sites.binary_search_by_key(&poll, |call| call.return_address).is_ok() {
            code.whole.push(poll - 1..poll + 1);
        }
    }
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
