//! Judges a host's metadata, once that has been moved, against the function last checked.

use super::{CheckError, Checker};
use crate::code::Code;
use crate::edit_map::Elision;
use crate::emit::Aligned;
use crate::ids::{OutputOffset, SourceOffset};
use crate::offsets::{Fate, Segment, Side};
use std::ops::Range;

/// One offset in a function's metadata, before and after the pass.
#[derive(Clone, Copy, Debug)]
pub struct Anchor {
    /// The source offset.
    pub old: u32,
    /// The output offset.
    pub new: u32,
    /// What it is attached to.
    pub side: Side,
}

/// Some code, and what the host says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tagged {
    /// The offset of its first byte.
    pub start: u32,
    /// The offset after its last.
    pub end: u32,
    /// Its source location, or the like.
    pub tag: u32,
}

/// The size of the probe at `at`, if one may be there and is.
pub(super) fn probe_len(code: &Code, aligned: &Aligned, at: OutputOffset) -> Option<u32> {
    if !aligned.is_counting || code.probes_from.is_none() {
        return None;
    }
    let probing = code.arch.target().probing.as_ref()?;
    (probing.recognise)(aligned.bytes.get(at.0 as usize..)?)
}

pub(super) fn is_probe(code: &Code, aligned: &Aligned, at: OutputOffset) -> bool {
    probe_len(code, aligned, at).is_some()
}

impl Checker {
    /// Judges one moved offset. `code` and `aligned` are those last checked.
    #[inline]
    pub fn check_anchor(
        &self,
        code: &Code,
        aligned: &Aligned,
        Anchor { old, new, side }: Anchor,
    ) -> Result<(), CheckError> {
        let moved = CheckError::MovedMetadata(old);
        let (code, old) = match aligned.offsets.elision() {
            Some(elision) => {
                (&elision.code, self.moves.follow(code, elision, old, side).ok_or(moved.clone())?)
            }
            None => (code, old),
        };
        let at = SourceOffset(old);
        let new = OutputOffset(new);
        let inventory = &self.inventory;
        let is_between_instructions =
            inventory.starts.contains(old) || !inventory.reached.contains(old);
        let holds = match side {
            _ if old > code.size() => side == Side::Within,
            Side::Within => new == self.images.of(at),
            _ if !is_between_instructions => false,
            // The instructions of a dispatch that was replaced have no place of their own.
            Side::Start | Side::Landing if self.images.is_replaced(old) => false,
            Side::End if old == 0 => new.0 == 0,
            Side::End if self.images.is_replaced(old - 1) => false,
            Side::End => {
                let Segment { source, output, fate } = self.images.segment(SourceOffset(old - 1));
                match fate {
                    Fate::Copied => new == output.start + (at - source.start),
                    Fate::Rewritten => new == output.end,
                    Fate::Dropped => {
                        let mut earlier =
                            self.images.segments[..self.images.starts.rank(old - 1)].iter().rev();
                        new == earlier
                            .find(|it| it.fate != Fate::Dropped)
                            .map_or(OutputOffset(0), |it| it.output.end)
                    }
                }
            }
            Side::Start => new == self.images.of(at),
            // Nothing was proved of code that the host did not say control can reach.
            Side::Landing if !inventory.starts.contains(old) => false,
            Side::Landing => {
                let image = self.images.of(at);
                new == image || probe_len(code, aligned, new).is_some_and(|len| new + len == image)
            }
        };
        if holds { Ok(()) } else { Err(moved) }
    }

    /// Judges one moved range: `new`, in order, holds what is left of `old`, and no other code.
    pub fn check_range(&self, old: Range<u32>, new: &[Range<u32>]) -> Result<(), CheckError> {
        let segments = &self.images.segments;
        let first = segments.partition_point(|it| it.source.end.0 <= old.start);
        let mut len = 0;
        for Segment { source, output, fate } in
            segments[first..].iter().take_while(|it| it.source.start.0 < old.end)
        {
            let moved =
                |at: u32| output.start.0 + at.clamp(source.start.0, source.end.0) - source.start.0;
            let image = match fate {
                Fate::Copied => moved(old.start)..moved(old.end),
                Fate::Rewritten if old.contains(&source.start.0) => output.start.0..output.end.0,
                _ => continue,
            };
            let holder = new.get(new.partition_point(|it| it.end <= image.start));
            if !image.is_empty()
                && !holder.is_some_and(|it| it.start <= image.start && image.end <= it.end)
            {
                return Err(CheckError::MovedMetadata(source.start.0.max(old.start)));
            }
            len += image.len();
        }
        let is_exact = len == new.iter().map(Range::len).sum::<usize>()
            && new.iter().all(|it| it.start < it.end);
        if is_exact { Ok(()) } else { Err(CheckError::MovedMetadata(old.start)) }
    }

    /// Judges moved ranges: each byte that was copied, and each branch, has the tag that it had.
    /// Both lists must be in order, and their ranges must not overlap.
    pub fn check_ranges(
        &self,
        aligned: &Aligned,
        old: &[Tagged],
        new: &[Tagged],
    ) -> Result<(), CheckError> {
        let is_tidy = |ranges: &[Tagged]| {
            ranges.iter().all(|it| it.start <= it.end)
                && ranges.array_windows().all(|[first, second]| first.end <= second.start)
        };
        let size = self.images.segments.last().map_or(0, |end| end.output.end.0);
        if !is_tidy(old) || !is_tidy(new) || new.last().is_some_and(|last| last.end > size) {
            return Err(CheckError::MovedMetadata(0));
        }
        if let Some(elision) = aligned.offsets.elision() {
            return self.check_tags_of_paired(elision, old, new);
        }
        let mut before = old;
        let mut after = new;
        let mut reached = 0;
        for Segment { source, output, fate } in
            self.images.kept.iter().map(|&it| &self.images.segments[it as usize])
        {
            let start = source.start.0;
            let len = if *fate == Fate::Copied { source.end - source.start } else { 1 };
            // In the host's order, the search goes on from where it was.
            if start < reached || before.get(4).is_some_and(|it| it.end <= start) {
                before = &old[old.partition_point(|it| it.end <= start)..];
            }
            let mut done = 0;
            while done < len {
                let (tag, same) = tag_at(&mut before, start + done);
                let (new_tag, new_same) = tag_at(&mut after, output.start.0 + done);
                if tag != new_tag {
                    return Err(CheckError::MovedMetadata(start + done));
                }
                done = done.saturating_add(same.min(new_same));
            }
            reached = source.end.0;
        }
        Ok(())
    }

    /// A move may have gone anywhere, but each other instruction has the tag that it had.
    fn check_tags_of_paired(
        &self,
        elision: &Elision,
        old: &[Tagged],
        new: &[Tagged],
    ) -> Result<(), CheckError> {
        let mut before = old;
        let mut after = new;
        let mut last_image = 0;
        for at in self.moves.paired(elision) {
            let edited = SourceOffset(elision.map.map(at, Side::Start));
            if self.images.is_dropped(edited) {
                continue;
            }
            let image = self.images.of(edited).0;
            if image < last_image || after.get(4).is_some_and(|it| it.end <= image) {
                after = &new[new.partition_point(|it| it.end <= image)..];
            }
            last_image = image;
            if tag_at(&mut before, at).0 != tag_at(&mut after, image).0 {
                return Err(CheckError::MovedMetadata(at));
            }
        }
        Ok(())
    }
}

/// The tag of the byte at `at`, and how many bytes from there have it. Passes the ranges before.
#[inline]
fn tag_at(ranges: &mut &[Tagged], at: u32) -> (Option<u32>, u32) {
    while let [first, rest @ ..] = ranges
        && first.end <= at
    {
        *ranges = rest;
    }
    match ranges.first() {
        None => (None, u32::MAX),
        Some(next) if next.start > at => (None, next.start - at),
        Some(own) => (Some(own.tag), own.end - at),
    }
}
