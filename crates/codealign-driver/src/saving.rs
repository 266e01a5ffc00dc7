//! Saves the counts of a program that runs here, however this process ends.

use anyhow::Result;
use codealign::{Counters, Policy, check_profile_output};

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone)]
pub(crate) struct Saver {
    counters: Arc<Mutex<Vec<Counters>>>,
}

impl Saver {
    /// `None` if `policy` writes no profile. Fails now if it could not be written later.
    pub fn new(policy: &Policy) -> Result<Option<Self>> {
        if policy.profile_output().is_none() {
            return Ok(None);
        }
        policy.profile_outputs().try_for_each(check_profile_output)?;
        let saver = Self { counters: Arc::default() };
        let mut signals = signal_hook::iterator::Signals::new(ending_signals())?;
        let on_signal = saver.clone();
        std::thread::spawn(move || {
            for signal in signals.forever() {
                if let Err(error) = on_signal.save() {
                    eprintln!("error: {error}");
                }
                // SAFETY: these calls take plain values, and end the process as the signal would have.
                unsafe {
                    libc::signal(signal, libc::SIG_DFL);
                    libc::raise(signal);
                }
            }
        });
        Ok(Some(saver))
    }

    pub fn watch(&self, counters: Counters) {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner).push(counters);
    }

    pub fn save(&self) -> Result<()> {
        let counters = self.counters.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(counters.iter().try_for_each(Counters::save_all)?)
    }
}

/// The signals that would end this process, and that it can go on from long enough to save.
pub(crate) fn ending_signals() -> impl Iterator<Item = i32> {
    use libc::{
        SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGPROF, SIGQUIT, SIGSYS, SIGTERM, SIGTRAP, SIGUSR1,
        SIGUSR2, SIGVTALRM, SIGXCPU, SIGXFSZ,
    };
    let signals = [
        SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGPROF, SIGQUIT, SIGSYS, SIGTERM, SIGTRAP, SIGUSR1,
        SIGUSR2, SIGVTALRM, SIGXCPU, SIGXFSZ,
    ]
    .into_iter();
    #[cfg(target_os = "linux")]
    let signals = signals
        .chain([libc::SIGIO, libc::SIGPWR, libc::SIGSTKFLT])
        .chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    // One that is ignored, as under `nohup`, must stay so.
    // SAFETY: zeros are a valid action, and with no new action the call only reads.
    signals.filter(|&signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction != libc::SIG_IGN
    })
}

/// Zeros that a forked child shares with this process, and that are never freed.
pub(crate) fn shared_counters(len: usize) -> &'static [AtomicU64] {
    const CHUNK: usize = 1 << 16;
    static FREE: Mutex<&[AtomicU64]> = Mutex::new(&[]);
    let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
    if free.len() < len {
        let len = len.max(CHUNK);
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping is aligned and zeroed, and nothing unmaps it.
        *free = unsafe {
            let start = libc::mmap(std::ptr::null_mut(), len * 8, rights, kind, -1, 0);
            assert!(start != libc::MAP_FAILED, "no memory for counters");
            std::slice::from_raw_parts(start.cast(), len)
        };
    }
    free.split_off(..len).expect("there is room")
}
