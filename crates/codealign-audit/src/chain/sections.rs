//! What each section declares, beside what its symbols get. Works for any machine.

use super::{alignment_of, power};
use object::{
    Object, ObjectKind, ObjectSection, ObjectSegment, ObjectSymbol, SectionIndex, SectionKind,
    SymbolKind,
};
use serde::Serialize;
use std::collections::BTreeMap;

/// A named function or datum at a known place.
pub(super) struct PlacedSymbol {
    pub name: String,
    pub address: u64,
    pub is_function: bool,
    section: SectionIndex,
    pub section_alignment: u64,
}

/// Strings may be merged and thread-locals have no address, so both are left out.
pub(super) fn placed_symbols(file: &object::File) -> impl Iterator<Item = PlacedSymbol> {
    let symbols =
        if file.symbols().next().is_some() { file.symbols() } else { file.dynamic_symbols() };
    symbols.filter_map(|symbol| {
        let section = file.section_by_index(symbol.section_index()?).ok()?;
        let is_text = crate::extents::is_executable(&section);
        let is_placed = matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Data)
            || (symbol.is_global() && symbol.kind() != SymbolKind::Tls);
        let name = symbol.name_bytes().ok().map(String::from_utf8_lossy).filter(|name| {
            is_placed && !name.is_empty() && section.kind() != SectionKind::ReadOnlyString
        })?;
        let is_function = is_text && symbol.kind() != SymbolKind::Data;
        Some(PlacedSymbol {
            name: name.into_owned(),
            address: symbol.address(),
            is_function,
            section: section.index(),
            section_alignment: section.align().max(1),
        })
    })
}

/// One section's alignment.
#[derive(Clone, Debug, Serialize)]
pub struct SectionLine {
    /// Its file.
    pub file: String,
    /// Its name.
    pub section: String,
    /// The alignment in its header, in bytes.
    pub declared: u64,
    /// The `p_align` of its segment, once linked.
    pub segment: Option<u64>,
    /// The number of symbols in it.
    pub symbols: usize,
    /// How many of those lie on the declared alignment.
    pub symbols_on_declared: usize,
    /// Why the declared alignment buys nothing, if it does not.
    pub useless: Option<String>,
}

pub(super) fn describe(name: &str, file: &object::File) -> Vec<SectionLine> {
    let mut addresses: BTreeMap<_, Vec<_>> = BTreeMap::new();
    placed_symbols(file)
        .for_each(|symbol| addresses.entry(symbol.section.0).or_default().push(symbol.address));
    let describe = |(index, mut addresses): (usize, Vec<u64>)| {
        let section = file.section_by_index(SectionIndex(index)).ok()?;
        addresses.sort_unstable();
        addresses.dedup();
        let declared = section.align().max(1);
        let holds_it = |segment: &object::Segment| {
            section.address().wrapping_sub(segment.address()) < segment.size()
        };
        let segment = if file.kind() != ObjectKind::Relocatable {
            file.segments().find(holds_it).map(|segment| segment.align())
        } else {
            None
        };
        let on_declared =
            addresses.iter().filter(|&&address| alignment_of(address) >= declared).count();
        let least = addresses.iter().map(|&address| alignment_of(address)).min()?;
        let useless = if alignment_of(section.address()) < declared {
            Some(format!("the section itself is on {}", power(alignment_of(section.address()))))
        } else if file.kind() == ObjectKind::Dynamic
            && segment.is_some_and(|segment| segment < declared)
        {
            Some("its segment asks the loader for less".to_owned())
        } else {
            (on_declared <= 1 && addresses.len() > 1).then(|| {
                format!(
                    "{} symbol gets it; the rest are on {} or more",
                    if on_declared == 1 { "one" } else { "no" },
                    power(least)
                )
            })
        };
        Some(SectionLine {
            file: name.to_owned(),
            section: section.name().ok()?.to_owned(),
            declared,
            segment,
            symbols: addresses.len(),
            symbols_on_declared: on_declared,
            useless,
        })
    };
    addresses.into_iter().filter_map(describe).collect()
}
