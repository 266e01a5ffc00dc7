//! Moves native debug information after the code.
//!
//! Such code keeps its order, so each range stays one range. Wasmtime writes every address as a relocation against
//! a function's symbol, and the sizes and the line table as distances. Those vary in width, so the sections are
//! converted whole, by gimli.

use crate::Cwasm;
use crate::function::Output;
use crate::unwind::call_frames;
use codealign_core::{Arch, Side};
use gimli::write::{
    self, Address, AttributeValue, ConvertError, ConvertLineRow, ConvertResult, ConvertUnit,
    ConvertUnitEntry, EndianVec, RelocateWriter, RelocationTarget, UnitEntryId,
};
use gimli::{EndianSlice, LittleEndian, SectionId};
use object::build::elf::{Builder, Relocation, SectionData, Symbol};
use object::elf;
use std::collections::HashMap;

/// The sections that Wasmtime writes.
const SECTIONS: [&str; 11] = [
    ".debug_abbrev",
    ".debug_frame",
    ".debug_info",
    ".debug_line",
    ".debug_line_str",
    ".debug_loc",
    ".debug_loclists",
    ".debug_ranges",
    ".debug_rnglists",
    ".debug_str",
    ".debug_str_offsets",
];
const FRAMES: &str = ".debug_frame";

type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// Whether `name` is one of those sections, or holds its relocations.
pub(crate) fn is_section(name: &str) -> bool {
    SECTIONS.contains(&name.strip_prefix(".rela").unwrap_or(name))
}

/// A place in the source. While the sections are read, its address is the two numbers side by side, which tells
/// the end of one function from the start of the next.
#[derive(Clone, Copy)]
struct Place {
    function: usize,
    offset: u32,
}

impl Place {
    fn address(self) -> u64 {
        (self.function as u64 + 1) << 32 | u64::from(self.offset)
    }

    fn of(address: u64) -> Option<Self> {
        Some(Self { function: ((address >> 32) as usize).checked_sub(1)?, offset: address as u32 })
    }
}

/// The functions of the output.
#[derive(Clone, Copy)]
struct Moves<'a>(&'a [Output]);

impl Moves<'_> {
    /// A bound of a range follows the next instruction, so that what holds before a pad holds in it too.
    fn address(self, address: u64) -> Option<Address> {
        let Some(Place { function, offset }) = Place::of(address) else {
            return Some(Address::Constant(address));
        };
        let offset = self.0.get(function)?.offsets.map(offset, Side::Within);
        Some(Address::Symbol { symbol: function, addend: offset.into() })
    }

    /// The new size of the `len` bytes from `address`.
    fn len(self, address: u64, len: u64) -> Option<u64> {
        match (self.address(address)?, self.address(address.checked_add(len)?)?) {
            (
                Address::Symbol { symbol, addend: start },
                Address::Symbol { symbol: last, addend: end },
            ) if symbol == last => u64::try_from(end - start).ok(),
            _ => None,
        }
    }
}

#[derive(Clone)]
struct Section {
    bytes: EndianVec<LittleEndian>,
    relocations: Vec<write::Relocation>,
}

impl RelocateWriter for Section {
    type Writer = EndianVec<LittleEndian>;

    fn writer(&self) -> &Self::Writer {
        &self.bytes
    }

    fn writer_mut(&mut self) -> &mut Self::Writer {
        &mut self.bytes
    }

    fn relocate(&mut self, relocation: write::Relocation) {
        self.relocations.push(relocation);
    }
}

/// Rewrites the debug sections in `builder`, whose symbols must still have their old values.
pub(crate) fn rewrite(
    file: &Cwasm,
    functions: &[Output],
    builder: &mut Builder,
) -> Result<(), String> {
    let mut sections =
        relocated_sections(file, builder).ok_or("a relocation is not one that Wasmtime writes")?;
    let moves = Moves(functions);
    let mut written = convert(&sections, moves).map_err(|error| error.to_string())?;
    if let Some(frames) = sections.remove(FRAMES) {
        written.insert(FRAMES, move_frames(frames, moves).ok_or(".debug_frame cannot be read")?);
    }

    let symbols: HashMap<_, _> = builder
        .symbols
        .iter()
        .filter_map(|symbol| Some((function_of(file, symbol)?, symbol.id())))
        .collect();
    let r_type = if file.arch() == Arch::X86_64 { elf::R_X86_64_64 } else { elf::R_AARCH64_ABS64 };
    for (name, (mut bytes, found)) in written {
        let mut relocations = Vec::new();
        for relocation in found {
            // A reader that applies no relocations finds the addend in place. For an offset in another section,
            // that is all there is to it.
            let size = usize::from(relocation.size);
            bytes[relocation.offset..][..size]
                .copy_from_slice(&relocation.addend.to_le_bytes()[..size]);
            if let RelocationTarget::Symbol(function) = relocation.target {
                let symbol = Some(*symbols.get(&function).ok_or("a function has no symbol")?);
                relocations.push(Relocation {
                    r_offset: relocation.offset as u64,
                    symbol,
                    r_type,
                    r_addend: relocation.addend,
                });
            }
        }
        replace(
            builder,
            &format!(".rela{name}"),
            relocations.is_empty(),
            SectionData::Relocation(relocations),
        )?;
        replace(builder, name, bytes.is_empty(), SectionData::Data(bytes.into()))?;
    }
    Ok(())
}

fn function_of(file: &Cwasm, symbol: &Symbol) -> Option<usize> {
    if symbol.st_type() == elf::STT_FUNC { file.function_at(symbol.st_value as i64) } else { None }
}

fn replace<'a>(
    builder: &mut Builder<'a>,
    name: &str,
    is_empty: bool,
    data: SectionData<'a>,
) -> Result<(), String> {
    match builder.sections.iter_mut().find(|section| *section.name == *name.as_bytes()) {
        Some(section) => section.data = data,
        None if is_empty => {}
        None => return Err(format!("it would need a new section, {name}")),
    }
    Ok(())
}

/// The debug sections, with the address of a [`Place`] wherever a relocation names a function.
fn relocated_sections(file: &Cwasm, builder: &Builder) -> Option<HashMap<&'static str, Vec<u8>>> {
    let find = |name: &str| {
        builder.sections.iter().find(|it| *it.name == *name.as_bytes()).map(|it| &it.data)
    };
    let mut sections = HashMap::new();
    for name in SECTIONS {
        let Some(SectionData::Data(bytes)) = find(name) else { continue };
        let mut bytes = bytes.to_vec();
        if let Some(SectionData::Relocation(relocations)) = find(&format!(".rela{name}")) {
            for relocation in relocations {
                let symbol = builder.symbols.get(relocation.symbol?);
                if symbol.st_type() == elf::STT_SECTION {
                    continue;
                }
                let place = Place {
                    function: function_of(file, symbol)?,
                    offset: relocation.r_addend.try_into().ok()?,
                };
                *bytes
                    .get_mut(usize::try_from(relocation.r_offset).ok()?..)?
                    .first_chunk_mut()? = place.address().to_le_bytes();
            }
        }
        sections.insert(name, bytes);
    }
    Some(sections)
}

/// A section's bytes, and the relocations that they need.
type Written = (Vec<u8>, Vec<write::Relocation>);

fn convert(
    sections: &HashMap<&str, Vec<u8>>,
    moves: Moves,
) -> ConvertResult<HashMap<&'static str, Written>> {
    let load = |id: SectionId| {
        Ok::<_, ConvertError>(Reader::new(
            sections.get(id.name()).map_or(&[], Vec::as_slice),
            LittleEndian,
        ))
    };
    let source = gimli::Dwarf::load(load)?;
    let mut output = write::Dwarf::new();
    let mut units = output.convert(&source)?;
    while let Some((mut unit, mut entry)) = units.read_unit()? {
        convert_lines(&mut unit, moves)?;
        let root = unit.unit.root();
        convert_attributes(&mut unit, root, &entry, moves)?;
        while let Some(id) = unit.read_entry(&mut entry)? {
            let id = unit.add_entry(id, &entry);
            convert_attributes(&mut unit, id, &entry, moves)?;
        }
    }
    let mut sections = write::Sections::new(Section {
        bytes: EndianVec::new(LittleEndian),
        relocations: Vec::new(),
    });
    output.write(&mut sections)?;
    let mut written = HashMap::new();
    sections.for_each_mut(|id, section| {
        if SECTIONS.contains(&id.name()) {
            written.insert(
                id.name(),
                (section.bytes.take(), std::mem::take(&mut section.relocations)),
            );
        }
        Ok::<_, ConvertError>(())
    })?;
    Ok(written)
}

fn convert_lines(unit: &mut ConvertUnit<Reader>, moves: Moves) -> ConvertResult<()> {
    let Some(mut program) = unit.read_line_program(None, None)? else { return Ok(()) };
    let mut start = 0;
    while let Some(row) = program.read_row()? {
        let moved = |offset| moves.len(start, offset).ok_or(ConvertError::InvalidAddress);
        match row {
            ConvertLineRow::SetAddress(address) => {
                start = address;
                program.set_address(moves.address(address).ok_or(ConvertError::InvalidAddress)?);
            }
            ConvertLineRow::Row(row) => program
                .generate_row(write::LineRow { address_offset: moved(row.address_offset)?, ..row }),
            ConvertLineRow::EndSequence(len) => program.end_sequence(moved(len)?),
        }
    }
    if program.in_sequence() {
        return Err(ConvertError::MissingLineEndSequence);
    }
    let (program, files) = program.program();
    unit.set_line_program(program, files);
    Ok(())
}

fn convert_attributes<'a>(
    unit: &mut ConvertUnit<Reader<'a>>,
    id: UnitEntryId,
    entry: &ConvertUnitEntry<Reader<'a>>,
    moves: Moves,
) -> ConvertResult<()> {
    for attribute in &entry.attrs {
        let value = match (
            attribute.name(),
            attribute.udata_value(),
            entry.attr_value(gimli::DW_AT_low_pc),
        ) {
            (gimli::DW_AT_high_pc, Some(len), Some(gimli::AttributeValue::Addr(start))) => {
                AttributeValue::Udata(moves.len(start, len).ok_or(ConvertError::InvalidAddress)?)
            }
            _ => unit.convert_attribute_value(entry.read_unit, attribute, &|address| {
                moves.address(address)
            })?,
        };
        unit.unit.get_mut(id).set(attribute.name(), value);
    }
    Ok(())
}

fn move_frames(mut section: Vec<u8>, moves: Moves) -> Option<Written> {
    let mut frames = gimli::DebugFrame::new(&section, LittleEndian);
    frames.set_address_size(8);
    let descriptions = call_frames::read(&frames, &section, &gimli::BaseAddresses::default())?;
    let mut relocations = Vec::new();
    for description in descriptions {
        let function = Place::of(description.address).filter(|place| place.offset == 0)?.function;
        let output = moves.0.get(function)?;
        let points: Vec<_> =
            description.points.iter().map(|&point| output.offsets.end(point)).collect();
        description.patch(&mut section, output.bytes.len() as u32, &points)?;
        let target = RelocationTarget::Symbol(function);
        relocations.push(write::Relocation {
            offset: description.address_at,
            size: 8,
            target,
            addend: 0,
            eh_pe: None,
        });
    }
    Some((section, relocations))
}
