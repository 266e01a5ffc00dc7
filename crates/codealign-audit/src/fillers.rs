//! Filler that is there on purpose, for patching or tracing, and so is no padding.

use crate::extents::Extent;
use codealign_core::Arch;
use codealign_core::arch::{Decoder, Flow, Role};
use object::read::elf::NoteIterator;
use object::{
    BinaryFormat, Endianness, Object, ObjectKind, ObjectSection, ObjectSymbol, RelocationTarget,
    SectionIndex,
};
use std::collections::HashMap;
use std::ops::Range;

/// No use of `-fpatchable-function-entry` comes near this many bytes.
const LONGEST_ENTRY: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Room at a function's entry, which may begin ahead of its symbol.
    Entry,
    /// An XRay sled.
    Sled,
    /// One instruction: `-mrecord-mcount`, `-mrecord-return`, or a probe of `sys/sdt.h`.
    Single,
}

/// The places that a file lists for whoever patches it.
pub(crate) struct Sites {
    /// In a linked file every site is under `None`.
    by_section: HashMap<Option<SectionIndex>, Vec<(u64, Kind)>>,
    is_pe: bool,
}

impl Sites {
    pub fn of(file: &object::File) -> Self {
        let mut by_section: HashMap<_, Vec<_>> = HashMap::new();
        for list in file.sections() {
            let kind = match list.name().unwrap_or_default() {
                "__patchable_function_entries" => Kind::Entry,
                "xray_instr_map" => Kind::Sled,
                "__mcount_loc" | "__return_loc" | ".note.stapsdt" => Kind::Single,
                _ => continue,
            };
            if file.kind() == ObjectKind::Relocatable {
                for (section, address) in relocated(file, &list, kind) {
                    by_section.entry(Some(section)).or_default().push((address, kind));
                }
            } else {
                let sites = stored(file, &list, kind).into_iter().map(|address| (address, kind));
                by_section.entry(None).or_default().extend(sites);
            }
        }
        Self { by_section, is_pe: file.format() == BinaryFormat::Pe }
    }

    /// The filler in one section, in order. What lies ahead of a function becomes part of it.
    pub fn claim(
        &self,
        section: &object::Section,
        arch: Arch,
        bytes: &[u8],
        extents: &mut [Extent],
        prefixes: &[Range<u32>],
    ) -> Vec<Range<u32>> {
        let lists =
            [None, Some(section.index())].into_iter().filter_map(|key| self.by_section.get(&key));
        let sites = lists.flatten().filter_map(|&(address, kind)| {
            let at =
                address.checked_sub(section.address()).filter(|&at| at < bytes.len() as u64)?;
            Some((at as u32, kind))
        });
        let mut decoder = Decoder::new(arch, bytes);
        let size = bytes.len() as u32;
        let entries = sites.clone().filter(|&(_, kind)| kind == Kind::Entry);
        // Padding may follow the NOPs, but every function gets as many of them.
        let entry_len = entries
            .map(|(at, _)| entry_nops(&mut decoder, at, LONGEST_ENTRY).0)
            .filter(|&len| len > 0)
            .min();
        let mut fillers: Vec<_> = sites
            .map(|(at, kind)| {
                let len = match kind {
                    Kind::Entry => {
                        // A function with a longer prefix than that has a count of its own.
                        let (_, all) = entry_nops(&mut decoder, at, LONGEST_ENTRY);
                        let next = extents
                            .get(extents.partition_point(|it| it.range.start <= at as usize));
                        let usual = entry_nops(&mut decoder, at, entry_len.unwrap_or(0)).1;
                        let in_prefix = prefixes
                            .get(prefixes.partition_point(|it| it.end <= at))
                            .filter(|it| it.start <= at);
                        let entry =
                            in_prefix.map(|it| it.end).or(next.map(|it| it.range.start as u32));
                        let prefix = entry.map(|entry| entry - at);
                        if prefix.is_some_and(|it| (usual..=all).contains(&it)) {
                            all
                        } else {
                            usual
                        }
                    }
                    Kind::Sled => sled_len(arch, bytes, at),
                    Kind::Single => decoder.decode(at).map_or(0, |inst| inst.len),
                };
                (at..at.saturating_add(len).min(size), kind)
            })
            .collect();
        if arch == Arch::X86_64 {
            fillers.extend(hook_rooms(bytes, extents).map(|room| (room, Kind::Entry)));
            if self.is_pe {
                fillers.extend(
                    hot_patch_rooms(section.address(), bytes, extents)
                        .map(|room| (room, Kind::Entry)),
                );
            }
        }
        fillers.sort_unstable_by_key(|(filler, _)| filler.start);
        for (filler, _) in fillers.iter().filter(|(_, kind)| *kind == Kind::Entry) {
            let start = filler.start as usize;
            let next = extents.partition_point(|extent| extent.range.start <= start);
            let (earlier, [function, ..]) = extents.split_at_mut(next) else { break };
            let is_free = earlier
                .last()
                .is_none_or(|it| it.range.end <= start || (!it.is_sized && it.range.start < start));
            if is_free && filler.end as usize >= function.range.start {
                function.range.start = start;
                earlier
                    .last_mut()
                    .into_iter()
                    .for_each(|it| it.range.end = it.range.end.min(start));
            }
        }
        fillers.into_iter().map(|(filler, _)| filler).collect()
    }
}

/// An XRay sled jumps over itself, but for the `ret` and ten bytes that leave an x86-64 function.
/// Those for events are longer than those for entries.
fn sled_len(arch: Arch, bytes: &[u8], at: u32) -> u32 {
    let jump = Decoder::new(arch, bytes).decode(at).filter(|inst| inst.flow == Flow::Jump);
    let len = jump.and_then(|inst| u32::try_from(inst.operand?.distance).ok());
    len.filter(|&len| len <= LONGEST_ENTRY).unwrap_or(11)
}

/// The bytes of NOPs at `start`, up to `most`; and their span, which may hold the instruction that
/// an indirect call lands on.
fn entry_nops(decoder: &mut Decoder, start: u32, most: u32) -> (u32, u32) {
    let mut nops = 0;
    let mut span = 0;
    while nops < most
        && let Some(inst) = decoder.decode(start + span)
    {
        match inst.role {
            Role::Nop => nops += inst.len,
            Role::Landing if nops == span => {}
            _ => break,
        }
        span += inst.len;
    }
    (nops, span)
}

/// The places that a list in an object names.
fn relocated(file: &object::File, list: &object::Section, kind: Kind) -> Vec<(SectionIndex, u64)> {
    // A sled's record goes on to name its function.
    let relocations = list.relocations().filter(|(at, _)| kind != Kind::Sled || at % 32 == 0);
    let place = |(at, relocation): (u64, object::Relocation)| {
        let RelocationTarget::Symbol(symbol) = relocation.target() else { return None };
        let symbol = file.symbol_by_index(symbol).ok()?;
        let mut address = symbol.address().wrapping_add_signed(relocation.addend());
        if relocation.has_implicit_addend() {
            address = address.wrapping_add(first_word(list.data().ok()?.get(at as usize..)?)?);
        }
        // Mach-O writes a distance from the record as a difference of two symbols.
        if let Some(origin) = relocation.subtractor() {
            let origin = file.symbol_by_index(origin).ok()?.address();
            address = address.wrapping_add(list.address().wrapping_add(at)).wrapping_sub(origin);
        }
        Some((symbol.section_index()?, address))
    };
    relocations.filter_map(place).collect()
}

fn first_word(record: &[u8]) -> Option<u64> {
    record.first_chunk().copied().map(u64::from_le_bytes)
}

/// The addresses that a list in a linked file holds.
fn stored(file: &object::File, list: &object::Section, kind: Kind) -> Vec<u64> {
    let data = list.data().unwrap_or_default();
    if kind == Kind::Sled {
        let records =
            (0..).step_by(32).map(|at| list.address().wrapping_add(at)).zip(data.chunks(32));
        return records
            .filter_map(|(at, record)| Some(at.wrapping_add(first_word(record)?)))
            .collect();
    }
    if let (Ok(".note.stapsdt"), Ok(mut notes)) = (
        list.name(),
        NoteIterator::<object::elf::FileHeader64<Endianness>>::new(Endianness::Little, 4, data),
    ) {
        return std::iter::from_fn(|| first_word(notes.next().ok()??.desc())).collect();
    }
    // lld leaves an address that the loader relocates out of the section.
    let relocations = file.dynamic_relocations().into_iter().flatten();
    let own = relocations.filter(|(at, _)| at.wrapping_sub(list.address()) < list.size());
    data.chunks(8).filter_map(first_word).chain(own.map(|(_, it)| it.addend() as u64)).collect()
}

/// GCC's `ms_hook_prologue` puts 32 `int3`s ahead of a function that starts with a long `lea`.
fn hook_rooms(bytes: &[u8], extents: &[Extent]) -> impl Iterator<Item = Range<u32>> {
    const PROLOGUE: &[u8] = b"\x48\x8d\xa4\x24\0\0\0\0";
    // The function's frame starts only after that.
    let room = |entry: usize| {
        let before = bytes[..entry]
            .strip_suffix(PROLOGUE)
            .or(bytes[entry..].starts_with(PROLOGUE).then_some(&bytes[..entry]))?;
        Some(before.strip_suffix(&[0xcc; 32])?.len() as u32..entry as u32)
    };
    extents.iter().map(|it| it.range.start).filter_map(room)
}

/// The linker's `/functionpadmin` keeps six bytes ahead of each function. Nothing lists them, but
/// they show where no gap is smaller, and some gap is more than its boundary explains.
fn hot_patch_rooms(
    address: u64,
    bytes: &[u8],
    extents: &[Extent],
) -> impl Iterator<Item = Range<u32>> + use<> {
    const ROOM: usize = 6;
    let gap = |entry: usize| {
        bytes[..entry].iter().rev().take(64).take_while(|&&byte| byte == 0xcc).count()
    };
    let entries = extents.iter().map(|it| it.range.start);
    let with_room: Vec<_> = entries.filter(|&entry| gap(entry) >= ROOM).collect();
    let is_unexplained = |&entry: &usize| {
        entry == gap(entry)
            || (gap(entry) as u64) >> (address + entry as u64).trailing_zeros().min(63) > 0
    };
    // The linker's own thunks have none.
    let is_padded =
        with_room.len() * 10 >= extents.len() * 9 && with_room.iter().any(is_unexplained);
    with_room
        .into_iter()
        .filter(move |_| is_padded)
        .map(|entry| (entry - ROOM) as u32..entry as u32)
}
