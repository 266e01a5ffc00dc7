//! The stored form of a profile. Every later release must read format 1 whole.
//!
//! A file is little-endian 64-bit words, so that a linked program can add to it with no library.
//! A header of four words (magic, version, the number of words after it, and their checksum) is
//! followed by a record for each function: the number of words in its key, the number of its
//! counters, its shape, the length of its name, the name filled out with zeros, and the counts.
//! Records with one key add up.

use super::shape::stir;
use super::{FunctionKey, Profile};
use std::io::Read;
use std::path::Path;

/// A module of 1 GiB has far fewer counters than this holds.
const MAX_BYTES: u64 = 4 << 30;
const KEY_HEAD: usize = 4;

/// The constants that a writer of the format needs.
#[derive(Debug)]
pub struct ProfileHeader;

impl ProfileHeader {
    /// The first word.
    pub const MAGIC: u64 = u64::from_le_bytes(*b"\x89caprof\n");
    /// The second.
    pub const VERSION: u64 = 1;
    /// The words in the header.
    pub const WORDS: usize = 4;
    /// From zero, each word turns the checksum into `(checksum.rotate_left(ROTATION) ^ word) * FACTOR`.
    pub const ROTATION: u32 = super::STIR_ROTATION;
    /// See [`ROTATION`](Self::ROTATION).
    pub const FACTOR: u64 = super::STIR_FACTOR;
}

/// Why a profile cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// It is some other kind of file.
    #[error("not a codealign profile")]
    Foreign,
    /// A later release wrote it.
    #[error("its format is {0}, and this release reads only {v}", v = ProfileHeader::VERSION)]
    Version(u64),
    /// It was cut short or changed.
    #[error("a damaged profile: {0}")]
    Damaged(&'static str),
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl FunctionKey {
    /// The words that its record starts with.
    pub fn to_words(&self) -> Vec<u64> {
        let name = self
            .name
            .as_bytes()
            .chunks(8)
            .map(|part| part.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
        let head = [
            (KEY_HEAD + name.len()) as u64,
            self.counters as u64,
            self.shape,
            self.name.len() as u64,
        ];
        head.into_iter().chain(name).collect()
    }
}

impl Profile {
    /// The profile as a file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let records = self
            .functions()
            .flat_map(|(key, counts)| key.to_words().into_iter().chain(counts.iter().copied()));
        let body: Vec<_> = records.collect();
        let header = [
            ProfileHeader::MAGIC,
            ProfileHeader::VERSION,
            body.len() as u64,
            body.iter().copied().fold(0, stir),
        ];
        header.iter().chain(&body).flat_map(|word| word.to_le_bytes()).collect()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) or a counting program wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ProfileError> {
        use ProfileError::Damaged;
        if !bytes.starts_with(&ProfileHeader::MAGIC.to_le_bytes()) {
            return Err(ProfileError::Foreign);
        }
        let (words, ragged) = bytes.as_chunks::<8>();
        let (header, mut body) = words
            .split_first_chunk::<{ ProfileHeader::WORDS }>()
            .ok_or(Damaged("it is cut short"))?;
        let [_, version, len, checksum] = header.map(u64::from_le_bytes);
        if version != ProfileHeader::VERSION {
            return Err(ProfileError::Version(version));
        } else if len != body.len() as u64 || !ragged.is_empty() {
            return Err(Damaged("it is cut short, or has something after its end"));
        } else if checksum != body.iter().copied().map(u64::from_le_bytes).fold(0, stir) {
            return Err(Damaged("its checksum is wrong"));
        }
        let mut profile = Self::default();
        while !body.is_empty() {
            let (key, counts) =
                take_record(&mut body).ok_or(Damaged("a function's record is malformed"))?;
            profile.add(&key, counts.iter().copied().map(u64::from_le_bytes));
        }
        Ok(profile)
    }

    /// Reads the file at `path`.
    pub fn load(path: &Path) -> Result<Self, ProfileError> {
        let (mut file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
        // Some other large file is refused at its first word.
        (&mut file).take(8).read_to_end(&mut bytes)?;
        if bytes == ProfileHeader::MAGIC.to_le_bytes() {
            file.take(MAX_BYTES).read_to_end(&mut bytes)?;
        }
        Self::from_bytes(&bytes)
    }
}

fn take_record<'a>(words: &mut &'a [[u8; 8]]) -> Option<(FunctionKey, &'a [[u8; 8]])> {
    let (head, rest) = words.split_first_chunk::<KEY_HEAD>()?;
    let [key_words, counters, shape, name_len] = head.map(u64::from_le_bytes);
    let (name, rest) =
        rest.split_at_checked(usize::try_from(key_words).ok()?.checked_sub(KEY_HEAD)?)?;
    let (counts, rest) =
        rest.split_at_checked(usize::try_from(counters).ok().filter(|&it| it > 0)?)?;
    let name = str::from_utf8(name.as_flattened().get(..usize::try_from(name_len).ok()?)?)
        .ok()?
        .to_owned();
    *words = rest;
    Some((FunctionKey { shape, name, counters: counts.len() }, counts))
}
