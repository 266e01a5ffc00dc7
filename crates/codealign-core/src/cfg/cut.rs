//! Splits an outline into blocks and joins them by edges.

use super::{Block, Cfg, Edge, EdgeKind, Fixup, Joint, Outline, Site, Terminator};
use crate::arch::{Flow, Role, Test};
use crate::code::DataKind;
use crate::error::Error;
use crate::ids::{BlockId, SourceOffset};
use std::iter::Peekable;
use std::ops::Range;
use std::slice::Iter;

impl Outline {
    /// Makes the blocks of `cfg`, whose source this outlines. Fails if a target is no instruction.
    pub fn cut(&mut self, cfg: &mut Cfg) -> Result<(), Error> {
        let _phase = tracing::debug_span!("lift").entered();
        std::mem::swap(&mut cfg.data, &mut self.data);
        self.mark_starts(cfg)?;
        cfg.starts.index();
        cfg.glued.reset(cfg.source.size());
        self.whole.sort_unstable_by_key(|range| range.start);
        let mut glued_until = 0;
        for range in &self.whole {
            let end = range.end.min(cfg.source.size());
            cfg.glued.insert_all(range.start.saturating_add(1).max(glued_until)..end);
            glued_until = glued_until.max(end);
        }
        self.edges.sort_unstable();
        self.edges.dedup();
        self.make_blocks(cfg);
        std::mem::swap(&mut cfg.instructions, &mut self.instructions);
        tracing::debug!(bytes = cfg.source.size(), blocks = cfg.blocks.len(), "lifted");
        Ok(())
    }

    fn mark_starts(
        &mut self,
        Cfg { source: code, starts, data, .. }: &mut Cfg,
    ) -> Result<(), Error> {
        starts.reset(code.size());
        for site in &self.sites {
            if let (Role::Address, Some((_, label))) = (site.role, site.target)
                && self.instructions.contains(label)
            {
                // Whoever gets the address may jump to it; the edge stands in for that.
                self.edges.push((site.end, label));
            }
            if !matches!(site.flow, Flow::Next | Flow::Call) {
                starts.insert(site.end);
            }
        }
        self.edges.iter().for_each(|&(_, target)| self.targets.insert(target));
        let mut next = self.targets.next_from(0);
        while let Some(target) = next {
            if !self.instructions.contains(target) {
                return Err(Error::Misplaced(target));
            }
            starts.insert(target);
            next = self.targets.next_from(target + 1);
        }
        for &label in code.labels.iter().chain(code.requests.iter().map(|(at, _)| at)) {
            if self.instructions.contains(label) {
                starts.insert(label);
            }
        }
        for data in data.iter() {
            starts.insert(data.range.end);
            // Data is in order, so this also undoes the cut at the end of the one before.
            if data.kind == DataKind::Padding {
                starts.remove(data.range.start);
            } else {
                starts.insert(data.range.start);
            }
        }
        if data.first().is_some_and(|data| data.range.start == 0) {
            return Err(Error::Misplaced(0));
        }
        starts.insert(0);
        starts.insert(code.size());
        Ok(())
    }

    fn make_blocks(&self, cfg: &mut Cfg) {
        cfg.blocks.clear();
        cfg.edges.clear();
        cfg.fixups.clear();
        let data = std::mem::take(&mut cfg.data);
        let mut later_spans = data.iter().peekable();
        let mut sites = self.sites.iter().peekable();
        let mut edges = self.edges.iter().peekable();
        let mut sequences = Sequences { later: self.whole.iter().peekable(), furthest: 0..0 };
        let mut start = 0;
        while let Some(next) = cfg.starts.next_from(start + 1) {
            let id = BlockId(cfg.blocks.len() as u32);
            let mut block = Block {
                start: SourceOffset(start),
                body_end: SourceOffset(next),
                end: SourceOffset(next),
                data: None,
                terminator: Terminator::Falls(id.next()),
                joint: Joint::Leader,
                is_target: self.targets.contains(start),
                first_edge: cfg.edges.len() as u32,
            };
            while let Some(data) = later_spans.next_if(|data| data.range.start < next) {
                if data.kind == DataKind::Padding {
                    block.end = block.end.min(SourceOffset(data.range.start));
                    block.body_end = block.end;
                } else {
                    block.data = Some(data.kind);
                    block.terminator = Terminator::Ends;
                    block.joint =
                        if data.kind == DataKind::Constants { Joint::Inner } else { Joint::Glued };
                }
            }
            let mut direct = None;
            while let Some(site) = sites.next_if(|site| site.start < next) {
                direct = absorb(cfg, id, &mut block, site);
                if sequences.is_retry(site) {
                    direct = None;
                }
            }
            let follows_branch = || {
                cfg.blocks
                    .last()
                    .is_some_and(|it| matches!(it.terminator, Terminator::Branches { .. }))
                    && cfg.source.labels.binary_search(&start).is_err()
            };
            if cfg.glued.contains(start) {
                block.joint = Joint::Glued;
            } else if block.only_jumps().is_some() && !block.is_target && follows_branch() {
                block.joint = Joint::Inner;
            }
            if block.falls_through() && self.instructions.contains(next) {
                cfg.edges.push(Edge { from: id, to: id.next(), kind: EdgeKind::Falls });
            }
            cfg.edges.extend(direct);
            while let Some(&(from, target)) = edges.next_if(|&&(from, _)| from <= block.end.0) {
                let is_case = from == block.end.0 && block.terminator == Terminator::Dispatches;
                let kind = if is_case { EdgeKind::Case } else { EdgeKind::Hidden };
                cfg.edges.push(Edge { from: id, to: cfg.block_at(SourceOffset(target)), kind });
            }
            cfg.blocks.push(block);
            start = next;
        }
        cfg.data = data;
    }
}

/// Makes `site` the terminator or a fixup of `block`. Returns its edge, if it is a direct branch.
#[inline]
fn absorb(cfg: &mut Cfg, id: BlockId, block: &mut Block, site: &Site) -> Option<Edge> {
    block.terminator = match site.flow {
        Flow::Next | Flow::Call | Flow::Branch => block.terminator,
        Flow::IndirectJump => Terminator::Dispatches,
        Flow::Jump | Flow::Return => Terminator::Ends,
        Flow::Trap => Terminator::Traps,
    };
    let (field, target) = site.target.map(|(field, target)| (field, SourceOffset(target)))?;
    let is_direct = matches!(site.flow, Flow::Branch | Flow::Jump);
    let to = cfg.block_at(target);
    let read = cfg.source.arch.target().branching.read;
    let Some(test) = is_direct.then(|| read(cfg.source.slice(site.start..site.end))).flatten()
    else {
        let at = SourceOffset(site.start);
        let len = (site.end - site.start) as u8;
        cfg.fixups.push(Fixup { at, len, field, target });
        return is_direct.then_some(Edge { from: id, to, kind: EdgeKind::Hidden });
    };
    block.body_end = SourceOffset(site.start);
    block.terminator = match test {
        Test::ALWAYS => Terminator::Jumps(to),
        test => Terminator::Branches { test, taken: to, otherwise: id.next() },
    };
    Some(Edge { from: id, to, kind: EdgeKind::Taken })
}

/// The sequences that must stay whole, met in order.
struct Sequences<'a> {
    later: Peekable<Iter<'a, Range<u32>>>,
    /// The one that reaches furthest, of those that have begun.
    furthest: Range<u32>,
}

impl Sequences<'_> {
    /// Whether `site` branches back within one sequence.
    fn is_retry(&mut self, site: &Site) -> bool {
        while let Some(range) = self.later.next_if(|range| range.start < site.end) {
            if range.end > self.furthest.end {
                self.furthest = range.clone();
            }
        }
        let Range { start, end } = self.furthest;
        site.end <= end
            && site.target.is_some_and(|(_, target)| (start..site.end).contains(&target))
    }
}
