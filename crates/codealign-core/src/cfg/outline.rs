//! What a front end has found in a function so far. All offsets are source offsets.

use crate::arch::{Decoder, EXCLUSIVE_REACH, Field, Flow, Inst, Operand, Role};
use crate::boundary::Boundary;
use crate::code::{Code, Data, DataKind};
use crate::error::Error;
use crate::offset_set::OffsetSet;
use std::ops::Range;

/// An instruction that ends a block or names a place in the function.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// Its first byte.
    pub start: u32,
    /// Its end.
    pub end: u32,
    /// Where control goes after it.
    pub flow: Flow,
    /// Anything special about it.
    pub role: Role,
    /// Its operand, unless that is relocated.
    pub target: Option<(Field, u32)>,
}

/// An instruction of linked code that names a place outside its function, or calls its own entry.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// Its first byte.
    pub at: u32,
    /// Its size.
    pub len: u32,
    /// Where control goes after it.
    pub flow: Flow,
    /// The encoding of its operand.
    pub field: Field,
    /// The bytes from its start to the place that it names.
    pub distance: i64,
}

/// A front end's working memory, reused from function to function.
///
/// The hazard is to take data for code or the reverse, as either hides a distance that moving
/// would break. So a front end refuses what it cannot explain, and the checker divides the bytes
/// again from the control flow.
#[derive(Debug, Default)]
pub struct Outline {
    /// The sites, in order.
    pub sites: Vec<Site>,
    /// Everything that is not code, in order.
    pub data: Vec<Data>,
    /// Sequences that must stay whole, in any order.
    pub whole: Vec<Range<u32>>,
    /// Edges that no site shows, as in [`Code::edges`], in any order.
    pub edges: Vec<(u32, u32)>,
    /// In code that holds padding: each run of NOPs, and the flow of the instruction before it.
    pub nop_runs: Vec<(Range<u32>, Flow)>,
    /// Places where an instruction starts.
    pub instructions: OffsetSet,
    /// Places that control is sent to.
    pub targets: OffsetSet,
    /// Places that an instruction reads or takes the address of.
    pub referenced: OffsetSet,
    /// Those of them that are read.
    pub loaded: OffsetSet,
    /// Whether the function has been linked, so that its exits are collected and not refused.
    pub(crate) is_linked: bool,
    pub(crate) exits: Vec<Exit>,
    relocated: OffsetSet,
    /// An exclusive load whose store has not come yet, and the end of the last such store.
    exclusive_load: Option<u32>,
    exclusive_end: Option<u32>,
}

impl Outline {
    /// Starts on `code`. Fails if it is too large, or its facts lie outside it.
    pub fn begin(&mut self, code: &Code) -> Result<(), Error> {
        code.validate()?;
        self.sites.clear();
        self.data.clear();
        self.nop_runs.clear();
        self.exits.clear();
        self.whole.clone_from(&code.whole);
        self.edges.clone_from(&code.edges);
        self.exclusive_load = None;
        self.exclusive_end = None;
        let Self { instructions, targets, referenced, loaded, relocated, .. } = self;
        for set in [instructions, targets, referenced, loaded, relocated] {
            set.reset(code.size());
        }
        code.relocations
            .iter()
            .filter(|&&at| at < code.size())
            .for_each(|&at| self.relocated.insert(at));
        Ok(())
    }

    /// Goes through `code` from front to back. It adds each of `known`, and calls `step` on what
    /// lies between until that is used up. A step returns where it got to.
    pub fn sweep(
        &mut self,
        code: &Code,
        known: &[Data],
        mut step: impl FnMut(&mut Self, Range<u32>) -> Result<u32, Error>,
    ) -> Result<(), Error> {
        let mut at = 0;
        for next in known.iter().map(Some).chain([None]) {
            let end = next.map_or(code.size(), |data| data.range.start);
            while at < end {
                at = step(self, at..end)?;
            }
            if let Some(data) = next {
                at = data.range.end;
                self.add_data(code, data.clone())?;
            }
        }
        Ok(())
    }

    /// Decodes from the start of `run` until control cannot go on, or the run ends. Returns where
    /// it stopped, and the instruction that stopped it.
    pub fn decode(
        &mut self,
        code: &Code,
        decoder: &mut Decoder,
        run: Range<u32>,
    ) -> Result<(u32, Option<Site>), Error> {
        let mut at = run.start;
        let mut previous = Flow::Jump;
        while at < run.end {
            while let Some(len) = decoder.skim(at).filter(|len| at + len < run.end) {
                self.instructions.insert(at);
                at += len;
                previous = Flow::Next;
            }
            let start = at;
            let inst = decoder.decode(at).filter(|inst| at + inst.len <= run.end);
            let mut inst = inst.ok_or(Error::Undecodable(at))?;
            if code.irregularities.resumes_after_traps && inst.flow == Flow::Trap {
                inst.flow = Flow::Next;
            }
            self.instructions.insert(at);
            at += inst.len;
            self.note_role(code, inst.role, start..at, previous);
            previous = inst.flow;
            if inst.operand.is_some() || !matches!(inst.flow, Flow::Next | Flow::Call) {
                let site = self.add_site(code, start, inst)?;
                if !site.flow.falls_through() {
                    return Ok((at, Some(site)));
                }
            }
        }
        Ok((at, None))
    }

    #[inline]
    fn note_role(
        &mut self,
        code: &Code,
        role: Role,
        Range { start, end }: Range<u32>,
        previous: Flow,
    ) {
        match role {
            Role::Nop if code.irregularities.holds_padding => match self.nop_runs.last_mut() {
                Some((nops, _)) if nops.end == start && !self.targets.contains(start) => {
                    nops.end = end
                }
                _ => self.nop_runs.push((start..end, previous)),
            },
            Role::LoadExclusive => self.exclusive_load = Some(start),
            Role::StoreExclusive => {
                let load = self.exclusive_load.take().filter(|load| end - load <= EXCLUSIVE_REACH);
                self.whole.extend(load.map(|load| load..end));
                self.exclusive_end = Some(end);
            }
            _ => {}
        }
    }

    /// Whether the instruction at `at` is an [`Exit`]. Only a call or a tail call leads to the prologue.
    #[inline]
    pub(crate) fn is_exit(&self, code: &Code, at: u32, operand: Operand) -> bool {
        self.is_linked && !(1..i64::from(code.size())).contains(&(i64::from(at) + operand.distance))
    }

    #[inline]
    fn add_site(&mut self, code: &Code, start: u32, inst: Inst) -> Result<Site, Error> {
        let operand =
            inst.operand.filter(|it| !self.relocated.contains(start + it.field.position(inst.len)));
        let mut site =
            Site { start, end: start + inst.len, flow: inst.flow, role: inst.role, target: None };
        if let Some(operand) = operand {
            match u32::try_from(i64::from(start) + operand.distance) {
                _ if self.is_exit(code, start, operand) => self.exits.push(Exit {
                    at: start,
                    len: inst.len,
                    flow: inst.flow,
                    field: operand.field,
                    distance: operand.distance,
                }),
                Ok(target) if target < code.size() => site.target = Some((operand.field, target)),
                _ if code.irregularities.names_outside => {}
                _ => return Err(Error::Escapes(start)),
            }
        }
        match (site.flow, site.target) {
            (Flow::Branch | Flow::Jump, Some((_, target))) => {
                self.targets.insert(target);
                let retries = site.flow == Flow::Branch
                    && self.exclusive_end == Some(start)
                    && start.checked_sub(target).is_some_and(|len| len <= EXCLUSIVE_REACH);
                self.whole.extend(retries.then_some(target..site.end));
            }
            (_, Some((_, target))) => {
                self.referenced.insert(target);
                // Such a call is there for the address that it leaves.
                self.whole.extend(
                    (site.flow == Flow::Call && target == site.end).then_some(start..target + 1),
                );
                if site.flow == Flow::Next && site.role != Role::Address {
                    self.loaded.insert(target);
                }
            }
            (Flow::Next | Flow::Call, None) => return Ok(site),
            (_, None) => {}
        }
        self.sites.push(site);
        Ok(site)
    }

    /// Adds data after the last. Fails if it is a table with a word that can be no entry.
    pub fn add_data(&mut self, code: &Code, mut data: Data) -> Result<(), Error> {
        let Range { start, end } = data.range;
        match data.kind {
            DataKind::Table => {
                for at in (start..end).step_by(4) {
                    if at + 4 > end || start == 0 {
                        return Err(Error::Misplaced(at));
                    }
                    let target = code.table_entry(start, at).ok_or(Error::Misplaced(at))?;
                    self.targets.insert(target);
                    self.edges.push((start, target));
                }
            }
            // The zeros that align a pool are made afresh, or they would pile up.
            DataKind::Constants => {
                let reach = end.min(start + code.constant_boundary().bytes());
                if let Some(first) = (start..reach).find(|&at| self.referenced.contains(at))
                    && first > start
                    && first - start < Boundary::of_address(first.into()).bytes()
                    && code.slice(start..first).iter().all(|&byte| byte == 0)
                {
                    self.data.push(Data { range: start..first, kind: DataKind::Padding });
                    data.range.start = first;
                }
            }
            _ => {}
        }
        self.data.push(data);
        Ok(())
    }
}
