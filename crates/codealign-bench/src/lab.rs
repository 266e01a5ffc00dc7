//! Builds variants of the kernels, and has worker processes time them.

use crate::Kernel;
use crate::job::{Job, Measurement, Method, Program, Reply, Variant};
use anyhow::{Context, Result, anyhow, bail};
use codealign::wasmtime::Recording;
use codealign::{Detail, OptLevel, Policy, Report, Totals};
use codealign_driver::run::{describe_death, tied_to_parent};
use codealign_driver::wasm::WasmtimeOptions;
use codealign_driver::{Source, Target, compile};
use rayon::prelude::*;
use std::collections::HashMap;
use std::io::{Seek, Write};
use std::process::Command;
use std::time::Duration;

/// The kernels, and the means to run them.
pub struct Lab<'a> {
    pub(crate) kernels: &'a [Kernel],
    pub(crate) target: Target,
    worker: &'a dyn Fn() -> Command,
    timeout: u32,
    /// Each Wasm kernel, compiled once for each `-O` level that was asked for.
    recordings: Vec<Vec<(Option<OptLevel>, Recording<'a>)>>,
    /// By kernel and flags.
    sizes: HashMap<(usize, String), Totals>,
    /// Hears of unmet flags, skipped functions and a budget that is too small, once each.
    warn: &'a dyn Fn(&str),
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
        warn: &'a dyn Fn(&str),
    ) -> Self {
        let target = Target { is_default: target.is_host(), ..target.clone() };
        Self {
            kernels,
            target,
            worker,
            timeout,
            recordings: vec![Vec::new(); kernels.len()],
            sizes: HashMap::new(),
            warn,
            warnings: Vec::new(),
            has_judged_budget: false,
        }
    }

    /// Says so if `least` is well over `budget`. Only the first call counts, which is for the whole job.
    pub(crate) fn warn_once_if_over(&mut self, budget: Duration, least: Duration) {
        if !std::mem::replace(&mut self.has_judged_budget, true)
            && least > budget.mul_f64(1.1) + Duration::from_secs(1)
        {
            (self.warn)(&format!(
                "--time {} is too little for these programs: this will take about {} s",
                budget.as_secs_f64(),
                least.as_secs() + 1
            ));
        }
    }

    /// Parses each of `policies`, and checks that it suits the target.
    pub(crate) fn parse(&self, policies: &[String]) -> Result<Vec<Policy>> {
        let parse = |flags: &String| {
            let policy: Policy = flags.parse()?;
            let counts = policy.resolve(self.target.arch, OptLevel::Speed)?.counts_any();
            anyhow::ensure!(
                !counts,
                "'{flags}': counting code is not benchmarked: make a profile with `run`, and time -fprofile-use"
            );
            Ok(policy)
        };
        policies.iter().map(parse).collect()
    }

    /// A kernel's sizes under each policy, as `compile` would report them.
    pub(crate) fn sizes(&mut self, index: usize, policies: &[String]) -> Result<Vec<Totals>> {
        let unknown: Vec<_> = policies
            .iter()
            .filter(|&flags| !self.sizes.contains_key(&(index, flags.clone())))
            .cloned()
            .collect();
        let found = self.find_sizes(index, &unknown)?;
        self.sizes.extend(unknown.into_iter().map(|flags| (index, flags)).zip(found));
        Ok(policies.iter().map(|flags| self.sizes[&(index, flags.clone())]).collect())
    }

    fn find_sizes(&mut self, index: usize, policies: &[String]) -> Result<Vec<Totals>> {
        let (kernel, policies) = (&self.kernels[index], self.parse(policies)?);
        self.record(index, &policies)?;
        let (target, recordings) = (&self.target, &self.recordings[index]);
        let report = |policy: &Policy| match kernel.input.source {
            Source::Clif(_) => Ok(compile(&kernel.input, target, policy, Detail::Pads)?.report),
            Source::Wasm(_) => kernel.input.in_context(|| {
                Ok(recording_for(recordings, policy).finish(policy, Detail::Pads)?.report)
            }),
        };
        let reports = policies.par_iter().map(report).collect::<Result<Vec<_>>>()?;
        for warning in reports.iter().flat_map(Report::warnings) {
            if !self.warnings.contains(&warning) {
                (self.warn)(&warning);
                self.warnings.push(warning);
            }
        }
        Ok(reports.iter().map(Report::totals).collect())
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
        let (kernel, parsed) = (&self.kernels[index], self.parse(policies)?);
        self.record(index, &parsed)?;
        kernel.input.in_context(|| {
            let program = match &kernel.input.source {
                Source::Clif(text) => {
                    Program::Clif { text: text.clone(), entry: kernel.entry.clone() }
                }
                Source::Wasm(_) => Program::Wasm {
                    modules: groups
                        .iter()
                        .map(|group| self.build(index, &parsed, group))
                        .collect::<Result<_>>()?,
                    sandbox: kernel.sandbox.clone(),
                },
            };
            self.dispatch(&Job {
                program,
                policies: policies.to_vec(),
                host_settings: (self.target.cpu.clone(), self.target.wasmtime_flags.clone()),
                groups,
                method,
                seed,
                timeout: self.timeout,
            })
        })
    }

    fn record(&mut self, index: usize, policies: &[Policy]) -> Result<()> {
        let input = &self.kernels[index].input;
        let Source::Wasm(module) = &input.source else { return Ok(()) };
        for policy in policies {
            if self.recordings[index].iter().all(|(level, _)| *level != policy.opt_level()) {
                let recording = input.in_context(|| {
                    Ok(Recording::new(&WasmtimeOptions::new(&self.target, policy)?.config, module)?)
                })?;
                self.recordings[index].push((policy.opt_level(), recording));
            }
        }
        Ok(())
    }

    /// A `.cwasm` for each variant, built on all cores while nothing is being timed.
    fn build(
        &self,
        index: usize,
        policies: &[Policy],
        group: &[Variant],
    ) -> Result<Vec<serde_bytes::ByteBuf>> {
        let recordings = &self.recordings[index];
        let first_like = |variant: &Variant| {
            let is_like = |other: &Variant| {
                (other.policy, other.placement) == (variant.policy, variant.placement)
            };
            group.iter().position(is_like).expect("it is like itself")
        };
        let build = |(position, variant): (usize, &Variant)| {
            if first_like(variant) < position {
                return Ok(Vec::new());
            }
            let policy = &policies[variant.policy];
            let mut recording = recording_for(recordings, policy);
            recording.set_spacing(variant.placement.spacing(true));
            Ok(recording.finish(policy, Detail::Sizes)?.bytes)
        };
        let built = group.par_iter().enumerate().map(build).collect::<Result<Vec<_>>>()?;
        Ok(group.iter().map(|variant| built[first_like(variant)].clone().into()).collect())
    }

    fn dispatch(&self, job: &Job) -> Result<Vec<Vec<Measurement>>> {
        // A file with no name, so that nothing is left behind on an interrupt.
        let mut request = tempfile::tempfile()?;
        request.write_all(&postcard::to_stdvec(job)?)?;
        request.rewind()?;
        let ended = tied_to_parent(&mut (self.worker)())
            .stdin(request)
            .output()
            .context("cannot start a worker")?;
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

fn recording_for<'a>(
    recordings: &[(Option<OptLevel>, Recording<'a>)],
    policy: &Policy,
) -> Recording<'a> {
    let found = recordings.iter().find(|(level, _)| *level == policy.opt_level());
    found.expect("each level was recorded").1.clone()
}
