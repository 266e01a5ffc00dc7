//! Finds the data inside aarch64 code, by following control flow.
//!
//! Cranelift may put an island of veneers, trap stubs and constants after any aarch64
//! instruction, and keeps no record of it. Any word decodes as something, so what marks
//! a constant is only that control never reaches it.

use super::tables;
use crate::arch::{Decoder, Dispatch, Flow, Role, word_at};
use crate::cfg::Outline;
use crate::code::{Code, Data, DataKind};
use crate::error::Error;
use crate::offset_set::OffsetSet;
use std::ops::Range;

/// `adr`, `ldrsw`, `add` and `br`.
const DISPATCH_LEN: u32 = 16;
/// `b +12`.
const BRANCH_OVER_LITERAL: u32 = 0x1400_0003;

#[derive(Debug, Default)]
pub(super) struct Islands {
    /// The words that control reaches, and the entries of tables.
    explained: OffsetSet,
    loaded: OffsetSet,
    /// Where any branch leads but one over a literal.
    block_starts: OffsetSet,
    pending: Vec<u32>,
    /// The last jump that was followed, and where it led.
    last_jump: Option<(u32, u32)>,
    data: Vec<Data>,
}

impl Islands {
    /// The parts that control does not reach, in order. Adds the code that gave each table's length to `clamps`.
    pub fn find(
        &mut self,
        code: &Code,
        outline: &mut Outline,
        clamps: &mut Vec<Range<u32>>,
    ) -> Result<&[Data], Error> {
        self.explained.reset(code.size());
        self.loaded.reset(code.size());
        self.block_starts.reset(code.size());
        self.data.clear();
        self.pending.clear();
        self.last_jump = None;
        self.pending.extend(code.edges.iter().map(|&(_, to)| to).chain([0]));
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        while let Some(start) = self.pending.pop() {
            self.follow(code, &mut decoder, outline, start, clamps)?;
        }
        self.collect_unreached(code, &mut decoder, outline);
        if let Some([_, second]) =
            self.data.array_windows().find(|[a, b]| a.range.end > b.range.start)
        {
            return Err(Error::UnboundedTable(second.range.start));
        }
        Ok(&self.data)
    }

    /// Marks the straight run of instructions from `start`, and queues where it leads.
    fn follow(
        &mut self,
        code: &Code,
        decoder: &mut Decoder,
        outline: &Outline,
        start: u32,
        clamps: &mut Vec<Range<u32>>,
    ) -> Result<(), Error> {
        if !start.is_multiple_of(4) {
            return Err(Error::Misplaced(start));
        }
        let mut at = start;
        while at < code.size() && !self.explained.contains(at) {
            self.explained.insert(at);
            if decoder.skim(at).is_none() {
                let inst = decoder.decode(at).ok_or(Error::Undecodable(at))?;
                if let Some(operand) = inst.operand
                    && !code.is_relocated(at)
                    && !outline.is_exit(code, at, operand)
                {
                    let target = u32::try_from(i64::from(at) + operand.distance).ok();
                    let target =
                        target.filter(|&target| target < code.size()).ok_or(Error::Escapes(at))?;
                    if target == at + DISPATCH_LEN
                        && let Some(dispatch) = code.arch.read_dispatch(code.slice(at..target))
                    {
                        self.read_table(code, dispatch, start..at, clamps)?;
                    } else if inst.flow == Flow::Next && inst.role != Role::Address {
                        self.loaded.insert(target);
                    } else {
                        self.pending.push(target);
                        if word_at(&code.bytes, at) != Some(BRANCH_OVER_LITERAL) {
                            self.block_starts.insert(target);
                        }
                        if inst.flow == Flow::Jump {
                            self.last_jump = Some((at, target));
                        }
                    }
                }
                if !inst.flow.falls_through() {
                    break;
                }
            }
            at += 4;
        }
        Ok(())
    }

    /// Reads the table of the dispatch that follows the instructions of `run`.
    fn read_table(
        &mut self,
        code: &Code,
        dispatch: Dispatch,
        run: Range<u32>,
        clamps: &mut Vec<Range<u32>>,
    ) -> Result<(), Error> {
        let start = run.end + DISPATCH_LEN;
        let unbounded = Error::UnboundedTable(start);
        // An island may lie in the middle of the clamp, behind a jump.
        let jump = self.last_jump.filter(|&(_, to)| to == run.start).map_or(0, |(from, _)| from);
        let before_island =
            (0..jump).step_by(4).rev().take_while(|&at| self.explained.contains(at));
        let earlier = run.clone().step_by(4).rev().chain(before_island);
        let clamp = tables::read_clamp(code, dispatch, earlier).ok_or(unbounded.clone())?;
        if run.contains(&clamp.start) {
            clamps.push(clamp.start..start);
        } else {
            clamps.extend([clamp.start..jump + 4, run.start..start]);
        }
        let table = clamp.table_at(start, code.size()).ok_or(unbounded.clone())?;
        for at in table.clone().step_by(4) {
            let case = code.table_entry(start, at).ok_or(unbounded.clone())?;
            self.pending.push(case);
            self.block_starts.insert(case);
            self.explained.insert(at);
        }
        self.data.push(Data { range: table, kind: DataKind::Table });
        Ok(())
    }

    fn collect_unreached(&mut self, code: &Code, decoder: &mut Decoder, outline: &mut Outline) {
        let mut at = 0;
        while at < code.size() {
            if self.explained.contains(at) {
                at += 4;
                continue;
            }
            let start = at;
            at = self.explained.next_from(start).unwrap_or(code.size());
            if (start..at).step_by(4).all(|word| self.is_dead_jump(code, decoder, word)) {
                continue;
            }
            let kind = if self.loaded.contains_any(start..at) {
                DataKind::Constants
            } else {
                DataKind::Opaque
            };
            // A far symbol is `ldr +8; b +12; .quad`, which must stay in one piece.
            if at == start + 8
                && start >= 8
                && word_at(&code.bytes, start - 4) == Some(BRANCH_OVER_LITERAL)
                && code.is_relocated(start)
            {
                // What follows is no block if only that `b` leads there, and so it stays with them.
                let end = if self.block_starts.contains(at) { at } else { at + 1 };
                outline.whole.push(start - 8..end);
            }
            self.data.push(Data { range: start..at, kind });
        }
        self.data.sort_unstable_by_key(|data| data.range.start);
    }

    /// Whether the unreached word at `at` is what is left of a block that Cranelift has threaded its
    /// jumps past. As code, such a jump can be dropped.
    fn is_dead_jump(&self, code: &Code, decoder: &mut Decoder, at: u32) -> bool {
        let jump = decoder.decode(at).filter(|inst| inst.flow == Flow::Jump);
        let target = jump.and_then(|it| at.checked_add_signed(it.operand?.distance as i32));
        !self.loaded.contains(at)
            && !code.is_relocated(at)
            && target.is_some_and(|target| target > 0 && self.explained.contains(target))
    }
}
