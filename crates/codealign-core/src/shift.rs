//! Where to move a function's code as an unrelated edit would move it, for benchmarks.

use crate::function::{Function, Seam};
use crate::loops::Loops;

/// The block to put the edit's bytes before. They go ahead of every loop and, where there is
/// such a place, where they never run. Without a loop they are not worth running.
pub(crate) fn site(function: &Function, loops: &Loops) -> Option<usize> {
    let first_loop = loops
        .all
        .iter()
        .map(|found| found.top as usize)
        .filter(|&top| is_open(function, top))
        .min();
    let mut ahead = 1..first_loop.map_or(function.blocks.len(), |top| top + 1);
    ahead.find(|&block| is_open(function, block) && !function.is_fallen_into(block)).or(first_loop)
}

fn is_open(function: &Function, block: usize) -> bool {
    block > 0 && function.blocks[block].seam == Seam::Leader
}
