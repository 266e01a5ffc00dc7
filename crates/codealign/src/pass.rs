//! The pass on one compiled function.

use crate::mirror::{self, Mirror};
use crate::{
    Arch, Boundary, Detail, Error, FunctionReport, OptLevel, Policy, Report, Rules, Scatter, facts,
};
use codealign_core::{Aligner, Anchor, Code, Host, Start};
use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CompiledCode, incremental_cache, ir};
use std::time::{Duration, Instant};
use target_lexicon::{Aarch64Architecture, Architecture, Triple};

/// A host that takes each function's alignment and decides its address.
const ANY_HOST: Host = Host { name: "the host", floor: Boundary::NONE };

/// Aligns functions that Cranelift has compiled, for a host that places them itself.
///
/// Compile with the ISA from [`with_block_info`], or functions with jump tables may be
/// skipped, and put each function on its new `buffer.alignment`.
///
/// ```
/// use cranelift_codegen::{Context, isa, settings};
///
/// let flags = settings::Flags::new(settings::builder());
/// let isa = codealign::with_block_info(&*isa::lookup_by_name("x86_64")?.finish(flags)?)?;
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
    rules: Rules,
    detail: Detail,
    scatter: Scatter,
    weights: Vec<(u32, u32)>,
    aligner: Aligner,
    code: Code,
    /// The offsets in the metadata, before they were moved.
    anchors: Vec<u32>,
    blob: Vec<u8>,
    pub(crate) carrier: ir::Function,
    pass_time: Duration,
    check_time: Duration,
}

/// What became of one function.
pub(crate) struct Outcome {
    /// The aligned function, serialised; `None` if the input stands as it is.
    pub blob: Option<Vec<u8>>,
    /// The fill to write before it, where its offset was known.
    pub gap: Vec<u8>,
    pub report: FunctionReport,
}

impl Pass {
    /// A pass for code from `isa`, whose `opt_level` applies if the policy has no `-O` flag.
    pub fn new(policy: &Policy, isa: &dyn TargetIsa) -> Result<Self, Error> {
        let rules = rules_for(policy, isa)?.hosted_by(ANY_HOST)?;
        first_report(&rules);
        Ok(Self::with_rules(rules))
    }

    pub(crate) fn with_rules(rules: Rules) -> Self {
        Self {
            code: Code { arch: rules.arch(), ..Code::default() },
            rules,
            detail: Detail::Sizes,
            scatter: Scatter::None,
            weights: Vec::new(),
            aligner: Aligner::default(),
            anchors: Vec::new(),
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

    /// For benchmarks: disturbs the position of each function from now on.
    pub fn set_scatter(&mut self, scatter: Scatter) {
        self.scatter = scatter;
    }

    /// Tells loop fitting how often the next function's code runs: from each offset, such as
    /// those in `bb_starts`, up to the next. Offset 0 counts its calls. A loop of weight 0 is
    /// left alone.
    pub fn set_weights(&mut self, weights: impl IntoIterator<Item = (u32, u32)>) {
        self.weights.clear();
        self.weights.extend(weights);
        self.weights.sort_unstable();
    }

    /// The resolved policy.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Aligns `code` in place. `name` is for the report and for messages.
    ///
    /// A function that cannot be aligned is left as it is, and its report says why. Under
    /// `--strict` that is an error.
    pub fn run(&mut self, name: &str, code: &mut CompiledCode) -> Result<FunctionReport, Error> {
        let outcome = self.align_compiled(name, code, Start::Hidden)?;
        if let Some(blob) = outcome.blob {
            let read =
                self.timed(|pass| incremental_cache::try_finish_recompile(&pass.carrier, &blob));
            *code = read.map_err(|error| Error::Serialisation(error.to_string()))?;
        }
        Ok(outcome.report)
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

    pub(crate) fn is_idle(&self) -> bool {
        self.rules.changes_nothing()
            && self.detail == Detail::Sizes
            && self.scatter == Scatter::None
    }

    pub(crate) fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let began = Instant::now();
        let result = work(self);
        self.pass_time += began.elapsed();
        result
    }

    pub(crate) fn align_compiled(
        &mut self,
        name: &str,
        code: &CompiledCode,
        start: Start,
    ) -> Result<Outcome, Error> {
        let mut outcome = if self.is_idle() {
            Outcome::unchanged(code.code_buffer(), code.buffer.alignment, start)
        } else {
            let blob =
                self.timed(|pass| mirror::serialise(code, std::mem::take(&mut pass.blob)))?;
            let outcome = self.align_blob(name, &blob, start);
            self.blob = blob;
            outcome?
        };
        name.clone_into(&mut outcome.report.name);
        self.judge(&outcome.report)?;
        Ok(outcome)
    }

    /// Warns of a skipped function, or under `--strict` refuses it.
    pub(crate) fn judge(&self, report: &FunctionReport) -> Result<(), Error> {
        let Some(reason) = &report.skipped else { return Ok(()) };
        if self.rules.is_strict() {
            return Err(Error::Skipped { name: report.name.clone(), reason: reason.clone() });
        }
        tracing::warn!(function = report.name, reason, "left unaligned");
        Ok(())
    }

    pub(crate) fn align_blob(
        &mut self,
        name: &str,
        blob: &[u8],
        start: Start,
    ) -> Result<Outcome, Error> {
        let _function = tracing::debug_span!("function", name).entered();
        let mut outcome = self.timed(|pass| {
            let mut mirror = Mirror::read(blob)?;
            let (source, alignment) = (mirror.data, mirror.alignment);
            if let Err(reason) = pass.align_mirror(&mut mirror, start) {
                return pass.skip(blob, start, &reason);
            }
            let (aligned, _) = pass.aligner.last();
            let mut mirror = mirror;
            let with_tail;
            mirror.data = match pass.scatter.of(source) {
                (_, 0) => &aligned.bytes,
                (_, tail) => {
                    let tail = u32::from(tail)
                        .next_multiple_of(pass.rules.arch().instruction_boundary().bytes());
                    with_tail = [&aligned.bytes[..], &vec![0; tail as usize]].concat();
                    &with_tail
                }
            };
            if let Start::Hidden = start {
                mirror.alignment = alignment.max(aligned.alignment.bytes());
            }
            let is_changed = mirror.alignment != alignment
                || mirror.data != source
                || !aligned.offsets.is_identity();
            let blob = is_changed
                .then(|| {
                    mirror.write(blob.len() + mirror.data.len().saturating_sub(source.len()) + 64)
                })
                .transpose()?;
            Ok(Outcome { blob, gap: aligned.gap.clone(), report: FunctionReport::default() })
        })?;
        if outcome.report.skipped.is_none() {
            outcome.report = self.aligner.report(self.detail);
        }
        Ok(outcome)
    }

    /// Leaves a function's bytes alone. Its entry can still be aligned.
    fn skip(
        &self,
        blob: &[u8],
        start: Start,
        reason: &codealign_core::Error,
    ) -> Result<Outcome, Error> {
        let mut mirror = Mirror::read(blob)?;
        let floor = self.rules.function_floor().bytes();
        let mut outcome = Outcome::unchanged(mirror.data, mirror.alignment.max(floor), start);
        if floor > mirror.alignment {
            mirror.alignment = floor;
            outcome.blob = Some(mirror.write(blob.len() + 2)?);
        }
        outcome.report.skipped = Some(reason.to_string());
        Ok(outcome)
    }

    /// Runs the pipeline, and moves every offset in `mirror` after its instruction.
    fn align_mirror(
        &mut self,
        mirror: &mut Mirror,
        start: Start,
    ) -> Result<(), codealign_core::Error> {
        if start != Start::Hidden && mirror.alignment > Boundary::MAX.bytes() {
            return Err(codealign_core::Error::OverAligned);
        }
        facts::describe(mirror, &mut self.code);
        self.code.weights.append(&mut self.weights);
        (self.code.shift, _) = self.scatter.of(mirror.data);
        let aligned = self.aligner.align(&self.code, &self.rules, start)?;
        if aligned.offsets.is_identity() {
            return Ok(());
        }
        let began = Instant::now();
        self.anchors.clear();
        if self.rules.checks() {
            mirror.for_each_offset(|&mut old, _| self.anchors.push(old));
        }
        self.check_time += began.elapsed();
        mirror.for_each_offset(|offset, side| *offset = aligned.offsets.map(*offset, side));
        if self.rules.checks() { self.check_anchors(mirror) } else { Ok(()) }
    }

    fn check_anchors(&mut self, mirror: &mut Mirror) -> Result<(), codealign_core::Error> {
        let (began, (_, checker)) = (Instant::now(), self.aligner.last());
        let (mut olds, mut verdict) = (self.anchors.iter(), Ok(()));
        mirror.for_each_offset(|&mut new, side| {
            let &old = olds.next().expect("the same offsets were visited before");
            if let Err(error) = checker.check_anchor(Anchor { old, new, side }) {
                verdict = Err(error);
            }
        });
        self.check_time += began.elapsed();
        Ok(verdict?)
    }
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
        Self { blob: None, gap: vec![0; gap as usize], report }
    }
}

/// A report with no functions yet. Its warnings are logged.
pub(crate) fn first_report(rules: &Rules) -> Report {
    let report = Report { arch: rules.arch(), notes: rules.notes().to_vec(), ..Report::default() };
    report.warnings().for_each(|warning| tracing::warn!("{warning}"));
    report
}

pub(crate) fn rules_for(policy: &Policy, isa: &dyn TargetIsa) -> Result<Rules, Error> {
    Ok(policy.resolve(arch_of(isa.triple())?, opt_level_of(isa.flags()))?)
}

/// The instruction set of `triple`; an error if the pass does not support it.
pub fn arch_of(triple: &Triple) -> Result<Arch, Error> {
    match triple.architecture {
        Architecture::X86_64 | Architecture::X86_64h => Ok(Arch::X86_64),
        Architecture::Aarch64(Aarch64Architecture::Aarch64) => Ok(Arch::Aarch64),
        other => Err(Error::Unsupported(other.to_string())),
    }
}

/// The `-O` level that matches Cranelift's `opt_level`.
pub fn opt_level_of(flags: &settings::Flags) -> OptLevel {
    match flags.opt_level() {
        settings::OptLevel::None => OptLevel::None,
        settings::OptLevel::Speed => OptLevel::Speed,
        settings::OptLevel::SpeedAndSize => OptLevel::Size,
    }
}

/// The same ISA, but recording block starts, which the pass needs to bound jump tables.
/// The code that it generates is the same.
pub fn with_block_info(isa: &dyn TargetIsa) -> Result<OwnedTargetIsa, Error> {
    let mut flags = settings::builder();
    let same = isa.flags().iter().map(|flag| (flag.name, flag.value_string()));
    // Cache checks would compare the aligned code with a fresh compilation, and panic.
    let changed = [
        ("machine_code_cfg_info", "true"),
        ("enable_incremental_compilation_cache_checks", "false"),
    ];
    for (name, value) in same.chain(changed.map(|(name, value)| (name, value.to_owned()))) {
        flags.set(name, &value).expect("a setting accepts its own value");
    }
    Ok(isa::Builder::from_target_isa(isa).finish(settings::Flags::new(flags))?)
}
