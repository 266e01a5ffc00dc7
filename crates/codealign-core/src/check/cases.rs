//! Shows that tests of a jump table's cases lead where the table would, whether they stand ahead of it or
//! replace it.

use super::inventory::Inventory;
use super::inventory::TableJump;
use super::proof::Passage;
use super::proof::{MOST_HOPS, Prover};
use super::{Case, CheckError, Images};
use crate::arch::Flow;
use crate::code::{Code, Mobility};
use crate::ids::{OutputOffset, SourceOffset};
use crate::offsets::Fate;
use std::ops::{Range, RangeInclusive};

/// More tests than this in place of one table are refused, which keeps the time linear.
const MOST_TESTS: usize = 32;

/// A test whose hits are known to go where the table would send them.
pub(super) struct ProvedTest {
    pub len: u32,
    entries: RangeInclusive<u32>,
    pub on_miss: OutputOffset,
    pub jumps_on_miss: bool,
}

impl Images {
    /// Shows that the dispatch at `at` and its `table` were dropped as a whole, and that control could come to
    /// them only at their start. Returns the index of the first of their two segments.
    pub(super) fn judge_dropped_table(
        &mut self,
        code: &Code,
        inventory: &Inventory,
        at: SourceOffset,
        table: &Range<u32>,
    ) -> Result<usize, CheckError> {
        let index = self.starts.rank(at.0);
        let inside = at.0 + 1..table.end;
        let size = self.segments[self.segments.len() - 1].output.end;
        let image = self.segments[index].output.start;
        let is_whole = [at.0..table.start, table.clone()]
            .into_iter()
            .zip(&self.segments[index..])
            .all(|(part, segment)| {
                (segment.source.start.0..segment.source.end.0, segment.fate)
                    == (part, Fate::Dropped)
            });
        let is_entered = inventory.edge_ends.contains_any(inside.clone())
            || inventory.bounds.contains_any(inside.clone())
            || inventory.called.contains_any(inside.clone());
        let is_named = inventory.relocated.contains_any(at.0..table.end)
            || code.exits.binary_search(&table.start).is_ok()
            || code
                .edges
                .get(code.edges.partition_point(|it| it.0 <= at.0))
                .is_some_and(|it| it.0 <= table.end);
        let is_placed = image < size && code.arch.instruction_boundary().holds(image.0.into());
        if table.is_empty() || !is_whole || is_entered || is_named || !is_placed {
            return Err(CheckError::Changed(at.0));
        }
        self.segments[index..index + 2]
            .iter_mut()
            .for_each(|segment| segment.output = image..image);
        self.replaced.push(at.0..table.end);
        Ok(index)
    }

    /// Whether `at` lies in a dispatch or a table that tests have replaced.
    #[inline]
    pub(super) fn is_replaced(&self, at: u32) -> bool {
        let later = self.replaced.partition_point(|range| range.end <= at);
        self.replaced.get(later).is_some_and(|range| range.start <= at)
    }
}

impl Prover<'_> {
    /// Judges a test at `at` of the index that the jump through a table at `goal` is about to use.
    ///
    /// The test writes only the flags and a register that the jump's first instruction overwrites, so
    /// after a miss the jump does what it did. After a hit, control must reach what the table holds for
    /// that index. It then differs only in the flags and the jump's own two registers, and the host has
    /// said that nothing reads those.
    pub fn case_test(
        &mut self,
        origin: SourceOffset,
        at: OutputOffset,
        goal: SourceOffset,
    ) -> Result<Option<ProvedTest>, CheckError> {
        let Case { code, aligned, inventory, .. } = self.case;
        let is_allowed =
            code.allows_case_tests && code.mobility != Mobility::Fixed && !self.is_after_hit;
        let mut recognise = || {
            if !is_allowed {
                return None;
            }
            let found = inventory.dispatches.binary_search_by_key(&goal, |it| it.at).ok()?;
            let TableJump { dispatch, table, .. } = inventory.dispatches[found];
            if inventory.relocated.contains_any(goal.0..inventory.tables[table].end) {
                return None;
            }
            let recognise = code.arch.target().dispatching.as_ref()?.recognise_test;
            let (len, entries, is_taken_on_hit) =
                recognise(aligned.bytes.get(at.0 as usize..)?, dispatch)?;
            let branch = self.decoder.decode(at.0 + len).filter(|it| it.flow == Flow::Branch)?;
            Some((&inventory.tables[table], at + len, branch, entries, is_taken_on_hit))
        };
        let Some((table, branch_at, branch, entries, is_taken_on_hit)) = recognise() else {
            return Ok(None);
        };
        let target_of = |entry: u32| {
            Some(entry)
                .filter(|&it| it < table.len() as u32 / 4)
                .and_then(|it| code.table_entry(table.start, table.start + 4 * it))
        };
        let case = target_of(*entries.end())
            .filter(|&last| entries.clone().all(|it| target_of(it) == Some(last)));
        let case = SourceOffset(case.ok_or(CheckError::WrongTarget(goal.0))?);
        let after = branch_at + branch.len;
        let taken = Self::target(origin, branch_at, branch)?;
        // A long form steps over its own jump, which is no jump to a block. On x86-64 it is one instruction.
        let is_long = !code.arch.has_short_branches()
            && self
                .decoder
                .decode(after.0)
                .is_some_and(|it| it.flow == Flow::Jump && after + it.len == taken);
        if !is_long {
            self.record_direct(origin, branch_at, branch)?;
        }
        self.record_added_end(after);
        self.proof.case_tests.extend(self.proof.records.then_some((at, origin)));
        let (on_hit, on_miss) = if is_taken_on_hit { (taken, after) } else { (after, taken) };
        let jump = SourceOffset(table.start - 1);
        self.is_after_hit = true;
        let verdict = if is_taken_on_hit && !is_long {
            self.arrives(jump, on_hit, case).map(drop)
        } else {
            self.falls(jump, on_hit, case)
        };
        self.is_after_hit = false;
        let jumps_on_miss = !is_taken_on_hit && !is_long;
        verdict.map(|()| Some(ProvedTest { len: after - at, entries, on_miss, jumps_on_miss }))
    }

    /// Follows the tests that replace the dispatch at `start`, until all the entries that none of them took
    /// have arrived. The output must take a step wherever the source did, or a loop could become no code at all.
    /// So it opens with a test, unless control comes there only from the instruction before.
    pub fn replaced_table(
        &mut self,
        start: SourceOffset,
        table: &Range<u32>,
    ) -> Result<(), CheckError> {
        let Case { code, images, inventory, .. } = self.case;
        let jump = SourceOffset(table.start - 1);
        let wrong = CheckError::WrongTarget(table.start);
        let entries = (0..).zip(table.clone().step_by(4));
        let left = entries
            .map(|(entry, at)| Some((entry, SourceOffset(code.table_entry(table.start, at)?))));
        let mut left = left.collect::<Option<Vec<(u32, _)>>>().ok_or(wrong.clone())?;
        if self.proof.glued.contains_any(start.0..table.end) {
            return Err(CheckError::SplitSequence(start.0));
        }
        let mut at = images.of(start);
        let mut tests = 0;
        let mut hops = 0;
        let mut has_jumped = false;
        let own_start = start.0..start.0 + 1;
        let needs_test = start.0 == 0
            || inventory.called.contains_any(own_start.clone())
            || inventory.edge_ends.contains_any(own_start);
        while (needs_test && tests == 0) || at != images.of(left.first().ok_or(wrong.clone())?.1) {
            let idle = if tests > 0 { self.nop_or_jump(jump, at)? } else { None };
            let (len, next) = match idle {
                Some(Passage { len, next, is_jump }) => {
                    hops += usize::from(is_jump);
                    has_jumped |= is_jump;
                    (len, next)
                }
                None => {
                    let test = self.case_test(jump, at, start)?.ok_or(wrong.clone())?;
                    left.retain(|(entry, _)| !test.entries.contains(entry));
                    tests += 1;
                    hops = 0;
                    has_jumped = test.jumps_on_miss;
                    (test.len, test.on_miss)
                }
            };
            if self.proof.covered.contains_any(at.0..at.0 + len)
                || hops > MOST_HOPS
                || tests > MOST_TESTS
            {
                return Err(wrong);
            }
            at = next;
        }
        for &(_, goal) in &left {
            match images.of(goal) == at {
                true if has_jumped => _ = self.arrives(jump, at, goal)?,
                true => self.falls(jump, at, goal)?,
                false => return Err(wrong),
            }
        }
        Ok(())
    }
}
