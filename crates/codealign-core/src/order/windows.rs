//! Keeps loads of constants in reach, in functions larger than their reach.
//!
//! A compiler puts a pool as late as its first load allows, so that load has no room to spare. Here
//! blocks change places only within windows of the host's order, and each pool goes to the window
//! in the middle of its loads. That leaves every load about half its reach to spare.

use super::Rank;
use super::graph::Graph;
use crate::cfg::Cfg;

/// The windows in one reach.
const WINDOWS: u32 = 16;

pub(super) fn keep_fixups_in_reach(cfg: &Cfg, graph: &Graph, order: &mut [usize]) {
    let reach = cfg.fixups.iter().map(|fixup| fixup.field.reach()).min();
    let Some(reach) = reach.filter(|reach| cfg.source.size() > reach / 4) else { return };
    let mut places: Vec<_> =
        graph.groups.iter().map(|group| cfg.blocks[group.first].start.0).collect();
    let mut loads = vec![(u32::MAX, 0); places.len()];
    for fixup in &cfg.fixups {
        let (first, last) = &mut loads[graph.group_of[cfg.block_at(fixup.target)]];
        *first = fixup.at.0.min(*first);
        *last = fixup.at.0.max(*last);
    }
    for ((place, group), (first, last)) in places.iter_mut().zip(&graph.groups).zip(loads) {
        if group.rank == Rank::Data && first <= last {
            *place = first.midpoint(last);
        }
    }
    order.sort_by_key(|&group| places[group] / (reach / WINDOWS));
}
