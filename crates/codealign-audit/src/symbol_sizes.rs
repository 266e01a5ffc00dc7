//! Growth by the sizes of symbols alone. That serves for data, and for code that we cannot decode.

use crate::extents::is_executable;
use crate::growth::{Change, rank, without_clone_suffix};
use crate::{Filter, Subject};
use anyhow::Result;
use codealign_core::names;
use foldhash::HashMap;
use object::{BinaryFormat, Object, ObjectSection, ObjectSymbol, SectionIndex, SymbolKind};
use rayon::prelude::*;

/// Which sections' symbols count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// The executable ones.
    Code,
    /// The others.
    Data,
}

/// The symbols that changed in size, or with `is_by_package` their packages. Those of one name are summed.
pub fn by_symbol(
    subjects: [&Subject; 2],
    contents: Contents,
    is_by_package: bool,
    filter: Option<Filter>,
) -> Result<Vec<Change>> {
    let mut by_symbol = HashMap::<&str, [u64; 2]>::default();
    for (side, subject) in subjects.into_iter().enumerate() {
        let files = subject.members()?.into_iter().filter_map(|member| member.file);
        for file in subject.debug_file().map_or(files.collect(), |file| vec![file]) {
            for (symbol, size) in sizes(&file, contents) {
                by_symbol.entry(identity(symbol)).or_default()[side] += size;
            }
        }
    }
    let changed = by_symbol.into_par_iter().filter(|&(symbol, [old, new])| {
        old != new && filter.is_none_or(|filter| crate::passes(filter, symbol))
    });
    let name_of = |symbol| {
        if is_by_package { crate::package(symbol) } else { names::readable(symbol).into() }
    };
    let changed: Vec<_> = changed.map(|(symbol, sizes)| (name_of(symbol), sizes)).collect();
    let mut by_name = HashMap::<String, [u64; 2]>::default();
    for (name, [old, new]) in changed {
        let sums = by_name.entry(name).or_default();
        *sums = [sums[0] + old, sums[1] + new];
    }
    Ok(rank(by_name.into_iter().map(|(name, sizes)| Change::new(name, sizes))))
}

/// Compilers number a function's static variables, and the constants that they make.
fn identity(symbol: &str) -> &str {
    if [".L", "l_", "ltmp", "anon."].iter().any(|prefix| symbol.starts_with(prefix)) {
        return "[unnamed]";
    }
    let symbol = without_clone_suffix(symbol);
    match symbol.rsplit_once('.') {
        Some((name, number)) if number.parse::<u32>().is_ok() && !name.ends_with(".llvm") => name,
        _ => symbol,
    }
}

/// Each symbol and its size, without its aliases.
fn sizes<'a>(file: &object::File<'a>, contents: Contents) -> Vec<(&'a str, u64)> {
    struct Placed<'a> {
        section: usize,
        address: u64,
        size: u64,
        name: &'a str,
    }
    let symbols =
        if file.symbols().next().is_some() { file.symbols() } else { file.dynamic_symbols() };
    let is_elf = file.format() == BinaryFormat::Elf;
    let place = |symbol: object::Symbol<'a, '_>| {
        let is_labelled =
            matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Data | SymbolKind::Tls);
        let section = symbol.section_index()?.0;
        let placed = Placed {
            section,
            address: symbol.address(),
            size: symbol.size(),
            name: symbol.name().ok()?,
        };
        (is_labelled && (placed.size > 0 || !is_elf)).then_some(placed)
    };
    let mut placed: Vec<_> = symbols.filter_map(place).collect();
    placed.sort_unstable_by_key(|it| (it.section, it.address, std::cmp::Reverse(it.size), it.name));
    placed.dedup_by_key(|it| (it.section, it.address));

    let mut sizes = Vec::new();
    for own in placed.chunk_by(|a, b| a.section == b.section) {
        let Ok(section) = file.section_by_index(SectionIndex(own[0].section)) else { continue };
        if is_executable(&section) != (contents == Contents::Code) {
            continue;
        }
        // Mach-O and PE give no sizes, so there a symbol reaches to the next.
        let ends = own
            .iter()
            .skip(1)
            .map(|it| it.address)
            .chain([section.address().saturating_add(section.size())]);
        for (symbol, end) in own.iter().zip(ends) {
            let size = if is_elf { symbol.size } else { end.saturating_sub(symbol.address) };
            // A damaged table may claim any size, and sums must not overflow.
            sizes.push((symbol.name, size.min(section.size()).min(1 << 40)));
        }
    }
    sizes
}
