//! Moves trap stubs within reach of a short branch, in code that is cold anyway.

use super::Rank;
use super::graph::Graph;
use crate::cfg::{Cfg, Terminator};
use crate::ids::refill;

#[derive(Debug, Default)]
pub(super) struct Stubs {
    /// Each place that nothing falls through: its offset, and the position before it.
    breaks: Vec<(u32, usize)>,
    /// Each branch to a stub: its offset, and the stub's group.
    users: Vec<(u32, usize)>,
    /// For each group, the position that it is or follows.
    places: Vec<usize>,
}

impl Stubs {
    /// Puts each stub that cold code branches to in the nearest break in the cold code.
    pub fn gather(&mut self, cfg: &Cfg, graph: &Graph, order: &mut [usize]) {
        let Self { breaks, users, places } = self;
        let groups = &graph.groups;
        let mut end = 0;
        breaks.clear();
        users.clear();
        for (position, &index) in order.iter().enumerate() {
            let group = &groups[index];
            if group.rank != Rank::Cold {
                continue;
            }
            end += group.size;
            let stubs = group.ways().filter(|way| groups[way.to].rank == Rank::Stub);
            users.extend(stubs.map(|way| (end, way.to)));
            let is_break = match cfg.blocks[group.last].terminator {
                Terminator::Falls(_) | Terminator::Branches { .. } => false,
                _ => group.ways().all(|way| order.get(position + 1) != Some(&way.to)),
            };
            breaks.extend(is_break.then_some((end, position)));
        }
        if users.is_empty() {
            return;
        }
        refill(places, groups.len(), 0);
        order.iter().enumerate().for_each(|(position, &group)| places[group] = position);
        for &(offset, stub) in &*users {
            let next = breaks.partition_point(|&(at, _)| at < offset);
            let around = breaks[next.saturating_sub(1)..].iter().take(2);
            if let Some(&(_, position)) = around.min_by_key(|(at, _)| at.abs_diff(offset)) {
                places[stub] = position;
            }
        }
        order.sort_by_key(|&group| places[group]);
    }
}
