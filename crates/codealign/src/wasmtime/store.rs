//! The cache that records Cranelift's functions and serves ours.

use crate::Error;
use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// One function, serialised.
pub(super) type Blob = Arc<Vec<u8>>;
/// A hash of a function's IR.
pub(super) type Key = Box<[u8]>;

/// How a store answers look-ups.
#[derive(Debug)]
pub(super) enum Lookup {
    /// Always with a miss.
    Never,
    ByKey,
    /// The n-th look-up gets the n-th of these blobs.
    InOrder(Arc<[usize]>),
}

impl Lookup {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Never => "record",
            Self::ByKey => "learn the order",
            Self::InOrder(_) => "replay",
        }
    }
}

/// What happened in one compilation.
#[derive(Debug, Default)]
pub(super) struct Log {
    /// On one thread, the blob of each look-up. Compiled ones follow the served ones.
    pub order: Vec<usize>,
    pub compiled: Vec<(Key, Blob)>,
    pub codegen_time: Duration,
    lookups: usize,
    is_out_of_order: bool,
}

#[derive(Debug)]
pub(super) struct Store {
    lookup: Lookup,
    served: Vec<Blob>,
    by_key: Arc<HashMap<Key, usize>>,
    log: Mutex<Log>,
}

thread_local! {
    /// When this thread last missed; Cranelift compiles between a miss and its insert.
    static MISSED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Store {
    pub fn new(lookup: Lookup, served: Vec<Blob>, by_key: Arc<HashMap<Key, usize>>) -> Self {
        Self { lookup, served, by_key, log: Mutex::default() }
    }

    /// The log, unless a function may have missed its padding or got another's code.
    pub fn finish(&self) -> Result<Log, Error> {
        let log = std::mem::take(&mut *self.log());
        match &self.lookup {
            _ if log.lookups != log.order.len() => {
                Err(Error::Replay("it could not read a function back"))
            }
            Lookup::InOrder(order) if log.is_out_of_order || **order != log.order => {
                Err(Error::Replay("it asked for functions in another order"))
            }
            _ => Ok(log),
        }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl wasmtime::CacheStore for Store {
    fn get(&self, key: &[u8]) -> Option<Cow<'_, [u8]>> {
        let mut log = self.log();
        let known = self.by_key.get(key).copied();
        let index = match &self.lookup {
            Lookup::Never => None,
            Lookup::ByKey => known,
            Lookup::InOrder(order) => {
                let expected = order.get(log.lookups).copied();
                // Order is an assumption, so test it wherever the key is known. Equal
                // functions share a key, and may have been recorded apart.
                log.is_out_of_order |= known.zip(expected).is_some_and(|(known, expected)| {
                    known != expected && self.served[known] != self.served[expected]
                });
                expected
            }
        };
        log.lookups += 1;
        log.order.extend(index);
        MISSED_AT.set(index.is_none().then(Instant::now));
        index.map(|index| Cow::Borrowed(&self.served[index][..]))
    }

    fn insert(&self, key: &[u8], mut blob: Vec<u8>) -> bool {
        let elapsed = MISSED_AT.take().map(|began| began.elapsed());
        blob.shrink_to_fit();
        let mut log = self.log();
        log.codegen_time += elapsed.unwrap_or_default();
        let index = self.served.len() + log.compiled.len();
        log.order.push(index);
        log.compiled.push((key.into(), Arc::new(blob)));
        true
    }
}
