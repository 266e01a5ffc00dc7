//! Moves loops, by pads and long branches that come before them.
//!
//! A request says where one block must start. Fitting instead says what a loop's position
//! costs, and may spend bytes anywhere earlier to change it. The function is cut into
//! *stages*, each of which ends at a block that has requests, or starts a loop or a hot run. Within a stage
//! every added byte moves its end alike, so only the stage's cheapest means matter. A planner
//! then picks how many bytes each stage adds: [`lines`] for `-ffit-loops` and the `fit` preset, all stages
//! together, and [`adaptive`] for RyuJIT's rule, one loop at a time.

mod adaptive;
mod cost;
mod flow;
mod lines;
mod stage;

use crate::function::{Function, Seam};
use crate::loops::{Loop, Loops};
use crate::relax::Layout;
use crate::{Boundary, CACHE_LINE, Code, LoopDecision, LoopReport, Reason, Rules, Start};
use flow::Flow;
use lines::Problem;
use stage::Stage;
use std::ops::Range;

/// How loops are placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fitting {
    /// Each counted loop on no more lines than its size needs.
    Lines(Boundary),
    /// The same for loops of at most one line; elsewhere, crossings are avoided where that pays.
    Flow,
    /// By .NET's adaptive rule.
    Adaptive,
}

impl Fitting {
    pub fn line(self) -> Boundary {
        match self {
            Self::Lines(line) => line,
            Self::Flow => Boundary::covering(CACHE_LINE),
            Self::Adaptive => adaptive::BOUNDARY,
        }
    }

    /// The size of the largest loop that is fitted as a whole.
    pub fn max_size(self) -> u32 {
        match self {
            Self::Lines(_) => LoopReport::MAX_SIZE,
            Self::Flow => CACHE_LINE,
            Self::Adaptive => adaptive::MAX_SIZE,
        }
    }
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

/// The planners' working memory, reused from function to function.
#[derive(Debug, Default)]
pub(crate) struct Fitter {
    /// The blocks of each loop that is fitted as a whole, in layout order.
    candidates: Vec<Range<usize>>,
    flow: Flow,
    stages: Vec<Stage>,
    lines: lines::Planner,
    /// The boundary that the first plan chose.
    boundary: Option<Boundary>,
    /// The tops of the candidates that did not fit before any plan.
    misfits: Vec<usize>,
}

impl Fitter {
    /// Divides the function into stages; returns whether it has anything to fit.
    pub fn begin(&mut self, subject: Subject, layout: &Layout) -> bool {
        let Some(fitting) = subject.rules.fitting().filter(|_| !subject.loops.all.is_empty())
        else {
            return false;
        };
        self.boundary = None;
        self.candidates.clear();
        let eligible = subject
            .loops
            .all
            .iter()
            .filter(|found| subject.excuse(fitting, found, layout).is_none());
        self.candidates.extend(eligible.map(Loop::blocks));
        self.candidates.sort_unstable_by_key(|body| body.start);
        self.misfits.clear();
        self.misfits.extend(
            self.candidates
                .iter()
                .filter(|&body| may_cross(fitting.line(), subject.start, layout, body.clone()))
                .map(|body| body.start),
        );
        self.flow.costs.clear();
        if fitting == Fitting::Flow {
            self.flow.estimate(subject);
        }
        stage::divide(subject, layout, &self.candidates, &self.flow, &mut self.stages);
        !self.stages.is_empty()
    }

    /// Replaces the last plan with one for the layout's current sizes. Returns the boundary
    /// that the plan relies on.
    pub fn plan(&mut self, subject: Subject, layout: &mut Layout) -> Boundary {
        let fitting = subject.rules.fitting().expect("there are stages only under fitting");
        let (arch, line) = (subject.function.arch, fitting.line());
        layout.unfit(subject.function);
        self.stages.iter_mut().for_each(|stage| stage.measure(subject, layout));
        let boundary = match fitting {
            Fitting::Adaptive => line,
            _ => {
                let problem =
                    Problem { subject, layout, stages: &self.stages, flow: &self.flow, line };
                *self.boundary.insert(self.lines.solve(problem, self.boundary))
            }
        };
        let mut address = layout.base;
        for (index, stage) in self.stages.iter().enumerate() {
            address += stage.advance;
            let bytes = match fitting {
                Fitting::Adaptive => adaptive::choose(arch, layout, stage, address),
                _ => self.lines.choose(line, arch.instruction_boundary(), index, address),
            };
            stage.add(bytes, subject, layout);
            address = stage.align(layout, address + bytes);
        }
        boundary
    }

    /// Refills `decisions` with why each loop was or was not moved, in layout order.
    pub fn decide(&self, subject: Subject, layout: &Layout, decisions: &mut Vec<LoopDecision>) {
        decisions.clear();
        let Some(fitting) = subject.rules.fitting() else { return };
        let decide = |found: &Loop| LoopDecision {
            offset: layout.slots[found.top as usize].start - layout.slots[0].start,
            span: layout.span(found.blocks()),
            reason: subject
                .excuse(fitting, found, layout)
                .unwrap_or_else(|| self.outcome(fitting, subject.start, layout, found.blocks())),
        };
        decisions.extend(subject.loops.all.iter().map(decide));
        decisions.sort_unstable_by_key(|it| (it.offset, std::cmp::Reverse(it.span)));
        for LoopDecision { offset, span, reason } in decisions {
            tracing::debug!(offset, bytes = span, %reason, "loop");
        }
    }

    fn outcome(
        &self,
        fitting: Fitting,
        start: Start,
        layout: &Layout,
        body: Range<usize>,
    ) -> Reason {
        match may_cross(fitting.line(), start, layout, body.clone()) {
            true if fitting == Fitting::Adaptive => Reason::NotWorthIt,
            true => Reason::NoRoom,
            false if self.misfits.binary_search(&body.start).is_ok() => Reason::Moved,
            false => Reason::Fits,
        }
    }
}

/// Whether a loop touches a needless line at any address that the layout's alignment allows.
fn may_cross(line: Boundary, start: Start, layout: &Layout, body: Range<usize>) -> bool {
    let known = if let Start::At(_) = start { line } else { layout.alignment.min(line) }.bytes();
    // The last of those addresses in the line is the worst.
    let latest = line.bytes() - known + layout.slots[body.start].start % known;
    cost::needless_lines(line, latest, layout.span(body.clone()), layout.size(body)) > 0
}

impl Subject<'_> {
    /// Why a loop is not fitted as a whole, if it is not.
    fn excuse(&self, fitting: Fitting, found: &Loop, layout: &Layout) -> Option<Reason> {
        let (top, bottom) = (
            &self.function.blocks[found.top as usize],
            &self.function.blocks[found.bottom as usize],
        );
        let shape = match found {
            _ if top.seam == Seam::Glued => return Some(Reason::Whole),
            _ if self.counted(found.header as usize) == Some(0.0) => return Some(Reason::Cold),
            Loop { is_innermost: false, .. } => Reason::Outer,
            Loop { is_contiguous: false, .. } => Reason::Scattered,
            _ if layout.size(found.blocks()) > fitting.max_size() => Reason::TooLarge,
            _ if fitting == Fitting::Adaptive
                && adaptive::has_call(self.code, top.start..bottom.end) =>
            {
                Reason::Calls
            }
            _ => return None,
        };
        Some(if fitting == Fitting::Flow { Reason::Weighed } else { shape })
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
