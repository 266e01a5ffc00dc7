//! The counters of code that runs in this process, and the saving of their counts.

mod file;
mod process;

use codealign_core::profile::FunctionKey;
use codealign_core::{Profile, ProfileError};
pub use file::check_profile_output;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// Counts cannot be added to a file, which is left as it was.
#[derive(Debug, thiserror::Error)]
#[error("cannot add counts to {}: {cause}", path.display())]
pub struct SaveError {
    /// The file.
    pub path: PathBuf,
    /// Why not.
    pub cause: ProfileError,
}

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
    key: FunctionKey<'static>,
    slots: Slots,
    /// The file of its `-fprofile-generate`.
    file: Option<PathBuf>,
    /// The counts that are no longer news; empty if none are.
    saved: Vec<u64>,
}

impl Function {
    /// What it has counted since the last save.
    fn news(&self) -> impl Iterator<Item = u64> {
        let saved = self.saved.iter().chain(std::iter::repeat(&0));
        self.slots.counts().zip(saved).map(|(count, saved)| count.saturating_sub(*saved))
    }
}

/// A profile of one build, which is these functions.
fn profile_of<'a, C: IntoIterator<Item = u64>>(
    functions: impl Iterator<Item = &'a Function> + Clone,
    counts: impl Iterator<Item = C>,
) -> Profile {
    let build = FunctionKey::build_of(functions.clone().map(|it| &it.key));
    let mut profile = Profile::default();
    for (function, counts) in functions.zip(counts) {
        profile
            .add(&FunctionKey { build, ..function.key.clone() }, counts)
            .expect("there is memory for a copy of the counts");
    }
    profile
}

fn save_functions(functions: Vec<&mut Function>, path: &Path) -> Result<(), SaveError> {
    let news: Vec<Vec<_>> = functions.iter().map(|function| function.news().collect()).collect();
    file::append(
        path,
        &profile_of(functions.iter().map(|it| &**it), news.iter().map(|it| it.iter().copied())),
    )?;
    for (function, news) in functions.into_iter().zip(news) {
        function.saved.resize(news.len(), 0);
        function.saved.iter_mut().zip(news).for_each(|(saved, new)| *saved += new);
    }
    Ok(())
}

/// One function's counters.
#[derive(Debug)]
#[doc(hidden)]
pub enum Slots {
    Own(Box<[AtomicU64]>),
    Lent(&'static [AtomicU64]),
}

impl Slots {
    /// The address of the first, for code to count at.
    pub fn address(&self) -> u64 {
        self.get().as_ptr().expose_provenance() as u64
    }

    fn get(&self) -> &[AtomicU64] {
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

impl Counters {
    /// The counts so far. The code may be running meanwhile.
    pub fn profile(&self) -> Profile {
        self.with_state(|State { functions, .. }| {
            profile_of(functions.iter(), functions.iter().map(|it| it.slots.counts()))
        })
    }

    /// Adds what has been counted since the last save, or since this process was forked, to the profile
    /// in `path`. `%p` in the name is the process id. A file that is no profile is left alone.
    pub fn save(&self, path: &Path) -> Result<(), SaveError> {
        self.with_state(|state| save_functions(state.functions.iter_mut().collect(), path))
    }

    /// Saves each function to the file that its policy names, where anything has run since the last save.
    pub fn save_news(&self) -> Result<(), SaveError> {
        self.save_by_file(|functions| functions.iter().any(|it| it.news().any(|count| count > 0)))
    }

    /// The same even where nothing has run, which a profile then says.
    #[doc(hidden)]
    pub fn save_all(&self) -> Result<(), SaveError> {
        self.save_by_file(|_| true)
    }

    fn save_by_file(&self, is_wanted: fn(&[&mut Function]) -> bool) -> Result<(), SaveError> {
        self.with_state(|state| {
            let mut by_file = BTreeMap::<_, Vec<_>>::new();
            for function in &mut state.functions {
                if let Some(file) = function.file.clone() {
                    by_file.entry(file).or_default().push(function);
                }
            }
            by_file.retain(|_, functions| is_wanted(functions));
            let saves =
                by_file.into_iter().map(|(file, functions)| save_functions(functions, &file));
            saves.collect::<Vec<_>>().into_iter().collect()
        })
    }

    /// Takes the counters of functions compiled from now on from `allocator`, which returns at
    /// least that many zeros. Memory that is shared lets a host count in a process that it forks.
    /// Only the parent saves such counters.
    pub fn allocate_with(&self, allocator: fn(usize) -> &'static [AtomicU64]) {
        self.with_state(|state| state.allocator = Some(allocator));
    }

    /// Lets their memory go with the last handle.
    ///
    /// # Safety
    ///
    /// No code that was compiled with these counters may run, now or later.
    pub unsafe fn release(&self) {
        self.with_state(|state| state.is_released = true);
    }

    /// Makes room for the counters of one function.
    #[doc(hidden)]
    pub fn allocate(&self, len: usize) -> Slots {
        match self.with_state(|state| state.allocator) {
            Some(allocator) => Slots::Lent(&allocator(len)[..len]),
            None => Slots::Own(std::iter::repeat_with(AtomicU64::default).take(len).collect()),
        }
    }

    /// Takes in a function that now counts in `slots`, and is saved to `file` at exit.
    #[doc(hidden)]
    pub fn add(&self, key: FunctionKey<'static>, slots: Slots, file: Option<&Path>) {
        let file = file.map(|file| std::path::absolute(file).unwrap_or_else(|_| file.to_owned()));
        let is_first = self.with_state(|state| {
            if file.is_some() && !std::mem::replace(&mut state.is_saved_at_exit, true) {
                std::mem::forget(self.clone());
            }
            state.functions.push(Function { key, slots, file, saved: Vec::new() });
            state.functions.len() == 1
        });
        if is_first {
            process::register(self);
        }
    }

    /// In a forked child: what was counted before is the parent's to save.
    fn leave_to_parent(&self) {
        self.with_state(|state| {
            for function in &mut state.functions {
                match function.slots {
                    Slots::Own(_) => function.saved = function.slots.counts().collect(),
                    Slots::Lent(_) => function.file = None,
                }
            }
        });
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let _no_fork = process::lock();
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
