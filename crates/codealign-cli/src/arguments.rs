//! The command line. Policy flags keep GCC's and LLVM's spelling, which clap cannot parse,
//! so the library picks them out first.

use crate::commands::Command;
use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, ValueEnum};
use clap_lex::OsStrExt;
use codealign::{HostFlags, Policy, PolicyError};
use codealign_cwasm::ReleaseOptions;
use codealign_driver::wasm::Sandbox;
use codealign_driver::{CwasmSettings, Input, Target};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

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

/// The options that say what code is compiled for.
#[derive(clap::Args)]
pub struct TargetOption {
    /// x86_64, aarch64, alpha, or a triple [default: the host]
    #[arg(long)]
    target: Option<Target>,
    #[command(flatten)]
    host: HostOptions,
}

impl TargetOption {
    pub fn get(&self) -> Result<Target> {
        self.host.apply(self.target.clone().map_or_else(Target::host, Ok)?)
    }
}

/// The same for a command whose input may be a finished `.cwasm`.
#[derive(clap::Args)]
pub struct InputOptions {
    #[command(flatten)]
    target: TargetOption,
    #[command(flatten)]
    cwasm: CwasmOptions,
}

impl InputOptions {
    pub fn get(&self) -> Result<Target> {
        Ok(Target { cwasm: self.cwasm.get()?, ..self.target.get()? })
    }

    /// The file that `--wasm` names.
    pub fn wasm(&self) -> Option<&Path> {
        self.cwasm.wasm.as_deref()
    }
}

/// What a user can say of a `.cwasm`.
#[derive(clap::Args)]
pub struct CwasmOptions {
    /// For a .cwasm: the Wasm that it was compiled from, for whole names, branch hints and profiles
    #[arg(long, value_name = "FILE")]
    pub wasm: Option<PathBuf>,
    /// For a .cwasm: go on with a later Wasmtime than codealign knows, under all the same checks
    #[arg(long)]
    allow_newer: bool,
    /// For a .cwasm: the release of Wasmtime, if the host writes a version string of its own
    #[arg(long, value_name = "N")]
    wasmtime_release: Option<u32>,
}

impl CwasmOptions {
    pub fn get(&self) -> Result<CwasmSettings> {
        let release =
            ReleaseOptions { release: self.wasmtime_release, allows_newer: self.allow_newer };
        CwasmSettings::new(release, self.wasm.as_deref())
    }
}

/// The settings of the host that will run the code.
#[derive(clap::Args)]
pub struct HostOptions {
    /// A Cranelift CPU preset, such as x86-64-v3, or native. `-march=CPU` is the same
    #[arg(long, value_name = "CPU", overrides_with = "march")]
    march: Option<String>,
    /// Wasmtime's own -W, -O, -C and -D options, such as '-W epoch-interruption=y'; may be repeated
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    wasmtime: Vec<String>,
}

impl HostOptions {
    pub fn apply(&self, target: Target) -> Result<Target> {
        let target =
            Target { cpu: self.march.clone(), wasmtime_flags: self.wasmtime.join(" "), ..target };
        target.cpu_preset()?;
        Ok(target)
    }
}

/// The options of every command that runs Wasm.
#[derive(clap::Args, Default, PartialEq)]
pub struct SandboxOptions {
    /// Wasm: the one folder that the program sees, as `.`, and may write to
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// Set a variable of the program's environment; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// The program's standard input
    #[arg(long, value_name = "FILE")]
    pub stdin: Option<PathBuf>,
    /// Wasm: the export to call in place of the program's main, such as 'f(1, 2)'
    #[arg(long, value_name = "CALL")]
    invoke: Option<String>,
    /// The program's arguments
    #[arg(last = true)]
    args: Vec<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("give NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

impl SandboxOptions {
    /// The sandbox of the program called `name`.
    pub fn get(&self, name: &str) -> Result<Sandbox> {
        Ok(Sandbox {
            name: name.into(),
            args: self.args.clone(),
            env: self.env.clone(),
            stdin: self.stdin.as_deref().map(Input::read).transpose()?,
            folder: self.dir.clone().map(Into::into),
            may_write: self.dir.is_some(),
            invoke: self.invoke.clone(),
        })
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
    Markdown,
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

pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let value = text.trim_end_matches('%').parse().ok();
    value.filter(|value| (0.0..=100.0).contains(value)).ok_or("give a number from 0 to 100")
}

/// The `--perf` option.
#[derive(clap::Args)]
pub struct PerfOption {
    /// Weigh the code by the samples of `perf record`
    #[arg(long, value_name = "perf.data")]
    pub perf: Option<PathBuf>,
}

impl PerfOption {
    pub fn weigh(&self, audit: &mut codealign_audit::Audit) -> Result<()> {
        self.perf
            .iter()
            .try_for_each(|path| audit.weigh(&codealign_audit::perf::Recording::load(path)?))
    }
}

/// The `--min-profile-coverage` option.
#[derive(clap::Args)]
pub struct CoverageGate {
    /// Exit 1 if less than this percentage of the profile's counts find their branch
    #[arg(long, value_name = "PCT", value_parser = percentage)]
    min_profile_coverage: Option<f64>,
}

impl CoverageGate {
    /// Whether `profile` passes. If not, says so.
    pub fn passes(&self, profile: Option<codealign::ProfileTotals>) -> Result<bool> {
        let Some(least) = self.min_profile_coverage else { return Ok(true) };
        let percent = 100.0
            * profile
                .context(
                    "--min-profile-coverage examined nothing: it needs a program and -fprofile-use",
                )?
                .profile_coverage;
        if percent < least {
            crate::output::error(&format!(
                "the profile's coverage is {:.1}%, under the limit of {least}%",
                (percent * 10.0).floor() / 10.0
            ));
        }
        Ok(percent >= least)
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
        let (cli, mut policy, mut args) =
            (Self::command(), Policy::default(), args.collect::<Vec<_>>());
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
