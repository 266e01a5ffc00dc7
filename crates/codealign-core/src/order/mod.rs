//! Chooses the order of the blocks.
//!
//! Blocks that only jump are first skipped, so that a `jcc` and the `jmp` after it are one two-way
//! branch. What is left is joined into *groups*: runs of blocks that are glued together. A method
//! orders the groups. [`nest`] follows the loops, for guessed weights; [`chains`] follows counts.
//! The entry stays first, and cold code and constants go last.

mod chains;
mod graph;
mod nest;
mod stubs;
mod windows;

use crate::ids::refill;
use crate::loops::Loops;
use crate::policy::Ordering;
use crate::weigh::Weights;
use crate::{BlockId, Cfg, Terminator};
use graph::Graph;
use std::hash::{DefaultHasher, Hash, Hasher};

#[derive(Debug, Default)]
pub(crate) struct Order {
    /// The blocks that are kept, first to last.
    pub blocks: Vec<BlockId>,
    /// For each block, itself; or if it only jumps and is dropped, where it leads.
    pub destinations: Vec<BlockId>,
    /// Whether this is the host's order, in which every branch stays as it is.
    pub is_hosts: bool,
    graph: Graph,
    groups: Vec<usize>,
    nest: nest::Nest,
    chains: chains::Chains,
    stubs: stubs::Stubs,
}

impl Order {
    pub fn keep(&mut self, cfg: &Cfg) {
        self.is_hosts = true;
        self.blocks.clear();
        self.blocks.extend(BlockId::all(cfg.blocks.len()));
        self.destinations.clone_from(&self.blocks);
    }

    pub fn choose(&mut self, cfg: &Cfg, loops: &Loops, weights: &Weights, ordering: Ordering) {
        self.is_hosts = false;
        self.skip_jumps(cfg);
        let Self { graph, groups, .. } = self;
        graph.make(cfg, &self.destinations, weights);
        groups.clear();
        match ordering {
            Ordering::Shuffled(seed) => {
                groups.extend(0..graph.groups.len());
                groups[1..].sort_by_cached_key(|group| {
                    let mut hasher = DefaultHasher::new();
                    (seed, cfg.source.size(), group).hash(&mut hasher);
                    // Constants stay after their loads, where a disassembler expects them.
                    (graph.groups[*group].rank == Rank::Data, hasher.finish())
                });
            }
            _ => {
                if weights.is_counted() {
                    self.chains.order(graph, groups);
                } else {
                    self.nest.order(graph, loops, groups);
                }
                for rank in [Rank::Cold, Rank::Stub, Rank::Data] {
                    groups.extend(
                        (0..graph.groups.len()).filter(|&group| graph.groups[group].rank == rank),
                    );
                }
                if cfg.source.arch.has_short_branches() {
                    self.stubs.gather(cfg, graph, groups);
                }
            }
        }
        windows::keep_fixups_in_reach(cfg, graph, groups);
        self.blocks.clear();
        for group in groups.iter().map(|&group| &graph.groups[group]) {
            self.blocks.extend((group.first.0..=group.last.0).map(BlockId));
        }
        tracing::debug!(
            blocks = self.blocks.len(),
            dropped = cfg.blocks.len() - self.blocks.len(),
            "ordered"
        );
    }

    /// Finds where each block that only jumps leads. A cycle of them keeps one, to spin in.
    fn skip_jumps(&mut self, cfg: &Cfg) {
        let destinations = &mut self.destinations;
        refill(destinations, cfg.blocks.len(), BlockId::ENTRY);
        destinations.iter_mut().zip(BlockId::all(cfg.blocks.len())).for_each(|(own, id)| *own = id);
        let find = |destinations: &mut Vec<BlockId>, mut block: BlockId| {
            while destinations[block] != block {
                destinations[block] = destinations[destinations[block]];
                block = destinations[block];
            }
            block
        };
        for (id, block) in BlockId::all(cfg.blocks.len()).zip(&cfg.blocks).skip(1) {
            let Some(to) = block.only_jumps() else { continue };
            let is_asked_for =
                cfg.source.requests.binary_search_by_key(&block.start.0, |&(at, _)| at).is_ok();
            if !is_asked_for && !cfg.is_glued(id) && !cfg.is_glued(id.next()) && !cfg.is_pinned(id)
            {
                destinations[id] = find(destinations, to);
            }
        }
        for id in BlockId::all(cfg.blocks.len()) {
            destinations[id] = find(destinations, id);
        }
    }
}

/// Whether a profile shows an indirect jump, hot for the whole program, that divides its runs
/// between just two cases. Its function is safer in the host's order.
///
/// A core tells the cases apart by a hash of the branches that were last taken. Ordering leaves so
/// few of those that on Zen 3 the two paths often hash alike, and then every such jump mispredicts.
pub(crate) fn has_hot_two_way_dispatch(cfg: &Cfg, weights: &Weights) -> bool {
    /// In units of weight: a hundredth of all the profile's counts.
    const HOT: f64 = 1000.0;
    let is_two_way = |id: BlockId| {
        let (mut first, mut second) = (0.0, 0.0);
        for &count in &weights.edges[cfg.edges_of(id)] {
            (first, second) = (count.max(first), count.min(first).max(second));
        }
        second >= 0.25 * weights.blocks[id] && first + second >= 0.9 * weights.blocks[id]
    };
    let dispatches = BlockId::all(cfg.blocks.len())
        .filter(|&id| cfg.blocks[id].terminator == Terminator::Dispatches);
    dispatches.filter(|&id| weights.blocks[id] >= HOT * weights.unit).any(is_two_way)
}

/// The part of the function that a group goes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rank {
    Warm,
    Cold,
    /// One instruction that traps.
    Stub,
    Data,
}
