//! Cuts a function into stages, and finds each stage's cheapest means of adding bytes.

use super::flow::Flow;
use super::{Fitting, Subject, cost};
use crate::function::Seam;
use crate::relax::Layout;
use crate::{Arch, Start};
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
    /// The blocks of the loop that starts at `end`, if it must fit.
    pub candidate: Option<Range<usize>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PadSite {
    block: usize,
    /// How often a pad here would run; `None` if it never can.
    pub weight: Option<f32>,
}

/// Refills `stages` with those up to the last place that matters, not yet measured.
pub(super) fn divide(
    subject: Subject,
    layout: &Layout,
    candidates: &[Range<usize>],
    flow: &Flow,
    stages: &mut Vec<Stage>,
) {
    let is_adaptive = subject.rules.fitting() == Some(Fitting::Adaptive);
    let is_hot = |block: usize| flow.costs.get(block).is_some_and(|&it| it >= cost::WORTH_A_STAGE);
    let last = candidates
        .last()
        .map(|last| last.start)
        .max((0..flow.costs.len()).rfind(|&block| is_hot(block)));
    let mut candidates = candidates.iter().peekable();
    let (mut stage, mut next_request, mut whole_until, mut useful) = (Stage::default(), 0, 0, 0);
    stages.clear();
    for index in last.into_iter().flat_map(|last| 0..=last) {
        let candidate = candidates.next_if(|body| body.start == index).cloned();
        let mut starts_run = false;
        if index >= whole_until
            && let Some(runs) = takes_pad(subject, index)
        {
            let is_top =
                subject.loops.around(index).is_some_and(|found| found.top as usize == index);
            starts_run = is_hot(index) && (is_top || !runs);
            // Bytes inside an inner loop would grow it, so they go there only for its own sake.
            let is_allowed = is_top || starts_run || subject.loops.is_between_inner_loops(index);
            if is_allowed && (!is_adaptive || !runs || candidate.is_some()) {
                let weight = runs.then(|| subject.fall_in_weight(index));
                if stage.seam.is_none_or(|best| weight <= best.weight) {
                    stage.seam = Some(PadSite { block: index, weight });
                }
            }
        }
        let first_request = next_request;
        while layout.placements.get(next_request).is_some_and(|it| it.block as usize == index) {
            next_request += 1;
        }
        let matters = candidate.is_some() || starts_run;
        if matters || next_request > first_request {
            whole_until = candidate.as_ref().map_or(whole_until, |body| body.end);
            stages.push(Stage {
                end: index,
                requests: first_request..next_request,
                candidate,
                ..stage
            });
            stage = Stage { first: index, ..Stage::default() };
            useful = if matters { stages.len() } else { useful };
        }
    }
    stages.truncate(useful);
}

/// Whether a pad before `block` would run, if one may go there. One that runs goes only before
/// a label, where a disassembler or an audit expects it.
fn takes_pad(subject: Subject, block: usize) -> Option<bool> {
    let (own, runs) = (&subject.function.blocks[block], subject.function.is_fallen_into(block));
    let is_allowed = match block {
        // A section starts with its first function, as object writers and linkers expect.
        0 => matches!(subject.start, Start::At(1..)),
        _ => own.seam == Seam::Leader && (own.is_target || !runs),
    };
    is_allowed.then_some(runs)
}

impl Stage {
    /// Takes its size and spare branches from the layout as it is now.
    pub fn measure(&mut self, subject: Subject, layout: &Layout) {
        self.advance =
            layout.size(self.first..self.end) + layout.shift_among(self.first + 1..self.end + 1);
        self.spare = [0, 0];
        if !self.is_free() {
            for (_, kind) in spare_branches(subject, layout, self.first..self.end) {
                self.spare[kind] += 1;
            }
        }
    }

    /// Whether it has a place for bytes that never run.
    pub fn is_free(&self) -> bool {
        self.seam.is_some_and(|seam| seam.weight.is_none())
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Divides `bytes` between long `jmp`s, long `jcc`s and a pad, leaving the pad the least.
    #[inline]
    pub fn split(&self, bytes: u32) -> ([u32; 2], u32) {
        let [jumps, conditionals] = self.spare;
        if self.spare == [0, 0] {
            return ([0, 0], bytes);
        }
        let with = |long: u32| {
            let short = jumps.min((bytes - 4 * long) / 3);
            ([short, long], bytes - 4 * long - 3 * short)
        };
        // Four `jmp`s make up for three `jcc`s, so no more than three counts need trying.
        let most = conditionals.min(bytes / 4);
        let splits = [0, 1, 2].map(|fewer| with(most.saturating_sub(fewer)));
        splits.into_iter().min_by_key(|&(_, pad)| pad).unwrap_or_default()
    }

    /// Adds `bytes`, which its means must allow.
    pub fn add(&self, bytes: u32, subject: Subject, layout: &mut Layout) {
        let (mut wanted, pad) = self.split(bytes);
        if let Some(seam) = self.seam.filter(|_| pad > 0) {
            layout.lead(seam.block, pad);
        }
        let mut end = self.end;
        while wanted != [0, 0] {
            let last = spare_branches(subject, layout, self.first..end)
                .rfind(|&(_, kind)| wanted[kind] > 0);
            let (block, kind) = last.expect("the spare branches were counted");
            layout.stretch(block, &subject.function.blocks[block]);
            wanted[kind] -= 1;
            end = block;
        }
    }

    /// The start of block `end`, when the first free byte before it is at `address`.
    #[inline]
    pub fn align(&self, layout: &Layout, address: u32) -> u32 {
        address + Layout::gap(&layout.placements[self.requests.clone()], address)
    }
}

/// The blocks whose short branch could be left long, each with 0 for a `jmp` or 1 for a `jcc`.
fn spare_branches(
    subject: Subject,
    layout: &Layout,
    blocks: Range<usize>,
) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    // Under the JCC rule a longer branch would need another pad of its own.
    let stretches = subject.function.arch == Arch::X86_64
        && subject.rules.fitting() != Some(Fitting::Adaptive)
        && !subject.rules.guards_branches();
    (if stretches { blocks } else { 0..0 }).filter_map(move |block| {
        let branch = subject.function.blocks[block].branch?;
        let is_spare = !layout.slots[block].is_long && subject.loops.is_between_inner_loops(block);
        is_spare.then_some((block, usize::from(branch.sizes[1] == 6)))
    })
}
