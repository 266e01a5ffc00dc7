//! Checks a kernel's answers, and fixes how it will be sampled before any sample is seen.

use crate::job::{Answer, Measurement, Method, Placement, Variant};
use crate::{Kernel, Lab, OutputCheck};
use anyhow::{Result, ensure};
use std::time::{Duration, Instant};

/// Long enough to dwarf the clock's cost, and short enough that most timings miss the
/// timer interrupt.
const SHORTEST_TIMING: Duration = Duration::from_micros(30);
/// A run this long hardly feels cold caches.
const LONG_RUN: Duration = Duration::from_millis(20);
/// With fewer, an interval at this confidence is too wide to say anything.
pub(crate) const FEWEST_UNITS: usize = 6;
/// The placements that a unit may have, evenly spaced in a line. Each count is odd, so that
/// positions which move by two turns at once still go round all of it.
const TURNS: [u8; 3] = [21, 7, 1];

/// How one kernel is sampled.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub method: Method,
    /// The placements in each unit.
    turns: u8,
    /// What each run must give.
    pub answer: Answer,
    /// Whether that goes for its output too.
    checks_output: bool,
    /// One timing of one variant.
    pub run_time: Duration,
    /// Building and loading one variant, with its share of a process's start.
    build_time: Duration,
}

impl Schedule {
    /// Runs each policy once, to check its answer and to see what a run costs.
    pub fn rehearse(lab: &mut Lab, kernel: usize, policies: &[String]) -> Result<Self> {
        let arms = (0..policies.len()).chain([0]);
        let group: Vec<_> = arms.map(|policy| Variant::new(policy, Placement::AS_BUILT)).collect();
        let method = Method { warms_up: false, rounds: 1, repeats: 1 };
        let began = Instant::now();
        let measured = lab.measure(kernel, policies, vec![group], method, 0)?.remove(0);
        let times = measured.iter().map(|variant| variant.time);
        let fastest = times.clone().min().unwrap_or_default().max(Duration::from_nanos(1));
        let all = times.sum::<Duration>();

        let kernel = &lab.kernels[kernel];
        let mut answer = measured[0].answers[0].clone();
        let is_repeatable = answer.output == measured[policies.len()].answers[0].output;
        let checks_output = match kernel.protocol.output_check {
            _ if measured.iter().any(|it| it.answers[0].metric.is_printed()) => false,
            OutputCheck::IfRepeatable => match kernel.expected_output()? {
                Some(expected) => {
                    answer.output = crc32fast::hash(&expected);
                    true
                }
                None => is_repeatable,
            },
            OutputCheck::Equal => {
                ensure!(
                    measured.iter().all(|it| it.answers[0].output == answer.output),
                    "the output differs between {}. If that is expected, give --ignore-output; or if the program \
                     prints its own times, give --metric",
                    if is_repeatable { "the two sides" } else { "runs" }
                );
                true
            }
            OutputCheck::None => false,
        };
        // Any other run needs a new instance or process, which would cost more than a brief run.
        let repeats = if kernel.is_clif() {
            SHORTEST_TIMING.div_duration_f64(fastest).ceil() as u32
        } else {
            1
        };
        let schedule = Self {
            method: Method { warms_up: fastest < LONG_RUN, rounds: 3, repeats },
            turns: 1,
            answer,
            checks_output,
            run_time: all * repeats / measured.len() as u32,
            build_time: began.elapsed().saturating_sub(all) / measured.len() as u32,
        };
        (0..policies.len())
            .try_for_each(|policy| schedule.check(&measured[policy], kernel, policy, policies))?;
        Ok(schedule)
    }

    /// The same for placements, each of which takes `link_time` more to make than the code as built.
    pub fn with_links(self, link_time: Duration) -> Self {
        Self { build_time: self.build_time + link_time, ..self }
    }

    /// Makes units smaller until `share` has room for enough of them, since it is units that
    /// narrow an interval.
    pub fn fit(&mut self, share: Duration, arms: usize) {
        let has_room = |&turns: &u8| {
            Self { turns, ..self.clone() }.unit_time(arms) * 4 * FEWEST_UNITS as u32 <= share
        };
        self.turns = TURNS.into_iter().find(has_room).unwrap_or(1);
        // Placements differ by more than runs do, so where a run costs more, each is better spent on a new one.
        if self.turns == 1 && self.run_time > self.build_time {
            self.method.rounds = 1;
        }
    }

    /// A guess at the time that [`rehearse`](Self::rehearse) takes.
    pub fn rehearsal_time(&self, arms: usize) -> Duration {
        (self.build_time + self.run_time) * arms as u32
    }

    /// A guess at the time that one unit takes.
    pub fn unit_time(&self, arms: usize) -> Duration {
        let runs = self.method.rounds as u32 * (1 + u32::from(self.method.warms_up));
        (self.build_time + self.run_time * runs) * arms as u32 * self.turns.into()
    }

    /// A guess at the time of the fewest and smallest units, and of timing the extremes again.
    pub fn least_time(&self, arms: usize) -> Duration {
        let mut least = self.clone();
        least.fit(Duration::ZERO, arms);
        least.unit_time(arms) * (FEWEST_UNITS as u32 + 2)
    }

    /// The placements of the unit that has `seed`.
    pub fn placements(&self, seed: u64) -> impl Iterator<Item = Placement> + use<> {
        let step = 64 / self.turns;
        (0..self.turns).map(move |turn| Placement::Seeded { seed, turn: turn * step })
    }

    pub fn check(
        &self,
        measured: &Measurement,
        kernel: &Kernel,
        policy: usize,
        policies: &[String],
    ) -> Result<()> {
        let arm = || format!("{}: {}", kernel.title(), kernel.arm_name(policy, policies));
        let expected = &self.answer;
        for answer in &measured.answers {
            ensure!(
                answer.status == expected.status,
                "{}: it exited with status {}, where the first run had {}",
                arm(),
                answer.status,
                expected.status
            );
            ensure!(
                answer.metric == expected.metric,
                "{}: it gave {}, where the first run gave {}. Choose with --metric",
                arm(),
                answer.metric,
                expected.metric
            );
            ensure!(
                !self.checks_output || answer.output == expected.output,
                "{}: a wrong answer: its output is not the expected one",
                arm()
            );
        }
        Ok(())
    }
}
