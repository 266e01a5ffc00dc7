//! Writes the settled layout as bytes, and points every distance at its new place.

use crate::function::Function;
use crate::offsets::Shift;
use crate::plan::{Placement, Plan};
use crate::relax::Layout;
use crate::target::word_at;
use crate::{Boundary, Code, Error, Fill, OffsetMap, Pad, Request, Rules, Setting, Span, SpanKind};

/// An aligned function.
#[derive(Clone, Debug, Default)]
pub struct Aligned {
    /// The fill to write before the function's symbol. Empty if its offset was hidden.
    pub gap: Vec<u8>,
    /// Why there is a gap, if there is one.
    pub gap_setting: Option<Setting>,
    /// How much of the gap is there to fit a loop, ahead of what the function asked for.
    pub gap_lead: u32,
    /// The code, from the symbol on.
    pub bytes: Vec<u8>,
    /// The boundary that the section must lie on; with a hidden offset, the function.
    pub alignment: Boundary,
    /// Where each source offset went.
    pub offsets: OffsetMap,
    /// The pads within `bytes`, in order.
    pub pads: Vec<Pad>,
    /// The spans of the source that were taken not to be code.
    pub spans: Vec<Span>,
    /// Each request, made definite, with the source offset that it was made of.
    pub requests: Vec<(u32, Request)>,
}

impl Aligned {
    pub(crate) fn emit(
        &mut self,
        code: &Code,
        function: &Function,
        plan: &Plan,
        layout: &Layout,
        rules: &Rules,
    ) -> Result<(), Error> {
        self.gap.clear();
        self.gap_setting = None;
        self.gap_lead = layout.slots.first().map_or(0, |entry| entry.lead.into());
        self.bytes.clear();
        self.offsets.begin();
        self.pads.clear();
        self.spans.clone_from(&function.spans);
        self.alignment = layout.alignment;
        self.requests.clear();
        let on_code = layout
            .placements
            .iter()
            .filter(|placement| placement.residue == 0)
            .map(|placement| (&function.blocks[placement.block as usize], placement.request));
        self.requests.extend(
            on_code
                .filter(|(block, _)| block.is_code())
                .map(|(block, request)| (block.start, request)),
        );

        self.write_blocks(code, function, plan, layout, rules)?;
        self.offsets.finish(code.len());
        self.patch_references(function)?;
        self.patch_tables(code, function);
        Ok(())
    }

    fn write_blocks(
        &mut self,
        code: &Code,
        function: &Function,
        plan: &Plan,
        layout: &Layout,
        rules: &Rules,
    ) -> Result<(), Error> {
        let entry = layout.slots.first().map_or(layout.base, |slot| slot.start);
        self.bytes.reserve(layout.slots.last().map_or(0, |slot| slot.end() - entry) as usize);
        let mut groups = layout.placements.chunk_by(|a, b| a.block == b.block).peekable();
        let (mut address, mut source_end, mut resized) = (layout.base, 0, false);
        for (index, (block, slot)) in function.blocks.iter().zip(&layout.slots).enumerate() {
            let group =
                groups.next_if(|group| group[0].block as usize == index).unwrap_or_default();
            let new_end = self.bytes.len() as u32;
            if slot.start > address {
                let (shift, lead) = (layout.shift_among(index..index + 1), slot.lead.into());
                let asked = Layout::deciding(group, address + shift + lead)
                    .map(|(Placement { request, .. }, gap)| (request.setting, request.fill, gap));
                let fixed = [(Setting::Shift, None, shift), (Setting::Fit, None, lead)];
                for (setting, fill, len) in
                    fixed.into_iter().chain(asked).filter(|&(.., len)| len > 0)
                {
                    let pad = Pad {
                        offset: self.bytes.len() as u32,
                        len,
                        cause: plan.cause(function, index, setting),
                        setting,
                        executed: function.is_fallen_into(index),
                    };
                    self.write_pad(code, rules, pad, fill, address, index == 0);
                    address += len;
                }
            }
            let new_start = self.bytes.len() as u32;
            if resized || new_start != new_end || block.start != source_end {
                self.offsets
                    .push(Shift { old: (source_end, block.start), new: (new_end, new_start) });
            }
            match block.branch {
                None => self.bytes.extend_from_slice(code.slice(block.start..block.end)),
                Some(branch) => {
                    let branch_start = block.end - u32::from(branch.len);
                    self.bytes.extend_from_slice(code.slice(block.start..branch_start));
                    let from = entry + self.bytes.len() as u32;
                    let distance =
                        i64::from(layout.slots[branch.target as usize].start) - i64::from(from);
                    let inst = code.slice(branch_start..block.end);
                    code.arch
                        .write_branch(
                            &mut self.bytes,
                            inst,
                            slot.is_long || slot.is_stretched,
                            distance,
                        )
                        .ok_or(Error::OutOfReach(branch_start))?;
                }
            }
            (address, source_end, resized) =
                (slot.end(), block.end, slot.size != block.end - block.start);
        }
        if resized || source_end != code.len() {
            let end = self.bytes.len() as u32;
            self.offsets.push(Shift { old: (source_end, code.len()), new: (end, end) });
        }
        Ok(())
    }

    fn write_pad(
        &mut self,
        code: &Code,
        rules: &Rules,
        pad: Pad,
        fill: Option<Fill>,
        address: u32,
        is_gap: bool,
    ) {
        tracing::debug!(
            offset = pad.offset,
            bytes = pad.len,
            executed = pad.executed,
            cause = %pad.cause,
            reason = rules.source_of(pad.setting),
            "pad"
        );
        let fill = match (pad.executed, fill.or(rules.fill())) {
            (true, _) => Fill::Nop,
            _ if pad.setting == Setting::Required && !is_gap => Fill::ZEROS,
            (false, Some(fill)) => fill,
            // What the host would have written without us.
            (false, None) if pad.setting == Setting::Required => Fill::ZEROS,
            (false, None) => Fill::Nop,
        };
        if is_gap {
            self.gap_setting = Some(pad.setting);
            code.arch.write_fill(&mut self.gap, fill, address, pad.len);
        } else {
            self.pads.push(pad);
            code.arch.write_fill(&mut self.bytes, fill, address, pad.len);
        }
    }

    fn patch_references(&mut self, function: &Function) -> Result<(), Error> {
        for reference in &function.references {
            let start = self.offsets.start(reference.start);
            let distance = i64::from(self.offsets.start(reference.target)) - i64::from(start);
            let inst = &mut self.bytes[start as usize..][..reference.len.into()];
            reference.field.patch(inst, distance).ok_or(Error::OutOfReach(reference.start))?;
        }
        Ok(())
    }

    fn patch_tables(&mut self, code: &Code, function: &Function) {
        for Span { range, .. } in function.spans.iter().filter(|span| span.kind == SpanKind::Table)
        {
            let table = self.offsets.start(range.start);
            for at in range.clone().step_by(4) {
                let entry = word_at(&code.bytes, at).expect("the lifter read every entry");
                let target = self.offsets.start(range.start.wrapping_add(entry));
                self.bytes[(table + at - range.start) as usize..][..4]
                    .copy_from_slice(&target.wrapping_sub(table).to_le_bytes());
            }
        }
    }
}
