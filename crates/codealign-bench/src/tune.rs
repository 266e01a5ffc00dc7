//! Searches for the best flags, and confirms them on placements that the search never saw.

use crate::schedule::Schedule;
use crate::{Analysis, Experiment, Lab, Progress, Verdict};
use anyhow::{Result, ensure};
use codealign::Arch;
use serde::Serialize;
use std::time::{Duration, Instant};

/// The policies that the search starts from.
const STARTS: [&str; 7] = [
    "--preset=fit",
    "--preset=size",
    "--preset=size -ffit-loops",
    "--preset=size -malign-loops=5",
    "--preset=size -malign-loops=6",
    "--preset=gcc",
    "--preset=ryujit",
];
/// The changes that it then tries on the best of those.
const CHANGES: [&str; 6] = [
    "-malign-functions=6",
    "-falign-jumps=64:16",
    "-malign-jumps=5",
    "-ffit-loops=32",
    "-malign-loops=4",
    "-mshort-branches",
];
const X86_CHANGES: [&str; 2] = ["-mno-short-branches", "-mbranches-within-32B-boundaries"];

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
    pub fn search(
        lab: &mut Lab,
        budget: Duration,
        seed: u64,
        max_text_ratio: f64,
        profile_flags: &str,
        progress: Progress,
    ) -> Result<Self> {
        ensure!(lab.target.is_host(), "only the host's code can be timed");
        let mut search =
            Search { lab, end: Instant::now() + budget, seed, max_text_ratio, progress, stage: 0 };
        let guided = STARTS[..2]
            .iter()
            .filter(|_| !profile_flags.is_empty())
            .map(|start| format!("{start} {profile_flags}"));
        let starts: Vec<_> = guided.chain(STARTS.map(String::from)).collect();
        search.judge_budget(budget, [starts.len(), 1 + CHANGES.len() + X86_CHANGES.len(), 1])?;
        let mut trials = search.rank(starts)?;
        let Some(start) = trials.first().map(|best| best.policy.clone()) else {
            return Ok(Self { flags: None, trials, confirmation: None });
        };
        let for_target = X86_CHANGES.iter().filter(|_| search.lab.target.arch == Arch::X86_64);
        let changed = CHANGES.iter().chain(for_target).map(|change| format!("{start} {change}"));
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
    end: Instant,
    seed: u64,
    max_text_ratio: f64,
    progress: Progress<'a>,
    stage: u32,
}

impl Search<'_, '_> {
    /// Says at the start if stages of so many `policies` cannot keep to the budget.
    fn judge_budget(&mut self, budget: Duration, policies: [usize; STAGES as usize]) -> Result<()> {
        let (began, mut least) = (Instant::now(), Duration::ZERO);
        for kernel in 0..self.lab.kernels.len() {
            let stock = with_stock(vec![STARTS[0].into()]);
            self.lab.sizes(kernel, &stock)?;
            let schedule = Schedule::rehearse(self.lab, kernel, &stock)?;
            least += policies
                .map(|count| schedule.least_time(count + 2) + schedule.rehearsal_time(count + 2))
                .iter()
                .sum::<Duration>();
        }
        self.lab.warn_once_if_over(budget, least + began.elapsed());
        Ok(())
    }

    /// Times those of `policies` that are small enough and differ in effect; best first.
    fn rank(&mut self, policies: Vec<String>) -> Result<Vec<Trial>> {
        let all = with_stock(policies);
        let by_kernel = (0..self.lab.kernels.len())
            .map(|kernel| self.lab.sizes(kernel, &all))
            .collect::<Result<Vec<_>>>()?;
        let text = |policy: usize| {
            by_kernel.iter().map(|sizes| sizes[policy].text_bytes as f64).sum::<f64>()
        };
        let mut effects = Vec::new();
        let mut kept = Vec::new();
        for (index, policy) in self.lab.parse(&all)?.iter().enumerate().skip(1) {
            let rules = policy.resolve(self.lab.target.arch, codealign::OptLevel::Speed)?;
            let effect: Vec<_> =
                rules.explanations().iter().map(|line| line.value.clone()).collect();
            if text(index) <= text(0) * self.max_text_ratio && !effects.contains(&effect) {
                effects.push(effect);
                kept.push(all[index].clone());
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

    /// Runs the next stage, with placements of its own and an even share of the time left.
    fn compare(&mut self, policies: Vec<String>) -> Result<Analysis> {
        let stage = self.stage;
        self.stage += 1;
        let experiment = Experiment {
            policies: with_stock(policies),
            budget: self.end.saturating_duration_since(Instant::now()) / (STAGES - stage),
            seed: self.seed.wrapping_add(stage.into()),
            handicap: 0.0,
        };
        let progress = |done| (self.progress)((f64::from(stage) + done) / f64::from(STAGES));
        Ok(Analysis::new(&experiment.run(self.lab, &progress)?, true))
    }
}

fn with_stock(policies: Vec<String>) -> Vec<String> {
    ["--preset=stock".to_owned()].into_iter().chain(policies).collect()
}
