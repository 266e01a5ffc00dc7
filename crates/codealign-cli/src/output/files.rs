//! Output files, which are replaced whole or not at all.

use super::{print, write_stream};
use anyhow::{Context, Result, ensure};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// Writes `text` to `path`, or with none to standard output.
pub fn write_or_print(path: Option<&Path>, text: &str) -> Result<()> {
    path.map_or_else(|| print(text), |path| write_file(path, text.as_bytes()))
}

/// Replaces `path` whole or not at all. `-` is standard output.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    write_files(&[(path, bytes)])
}

/// The same for several files, none of which is replaced until all have been written.
pub fn write_files(files: &[(&Path, &[u8])]) -> Result<()> {
    let stage = |&(path, bytes): &(&Path, &[u8])| {
        if path == "-" {
            return write_stream(io::stdout().lock(), bytes).map(|()| None);
        }
        stage(path, bytes).with_context(|| path.display().to_string())
    };
    for (file, path) in files.iter().map(stage).collect::<Result<Vec<_>>>()?.into_iter().flatten() {
        file.persist(&path)
            .map_err(|error| error.error)
            .with_context(|| path.display().to_string())?;
    }
    Ok(())
}

/// Writes `bytes` beside `path`, and returns them with the place that they are to take. A device
/// or a pipe cannot be replaced, and is written at once.
fn stage(path: &Path, bytes: &[u8]) -> io::Result<Option<(NamedTempFile, PathBuf)>> {
    let old = path.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return std::fs::write(path, bytes).map(|()| None);
    }
    let path = resolve(path)?;
    let mut file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(&path))?;
    old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
    file.as_file_mut().write_all(bytes)?;
    Ok(Some((file, path)))
}

/// `path` with its links followed. The file need not exist, but its folder must.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|error| {
        match std::path::absolute(path)?.parent().zip(path.file_name()) {
            Some((folder, name)) => Ok(folder.canonicalize()?.join(name)),
            None => Err(error),
        }
    })
}

/// Fails before any work is done if an output has no place, or would replace an input or
/// another output.
pub fn check_outputs<'a>(
    inputs: impl IntoIterator<Item = &'a PathBuf>,
    outputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let inputs: Vec<_> = inputs.into_iter().filter_map(|input| input.canonicalize().ok()).collect();
    let mut taken = Vec::new();
    for output in outputs.into_iter().filter(|&output| output != "-") {
        let name = output.display();
        ensure!(!output.is_dir(), "{name}: is a folder");
        if output.exists() && !output.is_file() {
            continue;
        }
        let place = resolve(output).with_context(|| name.to_string())?;
        ensure!(!inputs.contains(&place), "{name}: the output would replace the input");
        ensure!(!taken.contains(&place), "{name}: one output would replace another");
        tempfile::tempfile_in(place.parent().unwrap_or(&place))
            .with_context(|| name.to_string())?;
        taken.push(place);
    }
    Ok(())
}
