//! The front-to-back decode that finds sites, targets, tables and atomic sequences.

use super::{Lifter, Site, table};
use crate::target::{Decoder, Flow, Inst, Role};
use crate::{Arch, Code, Error, Origin, Span, SpanKind};
use std::ops::Range;

/// The most bytes from an exclusive load to its store. Hardware gives up long before.
const EXCLUSIVE_REACH: u32 = 128;

/// The atomic sequence that the sweep is in or has just left.
#[derive(Default)]
struct Atomic {
    load: Option<u32>,
    store_end: Option<u32>,
}

impl Lifter {
    /// Decodes all of `code`, and lists in `spans` whatever is not code.
    pub(super) fn sweep(&mut self, code: &Code, spans: &mut Vec<Span>) -> Result<(), Error> {
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        let mut at = 0;
        for index in 0..=self.known.len() {
            let next = self.known.get(index).cloned();
            let end = next.as_ref().map_or(code.len(), |span| span.range.start);
            self.sweep_run(code, &mut decoder, at..end, spans)?;
            if let Some(span) = next {
                at = span.range.end;
                self.add_span(code, span, spans)?;
            }
        }
        let hints = code.block_hints.iter().filter(|&&hint| hint < code.len());
        let in_data = |at| {
            spans
                .get(spans.partition_point(|span| span.range.end <= at))
                .is_some_and(|span| span.range.start <= at)
        };
        match hints.copied().find(|&hint| !self.instructions.contains(hint) && !in_data(hint)) {
            Some(hint) => Err(Error::Misplaced(hint)),
            None => Ok(()),
        }
    }

    /// Decodes a run that holds only code and the tables of its own indirect jumps.
    fn sweep_run(
        &mut self,
        code: &Code,
        decoder: &mut Decoder,
        run: Range<u32>,
        spans: &mut Vec<Span>,
    ) -> Result<(), Error> {
        let mut atomic = Atomic::default();
        let (mut at, mut previous) = (run.start, Flow::Next);
        let is_binary = code.origin != Origin::Compiler;
        while at < run.end {
            if is_binary
                && !previous.falls_through()
                && let Some(end) = self.skip_dead_bytes(code, decoder, at..run.end, spans)?
            {
                at = end;
                continue;
            }
            while let Some(len) = decoder.skim(at).filter(|len| at + len < run.end) {
                self.instructions.insert(at);
                (at, previous) = (at + len, Flow::Next);
            }
            let mut inst = decoder
                .decode(at)
                .filter(|inst| at + inst.len <= run.end)
                .ok_or(Error::Undecodable(at))?;
            // A handler or the console may go on from `bugchk` and `halt`.
            if is_binary && code.arch == Arch::Alpha && inst.flow == Flow::Trap {
                inst.flow = Flow::Next;
            }
            self.instructions.insert(at);
            let start = at;
            at += inst.len;
            match inst.role {
                Role::Nop if is_binary => match self.nop_runs.last_mut() {
                    Some((nops, _)) if nops.end == start && !self.targets.contains(start) => {
                        nops.end = at
                    }
                    _ => self.nop_runs.push((start..at, previous)),
                },
                Role::LoadExclusive => atomic.load = Some(start),
                Role::StoreExclusive => {
                    let load = atomic.load.take().filter(|load| at - load <= EXCLUSIVE_REACH);
                    self.whole.extend(load.map(|load| load..at));
                    atomic.store_end = Some(at);
                }
                _ => {}
            }
            previous = inst.flow;
            if inst.operand.is_none() && matches!(inst.flow, Flow::Next | Flow::Call) {
                continue;
            }
            let site = self.add_site(code, start, inst)?;
            if let Some((_, top)) = site.target
                && site.flow == Flow::Branch
                && atomic.store_end == Some(start)
                && start.checked_sub(top).is_some_and(|len| len <= EXCLUSIVE_REACH)
            {
                self.whole.push(top..at);
            }
            if site.flow == Flow::IndirectJump && !is_binary {
                at = self.explain_indirect_jump(code, site, run.end, spans)?;
            }
        }
        Ok(())
    }

    fn add_site(&mut self, code: &Code, start: u32, inst: Inst) -> Result<Site, Error> {
        let is_binary = code.origin != Origin::Compiler;
        let operand = inst
            .operand
            .filter(|operand| !self.relocated.contains(start + operand.field.position(inst.len)));
        let mut site =
            Site { start, end: start + inst.len, flow: inst.flow, role: inst.role, target: None };
        if let Some(operand) = operand {
            match u32::try_from(i64::from(start) + operand.distance) {
                Ok(target) if target < code.len() => site.target = Some((operand.field, target)),
                _ if is_binary => {}
                _ => return Err(Error::Escapes(start)),
            }
        }
        match (site.flow, site.target) {
            (Flow::Branch | Flow::Jump, Some((_, target))) => self.targets.insert(target),
            (_, Some((_, target))) => {
                self.referenced.insert(target);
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

    /// Accounts for where `jump` goes, and returns the offset at which to go on decoding.
    fn explain_indirect_jump(
        &mut self,
        code: &Code,
        jump: Site,
        limit: u32,
        spans: &mut Vec<Span>,
    ) -> Result<u32, Error> {
        let names_next = |site: &&Site| {
            site.role == Role::Address && site.target.is_some_and(|(_, to)| to == jump.end)
        };
        let Some(&address) = self.sites.iter().nth_back(1).filter(names_next) else {
            let explained = code.exits.binary_search(&jump.end).is_ok();
            return if explained { Ok(jump.end) } else { Err(Error::ComputedJump(jump.start)) };
        };
        if jump.end == limit || !table::is_dispatch(code, address.start..address.end, jump.end) {
            return Ok(jump.end);
        }
        let end = self.table_end(code, jump.end, limit)?;
        self.add_span(code, Span { range: jump.end..end, kind: SpanKind::Table }, spans)?;
        Ok(end)
    }

    /// An x86-64 table has no stated length: it runs to the next place known to be code.
    fn table_end(&self, code: &Code, start: u32, limit: u32) -> Result<u32, Error> {
        if code.arch != Arch::X86_64 || code.block_hints.is_empty() {
            return Err(Error::UnboundedTable(start));
        }
        let next_hint =
            code.block_hints.get(code.block_hints.partition_point(|&hint| hint <= start));
        let limit = next_hint.map_or(limit, |&hint| hint.min(limit));
        let mut end = start;
        while end < limit && !self.targets.contains(end) {
            table::entry(code, start, end)
                .filter(|_| end + 4 <= limit)
                .ok_or(Error::UnboundedTable(start))?;
            end += 4;
        }
        if end == start { Err(Error::UnboundedTable(start)) } else { Ok(end) }
    }

    pub(super) fn add_span(
        &mut self,
        code: &Code,
        mut span: Span,
        spans: &mut Vec<Span>,
    ) -> Result<(), Error> {
        let Range { start, end } = span.range;
        match span.kind {
            SpanKind::Table => {
                for at in (start..end).step_by(4) {
                    let target = table::entry(code, start, at)
                        .filter(|_| at + 4 <= end)
                        .ok_or(Error::Misplaced(at))?;
                    self.targets.insert(target);
                    self.indirect.push((start, target));
                }
            }
            // The zeros that align a pool are made afresh, or they would pile up.
            SpanKind::Constants => {
                let reach = end.min(start + code.constant_boundary().bytes());
                if let Some(first) = (start..reach).find(|&at| self.referenced.contains(at))
                    && first > start
                    && code.constant_boundary().holds(first.into())
                    && code.slice(start..first).iter().all(|&byte| byte == 0)
                {
                    spans.push(Span { range: start..first, kind: SpanKind::Padding });
                    span.range.start = first;
                }
            }
            _ => {}
        }
        spans.push(span);
        Ok(())
    }
}
