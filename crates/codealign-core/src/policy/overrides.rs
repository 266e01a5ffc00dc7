//! `--for=GLOB`: flags that reach only some functions.

use super::{Explanation, Policy, PolicyError, Rules};
use crate::names;
use glob::Pattern;
use std::borrow::Cow;

/// The flags after one `--for`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Override {
    pub glob: Glob,
    pub flags: Policy,
}

/// A policy's overrides, resolved.
#[derive(Clone, Debug)]
pub(super) struct Overrides {
    pub policy: Policy,
    /// For each override, the rules for a function that it alone matches.
    pub rules: Vec<Rules>,
}

/// The pattern of a `--for`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Glob(pub Pattern);

impl Glob {
    /// A name with brackets in it also matches itself.
    pub fn matches(&self, symbol: &str) -> bool {
        names::spellings(symbol).any(|name| self.0.matches(&name) || self.0.as_str() == name)
    }
}

impl std::fmt::Display for Glob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "--for={}", self.0)
    }
}

impl Policy {
    /// The flags before the first `--for`, with those of `overrides` on top.
    pub(super) fn overlaid_with<'a>(
        &self,
        overrides: impl IntoIterator<Item = &'a Override>,
    ) -> Self {
        let mut policy = Self { overrides: Vec::new(), ..self.clone() };
        for Override { flags, .. } in overrides {
            macro_rules! overlay {
                ($($field:ident)*) => {
                    // Naming every field makes a new one an error here, until it is listed.
                    let Self { $($field,)* overrides: _, profiles: _, profile_cache: _, judging_profiles: _, keeps_branches: _, strict: _, unchecked: _ } = flags;
                    $(policy.$field = $field.clone().or(policy.$field);)*
                };
            }
            with_flagged_fields!(overlay);
        }
        policy
    }
}

impl Rules {
    /// Resolves the overrides of `policy`, whose other flags gave these rules.
    pub(super) fn with_overrides(mut self, policy: &Policy) -> Result<Self, PolicyError> {
        if policy.overrides.is_empty() {
            return Ok(self);
        }
        let mut overrides = Overrides { policy: policy.clone(), rules: Vec::new() };
        for overriding in &policy.overrides {
            let rules = policy.overlaid_with([overriding]).resolve_in(&self.context)?;
            let own = rules.explanations.iter().filter(|line| !self.explanations.contains(line));
            let glob = &overriding.glob;
            let lines: Vec<_> = own
                .map(|line| Explanation {
                    source: format!("{glob} {}", line.source),
                    setting: None,
                    ..line.clone()
                })
                .collect();
            self.explanations.extend(lines);
            overrides.rules.push(rules);
        }
        self.overrides = Some(Box::new(overrides));
        self.adopt_notes_of_overrides();
        Ok(self)
    }

    pub(super) fn adopt_notes_of_overrides(&mut self) {
        for note in self
            .overrides
            .iter()
            .flat_map(|overrides| &overrides.rules)
            .flat_map(|rules| &rules.notes)
        {
            if !self.notes.contains(note) {
                self.notes.push(note.clone());
            }
        }
    }

    /// Whether they depend on a function's name.
    #[doc(hidden)]
    pub fn has_overrides(&self) -> bool {
        self.overrides.is_some()
    }

    /// The rules for the function called `name`.
    pub fn for_function(&self, name: &str) -> Cow<'_, Self> {
        let Some(Overrides { policy, rules }) = self.overrides.as_deref() else {
            return Cow::Borrowed(self);
        };
        let matching = || {
            policy
                .overrides
                .iter()
                .zip(rules)
                .filter(|(overriding, _)| overriding.glob.matches(name))
        };
        match (matching().next(), matching().count()) {
            (None, _) => Cow::Borrowed(self),
            (Some((_, rules)), 1) => Cow::Borrowed(rules),
            // Each flag was accepted with its own override, so only a note could fail, under `--strict`.
            _ => {
                let lenient = Policy {
                    strict: false,
                    ..policy.overlaid_with(matching().map(|(overriding, _)| overriding))
                };
                let mut rules =
                    lenient.resolve_in(&self.context).expect("each override resolved alone");
                if let Some(host) = self.host {
                    rules = rules.hosted_by(host).expect("only a strict policy fails for its host");
                }
                Cow::Owned(Self { strict: self.strict, checks: self.checks, ..rules })
            }
        }
    }

    pub(crate) fn globs(&self) -> impl Iterator<Item = &Glob> {
        self.overrides
            .iter()
            .flat_map(|overrides| &overrides.policy.overrides)
            .map(|overriding| &overriding.glob)
    }
}
