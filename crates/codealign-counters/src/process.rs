//! Looks after all the counters of this process when it forks or exits.

use super::{Counters, State};
use std::cell::Cell;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

type Registry = Vec<Weak<Mutex<State>>>;

/// Whoever locks a state holds this first. It is held across a fork, so the child finds all unlocked.
static REGISTRY: Mutex<Registry> = Mutex::new(Vec::new());

thread_local! {
    static HELD_FOR_FORK: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
}

pub(super) fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn register(counters: &Counters) {
    static HOOKS: Once = Once::new();
    // SAFETY: the functions take nothing, return nothing, and cannot unwind into C.
    HOOKS.call_once(|| unsafe {
        libc::atexit(save_all);
        #[cfg(unix)]
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    let mut registry = lock();
    registry.retain(|state| state.strong_count() > 0);
    registry.push(Arc::downgrade(&counters.0));
}

fn all() -> Vec<Counters> {
    lock().iter().filter_map(Weak::upgrade).map(Counters).collect()
}

extern "C" fn save_all() {
    for error in all().iter().filter_map(|counters| counters.save_news().err()) {
        let _ = writeln!(std::io::stderr(), "codealign: {error}");
    }
}

extern "C" fn before_fork() {
    let _ = HELD_FOR_FORK.try_with(|held| held.set(Some(lock())));
}

extern "C" fn in_parent() {
    let _ = HELD_FOR_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    if HELD_FOR_FORK.try_with(Cell::take).is_ok() {
        all().iter().for_each(Counters::leave_to_parent);
    }
}
