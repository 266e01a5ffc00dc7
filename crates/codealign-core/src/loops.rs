//! Natural loops, from dominance. They do not depend on the order of the blocks.
//!
//! A backward branch is no loop: a cold block jumps back without looping. An edge closes a
//! loop only if its target dominates its origin, so a cycle with two entries is none.
//!
//! Where every cycle has one entry, those are just the edges that go up a depth-first search's
//! tree. So dominators are found only once a cycle with a second entry shows.

use crate::cfg::Edge;
use crate::dominance::{Dominance, NONE};
use crate::ids::{BlockId, refill};

/// A natural loop. Back edges that share a header make one loop.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loop {
    pub header: BlockId,
    /// 1 for an outermost loop.
    pub depth: u32,
    pub is_innermost: bool,
    /// The region around it.
    pub parent: usize,
    /// The outermost loop found around it so far, as a path-compressed link.
    root: u32,
    /// The loops within it, as an interval of a preorder.
    first: u32,
    size: u32,
}

/// The loops of one function. A *region* is the index of a loop, or for the rest of the function,
/// the number of loops.
#[derive(Debug, Default)]
pub(crate) struct Loops {
    /// Inner loops come before the loops around them.
    pub all: Vec<Loop>,
    /// The innermost loop of each block; empty if there are no loops.
    owner: Vec<u32>,
    dominance: Dominance,
    /// The targets of the edges that go up the search's tree, the last that it reached first.
    headers: Vec<u32>,
    worklist: Vec<u32>,
}

impl Loops {
    pub fn find(&mut self, blocks: usize, edges: &[Edge]) {
        self.clear();
        // Every cycle has an edge that goes backward.
        if edges.iter().all(|edge| edge.from < edge.to) {
            return;
        }
        let Self { dominance, headers, .. } = self;
        dominance.search(blocks, edges);
        headers.clear();
        headers.extend(
            edges
                .iter()
                .filter(|edge| dominance.is_above(edge.to.0, edge.from.0))
                .map(|edge| edge.to.0),
        );
        if headers.is_empty() {
            return;
        }
        headers.sort_unstable_by_key(|&header| std::cmp::Reverse(dominance.rank(header)));
        headers.dedup();
        dominance.find_predecessors(edges);
        if !self.collect_bodies(blocks) {
            self.dominance.refine();
            self.collect_bodies(blocks);
        }
        self.number();
    }

    pub fn clear(&mut self) {
        self.all.clear();
        self.owner.clear();
    }

    /// The innermost region around a block.
    #[inline]
    pub fn region(&self, block: BlockId) -> usize {
        self.owner.get(block.index()).map_or(0, |&owner| (owner as usize).min(self.all.len()))
    }

    /// Whether region `inner` is `outer`, or lies within it.
    #[inline]
    pub fn contains(&self, outer: usize, inner: usize) -> bool {
        self.all.get(outer).is_none_or(|outer| {
            self.all
                .get(inner)
                .is_some_and(|inner| inner.first.wrapping_sub(outer.first) < outer.size)
        })
    }

    /// Whether `header` is that of a loop around `block`.
    pub fn is_header_around(&self, header: BlockId, block: BlockId) -> bool {
        let region = self.region(header);
        self.all.get(region).is_some_and(|found| found.header == header)
            && self.contains(region, self.region(block))
    }

    /// Whether an edge leaves the innermost loop around its origin.
    #[inline]
    pub fn is_exit(&self, from: BlockId, to: BlockId) -> bool {
        !self.contains(self.region(from), self.region(to))
    }

    /// Whether the entry reaches a block. There must be loops.
    pub fn is_reached(&self, block: BlockId) -> bool {
        self.dominance.is_reached(block.0)
    }

    /// Walks back from each header's latches. An inner loop, found earlier, is crossed in
    /// one step, so each edge is walked once however deep the nest. Returns whether each walk
    /// stayed under its header, as it does in the dominator tree.
    fn collect_bodies(&mut self, blocks: usize) -> bool {
        let Self { all, owner, dominance, headers, worklist } = self;
        all.clear();
        worklist.clear();
        refill(owner, blocks, NONE);
        let predecessors = |block| {
            dominance
                .predecessors
                .of(block)
                .iter()
                .copied()
                .filter(|&from| dominance.is_reached(from))
        };
        for &header in &*headers {
            worklist
                .extend(predecessors(header).filter(|&latch| dominance.is_above(header, latch)));
            if worklist.is_empty() {
                continue;
            }
            let own = all.len() as u32;
            let parent = usize::MAX;
            all.push(Loop {
                header: BlockId(header),
                depth: 1,
                is_innermost: true,
                parent,
                root: own,
                first: 0,
                size: 1,
            });
            owner[header as usize] = own;
            while let Some(mut block) = worklist.pop() {
                if !dominance.is_above(header, block) {
                    return false;
                }
                if owner[block as usize] == NONE {
                    owner[block as usize] = own;
                } else {
                    let inner = outermost(all, owner[block as usize]);
                    if inner == own {
                        continue;
                    }
                    // Until `number`, `first` is relative to the parent's.
                    let inner = inner as usize;
                    let so_far = all[own as usize].size;
                    all[inner] =
                        Loop { parent: own as usize, root: own, first: so_far, ..all[inner] };
                    all[own as usize].size += all[inner].size;
                    all[own as usize].is_innermost = false;
                    block = all[inner].header.0;
                }
                worklist.extend(predecessors(block));
            }
        }
        true
    }

    fn number(&mut self) {
        let count = self.all.len();
        let mut numbered = 0;
        for index in (0..count).rev() {
            let parent = self.all.get(self.all[index].parent).copied();
            let found = &mut self.all[index];
            if let Some(parent) = parent {
                found.depth = parent.depth + 1;
                found.first += parent.first;
            } else {
                found.parent = count;
                found.first = numbered;
                numbered += found.size;
            }
        }
    }
}

fn outermost(all: &mut [Loop], mut at: u32) -> u32 {
    while all[at as usize].root != at {
        let above = all[all[at as usize].root as usize].root;
        all[at as usize].root = above;
        at = above;
    }
    at
}
