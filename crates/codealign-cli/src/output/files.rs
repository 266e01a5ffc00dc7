//! Where outputs go. A file is replaced whole or not at all; a stream or a device is written to.

use super::{print, write_stream};
use anyhow::{Context, Result, bail, ensure};
use atomic_write_file::AtomicWriteFile;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The name of the standard streams on a command line.
pub const STANDARD: &str = "-";
/// As in Linux.
const MOST_LINKS: usize = 40;

/// What an output's name stands for.
enum Destination {
    /// One of this process's open files, which is written where it stands.
    Stream(File),
    /// A device or a pipe, which cannot be replaced.
    Special(PathBuf),
    /// A file, with every link followed. It need not exist.
    File(PathBuf),
}

/// Equal for all names of one file.
#[derive(PartialEq)]
enum Identity {
    Inode(u64, u64),
    Absent(PathBuf),
}

impl Identity {
    /// `None` for a terminal or `/dev/null`, where nothing is kept that could be lost.
    fn of(metadata: &Metadata) -> Option<Self> {
        (!metadata.file_type().is_char_device())
            .then(|| Self::Inode(metadata.dev(), metadata.ino()))
    }
}

fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: it is a standard stream or was just seen to be open, and we close none that we inherit.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into())
}

impl Destination {
    /// Links are followed one by one, since `/dev/stdout` is a link to the stream's file, and a
    /// link may name a file that is yet to be made.
    fn of(path: &Path) -> Result<Self> {
        if path == STANDARD {
            return Ok(Self::Stream(duplicate(1)?));
        }
        ensure!(!path.is_dir(), "is a folder");
        let mut path = std::path::absolute(path)?;
        let descriptors = Path::new("/dev/fd").canonicalize().ok();
        for _ in 0..MOST_LINKS {
            let (folder, name) = path.parent().zip(path.file_name()).context("is a folder")?;
            let folder = folder.canonicalize()?;
            if let Some(descriptor) = name.to_str().and_then(|name| name.parse().ok())
                && descriptors.as_ref() == Some(&folder)
            {
                path.symlink_metadata()?;
                return Ok(Self::Stream(duplicate(descriptor)?));
            }
            let place = folder.join(name);
            match (place.metadata(), place.read_link()) {
                (_, Ok(target)) if !folder.starts_with("/proc") => path = folder.join(target),
                (Ok(found), link) if link.is_ok() || !found.is_file() => {
                    return Ok(Self::Special(place));
                }
                _ => return Ok(Self::File(place)),
            }
        }
        bail!("too many levels of links")
    }

    fn identity(&self) -> Option<Identity> {
        match self {
            Self::Stream(stream) => Identity::of(&stream.metadata().ok()?),
            Self::Special(path) | Self::File(path) => path
                .metadata()
                .map_or_else(|_| Some(Identity::Absent(path.clone())), |it| Identity::of(&it)),
        }
    }

    /// Writes `bytes`. A file is written where no name shows it, and returned to be put in place.
    fn stage(self, bytes: &[u8]) -> Result<Option<AtomicWriteFile>> {
        match self {
            Self::Stream(stream) => write_stream(stream, bytes)?,
            Self::Special(path) => write_stream(File::options().append(true).open(path)?, bytes)?,
            Self::File(path) => {
                let mut file = AtomicWriteFile::open(path)?;
                file.write_all(bytes)?;
                return Ok(Some(file));
            }
        }
        Ok(None)
    }
}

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
        Destination::of(path).and_then(|it| it.stage(bytes)).with_context(|| name_of(path))
    };
    for (file, (path, _)) in
        files.iter().map(stage).collect::<Result<Vec<_>>>()?.into_iter().zip(files)
    {
        file.map_or(Ok(()), AtomicWriteFile::commit).with_context(|| name_of(path))?;
    }
    Ok(())
}

fn name_of(output: &Path) -> String {
    if output == STANDARD { "standard output".into() } else { output.display().to_string() }
}

/// Whether `output` is where standard output goes, by any name.
pub fn is_standard_output(output: &Path) -> bool {
    let identity = |path: &Path| Destination::of(path).ok()?.identity();
    ["-", "/dev/stdout"].map(Path::new).contains(&output)
        || identity(output).is_some_and(|own| Some(own) == identity(STANDARD.as_ref()))
}

/// Whether writing to `output` puts a new file in its place, and leaves the old one's bytes alone.
pub fn is_replaced(output: &Path) -> bool {
    matches!(Destination::of(output), Ok(Destination::File(_)))
}

/// Fails before any work is done if an output has no place, or would spoil an input or
/// another output.
pub fn check_outputs(
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
    outputs: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<()> {
    let identify = |input: &Path| {
        let found = if input == STANDARD {
            duplicate(0).and_then(|it| it.metadata())
        } else {
            input.metadata()
        };
        // A socket may be both input and output.
        Identity::of(&found.ok().filter(|found| !found.file_type().is_socket())?)
    };
    let inputs: Vec<_> = inputs.into_iter().filter_map(|input| identify(input.as_ref())).collect();
    let mut taken = Vec::new();
    for output in outputs {
        let name = name_of(output.as_ref());
        let destination = Destination::of(output.as_ref()).context(name.clone())?;
        if let Destination::File(path) = &destination {
            AtomicWriteFile::open(path).and_then(AtomicWriteFile::discard).context(name.clone())?;
        }
        let Some(identity) = destination.identity() else { continue };
        ensure!(!inputs.contains(&identity), "{name}: the output would replace the input");
        ensure!(
            !taken.contains(&identity),
            "{name}: one output would replace another, or be mixed with it"
        );
        taken.push(identity);
    }
    Ok(())
}

/// `output`, or with none, standard output.
pub fn or_standard(output: &Option<PathBuf>) -> &Path {
    output.as_deref().unwrap_or(STANDARD.as_ref())
}
