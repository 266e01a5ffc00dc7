//! Runs the `; run:` lines of a CLIF file, natively or under qemu-user.
//!
//! The code runs in a child process, so that a trap, a crash or a hang fails its own line
//! and the rest still run.

mod child;
mod dispatch;
mod jit;
mod qemu;
mod relink;

use crate::Target;
use crate::clif::{Linking, Program, Settings};
use crate::saving::Saver;
use anyhow::{Result, ensure};
pub use child::tied_to_parent;
use codealign::Policy;
use cranelift_codegen::data_value::DisplayDataValues;
use cranelift_reader::RunCommand;
pub use dispatch::Call;
pub use jit::{Jit, die_plainly};
pub use qemu::Toolchain;
pub use relink::{Arrangement, Relinker};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// How one line came out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It gave the expected result under every `target` line.
    Passed,
    /// It is a `; print:` line, and this is its call and result.
    Printed(String),
    /// What went wrong.
    Failed(String),
}

/// The result of running a file.
#[derive(Debug, Default)]
pub struct Outcome {
    /// One for each `; run:` or `; print:` line.
    pub verdicts: Vec<Verdict>,
    /// Unmet flags and skipped functions.
    pub warnings: Vec<String>,
}

/// Something that can make calls in a child process.
trait Machine {
    /// Makes `calls` in order, giving each `seconds`. Returns the slots of those that
    /// finished, joined, and how the child ended.
    fn execute(&self, calls: &[Call], seconds: u32) -> Result<(Vec<u8>, ExitStatus)>;
}

/// Runs each line of `program` under each `target` line that the CPU supports. A call that
/// takes over `seconds` fails.
pub fn run_lines(
    program: &Program,
    target: &Target,
    policy: &Policy,
    seconds: u32,
) -> Result<Outcome> {
    let runnable = program.with_dispatcher();
    let calls: Vec<_> = program.runs.iter().map(|run| Call::new(program, run)).collect();
    let mut outcome =
        Outcome { verdicts: vec![Verdict::Passed; calls.len()], warnings: Vec::new() };
    let saver = Saver::new(policy)?;
    for settings in supported_settings(program, target, policy)? {
        let (machine, report): (Box<dyn Machine>, _) = if target.is_host() {
            let (jit, counters) = Jit::new(&runnable, settings, target, policy)?;
            saver.iter().for_each(|saver| saver.watch(counters.clone()));
            let report = jit.report().clone();
            (Box::new(jit), report)
        } else {
            let (linked, report) = qemu::Linked::new(&runnable, settings, target, policy)?;
            (Box::new(linked), report)
        };
        for warning in report.warnings() {
            if !outcome.warnings.contains(&warning) {
                outcome.warnings.push(warning);
            }
        }
        let results = execute_all(&*machine, &calls, seconds)?;
        for ((verdict, run), result) in outcome.verdicts.iter_mut().zip(&program.runs).zip(results)
        {
            if !matches!(verdict, Verdict::Failed(_)) {
                *verdict = judge(program, run, result);
                if let Verdict::Failed(why) = verdict
                    && !settings.features().is_empty()
                {
                    *why += &format!(" (with {})", settings.features());
                }
            }
        }
    }
    saver.map_or(Ok(()), |saver| saver.save())?;
    Ok(outcome)
}

/// The `target` lines that can run here. qemu has every feature.
pub fn supported_settings<'a>(
    program: &'a Program,
    target: &Target,
    policy: &Policy,
) -> Result<Vec<&'a Settings>> {
    let mut supported = Vec::new();
    for settings in &program.settings {
        if !target.is_host() || jit::host_supports(&*settings.isa(target, policy, Linking::Jit)?)? {
            supported.push(settings);
        }
    }
    ensure!(
        !supported.is_empty(),
        "this CPU lacks a feature of every `target {}` line",
        target.arch
    );
    Ok(supported)
}

/// Each call's slots, or why it did not return. A child that dies is replaced.
fn execute_all(
    machine: &dyn Machine,
    calls: &[Call],
    seconds: u32,
) -> Result<Vec<Result<Vec<u8>, String>>> {
    let mut results = Vec::with_capacity(calls.len());
    while results.len() < calls.len() {
        let (output, status) = machine.execute(&calls[results.len()..], seconds)?;
        let mut rest = &output[..];
        for call in &calls[results.len()..] {
            let Some((slots, after)) = rest.split_at_checked(call.bytes().len()) else {
                results.push(Err(describe_death(status, seconds)));
                break;
            };
            results.push(Ok(slots.to_vec()));
            rest = after;
        }
    }
    Ok(results)
}

/// Why a child that was to run for at most `seconds` stopped early.
pub fn describe_death(status: ExitStatus, seconds: u32) -> String {
    match status.signal() {
        Some(libc::SIGALRM) => format!("did not end within {seconds} s"),
        Some(libc::SIGILL | libc::SIGTRAP | libc::SIGFPE) => "trapped".into(),
        Some(_) => format!("crashed ({status})"),
        None => format!("ended the process ({status})"),
    }
}

/// Compares the slots that a call left with what its line expects.
pub fn judge(
    program: &Program,
    run: &crate::clif::Run,
    result: Result<Vec<u8>, String>,
) -> Verdict {
    let values =
        result.map(|slots| dispatch::results(&program.functions[run.function].signature, &slots));
    match (&run.command, values) {
        (command, Err(death)) => Verdict::Failed(format!("{command}: {death}")),
        (RunCommand::Print(call), Ok(values)) => {
            Verdict::Printed(format!("{call} -> {}", DisplayDataValues(&values)))
        }
        (command, Ok(values)) => match command.run(|_, _| Ok(values.clone())) {
            Ok(()) => Verdict::Passed,
            Err(_) => Verdict::Failed(format!("{command}: got {}", DisplayDataValues(&values))),
        },
    }
}
