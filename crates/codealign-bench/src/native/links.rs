//! Watches a build, and keeps what is needed to run each of its links again.
//!
//! A linker is known by what it does: it reads an object, and writes a program or a shared library. Its command
//! line is never interpreted.

use super::files::{Fingerprint, Kind, Stamp};
use super::trace::{Attention, Observer, Process, Usage};
use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// How a process was started.
#[derive(Clone, Debug)]
pub(super) struct Invocation {
    pub program: PathBuf,
    /// With the name that it was started by, which tells lld what to be.
    pub arguments: Vec<OsString>,
    pub environment: Vec<OsString>,
    pub folder: PathBuf,
}

/// A file that a linker read.
#[derive(Clone, Debug)]
pub(super) struct Input {
    /// As the linker named it.
    pub path: PathBuf,
    /// Our copy, or the file itself if it is the system's.
    pub kept: PathBuf,
    pub kind: Kind,
    /// Whether it lies outside the project, and no build has changed it.
    pub is_the_systems: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Link {
    pub linker: Invocation,
    /// In the order that they were first opened.
    pub inputs: Vec<Input>,
    /// The paths that it tried, and that were not there.
    pub absent: HashSet<PathBuf>,
    pub output: PathBuf,
    pub result: Fingerprint,
}

/// A process that may turn out to be a linker.
struct Candidate {
    invocation: Invocation,
    paths: Vec<(PathBuf, Usage)>,
}

#[derive(PartialEq, Eq, Hash)]
struct FileVersion {
    device: u64,
    inode: u64,
    len: u64,
    changed: Stamp,
}

pub(super) struct LinkWatcher<'a> {
    project: &'a Path,
    /// When the first build began.
    since: Stamp,
    store: PathBuf,
    /// One copy of each version of a file serves every link that read it.
    copies: HashMap<FileVersion, PathBuf>,
    candidates: HashMap<Process, Candidate>,
    sanitised_programs: HashMap<PathBuf, bool>,
    pub links: Vec<Link>,
}

impl<'a> LinkWatcher<'a> {
    /// Keeps its copies in the folder `store`.
    pub fn new(project: &'a Path, since: Stamp, store: PathBuf) -> Self {
        Self {
            project,
            since,
            store,
            copies: HashMap::new(),
            candidates: HashMap::new(),
            sanitised_programs: HashMap::new(),
            links: Vec::new(),
        }
    }

    fn keep(&mut self, path: PathBuf, kind: Kind) -> Result<Input> {
        let file = path.metadata()?;
        let changed = Stamp::of_last_change(&file);
        if changed < self.since && !path.canonicalize()?.starts_with(self.project) {
            return Ok(Input { kept: path.clone(), path, kind, is_the_systems: true });
        }
        let version =
            FileVersion { device: file.dev(), inode: file.ino(), len: file.len(), changed };
        let unused = self.store.join(self.copies.len().to_string());
        let kept = self.copies.entry(version).or_insert(unused).clone();
        if !kept.exists() {
            std::fs::copy(&path, &kept)?;
        }
        Ok(Input { path, kept, kind, is_the_systems: false })
    }

    /// LeakSanitizer traces its own process as that ends, which it cannot while we do.
    fn is_sanitised(&mut self, program: &Path) -> bool {
        let has_runtime = || {
            let cache = object::ReadCache::new(std::fs::File::open(program).ok()?);
            let file = object::File::parse(&cache).ok()?;
            let mut names = file.dynamic_symbols().chain(file.symbols()).flat_map(|it| it.name());
            Some(names.any(|name| ["__asan_init", "__lsan_init"].contains(&name)))
        };
        let is_new = program.metadata().is_ok_and(|it| Stamp::of_last_change(&it) >= self.since);
        if is_new {
            // The build may have made another program under this name since.
            return has_runtime() == Some(true);
        }
        *self
            .sanitised_programs
            .entry(program.into())
            .or_insert_with(|| has_runtime() == Some(true))
    }
}

impl Invocation {
    fn of(process: Process) -> Option<Self> {
        let words = |name| {
            let bytes = std::fs::read(process.entry(name)).ok()?;
            let Some(bytes) = bytes.strip_suffix(&[0]) else { return Some(Vec::new()) };
            Some(bytes.split(|&byte| byte == 0).map(|it| OsStr::from_bytes(it).into()).collect())
        };
        Some(Self {
            program: process.entry("exe").read_link().ok()?,
            arguments: words("cmdline")?,
            environment: words("environ")?,
            folder: process.entry("cwd").read_link().ok()?,
        })
    }

    /// Following a process's calls slows it, so only those that could be given an object are followed.
    fn may_link(&self) -> bool {
        self.arguments.iter().skip(1).any(|word| {
            ["@", "-l", "-T", "--script"]
                .iter()
                .any(|it| word.as_bytes().starts_with(it.as_bytes()))
                || Kind::of(&self.folder.join(word)) == Some(Kind::LinkerInput)
        })
    }
}

impl Observer for LinkWatcher<'_> {
    fn started(&mut self, process: Process) -> Attention {
        self.candidates.remove(&process);
        let Some(invocation) = Invocation::of(process) else { return Attention::Children };
        if self.is_sanitised(&invocation.program) {
            return Attention::None;
        }
        if !invocation.may_link() {
            return Attention::Children;
        }
        self.candidates.insert(process, Candidate { invocation, paths: Vec::new() });
        Attention::Paths
    }

    fn names(&mut self, process: Process, path: &Path, usage: Usage) -> Result<Option<PathBuf>> {
        if let Some(candidate) = self.candidates.get_mut(&process) {
            candidate.paths.push((path.into(), usage));
        }
        Ok(None)
    }

    fn succeeded(&mut self, process: Process) -> Result<()> {
        let Some(Candidate { invocation, paths }) = self.candidates.remove(&process) else {
            return Ok(());
        };
        let used =
            |wanted| paths.iter().filter(move |(_, own)| *own == wanted).map(|(path, _)| path);
        let Some(output) = used(Usage::Write).find(|it| Kind::of(it) == Some(Kind::Module)) else {
            return Ok(());
        };
        if !used(Usage::Read).any(|path| Kind::of(path) == Some(Kind::LinkerInput)) {
            return Ok(());
        }
        let mut seen: HashSet<_> = used(Usage::Write).collect();
        let mut inputs = Vec::new();
        let mut absent = HashSet::new();
        for path in used(Usage::Read).chain(used(Usage::Inspect)).filter(|&it| seen.insert(it)) {
            if let Some(kind) = Kind::of(path) {
                let context = || format!("cannot keep {} for linking again", path.display());
                inputs.push(self.keep(path.clone(), kind).with_context(context)?);
            } else if !path.exists() {
                absent.insert(path.clone());
            }
        }
        let result = Fingerprint::of(output)?;
        self.links.push(Link {
            linker: invocation,
            inputs,
            absent,
            output: output.clone(),
            result,
        });
        Ok(())
    }
}
