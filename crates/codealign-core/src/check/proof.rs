//! Shows that control and every distance lead to the images of where they led.

use super::inventory::Naming;
use super::{Case, CheckError};
use crate::arch::{Decoder, Flow, Inst, MOST_HOT_CASES, Role, word_at};
use crate::ids::{OutputOffset, SourceOffset};
use crate::offset_set::OffsetSet;
use crate::offsets::{Fate, Segment};
use std::ops::Range;

/// The longest way between two nodes is a long branch's jump, a probe, and another jump.
pub(super) const MOST_HOPS: usize = 4;

/// A jump of the output, direct or not.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub from: OutputOffset,
    pub to: OutputOffset,
    /// The size of its instruction, if it is a direct branch or jump that was written anew.
    pub len: Option<u32>,
}

#[derive(Debug, Default)]
pub(super) struct Proof {
    /// The bytes of the output's nodes and data.
    pub covered: OffsetSet,
    /// The output with each distance that is proved put back as it was.
    restored: Vec<u8>,
    /// Only if asked for: the output's jumps, the nodes that it falls into, and the control flow
    /// between nodes, by source offset.
    pub transfers: Vec<Transfer>,
    pub fallen_into: OffsetSet,
    /// Also only if asked for: where each added jump or branch ends, and where each test of a case
    /// starts, with the source instruction before it.
    pub added_ends: OffsetSet,
    pub case_tests: Vec<(OutputOffset, SourceOffset)>,
    pub edges: Vec<(SourceOffset, SourceOffset)>,
    /// The source offsets strictly inside a sequence that must stay whole.
    pub glued: OffsetSet,
    pub records: bool,
}

/// An instruction of the output that only passes control on.
pub(super) struct Passage {
    pub len: u32,
    pub next: OutputOffset,
    pub is_jump: bool,
}

/// A proof in progress.
pub(super) struct Prover<'a> {
    pub case: Case<'a>,
    pub proof: &'a mut Proof,
    pub decoder: Decoder<'a>,
    /// Whether it is following the way from a test to its case, on which no other test may lie.
    pub is_after_hit: bool,
}

impl Proof {
    pub fn make(&mut self, case: Case, records: bool) -> Result<(), CheckError> {
        let Case { code, aligned, inventory, .. } = case;
        self.covered.reset(aligned.bytes.len() as u32);
        self.fallen_into.reset(if records { aligned.bytes.len() as u32 } else { 0 });
        self.added_ends.reset(if records { aligned.bytes.len() as u32 } else { 0 });
        self.case_tests.clear();
        self.restored.clone_from(&aligned.bytes);
        self.transfers.clear();
        self.edges.clear();
        self.records = records;
        self.check_whole(case)?;
        let mut prover = Prover {
            case,
            proof: self,
            decoder: Decoder::without_short_cuts(code.arch, &aligned.bytes),
            is_after_hit: false,
        };
        prover.cover()?;
        prover.enters()?;
        inventory.namings.iter().try_for_each(|naming| prover.naming(naming))?;
        for jump in inventory.dispatches.iter().filter(|it| case.images.is_dropped(it.at)) {
            prover.replaced_table(jump.at, &inventory.tables[jump.table])?;
        }
        for table in inventory.tables.iter().filter(|table| !case.images.is_replaced(table.start)) {
            prover.table(table.clone())?;
        }
        prover.copies()?;
        if records {
            for &(from, to) in code.edges.iter() {
                prover.record_indirect(SourceOffset(from - 1), SourceOffset(to));
            }
        }
        Ok(())
    }

    fn check_whole(
        &mut self,
        Case { code, inventory, images, .. }: Case,
    ) -> Result<(), CheckError> {
        self.glued.reset(code.size());
        for range in &inventory.whole {
            self.glued.insert_all(range.start.saturating_add(1)..range.end.min(code.size()));
        }
        for [before, after] in images.segments.array_windows() {
            if !self.glued.contains(after.source.start.0) {
                continue;
            }
            // A branch's own output has room for one of its forms, and for no pad.
            let branching = &code.arch.target().branching;
            let is_bare = before.fate != Fate::Rewritten
                || (branching.read)(SourceOffset::slice(&code.bytes, before.source.clone()))
                    .is_some_and(|test| {
                        (branching.forms)(test)
                            .iter()
                            .any(|form| before.output.start + form.len.into() == before.output.end)
                    });
            let is_dropped = [before, after].iter().any(|it| it.fate == Fate::Dropped);
            if is_dropped || !is_bare || before.output.end != after.output.start {
                return Err(CheckError::SplitSequence(after.source.start.0));
            }
        }
        Ok(())
    }
}

impl Prover<'_> {
    fn cover(&mut self) -> Result<(), CheckError> {
        let Case { code, inventory, images, .. } = self.case;
        let mut decoder = Decoder::without_short_cuts(code.arch, &code.bytes);
        for Segment { source, output, fate } in &images.segments {
            let changed = CheckError::Changed(source.start.0);
            let is_reached = inventory.reached.contains(source.start.0);
            if is_reached && !inventory.starts.contains(source.start.0) {
                return Err(changed);
            }
            match fate {
                Fate::Copied => self.proof.covered.insert_all(output.start.0..output.end.0),
                Fate::Dropped => {}
                // Its first byte is enough to stop any way that strays into it.
                Fate::Rewritten => {
                    let is_one_branch = decoder.decode(source.start.0).is_some_and(|it| {
                        matches!(it.flow, Flow::Branch | Flow::Jump)
                            && source.start + it.len == source.end
                    });
                    let bytes = source.start.0..source.end.0;
                    let hides_something = inventory.starts.contains_any(bytes.start + 1..bytes.end)
                        || inventory.data.contains_any(bytes.clone());
                    if !is_one_branch || hides_something || inventory.relocated.contains_any(bytes)
                    {
                        return Err(changed);
                    }
                    self.proof.covered.insert(output.start.0);
                }
            }
        }
        Ok(())
    }

    /// A call does what it did.
    fn enters(&mut self) -> Result<(), CheckError> {
        let entry = SourceOffset(0);
        if self.case.code.bytes.is_empty() || self.may_land(OutputOffset(0), entry) {
            self.falls(entry, OutputOffset(0), entry)
        } else {
            Err(CheckError::WrongTarget(0))
        }
    }

    /// Whether control may come to `new` from afar, on its way to `goal`. A guard on indirect jumps
    /// lets them land only on certain instructions, so no pad may come first.
    fn may_land(&mut self, new: OutputOffset, goal: SourceOffset) -> bool {
        let Case { code, aligned, images, .. } = self.case;
        // What was dropped was no such instruction.
        if new == images.of(goal) || images.segment(goal).fate == Fate::Dropped {
            return true;
        }
        let mut is_landing =
            |at: OutputOffset| self.decoder.decode(at.0).is_some_and(|it| it.role == Role::Landing);
        super::metadata::is_probe(code, aligned, new)
            && (is_landing(new) || !is_landing(images.of(goal)))
    }

    /// Compares what was copied, and follows control off its end.
    fn copies(&mut self) -> Result<(), CheckError> {
        let Case { code, inventory, images, .. } = self.case;
        let copies =
            images.segments.iter().filter(|it| it.fate == Fate::Copied && !it.source.is_empty());
        for Segment { source, output, .. } in copies {
            if SourceOffset::slice(&code.bytes, source.clone())
                != OutputOffset::slice(&self.proof.restored, output.clone())
            {
                return Err(CheckError::Changed(source.start.0));
            }
            if inventory.reached.contains(source.end.0 - 1)
                && !inventory.barriers.contains(source.end.0)
            {
                self.falls(SourceOffset(source.end.0 - 1), output.end, source.end)?;
            }
        }
        Ok(())
    }

    /// Control that goes on at `from`, after the source instruction at `origin`, reaches `goal`.
    #[inline]
    pub fn falls(
        &mut self,
        origin: SourceOffset,
        from: OutputOffset,
        goal: SourceOffset,
    ) -> Result<(), CheckError> {
        let has_jumped = self.arrives(origin, from, goal)?;
        if self.proof.records && !has_jumped {
            self.proof.fallen_into.insert(self.case.images.of(goal).0);
        }
        Ok(())
    }

    /// Control at `from` reaches the image of `goal` and does nothing on the way. Returns whether
    /// it jumped.
    #[inline]
    pub fn arrives(
        &mut self,
        origin: SourceOffset,
        from: OutputOffset,
        goal: SourceOffset,
    ) -> Result<bool, CheckError> {
        let image = self.case.images.of(goal);
        if self.proof.records && (origin, goal) != (SourceOffset(0), SourceOffset(0)) {
            self.proof.edges.push((origin, goal));
        }
        if from == image {
            return Ok(false);
        }
        let has_jumped = self.walk(origin, from, goal)?;
        if self.is_within_a_sequence(origin, goal) && !self.is_long_forms_jump(origin, from, image)
        {
            return Err(CheckError::SplitSequence(goal.0));
        }
        Ok(has_jumped)
    }

    fn is_within_a_sequence(&self, origin: SourceOffset, goal: SourceOffset) -> bool {
        let glued = &self.proof.glued;
        glued.contains(goal.0)
            && (origin.min(goal).0 + 1..origin.max(goal).0).all(|at| glued.contains(at))
    }

    /// Whether `at` is part of the branch at `origin`, and jumps straight to `image`.
    fn is_long_forms_jump(
        &mut self,
        origin: SourceOffset,
        at: OutputOffset,
        image: OutputOffset,
    ) -> bool {
        let jump = self.decoder.decode(at.0).filter(|it| it.flow == Flow::Jump);
        self.case.images.segment(origin).output.contains(&at)
            && jump.is_some_and(|it| Self::target(origin, at, it) == Ok(image))
    }

    fn walk(
        &mut self,
        origin: SourceOffset,
        mut at: OutputOffset,
        goal: SourceOffset,
    ) -> Result<bool, CheckError> {
        let Case { code, aligned, images, .. } = self.case;
        let image = images.of(goal);
        let mut hops = 0;
        let mut tests = 0;
        let mut has_jumped = false;
        while at != image {
            if self.proof.covered.contains(at.0) || hops > MOST_HOPS {
                return Err(CheckError::WrongTarget(origin.0));
            }
            let strays = CheckError::RunsIntoData(origin.0 + 1);
            let probe = super::metadata::probe_len(code, aligned, at);
            let idle = if probe.is_none() { self.nop_or_jump(origin, at)? } else { None };
            let (len, next) = match (probe, idle) {
                (Some(_), _) if !self.allows_probe(origin, goal) => return Err(CheckError::Probes),
                (Some(len), _) => (len, at + len),
                (_, Some(Passage { len, next, is_jump })) => {
                    hops += usize::from(is_jump);
                    has_jumped |= is_jump;
                    (len, next)
                }
                _ if tests < MOST_HOT_CASES => {
                    let test = self.case_test(origin, at, goal)?.ok_or(strays)?;
                    hops = 0;
                    tests += 1;
                    has_jumped = test.jumps_on_miss;
                    (test.len, test.on_miss)
                }
                _ => return Err(strays),
            };
            if self.proof.covered.contains_any(at.0..at.0 + len) {
                return Err(CheckError::WrongTarget(origin.0));
            }
            at = next;
        }
        Ok(has_jumped)
    }

    /// The NOP or the jump at `at`, if one is there.
    #[inline]
    pub fn nop_or_jump(
        &mut self,
        origin: SourceOffset,
        at: OutputOffset,
    ) -> Result<Option<Passage>, CheckError> {
        Ok(match self.decoder.decode(at.0) {
            Some(Inst { role: Role::Nop, len, .. }) => {
                Some(Passage { len, next: at + len, is_jump: false })
            }
            Some(jump @ Inst { flow: Flow::Jump, len, .. }) => {
                self.record_added_end(at + len);
                Some(Passage { len, next: self.record_direct(origin, at, jump)?, is_jump: true })
            }
            _ => None,
        })
    }

    /// Whether a probe may stand on the way from `origin` to `goal`: at the end of the prologue, or after
    /// that on a way out of a branch or into a label. Elsewhere its registers may be in use.
    fn allows_probe(&self, origin: SourceOffset, goal: SourceOffset) -> bool {
        let Case { code, inventory, .. } = self.case;
        let is_edge = inventory.edge_ends.contains(goal.0);
        code.probes_from
            .is_some_and(|from| goal.0 == from || (origin.0.min(goal.0) >= from && is_edge))
    }

    pub fn record_added_end(&mut self, end: OutputOffset) {
        if self.proof.records {
            self.proof.added_ends.insert(end.0);
        }
    }

    /// The place that `inst`, at `at` in the output, names.
    #[inline]
    pub fn target(
        origin: SourceOffset,
        at: OutputOffset,
        inst: Inst,
    ) -> Result<OutputOffset, CheckError> {
        let target = inst.operand.and_then(|it| u32::try_from(i64::from(at.0) + it.distance).ok());
        target.map(OutputOffset).ok_or(CheckError::WrongTarget(origin.0))
    }

    #[inline]
    pub fn record_direct(
        &mut self,
        origin: SourceOffset,
        from: OutputOffset,
        inst: Inst,
    ) -> Result<OutputOffset, CheckError> {
        let to = Self::target(origin, from, inst)?;
        if self.proof.records {
            self.proof.transfers.push(Transfer { from, to, len: Some(inst.len) });
        }
        Ok(to)
    }

    fn record_indirect(&mut self, origin: SourceOffset, goal: SourceOffset) {
        if self.proof.records {
            let from = self.case.images.of(origin);
            let to = self.case.images.of(goal);
            self.proof.transfers.push(Transfer { from, to, len: None });
            self.proof.edges.push((origin, goal));
        }
    }

    /// An indirect jump or a call to `new` does what one to `goal` did.
    fn lands(
        &mut self,
        origin: SourceOffset,
        new: OutputOffset,
        goal: SourceOffset,
    ) -> Result<(), CheckError> {
        match self.may_land(new, goal) {
            true if new == self.case.images.of(goal) => Ok(()),
            true => self.arrives(origin, new, goal).map(drop),
            false => Err(CheckError::WrongTarget(origin.0)),
        }
    }

    #[inline]
    fn naming(&mut self, naming: &Naming) -> Result<(), CheckError> {
        let &Naming { at, inst: old, target, runs } = naming;
        let segment = self.case.images.segment(at);
        let changed = CheckError::Changed(at.0);
        if self.case.images.is_replaced(at.0) {
            return Ok(());
        } else if segment.fate == Fate::Dropped {
            // It was read as a jump already. What reached it is judged against where it led.
            self.proof.edges.extend(self.proof.records.then_some((at, target)));
            return if runs { Ok(()) } else { Err(changed) };
        }
        let image = segment.output.start + (at - segment.source.start);
        let new = self
            .decoder
            .decode(image.0)
            .filter(|new| new.flow == old.flow)
            .ok_or(changed.clone())?;
        if segment.fate == Fate::Rewritten {
            return self.branch(naming, segment, new);
        }
        let operand = old.operand.ok_or(changed.clone())?;
        let new_target = Self::target(at, image, new)?;
        let bytes = self.proof.restored.get_mut(image.0 as usize..(image.0 + old.len) as usize);
        let is_alike =
            new.len == old.len && new.operand.is_some_and(|it| it.field == operand.field);
        if !is_alike {
            return Err(changed);
        }
        bytes.and_then(|bytes| operand.field.patch(bytes, operand.distance)).ok_or(changed)?;
        if runs && old.flow != Flow::Call {
            self.record_indirect(at, target);
        }
        if runs { self.lands(at, new_target, target) } else { self.datum(at, new_target, target) }
    }

    #[inline]
    fn branch(
        &mut self,
        &Naming { at, inst: old, target, .. }: &Naming,
        segment: &Segment,
        new: Inst,
    ) -> Result<(), CheckError> {
        let Case { code, aligned, .. } = self.case;
        let image = segment.output.start;
        let after = image + new.len;
        if after > segment.output.end {
            return Err(CheckError::Changed(at.0));
        }
        // A long form steps over its own jump, which is no jump to a block.
        let is_long =
            after < segment.output.end && Self::target(at, image, new)? == segment.output.end;
        let taken = if is_long { segment.output.end } else { self.record_direct(at, image, new)? };
        if old.flow == Flow::Jump {
            return self.arrives(at, taken, target).map(drop);
        }
        let compare = code.arch.target().branching.compare;
        let is_same = compare(
            SourceOffset::slice(&code.bytes, segment.source.clone()),
            OutputOffset::slice(&aligned.bytes, image..after),
        );
        let (if_taken, if_not) = if is_same.ok_or(CheckError::Changed(at.0))? {
            (target, segment.source.end)
        } else {
            (segment.source.end, target)
        };
        if is_long {
            self.falls(at, taken, if_taken)?
        } else {
            _ = self.arrives(at, taken, if_taken)?
        }
        self.falls(at, after, if_not)
    }

    /// `new` names the data that `old` named, which is still whole and as aligned as it was.
    fn datum(
        &mut self,
        origin: SourceOffset,
        new: OutputOffset,
        old: SourceOffset,
    ) -> Result<(), CheckError> {
        let Case { code, inventory, images, entry, .. } = self.case;
        let segment = images.segment(old);
        // How much is read is not known, so all that follows must come along: the rest of the
        // host's data, or with none, up to the next code.
        let data = code.data.get(code.data.partition_point(|data| data.range.end <= old.0));
        let end = segment.source.end.0;
        let is_whole = match data.filter(|data| data.range.start <= old.0) {
            Some(data) => data.range.end <= end,
            None => end == code.size() || inventory.reached.contains(end) || self.is_table(old),
        };
        if segment.fate != Fate::Copied || !is_whole || new != images.of(old) {
            return Err(CheckError::WrongTarget(origin.0));
        }
        // A far symbol's literal is relocated, and was never aligned.
        let moved = (entry + u64::from(new.0)).wrapping_sub(old.0.into());
        let needs_alignment = || !inventory.relocated.contains(old.0) && !self.is_table(old);
        if !code.constant_boundary().holds(moved) && needs_alignment() {
            return Err(CheckError::MissedBoundary(old.0));
        }
        Ok(())
    }

    fn is_table(&self, start: SourceOffset) -> bool {
        self.case.inventory.table_starts.contains(start.0)
    }

    fn table(&mut self, table: Range<u32>) -> Result<(), CheckError> {
        let Case { code, aligned, images, .. } = self.case;
        let start = SourceOffset(table.start);
        let jump = SourceOffset(table.start.saturating_sub(1));
        let segment = images.segment(start);
        let image = images.of(start);
        if table.is_empty() || segment.fate != Fate::Copied || segment.source.end.0 < table.end {
            return Err(CheckError::Changed(table.start));
        } else if images.of(jump) + 1 != image {
            return Err(CheckError::SplitSequence(table.start));
        }
        for (at, new_at) in table.clone().step_by(4).zip((image.0..).step_by(4)) {
            let new = word_at(&aligned.bytes, new_at)
                .map(|entry| OutputOffset(image.0.wrapping_add(entry)));
            let (old, new) =
                code.table_entry(table.start, at).zip(new).ok_or(CheckError::Changed(at))?;
            self.record_indirect(jump, SourceOffset(old));
            self.lands(jump, new, SourceOffset(old)).map_err(|_| CheckError::WrongTarget(at))?;
            self.proof.restored[new_at as usize..][..4].copy_from_slice(code.slice(at..at + 4));
        }
        Ok(())
    }
}
