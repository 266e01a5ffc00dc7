//! The stages of the search for a function's records. Each runs only if those before it found nothing.

use super::evidence::{Evidence, Traits};
use super::{MOST_CANDIDATES, Match, Matcher, Sought, format_1};
use crate::profile::description::Description;
use crate::profile::index::Clue;
use crate::profile::pairing::{self, Pairs};
use crate::profile::{FunctionKey, Profile};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The most records whose decisions are paired with the function's, for each build.
const MOST_TRIALS: usize = 4;
/// A shape with this many counters is not shared by chance.
const DISTINCT_SHAPE: u32 = 12;
/// A decision that more records have says nothing.
const COMMON_DECISION: usize = 8;

/// The records of one build that may be of the function, and how to choose among them.
pub(super) struct Candidates {
    pub build: u64,
    pub records: Vec<usize>,
    pub standing: Standing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// Nothing tells them apart, so each of them stands for all.
    Same,
    /// They have its name, and may be older versions of it.
    Namesakes,
    /// They share some of its decisions, the first of them most.
    Similar,
}

impl Matcher {
    pub(super) fn candidates(&mut self, sought: Sought, profile: &Profile) -> Vec<Candidates> {
        let mut found = self.by_name_or_code(sought, profile);
        let old = format_1::by_identity(profile, &self.shape, sought.identity, sought.checksum);
        found.extend(by_build(profile, old, Standing::Same));
        if found.is_empty() {
            found =
                by_build(profile, Vec::from_iter(self.by_shape(sought, profile)), Standing::Same);
        }
        if found.is_empty() {
            found = by_build(profile, self.by_decisions(sought, profile), Standing::Similar);
        }
        found
    }

    fn by_name_or_code(&mut self, sought: Sought, profile: &Profile) -> Vec<Candidates> {
        let mut traits =
            Traits { name: sought.identity.name, checksum: sought.checksum, content: None };
        let mut surest = surest_in_each_build(profile, traits);
        // The content takes a reading of the whole program, and adds nothing to an equal checksum.
        let is_settled = |(evidence, _): &(Evidence, _)| {
            evidence.has_checksum && (evidence.has_name || traits.name.is_none())
        };
        if surest.is_empty() || !surest.values().all(is_settled) {
            traits.content = Some(self.runs(sought).content());
            surest = surest_in_each_build(profile, traits);
        }
        // Where a record has both its name and its code, the same code under another name is another function's.
        if surest.values().any(|(evidence, _)| evidence.has_name && evidence.has_same_code) {
            surest.retain(|_, (evidence, _)| evidence.has_name || evidence.has_checksum);
        }
        let candidates = |(build, (evidence, records)): (u64, (Evidence, _))| {
            let standing =
                if evidence.has_same_code { Standing::Same } else { Standing::Namesakes };
            Candidates { build, records, standing }
        };
        surest.into_iter().map(candidates).collect()
    }

    /// A function that was renamed is still found if no other has its shape. Of several with no name,
    /// the most called stands for all.
    fn by_shape(&self, sought: Sought, profile: &Profile) -> Option<usize> {
        let is_telling = |key: &FunctionKey| {
            if format_1::is_format_1(key) {
                format_1::has_telling_shape(key)
            } else {
                key.counters >= DISTINCT_SHAPE
            }
        };
        let same = profile.look_up(Clue::Shape(self.shape.hash)).take(MOST_CANDIDATES);
        let same: Vec<_> = same.filter(|&it| self.shape.is_that_of(&profile.key(it))).collect();
        if let [only] = same[..]
            && profile.key(only).counters > 1
            && is_telling(&profile.key(only))
        {
            return Some(only);
        }
        if sought.identity.name.is_some() {
            return None;
        }
        let unnamed = same
            .into_iter()
            .filter(|&it| profile.key(it).name.is_none() && is_telling(&profile.key(it)));
        unnamed.max_by_key(|&it| (profile.counts(it).first(), Reverse(it)))
    }

    /// The records that share decisions with the function, those with most first.
    fn by_decisions(&mut self, sought: Sought, profile: &Profile) -> Vec<usize> {
        let mut votes = BTreeMap::<usize, f32>::new();
        for clue in self.describe(sought, true).decisions.iter().flat_map(Clue::of_decision) {
            let records = profile.look_up(clue);
            if records.len() <= COMMON_DECISION {
                let vote = (records.len() as f32).recip();
                records.for_each(|record| *votes.entry(record).or_default() += vote);
            }
        }
        let mut ranked: Vec<_> = votes.into_iter().filter(|&(_, votes)| votes >= 1.0).collect();
        ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        ranked.into_iter().map(|(record, _)| record).collect()
    }

    /// Of records that may be older versions of the function, takes the one with most decisions in common.
    pub(super) fn take_likest(
        &mut self,
        sought: Sought,
        profile: &Profile,
        candidates: Candidates,
    ) -> Option<Match> {
        struct Trial {
            likeness: usize,
            record: usize,
            old: Description,
            pairs: Pairs,
        }
        let Candidates { mut records, standing, .. } = candidates;
        if standing == Standing::Namesakes {
            let has_shape = |record| self.shape.is_that_of(&profile.key(record));
            let counters = self.shape.counters.len() as u32;
            records
                .sort_by_key(|&it| (!has_shape(it), profile.key(it).counters.abs_diff(counters)));
            if profile.counts(records[0]).is_empty() || has_shape(records[0]) {
                return Some(self.take(sought, profile, records[0]));
            }
        }
        let new = self.describe(sought, true);
        let try_record = |record: usize| {
            let key = profile.key(record);
            let old = Description::decode(&key.description, key.counters);
            let pairs = pairing::pair_by_fingerprint(&old, new);
            let fewer = old.decisions.len().min(new.decisions.len());
            let more = old.decisions.len().max(new.decisions.len());
            let is_enough = match standing {
                Standing::Namesakes => pairs.len() * 3 >= fewer,
                _ => pairs.sure >= 3 && pairs.sure * 3 >= fewer && pairs.len() * 4 >= more,
            };
            let likeness = pairs.sure * 1024 / more.max(1);
            (is_enough && !profile.counts(record).is_empty()).then_some(Trial {
                likeness,
                record,
                old,
                pairs,
            })
        };
        let trials = records.into_iter().take(MOST_TRIALS).filter_map(try_record);
        let best = trials.min_by_key(|trial| Reverse(trial.likeness))?;
        Some(self.take_paired(profile, best.record, &best.old, &best.pairs, false))
    }
}

/// For each build, the best evidence that any of its records has, and those that have it.
fn surest_in_each_build(
    profile: &Profile,
    traits: Traits,
) -> BTreeMap<u64, (Evidence, Vec<usize>)> {
    let clues = [
        traits.name.map(Clue::Name),
        traits.checksum.map(Clue::Checksum),
        traits.content.map(Clue::Content),
    ];
    let mut records: Vec<_> = clues
        .into_iter()
        .flatten()
        .flat_map(|clue| profile.look_up(clue).take(MOST_CANDIDATES))
        .collect();
    records.sort_unstable();
    records.dedup();
    let mut surest = BTreeMap::new();
    for record in records {
        let key = profile.key(record);
        if format_1::is_format_1(&key) {
            continue;
        }
        let Some(evidence) = Evidence::of(traits, &key) else { continue };
        let (best, equals) = surest.entry(key.build).or_insert((evidence, Vec::new()));
        if evidence > *best {
            *best = evidence;
            equals.clear();
        }
        if evidence == *best {
            equals.push(record);
        }
    }
    surest
}

/// Each build's part of `records`, in their order.
fn by_build(profile: &Profile, records: Vec<usize>, standing: Standing) -> Vec<Candidates> {
    let mut builds = BTreeMap::<_, Vec<_>>::new();
    for record in records {
        builds.entry(profile.key(record).build).or_default().push(record);
    }
    builds.into_iter().map(|(build, records)| Candidates { build, records, standing }).collect()
}
