//! How often each block and edge runs, from the best source that knows.
//!
//! ```text
//! a profile, exact or older ─┐
//! the host's weights, marks ─┼─ odds ─ flow ─ weights
//! a learnt model ────────────┘
//! ```

mod chain;
mod flow;
pub(crate) mod samples;
mod weigher;

use crate::cfg::{Cfg, EdgeKind};
use crate::ids::{BlockId, refill};
use std::ops::Range;
pub(crate) use weigher::Weigher;

/// How far weights can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trust {
    /// Nothing needed any, so there are none.
    #[default]
    None,
    /// They are a guess at one call. They compare the ways of a branch well, and loops badly.
    Estimated,
    /// They compare all the blocks of this function.
    WithinFunction,
    /// They also compare this function with the others.
    WithinProgram,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Weights {
    pub trust: Trust,
    pub blocks: Vec<f64>,
    /// By the index of the CFG's edge.
    pub edges: Vec<f64>,
    /// Each block that dispatches through a table with counts, and its part of `entries`. Sorted.
    pub tables: Vec<(BlockId, Range<usize>)>,
    pub entries: Vec<f64>,
    /// How often the function is entered.
    pub calls: f64,
    /// The weight of code that is worth a few bytes of padding and no more.
    pub unit: f64,
    /// Blocks that go last and get no fitting.
    pub is_cold: Vec<bool>,
    /// Whether the function is known never to run. Its weights are then estimated.
    pub is_dormant: bool,
    /// If estimated, and there are loops: each block's chance of running in an iteration of its loop, over the bytes that
    /// an iteration runs. That is what the block means to its loop, should the loop be hot.
    pub shares_of_iteration: Vec<f32>,
}

impl Weights {
    /// Sets every weight to zero, for whoever has the counts.
    pub fn begin(&mut self, cfg: &Cfg, trust: Trust) {
        self.trust = trust;
        self.calls = 1.0;
        self.unit = 1.0;
        refill(&mut self.blocks, cfg.blocks.len(), 0.0);
        refill(&mut self.edges, cfg.edges.len(), 0.0);
        self.tables.clear();
        self.entries.clear();
    }

    /// Takes the blocks that never ran for the cold ones.
    pub fn finish_counts(&mut self) {
        self.is_cold.clear();
        self.is_cold.extend(self.blocks.iter().map(|&count| count == 0.0));
    }

    pub fn is_counted(&self) -> bool {
        self.trust >= Trust::WithinFunction
    }

    /// The weights of the entries of the table that `block` dispatches through.
    pub fn entries_of(&self, block: BlockId) -> &[f64] {
        let found = self.tables.binary_search_by_key(&block, |(dispatch, _)| *dispatch);
        found.map_or(&[], |index| &self.entries[self.tables[index].1.clone()])
    }

    /// The weights of a block's taken branch or jump, and of its falling through.
    #[inline]
    pub fn outcomes(&self, cfg: &Cfg, block: BlockId) -> (f64, f64) {
        let mut taken = 0.0;
        let mut falls = 0.0;
        for edge in cfg.edges_of(block).take(2) {
            match cfg.edges[edge].kind {
                EdgeKind::Taken => taken = self.edges[edge],
                EdgeKind::Falls => falls = self.edges[edge],
                EdgeKind::Case | EdgeKind::Hidden => {}
            }
        }
        (taken, falls)
    }
}
