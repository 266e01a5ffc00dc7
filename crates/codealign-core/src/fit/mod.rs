//! Moves loops, by pads and long branches that come before them.
//!
//! A request says where one block must start. Fitting instead says what a loop's position
//! costs, and may spend bytes anywhere earlier to change it. The function is cut into
//! *stages*, each of which ends at a block that has requests or starts a loop. Within a stage
//! every added byte moves its end alike, so only the stage's cheapest means matter. A planner
//! then picks how many bytes each stage adds: [`lines`] for `-ffit-loops`, all stages
//! together, and [`adaptive`] for RyuJIT's rule, one loop at a time.

mod adaptive;
mod cost;
mod lines;
mod stage;

use crate::function::{Function, Seam};
use crate::loops::{Loop, Loops};
use crate::relax::Layout;
use crate::{Boundary, Code, LoopDecision, LoopReport, Reason, Rules, Start};
use stage::Stage;

/// How loops are placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fitting {
    /// On no more lines than their size needs.
    Lines {
        line: Boundary,
        /// Loops up to this size are fitted at any cost; larger ones where it pays.
        insists_up_to: u32,
    },
    /// By .NET's adaptive rule.
    Adaptive,
}

/// What the planners read of a function.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub code: &'a Code,
    pub function: &'a Function,
    pub loops: &'a Loops,
    pub rules: &'a Rules,
    pub start: Start,
}

/// A loop that may be moved.
#[derive(Clone, Copy, Debug)]
struct Candidate {
    top: usize,
    bottom: usize,
    /// Its iterations for each call of the function.
    weight: f32,
}

/// The planners' working memory, reused from function to function.
#[derive(Debug, Default)]
pub(crate) struct Fitter {
    /// In layout order. They do not overlap.
    candidates: Vec<Candidate>,
    stages: Vec<Stage>,
    lines: lines::Planner,
    /// The tops of the loops that the last plan added bytes for.
    moved: Vec<usize>,
}

impl Fitter {
    /// Finds the loops to fit; returns whether there are any.
    pub fn begin(&mut self, subject: Subject, layout: &Layout) -> bool {
        self.candidates.clear();
        self.moved.clear();
        if subject.rules.fitting().is_some() {
            let eligible = |found: &&Loop| subject.excuse(found, layout).is_none();
            self.candidates.extend(subject.loops.all.iter().filter(eligible).map(|found| {
                Candidate {
                    top: found.top as usize,
                    bottom: found.bottom as usize,
                    weight: subject.weight(found.header as usize),
                }
            }));
            self.candidates.sort_unstable_by_key(|candidate| candidate.top);
        }
        !self.candidates.is_empty()
    }

    /// Replaces the last plan with one for the layout's current sizes. Returns the boundary
    /// that the plan relies on.
    pub fn plan(&mut self, subject: Subject, layout: &mut Layout) -> Boundary {
        layout.unfit(subject.function);
        self.moved.clear();
        stage::divide(subject, layout, &self.candidates, &mut self.stages);
        let boundary = match subject.rules.fitting() {
            Some(Fitting::Lines { line, insists_up_to }) => {
                self.lines.solve(subject, layout, &self.stages, line, insists_up_to)
            }
            _ => adaptive::BOUNDARY,
        };
        let (mut address, mut has_added) = (layout.base, false);
        for (index, stage) in self.stages.iter().enumerate() {
            address += stage.advance;
            let bytes = match subject.rules.fitting() {
                Some(Fitting::Lines { .. }) => self.lines.choose(index, address),
                _ => adaptive::choose(subject.function.arch, layout, stage, address),
            };
            stage.add(bytes, subject, layout);
            address = stage.align(layout, address + bytes);
            has_added |= bytes > 0;
            if stage.candidate.is_some() && std::mem::take(&mut has_added) {
                self.moved.push(stage.end);
            }
        }
        boundary
    }

    /// Refills `decisions` with why each loop was or was not moved, in layout order.
    pub fn decide(&self, subject: Subject, layout: &Layout, decisions: &mut Vec<LoopDecision>) {
        decisions.clear();
        let Some(fitting) = subject.rules.fitting() else { return };
        let decide = |found: &Loop| {
            let (top, bottom) = (found.top as usize, found.bottom as usize);
            LoopDecision {
                offset: layout.slots[top].start - layout.slots[0].start,
                span: layout.span(top, bottom),
                reason: subject
                    .excuse(found, layout)
                    .unwrap_or_else(|| self.outcome(fitting, layout, top, bottom)),
            }
        };
        decisions.extend(subject.loops.all.iter().map(decide));
        decisions.sort_unstable_by_key(|it| (it.offset, std::cmp::Reverse(it.span)));
        for LoopDecision { offset, span, reason } in decisions {
            tracing::debug!(offset, bytes = span, %reason, "loop");
        }
    }

    fn outcome(&self, fitting: Fitting, layout: &Layout, top: usize, bottom: usize) -> Reason {
        let (line, insists_up_to) = match fitting {
            Fitting::Lines { line, insists_up_to } => (line, insists_up_to),
            Fitting::Adaptive => (adaptive::BOUNDARY, 0),
        };
        let (span, size) = (layout.span(top, bottom), layout.size(top, bottom));
        let known = layout.alignment.min(line).bytes();
        let mut starts = (layout.slots[top].start % known..line.bytes()).step_by(known as usize);
        match starts.any(|start| cost::needless_lines(line, start, span, size) > 0) {
            true if size <= insists_up_to => Reason::NoRoom,
            true => Reason::NotWorthIt,
            false if self.moved.binary_search(&top).is_ok() => Reason::Moved,
            false => Reason::Fits,
        }
    }
}

impl Subject<'_> {
    /// Why a loop is left where it falls, if it is.
    fn excuse(&self, found: &Loop, layout: &Layout) -> Option<Reason> {
        let (top, bottom) = (found.top as usize, found.bottom as usize);
        let is_adaptive = self.rules.fitting() == Some(Fitting::Adaptive);
        let most = if is_adaptive { adaptive::MAX_SIZE } else { LoopReport::MAX_SIZE };
        let source = self.function.blocks[top].start..self.function.blocks[bottom].end;
        Some(match found {
            Loop { is_innermost: false, .. } => Reason::Outer,
            Loop { is_contiguous: false, .. } => Reason::Scattered,
            _ if self.function.blocks[top].seam == Seam::Glued => Reason::Whole,
            _ if self.weight(found.header as usize) == 0.0 => Reason::Cold,
            _ if layout.size(top, bottom) > most => Reason::TooLarge,
            _ if is_adaptive && adaptive::has_call(self.code, source) => Reason::Calls,
            _ => return None,
        })
    }

    /// How often a block runs for each call: by the host's counts, or else by loop depth.
    fn weight(&self, block: usize) -> f32 {
        self.counted(block).unwrap_or_else(|| cost::weight_at_depth(self.loops.depth(block)))
    }

    /// How often control falls into a block.
    fn fall_in_weight(&self, block: usize) -> f32 {
        if !self.function.is_fallen_into(block) {
            return 0.0;
        }
        let counts = self.counted(block - 1).zip(self.counted(block));
        counts.map_or_else(
            || cost::weight_at_depth(self.loops.depth_before(block)),
            |(before, own)| before.min(own),
        )
    }

    fn counted(&self, block: usize) -> Option<f32> {
        let weights = &self.code.weights;
        let start = self.function.blocks[block].start;
        let &(_, count) = weights[..weights.partition_point(|&(at, _)| at <= start)].last()?;
        let calls = weights.first().filter(|(at, _)| *at == 0).map_or(1, |&(_, calls)| calls);
        Some((count as f32 / calls.max(1) as f32).min(cost::MAX_WEIGHT))
    }
}
