//! Puts tests of a jump table's cases into a CFG.
//!
//! Each test becomes a block of its own, just before the instructions that read the table. So the bounds
//! check, and its guard against speculation, still come first.

use super::{Block, Cfg, Edge, EdgeKind, Joint, Terminator};
use crate::arch::{CaseTest, Test};
use crate::ids::{BlockId, SourceOffset};

/// A block that was added to test a table's cases. It has no source bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AddedTest {
    /// The source offset that it stands before.
    pub at: SourceOffset,
    pub block: BlockId,
    pub test: CaseTest,
    /// The size of its comparison.
    pub len: u32,
}

/// A comparison of `len` bytes, and the branch to its case.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CaseBranch {
    pub case: CaseTest,
    pub test: Test,
    pub len: u32,
    pub target: BlockId,
}

#[derive(Clone, Debug)]
pub(crate) struct TestedTable {
    pub dispatch: BlockId,
    /// Where the instructions that read the table start.
    pub at: SourceOffset,
    /// In the order of testing.
    pub branches: Vec<CaseBranch>,
    /// Where control goes if every test misses, in place of the table, which is then dropped.
    pub default: Option<BlockId>,
}

impl TestedTable {
    /// The first test, or the default of a table that needs none. `ids` are those of the function with its tests.
    fn first_step(&self, ids: &[BlockId]) -> BlockId {
        match self.default {
            Some(default) if self.branches.is_empty() => ids[default.index()],
            _ => ids[self.dispatch.index()].next(),
        }
    }
}

impl Cfg {
    /// Makes this `old` with the tests of `tables`, which are in the order of their dispatches.
    pub(crate) fn copy_with_tests(&mut self, old: &Self, tables: &[TestedTable]) {
        let with_tables = |blocks: usize| {
            let mut later = tables.iter().peekable();
            BlockId::all(blocks).map(move |id| (id, later.next_if(|table| table.dispatch == id)))
        };
        // The new id of each block's first part.
        let mut ids = Vec::with_capacity(old.blocks.len() + 1);
        let mut next = 0;
        for (_, table) in with_tables(old.blocks.len() + 1) {
            ids.push(BlockId(next));
            next += table.map_or(1, |table| table.branches.len() as u32 + 2);
        }
        self.clone_from(old);
        self.blocks.clear();
        self.edges.clear();
        let mut stand_in = None;
        for (id, table) in with_tables(old.blocks.len()) {
            let mut block = old.blocks[id];
            block.terminator = block.terminator.renumbered(&ids);
            if let Some(table) = table {
                block = self.push_tests(block, table, &ids);
                stand_in = table.default.map(|_| table.first_step(&ids));
            }
            match stand_in {
                // Ordering drops a block that only jumps, and maps its offsets to where it leads.
                Some(first_test) => {
                    let terminator = Terminator::Jumps(first_test);
                    let body_end = block.start;
                    let joint = Joint::Leader;
                    self.push(Block { body_end, data: None, terminator, joint, ..block }, []);
                    if table.is_none() {
                        stand_in = None;
                    }
                }
                None => {
                    let edges = &old.edges[old.edges_of(id)];
                    self.push(block, edges.iter().map(|&Edge { to, kind, .. }| (ids[to], kind)));
                }
            }
        }
        let is_dropped = |at: SourceOffset| {
            let found = tables.binary_search_by_key(&at, |table| table.at);
            found.is_ok_and(|index| tables[index].default.is_some())
        };
        self.fixups.retain(|fixup| !is_dropped(fixup.at));
        self.starts.index();
    }

    /// Adds the part of `block` before the dispatch, and then the tests. Returns the rest.
    fn push_tests(&mut self, block: Block, table: &TestedTable, ids: &[BlockId]) -> Block {
        let at = table.at;
        let first_test = table.first_step(ids);
        let head =
            Block { body_end: at, end: at, terminator: Terminator::Falls(first_test), ..block };
        self.push(head, [(first_test, EdgeKind::Falls)]);
        let mut rest = Block { start: at, is_target: false, joint: Joint::Inner, ..block };
        for (done, &CaseBranch { case, test, len, target }) in (1..).zip(&table.branches) {
            let own = BlockId(self.blocks.len() as u32);
            let taken = ids[target.index()];
            let default = if done == table.branches.len() { table.default } else { None };
            let otherwise = default.map_or(own.next(), |default| ids[default.index()]);
            let terminator = Terminator::Branches { test, taken, otherwise };
            self.case_tests.push(AddedTest { at, block: own, test: case, len });
            self.push(
                Block { body_end: at, end: at, terminator, ..rest },
                [(otherwise, EdgeKind::Falls), (taken, EdgeKind::Taken)],
            );
            rest.joint = Joint::Leader;
        }
        self.starts.insert(at.0);
        rest
    }

    /// Adds a block after the last, with its successors.
    fn push(&mut self, block: Block, successors: impl IntoIterator<Item = (BlockId, EdgeKind)>) {
        let from = BlockId(self.blocks.len() as u32);
        self.blocks.push(Block { first_edge: self.edges.len() as u32, ..block });
        self.edges.extend(successors.into_iter().map(|(to, kind)| Edge { from, to, kind }));
    }
}
