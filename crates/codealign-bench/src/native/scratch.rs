//! A temporary folder and a process group that go when this process does, however it ends.

use anyhow::{Context, Result};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Waits for its input to close, ends the others in its group, and removes the folder.
const JANITOR: &str = r#"trap '' TERM; read _; kill -TERM 0; rm -rf -- "$1"; kill -KILL 0"#;

pub(crate) struct Scratch {
    folder: PathBuf,
    janitor: Child,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("codealign")
            .tempdir()
            .context("cannot make a temporary folder")?;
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
        Ok(Self { folder: path, janitor })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Makes `command`, and all that it starts, end with us.
    pub fn adopt(&self, command: &mut Command) {
        command.process_group(self.janitor.id() as i32);
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.janitor.wait();
    }
}
