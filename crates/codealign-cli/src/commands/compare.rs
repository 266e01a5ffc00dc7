//! `codealign compare`.

use super::kernels::{RunOptions, seconds};
use super::samples::{NOT_WITH_LOAD, RegressionGate, load_and_merge};
use crate::options::{HostOptions, TableFormat};
use crate::tables::compare::Answer;
use crate::{output, pages, status};
use anyhow::{Context, Result, ensure};
use codealign::Policy;
use codealign_bench::{Code, Comparison, ComparisonSamples, Kernel, OutputCheck};
use codealign_driver::{Input, Source, Target};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// CLIF, Wasm or a .cwasm; or with --build, a folder or a git revision
    #[arg(required_unless_present = "load")]
    old: Option<PathBuf>,
    /// The same, after the change
    #[arg(required_unless_present = "load")]
    new: Option<PathBuf>,
    /// The flags for both sides [default: none]
    #[arg(
        short,
        long,
        value_name = "FLAGS",
        allow_hyphen_values = true,
        default_value = "",
        hide_default_value = true
    )]
    policy: String,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    host: HostOptions,
    /// The time budget, which does not cover builds
    #[arg(long, value_name = "SECONDS", default_value = "50", value_parser = seconds)]
    time: Duration,
    /// Save the raw samples
    #[arg(long, value_name = "SAMPLES.json")]
    save: Option<PathBuf>,
    /// Analyse saved samples and time nothing; several files are merged
    #[arg(long, value_name = "SAMPLES.json", num_args = 1.., conflicts_with_all = ["old", "new", "policy", "ignore_output"], conflicts_with_all = NOT_WITH_LOAD)]
    load: Vec<PathBuf>,
    #[command(flatten)]
    gate: RegressionGate,
    /// Go on even if the two sides print different things
    #[arg(long)]
    ignore_output: bool,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: TableFormat,
    /// Where to write the result [default: standard output]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let policy: Policy =
        if options.run.is_native() { Policy::default() } else { options.policy.parse()? };
    let sides = options.old.iter().chain(&options.new).cloned();
    let inputs = sides.chain(options.run.files()).chain(policy.profile_inputs().map(PathBuf::from));
    super::samples::check_outputs(inputs, &options.load, options.save.as_deref(), &options.output)?;
    let loaded = load_and_merge(&options.load, ComparisonSamples::load, ComparisonSamples::merge)?;
    let samples = loaded.map_or_else(|| take_samples(options), Ok)?;
    if let Some(path) = &options.save {
        output::write_file(path, &samples.save()?)?;
    }
    let answer = Answer {
        comparison: Comparison::new(&samples),
        names: samples.sides,
        seconds: samples.seconds,
    };
    let text = match options.format {
        TableFormat::Text => answer.text(),
        TableFormat::Json => output::json(&answer.comparison)?,
        TableFormat::Csv => answer.csv()?,
        TableFormat::Markdown => answer.markdown(),
        TableFormat::Html => pages::compare(&answer),
    };
    output::write_or_print(options.output.as_deref(), &text)?;
    if !options.gate.is_on() {
        return Ok(status(true));
    }
    let analysis = answer.comparison.overall.analysis.as_ref();
    let analysis =
        analysis.context("--fail-on-regression cannot tell: the code cannot be moved")?;
    options.gate.judge(analysis, Some(answer.seconds))
}

fn take_samples(options: &Options) -> Result<ComparisonSamples> {
    let sides = [&options.old, &options.new].map(|side| side.clone().expect("clap requires it"));
    let scratch = options.run.scratch()?;
    let native = options.run.native_kernel(&sides, scratch.as_ref())?;
    let mut kernel = native.map_or_else(|| compiled(options, &sides), Ok)?;
    kernel.protocol.output_check =
        if options.ignore_output { OutputCheck::None } else { OutputCheck::Equal };
    let target = options.host.apply(Target::host()?)?;
    options.run.in_lab(&[kernel], &target, scratch.as_ref(), |lab, progress| {
        let names = sides.map(|side| side.display().to_string());
        ComparisonSamples::take(
            lab,
            names,
            &options.policy,
            options.time,
            options.run.seed(),
            progress,
        )
    })
}

fn compiled(options: &Options, [old, new]: &[PathBuf; 2]) -> Result<Kernel> {
    for side in [old, new] {
        let is_native = side.is_dir()
            || (side.is_file()
                && std::fs::read(side).is_ok_and(|it| {
                    codealign_audit::is_binary(&it) && !codealign_cwasm::is_cwasm(&it)
                }));
        ensure!(
            !is_native,
            "{}: a native program must be linked again: give two folders, with --build and --run",
            side.display()
        );
    }
    let inputs = vec![Input::load(old)?, Input::load(new)?];
    let is_clif = |side: usize| matches!(inputs[side].source, Source::Clif(_));
    ensure!(is_clif(0) == is_clif(1), "one side is CLIF and the other is Wasm");
    let name = old.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let mut kernel = [Kernel::of(name, Code::Compiled(inputs))];
    // Both sides must see one folder: their own if they share it, and otherwise the current one.
    let shared = old.parent().filter(|&folder| Some(folder) == new.parent());
    kernel[0].sandbox.folder = Some(Path::new(".").join(shared.unwrap_or("".as_ref())).into());
    options.run.equip(&mut kernel)?;
    let [kernel] = kernel;
    Ok(kernel)
}
