//! The counters of code that runs in this process.

mod file;

use crate::{Error, Profile};
use codealign_core::FunctionKey;
pub use file::check_profile_output;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

/// The counters of the functions that were compiled under a counting policy. A clone shares them.
///
/// Counting code holds their addresses, and may outlive any handle. So their memory, 8 bytes for
/// each way out of a branch, is kept until you call [`release`](Self::release).
#[derive(Clone, Debug, Default)]
pub struct Counters(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    functions: Vec<Function>,
    allocator: Option<fn(usize) -> &'static [AtomicU64]>,
    /// The file of `-fprofile-generate`.
    file: Option<PathBuf>,
    is_released: bool,
}

#[derive(Debug)]
struct Function {
    key: FunctionKey,
    slots: Slots,
    /// The counts that a file has been given; empty if none has.
    saved: Vec<u64>,
}

/// One function's counters.
#[derive(Debug)]
pub(crate) enum Slots {
    Own(Box<[AtomicU64]>),
    Lent(&'static [AtomicU64]),
}

impl Slots {
    pub fn get(&self) -> &[AtomicU64] {
        match self {
            Self::Own(slots) => slots,
            Self::Lent(slots) => slots,
        }
    }

    fn counts(&self) -> impl Iterator<Item = u64> {
        self.get().iter().map(|slot| slot.load(Relaxed))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if !self.is_released {
            self.functions.drain(..).for_each(|function| std::mem::forget(function.slots));
        }
    }
}

/// The counters that have a file, each with the process that must write it.
static UNSAVED: Mutex<Vec<(u32, Counters)>> = Mutex::new(Vec::new());

extern "C" fn save_at_exit() {
    // A forked child may have inherited the lock as taken, and has nothing of its own to write.
    let Ok(unsaved) = UNSAVED.try_lock() else { return };
    for (_, counters) in unsaved.iter().filter(|(process, _)| *process == std::process::id()) {
        if let Err(error) = counters.save_news() {
            eprintln!("codealign: {error}");
        }
    }
}

impl Counters {
    /// Counters that are added to `file`, if there is one, when the process exits.
    pub(crate) fn for_file(file: Option<&Path>) -> Self {
        let counters = Self::default();
        if let Some(file) = file {
            counters.state().file =
                Some(std::path::absolute(file).unwrap_or_else(|_| file.to_owned()));
        }
        counters
    }

    /// The counts so far. The code may be running meanwhile.
    pub fn profile(&self) -> Profile {
        let mut profile = Profile::default();
        self.state()
            .functions
            .iter()
            .for_each(|function| profile.add(&function.key, function.slots.counts()));
        profile
    }

    /// Adds what has been counted since the last save to the profile in `path`, or starts one
    /// there. `%p` in the name is the process id. A file that is no profile is left alone.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        let (mut state, mut news) = (self.state(), Profile::default());
        let counts: Vec<Vec<_>> =
            state.functions.iter().map(|function| function.slots.counts().collect()).collect();
        for (function, counts) in state.functions.iter().zip(&counts) {
            let saved = function.saved.iter().chain(std::iter::repeat(&0));
            news.add(
                &function.key,
                counts.iter().zip(saved).map(|(count, saved)| count.saturating_sub(*saved)),
            );
        }
        file::add(path, news)?;
        state
            .functions
            .iter_mut()
            .zip(counts)
            .for_each(|(function, counts)| function.saved = counts);
        Ok(())
    }

    /// Saves to the policy's file, if there is one and anything has run since the last save.
    fn save_news(&self) -> Result<(), Error> {
        let has_news = |function: &Function| {
            function
                .slots
                .counts()
                .zip(function.saved.iter().chain(std::iter::repeat(&0)))
                .any(|(count, &saved)| count > saved)
        };
        let state = self.state();
        let file = state.file.clone().filter(|_| state.functions.iter().any(has_news));
        drop(state);
        file.map_or(Ok(()), |file| self.save(&file))
    }

    /// Takes the counters of functions compiled from now on from `allocator`, which returns at
    /// least that many zeros. Memory that is shared lets a host count in a process that it forks.
    pub fn allocate_with(&self, allocator: fn(usize) -> &'static [AtomicU64]) {
        self.state().allocator = Some(allocator);
    }

    /// Lets their memory go with the last handle.
    ///
    /// # Safety
    ///
    /// No code that was compiled with these counters may run, now or later.
    pub unsafe fn release(&self) {
        self.state().is_released = true;
    }

    pub(crate) fn allocate(&self, len: usize) -> Slots {
        match self.state().allocator {
            Some(allocator) => Slots::Lent(&allocator(len)[..len]),
            None => Slots::Own(std::iter::repeat_with(AtomicU64::default).take(len).collect()),
        }
    }

    /// Takes in a function that now counts in `slots`.
    pub(crate) fn add(&self, key: FunctionKey, slots: Slots) {
        let mut state = self.state();
        state.functions.push(Function { key, slots, saved: Vec::new() });
        let is_first_for_file = state.functions.len() == 1 && state.file.is_some();
        drop(state);
        if is_first_for_file {
            static HOOK: Once = Once::new();
            // SAFETY: the function takes nothing, returns nothing, and cannot unwind into C.
            HOOK.call_once(|| _ = unsafe { libc::atexit(save_at_exit) });
            UNSAVED
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((std::process::id(), self.clone()));
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
