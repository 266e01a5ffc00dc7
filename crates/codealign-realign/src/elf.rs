//! Writes an object again with new text. Every section and symbol keeps its index, and every
//! relocation its place in line, so groups and `LITUSE` chains need no care.

use crate::moves::Moves;
use anyhow::{Context, Result, ensure};
use codealign_audit::for_realign::eh_frame;
use codealign_core::Side;
use object::elf::{self, FileHeader64, Rela64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable, SymbolTable};
use object::{LittleEndian as LE, SectionIndex, SymbolIndex, pod};
use std::borrow::Cow;
use std::collections::HashMap;

type Header = FileHeader64<LE>;

struct Rewriter<'a> {
    old: &'a [u8],
    sections: SectionTable<'a, Header>,
    symbols: SymbolTable<'a, Header>,
    moves: &'a Moves<'a>,
    /// The new contents of each section.
    contents: Vec<Cow<'a, [u8]>>,
    frames: HashMap<usize, eh_frame::Rewritten>,
}

pub(super) fn rewrite(old: &[u8], moves: &Moves) -> Result<Vec<u8>> {
    let header = Header::parse(old)?;
    ensure!(header.e_phnum.get(LE) == 0, "it has program headers");
    let sections = header.sections(LE, old)?;
    let contents = sections
        .iter()
        .map(|section| section.data(LE, old).map(Cow::Borrowed))
        .collect::<Result<_, _>>()?;
    let mut rewriter = Rewriter {
        old,
        sections,
        symbols: sections.symbols(LE, old, elf::SHT_SYMTAB)?,
        moves,
        contents,
        frames: HashMap::new(),
    };
    for (index, section) in sections.enumerate() {
        match section.sh_type(LE) {
            elf::SHT_RELA => rewriter.relocations(index, section)?,
            elf::SHT_NULL
            | elf::SHT_PROGBITS
            | elf::SHT_SYMTAB
            | elf::SHT_STRTAB
            | elf::SHT_NOTE
            | elf::SHT_NOBITS
            | elf::SHT_INIT_ARRAY..=elf::SHT_SYMTAB_SHNDX
            | elf::SHT_GNU_ATTRIBUTES => {}
            other => anyhow::bail!("its section type {other:#x} is unknown"),
        }
    }
    rewriter.symbol_table()?;
    Ok(rewriter.write(header))
}

impl Rewriter<'_> {
    /// The section that a symbol lies in, and its value.
    fn place_of(&self, index: usize) -> Result<(usize, u64)> {
        let symbol = match self.symbols.symbols().get(index) {
            Some(symbol) if index > 0 => symbol,
            _ => return Ok((0, 0)),
        };
        Ok((
            self.symbols
                .symbol_section(LE, symbol, SymbolIndex(index))?
                .map_or(0, |section| section.0),
            symbol.st_value.get(LE),
        ))
    }

    /// The new value of symbol `index`. A section's own symbol stays at its start.
    fn new_value(&self, index: usize) -> Result<u64> {
        let (section, value) = self.place_of(index)?;
        Ok(match (self.moves.of(section), self.frames.get(&section)) {
            _ if section == 0 || self.symbols.symbols()[index].st_type() == elf::STT_SECTION => {
                value
            }
            (Some(layout), _) => layout.map(value as u32, Side::Start).into(),
            (_, Some(frames)) => frames.map(value as usize) as u64,
            _ => value,
        })
    }

    fn relocations(&mut self, index: SectionIndex, section: &SectionHeader64<LE>) -> Result<()> {
        let owner = section.info_link(LE);
        let mut relocations: Vec<Rela64<LE>> = section.data_as_array(LE, self.old)?.to_vec();
        if self.sections.section_name(LE, self.sections.section(owner)?)? == b".eh_frame" {
            self.frame_section(owner, &relocations)?;
        }
        for relocation in &mut relocations {
            let at = relocation.r_offset.get(LE);
            let addend = relocation.r_addend.get(LE);
            let symbol = relocation.r_sym(LE, false) as usize;
            let own = self.moves.of(owner.0);
            let new_at = match (own, self.frames.get(&owner.0)) {
                (Some(layout), _) => layout.map(at as u32, Side::Start).into(),
                (_, Some(frames)) => frames.map(at as usize) as u64,
                _ => at,
            };
            let (section, value) = self.place_of(symbol)?;
            let new_addend = match (relocation.r_type(LE, false), self.moves.of(section)) {
                (elf::R_ALPHA_NONE | elf::R_ALPHA_LITUSE, _) => addend,
                // The distance from the `ldah` to its `lda`.
                (elf::R_ALPHA_GPDISP, _) => {
                    i64::from(
                        own.context("a gp load lies outside the text")?
                            .map(at.wrapping_add_signed(addend) as u32, Side::Start),
                    ) - new_at as i64
                }
                (_, Some(layout)) => {
                    i64::from(layout.map(value.wrapping_add_signed(addend) as u32, Side::Start))
                        - self.new_value(symbol)? as i64
                }
                (_, None) => addend,
            };
            relocation.r_offset.set(LE, new_at);
            relocation.r_addend.set(LE, new_addend);
        }
        self.contents[index.0] = pod::bytes_of_slice(&relocations).to_vec().into();
        Ok(())
    }

    fn frame_section(&mut self, index: SectionIndex, relocations: &[Rela64<LE>]) -> Result<()> {
        let by_offset: HashMap<_, _> = relocations
            .iter()
            .map(|relocation| (relocation.r_offset.get(LE) as usize, relocation))
            .collect();
        let distances = |start_field| {
            let relocation = by_offset.get(&start_field)?;
            let (section, value) = self.place_of(relocation.r_sym(LE, false) as usize).ok()?;
            let layout = self.moves.of(section)?;
            let start = value.wrapping_add_signed(relocation.r_addend.get(LE)) as u32;
            // A rule holds from the end of the instruction that made it true.
            Some(move |distance: u32| {
                layout
                    .map(start.saturating_add(distance), Side::End)
                    .saturating_sub(layout.map(start, Side::Start))
            })
        };
        let mut rewritten = eh_frame::rewrite(&self.contents[index.0], distances)?;
        self.contents[index.0] = std::mem::take(&mut rewritten.bytes).into();
        self.frames.insert(index.0, rewritten);
        Ok(())
    }

    fn symbol_table(&mut self) -> Result<()> {
        let mut symbols: Vec<Sym64<LE>> = self.symbols.symbols().to_vec();
        for (index, symbol) in symbols.iter_mut().enumerate().skip(1) {
            let (section, value) = self.place_of(index)?;
            let new_value = self.new_value(index)?;
            let size = symbol.st_size.get(LE);
            symbol.st_value.set(LE, new_value);
            if size > 0
                && let Some(layout) = self.moves.of(section)
            {
                symbol.st_size.set(
                    LE,
                    u64::from(layout.map(value.saturating_add(size) as u32, Side::End))
                        .saturating_sub(new_value),
                );
            }
        }
        if !symbols.is_empty() {
            self.contents[self.symbols.section().0] = pod::bytes_of_slice(&symbols).to_vec().into();
        }
        Ok(())
    }

    fn write(self, header: &Header) -> Vec<u8> {
        let mut out = vec![0; size_of::<Header>()];
        let mut headers: Vec<_> = self.sections.iter().copied().collect();
        for (index, section) in headers.iter_mut().enumerate().skip(1) {
            let layout = self.moves.of(index);
            if let Some(layout) = layout {
                section.sh_addralign.set(LE, layout.alignment.bytes().into());
            }
            out.resize(out.len().next_multiple_of(8), 0);
            section.sh_offset.set(LE, out.len() as u64);
            if section.sh_type(LE) != elf::SHT_NOBITS {
                let contents = layout.map_or(&*self.contents[index], |layout| &layout.bytes);
                section.sh_size.set(LE, contents.len() as u64);
                out.extend_from_slice(contents);
            }
        }
        out.resize(out.len().next_multiple_of(8), 0);
        let mut header = *header;
        header.e_shoff.set(LE, out.len() as u64);
        out[..size_of::<Header>()].copy_from_slice(pod::bytes_of(&header));
        out.extend_from_slice(pod::bytes_of_slice(&headers));
        out
    }
}
