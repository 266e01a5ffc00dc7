//! `codealign profile import`.

use crate::options::CwasmOptions;
use anyhow::{Context, Result, ensure};
use codealign::{Detail, Policy, Profile};
use codealign_audit::perf::{Recording, Weight};
use codealign_cwasm::{Cwasm, Samples};
use codealign_driver::{Input, Target, compile};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// What runs in a nanosecond or a cycle, within a small factor. It makes the counts comparable with counters'.
const INSTRUCTIONS_PER_EVENT: f64 = 4.0;
/// A short period would round the counts of rare ways together.
const FEWEST_INSTRUCTIONS_PER_SAMPLE: f64 = 1e5;

#[derive(clap::Args)]
pub struct Options {
    /// What `perf record` wrote
    #[arg(value_name = "perf.data")]
    recording: PathBuf,
    /// The .cwasm that ran, whether it is stock or laid out
    cwasm: PathBuf,
    #[command(flatten)]
    cwasm_options: CwasmOptions,
    /// For a .cwasm that is laid out: Wasmtime's own options, if its Wasm needs any to compile
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    wasmtime: Vec<String>,
    /// The profile to write or replace [default: add to default.profile, as counting does]
    #[arg(short, long, value_name = "OUT")]
    pub output: Option<PathBuf>,
}

impl Options {
    pub fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.recording, &self.cwasm].into_iter().chain(&self.cwasm_options.wasm)
    }
}

pub fn import(options: &Options) -> Result<Profile> {
    let name = || options.cwasm.display().to_string();
    let settings = options.cwasm_options.get()?;
    let bytes = Input::read(&options.cwasm)?;
    let file = settings.read(&bytes).with_context(name)?;
    let recording = Recording::load(&options.recording)?;
    let samples = weigh(&recording.samples_in_cwasm(&options.cwasm, &file)?);
    let profile = if file.provenance().is_none() {
        file.profile_from_samples(&samples, &file)
    } else {
        let wasm = settings.wasm.as_deref().with_context(|| {
            format!("{}: it is laid out, so give the Wasm too, with --wasm", name())
        })?;
        let target =
            Target { wasmtime_flags: options.wasmtime.join(" "), ..file.target().parse()? };
        let input = Input::from_bytes("--wasm".as_ref(), wasm.to_vec())?;
        let stock = compile(&input, &target, &Policy::default(), Detail::Sizes).context(
            "the Wasm must be compiled again: if it needs options, give them with --wasmtime",
        )?;
        let stock = Cwasm::read(&stock.file, Default::default())?.with_its_own_wasm(wasm);
        file.profile_from_samples(&samples, &stock)
    };
    let profile = profile.with_context(name)?;
    ensure!(!profile.is_empty(), "{}: no sample is in a function of the Wasm", name());
    Ok(profile)
}

fn weigh(weights: &BTreeMap<u32, Weight>) -> Samples {
    let total: Weight = weights.values().copied().sum();
    let period = (total.period as f64 / total.samples as f64).max(1.0);
    Samples {
        by_offset: weights
            .iter()
            .map(|(&offset, it)| (offset, it.period as f64 / period))
            .collect(),
        instructions_per_sample: (period * INSTRUCTIONS_PER_EVENT)
            .max(FEWEST_INSTRUCTIONS_PER_SAMPLE),
    }
}
