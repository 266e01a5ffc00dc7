//! Finds where each function of a binary starts and ends.

mod discover;
mod go;
mod tables;

use codealign_core::Arch;
use codealign_core::arch::Decoder;
pub(crate) use discover::Search;
use object::{
    BinaryFormat, Object, ObjectKind, ObjectSection, ObjectSymbol, SectionIndex, SymbolKind,
};
use rayon::prelude::*;
use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

/// A function's place in its section.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Extent<'a> {
    /// Empty if nothing names it.
    pub name: Cow<'a, str>,
    pub range: Range<usize>,
    /// Whether its end was stated. If not, it runs to the next function.
    pub is_sized: bool,
}

impl Extent<'_> {
    /// An empty range stands for a start alone.
    pub fn unnamed(range: Range<usize>) -> Self {
        Self { name: Cow::Borrowed(""), is_sized: !range.is_empty(), range }
    }
}

/// A function, or bytes that no function covers.
#[doc(hidden)]
pub struct Stretch<'a> {
    pub extent: Extent<'a>,
    pub is_function: bool,
    /// The padding before it.
    pub gap: u32,
}

#[doc(hidden)]
impl Stretch<'_> {
    pub fn range(&self) -> Range<u32> {
        self.extent.range.start as u32..self.extent.range.end as u32
    }
}

/// The items of a sorted list whose offsets are in `range`.
#[doc(hidden)]
pub fn within<T>(items: &[T], range: Range<u32>, offset: impl Fn(&T) -> u32) -> &[T] {
    let rest = &items[items.partition_point(|item| offset(item) < range.start)..];
    &rest[..rest.partition_point(|item| offset(item) < range.end)]
}

pub(crate) fn is_cwasm(file: &object::File) -> bool {
    file.section_by_name(".wasmtime.engine").is_some()
}

/// The functions of a `.cwasm`, from its own tables.
pub(crate) fn of_cwasm<'a>(file: &codealign_cwasm::Cwasm) -> Vec<Extent<'a>> {
    let extent = |function: &codealign_cwasm::Function| Extent {
        name: function.symbol.clone().into(),
        range: function.range.start as usize..function.range.end as usize,
        is_sized: true,
    };
    file.functions().iter().map(extent).collect()
}

pub(crate) fn is_executable(section: &object::Section) -> bool {
    let has_flag = matches!(section.flags(), object::SectionFlags::Elf { sh_flags } if sh_flags & u64::from(object::elf::SHF_EXECINSTR) != 0);
    // Wasmtime does not mark its text as executable, lest a loader run it.
    has_flag || section.kind() == object::SectionKind::Text || section.name() == Ok(".text")
}

/// What symbols and function tables say of each section, in no order, by address.
/// `debug_file` has the symbols that were stripped from `file`.
pub(crate) fn candidates<'a>(
    file: &object::File<'a>,
    debug_file: Option<&object::File<'a>>,
) -> HashMap<SectionIndex, Vec<Extent<'a>>> {
    let mut by_section: HashMap<_, Vec<_>> = HashMap::new();
    let is_linked = file.kind() != ObjectKind::Relocatable;
    let (in_go_table, in_tables) =
        if is_linked { (go::functions(file), tables::functions(file)) } else { Default::default() };
    let mut stripped = Vec::new();
    let own = file.symbols().chain(file.dynamic_symbols()).map(|symbol| (symbol, true));
    for (symbol, is_own) in
        own.chain(debug_file.iter().flat_map(|it| it.symbols()).map(|it| (it, false)))
    {
        let name = String::from_utf8_lossy(symbol.name_bytes().unwrap_or_default());
        let is_function = match (file.format(), symbol.kind()) {
            _ if !in_go_table.is_empty() && go::is_marker(&name) => false,
            (BinaryFormat::Elf, SymbolKind::Text) => true,
            (BinaryFormat::Elf, SymbolKind::Unknown | SymbolKind::Label) => {
                symbol.is_global() || symbol.size() > 0
            }
            (BinaryFormat::MachO, SymbolKind::Text) => !name.starts_with(['l', 'L']),
            (_, kind) => {
                kind == SymbolKind::Text
                    || (symbol.is_global() && file.format() == BinaryFormat::Coff)
            }
        };
        if is_function && let Some(section) = symbol.section_index() {
            let range =
                symbol.address() as usize..symbol.address().saturating_add(symbol.size()) as usize;
            // The other file numbers its sections in its own way.
            let extents =
                if is_own { by_section.entry(section).or_default() } else { &mut stripped };
            extents.push(Extent { name, is_sized: !range.is_empty(), range });
        }
    }
    let mut sections: Vec<_> = file.sections().filter(is_executable).collect();
    sections.sort_by_key(|section| (section.address(), section.size()));
    for extent in in_go_table.into_iter().chain(in_tables).chain(stripped) {
        let after = sections.partition_point(|it| it.address() <= extent.range.start as u64);
        if let Some(section) = sections[..after].last() {
            by_section.entry(section.index()).or_default().push(extent);
        }
    }
    by_section
}

/// Makes `candidates` disjoint, ascending and relative to a section of `size` bytes at `address`.
pub(crate) fn resolve(
    mut candidates: Vec<Extent<'_>>,
    address: usize,
    size: usize,
) -> Vec<Extent<'_>> {
    candidates.retain(|Extent { range, .. }| {
        range.start <= range.end
            && range.start.checked_sub(address).is_some_and(|offset| offset < size)
    });
    // Of aliases, a named one of stated size wins. Among those the order must be steady.
    candidates.par_sort_unstable_by(|a, b| {
        let key = |extent: &Extent| {
            (
                extent.range.start,
                extent.name.is_empty(),
                !extent.is_sized,
                usize::MAX - extent.range.end,
                extent.name.len(),
            )
        };
        key(a).cmp(&key(b)).then_with(|| a.name.cmp(&b.name))
    });
    let mut extents: Vec<Extent> = Vec::with_capacity(candidates.len());
    for mut extent in candidates {
        extent.range = extent.range.start - address..if extent.is_sized {
            (extent.range.end - address).min(size)
        } else {
            size
        };
        match extents.last_mut() {
            Some(last) if last.range.start == extent.range.start => {
                if !last.is_sized {
                    last.range = extent.range;
                    last.is_sized = extent.is_sized;
                }
            }
            Some(last) if !last.is_sized => {
                last.range.end = extent.range.start;
                extents.push(extent);
            }
            // A second entry point, or a function that overlaps its neighbour.
            Some(last) if extent.range.start < last.range.end => {
                last.range.end =
                    last.range.end.max(if extent.is_sized { extent.range.end } else { 0 });
            }
            _ => extents.push(extent),
        }
    }
    extents
}

/// Accounts for the bytes between `extents`: padding, or a stretch of unknown contents.
pub(crate) fn divide<'a>(arch: Arch, bytes: &[u8], extents: Vec<Extent<'a>>) -> Vec<Stretch<'a>> {
    let mut decoder = Decoder::new(arch, bytes);
    let mut stretches = Vec::with_capacity(extents.len());
    let mut end = 0;
    for extent in extents.into_iter().chain([Extent::unnamed(bytes.len()..bytes.len())]) {
        let fill_end = skip_fill(&mut decoder, end as u32..extent.range.start as u32) as usize;
        if fill_end < extent.range.start {
            let unknown = Extent::unnamed(fill_end..extent.range.start);
            stretches.push(Stretch {
                extent: unknown,
                is_function: false,
                gap: (fill_end - end) as u32,
            });
            end = extent.range.start;
        }
        let gap = (extent.range.start - end) as u32;
        if !extent.range.is_empty() {
            end = extent.range.end;
            stretches.push(Stretch { extent, is_function: true, gap });
        }
    }
    stretches
}

/// The end of the fill that `range` starts with.
pub(crate) fn skip_fill(decoder: &mut Decoder, Range { mut start, end }: Range<u32>) -> u32 {
    while start < end
        && let Some(len) = decoder.fill_at(start).filter(|&len| len <= end - start)
    {
        start += len;
    }
    start
}
