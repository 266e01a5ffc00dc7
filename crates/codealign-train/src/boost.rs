//! Gradient boosting of rules, on the logistic loss.
//!
//! A rule moves a branch's log-odds up if it fits only the first way, and down if only the second. Each
//! new rule grows by the condition that lowers the loss most, and then all the points are refitted.

use codealign_core::odds::{FEATURES, Facts, Rule, all_values};
use rayon::prelude::*;

const MOST_CONDITIONS: usize = 4;
/// A further condition must raise the gain by this factor, which keeps rules general.
const LEAST_IMPROVEMENT: f64 = 1.05;
/// The penalty on the square of a rule's log-odds, where each program weighs 1. A rule must speak of
/// a good part of a program to outweigh it.
const PENALTY: f64 = 0.4;
/// The share of its best step that a rule takes while rules are still being added.
const STEP: f64 = 0.5;
const REFIT_EVERY: usize = 8;
/// Stands for the value of a way that the rule so far does not fit.
const UNFIT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Branch {
    pub facts: [Facts; 2],
    pub weights: [f32; 2],
}

/// The slope of the loss, negated, and its curvature.
#[derive(Clone, Copy, Debug, Default)]
struct Slope(f64, f64);

impl Slope {
    fn of(branch: &Branch, log_odds: f64) -> Self {
        let [first, second] = branch.weights.map(f64::from);
        let probability = 1.0 / (1.0 + (-log_odds).exp());
        Self(
            first - (first + second) * probability,
            (first + second) * probability * (1.0 - probability),
        )
    }

    fn plus(self, other: Self, sign: f64) -> Self {
        Self(self.0 + sign * other.0, self.1 + sign * sign * other.1)
    }

    fn gain(self) -> f64 {
        self.0 * self.0 / (self.1 + PENALTY)
    }
}

/// A rule, its log-odds, and the branches that it moves, each with the sign.
struct Term {
    conditions: Vec<(usize, u16)>,
    log_odds: f64,
    moves: Vec<(u32, i8)>,
}

impl Term {
    /// Takes a share of a Newton step.
    fn refit(&mut self, branches: &[Branch], log_odds: &mut [f64], share: f64) {
        let add = |sum: Slope, &(index, sign): &(u32, i8)| {
            sum.plus(Slope::of(&branches[index as usize], log_odds[index as usize]), sign.into())
        };
        let Slope(slope, curvature) = self.moves.iter().fold(Slope::default(), add);
        let step = share * (slope - PENALTY * self.log_odds) / (curvature + PENALTY);
        self.log_odds += step;
        self.moves
            .iter()
            .for_each(|&(index, sign)| log_odds[index as usize] += step * f64::from(sign));
    }
}

/// At most `count` rules for `branches`, the first being the most telling.
pub fn fit(branches: &[Branch], count: usize) -> Vec<Rule> {
    let mut log_odds = vec![0.0; branches.len()];
    let mut terms = Vec::<Term>::new();
    for round in 1..=count {
        let mut term = grow(branches, &log_odds);
        term.refit(branches, &mut log_odds, STEP);
        terms.push(term);
        let (sweeps, share) =
            if round == count { (4, 1.0) } else { (usize::from(round % REFIT_EVERY == 0), STEP) };
        for _ in 0..sweeps {
            terms.iter_mut().for_each(|term| term.refit(branches, &mut log_odds, share));
        }
    }
    let rules = terms
        .into_iter()
        .map(|it| Rule { points: (100.0 * it.log_odds).round() as i16, conditions: it.conditions });
    rules.filter(|rule| rule.points != 0).collect()
}

/// The next rule.
fn grow(branches: &[Branch], log_odds: &[f64]) -> Term {
    // The branches of which the rule so far fits a way.
    let mut fitted: Vec<_> = (0..)
        .zip(branches)
        .zip(log_odds)
        .map(|((index, branch), &odds)| (index, [true; 2], Slope::of(branch, odds)))
        .collect();
    let mut conditions = Vec::<(usize, u16)>::new();
    let mut gain = 0.0;
    while conditions.len() < MOST_CONDITIONS {
        let try_feature = |feature: usize| {
            let mut table = [[Slope::default(); UNFIT + 1]; UNFIT + 1];
            for &(index, fits, slope) in &fitted {
                let facts = &branches[index as usize].facts;
                let [first, second] =
                    [0, 1].map(|way| if fits[way] { facts[way][feature].into() } else { UNFIT });
                table[first][second] = table[first][second].plus(slope, 1.0);
            }
            let (gain, allowed) = best_values(feature, &table);
            (gain, feature, allowed)
        };
        let tried: Vec<_> = (0..FEATURES.len()).into_par_iter().map(try_feature).collect();
        let best = tried.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
        let Some((better, feature, allowed)) = best.filter(|it| it.0 > gain * LEAST_IMPROVEMENT)
        else {
            break;
        };
        gain = better;
        match conditions.iter_mut().find(|it| it.0 == feature) {
            Some(known) => known.1 &= allowed,
            None => conditions.push((feature, allowed)),
        }
        fitted.retain_mut(|(index, fits, _)| {
            *fits = [0, 1].map(|way| {
                fits[way] && allowed >> branches[*index as usize].facts[way][feature] & 1 == 1
            });
            fits[0] || fits[1]
        });
    }
    conditions.sort_unstable();
    let moves = fitted
        .into_iter()
        .map(|(index, [first, second], _)| (index, i8::from(first) - i8::from(second)));
    Term { conditions, log_odds: 0.0, moves: moves.filter(|it| it.1 != 0).collect() }
}

/// The gain of the best set of a feature's values, and that set. `table` is by the values of the two ways.
fn best_values(feature: usize, table: &[[Slope; UNFIT + 1]; UNFIT + 1]) -> (f64, u16) {
    let slope_of = |allowed: u16| {
        let fits = |value: usize| f64::from(u32::from(allowed) >> value & 1);
        let cells = (0..=UNFIT).flat_map(|first| (0..=UNFIT).map(move |second| (first, second)));
        cells.fold(Slope::default(), |sum, (first, second)| {
            sum.plus(table[first][second], fits(first) - fits(second))
        })
    };
    let mut values: Vec<_> =
        (0..FEATURES[feature].values.len()).map(|value| 1u16 << value).collect();
    if !FEATURES[feature].is_ordered {
        let step = |value: u16| slope_of(value).0 / (slope_of(value).1 + PENALTY);
        values.sort_by(|&a, &b| step(a).total_cmp(&step(b)));
    }
    let lows = (1..values.len()).map(|len| values[..len].iter().sum::<u16>());
    let sets = lows.flat_map(|low| [low, all_values(feature) & !low]);
    sets.map(|set| (slope_of(set).gain(), set))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .unwrap_or_default()
}

#[test]
fn it_learns_a_rule_that_needs_two_facts() {
    // The first way is likelier if its `if` is 0, except where `with` is 1.
    let branch = |with: u8, weights| {
        let mut facts = [[0; FEATURES.len()]; 2];
        facts[1][0] = 1;
        facts[0][1] = with;
        facts[1][1] = with;
        Branch { facts, weights }
    };
    let branches = [branch(0, [90.0, 10.0]), branch(1, [20.0, 80.0]), branch(2, [180.0, 20.0])];
    let model = codealign_core::odds::Model::new(&fit(&branches, 16));
    for (branch, expected) in branches.iter().zip([0.9, 0.2, 0.9]) {
        assert!((model.probability(&branch.facts) - expected).abs() < 0.02, "{branch:?}");
    }
}
