//! Makes a function's report from what the phases left.

use crate::arch::Test;
use crate::cfg::{EdgeKind, Joint};
use crate::code::Data;
use crate::ids::SourceOffset;
use crate::offsets::Side;
use crate::phases::Phases;
use crate::pipeline::Aligner;
use crate::plan::PlacedRequest;
use crate::report::{
    BlockReport, Change, Detail, Edit, FunctionReport, GivenUp, Jump, LoopReport, Pad,
};
use crate::request::Extent;
use crate::sequence::Piece;
use crate::weigh::Trust;

impl Aligner {
    /// Describes the last function aligned. Its name and address are the caller's to fill in.
    pub fn report(&mut self, detail: Detail) -> FunctionReport {
        let Self { aligned, tally, phases, fitter, elider, unelided, .. } = self;
        let is_elided = aligned.offsets.elision().is_some();
        let mut report = FunctionReport {
            size: aligned.bytes.len() as u32,
            gap: aligned.gap.len() as u32,
            gap_setting: aligned.gap_setting,
            alignment: aligned.alignment,
            elided_moves: if is_elided { elider.elided_moves } else { 0 },
            unelided: unelided.clone(),
            counts: tally.counts,
            matches: tally.matches.clone(),
            branches: tally.branches.clone(),
            ..FunctionReport::default()
        };
        if detail >= Detail::Pads {
            report.pads =
                aligned.pads.iter().map(|&pad| Pad { runs: phases.runs_of(pad), ..pad }).collect();
            let data = phases.sequence.pieces.iter().enumerate().filter_map(|(position, piece)| {
                let start = phases.layout.offset(position).0;
                Some(Data { range: start..start + piece.body_len, kind: piece.data? })
            });
            report.data = data.collect();
            phases.find_loops_late();
            report.loop_decisions = fitter.decisions(&phases.spans, &phases.layout);
            report.edits = phases.edits();
            if is_elided {
                let place = |edit: &Edit| Edit {
                    offset: aligned.offsets.image(SourceOffset(edit.offset), Side::Start).0,
                    ..*edit
                };
                report.edits.extend(elider.edits.iter().map(place));
                report.edits.sort_by_key(|edit| edit.offset);
            }
            report.given_up = phases.given_up();
            phases.describe_flow(&mut report, detail);
        }
        report
    }
}

impl Phases {
    fn count(&self, weight: f64) -> Option<u64> {
        (self.weights.trust == Trust::WithinProgram).then_some(weight.round() as u64)
    }

    fn runs_of(&self, pad: Pad) -> Option<u64> {
        let slots = &self.layout.slots;
        let entry = self.layout.slots[0].start;
        let next = slots.partition_point(|slot| slot.start - entry <= pad.offset);
        self.count(self.sequence.pieces[next - 1].traffic.falls)
    }

    pub fn describe_flow(&self, report: &mut FunctionReport, detail: Detail) {
        let Self { sequence, spans, layout, loops, .. } = self;
        let inner = spans
            .all()
            .filter(|(_, it)| it.is_innermost && sequence.pieces[it.top].joint != Joint::Glued);
        for (region, span) in inner {
            let Some(size) = layout.size_within(span.pieces(), LoopReport::MAX_SIZE) else {
                report.uncounted_loops += 1;
                let start = layout.offset(span.top).0;
                report.long_loops.push(start..start + layout.span(span.pieces()));
                continue;
            };
            let runs = self
                .weights
                .blocks
                .get(loops.all[region].header.index())
                .and_then(|&it| self.count(it));
            report.loops.push(LoopReport {
                offset: layout.offset(span.top).0,
                span: layout.span(span.pieces()),
                size,
                depth: span.depth,
                runs,
            });
        }
        report.loops.sort_unstable_by_key(|found| found.offset);
        if detail >= Detail::Blocks {
            report.blocks = self.blocks();
        }
    }

    fn blocks(&self) -> Vec<BlockReport> {
        let Self { sequence, spans, layout, .. } = self;
        let jump = |position: usize, weight: f64| Jump {
            to: layout.offset(position).0,
            count: self.count(weight),
        };
        let describe = |(position, piece): (usize, &Piece)| BlockReport {
            offset: layout.offset(position).0,
            len: if piece.is_code() { layout.slots[position].size } else { 0 },
            falls_through: piece.falls_through,
            falls: self.count(piece.traffic.falls),
            jumps: Vec::from_iter(
                piece.branch.map(|it| jump(it.target as usize, piece.traffic.taken)),
            ),
            loop_depth: spans.depth(position),
            loop_end: None,
        };
        let mut blocks: Vec<_> = sequence.pieces.iter().enumerate().map(describe).collect();
        for (_, span) in spans.all() {
            let end = layout.offset(span.top).0 + layout.span(span.pieces());
            let loop_end = &mut blocks[span.top].loop_end;
            *loop_end = Some(loop_end.map_or(end, |other| other.min(end)));
        }
        for (index, edge) in sequence.edges.iter().enumerate() {
            if matches!(edge.kind, EdgeKind::Case | EdgeKind::Hidden) {
                let weight = self.weights.edges.get(index).copied().unwrap_or_default();
                blocks[sequence.entry_of(edge.from)]
                    .jumps
                    .push(jump(sequence.entry_of(edge.to), weight));
            }
        }
        blocks.retain(|block| block.len > 0);
        blocks
    }

    /// The requests that a max skip left unmet.
    fn given_up(&self) -> Vec<GivenUp> {
        let unmet = |&PlacedRequest { position, request, .. }: &PlacedRequest| {
            if matches!(request.extent, Extent::Clear(_)) {
                return None;
            }
            let max_skip = request.max_skip?;
            let start = self.layout.slots[position as usize].start;
            let missing = request.boundary.padding_at(start.wrapping_sub(request.residue));
            let offset = self.layout.offset(position as usize).0;
            let boundary = request.boundary.bytes();
            (missing > 0).then_some(GivenUp {
                offset,
                boundary,
                max_skip,
                setting: request.setting,
            })
        };
        self.layout.placed_requests.iter().filter_map(unmet).collect()
    }

    /// What was done to the order and the branches.
    fn edits(&self) -> Vec<Edit> {
        let pieces = &self.sequence.pieces;
        let mut edits = Vec::new();
        let stayed = stayed_in_order(pieces);
        for (position, piece) in pieces.iter().enumerate() {
            let offset = self.layout.offset(position).0;
            let follows_on = position > 0
                && !stayed[position - 1]
                && pieces[position - 1].source_end() <= piece.start
                && pieces[position - 1].block.next() >= piece.block;
            if !stayed[position] && !follows_on && piece.is_code() {
                edits.push(Edit { offset, change: Change::Moved { from: piece.start.0 } });
            }
            edits.extend(piece.case_test.map(|it| Edit {
                offset,
                change: Change::CaseTest { first: it.first, last: it.last, is_hot: it.is_hot },
            }));
            edits.extend(piece.probe.map(|_| Edit { offset, change: Change::Probe }));
            let change = piece.branch.and_then(|branch| match branch.source_len {
                0 => (branch.test == Test::ALWAYS).then_some(Change::AddedJump),
                _ => branch.is_inverted.then_some(Change::Inverted),
            });
            edits.extend(change.map(|change| Edit { offset: offset + piece.body_len, change }));
        }
        edits
    }
}

/// For each piece, whether it is among the most that are still in the host's order.
fn stayed_in_order(pieces: &[Piece]) -> Vec<bool> {
    // The last piece of the best run of each length, and the piece before each in its run.
    let mut ends = Vec::<usize>::new();
    let mut before = Vec::with_capacity(pieces.len());
    for (position, piece) in pieces.iter().enumerate() {
        let len = ends.partition_point(|&end| pieces[end].start <= piece.start);
        before.push(len.checked_sub(1).map(|shorter| ends[shorter]));
        if len == ends.len() { ends.push(position) } else { ends[len] = position }
    }
    let mut stayed = vec![false; pieces.len()];
    std::iter::successors(ends.last().copied(), |&position| before[position])
        .for_each(|it| stayed[it] = true);
    stayed
}
