//! Means of log ratios, and their confidence intervals.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::{Data, Median, Statistics};

/// The log of `times` over `baseline`, round by round. Within one placement the rounds differ
/// only by noise, so here the median is right.
pub(crate) fn median_log_ratio(times: &[u64], baseline: &[u64]) -> f64 {
    median(
        times.iter().zip(baseline).map(|(&time, &baseline)| (time as f64 / baseline as f64).ln()),
    )
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    Data::new(values.collect::<Vec<_>>()).median()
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
    pub const EXACTLY_ZERO: Self = Self { mean: 0.0, variance: 0.0, freedom: f64::INFINITY };

    /// From independent `values`, if there are enough to show a spread.
    pub fn of(values: &[f64]) -> Option<Self> {
        let count = values.len() as f64;
        (values.len() > 1).then(|| Self {
            mean: values.mean(),
            variance: values.variance() / count,
            freedom: count - 1.0,
        })
    }

    /// The mean of independent estimates, with Welch and Satterthwaite's degrees of freedom.
    pub fn pool(parts: &[Self]) -> Self {
        let variance: f64 = parts.iter().map(|part| part.variance).sum();
        let doubt: f64 = parts.iter().map(|part| part.variance.powi(2) / part.freedom).sum();
        Self {
            mean: parts.iter().map(|part| part.mean).mean(),
            variance: variance / (parts.len() as f64).powi(2),
            freedom: variance.powi(2) / doubt,
        }
    }

    /// The interval that misses the true mean with probability `risk`.
    pub fn interval(&self, risk: f64) -> [f64; 2] {
        // With no variance there are no degrees of freedom, and no doubt either.
        let quantile = StudentsT::new(0.0, 1.0, self.freedom)
            .ok()
            .filter(|_| self.variance > 0.0)
            .map_or(0.0, |t| t.inverse_cdf(1.0 - risk / 2.0));
        let reach = quantile * self.variance.sqrt();
        [self.mean - reach, self.mean + reach]
    }
}
