//! Natural loops, from dominance.
//!
//! A backward branch is no loop: a cold block jumps back without looping. An edge closes a
//! loop only if its target dominates its origin, so a cycle with two entries is none.

use crate::dominance::{Dominance, NONE, refill};
use crate::function::Function;

/// A natural loop. Back edges that share a header make one loop.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loop {
    pub header: u32,
    /// Its first and last blocks in layout order.
    pub top: u32,
    pub bottom: u32,
    /// 1 for an outermost loop.
    pub depth: u32,
    pub is_innermost: bool,
    /// Whether every live block from top to bottom belongs to it.
    pub is_contiguous: bool,
    members: u32,
    pub parent: u32,
    /// The outermost loop found around it so far, as a path-compressed link.
    root: u32,
}

impl Loop {
    /// The blocks from its first to its last.
    pub fn blocks(&self) -> std::ops::Range<usize> {
        self.top as usize..self.bottom as usize + 1
    }
}

/// The loops of one function.
#[derive(Debug, Default)]
pub(crate) struct Loops {
    /// Inner loops come before the loops around them.
    pub all: Vec<Loop>,
    /// The innermost loop of each block; empty if there are no loops.
    owner: Vec<u32>,
    dominance: Dominance,
    worklist: Vec<u32>,
    live_before: Vec<u32>,
}

impl Loops {
    pub fn find(&mut self, function: &Function) {
        self.clear();
        // Every cycle has an edge that goes backward in the layout.
        if function.edges.iter().all(|(from, to)| from < to) {
            return;
        }
        let blocks = function.blocks.len();
        self.dominance.compute(blocks, &function.edges);
        refill(&mut self.owner, blocks, NONE);
        self.collect_bodies();
        self.measure(blocks);
    }

    pub fn clear(&mut self) {
        self.all.clear();
        self.owner.clear();
    }

    /// The innermost loop around a block.
    pub fn around(&self, block: usize) -> Option<&Loop> {
        self.all.get(*self.owner.get(block)? as usize)
    }

    /// The index of that loop, or with none, the number of loops.
    #[inline]
    pub fn region(&self, block: usize) -> usize {
        (self.owner[block] as usize).min(self.all.len())
    }

    /// Whether an edge leaves the innermost loop around its origin.
    #[inline]
    pub fn is_exit(&self, from: u32, to: u32) -> bool {
        let (own, other) = (self.owner[from as usize], self.owner[to as usize]);
        own != other
            && own != NONE
            && self.all.get(other as usize).is_none_or(|other| other.parent != own)
    }

    /// The number of loops around a block.
    pub fn depth(&self, block: usize) -> u32 {
        self.around(block).map_or(0, |found| found.depth)
    }

    /// The number of loops that hold both a block and the one before it.
    pub fn depth_before(&self, block: usize) -> u32 {
        let is_top = self.around(block).is_some_and(|found| found.top as usize == block);
        self.depth(block - 1).min(self.depth(block) - u32::from(is_top))
    }

    /// Whether a block is reached, and is in no innermost loop. There must be loops.
    pub fn is_between_inner_loops(&self, block: usize) -> bool {
        self.around(block)
            .map_or_else(|| self.dominance.is_reached(block as u32), |found| !found.is_innermost)
    }

    /// Walks back from each header's latches. An inner loop, found earlier, is crossed in
    /// one step, so each edge is walked once however deep the nest.
    fn collect_bodies(&mut self) {
        let Self { all, owner, dominance, worklist, .. } = self;
        for header in dominance.preorder().rev() {
            let predecessors = |block| {
                dominance
                    .predecessors
                    .of(block)
                    .iter()
                    .copied()
                    .filter(|&from| dominance.is_reached(from))
            };
            worklist
                .extend(predecessors(header).filter(|&latch| dominance.dominates(header, latch)));
            if worklist.is_empty() {
                continue;
            }
            let own = all.len() as u32;
            let mut found = Loop {
                header,
                top: header,
                bottom: header,
                depth: 1,
                is_innermost: true,
                is_contiguous: false,
                members: 1,
                parent: NONE,
                root: own,
            };
            all.push(found);
            owner[header as usize] = own;
            while let Some(block) = worklist.pop() {
                let (entry, top, bottom, members) = if owner[block as usize] == NONE {
                    owner[block as usize] = own;
                    (block, block, block, 1)
                } else {
                    let inner = outermost(all, owner[block as usize]);
                    if inner == own {
                        continue;
                    }
                    let inner = &mut all[inner as usize];
                    (inner.parent, inner.root) = (own, own);
                    found.is_innermost = false;
                    (inner.header, inner.top, inner.bottom, inner.members)
                };
                found.top = found.top.min(top);
                found.bottom = found.bottom.max(bottom);
                found.members += members;
                worklist.extend(predecessors(entry));
            }
            all[own as usize] = found;
        }
    }

    fn measure(&mut self, blocks: usize) {
        refill(&mut self.live_before, blocks + 1, 0);
        for block in 0..blocks {
            self.live_before[block + 1] =
                self.live_before[block] + u32::from(self.dominance.is_reached(block as u32));
        }
        for index in (0..self.all.len()).rev() {
            let depth =
                self.all.get(self.all[index].parent as usize).map_or(1, |parent| parent.depth + 1);
            let found = &mut self.all[index];
            found.depth = depth;
            found.is_contiguous = self.live_before[found.bottom as usize + 1]
                - self.live_before[found.top as usize]
                == found.members;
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
