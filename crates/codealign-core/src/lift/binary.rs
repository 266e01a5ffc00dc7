//! What a file on disk leaves to inference: padding, inline data, and the blocks that only a
//! jump table or an unwinder reaches.

use super::{Lifter, table};
use crate::target::{Decoder, Flow, Role, word_at};
use crate::{Arch, Boundary, Code, Error, Origin, Span, SpanKind};
use std::ops::Range;

const ALPHA_UNOP: u32 = 0x2ffe_0000;

impl Lifter {
    /// Steps over the fill or data at the start of `rest`, which nothing falls into.
    /// Returns where it ends, or `None` if code starts there.
    pub(super) fn skip_dead_bytes(
        &mut self,
        code: &Code,
        decoder: &mut Decoder,
        rest: Range<u32>,
        spans: &mut Vec<Span>,
    ) -> Result<Option<u32>, Error> {
        let start = rest.start;
        let is_named = |at| {
            self.targets.contains(at)
                || self.referenced.contains(at)
                || code.labels.binary_search(&at).is_ok()
        };
        let mut fill_end = start;
        while fill_end < rest.end && !is_named(fill_end) {
            match decoder.fill_at(fill_end).filter(|len| fill_end + len <= rest.end) {
                Some(len) => fill_end += len,
                None => break,
            }
        }
        let is_instruction = match code.arch {
            // A lone zero that code follows is the first byte of an instruction.
            Arch::X86_64 => {
                code.slice(start..fill_end) == [0] && fill_end < rest.end && !is_named(fill_end)
            }
            Arch::Aarch64 => false,
            // Zero is `halt`.
            Arch::Alpha => code.slice(start..fill_end).chunks(4).any(|word| word == [0; 4]),
        };
        // GCC puts a NOP after an Alpha call that ends a function, for the unwinder's sake.
        let (end, kind) =
            if code.arch == Arch::Alpha && start + 4 == code.len() && fill_end == code.len() {
                (fill_end, SpanKind::Opaque)
            } else if fill_end > start && !is_instruction {
                (fill_end, SpanKind::Padding)
            } else if self.targets.contains(start) || !self.referenced.contains(start) {
                return Ok(None);
            } else if self.loaded.contains(start) {
                (
                    self.targets.next_from(start).map_or(rest.end, |next| next.min(rest.end)),
                    SpanKind::Constants,
                )
            } else {
                (self.guess_table_end(code, decoder, rest), SpanKind::Table)
            };
        if end > start {
            self.add_span(code, Span { range: start..end, kind }, spans)?;
        }
        Ok((end > start).then_some(end))
    }

    /// A table runs while its words can be entries, up to the next place that is named.
    fn guess_table_end(&mut self, code: &Code, decoder: &mut Decoder, rest: Range<u32>) -> u32 {
        let mut end = rest.start;
        let mut next_code = self.targets.next_from(end).unwrap_or(rest.end).min(rest.end);
        while end + 4 <= next_code && (end == rest.start || !self.referenced.contains(end)) {
            // Cranelift leaves dead jumps after a table, and one of those can read as an entry.
            let mut at = end;
            while let Some(inst) = decoder.decode(at).filter(|inst| {
                at < next_code && (inst.flow == Flow::Jump || inst.role == Role::Nop)
            }) {
                at += inst.len;
            }
            let Some(target) = table::entry(code, rest.start, end).filter(|_| at != next_code)
            else {
                break;
            };
            if target > end {
                next_code = next_code.min(target);
            }
            end += 4;
        }
        end
    }

    /// Adds to `spans` the runs of NOPs that are padding, of those that control falls into.
    pub(super) fn find_padding(&mut self, code: &Code, spans: &mut Vec<Span>) {
        let before = spans.len();
        let jump =
            self.sites.iter().find(|site| site.flow == Flow::IndirectJump).map(|site| site.end);
        for (run, previous) in &self.nop_runs {
            // A backward branch into a run was not yet known when the sweep passed it.
            let mut start = run.start;
            while start < run.end {
                let end =
                    self.targets.next_from(start + 1).map_or(run.end, |next| next.min(run.end));
                let previous = if start == run.start { *previous } else { Flow::Next };
                let padding = self.padding_in(code, start..end, previous, jump.is_some());
                // A place that is aligned though no branch names it is a case of a switch.
                let is_case = padding.is_some()
                    && previous != Flow::Branch
                    && !self.targets.contains(end)
                    && code.labels.binary_search(&end).is_err();
                self.indirect.extend(jump.filter(|_| is_case).map(|jump| (jump, end)));
                spans.extend(padding.map(|range| Span { range, kind: SpanKind::Padding }));
                start = end;
            }
        }
        if spans.len() > before {
            spans.sort_unstable_by_key(|span| span.range.start);
        }
        // Whoever enters at the start of padding enters at its end.
        for Span { range, .. } in spans.iter().filter(|span| span.kind == SpanKind::Padding) {
            if self.targets.next_from(range.start).is_some_and(|target| target < range.end) {
                self.redirect(range);
            }
        }
    }

    fn redirect(&mut self, padding: &Range<u32>) {
        while let Some(target) =
            self.targets.next_from(padding.start).filter(|&target| target < padding.end)
        {
            self.targets.remove(target);
        }
        self.targets.insert(padding.end);
    }

    /// The padding at the end of a run of NOPs. Patch sites, the NOPs of a relaxed sequence
    /// and a scheduler's NOPs are none.
    fn padding_in(
        &self,
        code: &Code,
        mut run: Range<u32>,
        previous: Flow,
        has_switch: bool,
    ) -> Option<Range<u32>> {
        let Origin::Binary { address, limit, .. } = code.origin else { return None };
        if code.arch == Arch::Alpha {
            run.start = alpha_fill_start(code, address, &run, previous);
        }
        let named = code.labels.partition_point(|&label| label < run.start);
        let is_site =
            run.start == 0 || code.labels.get(named).is_some_and(|&label| label < run.end);
        let is_pinned = code.whole[..code.whole.partition_point(|whole| whole.start < run.end)]
            .last()
            .is_some_and(|whole| run.start < whole.end)
            || code
                .relocations
                .get(code.relocations.partition_point(|&at| at < run.start))
                .is_some_and(|&at| at < run.end);
        if run.is_empty() || run.end == code.len() || is_site || is_pinned {
            return None;
        }
        let boundary = Boundary::of_address(address + u64::from(run.end)).min(limit).bytes();
        let reaches_boundary = boundary >= 8 && (run.len() as u32) < boundary;
        // Unoptimised code has single NOPs of its own before labels.
        let is_single = code.arch != Arch::Alpha
            && run.len() as u32 == code.arch.instruction_boundary().bytes();
        let is_padding =
            if self.targets.contains(run.end) || code.labels.binary_search(&run.end).is_ok() {
                reaches_boundary || !is_single
            } else {
                // Alpha's cases are all named by relocations. On x86-64, a pad may also keep a
                // branch off a 32-byte boundary.
                let may_be_case = has_switch && code.arch != Arch::Alpha;
                reaches_boundary
                    && (previous == Flow::Branch
                        || may_be_case
                        || (boundary >= 32 && !is_single && code.arch == Arch::X86_64))
            };
        is_padding.then_some(run)
    }

    /// Gives each block that nothing reaches an edge from the nearest indirect jump, or with
    /// none from the block before, so that the loops behind it are found. Returns how many there were.
    pub(super) fn adopt_orphans(&mut self, spans: &[Span]) -> usize {
        self.indirect.iter().for_each(|&(_, target)| self.targets.insert(target));
        let mut jump =
            self.sites.iter().find(|site| site.flow == Flow::IndirectJump).map(|site| site.end);
        let mut spans = spans.iter().peekable();
        let before = self.indirect.len();
        for site in self.sites.iter().filter(|site| !site.flow.falls_through()) {
            if site.flow == Flow::IndirectJump {
                jump = Some(site.end);
            }
            let mut next = site.end;
            while let Some(span) = spans.next_if(|span| span.range.start <= next) {
                next = next.max(span.range.end);
            }
            if self.instructions.contains(next)
                && !self.targets.contains(next)
                && !self.referenced.contains(next)
            {
                self.indirect.push((jump.unwrap_or(site.end), next));
            }
        }
        self.indirect.len() - before
    }
}

/// The start of the tail of `run` that has gas's alternating pattern. The linker's own NOPs
/// are all `unop`s: two in place of the gp load after a call.
fn alpha_fill_start(code: &Code, address: u64, run: &Range<u32>, previous: Flow) -> u32 {
    let is_unop = |at| word_at(&code.bytes, at) == Some(ALPHA_UNOP);
    let is_relaxed = previous == Flow::Call && is_unop(run.start) && is_unop(run.start + 4);
    let floor = if is_relaxed { run.start + 8 } else { run.start };
    let mut start = run.end;
    while start > floor && is_unop(start - 4) == (address + u64::from(start)).is_multiple_of(8) {
        start -= 4;
    }
    start
}
