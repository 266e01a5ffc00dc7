//! Orders the warm groups by their weights.
//!
//! Groups are first chained along their heaviest ways (Pettis and Hansen, "Profile guided code
//! positioning", 1990). That is greedy, so the order is then mended: wherever a heavy way still
//! jumps, the run that starts at its target is moved behind its origin, if that saves more than
//! the three new pairs of neighbours lose.

use super::Rank;
use super::graph::Graph;
use crate::ids::refill;

const NONE: usize = usize::MAX;
/// How far along the order a run's end is looked for, in groups. It keeps the mending linear.
const LONGEST_RUN: usize = 48;
const ROUNDS: usize = 3;
/// Code that runs this much less than the function's hottest goes after all the rest.
const RARE: f64 = 1.0 / 1000.0;

/// A way from one group to another, and what is saved if it falls through.
#[derive(Clone, Copy, Debug)]
struct Link {
    gain: f64,
    from: usize,
    to: usize,
}

/// The first group of a chain. These sort into the order that the chains go in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Head {
    is_rare: bool,
    group: usize,
}

/// A change of order that takes the groups from `first` to `last`, and puts them after `behind`.
struct Splice {
    saving: f64,
    first: usize,
    last: usize,
    behind: usize,
}

#[derive(Debug, Default)]
pub(super) struct Chains {
    /// The greatest gain first.
    ways: Vec<Link>,
    next: Vec<usize>,
    previous: Vec<usize>,
    /// For the first or last of a chain, the other.
    other_end: Vec<usize>,
    heads: Vec<Head>,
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
            self.ways.extend(ran.map(|way| Link { gain: way.gain, from, to: way.to }));
        }
        self.ways.sort_unstable_by(|a, b| {
            b.gain.total_cmp(&a.gain).then((a.from, a.to).cmp(&(b.from, b.to)))
        });
        refill(&mut self.next, groups.len(), NONE);
        refill(&mut self.previous, groups.len(), NONE);
        self.other_end.clear();
        self.other_end.extend(0..groups.len());
        for index in 0..self.ways.len() {
            let Link { from, to, .. } = self.ways[index];
            if self.next[from] == NONE && self.previous[to] == NONE && self.other_end[from] != to {
                let first = self.other_end[from];
                let last = self.other_end[to];
                self.link(from, to);
                self.other_end[first] = last;
                self.other_end[last] = first;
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
            self.heads.push(Head { is_rare, group: head });
        }
        self.heads.sort_unstable();
        let mut last = self.other_end[0];
        for index in 0..self.heads.len() {
            let head = self.heads[index].group;
            self.link(last, head);
            last = self.other_end[head];
        }
    }

    /// Tries to make a way fall through. Returns whether it did.
    fn mend(&mut self, Graph { groups, .. }: &Graph, Link { gain, from, to }: Link) -> bool {
        let after = self.next[from];
        let before = self.previous[to];
        if after == to {
            return false;
        }
        let gain_of_pair = |first: usize, second: usize| groups[first].gain_before(second);
        let opening = gain - gain_of_pair(from, after) - gain_of_pair(before, to);
        // The run from `to` up to some end goes behind `from`.
        let ends = walk(&self.next, to).take(LONGEST_RUN).take_while(|&end| end != from);
        let forward = ends.map(|end| {
            let beyond = self.next[end];
            let saving = opening - gain_of_pair(end, beyond)
                + gain_of_pair(end, after)
                + gain_of_pair(before, beyond);
            Splice { saving, first: to, last: end, behind: from }
        });
        // Or the run from some start up to `from` goes ahead of `to`.
        let starts = walk(&self.previous, from)
            .take(LONGEST_RUN)
            .take_while(|&start| start != to && start != 0);
        let backward = starts.map(|start| {
            let ahead = self.previous[start];
            let saving = opening - gain_of_pair(ahead, start)
                + gain_of_pair(before, start)
                + gain_of_pair(ahead, after);
            Splice { saving, first: start, last: from, behind: before }
        });
        let best = forward
            .chain(backward)
            .reduce(|best, own| if own.saving > best.saving { own } else { best });
        // A splice must save a real share of the way, and not just rounding.
        let Some(Splice { first, last, behind, .. }) =
            best.filter(|best| best.saving > gain * 1e-3)
        else {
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
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut shares = Vec::new();
        for _ in 0..300 {
            let len = rng.random_range(3..=7);
            let mut way = || {
                let weight = f64::from(rng.random_range(1..100u32)).powi(2);
                Some(Way { to: rng.random_range(1..len), weight, gain: weight })
            };
            let first = BlockId::ENTRY;
            let last = BlockId::ENTRY;
            let group = |_| Group {
                first,
                last,
                rank: Rank::Warm,
                size: 1,
                weight: 1.0,
                ways: [way(), way()],
            };
            let graph = Graph { groups: (0..len).map(group).collect(), ..Graph::default() };
            let mut order = Vec::new();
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
