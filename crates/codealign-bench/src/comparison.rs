//! Whether one build is faster than another, with the luck of layout averaged out.

use crate::{
    Analysis, BenchmarkResult, Experiment, Lab, Mobility, Progress, Samples, Verdict, samples,
};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The part of the budget that goes to the two programs as they were built.
const AS_BUILT_SHARE: f64 = 0.15;

/// All that `compare` measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ComparisonSamples {
    /// What the user called the old side and the new.
    pub sides: [String; 2],
    /// `None` if the code cannot be moved.
    over_placements: Option<Samples>,
    as_built: Samples,
    mobility: Vec<Mobility>,
    /// The budgets of its runs together.
    pub seconds: f64,
}

impl ComparisonSamples {
    /// Times the two `sides` of the one kernel of `lab`, both under `flags`.
    pub fn take(
        lab: &mut Lab,
        sides: [String; 2],
        flags: &str,
        budget: Duration,
        seed: u64,
        progress: Progress,
    ) -> Result<Self> {
        ensure!(lab.target.is_host(), "only the host's code can be timed");
        let policies = vec![flags.to_owned(); 2];
        lab.sizes(0, &policies)?;
        let mobility: Vec<_> =
            lab.builds(0, &policies).map(|build| build.mobility.clone()).collect();
        let can_move = mobility.iter().all(|it| it.obstacle.is_none());
        let share = if can_move { AS_BUILT_SHARE } else { 1.0 };
        lab.first_share = if can_move { 1.0 - share } else { 1.0 };
        let mut run = |is_as_built: bool, done: f64, share: f64| {
            let experiment = Experiment {
                policies: policies.clone(),
                budget: budget.mul_f64(share),
                seed,
                handicap: 0.0,
                is_as_built,
            };
            experiment.run(lab, &|part| progress(done + share * part))
        };
        let over_placements = can_move.then(|| run(false, 0.0, 1.0 - share)).transpose()?;
        let as_built = run(true, 1.0 - share, share)?;
        if mobility.iter().any(|it| it.is_seeded) {
            lab.restore_first_builds()?;
        }
        Ok(Self { sides, over_placements, as_built, mobility, seconds: budget.as_secs_f64() })
    }

    /// The samples as a file.
    pub fn save(&self) -> Result<Vec<u8>> {
        samples::save(self)
    }

    /// Reads what [`save`](Self::save) wrote.
    pub fn load(text: &str) -> Result<Self> {
        let loaded: Self = samples::load(text, "compare")?;
        for part in loaded.over_placements.iter().chain([&loaded.as_built]) {
            part.validate()?;
            ensure!(part.setup.policies.len() == 2, "its samples are not of two sides");
        }
        Ok(loaded)
    }

    /// Adds another run of the same two sides.
    pub fn merge(&mut self, other: Self) -> Result<()> {
        ensure!(
            self.over_placements.is_some() == other.over_placements.is_some(),
            "cannot be merged with the samples before it: only one has placements"
        );
        self.as_built.merge(other.as_built)?;
        if let (Some(own), Some(theirs)) = (&mut self.over_placements, other.over_placements) {
            own.merge(theirs)?;
        }
        self.seconds += other.seconds;
        Ok(())
    }
}

/// The new side's figure over the old one's. Of several benchmarks, it is their geomean.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The ratio, unless nothing was timed.
    pub ratio: Option<f64>,
    /// Its interval.
    pub ci: Option<[f64; 2]>,
    /// What the interval says.
    pub verdict: Verdict,
    /// Each benchmark by itself.
    pub benchmarks: Vec<BenchmarkResult>,
    /// The run that it is from.
    #[serde(skip)]
    pub analysis: Option<Analysis>,
}

impl Finding {
    fn of(samples: Option<&Samples>) -> Self {
        // Equal code may have other data, so the times always decide.
        let analysis = samples.map(|samples| Analysis::new(samples, false));
        let summary = analysis.as_ref().map(|it| &it.summary[0]);
        Self {
            ratio: summary.and_then(|it| it.geomean),
            ci: summary.and_then(|it| it.ci),
            verdict: summary.map_or(Verdict::Inconclusive, |it| it.verdict),
            benchmarks: analysis.iter().flat_map(|it| it.benchmarks.clone()).collect(),
            analysis,
        }
    }
}

/// The outcome of `compare`.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Over placements. Nothing is timed if the code cannot be moved.
    #[serde(flatten)]
    pub overall: Finding,
    /// For the two programs just as they were built.
    pub as_built: Finding,
    /// Whether they differ as built, and the placements rule out even half of that difference.
    pub is_luck: bool,
    /// What was compared, in words.
    pub metric: String,
    /// The most memory that a typical run of each side held as built, if it was a process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<[u64; 2]>,
    /// For native programs, how finely each side could be moved.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mobility: Vec<Mobility>,
    /// What the placements of the first run were drawn from.
    pub seed: u64,
}

impl Comparison {
    /// Judges `samples`.
    pub fn new(samples: &ComparisonSamples) -> Self {
        let overall = Finding::of(samples.over_placements.as_ref());
        let as_built = Finding::of(Some(&samples.as_built));
        let analysis = as_built.analysis.as_ref().expect("it has samples");
        let [new, old] = [0, 1].map(|row| analysis.results[row].peak_bytes);
        Self {
            is_luck: is_luck(&as_built, &overall),
            metric: analysis.metric.clone(),
            peak_bytes: old.zip(new).map(Into::into),
            mobility: samples.mobility.clone(),
            seed: samples.as_built.seeds.first().copied().unwrap_or_default(),
            overall,
            as_built,
        }
    }
}

/// An interval that is merely too wide to show a difference does not show that there is none.
fn is_luck(as_built: &Finding, overall: &Finding) -> bool {
    let (Some(ratio), Some([low, high])) = (as_built.ratio, overall.ci) else { return false };
    let halfway = ratio.sqrt();
    match as_built.verdict {
        _ if as_built.verdict == overall.verdict => false,
        Verdict::Slower => high < halfway,
        Verdict::Faster => low > halfway,
        Verdict::Equivalent | Verdict::Inconclusive => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finding(low: f64, high: f64, verdict: Verdict) -> Finding {
        let ratio = Some((low * high).sqrt());
        Finding { ratio, ci: Some([low, high]), verdict, benchmarks: Vec::new(), analysis: None }
    }

    #[test]
    fn a_difference_is_luck_only_if_the_placements_rule_it_out() {
        use Verdict::{Equivalent, Faster, Inconclusive, Slower};
        let slower = finding(1.13, 1.15, Slower);
        assert!(is_luck(&slower, &finding(0.995, 1.005, Equivalent)));
        assert!(is_luck(&slower, &finding(0.97, 1.03, Inconclusive)));
        assert!(!is_luck(&slower, &finding(0.99, 1.31, Inconclusive)));
        assert!(!is_luck(&slower, &finding(0.99, 1.11, Inconclusive)));
        assert!(!is_luck(&slower, &finding(1.02, 1.04, Slower)));
        assert!(!is_luck(&slower, &Finding::of(None)));
        let faster = finding(0.85, 0.87, Faster);
        assert!(is_luck(&faster, &finding(0.98, 1.02, Inconclusive)));
        assert!(!is_luck(&faster, &finding(0.80, 1.02, Inconclusive)));
        assert!(!is_luck(&finding(0.9, 1.3, Inconclusive), &finding(0.995, 1.005, Equivalent)));
    }
}
