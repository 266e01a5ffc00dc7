//! Adds counts to a profile on disk. `object/runtime.clif` does the same for a linked program, and
//! the two take the same lock.

use crate::{Error, Profile, ProfileError};
use atomic_write_file::AtomicWriteFile;
use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

/// As in Linux.
const MOST_LINKS: usize = 40;

/// Fails if counts could not be added to `path`, so that a host can know before its workload runs.
pub fn check_profile_output(path: &Path) -> Result<(), Error> {
    at(path, |place| read(place).and_then(|_| Ok(AtomicWriteFile::open(place)?.discard()?)))
}

/// Replaces the file whole or not at all. Others who add to it wait their turn.
pub(super) fn add(path: &Path, news: Profile) -> Result<(), Error> {
    at(path, |place| {
        // The file itself is about to be replaced, so its folder is what is locked. Not every file
        // system can do that, and counts are then better saved than lost.
        let folder = place.parent().and_then(|folder| File::open(folder).ok());
        let _locked = folder.as_ref().map(File::lock);
        let mut profile = read(place)?;
        profile.merge(&news);
        let mut file = AtomicWriteFile::open(place)?;
        file.write_all(&profile.to_bytes())?;
        Ok(file.commit()?)
    })
}

/// Does `work` on the file that `path` leads to.
fn at(path: &Path, work: impl FnOnce(&Path) -> Result<(), ProfileError>) -> Result<(), Error> {
    let path = with_process_id(path);
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let place =
        std::iter::successors(std::path::absolute(&path).ok(), follow).take(MOST_LINKS).last();
    work(place.as_ref().unwrap_or(&path)).map_err(|cause| Error::ProfileOutput { path, cause })
}

/// An empty file, as `mktemp` leaves one, is a profile with nothing in it yet.
fn read(path: &Path) -> Result<Profile, ProfileError> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
            Ok(Profile::default())
        }
        Ok(found) if !found.is_file() => Err(ProfileError::Foreign),
        Ok(found) if found.len() == 0 => Ok(Profile::default()),
        _ => Profile::load(path),
    }
}

fn with_process_id(path: &Path) -> PathBuf {
    let id = std::process::id().to_string();
    let expand = |part: &std::ffi::OsStr| {
        part.to_str()
            .map_or_else(|| part.to_owned(), |text| OsString::from(text.replace("%p", &id)))
    };
    path.iter().map(expand).collect()
}
