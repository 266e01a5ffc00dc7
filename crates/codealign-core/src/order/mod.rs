//! Chooses the order of the blocks.
//!
//! Blocks that only jump are first skipped, so that a `jcc` and the `jmp` after it are one two-way
//! branch. What is left is joined into *groups*: runs of blocks that are glued together. [`chains`] orders
//! the groups by their weights.
//! The entry stays first, and cold code and constants go last.

mod cases;
mod chains;
mod graph;

mod stubs;
mod windows;

use crate::cfg::Cfg;
use crate::code::Mobility;
use crate::ids::{BlockId, refill};
use crate::policy::{Ordering, Rules};
use crate::request::{Request, Setting};
use crate::weigh::Weights;

pub(crate) use cases::Cases;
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

    pub fn choose(&mut self, cfg: &Cfg, weights: &Weights, ordering: Option<Ordering>) {
        let Some(ordering) = ordering else { return self.keep(cfg) };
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
                self.chains.order(graph, weights.is_counted(), groups);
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

/// How `rules` order this function's blocks, if they may change places at all.
pub(crate) fn ordering_for(cfg: &Cfg, rules: &Rules) -> Option<Ordering> {
    let is_allowed = match cfg.source.mobility {
        Mobility::Fixed => false,
        Mobility::OnRequest => rules.is_explicit(Setting::Order),
        Mobility::Free => true,
    };
    let measures_a_part = |&(at, request): &(u32, Request)| {
        request.extent.end().is_some_and(|end| at > 0 || end < cfg.source.size())
    };
    let can_reorder = is_allowed
        && cfg.blocks.len() > 1
        && !cfg.runs_off()
        && !cfg.source.requests.iter().any(measures_a_part);
    if can_reorder { rules.ordering() } else { None }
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
