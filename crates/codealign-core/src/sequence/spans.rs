//! Where each loop lies in the final order.

use super::Sequence;
use crate::ids::refill;
use crate::loops::Loops;
use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LoopSpan {
    /// The positions of its first and last pieces.
    pub top: usize,
    pub bottom: usize,
    pub depth: u32,
    pub is_innermost: bool,
    /// Whether every live piece from top to bottom belongs to it.
    pub is_contiguous: bool,
    members: u32,
}

impl LoopSpan {
    /// The positions from its first to its last.
    pub fn pieces(&self) -> Range<usize> {
        self.top..self.bottom + 1
    }
}

#[derive(Debug, Default)]
pub(crate) struct LoopSpans {
    /// By region. A loop whose blocks were all dropped has an empty span, with `top` above `bottom`.
    by_region: Vec<LoopSpan>,
    /// The region of each piece; empty if there are no loops.
    regions: Vec<u32>,
    /// The number of pieces before each position that the entry reaches.
    live_before: Vec<u32>,
}

impl LoopSpans {
    pub fn find(&mut self, sequence: &Sequence, loops: &Loops) {
        self.by_region.clear();
        self.regions.clear();
        if loops.all.is_empty() {
            return;
        }
        self.by_region.extend(loops.all.iter().map(|found| LoopSpan {
            top: usize::MAX,
            bottom: 0,
            depth: found.depth,
            is_innermost: found.is_innermost,
            is_contiguous: false,
            members: 0,
        }));
        refill(&mut self.live_before, sequence.pieces.len() + 1, 0);
        for (position, piece) in sequence.pieces.iter().enumerate() {
            let mut region = loops.region(piece.block);
            // A jump that was added on the way out of a loop is no part of it.
            if let Some(jump) =
                piece.branch.filter(|branch| branch.source_len == 0 && piece.case_test.is_none())
            {
                let onward = loops.region(sequence.pieces[jump.target as usize].block);
                if !loops.contains(region, onward) {
                    region = if loops.contains(onward, region) { onward } else { loops.all.len() };
                }
            }
            self.regions.push(region as u32);
            self.live_before[position + 1] =
                self.live_before[position] + u32::from(loops.is_reached(piece.block));
            if let Some(span) = self.by_region.get_mut(region) {
                span.top = span.top.min(position);
                span.bottom = position;
                span.members += 1;
            }
        }
        for (region, found) in loops.all.iter().enumerate() {
            let own = &mut self.by_region[region];
            own.is_contiguous = own.members > 0
                && self.live_before[own.bottom + 1] - self.live_before[own.top] == own.members;
            let own = *own;
            if let Some(parent) = self.by_region.get_mut(found.parent) {
                parent.top = parent.top.min(own.top);
                parent.bottom = parent.bottom.max(own.bottom);
                parent.members += own.members;
            }
        }
    }

    /// Each loop, after its region.
    pub fn all(&self) -> impl Iterator<Item = (usize, &LoopSpan)> {
        self.by_region.iter().enumerate().filter(|(_, span)| span.members > 0)
    }

    pub fn is_empty(&self) -> bool {
        self.by_region.is_empty()
    }

    /// The innermost loop around a piece.
    #[inline]
    pub fn around(&self, position: usize) -> Option<&LoopSpan> {
        self.by_region.get(*self.regions.get(position)? as usize)
    }

    /// Whether a piece is the first of a loop.
    #[inline]
    pub fn is_top(&self, position: usize) -> bool {
        self.around(position).is_some_and(|span| span.top == position)
    }

    /// The number of loops around a piece.
    pub fn depth(&self, position: usize) -> u32 {
        self.around(position).map_or(0, |span| span.depth)
    }

    /// The number of loops that hold both a piece and the one before it.
    pub fn depth_before(&self, position: usize) -> u32 {
        self.depth(position - 1).min(self.depth(position) - u32::from(self.is_top(position)))
    }

    /// Whether a piece may run, and is in no innermost loop.
    #[inline]
    pub fn is_between_inner_loops(&self, position: usize) -> bool {
        match self.around(position) {
            Some(span) => !span.is_innermost,
            None => self.is_empty() || self.live_before[position + 1] > self.live_before[position],
        }
    }
}
