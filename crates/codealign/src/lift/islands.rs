//! Finds the data inside aarch64 code, by following control flow.
//!
//! Cranelift may put an island of veneers, trap stubs and constants after any aarch64
//! instruction, and keeps no record of it. Any word decodes as something, so what marks
//! a constant is only that control never reaches it.

use codealign_core::front_end::{Data, DataKind, Marks, Outline};
use codealign_core::target::{Decoder, Flow, Role, word_at};
use codealign_core::{Code, Error};

/// `adr`, `ldrsw`, `add` and `br`.
const DISPATCH_LEN: u32 = 16;

#[derive(Debug, Default)]
pub(super) struct Islands {
    /// The words that control reaches, and the entries of tables.
    explained: Marks,
    loaded: Marks,
    pending: Vec<u32>,
    /// The places of the tables that may have more entries.
    open_tables: Vec<usize>,
    data: Vec<Data>,
}

impl Islands {
    /// The parts that control does not reach, in order.
    pub fn find(&mut self, code: &Code, outline: &mut Outline) -> Result<&[Data], Error> {
        self.explained.reset(code.size());
        self.loaded.reset(code.size());
        self.data.clear();
        self.open_tables.clear();
        self.pending.clear();
        self.pending.extend(
            code.block_hints
                .iter()
                .rev()
                .copied()
                .chain(code.edges.iter().map(|&(_, to)| to))
                .chain([0]),
        );
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        loop {
            if let Some(start) = self.pending.pop() {
                self.follow(code, &mut decoder, start)?;
            } else if let Some(&table) = self.open_tables.last() {
                self.read_entry(code, table);
            } else {
                break;
            }
        }
        let is_doubtful =
            |table: &&Data| table.range.is_empty() || self.loaded.contains_any(table.range.clone());
        if let Some(table) = self.data.iter().find(is_doubtful) {
            return Err(Error::UnboundedTable(table.range.start));
        }
        self.collect_unreached(code, outline);
        Ok(&self.data)
    }

    /// Marks the straight run of instructions from `at`, and queues where it leads.
    fn follow(&mut self, code: &Code, decoder: &mut Decoder, mut at: u32) -> Result<(), Error> {
        if !at.is_multiple_of(4) {
            return Err(Error::Misplaced(at));
        }
        while at < code.size() && !self.explained.contains(at) {
            self.explained.insert(at);
            if decoder.skim(at).is_none() {
                let inst = decoder.decode(at).ok_or(Error::Undecodable(at))?;
                if let Some(operand) = inst.operand.filter(|_| !code.is_relocated(at)) {
                    let target = u32::try_from(i64::from(at) + operand.distance).ok();
                    let target =
                        target.filter(|&target| target < code.size()).ok_or(Error::Escapes(at))?;
                    if target == at + DISPATCH_LEN && code.arch.is_dispatch(code.slice(at..target))
                    {
                        self.open_tables.push(self.data.len());
                        self.data.push(Data { range: target..target, kind: DataKind::Table });
                    } else if inst.flow == Flow::Next && inst.role != Role::Address {
                        self.loaded.insert(target);
                    } else {
                        self.pending.push(target);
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

    /// The code that bounds an index differs between Cranelift's patch releases, so it is not read.
    /// A table ends at the first word that is code or a constant, or that can be no entry.
    fn read_entry(&mut self, code: &Code, table: usize) {
        let range = &mut self.data[table].range;
        let is_free = !self.explained.contains(range.end) && !self.loaded.contains(range.end);
        if let Some(target) = code.table_entry(range.start, range.end).filter(|_| is_free) {
            self.explained.insert(range.end);
            range.end += 4;
            self.pending.push(target);
        } else {
            self.open_tables.pop();
        }
    }

    fn collect_unreached(&mut self, code: &Code, outline: &mut Outline) {
        let mut at = 0;
        while at < code.size() {
            if self.explained.contains(at) {
                at += 4;
                continue;
            }
            let start = at;
            at = self.explained.next_from(start).unwrap_or(code.size());
            let kind = if self.loaded.contains_any(start..at) {
                DataKind::Constants
            } else {
                DataKind::Opaque
            };
            // A far symbol is `ldr +8; b +12; .quad`, which must stay in one piece.
            const BRANCH_OVER_LITERAL: u32 = 0x1400_0003;
            if at == start + 8
                && start >= 8
                && word_at(&code.bytes, start - 4) == Some(BRANCH_OVER_LITERAL)
                && code.is_relocated(start)
            {
                // What follows is a target of that `b`, but no block unless the compiler says so.
                let is_block =
                    code.block_hints.is_empty() || code.block_hints.binary_search(&at).is_ok();
                outline.whole.push(start - 8..at + u32::from(!is_block));
            }
            self.data.push(Data { range: start..at, kind });
        }
        self.data.sort_unstable_by_key(|data| data.range.start);
    }
}
