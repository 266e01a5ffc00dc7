//! `codealign bench`.

use super::kernels::{KernelOptions, seconds};
use super::samples::{NOT_WITH_LOAD, RegressionGate, load_and_merge};
use crate::options::{TableFormat, TargetOption};
use crate::{output, pages, tables};
use anyhow::{Result, ensure};
use codealign::Policy;
use codealign_bench::{Analysis, CONTROL, Experiment, Samples};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const STOCK: &str = "--preset=stock";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    kernels: KernelOptions,
    /// A policy. The first is the baseline; one alone is compared with stock [default: stock and fit]
    #[arg(short, long = "policy", value_name = "FLAGS", allow_hyphen_values = true)]
    policies: Vec<String>,
    #[command(flatten)]
    target: TargetOption,
    /// The time budget
    #[arg(long, value_name = "SECONDS", default_value = "50", value_parser = seconds)]
    time: Duration,
    /// Plot one kernel's time against its start offset; `-o X.svg` draws it
    #[arg(long, conflicts_with_all = ["save", "load", "fail_on_regression", "handicap", "time_identical", "build"])]
    sweep: bool,
    /// Save the raw samples
    #[arg(long, value_name = "SAMPLES.json")]
    save: Option<PathBuf>,
    /// Analyse saved samples and time nothing; several files are merged
    #[arg(long, value_name = "SAMPLES.json", num_args = 1.., conflicts_with_all = ["inputs", "kernels", "policies", "target", "handicap"], conflicts_with_all = NOT_WITH_LOAD)]
    load: Vec<PathBuf>,
    #[command(flatten)]
    gate: RegressionGate,
    /// Judge a policy by its times even where its code is the baseline's
    #[arg(long)]
    time_identical: bool,
    /// Slow the last policy by this much, to see whether this machine can tell
    #[arg(long, value_name = "PCT", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=100))]
    handicap: u8,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: TableFormat,
    /// Where to write the result [default: standard output]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let is_native = options.kernels.run.is_native();
    ensure!(
        !is_native || !options.policies.is_empty(),
        "with --build, give the compiler's flags to try with -p"
    );
    let mut policies: Vec<Policy> = Vec::new();
    if !is_native {
        policies = options.policies.iter().map(|flags| flags.parse()).collect::<Result<_, _>>()?;
    }
    let began = std::time::Instant::now();
    let profiles = policies.iter().flat_map(Policy::profile_inputs).map(PathBuf::from);
    let inputs = options.kernels.files().chain(profiles);
    super::samples::check_outputs(inputs, &options.load, options.save.as_deref(), &options.output)?;
    if options.sweep {
        return sweep(options).map(|()| ExitCode::SUCCESS);
    }
    let samples = match load_and_merge(&options.load, Samples::load, Samples::merge)? {
        Some(samples) => samples,
        None => options.kernels.in_lab(&options.target.get()?, |lab, progress| {
            options.experiment().run(lab, progress)
        })?,
    };
    if let Some(path) = &options.save {
        output::write_file(path, &samples.save()?)?;
    }
    let analysis =
        Analysis::new(&samples, !options.time_identical && samples.setup.handicap == 0.0);
    let budget = options.load.is_empty().then(|| began.elapsed());
    let text = match options.format {
        TableFormat::Text => tables::bench::text(&analysis, budget),
        TableFormat::Json => output::json(&analysis)?,
        TableFormat::Csv => tables::bench::csv(&analysis)?,
        TableFormat::Markdown => tables::bench::markdown(&analysis, budget),
        TableFormat::Html => pages::bench(&analysis, budget),
    };
    output::write_or_print(options.output.as_deref(), &text)?;
    if !options.gate.is_on() {
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(
        analysis.results.iter().all(|row| row.ci.is_some()),
        "--fail-on-regression examined nothing: only the host's code can be timed"
    );
    let is_exercise = samples.setup.handicap > 0.0;
    ensure!(
        is_exercise || analysis.results.iter().any(|row| row.policy != CONTROL && !row.identical),
        "--fail-on-regression compared nothing: every policy gave the baseline's code. To compare one file with another, use `compare`"
    );
    options.gate.judge(&analysis, budget.map(|it| it.as_secs_f64()))
}

fn sweep(options: &Options) -> Result<()> {
    let sweep = options.kernels.in_lab(&options.target.get()?, |lab, progress| {
        options.experiment().sweep(lab, progress)
    })?;
    let is_drawing = options
        .output
        .as_ref()
        .and_then(|path| path.extension())
        .is_some_and(|it| it.eq_ignore_ascii_case("svg"));
    let text = match options.format {
        TableFormat::Text if is_drawing => {
            if !output::is_standard_output(output::or_standard(&options.output)) {
                output::print(&tables::sweep::text(&sweep))?;
            }
            pages::sweep_drawing(&sweep)
        }
        TableFormat::Text => tables::sweep::text(&sweep),
        TableFormat::Json => output::json(&sweep)?,
        TableFormat::Csv => tables::sweep::csv(&sweep)?,
        TableFormat::Markdown => {
            format!("```\n{}```\n", tables::sweep::text(&sweep).replace('`', "'"))
        }
        TableFormat::Html => pages::sweep(&sweep),
    };
    output::write_or_print(options.output.as_deref(), &text)
}

impl Options {
    fn experiment(&self) -> Experiment {
        let policies = match &self.policies[..] {
            [] => vec![STOCK.into(), "--preset=fit".into()],
            [only] if self.kernels.run.is_native() => vec![String::new(), only.clone()],
            [only] if !self.sweep => vec![STOCK.into(), only.clone()],
            several => several.to_vec(),
        };
        Experiment {
            policies,
            budget: self.time,
            seed: self.kernels.run.seed(),
            is_as_built: false,
            handicap: f64::from(self.handicap) / 100.0,
        }
    }
}
