//! Linux's interface for tracing. Its numbers are the same on x86-64 and on aarch64.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy)]
pub(super) enum Request {
    TraceMe = 0,
    Continue = 7,
    Detach = 17,
    ContinueToCall = 24,
    SetOptions = 0x4200,
    GetEventMessage = 0x4201,
    GetRegisters = 0x4204,
    SetRegisters = 0x4205,
    GetCallInfo = 0x420e,
}

/// Mark stops at calls; follow `fork`, `vfork`, `clone` and `exec`; stop at an exit, and where a filter asks; and
/// kill when the tracer ends.
pub(super) const OPTIONS: usize = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x40 | 0x80 | 0x10_0000;

const LONGEST_PATH: usize = 4096;

/// Why a task has stopped.
#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    /// It has made this other task.
    Made(i32),
    Executed,
    /// It enters or leaves a system call.
    Call,
    Signalled(i32),
    /// It is about to end with this wait status.
    Ending(i32),
    Ended(i32),
}

/// # Safety
///
/// `address` and `data` must be what the request takes.
unsafe fn ptrace(request: Request, task: i32, address: usize, data: usize) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: the caller has seen to that.
    if unsafe { libc::ptrace(request as _, task, address, data) } < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
    #[cfg(not(target_os = "linux"))]
    Err(io::ErrorKind::Unsupported.into())
}

/// For a request that takes a plain number.
pub(super) fn request(request: Request, task: i32, data: usize) -> io::Result<()> {
    // SAFETY: those requests touch no memory.
    unsafe { ptrace(request, task, 0, data) }
}

/// Sends `signal` to one thread.
pub(super) fn signal(task: i32, signal: i32) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes plain numbers.
    if unsafe { libc::syscall(libc::SYS_tkill, task, signal) } == 0 {
        return Ok(());
    }
    Err(io::Error::last_os_error())
}

/// The next of this thread's tasks to stop or end.
pub(super) fn wait() -> io::Result<(i32, Event)> {
    const THREADS_TOO: i32 = 0x4000_0000;
    const ONLY_THIS_THREADS: i32 = 0x2000_0000;
    const CALL_MARK: i32 = libc::SIGTRAP | 0x80;
    let mut status = 0;
    // SAFETY: `status` is a live integer.
    let task = unsafe { libc::waitpid(-1, &mut status, THREADS_TOO | ONLY_THIS_THREADS) };
    if task < 0 {
        return Err(io::Error::last_os_error());
    }
    let message = || {
        let mut message = u64::MAX;
        // SAFETY: the kernel writes one word. If the task has been killed meanwhile, it writes none.
        let _ = unsafe { ptrace(Request::GetEventMessage, task, 0, &raw mut message as usize) };
        message as i32
    };
    const FORK: i32 = 1;
    const CLONE: i32 = 3;
    const EXEC: i32 = 4;
    const EXIT: i32 = 6;
    const SECCOMP: i32 = 7;
    let event = match status >> 16 {
        _ if !libc::WIFSTOPPED(status) => Event::Ended(status),
        FORK..=CLONE => Event::Made(message()),
        EXEC => Event::Executed,
        EXIT => Event::Ending(message()),
        SECCOMP => Event::Call,
        _ if libc::WSTOPSIG(status) == CALL_MARK => Event::Call,
        _ => Event::Signalled(libc::WSTOPSIG(status)),
    };
    Ok((task, event))
}

/// The leader of `task`'s threads, or if it is the leader, its parent.
pub(super) fn maker_of(task: i32) -> Option<i32> {
    let status = std::fs::read_to_string(format!("/proc/{task}/status")).ok()?;
    let field = |name| status.lines().find_map(|it| it.strip_prefix(name)?.trim().parse().ok());
    field("Tgid:").filter(|&leader| leader != task).or_else(|| field("PPid:"))
}

/// The kernel's `ptrace_syscall_info`, as it is on the way into a call.
#[repr(C)]
#[derive(Default)]
pub(super) struct Call {
    stage: u8,
    architecture: u32,
    instruction_pointer: u64,
    stack_pointer: u64,
    pub number: u64,
    pub arguments: [u64; 6],
}

/// The call that `task` is entering, unless it is leaving one, or is of another architecture.
pub(super) fn entered_call(task: i32) -> Option<Call> {
    const ENTRY: u8 = 1;
    const FILTERED: u8 = 3;
    const OURS: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
    let mut call = Call::default();
    // SAFETY: the kernel writes no more than the size that it is given.
    unsafe { ptrace(Request::GetCallInfo, task, size_of::<Call>(), &raw mut call as usize) }
        .ok()?;
    (matches!(call.stage, ENTRY | FILTERED) && call.architecture == OURS).then_some(call)
}

/// Gives each of a call's arguments, by its index, a value.
pub(super) fn set_arguments(task: i32, values: &[(usize, u64)]) -> io::Result<()> {
    const GENERAL_REGISTERS: usize = 1;
    /// Where the first four arguments are among the registers.
    const PLACES: [usize; 4] =
        if cfg!(target_arch = "x86_64") { [14, 13, 12, 7] } else { [0, 1, 2, 3] };
    let mut registers = [0u64; 34];
    let exchange = |request, registers: &mut [u64; 34]| {
        let len = if cfg!(target_arch = "x86_64") { 27 } else { 34 };
        let mut buffer = libc::iovec { iov_base: registers.as_mut_ptr().cast(), iov_len: 8 * len };
        // SAFETY: the buffer is live, and is as long as it says.
        unsafe { ptrace(request, task, GENERAL_REGISTERS, &raw mut buffer as usize) }
    };
    exchange(Request::GetRegisters, &mut registers)?;
    for &(argument, value) in values {
        registers[PLACES[argument]] = value;
    }
    exchange(Request::SetRegisters, &mut registers)
}

/// The path at `address` in `task`, unless it is empty.
pub(super) fn read_path(task: i32, address: u64) -> Option<PathBuf> {
    let mut bytes = [0; LONGEST_PATH];
    // The read is short where the mapping ends.
    let len = File::open(format!("/proc/{task}/mem")).ok()?.read_at(&mut bytes, address).ok()?;
    let end = memchr::memchr(0, &bytes[..len]).filter(|&end| end > 0)?;
    Some(OsStr::from_bytes(&bytes[..end]).into())
}

/// Puts the `nth` path for `call` on the unused part of `task`'s stack, and returns its address.
pub(super) fn write_path(task: i32, call: &Call, nth: usize, path: &Path) -> io::Result<u64> {
    const RED_ZONE: usize = 128;
    let address = call.stack_pointer - (RED_ZONE + (nth + 1) * LONGEST_PATH) as u64;
    let memory = File::options().write(true).open(format!("/proc/{task}/mem"))?;
    memory.write_all_at(&[path.as_os_str().as_bytes(), &[0]].concat(), address)?;
    Ok(address)
}

/// A seccomp filter, as the instructions of classic BPF.
pub(super) struct Filter(Vec<FilterInstruction>);

#[repr(C)]
struct FilterInstruction {
    code: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

impl Filter {
    /// Stops for the tracer at the calls with these numbers, and allows every call.
    pub fn stopping_at(numbers: impl Iterator<Item = i64>) -> Self {
        const LOAD_NUMBER: u16 = 0x20;
        const COMPARE: u16 = 0x15;
        const RETURN: u16 = 0x06;
        const TRACE: u32 = 0x7ff0_0000;
        const ALLOW: u32 = 0x7fff_0000;
        let plain =
            |code, operand| FilterInstruction { code, skip_if_true: 0, skip_if_false: 0, operand };
        let mut program = vec![plain(LOAD_NUMBER, 0)];
        for number in numbers {
            program.push(FilterInstruction { skip_if_false: 1, ..plain(COMPARE, number as u32) });
            program.push(plain(RETURN, TRACE));
        }
        program.push(plain(RETURN, ALLOW));
        Self(program)
    }

    /// Applies it to this process, and to all that it starts. It allocates nothing.
    pub fn install(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        {
            let program =
                libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr() as *mut _ };
            // SAFETY: the kernel copies the program, whose layout is its `sock_filter`'s.
            let is_installed = unsafe {
                libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
                    && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
            };
            if is_installed {
                return Ok(());
            }
        }
        Err(io::Error::last_os_error())
    }
}
