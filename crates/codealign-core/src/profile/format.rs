//! The stored form of a profile, format 2. `docs/profiles.md` specifies it.
//!
//! A file is a series of *batches*, whose counts add up. A process saves by appending one batch in
//! one write, so it needs no lock and no temporary file. A write that was cut short leaves a *torn*
//! batch, which readers step over.

use super::{FunctionKey, Profile, ProfileError, format_1, stir, words};

pub(super) const MAGIC: [u8; 8] = *b"\x89caprof\n";
const VERSION: u64 = 2;
/// The magic number, the version, the words of keys, the words of counts, the checksum of those
/// four, and the checksum of the keys and counts.
const HEADER_WORDS: usize = 6;

/// A batch whose counts are still zero, for a program that fills them in itself.
#[derive(Debug)]
pub struct Batch {
    /// Its bytes. The counts come last.
    pub bytes: Vec<u8>,
    /// The checksum up to the counts. Each is then [stirred](stir) in.
    pub checksum: u64,
}

impl Batch {
    /// Where the checksum goes.
    pub const CHECKSUM_OFFSET: usize = 8 * (HEADER_WORDS - 1);

    /// The batch of these functions, each with whether it has counts.
    pub fn new<'a>(functions: impl Iterator<Item = (FunctionKey<'a>, bool)>) -> Self {
        let mut bytes = vec![0; 8 * HEADER_WORDS];
        let mut counts = 0;
        for (key, has_counts) in functions {
            counts += if has_counts { key.counters as usize } else { 0 };
            bytes.push(1 + u8::from(has_counts));
            bytes = postcard::to_extend(&key, bytes).expect("a vector has room");
        }
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let header = [
            u64::from_le_bytes(MAGIC),
            VERSION,
            (bytes.len() / 8 - HEADER_WORDS) as u64,
            counts as u64,
        ];
        for (place, word) in
            bytes.chunks_mut(8).zip(header.into_iter().chain([header.into_iter().fold(0, stir)]))
        {
            place.copy_from_slice(&word.to_le_bytes());
        }
        let checksum = words(&bytes[8 * HEADER_WORDS..]).fold(0, stir);
        bytes.resize(bytes.len() + 8 * counts, 0);
        Self { bytes, checksum }
    }
}

impl Profile {
    /// The profile as a file of one batch. Its bytes depend only on the counts.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut order: Vec<_> = (0..self.len()).collect();
        order.sort_unstable_by(|&a, &b| self.key(a).cmp(&self.key(b)));
        let Batch { mut bytes, mut checksum } =
            Batch::new(order.iter().map(|&it| (self.key(it), !self.counts(it).is_empty())));
        let counts = order.iter().flat_map(|&record| self.counts(record));
        bytes.truncate(bytes.len() - 8 * counts.clone().count());
        for &count in counts {
            bytes.extend(count.to_le_bytes());
            checksum = stir(checksum, count);
        }
        bytes[Batch::CHECKSUM_OFFSET..][..8].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// Reads a file of format 1 or 2.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ProfileError> {
        let mut profile = Self::default();
        profile.add_file(bytes, "the profile")?;
        Ok(profile)
    }

    /// Adds the counts of a file, which warnings call `name`.
    pub(super) fn add_file(&mut self, mut bytes: &[u8], name: &str) -> Result<(), ProfileError> {
        if !could_start_batch(bytes) {
            return Err(ProfileError::Foreign);
        }
        let mut whole = 0;
        let mut torn = 0;
        while !bytes.is_empty() {
            let len = match self.add_batch(bytes)? {
                Some(len) => {
                    whole += 1;
                    len
                }
                None => {
                    torn += 1;
                    next_batch(bytes).unwrap_or(bytes.len())
                }
            };
            bytes = &bytes[len..];
        }
        if whole == 0 {
            return Err(if torn == 0 { ProfileError::Foreign } else { ProfileError::Torn });
        } else if torn > 0 {
            self.warnings.push(format!(
                "{name}: skipped {torn} of {} saves, which did not finish writing",
                whole + torn
            ));
        }
        Ok(())
    }

    /// Adds the batch that `bytes` start with, and returns its size; `None` if it is torn.
    fn add_batch(&mut self, bytes: &[u8]) -> Result<Option<usize>, ProfileError> {
        use ProfileError::Damaged;
        if !could_start_batch(bytes) {
            return Err(Damaged("it has something after its end"));
        }
        let ends_before = |len: usize| {
            bytes.len() < len
                || next_batch(&bytes[..bytes.len().min(len + 15)]).is_some_and(|at| at < len)
        };
        let header: Vec<_> = words(bytes).take(HEADER_WORDS).collect();
        match header.get(1) {
            _ if ends_before(16) => return Ok(None),
            Some(1) => return format_1::add(self, bytes).map(Some),
            Some(&later) if later != VERSION => return Err(ProfileError::Version(later)),
            _ if ends_before(8 * HEADER_WORDS) => return Ok(None),
            _ if header[..4].iter().copied().fold(0, stir) != header[4] => {
                return Err(Damaged("a header's checksum is wrong"));
            }
            _ => {}
        }
        let size = |words: u64| {
            u32::try_from(words).map(|it| 8 * it as usize).map_err(|_| ProfileError::TooLarge)
        };
        let keys_len = size(header[2])?;
        let len = 8 * HEADER_WORDS + size(header[2])? + size(header[3])?;
        // A name may hold the magic number, so the checksum has the last word on a batch that holds it.
        let body =
            bytes.get(8 * HEADER_WORDS..len).filter(|body| words(body).fold(0, stir) == header[5]);
        match body {
            Some(body) => {
                self.add_records(&body[..keys_len], &body[keys_len..]).map(|()| Some(len))
            }
            None if ends_before(len) => Ok(None),
            None => Err(Damaged("its checksum is wrong")),
        }
    }

    fn add_records(&mut self, mut keys: &[u8], mut counts: &[u8]) -> Result<(), ProfileError> {
        const MALFORMED: ProfileError = ProfileError::Damaged("a function's record is malformed");
        while let [tag @ 1..=2, rest @ ..] = keys {
            let (key, rest) =
                postcard::take_from_bytes::<FunctionKey>(rest).map_err(|_| MALFORMED)?;
            let own = counts.split_off(..if *tag == 2 { 8 * key.counters as usize } else { 0 });
            if key.counters == 0 || key.name.as_deref() == Some("") {
                return Err(MALFORMED);
            }
            self.add(&key, words(own.ok_or(MALFORMED)?))?;
            keys = rest;
        }
        (counts.is_empty() && keys.iter().all(|&byte| byte == 0)).then_some(()).ok_or(MALFORMED)
    }
}

/// Fails unless a batch may be appended to a file whose first 16 bytes, or all if it is shorter, are `start`.
pub fn ensure_appendable(start: &[u8]) -> Result<(), ProfileError> {
    match words(start).nth(1) {
        _ if !could_start_batch(start) => Err(ProfileError::Foreign),
        Some(later) if later > VERSION && !start[1..].contains(&MAGIC[0]) => {
            Err(ProfileError::Version(later))
        }
        _ => Ok(()),
    }
}

/// Whether `bytes` start with the magic number, or with as much of it as a torn write left.
pub(super) fn could_start_batch(bytes: &[u8]) -> bool {
    let agreed = bytes.iter().zip(MAGIC).take_while(|&(&byte, magic)| byte == magic).count();
    agreed == bytes.len().min(MAGIC.len()) || (agreed > 0 && bytes[agreed] == MAGIC[0])
}

/// Where the batch after the one that `bytes` start with begins.
fn next_batch(bytes: &[u8]) -> Option<usize> {
    memchr::memmem::find(bytes.get(1..)?, &MAGIC).map(|at| at + 1)
}
