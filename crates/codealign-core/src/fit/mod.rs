//! Moves loops, by pads and long branches that come before them.
//!
//! A request says where one piece must start. Fitting instead says what a loop's position
//! costs, and may spend bytes anywhere earlier to change it. The function is cut into *stages*,
//! each of which ends at a piece that has requests, or starts a loop or a hot run. Within a stage
//! every added byte moves its end alike, so only the stage's cheapest means matter. A planner
//! then picks how many bytes each stage adds: [`lines`] for `-ffit-loops` and the `fit` preset,
//! all stages together, and [`adaptive`] for RyuJIT's rule, one loop at a time.

mod adaptive;
mod adding;
mod cost;
mod crossings;
mod lines;
mod stage;

use crate::boundary::Boundary;
use crate::cfg::Joint;
use crate::error::Error;
use crate::ids::BlockId;
use crate::loops::Loops;
use crate::plan::{Plan, Subject};
use crate::policy::Fitting;
use crate::relax::Layout;
use crate::report::{LoopDecision, Reason};
use crate::sequence::{LoopSpan, LoopSpans};
use crate::weigh::Trust;
use crossings::Crossings;
use lines::Problem;
use stage::Stage;
use std::ops::Range;

/// The planners' working memory, reused from function to function.
#[derive(Debug, Default)]
pub(crate) struct Fitter {
    fitting: Option<Fitting>,
    /// For each loop, why it is not fitted as a whole, if it is not.
    exemptions: Vec<Option<Reason>>,
    /// The pieces of each loop that is fitted as a whole, by their tops.
    candidates: Vec<Range<usize>>,
    crossings: Crossings,
    stages: Vec<Stage>,
    lines: lines::Planner,
    /// The boundary that the first plan chose.
    boundary: Option<Boundary>,
    /// The tops of the candidates that did not fit before any plan.
    misfits: Vec<usize>,
}

impl Fitter {
    /// Adds to a relaxed layout the pads that fit its loops, and settles it again.
    pub fn fit(
        &mut self,
        subject: Subject,
        loops: &Loops,
        plan: &Plan,
        layout: &mut Layout,
    ) -> Result<(), Error> {
        self.place_loops(subject, loops, plan, layout)?;
        self.judge(subject, layout)
    }

    /// Logs what became of each loop, and under `--strict` refuses one that `-ffit-loops` left.
    fn judge(&self, Subject { spans, rules, .. }: Subject, layout: &Layout) -> Result<(), Error> {
        let insists = rules.is_strict() && matches!(rules.fitting(), Some(Fitting::Lines(_)));
        if insists || tracing::enabled!(tracing::Level::DEBUG) {
            for decision in self.decisions(spans, layout) {
                tracing::debug!(offset = decision.offset, bytes = decision.span, reason = %decision.reason, "loop");
                if insists && decision.reason == Reason::NoRoom {
                    return Err(Error::NoRoom(decision.offset));
                }
            }
        }
        Ok(())
    }

    fn place_loops(
        &mut self,
        subject: Subject,
        loops: &Loops,
        plan: &Plan,
        layout: &mut Layout,
    ) -> Result<(), Error> {
        self.fitting = subject.rules.fitting();
        self.exemptions.clear();
        let has_hot_paths =
            self.fitting == Some(Fitting::Flow) && subject.weights.trust == Trust::WithinProgram;
        let Some(fitting) = self.fitting else { return Ok(()) };
        if !has_hot_paths && subject.spans.is_empty() {
            return Ok(());
        }
        self.choose_candidates(subject, loops, fitting, layout);
        self.crossings.costs.clear();
        if fitting == Fitting::Flow {
            self.crossings.estimate(subject, loops);
        }
        stage::divide(subject, layout, &self.candidates, &self.crossings, &mut self.stages);
        if self.stages.is_empty() {
            return Ok(());
        }
        self.boundary = None;
        layout.settle(subject.sequence, plan, u8::MAX, |layout| self.plan(subject, fitting, layout))
    }

    fn choose_candidates(
        &mut self,
        subject: Subject,
        loops: &Loops,
        fitting: Fitting,
        layout: &Layout,
    ) {
        self.candidates.clear();
        for (region, span) in subject.spans.all() {
            let exemption = exemption(subject, fitting, loops.all[region].header, span, layout);
            self.candidates.extend(exemption.is_none().then(|| span.pieces()));
            self.exemptions.push(exemption);
        }
        self.candidates.sort_unstable_by_key(|body| body.start);
        self.misfits.clear();
        let misfits =
            self.candidates.iter().filter(|&body| may_cross(fitting.line(), layout, body.clone()));
        self.misfits.extend(misfits.map(|body| body.start));
    }

    /// Replaces the last plan with one for the layout's current sizes. Returns the boundary
    /// that the plan relies on.
    fn plan(&mut self, subject: Subject, fitting: Fitting, layout: &mut Layout) -> Boundary {
        let arch = subject.sequence.arch;
        let line = fitting.line();
        layout.unfit(subject.sequence);
        self.stages.iter_mut().for_each(|stage| stage.measure(subject, layout));
        let boundary = match fitting {
            Fitting::Adaptive => line,
            _ => {
                let problem = Problem {
                    subject,
                    layout,
                    stages: &self.stages,
                    crossings: &self.crossings,
                    line,
                };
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

    /// Why each loop of the function last fitted was or was not moved, in layout order.
    pub fn decisions(&self, spans: &LoopSpans, layout: &Layout) -> Vec<LoopDecision> {
        let Some(fitting) = self.fitting else { return Vec::new() };
        let outcome = |body: Range<usize>| {
            // Its own branches may have widened since it was chosen.
            if layout.size_within(body.clone(), fitting.max_size()).is_none() {
                not_whole(fitting, Reason::TooLarge)
            } else if !may_cross(fitting.line(), layout, body.clone()) {
                let was_misfit = self.misfits.binary_search(&body.start).is_ok();
                if was_misfit { Reason::Moved } else { Reason::Fits }
            } else if fitting == Fitting::Adaptive {
                Reason::NotWorthIt
            } else {
                Reason::NoRoom
            }
        };
        let decide = |((_, span), exemption): ((usize, &LoopSpan), &Option<Reason>)| LoopDecision {
            offset: layout.offset(span.top).0,
            span: layout.span(span.pieces()),
            reason: exemption.unwrap_or_else(|| outcome(span.pieces())),
        };
        let mut decisions: Vec<_> = spans.all().zip(&self.exemptions).map(decide).collect();
        decisions.sort_unstable_by_key(|it| (it.offset, std::cmp::Reverse(it.span)));
        decisions
    }
}

/// Whether a loop touches a needless line at any address that the layout's alignment allows.
fn may_cross(line: Boundary, layout: &Layout, body: Range<usize>) -> bool {
    let known = if layout.is_hidden { layout.alignment.min(line) } else { line }.bytes();
    // The last of those addresses in the line is the worst.
    let latest = line.bytes() - known + layout.slots[body.start].start % known;
    cost::needless_lines(line, latest, layout.span(body.clone()), layout.size(body)) > 0
}

/// Why a loop is not fitted as a whole, if it is not.
fn exemption(
    subject: Subject,
    fitting: Fitting,
    header: BlockId,
    span: &LoopSpan,
    layout: &Layout,
) -> Option<Reason> {
    let Subject { cfg, sequence, weights, .. } = subject;
    // A flag reaches every loop that the host has not given a weight of 0.
    let may_pass_over = weights.trust == Trust::WithinFunction
        || !subject.rules.is_explicit(crate::request::Setting::Fit);
    let shape = match span {
        _ if sequence.pieces[span.top].joint == Joint::Glued => return Some(Reason::Whole),
        _ if may_pass_over && (weights.is_cold[header] || weights.is_dormant) => {
            return Some(Reason::Cold);
        }
        _ if weights.trust == Trust::WithinProgram && fitting == Fitting::Flow => Reason::Weighed,
        LoopSpan { is_innermost: false, .. } => Reason::Outer,
        LoopSpan { is_contiguous: false, .. } if fitting == Fitting::Adaptive => Reason::Scattered,
        _ if layout.size_within(span.pieces(), fitting.max_size()).is_none() => Reason::TooLarge,
        _ if fitting == Fitting::Adaptive
            && adaptive::has_call(&cfg.source, &sequence.pieces[span.pieces()]) =>
        {
            Reason::Calls
        }
        _ => return None,
    };
    Some(not_whole(fitting, shape))
}

/// The `fit` preset still places a loop that it does not fit as a whole.
fn not_whole(fitting: Fitting, reason: Reason) -> Reason {
    if fitting == Fitting::Flow { Reason::Weighed } else { reason }
}
