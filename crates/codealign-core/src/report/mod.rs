//! What the pass did to a module, and what its user should be told.

mod function;
mod totals;

pub(crate) use function::Matches;
pub use function::{
    BlockReport, Cause, Change, Counts, Detail, Edit, FunctionReport, GivenUp, Jump, LoopDecision,
    LoopReport, Pad, Reason,
};
pub use totals::Totals;

use crate::arch::Arch;
use crate::coverage::Coverage;
use crate::policy::{Note, PolicyError, Rules};
use std::fmt;
use std::time::Duration;

/// What the pass did to a module.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The instruction set.
    pub arch: Arch,
    /// The functions, in address order within an object or a Wasm module.
    pub functions: Vec<FunctionReport>,
    /// Exceptions that applied, and requests that the host cannot honour.
    pub notes: Vec<Note>,
    /// What the profile and the `--for` flags reached.
    pub coverage: Coverage,
    /// Time in the code generator, summed over threads.
    pub codegen_time: Duration,
    /// Time in the pass, with serialisation.
    pub pass_time: Duration,
    /// Time in the checker.
    pub check_time: Duration,
}

impl Report {
    /// A report with no functions yet.
    #[doc(hidden)]
    pub fn new(rules: &Rules) -> Self {
        Self {
            arch: rules.arch(),
            notes: rules.notes().to_vec(),
            coverage: Coverage::new(rules),
            ..Self::default()
        }
    }

    /// Counts `function`, and lists it if `detail` asks for that or it was skipped. Returns whether
    /// it was listed.
    #[doc(hidden)]
    pub fn add(&mut self, function: FunctionReport, detail: Detail) -> bool {
        self.coverage.count(&function);
        let is_listed = detail > Detail::Sizes || function.skipped.is_some();
        self.functions.extend(is_listed.then_some(function));
        is_listed
    }

    /// Under `--strict`, refuses a profile or a `--for` that has reached no function. Call it once
    /// every function is in.
    pub fn judge(&self, rules: &Rules) -> Result<(), PolicyError> {
        self.coverage
            .misses()
            .find(|_| rules.is_strict())
            .map_or(Ok(()), |miss| Err(PolicyError::Unmet(miss)))
    }

    /// The sums over all functions.
    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.functions.iter().for_each(|function| totals.count(function));
        totals
    }

    /// What a user should be told even if they asked for no report: each explicit flag
    /// that could not be honoured, and each skipped function.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let unmet =
            self.notes.iter().filter(|note| note.is_unmet_request).map(|note| note.text.clone());
        let skipped = |function: &FunctionReport| {
            let reason = function.skipped.as_ref()?;
            Some(format!("{} was left unaligned: {reason}", function.readable_name()))
        };
        unmet.chain(self.coverage.warnings()).chain(self.functions.iter().filter_map(skipped))
    }
}

/// A few lines for a host's log: the totals if functions are listed, the profile, notes and warnings.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "codealign for {}: {:.1?} in the pass, {:.1?} in the checker",
            self.arch, self.pass_time, self.check_time
        )?;
        let Totals {
            functions,
            skipped_functions,
            text_bytes,
            padding_bytes,
            loops,
            needless_crossings,
            ..
        } = self.totals();
        if functions > skipped_functions {
            write!(
                f,
                "\nfunctions: {functions}, in {text_bytes} bytes of which {padding_bytes} are padding"
            )?;
            write!(
                f,
                "\ninner loops: {loops}, of which {needless_crossings} cross a line needlessly"
            )?;
        }
        if let Some(totals) = self.coverage.profile() {
            write!(
                f,
                "\nprofile: {} functions matched, {} stale, {:.1}% of its counts used",
                totals.profiled_functions,
                totals.stale_functions,
                100.0 * totals.profile_coverage
            )?;
        }
        for note in self.notes.iter().filter(|note| !note.is_unmet_request) {
            write!(f, "\nnote: {}", note.text)?;
        }
        self.warnings().try_for_each(|warning| write!(f, "\nwarning: {warning}"))
    }
}
