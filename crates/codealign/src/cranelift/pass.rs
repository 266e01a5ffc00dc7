//! The pass on one compiled function.

use super::cache::{self, CacheEntry};
use super::cranelift_codegen::isa::TargetIsa;
use super::cranelift_codegen::{CompiledCode, ir};
use super::facts::Lifter;
use super::frame::{self, Declarations};
use super::isa::rules_for;
use super::machine_code::MachineCode;
use super::marks::BlockMarks;
use super::mover::Mover;
use crate::counting::{CounterStore, Probes, ensure_counts_here};
use crate::{Boundary, Detail, Error, FunctionReport, Opening, Policy, Report, Rules, Spacing};
use codealign_core::profile::Identity;
use codealign_core::{Aligner, Cfg, Extras, Host, Start};
use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Goes ahead of Cranelift's listing, which is text that we cannot change to match.
const STALE_LISTING: &str = "; This is Cranelift's code, before codealign changed it. Disassemble the bytes to see what runs.\n";

/// A host that takes each function's alignment and decides its address.
const ANY_HOST: Host = Host::named("the host");

/// Aligns functions that Cranelift has compiled, for a host that places them itself.
///
/// Put each function on its buffer's new alignment.
///
/// ```
/// use cranelift_codegen::{Context, isa, settings};
///
/// let flags = settings::Flags::new(settings::builder());
/// let isa = isa::lookup_by_name("x86_64")?.finish(flags)?;
/// let mut pass = codealign::Pass::new(&"-malign-functions=6".parse()?, &*isa)?;
///
/// let function = cranelift_reader::parse_functions("function %f() {\nblock0:\n return\n}")?;
/// let mut context = Context::for_function(function[0].clone());
/// context.compile(&*isa, &mut Default::default()).map_err(|error| error.inner)?;
/// let mut code = context.take_compiled_code().unwrap();
/// pass.run("f", &mut code)?;
/// assert_eq!(code.buffer.alignment, 64);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Pass {
    rules: Arc<Rules>,
    detail: Detail,
    spacing: Option<Arc<dyn Spacing>>,
    pub(super) counters: CounterStore,
    /// What the host has said of the next function.
    next: Hints,
    settings: frame::Settings,
    pub(super) entry: CacheEntry,
    pass_time: Duration,
    check_time: Duration,
}

/// Working memory, reused from function to function.
#[derive(Default)]
struct Workspace {
    lifter: Lifter,
    cfg: Cfg,
    aligner: Aligner,
    mover: Mover,
}

thread_local! {
    /// It is the thread's and not the pass's, since many JITs make a module for each function, and keep them all.
    static WORKSPACE: Cell<Option<Box<Workspace>>> = const { Cell::new(None) };
}

/// After a larger function the workspace is freed, so that a thread does not hold on to megabytes.
const LARGEST_KEPT_FUNCTION: usize = 128 << 10;

/// What is known of a function besides its compiled code.
#[derive(Debug, Default)]
pub(super) struct Hints {
    /// Offsets, each with how often the code runs from there to the next.
    pub weights: Vec<(u32, u32)>,
    pub marks: BlockMarks,
    pub declarations: Option<Declarations>,
}

/// One function, as its host sees it.
pub(super) struct Task<'a> {
    pub extras: Extras<'a>,
    pub start: Start,
    /// Its own rules, in place of the pass's.
    pub rules: Option<&'a Rules>,
    pub hints: Hints,
}

/// What became of one function.
pub(super) struct Outcome<'a> {
    pub machine: MachineCode<'a>,
    /// Whether that differs from what Cranelift made.
    pub is_changed: bool,
    /// The fill to write before it, where its offset was known.
    pub gap: Vec<u8>,
    pub probes: Option<Probes>,
    /// Whether it was laid out at its cold start.
    pub is_cold: bool,
    pub report: FunctionReport,
}

impl<'a> Task<'a> {
    /// The function with the symbol `name`, whose offset is hidden.
    pub fn new(name: &'a str, hints: Hints) -> Self {
        // CLIF text writes a `%` before a name, and a module numbers those that have none.
        let name = name.trim_start_matches('%');
        let identity = Identity {
            name: Some(name).filter(|it| !it.starts_with(".Lfn") && !it.is_empty()),
            ..Identity::default()
        };
        Self {
            extras: Extras { name, identity: Some(identity), ..Extras::default() },
            start: Start::Hidden,
            rules: None,
            hints,
        }
    }
}

impl Pass {
    /// A pass for code from `isa`, whose `opt_level` applies if the policy has no `-O` flag.
    ///
    /// It refuses a policy that counts, since the code may be stored or run elsewhere.
    pub fn new(policy: &Policy, isa: &dyn TargetIsa) -> Result<Self, Error> {
        let pass = Self::for_any_host(policy, isa, CounterStore::default())?;
        if pass.rules.counts_any() {
            return Err(Error::CannotCount(
                "puts this process's addresses in the code: count in an object with `AlignedModule`, or call `Pass::for_jit` if the code runs here",
            ));
        }
        Ok(pass)
    }

    /// The same for code that will run only in this process, and so may count.
    pub fn for_jit(policy: &Policy, isa: &dyn TargetIsa) -> Result<Self, Error> {
        let pass = Self::for_any_host(policy, isa, CounterStore::in_process())?;
        if pass.rules.counts_any() {
            ensure_counts_here(isa.triple())?;
        }
        Ok(pass)
    }

    fn for_any_host(
        policy: &Policy,
        isa: &dyn TargetIsa,
        counters: CounterStore,
    ) -> Result<Self, Error> {
        cache::verify_layout()?;
        let rules = rules_for(policy, isa)?.hosted_by(ANY_HOST)?;
        rules.log_unmet_requests();
        Ok(Self::with_rules(rules.into(), isa, counters))
    }

    pub(super) fn with_rules(
        rules: Arc<Rules>,
        isa: &dyn TargetIsa,
        counters: CounterStore,
    ) -> Self {
        Self {
            rules,
            detail: Detail::Sizes,
            spacing: None,
            counters,
            next: Hints::default(),
            settings: frame::Settings::of(isa),
            entry: CacheEntry::new(),
            pass_time: Duration::ZERO,
            check_time: Duration::ZERO,
        }
    }

    /// Sets how much each function's report holds. Any more than [`Detail::Sizes`] lifts
    /// the code even if the policy changes nothing.
    pub fn set_detail(&mut self, detail: Detail) {
        self.detail = detail;
    }

    /// Adds bytes to each function from now on.
    #[doc(hidden)]
    pub fn set_spacing(&mut self, spacing: Option<Arc<dyn Spacing>>) {
        self.spacing = spacing;
    }

    /// Tells order and fitting how often the next function's code runs: from each offset, such as
    /// those in `bb_starts`, up to the next. Offset 0 counts its calls. A loop of weight 0 is
    /// left alone.
    pub fn set_weights(&mut self, weights: impl IntoIterator<Item = (u32, u32)>) {
        self.next.weights = weights.into_iter().collect();
        self.next.weights.sort_unstable();
    }

    /// Gives it the marks that the next function was compiled with.
    pub fn set_marks(&mut self, marks: BlockMarks) {
        self.next.marks = marks;
    }

    /// Gives it the CLIF that the next function was compiled from, which has the calling conventions and the sizes
    /// of stack slots. With those, `-felide-moves` removes more.
    pub fn set_function(&mut self, function: &ir::Function) {
        self.next.declarations = Some(Declarations::of(function));
    }

    /// The resolved policy.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// The counters of the functions that it has made count, which takes [`for_jit`](Self::for_jit).
    #[cfg(feature = "counters")]
    pub fn counters(&self) -> crate::Counters {
        self.counters.in_process.clone().unwrap_or_default()
    }

    /// Aligns `code` in place. `name` is for the report, for profiles and for `--for`.
    ///
    /// A function that cannot be aligned is left as it is, and its report says why. Under
    /// `--strict` that is an error.
    pub fn run(&mut self, name: &str, code: &mut CompiledCode) -> Result<FunctionReport, Error> {
        let task = Task::new(name, std::mem::take(&mut self.next));
        let Outcome { machine, is_changed, report, .. } = self.align(code, task)?;
        if is_changed {
            *code = self.timed(|pass| {
                pass.entry.write(machine)?;
                pass.entry.read()
            })?;
        }
        Ok(report)
    }

    /// The last function that this thread aligned, before and after, for a test that checks it again.
    /// One with no branch may be passed over, unless the test has asked for [detail](Self::set_detail).
    #[doc(hidden)]
    pub fn last(&self) -> (codealign_core::Code, codealign_core::Aligned) {
        let workspace = WORKSPACE.take().unwrap_or_default();
        let last = (workspace.cfg.source.clone(), workspace.aligner.last().0.clone());
        WORKSPACE.set(Some(workspace));
        last
    }

    /// Adds the time spent in the pass and in the checker since the last call to `report`.
    pub fn add_times_to(&mut self, report: &mut Report) {
        let check_time = std::mem::take(&mut self.check_time);
        report.pass_time += std::mem::take(&mut self.pass_time).saturating_sub(check_time);
        report.check_time += check_time;
    }

    pub(super) fn detail(&self) -> Detail {
        self.detail
    }

    /// Whether it would leave a function with these `rules` of its own as it is.
    pub(super) fn is_idle(&self, rules: Option<&Rules>) -> bool {
        rules.unwrap_or(&self.rules).changes_nothing() && !self.needs_every_layout()
    }

    /// Whether even a function that its rules leave alone must be laid out, for its report or for a benchmark.
    fn needs_every_layout(&self) -> bool {
        self.detail > Detail::Sizes || self.spacing.is_some()
    }

    pub(super) fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let began = Instant::now();
        let result = work(self);
        self.pass_time += began.elapsed();
        result
    }

    /// Lays `stock` out. If that fails it keeps its bytes, which is an error only under `--strict`.
    pub(super) fn align<'a>(
        &mut self,
        stock: &'a CompiledCode,
        task: Task,
    ) -> Result<Outcome<'a>, Error> {
        let name = task.extras.name;
        let _function = tracing::debug_span!("function", name).entered();
        let own_rules = self.rules.clone();
        let rules = task.rules.unwrap_or(&own_rules);
        let mut outcome = if self.is_idle(task.rules) && task.hints.marks.is_empty() {
            Outcome::unchanged(MachineCode::read(stock), task.start)
        } else {
            // A host may compile as its thread ends, when the workspace has gone.
            let mut workspace = WORKSPACE.try_with(Cell::take).ok().flatten().unwrap_or_default();
            let outcome = self.timed(|pass| {
                pass.run_pipeline(&mut workspace, MachineCode::read(stock), rules, &task)
            });
            self.check_time += workspace.aligner.take_check_time();
            if stock.code_buffer().len() <= LARGEST_KEPT_FUNCTION {
                _ = WORKSPACE.try_with(|kept| kept.set(Some(workspace)));
            }
            outcome.unwrap_or_else(|reason| {
                Outcome::skipped(MachineCode::read(stock), rules, &task, &reason)
            })
        };
        name.clone_into(&mut outcome.report.name);
        if let Err(reason) = outcome.report.judge(rules) {
            return Err(Error::Skipped { name: outcome.report.readable_name(), reason });
        }
        if let Some(reason) = &outcome.report.skipped {
            tracing::warn!(function = name, reason, "left unaligned");
        }
        Ok(outcome)
    }

    fn lift(
        &self,
        Workspace { lifter, cfg, .. }: &mut Workspace,
        machine: &mut MachineCode,
        rules: &Rules,
        hints: &Hints,
    ) -> Result<(), codealign_core::Error> {
        cfg.source.arch = rules.arch();
        machine.find_polls(rules.arch());
        lifter.lift(machine, cfg)?;
        let source = &mut cfg.source;
        hints.marks.describe(machine, source);
        hints.marks.remove_from_ranges(machine);
        if rules.may_elide_moves() {
            source.moves = frame::describe(machine, self.settings, hints.declarations.as_ref());
        }
        if !hints.weights.is_empty() {
            source.weights.clone_from(&hints.weights);
        }
        Ok(())
    }

    fn run_pipeline<'a>(
        &mut self,
        workspace: &mut Workspace,
        mut machine: MachineCode<'a>,
        rules: &Rules,
        task: &Task,
    ) -> Result<Outcome<'a>, codealign_core::Error> {
        if task.start != Start::Hidden && machine.alignment > Boundary::MAX.bytes() {
            return Err(codealign_core::Error::OverAligned);
        }
        self.lift(workspace, &mut machine, rules, &task.hints)?;
        let Workspace { cfg, aligner, mover, .. } = workspace;
        // Many of a JIT's functions have no branch, and the phases would only copy them.
        let has_nothing_to_move =
            cfg.is_straight_line() && rules.for_function(task.extras.name).acts_only_on_branches();
        if has_nothing_to_move && !self.needs_every_layout() && task.hints.marks.is_empty() {
            return Ok(Outcome::unchanged(machine, task.start));
        }

        let reserved = Cell::new(None);
        let place_counters = |key| {
            let (first_counter, reservation) = self.counters.reserve(key);
            reserved.set(Some(reservation));
            first_counter
        };
        let source = machine.stock.code_buffer();
        let spacing = self.spacing.as_deref();
        let choose_spacer =
            spacing.map(|it| move |openings: &[Opening]| it.within(source, openings));
        let extras = Extras {
            counters: Some(&place_counters),
            spacing: choose_spacer.as_ref().map(|choose| choose as _),
            ..task.extras
        };
        aligner.align_with(cfg, rules, task.start, extras)?;

        let (aligned, checker) = aligner.last();
        if !aligned.offsets.is_identity() {
            mover.follow(&mut machine, aligned);
            if rules.checks() {
                let began = Instant::now();
                let verdict = mover.check(&mut machine, &cfg.source, aligned, checker);
                self.check_time += began.elapsed();
                verdict?;
            }
        }
        if aligned.offsets.is_reordered() {
            machine.sort();
        }
        let tail = spacing.map_or(0, |spacing| spacing.after(source));
        let tail = tail.next_multiple_of(rules.arch().instruction_boundary().bytes());
        let has_new_code = tail > 0 || aligned.bytes != source;
        if has_new_code {
            let mut bytes = aligned.bytes.clone();
            bytes.resize(bytes.len() + tail as usize, 0);
            machine.bytes = bytes.into();
            machine.listing = machine.listing.map(|text| [STALE_LISTING, &text].concat().into());
        }
        let is_raised =
            task.start == Start::Hidden && aligned.alignment.bytes() > machine.alignment;
        if is_raised {
            machine.alignment = aligned.alignment.bytes();
        }
        let probes = reserved.take().and_then(|reservation| {
            let rules = rules.for_function(task.extras.name);
            self.counters.commit(reservation, &aligned.counter_fields, rules.profile_output())
        });
        Ok(Outcome {
            machine,
            is_changed: has_new_code
                || is_raised
                || !aligned.offsets.is_identity()
                || !task.hints.marks.is_empty(),
            gap: aligned.gap.clone(),
            probes,
            is_cold: task.extras.cold_start.is_some() && aligner.never_ran(),
            report: aligner.report(self.detail),
        })
    }
}

/// The gap before a function that is not ours to lay out, as its hosts would leave it.
pub(super) fn plain_gap(alignment: u64, start: Start) -> Vec<u8> {
    match start {
        Start::At(offset) => vec![0; (offset.next_multiple_of(alignment.max(1)) - offset) as usize],
        Start::Hidden => Vec::new(),
    }
}

impl<'a> Outcome<'a> {
    fn unchanged(machine: MachineCode<'a>, start: Start) -> Self {
        let gap = plain_gap(machine.alignment.into(), start);
        let mut report = FunctionReport::bare("", machine.bytes.len() as u32);
        report.gap = gap.len() as u32;
        report.alignment = Boundary::covering(machine.alignment);
        Self { machine, is_changed: false, gap, probes: None, is_cold: false, report }
    }

    /// Leaves a function's bytes alone. Its entry can still be aligned.
    fn skipped(
        mut machine: MachineCode<'a>,
        rules: &Rules,
        task: &Task,
        reason: &codealign_core::Error,
    ) -> Self {
        let floor = rules.for_function(task.extras.name).function_floor().bytes();
        let is_changed = floor > machine.alignment || !task.hints.marks.is_empty();
        machine.alignment = machine.alignment.max(floor);
        task.hints.marks.remove_from_ranges(&mut machine);
        let mut outcome = Self { is_changed, ..Self::unchanged(machine, task.start) };
        outcome.report.skipped = Some(reason.to_string());
        outcome
    }
}
