//! The fresh process that runs and times one job.

use crate::job::{Job, Measurement, Method, Placement, Program, Reply, Variant};
use crate::native;
use anyhow::{Context, Result, bail, ensure};
use codealign::Policy;
use codealign_driver::run::{self, Arrangement, Call, Jit, Relinker, Verdict};
use codealign_driver::wasm::{Captured, Loaded, Sandbox, WasmtimeOptions};
use codealign_driver::{Target, clif, without_panics};
use object::{Object, ObjectSection};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::time::{Duration, Instant};

/// Reads a job from standard input, runs it, and writes the reply to standard output.
///
/// # Safety
///
/// The job is run as native code, so it must come from a [`Lab`](crate::Lab) whose kernels
/// are trusted. Nothing else may use this process.
pub unsafe fn serve() -> Result<()> {
    let mut request = Vec::new();
    std::io::stdin().read_to_end(&mut request)?;
    let job: Job = postcard::from_bytes(&request).context("this command is for `bench` to call")?;
    // A kernel may print, which must not get into the reply.
    let mut replies = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    let nowhere = File::options().write(true).open("/dev/null")?;
    // SAFETY: both descriptors are open.
    unsafe { libc::dup2(nowhere.as_raw_fd(), libc::STDOUT_FILENO) };
    run::die_plainly();
    let reply: Reply = without_panics(|| perform(&job)).map_err(|error| format!("{error:#}"));
    Ok(replies.write_all(&postcard::to_stdvec(&reply)?)?)
}

/// Where a variant is in its job.
#[derive(Clone, Copy)]
struct Seat {
    group: usize,
    index: usize,
    /// Its place in the order drawn for its group.
    rank: usize,
}

/// A variant that is ready to run.
trait Runner {
    /// Runs it `repeats` times; returns the time taken and a checksum of the answer.
    fn run(&self, repeats: u32) -> Result<(Duration, u32)>;
}

fn perform(job: &Job) -> Result<Vec<Vec<Measurement>>> {
    let (cpu, wasmtime_flags) = job.host_settings.clone();
    let target = Target { cpu, wasmtime_flags, ..Target::host()? };
    let parse_policies =
        || job.policies.iter().map(|flags| flags.parse()).collect::<Result<Vec<Policy>, _>>();
    match &job.program {
        Program::Native { programs, word, sandbox } => {
            time_groups(job, |Seat { group, index, .. }, _| {
                let program = &programs[group][index];
                Ok((
                    Process { program, word, sandbox },
                    native::layout_of(&program.with_file_name(""))?,
                ))
            })
        }
        Program::Clif { texts, entry } => {
            let mut policies = parse_policies()?;
            policies.iter_mut().try_for_each(Policy::read_profiles)?;
            // Policies with one text and one level share what Cranelift compiled.
            let keys: Vec<_> = texts.iter().zip(policies.iter().map(Policy::opt_level)).collect();
            let first_like =
                |policy: usize| keys.iter().position(|key| *key == keys[policy]).unwrap_or(policy);
            let firsts = || (0..keys.len()).filter(|&policy| first_like(policy) == policy);
            let parsed = firsts().map(|policy| {
                let program = parse(&texts[policy], entry.as_deref(), &target)?;
                Ok((policy, (program.with_dispatcher(), program)))
            });
            let programs = parsed.collect::<Result<HashMap<_, _>>>()?;
            let compiled = programs.iter().map(|(&first, (linkable, program))| {
                let settings = run::supported_settings(program, &target, &policies[first])?[0];
                Ok((first, Relinker::new(linkable, settings, &target, &policies[first])?))
            });
            let relinkers = compiled.collect::<Result<HashMap<_, _>>>()?;
            time_groups(job, |Seat { rank, .. }, variant| {
                let first = first_like(variant.policy);
                let (linkable, program) = &programs[&first];
                let (jit, layout) = relinkers[&first].link(
                    &policies[variant.policy],
                    &arrange(variant.placement, rank, linkable, &target),
                )?;
                Ok((Jitted { jit, program }, layout))
            })
        }
        Program::Wasm { modules, sandbox } => {
            let policies = parse_policies()?;
            let load = |Seat { group, index, .. }, variant: Variant| {
                let cwasm = &modules[group][index][..];
                let text = object::File::parse(cwasm)?
                    .section_by_name(".text")
                    .context("a .cwasm has text")?
                    .data()?;
                // SAFETY: the parent compiled these bytes, and `serve`'s caller trusts it.
                let code = unsafe {
                    Loaded::new(WasmtimeOptions::new(&target, &policies[variant.policy])?, cwasm)
                }?;
                Ok((Sandboxed { code, sandbox }, crc32fast::hash(text).into()))
            };
            let thread = WasmtimeOptions::new(&target, &Policy::default())?.thread()?;
            std::thread::scope(|scope| {
                let timing =
                    thread.spawn_scoped(scope, || without_panics(|| time_groups(job, load)))?;
                timing.join().expect("a panic was made an error")
            })
        }
    }
}

fn parse(text: &str, entry: Option<&str>, target: &Target) -> Result<clif::Program> {
    let mut program = clif::Program::parse(text, target)?;
    if let Some(entry) = entry {
        program.runs = vec![program.parse_call(entry)?.into()];
    }
    ensure!(!program.runs.is_empty(), "has no `; run:` line: name a call with --entry '%f(1, 2)'");
    Ok(program)
}

fn arrange(
    placement: Placement,
    rank: usize,
    program: &clif::Program,
    target: &Target,
) -> Arrangement {
    let mut order: Vec<_> = (0..program.functions.len()).collect();
    if let Placement::Seeded { seed, .. } = placement {
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(!seed));
    }
    let lead =
        placement.lead().next_multiple_of(target.arch.instruction_boundary().bytes() as usize);
    // Copies at one offset in their pages compete for the same cache and predictor sets. With a
    // dozen arms, that made a 10% gain look like an 8% loss. An odd step visits every set.
    Arrangement { lines: rank * 5 % 64, lead, order, spacing: placement.spacing(false) }
}

/// Loads each group's variants and lets them take turns. The order is drawn for each group and
/// rotates from round to round, so that no variant owns a place in time or in memory.
fn time_groups<R: Runner>(
    job: &Job,
    load: impl Fn(Seat, Variant) -> Result<(R, u64)>,
) -> Result<Vec<Vec<Measurement>>> {
    let mut random = ChaCha8Rng::seed_from_u64(job.seed);
    let Method { warms_up, rounds, repeats } = job.method;
    let time_group = |(group, variants): (usize, &Vec<Variant>)| {
        let mut order: Vec<_> = (0..variants.len()).collect();
        order.shuffle(&mut random);
        let loaded = order
            .into_iter()
            .enumerate()
            .map(|(rank, index)| Ok((index, load(Seat { group, index, rank }, variants[index])?)));
        let mut runners = loaded.collect::<Result<Vec<_>>>()?;
        let mut measurements = vec![Measurement::default(); variants.len()];
        for _ in 0..rounds {
            for (index, (runner, layout)) in &runners {
                let (variant, measurement) = (variants[*index], &mut measurements[*index]);
                let mut run = || {
                    let (time, answer) = within(job.timeout, || runner.run(repeats))?;
                    measurement.answers.push(answer);
                    anyhow::Ok(time)
                };
                let ran = if warms_up { run().and_then(|_| run()) } else { run() };
                let time = ran.with_context(|| job.arms[variant.policy].clone())?;
                measurement.layout = *layout;
                let time = time + spin(time * variant.handicap_millionths / 1_000_000);
                measurement.nanoseconds.push((time.as_nanos() as u64).max(1));
            }
            // With two, rotating would run one of them twice in a row.
            if runners.len() > 2 {
                runners.rotate_left(1);
            }
        }
        Ok(measurements)
    };
    job.groups.iter().enumerate().map(time_group).collect()
}

/// Ends the process by an alarm if `work` takes over `seconds`.
fn within<T>(seconds: u32, work: impl FnOnce() -> T) -> T {
    // SAFETY: an alarm only sets this process's timer.
    let alarm = |seconds| unsafe { libc::alarm(seconds) };
    alarm(seconds);
    let result = work();
    alarm(0);
    result
}

/// Keeps the CPU busy for `time`, and returns how long that took.
fn spin(time: Duration) -> Duration {
    let (began, mut spent) = (Instant::now(), Duration::ZERO);
    while spent < time {
        spent = began.elapsed();
    }
    spent
}

/// The end of what a failed program wrote to standard error, to follow a message.
pub(crate) fn last_words(errors: &[u8]) -> String {
    const MOST_BYTES: usize = 2000;
    match String::from_utf8_lossy(&errors[errors.len().saturating_sub(MOST_BYTES)..]).trim() {
        "" => String::new(),
        text => format!("; its standard error ends: {text}"),
    }
}

struct Process<'a> {
    program: &'a Path,
    word: &'a Path,
    sandbox: &'a Sandbox,
}

impl Runner for Process<'_> {
    fn run(&self, _: u32) -> Result<(Duration, u32)> {
        native::process::run(self.program, self.word, self.sandbox)
    }
}

struct Jitted<'a> {
    jit: Jit,
    program: &'a clif::Program,
}

impl Runner for Jitted<'_> {
    fn run(&self, repeats: u32) -> Result<(Duration, u32)> {
        let (mut time, mut answer) = (Duration::ZERO, crc32fast::Hasher::new());
        for line in &self.program.runs {
            let arguments = Call::new(self.program, line);
            let (mut call, began) = (arguments.clone(), Instant::now());
            for _ in 0..repeats {
                call.slots.copy_from_slice(&arguments.slots);
                // SAFETY: `serve`'s caller trusts the kernel.
                unsafe { self.jit.call(&mut call) };
            }
            time += began.elapsed();
            match run::judge(self.program, line, Ok(call.bytes())) {
                Verdict::Failed(why) => bail!("a wrong answer: {why}"),
                Verdict::Printed(result) => answer.update(result.as_bytes()),
                Verdict::Passed => answer.update(line.command.to_string().as_bytes()),
            }
        }
        Ok((time, answer.finalize()))
    }
}

struct Sandboxed<'a> {
    code: Loaded,
    sandbox: &'a Sandbox,
}

impl Runner for Sandboxed<'_> {
    fn run(&self, repeats: u32) -> Result<(Duration, u32)> {
        let (mut time, mut answer) = (Duration::ZERO, 0);
        for _ in 0..repeats {
            let Captured { exit, mut output, errors } = self.code.run_captured(self.sandbox)?;
            match exit.status {
                Ok(0) => {}
                Ok(status) => bail!("exited with status {status}{}", last_words(&errors)),
                Err(trap) => bail!("{}{}", trap.root_cause(), last_words(&errors)),
            }
            output.extend(exit.results.join("\n").bytes());
            (time, answer) = (time + exit.time, crc32fast::hash(&output));
        }
        Ok((time, answer))
    }
}
