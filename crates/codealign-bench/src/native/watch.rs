//! Runs a build, and stops each linker that it starts for long enough to keep its inputs.
//!
//! Compilers find their linkers in many ways, some by absolute path, so no wrapper on `PATH` would see
//! them all. The build is traced instead. It stops only where a process starts, and the kernel ends
//! whatever is left of it when we go.

use anyhow::{Context, Result};
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

/// How a linker was started.
#[derive(Clone, Debug)]
pub(super) struct Invocation {
    pub program: PathBuf,
    /// With the name that it was started by, which tells lld what to be.
    pub arguments: Vec<OsString>,
    pub environment: Vec<OsString>,
    pub folder: PathBuf,
}

impl Invocation {
    fn of(process: i32) -> Option<Self> {
        let entry = |name: &str| Path::new("/proc").join(process.to_string()).join(name);
        let program = entry("exe").read_link().ok().filter(|it| is_linker(it))?;
        let words = |name| {
            let bytes = std::fs::read(entry(name)).ok()?;
            let words = bytes.strip_suffix(&[0]).unwrap_or_default().split(|&byte| byte == 0);
            Some(words.map(|word| OsStr::from_bytes(word).to_owned()).collect())
        };
        Some(Self {
            program,
            arguments: words("cmdline")?,
            environment: words("environ")?,
            folder: entry("cwd").read_link().ok()?,
        })
    }
}

/// Such as `ld`, `x86_64-linux-gnu-ld.bfd`, `ld.lld-19` or `rust-lld`.
fn is_linker(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    name.split(['-', '.']).any(|part| ["ld", "lld", "mold"].contains(&part))
        && !name.contains(".so")
}

/// Runs `build`. `begin` hears of each linker before it has read anything, and `end` gets what
/// `begin` returned once that linker has succeeded.
pub(super) fn watch<T>(
    mut build: Command,
    mut begin: impl FnMut(Invocation) -> Result<Option<T>> + Send,
    mut end: impl FnMut(T) + Send,
) -> Result<ExitStatus> {
    // SAFETY: the closure makes one system call.
    unsafe {
        build.pre_exec(|| trace::request(trace::TRACE_ME, 0, 0));
    }
    // A tracer is a thread. This one waits for no child of any other, and its end kills what it traces.
    let tracer = move || {
        let root =
            build.spawn().context("cannot watch the build, which takes ptrace on Linux")?.id()
                as i32;
        let (mut seen, mut links) = (HashSet::new(), HashMap::new());
        loop {
            let (process, status) = trace::wait()?;
            if !libc::WIFSTOPPED(status) {
                seen.remove(&process);
                links.remove(&process).filter(|_| status == 0).into_iter().for_each(&mut end);
                if process == root {
                    return Ok(ExitStatus::from_raw(status));
                }
                continue;
            }
            let (is_new, event) = (seen.insert(process), status >> 16);
            if is_new && process == root {
                trace::request(trace::SET_OPTIONS, process, trace::OPTIONS)?;
            } else if event == trace::EXEC_EVENT {
                links.remove(&process);
                let begun = Invocation::of(process).map_or(Ok(None), &mut begin)?;
                links.extend(begun.map(|link| (process, link)));
            }
            // A first stop is for our sake, and so is an event. Other signals are the process's own.
            let signal = if is_new || event != 0 { 0 } else { libc::WSTOPSIG(status) };
            // It may have been killed meanwhile, which the next wait shows.
            let _ = trace::request(trace::CONTINUE, process, signal as usize);
        }
    };
    std::thread::scope(|scope| scope.spawn(tracer).join().expect("the tracer does not panic"))
}

/// Linux's numbers, which are the same on every architecture.
mod trace {
    use std::io;

    pub const TRACE_ME: u32 = 0;
    pub const CONTINUE: u32 = 7;
    pub const SET_OPTIONS: u32 = 0x4200;
    /// Follow `fork`, `vfork`, `clone` and `exec`, and kill when the tracer ends.
    pub const OPTIONS: usize = 0x2 | 0x4 | 0x8 | 0x10 | 0x10_0000;
    pub const EXEC_EVENT: i32 = 4;
    /// Threads too, and only those that this thread traces.
    const WAIT_FLAGS: i32 = 0x4000_0000 | 0x2000_0000;

    #[cfg(target_os = "linux")]
    pub fn request(request: u32, process: i32, data: usize) -> io::Result<()> {
        // SAFETY: none of our requests reads or writes memory.
        let result = unsafe { libc::ptrace(request as _, process, 0usize, data) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn request(_: u32, _: i32, _: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The next process that stopped or ended, and how.
    pub fn wait() -> io::Result<(i32, i32)> {
        let mut status = 0;
        // SAFETY: `status` is a live integer.
        let process = unsafe { libc::waitpid(-1, &mut status, WAIT_FLAGS) };
        if process < 0 { Err(io::Error::last_os_error()) } else { Ok((process, status)) }
    }
}
