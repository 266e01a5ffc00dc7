//! Mends the counts from an older profile, and infers those of the ways that it does not know.
//!
//! What enters a decision leaves it. So wherever all but one of the ways into and out of a decision are
//! known, the last is known too. Only when that settles nothing more is a decision divided by its odds.

use super::shape::Shape;

/// A way with lower odds is taken never to have run.
const NEGLIGIBLE: f64 = 1e-3;

/// The ways into a decision, or those out of it.
#[derive(Clone, Copy, Default)]
struct Ways {
    /// The sum of those that are known.
    sum: f64,
    unknown: u32,
    /// The XOR of the unknown ones' counters, which names the last of them.
    last_unknown: usize,
}

impl Ways {
    fn add(&mut self, counter: usize, count: f64) {
        if count.is_nan() {
            self.unknown += 1;
            self.last_unknown ^= counter;
        } else {
            self.sum += count;
        }
    }

    fn learn(&mut self, counter: usize, count: f64) {
        self.unknown -= 1;
        self.last_unknown ^= counter;
        self.sum += count;
    }
}

/// A decision, or last of all the function's exits.
#[derive(Clone, Copy, Default)]
struct Junction {
    inward: Ways,
    outward: Ways,
}

impl Junction {
    /// What has yet to flow in, if it is known how often it runs.
    fn lacks(self) -> Option<f64> {
        (self.outward.unknown == 0).then_some((self.outward.sum - self.inward.sum).max(0.0))
    }

    /// How far it would be from balance with `more` flowing in.
    fn imbalance(self, more: f64) -> f64 {
        match (self.inward.sum + more - self.outward.sum, self.inward.unknown) {
            _ if self.outward.unknown > 0 => 0.0,
            (excess, 0) => excess.abs(),
            (excess, _) => excess.max(0.0),
        }
    }
}

struct Network<'a> {
    shape: &'a Shape,
    counts: &'a mut [f64],
    junctions: Vec<Junction>,
    /// For each counter, the decision that it is a way out of.
    origins: Vec<Option<usize>>,
    /// The junctions that have learnt a count since they were last looked at.
    pending: Vec<usize>,
}

/// That of the way which a counter counts.
pub(super) struct Probability {
    pub estimated: f64,
    /// A better one, if the profile has it.
    pub counted: Option<f64>,
}

/// Replaces each NaN in `counts`, which are of other machine code, and turns branches back that were turned.
pub(super) fn complete(shape: &Shape, odds: impl Fn(usize) -> Probability, counts: &mut [f64]) {
    // Handlers have no edge, so they too are taken not to have run.
    for (counter, count) in counts.iter_mut().enumerate() {
        if count.is_nan() && odds(counter).estimated < NEGLIGIBLE {
            *count = 0.0;
        }
    }
    let mut network = Network::new(shape, counts);
    network.turn_branches();
    network.balance();
    let mut in_order: Vec<_> = (0..shape.decisions.len()).collect();
    in_order.retain(|&decision| network.junctions[decision].outward.unknown > 0);
    in_order.sort_unstable_by_key(|&decision| shape.decisions[decision]);
    for decision in in_order {
        network.divide(decision, |way| odds(way).counted.unwrap_or(odds(way).estimated));
        network.balance();
    }
}

impl<'a> Network<'a> {
    fn new(shape: &'a Shape, counts: &'a mut [f64]) -> Self {
        let exits = shape.decisions.len();
        let mut network = Self {
            shape,
            junctions: vec![Junction::default(); exits + 1],
            origins: vec![None; counts.len()],
            pending: (0..=exits).collect(),
            counts,
        };
        for decision in 0..exits {
            for way in shape.counters_of(decision) {
                network.origins[way] = Some(decision);
                network.junctions[decision].outward.add(way, network.counts[way]);
            }
        }
        for way in 0..network.counts.len() {
            let next = network.next(way);
            network.junctions[next].inward.add(way, network.counts[way]);
        }
        network.junctions[exits].outward.sum = network.counts[0];
        network
    }

    /// The junction that a way leads to.
    fn next(&self, way: usize) -> usize {
        self.shape.leads_to[way].map_or(self.shape.decisions.len(), |next| next as usize)
    }

    fn learn(&mut self, way: usize, count: f64) {
        let count = count.max(0.0).round();
        let next = self.next(way);
        self.counts[way] = count;
        self.junctions[next].inward.learn(way, count);
        self.pending.push(next);
        if let Some(origin) = self.origins[way] {
            self.junctions[origin].outward.learn(way, count);
            self.pending.push(origin);
        }
    }

    /// Finds each count that follows from the others.
    fn balance(&mut self) {
        while let Some(junction) = self.pending.pop() {
            let Junction { inward, outward } = self.junctions[junction];
            match (inward.unknown, outward.unknown) {
                (0, 1) => self.learn(outward.last_unknown, inward.sum - outward.sum),
                (1, 0) => self.learn(inward.last_unknown, outward.sum - inward.sum),
                _ => {}
            }
        }
    }

    /// Shares what enters a decision among its unknown ways, by their `odds`.
    fn divide(&mut self, decision: usize, odds: impl Fn(usize) -> f64) {
        let mut ways: Vec<_> =
            self.shape.counters_of(decision).filter(|&way| self.counts[way].is_nan()).collect();
        let Some(&first) = ways.first() else { return };
        let own = self.junctions[decision];
        let meeting = self.junctions[self.next(first)];
        // If the ways meet again, what follows says how often they ran, even where what leads here is unknown.
        let do_meet = meeting.inward.unknown as usize == ways.len()
            && ways.iter().all(|&way| self.next(way) == self.next(first));
        let mut rest = match meeting.lacks() {
            Some(lacking) if do_meet => lacking,
            _ => own.inward.sum - own.outward.sum,
        };
        // The ways with a limit come first, so that the others can take what those cannot.
        ways.sort_by_key(|&way| self.junctions[self.next(way)].lacks().is_none());
        let mut odds_left: f64 = ways.iter().map(|&way| odds(way)).sum();
        for way in ways {
            let share = rest * odds(way) / odds_left.max(odds(way)).max(f64::MIN_POSITIVE);
            let limit = self.junctions[self.next(way)].lacks().unwrap_or(f64::INFINITY);
            self.learn(way, share.min(limit));
            rest -= self.counts[way];
            odds_left -= odds(way);
        }
    }

    /// A compiler may have turned a branch round in a way that its fingerprints do not show. Its counts are
    /// swapped if most of their difference then balances the decisions that follow.
    fn turn_branches(&mut self) {
        let decisions = (0..self.shape.decisions.len()).map(|it| self.shape.counters_of(it));
        for ways in decisions.filter(|ways| ways.len() == 2) {
            let [first, second] = [ways.start, ways.start + 1].map(|way| self.next(way));
            let moved = self.counts[ways.start + 1] - self.counts[ways.start];
            let imbalance = |moved: f64| {
                self.junctions[first].imbalance(moved) + self.junctions[second].imbalance(-moved)
            };
            if first != second && imbalance(0.0) - imbalance(moved) > 0.5 * moved.abs() {
                self.junctions[first].inward.sum += moved;
                self.junctions[second].inward.sum -= moved;
                self.counts.swap(ways.start, ways.start + 1);
            }
        }
    }
}
