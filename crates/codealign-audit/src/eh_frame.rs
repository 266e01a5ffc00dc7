//! Rewrites `.eh_frame` for moved code, leaving every rule's bytes as they are.
//!
//! gimli reads and writes frames as values, which would lose the places of their
//! relocations. So it reads only the common entries, and the rest is edited as bytes.

use anyhow::{Context, Result, bail, ensure};
use codealign_core::arch::word_at;
use gimli::{
    BaseAddresses, DwCfa, EhFrame, EhFrameOffset, EndianSlice, LittleEndian, Reader, UnwindSection,
};
use std::ops::Range;

/// The entry for one stretch of code.
#[doc(hidden)]
pub struct Frame {
    /// Its bytes in the section.
    record: Range<usize>,
    common: usize,
    pub code_size: u32,
    /// Where its exception table's address would be.
    pub augmentation: Range<usize>,
    /// Each advance's bytes, and the code offset that it reaches.
    advances: Vec<(Range<usize>, u32)>,
    /// The end of its last rule. Only filler follows.
    rules_end: usize,
    code_unit: u32,
}

impl Frame {
    /// The offset of the relocated field that says where its code starts.
    pub fn start_field(&self) -> usize {
        self.record.start + 8
    }
}

#[doc(hidden)]
pub fn read(section: &[u8]) -> Result<Vec<Frame>> {
    let mut frames = Vec::new();
    let mut at = 0;
    let word = |at: usize| {
        word_at(section, at as u32).map(|word| word as usize).context("an entry is cut short")
    };
    while at < section.len() {
        let record = at..at + 4 + word(at)?;
        ensure!(record.end <= section.len(), "an entry is cut short");
        if record.len() > 4 && word(at + 4)? != 0 {
            let common =
                (at + 4).checked_sub(word(at + 4)?).context("an entry has no common entry")?;
            frames.push(read_frame(section, record.clone(), common)?);
        }
        at = record.end;
    }
    Ok(frames)
}

fn read_frame(section: &[u8], record: Range<usize>, common: usize) -> Result<Frame> {
    let bases = BaseAddresses::default().set_eh_frame(0);
    let cie = EhFrame::new(section, LittleEndian).cie_from_offset(&bases, EhFrameOffset(common))?;
    let is_usual = cie.fde_address_encoding()
        == Some(gimli::DW_EH_PE_pcrel | gimli::DW_EH_PE_sdata4)
        && matches!(cie.code_alignment_factor(), 1 | 2 | 4);
    ensure!(is_usual, "its addresses are in an unusual encoding");

    let mut reader = EndianSlice::new(&section[record.clone()], LittleEndian);
    let position = |reader: &EndianSlice<LittleEndian>| record.end - reader.len();
    reader.skip(12)?;
    let code_size = reader.read_u32()?;
    let augmentation_size = reader.read_uleb128()? as usize;
    let augmentation_start = position(&reader);
    reader.skip(augmentation_size)?;
    let augmentation = augmentation_start..position(&reader);
    let code_unit = cie.code_alignment_factor() as u32;

    let mut advances = Vec::new();
    let mut rules_end = augmentation.end;
    let mut reached = 0u32;
    while !reader.is_empty() {
        let start = position(&reader);
        let opcode = reader.read_u8()?;
        if let Some(units) = read_operands(opcode, &mut reader)? {
            reached = units
                .checked_mul(code_unit)
                .and_then(|bytes| reached.checked_add(bytes))
                .context("an advance is too large")?;
            advances.push((start..position(&reader), reached));
        }
        if DwCfa(opcode) != gimli::DW_CFA_nop {
            rules_end = position(&reader);
        }
    }
    Ok(Frame { record, common, code_size, augmentation, advances, rules_end, code_unit })
}

/// Steps over a rule's operands. Returns its distance if it is an advance.
fn read_operands(opcode: u8, reader: &mut EndianSlice<LittleEndian>) -> Result<Option<u32>> {
    let (numbers, has_expression) = match opcode {
        0x40..=0x7f => return Ok(Some((opcode & 0x3f).into())),
        0x02..=0x04 => return Ok(Some(reader.read_uint(1 << (opcode - 2))? as u32)),
        0x00 | 0x0a | 0x0b | 0xc0..=0xff => (0, false),
        0x06..=0x08 | 0x0d | 0x0e | 0x13 | 0x2e | 0x80..=0xbf => (1, false),
        0x05 | 0x09 | 0x0c | 0x11 | 0x12 | 0x14 | 0x15 | 0x2f => (2, false),
        0x0f => (0, true),
        0x10 | 0x16 => (1, true),
        _ => bail!("its rule {} cannot be updated", DwCfa(opcode)),
    };
    (0..numbers).try_for_each(|_| reader.skip_leb128())?;
    if has_expression {
        let size = reader.read_uleb128()?;
        reader.skip(size as usize)?;
    }
    Ok(None)
}

/// The rewritten section.
#[doc(hidden)]
pub struct Rewritten {
    pub bytes: Vec<u8>,
    /// The old and new start of each run of bytes that moved as one.
    runs: Vec<(usize, usize)>,
}

impl Rewritten {
    /// The new offset of a relocated field.
    pub fn map(&self, offset: usize) -> usize {
        let (old, new) = self.runs[self.runs.partition_point(|&(old, _)| old <= offset) - 1];
        new + offset - old
    }
}

/// `distances` gives, for the frame whose start field is at some offset, the map from old to
/// new distances from the start of its code; or `None` if that code did not move.
#[doc(hidden)]
pub fn rewrite<M: Fn(u32) -> u32>(
    section: &[u8],
    distances: impl Fn(usize) -> Option<M>,
) -> Result<Rewritten> {
    let mut out = Rewritten { bytes: Vec::with_capacity(section.len()), runs: vec![(0, 0)] };
    let mut copied = 0;
    for frame in read(section)? {
        out.bytes.extend_from_slice(&section[copied..frame.augmentation.end]);
        let start = out.map(frame.record.start);
        let common = out.map(frame.common);
        let distance = distances(frame.start_field());
        let distance = |old| distance.as_ref().map_or(old, |distance| distance(old));

        let mut rules = frame.augmentation.end;
        let mut reached = 0;
        for (advance, old) in &frame.advances {
            out.bytes.extend_from_slice(&section[rules..advance.start]);
            let new = distance(*old).max(reached);
            write_advance(&mut out.bytes, (new - reached) / frame.code_unit);
            rules = advance.end;
            reached = new;
        }
        out.bytes.extend_from_slice(&section[rules..frame.rules_end]);
        // Filler that was there is used up first, so that an unchanged entry stays the same.
        let size = frame.record.len()
            + (out.bytes.len() - start).saturating_sub(frame.record.len()).next_multiple_of(8);
        out.bytes.resize(start + size, 0);
        for (field, value) in [
            (0, size as u32 - 4),
            (4, (start + 4 - common) as u32),
            (12, distance(frame.code_size)),
        ] {
            out.bytes[start + field..][..4].copy_from_slice(&value.to_le_bytes());
        }
        copied = frame.record.end;
        out.runs.push((copied, out.bytes.len()));
    }
    out.bytes.extend_from_slice(&section[copied..]);
    Ok(out)
}

fn write_advance(out: &mut Vec<u8>, units: u32) {
    let (opcode, size) = match units {
        0..0x40 => (0x40 | units as u8, 0),
        0x40..0x100 => (0x02, 1),
        0x100..0x1_0000 => (0x03, 2),
        _ => (0x04, 4),
    };
    out.push(opcode);
    out.extend_from_slice(&units.to_le_bytes()[..size]);
}
