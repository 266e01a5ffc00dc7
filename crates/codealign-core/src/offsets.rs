//! Where each source offset ended up.

use crate::edit_map::Elision;
use crate::ids::{OutputOffset, SourceOffset};
use crate::offset_set::OffsetSet;
use std::ops::Range;

/// Which instruction an offset belongs to, where something has come between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The start of the instruction after it: a trap.
    Start,
    /// Where control enters in order to run that instruction: a handler, a label.
    Landing,
    /// The end of the instruction before it: a return address, a stack map.
    End,
    /// Like `Start`, but it may lie inside an instruction: a relocation.
    Within,
}

/// What became of a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fate {
    /// Its bytes were copied, and the distances in them changed.
    #[default]
    Copied,
    /// It is one branch or jump, and was written anew.
    Rewritten,
    /// It is padding, one jump, or a table that tests have replaced, and is gone. Its output is empty, and lies
    /// where control goes on.
    Dropped,
}

/// A run of source bytes, and where it went.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The run.
    pub source: Range<SourceOffset>,
    /// Where it went.
    pub output: Range<OutputOffset>,
    /// How.
    pub fate: Fate,
}

/// Maps source offsets to output offsets, both from the function's symbol. The default moves
/// nothing.
#[derive(Clone, Debug, Default)]
pub struct OffsetMap {
    /// The segments in source order, and last an empty one at the end. Empty if nothing moved.
    segments: Vec<Segment>,
    /// Where each of them starts. Metadata has an offset for most instructions, and finding each
    /// one's segment by rank takes no branch, where a search would mispredict.
    starts: OffsetSet,
    /// The blocks that a probe stands before, and where that starts.
    landings: Vec<(SourceOffset, OutputOffset)>,
    is_reordered: bool,
    /// If moves were elided, the code that the segments are of, and the way to that from the source.
    elision: Option<Box<Elision>>,
}

impl OffsetMap {
    /// The new start of the instruction that started at `offset`. For a jump that was dropped,
    /// that is where it led.
    #[inline]
    pub fn start(&self, offset: u32) -> u32 {
        self.map(offset, Side::Start)
    }

    /// The new end of the instruction that ended at `offset`.
    #[inline]
    pub fn end(&self, offset: u32) -> u32 {
        self.map(offset, Side::End)
    }

    /// Whether nothing moved.
    pub fn is_identity(&self) -> bool {
        self.segments.is_empty() && self.elision.is_none()
    }

    /// What eliding moves made of the source before it was laid out, if they were elided.
    #[inline]
    #[doc(hidden)]
    pub fn elision(&self) -> Option<&Elision> {
        self.elision.as_deref()
    }

    /// Makes `elision` the first stage of the map, and returns the one that was.
    #[doc(hidden)]
    pub fn replace_elision(&mut self, elision: Option<Box<Elision>>) -> Option<Box<Elision>> {
        std::mem::replace(&mut self.elision, elision)
    }

    /// Whether blocks may have changed places. If so, tables by offset must be sorted again, and
    /// ranges split by [`ranges`](Self::ranges).
    pub fn is_reordered(&self) -> bool {
        self.is_reordered
    }

    /// The image of `offset`.
    #[inline]
    pub fn map(&self, offset: u32, side: Side) -> u32 {
        let edited = self.elision().map_or(offset, |elision| elision.map.map(offset, side));
        self.image(SourceOffset(edited), side).0
    }

    #[inline]
    pub(crate) fn image(&self, offset: SourceOffset, side: Side) -> OutputOffset {
        let Some(last) = self.segments.last() else { return OutputOffset(offset.0) };
        let Some(byte) = offset.0.checked_sub(u32::from(side == Side::End)) else {
            return OutputOffset(0);
        };
        if byte >= last.source.start.0 {
            return OutputOffset(last.output.start.0.saturating_add(offset - last.source.start));
        }
        if side == Side::Landing
            && let Ok(found) = self.landings.binary_search_by_key(&offset, |&(at, _)| at)
        {
            return self.landings[found].1;
        }
        let index = self.starts.rank(byte);
        let Segment { source, output, fate } = &self.segments[index];
        match fate {
            Fate::Dropped if side == Side::End => {
                let kept = self.segments[..index].iter().rfind(|it| it.fate != Fate::Dropped);
                kept.map_or(OutputOffset(0), |it| it.output.end)
            }
            // An offset inside a branch that shrank must not pass the branch's end.
            _ if offset == source.end => output.end,
            _ => (output.start + (offset - source.start)).min(output.end),
        }
    }

    /// The output that holds what is left of `range`, in source order. Parts that are still
    /// neighbours are joined.
    pub fn ranges(&self, range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let range = self.elision().map_or(range.clone(), |Elision { map, .. }| {
            map.map(range.start, Side::Within)..map.map(range.end, Side::Within)
        });
        let size = self.segments.last().map_or(0, |last| last.source.start.0);
        let first =
            if range.start < size { self.starts.rank(range.start) } else { self.segments.len() };
        let unmoved =
            Some(range.clone()).filter(|range| self.segments.is_empty() && !range.is_empty());
        let touched =
            self.segments[first..].iter().take_while(move |it| it.source.start.0 < range.end);
        let mut parts = touched
            .map(move |it| it.clip(range.clone()))
            .filter(|part| !part.is_empty())
            .peekable();
        unmoved.into_iter().chain(std::iter::from_fn(move || {
            let mut part = parts.next()?;
            while let Some(next) = parts.next_if(|next| next.start == part.end) {
                part.end = next.end;
            }
            Some(part)
        }))
    }

    /// Refills the map from `segments`, which cover the source once, in any order.
    pub(crate) fn make(
        &mut self,
        segments: &[Segment],
        source_end: SourceOffset,
        output_end: OutputOffset,
        is_reordered: bool,
    ) {
        self.segments.clear();
        self.landings.clear();
        let is_in_place = |Segment { source, output, .. }: &Segment| {
            (source.start.0, source.end.0) == (output.start.0, output.end.0)
        };
        let is_identity = source_end.0 == output_end.0 && segments.iter().all(is_in_place);
        self.is_reordered = is_reordered && !is_identity;
        if is_identity {
            return;
        }
        self.starts.reset(source_end.0);
        segments.iter().for_each(|segment| self.starts.insert(segment.source.start.0));
        self.starts.index();
        let end = Segment {
            source: source_end..source_end,
            output: output_end..output_end,
            fate: Fate::Copied,
        };
        self.segments.resize(segments.len() + 1, end);
        for segment in segments {
            self.segments[self.starts.rank(segment.source.start.0)] = segment.clone();
        }
    }

    /// Says that control enters the block at `source` by a probe at `output`, in source order.
    pub(crate) fn add_landing(&mut self, source: SourceOffset, output: OutputOffset) {
        self.landings.push((source, output));
    }
}

impl Segment {
    /// The output of the part of `range` that lies in it. A branch goes whole with its first byte.
    #[inline]
    pub fn clip(&self, range: Range<u32>) -> Range<u32> {
        let source = self.source.start.0..self.source.end.0;
        let output = self.output.start.0..self.output.end.0;
        match self.fate {
            Fate::Copied => {
                let moved = |offset: u32| {
                    output.start + offset.clamp(source.start, source.end) - source.start
                };
                moved(range.start)..moved(range.end)
            }
            Fate::Rewritten if range.contains(&source.start) => output,
            _ => 0..0,
        }
    }
}
