//! What the checker finds in the source by itself, by following control.

use crate::code::{Code, DataKind};
use crate::error::CheckError;
use crate::ids::SourceOffset;
use crate::marks::Marks;
use crate::target::{Decoder, Dispatch, EXCLUSIVE_REACH, Flow, Inst, Role};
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

#[derive(Debug, Default)]
pub(super) struct Survey {
    /// Where reached instructions start, and all their bytes.
    pub starts: Marks,
    pub reached: Marks,
    /// The ends of the reached instructions from which control cannot go on.
    pub barriers: Marks,
    pub relocated: Marks,
    /// The bytes of the host's data, and of tables.
    pub data: Marks,
    /// Places where the host says that code starts, or that an instruction reads.
    pub bounds: Marks,
    pub namings: Vec<Naming>,
    pub tables: Vec<Range<u32>>,
    pub table_starts: Marks,
    /// In code that counts or drops a table, the places that a branch, a table or the host leads to.
    pub edge_ends: Marks,
    /// Along with those, the places that a call leads to.
    pub called: Marks,
    /// Where each jump through a table starts, its registers, and the index of its table. Sorted.
    pub dispatches: Vec<(SourceOffset, Dispatch, usize)>,
    /// The host's sequences that must stay whole, and the exclusive accesses.
    pub whole: Vec<Range<u32>>,
    /// Whether an exclusive load has no store close after it.
    pub has_lone_exclusive: bool,
    pending: Vec<u32>,
    /// The tables that may have more entries.
    open_tables: Vec<usize>,
    exclusives: Vec<(u32, u32, Role)>,
}

impl Survey {
    pub fn make(&mut self, code: &Code) -> Result<(), CheckError> {
        self.begin(code)?;
        let mut decoder = Decoder::without_short_cuts(code.arch, &code.bytes);
        loop {
            if let Some(at) = self.pending.pop() {
                self.follow(code, &mut decoder, at)?;
            } else if let Some(&table) = self.open_tables.last() {
                self.read_entry(code, table);
            } else {
                break;
            }
        }
        self.table_starts.reset(code.size());
        self.tables.iter().for_each(|table| self.table_starts.insert(table.start));
        self.dispatches.sort_unstable_by_key(|&(at, ..)| at);
        self.find_exclusive_accesses();
        // A load of code would see its distances change.
        let loads_code = |it: &&Naming| !it.runs && self.reached.contains(it.target.0);
        self.namings
            .iter()
            .find(loads_code)
            .map_or(Ok(()), |it| Err(CheckError::RunsIntoData(it.target.0)))
    }

    pub fn find_edge_ends(&mut self, code: &Code) {
        self.edge_ends.reset(code.size());
        let runs = self.namings.iter().filter(|it| it.runs && it.inst.flow != Flow::Call);
        let after = |it: &Naming| (it.inst.flow == Flow::Branch).then_some(it.at.0 + it.inst.len);
        let cases = self.tables.iter().flat_map(|table| {
            table.clone().step_by(4).filter_map(|at| code.table_entry(table.start, at))
        });
        let ends = runs
            .flat_map(|it| after(it).into_iter().chain([it.target.0]))
            .chain(cases)
            .chain(code.edges.iter().map(|&(_, to)| to));
        ends.for_each(|end| self.edge_ends.insert(end));
        self.called.reset(code.size());
        let calls = self.namings.iter().filter(|it| it.inst.flow == Flow::Call);
        calls.for_each(|call| self.called.insert(call.target.0));
    }

    fn begin(&mut self, code: &Code) -> Result<(), CheckError> {
        code.validate().map_err(|_| CheckError::Changed(0))?;
        let Self { starts, reached, barriers, relocated, data, bounds, .. } = self;
        for marks in [starts, reached, barriers, relocated, data, bounds] {
            marks.reset(code.size());
        }
        let is_inside = |&at: &u32| at < code.size();
        code.relocations.iter().copied().filter(is_inside).for_each(|at| self.relocated.insert(at));
        self.namings.clear();
        self.tables.clear();
        self.dispatches.clear();
        self.pending.clear();
        self.open_tables.clear();
        self.exclusives.clear();
        self.whole.clone_from(&code.whole);
        for data in &code.data {
            self.data.insert_all(data.range.clone());
            if data.kind == DataKind::Table {
                self.tables.push(data.range.clone());
                for at in data.range.clone().step_by(4) {
                    let entry =
                        code.table_entry(data.range.start, at).filter(|_| at + 4 <= data.range.end);
                    self.pending.push(entry.ok_or(CheckError::WrongTarget(at))?);
                }
            }
        }
        let stated = code.labels.iter().chain(&code.block_hints).rev().copied().filter(is_inside);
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
        let (mut at, mut address) = (start, None);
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
                self.exclusives.push((here, at, inst.role));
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
                    self.bounds.insert(target);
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
                self.explain_jump(code, here..at, &mut address)?;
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
        jump: Range<u32>,
        address: &mut Option<(usize, u32)>,
    ) -> Result<(), CheckError> {
        let read = |(naming, _): (usize, u32)| {
            let sequence = code.slice(self.namings[naming].at.0..jump.end);
            Some((naming, (code.arch.target().dispatching.as_ref()?.read)(sequence)?))
        };
        if let Some((naming, dispatch)) =
            address.filter(|&(_, label)| label == jump.end).and_then(read)
        {
            *address = None;
            self.dispatches.push((self.namings[naming].at, dispatch, self.tables.len()));
            self.namings[naming].runs = false;
            self.open_tables.push(self.tables.len());
            self.tables.push(jump.end..jump.end);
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

    /// Takes the next word of a table for an entry, unless it cannot be one. A word too many only
    /// asks more of the output, and a true entry is passed over only if some other instruction loads it.
    fn read_entry(&mut self, code: &Code, table: usize) {
        let Range { start, end } = self.tables[table];
        let word = end..end + 4;
        let is_free = ![&self.bounds, &self.reached, &self.data]
            .iter()
            .any(|marks| marks.contains_any(word.clone()));
        if let Some(target) = code.table_entry(start, end).filter(|_| is_free) {
            self.data.insert_all(word);
            self.tables[table].end += 4;
            self.pending.push(target);
        } else {
            self.open_tables.pop();
        }
    }

    /// From each exclusive load to its store, and from the top of a retry loop to its branch.
    fn find_exclusive_accesses(&mut self) {
        self.has_lone_exclusive = false;
        if self.exclusives.is_empty() {
            return;
        }
        let unpaired = self.whole.len()
            + self.exclusives.iter().filter(|&&(.., role)| role == Role::LoadExclusive).count();
        self.exclusives.sort_unstable_by_key(|&(at, ..)| at);
        for &[(load, _, first), (_, end, second)] in self.exclusives.array_windows() {
            let is_pair = (first, second) == (Role::LoadExclusive, Role::StoreExclusive);
            self.whole.extend((is_pair && end - load <= EXCLUSIVE_REACH).then_some(load..end));
        }
        self.has_lone_exclusive = self.whole.len() < unpaired;
        for &Naming { at: SourceOffset(at), inst, target: SourceOffset(top), .. } in &self.namings {
            let before = self.exclusives.binary_search_by_key(&at, |&(_, end, _)| end);
            let retries = inst.flow == Flow::Branch
                && before.is_ok_and(|found| self.exclusives[found].2 == Role::StoreExclusive)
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
        let (start, end, changed) =
            (range.start.0, range.end.0, CheckError::Changed(range.start.0));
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
            let len = match self.reached.contains(at) {
                true => decoder
                    .decode(at)
                    .filter(|it| it.role == Role::Nop && code.irregularities.holds_padding)
                    .map(|it| it.len),
                false => decoder.fill_at(at),
            };
            at += len
                .filter(|len| !self.starts.contains_any(at + 1..at + len))
                .ok_or(changed.clone())?;
        }
        Ok(range.end)
    }
}
