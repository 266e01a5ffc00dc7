//! Finds a function's counts in a profile, however much the function has changed.
//!
//! A profile may hold several builds. From each, the function takes the one record that suits it
//! best, and their counts add up. A wrong match is worse than none, so a record that is not the very
//! same code must share enough of its decisions.

mod evidence;
mod format_1;
mod stages;

use super::description::{Description, Identity, Runs};
use super::pairing::{self, Pairs};
use super::shape::{Counter, Shape};
use super::{FunctionKey, Profile, inference};
use crate::cfg::Cfg;
use crate::ids::refill;
use stages::Standing;
use std::collections::BTreeMap;

/// The most records that one clue brings up. It keeps the time for a function bounded.
const MOST_CANDIDATES: usize = 256;

/// A record that a function was found in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match {
    pub(crate) record: usize,
    /// The share of the record's counts that found their branch.
    pub(crate) share: f64,
    /// Whether it was counted on machine code of this very shape.
    pub(crate) is_exact: bool,
    /// Whether the function is also inlined in code that its counts do not reach.
    pub(crate) is_inlined: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Matcher {
    shape: Shape,
    has_shape: bool,
    runs: Option<Runs>,
    /// The function's description, and whether that has fingerprints.
    description: Option<(Description, bool)>,
    /// For each counter; NaN where no record knows it.
    counts: Vec<f64>,
    /// Whether some of them are of other machine code. Only then can any be unknown.
    is_inexact: bool,
    /// For some counters with no count, the probability that a record gives their way.
    shares: BTreeMap<usize, f64>,
}

/// The function in hand.
#[derive(Clone, Copy)]
struct Sought<'a> {
    cfg: &'a Cfg,
    identity: Identity<'a>,
    checksum: Option<u32>,
}

impl Matcher {
    /// Starts on another function.
    pub fn reset(&mut self) {
        self.has_shape = false;
        self.runs = None;
        self.description = None;
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The counts that the last search found, by counter.
    pub fn counts(&self) -> &[f64] {
        &self.counts
    }

    pub fn needs_inference(&self) -> bool {
        self.is_inexact
    }

    /// Infers the counts that no record knows, from those around them and the `probabilities` of edges.
    pub fn infer(&mut self, cfg: &Cfg, probabilities: &[f32]) {
        let odds = |counter: usize| {
            let estimate =
                self.shape.counters[counter].edge(cfg).map_or(0.0, |it| probabilities[it]);
            inference::Probability {
                estimated: estimate.into(),
                counted: self.shares.get(&counter).copied(),
            }
        };
        inference::complete(&self.shape, odds, &mut self.counts);
    }

    /// The key that the function's counts are stored under. Its build is for the host to fill in.
    pub fn key(&mut self, cfg: &Cfg, identity: Identity) -> FunctionKey<'static> {
        let sought = self.begin(cfg, identity);
        FunctionKey {
            name: identity.name.map(|name| name.to_owned().into()),
            build: 0,
            shape: self.shape.hash,
            counters: self.shape.counters.len() as u32,
            checksum: sought.checksum,
            content: Some(self.runs(sought).content()),
            description: self.describe(sought, true).encode().into(),
        }
    }

    /// Sets [`counts`](Self::counts), and returns the records that they are from.
    pub fn find(&mut self, cfg: &Cfg, profile: &Profile, identity: Identity) -> Vec<Match> {
        let sought = self.begin(cfg, identity);
        refill(&mut self.counts, self.shape.counters.len(), f64::NAN);
        self.is_inexact = false;
        self.shares.clear();
        let mut matches = Vec::new();
        for candidates in self.candidates(sought, profile) {
            if identity.foreign_builds.contains(&candidates.build) {
                continue;
            }
            if candidates.standing == Standing::Same {
                matches.extend(candidates.records.iter().map(|&it| self.take(sought, profile, it)));
            } else {
                matches.extend(self.take_likest(sought, profile, candidates));
            }
        }
        matches
    }

    fn begin<'a>(&mut self, cfg: &'a Cfg, identity: Identity<'a>) -> Sought<'a> {
        if !std::mem::replace(&mut self.has_shape, true) {
            self.shape.find(cfg);
        }
        Sought { cfg, identity, checksum: identity.program.map(|program| program.checksum()) }
    }

    fn runs(&mut self, Sought { cfg, identity, .. }: Sought) -> &Runs {
        self.runs.get_or_insert_with(|| Runs::of(cfg, identity))
    }

    /// Fingerprints take a reading of the whole program, so they are made only if asked for.
    fn describe(&mut self, sought: Sought, with_fingerprints: bool) -> &Description {
        self.description.take_if(|&mut (_, has_them)| with_fingerprints && !has_them);
        if with_fingerprints {
            self.runs(sought);
        }
        let Self { description, shape, runs, .. } = self;
        let make = || {
            (
                Description::of(
                    sought.cfg,
                    shape,
                    sought.identity,
                    runs.as_ref().unwrap_or(&Runs::default()),
                ),
                runs.is_some(),
            )
        };
        &description.get_or_insert_with(make).0
    }

    /// Takes the counts of a record that is this function.
    fn take(&mut self, sought: Sought, profile: &Profile, record: usize) -> Match {
        let key = profile.key(record);
        let counts = profile.counts(record);
        if counts.is_empty() {
            (0..self.counts.len()).for_each(|counter| self.add(counter, 0.0));
        } else if self.shape.is_that_of(&key) {
            self.take_exactly(sought.cfg, counts, format_1::is_format_1(&key));
        } else {
            let old = Description::decode(&key.description, key.counters);
            let is_same_program = sought.checksum.is_some() && key.checksum == sought.checksum;
            let pair = if is_same_program {
                pairing::pair_by_position
            } else {
                pairing::pair_by_fingerprint
            };
            let pairs = pair(&old, self.describe(sought, !is_same_program));
            return self.take_paired(profile, record, &old, &pairs, is_same_program);
        }
        Match { record, share: 1.0, is_exact: true, is_inlined: false }
    }

    /// In a long table one probe counts for a run of entries with one target. They share its count evenly.
    fn take_exactly(&mut self, cfg: &Cfg, counts: &[u64], is_format_1: bool) {
        let mut own: Vec<_> = counts.iter().map(|&count| count as f64).collect();
        for ways in (0..self.shape.decisions.len()).map(|it| self.shape.counters_of(it)) {
            let is_table = matches!(self.shape.counters[ways.start], Counter::Case(..));
            if !is_table || !(is_format_1 || Shape::shares_probes(ways.len())) {
                continue;
            }
            let mut counters = Vec::from_iter(ways);
            let target = |counter: &usize| self.shape.counters[*counter].target(cfg);
            if is_format_1 {
                format_1::group_entries(&mut counters, &self.shape, cfg);
            }
            for sharing in counters.chunk_by(|a, b| target(a) == target(b)) {
                let mean = sharing.iter().map(|&it| own[it]).sum::<f64>() / sharing.len() as f64;
                sharing.iter().for_each(|&it| own[it] = mean);
            }
        }
        own.into_iter().enumerate().for_each(|(counter, count)| self.add(counter, count));
    }

    fn take_paired(
        &mut self,
        profile: &Profile,
        record: usize,
        old: &Description,
        pairs: &Pairs,
        is_same_program: bool,
    ) -> Match {
        self.is_inexact = true;
        let counts = profile.counts(record);
        let (new, _) = self.description.as_ref().expect("it was described in order to be paired");
        let ways = pairs.all().flat_map(|(before, after)| {
            pairing::pair_ways(&old.decisions[before], &new.decisions[after], is_same_program)
        });
        let moves: Vec<_> = ways
            .map(|(old, new)| (new.counter as usize, counts[old.counter as usize] as f64))
            .chain([(0, counts[0] as f64)])
            .collect();
        let described = old.decisions.iter().flat_map(|decision| &decision.ways);
        let all = described.map(|way| counts[way.counter as usize] as f64).sum::<f64>()
            + counts[0] as f64;
        let found: f64 = moves.iter().map(|&(_, count)| count).sum();
        // These are not the program's own, so they count neither for coverage nor against it.
        let added = if is_same_program { pairing::pair_added(old, new) } else { Vec::new() };
        let moved = is_same_program.then(|| pairing::pair_moved(old, new, &added));
        for (old, new) in moved.into_iter().flatten() {
            let ways = [0, 1].map(|way| counts[old as usize + way] as f64);
            let share = |way: usize| (new as usize + way, ways[way] / (ways[0] + ways[1]));
            self.shares
                .extend([share(0), share(1)].into_iter().filter(|(_, share)| !share.is_nan()));
        }
        let added = added.into_iter().map(|(old, new)| (new as usize, counts[old as usize] as f64));
        moves.into_iter().chain(added).for_each(|(counter, count)| self.add(counter, count));
        let share = if all > 0.0 { (found / all).min(1.0) } else { 1.0 };
        Match { record, share, is_exact: false, is_inlined: false }
    }

    fn add(&mut self, counter: usize, count: f64) {
        let sum = &mut self.counts[counter];
        *sum = if sum.is_nan() { count } else { *sum + count };
    }
}
