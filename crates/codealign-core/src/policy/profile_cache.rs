//! Keeps the profiles that a policy has read, since many JITs resolve one policy again for each function.

use crate::profile::Profile;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

/// Shared by the clones of a policy. It is no part of what a policy means.
#[derive(Clone, Default)]
pub(super) struct ProfileCache {
    entries: Arc<Mutex<Vec<Entry>>>,
    /// Whether what has been read is kept even if its files change.
    is_frozen: bool,
}

struct Entry {
    paths: Vec<PathBuf>,
    versions: Vec<Version>,
    sum: Arc<Profile>,
}

/// A save appends, and a merge replaces, so either changes this.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Version {
    file: PathBuf,
    len: u64,
    modified: Option<SystemTime>,
}

/// Of the regular files among `paths`, and in those that are folders. A pipe can be read only once.
fn versions(paths: &[&Path]) -> Vec<Version> {
    let entries = paths.iter().flat_map(|path| path.read_dir()).flatten().flatten();
    let files = entries.map(|entry| entry.path()).chain(paths.iter().map(PathBuf::from));
    let version = |file: PathBuf| {
        let found = file.metadata().ok().filter(|it| it.is_file())?;
        Some(Version { file, len: found.len(), modified: found.modified().ok() })
    };
    let mut versions: Vec<_> = files.filter_map(version).collect();
    versions.sort_unstable();
    versions
}

impl ProfileCache {
    /// One of its own, which never reads the same paths again.
    pub fn frozen() -> Self {
        Self { is_frozen: true, ..Self::default() }
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    /// The sum of the profiles at `paths`, from `read` unless it has that already.
    pub fn get<E>(
        &self,
        paths: &[&Path],
        read: impl FnOnce() -> Result<Profile, E>,
    ) -> Result<Arc<Profile>, E> {
        let versions = if self.is_frozen { Vec::new() } else { versions(paths) };
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(entry) = entries.iter().find(|it| it.paths == paths && it.versions == versions)
        {
            return Ok(entry.sum.clone());
        }
        entries.retain(|entry| entry.paths != paths);
        let sum = Arc::new(read()?);
        entries.push(Entry {
            paths: paths.iter().map(PathBuf::from).collect(),
            versions,
            sum: sum.clone(),
        });
        Ok(sum)
    }
}

impl PartialEq for ProfileCache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for ProfileCache {}

impl std::fmt::Debug for ProfileCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ProfileCache").finish_non_exhaustive()
    }
}
