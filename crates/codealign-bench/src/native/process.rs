//! Runs a native program once, in a worker.

use anyhow::{Context, Result, ensure};
use codealign_driver::run::tied_to_parent;
use codealign_driver::wasm::Sandbox;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// Runs `program` under the name `word`. Returns its time, and a checksum of its standard output.
pub(crate) fn run(program: &Path, word: &Path, given: &Sandbox) -> Result<(Duration, u32)> {
    // With files, nothing else needs to run while it does.
    let [mut input, mut output, mut errors] =
        [tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?];
    input.write_all(given.stdin.as_deref().unwrap_or_default())?;
    input.rewind()?;
    let mut command = Command::new(program);
    command.arg0(word).args(&given.args).envs(given.env.iter().cloned());
    // The build's own libraries lie beside it, and must be found ahead of those in the build's folder.
    let folder = program.parent().context("a program is in a folder")?;
    if folder.read_dir()?.count() > 1 {
        let others = std::env::var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty());
        let folders = others.iter().flat_map(std::env::split_paths);
        command.env(
            "LD_LIBRARY_PATH",
            std::env::join_paths([folder.to_owned()].into_iter().chain(folders))?,
        );
    }
    tied_to_parent(command.stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?));
    let began = Instant::now();
    let status = command.status().context("cannot start the program")?;
    let time = began.elapsed();
    let (file, mut bytes) = (if status.success() { &mut output } else { &mut errors }, Vec::new());
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    ensure!(status.success(), "the program failed ({status}){}", crate::worker::last_words(&bytes));
    Ok((time, crc32fast::hash(&bytes)))
}
