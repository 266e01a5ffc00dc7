//! Builds variants of the kernels, and has worker processes time them.

use crate::Kernel;
use crate::job::{Job, Measurement, Method, Program, Reply, Variant};
use anyhow::{Context, Result, anyhow, bail};
use codealign::wasmtime::Recording;
use codealign::{Detail, OptLevel, Policy, Report, Totals};
use codealign_driver::run::{describe_death, tied_to_parent};
use codealign_driver::{Source, Target, compile, wasm};
use rayon::prelude::*;
use std::io::{Seek, Write};
use std::process::{Command, Stdio};

/// The kernels, and the means to run them.
pub struct Lab<'a> {
    pub(crate) kernels: &'a [Kernel],
    pub(crate) target: Target,
    worker: &'a dyn Fn() -> Command,
    timeout: u32,
    /// Each Wasm kernel, compiled once for each `-O` level that was asked for.
    recordings: Vec<Vec<(Option<OptLevel>, Recording<'a>)>>,
    /// Unmet flags and skipped functions.
    pub warnings: Vec<String>,
}

impl<'a> Lab<'a> {
    /// `worker` makes a command that calls [`serve`](crate::serve). A run that takes over
    /// `timeout` seconds fails, unless that is 0.
    pub fn new(
        kernels: &'a [Kernel],
        target: &Target,
        worker: &'a dyn Fn() -> Command,
        timeout: u32,
    ) -> Self {
        let target = Target { is_default: target.is_host(), ..target.clone() };
        Self {
            kernels,
            target,
            worker,
            timeout,
            recordings: vec![Vec::new(); kernels.len()],
            warnings: Vec::new(),
        }
    }

    /// Parses each of `policies`, and checks that it suits the target.
    pub(crate) fn parse(&self, policies: &[String]) -> Result<Vec<Policy>> {
        let parse = |flags: &String| {
            let policy: Policy = flags.parse()?;
            policy.resolve(self.target.arch, OptLevel::Speed)?;
            Ok(policy)
        };
        policies.iter().map(parse).collect()
    }

    /// A kernel's sizes under each policy, as `compile` would report them.
    pub(crate) fn sizes(&mut self, index: usize, policies: &[String]) -> Result<Vec<Totals>> {
        let (kernel, policies) = (&self.kernels[index], self.parse(policies)?);
        self.record(index, &policies)?;
        let (target, recordings) = (&self.target, &self.recordings[index]);
        let report = |policy: &Policy| match kernel.input.source {
            Source::Clif(_) => Ok(compile(&kernel.input, target, policy, Detail::Pads)?.report),
            Source::Wasm(_) => kernel.input.in_context(|| {
                Ok(recording_for(recordings, policy).precompile(policy, Detail::Pads)?.report)
            }),
        };
        let reports = policies.par_iter().map(report).collect::<Result<Vec<_>>>()?;
        for warning in reports.iter().flat_map(Report::warnings) {
            if !self.warnings.contains(&warning) {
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
                    args: [&kernel.name].into_iter().chain(&kernel.args).cloned().collect(),
                    folder: kernel.folder.clone().map(Into::into),
                    may_write: kernel.may_write,
                },
            };
            self.dispatch(&Job {
                program,
                policies: policies.to_vec(),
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
                    let mut recording =
                        Recording::new(&wasm::config(&self.target, policy)?, module)?;
                    // The first replay learns Wasmtime's order, which each clone then knows.
                    recording.precompile(&Policy::default(), Detail::Sizes)?;
                    Ok(recording)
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
            recording.set_scatter(variant.placement.scatter(true));
            Ok(recording.precompile(policy, Detail::Sizes)?.bytes)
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
            .stderr(Stdio::null())
            .output()
            .context("cannot start a worker")?;
        match postcard::from_bytes::<Reply>(&ended.stdout) {
            Ok(reply) => reply.map_err(|message| anyhow!(message)),
            Err(_) => bail!("{}", describe_death(ended.status, self.timeout)),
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
