//! The command of `--run`, and one run of it.

use crate::metric::Outcome;
use anyhow::{Context, Result, ensure};
use codealign_driver::run::tied_to_parent;
use codealign_driver::temporary_file;
use codealign_driver::wasm::Sandbox;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

/// What stands for a side's folder.
pub(crate) const DIR: &str = "{dir}";
/// What stands for a placed module.
pub(crate) const CWASM: &str = "{cwasm}";

/// A program and its arguments.
#[derive(Clone, Debug)]
pub struct RunCommand {
    words: Vec<String>,
}

impl std::str::FromStr for RunCommand {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = shlex::split(text).context("it has a quote that is not closed")?;
        ensure!(!words.is_empty(), "it needs a program");
        for operator in ["<", ">", "1>", "2>", "&", "|", ";"] {
            // Blanking it out leaves the words as they were only where it is quoted.
            let spaced = format!(" {operator}");
            let blanked: Vec<_> = words.iter().map(|word| word.replace(&spaced, "  ")).collect();
            ensure!(
                shlex::split(&text.replace(&spaced, "  ")) == Some(blanked),
                "no shell reads it, so `{operator}` would be an argument. Give input with --stdin, or run `sh -c '...'`"
            );
        }
        Ok(Self { words })
    }
}

impl RunCommand {
    /// The first word.
    pub fn program(&self) -> &str {
        &self.words[0]
    }

    pub(crate) fn words(&self) -> &[String] {
        &self.words
    }

    /// Whether it, or what `given` adds to it, has `placeholder`.
    pub(crate) fn mentions(&self, given: &Sandbox, placeholder: &str) -> bool {
        let values = given.env.iter().map(|(_, value)| value);
        self.words.iter().chain(&given.args).chain(values).any(|word| word.contains(placeholder))
    }

    /// The command with the arguments and the environment of `given`, and `path` for each `placeholder`.
    pub(crate) fn launch(&self, given: &Sandbox, placeholder: &str, path: &Path) -> Launch {
        let fill = |word: &String| {
            let parts: Vec<_> = word.split(placeholder).map(OsString::from).collect();
            parts.join(path.as_os_str())
        };
        Launch {
            program: fill(&self.words[0]),
            name: fill(&self.words[0]),
            arguments: self.words[1..].iter().chain(&given.args).map(fill).collect(),
            environment: given
                .env
                .iter()
                .map(|(name, value)| (name.clone(), fill(value)))
                .collect(),
        }
    }
}

/// A process to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub program: OsString,
    /// What it is told that it is called.
    name: OsString,
    arguments: Vec<OsString>,
    environment: Vec<(String, OsString)>,
}

impl Launch {
    /// Makes its `argv[0]` the path that it is started from.
    pub fn name_by_path(&mut self) {
        self.name.clone_from(&self.program);
    }

    /// Puts `folders` first on the loader's path.
    pub fn prefer_libraries_in(&mut self, folders: impl Iterator<Item = PathBuf>) -> Result<()> {
        const VARIABLE: &str = "LD_LIBRARY_PATH";
        let mut folders: Vec<_> = folders.collect();
        if folders.is_empty() {
            return Ok(());
        }
        let given = self.environment.iter().rfind(|(name, _)| name == VARIABLE);
        let others = given.map(|(_, value)| value.clone()).or(std::env::var_os(VARIABLE));
        folders.extend(others.iter().filter(|it| !it.is_empty()).flat_map(std::env::split_paths));
        self.environment.push((VARIABLE.into(), std::env::join_paths(folders)?));
        Ok(())
    }

    pub fn command(&self, stdin: Option<&[u8]>) -> Result<Command> {
        // With files, nothing else needs to run while it does.
        let mut input = temporary_file()?;
        input.write_all(stdin.unwrap_or_default())?;
        input.rewind()?;
        let mut command = Command::new(&self.program);
        command.arg0(&self.name).args(&self.arguments).envs(self.environment.iter().cloned());
        command.stdin(input);
        Ok(command)
    }

    pub fn run(&self, stdin: Option<&[u8]>) -> Result<Outcome> {
        let mut output = temporary_file()?;
        let mut errors = temporary_file()?;
        let mut command = self.command(stdin)?;
        tied_to_parent(command.stdout(output.try_clone()?).stderr(errors.try_clone()?));
        let began = Instant::now();
        let child =
            command.spawn().with_context(|| format!("cannot start {}", self.name.display()))?;
        let mut status = 0;
        // SAFETY: the struct holds only numbers.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: both pointers are to live values.
        if unsafe { libc::wait4(child.id() as i32, &mut status, 0, &mut usage) } < 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        let wall_time = began.elapsed();
        let errors = read_all(&mut errors)?;
        let status = ExitStatus::from_raw(status);
        let status = status
            .code()
            .with_context(|| format!("the program failed ({status}){}", last_words(&errors)))?;
        let duration =
            |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
        let unit_of_memory = if cfg!(target_os = "macos") { 1 } else { 1024 };
        Ok(Outcome {
            wall_time,
            cpu_time: duration(usage.ru_utime) + duration(usage.ru_stime),
            peak_bytes: Some(usage.ru_maxrss as u64 * unit_of_memory),
            status,
            output: read_all(&mut output)?,
            errors,
        })
    }
}

fn read_all(file: &mut File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The end of what a failed program wrote to standard error, to follow a message.
pub(crate) fn last_words(errors: &[u8]) -> String {
    const MOST_BYTES: usize = 2000;
    match String::from_utf8_lossy(&errors[errors.len().saturating_sub(MOST_BYTES)..]).trim() {
        "" => String::new(),
        text => format!("; its standard error ends: {text}"),
    }
}

/// The same, where that went to a file.
pub(crate) fn last_words_in(errors: &mut File) -> Result<String> {
    Ok(last_words(&read_all(errors)?))
}

#[cfg(test)]
mod tests {
    use super::RunCommand;

    #[test]
    fn an_operator_is_refused_unless_it_is_quoted_or_within_a_word() {
        for text in ["./p < in", "./p <in", "./p | cat", "./p 2>log", "./p && ./q", "./p >out"] {
            assert!(text.parse::<RunCommand>().is_err(), "{text}");
        }
        for text in ["sh -c './p < in'", "./p '<'", "./p \\<", "./p --filter=a|b", "./p \"a > b\""]
        {
            assert!(text.parse::<RunCommand>().is_ok(), "{text}");
        }
    }
}
