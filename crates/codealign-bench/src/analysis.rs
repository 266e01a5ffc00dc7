//! Turns samples into ratios, intervals and verdicts.

use crate::statistics::{Estimate, median, median_log_ratio};
use crate::{KernelSamples, Metric, Samples, Setup, Speed, Unit, speeds};
use serde::Serialize;
use statrs::statistics::Statistics;

/// The name of the arm that repeats the baseline.
pub const CONTROL: &str = "control";
/// The chance that any interval of the whole table misses.
const RISK: f64 = 0.01;
/// Ratios this close to 1 do not matter.
const MARGIN: f64 = 1.01;

/// What an interval says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It lies below 1.
    Faster,
    /// It lies above 1.
    Slower,
    /// It lies within 1% of 1. This comes before the other verdicts.
    Equivalent,
    /// It holds 1, and more than the margin besides; or nothing was timed.
    Inconclusive,
}

impl Verdict {
    fn of(interval: Option<[f64; 2]>) -> Self {
        match interval {
            Some([low, high]) if low > MARGIN.recip() && high < MARGIN => Self::Equivalent,
            Some([_, high]) if high < 1.0 => Self::Faster,
            Some([low, _]) if low > 1.0 => Self::Slower,
            _ => Self::Inconclusive,
        }
    }
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Faster => "faster",
            Self::Slower => "slower",
            Self::Equivalent => "equivalent",
            Self::Inconclusive => "inconclusive",
        })
    }
}

/// One arm on one kernel.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// The kernel's name.
    pub kernel: String,
    /// The flags as typed, or [`CONTROL`].
    pub policy: String,
    /// Its time over the baseline's, unless nothing was timed.
    pub ratio: Option<f64>,
    /// Its typical time for one run, in seconds. The control's is the baseline's.
    pub seconds: Option<f64>,
    /// Its typical figure, where that is no time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
    /// The most memory that a typical run held, if it was a process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<u64>,
    /// The interval of that ratio.
    pub ci: Option<[f64; 2]>,
    /// What the interval says.
    pub verdict: Verdict,
    /// If that is inconclusive, about how many times as long a run would settle it.
    pub times_longer_to_settle: Option<f64>,
    /// The ratio at each of two speeds of the machine, where it moves with the baseline's time.
    pub by_speed: Vec<Speed>,
    /// Whether its code was the baseline's in every placement.
    pub identical: bool,
    /// The time of its worst placement over its best. The control's is the baseline's.
    pub worst_placement: Option<f64>,
    /// The number of processes.
    pub units: usize,
    /// The number of placements in them all.
    pub placements: usize,
    /// The size of its text.
    pub text_bytes: u64,
    /// Its padding.
    pub padding_bytes: u64,
    /// Its padding that runs.
    pub executed_padding_bytes: u64,
    /// Its loops that touch more lines than they need.
    pub needless_crossings: u64,
    /// Its ratio in each placement.
    #[serde(skip)]
    pub ratios: Vec<f64>,
}

/// One arm over all kernels.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// The flags as typed, or [`CONTROL`].
    pub policy: String,
    /// The geometric mean of its ratios, unless nothing was timed.
    pub geomean: Option<f64>,
    /// The interval of that mean, for these kernels.
    pub ci: Option<[f64; 2]>,
    /// What the interval says.
    pub verdict: Verdict,
    /// If that is inconclusive, about how many times as long a run would settle it.
    pub times_longer_to_settle: Option<f64>,
    /// Its text over the baseline's, both summed.
    pub text_ratio: f64,
}

/// One policy on one benchmark, in brief.
#[derive(Clone, Debug, Serialize)]
pub struct BenchmarkResult {
    /// What the harness calls it, or else the program's name.
    pub name: String,
    /// The flags as typed, unless it is not judged.
    pub policy: Option<String>,
    /// Its figure over the baseline's.
    pub ratio: Option<f64>,
    /// The interval of that ratio.
    pub ci: Option<[f64; 2]>,
    /// `None` if some run lacked it, or gave it as 0.
    pub verdict: Option<Verdict>,
}

/// The outcome of a benchmark.
#[derive(Clone, Debug, Serialize)]
pub struct Analysis {
    /// The conditions.
    #[serde(flatten)]
    pub setup: Setup,
    /// The seed of each run.
    pub seeds: Vec<u64>,
    /// Each policy but the baseline, and then the control.
    pub summary: Vec<Summary>,
    /// The same arms for each kernel in turn.
    pub results: Vec<Row>,
    /// What was compared, in words.
    pub metric: String,
    /// The rows of the policies, and then the benchmarks that are not judged.
    pub benchmarks: Vec<BenchmarkResult>,
}

impl Analysis {
    /// With `trusts_identical`, a policy whose code is the baseline's gets a ratio of exactly
    /// 1. The control is judged by its times regardless.
    pub fn new(samples: &Samples, trusts_identical: bool) -> Self {
        let policies = &samples.setup.policies;
        let kernels = &samples.kernels;
        let arms = 1..=policies.len();
        // Bonferroni's correction, over every row and geomean. The geomean of one row is that row.
        let intervals = if kernels.len() > 1 { kernels.len() + 1 } else { 1 };
        let risk = RISK / (policies.len() * intervals) as f64;
        let interval = |estimate: Estimate| estimate.interval(risk).map(f64::exp);
        let name = |arm: usize| policies.get(arm).map_or(CONTROL, String::as_str).to_owned();
        let by_unit = |kernel: &KernelSamples, arm: usize| -> Vec<_> {
            let is_exact = trusts_identical && arm < policies.len() && is_identical(kernel, arm);
            // The mean, since a median would hide the bad layouts that alignment is there to fix.
            kernel
                .units
                .iter()
                .map(|unit| if is_exact { 0.0 } else { log_ratios(unit, arm).mean() })
                .collect()
        };
        let row = |kernel: &KernelSamples, arm: usize| {
            let by_unit = by_unit(kernel, arm);
            let sizes = kernel.sizes[arm % policies.len()];
            let estimate = Estimate::of(&by_unit);
            // The baseline's own noise is in each ratio, so another run of it tells the speed.
            let speed = |unit: &Unit| {
                log_seconds(unit, policies.len())
                    - unit.repeats.map_or(0.0, |it| f64::from(it.get()).ln())
            };
            let mut times = Vec::new();
            if arm < policies.len() && kernel.unit.is_none() {
                times.extend(kernel.units.iter().map(speed));
            }
            let ratios: Vec<_> =
                kernel.units.iter().flat_map(|unit| log_ratios(unit, arm)).map(f64::exp).collect();
            let seconds = estimate.and_then(|_| seconds_for_one_run(kernel, arm));
            Row {
                kernel: kernel.name.clone(),
                policy: name(arm),
                ratio: estimate.map(|estimate| estimate.mean.exp()),
                ci: estimate.map(interval),
                verdict: Verdict::of(estimate.map(interval)),
                seconds: if kernel.unit.is_none() { seconds } else { None },
                value: kernel.unit.as_ref().and(seconds).map(|it| it * 1e9),
                peak_bytes: typical_peak(kernel, arm),
                times_longer_to_settle: estimate.map(interval).and_then(times_longer_to_settle),
                by_speed: speeds::split(&times, &by_unit, RISK),
                identical: is_identical(kernel, arm),
                worst_placement: kernel.extremes.get(arm % policies.len()).copied(),
                units: kernel.units.len(),
                placements: ratios.len(),
                text_bytes: sizes.text_bytes,
                padding_bytes: sizes.padding_bytes,
                executed_padding_bytes: sizes.executed_padding_bytes,
                needless_crossings: sizes.needless_crossings,
                ratios,
            }
        };
        let text = |arm: usize| {
            kernels
                .iter()
                .map(|kernel| kernel.sizes[arm % policies.len()].text_bytes as f64)
                .sum::<f64>()
        };
        let summarise = |arm: usize| {
            let pooled =
                Estimate::of_all(&Vec::from_iter(kernels.iter().map(|it| by_unit(it, arm))));
            Summary {
                policy: name(arm),
                geomean: pooled.map(|pooled| pooled.mean.exp()),
                ci: pooled.map(interval),
                verdict: Verdict::of(pooled.map(interval)),
                times_longer_to_settle: pooled.map(interval).and_then(times_longer_to_settle),
                text_ratio: text(arm) / text(0).max(1.0),
            }
        };
        let results: Vec<_> =
            kernels.iter().flat_map(|kernel| arms.clone().map(|arm| row(kernel, arm))).collect();
        let mut metrics: Vec<_> = kernels.iter().map(|kernel| &kernel.metric).collect();
        metrics.dedup();
        Self {
            setup: samples.setup.clone(),
            seeds: samples.seeds.clone(),
            summary: arms.clone().map(summarise).collect(),
            benchmarks: in_brief(&results, &samples.unjudged),
            results,
            metric: if let [only] = metrics[..] { only } else { &Metric::Auto }.to_string(),
        }
    }

    /// The benchmarks that some run lacked, or gave as 0.
    pub fn unjudged(&self) -> impl Iterator<Item = &str> {
        self.benchmarks.iter().filter(|it| it.verdict.is_none()).map(|it| &*it.name)
    }

    /// Whether the control differed from the baseline, which casts doubt on the whole run.
    pub fn control_failed(&self) -> bool {
        self.verdicts().any(|(policy, verdict)| {
            policy == CONTROL && matches!(verdict, Verdict::Faster | Verdict::Slower)
        })
    }

    fn verdicts(&self) -> impl Iterator<Item = (&str, Verdict)> {
        let rows = self.results.iter().map(|row| (row.policy.as_str(), row.verdict));
        rows.chain(self.summary.iter().map(|summary| (summary.policy.as_str(), summary.verdict)))
    }
}

fn in_brief(results: &[Row], unjudged: &[String]) -> Vec<BenchmarkResult> {
    let judged = results.iter().filter(|row| row.policy != CONTROL).map(|row| BenchmarkResult {
        name: row.kernel.clone(),
        policy: Some(row.policy.clone()),
        ratio: row.ratio,
        ci: row.ci,
        verdict: Some(row.verdict),
    });
    let unjudged = unjudged.iter().map(|name| BenchmarkResult {
        name: name.clone(),
        policy: None,
        ratio: None,
        ci: None,
        verdict: None,
    });
    judged.chain(unjudged).collect()
}

fn typical_peak(kernel: &KernelSamples, arm: usize) -> Option<u64> {
    let placements = kernel.units.iter().flat_map(|unit| &unit.placements);
    let peaks: Vec<_> = placements.filter_map(|arms| arms[arm].peak_bytes).collect();
    (!peaks.is_empty()).then(|| median(peaks.into_iter().map(|it| it as f64)) as u64)
}

/// An interval narrows with the root of the time. It must come clear of 1, or fit within the margin.
fn times_longer_to_settle(interval: [f64; 2]) -> Option<f64> {
    let [low, high] = interval.map(f64::ln);
    let half_width = (high - low) / 2.0;
    let distance = low.midpoint(high).abs();
    let factor = (half_width / distance.max(MARGIN.ln() - distance)).powi(2);
    (Verdict::of(Some(interval)) == Verdict::Inconclusive && factor.is_finite()).then_some(factor)
}

fn log_ratios(unit: &Unit, arm: usize) -> impl Iterator<Item = f64> {
    unit.placements
        .iter()
        .map(move |arms| median_log_ratio(&arms[arm].nanoseconds, &arms[0].nanoseconds))
}

fn log_seconds(unit: &Unit, arm: usize) -> f64 {
    let typical = |times: &[f64]| median(times.iter().map(|&time| (time / 1e9).ln()));
    unit.placements.iter().map(|arms| typical(&arms[arm].nanoseconds)).mean()
}

fn seconds_for_one_run(kernel: &KernelSamples, arm: usize) -> Option<f64> {
    let logs = kernel
        .units
        .iter()
        .map(|unit| Some(log_seconds(unit, arm) - f64::from(unit.repeats?.get()).ln()));
    Some(logs.collect::<Option<Vec<_>>>()?.mean().exp())
}

fn is_identical(kernel: &KernelSamples, arm: usize) -> bool {
    let mut placements = kernel.units.iter().flat_map(|unit| &unit.placements);
    !kernel.units.is_empty() && placements.all(|arms| arms[arm].identical)
}
