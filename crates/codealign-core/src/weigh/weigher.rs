//! Chooses the source of a function's weights.

use super::flow::Flow;
use super::{Trust, Weights};
use crate::cfg::{Cfg, EdgeKind};
use crate::ids::{BlockId, refill};
use crate::loops::Loops;
use crate::odds::Odds;
use crate::profile::{Counter, Identity, Match, Matcher, Profile, Shape};

/// With a profile, code is worth a few bytes of padding if it has this share of all the counts.
const UNIT_SHARE: f64 = 1e-5;
/// What an iteration costs besides its bytes: a taken branch.
const LEAST_LENGTH: f32 = 16.0;
/// A guess at a callee's length.
const CALL_LENGTH: f32 = 48.0;
/// Few, since an outer loop matters only where its inner loops are brief.
const INNER_TRIPS: f32 = 2.0;
/// A function's own body counts as this much of a loop, as it may be called from one.
const BODY_SHARE: f32 = 0.5;

#[derive(Debug, Default)]
pub(crate) struct Weigher {
    pub matcher: Matcher,
    pub odds: Odds,
    has_odds: bool,
    flow: Flow,
    lengths: Vec<f32>,
}

impl Weigher {
    /// Starts on another function.
    pub fn reset(&mut self) {
        self.has_odds = false;
        self.matcher.reset();
    }

    pub fn find_odds(&mut self, cfg: &Cfg, loops: &Loops) {
        if !std::mem::replace(&mut self.has_odds, true) {
            self.odds.estimate(cfg, loops);
        }
    }

    /// Weighs the function by `profile`, if that has it. Returns the records that it was found in.
    pub fn count(
        &mut self,
        cfg: &Cfg,
        loops: &Loops,
        profile: &Profile,
        identity: Identity,
        weights: &mut Weights,
    ) -> Vec<Match> {
        let _phase = tracing::debug_span!("profile").entered();
        let matches = self.matcher.find(cfg, profile, identity);
        if matches.is_empty() {
            weights.trust = Trust::None;
            return matches;
        }
        if self.matcher.needs_inference() {
            self.find_odds(cfg, loops);
            self.matcher.infer(cfg, &self.odds.probabilities);
        }
        spread_counts(cfg, self.matcher.shape(), self.matcher.counts(), weights);
        weights.unit = (profile.total() as f64 * UNIT_SHARE).max(1.0);
        matches
    }

    /// Takes the host's counts, or with none, estimates.
    pub fn estimate(&mut self, cfg: &Cfg, loops: &Loops, weights: &mut Weights) {
        if !cfg.source.weights.is_empty() {
            return take_hosts_counts(cfg, weights);
        }
        weights.begin(cfg, Trust::Estimated);
        self.find_odds(cfg, loops);
        weights.is_cold.clone_from(&self.odds.is_cold);
        self.flow.solve(
            cfg,
            loops,
            &self.odds.probabilities,
            &mut weights.blocks,
            &mut weights.edges,
        );
        if !loops.all.is_empty() {
            self.find_shares_of_iteration(cfg, loops, weights);
        }
    }

    fn find_shares_of_iteration(&mut self, cfg: &Cfg, loops: &Loops, weights: &mut Weights) {
        let Self { lengths, flow, odds, .. } = self;
        let chance = |id: BlockId| if odds.is_cold[id] { 0.0 } else { flow.chances[id].min(1.0) };
        refill(lengths, loops.all.len() + 1, LEAST_LENGTH);
        for (id, block) in BlockId::all(cfg.blocks.len()).zip(&cfg.blocks) {
            let calls = odds.features.calls_in(id) as f32;
            lengths[loops.region(id)] +=
                chance(id) * ((block.end - block.start) as f32 + calls * CALL_LENGTH);
        }
        for (index, found) in loops.all.iter().enumerate() {
            lengths[found.parent] += flow.regions[index].entered * INNER_TRIPS * lengths[index];
        }
        lengths[loops.all.len()] /= BODY_SHARE;
        weights.shares_of_iteration.clear();
        weights.shares_of_iteration.extend(
            BlockId::all(cfg.blocks.len()).map(|id| chance(id) / lengths[loops.region(id)]),
        );
    }
}

fn take_hosts_counts(cfg: &Cfg, weights: &mut Weights) {
    let counts = &cfg.source.weights;
    weights.begin(cfg, Trust::WithinFunction);
    weights.calls = counts.first().filter(|(at, _)| *at == 0).map_or(1, |&(_, calls)| calls).into();
    weights.unit = weights.calls.max(1.0);
    let mut later = counts.iter().peekable();
    let mut count = weights.calls;
    for (weight, block) in weights.blocks.iter_mut().zip(&cfg.blocks) {
        while let Some(&(_, next)) = later.next_if(|&&(at, _)| at <= block.start.0) {
            count = next.into();
        }
        *weight = count;
    }
    for (weight, edge) in weights.edges.iter_mut().zip(&cfg.edges) {
        *weight = weights.blocks[edge.from].min(weights.blocks[edge.to]);
    }
    weights.finish_counts();
}

/// Turns one count for each counter into the weights of all blocks and edges.
fn spread_counts(cfg: &Cfg, shape: &Shape, counts: &[f64], weights: &mut Weights) {
    weights.begin(cfg, Trust::WithinProgram);
    let send = |weights: &mut Weights, edge: Option<usize>, count: f64| {
        let Some(edge) = edge else { return };
        weights.edges[edge] += count;
        let to = cfg.edges[edge].to;
        weights.blocks[to] += if shape.arrivals[to].is_none() { count } else { 0.0 };
    };
    let onward = |block: BlockId, next: BlockId| {
        cfg.edge(block, next, EdgeKind::Falls)
            .or(cfg.edge(block, next, EdgeKind::Taken))
            .or(cfg.edge(block, next, EdgeKind::Case))
    };
    for (&counter, &count) in shape.counters.iter().zip(counts) {
        match counter {
            Counter::Calls => {
                weights.calls = count;
                weights.blocks[BlockId::ENTRY] +=
                    if shape.arrivals[BlockId::ENTRY].is_none() { count } else { 0.0 };
            }
            Counter::Arrivals(block) => {
                weights.blocks[block] = count;
                send(
                    weights,
                    Shape::passes_to(cfg, block).and_then(|next| onward(block, next)),
                    count,
                );
            }
            Counter::Outcome(..) => send(weights, counter.edge(cfg), count),
            Counter::Case(block, _) => {
                send(weights, counter.edge(cfg), count);
                weights.entries.push(count);
                match weights.tables.last_mut().filter(|(last, _)| *last == block) {
                    Some((_, entries)) => entries.end += 1,
                    None => weights
                        .tables
                        .push((block, weights.entries.len() - 1..weights.entries.len())),
                }
            }
        }
    }
    for &(block, next) in
        shape.passes.iter().rev().filter(|&&(block, _)| shape.arrivals[block].is_none())
    {
        send(weights, onward(block, next), weights.blocks[block]);
    }
    weights.tables.sort_unstable_by_key(|(block, _)| *block);
    weights.finish_counts();
}
