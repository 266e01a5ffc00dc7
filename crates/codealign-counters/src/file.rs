//! Appends counts to a profile on disk. A counting object has code of its own that does the same.

use crate::SaveError;
use codealign_core::profile::SAVE_ATTEMPTS;
use codealign_core::{Profile, ProfileError};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

/// As in Linux.
const MOST_LINKS: usize = 40;

/// Fails if counts could not be added to `path`, so that a host can know before its workload runs.
/// It makes the file's folder, but not the file.
pub fn check_profile_output(path: &Path) -> Result<(), SaveError> {
    at(path, |path| {
        if !path.exists() {
            let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
            let place =
                std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last();
            let folder = place.as_deref().filter(|it| !it.is_symlink()).and_then(Path::parent);
            return Ok(tempfile::tempfile_in(folder.ok_or(ProfileError::Foreign)?).map(drop)?);
        }
        // An empty file, as `mktemp` leaves one, is a profile with nothing in it yet.
        match open(path)?.metadata()?.len() {
            0 => Ok(()),
            _ => Profile::load(path).map(drop).or_else(|error| match error {
                ProfileError::Torn => Ok(()),
                other => Err(other),
            }),
        }
    })
}

/// Appends `news` as one batch in one write, so that others may do so at the same time.
pub(super) fn append(path: &Path, news: &Profile) -> Result<(), SaveError> {
    at(path, |path| {
        let mut file = open(path)?;
        let batch = news.to_bytes();
        for _ in 0..SAVE_ATTEMPTS {
            ensure_under_size_limit(file.metadata()?.len() + batch.len() as u64)?;
            // The rest of a short write might land after another's batch, so it all goes again.
            match file.write(&batch) {
                Ok(len) if len == batch.len() => return Ok(()),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
                _ => {}
            }
        }
        Err(io::Error::from(ErrorKind::WriteZero).into())
    })
}

/// Does `work` on the file that `path` names in this process, once its folder exists.
fn at(path: &Path, work: impl FnOnce(&Path) -> Result<(), ProfileError>) -> Result<(), SaveError> {
    let path = with_process_id(path);
    let in_folder = || {
        let whole = std::path::absolute(&path)?;
        whole.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        work(&whole)
    };
    in_folder().map_err(|cause| SaveError { path, cause })
}

fn open(path: &Path) -> Result<File, ProfileError> {
    // Opening a pipe or reading a terminal would wait.
    if path.metadata().is_ok_and(|found| !found.is_file()) && path != Path::new("/dev/null") {
        return Err(ProfileError::Foreign);
    }
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let mut start = Vec::new();
    (&file).take(16).read_to_end(&mut start)?;
    codealign_core::profile::ensure_appendable(&start).map(|()| file)
}

/// A write past `ulimit -f` would end the process with a signal.
fn ensure_under_size_limit(len: u64) -> io::Result<()> {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the call fills in `limit`, which is live.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        if len as libc::rlim_t > limit.rlim_cur {
            return Err(ErrorKind::FileTooLarge.into());
        }
    }
    Ok(())
}

fn with_process_id(path: &Path) -> PathBuf {
    let id = std::process::id().to_string();
    let expand = |part: &std::ffi::OsStr| {
        part.to_str()
            .map_or_else(|| part.to_owned(), |text| OsString::from(text.replace("%p", &id)))
    };
    path.iter().map(expand).collect()
}
