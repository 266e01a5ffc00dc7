//! The options that `bench`, `tune` and `compare` share: what to run, and the lab that runs it.

use crate::arguments::SandboxOptions;
use crate::output;
use anyhow::{Context, Result, ensure};
use codealign::Arch;
use codealign_bench::{Code, Kernel, Lab, Messages, Progress, Project};
use codealign_driver::Target;
use codealign_driver::wasm::Sandbox;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

pub const WORKER: &str = "bench-worker";

#[derive(clap::Args)]
pub struct KernelOptions {
    /// .clif, .wasm or .wat files [default: the built-in suite]. CLIF runs as native code with
    /// your rights; Wasm can read its own folder
    #[arg(conflicts_with = "build")]
    pub inputs: Vec<PathBuf>,
    /// Run this kernel of the built-in suite
    #[arg(long = "kernel", value_name = "NAME", conflicts_with = "build")]
    kernels: Vec<String>,
    #[command(flatten)]
    pub run: RunOptions,
}

/// How programs are built and run.
#[derive(clap::Args)]
pub struct RunOptions {
    /// Native: the shell command that builds and links the program. {flags} stands for a policy's flags, which are the compiler's own
    #[arg(long, value_name = "COMMAND", requires = "run", conflicts_with_all = ["entry", "dir", "invoke", "march", "wasmtime"])]
    build: Option<String>,
    /// Native: the program, as a path in the build's folder, and its arguments. No shell reads this
    #[arg(long, value_name = "WORDS", requires = "build")]
    run: Option<String>,
    /// CLIF: the call to time in place of the `; run:` lines, such as '%f(1, 2) == 3'
    #[arg(long, value_name = "CALL")]
    entry: Option<String>,
    /// Decides the placements [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Fail a program that runs for longer than this; 0 for no limit
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u32,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

impl RunOptions {
    pub fn seed(&self) -> u64 {
        // Small enough to type, and for any JSON reader to keep exact.
        self.seed.unwrap_or_else(|| rand::random::<u32>().into())
    }

    pub fn is_native(&self) -> bool {
        self.build.is_some()
    }

    pub fn stdin(&self) -> Option<PathBuf> {
        self.sandbox.stdin.clone()
    }

    /// The native program that is built in each of `folders`, if one was asked for.
    pub fn native_kernel(&self, folders: Vec<PathBuf>) -> Result<Option<Kernel>> {
        let Some((build, run)) = self.build.clone().zip(self.run.as_ref()) else { return Ok(None) };
        let words = shlex::split(run).context("--run has a quote that is not closed")?;
        let (program, arguments) = words.split_first().context("--run needs a program")?;
        let project = Project { build, program: program.into(), folders };
        ensure!(
            project.folders.len() == 1 || project.program.is_relative(),
            "--run names its program within each side's folder, so the path cannot be absolute"
        );
        let mut kernel = Kernel::of(program.trim_start_matches("./").into(), Code::Native(project));
        kernel.sandbox = self.sandbox.get(program)?;
        kernel.sandbox.args.splice(..0, arguments.iter().cloned());
        Ok(Some(kernel))
    }

    /// Gives the user's CLIF and Wasm what the options say.
    pub fn equip(&self, kernels: &mut [Kernel]) -> Result<()> {
        let has = |is_clif| kernels.iter().any(|it| it.is_clif() == is_clif);
        ensure!(
            self.entry.is_none() || has(true),
            "--entry is for CLIF files: call a Wasm export with --invoke"
        );
        ensure!(
            self.sandbox == SandboxOptions::default() || has(false),
            "--dir, --env, --stdin, --invoke and arguments are for Wasm files; CLIF takes --entry"
        );
        let sandbox = self.sandbox.get("")?;
        for kernel in kernels {
            let folder = sandbox.folder.clone().or(kernel.sandbox.folder.take());
            kernel.sandbox = Sandbox { name: kernel.name.clone(), folder, ..sandbox.clone() };
            kernel.entry = self.entry.clone();
        }
        Ok(())
    }

    /// Runs `work` on `kernels`, under a progress bar.
    pub fn in_lab<T>(
        &self,
        kernels: &[Kernel],
        target: &Target,
        work: impl FnOnce(&mut Lab, Progress) -> Result<T>,
    ) -> Result<T> {
        let program = std::env::current_exe()?;
        let worker = || {
            let mut command = Command::new(&program);
            command.arg(WORKER);
            command
        };
        let bar = output::progress_bar("timing");
        let (warn, status) = (
            |text: &str| bar.suspend(|| output::warning(text)),
            |text: &str| bar.set_message(output::printable(text)),
        );
        let mut lab = Lab::new(
            kernels,
            target,
            &worker,
            self.timeout,
            Messages { warn: &warn, status: &status },
        );
        bar.set_length(1000);
        let result = work(&mut lab, &|done| bar.set_position((done * 1000.0) as u64));
        bar.finish_and_clear();
        result
    }
}

impl KernelOptions {
    /// The files that are read.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.inputs
            .iter()
            .flat_map(|path| [path.clone(), Kernel::expected_output_of(path)])
            .chain(self.run.stdin())
    }

    /// Runs `work` on the kernels, under a progress bar.
    pub fn in_lab<T>(
        &self,
        target: &Target,
        work: impl FnOnce(&mut Lab, Progress) -> Result<T>,
    ) -> Result<T> {
        self.run.in_lab(&self.kernels(target)?, target, work)
    }

    fn kernels(&self, target: &Target) -> Result<Vec<Kernel>> {
        if let Some(kernel) = self.run.native_kernel(vec![".".into()])? {
            ensure!(
                target.is_host(),
                "--build makes a program for this machine, so it takes no --target"
            );
            return Ok(vec![kernel]);
        }
        let mut kernels = Kernel::load(&self.inputs)?;
        self.run.equip(&mut kernels)?;
        if self.inputs.is_empty() || !self.kernels.is_empty() {
            let suits = |kernel: &Kernel| target.arch != Arch::Alpha || kernel.is_clif();
            kernels.extend(Kernel::suite(&self.kernels)?.into_iter().filter(suits));
        }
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
