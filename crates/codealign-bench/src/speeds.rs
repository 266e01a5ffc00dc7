//! Whether a ratio moves with the baseline's own time.

use crate::statistics::Estimate;
use serde::Serialize;
use statrs::statistics::Statistics;

/// A speed that fewer units saw is an accident.
const FEWEST_AT_A_SPEED: usize = 4;
/// Smaller differences, of time and of ratio, are not worth a remark.
const LEAST_TIME_FACTOR: f64 = 1.05;
const LEAST_RATIO_FACTOR: f64 = 1.01;

/// A ratio at one of the machine's speeds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speed {
    /// The baseline's time for one run.
    pub baseline_seconds: f64,
    /// The ratio in the units that ran at about that speed.
    pub ratio: f64,
    /// The number of those units.
    pub units: usize,
}

/// The ratio at the faster and the slower speed, if they differ beyond `risk`; otherwise nothing.
/// Both lists have a logarithm for each unit.
pub(crate) fn split(log_seconds: &[f64], log_ratios: &[f64], risk: f64) -> Vec<Speed> {
    let Some(threshold) = threshold(log_seconds) else { return Vec::new() };
    let at_speed = |is_slow: bool| -> (Vec<f64>, Vec<f64>) {
        log_seconds
            .iter()
            .zip(log_ratios)
            .filter(|(time, _)| (**time > threshold) == is_slow)
            .unzip()
    };
    let sides = [at_speed(false), at_speed(true)];
    let [Some(fast), Some(slow)] = sides.each_ref().map(|(_, ratios)| Estimate::of(ratios)) else {
        return Vec::new();
    };
    let difference = Estimate::sum([fast.scaled(-1.0), slow].into_iter());
    let [low, high] = difference.interval(risk);
    let speeds = sides.map(|(times, ratios)| Speed {
        units: times.len(),
        baseline_seconds: times.mean().exp(),
        ratio: ratios.mean().exp(),
    });
    let differs = low * high > 0.0
        && difference.mean.abs().exp() > LEAST_RATIO_FACTOR
        && speeds[1].baseline_seconds / speeds[0].baseline_seconds > LEAST_TIME_FACTOR;
    if differs { speeds.to_vec() } else { Vec::new() }
}

/// The value that best divides `values` in two, by the variance between the groups.
fn threshold(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let mean = values.mean();
    let count = values.len();
    let mut excess = 0.0;
    let scores = (1..).zip(sorted).map(|(below, value)| {
        excess += value - mean;
        (below, value, excess * excess / (below * (count - below).max(1)) as f64)
    });
    let allowed = scores.filter(|&(below, ..)| below.min(count - below) >= FEWEST_AT_A_SPEED);
    allowed.max_by(|a, b| a.2.total_cmp(&b.2)).map(|(_, value, _)| value)
}
