//! How often each block and edge runs: by a profile, by the host's counts, or by a guess.

mod guess;

use crate::cfg::EdgeKind;
use crate::ids::refill;
use crate::loops::Loops;
use crate::{BlockId, Cfg, Terminator};
pub(crate) use guess::Guess;

/// Where weights come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Basis {
    /// Nothing needed any, so there are none.
    #[default]
    None,
    Guess,
    Host,
    Profile,
}

#[derive(Debug, Default)]
pub(crate) struct Weights {
    pub basis: Basis,
    pub blocks: Vec<f64>,
    /// By the index of the CFG's edge.
    pub edges: Vec<f64>,
    /// How often the function is entered.
    pub calls: f64,
    /// The weight of code that is worth a few bytes of padding and no more.
    pub unit: f64,
    /// Blocks that go last: those that never ran, or with no counts, that must trap or are marked.
    pub is_cold: Vec<bool>,
    pub guess: Guess,
}

impl Weights {
    /// Sets every weight to zero, for whoever has the counts.
    pub fn begin(&mut self, cfg: &Cfg, basis: Basis) {
        (self.basis, self.calls, self.unit) = (basis, 1.0, 1.0);
        refill(&mut self.blocks, cfg.blocks.len(), 0.0);
        refill(&mut self.edges, cfg.edges.len(), 0.0);
    }

    /// Takes the blocks that never ran for the cold ones.
    pub fn finish_counts(&mut self) {
        self.is_cold.clear();
        self.is_cold.extend(self.blocks.iter().map(|&count| count == 0.0));
    }

    /// Takes the host's counts, or with none, guesses.
    pub fn estimate(&mut self, cfg: &Cfg, loops: &Loops) {
        let counts = &cfg.source.weights;
        self.begin(cfg, if counts.is_empty() { Basis::Guess } else { Basis::Host });
        if counts.is_empty() {
            find_cold(cfg, loops, &mut self.is_cold);
            return self.guess.make(cfg, loops, &self.is_cold, &mut self.blocks, &mut self.edges);
        }
        self.calls =
            counts.first().filter(|(at, _)| *at == 0).map_or(1, |&(_, calls)| calls).into();
        self.unit = self.calls.max(1.0);
        let (mut later, mut count) = (counts.iter().peekable(), self.calls);
        for (weight, block) in self.blocks.iter_mut().zip(&cfg.blocks) {
            while let Some(&(_, next)) = later.next_if(|&&(at, _)| at <= block.start.0) {
                count = next.into();
            }
            *weight = count;
        }
        for (weight, edge) in self.edges.iter_mut().zip(&cfg.edges) {
            *weight = self.blocks[edge.from].min(self.blocks[edge.to]);
        }
        self.finish_counts();
    }

    pub fn is_counted(&self) -> bool {
        matches!(self.basis, Basis::Host | Basis::Profile)
    }

    /// The weights of a block's taken branch or jump, and of its falling through.
    #[inline]
    pub fn outcomes(&self, cfg: &Cfg, block: BlockId) -> (f64, f64) {
        let mut outcomes = (0.0, 0.0);
        for edge in cfg.edges_of(block).take(2) {
            match cfg.edges[edge].kind {
                EdgeKind::Taken => outcomes.0 = self.edges[edge],
                EdgeKind::Falls => outcomes.1 = self.edges[edge],
                EdgeKind::Case | EdgeKind::Hidden => {}
            }
        }
        outcomes
    }
}

/// Marks the blocks that the host calls cold, and those from which every way leads to a trap or is
/// a detour.
///
/// A host that puts a block after the place where it rejoins, though that is no loop, has judged it
/// cold. Wasmtime's slow paths show only so.
fn find_cold(cfg: &Cfg, loops: &Loops, is_cold: &mut Vec<bool>) {
    refill(is_cold, cfg.blocks.len(), false);
    // Going backward finds what lies before its successors, which leaves loops out.
    for id in BlockId::all(cfg.blocks.len()).rev() {
        let is_rare = |to: BlockId| match to <= id {
            true => !loops.is_header_around(to, id),
            false => is_cold.get(to.index()) == Some(&true),
        };
        is_cold[id] = match cfg.blocks[id].terminator {
            Terminator::Traps => true,
            Terminator::Falls(to) | Terminator::Jumps(to) => is_rare(to),
            Terminator::Branches { taken, otherwise, .. } => is_rare(taken) && is_rare(otherwise),
            Terminator::Dispatches | Terminator::Ends => false,
        };
    }
    let mut ranges = cfg.source.cold.iter().peekable();
    for (is_cold, block) in is_cold.iter_mut().zip(&cfg.blocks) {
        while ranges.next_if(|range| range.end <= block.start.0).is_some() {}
        *is_cold |= ranges.peek().is_some_and(|range| range.start <= block.start.0);
    }
}
