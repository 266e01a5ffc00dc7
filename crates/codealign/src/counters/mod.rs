//! The counters of code that runs in this process.

mod file;

use crate::{Error, Profile};
use codealign_core::FunctionKey;
pub use file::check_profile_output;
use std::collections::BTreeMap;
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
    is_saved_at_exit: bool,
    is_released: bool,
}

#[derive(Debug)]
struct Function {
    key: FunctionKey,
    slots: Slots,
    /// The file of its `-fprofile-generate`.
    file: Option<PathBuf>,
    /// The counts that a file has been given; empty if none has.
    saved: Vec<u64>,
}

impl Function {
    /// What it has counted since the last save.
    fn news(&self) -> impl Iterator<Item = u64> {
        let saved = self.saved.iter().chain(std::iter::repeat(&0));
        self.slots.counts().zip(saved).map(|(count, saved)| count.saturating_sub(*saved))
    }
}

fn save_functions(functions: Vec<&mut Function>, path: &Path) -> Result<(), Error> {
    let news: Vec<Vec<_>> = functions.iter().map(|function| function.news().collect()).collect();
    let mut profile = Profile::default();
    functions.iter().zip(&news).for_each(|(it, news)| profile.add(&it.key, news.iter().copied()));
    file::add(path, profile)?;
    for (function, news) in functions.into_iter().zip(news) {
        function.saved.resize(news.len(), 0);
        function.saved.iter_mut().zip(news).for_each(|(saved, new)| *saved += new);
    }
    Ok(())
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
        save_functions(self.state().functions.iter_mut().collect(), path)
    }

    /// Saves each function to the file that its policy names, where anything has run since the last save.
    pub fn save_news(&self) -> Result<(), Error> {
        let mut state = self.state();
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for function in &mut state.functions {
            if let Some(file) = function.file.clone() {
                by_file.entry(file).or_default().push(function);
            }
        }
        by_file.retain(|_, functions| functions.iter().any(|it| it.news().any(|count| count > 0)));
        by_file.into_iter().try_for_each(|(file, functions)| save_functions(functions, &file))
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

    /// Takes in a function that now counts in `slots`, and is saved to `file` at exit.
    pub(crate) fn add(&self, key: FunctionKey, slots: Slots, file: Option<&Path>) {
        let mut state = self.state();
        let file = file.map(|file| std::path::absolute(file).unwrap_or_else(|_| file.to_owned()));
        let is_first_for_file =
            file.is_some() && !std::mem::replace(&mut state.is_saved_at_exit, true);
        state.functions.push(Function { key, slots, file, saved: Vec::new() });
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
