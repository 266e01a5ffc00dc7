//! The one path from a machine CFG to aligned code. Each phase reads only those before it.

mod eliding;
mod sampling;
mod weighing;

use crate::arch::CounterAt;
use crate::cfg::Cfg;
use crate::check::Checker;
use crate::elide::Elider;
use crate::emit::Aligned;
use crate::error::Error;
use crate::fit::Fitter;
use crate::order::{self, Cases};
use crate::phases::{LaterPhases, Phases};
use crate::plan::{self, Opening, Spacer};
use crate::policy::{Ordering, Rules};
use crate::profile::{FunctionKey, Identity};
use crate::relax::Start;
use crate::sequence::Counting;
use crate::tally::Tally;
use crate::weigh::Weigher;
pub use sampling::SampledInstruction;
use tracing::debug_span;

/// Chooses where some extra bytes go, if anywhere.
pub type ChooseSpacer<'a> = &'a dyn Fn(&[Opening]) -> Option<Spacer>;

/// What a host may add for one function.
#[derive(Clone, Copy, Default)]
pub struct Extras<'a> {
    /// Its symbol, which `--for` matches.
    pub name: &'a str,
    /// What a profile knows it by. With none it is out of the reach of profiles and counters, as a
    /// host's own glue should be.
    pub identity: Option<Identity<'a>>,
    /// Where it starts if the profile says that it never ran, for a host that sets those apart.
    pub cold_start: Option<Start>,
    /// If the rules make it count, this is given its key, and says where its first counter is.
    pub counters: Option<&'a dyn Fn(FunctionKey<'static>) -> CounterAt>,
    /// Asks for some bytes at a place of the host's choosing in the final order.
    pub spacing: Option<ChooseSpacer<'a>>,
}

/// Aligns functions. Reuse one to reuse its memory.
#[derive(Debug, Default)]
pub struct Aligner {
    pub(crate) phases: Phases,
    weigher: Weigher,
    pub(crate) tally: Tally,
    cases: Cases,
    pub(crate) elider: Elider,
    /// Why the last function kept its moves, if the rules asked otherwise and its front end knows its frame.
    pub(crate) unelided: Option<String>,
    pub(crate) fitter: Fitter,
    pub(crate) aligned: Aligned,
    checker: Checker,
}

/// One function on its way through.
#[derive(Clone, Copy)]
struct Job<'a> {
    cfg: &'a Cfg,
    rules: &'a Rules,
    start: Start,
    extras: Extras<'a>,
}

impl Aligner {
    /// Aligns `cfg` by `rules` and, unless they turn it off, checks the result.
    pub fn align(&mut self, cfg: &Cfg, rules: &Rules, start: Start) -> Result<&Aligned, Error> {
        self.align_with(
            cfg,
            rules,
            start,
            Extras { identity: Some(Identity::default()), ..Extras::default() },
        )
    }

    /// The same, with `extras`.
    #[doc(hidden)]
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
        let job = Job { cfg, rules: &rules.for_function(extras.name), start, extras };
        let ordering = order::ordering_for(cfg, job.rules);
        self.unelided = None;
        match self.run_in_any_order(job, ordering) {
            // Its layout need not suffer for that.
            Err(error @ Error::Check(_)) if self.aligned.offsets.elision().is_some() => {
                tracing::warn!(function = extras.name, %error, "moves are kept");
                self.unelided = Some(error.to_string());
                self.run_in_any_order(job, ordering)
            }
            outcome => outcome,
        }?;
        Ok(&self.aligned)
    }

    fn run_in_any_order(&mut self, job: Job, ordering: Option<Ordering>) -> Result<(), Error> {
        match self.run_phases(job, ordering) {
            // What reached in the host's order may not reach in ours.
            Err(Error::OutOfReach(_)) if ordering.is_some() => self.run_phases(job, None),
            outcome => outcome,
        }
    }

    fn run_phases(&mut self, job: Job, ordering: Option<Ordering>) -> Result<(), Error> {
        let Job { cfg: hosts_cfg, rules, extras, .. } = job;
        self.aligned.offsets.replace_elision(None);
        self.phases.reset();
        self.weigher.reset();
        let first_counter = self.place_counters(job)?;
        self.read_profiles(job, ordering);
        let has_case_tests = first_counter.is_none() && self.test_cases(job, ordering);
        self.weigh(job, ordering, has_case_tests);
        let elision = self.elide_moves(job, ordering, has_case_tests);

        let Self { phases, weigher, tally, cases, elider, fitter, aligned, checker, .. } = self;
        let cfg = match (has_case_tests, &elision) {
            (true, _) => &cases.cfg,
            (false, Some(_)) => &elider.cfg,
            (false, None) => hosts_cfg,
        };
        let start = match extras.cold_start {
            Some(cold_start) if tally.never_ran() => cold_start,
            _ => job.start,
        };
        debug_span!("order").in_scope(|| phases.order.choose(cfg, &phases.weights, ordering));
        let counting = first_counter
            .map(|first_counter| Counting { shape: weigher.matcher.shape(), first_counter });
        phases.sequence(cfg, rules.guards(), counting);

        let LaterPhases { subject, loops, plan, layout } = phases.split(cfg, rules);
        let spacer = extras
            .spacing
            .and_then(|choose| choose(&plan::openings(subject.sequence, subject.spans)))
            .unwrap_or_default();
        debug_span!("plan").in_scope(|| plan.make(subject, spacer))?;
        debug_span!("relax")
            .in_scope(|| layout.relax(subject.sequence, plan, rules.branch_sizes(), start))?;
        debug_span!("fit").in_scope(|| fitter.fit(subject, loops, plan, layout))?;
        debug_span!("emit").in_scope(|| aligned.emit(subject, layout))?;
        tally.sum_up(cfg, phases, &aligned.bytes);
        if let Some(mut elision) = elision {
            elision.code = std::mem::take(&mut elider.cfg.source);
            aligned.offsets.replace_elision(Some(elision.into()));
        }
        if rules.checks() {
            debug_span!("check").in_scope(|| {
                checker.check_spaced(&hosts_cfg.source, rules, aligned, start, spacer.bytes)
            })?;
        }
        Ok(())
    }

    /// The last function aligned, and the checker, which can now judge moved metadata.
    #[doc(hidden)]
    pub fn last(&self) -> (&Aligned, &Checker) {
        (&self.aligned, &self.checker)
    }

    /// The time spent in the checker since the last call.
    #[doc(hidden)]
    pub fn take_check_time(&mut self) -> std::time::Duration {
        self.checker.take_time()
    }

    /// Whether the profile says that the last function aligned was never called.
    #[doc(hidden)]
    pub fn never_ran(&self) -> bool {
        self.tally.never_ran()
    }
}
