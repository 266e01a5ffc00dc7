//! Windows' unwind tables. `.pdata` lists the functions, and points at each one's rules in `.xdata`.

use super::function_at;
use crate::info::Function;
use crate::tables::{Metadata, Placed};
use codealign_core::Arch;
use codealign_core::arch::word_at;

/// On aarch64 a function's rules start with its length, in words, in these bits.
const LENGTH_MASK: u32 = (1 << 18) - 1;

#[derive(Debug)]
struct Entry {
    function: usize,
    /// Where its rules are in `.xdata`.
    rules: u32,
    /// On x86-64, the bytes there that hold an offset in the prologue.
    points: Vec<usize>,
}

#[derive(Debug)]
pub(crate) struct Windows<'a> {
    arch: Arch,
    xdata: &'a [u8],
    entries: Vec<Entry>,
}

impl<'a> Windows<'a> {
    /// `base` is how far after the start of the text `xdata` lies.
    pub(super) fn read(
        arch: Arch,
        pdata: &[u8],
        xdata: &'a [u8],
        base: u32,
        functions: &[Function],
        metadata: &mut [Metadata],
    ) -> Option<Self> {
        let entry_len = if arch == Arch::X86_64 { 12 } else { 8 };
        let mut entries = Vec::<Entry>::new();
        for entry in pdata.chunks(entry_len as usize) {
            let last = entries.last();
            let function = function_at(functions, word_at(entry, 0)?, last.map(|it| it.function))?;
            let range = &functions[function].range;
            let rules = word_at(entry, entry_len - 4)?.checked_sub(base)?;
            let header = word_at(xdata, rules)?;
            let (is_whole, points) = match arch {
                Arch::X86_64 => {
                    (word_at(entry, 4)? == range.end, prologue_offsets(xdata, rules as usize)?)
                }
                // The bits above the length would stand for a handler or for epilogues.
                _ => (header & 0x07ff_ffff == range.len() as u32 / 4, Vec::new()),
            };
            let last_end =
                last.map_or(0, |it| it.points.last().map_or(it.rules as usize + 4, |at| at + 1));
            if !is_whole || (rules as usize) < last_end {
                return None;
            }
            metadata[function].unwind_points = points.iter().map(|&at| xdata[at].into()).collect();
            if metadata[function].unwind_points.iter().any(|&point| point > range.len() as u32) {
                return None;
            }
            entries.push(Entry { function, rules, points });
        }
        Some(Self { arch, xdata, entries })
    }

    pub(super) fn largest_function(&self) -> u32 {
        if self.arch == Arch::X86_64 { u32::MAX } else { LENGTH_MASK * 4 }
    }

    /// `.pdata` and `.xdata`.
    pub(super) fn write(&self, functions: &[Placed], base: u32) -> Option<[Vec<u8>; 2]> {
        let mut pdata = Vec::new();
        let mut xdata = self.xdata.to_vec();
        for entry in &self.entries {
            let (range, metadata) = &functions[entry.function];
            pdata.extend(range.start.to_le_bytes());
            if self.arch == Arch::X86_64 {
                pdata.extend(range.end.to_le_bytes());
            }
            pdata.extend(base.checked_add(entry.rules)?.to_le_bytes());
            self.set_length(&mut xdata, entry, range.len() as u32);
            for (&at, &point) in entry.points.iter().zip(&metadata.unwind_points) {
                xdata[at] = u8::try_from(point).ok()?;
            }
        }
        Some([pdata, xdata])
    }

    fn set_length(&self, xdata: &mut [u8], entry: &Entry, len: u32) {
        if self.arch == Arch::Aarch64 {
            let header = word_at(xdata, entry.rules).unwrap_or_default() & !LENGTH_MASK | (len / 4);
            xdata[entry.rules as usize..][..4].copy_from_slice(&header.to_le_bytes());
        }
    }

    /// Each function with where its rules are, and those rules with zeros for all that names code.
    pub(super) fn without_places(&self) -> (Vec<(usize, u32)>, Vec<u8>) {
        let mut xdata = self.xdata.to_vec();
        for entry in &self.entries {
            self.set_length(&mut xdata, entry, 0);
            entry.points.iter().for_each(|&at| xdata[at] = 0);
        }
        (self.entries.iter().map(|entry| (entry.function, entry.rules)).collect(), xdata)
    }
}

/// The bytes of the x86-64 `UNWIND_INFO` at `start` that hold the prologue's size and each rule's offset.
fn prologue_offsets(xdata: &[u8], start: usize) -> Option<Vec<usize>> {
    const VERSION_WITH_NO_HANDLER: u8 = 1;
    let &[VERSION_WITH_NO_HANDLER, _, slots, _] = xdata.get(start..)?.first_chunk()? else {
        return None;
    };
    let mut offsets = vec![start + 1];
    let mut at = start + 4;
    let end = Some(at + 2 * usize::from(slots)).filter(|&end| end <= xdata.len())?;
    while at < end {
        offsets.push(at);
        let operation = xdata[at + 1] & 15;
        let detail = xdata[at + 1] >> 4;
        let slots = match operation {
            // A push, a small allocation, or the setting of the frame pointer.
            0 | 2 | 3 => 1,
            // A large allocation, whose size takes one slot or two.
            1 => 2 + usize::from(detail != 0),
            // A saved register or vector, near and far.
            4 | 8 => 2,
            5 | 9 => 3,
            _ => return None,
        };
        at += 2 * slots;
    }
    (at == end).then_some(offsets)
}
