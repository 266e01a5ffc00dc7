//! Gives functions their whole names, which symbols cut short and some files lack.
//!
//! A name only labels a report and finds a profile's counts, so here a likely answer will do. Each module's
//! count of imported functions and its list of names are found by their shapes, and are never written.

use super::cursor::{Budget, Cursor};
use super::{Function, Source};
use codealign_core::names::WasmSymbol;
use std::ops::Range;

/// `name` as Wasmtime writes it in a symbol: at most 96 characters, with one `?` for each run of others than
/// printable ASCII.
pub(crate) fn shortened(name: &str) -> String {
    const LONGEST: usize = 96;
    let mut characters: Vec<_> =
        name.chars().map(|it| if it.is_ascii_graphic() { it } else { '?' }).collect();
    if !name.chars().all(|it| it.is_ascii_graphic()) {
        characters.dedup_by(|later, earlier| (*later, *earlier) == ('?', '?'));
    }
    characters.into_iter().take(LONGEST).collect()
}

pub(super) fn complete(source: &Source, functions: &mut [Function]) {
    let budget = Budget::for_section(source.section);
    let lists = name_lists(source, &budget);
    let module_of = |function: &Function| function.definition.map(|it| it.module);
    let mut unsearched = 0..source.section.len();
    let mut imports = Vec::new();
    for own in functions.chunk_by_mut(|a, b| module_of(a) == module_of(b)).rev() {
        let Some(last) = own.last().and_then(|it| it.definition) else { continue };
        let Some(found) = find_imports(source, unsearched.clone(), last.index + 1, &budget) else {
            continue;
        };
        let Imports { count: imported, bytes: Range { start, end } } = found;
        unsearched.end = start;
        imports.push((last.module, imported));
        let list = lists.iter().find(|list| list.at >= end);
        for function in own {
            let Some(definition) = function.definition else { continue };
            let index = imported + definition.index as u32;
            let name = list.and_then(|list| list.name_of(index, source.names));
            let whole = WasmSymbol { module: definition.module, function: index, name };
            let short = name.map(shortened);
            let agrees = WasmSymbol::parse(&function.symbol)
                == Some(WasmSymbol { name: short.as_deref(), ..whole });
            if agrees || source.symbols.is_empty() {
                function.symbol = whole.to_string();
            }
        }
    }
    imports.reverse();
    if source.symbols.is_empty() {
        functions.iter_mut().for_each(|function| count_imports_in_trampoline(function, &imports));
    }
}

fn count_imports_in_trampoline(function: &mut Function, imports: &[(usize, u32)]) {
    let renumbered = || {
        let (module, index) =
            function.symbol.strip_prefix("wasm[")?.split_once("]::array_to_wasm_trampoline[")?;
        let module = module.parse().ok()?;
        let imported = imports[imports.binary_search_by_key(&module, |it| it.0).ok()?].1;
        let index = index.strip_suffix(']')?.parse::<u32>().ok()?.checked_add(imported)?;
        Some(format!("wasm[{module}]::array_to_wasm_trampoline[{index}]"))
    };
    if let Some(symbol) = renumbered() {
        function.symbol = symbol;
    }
}

/// A module's count of imported functions, and the bytes from its list of types to the end of its list of functions.
struct Imports {
    count: u32,
    bytes: Range<usize>,
}

/// Finds those of the last module within `bytes`, which defines so many functions. Other tables can look like a
/// small module. They follow a lone module, and precede a component's.
fn find_imports(
    source: &Source,
    bytes: Range<usize>,
    defined: usize,
    budget: &Budget,
) -> Option<Imports> {
    let cursors = Cursor::within(source.section, bytes, budget);
    let mut matches = cursors.filter_map(|cursor| read_imports(cursor, defined));
    if source.is_component { matches.next_back() } else { matches.next() }
}

fn read_imports(mut cursor: Cursor, defined: usize) -> Option<Imports> {
    let start = cursor.at;
    for _ in 0..cursor.len().filter(|&types| types > 0)? {
        read_type(&mut cursor)?;
    }
    let imported = cursor.len()?;
    (0..4).try_for_each(|_| cursor.number().map(drop))?;
    // The number of flags that follow differs between releases.
    for _ in 0..4 {
        cursor.flag()?;
        if let Some(end) = read_function_types(cursor, imported + defined) {
            return Some(Imports { count: imported as u32, bytes: start..end });
        }
    }
    None
}

/// Reads how many functions escape, and then the type of each of `count` and its index among those.
fn read_function_types(mut cursor: Cursor, count: usize) -> Option<usize> {
    let mut escaping = cursor.number()?;
    cursor.len().filter(|&len| len == count)?;
    for _ in 0..count {
        read_type(&mut cursor)?;
        escaping = escaping.checked_sub((cursor.number()? != u32::MAX).into())?;
    }
    (escaping == 0).then_some(cursor.at)
}

fn read_type(cursor: &mut Cursor) -> Option<u32> {
    const TYPE_OF_THE_MODULE: u8 = 1;
    cursor.byte().filter(|&tag| tag == TYPE_OF_THE_MODULE)?;
    cursor.number()
}

/// One module's names.
struct NameList {
    /// Where it starts in the section.
    at: usize,
    /// Each function's index, in order, and the bytes of its name.
    entries: Vec<(u32, Range<usize>)>,
}

impl NameList {
    fn name_of<'a>(&self, function: u32, names: &'a [u8]) -> Option<&'a str> {
        let found = self.entries.binary_search_by_key(&function, |it| it.0).ok()?;
        str::from_utf8(&names[self.entries[found].1.clone()]).ok().filter(|name| !name.is_empty())
    }

    /// Reads a list whose names start at `offset`, and returns it with its end.
    fn read(mut cursor: Cursor, mut offset: usize, names: &[u8]) -> Option<(Self, usize)> {
        let at = cursor.at;
        let mut entries = Vec::<(u32, Range<usize>)>::new();
        for _ in 0..cursor.len().filter(|&len| len > 0)? {
            let function =
                cursor.number().filter(|&it| entries.last().is_none_or(|last| last.0 < it))?;
            cursor.number().filter(|&it| it as usize == offset)?;
            let end = Some(offset + cursor.number()? as usize).filter(|&end| end <= names.len())?;
            entries.push((function, offset..end));
            offset = end;
        }
        Some((Self { at, entries }, cursor.at))
    }

    /// Other bytes that look like a list give a few tiny names, or one of any length.
    fn evidence(&self) -> usize {
        const USUAL_LENGTH: usize = 8;
        self.entries.iter().map(|(_, name)| name.len().min(USUAL_LENGTH)).sum()
    }

    fn end_of_names(&self) -> usize {
        self.entries.last().map_or(0, |last| last.1.end)
    }
}

/// The lists cover the names once, in order. Of the likenesses of each, the likeliest is taken.
fn name_lists(source: &Source, budget: &Budget) -> Vec<NameList> {
    let mut lists = Vec::new();
    let mut searched_until = 0;
    let mut offset = 0;
    while offset < source.names.len() {
        let cursors = Cursor::everywhere(source.section, searched_until, budget);
        let found = cursors.filter_map(|cursor| NameList::read(cursor, offset, source.names));
        let best = found.max_by_key(|(list, _)| (list.evidence(), list.end_of_names()));
        let Some((list, end)) = best.filter(|(list, _)| list.end_of_names() > offset) else {
            break;
        };
        searched_until = end;
        offset = list.end_of_names();
        lists.push(list);
    }
    lists
}
