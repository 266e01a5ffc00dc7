//! Makes room for dead bytes after the sections of code and of data in an object or an archive.
//!
//! A section is copied to the end of its file, with spare bytes behind it. After that, one number in
//! its header says how many of those it takes in. No symbol or relocation changes.

use anyhow::Result;
use ar_archive_writer::{
    ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream,
};
use codealign_core::{CACHE_LINE, names};
use object::read::archive::ArchiveFile;
use object::read::elf::{ElfFile64, ElfSection64, FileHeader, SectionHeader};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, SymbolKind, U16, U32, U64, elf};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Dead bytes among code trap.
pub(super) const FILL: u8 = if cfg!(target_arch = "x86_64") { 0xcc } else { 0 };
/// The most room after a section: a page.
const MOST_ROOM: u64 = 4096;
/// Smaller data keeps its neighbours, or each variable would get a line to itself.
const SMALLEST_MOVED_DATA: u64 = CACHE_LINE as u64 / 2;

/// An empty section that goes ahead of the others of its kind, so that the first of those can move too.
struct Lead {
    name: &'static str,
    /// The section of the output that it joins.
    output: &'static str,
    kind: u32,
    flags: u32,
}

impl Lead {
    fn contents(&self) -> Contents {
        if self.flags == elf::SHF_EXECINSTR { Contents::Code } else { Contents::Data }
    }
}

const LEADS: [Lead; 4] = [
    // Linkers put code of this name first.
    Lead {
        name: ".text.unlikely",
        output: ".text",
        kind: elf::SHT_PROGBITS,
        flags: elf::SHF_EXECINSTR,
    },
    Lead { name: ".rodata", output: ".rodata", kind: elf::SHT_PROGBITS, flags: 0 },
    Lead { name: ".data", output: ".data", kind: elf::SHT_PROGBITS, flags: elf::SHF_WRITE },
    Lead { name: ".bss", output: ".bss", kind: elf::SHT_NOBITS, flags: elf::SHF_WRITE },
];

type Header = elf::SectionHeader64<Endianness>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contents {
    Code,
    Data,
}

#[derive(Clone, Debug)]
pub(super) struct Section {
    pub contents: Contents,
    /// Equal for sections with the same bytes, which a linker may fold into one.
    pub checksum: u64,
    /// Where its size is written in the file, and where its room starts.
    pub size_field: usize,
    pub room_start: usize,
    pub size: u64,
    /// A power of two.
    pub room: u64,
    pub alignment: u64,
    pub functions: usize,
    pub anchor: Anchor,
}

impl Section {
    /// Tells linkers to leave this section of `file` out.
    pub fn exclude(&self, file: &mut [u8]) {
        let header = self.size_field - std::mem::offset_of!(Header, sh_size);
        file[header + std::mem::offset_of!(Header, sh_flags)..][..8]
            .copy_from_slice(&u64::from(elf::SHF_EXCLUDE).to_le_bytes());
    }
}

/// The largest function in a section, by which that is known in another build.
#[derive(Clone, Copy, Debug)]
pub(super) struct Anchor {
    pub name_checksum: u32,
    pub offset: u64,
}

/// A file with room.
#[derive(Default)]
pub(super) struct Roomy {
    pub bytes: Vec<u8>,
    pub sections: Vec<Section>,
    /// Whether it holds code that is compiled only as it is linked. Such a file is left as it is.
    pub needs_lto: bool,
}

pub(super) fn make_room(bytes: &[u8]) -> Result<Roomy> {
    let Ok(archive) = ArchiveFile::parse(bytes) else { return Ok(in_object(bytes)) };
    // The linker opens the members of a thin archive as files of their own.
    if archive.is_thin() {
        return Ok(Roomy::default());
    }
    let mut members = Vec::new();
    let mut sections = Vec::new();
    for member in archive.members() {
        let member = member?;
        let roomy = in_object(member.data(bytes)?);
        if roomy.needs_lto {
            return Ok(Roomy { needs_lto: true, ..Roomy::default() });
        }
        let name = String::from_utf8_lossy(member.name()).into_owned();
        members.push(NewArchiveMember::new(roomy.bytes, &DEFAULT_OBJECT_READER, name));
        sections.push(roomy.sections);
    }
    let mut written = std::io::Cursor::new(Vec::new());
    write_archive_to_stream(&mut written, &members, ArchiveKind::Gnu, false, Some(false))?;
    let bytes = written.into_inner();
    for (member, sections) in ArchiveFile::parse(&*bytes)?.members().zip(&mut sections) {
        let start = member?.file_range().0 as usize;
        for section in sections {
            section.size_field += start;
            section.room_start += start;
        }
    }
    Ok(Roomy { bytes, sections: sections.concat(), needs_lto: false })
}

/// Whether dead bytes may follow `section`, and if so what it holds. Control runs from one part of `.init` into
/// the next, and sections with names of their own may be parts of one table.
fn movable_contents(section: &ElfSection64<Endianness>, flags: u64) -> Option<Contents> {
    let name = section.name().ok()?;
    let is_among = |families: &[&str]| {
        let is_of = |family| {
            name.strip_prefix(family).is_some_and(|it| it.is_empty() || it.starts_with('.'))
        };
        families.iter().any(|&family| is_of(family))
    };
    let has = |flag: u32| flags & u64::from(flag) != 0;
    if section.size() == 0
        || !has(elf::SHF_ALLOC)
        || has(elf::SHF_MERGE | elf::SHF_TLS | elf::SHF_LINK_ORDER)
    {
        return None;
    }
    if has(elf::SHF_EXECINSTR) {
        return is_among(&[".text"]).then_some(Contents::Code);
    }
    const DATA: [&str; 3] = [".data", ".rodata", ".bss"];
    let is_worth_moving = section.size() >= SMALLEST_MOVED_DATA || DATA.contains(&name);
    (is_among(&DATA) && is_worth_moving).then_some(Contents::Data)
}

fn in_object(bytes: &[u8]) -> Roomy {
    let mut roomy = Roomy { bytes: bytes.to_vec(), ..Roomy::default() };
    let Ok(file) = ElfFile64::<Endianness>::parse(bytes) else {
        return Roomy { needs_lto: codealign_audit::is_bitcode(bytes), ..roomy };
    };
    if file.sections().any(|it| it.name().is_ok_and(|name| name.starts_with(".gnu.lto_"))) {
        return Roomy { needs_lto: true, ..roomy };
    }
    let endian = file.endian();
    let mut functions = HashMap::<_, Vec<_>>::new();
    for symbol in file.symbols().filter(|it| it.kind() == SymbolKind::Text) {
        functions.entry(symbol.section_index()).or_default().push(symbol);
    }
    for section in file.sections() {
        let flags = section.elf_section_header().sh_flags(endian);
        let Some(contents) = movable_contents(&section, flags) else { continue };
        let Ok(data) = section.data() else { continue };
        let (room, fill) = match contents {
            Contents::Code => {
                ((section.size() / 8).next_power_of_two().clamp(CACHE_LINE.into(), MOST_ROOM), FILL)
            }
            Contents::Data => (CACHE_LINE.into(), 0),
        };
        let header =
            file.elf_header().e_shoff(endian) as usize + section.index().0 * size_of::<Header>();
        let start = roomy.append(data, room, fill);
        roomy.bytes[header + std::mem::offset_of!(Header, sh_offset)..][..8]
            .copy_from_slice(&(start as u64).to_le_bytes());

        let mut own = functions.remove(&Some(section.index())).unwrap_or_default();
        own.sort_unstable_by_key(|it| (it.size(), it.address()));
        own.dedup_by_key(|it| it.address());
        let name = own.last().map_or(section.name(), |it| it.name()).unwrap_or_default();
        let mut hasher = DefaultHasher::new();
        (contents == Contents::Code, section.size(), data).hash(&mut hasher);
        roomy.sections.push(Section {
            contents,
            checksum: hasher.finish(),
            size_field: header + std::mem::offset_of!(Header, sh_size),
            room_start: start + data.len(),
            size: section.size(),
            room,
            alignment: section.align().max(1),
            functions: own.len(),
            anchor: Anchor {
                name_checksum: crc32fast::hash(names::steady(name).as_bytes()),
                offset: own.last().map_or(0, |it| it.address()),
            },
        });
    }
    roomy
}

impl Roomy {
    /// Adds `data` and then `room` bytes of `fill` to the file, and returns where they start.
    fn append(&mut self, data: &[u8], room: u64, fill: u8) -> usize {
        let start = self.bytes.len().next_multiple_of(16);
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(data);
        self.bytes.resize(self.bytes.len() + room as usize, fill);
        start
    }

    /// Gives an object a lead for each of the `outputs` that has such `contents`. Returns `None` if the file is no
    /// object that can have more sections.
    pub fn add_leads(&mut self, contents: Contents, outputs: &[String]) -> Option<()> {
        let is_wanted = |lead: &&Lead| {
            lead.contents() == contents && outputs.iter().any(|name| name == lead.output)
        };
        LEADS.iter().filter(is_wanted).try_for_each(|lead| self.add_lead(lead))
    }

    fn add_lead(&mut self, lead: &Lead) -> Option<()> {
        let original = self.bytes.clone();
        let mut header = *elf::FileHeader64::<Endianness>::parse(&*original).ok()?;
        let endian = header.endian().ok()?;
        let mut table = header.section_headers(endian, &*original).ok()?.to_vec();
        if table.len() + 1 >= elf::SHN_LORESERVE.into() {
            return None;
        }
        let names = table.get_mut(usize::from(header.e_shstrndx(endian)))?;
        let old_names = names.data(endian, &*original).ok()?;
        let new_names = [old_names, lead.name.as_bytes(), &[0]].concat();
        names.sh_offset = U64::new(endian, self.append(&new_names, 0, 0) as u64);
        names.sh_size = U64::new(endian, new_names.len() as u64);

        let contents = lead.contents();
        let (room, fill) = match contents {
            Contents::Code => (MOST_ROOM, FILL),
            Contents::Data => (CACHE_LINE.into(), 0),
        };
        let room_start = self.append(&[], room, fill);
        // Nothing refers to it, so `--gc-sections` would drop it unless it is to be retained.
        let flags = lead.flags | elf::SHF_ALLOC | elf::SHF_GNU_RETAIN;
        table.push(Header {
            sh_name: U32::new(endian, old_names.len() as u32),
            sh_type: U32::new(endian, lead.kind),
            sh_flags: U64::new(endian, flags.into()),
            sh_addr: U64::default(),
            sh_offset: U64::new(endian, room_start as u64),
            sh_size: U64::default(),
            sh_link: U32::default(),
            sh_info: U32::default(),
            sh_addralign: U64::new(endian, 1),
            sh_entsize: U64::default(),
        });
        let old_table = header.e_shoff(endian) as usize;
        let new_table = self.append(object::bytes_of_slice(&table), 0, 0);
        for section in &mut self.sections {
            section.size_field = section.size_field - old_table + new_table;
        }
        header.e_shoff = U64::new(endian, new_table as u64);
        header.e_shnum = U16::new(endian, table.len() as u16);
        header.e_ident.os_abi = elf::ELFOSABI_GNU;
        self.bytes[..size_of_val(&header)].copy_from_slice(object::bytes_of(&header));
        let own_header = new_table + (table.len() - 1) * size_of::<Header>();
        self.sections.push(Section {
            contents,
            checksum: crc32fast::hash(lead.name.as_bytes()).into(),
            size_field: own_header + std::mem::offset_of!(Header, sh_size),
            room_start,
            size: 0,
            room,
            alignment: 1,
            functions: 0,
            anchor: Anchor { name_checksum: 0, offset: 0 },
        });
        Some(())
    }
}
