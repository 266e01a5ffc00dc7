//! Runs a command under `ptrace`, and tells an [`Observer`] which files its processes name.
//!
//! Compilers find their linkers in many ways, linkers find their inputs in many more, and so do programs their
//! libraries. What they ask of the kernel shows all of that, with no grammar to know.

mod calls;
mod kernel;

use anyhow::{Context, Result, ensure};
pub(super) use calls::Usage;
use kernel::{Event, Request};
use std::collections::HashMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;

/// A process, from one `exec` to the next. Its threads count as it, and so do its forks until they `exec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Process(i32);

impl Process {
    /// One of its entries in `/proc`.
    pub fn entry(self, name: &str) -> PathBuf {
        PathBuf::from(format!("/proc/{}/{name}", self.0))
    }
}

/// How closely to follow a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attention {
    /// Every path that it names.
    Paths,
    /// Only the processes that it starts.
    Children,
    /// Not at all.
    None,
}

/// What is being traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// A build. Only the processes that the observer picks are slowed, and daemons outlive it.
    Build,
    /// A command whose every path is seen, and may be changed. A seccomp filter makes that cheap. It cannot be
    /// lifted, so whatever the command leaves running is ended.
    Confined {
        /// When to give up.
        limit: Option<Duration>,
    },
}

pub(super) trait Observer: Send {
    /// `process` has just started its program.
    fn started(&mut self, process: Process) -> Attention;

    /// It is about to use the absolute `path`. Returns another to use in its place, if it is to.
    fn names(&mut self, process: Process, path: &Path, usage: Usage) -> Result<Option<PathBuf>>;

    /// It has succeeded, and its parent does not know yet.
    fn succeeded(&mut self, _process: Process) -> Result<()> {
        Ok(())
    }
}

/// A thread that is traced.
struct Task {
    process: Process,
    attention: Attention,
    /// Whether the stop that every new task makes is still to come.
    is_new: bool,
    /// The arguments that were changed for the call that it is in, with their own values.
    changed_arguments: Vec<(usize, u64)>,
}

struct Tracer<'a> {
    mode: Mode,
    observer: &'a mut dyn Observer,
    root: i32,
    tasks: HashMap<i32, Task>,
}

pub(super) fn trace(
    mut command: Command,
    mode: Mode,
    observer: &mut dyn Observer,
) -> Result<ExitStatus> {
    let filter = (mode != Mode::Build).then(|| kernel::Filter::stopping_at(calls::numbers()));
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            kernel::request(Request::TraceMe, 0, 0)?;
            filter.as_ref().map_or(Ok(()), kernel::Filter::install)
        });
    }
    // A tracer is a thread. This one waits for no child of any other, and its end kills what it traces.
    let tracer = move || {
        let program = command.get_program().display().to_string();
        let child = command.spawn().with_context(|| {
            format!("cannot start {program} under ptrace, which native builds need, on Linux")
        })?;
        let root = child.id() as i32;
        let (_running, watchdog) = mpsc::channel::<()>();
        let watchdog = match mode {
            Mode::Confined { limit: Some(limit) } => Some(std::thread::spawn(move || {
                let is_late = watchdog.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout);
                is_late && kernel::signal(root, libc::SIGKILL).is_ok()
            })),
            _ => None,
        };
        let status = Tracer { mode, observer, root, tasks: HashMap::new() }.run()?;
        drop(_running);
        let was_killed = watchdog.is_some_and(|it| it.join().expect("it does not panic"));
        ensure!(!was_killed, "{program} ran for longer than --timeout");
        Ok(status)
    };
    std::thread::scope(|scope| scope.spawn(tracer).join().expect("the tracer does not panic"))
}

impl Tracer<'_> {
    fn run(&mut self) -> Result<ExitStatus> {
        // The first stop follows the root's own `exec`.
        let (_, first) = kernel::wait()?;
        if let Event::Ended(status) = first {
            return Ok(ExitStatus::from_raw(status));
        }
        kernel::request(Request::SetOptions, self.root, kernel::OPTIONS)?;
        self.begin_program(self.root);
        loop {
            let (id, event) = kernel::wait()?;
            if let Event::Ended(status) = event {
                self.tasks.remove(&id);
                if id == self.root {
                    self.end_the_rest();
                    return Ok(ExitStatus::from_raw(status));
                }
            } else {
                self.handle(id, event)?;
            }
        }
    }

    fn begin_program(&mut self, id: i32) {
        let process = Process(id);
        let attention = self.observer.started(process);
        // The root must stay, since its end is ours.
        if attention == Attention::None && id != self.root {
            self.tasks.remove(&id);
            let _ = kernel::request(Request::Detach, id, 0);
            return;
        }
        let task = Task { process, attention, is_new: false, changed_arguments: Vec::new() };
        self.tasks.insert(id, task);
        self.resume(id, 0);
    }

    /// A new task belongs to the one that made it. Either of them may be the first to stop.
    fn adopt(&mut self, id: i32) {
        if self.tasks.contains_key(&id) {
            return;
        }
        let maker = kernel::maker_of(id).and_then(|maker| self.tasks.get(&maker));
        let process = maker.map_or(Process(id), |it| it.process);
        let attention = maker.map_or(Attention::Children, |it| it.attention);
        self.tasks
            .insert(id, Task { process, attention, is_new: true, changed_arguments: Vec::new() });
    }

    fn handle(&mut self, id: i32, event: Event) -> Result<()> {
        self.adopt(id);
        let task = self.tasks.get_mut(&id).expect("it was adopted");
        let mut signal = 0;
        match event {
            Event::Executed => {
                self.begin_program(id);
                return Ok(());
            }
            Event::Made(child) => self.adopt(child),
            Event::Ending(status) => {
                if status == 0 && task.process == Process(id) {
                    self.observer.succeeded(task.process)?;
                }
                self.tasks.remove(&id);
            }
            Event::Call if !task.changed_arguments.is_empty() => {
                // Compiled code counts on the kernel to keep those registers.
                let _ = kernel::set_arguments(id, &std::mem::take(&mut task.changed_arguments));
            }
            Event::Call => self.examine_call(id)?,
            Event::Signalled(libc::SIGSTOP) if task.is_new => task.is_new = false,
            Event::Signalled(own) => signal = own,
            Event::Ended(_) => {}
        }
        self.resume(id, signal);
        Ok(())
    }

    fn examine_call(&mut self, id: i32) -> Result<()> {
        let Some(call) = kernel::entered_call(id) else { return Ok(()) };
        let task = self.tasks.get_mut(&id).expect("it was adopted");
        let mut replacements = Vec::new();
        for named in calls::paths(id, &call) {
            if let Some(other) = self.observer.names(task.process, &named.path, named.usage)? {
                let address = kernel::write_path(id, &call, replacements.len(), &other)
                    .context("cannot redirect a traced process")?;
                replacements.push((named.argument, address));
                task.changed_arguments.push((named.argument, call.arguments[named.argument]));
            }
        }
        if !replacements.is_empty() {
            kernel::set_arguments(id, &replacements).context("cannot redirect a traced process")?;
        }
        Ok(())
    }

    fn resume(&self, id: i32, signal: i32) {
        let stops_at_calls = self.tasks.get(&id).is_some_and(|task| match self.mode {
            Mode::Build => task.attention == Attention::Paths,
            Mode::Confined { .. } => !task.changed_arguments.is_empty(),
        });
        let request = if stops_at_calls { Request::ContinueToCall } else { Request::Continue };
        // It may have been killed meanwhile, which the next wait shows.
        let _ = kernel::request(request, id, signal as usize);
    }

    /// Lets a build's daemons go. Only a task that has stopped can be detached.
    fn end_the_rest(&mut self) {
        if self.mode != Mode::Build {
            return;
        }
        self.tasks.retain(|&id, task| task.is_new || kernel::signal(id, libc::SIGSTOP).is_ok());
        while !self.tasks.is_empty() {
            let Ok((id, event)) = kernel::wait() else { return };
            let mut signal = 0;
            match event {
                Event::Signalled(libc::SIGSTOP) | Event::Ending(_) | Event::Ended(_) => {
                    self.tasks.remove(&id);
                    let _ = kernel::request(Request::Detach, id, 0);
                    continue;
                }
                Event::Made(child) => self.adopt(child),
                Event::Signalled(own) => signal = own,
                Event::Executed | Event::Call => {}
            }
            let _ = kernel::request(Request::Continue, id, signal as usize);
        }
    }
}
