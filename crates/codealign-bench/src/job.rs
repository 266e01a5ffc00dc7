//! What passes between the benchmark and a worker process.

use crate::metric::Benchmark;
use crate::process::Launch;
use crate::{Metric, Protocol, Scatter};
use codealign::Spacing;
use codealign_driver::wasm::Sandbox;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// One of the layouts that a program might have had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Placement {
    /// As compiled, starting this far into a line.
    Offset(u8),
    /// With function order, start offset and shifts drawn from a seed, and then turned.
    Seeded { seed: u64, turn: u8 },
}

impl Placement {
    pub const AS_BUILT: Self = Self::Offset(0);

    /// The dead bytes before the first function in a JIT.
    pub fn lead(self) -> usize {
        match self {
            Self::Offset(offset) => offset.into(),
            Self::Seeded { seed, turn } => {
                ChaCha8Rng::seed_from_u64(seed).random_range(0..4096) + usize::from(turn)
            }
        }
    }

    /// What is added within functions. `is_wasm` if their start offsets are not ours to choose.
    pub fn spacing(self, is_wasm: bool) -> Option<Arc<dyn Spacing>> {
        match self {
            Self::Offset(offset) if is_wasm => Some(Arc::new(Scatter::Shift(offset))),
            Self::Offset(_) => None,
            Self::Seeded { seed, turn } => Some(Arc::new(Scatter::Seeded { seed, turn })),
        }
    }
}

/// One policy in one placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Variant {
    /// An index into the job's policies.
    pub policy: usize,
    pub placement: Placement,
    /// Extra time to spend, as a share of its own, to see whether the method notices.
    pub handicap_millionths: u32,
}

impl Variant {
    pub fn new(policy: usize, placement: Placement) -> Self {
        Self { policy, placement, handicap_millionths: 0 }
    }

    /// The position of the first in `group` that has the same code.
    pub fn first_like(&self, group: &[Self]) -> usize {
        let is_like =
            |other: &Self| (other.policy, other.placement) == (self.policy, self.placement);
        group.iter().position(is_like).expect("it is like itself")
    }
}

/// How each variant is timed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Method {
    /// Whether each timing follows a run of the same variant that is not timed. That run takes
    /// back the caches and predictors from the other variants, however many there are.
    pub warms_up: bool,
    pub rounds: usize,
    /// The runs in one timing.
    pub repeats: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Program {
    /// A text for each policy.
    Clif { texts: Vec<String>, entry: Option<String> },
    /// A `.cwasm` for each variant of each group.
    Wasm { modules: Vec<Vec<serde_bytes::ByteBuf>>, sandbox: Sandbox },
    /// A process for each variant of each group.
    Processes { placed: Vec<Vec<Placed>>, stdin: Option<serde_bytes::ByteBuf> },
}

/// A variant that is run as a process.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub launch: Launch,
    /// As in [`Measurement`].
    pub layout: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub program: Program,
    pub policies: Vec<String>,
    /// What an error calls each policy.
    pub arms: Vec<String>,
    /// `-march` and `--wasmtime`.
    pub host_settings: (Option<String>, String),
    /// The variants of a group take turns; the groups run one after another.
    pub groups: Vec<Vec<Variant>>,
    pub method: Method,
    pub protocol: Protocol,
    /// Decides the order of turns.
    pub seed: u64,
    /// The most seconds for one run; 0 for no limit.
    pub timeout: u32,
}

/// What became of one variant.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Measurement {
    /// Each benchmark's value in each round that gave it one.
    pub values: BTreeMap<Benchmark, Vec<f64>>,
    /// The wall time of all the rounds.
    pub time: Duration,
    /// The most memory that a run held, if it was a process.
    pub peak_bytes: Option<u64>,
    /// Equal for variants whose code is the same, and lies alike.
    pub layout: u64,
    /// One for each run, timed or not.
    pub answers: Vec<Answer>,
}

/// What must be the same in every run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Answer {
    /// A checksum of its results or its standard output.
    pub output: u32,
    pub status: i32,
    /// What was read from it.
    pub metric: Metric,
}

/// As in [`Measurement::layout`].
pub(crate) fn layout_of_cwasm(cwasm: &[u8]) -> anyhow::Result<u64> {
    use object::{Object, ObjectSection};
    let file = object::File::parse(cwasm)?;
    let mut sum = crc32fast::Hasher::new();
    for text in file.sections().filter(|section| section.name() == Ok(".text")) {
        sum.update(text.data()?);
    }
    Ok(sum.finalize().into())
}

/// The measurements of each group, or what went wrong.
pub(crate) type Reply = Result<Vec<Vec<Measurement>>, String>;
