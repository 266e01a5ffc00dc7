//! From 0.133, objects have a standard section for frames, and relocations for a symbol's page.

use super::crates::cranelift_codegen::binemit::Reloc;
use super::crates::cranelift_object::object::write::{Object, SectionId, StandardSection};

/// On aarch64: for the page of a symbol, and for its offset in that.
pub const PAGE_RELOCATIONS: Option<[Reloc; 2]> =
    Some([Reloc::Aarch64AdrPrelPgHi21, Reloc::Aarch64AddAbsLo12Nc]);

pub fn eh_frame_section(object: &mut Object) -> SectionId {
    object.section_id(StandardSection::EhFrame)
}
