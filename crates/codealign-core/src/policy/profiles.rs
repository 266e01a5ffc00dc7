//! The flags and calls that give a policy a profile, or make it count.

use super::{Flagged, Policy, PolicyError};
use crate::Profile;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where some of a policy's counts are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Source {
    File(PathBuf),
    Memory(Arc<Profile>),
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

    /// The files that `-fprofile-use` reads.
    pub fn profile_inputs(&self) -> impl Iterator<Item = &Path> {
        self.profiles.iter().filter_map(|source| match &source.value {
            Source::File(path) => Some(path.as_path()),
            Source::Memory(_) => None,
        })
    }

    /// The file that `-fprofile-generate` adds to.
    pub fn profile_output(&self) -> Option<&Path> {
        let scopes = std::iter::once(self).chain(self.aims.iter().map(|aim| &aim.flags));
        scopes.filter_map(|scope| scope.profile_generate.as_ref()?.value.as_deref()).next_back()
    }

    /// The sum of its profiles, if it has any.
    pub(super) fn load_profiles(&self) -> Result<Option<Arc<Profile>>, PolicyError> {
        let mut sum: Option<Arc<Profile>> = None;
        for source in &self.profiles {
            let profile = match &source.value {
                Source::Memory(profile) => profile.clone(),
                Source::File(path) => Profile::load(path)
                    .map_err(|error| source.invalid(format!("cannot be used: {error}")))?
                    .into(),
            };
            match &mut sum {
                Some(sum) => Arc::make_mut(sum).merge(&profile),
                None => sum = Some(profile),
            }
        }
        Ok(sum)
    }
}
