//! An A/B run: rehearse each kernel, fix the sample sizes, sample, and look again at the
//! extremes.

use crate::job::{Measurement, Method, Placement, Variant};
use crate::metric::Benchmark;
use crate::native::Build;
use crate::schedule::{FEWEST_UNITS, Schedule};
use crate::statistics::median_log_ratio;
use crate::{Kernel, KernelSamples, Lab, Metric, Samples, Setup, Timing, Unit};
use anyhow::{Result, bail, ensure};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// The part of the budget that goes to timing each policy's best and worst placement again.
const EXTREMES_SHARE: f64 = 0.05;

/// Hears what share of the work is done.
pub type Progress<'a> = &'a dyn Fn(f64);

/// What to compare, and for how long.
#[derive(Clone, Debug)]
pub struct Experiment {
    /// The flags of each policy. The first is the baseline.
    pub policies: Vec<String>,
    /// The time to aim for. Each kernel gets a few units even if that takes longer.
    pub budget: Duration,
    /// Decides the placements.
    pub seed: u64,
    /// A slowdown to add to the last policy, such as 0.02, to calibrate the method.
    pub handicap: f64,
    /// Whether to time the code only where it was built, and in no other placement.
    pub is_as_built: bool,
}

/// What one worker measured.
struct Sampled {
    seed: u64,
    /// For each placement, each policy and then the control.
    placements: Vec<Vec<Measurement>>,
}

impl Experiment {
    /// Samples every kernel of `lab`. For a target that is not the host, only sizes are taken.
    pub fn run(&self, lab: &mut Lab, progress: Progress) -> Result<Samples> {
        let began = Instant::now();
        let built = lab.build_time;
        let mut samples = self.take_sizes(lab)?;
        let began = began + (lab.build_time - built);
        if !lab.target.is_host() {
            return Ok(samples);
        }
        let kernels = 0..lab.kernels.len();
        let mut schedules = kernels
            .clone()
            .map(|kernel| {
                let links = if self.is_as_built {
                    None
                } else {
                    lab.builds(kernel, &self.policies).map(Build::link_time).max()
                };
                Ok(Schedule::rehearse(lab, kernel, &self.policies)?
                    .with_links(links.unwrap_or_default()))
            })
            .collect::<Result<Vec<_>>>()?;
        let least = began.elapsed()
            + schedules.iter().map(|it| it.least_time(self.policies.len() + 1)).sum::<Duration>();
        lab.warn_once_if_over(self.budget, least);
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        let share = self.budget.saturating_sub(began.elapsed()) / kernels.len() as u32;
        let queue = self.plan(lab, &mut schedules, share.mul_f64(1.0 - EXTREMES_SHARE))?;
        let mut units = Vec::from_iter(kernels.map(|_| Vec::new()));
        for (done, &kernel) in queue.iter().enumerate() {
            units[kernel].push(self.sample(lab, kernel, &schedules[kernel], random.random())?);
            progress(done as f64 / queue.len() as f64 * (1.0 - EXTREMES_SHARE));
        }
        for (kernel, sized) in std::mem::take(&mut samples.kernels).into_iter().enumerate() {
            let schedule = &schedules[kernel];
            let first = samples.kernels.len();
            add_benchmarks(&mut samples, lab.kernels, sized, schedule, &units[kernel])?;
            if !self.is_as_built && !schedule.answer.metric.is_printed() {
                let sampled = &mut samples.kernels[first];
                let share = share.mul_f64(EXTREMES_SHARE);
                sampled.extremes = self.time_extremes(lab, kernel, schedule, sampled, share)?;
            }
        }
        progress(1.0);
        Ok(samples)
    }

    fn take_sizes(&self, lab: &mut Lab) -> Result<Samples> {
        let setup = Setup::here(&lab.target, self);
        let all = lab.kernels;
        let describe = |(index, kernel): (usize, &Kernel)| {
            let sizes = lab.sizes(index, &self.policies)?;
            if let Some(build) = lab
                .builds(index, &self.policies)
                .find(|it| it.mobility.obstacle.is_some() && !self.is_as_built)
            {
                bail!("{}: {}", kernel.title(), build.mobility);
            }
            Ok(KernelSamples {
                name: kernel.name.clone(),
                checksum: lab.checksum(index, &self.policies),
                metric: Metric::Wall,
                unit: None,
                sizes,
                units: Vec::new(),
                extremes: Vec::new(),
            })
        };
        let kernels = all.iter().enumerate().map(describe).collect::<Result<_>>()?;
        Ok(Samples { setup, seeds: vec![self.seed], kernels, unjudged: Vec::new() })
    }

    /// The kernel of each unit, in the order to run them. Each kernel's units are spread over
    /// the whole run, so that a noisy minute hits all alike.
    fn plan(
        &self,
        lab: &mut Lab,
        schedules: &mut [Schedule],
        share: Duration,
    ) -> Result<Vec<usize>> {
        let arms = self.policies.len() + 1;
        let mut queue = Vec::new();
        for (kernel, schedule) in schedules.iter_mut().enumerate() {
            schedule.fit(share, arms);
            let mut unit_time = schedule.unit_time(arms);
            let mut share = share;
            // The guess is rough, so where a unit is cheap, one is timed and thrown away.
            if unit_time * 2 * FEWEST_UNITS as u32 <= share {
                let began = Instant::now();
                self.sample(lab, kernel, schedule, 0)?;
                unit_time = began.elapsed();
                share = share.saturating_sub(unit_time);
            }
            let units = (share.div_duration_f64(unit_time) as usize).max(FEWEST_UNITS);
            queue.extend((0..units).map(|unit| ((unit as f64 + 0.5) / units as f64, kernel)));
        }
        queue.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(queue.into_iter().map(|(_, kernel)| kernel).collect())
    }

    fn sample(
        &self,
        lab: &mut Lab,
        kernel: usize,
        schedule: &Schedule,
        seed: u64,
    ) -> Result<Sampled> {
        let last = self.policies.len() - 1;
        let arms = |placement| {
            let placement = if self.is_as_built { Placement::AS_BUILT } else { placement };
            let mut arms: Vec<_> =
                (0..=last).chain([0]).map(|policy| Variant::new(policy, placement)).collect();
            arms[last].handicap_millionths = (self.handicap * 1e6) as u32;
            arms
        };
        let groups = lab.measure(
            kernel,
            &self.policies,
            schedule.placements(seed).map(arms).collect(),
            schedule.method,
            seed,
        )?;
        for (arm, policy) in groups.iter().flat_map(|arms| arms.iter().zip(0..=last)) {
            schedule.check(arm, &lab.kernels[kernel], policy, &self.policies)?;
        }
        Ok(Sampled { seed, placements: groups })
    }

    /// For each policy, the time of its worst placement over its best. Picking the extremes of
    /// noisy times overstates both, so the two are timed afresh, side by side.
    fn time_extremes(
        &self,
        lab: &mut Lab,
        kernel: usize,
        schedule: &Schedule,
        sampled: &KernelSamples,
        share: Duration,
    ) -> Result<Vec<f64>> {
        let pair = |policy: usize| {
            let mut ranked: Vec<(f64, Placement)> = Vec::new();
            for unit in &sampled.units {
                let times = unit.placements.iter().map(|arms| arms[policy].least());
                ranked.extend(times.zip(schedule.placements(unit.seed)));
            }
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            [ranked[0], ranked[ranked.len() - 1]]
                .map(|(_, placement)| Variant::new(policy, placement))
                .to_vec()
        };
        let round_time = schedule.run_time * 2 * self.policies.len() as u32;
        let rounds = (share.div_duration_f64(round_time) as usize).clamp(1, 99);
        let pairs = (0..self.policies.len()).map(pair).collect();
        let groups = lab.measure(
            kernel,
            &self.policies,
            pairs,
            Method { rounds, ..schedule.method },
            self.seed,
        )?;
        for (policy, pair) in groups.iter().enumerate() {
            pair.iter().try_for_each(|arm| {
                schedule.check(arm, &lab.kernels[kernel], policy, &self.policies)
            })?;
        }
        let spread = |pair: &Vec<Measurement>| {
            let [best, worst] = [0, 1].map(|it| &pair[it].values[&Benchmark::WHOLE]);
            median_log_ratio(worst, best).abs().exp()
        };
        Ok(groups.iter().map(spread).collect())
    }
}

/// Adds a copy of `sized` for each benchmark of its kernel. One can be judged if every run gave it a value above 0.
fn add_benchmarks(
    samples: &mut Samples,
    kernels: &[Kernel],
    sized: KernelSamples,
    schedule: &Schedule,
    units: &[Sampled],
) -> Result<()> {
    let measurements = || units.iter().flat_map(|unit| &unit.placements).flatten();
    let benchmarks: BTreeSet<_> = measurements().flat_map(|it| it.values.keys()).collect();
    let judged_before = samples.kernels.len();
    for benchmark in benchmarks {
        let mut name = match &*benchmark.name {
            "" => sized.name.clone(),
            own if kernels.len() > 1 => format!("{}: {own}", sized.name),
            own => own.into(),
        };
        if let Some(unit) = benchmark.unit.as_ref().filter(|unit| !unit.is_empty()) {
            name = format!("{name} ({unit})");
        }
        let is_whole = |measured: &Measurement| {
            measured.values.get(benchmark).is_some_and(|values| {
                values.len() == schedule.method.rounds && values.iter().all(|&value| value > 0.0)
            })
        };
        if !measurements().all(is_whole) {
            samples.unjudged.push(name);
            continue;
        }
        let timings = |arms: &Vec<Measurement>| {
            let timing = |arm: &Measurement| Timing {
                nanoseconds: arm.values[benchmark].clone(),
                identical: arm.layout == arms[0].layout,
                peak_bytes: arm.peak_bytes,
            };
            arms.iter().map(timing).collect()
        };
        let unit = |unit: &Sampled| Unit {
            seed: unit.seed,
            repeats: schedule.method.repeats.try_into().ok(),
            placements: unit.placements.iter().map(timings).collect(),
        };
        samples.kernels.push(KernelSamples {
            name,
            metric: schedule.answer.metric.clone(),
            unit: benchmark.unit.clone(),
            units: units.iter().map(unit).collect(),
            ..sized.clone()
        });
    }
    ensure!(
        samples.kernels.len() > judged_before,
        "{}: no benchmark had a figure above 0 in every run of every side",
        sized.name
    );
    Ok(())
}
