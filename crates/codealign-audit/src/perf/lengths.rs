//! Holds the lengths in a recording's header against the file's own.
//!
//! The library that parses it reserves memory by them before it reads, and a failed allocation cannot be caught.

use anyhow::{Context, Result, ensure};

const SECTION_BYTES: u64 = 16;
const SMALLEST_ATTRIBUTES: u64 = 64;
const EVENT_DESCRIPTIONS: usize = 12;

#[derive(Clone, Copy)]
struct Bytes<'a> {
    all: &'a [u8],
    is_little_endian: bool,
}

impl<'a> Bytes<'a> {
    fn slice(self, start: u64, len: u64) -> Result<Self> {
        let within = || self.all.get(start.try_into().ok()?..)?.get(..len.try_into().ok()?);
        Ok(Self { all: within().context("a length in it passes its end")?, ..self })
    }

    fn number(self, at: u64, len: u64) -> Result<u64> {
        let bytes = self.slice(at, len)?.all.iter();
        let add = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        Ok(if self.is_little_endian { bytes.rev().fold(0, add) } else { bytes.fold(0, add) })
    }

    /// What the offset and the size at `at` name.
    fn section(self, at: u64) -> Result<Self> {
        self.slice(self.number(at, 8)?, self.number(at + 8, 8)?)
    }
}

/// Whether `file` is what `perf record -o -` wrote, which has no sections. Fails if it has, and they do not fit.
pub(super) fn is_streamed(file: &[u8]) -> Result<bool> {
    ensure!(file.starts_with(b"PERFILE2") || file.starts_with(b"2ELIFREP"), "it starts otherwise");
    let file = Bytes { all: file, is_little_endian: file[0] == b'P' };
    let header_bytes = file.number(8, 8)?;
    if header_bytes == 16 {
        return Ok(true);
    }
    file.slice(0, header_bytes)?;
    let attribute_bytes = file.number(16, 8)?;
    ensure!(attribute_bytes >= SMALLEST_ATTRIBUTES + SECTION_BYTES, "its events have no size");
    let attributes = file.section(24)?;
    file.slice(0, attribute_bytes)?;
    for entry in attributes.all.chunks_exact(attribute_bytes as usize) {
        let entry = Bytes { all: entry, ..file };
        let ids = attribute_bytes - SECTION_BYTES;
        file.slice(entry.number(ids, 8)?, entry.number(ids + 8, 8)?)?;
    }
    let data = file.section(40)?;
    ensure!(file.number(64, 8)? == 0, "it is in the format of perf before 3.11");

    let mut entry = file.number(40, 8)? + data.all.len() as u64;
    for feature in 0..256 {
        if file.number(72 + feature as u64 / 64 * 8, 8)? >> (feature % 64) & 1 == 1 {
            let section = file.section(entry)?;
            entry += SECTION_BYTES;
            if feature == EVENT_DESCRIPTIONS {
                check_event_descriptions(section)?;
            }
        }
    }
    Ok(false)
}

fn check_event_descriptions(section: Bytes) -> Result<()> {
    let attribute_bytes = section.number(4, 4)?;
    let mut at = 8;
    for _ in 0..section.number(0, 4)? {
        at += attribute_bytes;
        let ids = section.number(at, 4)?;
        let name_bytes = section.number(at + 4, 4)?;
        at += 8 + name_bytes + 8 * ids;
        section.slice(0, at)?;
    }
    Ok(())
}
