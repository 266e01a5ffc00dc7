//! Searches for the best flags, and confirms them on placements that the search never saw.

use crate::native::Build;
use crate::schedule::Schedule;
use crate::{Analysis, Experiment, Lab, Progress, Verdict};
use anyhow::{Result, ensure};
use codealign_audit::Producer;
use serde::Serialize;
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// One policy that the search timed. Its ratio is flattered by having been picked.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// Its flags.
    pub policy: String,
    /// Its time over stock's.
    pub geomean: f64,
    /// Its text over stock's.
    pub text_ratio: f64,
}

/// The outcome of a search.
#[derive(Clone, Debug, Serialize)]
pub struct Tuning {
    /// The flags to use, if any were confirmed to beat stock.
    pub flags: Option<String>,
    /// The policies tried, best first.
    pub trials: Vec<Trial>,
    /// The best of them against stock, on fresh placements; none if none was small enough.
    pub confirmation: Option<Analysis>,
}

impl Tuning {
    /// Searches for about `budget`, among policies whose text is at most `max_text_ratio`
    /// times stock's. `profile_flags` are tried too, unless they are empty.
    ///
    /// A native project is left built as stock.
    pub fn search(
        lab: &mut Lab,
        budget: Duration,
        seed: u64,
        max_text_ratio: f64,
        profile_flags: &str,
        progress: Progress,
    ) -> Result<Self> {
        let found = Self::find(lab, budget, seed, max_text_ratio, profile_flags, progress);
        let restored = lab.restore_first_builds();
        found.and_then(|found| restored.map(|()| found))
    }

    fn find(
        lab: &mut Lab,
        budget: Duration,
        seed: u64,
        max_text_ratio: f64,
        profile_flags: &str,
        progress: Progress,
    ) -> Result<Self> {
        ensure!(lab.target.is_host(), "only the host's code can be timed");
        let is_native = lab.kernels.iter().any(|kernel| kernel.inputs().is_empty());
        let end = Instant::now() + budget;
        let stock = [String::from(if is_native { "" } else { "--preset=stock" })];
        lab.sizes(0, &stock)?;
        let producer =
            lab.builds(0, &stock).next().map_or(Producer::Cranelift, |build| build.producer);
        let [starts, changes] = producer.flags_to_try(lab.target.arch);
        ensure!(
            !starts.is_empty(),
            "the program does not say that GCC, Clang or rustc made it, so its flags are unknown: try some with `bench`"
        );
        let mut search =
            Search { lab, stock, is_native, end, seed, max_text_ratio, progress, stage: 0 };
        let to_guide = if profile_flags.is_empty() { &[] } else { &starts[..2] };
        let guided = to_guide.iter().map(|start| format!("{start} {profile_flags}"));
        let starts: Vec<_> = guided.chain(starts.iter().map(|&it| it.into())).collect();
        search.judge_budget(
            budget,
            &starts[starts.len() - 1],
            [starts.len(), 1 + changes.len(), 1],
        )?;
        search.ensure_flags_reach_the_compiler(&starts)?;
        let mut trials = search.rank(starts)?;
        let Some(start) = trials.first().map(|best| best.policy.clone()) else {
            return Ok(Self { flags: None, trials, confirmation: None });
        };
        let changed = changes.iter().map(|change| format!("{start} {change}"));
        let refined = search.rank([start.clone()].into_iter().chain(changed).collect())?;
        let winner = refined[0].policy.clone();
        trials.remove(0);
        trials.extend(refined);
        trials.sort_by(|a, b| a.geomean.total_cmp(&b.geomean));

        let confirmation = search.compare(vec![winner.clone()])?;
        let is_confirmed = confirmation.summary[0].verdict == Verdict::Faster;
        Ok(Self { flags: is_confirmed.then_some(winner), trials, confirmation: Some(confirmation) })
    }
}

const STAGES: u32 = 3;

struct Search<'a, 'b> {
    lab: &'a mut Lab<'b>,
    /// The baseline's flags.
    stock: [String; 1],
    is_native: bool,
    /// When the budget runs out, if no time went to builds.
    end: Instant,
    seed: u64,
    max_text_ratio: f64,
    progress: Progress<'a>,
    stage: u32,
}

impl Search<'_, '_> {
    /// Says at the start if stages of so many `policies` cannot keep to the budget.
    fn judge_budget(
        &mut self,
        budget: Duration,
        typical: &str,
        policies: [usize; STAGES as usize],
    ) -> Result<()> {
        let began = Instant::now();
        let built = self.lab.build_time;
        let mut least = Duration::ZERO;
        for kernel in 0..self.lab.kernels.len() {
            let stock = self.with_stock(vec![typical.into()]);
            self.lab.sizes(kernel, &stock)?;
            let schedule = Schedule::rehearse(self.lab, kernel, &stock)?;
            least += policies
                .map(|count| schedule.least_time(count + 2) + schedule.rehearsal_time(count + 2))
                .iter()
                .sum::<Duration>();
        }
        self.lab.warn_once_if_over(budget, least + began.elapsed() - (self.lab.build_time - built));
        Ok(())
    }

    /// A build system may ignore the variable that has the flags, and would then seem to gain nothing by any.
    fn ensure_flags_reach_the_compiler(&mut self, policies: &[String]) -> Result<()> {
        if !self.is_native {
            return Ok(());
        }
        let all = self.with_stock(policies.to_vec());
        self.lab.sizes(0, &all)?;
        let programs: HashSet<_> = self.lab.builds(0, &all).map(Build::checksum).collect();
        ensure!(
            programs.len() > 1,
            "no flag changed the program, so they do not reach the compiler: see where {{flags}} goes in --build. \
             A makefile's own CFLAGS overrides the environment's, but not `make CFLAGS=...`"
        );
        Ok(())
    }

    /// Times those of `policies` that are small enough and differ in effect; best first.
    fn rank(&mut self, policies: Vec<String>) -> Result<Vec<Trial>> {
        let all = self.with_stock(policies);
        let by_kernel = (0..self.lab.kernels.len())
            .map(|kernel| self.lab.sizes(kernel, &all))
            .collect::<Result<Vec<_>>>()?;
        let text = |policy: usize| {
            by_kernel.iter().map(|sizes| sizes[policy].text_bytes as f64).sum::<f64>()
        };
        let mut effects = Vec::new();
        if self.is_native {
            effects.push(self.effect_of(&all[0])?);
        }
        let mut kept = Vec::new();
        for (index, flags) in all.iter().enumerate().skip(1) {
            let effect = self.effect_of(flags)?;
            if text(index) <= text(0) * self.max_text_ratio && !effects.contains(&effect) {
                effects.push(effect);
                kept.push(flags.clone());
            }
        }
        if kept.is_empty() {
            return Ok(Vec::new());
        }
        let count = kept.len();
        let summaries = self.compare(kept)?.summary.into_iter().take(count);
        let mut trials: Vec<_> = summaries
            .map(|summary| Trial {
                policy: summary.policy,
                geomean: summary.geomean.unwrap_or(1.0),
                text_ratio: summary.text_ratio,
            })
            .collect();
        trials.sort_by(|a, b| a.geomean.total_cmp(&b.geomean));
        Ok(trials)
    }

    /// Equal for policies that do the same. Another compiler's flags are known by what they made.
    fn effect_of(&mut self, flags: &str) -> Result<Vec<String>> {
        if self.is_native {
            return Ok(vec![self.lab.checksum(0, &[flags.into()]).to_string()]);
        }
        let rules = self.lab.parse(&[flags.into()])?[0]
            .resolve(self.lab.target.arch, codealign::OptLevel::Speed)?;
        Ok(rules.explanations().iter().map(|line| line.value.clone()).collect())
    }

    fn with_stock(&self, policies: Vec<String>) -> Vec<String> {
        self.stock.iter().cloned().chain(policies).collect()
    }

    /// Runs the next stage, with placements of its own and an even share of the time left.
    fn compare(&mut self, policies: Vec<String>) -> Result<Analysis> {
        let stage = self.stage;
        self.stage += 1;
        let experiment = Experiment {
            policies: self.with_stock(policies),
            is_as_built: false,
            budget: (self.end + self.lab.build_time).saturating_duration_since(Instant::now())
                / (STAGES - stage),
            seed: self.seed.wrapping_add(stage.into()),
            handicap: 0.0,
        };
        let progress = |done| (self.progress)((f64::from(stage) + done) / f64::from(STAGES));
        Ok(Analysis::new(&experiment.run(self.lab, &progress)?, true))
    }
}
