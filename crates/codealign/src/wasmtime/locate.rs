//! Finds each aligned function in Wasmtime's output, which gives it a name and an address.

use super::store::Blob;
use crate::mirror::Mirror;
use crate::{Error, FunctionReport};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;

/// The reports of the functions in `order`, named and sorted as in `cwasm`.
///
/// The cache gets no names and Wasmtime reorders functions, so they are matched by their
/// bytes. That also proves that the output holds the aligned code, on its boundary.
pub(super) fn place_reports(
    cwasm: &[u8],
    order: &[usize],
    blobs: &[Blob],
    reports: &[FunctionReport],
) -> Result<Vec<FunctionReport>, Error> {
    let unreadable = || Error::Replay("its output has no readable text section");
    let file = object::File::parse(cwasm).map_err(|_| unreadable())?;
    let section = file.section_by_name(".text").ok_or_else(unreadable)?;
    let text = section.data().map_err(|_| unreadable())?;

    let mut by_size: HashMap<u64, VecDeque<_>> = HashMap::new();
    for &index in order {
        let mirror = Mirror::read(&blobs[index])?;
        // Wasmtime's relocations are calls, of four bytes, and it blanks its patchable calls.
        let calls = mirror.relocs.iter().map(|reloc| reloc.offset..reloc.offset + 4);
        let patches = mirror
            .patchable_calls
            .iter()
            .map(|call| call.return_address - call.len..call.return_address);
        let mut relocations: Vec<_> = calls.chain(patches).collect();
        relocations.sort_unstable_by_key(|range| range.start);
        by_size.entry(mirror.data.len() as u64).or_default().push_back((
            index,
            mirror.data,
            relocations,
        ));
    }
    let mut symbols: Vec<_> = file
        .symbols()
        .filter(|symbol| {
            symbol.kind() == SymbolKind::Text && symbol.section_index() == Some(section.index())
        })
        .collect();
    symbols.sort_by_key(ObjectSymbol::address);
    if symbols.len() != order.len() {
        return Err(Error::Replay("its output lacks the symbols that a report needs"));
    }

    let mut end = 0;
    let place = |symbol: &object::Symbol| {
        let (address, size) = (symbol.address(), symbol.size());
        let linked = text.get(address as usize..(address + size) as usize)?;
        let candidates = by_size.get_mut(&size)?;
        let found = candidates
            .iter()
            .position(|(_, bytes, relocations)| is_linked_form(linked, bytes, relocations))?;
        let report = &reports[candidates.remove(found)?.0];
        let gap = (address - std::mem::replace(&mut end, address + size)) as u32;
        let name = String::from_utf8_lossy(symbol.name_bytes().ok()?).into_owned();
        report.alignment.holds(address).then(|| FunctionReport {
            name,
            address,
            gap,
            ..report.clone()
        })
    };
    symbols
        .iter()
        .map(place)
        .collect::<Option<_>>()
        .ok_or(Error::Replay("a function in its output is not ours"))
}

/// Whether the two differ only in `rewritten`, whose ranges are sorted but may overlap.
fn is_linked_form(linked: &[u8], compiled: &[u8], rewritten: &[Range<u32>]) -> bool {
    let mut from = 0;
    let last = compiled.len() as u32..u32::MAX;
    rewritten.iter().chain([&last]).all(|range| {
        let between = from as usize..range.start.max(from) as usize;
        from = from.max(range.end);
        linked.get(between.clone()) == compiled.get(between)
    })
}
