//! Up to `object` 0.39, ELF's types and flags are plain numbers.

use super::crates::cranelift_object::object::write::{Object, SectionId};
use super::crates::cranelift_object::object::{SectionFlags, SectionKind, elf};

pub const PROTECTED: u8 = elf::STV_PROTECTED;

pub fn add_writable_section(object: &mut Object, name: &str, sh_type: u32) -> SectionId {
    let section = object.add_section(Vec::new(), name.into(), SectionKind::Elf(sh_type));
    let sh_flags = (elf::SHF_ALLOC | elf::SHF_WRITE).into();
    object.section_mut(section).flags = SectionFlags::Elf { sh_flags };
    section
}
