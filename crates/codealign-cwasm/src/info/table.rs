//! Finds Wasmtime's `CompiledFunctionsTable`, which releases from 40 on have.
//!
//! It is seven lists. The first names the *namespaces*: a kind of function, in one module. The next three say
//! where each namespace's entries start in the last three: the indices of those that are sparse, the
//! functions' places, and their offsets in the Wasm.

use super::cursor::{Budget, Cursor};
use super::{Definition, Function, Mention, Source, Subject, ambiguous, has_empty_gaps, not_found};
use crate::Error;
use std::ops::Range;

type Found = (Vec<Function>, Vec<Mention>);

pub(super) fn find(source: &Source, kind_bits: u32) -> Result<Found, Error> {
    let budget = Budget::for_section(source.section);
    let mut found = Cursor::everywhere(source.section, 0, &budget)
        .filter_map(|cursor| read(cursor, source, kind_bits))
        .filter(|(functions, _)| suits_the_file(functions, source));
    // Our own output is never rewritten, so there a likely answer will do.
    let best =
        if source.has_fill { found.by_ref().max_by_key(|it| it.0.len()) } else { found.next() };
    if found.next().is_some() || budget.is_spent() {
        return Err(ambiguous());
    }
    let (mut functions, mentions) = best.ok_or_else(not_found)?;
    for (function, symbol) in functions.iter_mut().zip(source.symbols) {
        function.symbol = symbol.name.into();
    }
    Ok((functions, mentions))
}

fn suits_the_file(functions: &[Function], source: &Source) -> bool {
    if !source.symbols.is_empty() {
        return functions.iter().map(|it| &it.range).eq(source.symbols.iter().map(|it| &it.range));
    }
    let fills_the_text = functions
        .last()
        .is_some_and(|last| source.text.len() as u32 - last.range.end < source.page);
    fills_the_text && (source.has_fill || has_empty_gaps(source.text, functions))
}

/// A list of `len` numbers in order, of which the first is zero.
fn starts(cursor: &mut Cursor, len: usize) -> Option<Vec<usize>> {
    cursor.len().filter(|&own| own == len)?;
    let mut starts = Vec::new();
    for _ in 0..len {
        let start = cursor.number()? as usize;
        starts.push(Some(start).filter(|&it| starts.last().map_or(it == 0, |&last| last <= it))?);
    }
    Some(starts)
}

fn numbers(cursor: &mut Cursor) -> Option<Vec<u32>> {
    (0..cursor.len()?).map(|_| cursor.number()).collect()
}

/// The items of namespace `index`, of `total`.
fn part(starts: &[usize], index: usize, total: usize) -> Option<Range<usize>> {
    Some(starts[index]..starts.get(index + 1).copied().unwrap_or(total))
        .filter(|it| it.start <= it.end && it.end <= total)
}

fn read(mut cursor: Cursor, source: &Source, kind_bits: u32) -> Option<Found> {
    let count = cursor.len().filter(|&count| count > 0)?;
    // Nearly every attempt fails here, so this allocates nothing.
    let mut names = cursor;
    let mut last = None;
    for _ in 0..count {
        last = Some(cursor.number().filter(|&it| Some(it) > last)?);
    }
    let place_starts = starts(&mut cursor, count)?;
    let sparse_starts = starts(&mut cursor, count)?;
    let body_starts = starts(&mut cursor, count)?;
    let sparse_indices = numbers(&mut cursor)?;
    let places: Vec<_> = (0..cursor.len()?).map(|_| cursor.location()).collect::<Option<_>>()?;
    let bodies = numbers(&mut cursor)?;

    let mut functions = Vec::<Function>::new();
    let mut mentions = Vec::new();
    for position in 0..count {
        let namespace = names.number()?;
        let kind = namespace >> (32 - kind_bits);
        let module = (namespace & u32::MAX >> kind_bits) as usize;
        let places = &places[part(&place_starts, position, places.len())?];
        let sparse = &sparse_indices[part(&sparse_starts, position, sparse_indices.len())?];
        let bodies = &bodies[part(&body_starts, position, bodies.len())?];
        let is_consistent = !places.is_empty()
            && [0, places.len()].contains(&sparse.len())
            && bodies.len() == if kind == WASM_FUNCTION { places.len() } else { 0 };
        if !is_consistent {
            return None;
        }
        for (index, (range, bytes)) in places.iter().cloned().enumerate() {
            let free = functions.last().map_or(0, |it| it.range.end);
            if range.start < free
                || range.end as usize > source.text.len()
                || (range.is_empty() && range.start > free)
            {
                return None;
            }
            if range.is_empty() {
                mentions
                    .push(Mention { bytes, subject: Subject::Absent { after: functions.len() } });
                continue;
            }
            mentions.push(Mention { bytes, subject: Subject::Function(functions.len()) });
            let definition = bodies.get(index).map(|&body| Definition { module, index, body });
            let index = sparse.get(index).map_or(index, |&it| it as usize);
            let symbol = if source.symbols.is_empty() {
                symbol_of(kind, module, index)
            } else {
                String::new()
            };
            functions.push(Function { symbol, range, definition });
        }
    }
    Some((functions, mentions))
}

const WASM_FUNCTION: u32 = 0;

/// The symbol of a function in a file that has none. Its index does not yet count the module's imports.
fn symbol_of(kind: u32, module: usize, index: usize) -> String {
    match kind {
        WASM_FUNCTION => format!("wasm[{module}]::function[{index}]"),
        1 => format!("wasm[{module}]::array_to_wasm_trampoline[{index}]"),
        2 => format!("signatures[{index}]::wasm_to_array_trampoline"),
        3 => format!("wasmtime_builtin[{index}]"),
        _ => format!("wasmtime_trampoline[{kind}.{module}.{index}]"),
    }
}
