//! The shape of a function's control flow, and the counters that go with it.
//!
//! Other CPU features or registers move instructions between edges, and so add or remove blocks
//! that only pass control on, and turn branches round. So a shape holds only *decisions*: two-way
//! branches and dispatches, and which decision each outcome leads to. A branch's outcomes are
//! listed by its test and not by which is taken. A branch to a trap stub decides nothing.
//!
//! Every outcome has a counter of its own. Fewer would do if all that entered a block left it, but
//! a call may exit or throw, and a host may read the counters at any time.

use super::stir;
use crate::cfg::{Cfg, EdgeKind, Terminator};
use crate::ids::{BlockId, refill};
use std::ops::Range;

/// What a counter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counter {
    Calls,
    /// The runs of a block that no decision leads to: a handler, or part of an endless loop.
    Arrivals(BlockId),
    /// One outcome of a block's branch: taken, or not.
    Outcome(BlockId, bool),
    /// A dispatch to a target. There is one for each entry of the table.
    Case(BlockId, BlockId),
}

/// What a block leads to, past all that only pass control on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lead {
    Unknown,
    /// It is on the path being followed.
    Pending,
    End,
    Decision(u32),
}

#[derive(Debug, Default)]
pub(crate) struct Shape {
    pub hash: u64,
    pub counters: Vec<Counter>,
    /// For each block, the counter of its arrivals, if it has one.
    pub arrivals: Vec<Option<u32>>,
    /// For each block that decides, its first counter.
    pub outcomes: Vec<Option<u32>>,
    /// For each counter, the index of the decision that its way leads to.
    pub leads_to: Vec<Option<u32>>,
    leads: Vec<Lead>,
    pub decisions: Vec<BlockId>,
    /// For each decision, its counters.
    ways: Vec<Range<usize>>,
    handlers: Vec<BlockId>,
    /// The blocks that pass control on and where to, each after the one that it passes to.
    pub passes: Vec<(BlockId, BlockId)>,
}

impl Shape {
    /// Whether the record that has `key` was counted on this shape.
    pub fn is_that_of(&self, key: &super::FunctionKey) -> bool {
        key.shape == self.hash && key.counters as usize == self.counters.len()
    }

    pub fn find(&mut self, cfg: &Cfg) {
        refill(&mut self.leads, cfg.blocks.len(), Lead::Unknown);
        refill(&mut self.arrivals, cfg.blocks.len(), None);
        refill(&mut self.outcomes, cfg.blocks.len(), None);
        self.decisions.clear();
        self.ways.clear();
        self.leads_to.clear();
        self.handlers.clear();
        self.passes.clear();
        refill(&mut self.counters, 1, Counter::Calls);
        self.hash = cfg.source.arch.target().name.bytes().map(u64::from).fold(0, stir);
        self.follow(cfg, BlockId::ENTRY);
        let mut decided = 0;
        let mut handled = 0;
        loop {
            if let Some(&block) = self.decisions.get(decided) {
                decided += 1;
                self.decide(cfg, block);
            } else if let Some(&handler) = self.handlers.get(handled) {
                handled += 1;
                if self.count_arrivals(handler) {
                    self.follow(cfg, handler);
                }
            } else {
                break;
            }
        }
    }

    fn count_arrivals(&mut self, block: BlockId) -> bool {
        let is_new = self.arrivals[block].is_none();
        if is_new {
            self.arrivals[block] = Some(self.counters.len() as u32);
            self.counters.push(Counter::Arrivals(block));
            self.hash = stir(self.hash, u64::MAX);
        }
        is_new
    }

    fn decide(&mut self, cfg: &Cfg, block: BlockId) {
        let first = self.counters.len();
        self.outcomes[block] = Some(first as u32);
        if let Terminator::Branches { test, .. } = cfg.blocks[block].terminator {
            let is_negated = test.0 & (cfg.source.arch.target().branching.sense_bit)(test) != 0;
            self.counters.extend(
                [!is_negated, is_negated].map(|is_taken| Counter::Outcome(block, is_taken)),
            );
        } else {
            self.counters.extend(cfg.cases_of(block).map(|target| Counter::Case(block, target)));
        }
        self.ways.push(first..self.counters.len());
        self.hash = stir(self.hash, (self.counters.len() - first) as u64);
        for counter in first..self.counters.len() {
            self.follow(cfg, self.counters[counter].target(cfg));
        }
    }

    /// Follows control from `start` to the next decision, and adds that to the hash.
    fn follow(&mut self, cfg: &Cfg, start: BlockId) {
        let first = self.passes.len();
        let mut block = start;
        let lead = loop {
            match self.leads.get(block.index()) {
                None => break Lead::End,
                Some(Lead::Unknown) => {}
                Some(Lead::Pending) => {
                    self.handlers.extend(Some(block).filter(|&block| !cfg.is_glued(block)));
                    break Lead::End;
                }
                Some(&known) => break known,
            }
            let hidden =
                cfg.edges[cfg.edges_of(block)].iter().filter(|edge| edge.kind == EdgeKind::Hidden);
            self.handlers.extend(hidden.map(|edge| edge.to).filter(|&to| !cfg.is_glued(to)));
            match step(cfg, block) {
                Step::Passes(next) => {
                    self.leads[block] = Lead::Pending;
                    self.passes.push((block, next));
                    block = next;
                }
                Step::Ends => self.leads[block] = Lead::End,
                Step::Decides => {
                    self.leads[block] = Lead::Decision(self.decisions.len() as u32);
                    self.decisions.push(block);
                }
            }
        };
        self.passes[first..].reverse();
        self.passes[first..].iter().for_each(|&(block, _)| self.leads[block] = lead);
        let decision = if let Lead::Decision(number) = lead { Some(number) } else { None };
        self.leads_to.push(decision);
        self.hash = stir(self.hash, decision.map_or(0, |number| 1 + u64::from(number)));
    }

    /// Whether a table is so long that neighbouring entries with one target share a probe, which counts for the
    /// first. Otherwise each has its own, since in another build they may have different targets.
    pub fn shares_probes(entries: usize) -> bool {
        entries > 1024
    }

    /// The counters of a decision, by its index.
    pub fn counters_of(&self, decision: usize) -> Range<usize> {
        self.ways[decision].clone()
    }

    /// Where `block` passes control on to, if it decides nothing.
    pub fn passes_to(cfg: &Cfg, block: BlockId) -> Option<BlockId> {
        if let Step::Passes(next) = step(cfg, block) { Some(next) } else { None }
    }
}

impl Counter {
    /// The edge that it counts, if it counts one.
    pub fn edge(self, cfg: &Cfg) -> Option<usize> {
        match self {
            Self::Calls | Self::Arrivals(_) => None,
            Self::Outcome(block, true) => cfg.edge(block, self.target(cfg), EdgeKind::Taken),
            Self::Outcome(block, false) => cfg.edge(block, self.target(cfg), EdgeKind::Falls),
            Self::Case(block, target) => cfg.edge(block, target, EdgeKind::Case),
        }
    }

    /// The block that runs next.
    pub fn target(self, cfg: &Cfg) -> BlockId {
        match self {
            Self::Calls => BlockId::ENTRY,
            Self::Arrivals(block) | Self::Case(_, block) => block,
            Self::Outcome(block, is_taken) => match cfg.blocks[block].terminator {
                Terminator::Branches { taken, .. } if is_taken => taken,
                _ => block.next(),
            },
        }
    }
}

enum Step {
    Passes(BlockId),
    Decides,
    Ends,
}

fn step(cfg: &Cfg, block: BlockId) -> Step {
    // A veneer or a two-way branch's `jmp` may stand before a stub.
    let traps = |to: BlockId| {
        let hops = std::iter::successors(Some(to), |to| cfg.blocks.get(to.index())?.only_jumps());
        hops.take(3).any(|to| to.index() < cfg.blocks.len() && cfg.is_trap_stub(to))
    };
    match cfg.blocks[block].terminator {
        Terminator::Falls(next) | Terminator::Jumps(next) => Step::Passes(next),
        Terminator::Branches { taken, otherwise, .. } => {
            if cfg.is_pinned(block) || cfg.is_glued(otherwise) || traps(taken) {
                Step::Passes(otherwise)
            } else if traps(otherwise) {
                Step::Passes(taken)
            } else {
                Step::Decides
            }
        }
        Terminator::Dispatches if cfg.cases_of(block).next().is_some() => Step::Decides,
        // A stack switch goes on from the instruction after it.
        Terminator::Dispatches if cfg.is_glued(block.next()) => Step::Passes(block.next()),
        Terminator::Dispatches | Terminator::Ends | Terminator::Traps => Step::Ends,
    }
}
