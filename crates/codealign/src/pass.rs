//! The pass on one compiled function.

use crate::facts::Lifter;
use crate::frame::{self, Declarations};
use crate::isa::rules_for;
use crate::metadata::Mover;
use crate::mirror::{self, Mirror};
use crate::{
    BlockMarks, Boundary, Counters, Detail, Error, FunctionReport, Opening, Policy, Report, Rules,
    Spacing,
};
use codealign_core::profile::{FunctionKey, Identity};
use codealign_core::target::{CounterAt, CounterField};
use codealign_core::{Aligner, Cfg, Extras, Host, Start};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::{CompiledCode, FinalizedMachReloc, incremental_cache, ir};
use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A host that takes each function's alignment and decides its address.
const ANY_HOST: Host = Host::named("the host");

/// Aligns functions that Cranelift has compiled, for a host that places them itself.
///
/// Put each function on its new `buffer.alignment`.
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
    /// `None` where the host keeps the counters in an object.
    counters: Option<Counters>,
    weights: Vec<(u32, u32)>,
    marks: BlockMarks,
    settings: frame::Settings,
    declarations: Option<Declarations>,
    lifter: Lifter,
    cfg: Cfg,
    aligner: Aligner,
    mover: Mover,
    blob: Vec<u8>,
    pub(crate) carrier: ir::Function,
    pass_time: Duration,
    check_time: Duration,
}

/// One function, as its host sees it.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub extras: Extras<'a>,
    pub start: Start,
    /// Its own rules, in place of the pass's.
    pub rules: Option<&'a Rules>,
    /// Whether its relocations stay listed as they were, wherever their instructions go.
    pub keeps_relocation_order: bool,
}

/// A function's key, and the fields that must name its counters.
pub type Probes = (FunctionKey<'static>, Vec<(u32, CounterField, u32)>);

/// What became of one function.
#[derive(Default)]
pub(crate) struct Outcome {
    /// The aligned function, serialised; `None` if the input stands as it is.
    pub blob: Option<Vec<u8>>,
    /// The fill to write before it, where its offset was known.
    pub gap: Vec<u8>,
    /// If it counts in an object: its key, and the fields that must name its counters.
    pub probes: Option<Probes>,
    /// Whether it was laid out at its cold start.
    pub is_cold: bool,
    pub report: FunctionReport,
}

impl<'a> Task<'a> {
    /// The function with the symbol `name`, whose offset is hidden.
    pub fn named(name: &'a str) -> Self {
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
            keeps_relocation_order: false,
        }
    }
}

impl Pass {
    /// A pass for code from `isa`, whose `opt_level` applies if the policy has no `-O` flag.
    ///
    /// It refuses a policy that counts, since the code may be stored or run elsewhere.
    pub fn new(policy: &Policy, isa: &dyn TargetIsa) -> Result<Self, Error> {
        let pass = Self::for_any_host(policy, isa, None)?;
        if pass.rules.counts_any() {
            return Err(Error::CannotCount(
                "puts this process's addresses in the code: count in an object with `AlignedModule`, or call `Pass::for_jit` if the code runs here",
            ));
        }
        Ok(pass)
    }

    /// The same for code that will run only in this process, and so may count.
    pub fn for_jit(policy: &Policy, isa: &dyn TargetIsa) -> Result<Self, Error> {
        let pass = Self::for_any_host(policy, isa, Some(Counters::default()))?;
        if pass.rules.counts_any() {
            crate::isa::ensure_runs_here(isa.triple())?;
        }
        Ok(pass)
    }

    fn for_any_host(
        policy: &Policy,
        isa: &dyn TargetIsa,
        counters: Option<Counters>,
    ) -> Result<Self, Error> {
        mirror::verify_layout()?;
        let rules = rules_for(policy, isa)?.hosted_by(ANY_HOST)?;
        first_report(&rules);
        Ok(Self::with_rules(rules.into(), isa, counters))
    }

    pub(crate) fn with_rules(
        rules: Arc<Rules>,
        isa: &dyn TargetIsa,
        counters: Option<Counters>,
    ) -> Self {
        let mut cfg = Cfg::default();
        cfg.source.arch = rules.arch();
        Self {
            rules,
            detail: Detail::Sizes,
            spacing: None,
            counters,
            weights: Vec::new(),
            marks: BlockMarks::default(),
            settings: frame::Settings::of(isa),
            declarations: None,
            lifter: Lifter::default(),
            cfg,
            aligner: Aligner::default(),
            mover: Mover::default(),
            blob: Vec::new(),
            carrier: mirror::carrier(),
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
    pub fn set_spacing(&mut self, spacing: Option<Arc<dyn Spacing>>) {
        self.spacing = spacing;
    }

    /// Tells order and fitting how often the next function's code runs: from each offset, such as
    /// those in `bb_starts`, up to the next. Offset 0 counts its calls. A loop of weight 0 is
    /// left alone.
    pub fn set_weights(&mut self, weights: impl IntoIterator<Item = (u32, u32)>) {
        self.weights.clear();
        self.weights.extend(weights);
        self.weights.sort_unstable();
    }

    /// Gives it the marks that the next function was compiled with.
    pub fn set_marks(&mut self, marks: BlockMarks) {
        self.marks = marks;
    }

    /// Gives it the CLIF that the next function was compiled from, which has the calling conventions and the sizes
    /// of stack slots. With those, `-felide-moves` removes more.
    pub fn set_function(&mut self, function: &ir::Function) {
        self.set_declarations(Some(Declarations::of(function)));
    }

    pub(crate) fn set_declarations(&mut self, declarations: Option<Declarations>) {
        self.declarations = declarations;
    }

    /// The resolved policy.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// The counters of the functions that it has made count, which takes [`for_jit`](Self::for_jit).
    pub fn counters(&self) -> Counters {
        self.counters.clone().unwrap_or_default()
    }

    /// Aligns `code` in place. `name` is for the report, for profiles and for `--for`.
    ///
    /// A function that cannot be aligned is left as it is, and its report says why. Under
    /// `--strict` that is an error.
    pub fn run(&mut self, name: &str, code: &mut CompiledCode) -> Result<FunctionReport, Error> {
        let outcome = self.align_compiled(code, Task::named(name));
        // They must never be taken for those of another function.
        self.declarations = None;
        let outcome = outcome?;
        if let Some(blob) = outcome.blob {
            *code = self.read(&blob)?;
        }
        Ok(outcome.report)
    }

    pub(crate) fn read(&mut self, blob: &[u8]) -> Result<CompiledCode, Error> {
        let read = self.timed(|pass| incremental_cache::try_finish_recompile(&pass.carrier, blob));
        read.map_err(|error| Error::Serialisation(error.to_string()))
    }

    /// The last function that it aligned, before and after, for a host that checks it again.
    pub fn last(&self) -> (&codealign_core::Code, &codealign_core::Aligned) {
        (&self.cfg.source, self.aligner.last().0)
    }

    /// Adds the time spent in the pass and in the checker since the last call to `report`.
    pub fn add_times_to(&mut self, report: &mut Report) {
        let check_time = std::mem::take(&mut self.check_time) + self.aligner.take_check_time();
        report.pass_time += std::mem::take(&mut self.pass_time).saturating_sub(check_time);
        report.check_time += check_time;
    }

    pub(crate) fn detail(&self) -> Detail {
        self.detail
    }

    /// Whether it would leave a function with these `rules` of its own as it is.
    pub(crate) fn is_idle(&self, rules: Option<&Rules>) -> bool {
        rules.unwrap_or(&self.rules).changes_nothing()
            && self.detail == Detail::Sizes
            && self.spacing.is_none()
            && self.marks.is_empty()
    }

    pub(crate) fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let began = Instant::now();
        let result = work(self);
        self.pass_time += began.elapsed();
        result
    }

    pub(crate) fn align_compiled(
        &mut self,
        code: &CompiledCode,
        task: Task,
    ) -> Result<Outcome, Error> {
        let outcome = if self.is_idle(task.rules) {
            let mut outcome =
                Outcome::unchanged(code.code_buffer(), code.buffer.alignment, task.start);
            task.extras.name.clone_into(&mut outcome.report.name);
            outcome
        } else {
            let blob =
                self.timed(|pass| mirror::serialise(code, std::mem::take(&mut pass.blob)))?;
            let outcome = self.align_blob(&blob, task);
            self.blob = blob;
            outcome?
        };
        judge(task.rules.unwrap_or(&self.rules), &outcome.report)?;
        Ok(outcome)
    }

    /// The same for a host that reads only the bytes, which are [`last`](Self::last)'s, and the relocations,
    /// which stay in their order.
    /// `None` if the function needs [`align_compiled`](Self::align_compiled) after all.
    pub(crate) fn align_bytes(
        &mut self,
        code: &CompiledCode,
        task: Task,
    ) -> Option<(Outcome, Vec<FinalizedMachReloc>)> {
        let (own, marks) = (self.rules.clone(), std::mem::take(&mut self.marks));
        let aligned = self.timed(|pass| {
            let mut mirror = Mirror::borrow(
                code,
                !marks.is_empty(),
                task.rules.unwrap_or(&own).elides_any_moves(),
            )
            .filter(|_| !pass.is_idle(task.rules) && pass.spacing.is_none())?;
            let outcome =
                pass.align_mirror(&mut mirror, task.rules.unwrap_or(&own), &marks, task).ok()?;
            Some((outcome, mirror.relocs))
        });
        let Some((mut outcome, relocs)) = aligned else {
            self.marks = marks;
            return None;
        };
        outcome.report = self.aligner.report(self.detail);
        Some((outcome, relocs))
    }

    fn align_blob(&mut self, blob: &[u8], task: Task) -> Result<Outcome, Error> {
        let _function = tracing::debug_span!("function", name = task.extras.name).entered();
        let (own, marks) = (self.rules.clone(), std::mem::take(&mut self.marks));
        let rules = task.rules.unwrap_or(&own);
        let mut outcome = self.timed(|pass| {
            let mut mirror = Mirror::read(blob)?;
            match pass.align_mirror(&mut mirror, rules, &marks, task) {
                Ok(outcome) => {
                    Ok(Outcome { blob: pass.write(mirror, blob.len(), &marks, task)?, ..outcome })
                }
                Err(reason) => {
                    skip(blob, &rules.for_function(task.extras.name), &marks, task.start, &reason)
                }
            }
        })?;
        if outcome.report.skipped.is_none() {
            outcome.report = self.aligner.report(self.detail);
        }
        task.extras.name.clone_into(&mut outcome.report.name);
        Ok(outcome)
    }

    /// Runs the pipeline, and moves every offset in `mirror` after its instruction.
    fn align_mirror(
        &mut self,
        mirror: &mut Mirror,
        rules: &Rules,
        marks: &BlockMarks,
        task: Task,
    ) -> Result<Outcome, codealign_core::Error> {
        let weights = std::mem::take(&mut self.weights);
        if task.start != Start::Hidden && mirror.alignment > Boundary::MAX.bytes() {
            return Err(codealign_core::Error::OverAligned);
        }
        self.lifter.lift(mirror, &mut self.cfg)?;
        marks.describe(mirror, &mut self.cfg.source);
        marks.remove_from_ranges(mirror);
        if rules.elides_any_moves() {
            self.cfg.source.moves =
                frame::describe(mirror, self.settings, self.declarations.as_ref());
        }
        if !weights.is_empty() {
            self.cfg.source.weights = weights;
        }

        let counted = Cell::new(None);
        let place_counters = |key: FunctionKey<'static>| {
            let slots =
                self.counters.as_ref().map(|counters| counters.allocate(key.counters as usize));
            let at = slots
                .as_ref()
                .map_or(CounterAt::Relocated, |slots| CounterAt::Address(slots.address()));
            counted.set(Some((key, slots)));
            at
        };
        let source = mirror.data;
        let space = self
            .spacing
            .as_deref()
            .map(|spacing| move |openings: &[Opening]| spacing.within(source, openings));
        let extras = Extras {
            counters: Some(&place_counters),
            spacing: space.as_ref().map(|space| space as _),
            ..task.extras
        };
        self.aligner.align_with(&self.cfg, rules, task.start, extras)?;

        let (aligned, checker) = self.aligner.last();
        if !aligned.offsets.is_identity() {
            self.mover.follow(mirror, aligned);
            if rules.checks() {
                let began = Instant::now();
                let verdict = self.mover.check(mirror, &self.cfg.source, aligned, checker);
                self.check_time += began.elapsed();
                verdict?;
            }
        }
        let is_cold = task.extras.cold_start.is_some() && self.aligner.never_ran();
        let mut outcome = Outcome { gap: aligned.gap.clone(), is_cold, ..Outcome::default() };
        match (counted.take(), &self.counters) {
            (Some((key, Some(slots))), Some(counters)) => {
                counters.add(key, slots, rules.for_function(task.extras.name).profile_output())
            }
            (counted, _) => {
                outcome.probes = counted.map(|(key, _)| (key, aligned.counter_fields.clone()))
            }
        }
        Ok(outcome)
    }

    /// The function last aligned, with the metadata in `mirror`; `None` if nothing changed.
    fn write(
        &self,
        mirror: Mirror,
        old_len: usize,
        marks: &BlockMarks,
        task: Task,
    ) -> Result<Option<Vec<u8>>, Error> {
        let ((aligned, _), source, alignment) =
            (self.aligner.last(), mirror.data, mirror.alignment);
        let tail = self.spacing.as_ref().map_or(0, |spacing| spacing.after(source));
        let tail = tail.next_multiple_of(self.rules.arch().instruction_boundary().bytes());
        let with_tail = (tail > 0).then(|| [&aligned.bytes[..], &vec![0; tail as usize]].concat());
        let mut mirror = mirror;
        mirror.data = with_tail.as_ref().unwrap_or(&aligned.bytes);
        if task.start == Start::Hidden {
            mirror.alignment = alignment.max(aligned.alignment.bytes());
        }
        if aligned.offsets.is_reordered() {
            mirror.sort(task.keeps_relocation_order);
        }
        let is_changed = mirror.alignment != alignment
            || mirror.data != source
            || !aligned.offsets.is_identity()
            || !marks.is_empty();
        is_changed
            .then(|| {
                mirror.write(
                    old_len + mirror.data.len().saturating_sub(source.len()) + old_len / 32 + 16,
                )
            })
            .transpose()
    }
}

/// Leaves a function's bytes alone. Its entry can still be aligned.
fn skip(
    blob: &[u8],
    rules: &Rules,
    marks: &BlockMarks,
    start: Start,
    reason: &codealign_core::Error,
) -> Result<Outcome, Error> {
    let mut mirror = Mirror::read(blob)?;
    let alignment = mirror.alignment.max(rules.function_floor().bytes());
    let mut outcome = Outcome::unchanged(mirror.data, alignment, start);
    if std::mem::replace(&mut mirror.alignment, alignment) != alignment || !marks.is_empty() {
        marks.remove_from_ranges(&mut mirror);
        outcome.blob = Some(mirror.write(blob.len() + 2)?);
    }
    outcome.report.skipped = Some(reason.to_string());
    Ok(outcome)
}

/// Warns of a skipped function, or under `--strict` refuses it.
fn judge(rules: &Rules, report: &FunctionReport) -> Result<(), Error> {
    report
        .judge(rules)
        .map_err(|reason| Error::Skipped { name: report.readable_name(), reason })?;
    if let Some(reason) = &report.skipped {
        tracing::warn!(function = report.name, reason, "left unaligned");
    }
    Ok(())
}

impl Outcome {
    /// A function as Cranelift made it, placed as its hosts would place it.
    pub fn unchanged(bytes: &[u8], alignment: u32, start: Start) -> Self {
        let gap = match start {
            Start::At(offset) => (offset.next_multiple_of(alignment.max(1).into()) - offset) as u32,
            Start::Hidden => 0,
        };
        let report = FunctionReport {
            size: bytes.len() as u32,
            gap,
            alignment: Boundary::covering(alignment),
            ..FunctionReport::default()
        };
        Self { gap: vec![0; gap as usize], report, ..Self::default() }
    }
}

/// A report with no functions yet. Its unmet flags are logged.
pub(crate) fn first_report(rules: &Rules) -> Report {
    rules
        .notes()
        .iter()
        .filter(|note| note.is_unmet_request)
        .for_each(|note| tracing::warn!("{}", note.text));
    Report::new(rules)
}
