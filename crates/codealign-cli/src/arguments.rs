//! The command line. Policy flags keep GCC's and LLVM's spelling, which clap cannot parse,
//! so the library picks them out first.

use crate::commands::Command;
use anyhow::Result;
use clap::{CommandFactory, Parser, ValueEnum};
use codealign::{Policy, PolicyError};
use codealign_driver::Target;
use std::ffi::OsString;

/// The help for the commands that take policy flags.
pub const POLICY_HELP: &str = "\
Policy flags:
  --preset=NAME                   stock (default), fit, gcc, gcc-2.95, llvm, ryujit, none, size
  -malign-functions=N             Align functions to 2^N bytes
  -malign-jumps=N                 Align blocks that nothing falls into to 2^N bytes
  -malign-loops=N                 Align the top of each loop to 2^N bytes
  -falign-X[=n[:m[:n2[:m2]]]]     As GCC, in bytes; X is functions, jumps, loops or labels
  -fno-align-X                    Turn that alignment off
  -flimit-function-alignment      Pad a function by less than its own size
  -fmin-function-alignment=n      Align every function to at least n bytes
  -align-all-functions=N, -align-all-blocks=N, -align-all-nofallthru-blocks=N
                                  As LLVM, to 2^N bytes
  -max-bytes-for-alignment=S      Pad a block or loop by at most S bytes
  -prefalign=N                    Align each function by its size, to at most 2^N bytes
  -mshort-branches                x86-64: use 8-bit branches where they reach
  -mbranches-within-32B-boundaries
                                  x86-64: keep branches and fused pairs off 32-byte boundaries
  -ffit-loops[=LINE]              Put each inner loop on no more lines than its size needs
  --fill=nop|trap|HEX             The bytes of padding that never runs
  -O0, -O1, -O2 (default), -O3, -Os
                                  -O0 drops a preset's jump and loop alignment; -Os all of it
  -g, -gdwarf, -gcoff             -gcoff drops a preset's jump and loop alignment
  --strict                        Fail on a skipped function or an unmet flag
  --no-check                      Do not run the checker on the aligned code";

/// Apply, compare and audit code-alignment policies.
#[derive(Parser)]
#[command(name = "codealign", version, max_term_width = 100)]
#[command(
    after_help = "Exit status: 0 if all is well, 1 if a check failed, 2 for bad usage or input."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

/// The `--target` option.
#[derive(clap::Args)]
pub struct TargetOption {
    /// x86_64, aarch64, alpha, or a triple [default: the host]
    #[arg(long)]
    target: Option<Target>,
}

impl TargetOption {
    pub fn get(&self) -> Result<Target> {
        self.target.clone().map_or_else(Target::host, Ok)
    }
}

/// How a report is written.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// How a table is written.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum TableFormat {
    #[default]
    Text,
    Json,
    Csv,
    Html,
}

/// The `--filter` option.
#[derive(clap::Args)]
pub struct FilterOption {
    /// Only the symbols whose name matches this regular expression
    #[arg(long, value_name = "REGEX")]
    filter: Option<regex::Regex>,
}

impl FilterOption {
    pub fn get(&self) -> Option<impl Fn(&str) -> bool + Sync> {
        self.filter.as_ref().map(|filter| |name: &str| filter.is_match(name))
    }
}

/// The `--top` option.
#[derive(clap::Args)]
pub struct TopOption {
    /// The most rows to show in each list; 0 for all
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    top: usize,
}

impl TopOption {
    pub fn get(&self) -> usize {
        if self.top == 0 { usize::MAX } else { self.top }
    }
}

impl Cli {
    /// Parses this process's arguments.
    pub fn parse_with_policy() -> Result<(Self, Policy)> {
        let mut args = std::env::args_os();
        let mut rest: Vec<_> = args.by_ref().take(2).collect();
        let mut policy = Policy::default();
        let cli = Self::command();
        if let Some(command) = rest.get(1).and_then(|name| cli.find_subcommand(name))
            && command.get_after_help().is_some_and(|help| help.to_string().contains(POLICY_HELP))
        {
            rest.extend(take_policy(command, &mut args, &mut policy)?);
        }
        rest.extend(args);
        Ok((Self::parse_from(rest), policy))
    }
}

/// Moves policy flags from `args` into `policy`, and returns the rest. The value of one of
/// the command's own options is never a flag, even if it looks like one.
fn take_policy(
    command: &clap::Command,
    args: &mut impl Iterator<Item = OsString>,
    policy: &mut Policy,
) -> Result<Vec<OsString>> {
    let takes_value = |word: &OsString| {
        let mut options =
            command.get_arguments().filter(|option| option.get_action().takes_values());
        options.any(|option| {
            let names = [
                option.get_short().map(|short| format!("-{short}")),
                option.get_long().map(|long| format!("--{long}")),
            ];
            names.iter().flatten().any(|name| word == name.as_str())
        })
    };
    let mut rest = Vec::new();
    loop {
        let mut stop = None;
        let run = args.by_ref().map_while(|word| {
            if word == "--" || takes_value(&word) {
                stop = Some(word);
                return None;
            }
            Some(word)
        });
        for word in policy.take_flags(run.collect::<Vec<_>>())? {
            let text = word.to_string_lossy();
            if ["-m", "-f", "-O", "-g", "-align", "--align", "-pref"]
                .iter()
                .any(|prefix| text.starts_with(prefix))
            {
                return Err(PolicyError::unknown(&text).into());
            }
            rest.push(word);
        }
        match stop {
            None => return Ok(rest),
            Some(word) if word == "--" => return Ok(rest.into_iter().chain([word]).collect()),
            Some(option) => rest.extend([option].into_iter().chain(args.next())),
        }
    }
}
