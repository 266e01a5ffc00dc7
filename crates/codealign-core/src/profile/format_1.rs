//! Format 1, which every release must read whole. Batches of format 2 may follow it in a file.
//!
//! It is little-endian 64-bit words. A header of four (magic, version, the number of words after it,
//! and their checksum) is followed by a record for each function: the number of words in its key, the
//! number of its counters, its shape, the length of its name, the name filled out with zeros, and the
//! counts.

use super::{FunctionKey, Profile, ProfileError, stir, words};

const HEADER_BYTES: usize = 32;
const KEY_HEAD: usize = 4;

/// Adds the profile that `bytes` start with, and returns its size.
pub(super) fn add(profile: &mut Profile, bytes: &[u8]) -> Result<usize, ProfileError> {
    use ProfileError::Damaged;
    let (len, checksum) =
        words(bytes).nth(2).zip(words(bytes).nth(3)).ok_or(Damaged("it is cut short"))?;
    let len = usize::try_from(len.saturating_mul(8)).unwrap_or(usize::MAX);
    let mut body = bytes[HEADER_BYTES..].get(..len).ok_or(Damaged("it is cut short"))?;
    if checksum != words(body).fold(0, stir) {
        return Err(Damaged("its checksum is wrong"));
    }
    while !body.is_empty() {
        let (key, counts) =
            take_record(&mut body).ok_or(Damaged("a function's record is malformed"))?;
        profile.add(&key, words(counts))?;
    }
    Ok(HEADER_BYTES + len)
}

fn take_record<'a>(bytes: &mut &'a [u8]) -> Option<(FunctionKey<'a>, &'a [u8])> {
    let mut take_words =
        |count: u64| bytes.split_off(..usize::try_from(count.checked_mul(8)?).ok()?);
    let mut head = words(take_words(KEY_HEAD as u64)?);
    let [key_words, counters, shape, name_len] =
        [head.next()?, head.next()?, head.next()?, head.next()?];
    let name = take_words(key_words.checked_sub(KEY_HEAD as u64)?)?;
    let name = str::from_utf8(name.get(..usize::try_from(name_len).ok()?)?).ok()?;
    let counts = take_words(counters).filter(|counts| !counts.is_empty())?;
    // A function with no name was written as `#`, and for Wasm the checksum of its code.
    let unnamed = name.strip_prefix('#').or(name.is_empty().then_some(""));
    let key = FunctionKey {
        name: unnamed.is_none().then(|| name.into()),
        checksum: unnamed.and_then(|hex| u32::from_str_radix(hex, 16).ok()),
        shape,
        counters: counters.try_into().ok()?,
        ..FunctionKey::default()
    };
    Some((key, counts))
}
