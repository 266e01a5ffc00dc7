//! One module for each command.

mod audit;
mod bench;
mod cfg;
mod chain;
mod compare;
mod compile;
mod diff;
mod explain;
mod import;
mod kernels;
mod profile;
mod realign;
mod run;
mod samples;
mod subjects;
mod tune;

use crate::output;
use anyhow::Result;
use codealign::Policy;
use std::process::ExitCode;

/// The end of a command's help: an example that needs no file of ours.
fn example(line: &str) -> String {
    let module = "echo '(module (func (export \"_start\") (local i32) (loop\n    (br_if 0 (i32.ne (local.tee 0 (i32.add (local.get 0) (i32.const 1))) (i32.const 9))))))' |\n    ";
    format!("Example:\n  {}codealign {line}", if line.contains(" - ") { module } else { "" })
}

/// How the help of a command that takes policy flags starts.
pub const TAKES_POLICY: &str = "Policy flags";
const FOR_INPUTS: &str = "--preset=speed, -fprofile-use=FILE and -malign-loops=N";

/// The same, for a command that takes policy flags such as `some`.
fn with_policy(some: &str, line: &str) -> String {
    format!(
        "{TAKES_POLICY} may be given too, such as {some}.\n`codealign explain --help` lists them.\n\n{}",
        example(line)
    )
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lay out a finished .cwasm, or compile Wasm or CLIF, under a policy
    #[command(after_help = with_policy(FOR_INPUTS, "compile - --preset=fit -S"))]
    Compile(compile::Options),
    /// Run a CLIF file's `; run:` lines, or a Wasm module or component, under a policy
    #[command(after_help = with_policy("--preset=fit and -fprofile-generate=FILE", "run - --preset=fit"))]
    Run(run::Options),
    /// Show what a set of flags resolves to, which flag gave each value, and what a profile matches
    #[command(after_help = format!("{}\n{}", Policy::HELP, example("explain --preset=gcc -malign-loops=5")))]
    Explain(explain::Options),
    /// Read profiles, add them up, or make one from perf's samples
    #[command(subcommand, after_help = example("run - -fprofile-generate && codealign profile show default.profile"))]
    Profile(profile::Command),
    /// Show how much of a binary is padding, why, and what another policy would cost
    #[command(after_help = with_policy(FOR_INPUTS, "audit /bin/sh --what-if '--preset=none'"))]
    Audit(audit::Options),
    /// Check that alignments survive the compiler, the object, the linker and the loader
    #[command(after_help = example("compile - -falign-functions=64 -o /dev/stdout |\n    codealign chain - --require -falign-functions=64"))]
    Chain(Box<chain::Options>),
    /// Say why one build is larger than another, or compare one input under two policies
    #[command(after_help = example("diff - -b '--preset=fit'"))]
    Diff(diff::Options),
    /// Draw a function's blocks, edges, loops and padding
    #[command(after_help = with_policy(FOR_INPUTS, "cfg - --preset=fit"))]
    Cfg(cfg::Options),
    /// Say whether a new build is faster than an old one, with the luck of layout averaged out
    #[command(
        after_help = "Examples:\n  codealign compare old.wasm new.wasm -- input\n  codealign compare old/ new/ --build 'make -B' --run './program input'"
    )]
    Compare(Box<compare::Options>),
    /// Time policies against the first, over many placements and processes
    #[command(after_help = example("bench --kernel store-loop -p '--preset=fit' --time 2"))]
    Bench(bench::Options),
    /// Search for the flags that make your programs fastest, and confirm them
    #[command(after_help = example("tune --kernel store-loop --time 5"))]
    Tune(tune::Options),
    /// The process that `bench` starts for each set of timings
    #[command(hide = true, name = kernels::WORKER)]
    BenchWorker,
    /// Re-pad an existing Alpha object or archive
    #[command(after_help = with_policy("--preset=none and -malign-functions=N", "realign \"$(alpha-linux-gnu-gcc -print-file-name=libm.a)\" --preset=none -o /dev/null"))]
    Realign(realign::Options),
    /// Print a shell's completion script
    #[command(after_help = example("completions bash"))]
    Completions { shell: clap_complete::Shell },
}

/// `grammar` gives the whole command line, for completions.
pub fn run(command: Command, policy: &Policy, grammar: fn() -> clap::Command) -> Result<ExitCode> {
    let succeed = |()| ExitCode::SUCCESS;
    match command {
        Command::Compile(options) => compile::run(&options, policy),
        Command::Profile(command) => profile::run(&command).map(succeed),
        Command::Run(options) => run::run(&options, policy),
        Command::Explain(options) => explain::run(&options, policy),
        Command::Audit(options) => audit::run(&options, policy),
        Command::Chain(options) => chain::run(&options),
        Command::Diff(options) => diff::run(&options),
        Command::Cfg(options) => cfg::run(&options, policy).map(succeed),
        Command::Compare(options) => compare::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Tune(options) => tune::run(&options).map(succeed),
        // SAFETY: whoever runs this command means to run the code that they feed it.
        Command::BenchWorker => unsafe { codealign_bench::serve() }.map(succeed),
        Command::Realign(options) => realign::run(&options, policy).map(succeed),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut grammar(), "codealign", &mut script);
            output::print(&String::from_utf8(script)?).map(succeed)
        }
    }
}
