//! One module for each command.

mod compile;
mod explain;
mod run;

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
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn run(command: Command, policy: &Policy) -> Result<ExitCode> {
    let succeed = |()| ExitCode::SUCCESS;
    match command {
        Command::Compile(options) => compile::run(&options, policy).map(succeed),
        Command::Run(options) => run::run(&options, policy),
        Command::Explain(options) => explain::run(&options, policy).map(succeed),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "codealign", &mut script);
            output::print(&String::from_utf8(script)?).map(succeed)
        }
    }
}
