//! Finds the files that a run reads, by tracing it once.

use super::files::Kind;
use super::trace::{Attention, Mode, Observer, Process, Usage, trace};
use crate::Kernel;
use crate::process::Launch;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

/// A file that a run read, and did not change.
pub(super) struct Load {
    pub kind: Kind,
    /// The paths that it was opened by.
    pub names: Vec<PathBuf>,
}

pub(super) struct Loads {
    /// By their real paths.
    pub files: BTreeMap<PathBuf, Load>,
    pub status: ExitStatus,
}

#[derive(Default)]
struct Paths {
    read: BTreeSet<PathBuf>,
    written: BTreeSet<PathBuf>,
}

impl Observer for Paths {
    fn started(&mut self, process: Process) -> Attention {
        self.read.extend(process.entry("exe").read_link());
        Attention::Paths
    }

    fn names(&mut self, _: Process, path: &Path, usage: Usage) -> Result<Option<PathBuf>> {
        match usage {
            Usage::Read => _ = self.read.insert(path.into()),
            Usage::Write => _ = self.written.insert(path.into()),
            Usage::Inspect | Usage::Resolve => {}
        }
        Ok(None)
    }
}

impl Loads {
    pub fn of(launch: &Launch, kernel: &Kernel, limit: Option<Duration>) -> Result<Self> {
        kernel.protocol.prepare_for_a_run()?;
        let mut command = launch.command(kernel.sandbox.stdin.as_deref())?;
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut paths = Paths::default();
        paths.read.insert(std::path::absolute(&launch.program)?);
        let status = trace(command, Mode::Confined { limit }, &mut paths)?;

        let written: BTreeSet<_> = paths.written.iter().flat_map(|it| it.canonicalize()).collect();
        let mut files = BTreeMap::new();
        for name in paths.read {
            if let Some(kind) = Kind::of(&name)
                && let Ok(file) = name.canonicalize()
                && !written.contains(&file)
            {
                files.entry(file).or_insert(Load { kind, names: Vec::new() }).names.push(name);
            }
        }
        Ok(Self { files, status })
    }

    /// The programs and the libraries.
    pub fn modules(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|(_, load)| load.kind == Kind::Module).map(|(file, _)| file)
    }
}
