//! Puts a probe on each way that has a counter. Counting code keeps the host's order.

use super::{Counting, Parts, Piece, Sequence};
use crate::cfg::{Joint, Terminator};
use crate::code::DataKind;
use crate::ids::{BlockId, SourceOffset};
use crate::profile::{Counter, Shape};

impl Sequence {
    pub(super) fn begin_probes(&mut self, parts: Parts) {
        self.cases.clear();
        self.first_counter = parts.counting.map(|counting| counting.first_counter);
        if let Some((counter, probing)) =
            self.first_counter.zip(self.arch.target().probing.as_ref())
        {
            let mut sample = Vec::new();
            (probing.write)(&mut sample, counter);
            self.probe_len = sample.len() as u32;
            if parts.cfg.source.probes_from == Some(0) {
                self.push_call_probe(BlockId::ENTRY, SourceOffset(0), Joint::Leader);
            }
        }
    }

    /// The position of the probe that an entry of a table leads to, if it leads to one.
    pub fn probe_of_case(&self, dispatch: BlockId, entry: u32) -> Option<usize> {
        let earlier =
            &self.cases[..self.cases.partition_point(|&(case, _)| case <= (dispatch, entry))];
        earlier
            .last()
            .filter(|((own, _), _)| *own == dispatch)
            .map(|&(_, position)| position as usize)
    }

    fn push_call_probe(&mut self, block: BlockId, at: SourceOffset, joint: Joint) {
        self.pieces.push(Piece { joint, ..self.added(block, at, Some(0)) });
    }

    /// Counts calls at the prologue's end, if that lies within `piece`, which keeps what follows.
    pub(super) fn count_calls_within(&mut self, parts: Parts, piece: &mut Piece) {
        let Some(at) = parts.cfg.source.probes_from.map(SourceOffset) else { return };
        if piece.start < at && at <= piece.end && at < parts.cfg.blocks[piece.block].end {
            let prologue = piece.split_off_before(at, Joint::Inner);
            self.push(parts, prologue);
            self.push_call_probe(piece.block, at, Joint::Inner);
        }
    }

    /// The same if the prologue ends with `block`. The probe comes ahead of the next block's label, so
    /// that a loop back to that does not count as a call.
    pub(super) fn count_calls_after(&mut self, parts: Parts, block: BlockId) {
        let end = parts.cfg.blocks[block].end;
        if parts.cfg.source.probes_from == Some(end.0) {
            self.push_call_probe(block, end, Joint::Inner);
        }
    }

    /// Adds the probes of `piece`'s block. Returns whether it has added the piece too.
    pub(super) fn push_counted(
        &mut self,
        parts: Parts,
        Counting { shape, .. }: Counting,
        piece: &mut Piece,
    ) -> bool {
        let cfg = parts.cfg;
        let id = piece.block;
        if let Some(counter) = shape.arrivals[id] {
            self.pieces.push(Piece {
                joint: piece.joint,
                is_target: true,
                ..self.added(id, piece.start, Some(counter))
            });
            piece.joint = Joint::Inner;
            piece.is_target = false;
        }
        self.count_calls_within(parts, piece);
        match (cfg.blocks[id].terminator, shape.outcomes[id]) {
            // The opposite branch steps over the taken way's probe and jump.
            (Terminator::Branches { test, taken, .. }, Some(first)) => {
                let is_taken_first = shape.counters[first as usize] == Counter::Outcome(id, true);
                let (if_taken, if_not) =
                    if is_taken_first { (first, first + 1) } else { (first + 1, first) };
                piece.branch =
                    self.branch(test, self.entries.len(), cfg.blocks[id].end - piece.end, true);
                self.push(parts, *piece);
                self.push_jump(parts, piece, (taken, true), Some(if_taken));
                self.entries.push(self.pieces.len() as u32);
                self.pieces.push(self.added(id, piece.source_end(), Some(if_not)));
            }
            // Each entry leads to a probe and a jump, which follow the table.
            _ if piece.data == Some(DataKind::Table) => {
                let dispatch = BlockId(id.0 - 1);
                let Some(first) = shape.outcomes[dispatch] else { return false };
                self.pieces.push(*piece);
                let mut previous = None;
                let are_shared = Shape::shares_probes(cfg.cases_of(dispatch).count());
                for (entry, target) in (0..)
                    .zip(cfg.cases_of(dispatch))
                    .filter(|&(_, it)| previous.replace(it) != Some(it) || !are_shared)
                {
                    self.cases.push(((dispatch, entry), self.pieces.len() as u32));
                    self.push_jump(
                        parts,
                        &Piece { block: dispatch, ..*piece },
                        (target, true),
                        Some(first + entry),
                    );
                }
            }
            _ => return false,
        }
        true
    }
}
