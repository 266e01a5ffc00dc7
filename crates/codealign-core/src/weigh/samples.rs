//! Finds the probabilities of edges whose flow best explains a function's samples.
//!
//! A block's samples are expected to be its runs times its instructions, and to scatter about that by a negative
//! binomial, since some instructions take far longer than others. The model's odds are the prior, so where samples
//! say nothing those stand. The posterior is climbed by Adam (Kingma and Ba, 2015), in the logarithms of the odds.

use super::chain::Chain;
use crate::arch::classify::Action;
use crate::arch::{Arch, Decoder, Flow};
use crate::cfg::Cfg;
use crate::ids::BlockId;

/// The negative binomial's shape, for each instruction of a block: a short block's cost is the least certain. This
/// and the next were chosen on eight programs.
const SHAPE_PER_INSTRUCTION: f64 = 0.2;
/// The prior's variance, in the logarithm of an edge's odds.
const PRIOR_VARIANCE: f64 = 2.0;
const STEPS: i32 = 150;
const FIRST_STEP_SIZE: f64 = 0.3;
/// Adam's decay of the gradient's mean, and of its square's.
const MEAN_DECAY: f64 = 0.8;
const SQUARE_DECAY: f64 = 0.95;

/// What was seen of one block.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Observation {
    /// The sum of their sampling weights.
    instructions: f64,
    samples: f64,
}

/// The flow that was fitted.
pub(crate) struct Fitted {
    /// For each block, the samples that one of its instructions is expected to get.
    pub rates: Vec<f64>,
    /// The same for an instruction that runs once in a call.
    pub call_rate: f64,
    pub probabilities: Vec<f64>,
}

/// `prior` has the probability of each edge. `None` if no block that the entry reaches has samples, or the loops
/// nest too deeply.
pub(crate) fn fit(cfg: &Cfg, prior: &[f32], observed: &[Observation]) -> Option<Fitted> {
    let mut chain = Chain::new(cfg);
    let mut shifts = vec![0.0; cfg.edges.len()];
    let mut moments = vec![Moments::default(); cfg.edges.len()];
    let mut probabilities = vec![0.0; cfg.edges.len()];
    let mut runs = vec![0.0; cfg.blocks.len()];
    let mut values = vec![0.0; cfg.blocks.len()];
    let mut call_rate = 0.0;
    for step in 1..=STEPS {
        find_probabilities(cfg, prior, &shifts, &mut probabilities);
        chain.factor(cfg, &probabilities)?;
        chain.find_runs(&mut runs);
        call_rate = best_call_rate(&runs, observed)?;
        if step == STEPS {
            break;
        }
        // The derivative of the log-likelihood by each block's runs, and then by all that follows from them.
        for ((value, &runs), block) in values.iter_mut().zip(&runs).zip(observed) {
            *value = if runs > 0.0 { block.surprise(call_rate * runs) / runs } else { 0.0 };
        }
        chain.accumulate(&mut values);
        let size = FIRST_STEP_SIZE * (1.0 - f64::from(step) / f64::from(STEPS));
        for block in BlockId::all(cfg.blocks.len()).filter(|&it| cfg.edges_of(it).len() > 1) {
            let value_of = |edge: usize| values[cfg.edges[edge].to];
            let mean: f64 = cfg.edges_of(block).map(|it| probabilities[it] * value_of(it)).sum();
            for edge in cfg.edges_of(block) {
                let gradient = runs[block] * probabilities[edge] * (value_of(edge) - mean)
                    - shifts[edge] / PRIOR_VARIANCE;
                shifts[edge] += size * moments[edge].step(gradient);
            }
        }
    }
    let rates = runs.iter().map(|runs| runs * call_rate).collect();
    Some(Fitted { rates, call_rate, probabilities })
}

/// How often an instruction is sampled, beside a plain one that runs as often. A sample falls after the instruction
/// that took the time, so that depends on the `previous` one. The figures are from within the blocks of eight
/// programs, on Zen 5.
///
/// `None` after a branch, where the samples tell more of the processor than of the runs: Zen 5 gives almost none.
fn sampling_weight(arch: Arch, previous: Option<&[u8]>) -> Option<f64> {
    const AFTER_JUMP: f64 = 0.6;
    let Some(previous) = previous else { return Some(AFTER_JUMP) };
    if Decoder::new(arch, previous).decode(0)?.flow == Flow::Branch {
        return None;
    }
    let mut action = Action::Other;
    arch.classify_each(previous, std::iter::once(0), |_, class| action = class.action);
    Some(match action {
        Action::Load | Action::ByteLoad => 2.5,
        Action::Store => 1.5,
        Action::Copy | Action::Spill => 0.7,
        _ => 1.0,
    })
}

impl Observation {
    /// Takes in an instruction with `samples`, which `previous` falls into.
    pub fn add(&mut self, arch: Arch, previous: Option<&[u8]>, samples: f64) {
        if let Some(weight) = sampling_weight(arch, previous) {
            self.instructions += weight;
            self.samples += samples;
        }
    }

    fn shape(self) -> f64 {
        SHAPE_PER_INSTRUCTION * self.instructions.max(1.0)
    }

    /// The derivative of its log-likelihood by the logarithm of its `rate`.
    fn surprise(self, rate: f64) -> f64 {
        let expected = rate * self.instructions;
        (self.samples - expected) / (1.0 + expected / self.shape())
    }
}

fn find_probabilities(cfg: &Cfg, prior: &[f32], shifts: &[f64], probabilities: &mut [f64]) {
    for edges in BlockId::all(cfg.blocks.len()).map(|block| cfg.edges_of(block)) {
        for edge in edges.clone() {
            probabilities[edge] = f64::from(prior[edge].max(f32::EPSILON)) * shifts[edge].exp();
        }
        let sum: f64 = probabilities[edges.clone()].iter().sum();
        probabilities[edges].iter_mut().for_each(|it| *it /= sum);
    }
}

/// The rate at which the surprises cancel, by Newton's method from the one at which the totals agree.
fn best_call_rate(runs: &[f64], observed: &[Observation]) -> Option<f64> {
    let reached = || runs.iter().zip(observed).filter(|(runs, _)| **runs > 0.0);
    let samples: f64 = reached().map(|(_, block)| block.samples).sum();
    let mut rate = samples / reached().map(|(runs, block)| runs * block.instructions).sum::<f64>();
    if !rate.is_normal() {
        return None;
    }
    for _ in 0..6 {
        let mut slope = 0.0;
        let mut curvature = 0.0;
        for (runs, block) in reached() {
            let expected = rate * runs * block.instructions;
            slope += block.surprise(rate * runs);
            curvature += expected * (1.0 + block.samples / block.shape())
                / (1.0 + expected / block.shape()).powi(2);
        }
        rate *= (slope / curvature).clamp(-2.0, 2.0).exp();
    }
    Some(rate)
}

/// Adam's running means of one gradient, and of its square.
#[derive(Clone, Copy, Default)]
struct Moments {
    mean: f64,
    square: f64,
}

impl Moments {
    /// The direction of one step. A gradient that is too small to matter moves nothing.
    fn step(&mut self, gradient: f64) -> f64 {
        self.mean = MEAN_DECAY * self.mean + (1.0 - MEAN_DECAY) * gradient;
        self.square = SQUARE_DECAY * self.square + (1.0 - SQUARE_DECAY) * gradient * gradient;
        self.mean / (self.square.sqrt() + 0.05)
    }
}
