//! Reads a `.cwasm`: its sections, its functions, and all that names a place in its code.

use crate::Error;
use crate::engine::Engine;
use crate::info::{Function, Info, Symbol};
use crate::provenance::{self, Provenance};
use crate::release::ReleaseOptions;
use crate::tables::{Metadata, Tables};
use crate::wasm::Bodies;
use codealign_core::Arch;
use object::read::elf::ElfFile64;
use object::{Architecture, LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind};
use std::collections::BTreeMap;

pub(crate) const TEXT: &str = ".text";
pub(crate) const ENGINE: &str = ".wasmtime.engine";
pub(crate) const INFO: &str = ".wasmtime.info";
pub(crate) const ADDRESS_MAP: &str = ".wasmtime.addrmap";
pub(crate) const TRAPS: &str = ".wasmtime.traps";
pub(crate) const STACK_MAPS: &str = ".wasmtime.stackmap";
pub(crate) const EXCEPTIONS: &str = ".wasmtime.exceptions";
pub(crate) const FRAMES: &str = ".wasmtime.frames";
pub(crate) const CONSTANTS: &str = ".wasmtime.constants";
pub(crate) const EH_FRAME: &str = ".eh_frame";
pub(crate) const PDATA: &str = ".pdata";
pub(crate) const XDATA: &str = ".xdata";
const NAMES: &str = ".name.wasm";

/// The sections that hold or name code.
const MOVED: [&str; 13] = [
    TEXT,
    INFO,
    ADDRESS_MAP,
    TRAPS,
    STACK_MAPS,
    EXCEPTIONS,
    FRAMES,
    EH_FRAME,
    PDATA,
    XDATA,
    ".symtab",
    ".strtab",
    ".shstrtab",
];
/// Those that do not.
pub(crate) const COPIED: [&str; 7] = [
    CONSTANTS,
    NAMES,
    ".wasmtime.bti",
    ".rodata.wasm",
    ".wasmtime.dwarf",
    ".wasmtime.wasm_bytecode",
    ".wasmtime.wasm_bytecode_ends",
];

/// Calls reach 2 GiB on x86-64, and guest debugging keeps offsets in 31 bits.
pub(crate) const MAX_TEXT_BYTES: u32 = i32::MAX as u32;

/// Whether `bytes` start as Wasmtime's output does: as an ELF file for its own ABI.
pub fn is_cwasm(bytes: &[u8]) -> bool {
    const WASMTIME_ABI: u8 = 200;
    bytes.starts_with(b"\x7fELF") && bytes.get(7) == Some(&WASMTIME_ABI)
}

#[derive(Clone, Copy, Debug)]
struct Section<'a> {
    bytes: &'a [u8],
    offset: u64,
    alignment: u64,
}

/// A file's sections, by name.
#[derive(Debug)]
pub(crate) struct Sections<'a>(BTreeMap<&'a str, Section<'a>>);

impl<'a> Sections<'a> {
    fn read(file: &ElfFile64<'a, LittleEndian>) -> Result<Self, Error> {
        let mut sections = BTreeMap::new();
        for section in file.sections() {
            let name = section.name().map_err(Error::damaged)?;
            let bytes = section.data().map_err(Error::damaged)?;
            let offset = section.file_range().map_or(0, |(offset, _)| offset);
            let alignment = section.align().max(1);
            // No page is larger, and the output is padded to each of these.
            if !alignment.is_power_of_two() || alignment > 1 << 16 {
                return Err(Error::damaged(format!("{name:?} has an alignment of {alignment}")));
            }
            if sections.insert(name, Section { bytes, offset, alignment }).is_some() {
                return Err(Error::damaged(format!("it has two sections called {name:?}")));
            }
        }
        Ok(Self(sections))
    }

    fn ensure_all_are_known(&self) -> Result<(), Error> {
        let is_known = |name: &str| {
            MOVED.contains(&name)
                || COPIED.contains(&name)
                || [ENGINE, provenance::SECTION].contains(&name)
                || crate::dwarf::is_section(name)
        };
        match self.0.keys().find(|name| !is_known(name)) {
            Some(name) => Err(Error::UnknownSection((*name).into())),
            None => Ok(()),
        }
    }

    pub fn get(&self, name: &str) -> Option<&'a [u8]> {
        self.0.get(name).map(|section| section.bytes)
    }

    pub fn require(&self, name: &str) -> Result<&'a [u8], Error> {
        self.get(name).ok_or_else(|| Error::damaged(format!("it has no section {name}")))
    }

    /// How far past the start of the text a section lies, if the file has it.
    pub fn distance_from_text(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.offset.checked_sub(self.0.get(TEXT)?.offset)
    }
}

/// A module or a component that Wasmtime has compiled.
#[derive(Debug)]
pub struct Cwasm<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) release_options: ReleaseOptions,
    pub(crate) sections: Sections<'a>,
    pub(crate) engine: Engine,
    pub(crate) is_component: bool,
    pub(crate) has_dwarf: bool,
    pub(crate) text: &'a [u8],
    /// The text is a whole number of these.
    pub(crate) page: u32,
    pub(crate) info: Info<'a>,
    pub(crate) tables: Tables<'a>,
    /// For each function.
    pub(crate) metadata: Vec<Metadata>,
    pub(crate) provenance: Option<Provenance>,
    pub(crate) bodies: Option<Bodies<'a>>,
}

impl<'a> Cwasm<'a> {
    /// Reads `bytes`. Fails if they are damaged, are from a release or a compiler that we do not know, or
    /// have a section that we do not know.
    pub fn read(bytes: &'a [u8], release_options: ReleaseOptions) -> Result<Self, Error> {
        let _phase = tracing::debug_span!("read").entered();
        if !is_cwasm(bytes) {
            return Err(Error::NotCwasm);
        }
        if bytes[5] == object::elf::ELFDATA2MSB {
            return Err(Error::Unsupported("a big-endian processor".into()));
        }
        let file = ElfFile64::<LittleEndian>::parse(bytes).map_err(Error::damaged)?;
        let sections = Sections::read(&file)?;
        let engine = Engine::read(sections.require(ENGINE)?, release_options)?;
        sections.ensure_all_are_known()?;
        let machine =
            if engine.arch == Arch::X86_64 { Architecture::X86_64 } else { Architecture::Aarch64 };
        if file.architecture() != machine {
            return Err(Error::damaged(
                "its header and its engine section name different processors",
            ));
        }

        let text = sections.require(TEXT)?;
        let page = sections.0[TEXT].alignment as u32;
        if text.len() > MAX_TEXT_BYTES as usize {
            return Err(Error::Unsupported("over 2 GiB of text".into()));
        }
        if page < 4096 || !text.len().is_multiple_of(page as usize) {
            return Err(Error::damaged("its text is not made of whole pages"));
        }
        if sections.distance_from_text(CONSTANTS).is_some_and(|it| it != text.len() as u64) {
            return Err(Error::damaged("its constants do not follow its text"));
        }
        let provenance = sections.get(provenance::SECTION).map(Provenance::from_bytes);
        let is_component = is_component(&file);
        let info = Info::read(&crate::info::Source {
            section: sections.require(INFO)?,
            layout: engine.release.info,
            is_component,
            text,
            page,
            has_fill: provenance.is_some(),
            symbols: &function_symbols(&file)?,
            names: sections.get(NAMES).unwrap_or_default(),
        })?;
        let (tables, metadata) = Tables::read(&sections, &engine, &info.functions)?;
        let has_dwarf = sections.0.keys().any(|name| crate::dwarf::is_section(name));
        Ok(Self {
            bytes,
            has_dwarf,
            release_options,
            sections,
            engine,
            is_component,
            text,
            page,
            info,
            tables,
            metadata,
            provenance,
            bodies: None,
        })
    }

    /// The instruction set.
    pub fn arch(&self) -> Arch {
        self.engine.arch
    }

    /// The triple that it was compiled for.
    pub fn target(&self) -> &str {
        &self.engine.target
    }

    /// Its functions and trampolines, in the order of their addresses.
    pub fn functions(&self) -> &[Function] {
        &self.info.functions
    }

    /// Where its text lies in the file.
    pub fn text_range(&self) -> std::ops::Range<u64> {
        let start = self.sections.0[TEXT].offset;
        start..start + self.text.len() as u64
    }

    /// What laid it out, if it is codealign's output.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.provenance.as_ref()
    }

    pub(crate) fn code_of(&self, function: usize) -> &'a [u8] {
        let range = &self.info.functions[function].range;
        &self.text[range.start as usize..range.end as usize]
    }

    /// The index of the function that starts at `offset`.
    pub(crate) fn function_at(&self, offset: i64) -> Option<usize> {
        self.info.functions.binary_search_by_key(&offset, |it| it.range.start.into()).ok()
    }
}

fn is_component(file: &ElfFile64<LittleEndian>) -> bool {
    const COMPONENT: u32 = 2;
    matches!(file.flags(), object::FileFlags::Elf { e_flags, .. } if e_flags & COMPONENT != 0)
}

/// The symbols of its functions, in the order of their addresses.
fn function_symbols<'a>(file: &ElfFile64<'a, LittleEndian>) -> Result<Vec<Symbol<'a>>, Error> {
    let text = file.section_by_name(TEXT).map(|section| section.index());
    let mut symbols = Vec::new();
    for symbol in
        file.symbols().filter(|it| it.section_index() == text && it.kind() != SymbolKind::Section)
    {
        let start = u32::try_from(symbol.address()).ok();
        let end =
            symbol.address().checked_add(symbol.size()).and_then(|end| u32::try_from(end).ok());
        let (start, end) =
            start.zip(end).ok_or_else(|| Error::damaged("a symbol lies outside its text"))?;
        symbols.push(Symbol { name: symbol.name().map_err(Error::damaged)?, range: start..end });
    }
    symbols.sort_by_key(|symbol| symbol.range.start);
    Ok(symbols)
}
