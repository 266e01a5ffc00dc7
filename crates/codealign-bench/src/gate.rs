//! Whether a run shows a regression, rules one out, or does neither.

use crate::{Analysis, CONTROL, Verdict};

/// A run passes only if it rules out a slowdown of this much more than the threshold.
const LEEWAY: f64 = 0.05;

/// What `--fail-on-regression` makes of a run.
#[derive(Clone, Debug, PartialEq)]
pub enum Gate {
    /// No row is slower by more than the threshold, or may be by much more.
    Passed,
    /// Some row is shown to be.
    Regressed,
    /// Neither was shown.
    Unsettled {
        /// The row that is furthest from being settled.
        name: String,
        /// The ratio that it leaves room for.
        worst_ratio: f64,
        /// About how many times as long a run would settle it.
        times_longer: f64,
    },
}

impl Gate {
    /// `threshold` is a slowdown that does not matter, such as 0.03.
    pub fn of(analysis: &Analysis, threshold: f64) -> Self {
        let rows = analysis.results.iter().map(|it| (&*it.kernel, &it.policy, it.ci, it.verdict));
        let means =
            analysis.summary.iter().map(|it| ("the geomean", &it.policy, it.ci, it.verdict));
        let tolerated = (1.0 + threshold).ln();
        let ruled_out = (1.0 + threshold + LEEWAY).ln();
        let mut gate = Self::Passed;
        let mut longest = 0.0;
        for (name, policy, interval, verdict) in rows.chain(means) {
            let Some([low, high]) = interval.map(|it| it.map(f64::ln)) else { continue };
            if policy == CONTROL {
                continue;
            }
            if verdict == Verdict::Slower && low > tolerated {
                return Self::Regressed;
            }
            // An interval narrows with the root of the time, and must come clear of one limit or the other.
            let middle = low.midpoint(high);
            let times_longer =
                ((high - middle) / (ruled_out - middle).max(middle - tolerated)).powi(2);
            if high > ruled_out && times_longer > longest {
                longest = times_longer;
                gate = Self::Unsettled { name: name.into(), worst_ratio: high.exp(), times_longer };
            }
        }
        gate
    }
}
