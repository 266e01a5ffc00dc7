//! Reads one flag into a [`Policy`].

use super::overrides::{Glob, Override};
use super::profiles::Source;
use super::{
    Flagged, GccAlignment, Guards, OptLevel, Ordering, Policy, PolicyError, Preset, Spelling,
};
use crate::boundary::{Boundary, CACHE_LINE};
use crate::profile::DEFAULT_PROFILE;
use clap_lex::OsStrExt;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::str::FromStr;

/// One use of a flag: the whole word, and what follows its `=`.
pub(super) struct Use<'a> {
    flag: &'a str,
    value: Option<&'a str>,
    /// The value as it was given, which for a file need not be text.
    raw_value: Option<&'a OsStr>,
}

type Parsed<T> = Result<Option<Flagged<T>>, String>;
type Setter = fn(&mut Policy, &Use) -> Result<(), String>;

macro_rules! set {
    ($field:ident = $read:ident($($argument:expr)?)) => {
        |policy, used| used.$read($($argument)?).map(|parsed| policy.$field = parsed)
    };
}

const OFF: Spelling = Spelling::Gcc(GccAlignment::OFF);

const FLAGS: &[(&str, Setter)] = &[
    ("-malign-functions", set!(functions = log2(Spelling::Machine))),
    ("-malign-jumps", set!(jumps = log2(Spelling::Machine))),
    ("-malign-loops", set!(loops = log2(Spelling::Machine))),
    ("-falign-functions", set!(functions = gcc())),
    ("-falign-jumps", set!(jumps = gcc())),
    ("-falign-loops", set!(loops = gcc())),
    ("-falign-labels", set!(labels = gcc())),
    ("-fno-align-functions", set!(functions = bare(OFF))),
    ("-fno-align-jumps", set!(jumps = bare(OFF))),
    ("-fno-align-loops", set!(loops = bare(OFF))),
    ("-fno-align-labels", set!(labels = bare(OFF))),
    ("-flimit-function-alignment", set!(limit_functions = bare(true))),
    ("-fno-limit-function-alignment", set!(limit_functions = bare(false))),
    ("-fmin-function-alignment", set!(min_functions = floor())),
    ("-align-all-functions", set!(functions = log2(Spelling::Llvm))),
    ("-align-all-blocks", set!(all_blocks = log2(Spelling::Llvm))),
    ("-align-all-nofallthru-blocks", set!(no_fallthrough_blocks = log2(Spelling::Llvm))),
    ("-max-bytes-for-alignment", set!(max_bytes = bytes())),
    ("-prefalign", set!(prefalign = log2(Spelling::Llvm))),
    ("-mshort-branches", set!(short_branches = bare(true))),
    ("-mno-short-branches", set!(short_branches = bare(false))),
    ("-mbranches-within-32B-boundaries", set!(guard_branches = bare(true))),
    ("-mno-branches-within-32B-boundaries", set!(guard_branches = bare(false))),
    ("-malign-branch", set!(guarded_kinds = kinds())),
    ("-freorder-blocks", set!(ordering = bare(Some(Ordering::ByWeight)))),
    ("-fno-reorder-blocks", set!(ordering = bare(None))),
    ("-fshuffle-blocks", set!(ordering = shuffle())),
    ("-felide-moves", set!(elide_moves = bare(true))),
    ("-fno-elide-moves", set!(elide_moves = bare(false))),
    ("-fprofile-generate", set!(profile_generate = output())),
    ("-fprofile-use", |policy, used| {
        policy.profiles.extend(used.with(Source::File(used.file()?))?);
        used.with(()).map(|flag| policy.profile_use = flag)
    }),
    ("--for", |policy, used| {
        used.glob().map(|glob| policy.overrides.push(Override { glob, flags: Policy::default() }))
    }),
    ("-ffit-loops", set!(fit_loops = line())),
    ("-fno-fit-loops", set!(fit_loops = bare(None))),
    ("--fill", set!(fill = fill())),
    ("--preset", set!(preset = preset())),
    ("-O0", set!(opt_level = bare(OptLevel::None))),
    ("-O", set!(opt_level = bare(OptLevel::Speed))),
    ("-O1", set!(opt_level = bare(OptLevel::Speed))),
    ("-O2", set!(opt_level = bare(OptLevel::Speed))),
    ("-O3", set!(opt_level = bare(OptLevel::Speed))),
    ("-Os", set!(opt_level = bare(OptLevel::Size))),
    // As in GCC, `-g` asks for debug output and leaves the choice of format alone.
    ("-g", |_, used| used.bare(()).map(drop)),
    ("-gdwarf", set!(ecoff = bare(false))),
    ("-gcoff", set!(ecoff = bare(true))),
    ("-gecoff", set!(ecoff = bare(true))),
    ("--strict", |policy, used| used.bare(()).map(|_| policy.strict = true)),
    ("--no-check", |policy, used| used.bare(()).map(|_| policy.unchecked = true)),
];

impl Use<'_> {
    fn with<T>(&self, value: T) -> Parsed<T> {
        Ok(Some(Flagged { value, flag: self.flag.to_owned() }))
    }

    fn bare<T>(&self, value: T) -> Parsed<T> {
        if self.value.is_some() { Err("takes no value".into()) } else { self.with(value) }
    }

    fn number<T: FromStr>(&self, expected: &str) -> Result<T, String> {
        self.value.and_then(|text| text.parse().ok()).ok_or_else(|| format!("needs {expected}"))
    }

    fn log2(&self, spelling: fn(i64) -> Spelling) -> Parsed<Spelling> {
        self.with(spelling(
            self.number("one whole number, the log2 of the boundary: =4 for 16 bytes")?,
        ))
    }

    fn bytes(&self) -> Parsed<u32> {
        self.with(self.number("a number of bytes, such as =8")?)
    }

    fn gcc(&self) -> Parsed<Spelling> {
        self.with(Spelling::Gcc(self.value.map_or(Ok(GccAlignment::default()), str::parse)?))
    }

    fn floor(&self) -> Parsed<Spelling> {
        match self.number("a number of bytes, such as =16")? {
            bytes if bytes <= Boundary::MAX.bytes() => {
                self.with(Spelling::Llvm(Boundary::covering(bytes).log2().into()))
            }
            _ => Err(format!("is not between 0 and {} bytes", Boundary::MAX)),
        }
    }

    fn line(&self) -> Parsed<Option<Boundary>> {
        let bytes = self
            .value
            .map_or(Ok(CACHE_LINE), |_| self.number("a line size in bytes, such as =64"))?;
        if bytes.is_power_of_two() && (8..=256).contains(&bytes) {
            return self.with(Some(Boundary::covering(bytes)));
        }
        let meant = (3..=8)
            .contains(&bytes)
            .then(|| format!(": it takes bytes, so 2^{bytes} is -ffit-loops={}", 1 << bytes));
        Err(format!("is not a power of two between 8 and 256{}", meant.unwrap_or_default()))
    }

    fn kinds(&self) -> Parsed<Guards> {
        self.with(self.value.unwrap_or_default().parse()?)
    }

    fn shuffle(&self) -> Parsed<Option<Ordering>> {
        self.with(Some(Ordering::Shuffled(self.number("a seed, such as =1")?)))
    }

    fn file(&self) -> Result<PathBuf, String> {
        let name = Some(self.raw_value.unwrap_or(DEFAULT_PROFILE.as_ref()))
            .filter(|name| !name.is_empty());
        name.map(PathBuf::from).ok_or_else(|| "needs a file, such as =app.profile".into())
    }

    fn output(&self) -> Parsed<Option<PathBuf>> {
        self.with(Some(self.file()?))
    }

    fn glob(&self) -> Result<Glob, String> {
        let text = self
            .value
            .filter(|text| !text.is_empty())
            .ok_or("needs a glob of function names, such as =hot_*")?;
        glob::Pattern::new(text).map(Glob).map_err(|error| format!("is no glob: {}", error.msg))
    }

    fn fill(&self) -> Parsed<crate::request::Fill> {
        self.with(self.value.unwrap_or_default().parse()?)
    }

    fn preset(&self) -> Parsed<Preset> {
        match Preset::NAMES.iter().find(|(name, _)| Some(*name) == self.value) {
            Some(&(_, preset)) => self.with(preset),
            None => {
                Err(format!("is not one of {}", Preset::NAMES.map(|(name, _)| name).join(", ")))
            }
        }
    }
}

/// The setter for `word`, and its value. LLVM's options take one dash or two.
pub(super) fn look_up(word: &str) -> Option<(Setter, Option<&str>)> {
    let (name, value) =
        word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
    let is_llvm = ["--align-all-", "--max-bytes-", "--prefalign"]
        .iter()
        .any(|prefix| name.starts_with(prefix));
    let name = if is_llvm { &name[1..] } else { name };
    FLAGS.iter().find(|(known, _)| *known == name).map(|&(_, setter)| (setter, value))
}

impl Policy {
    /// Applies `word` if it is one of our flags: to the last override, unless that is among the first
    /// `closed_overrides`.
    pub(super) fn set(
        &mut self,
        word: &OsStr,
        closed_overrides: usize,
    ) -> Result<bool, PolicyError> {
        let flag = &*word.to_string_lossy();
        let Some((setter, value)) = look_up(flag) else { return Ok(false) };
        let used = Use { flag, value, raw_value: word.split_once("=").map(|(_, value)| value) };
        let invalid = |problem| PolicyError::Invalid { flag: flag.to_owned(), problem };
        let Some(Override { flags, .. }) = self.overrides[closed_overrides..].last_mut() else {
            return setter(self, &used).map(|()| true).map_err(invalid);
        };
        setter(flags, &used).map_err(invalid)?;
        let overrides = std::mem::take(&mut flags.overrides);
        let profiles = std::mem::take(&mut flags.profiles);
        self.strict |= std::mem::take(&mut flags.strict);
        self.unchecked |= std::mem::take(&mut flags.unchecked);
        self.overrides.extend(overrides);
        self.profiles.extend(profiles);
        Ok(true)
    }
}

impl PolicyError {
    /// The error for a word that is not one of our flags, with the closest that is.
    pub fn unknown(flag: &str) -> Self {
        let name = flag.split('=').next().unwrap_or(flag);
        let distances =
            FLAGS.iter().map(|&(known, _)| (strsim::damerau_levenshtein(name, known), known));
        let closest = distances
            .min()
            .filter(|&(distance, _)| distance <= name.len() / 4)
            .map(|(_, known)| known);
        Self::Unknown { flag: flag.to_owned(), closest }
    }
}
