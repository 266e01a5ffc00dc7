//! The flags and calls that give a policy a profile, or make it count.

use super::profile_cache::ProfileCache;
use super::{Flagged, Policy, PolicyError};
use crate::profile::Profile;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where some of a policy's counts are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Source {
    File(PathBuf),
    Memory(Arc<Profile>),
}

impl Source {
    fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Memory(_) => None,
        }
    }
}

impl Policy {
    /// The same policy with counters, like `-fprofile-generate` with no file. The host reads them.
    pub fn counting(self) -> Self {
        Self {
            profile_generate: Some(Flagged { value: None, flag: "-fprofile-generate".into() }),
            ..self
        }
    }

    /// The same policy guided by `profile`, like `-fprofile-use` with no file.
    pub fn with_profile(mut self, profile: impl Into<Arc<Profile>>) -> Self {
        let flag = String::from("-fprofile-use");
        self.profiles.push(Flagged { value: Source::Memory(profile.into()), flag: flag.clone() });
        Self { profile_use: Some(Flagged { value: (), flag }), ..self }
    }

    /// The same policy, with its layout judged by the profile at `path`, like `--weigh-by`. That changes
    /// the counts in a report, and no code.
    pub fn weighed_by(mut self, path: &Path) -> Self {
        let flag = format!("--weigh-by={}", path.display());
        self.judging_profiles.push(Flagged { value: Source::File(path.into()), flag });
        self
    }

    /// The same policy, with each report listing the branches that the model would judge and their
    /// counts by [`weighed_by`](Self::weighed_by). A model is fitted on those.
    #[doc(hidden)]
    pub fn keeping_branches(self) -> Self {
        Self { keeps_branches: true, ..self }
    }

    /// The files and folders that its profiles are read from.
    #[doc(hidden)]
    pub fn profile_inputs(&self) -> impl Iterator<Item = &Path> {
        self.profiles.iter().chain(&self.judging_profiles).filter_map(|source| source.value.path())
    }

    /// Those of them that guide its layout.
    #[doc(hidden)]
    pub fn guiding_profile_inputs(&self) -> impl Iterator<Item = &Path> {
        self.profiles.iter().filter_map(|source| source.value.path())
    }

    /// Reads its profiles now, and for good. Otherwise they are read when it is first resolved, and again if their
    /// files have changed.
    #[doc(hidden)]
    pub fn read_profiles(&mut self) -> Result<(), PolicyError> {
        if !self.profile_cache.is_frozen() {
            self.profile_cache = ProfileCache::frozen();
        }
        self.load_profiles().map(drop)
    }

    /// The file that the last `-fprofile-generate` adds to.
    pub fn profile_output(&self) -> Option<&Path> {
        self.profile_outputs().next_back()
    }

    /// The files that it adds to, under any `--for`.
    #[doc(hidden)]
    pub fn profile_outputs(&self) -> impl DoubleEndedIterator<Item = &Path> {
        let scopes =
            std::iter::once(self).chain(self.overrides.iter().map(|overriding| &overriding.flags));
        scopes.filter_map(|scope| scope.profile_generate.as_ref()?.value.as_deref())
    }

    /// The sum of the profiles that guide it, and that of those which judge it.
    pub(super) fn load_profiles(&self) -> Result<Profiles, PolicyError> {
        let cache = &self.profile_cache;
        Ok([sum_of(&self.profiles, cache)?, sum_of(&self.judging_profiles, cache)?])
    }
}

/// For guiding and for judging: the counts, and the flags that gave them.
pub(super) type Profiles = [Option<(Arc<Profile>, String)>; 2];

fn sum_of(
    sources: &[Flagged<Source>],
    cache: &ProfileCache,
) -> Result<Option<(Arc<Profile>, String)>, PolicyError> {
    let unusable = |source: &Flagged<Source>, error| match source.value.path() {
        Some(path) if !source.flag.contains('=') => {
            source.invalid(format!("cannot use {}: {error}", path.display()))
        }
        _ => source.invalid(format!("cannot be used: {error}")),
    };
    let read_files = || {
        let mut sum = Profile::default();
        for source in sources {
            if let Source::File(path) = &source.value {
                sum.add_path(path).map_err(|error| unusable(source, error))?;
            }
        }
        Ok(sum)
    };
    let paths: Vec<_> = sources.iter().filter_map(|source| source.value.path()).collect();
    let mut sum = if paths.is_empty() { None } else { Some(cache.get(&paths, read_files)?) };
    for source in sources {
        match (&source.value, &mut sum) {
            (Source::File(_), _) => {}
            (Source::Memory(first), None) => sum = Some(first.clone()),
            (Source::Memory(more), Some(sum)) => Arc::make_mut(sum)
                .merge_weighted(more, 1.0)
                .map_err(|error| unusable(source, error))?,
        }
    }
    let flags: Vec<_> = sources.iter().map(|source| &*source.flag).collect();
    Ok(sum.map(|sum| (sum, flags.join(" "))))
}
