//! The ways of cranelift-object 0.136 to 0.138, which write with `object` 0.40.

#[path = "standard_sections.rs"]
mod standard_sections;

use super::crates::{self, cranelift_object::object};
use object::write::{Object, SectionId};
use object::{SectionFlags, SectionKind, elf};
pub(super) use standard_sections::*;

pub(super) const PROTECTED: elf::SymbolOther = elf::SymbolOther(elf::STV_PROTECTED.0);

pub(super) fn add_writable_section(
    object: &mut Object,
    name: &str,
    sh_type: elf::SectionType,
) -> SectionId {
    let section = object.add_section(Vec::new(), name.into(), SectionKind::Data);
    let sh_flags = elf::SHF_ALLOC | elf::SHF_WRITE;
    object.section_mut(section).flags = SectionFlags::Elf { sh_type, sh_flags };
    section
}
