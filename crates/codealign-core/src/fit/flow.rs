//! What it costs to have a line end within each block.
//!
//! A core fetches from one line at a time, so each line boundary that control runs across
//! costs a fetch, and one that it jumps over costs nothing. That holds for the dispatch of a
//! large interpreter loop as much as for a loop of ten bytes.
//!
//! Without a profile we cannot tell which loop is hot, but we can tell what a fetch would
//! mean to it if it were: the block's chance of running in an iteration, over the length of
//! an iteration. Loop depth plays no part. Weighing by depth spent the text on long outer
//! loops, and gained half as much.

use super::{Subject, cost};

use crate::dominance::refill;
use crate::relax::Layout;
use std::ops::Range;

/// What an iteration costs besides its bytes: a taken branch.
const LEAST_LENGTH: f32 = 16.0;
/// A guess at a callee's length.
const CALL_LENGTH: f32 = 48.0;
/// Few, since an outer loop matters only where its inner loops are brief.
const INNER_TRIPS: f32 = 2.0;

/// The cost of a crossing in each block.
#[derive(Debug, Default)]
pub(super) struct Flow {
    /// Empty if flow is not weighed.
    pub costs: Vec<f32>,
    /// One for each loop, and a last one for the rest of the function.
    regions: Vec<Region>,
}

#[derive(Clone, Copy, Debug)]
struct Region {
    /// The chance of entering it, in one iteration of the region around it.
    entered: f32,
    exits: u32,
    /// The bytes that one iteration runs.
    length: f32,
}

impl Flow {
    pub fn estimate(&mut self, subject: Subject) {
        let Subject { code, function, loops, .. } = subject;
        self.costs.clear();
        if !code.weights.is_empty() {
            let counted = |block| subject.weight(block) * cost::COUNTED_CROSSING;
            return self.costs.extend((0..function.blocks.len()).map(counted));
        }
        self.find_chances(subject);
        self.find_lengths(subject);
        // Of many loops in one function, each is less likely to be the hot one. At equal text,
        // allowing for that gained 0.8% on the kernels.
        let crossing = cost::CROSSING_BY_LENGTH / (loops.all.len() as f32).sqrt();
        self.regions[loops.all.len()].length /= cost::BODY_SHARE;
        for (block, chance) in self.costs.iter_mut().enumerate() {
            // Whole numbers add up exactly, so ties fall alike however the code is cut up.
            *chance = (*chance * crossing / self.regions[loops.region(block)].length) as i32 as f32;
        }
    }

    /// Sets each block's entry to its chance of running in one iteration of its own loop.
    /// Every way that stays in the loop is taken to be as likely as the next.
    fn find_chances(&mut self, Subject { function, loops, .. }: Subject) {
        let (chances, regions) = (&mut self.costs, &mut self.regions);
        refill(chances, function.blocks.len(), 0.0);
        refill(
            regions,
            loops.all.len() + 1,
            Region { entered: 0.0, exits: 0, length: LEAST_LENGTH },
        );
        for &(from, to) in &function.edges {
            regions[loops.region(from as usize)].exits += u32::from(loops.is_exit(from, to));
        }
        chances[0] = 1.0;
        for edges in function.edges.chunk_by(|a, b| a.0 == b.0) {
            let from = edges[0].0;
            let (own, chance) = (loops.region(from as usize), &mut chances[from as usize]);
            *chance = chance.min(1.0);
            if loops.all.get(own).is_some_and(|found| found.header == from) {
                regions[own].entered = std::mem::replace(chance, 1.0);
            }
            let stays = |to: u32| !loops.is_exit(from, to) && !function.is_trap_stub(to as usize);
            let share = *chance / edges.iter().filter(|&&(_, to)| stays(to)).count() as f32;
            for &(_, to) in edges.iter().filter(|&&(_, to)| to > from) {
                if stays(to) {
                    chances[to as usize] += share;
                } else if loops.is_exit(from, to) {
                    chances[to as usize] += regions[own].entered / regions[own].exits as f32;
                }
            }
        }
    }

    fn find_lengths(&mut self, Subject { code, function, loops, .. }: Subject) {
        let mut calls = code.exits.iter().peekable();
        for (index, (chance, block)) in self.costs.iter_mut().zip(&function.blocks).enumerate() {
            let mut length = (block.end - block.start) as f32;
            while calls.next_if(|&&end| end <= block.end).is_some() {
                length += CALL_LENGTH;
            }
            *chance = chance.min(1.0);
            self.regions[loops.region(index)].length += *chance * length;
        }
        for (index, found) in loops.all.iter().enumerate() {
            let Region { entered, length, .. } = self.regions[index];
            self.regions[(found.parent as usize).min(loops.all.len())].length +=
                entered * INNER_TRIPS * length;
        }
    }

    /// Adds to `costs`, which is zero for each place in a line that an instruction can start at,
    /// the cost of the crossings in `blocks` if they start there.
    pub fn tabulate(
        &self,
        subject: Subject,
        layout: &Layout,
        blocks: Range<usize>,
        costs: &mut [f32],
    ) {
        let unit = subject.function.arch.instruction_boundary().log2();
        let (mask, log2, mut end) = (costs.len() as u32 - 1, costs.len().ilog2(), 0);
        // Each block adds its cost over a range of places, so first note only the steps.
        for block in blocks {
            let (size, cost) = (layout.slots[block].size >> unit, self.costs[block]);
            end += size;
            // A boundary at the very end is crossed only by falling through.
            let is_closed = u32::from(!subject.function.blocks[block].falls_through);
            let places = size.saturating_sub(is_closed);
            let from = is_closed.wrapping_sub(end) & mask;
            let to = from + (places & mask);
            costs[0] += cost * ((places >> log2) + (to >> log2)) as f32;
            costs[from as usize] += cost;
            costs[(to & mask) as usize] -= cost;
        }
        let mut sum = 0.0;
        for step in costs {
            sum += *step;
            *step = sum;
        }
    }
}
