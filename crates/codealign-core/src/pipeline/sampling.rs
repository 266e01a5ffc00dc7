//! Turns a function's samples into the record that counters would have made.

use super::Aligner;
use crate::cfg::Cfg;
use crate::profile::{Counter, FunctionKey, Identity};
use crate::weigh::samples::{self, Observation};

/// An instruction that could have been sampled.
#[derive(Clone, Copy, Debug)]
pub struct SampledInstruction<'a> {
    /// Its offset in the function, or that of any other in its block.
    pub offset: u32,
    /// Its samples, which may be none.
    pub samples: f64,
    /// The instruction that falls into it, in the code that ran.
    pub previous: Option<&'a [u8]>,
}

impl Aligner {
    /// The function's key, and the counts that best explain the samples of its `instructions`. A sample stands for
    /// `instructions_per_sample` that ran. `None` if the samples tell nothing.
    #[doc(hidden)]
    pub fn infer_counts(
        &mut self,
        cfg: &Cfg,
        identity: Identity,
        instructions: &[SampledInstruction],
        instructions_per_sample: f64,
    ) -> Option<(FunctionKey<'static>, Vec<u64>)> {
        let mut observed = vec![Observation::default(); cfg.blocks.len()];
        for instruction in instructions {
            let block = cfg.blocks.partition_point(|block| block.end.0 <= instruction.offset);
            let observation = observed.get_mut(block)?;
            observation.add(cfg.source.arch, instruction.previous, instruction.samples);
        }
        if observed.is_empty() {
            return None;
        }
        self.phases.reset();
        self.phases.find_loops(cfg);
        self.weigher.reset();
        self.weigher.find_odds(cfg, &self.phases.loops);
        let fitted = samples::fit(cfg, &self.weigher.odds.probabilities, &observed)?;

        let key = self.weigher.matcher.key(cfg, identity);
        let counters = &self.weigher.matcher.shape().counters;
        // The entries of a table that have one target share its edge.
        let mut sharing = vec![0.0; cfg.edges.len()];
        counters.iter().filter_map(|it| it.edge(cfg)).for_each(|edge| sharing[edge] += 1.0);
        let count = |&counter: &Counter| {
            let rate = match (counter, counter.edge(cfg)) {
                (_, Some(edge)) => {
                    fitted.rates[cfg.edges[edge].from] * fitted.probabilities[edge] / sharing[edge]
                }
                (Counter::Arrivals(block), None) => fitted.rates[block],
                (_, None) => fitted.call_rate,
            };
            // A zero would say that it never runs, which no sample can show.
            ((rate * instructions_per_sample).round() as u64).max(1)
        };
        Some((key, counters.iter().map(count).collect()))
    }
}
