//! The caches that record Cranelift's functions and serve ours.

use crate::Error;
use crate::mirror::Mirror;
use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use wasmtime::CacheStore;

/// One function, serialised.
pub(super) type Blob = Arc<[u8]>;

/// A hash of a function's IR.
pub(super) type Key = Box<[u8]>;

/// What one compilation took from a [`Recorder`] or gave it.
#[derive(Debug, Default)]
pub(super) struct Log {
    /// Each look-up's key and function: by thread, and within a thread in order.
    pub functions: Vec<(Key, Blob)>,
    pub codegen_time: Duration,
    lookups: usize,
    threads: Vec<Option<usize>>,
}

impl Log {
    fn add(&mut self, key: &[u8], blob: Blob) {
        self.functions.push((key.into(), blob));
        self.threads.push(rayon::current_thread_index());
    }
}

/// Keeps each function that is compiled, or that it already has.
#[derive(Debug, Default)]
pub(super) struct Recorder {
    known: HashMap<Key, Blob>,
    /// The host's own cache.
    behind: Option<Arc<dyn CacheStore>>,
    log: Mutex<Log>,
}

thread_local! {
    /// When this thread last missed; Cranelift compiles between a miss and its insert.
    static MISSED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Recorder {
    pub fn new(known: Vec<(Key, Blob)>, behind: Option<Arc<dyn CacheStore>>) -> Arc<Self> {
        Arc::new(Self { known: known.into_iter().collect(), behind, log: Mutex::default() })
    }

    pub fn finish(&self) -> Result<Log, Error> {
        let mut log = std::mem::take(&mut *self.log());
        let mut by_thread: Vec<_> = log.threads.iter().zip(log.functions).collect();
        by_thread.sort_by_key(|&(thread, _)| thread);
        log.functions = by_thread.into_iter().map(|(_, function)| function).collect();
        if log.lookups == log.functions.len() {
            Ok(log)
        } else {
            Err(Error::Replay("it could not read a function back"))
        }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CacheStore for Recorder {
    fn get(&self, key: &[u8]) -> Option<Cow<'_, [u8]>> {
        let known = self.known.get(key);
        let cached = || self.behind.as_ref()?.get(key).filter(|blob| Mirror::read(blob).is_ok());
        let found = known.map(|blob| Cow::Borrowed(&**blob)).or_else(cached);
        let kept = known.cloned().or_else(|| found.as_deref().map(Blob::from));
        let mut log = self.log();
        log.lookups += 1;
        kept.into_iter().for_each(|blob| log.add(key, blob));
        MISSED_AT.set(found.is_none().then(Instant::now));
        found
    }

    fn insert(&self, key: &[u8], blob: Vec<u8>) -> bool {
        let (elapsed, kept) = (MISSED_AT.take().map(|began| began.elapsed()), Blob::from(&*blob));
        self.behind.as_ref().map(|cache| cache.insert(key, blob));
        let mut log = self.log();
        log.codegen_time += elapsed.unwrap_or_default();
        log.add(key, kept);
        true
    }
}

/// Whether two functions differ at most in the blocks that their code came from, which Wasmtime does not read.
pub(super) fn are_alike(first: &Blob, second: &Blob) -> bool {
    are_alike_after(first, second, |_| {})
}

/// The same once `change` has been made to both.
pub(super) fn are_alike_after(first: &Blob, second: &Blob, change: fn(&mut Mirror)) -> bool {
    let without_blocks = |blob: &Blob| {
        let mut mirror = Mirror::read(blob).ok()?;
        change(&mut mirror);
        mirror.drop_blocks();
        mirror.write(blob.len()).ok()
    };
    first == second || without_blocks(first).is_some_and(|it| Some(it) == without_blocks(second))
}

/// The stock function that each look-up should ask for, and that each key stood for.
#[derive(Debug)]
pub(super) struct Identities {
    /// With whether it is known to be the one, even if its key is new.
    by_lookup: Vec<(Blob, bool)>,
    by_key: HashMap<Key, Blob>,
}

impl Identities {
    pub fn new(recorded: Vec<(Key, Blob)>, by_lookup: Vec<(Blob, bool)>) -> Self {
        Self { by_key: recorded.into_iter().collect(), by_lookup }
    }

    pub fn recorded(&self) -> Vec<(Key, Blob)> {
        self.by_key.clone().into_iter().collect()
    }
}

/// Answers the n-th look-up with the n-th function.
///
/// Keys alone would not do: Cranelift hashes leftovers of a context's last function, and equal
/// functions may be aligned apart. But a key that was seen before must ask for the same function.
#[derive(Debug)]
pub(super) struct Replayer {
    pub blobs: Vec<Blob>,
    identities: Arc<Identities>,
    is_out_of_order: AtomicBool,
    lookups: AtomicUsize,
    has_compiled: AtomicBool,
}

impl Replayer {
    pub fn new(blobs: Vec<Blob>, identities: Arc<Identities>) -> Arc<Self> {
        Arc::new(Self {
            blobs,
            identities,
            is_out_of_order: false.into(),
            lookups: 0.into(),
            has_compiled: false.into(),
        })
    }

    /// Fails if a function may have missed its padding.
    pub fn finish(&self) -> Result<(), Error> {
        match self.lookups.load(Relaxed) == self.blobs.len() {
            false => Err(Error::Replay("it asked for another number of functions")),
            true if self.is_out_of_order.load(Relaxed) => {
                Err(Error::Replay("it asked for functions in another order"))
            }
            true if self.has_compiled.load(Relaxed) => {
                Err(Error::Replay("it could not read a function back"))
            }
            true => Ok(()),
        }
    }
}

impl CacheStore for Replayer {
    fn get(&self, key: &[u8]) -> Option<Cow<'_, [u8]>> {
        let lookup = self.lookups.fetch_add(1, Relaxed);
        let (expected, is_certain) = self.identities.by_lookup.get(lookup)?;
        let known = self.identities.by_key.get(key);
        if !known.map_or(*is_certain, |known| are_alike(known, expected)) {
            tracing::debug!(
                lookup,
                is_certain,
                is_known = known.is_some(),
                bytes = expected.len(),
                "another function was asked for"
            );
            self.is_out_of_order.store(true, Relaxed);
        }
        // The output is then lost, but Wasmtime must still get the functions that it asks for.
        let answer = if self.is_out_of_order.load(Relaxed) { known? } else { &self.blobs[lookup] };
        Some(Cow::Borrowed(answer))
    }

    fn insert(&self, _: &[u8], _: Vec<u8>) -> bool {
        self.has_compiled.store(true, Relaxed);
        false
    }
}
