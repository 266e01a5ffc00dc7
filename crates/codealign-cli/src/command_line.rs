//! The command line. Policy flags keep GCC's and LLVM's spelling, which clap cannot parse,
//! so the library picks them out first.

use crate::commands::Command;
use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_lex::OsStrExt;
use codealign::{HostFlags, Policy, PolicyError};
use std::ffi::OsString;

/// Apply, compare and audit code-alignment policies.
#[derive(Parser)]
#[command(name = "codealign", version = version(), max_term_width = 100)]
#[command(
    after_help = "Exit status: 0 if all is well, 1 if a check failed, 2 for bad usage or input."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

fn version() -> String {
    format!("{} (Wasmtime {})", env!("CARGO_PKG_VERSION"), codealign_driver::WASMTIME_VERSION)
}

impl Cli {
    /// Parses this process's arguments.
    pub fn parse_with_policy() -> Result<(Self, Policy)> {
        let mut args = std::env::args_os();
        let mut rest: Vec<_> = args.by_ref().take(2).collect();
        let cli = Self::command();
        let mut policy = Policy::default();
        let mut args = args.collect::<Vec<_>>();
        if let Some(command) = rest.get(1).and_then(|name| cli.find_subcommand(name)) {
            let spellings = |option: &clap::Arg| {
                [
                    option.get_short().map(|short| format!("-{short}")),
                    option.get_long().map(|long| format!("--{long}")),
                ]
            };
            let options =
                command.get_arguments().filter(|option| option.get_action().takes_values());
            let with_value: Vec<_> = options.flat_map(spellings).flatten().collect();
            let with_value: Vec<_> = with_value.iter().map(String::as_str).collect();
            // A compiler's users write some of the command's own options with one dash.
            for word in flags_among(&mut args, &with_value) {
                if word.split_once("=").and_then(|(name, _)| name.to_str()).is_some_and(|name| {
                    name.len() > 2 && with_value.contains(&&*format!("-{name}"))
                }) {
                    *word = OsString::from_iter(["-".as_ref(), word.as_os_str()]);
                }
            }
            if command
                .get_after_help()
                .is_some_and(|help| help.to_string().starts_with(crate::commands::TAKES_POLICY))
            {
                (policy, args) = Policy::from_args_beside(
                    args,
                    HostFlags { with_value: &with_value, ..HostFlags::default() },
                )?;
                let is_like_ours = |word: &&mut OsString| {
                    ["-m", "-f", "-O", "-g", "-align", "--align", "-pref"]
                        .iter()
                        .any(|prefix| word.starts_with(prefix))
                };
                if let Some(word) = flags_among(&mut args, &with_value).find(is_like_ours) {
                    return Err(PolicyError::unknown(&word.to_string_lossy()).into());
                }
            }
        }
        rest.extend(args);
        let cli = Self::parse_from(rest);
        policy.read_profiles()?;
        Ok((cli, policy))
    }
}

/// The words before any `--` that are not the value of an option, even if they look like a flag.
fn flags_among<'a>(
    args: &'a mut [OsString],
    with_value: &[&str],
) -> impl Iterator<Item = &'a mut OsString> {
    let mut is_value = false;
    let flags = args.iter_mut().filter(move |word| {
        let is_flag = !is_value;
        is_value = is_flag && with_value.iter().any(|option| word.as_os_str() == *option);
        is_flag
    });
    flags.take_while(|word| *word != "--")
}
