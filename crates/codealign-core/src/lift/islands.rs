//! Finds the data inside aarch64 code, by following control flow.
//!
//! Cranelift may put an island of veneers, trap stubs and constants after any aarch64
//! instruction, and keeps no record of it. Any word decodes as something, so what marks
//! a constant is only that control never reaches it.

use super::{Lifter, table};
use crate::target::{Decoder, Flow, Role, word_at};
use crate::{Arch, Code, Error, Origin, Span, SpanKind};

impl Lifter {
    /// Replaces the known spans with everything that control does not reach.
    pub(super) fn find_islands(&mut self, code: &Code) -> Result<(), Error> {
        if code.arch != Arch::Aarch64 || code.origin != Origin::Compiler {
            return Ok(());
        }
        // `instructions` holds the reached words and `cuts` the declared data, for now.
        for marks in [&mut self.instructions, &mut self.referenced, &mut self.cuts] {
            marks.reset(code.len());
        }
        code.spans
            .iter()
            .flat_map(|span| span.range.clone().step_by(4))
            .for_each(|at| self.cuts.insert(at));
        self.worklist.clear();
        self.worklist.push(0);
        self.worklist.extend(code.edges.iter().map(|&(_, to)| to));
        self.worklist.extend(code.labels.iter().chain(&code.block_hints));
        for span in code.spans.iter().filter(|span| span.kind == SpanKind::Table) {
            let entries = span.range.clone().step_by(4);
            self.worklist.extend(entries.filter_map(|at| table::entry(code, span.range.start, at)));
        }
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        while let Some(start) = self.worklist.pop() {
            self.follow(code, &mut decoder, start)?;
        }
        self.collect_unreached(code);
        Ok(())
    }

    /// Marks the straight run of instructions from `at`, and queues where it leads.
    fn follow(&mut self, code: &Code, decoder: &mut Decoder, mut at: u32) -> Result<(), Error> {
        if !at.is_multiple_of(4) {
            return Err(Error::Misplaced(at));
        }
        while at < code.len() && !self.instructions.contains(at) && !self.cuts.contains(at) {
            let inst = decoder.decode(at).ok_or(Error::Undecodable(at))?;
            self.instructions.insert(at);
            if let Some(operand) = inst.operand.filter(|_| !code.is_relocated(at)) {
                let target = u32::try_from(i64::from(at) + operand.distance).ok();
                let target =
                    target.filter(|&target| target < code.len()).ok_or(Error::Escapes(at))?;
                let follows_indirect_jump = target == at + 16
                    && decoder.decode(at + 12).is_some_and(|jump| jump.flow == Flow::IndirectJump);
                if inst.role == Role::Address
                    && follows_indirect_jump
                    && !self.cuts.contains(target)
                {
                    self.follow_table(code, target)?;
                } else if inst.flow == Flow::Next
                    && (inst.role != Role::Address || self.cuts.contains(target))
                {
                    self.referenced.insert(target);
                } else {
                    self.worklist.push(target);
                }
            }
            if !inst.flow.falls_through() {
                break;
            }
            at += 4;
        }
        Ok(())
    }

    fn follow_table(&mut self, code: &Code, start: u32) -> Result<(), Error> {
        let entries = table::aarch64_entries(code, start).ok_or(Error::UnboundedTable(start))?;
        let range = start..start + entries * 4;
        for at in range.clone().step_by(4) {
            self.worklist.push(table::entry(code, start, at).ok_or(Error::Misplaced(at))?);
            self.cuts.insert(at);
        }
        self.known.push(Span { range, kind: SpanKind::Table });
        Ok(())
    }

    fn collect_unreached(&mut self, code: &Code) {
        let mut at = 0;
        while at < code.len() {
            if self.instructions.contains(at) || self.cuts.contains(at) {
                at += 4;
                continue;
            }
            let start = at;
            let mut kind = SpanKind::Opaque;
            while at < code.len() && !self.instructions.contains(at) && !self.cuts.contains(at) {
                if self.referenced.contains(at) {
                    kind = SpanKind::Constants;
                }
                at += 4;
            }
            at = at.min(code.len());
            // A far symbol is `ldr +8; b +12; .quad`, which must stay in one piece.
            const BRANCH_OVER_LITERAL: u32 = 0x1400_0003;
            if at == start + 8
                && start >= 8
                && word_at(&code.bytes, start - 4) == Some(BRANCH_OVER_LITERAL)
                && code.is_relocated(start)
            {
                // What follows is a target of that `b`, but no block unless the compiler says so.
                let is_block =
                    code.block_hints.is_empty() || code.block_hints.binary_search(&at).is_ok();
                self.whole.push(start - 8..at + u32::from(!is_block));
            }
            self.known.push(Span { range: start..at, kind });
        }
        self.known.sort_unstable_by_key(|span| span.range.start);
    }
}
