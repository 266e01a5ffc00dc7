//! Turns the probabilities of edges into how often each block runs.
//!
//! Loops are solved from the inside out, as by Wu and Larus ("Static branch frequency and program
//! profile analysis", 1994). Within one iteration the blocks form no cycle, so one pass in reverse
//! postorder gives each its chance. A solved loop then stands in its parent as one node, whose
//! successors are its exits.

use crate::cfg::Cfg;
use crate::ids::{BlockId, refill};
use crate::loops::Loops;

/// The iterations of a loop with no exit.
const MOST_ITERATIONS: f32 = 256.0;
/// An exit through several loops is passed outward only while it has this share, which keeps the
/// time linear however deep they nest.
const LEAST_SHARE: f32 = 1.0 / 256.0;
/// Keeps weights finite and above zero however loops nest.
const SCALES: (f64, f64) = (1e-12, 1e30);

#[derive(Debug, Default)]
pub(crate) struct Flow {
    /// Each block's chance of running in one iteration of its own region.
    pub chances: Vec<f32>,
    pub regions: Vec<Region>,
    /// The blocks that the entry reaches, by region and then in reverse postorder. A loop's header
    /// is listed in the region around the loop.
    order: Vec<(u32, BlockId)>,
    is_seen: Vec<bool>,
    stack: Vec<(BlockId, u32)>,
    /// The target of each exit of each solved loop, and its share of them.
    exits: Vec<(BlockId, f32)>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Region {
    /// The chance of entering it, in one iteration of the region around it.
    pub entered: f32,
    iterations: f32,
    exits: std::ops::Range<usize>,
    /// Its iterations for each call.
    scale: f64,
}

impl Flow {
    /// Sets the weights of `blocks` and `edges` for one call.
    pub fn solve(
        &mut self,
        cfg: &Cfg,
        loops: &Loops,
        probabilities: &[f32],
        blocks: &mut [f64],
        edges: &mut [f64],
    ) {
        refill(&mut self.chances, cfg.blocks.len(), 0.0);
        refill(&mut self.regions, loops.all.len() + 1, Region { scale: 1.0, ..Region::default() });
        self.exits.clear();
        self.sort_blocks(cfg, loops);
        self.arrive(loops, loops.all.len(), BlockId::ENTRY, 1.0);
        let mut next = 0;
        for region in 0..=loops.all.len() {
            let first_exit = self.exits.len();
            if let Some(found) = loops.all.get(region) {
                self.chances[found.header] = 1.0;
                self.leave_block(cfg, loops, probabilities, found.header);
            }
            while let Some(&(_, block)) = self.order.get(next).filter(|it| it.0 as usize == region)
            {
                next += 1;
                match loops.region(block) {
                    own if own == region => self.leave_block(cfg, loops, probabilities, block),
                    inner => self.leave_loop(loops, region, inner),
                }
            }
            let leaving: f32 = self.exits[first_exit..].iter().map(|&(_, chance)| chance).sum();
            self.exits[first_exit..]
                .iter_mut()
                .for_each(|(_, chance)| *chance /= leaving.max(f32::MIN_POSITIVE));
            self.regions[region].exits = first_exit..self.exits.len();
            self.regions[region].iterations = leaving.recip().min(MOST_ITERATIONS);
        }
        for (index, found) in loops.all.iter().enumerate().rev() {
            let Region { entered, iterations, .. } = self.regions[index];
            let scale = self.regions[found.parent].scale * f64::from(entered * iterations);
            self.regions[index].scale = scale.clamp(SCALES.0, SCALES.1);
        }
        for (id, weight) in BlockId::all(cfg.blocks.len()).zip(blocks) {
            *weight = f64::from(self.chances[id]) * self.regions[loops.region(id)].scale;
            cfg.edges_of(id)
                .for_each(|edge| edges[edge] = *weight * f64::from(probabilities[edge]));
        }
    }

    fn sort_blocks(&mut self, cfg: &Cfg, loops: &Loops) {
        refill(&mut self.is_seen, cfg.blocks.len(), false);
        self.order.clear();
        self.is_seen[BlockId::ENTRY] = true;
        self.stack.push((BlockId::ENTRY, 0));
        while let Some((block, done)) = self.stack.last_mut() {
            if let Some(edge) = cfg.edges[cfg.edges_of(*block)].get(*done as usize) {
                *done += 1;
                if !std::mem::replace(&mut self.is_seen[edge.to], true) {
                    self.stack.push((edge.to, 0));
                }
            } else {
                let region = loops.region(*block);
                let around = loops.all.get(region).filter(|found| found.header == *block);
                self.order.push((around.map_or(region, |found| found.parent) as u32, *block));
                self.stack.pop();
            }
        }
        self.order.reverse();
        self.order.sort_by_key(|&(region, _)| region);
    }

    #[inline]
    fn leave_block(&mut self, cfg: &Cfg, loops: &Loops, probabilities: &[f32], block: BlockId) {
        let region = loops.region(block);
        let chance = self.chances[block];
        for edge in cfg.edges_of(block) {
            self.arrive(loops, region, cfg.edges[edge].to, chance * probabilities[edge]);
        }
    }

    fn leave_loop(&mut self, loops: &Loops, region: usize, inner: usize) {
        let Region { entered, exits, .. } = self.regions[inner].clone();
        for exit in exits {
            let (to, share) = self.exits[exit];
            if share >= LEAST_SHARE || loops.contains(region, loops.region(to)) {
                self.arrive(loops, region, to, entered * share);
            }
        }
    }

    /// Control that is in `region` goes to `to`.
    #[inline]
    fn arrive(&mut self, loops: &Loops, region: usize, to: BlockId, chance: f32) {
        let own = loops.region(to);
        let is_header = loops.all.get(own).is_some_and(|found| found.header == to);
        match (loops.contains(region, own), is_header) {
            (false, _) => self.exits.push((to, chance)),
            (true, true) if own == region => {}
            (true, true) => self.regions[own].entered += chance,
            (true, false) => self.chances[to] += chance,
        }
    }
}
