//! One module for each command.

mod audit;
mod bench;
mod cfg;
mod chain;
mod compile;
mod diff;
mod explain;
mod kernels;
mod realign;
mod run;
mod tune;

use crate::arguments::{Cli, POLICY_HELP};
use crate::output;
use anyhow::Result;
use clap::CommandFactory;
use codealign::Policy;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Compile CLIF to an object file, or Wasm to a .cwasm, under a policy
    #[command(after_help = POLICY_HELP)]
    Compile(compile::Options),
    /// Run a CLIF file's `; run:` lines, or a WASI command, under a policy
    #[command(after_help = POLICY_HELP)]
    Run(run::Options),
    /// Show what a set of flags resolves to, and which flag gave each value
    #[command(after_help = POLICY_HELP)]
    Explain(explain::Options),
    /// Show how much of a binary is padding, why, and what another policy would cost
    #[command(after_help = POLICY_HELP)]
    Audit(audit::Options),
    /// Check that alignments survive the compiler, the object, the linker and the loader
    Chain(Box<chain::Options>),
    /// Compare the listings of one input under two policies, or of two binaries
    Diff(diff::Options),
    /// Draw a function's blocks, edges, loops and padding
    #[command(after_help = POLICY_HELP)]
    Cfg(cfg::Options),
    /// Time policies against the first, over many placements and processes
    Bench(bench::Options),
    /// Search for the flags that make your programs fastest, and confirm them
    Tune(tune::Options),
    /// The process that `bench` starts for each set of timings
    #[command(hide = true, name = kernels::WORKER)]
    BenchWorker,
    /// Re-pad an existing Alpha object or archive
    #[command(after_help = POLICY_HELP)]
    Realign(realign::Options),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn run(command: Command, policy: &Policy) -> Result<ExitCode> {
    let succeed = |()| ExitCode::SUCCESS;
    match command {
        Command::Compile(options) => compile::run(&options, policy).map(succeed),
        Command::Run(options) => run::run(&options, policy),
        Command::Explain(options) => explain::run(&options, policy).map(succeed),
        Command::Audit(options) => audit::run(&options, policy),
        Command::Chain(options) => chain::run(&options),
        Command::Diff(options) => diff::run(&options).map(succeed),
        Command::Cfg(options) => cfg::run(&options, policy).map(succeed),
        Command::Bench(options) => bench::run(&options),
        Command::Tune(options) => tune::run(&options).map(succeed),
        // SAFETY: whoever runs this command means to run the code that they feed it.
        Command::BenchWorker => unsafe { codealign_bench::serve() }.map(succeed),
        Command::Realign(options) => realign::run(&options, policy).map(succeed),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "codealign", &mut script);
            output::print(&String::from_utf8(script)?).map(succeed)
        }
    }
}
