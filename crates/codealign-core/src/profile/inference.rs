//! Mends the counts from an older profile, and infers those of the ways that it does not know.
//!
//! What enters a decision leaves it. So a way that alone can make up the total of a known decision gets
//! just that, and the rest of the flow is divided by the model's odds.

use super::shape::Shape;
use crate::cfg::Cfg;

/// A way with lower odds is taken never to have run.
const NEGLIGIBLE: f64 = 1e-3;

/// A decision, or last of all the function's exits.
#[derive(Clone, Copy, Default)]
struct Junction {
    /// The sum of the known ways into it, and the number of the others.
    inflow: f64,
    unknown_inflows: u32,
    /// How often it runs, if that is known.
    total: Option<f64>,
}

impl Junction {
    fn lacks(self) -> Option<f64> {
        self.total.map(|total| (total - self.inflow).max(0.0))
    }

    /// How far it would be from balance with `more` flowing in.
    fn imbalance(self, more: f64) -> f64 {
        let excess = self.total.map_or(0.0, |total| self.inflow + more - total);
        if self.unknown_inflows == 0 { excess.abs() } else { excess.max(0.0) }
    }
}

/// A compiler may have turned a branch round in a way that its fingerprints do not show. Its counts are
/// swapped if most of their difference then balances the decisions that follow.
fn turn_branches(shape: &Shape, junctions: &mut [Junction], counts: &mut [f64]) {
    let exits = shape.decisions.len();
    for ways in
        (0..exits).map(|decision| shape.counters_of(decision)).filter(|ways| ways.len() == 2)
    {
        let [first, second] = [ways.start, ways.start + 1]
            .map(|way| shape.leads_to[way].map_or(exits, |it| it as usize));
        let moved = counts[ways.start + 1] - counts[ways.start];
        let imbalance =
            |moved: f64| junctions[first].imbalance(moved) + junctions[second].imbalance(-moved);
        if first != second && imbalance(0.0) - imbalance(moved) > 0.5 * moved.abs() {
            junctions[first].inflow += moved;
            junctions[second].inflow -= moved;
            counts.swap(ways.start, ways.start + 1);
        }
    }
}

/// Replaces each NaN in `counts`. If they are of another version of the program, it `may_turn` branches too.
pub(super) fn complete(
    cfg: &Cfg,
    shape: &Shape,
    probabilities: &[f32],
    counts: &mut [f64],
    may_turn: bool,
) {
    let exits = shape.decisions.len();
    let next = |counter: usize| shape.leads_to[counter].map_or(exits, |next| next as usize);
    // Handlers are taken not to have run.
    for counter in shape.arrivals.iter().flatten().map(|&counter| counter as usize) {
        counts[counter] = if counts[counter].is_nan() { 0.0 } else { counts[counter] };
    }
    let mut junctions = vec![Junction::default(); exits + 1];
    for (counter, &count) in counts.iter().enumerate() {
        let junction = &mut junctions[next(counter)];
        if count.is_nan() { junction.unknown_inflows += 1 } else { junction.inflow += count }
    }
    for (decision, junction) in junctions.iter_mut().enumerate() {
        let total = if decision == exits {
            counts[0]
        } else {
            counts[shape.counters_of(decision)].iter().sum()
        };
        junction.total = Some(total).filter(|total| !total.is_nan());
    }
    if may_turn {
        turn_branches(shape, &mut junctions, counts);
    }
    let mut open: Vec<_> = (0..exits).filter(|&it| junctions[it].total.is_none()).collect();
    open.sort_unstable_by_key(|&decision| shape.decisions[decision]);
    let mut guessed = Vec::new();
    for decision in open {
        let known: f64 = counts[shape.counters_of(decision)].iter().filter(|it| !it.is_nan()).sum();
        let mut rest = junctions[decision].inflow - known;
        // The ways of a check such as that for fuel meet again. What follows then says how often it ran,
        // though what leads to it may be unknown too.
        let ways = shape.counters_of(decision);
        let meeting = junctions[next(ways.start)];
        if meeting.unknown_inflows as usize == ways.len()
            && ways.clone().all(|it| next(it) == next(ways.start) && counts[it].is_nan())
        {
            rest = meeting.lacks().unwrap_or(rest);
        }
        guessed.clear();
        for counter in shape.counters_of(decision).filter(|&it| counts[it].is_nan()) {
            let junction = junctions[next(counter)];
            let odds =
                shape.counters[counter].edge(cfg).map_or(0.0, |edge| probabilities[edge].into());
            let odds = if odds < NEGLIGIBLE { 0.0 } else { odds };
            guessed.push((counter, junction.lacks(), junction.unknown_inflows == 1, odds));
        }
        // The ways with a limit come first, so that the others can take what those cannot.
        guessed.sort_by_key(|&(_, limit, is_alone, _)| {
            (!(is_alone && limit.is_some()), limit.is_none())
        });
        let mut odds_left: f64 = guessed.iter().map(|&(.., odds)| odds).sum();
        for &(counter, limit, is_alone, odds) in &guessed {
            let share = rest.max(0.0) * odds / odds_left.max(odds).max(f64::MIN_POSITIVE);
            let junction = &mut junctions[next(counter)];
            counts[counter] = match junction.lacks() {
                Some(lacking) if is_alone => lacking,
                _ => share.min(limit.unwrap_or(f64::INFINITY)),
            }
            .round();
            (rest, odds_left) = (rest - counts[counter], odds_left - odds);
            junction.inflow += counts[counter];
            junction.unknown_inflows -= 1;
        }
    }
}
