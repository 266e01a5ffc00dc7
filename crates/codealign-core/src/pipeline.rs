//! The one path from a machine CFG to aligned code. Each phase reads only those before it.

use crate::fit::Fitter;
use crate::loops::Loops;
use crate::order::{self, Order};
use crate::plan::{self, Plan, Subject};
use crate::policy::{Fitting, Guards, Ordering};
use crate::profile::Shape;
use crate::relax::Layout;
use crate::sequence::{Counting, LoopSpans, Parts, Sequence};
use crate::target::CounterAt;
use crate::weigh::{Basis, Weights};
use crate::{
    Aligned, Cfg, Checker, Error, FunctionKey, Mobility, Opening, Reason, Request, Rules, Setting,
    Spacer, Start,
};
use std::time::{Duration, Instant};
use tracing::debug_span;

/// With a profile, code is worth a few bytes of padding if it has this share of all the counts.
const UNIT_SHARE: f64 = 1e-5;

/// Chooses where some extra bytes go, if anywhere.
pub type Spacing<'a> = &'a dyn Fn(&[Opening]) -> Option<Spacer>;

/// What a host may add for one function.
#[derive(Clone, Copy, Default)]
pub struct Extras<'a> {
    /// Its symbol, which `--for` matches.
    pub name: &'a str,
    /// What a profile calls it, to tell it from others of its shape. With none it is out of the
    /// reach of profiles and counters, as a host's own glue should be.
    pub profile_name: Option<&'a str>,
    /// Whether the host's order follows hints of its own, which a guess must not undo.
    pub is_hinted: bool,
    /// Where it starts if the profile says that it never ran, for a host that sets those apart.
    pub cold_start: Option<Start>,
    /// If the rules make it count, this is given its key, and says where its first counter is.
    pub counters: Option<&'a dyn Fn(FunctionKey) -> CounterAt>,
    /// Asks for some bytes at a place of the host's choosing in the final order.
    pub spacing: Option<Spacing<'a>>,
}

/// Aligns functions. Reuse one to reuse its memory.
#[derive(Debug, Default)]
pub struct Aligner {
    pub(crate) loops: Loops,
    has_loops: bool,
    shape: Shape,
    /// The function's index in the profile, if that has it.
    pub(crate) matched: Option<usize>,
    pub(crate) weights: Weights,
    order: Order,
    pub(crate) sequence: Sequence,
    pub(crate) spans: LoopSpans,
    plan: Plan,
    pub(crate) layout: Layout,
    pub(crate) fitter: Fitter,
    pub(crate) aligned: Aligned,
    checker: Checker,
    check_time: Duration,
}

impl Aligner {
    /// Aligns `cfg` by `rules` and, unless they turn it off, checks the result.
    pub fn align(&mut self, cfg: &Cfg, rules: &Rules, start: Start) -> Result<&Aligned, Error> {
        self.align_with(cfg, rules, start, Extras { profile_name: Some("#"), ..Extras::default() })
    }

    /// The same, with `extras`.
    pub fn align_with(
        &mut self,
        cfg: &Cfg,
        rules: &Rules,
        start: Start,
        extras: Extras,
    ) -> Result<&Aligned, Error> {
        if rules.arch() != cfg.source.arch {
            return Err(Error::WrongArch);
        }
        let rules = &*rules.for_function(extras.name);
        self.forget();
        let first_counter = self.match_profile(cfg, rules, extras)?;
        let start = extras.cold_start.filter(|_| self.never_ran()).unwrap_or(start);
        let ordering =
            rules.ordering().filter(|_| first_counter.is_none() && may_reorder(cfg, rules));
        if ordering.is_some()
            || rules.aligns_blocks()
            || !cfg.source.requests.is_empty()
            || extras.spacing.is_some()
        {
            debug_span!("loops").in_scope(|| self.find_loops(cfg));
        }
        let ordering = ordering.filter(|&it| match it {
            Ordering::Shuffled(_) => true,
            _ if extras.is_hinted && self.matched.is_none() => false,
            _ if self.matched.is_some() && order::has_hot_two_way_dispatch(cfg, &self.weights) => {
                false
            }
            Ordering::AroundLoops => !self.loops.all.is_empty(),
            Ordering::Everywhere => true,
        });
        if self.matched.is_none()
            && (ordering.is_some() || (rules.fitting().is_some() && !self.loops.all.is_empty()))
        {
            self.weights.estimate(cfg, &self.loops);
        }
        match self.lay_out(cfg, rules, start, extras, ordering, first_counter) {
            // What reached in the host's order may not reach in ours.
            Err(Error::OutOfReach(_)) if ordering.is_some() => {
                self.lay_out(cfg, rules, start, extras, None, None)
            }
            laid_out => laid_out,
        }?;
        if rules.checks() {
            let began = Instant::now();
            let verdict = debug_span!("check")
                .in_scope(|| self.checker.check(&cfg.source, rules, &self.aligned, start));
            self.check_time += began.elapsed();
            verdict?;
        }
        Ok(&self.aligned)
    }

    fn lay_out(
        &mut self,
        cfg: &Cfg,
        rules: &Rules,
        start: Start,
        extras: Extras,
        ordering: Option<Ordering>,
        first_counter: Option<CounterAt>,
    ) -> Result<(), Error> {
        let Self {
            loops,
            shape,
            weights,
            order,
            sequence,
            spans,
            plan,
            layout,
            fitter,
            aligned,
            ..
        } = self;
        match ordering {
            Some(ordering) => {
                debug_span!("order").in_scope(|| order.choose(cfg, loops, weights, ordering))
            }
            None => order.keep(cfg),
        }
        let counting = first_counter.map(|first_counter| Counting { shape, first_counter });
        sequence.make(Parts { cfg, order, weights, guards: rules.guards(), counting });
        spans.find(sequence, loops);
        let subject = Subject { cfg, sequence, spans, weights, rules };
        let spacer = extras.spacing.and_then(|choose| choose(&plan::openings(sequence, spans)));
        debug_span!("plan").in_scope(|| plan.make(subject, spacer.unwrap_or_default()))?;
        debug_span!("relax")
            .in_scope(|| layout.relax(sequence, plan, rules.branch_sizes(), start))?;
        debug_span!("fit").in_scope(|| fitter.fit(subject, loops, plan, layout))?;
        judge_fitting(fitter, subject, layout)?;
        debug_span!("emit").in_scope(|| aligned.emit(subject, layout))
    }

    /// The last function aligned, and the checker, which can now judge moved metadata.
    pub fn last(&self) -> (&Aligned, &Checker) {
        (&self.aligned, &self.checker)
    }

    /// Whether the profile says that the last function aligned was never called.
    pub fn never_ran(&self) -> bool {
        self.matched.is_some() && self.weights.calls == 0.0
    }

    /// The time spent in the checker since the last call.
    pub fn take_check_time(&mut self) -> Duration {
        std::mem::take(&mut self.check_time)
    }

    /// What `rules` ask of `cfg` as it stands, by source offset. Requests that depend on a size
    /// are judged by the size that the code has now.
    pub fn demands(&mut self, cfg: &Cfg, rules: &Rules) -> Result<Vec<(u32, Request)>, Error> {
        self.take_as_it_is(cfg, rules.guards());
        let Self { sequence, spans, weights, plan, layout, .. } = self;
        plan.make(Subject { cfg, sequence, spans, weights, rules }, Spacer::default())?;
        layout.size_requests(plan);
        Ok(layout
            .placements
            .iter()
            .map(|it| (sequence.pieces[it.position as usize].start.0, it.request))
            .collect())
    }

    /// Runs the phases so that every piece stays where the source has it.
    pub(crate) fn take_as_it_is(&mut self, cfg: &Cfg, guards: Guards) {
        self.forget();
        self.find_loops(cfg);
        self.order.keep(cfg);
        self.sequence.make(Parts {
            cfg,
            order: &self.order,
            weights: &self.weights,
            guards,
            counting: None,
        });
        self.spans.find(&self.sequence, &self.loops);
        self.layout.keep(&self.sequence);
    }

    fn forget(&mut self) {
        self.loops.clear();
        (self.has_loops, self.matched, self.weights.basis) = (false, None, Basis::None);
    }

    /// Weighs the function by the profile, or if it is to count, finds its first counter.
    fn match_profile(
        &mut self,
        cfg: &Cfg,
        rules: &Rules,
        extras: Extras,
    ) -> Result<Option<CounterAt>, Error> {
        let (profile, counters) = (rules.profile(), extras.counters.filter(|_| rules.counts()));
        let is_wanted = !cfg.blocks.is_empty() && (profile.is_some() || counters.is_some());
        let Some(name) = extras.profile_name.filter(|_| is_wanted) else { return Ok(None) };
        self.shape.find(cfg);
        let key = FunctionKey {
            shape: self.shape.hash,
            name: name.to_owned(),
            counters: self.shape.counters.len(),
        };
        if let Some((profile, (index, counts))) =
            profile.and_then(|profile| Some((profile, profile.find(&key)?)))
        {
            self.shape.weigh(cfg, counts, &mut self.weights);
            (self.matched, self.weights.unit) =
                (Some(index), (profile.total() * UNIT_SHARE).max(1.0));
        }
        let can_count =
            cfg.source.probes_from.is_some() && cfg.source.arch.target().probing.is_some();
        counters
            .map(|place| if can_count { Ok(place(key)) } else { Err(Error::CannotCount) })
            .transpose()
    }

    fn find_loops(&mut self, cfg: &Cfg) {
        self.loops.find(cfg.blocks.len(), &cfg.edges);
        self.has_loops = true;
        tracing::debug!(loops = self.loops.all.len(), "found");
    }

    /// Finds the loops for a report, if no phase needed them.
    pub(crate) fn find_loops_late(&mut self) {
        if !std::mem::replace(&mut self.has_loops, true) {
            self.loops.find(self.sequence.block_count, &self.sequence.edges);
            self.spans.find(&self.sequence, &self.loops);
        }
    }
}

fn may_reorder(cfg: &Cfg, rules: &Rules) -> bool {
    let is_allowed = match cfg.source.mobility {
        Mobility::Fixed => false,
        Mobility::OnRequest => rules.is_explicit(Setting::Order),
        Mobility::Free => true,
    };
    let measures_a_part = |&(at, request): &(u32, Request)| {
        request.extent.end().is_some_and(|end| at > 0 || end < cfg.source.size())
    };
    is_allowed
        && cfg.blocks.len() > 1
        && !cfg.runs_off()
        && !cfg.source.requests.iter().any(measures_a_part)
}

/// Logs what became of each loop, and under `--strict` refuses one that `-ffit-loops` left.
fn judge_fitting(
    fitter: &Fitter,
    Subject { spans, rules, .. }: Subject,
    layout: &Layout,
) -> Result<(), Error> {
    let insists = rules.is_strict() && matches!(rules.fitting(), Some(Fitting::Lines(_)));
    if insists || tracing::enabled!(tracing::Level::DEBUG) {
        for decision in fitter.decisions(spans, layout) {
            tracing::debug!(offset = decision.offset, bytes = decision.span, reason = %decision.reason, "loop");
            if insists && decision.reason == Reason::NoRoom {
                return Err(Error::NoRoom(decision.offset));
            }
        }
    }
    Ok(())
}
