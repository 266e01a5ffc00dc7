//! Saves the counts of a program that runs here, however this process ends.

use anyhow::Result;
use codealign::{Counters, Policy, check_profile_output};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone)]
pub(crate) struct Saver {
    path: PathBuf,
    counters: Arc<Mutex<Vec<Counters>>>,
}

impl Saver {
    /// `None` if `policy` writes no profile. Fails now if it could not be written later.
    pub fn new(policy: &Policy) -> Result<Option<Self>> {
        let Some(path) = policy.profile_output() else { return Ok(None) };
        check_profile_output(path)?;
        let saver = Self { path: path.to_owned(), counters: Arc::default() };
        let (mut signals, on_signal) =
            (signal_hook::iterator::Signals::new(ENDING_SIGNALS)?, saver.clone());
        std::thread::spawn(move || {
            for signal in signals.forever() {
                if let Err(error) = on_signal.save() {
                    eprintln!("error: {error}");
                }
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        });
        Ok(Some(saver))
    }

    pub fn watch(&self, counters: Counters) {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner).push(counters);
    }

    pub fn save(&self) -> Result<()> {
        let counters = self.counters.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(counters.iter().try_for_each(|counters| counters.save(&self.path))?)
    }
}

pub(crate) const ENDING_SIGNALS: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// Zeros that a forked child shares with this process, and that are never freed.
pub(crate) fn shared_counters(len: usize) -> &'static [AtomicU64] {
    const CHUNK: usize = 1 << 16;
    static FREE: Mutex<&[AtomicU64]> = Mutex::new(&[]);
    let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
    if free.len() < len {
        let (len, rights, kind) = (
            len.max(CHUNK),
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
        );
        // SAFETY: a new anonymous mapping is aligned and zeroed, and nothing unmaps it.
        *free = unsafe {
            let start = libc::mmap(std::ptr::null_mut(), len * 8, rights, kind, -1, 0);
            assert!(start != libc::MAP_FAILED, "no memory for counters");
            std::slice::from_raw_parts(start.cast(), len)
        };
    }
    free.split_off(..len).expect("there is room")
}
