//! Takes one function through the pipeline, and moves its metadata after it.

use crate::links::{self, Link, Target};
use crate::tables::Metadata;
use crate::wasm::WasmCode;
use crate::{Cwasm, Options};
use codealign_core::arch::CounterAt;
use codealign_core::front_end::{
    Anchor, DataKind, Lifter, Linkage, Mobility, Tagged, is_interrupt_poll,
};
use codealign_core::profile::{FunctionKey, Identity};
use codealign_core::{
    Aligner, Boundary, Cfg, CheckError, Extras, FunctionReport, OffsetMap, Opening, Request, Rules,
    SampledInstruction, Setting, Side, Start,
};
use codealign_counters::{Counters, Slots};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// The most alignment that any of Cranelift's constants needs.
const CONSTANT_BOUNDARY: Boundary = Boundary::covering(16);

/// What all the functions of one rewrite share.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub file: &'a Cwasm<'a>,
    pub rules: &'a Rules,
    /// The rules for a function that keeps its bytes.
    pub stock_rules: &'a Rules,
    pub options: &'a Options,
    pub counters: Option<&'a Counters>,
    /// The builds in the profile whose counts are not used.
    pub foreign_builds: &'a [u64],
    /// The builtin that code calls for more fuel. Wasmtime does not mark those calls as cold.
    pub refuelling: Option<usize>,
}

impl<'a> Job<'a> {
    /// With no counters, and with all of the profile.
    pub fn new(
        file: &'a Cwasm<'a>,
        rules: &'a Rules,
        stock_rules: &'a Rules,
        options: &'a Options,
    ) -> Self {
        let refuelling =
            file.functions().iter().rposition(|it| it.symbol == "wasmtime_builtin_out_of_gas");
        Self { file, rules, stock_rules, options, counters: None, foreign_builds: &[], refuelling }
    }
}

/// What a profile knows a function of the Wasm by.
struct Description<'a> {
    name: Option<&'a str>,
    format_1_name: Option<String>,
    program: Option<WasmCode<'a>>,
}

impl Description<'_> {
    fn identity<'a>(&'a self, foreign_builds: &'a [u64]) -> Identity<'a> {
        Identity {
            name: self.name,
            format_1_name: self.format_1_name.as_deref(),
            program: self.program.as_ref().map(|program| program as _),
            foreign_builds,
        }
    }
}

/// A function as it will be written, but for the distances in its links.
#[derive(Debug, Default)]
pub(crate) struct Output {
    /// The fill before it, its code, and the number of zeros after that.
    pub gap: Vec<u8>,
    pub bytes: Vec<u8>,
    pub tail: u32,
    /// It may be moved by any multiple of this, gap and all.
    pub modulus: Boundary,
    /// Each link's offset in the source, and the link at its new offset.
    pub links: Vec<(u32, Link)>,
    pub metadata: Metadata,
    /// Only for a file with native debug information.
    pub offsets: OffsetMap,
    pub report: FunctionReport,
    pub counters: Option<(FunctionKey<'static>, Slots)>,
}

impl Output {
    /// Its size, with its gap and its tail.
    pub fn footprint(&self) -> u64 {
        (self.gap.len() + self.bytes.len()) as u64 + u64::from(self.tail)
    }

    /// The function with the very bytes that it has, and no links.
    pub fn verbatim(file: &Cwasm, function: usize) -> Self {
        let bytes = file.code_of(function).to_vec();
        let report = FunctionReport::bare("", bytes.len() as u32);
        Self { bytes, metadata: file.metadata[function].clone(), report, ..Self::default() }
    }
}

/// A function whose instructions cannot be told from its data, and so whose links are unknown.
#[derive(Debug)]
pub(crate) struct Unreadable(pub String);

/// Working memory, reused from function to function.
#[derive(Default)]
pub(crate) struct Worker {
    lifter: Lifter,
    cfg: Cfg,
    aligner: Aligner,
    links: Vec<Link>,
    polls: Vec<u32>,
    old_ranges: Vec<Tagged>,
    new_ranges: Vec<Tagged>,
    check_time: Duration,
}

impl Worker {
    /// The time that the checker has taken since the last call.
    pub fn take_check_time(&mut self) -> Duration {
        std::mem::take(&mut self.check_time) + self.aligner.take_check_time()
    }

    /// Lays a function out with its gap at `free`. If that fails, the function keeps its bytes.
    pub fn lay_out(&mut self, job: Job, function: usize, free: u64) -> Result<Output, Unreadable> {
        let own = &job.file.functions()[function];
        let _function = tracing::debug_span!("function", name = own.symbol).entered();
        self.lift(job, function)?;
        let rules = job.rules.for_function(&own.symbol);
        let mut boundary = job.file.engine.least_alignment;
        if own.definition.is_some() {
            boundary = boundary.max(rules.hosts_boundary());
        }
        self.cfg
            .source
            .requests
            .push((0, Request { setting: Setting::Required, ..Request::new(boundary) }));
        let reason = match self.align(job, function, &rules, free) {
            Ok(output) => return Ok(output),
            Err(reason) => reason,
        };
        self.cfg.source.requests.clear();
        let mut output = self.keep_lifted(job, function)?;
        output.modulus = output.modulus.max(boundary).max(rules.function_floor());
        output.gap = vec![0; output.modulus.padding_at(free as u32) as usize];
        output.report.skipped = Some(reason.to_string());
        Ok(output)
    }

    /// The function with the bytes that it has, and with no gap.
    pub fn keep(&mut self, job: Job, function: usize) -> Result<Output, Unreadable> {
        self.lift(job, function)?;
        self.keep_lifted(job, function)
    }

    /// Even this goes through the checker, which shows that no link was missed.
    fn keep_lifted(&mut self, job: Job, function: usize) -> Result<Output, Unreadable> {
        let start = Start::At(job.file.functions()[function].range.start.into());
        let aligned = self.aligner.align_with(&self.cfg, job.stock_rules, start, Extras::default());
        if aligned.map_err(|error| Unreadable(error.to_string()))?.bytes != self.cfg.source.bytes {
            return Err(Unreadable("it is not laid out as Cranelift lays code out".into()));
        }
        Ok(Output {
            modulus: self.cfg.source.alignment.max(job.file.arch().instruction_boundary()),
            links: self.links.iter().map(|&link| (link.at, link)).collect(),
            report: self.aligner.report(job.options.detail),
            ..Output::verbatim(job.file, function)
        })
    }

    fn lift(&mut self, Job { file, .. }: Job, function: usize) -> Result<(), Unreadable> {
        let metadata = &file.metadata[function];
        let code = &mut self.cfg.source;
        code.clear();
        code.arch = file.arch();
        code.mobility = Mobility::Free;
        code.bytes.extend_from_slice(file.code_of(function));
        let start = file.functions()[function].range.start;
        code.alignment = Boundary::of_address(start.into()).min(CONSTANT_BOUNDARY);
        code.probes_from = metadata.unwind_points.iter().copied().max();
        for call in &metadata.guarded_calls {
            code.edges
                .extend(call.handlers.iter().map(|handler| (call.return_address, handler.offset)));
        }
        code.whole.extend(
            metadata.breakpoints.iter().map(|it| it.offset..it.offset + it.patch.len() as u32),
        );
        code.whole.sort_unstable_by_key(|range| range.start);
        self.polls.clear();
        if file.engine.is_interrupted_by_faults {
            let traps = metadata.traps.iter().map(|&(offset, _)| offset);
            self.polls.extend(traps.filter(|&it| is_interrupt_poll(code.arch, &code.bytes, it)));
        }

        self.lifter
            .lift(&mut self.cfg, Linkage::Linked)
            .map_err(|error| Unreadable(error.to_string()))?;
        self.links =
            links::of_lifted(file, function, &self.cfg, self.lifter.exits()).map_err(|at| {
                Unreadable(format!(
                    "the instruction at offset {at:#x} names neither a function nor a constant"
                ))
            })?;
        if !self.cfg.blocks().iter().any(|block| block.data == Some(DataKind::Constants)) {
            self.cfg.source.alignment = Boundary::NONE;
        }
        Ok(())
    }

    /// Adds what Wasmtime and the Wasm say of the lifted function. `None` if it is a trampoline.
    fn describe<'a>(&mut self, job: Job<'a>, function: usize) -> Option<Description<'a>> {
        let file = job.file;
        let own = &file.functions()[function];
        let code = &mut self.cfg.source;
        let refuelling = job.refuelling.map(Target::Function);
        let refuels = self.links.iter().filter(|link| Some(link.target) == refuelling);
        code.cold.extend(refuels.map(|link| link.at..link.at + 1));

        let definition = own.definition?;
        let mut description = Description { name: own.name(), format_1_name: None, program: None };
        if job.rules.needs_identities() {
            description.format_1_name = own.short_name();
        }
        if file.tables.has_address_map
            && let Some(body) = file.bodies.as_ref().and_then(|it| it.of(definition))
        {
            let has_hints = file.engine.honours_branch_hints && !body.hints.is_empty();
            if has_hints || job.rules.needs_identities() {
                body.code.describe_origins(file.metadata[function].positions.iter().copied(), code);
            }
            if has_hints {
                body.code.describe_hints(body.hints, code);
            }
            description.program = Some(body.code);
        }
        Some(description)
    }

    /// The function's record in a profile, from the samples that `observe` finds for it.
    pub fn infer_counts<'a>(
        &mut self,
        job: Job,
        function: usize,
        observe: impl FnOnce(&Cfg) -> Vec<SampledInstruction<'a>>,
        instructions_per_sample: f64,
    ) -> Option<(FunctionKey<'static>, Vec<u64>)> {
        self.lift(job, function).ok()?;
        let description = self.describe(job, function)?;
        let instructions = observe(&self.cfg);
        let identity = description.identity(&[]);
        self.aligner.infer_counts(&self.cfg, identity, &instructions, instructions_per_sample)
    }

    fn align(
        &mut self,
        job: Job,
        function: usize,
        rules: &Rules,
        free: u64,
    ) -> Result<Output, codealign_core::Error> {
        let Job { file, options, .. } = job;
        let own = &file.functions()[function];
        if rules.elides_moves() {
            self.cfg.source.moves = crate::frame::describe(file, function);
        }
        let description = self.describe(job, function);
        let identity = description.as_ref().map(|it| it.identity(job.foreign_builds));

        let counted = Cell::new(None);
        let place_counters = job.counters.map(|counters| {
            |key: FunctionKey<'static>| {
                let slots = counters.allocate(key.counters as usize);
                let first = CounterAt::Address(slots.address());
                counted.set(Some((key, slots)));
                first
            }
        });
        let source = &self.cfg.source.bytes;
        let space = options
            .spacing
            .as_deref()
            .map(|spacing| |openings: &[Opening]| spacing.within(source, openings));
        let extras = Extras {
            name: &own.symbol,
            identity,
            counters: place_counters.as_ref().map(|place| place as _),
            spacing: space.as_ref().map(|space| space as _),
            ..Extras::default()
        };
        let aligned = self.aligner.align_with(&self.cfg, job.rules, Start::At(free), extras)?;
        if aligned.bytes.len() as u64 > file.tables.unwind.largest_function().into() {
            return Err(codealign_core::Error::TooLargeToUnwind);
        }
        let tail = options.spacing.as_ref().map_or(0, |spacing| spacing.after(source));
        let mut output = Output {
            gap: aligned.gap.clone(),
            bytes: aligned.bytes.clone(),
            tail: tail.next_multiple_of(file.arch().instruction_boundary().bytes()),
            modulus: aligned.alignment,
            offsets: if file.has_dwarf { aligned.offsets.clone() } else { OffsetMap::default() },
            counters: counted.take(),
            ..Output::default()
        };
        self.move_metadata(&file.metadata[function], rules, &mut output)?;
        output.report = self.aligner.report(options.detail);
        Ok(output)
    }

    /// Gives `output` the links and the metadata of the function last aligned, as the checker has judged them.
    fn move_metadata(
        &mut self,
        source: &Metadata,
        rules: &Rules,
        output: &mut Output,
    ) -> Result<(), CheckError> {
        let (aligned, checker) = self.aligner.last();
        let code = &self.cfg.source;
        let mut anchors = Vec::new();
        let mut follow = |offset: &mut u32, side: Side| {
            let anchor = Anchor { old: *offset, new: aligned.offsets.map(*offset, side), side };
            *offset = anchor.new;
            anchors.push(anchor);
        };
        for &link in &self.links {
            let mut moved = link;
            follow(&mut moved.at, Side::Start);
            output.links.push((link.at, moved));
        }
        output.metadata = source.clone();
        output.metadata.for_each_offset(&self.polls, follow);
        if aligned.offsets.is_reordered() {
            output.metadata.sort();
        }

        ranges_of(&source.positions, code.size(), &mut self.old_ranges);
        aligned.move_ranges(&self.old_ranges, &mut self.new_ranges);
        // What we have added takes the position of the code before it.
        let positions = &mut output.metadata.positions;
        positions.clear();
        positions.extend(self.new_ranges.iter().map(|it| (it.start, it.tag)));
        positions.dedup_by_key(|&mut (_, position)| position);
        if let Some((start, _)) = positions.first_mut() {
            *start = 0;
        }
        if !rules.checks() {
            return Ok(());
        }
        let began = Instant::now();
        anchors.into_iter().try_for_each(|anchor| checker.check_anchor(code, aligned, anchor))?;
        ranges_of(positions, aligned.bytes.len() as u32, &mut self.new_ranges);
        let verdict = checker.check_ranges(aligned, &self.old_ranges, &self.new_ranges);
        self.check_time += began.elapsed();
        verdict
    }
}

/// Makes `ranges` the code that each of `positions` holds for, in a function of `size` bytes.
fn ranges_of(positions: &[(u32, u32)], size: u32, ranges: &mut Vec<Tagged>) {
    let ends = positions.iter().skip(1).map(|&(start, _)| start).chain([size]);
    ranges.clear();
    ranges.extend(positions.iter().zip(ends).map(|(&(start, tag), end)| Tagged {
        start,
        end,
        tag,
    }));
}
