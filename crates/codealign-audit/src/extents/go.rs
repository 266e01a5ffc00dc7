//! Go's table of functions, the `pclntab`, in the layout that it has had since Go 1.18.

use super::{Extent, is_executable};
use codealign_core::arch::word_at;
use object::{BinaryFormat, Object, ObjectSection};
use std::ffi::CStr;

/// The last three bytes of either magic number, and the two zeros after it.
const MAGIC_TAIL: &[u8] = b"\xff\xff\xff\0\0";

/// Whether a symbol in Go's text marks a place, and is no function.
pub(super) fn is_marker(name: &str) -> bool {
    let name = name.trim_start_matches('_');
    [
        "go:buildid",
        "go.buildid",
        "go:textfipsstart",
        "go:textfipsend",
        "runtime.text",
        "runtime.etext",
    ]
    .contains(&name)
}

/// The functions, by address; none if `file` has no such table.
pub(super) fn functions<'a>(file: &object::File<'a>) -> Vec<Extent<'a>> {
    let has_build_info = file.section_by_name(".go.buildinfo").is_some();
    // PE gives the table no section of its own, and nor does an external linker always.
    let may_hold = |section: &object::Section| match section.name().unwrap_or_default() {
        ".rdata" => file.format() == BinaryFormat::Pe,
        ".data.rel.ro" => has_build_info,
        name => name.ends_with("gopclntab"),
    };
    let mut tables = file.sections().filter(may_hold).flat_map(|section| {
        let data = section.data().unwrap_or_default();
        memchr::memmem::find_iter(data, MAGIC_TAIL)
            .filter_map(move |at| data.get(at.checked_sub(1)?..))
    });
    tables.find_map(|table| place(file, read(table)?)).unwrap_or_default()
}

/// The stated start of Go's text, and the functions by their offsets from it.
fn read(table: &[u8]) -> Option<(u64, Vec<Extent<'_>>)> {
    let &[0xf0 | 0xf1, _, _, _, _, _, unit @ (1 | 4), 8, ..] = table else { return None };
    let field =
        |index: usize| table.get(8 + 8 * index..)?.first_chunk().copied().map(u64::from_le_bytes);
    let part = |index| table.get(field(index)? as usize..);
    let names = part(3)?;
    let runs = part(6)?;
    let index = part(7)?;
    let entries = index.as_chunks::<8>().0.get(..=field(0)? as usize)?;
    let mut functions = Vec::new();
    for pair in entries.windows(2) {
        let start = word_at(&pair[0], 0)?;
        let next = word_at(&pair[1], 0)?;
        let record = index.get(word_at(&pair[0], 4)? as usize..)?;
        let name = CStr::from_bytes_until_nul(names.get(word_at(record, 4)? as usize..)?).ok()?;
        let stack_table = word_at(record, 16)? as usize;
        if stack_table > 0 {
            let size = size(runs.get(stack_table..)?, unit.into(), next.checked_sub(start)?)?;
            let range = start as usize..start as usize + size as usize;
            functions.push(Extent { name: name.to_string_lossy(), range, is_sized: true });
        }
    }
    Some((field(2)?, functions))
}

/// The size that a table of stack depths covers, if that is at most `room`. The table is pairs of
/// varints: a change in depth, and for how many units of code it holds.
fn size(table: &[u8], unit: u32, room: u32) -> Option<u32> {
    let mut table = gimli::EndianSlice::new(table, gimli::LittleEndian);
    let mut size = 0u32;
    while gimli::leb128::read::unsigned(&mut table).ok()? != 0 || size == 0 {
        let units = u32::try_from(gimli::leb128::read::unsigned(&mut table).ok()?).ok();
        let len = units.filter(|&units| units > 0)?.checked_mul(unit)?;
        size = size.checked_add(len).filter(|&size| size <= room)?;
    }
    Some(size)
}

/// Finds where Go's text starts. The table may leave that to a relocation, and C code may come
/// first, so the start is the place from which every gap between the first functions is fill.
fn place<'a>(
    file: &object::File,
    (stated, mut functions): (u64, Vec<Extent<'a>>),
) -> Option<Vec<Extent<'a>>> {
    const SAMPLE: usize = 256;
    let len = functions.last()?.range.end;
    let start = file.sections().filter(is_executable).find_map(|section| {
        let text = section.data().ok()?;
        let last = text.len().checked_sub(len)?;
        let is_start = |&start: &usize| {
            start <= last
                && functions.windows(2).take(SAMPLE).all(|pair| {
                    let gap = &text[start + pair[0].range.end..start + pair[1].range.start];
                    let opens_with = word_at(text, (start + pair[1].range.start) as u32);
                    gap.iter().take(8).all(|byte| [0, 0xcc].contains(byte)) && opens_with != Some(0)
                })
        };
        let stated = stated.wrapping_sub(section.address()) as usize;
        let start = [stated].into_iter().chain((0..=last).step_by(16)).find(is_start)?;
        (section.address() as usize).checked_add(start).filter(|it| it.checked_add(len).is_some())
    })?;
    for Extent { range, .. } in &mut functions {
        *range = start + range.start..start + range.end;
    }
    Some(functions)
}
