//! How much of a module its profile and its `--for` flags reached.

use crate::policy::{Glob, Rules};
use crate::profile::{Match, Profile};
use crate::report::FunctionReport;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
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
#[non_exhaustive]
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
#[non_exhaustive]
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
    /// The records of functions that are inlined where no counts reach.
    inlined: HashSet<usize>,
    /// Those whose names the code has, though nothing matched.
    namesakes: HashSet<usize>,
    scope: Scope,
}

/// How much of a profile the code should match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// It is a whole program: all of every build of that.
    Program,
    /// It is an object, and several may share a profile: the one build that has most of its functions.
    Object,
    /// It is whatever a JIT has compiled so far: the counts of just those functions.
    Functions,
}

/// One record's part in the coverage.
struct Part {
    record: usize,
    counts: f64,
    share: Option<f64>,
}

impl Reach {
    fn add(&mut self, name: &str, matches: &[Match]) {
        if matches.is_empty() && self.scope == Scope::Functions {
            self.namesakes.extend(self.profile.records_named(name));
        }
        self.inlined.extend(matches.iter().filter(|it| it.is_inlined).map(|it| it.record));
        self.functions += u64::from(!matches.is_empty());
        for found in matches.iter().filter(|it| it.record < self.profile.len()) {
            let share = self.shares.entry(found.record).or_default();
            *share = share.max(found.share);
        }
    }

    fn part(&self, record: usize) -> Part {
        let counts = self.profile.counts(record).iter().map(|&it| it as f64).sum();
        Part { record, counts, share: self.shares.get(&record).copied() }
    }

    /// The records of each build.
    fn builds(&self) -> BTreeMap<u64, Vec<Part>> {
        let mut builds = BTreeMap::<u64, Vec<Part>>::new();
        for (record, (key, _)) in self.profile.functions().enumerate() {
            builds.entry(key.build).or_default().push(self.part(record));
        }
        builds
    }

    /// Format 1 loses a function to any edit, so a low figure says little there.
    fn is_another_programs(&self, build: &[Part]) -> bool {
        self.profile.key(build[0].record).content.is_some() && coverage_of(build) < FOREIGN_COVERAGE
    }

    /// The builds of other programs whose counts some functions would take.
    fn foreign_builds(&self) -> Vec<u64> {
        if self.scope != Scope::Program {
            return Vec::new();
        }
        let is_foreign = |parts: &[Part]| {
            self.is_another_programs(parts)
                && parts.len() >= FEWEST_FOREIGN_FUNCTIONS
                && parts.iter().any(|part| part.share.is_some())
        };
        self.builds()
            .into_iter()
            .filter(|(_, parts)| is_foreign(parts))
            .map(|(build, _)| build)
            .collect()
    }

    /// Whether all that matched was then thrown away as another program's.
    fn is_discarded(&self) -> bool {
        let foreign = self.foreign_builds();
        !foreign.is_empty()
            && self.shares.keys().all(|&it| foreign.contains(&self.profile.key(it).build))
    }

    /// The records that the code is judged on.
    fn parts(&self) -> Vec<Part> {
        let mut parts: Vec<_> = match self.scope {
            Scope::Program => {
                // One folder may hold the profiles of several modules.
                let (others, own): (Vec<_>, Vec<_>) =
                    self.builds().into_values().partition(|build| self.is_another_programs(build));
                if own.is_empty() { others } else { own }.into_iter().flatten().collect()
            }
            Scope::Object => {
                let rank = |parts: &Vec<Part>| {
                    (
                        parts.iter().filter(|it| it.share.is_some()).count(),
                        coverage_of(parts).to_bits(),
                    )
                };
                self.builds().into_values().max_by_key(rank).unwrap_or_default()
            }
            Scope::Functions => {
                let records: BTreeSet<_> = self.shares.keys().chain(&self.namesakes).collect();
                records.into_iter().map(|&record| self.part(record)).collect()
            }
        };
        for part in parts.iter_mut().filter(|part| self.inlined.contains(&part.record)) {
            part.share = Some(0.0);
        }
        parts
    }

    fn losses(&self) -> Vec<Loss> {
        let parts = self.parts();
        let mut by_name = HashMap::<String, f64>::new();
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
        if self.is_discarded() {
            return Some(format!(
                "{}: its counts seem to be of another program, and were not used",
                self.flags
            ));
        }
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
    #[doc(hidden)]
    pub fn new(rules: &Rules) -> Self {
        let reach = |(profile, flags): (&Arc<Profile>, &str)| Reach {
            profile: profile.clone(),
            flags: flags.to_owned(),
            functions: 0,
            shares: HashMap::new(),
            inlined: HashSet::new(),
            namesakes: HashSet::new(),
            scope: Scope::Object,
        };
        let [guiding, judging] = rules.profiles_and_flags().map(|given| given.map(reach));
        Self { guiding, judging, missed_globs: rules.globs().cloned().collect(), ..Self::default() }
    }

    /// Says how much of a profile the code should match, before any function is counted.
    #[doc(hidden)]
    pub fn set_scope(&mut self, scope: Scope) {
        self.guiding.iter_mut().chain(&mut self.judging).for_each(|reach| reach.scope = scope);
    }

    /// Adds `advice` to each warning that a profile matched little or nothing.
    #[doc(hidden)]
    pub fn advise(&mut self, advice: &'static str) {
        self.advice = Some(advice);
    }

    fn with_advice(&self, warning: String) -> String {
        match self.advice {
            Some(advice) => format!("{warning} ({advice})"),
            None => warning,
        }
    }

    /// Counts one more function.
    #[doc(hidden)]
    pub fn count(&mut self, function: &FunctionReport) {
        let FunctionReport { name, matches, counts, .. } = function;
        self.missed_globs.retain(|glob| !glob.matches(name));
        if let Some(reach) = &mut self.guiding {
            reach.add(name, &matches.guiding);
        }
        if let Some(reach) = &mut self.judging {
            reach.add(name, &matches.judging);
        }
        let counts = counts.unwrap_or_default();
        self.taken_branches = self.taken_branches.saturating_add(counts.taken_branches);
        self.dispatches = self.dispatches.saturating_add(counts.dispatches);
        self.instructions = self.instructions.saturating_add(counts.instructions);
    }

    /// What the profile matched, if there is one. Under `--weigh-by`, the branches and dispatches are
    /// by that profile, and so is the rest if there is no other.
    pub fn profile(&self) -> Option<ProfileTotals> {
        let is_discarded = self.guiding.as_ref().is_some_and(Reach::is_discarded);
        self.guiding.as_ref().or(self.judging.as_ref()).map(|reach| ProfileTotals {
            profiled_functions: if is_discarded { 0 } else { reach.functions },
            stale_functions: (reach.profile.len() - reach.shares.len()) as u64,
            profile_coverage: coverage_of(&reach.parts()),
            taken_branches: self.taken_branches,
            dispatches: self.dispatches,
            instructions: self.instructions,
        })
    }

    /// The builds in the guiding profile that seem to be of another program. Two programs share their
    /// libraries but use them differently, so the model is a better guide than such counts.
    #[doc(hidden)]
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
        // Counts that only judge are used whoever's they are.
        let judging = self.judging.iter().filter(|reach| reach.functions == 0);
        self.guiding
            .iter()
            .chain(judging)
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
        let foreign = self
            .guiding
            .iter()
            .filter(|reach| !reach.foreign_builds().is_empty() && !reach.is_discarded())
            .map(|reach| {
                format!("{}: counts that seem to be of another program were not used", reach.flags)
            });
        self.misses()
            .chain(self.guiding.iter().chain(&self.judging).flat_map(of_profile))
            .chain(foreign)
    }
}
