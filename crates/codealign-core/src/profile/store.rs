//! A profile in memory. A few flat lists hold all the functions, so that it takes about as much room
//! as its file.

use super::index::Index;
use super::{ProfileError, stir};
use crate::names;
use hashbrown::HashTable;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::OnceLock;

/// Says which function some counts are of.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct FunctionKey<'a> {
    /// Its name, as the linker knows it.
    #[serde(borrow)]
    pub name: Option<Cow<'a, str>>,
    /// A hash of the object file, module or JIT that it was part of.
    pub build: u64,
    /// A hash of its control flow.
    pub shape: u64,
    /// The number of its counters. The first counts its calls.
    pub counters: u32,
    /// A checksum of the Wasm that it was compiled from. In format 1 only functions with no name have one.
    pub checksum: Option<u32>,
    /// A hash of its operations, which edits elsewhere do not change. Format 1 has none.
    pub content: Option<u64>,
    /// Its decisions, encoded. This is no part of what tells two keys apart.
    #[serde(borrow, with = "serde_bytes")]
    pub description: Cow<'a, [u8]>,
}

impl FunctionKey<'_> {
    /// The same key, with its own copy of what it borrows.
    pub fn into_owned(self) -> FunctionKey<'static> {
        let name = self.name.map(|name| name.into_owned().into());
        let description = self.description.into_owned().into();
        FunctionKey { name, description, ..self }
    }

    /// A hash for the build that holds these functions, whatever their order.
    #[doc(hidden)]
    pub fn build_of<'a>(keys: impl Iterator<Item = &'a FunctionKey<'a>>) -> u64 {
        let hash = |key: &FunctionKey| {
            let name = key.name.as_deref().unwrap_or_default().bytes().map(u64::from);
            name.chain([key.shape]).chain(key.content).fold(0, stir)
        };
        keys.map(hash).fold(0, u64::wrapping_add)
    }

    /// What people call the function.
    pub fn readable_name(&self) -> Cow<'_, str> {
        let number = self.checksum.unwrap_or(self.content.unwrap_or(self.shape) as u32);
        self.name
            .as_deref()
            .map_or_else(|| format!("[unnamed {number:08x}]").into(), names::readable)
    }

    fn identity(&self) -> impl std::hash::Hash + Eq + use<'_> {
        (self.name.as_deref(), self.build, self.shape, self.counters, self.checksum, self.content)
    }
}

#[derive(Clone)]
struct Record {
    /// Empty for a function with no name.
    name: Range<u32>,
    description: Range<u32>,
    /// Where its counts start, unless it never ran.
    first_count: Option<u32>,
    counters: u32,
    build: u64,
    shape: u64,
    checksum: Option<u32>,
    content: Option<u64>,
}

/// The counts of some functions. It is only advice: a wrong one can cost time, and nothing else.
#[derive(Clone, Default)]
pub struct Profile {
    records: Vec<Record>,
    names: String,
    descriptions: Vec<u8>,
    counts: Vec<u64>,
    by_key: HashTable<u32>,
    /// The sum of all counts.
    total: u128,
    pub(super) warnings: Vec<String>,
    pub(super) index: OnceLock<Index>,
}

/// All the counts under one name.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct FunctionSummary {
    /// The name, as its source language writes it.
    pub name: String,
    /// How often it was entered.
    pub calls: u64,
    /// The sum of its counts, which stands for how hot it is.
    pub count: u64,
}

fn hash_of(key: &FunctionKey) -> u64 {
    foldhash::fast::FixedState::default().hash_one(key.identity())
}

/// The place of `len` more items after `used`.
fn place(used: usize, len: usize) -> Result<Range<u32>, ProfileError> {
    Ok(used as u32..u32::try_from(used + len).map_err(|_| ProfileError::TooLarge)?)
}

impl Profile {
    /// The number of functions in it, whether or not they ran.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Whether it has no functions.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Each function and its counts. One that never ran has none.
    pub fn functions(&self) -> impl Iterator<Item = (FunctionKey<'_>, &[u64])> {
        (0..self.len()).map(|record| (self.key(record), self.counts(record)))
    }

    /// What its reader had to skip, as sentences.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The functions by name, the hottest first.
    pub fn summary(&self) -> Vec<FunctionSummary> {
        let mut by_name = BTreeMap::<String, (u64, u64)>::new();
        for record in 0..self.len() {
            let (calls, count) =
                by_name.entry(self.key(record).readable_name().into_owned()).or_default();
            *calls = calls.saturating_add(self.counts(record).first().copied().unwrap_or(0));
            *count = self.counts(record).iter().copied().fold(*count, u64::saturating_add);
        }
        let summarise = |(name, (calls, count))| FunctionSummary { name, calls, count };
        let mut functions: Vec<_> = by_name.into_iter().map(summarise).collect();
        functions.sort_by_key(|function| std::cmp::Reverse(function.count));
        functions
    }

    /// Adds `counts` to those of a function. Sums stop at the greatest count.
    ///
    /// Fails only if there is no memory for them.
    pub fn add(
        &mut self,
        key: &FunctionKey,
        counts: impl IntoIterator<Item = u64>,
    ) -> Result<(), ProfileError> {
        self.index.take();
        let index = self.find_or_insert(key)?;
        let counts = counts.into_iter().take(key.counters as usize).enumerate();
        for (counter, count) in counts.filter(|&(_, count)| count > 0) {
            let first =
                self.records[index].first_count.map_or_else(|| self.make_room(index, key), Ok)?;
            let sum = &mut self.counts[first as usize + counter];
            let before = std::mem::replace(sum, sum.saturating_add(count));
            self.total += u128::from(*sum - before);
        }
        Ok(())
    }

    /// Adds all the counts of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.merge_weighted(other, 1.0).expect("there is memory for a second copy");
    }

    /// Adds the counts of `other`, each times `weight`. What ran at all still counts once.
    pub fn merge_weighted(&mut self, other: &Self, weight: f64) -> Result<(), ProfileError> {
        let scale = |&count: &u64| {
            if weight.fract() == 0.0 {
                count.saturating_mul(weight as u64)
            } else {
                ((count as f64 * weight).round() as u64).max(count.min(1))
            }
        };
        self.warnings.extend_from_slice(&other.warnings);
        other.functions().try_for_each(|(key, counts)| self.add(&key, counts.iter().map(scale)))
    }

    fn find_or_insert(&mut self, key: &FunctionKey) -> Result<usize, ProfileError> {
        let is_same = |&index: &u32| self.key(index as usize).identity() == key.identity();
        if let Some(&index) = self.by_key.find(hash_of(key), is_same) {
            return Ok(index as usize);
        }
        let name = key.name.as_deref().unwrap_or_default();
        let index = place(self.len(), 1)?.start;
        let &FunctionKey { build, shape, counters, checksum, content, .. } = key;
        let record = Record {
            name: place(self.names.len(), name.len())?,
            description: 0..0,
            first_count: None,
            counters,
            build,
            shape,
            checksum,
            content,
        };
        self.names.try_reserve(name.len())?;
        self.records.try_reserve(1)?;
        self.names.push_str(name);
        self.records.push(record);
        let mut by_key = std::mem::take(&mut self.by_key);
        let rehash = |&index: &u32| hash_of(&self.key(index as usize));
        let has_room = by_key.try_reserve(1, rehash).is_ok();
        has_room.then(|| by_key.insert_unique(rehash(&index), index, rehash));
        self.by_key = by_key;
        has_room.then_some(index as usize).ok_or(ProfileError::TooLarge)
    }

    /// Only a function that ran needs its counts and its description.
    fn make_room(&mut self, index: usize, key: &FunctionKey) -> Result<u32, ProfileError> {
        let counts = place(self.counts.len(), key.counters as usize)?;
        self.counts.try_reserve(counts.len())?;
        self.descriptions.try_reserve(key.description.len())?;
        self.records[index].description = place(self.descriptions.len(), key.description.len())?;
        self.records[index].first_count = Some(counts.start);
        self.counts.resize(counts.end as usize, 0);
        self.descriptions.extend_from_slice(&key.description);
        Ok(counts.start)
    }

    pub(crate) fn key(&self, record: usize) -> FunctionKey<'_> {
        let Record { ref name, ref description, counters, build, shape, checksum, content, .. } =
            self.records[record];
        let name =
            (!name.is_empty()).then(|| self.names[name.start as usize..name.end as usize].into());
        let description =
            self.descriptions[description.start as usize..description.end as usize].into();
        FunctionKey { name, build, shape, counters, checksum, content, description }
    }

    pub(crate) fn counts(&self, record: usize) -> &[u64] {
        let Record { first_count, counters, .. } = self.records[record];
        first_count.map_or(&[], |first| &self.counts[first as usize..][..counters as usize])
    }

    /// The sum of all counts, which stands for the length of the run.
    pub(crate) fn total(&self) -> u128 {
        self.total
    }
}

/// Two profiles are equal if they have the same counts, in whatever order those were added.
impl PartialEq for Profile {
    fn eq(&self, other: &Self) -> bool {
        (self.len(), self.total) == (other.len(), other.total)
            && self.to_bytes() == other.to_bytes()
    }
}

impl Eq for Profile {}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile")
            .field("functions", &self.len())
            .field("total", &self.total)
            .finish()
    }
}
