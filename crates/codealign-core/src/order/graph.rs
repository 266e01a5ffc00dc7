//! The groups of blocks that are ordered, and what each gains by being followed by another.

use super::Rank;
use crate::cfg::{Cfg, Terminator};
use crate::code::DataKind;
use crate::ids::{BlockId, refill};
use crate::weigh::Weights;

/// What a `jmp` costs beyond being taken: it is an instruction that could have gone.
const JUMP: f64 = 0.25;
/// What its bytes are worth, in taken branches for each call.
const JUMP_BYTES: f64 = 0.25;
/// Ties and near ties keep the host's order.
const HOSTS_CHOICE: f64 = 1.1;

/// Blocks that are glued together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    pub first: BlockId,
    pub last: BlockId,
    pub rank: Rank,
    pub size: u32,
    pub weight: f64,
    pub ways: [Option<Way>; 2],
}

/// A way out of a group's end that could fall through.
#[derive(Clone, Copy, Debug)]
pub(super) struct Way {
    pub to: usize,
    pub weight: f64,
    /// What is saved, in taken branches, if its target comes next.
    pub gain: f64,
}

#[derive(Debug, Default)]
pub(super) struct Graph {
    /// In the host's order. The first holds the entry.
    pub groups: Vec<Group>,
    /// The group of each block, or of its destination.
    pub group_of: Vec<usize>,
}

impl Group {
    pub fn ways(&self) -> impl Iterator<Item = &Way> {
        self.ways.iter().flatten()
    }

    pub fn gain_before(&self, next: usize) -> f64 {
        self.ways().filter(|way| way.to == next).map(|way| way.gain).sum()
    }
}

impl Graph {
    pub fn make(&mut self, cfg: &Cfg, destinations: &[BlockId], weights: &Weights) {
        // Most functions are never hot, and an estimate cannot say which are.
        let jump_bytes = if weights.is_counted() { 0.0 } else { JUMP_BYTES };
        self.groups.clear();
        refill(&mut self.group_of, cfg.blocks.len(), 0);
        for (id, block) in BlockId::all(cfg.blocks.len())
            .zip(&cfg.blocks)
            .filter(|&(id, _)| destinations[id.index()] == id)
        {
            let size = block.end - block.start;
            if cfg.is_glued(id)
                && let Some(group) = self.groups.last_mut()
            {
                group.last = id;
                group.size += size;
            } else {
                let rank = match block.data {
                    _ if id == BlockId::ENTRY => Rank::Warm,
                    Some(DataKind::Constants) => Rank::Data,
                    _ if !weights.is_cold[id] => Rank::Warm,
                    _ if cfg.is_trap_stub(id) => Rank::Stub,
                    _ => Rank::Cold,
                };
                let weight = weights.blocks[id];
                self.groups.push(Group {
                    first: id,
                    last: id,
                    rank,
                    size,
                    weight,
                    ways: [None; 2],
                });
            }
            self.group_of[id] = self.groups.len() - 1;
        }
        for id in BlockId::all(cfg.blocks.len()) {
            self.group_of[id] = self.group_of[destinations[id.index()]];
        }
        for own in 0..self.groups.len() {
            let last = self.groups[own].last;
            let (taken, falls) = weights.outcomes(cfg, last);
            let is_branch = matches!(cfg.blocks[last].terminator, Terminator::Branches { .. });
            let bytes = if is_branch { 0.0 } else { jump_bytes };
            let way =
                |to: BlockId, weight: f64, jumps: f64| {
                    let group = self.group_of[to];
                    let favour = if group == own + 1 { HOSTS_CHOICE } else { 1.0 };
                    let gain = (weight + JUMP * jumps) * favour + bytes;
                    (group > 0 && self.groups[group].first == destinations[to.index()])
                        .then_some(Way { to: group, weight, gain })
                };
            // If neither way of a branch falls through, the rarer one takes a `jmp` too.
            self.groups[own].ways = match cfg.blocks[last].terminator {
                Terminator::Falls(to) => [way(to, falls, falls), None],
                Terminator::Branches { otherwise, .. } if cfg.is_pinned(last) => {
                    [way(otherwise, falls, falls), None]
                }
                Terminator::Branches { taken: to, otherwise, .. } => {
                    [way(otherwise, falls, falls.min(taken)), way(to, taken, falls.min(taken))]
                }
                Terminator::Jumps(to) if !cfg.is_pinned(last) => [way(to, taken, taken), None],
                _ => [None; 2],
            };
        }
    }
}
