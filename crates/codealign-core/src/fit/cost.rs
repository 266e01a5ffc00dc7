//! What padding and crossings cost. The unit is a quarter of a byte of text, which keeps the
//! costs of padding whole, and so their sums exact.
//!
//! `rfcs/0002-fit.md` has the experiments behind these values.

use crate::boundary::Boundary;
use crate::weigh::Weights;

/// A byte that never runs.
pub(super) const BYTE: f32 = 4.0;
/// A byte of a long branch is fetched, but adds no instruction.
pub(super) const BRANCH_BYTE: f32 = 5.0;
pub(super) const NOP_BYTE: f32 = 6.0;
/// One NOP that runs once a call. It errs on the side of not running any.
pub(super) const NOP: f32 = 16.0;
/// A crossing that no saving can outweigh: above the dearest pad, on any target.
pub(super) const FORBIDDEN: f32 = 4_500_000.0;

/// The cost of a crossing in each iteration of a function's only loop is this over the bytes that
/// an iteration runs, since a short loop feels one more fetch most. For 100 bytes it is the cost of
/// 50 bytes of text.
pub(super) const CROSSING_BY_LENGTH: f32 = 5000.0 * BYTE;

/// A crossing that is made one unit of counted weight often.
pub(super) const COUNTED_CROSSING: f32 = 3.0 * BYTE;
/// A run whose crossings cost less is not worth a stage.
pub(super) const WORTH_A_STAGE: f32 = 20.0 * BYTE;

/// The usual guess of a compiler without a profile.
const ITERATIONS: f32 = 8.0;
/// Four loops deep. Beyond that a guess is no better, and sums would lose precision.
pub(super) const MAX_WEIGHT: f32 = 4096.0;

pub(super) fn weight_at_depth(depth: u32) -> f32 {
    [1.0, ITERATIONS, ITERATIONS.powi(2), ITERATIONS.powi(3), MAX_WEIGHT][depth.min(4) as usize]
}

/// A count in the unit that costs are in.
pub(super) fn weight_of_count(count: f64, weights: &Weights) -> f32 {
    ((count / weights.unit) as f32).min(MAX_WEIGHT)
}

/// How many more lines than `size` needs lie under `span` bytes at `start`.
#[inline]
pub(super) fn needless_lines(line: Boundary, start: u32, span: u32, size: u32) -> u32 {
    let lines = |bytes: u32| (bytes + line.bytes() - 1) >> line.log2();
    lines((start & (line.bytes() - 1)) + span) - lines(size)
}
