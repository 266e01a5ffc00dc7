//! Arrays of 32-bit words, which most of the tables are made of.

/// Takes `count` words from the front of `bytes`.
pub(super) fn take(bytes: &mut &[u8], count: u32) -> Option<Vec<u32>> {
    let taken = bytes.split_off(..(count as usize).checked_mul(4)?)?;
    Some(taken.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
}

pub(super) fn take_one(bytes: &mut &[u8]) -> Option<u32> {
    bytes.split_off(..4)?.try_into().ok().map(u32::from_le_bytes)
}

pub(super) fn put(section: &mut Vec<u8>, words: impl IntoIterator<Item = u32>) {
    for word in words {
        section.extend_from_slice(&word.to_le_bytes());
    }
}
