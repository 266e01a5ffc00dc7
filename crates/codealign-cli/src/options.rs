//! The options that several commands share.

use anyhow::{Context, Result};
use clap::ValueEnum;
use codealign_cwasm::ReleaseOptions;
use codealign_driver::wasm::Sandbox;
use codealign_driver::{CwasmSettings, Input, Target};
use std::path::{Path, PathBuf};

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
