//! What the checker finds in the source by itself, by following control.

use super::tables;
use crate::arch::{Decoder, Dispatch, EXCLUSIVE_REACH, Flow, Inst, Role};
use crate::code::{Code, DataKind};
use crate::error::CheckError;
use crate::ids::SourceOffset;
use crate::offset_set::OffsetSet;
use std::ops::Range;

/// A reached instruction that names a place in the function, with no relocation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Naming {
    pub at: SourceOffset,
    pub inst: Inst,
    pub target: SourceOffset,
    /// Whether control may go to the target. If not, it is data.
    pub runs: bool,
}

/// A jump through a table.
#[derive(Clone, Copy, Debug)]
pub(super) struct TableJump {
    /// Where the instructions that read the table start.
    pub at: SourceOffset,
    pub dispatch: Dispatch,
    /// The index of its table.
    pub table: usize,
}

/// An exclusive load or store.
#[derive(Clone, Copy, Debug)]
struct Exclusive {
    start: u32,
    end: u32,
    role: Role,
}

/// A straight run of instructions that is being followed.
#[derive(Clone, Copy)]
struct Run {
    start: u32,
    /// The jump that led to it, if that was the last thing followed.
    entered_by: Option<u32>,
}

#[derive(Debug, Default)]
pub(super) struct Inventory {
    /// Where reached instructions start, and all their bytes.
    pub starts: OffsetSet,
    pub reached: OffsetSet,
    /// The ends of the reached instructions from which control cannot go on.
    pub barriers: OffsetSet,
    pub relocated: OffsetSet,
    /// The bytes of the host's data, and of tables.
    pub data: OffsetSet,
    /// Places where the host says that code starts, or that an instruction reads.
    pub bounds: OffsetSet,
    pub namings: Vec<Naming>,
    pub tables: Vec<Range<u32>>,
    pub table_starts: OffsetSet,
    table_bytes: OffsetSet,
    /// How many of the tables the host has stated. Those come first, in order.
    stated_tables: usize,
    /// In code that counts or drops a table, the places that a branch, a table or the host leads to.
    pub edge_ends: OffsetSet,
    /// Along with those, the places that a call leads to.
    pub called: OffsetSet,
    /// Sorted.
    pub dispatches: Vec<TableJump>,
    /// The host's sequences that must stay whole, and the exclusive accesses.
    pub whole: Vec<Range<u32>>,
    /// Whether an exclusive load has no store close after it.
    pub has_lone_exclusive: bool,
    pending: Vec<u32>,
    /// The instructions that only the one before may lead to, if a table's length is to hold.
    clamp_interiors: Vec<u32>,
    /// The jumps over an island that lie among those instructions.
    island_jumps: Vec<u32>,
    exclusives: Vec<Exclusive>,
}

impl Inventory {
    pub fn make(&mut self, code: &Code) -> Result<(), CheckError> {
        self.begin(code)?;
        let mut decoder = Decoder::without_short_cuts(code.arch, &code.bytes);
        while let Some(at) = self.pending.pop() {
            self.follow(code, &mut decoder, at)?;
        }
        self.check_clamps_are_straight(code)?;
        self.table_starts.reset(code.size());
        self.tables.iter().for_each(|table| self.table_starts.insert(table.start));
        self.dispatches.sort_unstable_by_key(|it| it.at);
        self.find_exclusive_accesses();
        // A load of code, or of a table by anything but its dispatch, would see its distances change.
        let loads_table =
            |it: &Naming| it.inst.role != Role::Address && self.table_bytes.contains(it.target.0);
        let loads_code =
            |it: &&Naming| !it.runs && (self.reached.contains(it.target.0) || loads_table(it));
        self.namings
            .iter()
            .find(loads_code)
            .map_or(Ok(()), |it| Err(CheckError::RunsIntoData(it.target.0)))
    }

    /// Control could skip a clamp if it could come in part of the way through.
    fn check_clamps_are_straight(&mut self, code: &Code) -> Result<(), CheckError> {
        if self.clamp_interiors.is_empty() {
            return Ok(());
        }
        self.edge_ends.reset(code.size());
        self.island_jumps.sort_unstable();
        for naming in self.namings.iter().filter(|it| it.runs) {
            if self.island_jumps.binary_search(&naming.at.0).is_err() {
                self.edge_ends.insert(naming.target.0);
            }
        }
        self.mark_indirect_ends(code);
        let entered = self.clamp_interiors.iter().find(|&&at| self.edge_ends.contains(at));
        entered.map_or(Ok(()), |&at| Err(CheckError::UnknownJump(at)))
    }

    pub fn find_edge_ends(&mut self, code: &Code) {
        self.edge_ends.reset(code.size());
        self.called.reset(code.size());
        for naming in self.namings.iter().filter(|it| it.runs) {
            match naming.inst.flow {
                Flow::Call => self.called.insert(naming.target.0),
                _ => self.edge_ends.insert(naming.target.0),
            }
            if naming.inst.flow == Flow::Branch {
                self.edge_ends.insert(naming.at.0 + naming.inst.len);
            }
        }
        self.mark_indirect_ends(code);
    }

    /// Adds the places that a table or the host leads to, to the ends of edges.
    fn mark_indirect_ends(&mut self, code: &Code) {
        for table in &self.tables {
            let entries = table.clone().step_by(4);
            for case in entries.filter_map(|at| code.table_entry(table.start, at)) {
                self.edge_ends.insert(case);
            }
        }
        for &(_, to) in &code.edges {
            self.edge_ends.insert(to);
        }
    }

    fn begin(&mut self, code: &Code) -> Result<(), CheckError> {
        code.validate().map_err(|_| CheckError::Changed(0))?;
        let Self { starts, reached, barriers, relocated, data, bounds, table_bytes, .. } = self;
        for set in [starts, reached, barriers, relocated, data, bounds, table_bytes] {
            set.reset(code.size());
        }
        let is_inside = |&at: &u32| at < code.size();
        code.relocations.iter().copied().filter(is_inside).for_each(|at| self.relocated.insert(at));
        self.namings.clear();
        self.tables.clear();
        self.dispatches.clear();
        self.pending.clear();
        self.clamp_interiors.clear();
        self.island_jumps.clear();
        self.exclusives.clear();
        self.whole.clone_from(&code.whole);
        for data in &code.data {
            self.data.insert_all(data.range.clone());
            if data.kind == DataKind::Table {
                self.tables.push(data.range.clone());
                self.table_bytes.insert_all(data.range.clone());
                for at in data.range.clone().step_by(4) {
                    if at + 4 > data.range.end {
                        return Err(CheckError::WrongTarget(at));
                    }
                    let entry = code.table_entry(data.range.start, at);
                    self.pending.push(entry.ok_or(CheckError::WrongTarget(at))?);
                }
            }
        }
        self.stated_tables = self.tables.len();
        let stated = code.labels.iter().rev().copied().filter(is_inside);
        for at in stated.filter(|&at| !self.data.contains(at)) {
            self.bounds.insert(at);
            self.pending.push(at);
        }
        self.pending.extend(code.edges.iter().map(|&(_, to)| to));
        self.pending.extend((code.size() > 0).then_some(0));
        Ok(())
    }

    /// Decodes the straight run of instructions from `start`, and queues where it leads.
    fn follow(&mut self, code: &Code, decoder: &mut Decoder, start: u32) -> Result<(), CheckError> {
        let mut at = start;
        let mut address = None;
        let last_naming = self.namings.last();
        let jump_here = last_naming.filter(|it| it.inst.flow == Flow::Jump && it.target.0 == start);
        let run = Run { start, entered_by: jump_here.map(|jump| jump.at.0) };
        while at < code.size() && !self.starts.contains(at) {
            let mut inst = decoder.decode(at).ok_or(CheckError::RunsIntoData(at))?;
            self.starts.insert(at);
            let here = at;
            at += inst.len;
            if inst.flow == Flow::Next && inst.operand.is_none() && inst.role == Role::Plain {
                continue;
            }
            if code.irregularities.resumes_after_traps && inst.flow == Flow::Trap {
                inst.flow = Flow::Next;
            }
            if matches!(inst.role, Role::LoadExclusive | Role::StoreExclusive) {
                self.exclusives.push(Exclusive { start: here, end: at, role: inst.role });
            }
            if let Some(target) = self.target_of(code, here, inst)? {
                // Such a call is there for the address that it leaves.
                self.whole
                    .extend((inst.flow == Flow::Call && target == at).then_some(here..at + 1));
                // What an address is for shows only at the end of the run.
                if inst.role == Role::Address && !self.data.contains(target) {
                    self.pending.extend(
                        address.replace((self.namings.len(), target)).map(|(_, earlier)| earlier),
                    );
                } else if inst.flow == Flow::Next {
                    if inst.role != Role::Address || !self.table_bytes.contains(target) {
                        self.bounds.insert(target);
                    }
                } else {
                    self.pending.push(target);
                }
                let runs = inst.flow != Flow::Next
                    || (inst.role == Role::Address && !self.data.contains(target));
                self.namings.push(Naming {
                    at: SourceOffset(here),
                    inst,
                    target: SourceOffset(target),
                    runs,
                });
            }
            if inst.flow == Flow::IndirectJump {
                self.explain_jump(code, run, here..at, &mut address)?;
            }
            if !inst.flow.falls_through() {
                self.barriers.insert(at);
                break;
            }
        }
        self.pending.extend(address.map(|(_, label)| label));
        // Neither data nor the inside of another instruction may run.
        if self.data.contains_any(start..at) || self.reached.contains_any(start..at) {
            return Err(CheckError::RunsIntoData(start));
        }
        self.reached.insert_all(start..at);
        Ok(())
    }

    #[inline]
    fn target_of(&self, code: &Code, at: u32, inst: Inst) -> Result<Option<u32>, CheckError> {
        let Some(operand) =
            inst.operand.filter(|it| !self.relocated.contains(at + it.field.position(inst.len)))
        else {
            return Ok(None);
        };
        match u32::try_from(i64::from(at) + operand.distance)
            .ok()
            .filter(|&target| target < code.size())
        {
            None if !code.irregularities.names_outside => Err(CheckError::WrongTarget(at)),
            target => Ok(target),
        }
    }

    /// Accounts for an indirect jump. `address` is the last label whose address was taken.
    fn explain_jump(
        &mut self,
        code: &Code,
        run: Run,
        jump: Range<u32>,
        address: &mut Option<(usize, u32)>,
    ) -> Result<(), CheckError> {
        let read = |(naming, _): (usize, u32)| {
            let sequence = code.slice(self.namings[naming].at.0..jump.end);
            Some((naming, code.arch.read_dispatch(sequence)?))
        };
        if let Some((naming, dispatch)) =
            address.filter(|&(_, label)| label == jump.end).and_then(read)
        {
            *address = None;
            let at = self.namings[naming].at;
            self.dispatches.push(TableJump { at, dispatch, table: self.tables.len() });
            self.namings[naming].runs = false;
            let entries = self.count_entries(code, run, at.0..jump.end, dispatch);
            return self.add_table(
                code,
                jump.end,
                entries.ok_or(CheckError::UnknownJump(jump.start))?,
            );
        }
        if let Some(found) = self.dispatch_to_stated_table(code, jump.end) {
            self.dispatches.push(found);
            return Ok(());
        }
        let is_stated = code.exits.binary_search(&jump.end).is_ok()
            || code.edges.binary_search_by_key(&jump.end, |&(from, _)| from).is_ok();
        if is_stated || code.irregularities.names_outside {
            Ok(())
        } else {
            Err(CheckError::UnknownJump(jump.start))
        }
    }

    /// The dispatch that ends at `end`, if the host has stated the table there, and so its length.
    fn dispatch_to_stated_table(&self, code: &Code, end: u32) -> Option<TableJump> {
        let address = self.namings.last().filter(|it| it.target.0 == end && it.at.0 < end)?;
        let table =
            self.tables[..self.stated_tables].binary_search_by_key(&end, |it| it.start).ok()?;
        let dispatch = code.arch.read_dispatch(code.slice(address.at.0..end))?;
        Some(TableJump { at: address.at, dispatch, table })
    }

    /// The entries that the dispatch at `sequence` may read.
    fn count_entries(
        &mut self,
        code: &Code,
        run: Run,
        sequence: Range<u32>,
        dispatch: Dispatch,
    ) -> Option<u32> {
        let Self { starts, barriers, clamp_interiors, .. } = self;
        let earlier = std::iter::successors(Some(sequence.start), |&at| {
            if at == run.start {
                run.entered_by
            } else if barriers.contains(at)
                || (at < run.start && !self.reached.contains(at.wrapping_sub(1)))
            {
                None
            } else {
                starts.previous(at)
            }
        });
        let first = clamp_interiors.len();
        let entries = tables::count_entries(code, dispatch, earlier.skip(1), clamp_interiors)?;
        clamp_interiors.extend(starts.within(sequence));
        if clamp_interiors[first..].contains(&run.start) {
            self.island_jumps.extend(run.entered_by);
        }
        Some(entries)
    }

    fn add_table(&mut self, code: &Code, start: u32, entries: u32) -> Result<(), CheckError> {
        let end = entries.checked_mul(4).and_then(|len| start.checked_add(len));
        let table =
            start..end.filter(|&end| end <= code.size()).ok_or(CheckError::WrongTarget(start))?;
        if self.reached.contains_any(table.clone()) || self.data.contains_any(table.clone()) {
            return Err(CheckError::RunsIntoData(start));
        }
        for at in table.clone().step_by(4) {
            self.pending.push(code.table_entry(start, at).ok_or(CheckError::WrongTarget(at))?);
        }
        self.data.insert_all(table.clone());
        self.table_bytes.insert_all(table.clone());
        self.tables.push(table);
        Ok(())
    }

    /// From each exclusive load to its store, and from the top of a retry loop to its branch.
    fn find_exclusive_accesses(&mut self) {
        self.has_lone_exclusive = false;
        if self.exclusives.is_empty() {
            return;
        }
        let unpaired = self.whole.len()
            + self.exclusives.iter().filter(|it| it.role == Role::LoadExclusive).count();
        self.exclusives.sort_unstable_by_key(|it| it.start);
        for [load, store] in self.exclusives.array_windows() {
            let is_pair = load.role == Role::LoadExclusive && store.role == Role::StoreExclusive;
            if is_pair && store.end - load.start <= EXCLUSIVE_REACH {
                self.whole.push(load.start..store.end);
            }
        }
        self.has_lone_exclusive = self.whole.len() < unpaired;
        for &Naming { at: SourceOffset(at), inst, target: SourceOffset(top), .. } in &self.namings {
            let before = self.exclusives.binary_search_by_key(&at, |it| it.end);
            let retries = inst.flow == Flow::Branch
                && before.is_ok_and(|found| self.exclusives[found].role == Role::StoreExclusive)
                && at.checked_sub(top).is_some_and(|len| len <= EXCLUSIVE_REACH);
            self.whole.extend(retries.then_some(top..at + inst.len));
        }
    }

    /// Reads source bytes that were dropped, and returns where control goes on from them.
    pub fn beyond_dropped(
        &self,
        code: &Code,
        range: Range<SourceOffset>,
    ) -> Result<SourceOffset, CheckError> {
        let start = range.start.0;
        let end = range.end.0;
        let changed = CheckError::Changed(range.start.0);
        // Of data, only the zeros that align it may go.
        let is_data = self.data.contains_any(start..end)
            && code.slice(start..end).iter().any(|&byte| byte != 0);
        if is_data || self.relocated.contains_any(start..end) {
            return Err(changed);
        }

        let mut decoder = Decoder::without_short_cuts(code.arch, &code.bytes[..end as usize]);
        if let Some(jump) = decoder.decode(start).filter(|it| {
            it.flow == Flow::Jump
                && start + it.len == end
                && !self.starts.contains_any(start + 1..end)
        }) {
            return self.target_of(code, start, jump)?.map(SourceOffset).ok_or(changed);
        }
        let mut at = start;
        while at < end {
            let len = if self.reached.contains(at) {
                decoder
                    .decode(at)
                    .filter(|it| it.role == Role::Nop && code.irregularities.holds_padding)
                    .map(|it| it.len)
            } else {
                decoder.fill_at(at)
            };
            at += len
                .filter(|len| !self.starts.contains_any(at + 1..at + len))
                .ok_or(changed.clone())?;
        }
        Ok(range.end)
    }
}
