//! The ways of cranelift-object 0.123, which writes with `object` 0.37.

#[path = "untyped_flags.rs"]
mod untyped_flags;

use super::crates::{self, cranelift_codegen::binemit::Reloc, cranelift_object::object};
use object::write::{Object, SectionId};
use object::{BinaryFormat, SectionFlags, SectionKind, macho};
pub(super) use untyped_flags::*;

/// It has no relocation for the page of a symbol, or for its offset in that.
pub(super) const PAGE_RELOCATIONS: Option<[Reloc; 2]> = None;

pub(super) fn eh_frame_section(object: &mut Object) -> SectionId {
    if object.format() != BinaryFormat::MachO {
        return object.add_section(Vec::new(), b".eh_frame".into(), SectionKind::ReadOnlyData);
    }
    let section =
        object.add_section(b"__TEXT".into(), b"__eh_frame".into(), SectionKind::ReadOnlyData);
    let flags = macho::S_COALESCED
        | macho::S_ATTR_LIVE_SUPPORT
        | macho::S_ATTR_NO_TOC
        | macho::S_ATTR_STRIP_STATIC_SYMS;
    object.section_mut(section).flags = SectionFlags::MachO { flags };
    section
}
