//! Finds a function's counts in a profile, however much the function has changed.
//!
//! A profile may hold several builds. From each, the function takes the one record that suits it
//! best, and their counts add up. A wrong match is worse than none, so a record that is not the very
//! same code must share enough of its decisions.

use super::description::{Description, Identity, Runs};
use super::index::Clue;
use super::pairing::{self, Pairs};
use super::shape::{Counter, Shape};
use super::{FunctionKey, Profile, inference};
use crate::cfg::Cfg;
use crate::ids::refill;
use crate::names;
use std::collections::BTreeMap;

/// The most records that one clue brings up. It keeps the time for a function bounded.
const MOST_CANDIDATES: usize = 256;
/// The most of those whose decisions are paired with the function's, for each build.
const MOST_TRIALS: usize = 4;
/// A shape with this many counters is not shared by chance.
const DISTINCT_SHAPE: u32 = 12;

/// A record that a function was found in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match {
    pub(crate) record: usize,
    /// The share of the record's counts that found their branch.
    pub(crate) share: f64,
}

/// How a record is like a function, from the weakest evidence to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// Some of its decisions are.
    Decisions,
    Shape,
    Name,
    Content,
    ContentAndName,
    Checksum,
    ShapeAndName,
    ChecksumAndName,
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
        (self.has_shape, self.runs, self.description) = (false, None, None);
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
            (f64::from(estimate), self.shares.get(&counter).copied())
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
        for candidates in self.candidates(sought, profile).chunk_by(|a, b| a.0 == b.0) {
            let (build, evidence, _) = candidates[0];
            if identity.foreign_builds.contains(&build) {
                continue;
            }
            let equals =
                candidates.iter().take_while(|it| it.1 == evidence).map(|&(.., record)| record);
            if matches!(evidence, Evidence::Name | Evidence::Decisions) {
                matches.extend(self.take_likest(sought, profile, equals, evidence));
            } else {
                // Nothing tells these apart, so each of them stands for all.
                matches.extend(equals.map(|record| self.take(sought, profile, record)));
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

    fn has_same_shape(&self, key: &FunctionKey) -> bool {
        (key.shape, key.counters as usize) == (self.shape.hash, self.shape.counters.len())
    }

    /// Builds, evidence and records: by build, and then the best first.
    fn candidates(&mut self, sought: Sought, profile: &Profile) -> Vec<(u64, Evidence, usize)> {
        let names = [sought.identity.name, sought.identity.format_1_name];
        let clues =
            names.into_iter().flatten().map(Clue::Name).chain(sought.checksum.map(Clue::Checksum));
        let mut records: Vec<_> =
            clues.flat_map(|clue| profile.look_up(clue).take(MOST_CANDIDATES)).collect();
        let mut found = self.judge(sought, profile, &mut records, None);
        let namesakes =
            found.iter().filter(|it| it.1 == Evidence::Name || it.1 == Evidence::ShapeAndName);
        let is_settled = |candidates: &[(u64, Evidence, usize)]| {
            candidates.len() == 1 || candidates[0].1 > candidates[1].1
        };
        if namesakes.count() > 1 && !found.chunk_by(|a, b| a.0 == b.0).all(is_settled)
            || found.is_empty()
        {
            let content = self.runs(sought).content();
            records.extend(profile.look_up(Clue::Content(content)).take(MOST_CANDIDATES));
            found = self.judge(sought, profile, &mut records, Some(content));
        }
        if found.is_empty() {
            found.extend(
                self.only_one_of_shape(sought, profile)
                    .map(|it| (profile.key(it).build, Evidence::Shape, it)),
            );
        }
        if found.is_empty() {
            found = self.vote(sought, profile);
        }
        found
    }

    fn judge(
        &self,
        sought: Sought,
        profile: &Profile,
        records: &mut Vec<usize>,
        content: Option<u64>,
    ) -> Vec<(u64, Evidence, usize)> {
        records.sort_unstable();
        records.dedup();
        let names = [sought.identity.name, sought.identity.format_1_name];
        let steady = names.map(|name| name.map(names::steady));
        let judge = |&record: &usize| {
            let key = profile.key(record);
            let has_name =
                key.name.as_deref().is_some_and(|name| steady.contains(&Some(names::steady(name))));
            let has_symbol = key.name.as_deref().is_some_and(|name| names.contains(&Some(name)));
            let has_checksum = sought.checksum.is_some() && key.checksum == sought.checksum;
            let has_content = content.is_some() && key.content == content;
            let evidence = match (has_name, self.has_same_shape(&key)) {
                // Format 1 describes nothing, so its counts suit only the shape that they were made for.
                (_, false) if key.content.is_none() => return None,
                (true, _) if has_checksum => Evidence::ChecksumAndName,
                (true, true) if has_symbol || key.content.is_none() => Evidence::ShapeAndName,
                _ if has_checksum => Evidence::Checksum,
                (true, _) if has_content => Evidence::ContentAndName,
                // With no decision to go by, many functions have one content.
                (false, _)
                    if has_content
                        && (key.counters > 1 || key.name.is_none() || names[0].is_none()) =>
                {
                    Evidence::Content
                }
                (true, _) => Evidence::Name,
                (false, _) => return None,
            };
            Some((key.build, evidence, has_symbol, record))
        };
        let mut found: Vec<_> = records.iter().filter_map(judge).collect();
        found.sort_unstable_by_key(|&(build, evidence, has_symbol, record)| {
            (build, std::cmp::Reverse((evidence, has_symbol)), record)
        });
        // Of instances of one generic function, the one with the very symbol is the one.
        found.dedup_by(|later, best| (later.0, later.1) == (best.0, best.1) && best.2 && !later.2);
        found.into_iter().map(|(build, evidence, _, record)| (build, evidence, record)).collect()
    }

    /// A function that was renamed is still found if no other has its shape. Of several with no name,
    /// the most called stands for all.
    fn only_one_of_shape(&self, sought: Sought, profile: &Profile) -> Option<usize> {
        let is_telling = |key: &FunctionKey| {
            key.counters >= if key.content.is_none() { 2 } else { DISTINCT_SHAPE }
        };
        let same = profile.look_up(Clue::Shape(self.shape.hash)).take(MOST_CANDIDATES);
        let same: Vec<_> = same.filter(|&it| self.has_same_shape(&profile.key(it))).collect();
        let is_bare = |key: &FunctionKey| {
            key.name.is_none() && key.checksum.is_none() && sought.identity.name.is_none()
        };
        let unnamed = same.iter().copied().filter(|&it| {
            let key = profile.key(it);
            key.name.is_none()
                && sought.identity.name.is_none()
                && (is_telling(&key) || (key.content.is_none() && is_bare(&key)))
        });
        match same[..] {
            [only] if is_telling(&profile.key(only)) => Some(only),
            _ => unnamed.max_by_key(|&it| (profile.counts(it).first(), std::cmp::Reverse(it))),
        }
    }

    /// The records that share most decisions with the function. A decision that many have says nothing.
    fn vote(&mut self, sought: Sought, profile: &Profile) -> Vec<(u64, Evidence, usize)> {
        const COMMON: usize = 8;
        let mut votes = BTreeMap::<usize, f32>::new();
        for clue in self.describe(sought, true).decisions.iter().flat_map(Clue::of_decision) {
            let records = profile.look_up(clue);
            let vote = (records.len() as f32).recip();
            records
                .clone()
                .filter(|_| records.len() <= COMMON)
                .for_each(|it| *votes.entry(it).or_default() += vote);
        }
        let mut ranked: Vec<_> = votes.into_iter().filter(|&(_, votes)| votes >= 1.0).collect();
        ranked.sort_by(|a, b| {
            profile.key(a.0).build.cmp(&profile.key(b.0).build).then(b.1.total_cmp(&a.1))
        });
        ranked
            .into_iter()
            .map(|(record, _)| (profile.key(record).build, Evidence::Decisions, record))
            .collect()
    }

    /// Of records that may be older versions of the function, takes the one with most decisions in common.
    fn take_likest(
        &mut self,
        sought: Sought,
        profile: &Profile,
        records: impl Iterator<Item = usize>,
        evidence: Evidence,
    ) -> Option<Match> {
        let mut records: Vec<_> = records.collect();
        if evidence == Evidence::Name {
            let counters = self.shape.counters.len() as u32;
            records.sort_by_key(|&it| {
                (
                    !self.has_same_shape(&profile.key(it)),
                    profile.key(it).counters.abs_diff(counters),
                )
            });
            if profile.counts(records[0]).is_empty()
                || self.has_same_shape(&profile.key(records[0]))
            {
                return Some(self.take(sought, profile, records[0]));
            }
        }
        let new = self.describe(sought, true);
        let try_record = |record: usize| {
            let key = profile.key(record);
            let old = Description::decode(&key.description, key.counters);
            let pairs = pairing::pair_by_fingerprint(&old, new);
            let (shared, sizes) = (pairs.len(), [old.decisions.len(), new.decisions.len()]);
            let (fewer, more) = (sizes[0].min(sizes[1]), sizes[0].max(sizes[1]));
            let is_enough = match evidence {
                Evidence::Name => shared * 3 >= fewer,
                _ => pairs.sure >= 3 && pairs.sure * 3 >= fewer && shared * 4 >= more,
            };
            (is_enough && !profile.counts(record).is_empty())
                .then(|| (pairs.sure * 1024 / more.max(1), record, old, pairs))
        };
        let trials = records.into_iter().take(MOST_TRIALS).filter_map(try_record);
        let (_, record, old, pairs) =
            trials.reduce(|best, own| if own.0 > best.0 { own } else { best })?;
        Some(self.take_paired(profile, record, &old, &pairs, false))
    }

    /// Takes the counts of a record that is this function.
    fn take(&mut self, sought: Sought, profile: &Profile, record: usize) -> Match {
        let (key, counts) = (profile.key(record), profile.counts(record));
        if counts.is_empty() {
            (0..self.counts.len()).for_each(|counter| self.add(counter, 0.0));
        } else if self.has_same_shape(&key) {
            self.take_exactly(sought.cfg, counts, key.content.is_none());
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
        Match { record, share: 1.0 }
    }

    /// In a long table one probe counts for a run of entries with one target, and in format 1 for all with that
    /// target. They share its count evenly.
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
                counters.sort_by_key(target);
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
            self.shares.extend([share(0), share(1)].into_iter().filter(|it| !it.1.is_nan()));
        }
        let added = added.into_iter().map(|(old, new)| (new as usize, counts[old as usize] as f64));
        moves.into_iter().chain(added).for_each(|(counter, count)| self.add(counter, count));
        Match { record, share: if all > 0.0 { (found / all).min(1.0) } else { 1.0 } }
    }

    fn add(&mut self, counter: usize, count: f64) {
        let sum = &mut self.counts[counter];
        *sum = if sum.is_nan() { count } else { *sum + count };
    }
}
