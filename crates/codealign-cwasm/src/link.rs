//! Joins the functions into a text, and writes the file around it.

use crate::file::{ADDRESS_MAP, CONSTANTS, ENGINE, INFO, TEXT};
use crate::function::Output;
use crate::links::Target;
use crate::provenance::{self, Provenance};
use crate::{Cwasm, Error, Options, dwarf};
use object::build::elf::{Builder, SectionData};
use std::ops::Range;

/// The new text, and where each function lies in it.
pub(crate) struct Text {
    pub bytes: Vec<u8>,
    pub ranges: Vec<Range<u32>>,
}

impl Text {
    pub fn link(file: &Cwasm, functions: &[Output]) -> Result<Self, Error> {
        let mut bytes = Vec::with_capacity(file.text.len());
        let mut ranges = Vec::with_capacity(functions.len());
        let mut tail = 0;
        for function in functions {
            bytes.resize(bytes.len() + tail, 0);
            bytes.extend_from_slice(&function.gap);
            let start = bytes.len() as u32;
            bytes.extend_from_slice(&function.bytes);
            ranges.push(start..bytes.len() as u32);
            tail = function.tail as usize;
        }
        bytes.resize(bytes.len().next_multiple_of(file.page as usize), 0);
        let constants = bytes.len() as u32;
        for (function, range) in functions.iter().zip(&ranges) {
            for (_, link) in &function.links {
                let place = match link.target {
                    Target::Function(callee) => ranges[callee].start,
                    Target::Constant(offset) => constants.saturating_add(offset),
                };
                let start = range.start + link.at;
                let patched =
                    link.patch(&mut bytes[start as usize..][..link.len as usize], start, place);
                patched.ok_or(Error::TooLarge(
                    "a call would be out of reach: on aarch64 that is 128 MiB",
                ))?;
            }
        }
        Ok(Self { bytes, ranges })
    }
}

/// The file with `text` in place of its own. `provenance` is `None` if that is no different.
pub(crate) fn write(
    file: &Cwasm,
    functions: &[Output],
    text: &Text,
    provenance: Option<&Provenance>,
    options: &Options,
) -> Result<Vec<u8>, Error> {
    let _phase = tracing::debug_span!("link").entered();
    let placed: Vec<_> =
        text.ranges.iter().cloned().zip(functions.iter().map(|it| &it.metadata)).collect();
    let unwind_base = text.bytes.len() + file.sections.get(CONSTANTS).map_or(0, <[u8]>::len);
    let mut sections = file.tables.write(&placed, unwind_base as u32)?;
    sections.push((INFO, file.info.write(&text.ranges)));
    sections.push((ENGINE, engine_section(file, options)?));

    let mut builder = Builder::read64(file.bytes).map_err(Error::damaged)?;
    if file.has_dwarf && provenance.is_some() {
        dwarf::rewrite(file, functions, &mut builder)
            .map_err(|reason| Error::Dwarf(reason.to_string()))?;
    }
    let mut text_id = None;
    for section in &mut builder.sections {
        if *section.name == *TEXT.as_bytes() {
            section.data = SectionData::Data(text.bytes.as_slice().into());
            text_id = Some(section.id());
        } else if let Some((_, bytes)) =
            sections.iter_mut().find(|it| *section.name == *it.0.as_bytes())
        {
            section.data = SectionData::Data(std::mem::take(bytes).into());
        }
        let is_for_symbols = matches!(section.data, SectionData::Symbol | SectionData::String);
        section.delete = (options.omits_symbols && is_for_symbols)
            || (options.omits_address_map && *section.name == *ADDRESS_MAP.as_bytes());
    }
    for symbol in &mut builder.symbols {
        symbol.delete = options.omits_symbols;
        if symbol.section == text_id
            && symbol.st_type() != object::elf::STT_SECTION
            && let Some(function) = file.function_at(symbol.st_value as i64)
        {
            symbol.st_value = text.ranges[function].start.into();
            symbol.st_size = text.ranges[function].len() as u64;
        }
    }
    if let Some(provenance) = provenance {
        let section = builder.sections.add();
        section.name = provenance::SECTION.into();
        section.sh_type = object::elf::SHT_PROGBITS;
        section.sh_addralign = 1;
        section.data = SectionData::Data(provenance.to_bytes().into());
    }
    let mut bytes = Vec::new();
    builder.write(&mut bytes).map_err(Error::damaged)?;
    Ok(bytes)
}

/// The engine section, which is copied unless it would promise a part that is left out.
pub(crate) fn engine_section(file: &Cwasm, options: &Options) -> Result<Vec<u8>, Error> {
    let mut section = file.sections.require(ENGINE)?.to_vec();
    if options.omits_address_map {
        section[file.engine.address_map_setting] = 0;
    }
    if let Some(at) = file.engine.symbols_setting
        && options.omits_symbols
    {
        section[at] = 0;
    }
    Ok(section)
}
