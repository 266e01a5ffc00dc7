//! Reads profiles from files and folders.

use super::format::could_start_batch;
use super::{Profile, ProfileError};
use std::io::Read;
use std::path::Path;

/// A module of 1 GiB has far fewer counters than this holds.
const MAX_BYTES: u64 = 4 << 30;

impl Profile {
    /// Reads the file at `path`, or all the profiles in that folder.
    pub fn load(path: &Path) -> Result<Self, ProfileError> {
        let mut profile = Self::default();
        profile.add_path(path)?;
        Ok(profile)
    }

    /// Adds the counts at `path` to its own.
    pub fn add_path(&mut self, path: &Path) -> Result<(), ProfileError> {
        if !path.is_dir() {
            return self.add_file(&read(path)?, &path.display().to_string());
        }
        let entries = path.read_dir()?.map(|entry| Ok(entry?.path()));
        let mut files = entries.collect::<Result<Vec<_>, ProfileError>>()?;
        files.retain(|file| file.is_file());
        files.sort_unstable();
        let mut has_any = false;
        for file in files {
            match self.add_path(&file) {
                Ok(()) => has_any = true,
                Err(ProfileError::Foreign) => {}
                // One process of many was killed as it saved.
                Err(ProfileError::Torn) => self
                    .warnings
                    .push(format!("{}: skipped, since it did not finish writing", file.display())),
                Err(error) => return Err(ProfileError::InFolder(file, error.into())),
            }
        }
        has_any.then_some(()).ok_or(ProfileError::EmptyFolder)
    }
}

fn read(path: &Path) -> Result<Vec<u8>, ProfileError> {
    let mut file = std::fs::File::open(path)?;
    let mut bytes = Vec::new();
    // Some other large file is refused at its first word.
    (&mut file).take(8).read_to_end(&mut bytes)?;
    if !could_start_batch(&bytes) {
        return Err(ProfileError::Foreign);
    }
    let len = file.metadata()?.len();
    if len > MAX_BYTES {
        return Err(ProfileError::TooLarge);
    }
    bytes.try_reserve_exact(usize::try_from(len).map_err(|_| ProfileError::TooLarge)?)?;
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
