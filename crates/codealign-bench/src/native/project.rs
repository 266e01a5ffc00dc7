//! A build system's command, and the folders that it runs in.

use crate::process::last_words_in;
use anyhow::{Result, ensure};
use codealign_driver::temporary_file;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

/// What stands for a policy's flags in a build command.
pub(crate) const FLAGS: &str = "{flags}";
/// What stands for a placement in it.
const SEED: &str = "{seed}";

/// A program that some build system makes.
#[derive(Clone, Debug)]
pub struct Project {
    /// The shell command that builds it.
    pub build: String,
    /// Each side, or one for all.
    pub sides: Vec<Side>,
}

/// One version of a project.
#[derive(Clone, Debug)]
pub struct Side {
    /// What the user called it: a folder, or a git revision.
    pub name: PathBuf,
    /// Where it is built.
    pub folder: PathBuf,
}

/// One side's build under one policy.
#[derive(Clone, Debug)]
pub(super) struct Recipe {
    command: String,
    /// Its real path.
    pub folder: PathBuf,
    pub name: PathBuf,
}

impl Recipe {
    pub fn new(project: &Project, side: usize, flags: &str) -> Result<Self> {
        let Side { name, folder } = &project.sides[side];
        ensure!(
            flags.is_empty() || project.build.contains(FLAGS),
            "--build needs {FLAGS} in it, to say where '{flags}' goes"
        );
        let command = project.build.replace(FLAGS, flags);
        Ok(Self { command, folder: folder.canonicalize()?, name: name.clone() })
    }

    /// Whether the toolchain places the code itself.
    pub fn is_seeded(&self) -> bool {
        self.command.contains(SEED)
    }

    /// Has `run` run the build. A `seed` of 0 is the build as it is.
    pub fn build(&self, seed: u32, run: impl FnOnce(Command) -> Result<ExitStatus>) -> Result<()> {
        let command = self.command.replace(SEED, &seed.to_string());
        let mut said = temporary_file()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &command]).current_dir(&self.folder).stdin(Stdio::null());
        // Ninja puts its compilers' errors on standard output.
        shell.stdout(said.try_clone()?).stderr(said.try_clone()?);
        let status = run(shell)?;
        ensure!(
            status.success(),
            "in {}, `{command}` failed ({status}){}",
            self.name.display(),
            last_words_in(&mut said)?
        );
        Ok(())
    }

    /// What a report calls `file`.
    pub fn name_of(&self, file: &Path) -> String {
        file.strip_prefix(&self.folder).unwrap_or(file).display().to_string()
    }
}
