//! Builds variants of the kernels, and has worker processes time them.

use crate::Kernel;
use crate::job::{Job, Measurement, Method, Program, Reply, Variant};
use crate::kernel::Code;
use crate::native::{Build, FLAGS, Project, Scratch};
use anyhow::{Context, Result, anyhow, bail, ensure};
use codealign::wasmtime::Recording;
use codealign::{Detail, OptLevel, Policy, Report, Totals};
use codealign_driver::run::{describe_death, tied_to_parent};
use codealign_driver::wasm::WasmtimeOptions;
use codealign_driver::{Source, Target, compile};
use rayon::prelude::*;
use std::collections::HashMap;
use std::io::{Seek, Write};
use std::process::Command;
use std::time::{Duration, Instant};

/// A kernel's index, one of its sides, and some flags.
type Arm = (usize, usize, String);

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
    recordings: HashMap<(usize, usize, Option<OptLevel>), Recording<'a>>,
    builds: HashMap<Arm, Build>,
    scratch: Option<Scratch>,
    /// The time spent in native builds, which no budget covers.
    pub(crate) build_time: Duration,
    sizes: HashMap<Arm, Totals>,
    /// Profiles are read once.
    policies: HashMap<String, Policy>,
    messages: Messages<'a>,
    warnings: Vec<String>,
    has_judged_budget: bool,
}

impl<'a> Lab<'a> {
    /// `worker` makes a command that calls [`serve`](crate::serve). A run that takes over
    /// `timeout` seconds fails, unless that is 0.
    pub fn new(
        kernels: &'a [Kernel],
        target: &Target,
        worker: &'a dyn Fn() -> Command,
        timeout: u32,
        messages: Messages<'a>,
    ) -> Self {
        Self {
            kernels,
            target: Target { is_default: target.is_host(), ..target.clone() },
            worker,
            timeout,
            recordings: HashMap::new(),
            builds: HashMap::new(),
            scratch: None,
            build_time: Duration::ZERO,
            sizes: HashMap::new(),
            policies: HashMap::new(),
            messages,
            warnings: Vec::new(),
            has_judged_budget: false,
        }
    }

    /// Says so if `least` is well over `budget`. Only the first call counts, which is for the whole job.
    pub(crate) fn warn_once_if_over(&mut self, budget: Duration, least: Duration) {
        if !std::mem::replace(&mut self.has_judged_budget, true)
            && least > budget.mul_f64(1.1) + Duration::from_secs(1)
        {
            (self.messages.warn)(&format!(
                "--time {} is too little for these programs: this will take about {} s",
                budget.as_secs_f64(),
                least.as_secs() + 1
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
            .map(|(policy, flags)| (index, self.kernels[index].side_of(policy), flags.clone()))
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
            Code::Native(project) => {
                unknown.iter().map(|arm| self.build(project, arm)).collect::<Result<_>>()?
            }
            Code::Compiled(_) => self.compile(&unknown)?,
        };
        self.sizes.extend(unknown.into_iter().zip(found));
        Ok(arms.iter().map(|arm| self.sizes[arm]).collect())
    }

    fn build(&mut self, project: &Project, arm @ (_, side, flags): &Arm) -> Result<Totals> {
        ensure!(
            flags.is_empty() || project.build.contains(FLAGS),
            "--build needs {FLAGS} in it, to say where '{flags}' goes"
        );
        let (began, folder) = (Instant::now(), &project.folders[*side]);
        (self.messages.status)(format!("building {} {flags}", folder.display()).trim_end());
        let scratch = self.scratch.take().map_or_else(Scratch::new, Ok)?;
        let own = self.scratch.insert(scratch).folder().join(format!("build{}", self.builds.len()));
        let build = Build::new(project, folder, flags, &own)?;
        (self.messages.status)("timing");
        self.build_time += began.elapsed();
        Ok(self.builds.entry(arm.clone()).insert_entry(build).get().sizes)
    }

    fn compile(&mut self, arms: &[Arm]) -> Result<Vec<Totals>> {
        let policies = self.parse(&Vec::from_iter(arms.iter().map(|arm| arm.2.clone())))?;
        arms.iter().zip(&policies).try_for_each(|(arm, policy)| self.record(arm, policy))?;
        let (kernels, target, recordings) = (self.kernels, &self.target, &self.recordings);
        let report = |(&(index, side, _), policy): (&Arm, &Policy)| {
            let input = &kernels[index].inputs()[side];
            match recordings.get(&(index, side, policy.opt_level())) {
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

    fn record(&mut self, &(index, side, _): &Arm, policy: &Policy) -> Result<()> {
        let (input, key) = (&self.kernels[index].inputs()[side], (index, side, policy.opt_level()));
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
        let (kernel, arms) = (&self.kernels[index], self.arms(index, policies));
        let text = |&(_, side, _): &Arm| match &kernel.inputs()[side].source {
            Source::Clif(text) => Some(text.clone()),
            Source::Wasm(_) | Source::Cwasm(_) => None,
        };
        let program = match &kernel.code {
            Code::Native(project) => Program::Native {
                programs: self.link(&arms, &groups)?,
                word: project.program.clone(),
                sandbox: kernel.sandbox.clone(),
            },
            Code::Compiled(_) => match arms.iter().map(text).collect() {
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
            seed,
            timeout: self.timeout,
        };
        self.dispatch(&job).with_context(|| kernel.title())
    }

    /// A program for each variant, in place of those of the last job. Their paths are all equally long.
    fn link(
        &mut self,
        arms: &[Arm],
        groups: &[Vec<Variant>],
    ) -> Result<Vec<Vec<std::path::PathBuf>>> {
        let all = self.scratch.as_ref().expect("something was built").folder().join("placed");
        if all.exists() {
            std::fs::remove_dir_all(&all)?;
        }
        let mut programs = Vec::new();
        for (number, group) in groups.iter().enumerate() {
            let mut own = Vec::<std::path::PathBuf>::new();
            for (index, variant) in group.iter().enumerate() {
                let original = match own.get(variant.first_like(group)) {
                    Some(like) => like.clone(),
                    None => {
                        let (build, folder) = (
                            self.builds.get_mut(&arms[variant.policy]).expect("it was built"),
                            all.join("linked"),
                        );
                        if folder.exists() {
                            std::fs::remove_dir_all(&folder)?;
                        }
                        build.place(variant.placement, &folder)?
                    }
                };
                // A file starts sooner or later by how it was written, so every variant is a copy.
                own.push(crate::native::copy_placed(
                    &original,
                    &all.join(format!("{number:03}-{index:03}")),
                )?);
            }
            programs.push(own);
        }
        Ok(programs)
    }

    /// A `.cwasm` for each variant, built on all cores while nothing is being timed.
    fn precompile(&self, arms: &[Arm], group: &[Variant]) -> Result<Vec<serde_bytes::ByteBuf>> {
        let (recordings, policies) = (&self.recordings, &self.policies);
        let build = |(position, variant): (usize, &Variant)| {
            if variant.first_like(group) < position {
                return Ok(Vec::new());
            }
            let (index, side, flags) = &arms[variant.policy];
            let mut recording = recordings[&(*index, *side, policies[flags].opt_level())].clone();
            recording.set_spacing(variant.placement.spacing(true));
            Ok(recording.finish(&policies[flags], Detail::Sizes)?.bytes)
        };
        let built = group.par_iter().enumerate().map(build).collect::<Result<Vec<_>>>()?;
        Ok(group.iter().map(|variant| built[variant.first_like(group)].clone().into()).collect())
    }

    fn dispatch(&self, job: &Job) -> Result<Vec<Vec<Measurement>>> {
        // A file with no name, so that nothing is left behind on an interrupt.
        let mut request = tempfile::tempfile()?;
        request.write_all(&postcard::to_stdvec(job)?)?;
        request.rewind()?;
        let mut worker = (self.worker)();
        self.scratch.iter().for_each(|scratch| scratch.adopt(&mut worker));
        let ended =
            tied_to_parent(&mut worker).stdin(request).output().context("cannot start a worker")?;
        match postcard::from_bytes::<Reply>(&ended.stdout) {
            Ok(reply) => reply.map_err(|message| anyhow!(message)),
            Err(_) => bail!(
                "{}{}",
                describe_death(ended.status, self.timeout),
                crate::worker::last_words(&ended.stderr)
            ),
        }
    }
}
