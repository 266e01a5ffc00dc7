//! Means of log ratios, and confidence intervals that hold while the machine's speed drifts.
//!
//! A machine may run at one speed for seconds, and a real effect may differ from speed to speed.
//! Units that follow each other are then alike. So a run is cut into a few long *batches*, whose
//! means are close to independent, and the interval comes from those.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::{Data, Median, Statistics};

/// More would be shorter than a spell at one speed; fewer would leave too few degrees of freedom.
const BATCHES: usize = 10;

/// The log of `times` over `baseline`, round by round. Within one placement the rounds differ
/// only by noise, so here the median is right.
pub(crate) fn median_log_ratio(times: &[f64], baseline: &[f64]) -> f64 {
    median(times.iter().zip(baseline).map(|(&time, &baseline)| (time / baseline).ln()))
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    Data::new(values.collect::<Vec<_>>()).median()
}

/// The means of `count` runs of `values`, of lengths as equal as can be.
fn batch_means(values: &[f64], count: usize) -> impl Iterator<Item = f64> {
    let bound = move |batch: usize| batch * values.len() / count;
    (0..count).map(move |batch| values[bound(batch)..bound(batch + 1)].mean())
}

/// A mean, and how far to trust it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub mean: f64,
    /// The variance of the mean.
    variance: f64,
    freedom: f64,
}

impl Estimate {
    /// From `values` in the order of time, if there are enough to show a spread.
    pub fn of(values: &[f64]) -> Option<Self> {
        let count = values.len().min(BATCHES);
        (count > 1).then(|| Self {
            mean: values.mean(),
            variance: batch_means(values, count).variance() / count as f64,
            freedom: count as f64 - 1.0,
        })
    }

    /// The mean of several series' means, where each series is spread over the same time.
    pub fn of_all(series: &[Vec<f64>]) -> Option<Self> {
        let share = (series.len() as f64).recip();
        let parts: Vec<_> = series.iter().map(|values| Self::of(values)).collect::<Option<_>>()?;
        let apart = Self::sum(parts.iter().map(|part| part.scaled(share)));
        // One spell moves all the series at once, which adds to the variance.
        let mut means = vec![0.0; series.iter().map(Vec::len).min()?.min(BATCHES)];
        for values in series {
            let batches = batch_means(values, means.len());
            means.iter_mut().zip(batches).for_each(|(sum, mean)| *sum += mean * share);
        }
        let together = Self::of(&means)?;
        let common =
            Self { mean: 0.0, variance: (together.variance - apart.variance).max(0.0), ..together };
        Some(Self::sum([apart, common].into_iter()))
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { mean: self.mean * factor, variance: self.variance * factor * factor, ..self }
    }

    /// The sum of independent estimates, with Welch and Satterthwaite's degrees of freedom.
    pub fn sum(parts: impl Iterator<Item = Self> + Clone) -> Self {
        let variance: f64 = parts.clone().map(|part| part.variance).sum();
        let uncertain = parts.clone().filter(|part| part.variance > 0.0);
        let doubt: f64 = uncertain.map(|part| part.variance.powi(2) / part.freedom).sum();
        Self {
            mean: parts.map(|part| part.mean).sum(),
            variance,
            freedom: variance.powi(2) / doubt,
        }
    }

    /// The interval that misses the true mean with probability `risk`.
    pub fn interval(&self, risk: f64) -> [f64; 2] {
        // With no variance there are no degrees of freedom, and no doubt either.
        let quantile = match StudentsT::new(0.0, 1.0, self.freedom) {
            Ok(t) if self.variance > 0.0 => t.inverse_cdf(1.0 - risk / 2.0),
            _ => 0.0,
        };
        let reach = quantile * self.variance.sqrt();
        [self.mean - reach, self.mean + reach]
    }
}
