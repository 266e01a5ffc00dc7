//! Cuts a function into stages, and finds each stage's cheapest means of adding bytes.

use super::cost;
use super::crossings::Crossings;
use crate::arch::{LONG_BRANCH_GROWTH as GROWTH, Test};
use crate::cfg::Joint;
use crate::plan::Subject;
use crate::policy::Fitting;
use crate::relax::Layout;
use std::ops::Range;

/// The pieces from `first` up to `end`, and then the requests on `end`.
#[derive(Clone, Debug, Default)]
pub(super) struct Stage {
    first: usize,
    pub end: usize,
    /// The first of its pieces that lies after every loop fitted so far.
    clear_from: usize,
    /// The size of its pieces.
    pub advance: u32,
    /// The least often run place for a pad.
    pub site: Option<PadSite>,
    /// How many short `jmp`s and `jcc`s could be left long.
    pub spare: [u32; 2],
    /// The layout's requests on `end`.
    requests: Range<usize>,
    /// The pieces of the loop that starts at `end`, if it must fit.
    pub candidate: Option<Range<usize>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PadSite {
    position: usize,
    /// How often a pad here would run; `None` if it never can.
    pub weight: Option<f32>,
}

/// The means by which a stage adds some bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Split {
    /// How many `jmp`s and `jcc`s are left long.
    long_branches: [u32; 2],
    pub pad: u32,
}

/// Refills `stages` with those up to the last place that matters, not yet measured.
pub(super) fn divide(
    subject: Subject,
    layout: &Layout,
    candidates: &[Range<usize>],
    crossings: &Crossings,
    stages: &mut Vec<Stage>,
) {
    let is_adaptive = subject.rules.fitting() == Some(Fitting::Adaptive);
    let is_hot = |position: usize| {
        crossings.costs.get(position).is_some_and(|&it| it >= cost::WORTH_A_STAGE)
    };
    let last = candidates
        .last()
        .map(|last| last.start)
        .max((0..crossings.costs.len()).rfind(|&it| is_hot(it)));
    let mut candidates = candidates.iter().peekable();
    let mut stage = Stage::default();
    let mut next_request = 0;
    let mut whole_until = 0;
    let mut useful = 0;
    stages.clear();
    for position in last.into_iter().flat_map(|last| 0..=last) {
        let candidate = candidates.next_if(|body| body.start == position).cloned();
        // The first stage prices the entry's run, even where no pad can go before it.
        let mut starts_run = position == 0 && subject.weights.is_counted() && is_hot(0);
        if position >= whole_until
            && let Some(runs) = takes_pad(subject, layout, position)
        {
            let is_top = subject.spans.is_top(position);
            starts_run = is_hot(position) && (is_top || !runs);
            // Bytes inside an inner loop would grow it, so they go there only for its own sake.
            let is_allowed = is_top || starts_run || subject.spans.is_between_inner_loops(position);
            if is_allowed && (!is_adaptive || !runs || candidate.is_some()) {
                let weight = runs.then(|| fall_in_weight(subject, position));
                if stage.site.is_none_or(|best| weight <= best.weight) {
                    stage.site = Some(PadSite { position, weight });
                }
            }
        }
        let first_request = next_request;
        while layout
            .placed_requests
            .get(next_request)
            .is_some_and(|it| it.position as usize == position)
        {
            next_request += 1;
        }
        let matters = candidate.is_some() || starts_run;
        if matters || next_request > first_request {
            whole_until = whole_until.max(candidate.as_ref().map_or(0, |body| body.end));
            stages.push(Stage {
                end: position,
                requests: first_request..next_request,
                candidate,
                ..stage
            });
            stage = Stage {
                first: position,
                clear_from: whole_until.max(position),
                ..Stage::default()
            };
            useful = if matters { stages.len() } else { useful };
        }
    }
    stages.truncate(useful);
}

/// Whether a pad before `position` would run, if one may go there. One that runs goes only before
/// a label, where a disassembler or an audit expects it.
fn takes_pad(Subject { sequence, .. }: Subject, layout: &Layout, position: usize) -> Option<bool> {
    let own = &sequence.pieces[position];
    let runs = sequence.is_fallen_into(position);
    let is_allowed = match position {
        // A section starts with its first function, as object writers and linkers expect.
        0 => layout.has_gap,
        _ => own.joint == Joint::Leader && (own.is_target || !runs),
    };
    is_allowed.then_some(runs)
}

/// How often control falls into a piece: by the counts, or else by loop depth.
fn fall_in_weight(Subject { sequence, spans, weights, .. }: Subject, position: usize) -> f32 {
    if weights.is_counted() {
        cost::weight_of_count(sequence.pieces[position - 1].traffic.falls, weights)
    } else {
        cost::weight_at_depth(spans.depth_before(position))
    }
}

impl Stage {
    /// Takes its size and spare branches from the layout as it is now.
    pub fn measure(&mut self, subject: Subject, layout: &Layout) {
        self.advance =
            layout.size(self.first..self.end) + layout.spacer_among(self.first + 1..self.end + 1);
        self.spare = [0, 0];
        if !self.is_free() {
            for (_, kind) in spare_branches(subject, layout, self.clear_from..self.end) {
                self.spare[kind] += 1;
            }
        }
    }

    /// Whether it has a place for bytes that never run.
    pub fn is_free(&self) -> bool {
        self.site.is_some_and(|site| site.weight.is_none())
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Divides `bytes` between long `jmp`s, long `jcc`s and a pad, leaving the pad the least.
    #[inline]
    pub fn split(&self, bytes: u32) -> Split {
        let [jumps, conditionals] = self.spare;
        if self.spare == [0, 0] {
            return Split { long_branches: [0, 0], pad: bytes };
        }
        let with = |long: u32| {
            let rest = bytes - GROWTH[1] * long;
            let short = jumps.min(rest / GROWTH[0]);
            Split { long_branches: [short, long], pad: rest - GROWTH[0] * short }
        };
        // Four `jmp`s make up for three `jcc`s, so no more than three counts need trying.
        let most = conditionals.min(bytes / GROWTH[1]);
        let splits = [0, 1, 2].map(|fewer| with(most.saturating_sub(fewer)));
        splits.into_iter().min_by_key(|split| split.pad).unwrap_or_default()
    }

    /// Adds `bytes`, which its means must allow.
    pub fn add(&self, bytes: u32, subject: Subject, layout: &mut Layout) {
        let Split { long_branches: mut wanted, pad } = self.split(bytes);
        if pad > 0
            && let Some(site) = self.site
        {
            layout.lead(site.position, pad);
        }
        let mut end = self.end;
        while wanted != [0, 0] {
            let last = spare_branches(subject, layout, self.clear_from..end)
                .rfind(|&(_, kind)| wanted[kind] > 0);
            let (position, kind) = last.expect("the spare branches were counted");
            layout.stretch(position, &subject.sequence.pieces[position]);
            wanted[kind] -= 1;
            end = position;
        }
    }

    /// The start of piece `end`, when the first free byte before it is at `address`.
    #[inline]
    pub fn align(&self, layout: &Layout, address: u32) -> u32 {
        address + Layout::padding_at(&layout.placed_requests[self.requests.clone()], address)
    }
}

/// The pieces whose short branch could be left long, each with 0 for a `jmp` or 1 for a `jcc`.
fn spare_branches(
    Subject { sequence, spans, rules, .. }: Subject,
    layout: &Layout,
    pieces: Range<usize>,
) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    // Under the JCC rule a longer branch would need another pad of its own.
    let stretches = sequence.arch.has_short_branches()
        && rules.fitting() != Some(Fitting::Adaptive)
        && rules.guards().is_empty();
    (if stretches { pieces } else { 0..0 }).filter_map(move |position| {
        let branch = sequence.pieces[position].branch?;
        let is_spare = layout.slots[position].form == 0 && spans.is_between_inner_loops(position);
        is_spare.then_some((position, usize::from(branch.test != Test::ALWAYS)))
    })
}
