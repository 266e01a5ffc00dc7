//! Finds each function in Wasmtime's output.
//!
//! The cache is told no names, and Wasmtime reorders functions. So the stock output, whose
//! functions were found by their keys, is matched by its bytes, and that gives each look-up a symbol
//! and a place in the text. The aligned output must then hold each aligned function in that place.

use super::store::Blob;
use crate::mirror::Head;
use crate::{Arch, Error};
use codealign_core::target::word_at;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use std::collections::{HashMap, VecDeque};

/// Room for the veneers that Wasmtime may put between two functions.
const LONGEST_ISLAND: usize = 64 << 20;

/// A function in the text.
#[derive(Debug)]
pub(super) struct Symbol {
    pub name: String,
    /// The look-up that asks for it.
    pub lookup: usize,
    /// Where Cranelift's own code for it lay.
    pub stock: std::ops::Range<u32>,
}

/// The bytes of a function, and the ranges that Wasmtime rewrites in it.
pub(super) struct Pattern<'a> {
    pub bytes: &'a [u8],
    rewritten: Vec<(u32, u32)>,
}

impl<'a> Pattern<'a> {
    pub fn of(blob: &'a [u8]) -> Result<Self, Error> {
        let head = Head::read(blob)?;
        // Wasmtime's relocations are calls, of four bytes, and it blanks its patchable calls.
        let calls = head.relocs.iter().map(|reloc| (reloc.offset, reloc.offset + 4));
        let patches = head
            .patchable_calls
            .iter()
            .map(|call| (call.return_address - call.len, call.return_address));
        let mut rewritten: Vec<_> = calls.chain(patches).collect();
        rewritten.sort_unstable();
        Ok(Self { bytes: head.data, rewritten })
    }

    /// Whether `text` starts with it.
    pub fn starts(&self, text: &[u8]) -> bool {
        let (mut from, end) = (0, self.bytes.len() as u32);
        self.rewritten.iter().chain([&(end, end)]).all(|&(start, end)| {
            let between = from as usize..start.max(from) as usize;
            from = from.max(end);
            text.get(between.clone()) == self.bytes.get(between)
        })
    }
}

fn text_of<'a>(file: &object::File<'a>) -> Option<(object::SectionIndex, &'a [u8])> {
    let section = file.section_by_name(".text")?;
    Some((section.index(), section.data().ok()?))
}

const UNREADABLE: Error = Error::Replay("its output has no readable text section");

/// The text of `cwasm`, and its functions in address order. Their look-ups are yet to be found.
pub(super) fn functions(cwasm: &[u8]) -> Result<(&[u8], Vec<Symbol>), Error> {
    let file = object::File::parse(cwasm).map_err(|_| UNREADABLE)?;
    let (section, text) = text_of(&file).ok_or(UNREADABLE)?;
    let functions = file
        .symbols()
        .filter(|it| it.kind() == SymbolKind::Text && it.section_index() == Some(section));
    let describe = |symbol: object::Symbol| Symbol {
        name: String::from_utf8_lossy(symbol.name_bytes().unwrap_or_default()).into_owned(),
        lookup: 0,
        stock: symbol.address() as u32..(symbol.address() + symbol.size()) as u32,
    };
    let mut symbols: Vec<_> = functions.map(describe).collect();
    symbols.sort_by_key(|symbol| symbol.stock.start);
    Ok((text, symbols))
}

/// The functions of `cwasm` in address order. `blobs` answered its look-ups.
pub(super) fn symbols(cwasm: &[u8], blobs: &[Blob]) -> Result<Vec<Symbol>, Error> {
    let ((text, symbols), mut by_size) = (functions(cwasm)?, HashMap::<_, VecDeque<_>>::new());
    for (lookup, blob) in blobs.iter().enumerate() {
        let pattern = Pattern::of(blob)?;
        by_size.entry(pattern.bytes.len()).or_default().push_back((lookup, pattern));
    }
    let find = |symbol: Symbol| {
        let (candidates, linked) =
            (by_size.get_mut(&symbol.stock.len())?, text.get(symbol.stock.start as usize..)?);
        let (lookup, _) = candidates
            .remove(candidates.iter().position(|(_, pattern)| pattern.starts(linked))?)?;
        Some(Symbol { lookup, ..symbol })
    };
    let found = symbols
        .into_iter()
        .map(find)
        .collect::<Option<Vec<_>>>()
        .filter(|found| found.len() == blobs.len());
    found.ok_or(Error::Replay("its output does not hold the functions that it compiled"))
}

/// Where the call whose relocated field is at `at` in `text` leads.
pub(super) fn callee(arch: Arch, text: &[u8], at: u32) -> Option<u32> {
    word_at(text, at).map(|field| match arch {
        Arch::X86_64 => (at + 4).wrapping_add(field),
        _ => at.wrapping_add_signed((field as i32) << 6 >> 4),
    })
}

/// For each look-up, the offsets in its function of the calls for more fuel. Wasmtime does not mark those cold.
pub(super) fn refuelling_calls(
    arch: Arch,
    cwasm: &[u8],
    symbols: &[Symbol],
    blobs: &[Blob],
) -> Option<Vec<Vec<u32>>> {
    let builtin = symbols.iter().rfind(|it| it.name == "wasmtime_builtin_out_of_gas")?.stock.start;
    let (_, text) = text_of(&object::File::parse(cwasm).ok()?)?;
    let mut calls = vec![Vec::new(); blobs.len()];
    for Symbol { lookup, stock, .. } in symbols {
        let head = Head::read(&blobs[*lookup]).ok()?;
        let offsets = head.relocs.iter().map(|reloc| reloc.offset);
        calls[*lookup]
            .extend(offsets.filter(|at| callee(arch, text, stock.start + at) == Some(builtin)));
    }
    Some(calls)
}

/// Wasmtime's map from offsets in the text of `cwasm` to offsets in the Wasm, still encoded.
pub(super) fn address_map(cwasm: &[u8]) -> Option<&[u8]> {
    object::File::parse(cwasm)
        .ok()?
        .section_by_name(wasmtime_environ::obj::ELF_WASMTIME_ADDRMAP)?
        .data()
        .ok()
}

/// The address in `cwasm` of each of `functions`, which must lie there in order, each on its boundary.
pub(super) fn addresses<'a>(
    cwasm: &[u8],
    functions: impl Iterator<Item = (&'a Blob, usize)>,
) -> Result<Vec<u64>, Error> {
    let (_, text) = object::File::parse(cwasm).ok().as_ref().and_then(text_of).ok_or(UNREADABLE)?;
    let mut end = 0usize;
    let find = |(blob, boundary): (&Blob, usize)| {
        let pattern = Pattern::of(blob)?;
        // Each is sought only after the one before it, so two that changed places are missed.
        let mut places = (end.next_multiple_of(boundary)..text.len().min(end + LONGEST_ISLAND))
            .step_by(boundary);
        let address = places.find(|&at| pattern.starts(&text[at..]));
        let address = address
            .ok_or(Error::Replay("a function in its output is not the one that belongs there"))?;
        end = address + pattern.bytes.len();
        Ok(address as u64)
    };
    functions.map(find).collect()
}

#[cfg(test)]
mod tests {
    use crate::wasmtime::Recording;
    use crate::{Detail, Policy};

    #[test]
    fn two_functions_that_change_places_are_noticed() {
        let wasm = wat::parse_str(
            "(module (func (result i32) i32.const 1) (func (result i32) i32.const 2))",
        )
        .unwrap();
        let recording = Recording::new(&wasmtime::Config::new(), &wasm).unwrap();
        let cwasm = recording.clone().finish(&Policy::default(), Detail::Sizes).unwrap().bytes;
        let [first, second] =
            [0, 1].map(|index| (&recording.blobs[recording.symbols[index].lookup], 1));
        assert_eq!(super::addresses(&cwasm, [first, second].into_iter()).unwrap(), [0, 32]);
        assert!(super::addresses(&cwasm, [second, first].into_iter()).is_err());
    }
}
