//! Profiles: how often each way through each function ran.

mod format;
mod shape;

pub use format::{ProfileError, ProfileHeader};
pub(crate) use shape::{Counter, Shape};
use std::collections::HashMap;
use std::fmt;

/// The two constants of the hash that shapes and checksums use.
const STIR_ROTATION: u32 = 23;
const STIR_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// What tells one function's counts from another's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FunctionKey {
    /// A hash of its control flow.
    pub shape: u64,
    /// Its name. One that starts with `#` is only a hint, for a function that has none.
    pub name: String,
    /// The number of its counters. The first counts its calls.
    pub counters: usize,
}

/// The counts of some functions. It is only advice: a wrong one can cost time, and nothing else.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Profile {
    functions: Vec<(FunctionKey, Vec<u64>)>,
    by_key: HashMap<FunctionKey, usize>,
    by_shape: HashMap<(u64, usize), Namesakes>,
    /// The sum of all counts.
    total: u128,
}

/// The functions of one shape.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Namesakes {
    only: Option<usize>,
    /// The most called of those with no name.
    anonymous: Option<usize>,
}

impl FunctionKey {
    fn is_anonymous(&self) -> bool {
        self.name.starts_with('#')
    }
}

impl Profile {
    /// The number of functions in it, whether or not they ran.
    pub fn len(&self) -> usize {
        self.functions.len()
    }

    /// Whether it has no functions.
    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    /// Each function and its counts.
    pub fn functions(&self) -> impl Iterator<Item = (&FunctionKey, &[u64])> {
        self.functions.iter().map(|(key, counts)| (key, &counts[..]))
    }

    /// Adds `counts` to those of a function. Sums stop at the greatest count.
    pub fn add(&mut self, key: &FunctionKey, counts: impl IntoIterator<Item = u64>) {
        let index = *self.by_key.entry(key.clone()).or_insert(self.functions.len());
        if index == self.functions.len() {
            self.functions.push((key.clone(), vec![0; key.counters]));
        }
        for (sum, count) in self.functions[index].1.iter_mut().zip(counts) {
            let before = std::mem::replace(sum, sum.saturating_add(count));
            self.total += u128::from(*sum - before);
        }
        let first = Namesakes { only: Some(index), anonymous: None };
        let namesakes = self.by_shape.entry((key.shape, key.counters)).or_insert(first);
        namesakes.only = namesakes.only.filter(|&only| only == index);
        let calls = |&index: &usize| self.functions[index].1.first();
        let anonymous = namesakes.anonymous.into_iter().chain(key.is_anonymous().then_some(index));
        namesakes.anonymous =
            anonymous.max_by_key(|index| (calls(index), std::cmp::Reverse(*index)));
    }

    /// Adds all the counts of `other`.
    pub fn merge(&mut self, other: &Self) {
        other.functions().for_each(|(key, counts)| self.add(key, counts.iter().copied()));
    }

    /// The index and counts of the function that `key` stands for. One that was renamed is still
    /// found, if its shape has a decision in it and no other function has that shape.
    pub(crate) fn find(&self, key: &FunctionKey) -> Option<(usize, &[u64])> {
        let index = self.by_key.get(key).copied().or_else(|| {
            let namesakes =
                self.by_shape.get(&(key.shape, key.counters)).filter(|_| key.counters > 1)?;
            namesakes.only.or(namesakes.anonymous.filter(|_| key.is_anonymous()))
        })?;
        Some((index, &self.functions[index].1))
    }

    /// The sum of all counts, which stands for the length of the run.
    pub(crate) fn total(&self) -> f64 {
        self.total as f64
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile")
            .field("functions", &self.len())
            .field("total", &self.total)
            .finish()
    }
}
