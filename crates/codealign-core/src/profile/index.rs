//! Finds the records of a profile that a function might be.

use super::Profile;
use super::description::{Decision, Description};
use super::pairing::ways_hash;
use crate::names;
use std::hash::{BuildHasher, Hash};
use std::sync::OnceLock;

/// What a record can be looked up by.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum Clue<'a> {
    Name(&'a str),
    Shape(u64),
    Checksum(u32),
    Content(u64),
    /// One of its decisions, with its ways.
    Decision(u32, u32),
}

impl Clue<'_> {
    pub fn of_decision(decision: &Decision) -> [Self; 2] {
        [
            Self::Decision(decision.fingerprint.strict, ways_hash(decision, |way| way.strict)),
            Self::Decision(decision.fingerprint.loose, ways_hash(decision, |way| way.loose)),
        ]
    }

    fn hash(self) -> u32 {
        let state = foldhash::quality::FixedState::default();
        (match self {
            Self::Name(name) => state.hash_one(names::steady(name)),
            other => state.hash_one(other),
        }) as u32
    }
}

/// A sorted list of hashes and records for each kind of clue, made when first needed. Hashes may
/// collide, so whoever looks a record up checks it.
#[derive(Clone, Default)]
pub(super) struct Index {
    names: OnceLock<Vec<Entry>>,
    shapes: OnceLock<Vec<Entry>>,
    checksums: OnceLock<Vec<Entry>>,
    contents: OnceLock<Vec<Entry>>,
    decisions: OnceLock<Vec<Entry>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    hash: u32,
    record: u32,
}

impl Profile {
    /// The records of the functions called `name`, whatever their hashes.
    pub(crate) fn records_named(&self, name: &str) -> impl Iterator<Item = usize> {
        let has_name = move |&record: &usize| {
            self.key(record).name.is_some_and(|own| names::steady(&own) == names::steady(name))
        };
        self.look_up(Clue::Name(name)).filter(has_name)
    }

    pub(super) fn look_up(&self, clue: Clue) -> impl ExactSizeIterator<Item = usize> + Clone {
        let index = self.index.get_or_init(Index::default);
        let list = match clue {
            Clue::Name(_) => &index.names,
            Clue::Shape(_) => &index.shapes,
            Clue::Checksum(_) => &index.checksums,
            Clue::Content(_) => &index.contents,
            Clue::Decision(..) => &index.decisions,
        };
        let list = list.get_or_init(|| self.list_like(clue));
        let hash = clue.hash();
        let first = list.partition_point(|it| it.hash < hash);
        let end = list.partition_point(|it| it.hash <= hash);
        list[first..end].iter().map(|it| it.record as usize)
    }

    fn list_like(&self, like: Clue) -> Vec<Entry> {
        let mut list = Vec::new();
        for (record, (key, _)) in (0..).zip(self.functions()) {
            let add = |clue: Clue| Entry { hash: clue.hash(), record };
            match like {
                Clue::Name(_) => list.extend(key.name.as_deref().map(Clue::Name).map(add)),
                Clue::Shape(_) => list.push(add(Clue::Shape(key.shape))),
                Clue::Checksum(_) => list.extend(key.checksum.map(Clue::Checksum).map(add)),
                Clue::Content(_) => list.extend(key.content.map(Clue::Content).map(add)),
                Clue::Decision(..) => {
                    let described = Description::decode(&key.description, key.counters);
                    list.extend(described.decisions.iter().flat_map(Clue::of_decision).map(add));
                }
            }
        }
        list.sort_unstable();
        list.dedup();
        list
    }
}
