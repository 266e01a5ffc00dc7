//! How much of a module its profile and its `--for` flags reached.

use crate::policy::Glob;
use crate::{FunctionReport, Rules};

/// What a profile matched. Its field names are keys of `--report`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct ProfileTotals {
    /// The functions that it has counts for.
    pub profiled_functions: u64,
    /// The functions in it that nothing matched.
    pub stale_functions: u64,
    /// The direct branches and jumps that its run would take in this layout.
    pub taken_branches: u64,
}

/// What is known only once all functions have been seen.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    profile: Option<ProfileTotals>,
    profile_flags: String,
    /// By the profile's index.
    is_matched: Vec<bool>,
    missed_globs: Vec<Glob>,
}

impl Coverage {
    /// Nothing reached yet.
    pub fn new(rules: &Rules) -> Self {
        let len = rules.any_profile().map(|profile| profile.len());
        Self {
            profile: len.map(|len| ProfileTotals {
                stale_functions: len as u64,
                ..ProfileTotals::default()
            }),
            profile_flags: rules.profile_flags().to_owned(),
            is_matched: vec![false; len.unwrap_or_default()],
            missed_globs: rules.globs().cloned().collect(),
        }
    }

    /// Counts one more function.
    pub fn count(&mut self, function: &FunctionReport) {
        self.missed_globs.retain(|glob| !glob.matches(&function.name));
        if let Some((totals, counts)) = self.profile.as_mut().zip(function.counts) {
            totals.profiled_functions += 1;
            totals.taken_branches = totals.taken_branches.saturating_add(counts.taken_branches);
            let was_matched =
                self.is_matched.get_mut(counts.record).is_none_or(|it| std::mem::replace(it, true));
            totals.stale_functions -= u64::from(!was_matched);
        }
    }

    /// What the profile matched, if there is one.
    pub fn profile(&self) -> Option<ProfileTotals> {
        self.profile
    }

    /// A sentence for each flag that has reached no function.
    pub fn misses(&self) -> impl Iterator<Item = String> {
        let profile = self.profile.filter(|totals| totals.profiled_functions == 0).map(|_| {
            format!("{} matches no function: was it made from this program, for this target and -O level?", self.profile_flags)
        });
        profile
            .into_iter()
            .chain(self.missed_globs.iter().map(|glob| format!("{glob} matches no function")))
    }
}
