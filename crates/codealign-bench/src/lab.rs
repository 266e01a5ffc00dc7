//! Builds variants of the kernels, and has worker processes time them.

use crate::job::{Job, Measurement, Method, Placed, Program, Reply, Variant};
use crate::kernel::Code;
use crate::native::{Build, Site};
use crate::process::{CWASM, last_words};
use crate::{Kernel, RunCommand, Scratch};
use anyhow::{Context, Result, anyhow, bail, ensure};
use codealign::wasmtime::Recording;
use codealign::{Detail, OptLevel, Policy, Report, Totals};
use codealign_driver::run::{describe_death, tied_to_parent};
use codealign_driver::wasm::WasmtimeOptions;
use codealign_driver::{Input, Source, Target, compile, temporary_file};
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

/// One side of one kernel, under some flags.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Arm {
    kernel: usize,
    side: usize,
    flags: String,
}

/// What decides Wasmtime's compilation of an arm.
#[derive(PartialEq, Eq, Hash)]
struct Compilation {
    kernel: usize,
    side: usize,
    opt_level: Option<OptLevel>,
}

impl Arm {
    fn input<'a>(&self, kernels: &'a [Kernel]) -> &'a Input {
        &kernels[self.kernel].inputs()[self.side]
    }

    fn compilation(&self, policy: &Policy) -> Compilation {
        Compilation { kernel: self.kernel, side: self.side, opt_level: policy.opt_level() }
    }
}

/// What a lab tells its user.
#[derive(Clone, Copy)]
pub struct Messages<'a> {
    /// Hears of unmet flags, skipped functions and a budget that is too small, once each.
    pub warn: &'a dyn Fn(&str),
    /// Hears what the lab is busy with.
    pub status: &'a dyn Fn(&str),
}

/// The kernels, and the means to run them.
pub struct Lab<'a> {
    pub(crate) kernels: &'a [Kernel],
    pub(crate) target: Target,
    worker: &'a dyn Fn() -> Command,
    timeout: u32,
    /// Each side of each Wasm kernel, compiled once for each `-O` level that was asked for.
    recordings: HashMap<Compilation, Recording<'a>>,
    builds: HashMap<Arm, Build>,
    /// For kernels that run as processes.
    scratch: Option<&'a Scratch>,
    /// The time spent in native builds, which no budget covers.
    pub(crate) build_time: Duration,
    sizes: HashMap<Arm, Totals>,
    /// Profiles are read once.
    policies: HashMap<String, Policy>,
    messages: Messages<'a>,
    warnings: Vec<String>,
    has_judged_budget: bool,
    /// The part of the user's budget that the first experiment gets.
    pub(crate) first_share: f64,
}

impl<'a> Lab<'a> {
    /// `worker` makes a command that calls [`serve`](crate::serve). A run that takes over
    /// `timeout` seconds fails, unless that is 0. A kernel that has a command to run it needs `scratch`.
    pub fn new(
        kernels: &'a [Kernel],
        target: &Target,
        worker: &'a dyn Fn() -> Command,
        timeout: u32,
        scratch: Option<&'a Scratch>,
        messages: Messages<'a>,
    ) -> Self {
        Self {
            kernels,
            target: Target { is_default: target.is_host(), ..target.clone() },
            worker,
            timeout,
            recordings: HashMap::new(),
            builds: HashMap::new(),
            scratch,
            build_time: Duration::ZERO,
            sizes: HashMap::new(),
            policies: HashMap::new(),
            messages,
            warnings: Vec::new(),
            has_judged_budget: false,
            first_share: 1.0,
        }
    }

    /// Says so if `least` is well over `budget`. Only the first call counts, which is for the whole job.
    pub(crate) fn warn_once_if_over(&mut self, budget: Duration, least: Duration) {
        if !std::mem::replace(&mut self.has_judged_budget, true)
            && least > budget.mul_f64(1.1) + Duration::from_secs(1)
        {
            (self.messages.warn)(&format!(
                "--time {} is too little for these programs: this will take about {} s",
                (budget.as_secs_f64() / self.first_share * 1e6).round() / 1e6,
                least.as_secs() * self.first_share.recip().ceil() as u64 + 1
            ));
        }
    }

    /// Parses each of `policies`, and checks that it suits the target.
    pub(crate) fn parse(&mut self, policies: &[String]) -> Result<Vec<Policy>> {
        for flags in policies {
            if !self.policies.contains_key(flags) {
                let mut policy: Policy = flags.parse()?;
                policy.read_profiles()?;
                ensure!(
                    !policy.resolve(self.target.arch, OptLevel::Speed)?.counts_any(),
                    "'{flags}': counting code is not benchmarked: make a profile with `run`, and time -fprofile-use"
                );
                self.policies.insert(flags.clone(), policy);
            }
        }
        Ok(policies.iter().map(|flags| self.policies[flags].clone()).collect())
    }

    fn arms(&self, index: usize, policies: &[String]) -> Vec<Arm> {
        policies
            .iter()
            .enumerate()
            .map(|(policy, flags)| Arm {
                kernel: index,
                side: self.kernels[index].side_of(policy),
                flags: flags.clone(),
            })
            .collect()
    }

    /// The builds of a native kernel whose sizes have been taken. Other kernels have none.
    pub(crate) fn builds(&self, index: usize, policies: &[String]) -> impl Iterator<Item = &Build> {
        self.arms(index, policies).into_iter().filter_map(|arm| self.builds.get(&arm))
    }

    /// A kernel's sizes under each policy, as `compile` or `audit` would report them.
    pub(crate) fn sizes(&mut self, index: usize, policies: &[String]) -> Result<Vec<Totals>> {
        let arms = self.arms(index, policies);
        let mut unknown: Vec<_> =
            arms.iter().filter(|arm| !self.sizes.contains_key(arm)).cloned().collect();
        unknown.dedup();
        let found = match &self.kernels[index].code {
            Code::Native(_) => self.build(index, &unknown)?,
            Code::Compiled(_) => self.compile(&unknown)?,
        };
        self.sizes.extend(unknown.into_iter().zip(found));
        Ok(arms.iter().map(|arm| self.sizes[arm]).collect())
    }

    /// Tells whether two runs timed the same.
    pub(crate) fn checksum(&self, index: usize, policies: &[String]) -> u32 {
        let mut sum =
            crc32fast::Hasher::new_with_initial(self.kernels[index].checksum(&self.target));
        self.builds(index, policies).for_each(|build| sum.update(&build.checksum().to_le_bytes()));
        sum.finalize()
    }

    /// What the builds of a native kernel share.
    fn site(&self, index: usize) -> Option<Site<'a>> {
        let kernel = &self.kernels[index];
        let Code::Native(project) = &kernel.code else { return None };
        let limit = (self.timeout > 0).then(|| Duration::from_secs(self.timeout.into()));
        Some(Site { kernel, project, run: kernel.run.as_ref()?, scratch: self.scratch?, limit })
    }

    fn build(&mut self, index: usize, arms: &[Arm]) -> Result<Vec<Totals>> {
        let site = self.site(index).context("--build needs --run")?;
        let began = Instant::now();
        let mut builds = Vec::new();
        for Arm { side, flags, .. } in arms {
            let name = site.project.sides[*side].name.display();
            (self.messages.status)(format!("building {name} {flags}").trim_end());
            builds.push(Build::new(site, *side, flags)?);
        }
        let modules: HashSet<_> = builds.iter().flat_map(Build::modules).cloned().collect();
        builds.iter_mut().try_for_each(|build| build.verify(site, &modules))?;
        (self.messages.status)("timing");
        self.build_time += began.elapsed();
        let sizes = builds.iter().map(|build| build.sizes).collect();
        self.builds.extend(arms.iter().cloned().zip(builds));
        Ok(sizes)
    }

    /// Builds each side of a native kernel again with no flags, if it was built so, and then otherwise.
    pub(crate) fn restore_first_builds(&self) -> Result<()> {
        let Some(scratch) = self.scratch else { return Ok(()) };
        let mut plain = self.builds.iter().filter(|(arm, _)| arm.flags.is_empty());
        plain.try_for_each(|(_, build)| build.restore(scratch))
    }

    fn compile(&mut self, arms: &[Arm]) -> Result<Vec<Totals>> {
        let policies = self.parse(&Vec::from_iter(arms.iter().map(|arm| arm.flags.clone())))?;
        arms.iter().zip(&policies).try_for_each(|(arm, policy)| self.record(arm, policy))?;
        let kernels = self.kernels;
        let target = &self.target;
        let recordings = &self.recordings;
        let report = |(arm, policy): (&Arm, &Policy)| {
            let input = arm.input(kernels);
            match recordings.get(&arm.compilation(policy)) {
                Some(recording) => {
                    input.in_context(|| Ok(recording.clone().finish(policy, Detail::Pads)?.report))
                }
                None => Ok(compile(input, target, policy, Detail::Pads)?.report),
            }
        };
        let reports = arms.par_iter().zip(&policies).map(report).collect::<Result<Vec<_>>>()?;
        for warning in reports.iter().flat_map(Report::warnings) {
            if !self.warnings.contains(&warning) {
                (self.messages.warn)(&warning);
                self.warnings.push(warning);
            }
        }
        Ok(reports.iter().map(Report::totals).collect())
    }

    fn record(&mut self, arm: &Arm, policy: &Policy) -> Result<()> {
        let input = arm.input(self.kernels);
        let key = arm.compilation(policy);
        if let Source::Wasm(module) = &input.source
            && !self.recordings.contains_key(&key)
        {
            let recording = input.in_context(|| {
                Ok(Recording::new(&WasmtimeOptions::new(&self.target, policy)?.config, module)?)
            })?;
            self.recordings.insert(key, recording);
        }
        Ok(())
    }

    /// Times `groups` of a kernel's variants in a fresh process.
    pub(crate) fn measure(
        &mut self,
        index: usize,
        policies: &[String],
        groups: Vec<Vec<Variant>>,
        method: Method,
        seed: u64,
    ) -> Result<Vec<Vec<Measurement>>> {
        self.sizes(index, policies)?;
        let kernel = &self.kernels[index];
        let arms = self.arms(index, policies);
        let text = |arm: &Arm| match &kernel.inputs()[arm.side].source {
            Source::Clif(text) => Some(text.clone()),
            Source::Wasm(_) | Source::Cwasm(_) => None,
        };
        let program = match &kernel.run {
            Some(run) => Program::Processes {
                placed: self.place(run, &arms, &groups).with_context(|| kernel.title())?,
                stdin: kernel.sandbox.stdin.clone().map(Into::into),
            },
            None => match arms.iter().map(text).collect() {
                Some(texts) => Program::Clif { texts, entry: kernel.entry.clone() },
                None => {
                    let modules = groups
                        .iter()
                        .map(|group| self.precompile(&arms, group))
                        .collect::<Result<_>>();
                    Program::Wasm {
                        modules: modules.with_context(|| kernel.title())?,
                        sandbox: kernel.sandbox.clone(),
                    }
                }
            },
        };
        let job = Job {
            program,
            policies: policies.to_vec(),
            arms: (0..policies.len()).map(|policy| kernel.arm_name(policy, policies)).collect(),
            host_settings: (self.target.cpu.clone(), self.target.wasmtime_flags.clone()),
            groups,
            method,
            protocol: kernel.protocol.clone(),
            seed,
            timeout: self.timeout,
        };
        self.dispatch(&job).with_context(|| kernel.title())
    }

    /// A process for each variant. Its files take the place of the last job's, and their paths are equally long.
    fn place(
        &mut self,
        run: &RunCommand,
        arms: &[Arm],
        groups: &[Vec<Variant>],
    ) -> Result<Vec<Vec<Placed>>> {
        let index = arms[0].kernel;
        let all = self.scratch.context("--run needs a temporary folder")?.folder().join("placed");
        if all.exists() {
            std::fs::remove_dir_all(&all)?;
        }
        std::fs::create_dir(&all)?;
        let greatest_depth = self.builds.values().map(Build::depth).max().unwrap_or(0);
        let path = |group: usize, variant: usize, depth: usize| -> PathBuf {
            all.join(format!("{group:03}-{variant:03}{}", "_".repeat(greatest_depth - depth)))
        };
        let mut placed = Vec::new();
        for (number, group) in groups.iter().enumerate() {
            let mut own = Vec::new();
            if let Some(site) = self.site(index) {
                for (position, variant) in group.iter().enumerate() {
                    let build = self.builds.get_mut(&arms[variant.policy]).expect("it was built");
                    own.push(build.place(
                        site,
                        variant.placement,
                        &path(number, position, build.depth()),
                    )?);
                }
            } else {
                for (position, module) in self.precompile(arms, group)?.into_iter().enumerate() {
                    let file = path(number, position, 0).with_extension("cwasm");
                    std::fs::write(&file, &module)?;
                    let launch = run.launch(&self.kernels[index].sandbox, CWASM, &file);
                    own.push(Placed { launch, layout: crate::job::layout_of_cwasm(&module)? });
                }
            }
            placed.push(own);
        }
        arms.iter().filter_map(|arm| self.builds.get(arm)).try_for_each(Build::ensure_is_intact)?;
        Ok(placed)
    }

    /// A `.cwasm` for each variant, built on all cores while nothing is being timed.
    fn precompile(&self, arms: &[Arm], group: &[Variant]) -> Result<Vec<serde_bytes::ByteBuf>> {
        let Self { kernels, target, recordings, policies, .. } = self;
        let build = |(position, variant): (usize, &Variant)| {
            if variant.first_like(group) < position {
                return Ok(Vec::new());
            }
            let arm = &arms[variant.policy];
            let policy = &policies[&arm.flags];
            if let Source::Cwasm(bytes) = &arm.input(kernels).source {
                let mut options = codealign_cwasm::Options::default();
                options.spacing = variant.placement.spacing(true);
                return Ok(target.cwasm.read(bytes)?.rewrite(policy, &options)?.bytes);
            }
            let mut recording = recordings[&arm.compilation(policy)].clone();
            recording.set_spacing(variant.placement.spacing(true));
            Ok(recording.finish(policy, Detail::Sizes)?.bytes)
        };
        let built = group.par_iter().enumerate().map(build).collect::<Result<Vec<_>>>()?;
        Ok(group.iter().map(|variant| built[variant.first_like(group)].clone().into()).collect())
    }

    fn dispatch(&self, job: &Job) -> Result<Vec<Vec<Measurement>>> {
        let mut request = temporary_file()?;
        request.write_all(&postcard::to_stdvec(job)?)?;
        request.rewind()?;
        let mut worker = (self.worker)();
        if let Some(scratch) = self.scratch {
            scratch.adopt(&mut worker);
        }
        let ended =
            tied_to_parent(&mut worker).stdin(request).output().context("cannot start a worker")?;
        match postcard::from_bytes::<Reply>(&ended.stdout) {
            Ok(reply) => reply.map_err(|message| anyhow!(message)),
            Err(_) => {
                bail!("{}{}", describe_death(ended.status, self.timeout), last_words(&ended.stderr))
            }
        }
    }
}
