//! The options that `bench` and `tune` share: what to run, and the lab that runs it.

use crate::arguments::SandboxOptions;
use crate::output;
use anyhow::{Result, ensure};
use codealign::Arch;
use codealign_bench::{Kernel, Lab, Progress};
use codealign_driver::wasm::Sandbox;
use codealign_driver::{Source, Target};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

pub const WORKER: &str = "bench-worker";

#[derive(clap::Args)]
pub struct KernelOptions {
    /// .clif, .wasm or .wat files [default: the built-in suite]. CLIF runs as native code with
    /// your rights; Wasm can read its own folder
    pub inputs: Vec<PathBuf>,
    /// Run this kernel of the built-in suite
    #[arg(long = "kernel", value_name = "NAME")]
    kernels: Vec<String>,
    /// CLIF: the call to time in place of the `; run:` lines, such as '%f(1, 2) == 3'
    #[arg(long, value_name = "CALL", requires = "inputs")]
    entry: Option<String>,
    /// Decides the placements [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Fail a kernel that runs for longer than this; 0 for no limit
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u32,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

impl KernelOptions {
    pub fn seed(&self) -> u64 {
        // Small enough to type, and for any JSON reader to keep exact.
        self.seed.unwrap_or_else(|| rand::random::<u32>().into())
    }

    /// The files that are read.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.inputs
            .iter()
            .flat_map(|path| [path.clone(), Kernel::expected_output_of(path)])
            .chain(self.sandbox.stdin.clone())
    }

    /// Runs `work` on the kernels, under a progress bar.
    pub fn in_lab<T>(
        &self,
        target: &Target,
        work: impl FnOnce(&mut Lab, Progress) -> Result<T>,
    ) -> Result<T> {
        let (kernels, program) = (self.kernels(target)?, std::env::current_exe()?);
        let worker = || {
            let mut command = Command::new(&program);
            command.arg(WORKER);
            command
        };
        let bar = output::progress_bar("timing");
        let warn = |text: &str| bar.suspend(|| output::warning(text));
        let mut lab = Lab::new(&kernels, target, &worker, self.timeout, &warn);
        bar.set_length(1000);
        let result = work(&mut lab, &|done| bar.set_position((done * 1000.0) as u64));
        bar.finish_and_clear();
        result
    }

    fn kernels(&self, target: &Target) -> Result<Vec<Kernel>> {
        let mut kernels = Kernel::load(&self.inputs)?;
        let sandbox = self.sandbox.get("")?;
        for kernel in &mut kernels {
            let folder = sandbox.folder.clone().or(kernel.sandbox.folder.take());
            kernel.sandbox = Sandbox { name: kernel.name.clone(), folder, ..sandbox.clone() };
            kernel.entry = self.entry.clone();
        }
        if self.inputs.is_empty() || !self.kernels.is_empty() {
            let suits = |kernel: &Kernel| {
                target.arch != Arch::Alpha || matches!(kernel.input.source, Source::Clif(_))
            };
            kernels.extend(Kernel::suite(&self.kernels)?.into_iter().filter(suits));
        }
        let has = |is_wasm| {
            kernels.iter().any(|it| matches!(it.input.source, Source::Wasm(_)) == is_wasm)
        };
        ensure!(
            self.entry.is_none() || has(false),
            "--entry is for CLIF: call a Wasm export with --invoke"
        );
        ensure!(
            self.sandbox == SandboxOptions::default() || (has(true) && !self.inputs.is_empty()),
            "--dir, --env, --stdin, --invoke and arguments are for Wasm files; CLIF takes --entry"
        );
        ensure!(
            !kernels.is_empty(),
            "Wasm cannot be compiled for alpha, which takes scalar CLIF only"
        );
        Ok(kernels)
    }
}

/// Reads a time budget.
pub fn seconds(text: &str) -> Result<Duration, String> {
    const DAY: f64 = 86_400.0;
    let seconds = text.parse().ok().filter(|seconds| (0.0..=DAY).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or(format!("not a number of seconds between 0 and {DAY}"))
}
