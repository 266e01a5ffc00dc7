//! Makes room for dead bytes after each section of code in an object or an archive.
//!
//! A section is copied to the end of its file, with spare bytes behind it. After that, one number in
//! its header says how many of those it takes in. No symbol or relocation changes.

use anyhow::Result;
use ar_archive_writer::{
    ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream,
};
use codealign_core::{CACHE_LINE, names};
use object::read::archive::ArchiveFile;
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, SymbolKind, elf};
use std::collections::HashMap;

/// The most room after a section: a page.
pub(super) const MOST_ROOM: u64 = 4096;
/// Where `sh_offset` and `sh_size` are in a section's header.
const OFFSET_FIELD: usize = 24;
const SIZE_FIELD: usize = 32;
/// An object with no other sections has no constructors, and no tables that are read in link order.
const ORDERLESS: [&str; 9] = [
    ".text",
    ".data",
    ".bss",
    ".rodata",
    ".eh_frame",
    ".tdata",
    ".tbss",
    ".gcc_except_table",
    ".note",
];

#[derive(Clone, Debug)]
pub(super) struct CodeSection {
    /// Where its size is written in the file, and where its room starts.
    pub size_field: usize,
    pub room_start: usize,
    pub size: u64,
    /// A power of two.
    pub room: u64,
    pub alignment: u64,
    pub functions: usize,
    /// A checksum of the name of its largest function, and that function's offset.
    pub anchor: (u32, u64),
}

#[derive(Default)]
pub(super) struct Roomy {
    pub bytes: Vec<u8>,
    pub sections: Vec<CodeSection>,
    /// Whether it is an object whose place among others cannot change what the program does.
    pub is_orderless: bool,
}

/// `None` if the file has code that is compiled only as it is linked.
pub(super) fn make_room(bytes: &[u8]) -> Result<Option<Roomy>> {
    let Ok(archive) = ArchiveFile::parse(bytes) else { return in_object(bytes) };
    let (mut members, mut sections) = (Vec::new(), Vec::new());
    for member in archive.members() {
        let member = member?;
        let Some(roomy) = in_object(member.data(bytes)?)? else { return Ok(None) };
        members.push((String::from_utf8_lossy(member.name()).into_owned(), roomy.bytes));
        sections.push(roomy.sections);
    }
    let bytes = write_archive(members)?;
    for (member, sections) in ArchiveFile::parse(&*bytes)?.members().zip(&mut sections) {
        let start = member?.file_range().0 as usize;
        sections.iter_mut().for_each(|it| {
            (it.size_field, it.room_start) = (it.size_field + start, it.room_start + start)
        });
    }
    Ok(Some(Roomy { bytes, sections: sections.concat(), is_orderless: false }))
}

pub(super) fn write_archive(members: Vec<(String, Vec<u8>)>) -> Result<Vec<u8>> {
    let members = members
        .into_iter()
        .map(|(name, bytes)| NewArchiveMember::new(bytes, &DEFAULT_OBJECT_READER, name));
    let mut out = std::io::Cursor::new(Vec::new());
    write_archive_to_stream(
        &mut out,
        &Vec::from_iter(members),
        ArchiveKind::Gnu,
        false,
        Some(false),
    )?;
    Ok(out.into_inner())
}

fn in_object(bytes: &[u8]) -> Result<Option<Roomy>> {
    let mut roomy = Roomy { bytes: bytes.to_vec(), ..Roomy::default() };
    let Ok(file) = ElfFile64::<Endianness>::parse(bytes) else {
        return Ok(Some(roomy).filter(|_| !codealign_audit::is_bitcode(bytes)));
    };
    let endian = file.endian();
    let mut functions = HashMap::<_, Vec<_>>::new();
    for symbol in file.symbols().filter(|it| it.kind() == SymbolKind::Text) {
        functions.entry(symbol.section_index()).or_default().push((
            symbol.size(),
            symbol.address(),
            symbol.name().unwrap_or_default(),
        ));
    }
    // Of two weak definitions, the first that the linker sees is the one.
    roomy.is_orderless =
        !file.symbols().any(|it| (it.is_weak() && !it.is_undefined()) || it.is_common());
    for section in file.sections() {
        let (name, flags) =
            (section.name().unwrap_or_default(), section.elf_section_header().sh_flags(endian));
        if name.starts_with(".gnu.lto_") {
            return Ok(None);
        }
        let is_loaded = flags & u64::from(elf::SHF_ALLOC) != 0;
        roomy.is_orderless &= !is_loaded || ORDERLESS.iter().any(|it| name.starts_with(it));
        // Control runs from one part of `.init` into the next, and other names may be tables.
        let is_code = (name == ".text" || name.starts_with(".text."))
            && flags & u64::from(elf::SHF_EXECINSTR) != 0;
        let Some(code) = section.data().ok().filter(|code| is_code && !code.is_empty()) else {
            continue;
        };
        let header = file.elf_header().e_shoff(endian) as usize
            + section.index().0 * size_of::<elf::SectionHeader64<Endianness>>();
        let start = roomy.bytes.len().next_multiple_of(16);
        roomy.bytes.resize(start, 0);
        roomy.bytes[header + OFFSET_FIELD..][..8].copy_from_slice(&(start as u64).to_le_bytes());
        roomy.bytes.extend_from_slice(code);
        let room = (section.size() / 8).next_power_of_two().clamp(CACHE_LINE.into(), MOST_ROOM);
        roomy.bytes.resize(start + code.len() + room as usize, super::FILL);
        let mut own = functions.remove(&Some(section.index())).unwrap_or_default();
        own.sort_unstable();
        own.dedup_by_key(|&mut (_, address, _)| address);
        let (_, offset, largest) = own.last().copied().unwrap_or((0, 0, name));
        roomy.sections.push(CodeSection {
            size_field: header + SIZE_FIELD,
            room_start: start + code.len(),
            size: section.size(),
            room,
            alignment: section.align().max(1),
            functions: own.len(),
            anchor: (crc32fast::hash(names::steady(largest).as_bytes()), offset),
        });
    }
    roomy.is_orderless &= !roomy.sections.is_empty();
    Ok(Some(roomy))
}
