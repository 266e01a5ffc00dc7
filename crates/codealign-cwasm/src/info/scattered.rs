//! Finds the places of functions in Wasmtime 36, where each module has its own lists of them.
//!
//! A module with no functions still lists the trampolines of its imports, and such a short list could be
//! forged among the other bytes. So the modules are read whole, by a description of that release's types.

use super::cursor::{Budget, Cursor};
use super::{Definition, Function, Mention, Source, Subject, ambiguous, not_found};
use crate::Error;
use Shape::{Byte, Enum, Flag, List, Number, Optional, Struct, Text};
use codealign_core::names::WasmSymbol;

/// How a type is written.
#[derive(Clone, Copy)]
enum Shape {
    Byte,
    Flag,
    Number,
    Text,
    Optional(&'static Shape),
    List(&'static Shape),
    Struct(&'static [Shape]),
    Enum(&'static [Shape]),
}

const UNIT: Shape = Struct(&[]);
const PAIR: Shape = Struct(&[Number, Number]);
const ENTITY: Shape = Enum(&[Number; 5]);
const TYPE_INDEX: Shape = Enum(&[Number; 3]);
const LIMITS: Shape = Struct(&[Number, Optional(&Number)]);
#[rustfmt::skip]
const EXPRESSION: Shape = List(&Enum(&[
    Number, Number, Number, Number, Number, Number, UNIT, UNIT, Number, UNIT, UNIT, UNIT, UNIT, UNIT, UNIT,
    Number, Number, Number, Number, PAIR, UNIT, UNIT,
]));
const ELEMENTS: Shape = Enum(&[List(&Number), List(&EXPRESSION)]);
#[rustfmt::skip]
const REFERENCE: Shape = Struct(&[Flag, Enum(&[
    UNIT, UNIT, UNIT, TYPE_INDEX, UNIT, UNIT, TYPE_INDEX, UNIT, UNIT, TYPE_INDEX, UNIT, UNIT, UNIT, UNIT, UNIT,
    TYPE_INDEX, UNIT, TYPE_INDEX, UNIT,
])]);

/// `Module`, up to `needs_gc_heap`.
const MODULE_HEAD: Shape = Struct(&[
    Optional(&Text),
    List(&Enum(&[Struct(&[Text, Text, ENTITY])])),
    List(&Struct(&[Text, ENTITY])),
    Optional(&Number),
    List(&Enum(&[List(&Number), EXPRESSION])),
    List(&Struct(&[Number, EXPRESSION, ELEMENTS])),
    Enum(&[List(&Struct(&[Number, EXPRESSION, PAIR])), List(&Optional(&Struct(&[Number, PAIR])))]),
    List(&ELEMENTS),
    List(&PAIR),
    List(&Struct(&[Number, PAIR])),
    List(&TYPE_INDEX),
    Struct(&[Number; 5]),
    Flag,
]);
/// Patch releases have added flags between the two parts: one so far.
const MOST_ADDED_FLAGS: usize = 3;
const MODULE_TAIL: Shape = Struct(&[
    Number,
    List(&Struct(&[TYPE_INDEX, Number])),
    List(&Struct(&[Flag, LIMITS, REFERENCE])),
    List(&Struct(&[Flag, LIMITS, Flag, Byte])),
    List(&Struct(&[Enum(&[UNIT, UNIT, UNIT, UNIT, UNIT, REFERENCE]), Flag])),
    List(&EXPRESSION),
    List(&TYPE_INDEX),
]);
const FUNCTION_NAMES: Shape = List(&Struct(&[Number; 3]));
const METADATA: Shape = Struct(&[Flag, Number, Flag, List(&Struct(&[Byte, PAIR]))]);

impl Shape {
    fn skip(self, cursor: &mut Cursor) -> Option<()> {
        match self {
            Byte => cursor.byte().map(drop),
            Flag => cursor.flag().map(drop),
            Number => cursor.skip_number(),
            Text => cursor.len().and_then(|len| cursor.skip(len)),
            Optional(shape) => cursor
                .flag()
                .and_then(|is_some| if is_some { shape.skip(cursor) } else { Some(()) }),
            List(shape) => (0..cursor.len()?).try_for_each(|_| shape.skip(cursor)),
            Struct(fields) => fields.iter().try_for_each(|field| field.skip(cursor)),
            Enum(variants) => variants.get(cursor.number()? as usize)?.skip(cursor),
        }
    }
}

/// One way to read some of the section.
#[derive(Default, PartialEq)]
struct Reading {
    mentions: Vec<Mention>,
    definitions: Vec<(usize, Definition)>,
}

impl Reading {
    /// Reads the place of a function whose symbol satisfies `is_expected`, and returns its index.
    fn location(
        &mut self,
        cursor: &mut Cursor,
        source: &Source,
        is_expected: impl Fn(&str) -> bool,
    ) -> Option<usize> {
        let (range, bytes) = cursor.location()?;
        let index = source.symbols.binary_search_by_key(&range.start, |it| it.range.start).ok()?;
        let symbol = &source.symbols[index];
        self.mentions.push(Mention { bytes, subject: Subject::Function(index) });
        (symbol.range == range && is_expected(symbol.name)).then_some(index)
    }

    /// Reads a `CompiledModuleInfo`.
    fn module(
        &mut self,
        cursor: &mut Cursor,
        source: &Source,
        module: usize,
        added_flags: usize,
    ) -> Option<()> {
        MODULE_HEAD.skip(cursor)?;
        (0..added_flags).try_for_each(|_| Flag.skip(cursor))?;
        MODULE_TAIL.skip(cursor)?;
        for index in 0..cursor.len()? {
            let body = cursor.number()?;
            let is_own = |name: &str| WasmSymbol::parse(name).is_some_and(|it| it.module == module);
            let function = self.location(cursor, source, is_own)?;
            self.definitions.push((function, Definition { module, index, body }));
            if cursor.flag()? {
                self.location(cursor, source, |name| name.contains("array_to_wasm"))?;
            }
        }
        FUNCTION_NAMES.skip(cursor)?;
        for _ in 0..cursor.len()? {
            cursor.number()?;
            self.location(cursor, source, |name| name.starts_with("signatures["))?;
        }
        METADATA.skip(cursor)
    }

    /// Reads the modules that `cursor` is at. In a component they are a list that ends the section.
    fn of_modules(
        mut cursor: Cursor,
        source: &Source,
        added_flags: usize,
        wasm_functions: usize,
    ) -> Option<Self> {
        let mut reading = Self::default();
        let count = if source.is_component { cursor.len()? } else { 1 };
        (0..count)
            .try_for_each(|module| reading.module(&mut cursor, source, module, added_flags))?;
        let is_whole = reading.definitions.len() == wasm_functions
            && (!source.is_component || cursor.remaining() == 0);
        is_whole.then_some(reading)
    }

    /// Reads a component's own `count` trampolines, each in two conventions, and the one that drops resources.
    fn of_trampolines(mut cursor: Cursor, source: &Source, count: usize) -> Option<Self> {
        let mut reading = Self::default();
        cursor.len().filter(|&len| len == count)?;
        for _ in 0..count {
            reading.location(&mut cursor, source, |name| {
                is_component_trampoline(name, "_wasm_call")
            })?;
            reading.location(&mut cursor, source, |name| {
                is_component_trampoline(name, "_array_call")
            })?;
        }
        if cursor.flag()? {
            reading.location(&mut cursor, source, |name| name == DROP_TRAMPOLINE)?;
        }
        Some(reading).filter(|it| !it.mentions.is_empty())
    }
}

const DROP_TRAMPOLINE: &str = "resource_drop_trampoline";

fn is_component_trampoline(name: &str, suffix: &str) -> bool {
    name.ends_with(suffix) && !name.starts_with("wasm[") && !name.starts_with("wasmtime_builtin")
}

/// The one reading that all of `readings` agree on.
fn only(mut readings: impl Iterator<Item = Reading>, budget: &Budget) -> Result<Reading, Error> {
    let first = readings.next();
    if readings.any(|other| Some(&other) != first.as_ref()) || budget.is_spent() {
        return Err(ambiguous());
    }
    first.ok_or_else(not_found)
}

pub(super) fn find(source: &Source) -> Result<(Vec<Function>, Vec<Mention>), Error> {
    let symbols = source.symbols;
    let are_apart =
        symbols.array_windows().all(|[first, second]| first.range.end <= second.range.start);
    let is_inside = symbols.last().is_some_and(|last| last.range.end as usize <= source.text.len());
    if !are_apart || !is_inside || symbols.iter().any(|it| it.range.is_empty()) {
        return Err(Error::damaged(
            "its symbols, which Wasmtime 36 always writes, are missing or overlap",
        ));
    }
    let budget = Budget::for_section(source.section);
    let cursors = || Cursor::everywhere(source.section, 0, &budget);
    let wasm_functions = symbols.iter().filter(|it| WasmSymbol::parse(it.name).is_some()).count();
    let read_modules = |cursor| {
        (0..=MOST_ADDED_FLAGS)
            .filter_map(move |flags| Reading::of_modules(cursor, source, flags, wasm_functions))
    };
    let modules =
        cursors().take(if source.is_component { usize::MAX } else { 1 }).flat_map(read_modules);
    let mut modules: Vec<_> = modules.collect();
    // A component whose modules define nothing ends in a zero, which also reads as a list of no modules.
    if modules.iter().any(|it| !it.mentions.is_empty()) {
        modules.retain(|it| !it.mentions.is_empty());
    }
    let Reading { mut mentions, definitions } = only(modules.into_iter(), &budget)?;

    let trampolines =
        symbols.iter().filter(|it| is_component_trampoline(it.name, "_wasm_call")).count();
    if trampolines > 0 || symbols.iter().any(|it| it.name == DROP_TRAMPOLINE) {
        let readings =
            cursors().filter_map(|cursor| Reading::of_trampolines(cursor, source, trampolines));
        mentions.splice(0..0, only(readings, &budget)?.mentions);
    }
    if !mentions.is_sorted_by(|first, second| first.bytes.end <= second.bytes.start) {
        return Err(ambiguous());
    }
    let function = |symbol: &super::Symbol| Function {
        symbol: symbol.name.into(),
        range: symbol.range.clone(),
        definition: None,
    };
    let mut functions: Vec<_> = symbols.iter().map(function).collect();
    for (index, definition) in definitions {
        functions[index].definition = Some(definition);
    }
    Ok((functions, mentions))
}
