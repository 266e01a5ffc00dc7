//! Splits swept code into blocks and joins them by edges.

use super::Lifter;
use crate::function::{Block, Branch, Function, Reference, Seam};
use crate::target::{Field, Flow, Role, fuses};
use crate::{Arch, Code, Error, SpanKind};

impl Lifter {
    pub(super) fn cut(
        &mut self,
        code: &Code,
        guards: bool,
        function: &mut Function,
    ) -> Result<(), Error> {
        self.mark_cuts(code, function)?;
        self.guarded.clear();
        if guards {
            self.cut_out_branches(code);
        }
        self.cuts.index();
        self.make_blocks(code, function);
        self.glue(function);
        self.connect(function);
        Ok(())
    }

    fn mark_cuts(&mut self, code: &Code, function: &Function) -> Result<(), Error> {
        for site in &self.sites {
            if let (Role::Address, Some((_, label))) = (site.role, site.target)
                && self.instructions.contains(label)
            {
                // Whoever gets the address may jump to it; the edge stands in for that.
                self.indirect.push((site.end, label));
            }
            if !matches!(site.flow, Flow::Next | Flow::Call) {
                self.cuts.insert(site.end);
            }
        }
        self.indirect.iter().for_each(|&(_, target)| self.targets.insert(target));
        let mut next = self.targets.next_from(0);
        while let Some(target) = next {
            if !self.instructions.contains(target) {
                return Err(Error::Misplaced(target));
            }
            self.cuts.insert(target);
            next = self.targets.next_from(target + 1);
        }
        for &label in code.labels.iter().chain(code.requests.iter().map(|(at, _)| at)) {
            if self.instructions.contains(label) {
                self.cuts.insert(label);
            }
        }
        self.cuts.insert(0);
        for span in &function.spans {
            self.cuts.insert(span.range.end);
            // Spans are in order, so this also undoes the cut at the end of the one before.
            if span.kind == SpanKind::Padding {
                self.cuts.remove(span.range.start);
            } else {
                self.cuts.insert(span.range.start);
            }
        }
        self.cuts.insert(code.len());
        Ok(())
    }

    fn cut_out_branches(&mut self, code: &Code) {
        self.inner_cuts.reset(code.len());
        for site in self.sites.iter().filter(|site| matches!(site.flow, Flow::Branch | Flow::Jump))
        {
            // A label between the two keeps them apart, as it does in gas and LLVM.
            let partner = self.instructions.just_before(site.start).filter(|&partner| {
                site.flow == Flow::Branch
                    && !self.cuts.contains(site.start)
                    && fuses(code.slice(partner..site.end))
            });
            let start = partner.unwrap_or(site.start);
            if code.arch.branch_sizes(code.slice(site.start..site.end)).is_some() {
                self.guarded.push(start);
                if !self.cuts.contains(start) {
                    self.inner_cuts.insert(start);
                    self.cuts.insert(start);
                }
            }
        }
    }

    /// Makes one block for each cut, so that a cut's rank is its block's index.
    fn make_blocks(&self, code: &Code, function: &mut Function) {
        let Function { blocks, references, spans, .. } = function;
        blocks.clear();
        references.clear();
        let mut spans = spans.iter().peekable();
        let mut sites = self.sites.iter().peekable();
        let mut guarded = self.guarded.iter().peekable();
        let mut start = self.cuts.next_from(0).unwrap_or(0);
        while let Some(next) = self.cuts.next_from(start + 1) {
            let is_target = self.targets.contains(start);
            let is_guarded = guarded.next_if_eq(&&start).is_some();
            let mut block = Block {
                start,
                end: next,
                data: None,
                seam: if is_guarded && self.inner_cuts.contains(start) {
                    Seam::Inner
                } else {
                    Seam::Leader
                },
                falls_through: true,
                is_target,
                branch: None,
                is_guarded,
            };
            while let Some(span) = spans.next_if(|span| span.range.start < next) {
                if span.kind == SpanKind::Padding {
                    // Padding at offset 0 comes before the first block.
                    block.end = if span.range.start < start {
                        block.end
                    } else {
                        block.end.min(span.range.start)
                    };
                } else {
                    block.data = Some(span.kind);
                    block.falls_through = false;
                    block.seam =
                        if span.kind == SpanKind::Constants { Seam::Inner } else { Seam::Glued };
                }
            }
            while let Some(site) = sites.next_if(|site| site.start < next) {
                block.falls_through = site.flow.falls_through();
                let after_branch = || {
                    blocks
                        .last()
                        .is_some_and(|last: &Block| last.branch.is_some() && last.falls_through)
                };
                if site.start == start && site.flow == Flow::Jump && !is_target && after_branch() {
                    block.seam = Seam::Inner;
                }
                let Some((field, target)) = site.target else { continue };
                let len = (site.end - site.start) as u8;
                let is_branch = matches!(site.flow, Flow::Branch | Flow::Jump);
                match code.arch.branch_sizes(code.slice(site.start..site.end)).filter(|_| is_branch)
                {
                    Some(sizes) => {
                        let short_field =
                            if code.arch == Arch::X86_64 { Field::Rel8 } else { field };
                        block.branch = Some(Branch {
                            target: self.cuts.rank(target),
                            len,
                            sizes,
                            short_field,
                        });
                    }
                    None => references.push(Reference { start: site.start, len, field, target }),
                }
            }
            blocks.push(block);
            start = next;
        }
    }

    /// Glues each block that starts inside a sequence that must stay whole.
    fn glue(&mut self, function: &mut Function) {
        self.whole.sort_unstable_by_key(|range| range.start);
        let mut glued_until = 0;
        for range in &self.whole {
            let first = function.block_from(range.start + 1).max(glued_until);
            for (index, block) in function.blocks.iter_mut().enumerate().skip(first) {
                if block.start >= range.end {
                    break;
                }
                block.seam = Seam::Glued;
                glued_until = index + 1;
            }
        }
    }

    fn connect(&mut self, function: &mut Function) {
        let Function { blocks, edges, .. } = function;
        edges.clear();
        self.indirect.sort_unstable();
        self.indirect.dedup();
        let mut indirect = self.indirect.iter().peekable();
        let mut sites = self.sites.iter().peekable();
        let mut whole = self.whole.iter().peekable();
        // The sequence that reaches furthest, of those that have begun.
        let mut sequence = 0..0;
        for (index, block) in (0..).zip(blocks.iter()) {
            while let Some(range) = whole.next_if(|range| range.start < block.end) {
                if range.end > sequence.end
                    || (range.end == sequence.end && range.start < sequence.start)
                {
                    sequence = range.clone();
                }
            }
            if block.falls_through && blocks.get(index as usize + 1).is_some_and(Block::is_code) {
                edges.push((index, index + 1));
            }
            while let Some(site) = sites.next_if(|site| site.start < block.end) {
                if let (Flow::Branch | Flow::Jump, Some((_, target))) = (site.flow, site.target) {
                    let retries =
                        site.end <= sequence.end && (sequence.start..site.end).contains(&target);
                    if !retries {
                        edges.push((index, self.cuts.rank(target)));
                    }
                }
            }
            while let Some(&(_, target)) = indirect.next_if(|&&(from, _)| from <= block.end) {
                edges.push((index, self.cuts.rank(target)));
            }
        }
    }
}
