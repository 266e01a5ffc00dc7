//! How much of a module its profile and its `--for` flags reached.

use crate::policy::{Glob, Rules};
use crate::profile::{Match, Profile};
use crate::report::Counts;
use std::collections::HashMap;
use std::sync::Arc;

/// Under this coverage, a profile is warned of.
const GOOD_COVERAGE: f64 = 0.9;
/// Under this, a build is taken to be of another program.
const FOREIGN_COVERAGE: f64 = 0.5;
/// A build with fewer functions holds no library that another program could share.
const FEWEST_FOREIGN_FUNCTIONS: usize = 20;
/// The lost functions that the warning names.
const NAMED_LOSSES: usize = 3;

/// What a profile matched. Its field names are keys of `--report`.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct ProfileTotals {
    /// The functions that it has counts for.
    pub profiled_functions: u64,
    /// The functions in it that nothing matched.
    pub stale_functions: u64,
    /// The share of its counts that found their branch, from 0 to 1.
    pub profile_coverage: f64,
    /// The direct branches and jumps that its run would take in this layout.
    pub taken_branches: u64,
    /// The jumps through a table that it would make.
    pub dispatches: u64,
    /// The instructions that it would execute.
    pub instructions: u64,
}

/// A function of a profile, some of whose counts found no branch.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Loss {
    /// Its name.
    pub function: String,
    /// Those counts, as a percentage of the profile's.
    pub percent: f64,
}

/// What is known only once all functions have been seen.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// That of `-fprofile-use`, and that of `--weigh-by`.
    guiding: Option<Reach>,
    judging: Option<Reach>,
    taken_branches: u64,
    dispatches: u64,
    instructions: u64,
    missed_globs: Vec<Glob>,
    /// What would let a profile match more.
    advice: Option<&'static str>,
}

/// How far one profile reached.
#[derive(Clone, Debug)]
struct Reach {
    profile: Arc<Profile>,
    flags: String,
    functions: u64,
    /// For each record that was matched, the share of its counts that found their branch.
    shares: HashMap<usize, f64>,
    is_judged_whole: bool,
}

/// One record's part in the coverage.
struct Part {
    record: usize,
    counts: f64,
    share: Option<f64>,
}

impl Reach {
    fn add(&mut self, matches: &[Match]) {
        self.functions += u64::from(!matches.is_empty());
        for found in matches.iter().filter(|it| it.record < self.profile.len()) {
            let share = self.shares.entry(found.record).or_default();
            *share = share.max(found.share);
        }
    }

    /// The records, by build or all together.
    fn builds(&self, are_together: bool) -> HashMap<u64, Vec<Part>> {
        let mut builds = HashMap::<u64, Vec<Part>>::new();
        for (record, (key, counts)) in self.profile.functions().enumerate() {
            let (counts, share) =
                (counts.iter().map(|&it| it as f64).sum(), self.shares.get(&record).copied());
            builds.entry(if are_together { 0 } else { key.build }).or_default().push(Part {
                record,
                counts,
                share,
            });
        }
        builds
    }

    fn foreign_builds(&self) -> Vec<u64> {
        let is_foreign = |parts: &[Part]| {
            // Format 1 loses a function to any edit, so a low figure says little there.
            self.profile.key(parts[0].record).content.is_some()
                && parts.len() >= FEWEST_FOREIGN_FUNCTIONS
                && parts.iter().any(|part| part.share.is_some())
                && coverage_of(parts) < FOREIGN_COVERAGE
        };
        let builds = self.is_judged_whole.then(|| self.builds(false)).into_iter().flatten();
        builds.filter(|(_, parts)| is_foreign(parts)).map(|(build, _)| build).collect()
    }

    /// The records that the code is judged on. Several objects may share a profile, so an object is
    /// judged on the build that has most of its functions.
    fn parts(&self) -> Vec<Part> {
        let builds = self.builds(self.is_judged_whole);
        let rank = |parts: &[Part]| {
            (parts.iter().filter(|it| it.share.is_some()).count(), coverage_of(parts).to_bits())
        };
        builds
            .into_iter()
            .max_by_key(|(build, parts)| (rank(parts), *build))
            .map(|(_, parts)| parts)
            .unwrap_or_default()
    }

    fn losses(&self) -> Vec<Loss> {
        let (parts, mut by_name) = (self.parts(), HashMap::<String, f64>::new());
        let all: f64 = parts.iter().map(|part| part.counts).sum();
        for part in parts.iter().filter(|part| part.counts > 0.0 && part.share != Some(1.0)) {
            let name = self.profile.key(part.record).readable_name().into_owned();
            *by_name.entry(name).or_default() +=
                100.0 * part.counts * (1.0 - part.share.unwrap_or(0.0)) / all;
        }
        let mut losses: Vec<_> =
            by_name.into_iter().map(|(function, percent)| Loss { function, percent }).collect();
        losses.sort_by(|a, b| {
            b.percent.total_cmp(&a.percent).then_with(|| a.function.cmp(&b.function))
        });
        losses
    }

    fn miss(&self) -> Option<String> {
        (self.functions == 0)
            .then(|| format!("{} matches no function: was it made from this program?", self.flags))
    }

    fn shortfall(&self) -> Option<String> {
        let coverage = Some(coverage_of(&self.parts()))
            .filter(|&it| it < GOOD_COVERAGE && self.functions > 0)?;
        let heaviest = self
            .losses()
            .into_iter()
            .take(NAMED_LOSSES)
            .map(|it| format!("{} ({:.1}%)", it.function, it.percent));
        Some(format!(
            "{}: only {:.1}% of its counts found their branch; most were lost in {}",
            self.flags,
            (coverage * 1000.0).floor() / 10.0,
            heaviest.collect::<Vec<_>>().join(", ")
        ))
    }
}

fn coverage_of(parts: &[Part]) -> f64 {
    let found: f64 = parts.iter().map(|part| part.counts * part.share.unwrap_or(0.0)).sum();
    match parts.iter().map(|part| part.counts).sum::<f64>() {
        0.0 => parts.iter().any(|part| part.share.is_some()).into(),
        all => found / all,
    }
}

impl Coverage {
    /// Nothing reached yet.
    pub fn new(rules: &Rules) -> Self {
        let reach = |(profile, flags): (&Arc<Profile>, &str)| Reach {
            profile: profile.clone(),
            flags: flags.to_owned(),
            functions: 0,
            shares: HashMap::new(),
            is_judged_whole: false,
        };
        let [guiding, judging] = rules.profiles_and_flags().map(|given| given.map(reach));
        Self { guiding, judging, missed_globs: rules.globs().cloned().collect(), ..Self::default() }
    }

    /// Says that the code is a whole program, and so should match every build in a profile.
    pub fn judge_whole(&mut self) {
        self.guiding
            .iter_mut()
            .chain(&mut self.judging)
            .for_each(|reach| reach.is_judged_whole = true);
    }

    /// Adds `advice` to each warning that a profile matched little or nothing.
    pub fn advise(&mut self, advice: &'static str) {
        self.advice = Some(advice);
    }

    fn with_advice(&self, warning: String) -> String {
        match self.advice {
            Some(advice) => format!("{warning} ({advice})"),
            None => warning,
        }
    }

    pub(crate) fn add(&mut self, name: &str, matches: &[Vec<Match>; 2], counts: Counts) {
        self.missed_globs.retain(|glob| !glob.matches(name));
        for (reach, matches) in [&mut self.guiding, &mut self.judging].into_iter().zip(matches) {
            reach.iter_mut().for_each(|reach| reach.add(matches));
        }
        self.taken_branches = self.taken_branches.saturating_add(counts.taken_branches);
        self.dispatches = self.dispatches.saturating_add(counts.dispatches);
        self.instructions = self.instructions.saturating_add(counts.instructions);
    }

    /// What the profile matched, if there is one. Under `--weigh-by`, the branches and dispatches are
    /// by that profile, and so is the rest if there is no other.
    pub fn profile(&self) -> Option<ProfileTotals> {
        self.guiding.as_ref().or(self.judging.as_ref()).map(|reach| ProfileTotals {
            profiled_functions: reach.functions,
            stale_functions: (reach.profile.len() - reach.shares.len()) as u64,
            profile_coverage: coverage_of(&reach.parts()),
            taken_branches: self.taken_branches,
            dispatches: self.dispatches,
            instructions: self.instructions,
        })
    }

    /// The builds in the guiding profile that seem to be of another program. Two programs share their
    /// libraries but use them differently, so the model is a better guide than such counts.
    pub fn foreign_builds(&self) -> Vec<u64> {
        self.guiding.as_ref().map(Reach::foreign_builds).unwrap_or_default()
    }

    /// The functions of the profile that lost counts, the heaviest first.
    pub fn losses(&self) -> Vec<Loss> {
        self.guiding.as_ref().map(Reach::losses).unwrap_or_default()
    }

    /// A sentence for each flag that has reached no function.
    pub fn misses(&self) -> impl Iterator<Item = String> {
        let globs = self.missed_globs.iter().map(|glob| format!("{glob} matches no function"));
        self.guiding
            .iter()
            .chain(&self.judging)
            .filter_map(Reach::miss)
            .map(|miss| self.with_advice(miss))
            .chain(globs)
    }

    /// The misses, and a sentence for each profile that was partly skipped or lost.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let of_profile = |reach: &Reach| {
            let shortfall = reach.shortfall().map(|it| self.with_advice(it));
            reach.profile.warnings().to_vec().into_iter().chain(shortfall)
        };
        let foreign =
            self.guiding.iter().filter(|reach| !reach.foreign_builds().is_empty()).map(|reach| {
                format!("{}: counts that seem to be of another program were not used", reach.flags)
            });
        self.misses()
            .chain(self.guiding.iter().chain(&self.judging).flat_map(of_profile))
            .chain(foreign)
    }
}
