//! The steps that settle which blocks a function has, and how often each runs.

use super::{Aligner, Job};
use crate::arch::CounterAt;
use crate::error::Error;
use crate::policy::Ordering;
use crate::weigh::Trust;

impl Job<'_> {
    fn needs_loops(self, ordering: Option<Ordering>) -> bool {
        ordering.is_some()
            || self.may_elide()
            || self.extras.spacing.is_some()
            || self.rules.needs_loops(self.cfg.source.requests.len())
    }
}

impl Aligner {
    /// Asks the host where the function's first counter is, if it is to count.
    pub(super) fn place_counters(&mut self, job: Job) -> Result<Option<CounterAt>, Error> {
        let Job { cfg, rules, extras, .. } = job;
        if !rules.counts() || cfg.blocks.is_empty() {
            return Ok(None);
        }
        let (Some(place), Some(identity)) = (extras.counters, extras.identity) else {
            return Ok(None);
        };
        if cfg.source.probes_from.is_none() || cfg.source.arch.target().probing.is_none() {
            return Err(Error::CannotCount);
        }
        Ok(Some(place(self.weigher.matcher.key(cfg, identity))))
    }

    /// Takes the function's counts from the profile that guides the layout, and the one that judges it.
    pub(super) fn read_profiles(&mut self, job: Job, ordering: Option<Ordering>) {
        let Job { cfg, rules, extras, .. } = job;
        let Self { phases, weigher, tally, .. } = self;
        if job.needs_loops(ordering) && rules.profile().or(rules.judging_profile()).is_some() {
            phases.find_loops(cfg);
        }
        tally.count(weigher, cfg, &phases.loops, rules, extras.identity, &mut phases.weights);
        phases.weights.is_dormant = tally.never_ran();
    }

    /// Adds tests of the cases of jump tables. Returns whether it did, in which case the later phases work on a new CFG.
    pub(super) fn test_cases(&mut self, Job { cfg, .. }: Job, ordering: Option<Ordering>) -> bool {
        let Self { phases, weigher, tally, cases, .. } = self;
        let has_tests =
            ordering.is_some_and(Ordering::tests_cases) && cases.choose(cfg, &phases.weights);
        if has_tests {
            cases.divide_weights(cfg, &mut phases.weights);
            tally.divide_weights(cases, cfg);
            phases.forget_loops();
            weigher.reset();
        }
        has_tests
    }

    /// Finds the loops, and estimates weights if a later phase needs them and no profile gave any.
    pub(super) fn weigh(&mut self, job: Job, ordering: Option<Ordering>, has_case_tests: bool) {
        let Self { phases, weigher, tally, cases, .. } = self;
        let cfg = if has_case_tests { &cases.cfg } else { job.cfg };
        if job.needs_loops(ordering) {
            phases.find_loops(cfg);
        }
        if job.rules.keeps_branches() {
            tally.keep_branches(weigher, cfg, &phases.loops);
        }
        let is_fitted = job.rules.fitting().is_some() && !phases.loops.all.is_empty();
        if phases.weights.trust == Trust::None
            && (ordering.is_some() || is_fitted || job.may_elide())
        {
            let _phase = tracing::debug_span!("weigh").entered();
            weigher.estimate(cfg, &phases.loops, &mut phases.weights);
        }
    }
}
