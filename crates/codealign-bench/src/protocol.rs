//! How each run of a kernel is made, checked and read.

use crate::Metric;
use crate::process::last_words_in;
use anyhow::{Context, Result, ensure};
use codealign_driver::run::tied_to_parent;
use codealign_driver::temporary_file;
use serde::{Deserialize, Serialize};
use std::process::{Command, Stdio};

/// What is asked of the outputs of a kernel's variants, unless figures are read from them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputCheck {
    /// They must be equal, unless the baseline's differs from run to run.
    #[default]
    IfRepeatable,
    /// They must be equal.
    Equal,
    /// Nothing.
    None,
}

/// How each run of a kernel is made, checked and read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Protocol {
    /// What is compared.
    pub metric: Metric,
    /// What is asked of its output.
    pub output_check: OutputCheck,
    /// A shell command that runs before each run, untimed.
    pub prepare: Option<String>,
    /// Whether it may exit with another status than 0, if that is always the same.
    pub ignores_failure: bool,
}

impl Protocol {
    pub(crate) fn prepare_for_a_run(&self) -> Result<()> {
        let Some(command) = &self.prepare else { return Ok(()) };
        let mut errors = temporary_file()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", command]).stdin(Stdio::null()).stdout(Stdio::null());
        shell.stderr(errors.try_clone()?);
        let status = tied_to_parent(&mut shell).status().context("cannot start /bin/sh")?;
        ensure!(status.success(), "--prepare failed ({status}){}", last_words_in(&mut errors)?);
        Ok(())
    }
}
