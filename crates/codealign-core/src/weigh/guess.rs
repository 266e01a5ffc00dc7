//! Weights from the shape of the code alone.
//!
//! Without a profile we cannot tell which loop is hot, but we can tell what a block means to its
//! loop if that is: its chance of running in an iteration, and the length of an iteration. Every
//! way that stays in a loop and is not cold is taken to be as likely as the next.

use crate::ids::refill;
use crate::loops::Loops;
use crate::{BlockId, Cfg};

/// The usual guess of a compiler without a profile.
const ITERATIONS: f64 = 8.0;
/// What an iteration costs besides its bytes: a taken branch.
const LEAST_LENGTH: f32 = 16.0;
/// A guess at a callee's length.
const CALL_LENGTH: f32 = 48.0;
/// Few, since an outer loop matters only where its inner loops are brief.
const INNER_TRIPS: f32 = 2.0;
/// Keeps weights finite and above zero however loops nest.
const SCALES: (f64, f64) = (1e-6, 1e30);

#[derive(Debug, Default)]
pub(crate) struct Guess {
    /// Each block's chance of running in one iteration of its own region.
    pub chances: Vec<f32>,
    pub regions: Vec<Region>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    /// The chance of entering it, in one iteration of the region around it.
    entered: f32,
    exits: u32,
    /// The bytes that one iteration runs.
    pub length: f32,
    /// Its iterations for each call.
    scale: f64,
}

impl Guess {
    pub(super) fn make(
        &mut self,
        cfg: &Cfg,
        loops: &Loops,
        is_cold: &[bool],
        blocks: &mut [f64],
        edges: &mut [f64],
    ) {
        refill(&mut self.chances, cfg.blocks.len(), 0.0);
        let region = Region { entered: 0.0, exits: 0, length: LEAST_LENGTH, scale: 1.0 };
        refill(&mut self.regions, loops.all.len() + 1, region);
        self.find_chances(cfg, loops, is_cold, edges);
        self.find_lengths(cfg, loops);
        for (index, found) in loops.all.iter().enumerate().rev() {
            let entries = self.regions[found.parent].scale * f64::from(self.regions[index].entered);
            self.regions[index].scale = (entries * ITERATIONS).clamp(SCALES.0, SCALES.1);
        }
        for (id, weight) in BlockId::all(cfg.blocks.len()).zip(blocks) {
            let scale = self.regions[loops.region(id)].scale;
            *weight = f64::from(self.chances[id]) * scale;
            edges[cfg.edges_of(id)].iter_mut().for_each(|weight| *weight *= scale);
        }
    }

    /// Also sets each edge to its chance of running in one iteration of its origin's region.
    fn find_chances(&mut self, cfg: &Cfg, loops: &Loops, is_cold: &[bool], edges: &mut [f64]) {
        let Self { chances, regions } = self;
        let leaves = |from, to: BlockId| loops.is_exit(from, to) && !is_cold[to.index()];
        if !loops.all.is_empty() {
            for edge in &cfg.edges {
                regions[loops.region(edge.from)].exits += u32::from(leaves(edge.from, edge.to));
            }
        }
        chances[BlockId::ENTRY] = 1.0;
        for from in BlockId::all(cfg.blocks.len()) {
            let (own, mut chance) = (loops.region(from), chances[from].min(1.0));
            if loops.all.get(own).is_some_and(|found| found.header == from) {
                regions[own].entered = std::mem::replace(&mut chance, 1.0);
            }
            chances[from] = chance;
            let stays = |to: BlockId| {
                !loops.is_exit(from, to) && (!is_cold[to.index()] || is_cold[from.index()])
            };
            let ways = cfg.edges[cfg.edges_of(from)].iter().filter(|edge| stays(edge.to)).count();
            for index in cfg.edges_of(from) {
                let (to, Region { entered, exits, .. }) = (cfg.edges[index].to, regions[own]);
                let share = if stays(to) {
                    edges[index] = f64::from(chance / ways as f32);
                    chance / ways as f32
                } else if leaves(from, to) {
                    edges[index] = (ITERATIONS * f64::from(exits)).recip();
                    entered / exits as f32
                } else {
                    0.0
                };
                if to > from {
                    chances[to] += share;
                }
            }
        }
    }

    fn find_lengths(&mut self, cfg: &Cfg, loops: &Loops) {
        let mut calls = cfg.source.exits.iter().peekable();
        for (id, block) in BlockId::all(cfg.blocks.len()).zip(&cfg.blocks) {
            let mut length = (block.end - block.start) as f32;
            while calls.next_if(|&&end| end <= block.end.0).is_some() {
                length += CALL_LENGTH;
            }
            self.regions[loops.region(id)].length += self.chances[id] * length;
        }
        for (index, found) in loops.all.iter().enumerate() {
            let Region { entered, length, .. } = self.regions[index];
            self.regions[found.parent].length += entered * INNER_TRIPS * length;
        }
    }
}
