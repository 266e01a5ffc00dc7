//! The tables of functions that stripping leaves in a linked file.

use super::Extent;
use codealign_core::arch::word_at;
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::read::macho::{LoadCommandVariant, MachOFile64};
use object::read::pe::PeFile64;
use object::{Architecture, Object, ObjectSection, ObjectSegment, pe};
use std::ops::Range;

/// What they say, by address. What cannot be read is left out.
pub(super) fn functions(file: &object::File) -> Vec<Extent<'static>> {
    let mut ranges = frames(file);
    match file {
        object::File::MachO64(file) => {
            // A frame there leaves out the jump tables that follow its function.
            ranges.iter_mut().for_each(|range| range.end = range.start);
            function_starts(file, &mut ranges)
        }
        object::File::Pe64(file) => exception_table(file, &mut ranges),
        _ => None,
    };
    ranges.into_iter().map(Extent::unnamed).collect()
}

/// `.eh_frame`.
fn frames(file: &object::File) -> Vec<Range<usize>> {
    let Some(section) = file.section_by_name(".eh_frame") else { return Vec::new() };
    let frames = EhFrame::new(section.data().unwrap_or_default(), LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let mut entries = frames.entries(&bases);
    let mut ranges = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(frame) = partial.parse(EhFrame::cie_from_offset)
            && frame.len() > 0
        {
            ranges.push(frame.initial_address() as usize..frame.end_address() as usize);
        }
    }
    ranges
}

/// `LC_FUNCTION_STARTS`, which gives no ends.
fn function_starts(file: &MachOFile64, ranges: &mut Vec<Range<usize>>) -> Option<()> {
    let text = file.segments().find(|segment| segment.name() == Ok(Some("__TEXT")))?.address();
    let mut commands = file.macho_load_commands().ok()?;
    while let Some(command) = commands.next().ok()? {
        if let Ok(LoadCommandVariant::LinkeditData(command)) = command.variant()
            && let Ok(mut starts) = command.function_starts(file.endian(), file.data(), text)
        {
            while let Some(start) = starts.next().ok()? {
                ranges.push(start as usize..start as usize);
            }
        }
    }
    Some(())
}

/// `.pdata`, which leaves out the functions that keep nothing on the stack.
fn exception_table(file: &PeFile64, ranges: &mut Vec<Range<usize>>) -> Option<()> {
    const UNW_FLAG_CHAININFO: u32 = 4 << 3;
    let base = file.relative_address_base() as usize;
    let sections = file.section_table();
    let directory = file.data_directory(pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION)?;
    let table = directory.data(file.data(), &sections).ok()?;
    let header = |address| word_at(sections.pe_data_at(file.data(), address)?, 0);
    let is_arm = file.architecture() == Architecture::Aarch64;
    let read = |entry: &[u8]| {
        let start = word_at(entry, 0).filter(|&it| it > 0)?;
        let second = word_at(entry, 4)?;
        let (len, is_fragment) = match second & 3 {
            _ if !is_arm => {
                let unwind = word_at(entry, 8)?;
                let is_chained = unwind & 1 == 1 || header(unwind)? & UNW_FLAG_CHAININFO != 0;
                (second.checked_sub(start)?, is_chained)
            }
            0 => ((header(second)? & 0x3_ffff) * 4, false),
            flag => (second & 0x1ffc, flag == 2),
        };
        let start = base.checked_add(start as usize)?;
        Some((start..start.checked_add(len as usize)?, is_fragment))
    };
    // An incremental link leaves entries of zeros, and each entry stands alone.
    for (range, is_fragment) in table.chunks_exact(if is_arm { 8 } else { 12 }).filter_map(read) {
        match ranges.last_mut().filter(|last| is_fragment && last.end == range.start) {
            Some(last) => last.end = range.end,
            None => ranges.push(range),
        }
    }
    Some(())
}
