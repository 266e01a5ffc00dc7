//! Raw samples, as they are saved. Every later release must read formats 1 and 2 whole.
//!
//! Format 2 has fractions of nanoseconds, and the fields that have defaults.

use crate::{Experiment, Metric};
use anyhow::{Context, Result, ensure};
use codealign::Totals;
use codealign_driver::Target;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;

const FORMAT_VERSION: u64 = 2;

/// All that one or more runs of the same set-up measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    /// What must match for samples to be merged.
    pub setup: Setup,
    /// The seed of each run.
    pub seeds: Vec<u64>,
    /// The samples of each kernel, or of each of its benchmarks.
    pub kernels: Vec<KernelSamples>,
    /// The benchmarks that some run lacked, or gave as 0.
    #[serde(default)]
    pub unjudged: Vec<String>,
}

/// The conditions of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// The version of codealign, which decides what each policy does.
    pub version: String,
    /// The processor.
    pub cpu: String,
    /// The instruction set.
    pub target: String,
    /// The flags of each policy, as typed. The first is the baseline.
    pub policies: Vec<String>,
    /// The slowdown that was added to the last policy, for calibration.
    pub handicap: f64,
}

/// The samples of one kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelSamples {
    /// Its name.
    pub name: String,
    /// The CRC-32 of its code and arguments.
    pub checksum: u32,
    /// What was measured.
    #[serde(default)]
    pub metric: Metric,
    /// What its values are in, if that is not nanoseconds.
    #[serde(default)]
    pub unit: Option<String>,
    /// Its sizes under each policy.
    pub sizes: Vec<Totals>,
    /// One for each process; none if the target is not the host.
    pub units: Vec<Unit>,
    /// For each policy, the time of its worst placement over its best.
    pub extremes: Vec<f64>,
}

/// What one process measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    /// What its placements were drawn from.
    pub seed: u64,
    /// The runs in each timing, unless the samples were saved without it.
    #[serde(default)]
    pub repeats: Option<std::num::NonZeroU32>,
    /// For each placement, a timing of each policy and then of the control.
    pub placements: Vec<Vec<Timing>>,
}

/// One arm in one placement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    /// Its value in each round.
    pub nanoseconds: Vec<f64>,
    /// The most memory that a run held, if it was a process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<u64>,
    /// Whether its code was the baseline's, byte for byte and at the same offsets.
    pub identical: bool,
}

impl Timing {
    pub(crate) fn least(&self) -> f64 {
        self.nanoseconds.iter().copied().reduce(f64::min).unwrap_or(0.0)
    }
}

impl Setup {
    pub(crate) fn here(target: &Target, experiment: &Experiment) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            cpu: cpu(),
            target: target.arch.to_string(),
            policies: experiment.policies.clone(),
            handicap: experiment.handicap,
        }
    }
}

/// The processor, with the numbers that tell apart models which a cloud gives one name.
pub(crate) fn cpu() -> String {
    const KEYS: [&str; 5] = ["model name", "cpu family", "model", "CPU implementer", "CPU part"];
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let describe = |key: &&str| {
        let (_, value) = info
            .lines()
            .filter_map(|line| line.split_once(':'))
            .find(|(name, _)| name.trim() == *key)?;
        Some(if *key == KEYS[0] {
            value.trim().to_owned()
        } else {
            format!("{} {}", key.trim_start_matches("cpu "), value.trim())
        })
    };
    let parts: Vec<_> = KEYS.iter().filter_map(describe).collect();
    if parts.is_empty() {
        format!("an unnamed {}", std::env::consts::ARCH)
    } else {
        parts.join(", ")
    }
}

pub(crate) fn save(contents: &impl Serialize) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Saved<T> {
        format_version: u64,
        #[serde(flatten)]
        contents: T,
    }
    Ok(serde_json::to_vec(&Saved { format_version: FORMAT_VERSION, contents })?)
}

/// Reads what `command` saved.
pub(crate) fn load<T: DeserializeOwned>(text: &str, command: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format_version: u64,
        setup: Option<IgnoredAny>,
        sides: Option<IgnoredAny>,
    }
    let foreign = || format!("not samples from `{command} --save`");
    let Header { format_version, setup, sides } =
        serde_json::from_str(text).with_context(foreign)?;
    ensure!(
        (1..=FORMAT_VERSION).contains(&format_version),
        "its format is {format_version}, and this release reads only 1 to {FORMAT_VERSION}"
    );
    let saver = match (setup, sides) {
        (Some(_), None) => "bench",
        (None, Some(_)) => "compare",
        _ => command,
    };
    ensure!(saver == command, "these samples are for `{saver} --load`");
    serde_json::from_str(text).with_context(foreign)
}

impl Samples {
    /// The samples as a file.
    pub fn save(&self) -> Result<Vec<u8>> {
        save(self)
    }

    /// Reads what [`save`](Self::save) wrote.
    pub fn load(text: &str) -> Result<Self> {
        let samples: Self = load(text, "bench")?;
        samples.validate()?;
        Ok(samples)
    }

    /// Adds the units of another run of the same set-up.
    pub fn merge(&mut self, other: Self) -> Result<()> {
        let own = &self.setup;
        let theirs = &other.setup;
        let kernels = |samples: &Self| -> Vec<_> {
            samples
                .kernels
                .iter()
                .map(|kernel| (kernel.name.clone(), kernel.checksum, kernel.metric.clone()))
                .collect()
        };
        for (what, is_same) in [
            ("policies", own.policies == theirs.policies && own.handicap == theirs.handicap),
            ("CPU", own.cpu == theirs.cpu),
            ("target", own.target == theirs.target),
            ("version of codealign", own.version == theirs.version),
            ("kernels", kernels(self) == kernels(&other)),
        ] {
            ensure!(is_same, "cannot be merged with the samples before it: the {what} changed");
        }
        ensure!(
            !other.seeds.iter().any(|seed| self.seeds.contains(seed)),
            "cannot be merged with the samples before it: it has the same seed, and so the same placements"
        );
        self.seeds.extend(other.seeds);
        for (own, theirs) in self.kernels.iter_mut().zip(other.kernels) {
            own.units.extend(theirs.units);
            own.extremes
                .iter_mut()
                .zip(theirs.extremes)
                .for_each(|(own, theirs)| *own = own.max(theirs));
        }
        Ok(())
    }

    /// Refuses what the analysis could not index or take the logarithm of.
    pub(crate) fn validate(&self) -> Result<()> {
        let policies = self.setup.policies.len();
        ensure!(policies > 0 && !self.kernels.is_empty(), "holds no policies or no kernels");
        for kernel in &self.kernels {
            let is_whole = |arms: &Vec<Timing>| {
                let rounds = arms.first().map_or(0, |arm| arm.nanoseconds.len());
                arms.len() == policies + 1
                    && rounds > 0
                    && arms.iter().all(|arm| arm.nanoseconds.len() == rounds && arm.least() > 0.0)
            };
            let seeds: HashSet<_> = kernel.units.iter().map(|unit| unit.seed).collect();
            let is_sound = kernel.sizes.len() == policies
                && seeds.len() == kernel.units.len()
                && kernel.units.iter().all(|unit| {
                    !unit.placements.is_empty() && unit.placements.iter().all(is_whole)
                });
            ensure!(is_sound, "the samples of {} are incomplete or repeated", kernel.name);
        }
        Ok(())
    }
}
