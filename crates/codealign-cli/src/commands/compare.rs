//! `codealign compare`.

use super::kernels::{RunOptions, seconds};
use crate::arguments::{HostOptions, TableFormat};
use crate::tables::compare::Answer;
use crate::{output, pages, status};
use anyhow::{Result, ensure};
use codealign::Policy;
use codealign_bench::{Code, Comparison, Kernel, OutputCheck, Verdict};
use codealign_driver::{Input, Source, Target};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// CLIF or Wasm; or with --build, a folder
    old: PathBuf,
    /// The same, after the change
    new: PathBuf,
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
    /// Exit with 1 if NEW is shown to be slower
    #[arg(long)]
    fail_on_regression: bool,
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
    let sides = [options.old.clone(), options.new.clone()];
    let policy: Policy =
        if options.run.is_native() { Policy::default() } else { options.policy.parse()? };
    let inputs = sides
        .iter()
        .cloned()
        .chain(options.run.stdin())
        .chain(policy.profile_inputs().map(PathBuf::from));
    output::check_outputs(inputs, [output::or_standard(&options.output)])?;
    let mut kernel =
        options.run.native_kernel(sides.to_vec())?.map_or_else(|| compiled(options), Ok)?;
    kernel.output_check =
        if options.ignore_output { OutputCheck::None } else { OutputCheck::Equal };
    let comparison =
        options.run.in_lab(&[kernel], &options.host.apply(Target::host()?)?, |lab, progress| {
            Comparison::run(lab, &options.policy, options.time, options.run.seed(), progress)
        })?;
    let answer = Answer {
        names: sides.map(|side| side.display().to_string()),
        comparison,
        budget: options.time,
    };
    let text = match options.format {
        TableFormat::Text => answer.text(),
        TableFormat::Json => output::json(&answer.comparison)?,
        TableFormat::Csv => answer.csv()?,
        TableFormat::Markdown => answer.markdown(),
        TableFormat::Html => pages::compare(&answer),
    };
    output::write_or_print(options.output.as_deref(), &text)?;
    if !options.fail_on_regression {
        return Ok(status(true));
    }
    let overall = &answer.comparison.overall;
    ensure!(overall.ci.is_some(), "--fail-on-regression cannot tell: the code cannot be moved");
    let is_slower = overall.verdict == Verdict::Slower;
    ensure!(
        is_slower || !answer.control_failed(),
        "--fail-on-regression cannot tell: the old side differed from itself"
    );
    Ok(status(!is_slower))
}

fn compiled(options: &Options) -> Result<Kernel> {
    for side in [&options.old, &options.new] {
        let is_native = side.is_dir()
            || (side.is_file()
                && std::fs::read(side).is_ok_and(|it| codealign_audit::is_binary(&it)));
        ensure!(
            !is_native,
            "{}: a native program must be linked again: give two folders, with --build and --run",
            side.display()
        );
    }
    let inputs = vec![Input::load(&options.old)?, Input::load(&options.new)?];
    let [old, new] = [0, 1].map(|side| matches!(inputs[side].source, Source::Clif(_)));
    ensure!(old == new, "one side is CLIF and the other is Wasm");
    let name = options.old.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let mut kernel = [Kernel::of(name, Code::Compiled(inputs))];
    // Both sides must see one folder: their own if they share it, and otherwise the current one.
    let shared = options.old.parent().filter(|&folder| Some(folder) == options.new.parent());
    kernel[0].sandbox.folder = Some(Path::new(".").join(shared.unwrap_or("".as_ref())).into());
    options.run.equip(&mut kernel)?;
    let [kernel] = kernel;
    Ok(kernel)
}
