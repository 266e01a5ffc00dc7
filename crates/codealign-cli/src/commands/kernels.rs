//! The options that `bench`, `tune` and `compare` share: what to run, and the lab that runs it.

use crate::options::{CwasmOptions, SandboxOptions};
use crate::output;
use anyhow::{Result, ensure};
use codealign::Arch;
use codealign_bench::{
    Code, Kernel, Lab, Messages, Metric, Progress, Project, Protocol, RunCommand, Scratch, Side,
};
use codealign_driver::Target;
use codealign_driver::wasm::Sandbox;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

pub const WORKER: &str = "bench-worker";

#[derive(clap::Args)]
pub struct KernelOptions {
    /// .clif, .wasm or .wat files, or with --run a .cwasm [default: the built-in suite]. CLIF runs as native code with
    /// your rights; Wasm can read its own folder
    #[arg(conflicts_with = "build")]
    pub inputs: Vec<PathBuf>,
    /// Run this kernel of the built-in suite
    #[arg(long = "kernel", value_name = "NAME", conflicts_with_all = ["build", "run"])]
    kernels: Vec<String>,
    #[command(flatten)]
    pub run: RunOptions,
}

/// How programs are built and run.
#[derive(clap::Args)]
pub struct RunOptions {
    /// Native: the shell command that builds and links the program. {flags} stands for a policy's flags, which are the compiler's own. With {seed} in it, it runs once for each placement
    #[arg(long, value_name = "COMMAND", requires = "run", conflicts_with_all = ["entry", "dir", "invoke", "march", "wasmtime", "wasm", "allow_newer", "wasmtime_release"])]
    build: Option<String>,
    /// The command to time, which no shell reads. Its first word may be a program that the build made. {dir} stands for the side's folder, and {cwasm} for the placed module
    #[arg(long, value_name = "WORDS", conflicts_with_all = ["entry", "dir", "invoke"])]
    run: Option<RunCommand>,
    /// What to compare: wall, cpu, a regular expression with the groups value, name and unit, or auto: the figures of Google Benchmark, criterion, libtest or Go, and otherwise wall
    #[arg(long, value_name = "METRIC", default_value = "auto")]
    metric: Metric,
    /// A shell command to run before each run, untimed
    #[arg(long, value_name = "COMMAND")]
    prepare: Option<String>,
    /// Let the program exit with another status than 0, if it is always the same
    #[arg(long)]
    ignore_failure: bool,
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
    #[command(flatten)]
    cwasm: CwasmOptions,
}

impl RunOptions {
    pub fn seed(&self) -> u64 {
        // Small enough to type, and for any JSON reader to keep exact.
        self.seed.unwrap_or_else(|| rand::random::<u32>().into())
    }

    pub fn is_native(&self) -> bool {
        self.build.is_some()
    }

    /// The files that these options name.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.sandbox.stdin.iter().chain(&self.cwasm.wasm).cloned()
    }

    /// The temporary folder, if programs run as processes.
    pub fn scratch(&self) -> Result<Option<Scratch>> {
        self.run.as_ref().map(|_| Scratch::new()).transpose()
    }

    fn protocol(&self) -> Protocol {
        Protocol {
            metric: self.metric.clone(),
            prepare: self.prepare.clone(),
            ignores_failure: self.ignore_failure,
            ..Protocol::default()
        }
    }

    /// The native program that is built in each of `sides`, if one was asked for.
    pub fn native_kernel(
        &self,
        sides: &[PathBuf],
        scratch: Option<&Scratch>,
    ) -> Result<Option<Kernel>> {
        let (Some(build), Some(run), Some(scratch)) = (&self.build, &self.run, scratch) else {
            return Ok(None);
        };
        let sides = sides.iter().map(|name| Side::find(name, scratch)).collect::<Result<_>>()?;
        let name = run.program().trim_start_matches("{dir}/").trim_start_matches("./");
        let mut kernel =
            Kernel::of(name.into(), Code::Native(Project { build: build.clone(), sides }));
        kernel.sandbox = self.sandbox.get(name)?;
        kernel.run = Some(run.clone());
        kernel.protocol = self.protocol();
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
            kernel.run = self.run.clone();
            kernel.protocol = self.protocol();
            kernel.ensure_can_run()?;
        }
        Ok(())
    }

    /// Runs `work` on `kernels`, under a progress bar.
    pub fn in_lab<T>(
        &self,
        kernels: &[Kernel],
        target: &Target,
        scratch: Option<&Scratch>,
        work: impl FnOnce(&mut Lab, Progress) -> Result<T>,
    ) -> Result<T> {
        let target = &Target { cwasm: self.cwasm.get()?, ..target.clone() };
        let program = std::env::current_exe()?;
        let worker = || {
            let mut command = Command::new(&program);
            command.arg(WORKER);
            command
        };
        let bar = output::progress_bar("timing");
        let warn = |text: &str| bar.suspend(|| output::warning(text));
        let status = |text: &str| bar.set_message(output::printable(text));
        let mut lab = Lab::new(
            kernels,
            target,
            &worker,
            self.timeout,
            scratch,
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
            .chain(self.run.files())
    }

    /// Runs `work` on the kernels, under a progress bar.
    pub fn in_lab<T>(
        &self,
        target: &Target,
        work: impl FnOnce(&mut Lab, Progress) -> Result<T>,
    ) -> Result<T> {
        let scratch = self.run.scratch()?;
        self.run.in_lab(&self.kernels(target, scratch.as_ref())?, target, scratch.as_ref(), work)
    }

    fn kernels(&self, target: &Target, scratch: Option<&Scratch>) -> Result<Vec<Kernel>> {
        if let Some(kernel) = self.run.native_kernel(&[".".into()], scratch)? {
            ensure!(
                target.is_host(),
                "--build makes a program for this machine, so it takes no --target"
            );
            return Ok(vec![kernel]);
        }
        ensure!(
            self.run.run.is_none() || !self.inputs.is_empty(),
            "--run needs --build, or a Wasm file or a .cwasm to run"
        );
        let mut kernels = Kernel::load(&self.inputs)?;
        self.run.equip(&mut kernels)?;
        if self.inputs.is_empty() || !self.kernels.is_empty() {
            let suits = |kernel: &Kernel| target.arch != Arch::Alpha || kernel.is_clif();
            let suite = Kernel::suite(&self.kernels)?.into_iter().filter(suits);
            kernels.extend(suite.map(|kernel| Kernel { protocol: self.run.protocol(), ..kernel }));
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
