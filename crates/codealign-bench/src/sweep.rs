//! One kernel's time at each start offset within a line.

use crate::job::{Placement, Variant};
use crate::metric::Benchmark;
use crate::schedule::Schedule;
use crate::statistics::median;
use crate::{Experiment, Lab, Progress};
use anyhow::{Context, Result, ensure};
use codealign_core::CACHE_LINE;
use serde::Serialize;
use std::time::Instant;

/// Enough that one process's luck with addresses drops out of the median.
const PROCESSES: std::ops::RangeInclusive<u32> = 3..=41;

/// A kernel's time against its start offset, under each policy.
#[derive(Clone, Debug, Serialize)]
pub struct Sweep {
    /// The kernel's name.
    pub kernel: String,
    /// The processor.
    pub cpu: String,
    /// Decided the order of turns.
    pub seed: u64,
    /// Each offset that an instruction can start at. Wasmtime fixes a function's start, so
    /// there the code within it is shifted.
    pub offsets: Vec<u8>,
    /// One for each policy.
    pub series: Vec<Series>,
}

/// One policy's part of a [`Sweep`].
#[derive(Clone, Debug, Serialize)]
pub struct Series {
    /// The flags as typed.
    pub policy: String,
    /// The time at each offset, over the first policy's best.
    pub ratios: Vec<f64>,
    /// Its worst time over its best.
    pub worst_over_best: f64,
}

impl Experiment {
    /// Sweeps the one kernel of `lab`.
    pub fn sweep(&self, lab: &mut Lab, progress: Progress) -> Result<Sweep> {
        ensure!(
            lab.kernels.len() == 1,
            "--sweep takes one kernel: give a file, or --kernel store-loop"
        );
        ensure!(lab.target.is_host(), "--sweep times code, and only the host's can be timed");
        let began = Instant::now();
        // This warns of unmet flags and skipped functions.
        lab.sizes(0, &self.policies)?;
        let schedule = Schedule::rehearse(lab, 0, &self.policies)?;
        let step = lab.target.arch.instruction_boundary().bytes() as usize;
        let offsets: Vec<_> = (0..CACHE_LINE as u8).step_by(step).collect();
        let at_each = |policy| {
            offsets.iter().map(move |&offset| Variant::new(policy, Placement::Offset(offset)))
        };
        let variants: Vec<_> = (0..self.policies.len()).flat_map(at_each).collect();
        let affordable = self
            .budget
            .saturating_sub(began.elapsed())
            .div_duration_f64(schedule.unit_time(variants.len()));
        let processes = (affordable as u32).clamp(*PROCESSES.start(), *PROCESSES.end());

        let mut times = vec![Vec::new(); variants.len()];
        for process in 0..processes {
            let seed = self.seed.wrapping_add(process.into());
            let measured = lab
                .measure(0, &self.policies, vec![variants.clone()], schedule.method, seed)?
                .remove(0);
            for ((times, measured), variant) in times.iter_mut().zip(measured).zip(&variants) {
                schedule.check(&measured, &lab.kernels[0], variant.policy, &self.policies)?;
                let values = measured.values.get(&Benchmark::WHOLE);
                let values = values.context("--sweep plots one time: give --metric wall")?;
                times.extend(values.iter().copied().reduce(f64::min));
            }
            progress(f64::from(process + 1) / f64::from(processes));
        }
        let times: Vec<_> = times.into_iter().map(|times| median(times.into_iter())).collect();
        let least = |times: &[f64]| times.iter().copied().fold(f64::INFINITY, f64::min);
        let best = least(&times[..offsets.len()]);
        let series = |(policy, times): (&String, &[f64])| Series {
            policy: policy.clone(),
            ratios: times.iter().map(|time| time / best).collect(),
            worst_over_best: times.iter().copied().fold(0.0, f64::max) / least(times),
        };
        let series = self.policies.iter().zip(times.chunks(offsets.len())).map(series).collect();
        Ok(Sweep {
            kernel: lab.kernels[0].name.clone(),
            cpu: crate::samples::cpu(),
            seed: self.seed,
            offsets,
            series,
        })
    }
}
