//! The one path from code to aligned code: lift, find loops, plan, relax, emit, check.

use crate::fit::{Fitter, Fitting, Subject};
use crate::function::{Function, Seam};
use crate::lift::Lifter;
use crate::loops::Loops;
use crate::plan::Plan;
use crate::relax::Layout;
use crate::{
    Aligned, BlockReport, Cause, Checker, Code, Detail, Error, FunctionReport, LoopDecision,
    LoopReport, Pad, Reason, Rules, Setting, Span, SpanKind,
};
use std::time::{Duration, Instant};
use tracing::debug_span;

/// The largest function that the pass takes.
pub const MAX_FUNCTION_BYTES: u32 = 32 << 20;
/// The largest that padding may make one function.
pub const MAX_OUTPUT_BYTES: u32 = 512 << 20;

/// What is known of where a function will start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The first free offset in its section is this. The pass chooses the gap.
    At(u64),
    /// The host will put it on any boundary that the pass names.
    Hidden,
}

/// Aligns functions. Reuse one to reuse its memory.
#[derive(Debug, Default)]
pub struct Aligner {
    lifter: Lifter,
    function: Function,
    loops: Loops,
    has_loops: bool,
    /// Whether the last lift cut branches out for the JCC rule.
    guards_branches: bool,
    fitter: Fitter,
    decisions: Vec<LoopDecision>,
    plan: Plan,
    layout: Layout,
    aligned: Aligned,
    checker: Checker,
    check_time: Duration,
}

impl Aligner {
    /// Aligns `code` by `rules` and, unless they turn it off, checks the result.
    pub fn align(&mut self, code: &Code, rules: &Rules, start: Start) -> Result<&Aligned, Error> {
        self.lift_guarding(code, rules.guards_branches())?;
        self.lay_out(code, rules, start)
    }

    /// The first half of [`align`](Self::align), which no policy affects.
    pub fn lift(&mut self, code: &Code) -> Result<(), Error> {
        self.lift_guarding(code, false)
    }

    fn lift_guarding(&mut self, code: &Code, guards_branches: bool) -> Result<(), Error> {
        if code.bytes.len() > MAX_FUNCTION_BYTES as usize {
            return Err(Error::TooLarge);
        }
        self.loops.clear();
        (self.has_loops, self.guards_branches) = (false, guards_branches);
        let _phase = debug_span!("lift").entered();
        self.lifter.lift(code, guards_branches, &mut self.function)?;
        tracing::debug!(bytes = code.bytes.len(), blocks = self.function.blocks.len(), "lifted");
        Ok(())
    }

    /// The second half of [`align`](Self::align), on the code last lifted. One lift serves
    /// any number of policies.
    pub fn lay_out(&mut self, code: &Code, rules: &Rules, start: Start) -> Result<&Aligned, Error> {
        if rules.arch() != code.arch {
            return Err(Error::WrongArch);
        }
        if rules.guards_branches() != self.guards_branches {
            self.lift_guarding(code, rules.guards_branches())?;
        }
        if rules.aligns_blocks() || !code.requests.is_empty() || code.shift > 0 {
            self.find_loops();
        }
        let Self { function, loops, plan, layout, fitter, aligned, checker, .. } = self;
        let subject = Subject { code, function, loops, rules, start };
        debug_span!("plan").in_scope(|| {
            plan.make(code, function, loops, rules)?;
            tracing::debug!(requests = plan.placements.len(), "planned");
            Ok::<_, Error>(())
        })?;
        debug_span!("relax").in_scope(|| layout.relax(subject, plan, fitter))?;
        fitter.decide(subject, layout, &mut self.decisions);
        if rules.is_strict()
            && let Some(Fitting::Lines(_)) = rules.fitting()
            && let Some(unfitted) = self.decisions.iter().find(|it| it.reason == Reason::NoRoom)
        {
            return Err(Error::NoRoom(unfitted.offset));
        }
        debug_span!("emit").in_scope(|| aligned.emit(code, function, plan, layout, rules))?;
        if rules.checks() {
            let began = Instant::now();
            let verdict = debug_span!("check").in_scope(|| checker.check(code, aligned, start));
            self.check_time += began.elapsed();
            verdict?;
        }
        Ok(aligned)
    }

    /// The last function aligned, and the checker, which can now judge moved metadata.
    pub fn last(&self) -> (&Aligned, &Checker) {
        (&self.aligned, &self.checker)
    }

    /// The time spent in the checker since the last call.
    pub fn take_check_time(&mut self) -> Duration {
        std::mem::take(&mut self.check_time)
    }

    /// Describes the last function aligned. Its name and address are the caller's to fill in.
    pub fn report(&mut self, detail: Detail) -> FunctionReport {
        let aligned = &self.aligned;
        let mut report = FunctionReport {
            size: aligned.bytes.len() as u32,
            gap: aligned.gap.len() as u32,
            gap_setting: aligned.gap_setting,
            alignment: aligned.alignment,
            ..FunctionReport::default()
        };
        if detail >= Detail::Pads {
            report.pads = aligned.pads.clone();
            let moved = |span: &Span| Span {
                range: aligned.offsets.start(span.range.start)..aligned.offsets.end(span.range.end),
                kind: span.kind,
            };
            report.data = aligned
                .spans
                .iter()
                .filter(|span| span.kind != SpanKind::Padding)
                .map(moved)
                .collect();
            self.find_loops();
            report.loops = self.report_loops();
            report.loop_decisions = self.decisions.clone();
        }
        if detail >= Detail::Blocks {
            report.blocks = self.report_blocks();
        }
        report
    }

    /// Describes the code last lifted as it stands, with the padding that it has.
    pub fn survey(&mut self, code: &Code, detail: Detail) -> FunctionReport {
        self.find_loops();
        self.layout.keep(&self.function);
        self.plan.classify(&self.function, &self.loops);
        let function = &self.function;
        let (padding, data): (Vec<_>, _) =
            function.spans.iter().cloned().partition(|span| span.kind == SpanKind::Padding);
        let describe = |Span { range, .. }| {
            let next = function.block_from(range.end);
            let cause = if next == function.blocks.len() {
                Cause::Function
            } else {
                self.plan.cause(function, next, Setting::Found)
            };
            Pad {
                offset: range.start,
                len: range.len() as u32,
                cause,
                setting: Setting::Found,
                executed: function.is_fallen_into(next),
            }
        };
        FunctionReport {
            size: code.len(),
            pads: padding.into_iter().map(describe).collect(),
            data,
            loops: self.report_loops(),
            blocks: if detail >= Detail::Blocks { self.report_blocks() } else { Vec::new() },
            ..FunctionReport::default()
        }
    }

    /// What `rules` ask of `code` as it stands, by source offset. Requests that depend on a size
    /// are judged by the size that the code has now.
    pub fn demands(
        &mut self,
        code: &Code,
        rules: &Rules,
    ) -> Result<Vec<(u32, crate::Request)>, Error> {
        self.lift_guarding(code, rules.guards_branches())?;
        self.find_loops();
        self.plan.make(code, &self.function, &self.loops, rules)?;
        self.layout.keep(&self.function);
        self.layout.size_requests(&self.function, &self.plan);
        let start = |block: u32| self.function.blocks[block as usize].start;
        Ok(self.layout.placements.iter().map(|it| (start(it.block), it.request)).collect())
    }

    /// Whether the binary code last lifted has blocks that nothing is seen to reach.
    pub fn has_orphans(&self) -> bool {
        self.function.orphans > 0
    }

    fn find_loops(&mut self) {
        if !std::mem::replace(&mut self.has_loops, true) {
            let _phase = debug_span!("loops").entered();
            self.loops.find(&self.function);
            tracing::debug!(loops = self.loops.all.len(), "found");
        }
    }

    fn report_loops(&self) -> Vec<LoopReport> {
        let slots = &self.layout.slots;
        let candidates =
            self.loops.all.iter().filter(|found| found.is_innermost && found.is_contiguous);
        let mut counted: Vec<_> = candidates
            .filter(|found| self.function.blocks[found.top as usize].seam != Seam::Glued)
            .map(|found| LoopReport {
                offset: slots[found.top as usize].start - slots[0].start,
                span: self.layout.span(found.blocks()),
                size: self.layout.size(found.blocks()),
                depth: found.depth,
            })
            .filter(|found| found.size <= LoopReport::MAX_SIZE)
            .collect();
        counted.sort_unstable_by_key(|found| found.offset);
        counted
    }

    fn report_blocks(&self) -> Vec<BlockReport> {
        let slots = &self.layout.slots;
        let offset = |block: usize| slots[block].start - slots[0].start;
        let mut blocks: Vec<_> = (self.function.blocks.iter().enumerate())
            .map(|(index, block)| BlockReport {
                offset: offset(index),
                len: if block.is_code() { slots[index].size } else { 0 },
                falls_through: block.falls_through,
                jumps_to: Vec::new(),
                loop_depth: self.loops.depth(index),
                is_loop_top: false,
            })
            .collect();
        self.loops.all.iter().for_each(|found| blocks[found.top as usize].is_loop_top = true);
        for edges in self.function.edges.chunk_by(|a, b| a.0 == b.0) {
            let block = &mut blocks[edges[0].0 as usize];
            // A block's fall-through edge is listed first.
            let jumps =
                edges.iter().skip(usize::from(block.falls_through && edges[0].1 == edges[0].0 + 1));
            block.jumps_to = jumps.map(|&(_, to)| offset(to as usize)).collect();
        }
        blocks.retain(|block| block.len > 0);
        blocks
    }
}
