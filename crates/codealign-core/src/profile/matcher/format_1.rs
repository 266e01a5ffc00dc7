//! Finds a function among the records of format 1. Those describe nothing, so their counts suit only the very
//! shape that they were made for.

use super::MOST_CANDIDATES;
use crate::cfg::Cfg;
use crate::names;
use crate::profile::index::Clue;
use crate::profile::{FunctionKey, Identity, Profile, Shape};

pub(super) fn is_format_1(key: &FunctionKey) -> bool {
    key.content.is_none()
}

/// The records of `shape` that have the function's very symbol, or else its name, or else its checksum.
pub(super) fn by_identity(
    profile: &Profile,
    shape: &Shape,
    identity: Identity,
    checksum: Option<u32>,
) -> Vec<usize> {
    let own_names = || [identity.name, identity.format_1_name].into_iter().flatten();
    let mut records: Vec<_> = own_names()
        .map(Clue::Name)
        .chain(checksum.map(Clue::Checksum))
        .flat_map(|clue| profile.look_up(clue).take(MOST_CANDIDATES))
        .filter(|&record| suits(&profile.key(record), shape))
        .collect();
    records.sort_unstable();
    records.dedup();
    let has_name = |key: &FunctionKey, is_same: fn(&str, &str) -> bool| {
        key.name.as_deref().is_some_and(|name| own_names().any(|own| is_same(own, name)))
    };
    let tests: [&dyn Fn(&FunctionKey) -> bool; 3] = [
        &|key| has_name(key, |a, b| a == b),
        &|key| has_name(key, |a, b| names::steady(a) == names::steady(b)),
        &|key| checksum.is_some() && key.checksum == checksum,
    ];
    let passing = |test: &dyn Fn(&FunctionKey) -> bool| {
        Vec::from_iter(records.iter().copied().filter(|&record| test(&profile.key(record))))
    };
    tests.into_iter().map(passing).find(|found| !found.is_empty()).unwrap_or_default()
}

fn suits(key: &FunctionKey, shape: &Shape) -> bool {
    is_format_1(key) && shape.is_that_of(key)
}

/// Whether the shape alone is to identify the record. It has nothing else, so any decision will do, and so will
/// none if it has not even a name.
pub(super) fn has_telling_shape(key: &FunctionKey) -> bool {
    key.counters > 1 || (key.name.is_none() && key.checksum.is_none())
}

/// One probe counted for all the entries of a table that have one target. This puts those side by side.
pub(super) fn group_entries(counters: &mut [usize], shape: &Shape, cfg: &Cfg) {
    counters.sort_by_key(|&counter| shape.counters[counter].target(cfg));
}
