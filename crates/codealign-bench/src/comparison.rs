//! Whether one build is faster than another, with the luck of layout averaged out.

use crate::{Analysis, Experiment, Lab, Mobility, Progress, Verdict};
use anyhow::{Result, ensure};
use serde::Serialize;
use std::time::Duration;

/// The part of the budget that goes to the two programs as they were built.
const AS_BUILT_SHARE: f64 = 0.2;

/// The new side's time over the old one's.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The ratio, unless nothing was timed.
    pub ratio: Option<f64>,
    /// Its interval.
    pub ci: Option<[f64; 2]>,
    /// What the interval says.
    pub verdict: Verdict,
    /// The run that it is from.
    #[serde(skip)]
    pub analysis: Option<Analysis>,
}

impl Finding {
    fn of(analysis: Option<Analysis>) -> Self {
        let row = analysis.as_ref().map(|it| &it.results[0]);
        let verdict = row.map_or(Verdict::Inconclusive, |it| it.verdict);
        Self { ratio: row.and_then(|it| it.ratio), ci: row.and_then(|it| it.ci), verdict, analysis }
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
    /// Whether they differ as built in a way that they do not over placements.
    pub is_luck: bool,
    /// For native programs, how finely each side could be moved.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mobility: Vec<Mobility>,
    /// What the placements were drawn from.
    pub seed: u64,
}

impl Comparison {
    /// Times the two sides of the one kernel of `lab`, both under `flags`.
    pub fn run(
        lab: &mut Lab,
        flags: &str,
        budget: Duration,
        seed: u64,
        progress: Progress,
    ) -> Result<Self> {
        ensure!(lab.target.is_host(), "only the host's code can be timed");
        let policies = vec![flags.to_owned(); 2];
        lab.sizes(0, &policies)?;
        let mobility: Vec<_> = lab.builds(0, &policies).map(|build| build.mobility).collect();
        let can_move = mobility.iter().all(Mobility::is_enough);
        let share = if can_move { AS_BUILT_SHARE } else { 1.0 };
        let mut run = |is_as_built: bool, done: f64, share: f64| {
            let experiment = Experiment {
                policies: policies.clone(),
                budget: budget.mul_f64(share),
                seed,
                handicap: 0.0,
                is_as_built,
            };
            // Equal code may have other data, so the times always decide.
            anyhow::Ok(Analysis::new(
                &experiment.run(lab, &|part| progress(done + share * part))?,
                false,
            ))
        };
        let overall = Finding::of(can_move.then(|| run(false, 0.0, 1.0 - share)).transpose()?);
        let as_built = Finding::of(Some(run(true, 1.0 - share, share)?));
        let is_luck = can_move
            && matches!(as_built.verdict, Verdict::Faster | Verdict::Slower)
            && as_built.verdict != overall.verdict;
        Ok(Self { overall, as_built, is_luck, mobility, seed })
    }
}
