//! The policy language: flags are parsed into a [`Policy`], which a target and an
//! optimisation level resolve into [`Rules`].

/// Calls a macro with the name of each field of [`Policy`] that one flag sets.
macro_rules! with_flagged_fields {
    ($apply:ident) => {
        $apply!(preset functions jumps loops labels all_blocks no_fallthrough_blocks prefalign
            min_functions limit_functions max_bytes short_branches fit_loops guard_branches
            guarded_kinds ordering elide_moves profile_use profile_generate fill opt_level ecoff)
    };
}

mod arguments;
mod choices;
mod gcc;
mod overrides;
mod parse;
mod preset;
mod profile_cache;
mod profiles;
mod resolve;
mod rules;

use crate::boundary::Boundary;
use crate::request::Fill;
pub use arguments::HostFlags;
pub(crate) use choices::{BranchSizes, Fitting, Guards, Ordering, Peer};
use gcc::GccAlignment;
pub(crate) use overrides::Glob;
use preset::Preset;
pub use rules::{Explanation, Host, Note, Rules};
use std::path::PathBuf;

/// How hard the compiler optimises, which decides whether a preset's alignments apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OptLevel {
    /// `-O0`: a preset aligns functions only.
    None,
    /// `-O1`, `-O2` and `-O3`.
    Speed,
    /// `-Os`: a preset aligns nothing.
    Size,
}

/// A flag that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyError {
    /// The word is not one of our flags.
    #[error("{flag} is not an alignment flag{}", closest.map_or(String::new(), |name| format!(": did you mean {name}?")))]
    Unknown {
        /// The word.
        flag: String,
        /// A flag that is spelled much like it.
        closest: Option<&'static str>,
    },
    /// The flag's value is wrong, or wrong for the target.
    #[error("{flag} {problem}")]
    Invalid {
        /// The flag as typed.
        flag: String,
        /// What is wrong, and the likely fix.
        problem: String,
    },
    /// Under `--strict`, the host or target cannot do what a flag asks.
    #[error("--strict: {0}")]
    Unmet(String),
}

/// A value, and the flag that gave it, as typed.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Flagged<T> {
    value: T,
    flag: String,
}

impl<T> Flagged<T> {
    fn invalid(&self, problem: impl Into<String>) -> PolicyError {
        PolicyError::Invalid { flag: self.flag.clone(), problem: problem.into() }
    }
}

/// An alignment as one family of flags spells it. Its range depends on the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Spelling {
    /// `-malign-X=N`.
    Machine(i64),
    /// `-falign-X=n:m:n2:m2`.
    Gcc(GccAlignment),
    /// `-align-all-X=N`, `-prefalign=N`.
    Llvm(i64),
}

/// Alignment flags, parsed but not yet tied to a target. The default changes nothing on
/// x86-64 and aarch64.
///
/// ```
/// use codealign_core::Policy;
///
/// let (policy, rest) = Policy::from_args(["-o", "out.o", "--preset=gcc", "-malign-loops=5"])?;
/// assert_eq!(policy, "--preset=gcc -malign-loops=5".parse()?);
/// assert_eq!(rest, ["-o", "out.o"]);
/// # Ok::<(), codealign_core::PolicyError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    preset: Option<Flagged<Preset>>,
    functions: Option<Flagged<Spelling>>,
    jumps: Option<Flagged<Spelling>>,
    loops: Option<Flagged<Spelling>>,
    labels: Option<Flagged<Spelling>>,
    all_blocks: Option<Flagged<Spelling>>,
    no_fallthrough_blocks: Option<Flagged<Spelling>>,
    prefalign: Option<Flagged<Spelling>>,
    min_functions: Option<Flagged<Spelling>>,
    limit_functions: Option<Flagged<bool>>,
    max_bytes: Option<Flagged<u32>>,
    short_branches: Option<Flagged<bool>>,
    fit_loops: Option<Flagged<Option<Boundary>>>,
    guard_branches: Option<Flagged<bool>>,
    guarded_kinds: Option<Flagged<Guards>>,
    ordering: Option<Flagged<Option<Ordering>>>,
    elide_moves: Option<Flagged<bool>>,
    profile_use: Option<Flagged<()>>,
    profile_generate: Option<Flagged<Option<PathBuf>>>,
    fill: Option<Flagged<Fill>>,
    opt_level: Option<Flagged<OptLevel>>,
    ecoff: Option<Flagged<bool>>,
    // These belong to the whole policy, wherever their flags stand.
    judging_profiles: Vec<Flagged<profiles::Source>>,
    keeps_branches: bool,
    overrides: Vec<overrides::Override>,
    profiles: Vec<Flagged<profiles::Source>>,
    profile_cache: profile_cache::ProfileCache,
    strict: bool,
    unchecked: bool,
}

impl Policy {
    /// Makes `--preset=none` the default in place of `stock`, so that only what the flags
    /// name is asked for.
    #[doc(hidden)]
    pub fn default_to_no_preset(&mut self) {
        if self.preset.as_ref().is_none_or(|preset| preset.value == Preset::Stock) {
            self.preset = Some(Flagged { value: Preset::None, flag: "--preset=none".into() });
        }
    }

    /// The flags that decide its code, as they were typed. Its profiles are left out.
    pub fn flags(&self) -> Vec<String> {
        let mut flags = Vec::new();
        macro_rules! add {
            ($($field:ident)*) => {
                $(flags.extend(self.$field.as_ref().map(|it| it.flag.clone()));)*
            };
        }
        with_flagged_fields!(add);
        if let Some(guided) = &self.profile_use {
            flags.retain(|flag| *flag != guided.flag);
            flags.push("-fprofile-use".into());
        }
        for overriding in &self.overrides {
            flags.push(overriding.glob.to_string());
            flags.extend(overriding.flags.flags());
        }
        flags
    }

    /// The level that an `-O` flag set, if there was one.
    pub fn opt_level(&self) -> Option<OptLevel> {
        self.opt_level.as_ref().map(|level| level.value)
    }
}
