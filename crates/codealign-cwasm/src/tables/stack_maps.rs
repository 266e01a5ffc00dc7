//! `.wasmtime.stackmap`: the return addresses at which a frame holds references, where each one's map is,
//! and then the pool of maps. A map is the frame's size, a count of words, and a bit for each four bytes.

use super::{Owners, Placed, words};
use codealign_core::Side;

/// Returns the pool.
pub(super) fn read<'a>(mut section: &'a [u8], owners: &mut Owners) -> Option<&'a [u8]> {
    let count = words::take_one(&mut section)?;
    let return_addresses = words::take(&mut section, count).filter(|it| it.is_sorted())?;
    let maps = words::take(&mut section, count)?;
    for (return_address, map) in return_addresses.into_iter().zip(maps) {
        bits_of(section, map)?;
        let (metadata, return_address) = owners.of(return_address, Side::End)?;
        metadata.stack_maps.push((return_address, map));
    }
    Some(section)
}

/// The bits of the map that starts `map` words into `pool`.
fn bits_of(pool: &[u8], map: u32) -> Option<&[u8]> {
    let mut rest = pool.get(map as usize * 4 + 4..)?;
    let count = words::take_one(&mut rest)?;
    rest.get(..count as usize * 4)
}

pub(super) fn references_in(pool: &[u8], map: u32) -> impl Iterator<Item = u32> {
    let bits = bits_of(pool, map).unwrap_or_default();
    let set = (0..bits.len() * 8).filter(move |bit| bits[bit / 8] >> (bit % 8) & 1 == 1);
    set.map(|bit| 4 * bit as u32)
}

pub(super) fn write(functions: &[Placed], pool: &[u8]) -> Vec<u8> {
    let maps = || {
        functions.iter().flat_map(|(range, metadata)| {
            metadata
                .stack_maps
                .iter()
                .map(|&(return_address, map)| (range.start + return_address, map))
        })
    };
    let mut section = Vec::new();
    words::put(&mut section, [maps().count() as u32]);
    words::put(&mut section, maps().map(|(return_address, _)| return_address));
    words::put(&mut section, maps().map(|(_, map)| map));
    section.extend_from_slice(pool);
    section
}
