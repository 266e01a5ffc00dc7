//! Runs a link again, by the very same command. Only what the linker finds when it opens a file is changed, and
//! whatever it writes goes to a folder of ours.

use super::files::Kind;
use super::links::Link;
use super::trace::{Attention, Mode, Observer, Process, Usage, trace};
use crate::process::last_words_in;
use anyhow::{Result, ensure};
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// What the linker is to find.
#[derive(Default)]
pub(super) struct Substitutes {
    /// For some of the inputs, by their kept copies.
    pub inputs: HashMap<PathBuf, PathBuf>,
    /// For the objects that LTO makes during the link, in the order that the linker opens them. Where this list
    /// ends, copies of the rest are added to it.
    pub generated: Vec<PathBuf>,
}

struct Redirection<'a> {
    link: &'a Link,
    found: HashMap<&'a Path, &'a Path>,
    generated: &'a mut Vec<PathBuf>,
    store: &'a Path,
    /// Where the link's own files go.
    writes: &'a Path,
    written: HashMap<PathBuf, PathBuf>,
    linker: Option<Process>,
    opened_generated: HashSet<PathBuf>,
}

/// Makes `output`. `store` is a folder for the copies of generated objects.
pub(super) fn replay(
    link: &Link,
    substitutes: &mut Substitutes,
    store: &Path,
    output: &Path,
) -> Result<()> {
    let writes = tempfile::tempdir_in(store)?;
    if output.exists() {
        std::fs::remove_file(output)?;
    }
    let found = link
        .inputs
        .iter()
        .map(|input| (&*input.path, &**substitutes.inputs.get(&input.kept).unwrap_or(&input.kept)));
    let mut redirection = Redirection {
        link,
        found: found.collect(),
        generated: &mut substitutes.generated,
        store,
        writes: writes.path(),
        written: HashMap::from([(link.output.clone(), output.into())]),
        linker: None,
        opened_generated: HashSet::new(),
    };

    let linker = &link.linker;
    let variables = linker.environment.iter().filter_map(|variable| {
        let bytes = variable.as_bytes();
        let (name, value) = bytes.split_at(memchr::memchr(b'=', bytes)?);
        Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
    });
    let mut errors = tempfile::tempfile_in(store)?;
    let mut command = Command::new(&linker.program);
    command.arg0(&linker.arguments[0]).args(&linker.arguments[1..]).env_clear().envs(variables);
    // The build may have removed the folder that it linked in.
    let stand_in = writes.path().join("folder");
    std::fs::create_dir(&stand_in)?;
    command.current_dir(if linker.folder.is_dir() { &linker.folder } else { &stand_in });
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?);
    let status = trace(command, Mode::Confined { limit: None }, &mut redirection)?;
    ensure!(status.success(), "the linker failed ({status}){}", last_words_in(&mut errors)?);
    Ok(())
}

impl Redirection<'_> {
    /// `file` is an object that the link has made, and that the linker now opens for the first time.
    fn exchange_generated(&mut self, file: &Path) -> Result<()> {
        let index = self.opened_generated.len();
        self.opened_generated.insert(file.into());
        if let Some(substitute) = self.generated.get(index) {
            std::fs::copy(substitute, file)?;
        } else {
            let copy = self.store.join(format!("generated-{index}"));
            std::fs::copy(file, &copy)?;
            self.generated.push(copy);
        }
        Ok(())
    }
}

impl Observer for Redirection<'_> {
    fn started(&mut self, process: Process) -> Attention {
        self.linker.get_or_insert(process);
        Attention::Paths
    }

    fn names(&mut self, process: Process, path: &Path, usage: Usage) -> Result<Option<PathBuf>> {
        let path = match path.strip_prefix(self.writes.join("folder")) {
            Ok(within) => &self.link.linker.folder.join(within),
            Err(_) => path,
        };
        if usage == Usage::Write && !self.written.contains_key(path) {
            self.written.insert(path.into(), self.writes.join(self.written.len().to_string()));
        }
        if let Some(ours) = self.written.get(path).cloned() {
            let is_generated = usage == Usage::Read
                && Some(process) == self.linker
                && !self.opened_generated.contains(&ours)
                && Kind::of(&ours) == Some(Kind::LinkerInput);
            if is_generated {
                self.exchange_generated(&ours)?;
            }
            return Ok(Some(ours));
        }
        // Some linkers go by where a symbolic link leads, and our copies are no links.
        if usage == Usage::Resolve && path.exists() {
            return Ok(None);
        }
        if let Some(&substitute) = self.found.get(path) {
            return Ok((substitute != path).then(|| substitute.into()));
        }
        if self.link.absent.contains(path) {
            return Ok(path.exists().then(|| self.writes.join("absent")));
        }
        let is_a_lost_folder = !path.exists()
            && self.found.keys().chain([&&*self.link.output]).any(|file| file.starts_with(path));
        Ok(is_a_lost_folder.then(|| self.writes.into()))
    }
}
