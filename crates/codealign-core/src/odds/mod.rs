//! The probability of each edge, for branches that have no counts.
//!
//! The host's hint comes first. Then a way that is marked cold, must trap, or was sunk by the host
//! is rare. The learnt model judges every other two-way branch.

mod features;
mod model;
mod vocabulary;
mod work;

use crate::arch::Test;
use crate::cfg::{Cfg, EdgeKind, Terminator};
use crate::ids::{BlockId, refill};
use crate::loops::Loops;
use crate::origins;
use features::Features;
pub use model::{BUILT_IN, MOST_RULES, Model, Rule, all_values};
pub use vocabulary::{FEATURES, Facts, Feature};

/// The probability of a way that should not be taken at all.
const RARE: f32 = 1e-4;
/// That of an exception, or of any other edge that no branch shows.
const HIDDEN: f32 = 0.01;

#[derive(Debug, Default)]
pub(crate) struct Odds {
    /// By the index of the CFG's edge.
    pub probabilities: Vec<f32>,
    /// The blocks that are marked cold, or that only rare edges lead to.
    pub is_cold: Vec<bool>,
    /// Valid if the function has a loop, or a branch for the model to judge.
    pub features: Features,
    is_rare: Vec<bool>,
    pending: Vec<BlockId>,
}

impl Odds {
    pub fn estimate(&mut self, cfg: &Cfg, loops: &Loops) {
        let _phase = tracing::debug_span!("odds").entered();
        self.find_rare_blocks(cfg, loops);
        // Many small functions have no branch but their checks.
        let is_open = |block| self.open_branch(cfg, block).is_some();
        if !loops.all.is_empty() || BlockId::all(cfg.blocks.len()).any(is_open) {
            self.features.find(cfg, loops, &self.is_rare);
        }
        refill(&mut self.probabilities, cfg.edges.len(), 1.0);
        for block in BlockId::all(cfg.blocks.len()).filter(|&it| cfg.edges_of(it).len() > 1) {
            self.divide(cfg, loops, block);
        }
        self.find_cold_blocks(cfg);
    }

    /// The facts of a block's branch, taken and not, if the model is what judges it.
    pub fn facts_of(&self, cfg: &Cfg, loops: &Loops, block: BlockId) -> Option<[Facts; 2]> {
        let (test, ways) = self.open_branch(cfg, block)?;
        Some(self.features.of_branch(cfg, loops, block, test, ways))
    }

    /// The test and the ways of a block's branch, if neither is rare.
    #[inline]
    fn open_branch(&self, cfg: &Cfg, block: BlockId) -> Option<(Test, [BlockId; 2])> {
        let Terminator::Branches { test, taken, otherwise } = cfg.blocks[block].terminator else {
            return None;
        };
        let is_usual = |way: BlockId| self.is_rare.get(way.index()) == Some(&false);
        (is_usual(taken) && is_usual(otherwise)).then_some((test, [taken, otherwise]))
    }

    fn divide(&mut self, cfg: &Cfg, loops: &Loops, block: BlockId) {
        let hinted =
            origins::is_hinted_taken(cfg, block).map(|it| if it { 1.0 - RARE } else { RARE });
        let taken =
            hinted.or_else(|| Some(BUILT_IN.probability(&self.facts_of(cfg, loops, block)?)));
        let edges = &cfg.edges[cfg.edges_of(block)];
        let shares = &mut self.probabilities[cfg.edges_of(block)];
        for (edge, share) in edges.iter().zip(&mut *shares) {
            *share = match (edge.kind, taken) {
                (EdgeKind::Taken, Some(taken)) => taken,
                (EdgeKind::Falls, Some(taken)) => 1.0 - taken,
                (EdgeKind::Hidden, _) => HIDDEN,
                _ if self.is_rare[edge.to] => RARE,
                _ => 1.0,
            };
        }
        let sum: f32 = shares.iter().sum();
        shares.iter_mut().for_each(|share| *share /= sum);
    }

    /// Marks the blocks from which every way leads to a trap or a cold mark, or is a detour.
    ///
    /// A host that puts a block after the place where it rejoins, though that is no loop, has judged it
    /// cold. Wasmtime's slow paths show only so.
    fn find_rare_blocks(&mut self, cfg: &Cfg, loops: &Loops) {
        refill(&mut self.is_rare, cfg.blocks.len(), false);
        cfg.marked_cold().for_each(|block| self.is_rare[block] = true);
        // Going backward finds what lies before its successors, which leaves loops out.
        for id in BlockId::all(cfg.blocks.len()).rev() {
            let is_rare = |to: BlockId| {
                if to <= id {
                    !loops.is_header_around(to, id)
                } else {
                    self.is_rare.get(to.index()) == Some(&true)
                }
            };
            self.is_rare[id] |= match cfg.blocks[id].terminator {
                Terminator::Traps => true,
                Terminator::Falls(to) | Terminator::Jumps(to) => is_rare(to),
                Terminator::Branches { taken, otherwise, .. } => {
                    is_rare(taken) && is_rare(otherwise)
                }
                Terminator::Dispatches | Terminator::Ends => false,
            };
        }
    }

    fn find_cold_blocks(&mut self, cfg: &Cfg) {
        refill(&mut self.is_cold, cfg.blocks.len(), true);
        self.is_cold[BlockId::ENTRY] = false;
        self.pending.push(BlockId::ENTRY);
        while let Some(block) = self.pending.pop() {
            let shares = &self.probabilities[cfg.edges_of(block)];
            let least = shares.iter().copied().fold(0.0, f32::max) * 10.0 * RARE;
            for (edge, &share) in cfg.edges[cfg.edges_of(block)].iter().zip(shares) {
                if share > least && std::mem::take(&mut self.is_cold[edge.to]) {
                    self.pending.push(edge.to);
                }
            }
        }
        cfg.marked_cold().for_each(|block| self.is_cold[block] = true);
    }
}
