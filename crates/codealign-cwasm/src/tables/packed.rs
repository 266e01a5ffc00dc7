//! The frame of a table that is packed in blocks: the number of entries and of blocks, each block's first
//! offset and the start of its body, and then the bodies.

use super::words;
use gimli::{EndianSlice, LittleEndian};

const BLOCK_ENTRIES: usize = 128;

pub(super) type Body<'a> = EndianSlice<'a, LittleEndian>;

/// Calls `read_block` with each block's first offset, number of entries and body, which it must use up.
pub(super) fn read(
    mut section: &[u8],
    mut read_block: impl FnMut(u32, usize, &mut Body) -> Option<()>,
) -> Option<()> {
    let mut entries = words::take_one(&mut section)? as usize;
    let blocks = words::take_one(&mut section)
        .filter(|&it| it as usize == entries.div_ceil(BLOCK_ENTRIES))?;
    let index = words::take(&mut section, blocks.checked_mul(2)?)?;
    let mut body = Body::new(section, LittleEndian);
    for &[first_offset, start] in index.as_chunks().0 {
        if start as usize != section.len() - body.len() {
            return None;
        }
        let own = entries.min(BLOCK_ENTRIES);
        read_block(first_offset, own, &mut body)?;
        entries -= own;
    }
    body.is_empty().then_some(())
}

/// `write_block` appends the body of a block of entries.
pub(super) fn write<T>(
    entries: &[(u32, T)],
    write_block: impl Fn(&[(u32, T)], &mut Vec<u8>),
) -> Vec<u8> {
    let blocks = entries.chunks(BLOCK_ENTRIES);
    let mut section = Vec::with_capacity(entries.len() * 3);
    let mut bodies = Vec::with_capacity(entries.len() * 3);
    words::put(&mut section, [entries.len() as u32, blocks.len() as u32]);
    for block in blocks {
        words::put(&mut section, [block[0].0, bodies.len() as u32]);
        write_block(block, &mut bodies);
    }
    section.extend(bodies);
    section
}

/// Reads the distance from the last entry's offset, and the flag that goes with it.
#[inline]
pub(super) fn read_step(body: &mut Body, offset: &mut u32) -> Option<bool> {
    let step = gimli::leb128::read::unsigned(body).ok()?;
    *offset = offset.checked_add(u32::try_from(step >> 1).ok()?)?;
    Some(step & 1 == 1)
}

#[inline]
pub(super) fn write_step(body: &mut Vec<u8>, distance: u32, flag: bool) {
    write_unsigned(body, u64::from(distance) << 1 | u64::from(flag));
}

#[inline]
pub(super) fn write_unsigned(body: &mut Vec<u8>, value: u64) {
    gimli::leb128::write::unsigned(body, value).expect("a vector grows");
}
