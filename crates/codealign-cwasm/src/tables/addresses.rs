//! `.wasmtime.addrmap`: the offset in the Wasm that the code came from. An entry holds until the next, even
//! past the end of its function.

use super::{NO_POSITION, Owners, Placed, packed, words};
use crate::release::Packing;

pub(super) fn read(section: &[u8], packing: Packing, owners: &mut Owners) -> Option<()> {
    let entries = entries(section, packing)
        .filter(|entries| entries.is_sorted_by_key(|&(offset, _)| offset))?;
    let mut rest = &entries[..];
    for (function, metadata) in owners.functions.iter().zip(&mut *owners.metadata) {
        let range = &function.range;
        let before = rest.partition_point(|&(offset, _)| offset <= range.start);
        let at_entry = before.checked_sub(1).map_or(NO_POSITION, |last| rest[last].1);
        let own = &rest[before..rest.partition_point(|&(offset, _)| offset < range.end)];
        let positions = &mut metadata.positions;
        positions.reserve_exact(own.len() + 1);
        positions.push((0, at_entry));
        for (index, &(offset, position)) in own.iter().enumerate() {
            let is_empty = own.get(index + 1).is_some_and(|&(next, _)| next == offset);
            if !is_empty && positions.last().is_some_and(|&(_, last)| last != position) {
                positions.push((offset - range.start, position));
            }
        }
        // The last entry may hold for the next function too.
        rest = &rest[(before + own.len()).saturating_sub(1)..];
    }
    Some(())
}

fn entries(mut section: &[u8], packing: Packing) -> Option<Vec<(u32, u32)>> {
    if packing == Packing::Arrays {
        let count = words::take_one(&mut section)?;
        let offsets = words::take(&mut section, count)?;
        let positions = words::take(&mut section, count)?;
        return section.is_empty().then(|| offsets.into_iter().zip(positions).collect());
    }
    let mut entries = Vec::with_capacity(section.len() / 2);
    packed::read(section, |mut offset, count, body| {
        let mut last: Option<u32> = None;
        for _ in 0..count {
            if packed::read_step(body, &mut offset)? {
                entries.push((offset, NO_POSITION));
                continue;
            }
            let position = match last {
                None => i64::try_from(gimli::leb128::read::unsigned(body).ok()?).ok()?,
                Some(last) => gimli::leb128::read::signed(body).ok()?.checked_add(last.into())?,
            };
            let position = u32::try_from(position).ok()?;
            entries.push((offset, position));
            last = Some(position);
        }
        Some(())
    })?;
    Some(entries)
}

pub(super) fn write(functions: &[Placed], packing: Packing) -> Vec<u8> {
    let mut entries = Vec::with_capacity(functions.iter().map(|(_, it)| it.positions.len()).sum());
    for (range, metadata) in functions {
        // A trampoline has no entries of its own.
        let inherited = entries.last().map_or(NO_POSITION, |&(_, position)| position);
        if metadata.positions != [(0, inherited)] {
            entries.extend(
                metadata
                    .positions
                    .iter()
                    .map(|&(offset, position)| (range.start + offset, position)),
            );
        }
    }
    if packing == Packing::Arrays {
        let mut section = Vec::with_capacity(4 + 8 * entries.len());
        words::put(&mut section, [entries.len() as u32]);
        words::put(&mut section, entries.iter().map(|&(offset, _)| offset));
        words::put(&mut section, entries.iter().map(|&(_, position)| position));
        return section;
    }
    packed::write(&entries, |block, body| {
        let mut last_offset = block[0].0;
        let mut last_position = None;
        for &(offset, position) in block {
            packed::write_step(body, offset - last_offset, position == NO_POSITION);
            last_offset = offset;
            if position == NO_POSITION {
                continue;
            }
            match last_position.replace(i64::from(position)) {
                None => packed::write_unsigned(body, position.into()),
                Some(last) => {
                    gimli::leb128::write::signed(body, i64::from(position) - last)
                        .expect("a vector grows");
                }
            }
        }
    })
}
