//! The fresh process that runs and times one job.

use crate::job::{
    Answer, Job, Measurement, Method, Placement, Program, Reply, Variant, layout_of_cwasm,
};
use crate::metric::{Benchmark, Outcome};
use crate::process::{Launch, last_words};
use anyhow::{Context, Result, bail, ensure};
use codealign::Policy;
use codealign_driver::run::{self, Arrangement, Call, Jit, Relinker, Verdict};
use codealign_driver::wasm::{Captured, Loaded, Sandbox, WasmtimeOptions};
use codealign_driver::{Target, clif, without_panics};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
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
    /// Only CLIF has `repeats` of more than 1.
    fn run(&self, repeats: u32) -> Result<Outcome>;
}

fn perform(job: &Job) -> Result<Vec<Vec<Measurement>>> {
    let (cpu, wasmtime_flags) = job.host_settings.clone();
    let target = Target { cpu, wasmtime_flags, ..Target::host()? };
    let parse_policies =
        || job.policies.iter().map(|flags| flags.parse()).collect::<Result<Vec<Policy>, _>>();
    match &job.program {
        Program::Processes { placed, stdin } => {
            time_groups(job, |Seat { group, index, .. }, _| {
                let placed = &placed[group][index];
                let stdin = stdin.as_ref().map(|bytes| &bytes[..]);
                Ok((Process { launch: &placed.launch, stdin }, placed.layout))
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
                // SAFETY: the parent compiled these bytes, and `serve`'s caller trusts it.
                let code = unsafe {
                    Loaded::new(WasmtimeOptions::new(&target, &policies[variant.policy])?, cwasm)
                }?;
                Ok((Sandboxed { code, sandbox }, layout_of_cwasm(cwasm)?))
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
                let variant = variants[*index];
                let measurement = &mut measurements[*index];
                let mut run = || run_once(job, runner, repeats, measurement);
                let ran = if warms_up { run().and_then(|_| run()) } else { run() };
                let (outcome, values) = ran.with_context(|| job.arms[variant.policy].clone())?;
                let time = outcome.wall_time;
                let handicapped = time + spin(time * variant.handicap_millionths / 1_000_000);
                let handicap = handicapped.as_secs_f64() / time.as_secs_f64();
                for (benchmark, value) in values {
                    let value = if handicap.is_normal() { value * handicap } else { value };
                    measurement.values.entry(benchmark).or_default().push(value);
                }
                measurement.time += handicapped;
                measurement.peak_bytes = measurement.peak_bytes.max(outcome.peak_bytes);
                measurement.layout = *layout;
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

/// Adds the run's answer to `measurement`.
fn run_once(
    job: &Job,
    runner: &impl Runner,
    repeats: u32,
    measurement: &mut Measurement,
) -> Result<(Outcome, BTreeMap<Benchmark, f64>)> {
    job.protocol.prepare_for_a_run()?;
    let outcome = within(job.timeout, || runner.run(repeats))?;
    ensure!(
        outcome.status == 0 || job.protocol.ignores_failure,
        "the program failed: it exited with status {}{}",
        outcome.status,
        last_words(&outcome.errors)
    );
    let reading = job.protocol.metric.read(&outcome)?;
    let output = crc32fast::hash(&outcome.output);
    measurement.answers.push(Answer { output, status: outcome.status, metric: reading.metric });
    Ok((outcome, reading.values))
}

/// The time that processors have spent on this thread.
fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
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
    let began = Instant::now();
    let mut spent = Duration::ZERO;
    while spent < time {
        spent = began.elapsed();
    }
    spent
}

struct Process<'a> {
    launch: &'a Launch,
    stdin: Option<&'a [u8]>,
}

impl Runner for Process<'_> {
    fn run(&self, _: u32) -> Result<Outcome> {
        self.launch.run(self.stdin)
    }
}

struct Jitted<'a> {
    jit: Jit,
    program: &'a clif::Program,
}

impl Runner for Jitted<'_> {
    fn run(&self, repeats: u32) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        for line in &self.program.runs {
            let arguments = Call::new(self.program, line);
            let mut call = arguments.clone();
            let cpu_time_before = cpu_time();
            let began = Instant::now();
            for _ in 0..repeats {
                call.slots.copy_from_slice(&arguments.slots);
                // SAFETY: `serve`'s caller trusts the kernel.
                unsafe { self.jit.call(&mut call) };
            }
            outcome.wall_time += began.elapsed();
            outcome.cpu_time += cpu_time() - cpu_time_before;
            match run::judge(self.program, line, Ok(call.bytes())) {
                Verdict::Failed(why) => bail!("a wrong answer: {why}"),
                Verdict::Printed(result) => outcome.output.extend(result.bytes()),
                Verdict::Passed => outcome.output.extend(line.command.to_string().bytes()),
            }
        }
        Ok(outcome)
    }
}

struct Sandboxed<'a> {
    code: Loaded,
    sandbox: &'a Sandbox,
}

impl Runner for Sandboxed<'_> {
    fn run(&self, _: u32) -> Result<Outcome> {
        let cpu_time_before = cpu_time();
        let Captured { exit, mut output, errors } = self.code.run_captured(self.sandbox)?;
        let cpu_time = cpu_time() - cpu_time_before;
        let status = match exit.status {
            Ok(status) => status,
            Err(trap) => bail!("{}{}", trap.root_cause(), last_words(&errors)),
        };
        output.extend(exit.results.join("\n").bytes());
        Ok(Outcome { wall_time: exit.time, cpu_time, peak_bytes: None, status, output, errors })
    }
}
