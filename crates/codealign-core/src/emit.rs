//! Writes the settled layout as bytes, and points every distance at its new place.

use crate::arch::{CounterAt, CounterField};
use crate::boundary::Boundary;
use crate::code::{Data, DataKind};
use crate::error::Error;
use crate::ids::{BlockId, OutputOffset, SourceOffset};
use crate::offsets::{Fate, OffsetMap, Segment, Side};
use crate::plan::{self, Subject};
use crate::relax::Layout;
use crate::report::Pad;
use crate::request::{Fill, Setting};
use crate::sequence::{Dropped, Piece};

/// An aligned function.
#[derive(Clone, Debug, Default)]
pub struct Aligned {
    /// The fill to write before the function's symbol. Empty if its offset was hidden.
    pub gap: Vec<u8>,
    /// Why there is a gap, if there is one.
    pub gap_setting: Option<Setting>,

    /// The code, from the symbol on.
    pub bytes: Vec<u8>,
    /// The boundary that the section must lie on; with a hidden offset, the function.
    pub alignment: Boundary,
    /// Where each source offset went.
    pub offsets: OffsetMap,
    /// The same as a claim for the checker: the segments in output order, then those dropped.
    pub segments: Vec<Segment>,
    /// The pads within `bytes`, in order.
    pub pads: Vec<Pad>,
    /// The parts of the source that were taken not to be code.
    pub data: Vec<Data>,
    /// Whether it holds probes.
    pub is_counting: bool,
    /// The fields of its probes that the host must relocate.
    pub counter_fields: Vec<CounterRelocation>,
}

/// A field of a probe that the host must point at a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterRelocation {
    /// Where it is in the function.
    pub offset: u32,
    /// Its kind.
    pub field: CounterField,
    /// The index of the counter, among the function's.
    pub counter: u32,
}

impl Aligned {
    pub(crate) fn emit(&mut self, subject: Subject, layout: &Layout) -> Result<(), Error> {
        let Subject { cfg, sequence, .. } = subject;
        self.gap.clear();
        self.gap_setting = None;

        self.bytes.clear();
        self.bytes.reserve(
            layout.slots.last().map_or(0, |last| last.end() - layout.slots[0].start) as usize,
        );
        self.segments.clear();
        self.pads.clear();
        self.counter_fields.clear();
        self.data.clone_from(&cfg.data);
        self.alignment = layout.alignment;
        self.is_counting = sequence.first_counter.is_some();

        let mut groups =
            layout.placed_requests.chunk_by(|a, b| a.position == b.position).peekable();
        let mut address = layout.base;
        for (position, (piece, slot)) in sequence.pieces.iter().zip(&layout.slots).enumerate() {
            let group =
                groups.next_if(|group| group[0].position as usize == position).unwrap_or_default();
            if slot.start > address {
                let spacer = layout.spacer_among(position..position + 1);
                let lead = slot.lead.into();
                let asked = Layout::deciding(group, address + spacer + lead);
                let asked = asked.map(|(it, gap)| (it.request.setting, it.request.fill, gap));
                let fixed = [(Setting::Spacer, None, spacer), (Setting::Fit, None, lead)];
                for (setting, fill, len) in
                    fixed.into_iter().chain(asked).filter(|&(.., len)| len > 0)
                {
                    self.write_pad(subject, position, setting, fill, address..address + len);
                    address += len;
                }
            }
            self.write_piece(subject, layout, position, piece)?;
            address = slot.end();
        }
        self.map_offsets(subject, layout);
        self.patch_fixups(subject)?;
        self.patch_tables(subject, layout);
        Ok(())
    }

    #[inline]
    fn end(&self) -> OutputOffset {
        OutputOffset(self.bytes.len() as u32)
    }

    #[inline]
    fn write_piece(
        &mut self,
        Subject { cfg, sequence, .. }: Subject,
        layout: &Layout,
        position: usize,
        piece: &Piece,
    ) -> Result<(), Error> {
        let target = sequence.arch.target();
        let start = self.end();
        if let Some(((counter, first), probing)) =
            piece.probe.zip(sequence.first_counter).zip(target.probing.as_ref())
        {
            let at = match first {
                CounterAt::Address(first) => CounterAt::Address(first + 8 * u64::from(counter)),
                CounterAt::Relocated => {
                    self.counter_fields.extend(probing.fields.iter().map(|&(at, field)| {
                        CounterRelocation { offset: start.0 + at, field, counter }
                    }));
                    first
                }
            };
            (probing.write)(&mut self.bytes, at);
        } else if let Some((test, dispatching)) = piece.case_test.zip(target.dispatching.as_ref()) {
            (dispatching.write_test)(&mut self.bytes, test);
        } else if piece.start < piece.end {
            self.bytes
                .extend_from_slice(SourceOffset::slice(&cfg.source.bytes, piece.start..piece.end));
            self.segments.push(Segment {
                source: piece.start..piece.end,
                output: start..self.end(),
                fate: Fate::Copied,
            });
        }
        if let Some(branch) = piece.branch {
            let start = self.end();
            let distance = i64::from(layout.offset(branch.target as usize).0) - i64::from(start.0);
            let form = layout.slots[position].written_form();
            (target.branching.write)(&mut self.bytes, branch.test, form, distance)
                .ok_or(Error::OutOfReach(piece.end.0))?;
            if branch.source_len > 0 {
                let source = piece.end..piece.source_end();
                self.segments.push(Segment {
                    source,
                    output: start..self.end(),
                    fate: Fate::Rewritten,
                });
            }
        }
        Ok(())
    }

    fn write_pad(
        &mut self,
        subject: Subject,
        position: usize,
        setting: Setting,
        fill: Option<Fill>,
        addresses: std::ops::Range<u32>,
    ) {
        let Subject { sequence, spans, rules, .. } = subject;
        let pad = Pad {
            offset: self.end().0,
            len: addresses.len() as u32,
            cause: plan::cause(sequence, spans, position, setting),
            setting,
            executed: sequence.is_fallen_into(position),
            runs: None,
        };
        tracing::debug!(
            offset = pad.offset,
            bytes = pad.len,
            executed = pad.executed,
            cause = %pad.cause,
            reason = rules.source_of(setting),
            "pad"
        );
        let fill = match (pad.executed, fill.or(rules.fill())) {
            (true, _) => Fill::Nop,
            _ if setting == Setting::Required && position > 0 => Fill::ZEROS,
            (false, Some(fill)) => fill,
            // What the host would have written without us.
            (false, None) if setting == Setting::Required => Fill::ZEROS,
            (false, None) => Fill::Nop,
        };
        if position == 0 {
            self.gap_setting = Some(setting);
            sequence.arch.write_fill(&mut self.gap, fill, addresses.start, pad.len);
        } else {
            self.pads.push(pad);
            sequence.arch.write_fill(&mut self.bytes, fill, addresses.start, pad.len);
        }
    }

    fn map_offsets(&mut self, Subject { cfg, sequence, .. }: Subject, layout: &Layout) {
        let source_end = SourceOffset(cfg.source.size());
        let output_end = self.end();
        let entry = |block: BlockId| {
            if block.index() < cfg.blocks.len() {
                layout.offset(sequence.entry_of(block))
            } else {
                output_end
            }
        };
        let padding = cfg.data.iter().filter(|span| span.kind == DataKind::Padding).map(
            |Data { range, .. }| {
                let start = SourceOffset(range.start);
                let end = SourceOffset(range.end);
                Dropped { start, end, onward: cfg.block_at(start).next() }
            },
        );
        for Dropped { start, end, onward } in sequence.dropped.iter().copied().chain(padding) {
            self.segments.push(Segment {
                source: start..end,
                output: entry(onward)..entry(onward),
                fate: Fate::Dropped,
            });
        }
        self.offsets.make(&self.segments, source_end, output_end, !sequence.is_in_hosts_order);
        if self.is_counting {
            for (id, block) in BlockId::all(cfg.blocks.len()).zip(&cfg.blocks) {
                if sequence.pieces[sequence.entry_of(id)].probe.is_some() {
                    self.offsets.add_landing(block.start, entry(id));
                }
            }
        }
    }

    fn patch_fixups(&mut self, Subject { cfg, .. }: Subject) -> Result<(), Error> {
        for fixup in &cfg.fixups {
            let start = self.offsets.image(fixup.at, Side::Start);
            let distance =
                i64::from(self.offsets.image(fixup.target, Side::Landing).0) - i64::from(start.0);
            let inst = &mut self.bytes[start.0 as usize..][..fixup.len.into()];
            fixup.field.patch(inst, distance).ok_or(Error::OutOfReach(fixup.at.0))?;
        }
        Ok(())
    }

    fn patch_tables(&mut self, Subject { cfg, sequence, .. }: Subject, layout: &Layout) {
        for Data { range, .. } in cfg.data.iter().filter(|span| span.kind == DataKind::Table) {
            let table = self.offsets.start(range.start);
            let dispatch = cfg.block_at(SourceOffset(range.start - 1));
            for (entry, target) in (0..).zip(cfg.cases_of(dispatch)) {
                let at = (table + 4 * entry) as usize;
                let position =
                    sequence.probe_of_case(dispatch, entry).unwrap_or(sequence.entry_of(target));
                self.bytes[at..][..4]
                    .copy_from_slice(&layout.offset(position).0.wrapping_sub(table).to_le_bytes());
            }
        }
    }
}
