//! `codealign run`.

use crate::options::{SandboxOptions, TargetOption};
use crate::{output, status};
use anyhow::{Result, ensure};
use codealign::{OptLevel, Policy};
use codealign_driver::clif::Program;
use codealign_driver::run::{Verdict, run_lines};
use codealign_driver::{Input, Source, Target, wasm};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// A .clif, .wasm or .wat file, or - for standard input. CLIF runs as native code with your rights
    input: PathBuf,
    #[command(flatten)]
    target: TargetOption,
    /// Fail a CLIF line, or a Wasm program, that runs for longer; 0 for no limit [default: 30 for CLIF, 0 for Wasm]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub fn run(options: &Options, policy: &Policy) -> Result<ExitCode> {
    let target = options.target.get()?;
    policy.resolve(target.arch, OptLevel::Speed)?;
    let inputs = options.sandbox.stdin.iter().chain([&options.input]);
    // A profile that is not there yet can replace nothing, and its folder is made as the run starts.
    let profiles = BTreeSet::from_iter(policy.profile_outputs().filter(|path| path.exists()));
    output::check_outputs(inputs, profiles.into_iter().chain([output::STANDARD.as_ref()]))?;
    output::check_outputs(policy.profile_inputs(), [output::STANDARD])?;
    let input = Input::load(&options.input)?;
    input.in_context(|| match &input.source {
        Source::Clif(text) => run_clif(text, &target, policy, options),
        Source::Cwasm(_) => {
            anyhow::bail!("a .cwasm runs only in the host that it was compiled for: give the Wasm")
        }
        Source::Wasm(module) => run_wasm(module, &target, policy, options),
    })
}

fn run_clif(text: &str, target: &Target, policy: &Policy, options: &Options) -> Result<ExitCode> {
    ensure!(
        options.sandbox == SandboxOptions::default(),
        "--dir, --env, --stdin, --invoke and arguments are for Wasm; CLIF takes its own from `; run:` lines"
    );
    let outcome =
        run_lines(&Program::parse(text, target)?, target, policy, options.timeout.unwrap_or(30))?;
    outcome.warnings.iter().for_each(output::warning);
    ensure!(!outcome.verdicts.is_empty(), "has no `; run:` or `; print:` line, so nothing was run");
    let mut text = String::new();
    let mut passed = 0;
    let mut failed = 0;
    for verdict in &outcome.verdicts {
        match verdict {
            Verdict::Passed => passed += 1,
            Verdict::Printed(line) => text += &format!("{line}\n"),
            Verdict::Failed(why) => {
                failed += 1;
                text += &format!("FAILED {why}\n");
            }
        }
    }
    output::print(&format!("{text}{passed} passed, {failed} failed\n"))?;
    Ok(status(failed == 0))
}

fn run_wasm(
    module: &[u8],
    target: &Target,
    policy: &Policy,
    options: &Options,
) -> Result<ExitCode> {
    let sandbox =
        options.sandbox.get(&options.input.file_name().unwrap_or_default().to_string_lossy())?;
    let limit =
        options.timeout.filter(|&seconds| seconds > 0).map(|it| Duration::from_secs(it.into()));
    let exit = wasm::compile_and_run(module, target, policy, &sandbox, limit, output::warning)?;
    output::print(&exit.results.iter().map(|result| format!("{result}\n")).collect::<String>())?;
    match exit.status {
        Ok(code) => Ok((code as u8).into()),
        Err(trap) => {
            output::error(&format!("{}: {}", options.input.display(), trap.root_cause()));
            let backtrace = trap.to_string();
            backtrace.lines().skip(1).for_each(|frame| eprintln!("{}", output::printable(frame)));
            Ok(status(false))
        }
    }
}
