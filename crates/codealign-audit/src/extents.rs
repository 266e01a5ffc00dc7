//! Finds where each function of a binary starts and ends.

use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::{
    BinaryFormat, Object, ObjectKind, ObjectSection, ObjectSymbol, SectionIndex, SymbolKind,
};
use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

/// A function's place in its section.
#[derive(Clone, Debug)]
pub(crate) struct Extent<'a> {
    /// Empty if only `.eh_frame` knows of it.
    pub name: Cow<'a, str>,
    pub range: Range<usize>,
    /// Whether its end was stated. If not, it runs to the next function.
    pub is_sized: bool,
}

/// A function, or bytes that no function covers.
pub(crate) struct Piece<'a> {
    pub extent: Extent<'a>,
    pub is_function: bool,
    /// The padding before it.
    pub gap: u32,
}

impl Piece<'_> {
    pub fn range(&self) -> Range<u32> {
        self.extent.range.start as u32..self.extent.range.end as u32
    }
}

/// The items of a sorted list whose offsets are in `range`.
pub(crate) fn within<T>(items: &[T], range: Range<u32>, offset: impl Fn(&T) -> u32) -> &[T] {
    let rest = &items[items.partition_point(|item| offset(item) < range.start)..];
    &rest[..rest.partition_point(|item| offset(item) < range.end)]
}

pub(crate) fn is_executable(section: &object::Section) -> bool {
    let has_flag = matches!(section.flags(), object::SectionFlags::Elf { sh_flags } if sh_flags & u64::from(object::elf::SHF_EXECINSTR) != 0);
    // Wasmtime does not mark its text as executable, lest a loader run it.
    has_flag || section.kind() == object::SectionKind::Text || section.name() == Ok(".text")
}

/// What symbols and frames say of each section, in no order, by address.
pub(crate) fn candidates<'a>(file: &object::File<'a>) -> HashMap<SectionIndex, Vec<Extent<'a>>> {
    let mut by_section: HashMap<_, Vec<_>> = HashMap::new();
    for symbol in file.symbols().chain(file.dynamic_symbols()) {
        let name = String::from_utf8_lossy(symbol.name_bytes().unwrap_or_default());
        let is_function = match (file.format(), symbol.kind()) {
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
        if let Some(section) = symbol.section_index().filter(|_| is_function) {
            let range =
                symbol.address() as usize..symbol.address().saturating_add(symbol.size()) as usize;
            by_section.entry(section).or_default().push(Extent {
                name,
                is_sized: !range.is_empty(),
                range,
            });
        }
    }
    let sections: Vec<_> = file.sections().filter(is_executable).collect();
    for range in frames(file) {
        let holds = |section: &&object::Section| {
            (range.start as u64).wrapping_sub(section.address()) < section.size()
        };
        if let Some(section) = sections.iter().find(holds) {
            by_section.entry(section.index()).or_default().push(Extent {
                name: Cow::Borrowed(""),
                range,
                is_sized: true,
            });
        }
    }
    by_section
}

/// The address ranges in a linked file's `.eh_frame`, which stripping leaves in place.
fn frames(file: &object::File) -> Vec<Range<usize>> {
    let Some(section) =
        file.section_by_name(".eh_frame").filter(|_| file.kind() != ObjectKind::Relocatable)
    else {
        return Vec::new();
    };
    let frames = EhFrame::new(section.data().unwrap_or_default(), LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let (mut entries, mut ranges) = (frames.entries(&bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(frame) = partial.parse(EhFrame::cie_from_offset)
        {
            ranges.push(frame.initial_address() as usize..frame.end_address() as usize);
        }
    }
    ranges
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
    candidates.sort_unstable_by(|a, b| {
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
            Some(last) if last.range.start == extent.range.start => {}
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
