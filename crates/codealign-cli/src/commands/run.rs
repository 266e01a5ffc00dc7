//! `codealign run`.

use crate::arguments::TargetOption;
use crate::{output, status};
use anyhow::{Result, ensure};
use codealign::{OptLevel, Policy};
use codealign_driver::clif::Program;
use codealign_driver::run::{Verdict, run_lines};
use codealign_driver::wasm::{self, Sandbox};
use codealign_driver::{Input, Source, Target};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// A .clif, .wasm or .wat file, or - for standard input. CLIF runs as native code with your rights
    input: PathBuf,
    #[command(flatten)]
    target: TargetOption,
    /// Wasm: the one folder that the program sees, as `.`
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// CLIF: fail a line that runs for longer than this; 0 for no limit
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    timeout: u32,
    /// Wasm: the program's arguments
    #[arg(last = true)]
    args: Vec<String>,
}

pub fn run(options: &Options, policy: &Policy) -> Result<ExitCode> {
    let target = options.target.get()?;
    policy.resolve(target.arch, OptLevel::Speed)?;
    output::check_outputs([&options.input], [output::STANDARD])?;
    let input = Input::load(&options.input)?;
    input.in_context(|| match &input.source {
        Source::Clif(text) => run_clif(text, &target, policy, options),
        Source::Wasm(module) => run_wasm(module, &target, policy, options),
    })
}

fn run_clif(text: &str, target: &Target, policy: &Policy, options: &Options) -> Result<ExitCode> {
    ensure!(
        options.args.is_empty() && options.dir.is_none(),
        "--dir and arguments are for Wasm; CLIF takes its own from `; run:` lines"
    );
    let outcome = run_lines(&Program::parse(text, target)?, target, policy, options.timeout)?;
    outcome.warnings.iter().for_each(output::warning);
    ensure!(!outcome.verdicts.is_empty(), "has no `; run:` or `; print:` line, so nothing was run");
    let (mut text, mut passed, mut failed) = (String::new(), 0, 0);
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
    let name = options.input.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let args: Vec<_> = [name].into_iter().chain(options.args.iter().cloned()).collect();
    let sandbox = Sandbox { args: &args, folder: options.dir.as_deref(), may_write: true };
    match wasm::compile_and_run(module, target, policy, sandbox, output::warning)?.status {
        Ok(code) => Ok((code as u8).into()),
        Err(trap) => {
            output::error(&format!("{}: {}", options.input.display(), trap.root_cause()));
            let backtrace = trap.to_string();
            backtrace.lines().skip(1).for_each(|frame| eprintln!("{}", output::printable(frame)));
            Ok(status(false))
        }
    }
}
