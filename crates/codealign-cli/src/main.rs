//! The `codealign` command: arguments and rendering.

mod command_line;
mod commands;
mod options;
mod output;
mod pages;
mod tables;

use clap::CommandFactory;
use command_line::Cli;
use std::process::ExitCode;

const BAD_INPUT: u8 = 2;

/// The exit status of a command that makes a check.
fn status(has_passed: bool) -> ExitCode {
    if has_passed { ExitCode::SUCCESS } else { 1.into() }
}

fn main() -> ExitCode {
    let filter = tracing_subscriber::EnvFilter::builder()
        .with_default_directive(tracing_subscriber::filter::LevelFilter::OFF.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(std::io::stderr)
        .without_time()
        .init();
    // Cranelift panics on some IR that it cannot compile. To a user that is bad input.
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = codealign_driver::without_panics(|| {
        let (cli, policy) = Cli::parse_with_policy()?;
        commands::run(cli.command, &policy, Cli::command)
    });
    match outcome {
        Ok(status) => status,

        Err(error) => {
            output::error(&format!("{error:#}"));
            BAD_INPUT.into()
        }
    }
}
