//! Orders the warm groups by their weights.
//!
//! Groups are first chained along their heaviest ways (Pettis and Hansen, "Profile guided code
//! positioning", 1990). That is greedy, so the order is then mended: wherever a heavy way still
//! jumps, the run that starts at its target is moved behind its origin, if that saves more than
//! the three new joints lose.

use super::Rank;
use super::graph::Graph;
use crate::ids::refill;

const NONE: usize = usize::MAX;
/// How far along the order a run's end is looked for, in groups. It keeps the mending linear.
const LONGEST_RUN: usize = 48;
const ROUNDS: usize = 3;
/// Code that runs this much less than the function's hottest goes after all the rest.
const RARE: f64 = 1.0 / 1000.0;

#[derive(Debug, Default)]
pub(super) struct Chains {
    /// Each way's gain, origin and target, the greatest gain first.
    ways: Vec<(f64, usize, usize)>,
    next: Vec<usize>,
    previous: Vec<usize>,
    /// For the first or last of a chain, the other.
    other_end: Vec<usize>,
    /// Each chain's sort key and first group.
    heads: Vec<((bool, usize), usize)>,
}

impl Chains {
    /// Appends the warm groups to `order`. Estimates are too rough for mending to gain anything.
    pub fn order(&mut self, graph: &Graph, is_counted: bool, order: &mut Vec<usize>) {
        self.chain(graph);
        self.concatenate(graph, if is_counted { RARE } else { 0.0 });
        if is_counted {
            for _ in 0..ROUNDS {
                let mended =
                    (0..self.ways.len()).filter(|&way| self.mend(graph, self.ways[way])).count();
                if mended == 0 {
                    break;
                }
            }
        }
        order.extend(walk(&self.next, 0));
    }

    fn link(&mut self, from: usize, to: usize) {
        self.next[from] = to;
        if to != NONE {
            self.previous[to] = from;
        }
    }

    fn chain(&mut self, Graph { groups, .. }: &Graph) {
        self.ways.clear();
        for (from, group) in groups.iter().enumerate().filter(|(_, it)| it.rank == Rank::Warm) {
            let ran = group.ways().filter(|way| {
                way.weight > 0.0 && way.to != from && groups[way.to].rank == Rank::Warm
            });
            self.ways.extend(ran.map(|way| (way.gain, from, way.to)));
        }
        self.ways.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2))));
        refill(&mut self.next, groups.len(), NONE);
        refill(&mut self.previous, groups.len(), NONE);
        self.other_end.clear();
        self.other_end.extend(0..groups.len());
        for index in 0..self.ways.len() {
            let (_, from, to) = self.ways[index];
            if self.next[from] == NONE && self.previous[to] == NONE && self.other_end[from] != to {
                let (first, last) = (self.other_end[from], self.other_end[to]);
                self.link(from, to);
                (self.other_end[first], self.other_end[last]) = (last, first);
            }
        }
    }

    /// Joins the chains: the entry's, then the hot ones in the host's order, then the rare ones.
    fn concatenate(&mut self, Graph { groups, .. }: &Graph, rare: f64) {
        let hottest = groups.iter().map(|group| group.weight).fold(0.0, f64::max);
        self.heads.clear();
        for head in (1..groups.len())
            .filter(|&it| groups[it].rank == Rank::Warm && self.previous[it] == NONE)
        {
            let is_rare = walk(&self.next, head).all(|group| groups[group].weight < hottest * rare);
            self.heads.push(((is_rare, head), head));
        }
        self.heads.sort_unstable();
        let mut last = self.other_end[0];
        for index in 0..self.heads.len() {
            let head = self.heads[index].1;
            self.link(last, head);
            last = self.other_end[head];
        }
    }

    /// Tries to make a way fall through. Returns whether it did.
    fn mend(
        &mut self,
        Graph { groups, .. }: &Graph,
        (gain, from, to): (f64, usize, usize),
    ) -> bool {
        let (after, before) = (self.next[from], self.previous[to]);
        if after == to {
            return false;
        }
        let joint = |first: usize, second: usize| groups[first].gain_before(second);
        let opening = gain - joint(from, after) - joint(before, to);
        // The run from `to` up to some end goes behind `from`.
        let ends = walk(&self.next, to).take(LONGEST_RUN).take_while(|&end| end != from);
        let forward = ends.map(|end| {
            let beyond = self.next[end];
            (
                opening - joint(end, beyond) + joint(end, after) + joint(before, beyond),
                to,
                end,
                from,
            )
        });
        // Or the run from some start up to `from` goes ahead of `to`.
        let starts = walk(&self.previous, from)
            .take(LONGEST_RUN)
            .take_while(|&start| start != to && start != 0);
        let backward = starts.map(|start| {
            let ahead = self.previous[start];
            (
                opening - joint(ahead, start) + joint(before, start) + joint(ahead, after),
                start,
                from,
                before,
            )
        });
        let best =
            forward.chain(backward).reduce(|best, own| if own.0 > best.0 { own } else { best });
        // A move must save a real share of the way, and not just rounding.
        let Some((_, first, last, behind)) = best.filter(|best| best.0 > gain * 1e-3) else {
            return false;
        };
        self.link(self.previous[first], self.next[last]);
        self.link(last, self.next[behind]);
        self.link(behind, first);
        true
    }
}

fn walk(links: &[usize], first: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(first), |&group| Some(links[group]).filter(|&it| it != NONE))
}

#[cfg(test)]
mod tests {
    use super::super::graph::{Group, Way};
    use super::*;
    use crate::ids::BlockId;
    use rand::{Rng, SeedableRng};

    fn saving(graph: &Graph, order: &[usize]) -> f64 {
        order.windows(2).map(|pair| graph.groups[pair[0]].gain_before(pair[1])).sum()
    }

    /// The greatest saving of any order that starts with the first `fixed` of `order`.
    fn best(graph: &Graph, order: &mut [usize], fixed: usize) -> f64 {
        let mut most = saving(graph, order);
        for next in fixed..order.len() {
            order.swap(fixed, next);
            most = most.max(best(graph, order, fixed + 1));
            order.swap(fixed, next);
        }
        most
    }

    #[test]
    fn an_order_saves_at_least_a_third_of_the_best() {
        let (mut rng, mut shares) = (rand_chacha::ChaCha8Rng::seed_from_u64(1), Vec::new());
        for _ in 0..300 {
            let len = rng.random_range(3..=7);
            let mut way = || {
                let weight = f64::from(rng.random_range(1..100u32)).powi(2);
                Some(Way { to: rng.random_range(1..len), weight, gain: weight })
            };
            let (first, last) = (BlockId::ENTRY, BlockId::ENTRY);
            let group = |_| Group {
                first,
                last,
                rank: Rank::Warm,
                size: 1,
                weight: 1.0,
                ways: [way(), way()],
            };
            let (graph, mut order) =
                (Graph { groups: (0..len).map(group).collect(), ..Graph::default() }, Vec::new());
            Chains::default().order(&graph, true, &mut order);
            assert_eq!(
                (order[0], order.len(), order.iter().sum::<usize>()),
                (0, len, (0..len).sum())
            );
            shares.push(saving(&graph, &order) / best(&graph, &mut order, 1));
        }
        // Taking the heaviest edge rules out at most three of the best order's: one that leaves its source, one that
        // enters its target, and one that would close a cycle. Mending only adds to the saving.
        let worst = shares.iter().copied().fold(1.0, f64::min);
        assert!(worst >= 1.0 / 3.0, "{worst} of the best");
    }
}
