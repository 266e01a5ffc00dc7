//! What `bench` and `compare` do with samples: load them, and gate on them.

use crate::options::percentage;
use crate::{output, status};
use anyhow::{Context, Result, bail, ensure};
use codealign_bench::{Analysis, Gate};
use codealign_driver::Input;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// The options that have no meaning beside `--load`, for both commands.
pub const NOT_WITH_LOAD: [&str; 19] = [
    "seed",
    "time",
    "entry",
    "march",
    "wasmtime",
    "timeout",
    "dir",
    "env",
    "stdin",
    "invoke",
    "args",
    "build",
    "run",
    "metric",
    "prepare",
    "ignore_failure",
    "wasm",
    "allow_newer",
    "wasmtime_release",
];

/// Refuses to write the samples or the report over any input.
pub fn check_outputs(
    inputs: impl Iterator<Item = PathBuf>,
    load: &[PathBuf],
    save: Option<&Path>,
    report: &Option<PathBuf>,
) -> Result<()> {
    let report = output::or_standard(report);
    output::check_outputs(inputs, save.into_iter().chain([report]))?;
    // Merged samples may replace one of their parts, but a report may not.
    let streamed = save.filter(|path| !output::is_replaced(path));
    output::check_outputs(load, streamed.into_iter().chain([report]))
}

/// The first of `paths`, with the rest merged in; `None` if there are none.
pub fn load_and_merge<T>(
    paths: &[PathBuf],
    load: fn(&str) -> Result<T>,
    merge: fn(&mut T, T) -> Result<()>,
) -> Result<Option<T>> {
    let mut all = None;
    for path in paths {
        let name = || path.display().to_string();
        let samples = load(&Input::read_text(path)?).with_context(name)?;
        match &mut all {
            Some(all) => merge(all, samples).with_context(name)?,
            None => all = Some(samples),
        }
    }
    Ok(all)
}

/// The `--fail-on-regression` option.
#[derive(clap::Args)]
pub struct RegressionGate {
    /// Exit 1 if any row is shown to be slower by over PCT, which is 0 unless given. Exit 2 if one may be slower by 5 points more
    #[arg(long, value_name = "PCT", num_args = 0..=1, require_equals = true, default_missing_value = "0", value_parser = percentage)]
    fail_on_regression: Option<f64>,
}

impl RegressionGate {
    pub fn is_on(&self) -> bool {
        self.fail_on_regression.is_some()
    }

    /// `seconds` is the `--time` that gave `analysis`, if that is known.
    pub fn judge(&self, analysis: &Analysis, seconds: Option<f64>) -> Result<ExitCode> {
        let threshold = self.fail_on_regression.unwrap_or_default() / 100.0;
        match Gate::of(analysis, threshold) {
            Gate::Regressed => return Ok(status(false)),
            Gate::Passed => {}
            Gate::Unsettled { name, worst_ratio, times_longer } => bail!(
                "--fail-on-regression cannot tell: {name} may be as much as {:.1}% slower. {} would settle it",
                (worst_ratio - 1.0) * 100.0,
                crate::tables::bench::longer_run(times_longer, seconds)
            ),
        }
        ensure!(
            !analysis.control_failed(),
            "--fail-on-regression cannot tell: the baseline differed from itself"
        );
        Ok(status(true))
    }
}
