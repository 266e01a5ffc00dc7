//! Puts aligned functions into an ELF object.

use crate::abi::{RETURN_ADDRESS, SP};
use crate::emit::{Assembled, Target};
use crate::machine::Symbol;
use crate::{Error, Symbols};
use codealign_core::front_end::Anchor;
use codealign_core::{Aligned, Checker, Side, Start};
use cranelift_module::Linkage;
use gimli::write::{CallFrameInstruction, CommonInformationEntry, FrameDescriptionEntry};
use gimli::{Encoding, Format, Register};
use object::write::{
    self, Object, Relocation, SectionId, StandardSection, SymbolId, SymbolSection,
};
use object::{
    Architecture, BinaryFormat, Endianness, RelocationFlags, SectionKind, SymbolFlags, SymbolKind,
    SymbolScope, elf,
};

pub(crate) struct Writer {
    object: Object<'static>,
    text: SectionId,
    bytes: Vec<u8>,
    alignment: u64,
    functions: Vec<SymbolId>,
    data: Vec<SymbolId>,
    frames: Vec<Unwind>,
}

struct Unwind {
    function: SymbolId,
    size: u32,
    rules: Vec<(u32, CallFrameInstruction)>,
}

fn declare(object: &mut Object, name: &str, kind: SymbolKind, linkage: Linkage) -> SymbolId {
    let scope = match linkage {
        Linkage::Import => SymbolScope::Unknown,
        Linkage::Local => SymbolScope::Compilation,
        Linkage::Hidden => SymbolScope::Linkage,
        Linkage::Export | Linkage::Preemptible => SymbolScope::Dynamic,
    };
    let weak = linkage == Linkage::Preemptible;
    object.add_symbol(write::Symbol {
        name: name.into(),
        value: 0,
        size: 0,
        kind,
        scope,
        weak,
        section: SymbolSection::Undefined,
        flags: SymbolFlags::None,
    })
}

impl Writer {
    pub fn new(symbols: &Symbols) -> Self {
        let mut object = Object::new(BinaryFormat::Elf, Architecture::Alpha, Endianness::Little);
        let text = object.section_id(StandardSection::Text);
        let functions = symbols
            .functions
            .iter()
            .map(|(name, linkage)| declare(&mut object, name, SymbolKind::Text, *linkage))
            .collect();
        let data = symbols
            .data
            .iter()
            .map(|name| declare(&mut object, name, SymbolKind::Data, Linkage::Import))
            .collect();
        Self { object, text, bytes: Vec::new(), alignment: 4, functions, data, frames: Vec::new() }
    }

    pub fn name(&self, function: usize) -> String {
        String::from_utf8_lossy(&self.object.symbol(self.functions[function]).name).into_owned()
    }

    pub fn start(&self) -> Start {
        Start::At(self.bytes.len() as u64)
    }

    /// Returns the function's offset. With a `checker`, each moved offset is checked too.
    pub fn append(
        &mut self,
        function: usize,
        source: &Assembled,
        aligned: &Aligned,
        checker: Option<&Checker>,
    ) -> Result<u64, Error> {
        self.bytes.extend_from_slice(&aligned.gap);
        let address = self.bytes.len() as u64;
        let size = aligned.bytes.len() as u32;
        self.bytes.extend_from_slice(&aligned.bytes);
        self.alignment = self.alignment.max(aligned.alignment.bytes().into());
        self.define(self.functions[function], address, size, source.loads_gp);

        let moved = |old, side| {
            let new = aligned.offsets.map(old, side);
            checker
                .map_or(Ok(()), |checker| {
                    checker.check_anchor(&source.cfg.source, aligned, Anchor { old, new, side })
                })
                .map(|()| new)
                .map_err(codealign_core::Error::from)
        };
        let text_symbol = self.object.section_symbol(self.text);
        let mut tables = Vec::new();
        for targets in &source.tables {
            let section = self.object.section_id(StandardSection::ReadOnlyData);
            let start = self.object.append_section_data(section, &vec![0; targets.len() * 4], 4);
            tables.push((self.object.section_symbol(section), start as i64));
            for (&target, at) in targets.iter().zip((start..).step_by(4)) {
                let addend = address as i64 + i64::from(moved(target, Side::Start)?);
                self.relocate(section, at, elf::R_ALPHA_GPREL32, (text_symbol, addend))?;
            }
        }
        for &(at, kind, target) in &source.relocations {
            let target = match target {
                Target::Symbol(symbol) => (self.symbol(symbol), 0),
                Target::Table(table) => tables[table],
                Target::Addend(addend) => (text_symbol, addend),
            };
            self.relocate(self.text, address + u64::from(moved(at, Side::Start)?), kind, target)?;
        }
        let rules = source
            .unwind
            .iter()
            .map(|(at, rule)| Ok((moved(*at, Side::End)?, rule.clone())))
            .collect::<Result<_, Error>>()?;
        self.frames.push(Unwind { function: self.functions[function], size, rules });
        Ok(address)
    }

    pub fn finish(mut self) -> Result<Vec<u8>, Error> {
        self.object.set_section_data(self.text, self.bytes, self.alignment);
        let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 1 };
        let mut cie = CommonInformationEntry::new(encoding, 4, -8, Register(RETURN_ADDRESS as u16));
        cie.add_instruction(CallFrameInstruction::Cfa(Register(SP as u16), 0));
        let describe = |Unwind { function, size, rules }| {
            (function, move |address| {
                let mut entry = FrameDescriptionEntry::new(address, size);
                rules
                    .into_iter()
                    .filter(|&(at, _)| at < size)
                    .for_each(|(at, rule)| entry.add_instruction(at, rule));
                entry
            })
        };
        codealign::write_eh_frame(
            &mut self.object,
            cie,
            self.frames.into_iter().map(describe).collect(),
        );
        self.object.add_section(Vec::new(), b".note.GNU-stack".into(), SectionKind::Other);
        Ok(self.object.write()?)
    }

    fn define(&mut self, id: SymbolId, address: u64, size: u32, loads_gp: bool) {
        self.object.set_symbol_data(id, self.text, address, size.into());
        // This lets the linker turn a call into a `bsr` that skips the gp load.
        if let SymbolFlags::Elf { st_other, .. } = self.object.symbol_flags_mut(id) {
            *st_other |= if loads_gp { elf::STO_ALPHA_STD_GPLOAD } else { elf::STO_ALPHA_NOPV };
        }
    }

    fn symbol(&mut self, symbol: Symbol) -> SymbolId {
        let name = match symbol {
            Symbol::Function(index) => return self.functions[index as usize],
            Symbol::Data(index) => return self.data[index as usize],
            Symbol::LibCall(call) => cranelift_module::default_libcall_names()(call),
            Symbol::Division(name) => name.to_owned(),
        };
        self.object
            .symbol_id(name.as_bytes())
            .unwrap_or_else(|| declare(&mut self.object, &name, SymbolKind::Text, Linkage::Import))
    }

    fn relocate(
        &mut self,
        section: SectionId,
        offset: u64,
        r_type: u32,
        (symbol, addend): (SymbolId, i64),
    ) -> Result<(), Error> {
        Ok(self.object.add_relocation(
            section,
            Relocation { offset, symbol, addend, flags: RelocationFlags::Elf { r_type } },
        )?)
    }
}
