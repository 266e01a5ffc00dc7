//! A policy made definite for one target.

use super::overrides::Overrides;
use super::resolve::Context;
use super::{BranchSizes, Fitting, Guards, Ordering, Peer, PolicyError};
use crate::arch::Arch;
use crate::boundary::Boundary;
use crate::policy::OptLevel;
use crate::profile::Profile;
use crate::request::{Extent, Fill, Request, Setting};
use serde::Serialize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// One resolved value, and where it came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// What the value is for, such as `loops`.
    pub name: &'static str,
    /// The value, in words.
    pub value: String,
    /// The flag, preset or exception that gave it.
    pub source: String,
    /// The setting that it resolves, if it is an alignment.
    #[serde(skip)]
    pub setting: Option<Setting>,
    /// Whether a flag of its own gave it.
    pub explicit: bool,
}

/// An exception that applied, or something that the host or target cannot do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Note {
    /// The fact, as a sentence.
    pub text: String,
    /// Whether an explicit flag asked for what cannot be done.
    pub is_unmet_request: bool,
}

/// The toolchain that the functions are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    /// Its name, for notes.
    pub name: &'static str,
    /// Whether it places the functions itself, and does not say where.
    pub hides_offsets: bool,
    /// The boundary that it gives functions, unless the policy lowers that.
    pub default_boundary: Boundary,
    /// Why its functions must keep their block order, if they must.
    pub keeps_order: Option<&'static str>,
    /// Why they must keep their moves, if they must.
    pub keeps_moves: Option<&'static str>,
}

impl Host {
    /// Wasmtime, whose finished text we link again. Its boundary is for the functions that the Wasm defines.
    pub const WASMTIME: Self = Self {
        hides_offsets: false,
        default_boundary: Boundary::covering(32),
        ..Self::named("Wasmtime")
    };

    /// A host that takes each function's alignment, and decides its address.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            hides_offsets: true,
            default_boundary: Boundary::NONE,
            keeps_order: None,
            keeps_moves: None,
        }
    }
}

/// A [`Policy`](crate::Policy) resolved for one target and optimisation level.
#[derive(Clone, Debug)]
pub struct Rules {
    pub(super) context: Context,
    pub(super) overrides: Option<Box<Overrides>>,
    pub(super) opt_level: OptLevel,
    pub(super) requests: Vec<Request>,
    pub(super) branch_sizes: BranchSizes,
    pub(super) fitting: Option<Fitting>,
    pub(super) guards: Guards,
    pub(super) ordering: Option<Ordering>,
    pub(super) elides_moves: bool,
    pub(super) peer: Option<Peer>,
    pub(super) uses_profile: bool,
    pub(super) counts: bool,

    /// The file that `-fprofile-generate` names.
    pub(super) profile_output: Option<PathBuf>,
    pub(super) keeps_branches: bool,
    pub(super) host: Option<Host>,
    /// The settings that a flag of their own gave, and not a preset.
    pub(super) explicit: Vec<Setting>,
    /// Whether `-flimit-function-alignment` was given.
    pub(super) limits_functions: bool,
    pub(super) fill: Option<Fill>,
    /// Whether the preset or a function flag takes the place of the host's boundary for functions.
    pub(super) replaces_hosts_boundary: bool,
    /// The settings for which the alignments found in a binary stand.
    pub(super) kept: Vec<Setting>,
    pub(super) strict: bool,
    pub(super) checks: bool,
    pub(super) explanations: Vec<Explanation>,
    pub(super) notes: Vec<Note>,
}

impl Rules {
    /// The target.
    pub fn arch(&self) -> Arch {
        self.context.arch
    }

    /// The optimisation level in force.
    pub fn opt_level(&self) -> OptLevel {
        self.opt_level
    }

    /// The alignments asked for. Each applies to the blocks that its setting names.
    #[doc(hidden)]
    pub fn requests(&self) -> &[Request] {
        &self.requests
    }

    /// The boundary that every function gets, whatever its size and place.
    #[doc(hidden)]
    pub fn function_floor(&self) -> Boundary {
        let is_plain = |request: &&Request| {
            request.setting.is_for_functions()
                && request.max_skip.is_none()
                && request.extent == Extent::Any
        };
        self.requests
            .iter()
            .filter(is_plain)
            .map(|request| request.boundary)
            .max()
            .unwrap_or_default()
    }

    /// The host's own boundary for functions, if that stands.
    #[doc(hidden)]
    pub fn hosts_boundary(&self) -> Boundary {
        match self.host {
            Some(host) if !self.replaces_hosts_boundary => host.default_boundary,
            _ => Boundary::NONE,
        }
    }

    /// The fill that `--fill` chose.
    pub fn fill(&self) -> Option<Fill> {
        self.fill
    }

    /// Whether a skipped function is an error.
    pub fn is_strict(&self) -> bool {
        self.strict
    }

    /// Whether the checker runs.
    pub fn checks(&self) -> bool {
        self.checks
    }

    /// The same rules with the checker off, for a layout that will only be measured.
    #[doc(hidden)]
    pub fn unchecked(mut self) -> Self {
        self.overrides
            .iter_mut()
            .flat_map(|overrides| &mut overrides.rules)
            .for_each(|rules| rules.checks = false);
        Self { checks: false, ..self }
    }

    /// Whether a binary keeps the alignments that it has for functions, jumps or loops.
    #[doc(hidden)]
    pub fn keeps_found(&self, setting: Setting) -> bool {
        self.kept.contains(&setting)
    }

    /// Whether the pass is sure to change nothing.
    pub fn changes_nothing(&self) -> bool {
        // Two overrides that match one function can ask for what neither does alone.
        !self.has_overrides()
            && self.acts_only_on_branches()
            && self.branch_sizes != BranchSizes::Short
            && self.fitting.is_none()
            && self.ordering.is_none()
    }

    /// Whether it would change nothing in a function that has no branch, overrides aside.
    #[doc(hidden)]
    pub fn acts_only_on_branches(&self) -> bool {
        self.requests.is_empty()
            && self.host.is_none_or(|host| host.default_boundary == self.hosts_boundary())
            && self.fill.is_none()
            && self.guards.is_empty()
            && !self.elides_moves
            && !self.counts
            && !self.uses_profile
            && self.judging_profile().is_none()
    }

    /// Whether needless moves are removed, overrides aside.
    pub fn elides_moves(&self) -> bool {
        self.elides_moves
    }

    /// Whether they may be in any function.
    #[doc(hidden)]
    pub fn may_elide_moves(&self) -> bool {
        self.elides_moves || self.has_overrides()
    }

    /// Whether functions get counters, overrides aside.
    pub fn counts(&self) -> bool {
        self.counts
    }

    /// The file that the counts of functions under these rules are added to.
    pub fn profile_output(&self) -> Option<&Path> {
        self.profile_output.as_deref()
    }

    /// Whether any function may get counters.
    #[doc(hidden)]
    pub fn counts_any(&self) -> bool {
        let mut overrides = self.overrides.iter().flat_map(|overrides| &overrides.rules);
        self.counts || overrides.any(Self::counts)
    }

    /// The sum of the policy's profiles, whichever functions they are for.
    #[doc(hidden)]
    pub fn any_profile(&self) -> Option<&Profile> {
        self.context.profiles[0].as_ref().map(|(profile, _)| &**profile)
    }

    /// Whether any function is looked up in a profile, or counts.
    #[doc(hidden)]
    pub fn needs_identities(&self) -> bool {
        self.counts_any() || self.context.profiles.iter().any(Option::is_some)
    }

    /// The profile of `--weigh-by`.
    pub(crate) fn judging_profile(&self) -> Option<&Profile> {
        self.context.profiles[1].as_ref().map(|(profile, _)| &**profile)
    }

    /// The guiding profile and the judging one, each with the flags that gave it.
    pub(crate) fn profiles_and_flags(&self) -> [Option<(&Arc<Profile>, &str)>; 2] {
        self.context
            .profiles
            .each_ref()
            .map(|given| given.as_ref().map(|(profile, flags)| (profile, &**flags)))
    }

    pub(crate) fn keeps_branches(&self) -> bool {
        self.keeps_branches
    }

    /// Whether laying out a function with so many `requests` of its own needs its loops.
    pub(crate) fn needs_loops(&self, requests: usize) -> bool {
        self.aligns_blocks() || requests > 0 || self.context.profiles.iter().any(Option::is_some)
    }

    /// Each resolved value and its source.
    pub fn explanations(&self) -> &[Explanation] {
        &self.explanations
    }

    /// The exceptions that applied, and what cannot be honoured.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    /// The flag or preset behind `setting`.
    #[doc(hidden)]
    pub fn source_of(&self, setting: Setting) -> &str {
        match (self.explanation_of(setting), setting) {
            (Some(explanation), _) => &explanation.source,
            (None, Setting::Required) => "required",
            (None, Setting::Found) => "as found",
            (None, Setting::Spacer) => "the benchmark",
            (None, _) => "the compiler",
        }
    }

    /// Warns through `tracing` of each flag that cannot be honoured.
    #[doc(hidden)]
    pub fn log_unmet_requests(&self) {
        for note in self.notes.iter().filter(|note| note.is_unmet_request) {
            tracing::warn!("{}", note.text);
        }
    }

    /// Notes what `host` cannot honour. Under `--strict`, an explicit flag among that is an error.
    #[doc(hidden)]
    pub fn hosted_by(mut self, host: Host) -> Result<Self, PolicyError> {
        let Host { name, hides_offsets, keeps_order, .. } = host;
        self.host = Some(host);
        if let Some(reason) = keeps_order
            && self.ordering.take().is_some()
        {
            let source = self.source_of(Setting::Order);
            let text = format!("{source} leaves blocks in their order: {reason}");
            self.note(self.is_explicit(Setting::Order), text)?;
            for line in self.explanations.iter_mut().filter(|it| it.setting == Some(Setting::Order))
            {
                line.value = "as compiled".into();
                line.source = reason.into();
            }
        }
        if let Some(reason) = host.keeps_moves {
            self.keep_moves(reason, self.is_explicit(Setting::Moves))?;
        }
        if let Some(overrides) = &mut self.overrides {
            overrides.rules = overrides
                .rules
                .drain(..)
                .map(|rules| rules.hosted_by(host))
                .collect::<Result<_, _>>()?;
        }
        if self.hosts_boundary() > Boundary::NONE {
            self.explanations.push(Explanation {
                name: "the Wasm's functions",
                value: format!("{} bytes or more", self.hosts_boundary()),
                source: format!("{name}'s default"),
                setting: None,
                explicit: false,
            });
        }
        if hides_offsets {
            self.note_hidden_offsets(name)?;
        }
        self.adopt_notes_of_overrides();
        Ok(self)
    }

    /// Turns the elision of moves off, and says why if it was on.
    pub(super) fn keep_moves(
        &mut self,
        reason: &str,
        is_unmet_request: bool,
    ) -> Result<(), PolicyError> {
        if !std::mem::take(&mut self.elides_moves) {
            return Ok(());
        }
        let text = format!("{} leaves moves as they are: {reason}", self.source_of(Setting::Moves));
        for line in self.explanations.iter_mut().filter(|it| it.setting == Some(Setting::Moves)) {
            line.value = "as compiled".into();
            line.source = reason.into();
        }
        self.note(is_unmet_request, text)
    }

    fn note_hidden_offsets(&mut self, host: &str) -> Result<(), PolicyError> {
        let first = self.requests.iter().find(|request| request.setting == Setting::Functions);
        if first.is_some_and(|it| it.max_skip.is_some() || matches!(it.extent, Extent::Limited(_)))
        {
            let source = self.source_of(Setting::Functions);
            let text = format!(
                "{host} hides each function's offset, so {source} applies without its max skip"
            );
            self.note(self.is_explicit(Setting::Functions) || self.limits_functions, text)?;
        }
        if let Some(fill) = self.fill {
            self.note(true, format!("{host} fills the gaps between functions itself, so --fill={fill} covers only padding within them"))?;
        }
        Ok(())
    }

    /// Notes something that the host cannot do. If `is_unmet_request`, that is an error under `--strict`.
    #[doc(hidden)]
    pub fn note(&mut self, is_unmet_request: bool, text: String) -> Result<(), PolicyError> {
        if is_unmet_request && self.strict {
            return Err(PolicyError::Unmet(text));
        }
        self.notes.push(Note { text, is_unmet_request });
        Ok(())
    }

    fn explanation_of(&self, setting: Setting) -> Option<&Explanation> {
        self.explanations.iter().find(|explanation| explanation.setting == Some(setting))
    }

    pub(crate) fn asks_for(&self, setting: Setting) -> bool {
        self.requests.iter().any(|request| request.setting == setting)
    }

    /// Whether it asks for more than a plain boundary for each function, so that code must be
    /// decoded in order to be judged, overrides aside.
    #[doc(hidden)]
    pub fn looks_inside_functions(&self) -> bool {
        self.aligns_blocks()
            || !self.guards.is_empty()
            || self.requests.iter().any(|it| it.extent != Extent::Any)
    }

    /// The line that loops must not cross needlessly, and the size of the largest such loop.
    #[doc(hidden)]
    pub fn fitted_loops(&self) -> Option<(Boundary, u32)> {
        self.fitting.filter(|&it| it != Fitting::Adaptive).map(|it| (it.line(), it.max_size()))
    }

    pub(crate) fn aligns_blocks(&self) -> bool {
        !self.kept.is_empty() || self.fitting.is_some() || self.aligns_blocks_by_kind()
    }

    pub(crate) fn aligns_blocks_by_kind(&self) -> bool {
        self.requests.iter().any(|request| !request.setting.is_for_functions())
    }

    /// Whether a flag of its own gave `setting`.
    pub(crate) fn is_explicit(&self, setting: Setting) -> bool {
        self.explicit.contains(&setting)
    }

    /// The compiler whose preset gave `setting`.
    pub(crate) fn peer_of(&self, setting: Setting) -> Option<Peer> {
        if self.is_explicit(setting) { None } else { self.peer }
    }

    pub(crate) fn ordering(&self) -> Option<Ordering> {
        self.ordering
    }

    pub(crate) fn profile(&self) -> Option<&Profile> {
        if self.uses_profile { self.any_profile() } else { None }
    }

    pub(crate) fn fitting(&self) -> Option<Fitting> {
        self.fitting
    }

    pub(crate) fn guards(&self) -> Guards {
        self.guards
    }

    pub(crate) fn branch_sizes(&self) -> BranchSizes {
        self.branch_sizes
    }
}
