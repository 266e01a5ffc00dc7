//! Runs the pipeline over a whole section of a binary. `--what-if` and `realign` both use
//! this, so that the one predicts the other to the byte.

use crate::lift::Lifter;
use crate::section::Section;
use crate::units::Unit;
use codealign_core::arch::Decoder;
use codealign_core::{
    Aligner, Boundary, Detail, Fill, FunctionReport, OffsetMap, Request, Rules, Setting, Side,
    Start, Totals,
};
use std::ops::Range;

/// Where a unit went.
#[doc(hidden)]
pub struct Moved {
    pub old: Range<u32>,
    pub new: Range<u32>,
    pub offsets: OffsetMap,
    /// Why it moved whole, if it did, and its name.
    pub doubt: Option<(String, String)>,
}

/// A section, laid out again.
#[derive(Default)]
#[doc(hidden)]
pub struct Relayout {
    /// Distances between units are still the old ones. Empty unless they were asked for.
    pub bytes: Vec<u8>,
    pub size: u64,
    pub alignment: Boundary,
    pub moved: Vec<Moved>,
    pub totals: Totals,
}

/// The working memory of a relayout.
#[derive(Default)]
#[doc(hidden)]
pub struct WorkingMemory {
    aligner: Aligner,
    surveyor: codealign_core::front_end::Surveyor,
    lifter: Lifter,
}

impl WorkingMemory {
    /// Lays `section` out by `rules`, keeping the bytes and the moves only if `writes`.
    pub fn relayout(&mut self, section: &Section, rules: &Rules, writes: bool) -> Relayout {
        let mut out =
            Relayout { alignment: section.arch.instruction_boundary(), ..Relayout::default() };
        let mut old_end = 0;
        for unit in section.units() {
            let free = out.size;
            let doubt = self.realign(section, &unit, rules, &mut out).err().map(|reason| {
                self.move_whole(section, &unit, rules.fill().unwrap_or(Fill::Nop), &mut out);
                let name = section
                    .stretches
                    .get(unit.stretches.start)
                    .map_or_else(|| section.name.clone(), |stretch| section.name_of(stretch));
                (name, reason)
            });
            if writes {
                let offsets = if doubt.is_some() {
                    OffsetMap::default()
                } else {
                    self.aligner.last().0.offsets.clone()
                };
                let new = out.size as u32 - offsets.end(unit.range.len() as u32)..out.size as u32;
                // A call or a trap that ends a function may yet return, and run through the gap.
                if old_end >= 4
                    && Decoder::new(section.arch, section.bytes)
                        .decode(old_end - 4)
                        .is_some_and(|last| last.flow.may_resume())
                {
                    let mut nops = Vec::new();
                    section.arch.write_fill(
                        &mut nops,
                        Fill::Nop,
                        free as u32,
                        new.start - free as u32,
                    );
                    out.bytes[free as usize..new.start as usize].copy_from_slice(&nops);
                }
                out.moved.push(Moved { old: unit.range.clone(), new, offsets, doubt });
            } else {
                out.bytes.clear();
            }
            old_end = unit.range.end;
        }
        if rules.keeps_found(Setting::Functions) {
            out.alignment = out.alignment.max(section.alignment);
            let tail = section.size() as u32 - old_end;
            if tail > 0 {
                // Not the section's own alignment, which a block may have raised since.
                let boundary = Boundary::covering(16.max(tail + 1)).min(section.alignment);
                out.pad(section, Fill::Nop, boundary.padding_at(out.size as u32));
            }
        }
        out
    }

    fn realign(
        &mut self,
        section: &Section,
        unit: &Unit,
        rules: &Rules,
        out: &mut Relayout,
    ) -> Result<(), String> {
        if let Some(doubt) = unit.doubt {
            return Err(doubt.into());
        }
        let stretch = &section.stretches[unit.stretches.start];
        let rules = &*rules.for_function(&stretch.extent.name);
        section.lift(stretch, &mut self.lifter).map_err(|error| error.to_string())?;
        self.lifter.keep_found_alignments(rules);
        let kept = section.kept_alignment(unit.stretches.start, rules);
        let requests = &mut self.lifter.cfg.source.requests;
        requests.insert(requests.partition_point(|&(at, _)| at == 0), (0, Request::new(kept)));
        if section.hazards.is_some() && self.lifter.has_orphans {
            return Err("it holds bytes that nothing is seen to reach".into());
        }
        let aligned = self
            .aligner
            .align(&self.lifter.cfg, rules, Start::At(section.address + out.size))
            .map_err(|error| error.to_string())?;
        out.alignment = out.alignment.max(aligned.alignment);
        out.bytes.extend_from_slice(&aligned.gap);
        out.bytes.extend_from_slice(&aligned.bytes);
        let address = section.address + out.size + aligned.gap.len() as u64;
        let mut report = self.aligner.report(Detail::Pads);
        report.address = address;
        out.count(&report);
        Ok(())
    }

    /// Keeps the unit's offset modulo the section's alignment, and so every alignment in it.
    fn move_whole(&mut self, section: &Section, unit: &Unit, fill: Fill, out: &mut Relayout) {
        out.alignment = out.alignment.max(section.alignment);
        out.pad(
            section,
            fill,
            section.alignment.padding_at((out.size as u32).wrapping_sub(unit.range.start)),
        );
        out.bytes
            .extend_from_slice(&section.bytes[unit.range.start as usize..unit.range.end as usize]);
        let end = out.size + unit.range.len() as u64;
        let start = out.size;
        for stretch in &section.stretches[unit.stretches.clone()] {
            let is_lifted = stretch.is_function && section.lift(stretch, &mut self.lifter).is_ok();
            let mut report = if is_lifted {
                self.surveyor.survey(&self.lifter.cfg, Detail::Pads)
            } else {
                FunctionReport::default()
            };
            let offset = start + stretch.extent.range.start as u64 - u64::from(unit.range.start);
            report.address = section.address + offset;
            report.gap = (offset - out.size) as u32;
            report.size = stretch.extent.range.len() as u32;
            out.count(&report);
        }
        out.count_padding(end - out.size);
    }
}

#[doc(hidden)]
impl Relayout {
    /// The image of a section offset. One in a gap goes with the unit on its `side`, though
    /// the very end of a unit stays its end.
    pub fn map(&self, offset: u32, side: Side) -> u32 {
        let begun = self.moved.partition_point(|unit| {
            unit.old.start < offset || (unit.old.start == offset && side != Side::End)
        });
        let Some(unit) = self.moved[..begun].last() else {
            return if side == Side::End {
                0
            } else {
                self.moved.first().map_or(0, |first| first.new.start)
            };
        };
        match self.moved.get(begun) {
            _ if offset <= unit.old.end => {
                unit.new.start + unit.offsets.map(offset - unit.old.start, side)
            }
            _ if side == Side::End => unit.new.end,
            Some(next) => next.new.start,
            None => self.size as u32,
        }
    }

    fn count(&mut self, function: &FunctionReport) {
        self.totals.count(function);
        self.size = self.totals.text_bytes;
    }

    fn count_padding(&mut self, len: u64) {
        self.totals.text_bytes += len;
        self.totals.padding_bytes += len;
        self.size += len;
    }

    fn pad(&mut self, section: &Section, fill: Fill, len: u32) {
        section.arch.write_fill(&mut self.bytes, fill, self.size as u32, len);
        self.count_padding(len.into());
    }
}
