//! What an object's symbols, relocations and unwind entries say of places in its text.

use super::Text;
use crate::eh_frame;
use crate::extents::within;
use anyhow::{Result, bail, ensure};
use object::{
    Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, SectionIndex,
    SymbolKind, elf,
};
use std::collections::{HashMap, HashSet};
use std::ops::Range;

/// Sections that hold distances within the text that no relocation marks.
const OPAQUE_SECTIONS: [&str; 8] = [
    ".debug",
    ".zdebug",
    ".mdebug",
    ".stab",
    ".gnu.lto_",
    ".gnu.debuglto_",
    "__ex_table",
    ".sframe",
];

/// How a place in the text is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Naming {
    /// By an offset from gp in data, as in a jump table.
    Table,
    /// By a relocated branch, or a call's hint.
    Branch,
    /// By a function's symbol.
    Function,
    /// By any other symbol.
    Label,
    /// By its address in data.
    Pointer,
    /// By code that takes its address.
    Address,
}

/// A relocation in the text.
#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    pub at: u32,
    pub kind: u32,
    /// The text that it names a place in, by its position in the list of texts.
    pub names_text: Option<usize>,
}

impl Field {
    /// Whether it is of a kind that data has.
    pub fn is_data(&self) -> bool {
        matches!(self.kind, elf::R_ALPHA_REFLONG..=elf::R_ALPHA_GPREL32 | elf::R_ALPHA_SREL16..=elf::R_ALPHA_SREL64)
    }
}

/// The names in one section. Every list is sorted.
#[derive(Debug, Default)]
pub(super) struct Names {
    pub places: Vec<(u32, Naming)>,
    /// From a symbol to the place that an addend takes it to.
    pub offsets: Vec<Range<u32>>,
    /// Each `ldah` that starts a gp load, and the distance to its `lda`.
    pub gp_loads: Vec<(u32, u32)>,
    pub fields: Vec<Field>,
    /// The code that each unwind entry covers, and whether it has an exception table.
    pub frames: Vec<(Range<u32>, bool)>,
}

impl Names {
    pub fn within(&self, range: Range<u32>) -> &[(u32, Naming)] {
        within(&self.places, range, |&(at, _)| at)
    }

    pub fn fields_within(&self, range: Range<u32>) -> &[Field] {
        within(&self.fields, range, |field| field.at)
    }

    pub fn has_field(&self, at: u32, kind: u32) -> bool {
        self.fields_within(at..at + 1).iter().any(|field| field.kind == kind)
    }

    pub fn is_relocated(&self, at: u32) -> bool {
        !self.fields_within(at..at + 1).is_empty()
    }
}

/// The names in each of `texts`, and why the object cannot be rewritten, if it cannot.
pub(super) fn read(file: &object::File, texts: &[Text]) -> (Vec<Names>, Option<String>) {
    let positions: HashMap<_, _> = texts.iter().map(|text| text.index).zip(0..).collect();
    let mut all: Vec<_> = texts.iter().map(|_| Names::default()).collect();
    for symbol in file.symbols().filter(|symbol| symbol.kind() != SymbolKind::Section) {
        if let Some(&text) = symbol.section_index().and_then(|index| positions.get(&index)) {
            let is_function = symbol.kind() == SymbolKind::Text;
            let naming = if is_function { Naming::Function } else { Naming::Label };
            all[text]
                .places
                .push((symbol.address().min(texts[text].bytes.len() as u64) as u32, naming));
        }
    }
    let mut refusal = None;
    for section in file.sections() {
        let name = String::from_utf8_lossy(section.name_bytes().unwrap_or_default());
        if OPAQUE_SECTIONS.iter().any(|prefix| name.starts_with(prefix)) {
            refusal.get_or_insert(format!(
                "its section {name} cannot be updated: `strip --strip-debug` removes debug sections"
            ));
        } else if let Err(reason) = read_relocations(file, &section, &positions, &mut all) {
            refusal.get_or_insert(format!("{name}: {reason}"));
        }
    }
    for names in &mut all {
        names.places.sort_unstable();
        names.gp_loads.sort_unstable();
        names.fields.sort_by_key(|field| field.at);
        names.frames.sort_unstable_by_key(|(range, _)| range.start);
    }
    (all, refusal)
}

fn read_relocations(
    file: &object::File,
    section: &object::Section,
    positions: &HashMap<SectionIndex, usize>,
    all: &mut [Names],
) -> Result<()> {
    let is_frames = section.name() == Ok(".eh_frame");
    let frames = if is_frames { eh_frame::read(section.data()?)? } else { Vec::new() };
    let mut relocated = HashSet::new();
    if is_frames {
        relocated.extend(section.relocations().map(|(at, _)| at as usize));
    }
    for (at, relocation) in section.relocations() {
        let RelocationFlags::Elf { r_type: kind } = relocation.flags() else { continue };
        ensure!(at < section.size(), "a relocation lies outside it");
        ensure!(kind != elf::R_ALPHA_GPDISP || at % 4 == 0, "a gp load is no instruction");
        let named = match (naming(kind)?, relocation.target()) {
            (Some(naming), RelocationTarget::Symbol(symbol)) => {
                let symbol = file.symbol_by_index(symbol)?;
                let text =
                    symbol.section_index().and_then(|index| Some((index, *positions.get(&index)?)));
                text.map(|(index, text)| (naming, symbol, index, text))
            }
            _ => None,
        };
        if let Some(&own) = positions.get(&section.index()) {
            let names_text = named.as_ref().map(|&(.., text)| text);
            all[own].fields.push(Field { at: at as u32, kind, names_text });
            if kind == elf::R_ALPHA_GPDISP {
                all[own].gp_loads.push((at as u32, relocation.addend() as u32));
            }
        }
        let Some((naming, symbol, index, text)) = named else { continue };
        let target = symbol.address().wrapping_add_signed(relocation.addend());
        ensure!(
            target.max(symbol.address()) <= file.section_by_index(index)?.size(),
            "a relocation names a place outside the text"
        );
        let names = &mut all[text];
        let target = target as u32;
        let base = symbol.address() as u32;
        if let Ok(found) = frames.binary_search_by_key(&(at as usize), eh_frame::Frame::start_field)
        {
            let has_table = frames[found].augmentation.clone().any(|at| relocated.contains(&at));
            names.frames.push((target..target.saturating_add(frames[found].code_size), has_table));
            continue;
        }
        // `label - table` has an addend that is no place at all.
        let is_difference = matches!(kind, elf::R_ALPHA_SREL16..=elf::R_ALPHA_SREL64);
        ensure!(
            is_frames || !is_difference,
            "it holds a distance to code, which cannot be updated"
        );
        names.places.push((target, naming));
        if base != target && symbol.kind() != SymbolKind::Section && naming != Naming::Branch {
            names.offsets.push(base.min(target)..base.max(target));
        }
    }
    Ok(())
}

/// How a relocation of this type names its symbol plus addend; `None` if it names no place.
fn naming(kind: u32) -> Result<Option<Naming>> {
    /// A branch that skips its callee's gp load.
    const R_ALPHA_BRSGP: u32 = 28;
    Ok(match kind {
        elf::R_ALPHA_NONE | elf::R_ALPHA_LITUSE | elf::R_ALPHA_GPDISP => None,
        elf::R_ALPHA_GPREL32 => Some(Naming::Table),
        elf::R_ALPHA_REFLONG | elf::R_ALPHA_REFQUAD | elf::R_ALPHA_SREL16..=elf::R_ALPHA_SREL64 => {
            Some(Naming::Pointer)
        }
        elf::R_ALPHA_BRADDR | elf::R_ALPHA_HINT | R_ALPHA_BRSGP => Some(Naming::Branch),
        elf::R_ALPHA_LITERAL
        | elf::R_ALPHA_GPRELHIGH..=elf::R_ALPHA_GPREL16
        | elf::R_ALPHA_TLSGD..=elf::R_ALPHA_TPREL16 => Some(Naming::Address),
        _ => bail!("its relocation type {kind} is unknown"),
    })
}
