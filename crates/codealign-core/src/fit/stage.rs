//! Cuts a function into stages, and finds each stage's cheapest means of adding bytes.

use super::{Candidate, Fitting, Subject};
use crate::Arch;
use crate::function::Seam;
use crate::relax::Layout;
use std::ops::Range;

/// The blocks from `first` up to `end`, and then the requests on `end`.
#[derive(Clone, Debug, Default)]
pub(super) struct Stage {
    first: usize,
    pub end: usize,
    /// The size of its blocks.
    pub advance: u32,
    /// The least often run place for a pad.
    pub seam: Option<PadSite>,
    /// How many short `jmp`s and `jcc`s could be left long, for 3 and 4 bytes each.
    spare: [u32; 2],
    /// The layout's placements on `end`.
    requests: Range<usize>,
    /// The loop that starts at `end`.
    pub candidate: Option<Candidate>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PadSite {
    block: usize,
    /// How often a pad here would run; `None` if it never can.
    pub weight: Option<f32>,
}

/// Refills `stages` with those up to the last of `candidates`.
pub(super) fn divide(
    subject: Subject,
    layout: &Layout,
    candidates: &[Candidate],
    stages: &mut Vec<Stage>,
) {
    let is_adaptive = subject.rules.fitting() == Some(Fitting::Adaptive);
    // Under the JCC rule a longer branch would need another pad of its own.
    let stretches =
        subject.function.arch == Arch::X86_64 && !is_adaptive && !subject.rules.guards_branches();
    let last = candidates.last().map_or(0, |last| last.top);
    let mut candidates = candidates.iter().copied().peekable();
    let (mut stage, mut next_request) = (Stage::default(), 0);
    stages.clear();
    for (index, block) in subject.function.blocks.iter().enumerate().take(last + 1) {
        let candidate = candidates.next_if(|candidate| candidate.top == index);
        let is_between = subject.loops.is_between_inner_loops(index);
        let is_top =
            || subject.loops.around(index).is_some_and(|found| found.top as usize == index);
        // Bytes inside an inner loop would grow it.
        if (is_between || is_top())
            && let Some(site) = pad_site(subject, index)
            && (!is_adaptive || site.weight.is_none() || candidate.is_some())
            && stage.seam.is_none_or(|best| site.weight <= best.weight)
        {
            stage.seam = Some(site);
        }
        stage.advance += layout.shift_before(index);
        let first_request = next_request;
        while layout.placements.get(next_request).is_some_and(|it| it.block as usize == index) {
            next_request += 1;
        }
        if candidate.is_some() || next_request > first_request {
            stages.push(Stage {
                end: index,
                requests: first_request..next_request,
                candidate,
                ..stage
            });
            stage = Stage { first: index, ..Stage::default() };
        }
        let slot = layout.slots[index];
        stage.advance += slot.size;
        if let Some(branch) = block.branch.filter(|_| stretches && is_between && !slot.is_long) {
            stage.spare[usize::from(branch.sizes[1] == 6)] += 1;
        }
    }
}

/// A pad that runs goes only before a label, where a disassembler or an audit expects one.
fn pad_site(subject: Subject, block: usize) -> Option<PadSite> {
    let own = &subject.function.blocks[block];
    let runs = subject.function.is_fallen_into(block);
    let is_allowed = match block {
        // A section starts with its first function, as object writers and linkers expect.
        0 => matches!(subject.start, crate::Start::At(1..)),
        _ => own.seam == Seam::Leader && (own.is_target || !runs),
    };
    is_allowed.then(|| PadSite { block, weight: runs.then(|| subject.fall_in_weight(block)) })
}

impl Stage {
    /// Divides `bytes` between long `jmp`s, long `jcc`s and a pad. Dead bytes are best, and
    /// after them as many long branches as fit.
    pub fn split(&self, bytes: u32) -> ([u32; 2], u32) {
        let [jumps, conditionals] = self.spare;
        if self.seam.is_some_and(|seam| seam.weight.is_none()) {
            return ([0, 0], bytes);
        }
        // Four `jmp`s make up for three `jcc`s, so no more than three counts need trying.
        let most = conditionals.min(bytes / 4);
        let with = |long: u32| {
            let short = jumps.min((bytes - 4 * long) / 3);
            ([short, long], bytes - 4 * long - 3 * short)
        };
        (most.saturating_sub(2)..=most)
            .rev()
            .map(with)
            .min_by_key(|&(_, rest)| rest)
            .unwrap_or_default()
    }

    /// Adds `bytes`, which its means must allow.
    pub fn add(&self, bytes: u32, subject: Subject, layout: &mut Layout) {
        let (mut wanted, pad) = self.split(bytes);
        if let Some(seam) = self.seam.filter(|_| pad > 0) {
            layout.lead(seam.block, pad);
        }
        for index in (self.first..self.end).rev() {
            if wanted == [0, 0] {
                break;
            }
            let block = &subject.function.blocks[index];
            let is_between = subject.loops.is_between_inner_loops(index);
            if let Some(branch) =
                block.branch.filter(|_| is_between && !layout.slots[index].is_long)
                && let left @ 1.. = &mut wanted[usize::from(branch.sizes[1] == 6)]
            {
                *left -= 1;
                layout.stretch(index, block);
            }
        }
    }

    /// The start of block `end`, when the first free byte before it is at `address`.
    pub fn align(&self, layout: &Layout, address: u32) -> u32 {
        address + Layout::gap(&layout.placements[self.requests.clone()], address)
    }
}
