//! What padding and crossings cost. The unit is a quarter of a byte of text, which keeps
//! every constant whole, and so sums exact.

use super::stage::Stage;
use crate::{Arch, Boundary};

/// A byte that never runs.
pub(super) const BYTE: f32 = 4.0;
/// A byte of a long branch is fetched, but adds no instruction.
const BRANCH_BYTE: f32 = 5.0;
const NOP_BYTE: f32 = 6.0;
/// One NOP that runs once a call.
const NOP: f32 = 16.0;
/// One more line in each iteration of a loop that runs once a call.
const LINE: f32 = 12.0;
/// A crossing that no saving can excuse: above the dearest pad, on any target.
const FORBIDDEN: f32 = 4_500_000.0;

/// The usual guess of a compiler without a profile.
const ITERATIONS: f32 = 8.0;
/// Four loops deep. Beyond that a guess is no better, and sums would lose precision.
pub(super) const MAX_WEIGHT: f32 = 4096.0;

pub(super) fn weight_at_depth(depth: u32) -> f32 {
    ITERATIONS.powi(depth.min(4) as i32)
}

/// The cost of adding `bytes` in `stage`; infinite if it has no means to.
pub(super) fn of_adding(arch: Arch, stage: &Stage, bytes: u32) -> f32 {
    let (_, pad) = stage.split(bytes);
    let of_pad = match stage.seam.map(|seam| seam.weight) {
        _ if pad == 0 => 0.0,
        None => f32::INFINITY,
        Some(None) => pad as f32 * BYTE,
        Some(Some(weight)) => {
            pad as f32 * NOP_BYTE + pad.div_ceil(arch.longest_nop()) as f32 * weight * NOP
        }
    };
    (bytes - pad) as f32 * BRANCH_BYTE + of_pad
}

/// The cost of each line that a loop touches needlessly.
pub(super) fn of_line(size: u32, weight: f32, insists_up_to: u32) -> f32 {
    if size <= insists_up_to { FORBIDDEN } else { weight * LINE }
}

/// How many more lines than `size` needs lie under `span` bytes at `start`.
pub(super) fn needless_lines(line: Boundary, start: u32, span: u32, size: u32) -> u32 {
    let lines = |bytes: u32| (bytes + line.bytes() - 1) >> line.log2();
    lines((start & (line.bytes() - 1)) + span) - lines(size)
}
