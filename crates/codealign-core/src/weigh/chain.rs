//! A function as a Markov chain: how often each block runs in one call, and what each block leads to in all.
//!
//! Both are linear systems in the probabilities of edges, and one is the other transposed. So one Gaussian elimination
//! in postorder serves both. A row then names only the headers of the loops around its block, which keeps it short.

use crate::cfg::Cfg;
use crate::ids::{BlockId, refill};
use std::ops::Range;

/// Each step loses this much, so that a loop with no exit still ends.
const LEAK: f64 = 1e-7;
/// Rows grow with the depth of loops. Past this many terms for each edge, the function is given up.
const MOST_TERMS_FOR_EACH_EDGE: usize = 64;

/// The row of a block, which is known by its rank in reverse postorder.
#[derive(Clone, Default)]
struct Row {
    /// The chance that control, once it leaves the block, does not come back by later blocks alone.
    escape: f64,
    /// Its parts of `later` and `earlier`.
    later: Range<usize>,
    earlier: Range<usize>,
}

#[derive(Default)]
pub(super) struct Chain {
    /// The blocks that the entry reaches, in reverse postorder, and each one's rank in that.
    order: Vec<BlockId>,
    ranks: Vec<usize>,
    rows: Vec<Row>,
    /// Ranks, each with its factor.
    later: Vec<(usize, f64)>,
    earlier: Vec<(usize, f64)>,
}

impl Chain {
    pub fn new(cfg: &Cfg) -> Self {
        let mut order = Vec::new();
        let mut is_seen = vec![false; cfg.blocks.len()];
        is_seen[BlockId::ENTRY] = true;
        let mut stack = vec![(BlockId::ENTRY, cfg.edges_of(BlockId::ENTRY))];
        while let Some((block, edges)) = stack.last_mut() {
            match edges.next().map(|edge| cfg.edges[edge].to) {
                Some(to) if is_seen[to] => {}
                Some(to) => {
                    is_seen[to] = true;
                    stack.push((to, cfg.edges_of(to)));
                }
                None => {
                    order.push(*block);
                    stack.pop();
                }
            }
        }
        order.reverse();
        let mut ranks = vec![0; cfg.blocks.len()];
        order.iter().enumerate().for_each(|(rank, &block)| ranks[block] = rank);
        Self { order, ranks, ..Self::default() }
    }

    /// Eliminates for these `probabilities`. Returns `None` if that takes too much work.
    pub fn factor(&mut self, cfg: &Cfg, probabilities: &[f64]) -> Option<()> {
        refill(&mut self.rows, self.order.len(), Row::default());
        self.later.clear();
        self.earlier.clear();
        // The row in hand, sorted by rank.
        let mut terms: Vec<(usize, f64)> = Vec::new();
        let add = |terms: &mut Vec<(usize, f64)>, rank: usize, factor: f64| {
            match terms.binary_search_by_key(&rank, |&(rank, _)| rank) {
                Ok(found) => terms[found].1 += factor,
                Err(place) => terms.insert(place, (rank, factor)),
            };
        };
        for (own, &block) in self.order.iter().enumerate().rev() {
            let edges = cfg.edges_of(block);
            terms.extend(
                edges.map(|it| (self.ranks[cfg.edges[it].to], probabilities[it] * (1.0 - LEAK))),
            );
            terms.sort_unstable_by_key(|&(rank, _)| rank);
            let first_later = self.later.len();
            let mut escape = 1.0;
            while let Some((rank, factor)) = terms.pop_if(|&mut (rank, _)| rank >= own) {
                if rank == own {
                    escape -= factor;
                    continue;
                }
                self.later.push((rank, factor));
                for &(header, share) in &self.earlier[self.rows[rank].earlier.clone()] {
                    add(&mut terms, header, factor * share);
                }
            }
            let escape = escape.max(LEAK);
            let first_earlier = self.earlier.len();
            self.earlier.extend(terms.drain(..).map(|(rank, factor)| (rank, factor / escape)));
            self.rows[own] = Row {
                escape,
                later: first_later..self.later.len(),
                earlier: first_earlier..self.earlier.len(),
            };
            if self.later.len() + self.earlier.len() > MOST_TERMS_FOR_EACH_EDGE * cfg.edges.len() {
                return None;
            }
        }
        Some(())
    }

    /// Sets `runs` to how often each block runs in one call.
    pub fn find_runs(&self, runs: &mut [f64]) {
        runs.fill(0.0);
        runs[BlockId::ENTRY.index()] = 1.0;
        for (row, &block) in self.rows.iter().zip(&self.order) {
            runs[block.index()] /= row.escape;
            for &(rank, factor) in &self.later[row.later.clone()] {
                runs[self.order[rank].index()] += factor * runs[block.index()];
            }
        }
    }

    /// `values` is what one run of each block is worth. Each becomes the worth of all that runs from there on.
    pub fn accumulate(&self, values: &mut [f64]) {
        let sum = |terms: &[(usize, f64)], values: &[f64]| -> f64 {
            terms.iter().map(|&(rank, factor)| factor * values[self.order[rank].index()]).sum()
        };
        for (row, &block) in self.rows.iter().zip(&self.order).rev() {
            values[block.index()] =
                (values[block.index()] + sum(&self.later[row.later.clone()], values)) / row.escape;
        }
        for (row, &block) in self.rows.iter().zip(&self.order) {
            values[block.index()] += sum(&self.earlier[row.earlier.clone()], values);
        }
    }
}
