//! What it costs to have a line end within each piece.
//!
//! A core fetches from one line at a time, so each line boundary that control runs across
//! costs a fetch, and one that it jumps over costs nothing. That holds for the dispatch of a
//! large interpreter loop as much as for a loop of ten bytes.
//!
//! With counts, a crossing costs as often as it is made. With none, it costs its block's chance of
//! running in an iteration, over the length of an iteration. Loop depth then plays no part, as
//! that would spend the text on long outer loops.

use super::cost;
use crate::loops::Loops;
use crate::plan::Subject;
use crate::relax::Layout;
use crate::sequence::Piece;
use crate::weigh::Trust;
use std::ops::Range;

#[derive(Debug, Default)]
pub(super) struct Crossings {
    /// The cost of a crossing in each piece; empty if crossings are not weighed.
    pub costs: Vec<f32>,
}

impl Crossings {
    pub fn estimate(&mut self, Subject { sequence, weights, .. }: Subject, loops: &Loops) {
        let warm_loops = loops.all.iter().filter(|found| !weights.is_cold[found.header]).count();
        if weights.is_dormant || (warm_loops == 0 && weights.trust != Trust::WithinProgram) {
            return;
        }
        // Of many loops in one function, each is less likely to be the hot one.
        let crossing = cost::CROSSING_BY_LENGTH / (warm_loops as f32).sqrt();
        let guessed = |piece: &Piece| {
            // A jump that was added runs only some of the times that its block does.
            let part = (piece.traffic.runs / weights.blocks[piece.block]) as f32;
            weights.shares_of_iteration[piece.block] * part * crossing
        };
        self.costs.extend(sequence.pieces.iter().map(|piece| {
            if weights.is_counted() {
                cost::weight_of_count(piece.traffic.runs, weights) * cost::COUNTED_CROSSING
            } else {
                // Whole numbers add up exactly, so ties fall alike however the code is cut up.
                guessed(piece) as i32 as f32
            }
        }));
    }

    /// Adds to `costs`, which is zero for each place in a line that an instruction can start at,
    /// the cost of the crossings in `pieces` if they start there.
    pub fn tabulate(
        &self,
        subject: Subject,
        layout: &Layout,
        pieces: Range<usize>,
        costs: &mut [f32],
    ) {
        let unit = subject.sequence.arch.instruction_boundary().log2();
        let mask = costs.len() as u32 - 1;
        let log2 = costs.len().ilog2();
        let mut end = 0;
        // Each piece adds its cost over a range of places, so first note only the steps.
        for position in pieces {
            let size = layout.slots[position].size >> unit;
            let cost = self.costs[position];
            end += size;
            // A boundary at the very end is crossed only by falling through.
            let is_closed = u32::from(!subject.sequence.pieces[position].falls_through);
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
