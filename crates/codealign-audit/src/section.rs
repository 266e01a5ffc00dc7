//! One executable section, divided into functions, and their survey.

use crate::extents::{self, Extent, Piece, is_executable, within};
use crate::hazards::{self, Hazards};
use crate::lift::{Lifter, Place};
use crate::listing::Text;
use crate::subject::arch_of;
use anyhow::{Context, Result, ensure};
use codealign_core::target::Decoder;
use codealign_core::{
    Aligner, Arch, Boundary, Detail, Error, FunctionReport, MAX_OUTPUT_BYTES, Report, Totals,
};
use object::{Object, ObjectKind, ObjectSection, SectionIndex};
use rayon::prelude::*;

/// A section of machine code.
pub struct Section<'a> {
    /// Its file, or `archive(member)`.
    pub file: String,
    /// Its name.
    pub name: String,
    /// Its instruction set.
    pub arch: Arch,
    pub(crate) is_in_archive: bool,
    pub(crate) index: SectionIndex,
    pub(crate) address: u64,
    pub(crate) bytes: &'a [u8],
    pub(crate) alignment: Boundary,
    /// The offsets of relocated fields, and the symbol of each.
    pub(crate) relocations: Vec<(u32, &'a str)>,
    /// Disjoint and ascending. Between them is only padding.
    pub(crate) pieces: Vec<Piece<'a>>,
    /// For an Alpha object, what stands in the way of moving its code.
    pub(crate) hazards: Option<Hazards>,
    /// The pass's own account, if the code was compiled here.
    report: Option<&'a Report>,
}

impl<'a> Section<'a> {
    pub(crate) fn all_of(
        name: &str,
        file: &object::File<'a>,
        report: Option<&'a Report>,
    ) -> Result<Vec<Self>> {
        let foreign = || {
            format!("its architecture is {:?}, not x86-64, aarch64 or Alpha", file.architecture())
        };
        let arch = arch_of(file).with_context(foreign)?;
        let is_cwasm = file.section_by_name(".wasmtime.engine").is_some();
        let mut candidates = extents::candidates(file);
        let mut sections = Vec::new();
        for section in
            file.sections().filter(|section| is_executable(section) && section.size() > 0)
        {
            let mut bytes = section.data()?;
            ensure!(u32::try_from(bytes.len()).is_ok(), "a section is over the limit of 4 GiB");
            let room = bytes.len() as u64 + u64::from(MAX_OUTPUT_BYTES);
            ensure!(
                section.address().checked_add(room).is_some(),
                "a section lies at the very end of the address space"
            );
            let extents = extents::resolve(
                candidates.remove(&section.index()).unwrap_or_default(),
                section.address() as usize,
                bytes.len(),
            );
            if let Some(last) = extents.last().filter(|_| is_cwasm) {
                bytes = &bytes[..last.range.end];
            }
            let mut relocations = crate::listing::relocations(file, &section);
            relocations.sort_by_key(|&(offset, _)| offset);
            sections.push(Self {
                file: name.to_owned(),
                name: String::from_utf8_lossy(section.name_bytes()?).into_owned(),
                arch,
                is_in_archive: false,
                index: section.index(),
                address: section.address(),
                bytes,
                alignment: Boundary::covering(section.align().try_into().unwrap_or(u32::MAX))
                    .max(arch.instruction_boundary()),
                relocations,
                pieces: divide(arch, bytes, extents),
                hazards: None,
                report,
            });
        }
        if arch == Arch::Alpha && file.kind() == ObjectKind::Relocatable {
            let texts =
                sections.iter().map(|Self { index, name, bytes, alignment, pieces, .. }| {
                    hazards::Text { index: *index, name, bytes, alignment: *alignment, pieces }
                });
            let found = Hazards::find(file, &texts.collect::<Vec<_>>());
            sections
                .iter_mut()
                .zip(found)
                .for_each(|(section, found)| section.hazards = Some(found));
        }
        Ok(sections)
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
            - end.unwrap_or(self.pieces.last().map_or(0, |piece| piece.extent.range.end as u64))
    }

    /// Describes each function, on all cores. Bytes that we cannot explain are reported as a
    /// skipped function. `progress` hears of the bytes done.
    pub fn survey(&self, detail: Detail, progress: &(impl Fn(u64) + Sync)) -> Vec<FunctionReport> {
        if let Some(report) = self.report {
            progress(self.size());
            return report.functions.clone();
        }
        let survey = |(aligner, lifter): &mut (Aligner, Lifter), piece: &Piece| {
            let lifted = if piece.is_function {
                self.lift(piece, lifter).map_err(|error| error.to_string())
            } else {
                Err("no function covers it".into())
            };
            let report = match lifted {
                Ok(()) => aligner.survey(&lifter.cfg, detail),
                Err(reason) => FunctionReport {
                    size: piece.extent.range.len() as u32,
                    skipped: Some(reason),
                    ..FunctionReport::default()
                },
            };
            progress(u64::from(report.size + piece.gap));
            FunctionReport {
                name: self.name_of(piece),
                address: self.address + piece.extent.range.start as u64,
                gap: piece.gap,
                ..report
            }
        };
        self.pieces.par_iter().with_min_len(64).map_init(Default::default, survey).collect()
    }

    /// The sums of its survey.
    pub(crate) fn totals(&self) -> Totals {
        let mut totals =
            Totals { text_bytes: self.tail(), padding_bytes: self.tail(), ..Totals::default() };
        self.survey(Detail::Pads, &|_| {}).iter().for_each(|function| totals.count(function));
        totals
    }

    pub(crate) fn was_compiled(&self) -> bool {
        self.report.is_some()
    }

    /// Whether `next`, which follows it in a list of sections, is of the same object.
    pub(crate) fn is_beside(&self, next: &Self) -> bool {
        self.file == next.file && self.index.0 < next.index.0
    }

    /// The section, ready to list `functions`, which are its survey.
    pub fn text(&self, functions: &'a [FunctionReport]) -> Text<'a> {
        Text::new(self.arch, self.address, self.bytes, &self.relocations, functions)
    }

    pub(crate) fn name_of(&self, piece: &Piece) -> String {
        let address = self.address + piece.extent.range.start as u64;
        match (&*piece.extent.name, piece.is_function) {
            ("", true) => format!("[function at {address:#x}]"),
            ("", false) => format!("[{} at {address:#x}]", self.name),
            (name, _) => name.to_owned(),
        }
    }

    /// Makes `piece` the function that `lifter` has in hand.
    pub(crate) fn lift(&self, piece: &Piece, lifter: &mut Lifter) -> Result<(), Error> {
        let (range, code) = (piece.extent.range.clone(), &mut lifter.cfg.source);
        let (start, end) = (range.start as u32, range.end as u32);
        code.clear();
        code.arch = self.arch;
        code.bytes.extend_from_slice(&self.bytes[range]);
        code.relocations.extend(
            within(&self.relocations, start..end, |&(offset, _)| offset)
                .iter()
                .map(|(offset, _)| offset - start),
        );
        if let Some(hazards) = &self.hazards {
            hazards.describe(start..end, code);
        }
        lifter.lift(Place {
            address: self.address + u64::from(start),
            gap: piece.gap,
            limit: self.alignment,
        })
    }
}

/// Accounts for the bytes between `extents`: padding, or a piece of unknown contents.
fn divide<'a>(arch: Arch, bytes: &[u8], extents: Vec<Extent<'a>>) -> Vec<Piece<'a>> {
    let mut decoder = Decoder::new(arch, bytes);
    let mut pieces = Vec::with_capacity(extents.len());
    let mut end = 0;
    let sentinel = Extent { name: "".into(), range: bytes.len()..bytes.len(), is_sized: true };
    for extent in extents.into_iter().chain([sentinel]) {
        let mut fill_end = end;
        while let Some(len) = decoder
            .fill_at(fill_end as u32)
            .filter(|&len| fill_end + len as usize <= extent.range.start)
        {
            fill_end += len as usize;
        }
        if fill_end < extent.range.start {
            let unknown =
                Extent { name: "".into(), range: fill_end..extent.range.start, is_sized: true };
            pieces.push(Piece {
                extent: unknown,
                is_function: false,
                gap: (fill_end - end) as u32,
            });
            end = extent.range.start;
        }
        let gap = (extent.range.start - end) as u32;
        if !extent.range.is_empty() {
            end = extent.range.end;
            pieces.push(Piece { extent, is_function: true, gap });
        }
    }
    pieces
}
