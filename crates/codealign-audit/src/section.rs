//! One executable section, divided into functions, and their survey.

use crate::extents::{self, Extent, Search, Stretch, is_executable, within};
use crate::fillers::Sites;
use crate::habits::{Endings, Habits};
use crate::hazards::{self, Hazards};
use crate::kinds::arch_of;
use crate::lift::{Lifter, Place};
use crate::listing::Text;
use crate::prefixes;
use crate::producer::Producer;
use anyhow::{Context, Result, ensure};
use codealign_core::front_end::Surveyor;
use codealign_core::{
    Arch, Boundary, Detail, Error, Fill, FunctionReport, MAX_OUTPUT_BYTES, Report, Totals,
};
use codealign_cwasm::Cwasm;
use object::{Object, ObjectKind, ObjectSection, SectionIndex};
use rayon::prelude::*;
use std::ops::Range;

/// A section of machine code.
pub struct Section<'a> {
    /// Its file, or `archive(member)`.
    pub file: String,
    /// Its name.
    pub name: String,
    /// Its instruction set.
    pub arch: Arch,
    pub(crate) is_in_archive: bool,
    /// Whether its file can be made again under another policy.
    pub(crate) can_recompile: bool,
    /// Whether it is the text of a `.cwasm`.
    pub(crate) is_wasmtimes: bool,
    /// Whether it is a linker's table of stubs, whose entries have a fixed size and so no padding.
    pub(crate) is_stubs: bool,
    habits: Habits,
    /// The type hashes ahead of functions, in order.
    prefixes: Vec<Range<u32>>,
    /// The filler that is no padding, in order.
    fillers: Vec<Range<u32>>,
    #[doc(hidden)]
    pub index: SectionIndex,
    pub(crate) address: u64,
    pub(crate) bytes: &'a [u8],
    pub(crate) alignment: Boundary,
    /// The offsets of relocated fields, and the symbol of each.
    pub(crate) relocations: Vec<(u32, &'a str)>,
    /// Disjoint and ascending. Between them is only padding.
    #[doc(hidden)]
    pub stretches: Vec<Stretch<'a>>,
    /// For an Alpha object, what stands in the way of moving its code.
    #[doc(hidden)]
    pub hazards: Option<Hazards>,
    /// Under `--perf`, the samples at each address of its file.
    pub(crate) samples: Option<std::collections::BTreeMap<u64, crate::perf::Weight>>,
    /// The compiler that made its file.
    pub producer: Producer,
    /// The pass's own account, if the code was compiled here.
    report: Option<&'a Report>,
}

impl<'a> Section<'a> {
    #[doc(hidden)]
    pub fn all_of(
        name: &str,
        file: &object::File<'a>,
        debug_file: Option<&object::File<'a>>,
        cwasm: Option<&Cwasm>,
        report: Option<&'a Report>,
    ) -> Result<Vec<Self>> {
        let foreign = || {
            let order = if file.is_little_endian() { "" } else { "big-endian " };
            let architecture = file.architecture();
            format!(
                "it is for {order}{architecture:?}, and only little-endian x86-64, aarch64 and Alpha can be decoded"
            )
        };
        let arch = arch_of(file).with_context(foreign)?;
        ensure!(
            file.sections().next().is_some(),
            "it has no section headers, so its code cannot be told from its data: audit it before `sstrip` or `--strip-sections`"
        );
        let is_cwasm = extents::is_cwasm(file);
        let habits = Habits::of(file);
        let producer = if report.is_some() || habits.is_bare {
            Producer::Cranelift
        } else {
            Producer::of(file)
        };
        let mut candidates = extents::candidates(file, debug_file);
        let mut sections = Vec::new();
        let mut endings = Endings::default();
        let sites = Sites::of(file);
        for section in
            file.sections().filter(|section| is_executable(section) && section.size() > 0)
        {
            let mut bytes = section.data()?;
            ensure!(
                !bytes.is_empty(),
                "it holds the symbols of a program, and none of its code: audit the program"
            );
            ensure!(u32::try_from(bytes.len()).is_ok(), "a section is over the limit of 4 GiB");
            let room = bytes.len() as u64 + u64::from(MAX_OUTPUT_BYTES);
            ensure!(
                section.address().checked_add(room).is_some(),
                "a section lies at the very end of the address space"
            );
            let own_name = String::from_utf8_lossy(section.name_bytes()?).into_owned();
            let mut extents = extents::resolve(
                cwasm.map_or_else(
                    || candidates.remove(&section.index()).unwrap_or_default(),
                    extents::of_cwasm,
                ),
                section.address() as usize,
                bytes.len(),
            );
            if is_cwasm && let Some(last) = extents.last() {
                bytes = &bytes[..last.range.end];
            }
            let is_stubs = habits.is_linked && holds_stubs(&own_name);
            // Ahead of the search for more functions, which would take a prefix for the start of one.
            let prefixes = prefixes::claim(arch, bytes, &mut extents);
            if habits.is_linked && !is_stubs {
                discover(file, section.address(), arch, bytes, &mut extents);
            }
            if arch == Arch::X86_64 {
                extents.iter().for_each(|extent| endings.count(bytes, extent));
            }
            let fillers = sites.claim(&section, arch, bytes, &mut extents, &prefixes);

            let mut relocations = crate::listing::relocations(file, &section);
            relocations.sort_by_key(|&(offset, _)| offset);
            sections.push(Self {
                file: name.to_owned(),
                name: own_name,
                is_stubs,
                habits,
                prefixes,
                fillers,
                arch,
                is_in_archive: false,
                can_recompile: false,
                is_wasmtimes: is_cwasm,
                index: section.index(),
                address: section.address(),
                bytes,
                alignment: Boundary::covering(section.align().try_into().unwrap_or(u32::MAX))
                    .max(arch.instruction_boundary()),
                relocations,
                stretches: if is_stubs {
                    one_stretch(bytes)
                } else {
                    extents::divide(arch, bytes, extents)
                },
                hazards: None,
                samples: None,
                producer,
                report,
            });
        }
        sections.iter_mut().for_each(|it| it.habits.is_hardened = endings.are_hardened());
        if arch == Arch::Alpha && file.kind() == ObjectKind::Relocatable {
            let texts =
                sections.iter().map(|Self { index, name, bytes, alignment, stretches, .. }| {
                    hazards::Text { index: *index, name, bytes, alignment: *alignment, stretches }
                });
            let found = Hazards::find(file, &texts.collect::<Vec<_>>());
            sections
                .iter_mut()
                .zip(found)
                .for_each(|(section, found)| section.hazards = Some(found));
        }
        Ok(sections)
    }

    /// The text of a file for a processor that we cannot decode: all unknown.
    pub(crate) fn all_unread(name: &str, file: &object::File<'a>) -> Result<Vec<Self>> {
        let unread = |section: object::Section<'a, '_>| {
            let bytes = section.data()?;
            Ok(Self {
                file: name.to_owned(),
                name: String::from_utf8_lossy(section.name_bytes()?).into_owned(),
                arch: Arch::default(),
                is_in_archive: false,
                can_recompile: false,
                is_wasmtimes: false,
                is_stubs: false,
                habits: Habits::default(),
                prefixes: Vec::new(),
                fillers: Vec::new(),
                index: section.index(),
                address: section.address(),
                bytes,
                alignment: Boundary::NONE,
                relocations: Vec::new(),
                stretches: one_stretch(bytes),
                hazards: None,
                samples: None,
                producer: Producer::Unknown,
                report: None,
            })
        };
        file.sections()
            .filter(|section| is_executable(section) && section.size() > 0)
            .map(unread)
            .collect()
    }

    /// Its size.
    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// The padding after its last function.
    pub fn tail(&self) -> u64 {
        let end = self
            .report
            .and_then(|report| report.functions.last())
            .map(|last| last.address + u64::from(last.size));
        self.size()
            - end.unwrap_or(
                self.stretches.last().map_or(0, |stretch| stretch.extent.range.end as u64),
            )
    }

    /// Describes each function, on all cores. Bytes that we cannot explain are reported as a
    /// skipped function. `progress` hears of the bytes done.
    pub fn survey(&self, detail: Detail, progress: &(impl Fn(u64) + Sync)) -> Vec<FunctionReport> {
        if let Some(report) = self.report {
            progress(self.size());
            return report.functions.clone();
        }
        let survey = |(surveyor, lifter): &mut (Surveyor, Lifter), stretch: &Stretch| {
            lifter.is_only_reading = true;
            let lifted = if stretch.is_function {
                self.lift(stretch, lifter).map_err(|error| error.to_string())
            } else {
                Err("no function covers it".into())
            };
            let mut report = FunctionReport::bare("", stretch.extent.range.len() as u32);
            match lifted {
                Ok(()) => report = surveyor.survey(&lifter.cfg, detail),
                Err(_) if self.is_stubs => {}
                Err(reason) => report.skipped = Some(reason),
            }
            report.name = self.name_of(stretch);
            report.address = self.address + stretch.extent.range.start as u64;
            report.gap = stretch.gap;
            report
        };
        const STEP: usize = 256;
        let counted = |memory: &mut _, (index, stretch): (usize, &Stretch)| {
            if index % STEP == 0 {
                let step = &self.stretches[index..self.stretches.len().min(index + STEP)];
                progress(step.iter().map(|it| it.range().len() as u64 + u64::from(it.gap)).sum());
            }
            survey(memory, stretch)
        };
        self.stretches
            .par_iter()
            .enumerate()
            .with_min_len(STEP)
            .map_init(Default::default, counted)
            .collect()
    }

    /// The sums of its survey.
    pub(crate) fn totals(&self) -> Totals {
        let mut totals = Totals::of_padding(self.tail(), 0);
        self.survey(Detail::Pads, &|_| {}).iter().for_each(|function| totals.count(function));
        totals
    }

    /// Whether `next`, which follows it in a list of sections, is of the same object.
    pub(crate) fn is_beside(&self, next: &Self) -> bool {
        self.file == next.file && self.index.0 < next.index.0
    }

    /// The section, ready to list `functions`, which are its survey.
    pub fn text(&self, functions: &'a [FunctionReport]) -> Text<'a> {
        Text::new(self.arch, self.address, self.bytes, &self.relocations, functions)
    }

    pub(crate) fn name_of(&self, stretch: &Stretch) -> String {
        let address = self.address + stretch.extent.range.start as u64;
        match (&*stretch.extent.name, stretch.is_function) {
            ("", true) => format!("[function at {address:#x}]"),
            ("", false) => format!("[{} at {address:#x}]", self.name),
            (name, _) => name.to_owned(),
        }
    }

    /// Makes `stretch` the function that `lifter` has in hand.
    pub(crate) fn lift(&self, stretch: &Stretch, lifter: &mut Lifter) -> Result<(), Error> {
        let range = stretch.extent.range.clone();
        let code = &mut lifter.cfg.source;
        let start = range.start as u32;
        let end = range.end as u32;
        code.clear();
        code.arch = self.arch;
        code.bytes.extend_from_slice(&self.bytes[range]);
        code.relocations.extend(
            within(&self.relocations, start..end, |&(offset, _)| offset)
                .iter()
                .map(|(offset, _)| offset - start),
        );
        let fillers = within(&self.fillers, start..end, |filler| filler.start);
        lifter.fillers.clear();
        lifter.fillers.extend(fillers.iter().map(|it| it.start - start..it.end.min(end) - start));
        if let Some(prefix) = within(&self.prefixes, start..start + 1, |it| it.start).first() {
            // A hash is no instruction, and NOPs in its place keep the prefix's size under any layout.
            let len = prefix.end.min(end) - start;
            let mut nops = Vec::new();
            self.arch.write_fill(&mut nops, Fill::Nop, 0, len);
            code.bytes[..len as usize].copy_from_slice(&nops);
            let room = lifter
                .fillers
                .iter()
                .filter(|it| it.start <= len)
                .fold(len, |end, it| end.max(it.end));
            lifter.fillers.retain(|it| it.start > len);
            lifter.fillers.insert(0, 0..room);
        }
        if let Some(hazards) = &self.hazards {
            hazards.describe(start..end, code);
        }
        lifter.lift(Place {
            address: self.address + u64::from(start),
            gap: stretch.gap,
            limit: self.alignment,
            is_sized: stretch.extent.is_sized,
            habits: self.habits,
            is_in_cwasm: self.is_wasmtimes,
        })
    }
}

fn holds_stubs(name: &str) -> bool {
    [".plt", ".iplt"].contains(&name)
        || name.starts_with(".plt.")
        || ["__stubs", "__auth_stubs", "__objc_stubs", "__stub_helper", "__symbol_stub1"]
            .contains(&name)
}

fn one_stretch(bytes: &[u8]) -> Vec<Stretch<'static>> {
    vec![Stretch { extent: Extent::unnamed(0..bytes.len()), is_function: false, gap: 0 }]
}

/// Adds the functions that nothing lists to those of the section at `address`.
fn discover<'a>(
    file: &object::File<'a>,
    address: u64,
    arch: Arch,
    bytes: &[u8],
    extents: &mut Vec<Extent<'a>>,
) {
    let offset = |of: u64| of.wrapping_sub(address) as i64;
    let code = file
        .sections()
        .filter(is_executable)
        .map(|it| offset(it.address())..offset(it.address().wrapping_add(it.size())));
    let code = code.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
    // Elsewhere an export is a symbol too.
    let is_pe = file.format() == object::BinaryFormat::Pe;
    let exports = if is_pe { file.exports().unwrap_or_default() } else { Vec::new() };
    let starts =
        exports.iter().map(|it| (it.address(), it.name())).chain([(file.entry(), &b""[..])]);
    let starts: Vec<_> =
        starts.filter_map(|(at, name)| Some((u32::try_from(offset(at)).ok()?, name))).collect();
    let image_offset = is_pe.then(|| address.wrapping_sub(file.relative_address_base()) as u32);
    Search { arch, bytes, code, image_offset }.complete(extents, &starts);
}
