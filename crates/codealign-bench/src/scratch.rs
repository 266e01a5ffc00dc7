//! A temporary folder and a process group that go when this process does, however it ends.

use crate::native::Stamp;
use anyhow::{Context, Result};
use codealign_driver::temporary_folder;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Waits for its input to close, ends the others in its group, and removes the folder.
const JANITOR: &str = r#"trap '' TERM; read _; kill -TERM 0; rm -rf -- "$1"; kill -KILL 0"#;

/// A temporary folder, which is removed even if this process is killed.
pub struct Scratch {
    folder: PathBuf,
    pub(crate) made: Stamp,
    janitor: Child,
}

impl Scratch {
    /// Makes one in the usual place for temporary files.
    pub fn new() -> Result<Self> {
        let folder = temporary_folder()?;
        let path = folder.path().canonicalize()?;
        let mut janitor = Command::new("/bin/sh");
        janitor.args(["-c", JANITOR, "codealign"]).arg(&path).process_group(0);
        let janitor = janitor
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start /bin/sh")?;
        let _ = folder.keep();
        Ok(Self { made: Stamp::now(&path)?, folder: path, janitor })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Makes `command`, and all that it starts, end with us.
    pub(crate) fn adopt<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.process_group(self.janitor.id() as i32)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.janitor.wait();
    }
}
