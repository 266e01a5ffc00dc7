//! The machine CFG: the core's one input.
//!
//! A front end decodes its own kind of code into an [`Outline`], tells it what only that front
//! end can know, and has it cut into blocks. No phase after that asks where the code came from.

mod case_tests;
mod cut;
mod outline;

use crate::arch::classify::{Class, Comparand};
use crate::arch::{Decoder, Field, Flow, Test};
use crate::code::{Code, Data, DataKind};
use crate::error::Error;
use crate::ids::{BlockId, SourceOffset};
use crate::offset_set::OffsetSet;
pub(crate) use case_tests::{AddedTest, CaseBranch, TestedTable};
pub use outline::{Exit, Outline, Site};
use std::ops::Range;

/// How a block is joined to the one before it in the host's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Joint {
    /// A block in the compiler's sense starts here.
    Leader,
    /// The compiler's block goes on, as with the `jmp` after a `jcc`. Alignment flags pass
    /// this place over, though a pad here would be harmless.
    Inner,
    /// Nothing may be put here.
    Glued,
}

/// How control leaves a block. A block past the last stands for the function's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terminator {
    /// With no instruction, into the next block in the host's order.
    Falls(BlockId),
    /// By a jump.
    Jumps(BlockId),
    /// By a conditional branch.
    Branches {
        /// When it is taken.
        test: Test,
        /// Where to.
        taken: BlockId,
        /// Where it goes if not. In the host's code that is the next block.
        otherwise: BlockId,
    },
    /// By an indirect jump, along the block's edges.
    Dispatches,
    /// By a return or a tail call. Data has this too.
    Ends,
    /// By a trap.
    Traps,
}

impl Terminator {
    /// The same, with each block given its entry in `ids`.
    pub(crate) fn renumbered(self, ids: &[BlockId]) -> Self {
        match self {
            Self::Falls(to) => Self::Falls(ids[to.index()]),
            Self::Jumps(to) => Self::Jumps(ids[to.index()]),
            Self::Branches { test, taken, otherwise } => Self::Branches {
                test,
                taken: ids[taken.index()],
                otherwise: ids[otherwise.index()],
            },
            other => other,
        }
    }
}

/// A run of source bytes that moves as one.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Its first byte.
    pub start: SourceOffset,
    /// The end of the bytes that are copied. A direct branch or jump may follow.
    pub body_end: SourceOffset,
    /// Its end.
    pub end: SourceOffset,
    /// What it holds; `None` for code.
    pub data: Option<DataKind>,
    /// How control leaves it.
    pub terminator: Terminator,
    pub(crate) joint: Joint,
    /// Whether anything branches to it or takes its address.
    pub(crate) is_target: bool,
    /// The index of its first edge.
    pub(crate) first_edge: u32,
}

impl Block {
    /// Whether it is code.
    pub fn is_code(&self) -> bool {
        self.data.is_none()
    }

    /// Its code, but for its last branch or jump.
    #[inline]
    pub(crate) fn body(&self) -> Range<u32> {
        self.start.0..if self.is_code() { self.body_end.0 } else { self.start.0 }
    }

    /// Whether control can run off its end.
    #[inline]
    pub fn falls_through(&self) -> bool {
        matches!(self.terminator, Terminator::Falls(_) | Terminator::Branches { .. })
    }

    /// Where it goes, if it does nothing but jump.
    #[inline]
    pub(crate) fn only_jumps(&self) -> Option<BlockId> {
        match self.terminator {
            Terminator::Jumps(to) if self.start == self.body_end => Some(to),
            _ => None,
        }
    }
}

/// How control takes an edge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EdgeKind {
    Falls,
    /// By the terminator's branch or jump.
    Taken,
    /// By an indirect jump.
    Case,
    /// Some other way: to a handler, through an address, or by a branch that keeps its bytes.
    Hidden,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: BlockId,
    pub to: BlockId,
    pub kind: EdgeKind,
}

/// An instruction in a block's body that names a place in its own function.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fixup {
    pub at: SourceOffset,
    pub len: u8,
    pub field: Field,
    pub target: SourceOffset,
}

/// A function as machine blocks.
#[derive(Clone, Debug, Default)]
pub struct Cfg {
    /// The function as its host stated it. Its requests, weights and cold ranges may still change.
    pub source: Code,
    /// Source bytes between two blocks are padding, and are dropped.
    pub(crate) blocks: Vec<Block>,
    /// Sorted by origin. The retry edge of a sequence that stays whole is left out, since that is
    /// no loop to align.
    pub(crate) edges: Vec<Edge>,
    pub(crate) fixups: Vec<Fixup>,
    /// Everything that is not code.
    pub(crate) data: Vec<Data>,
    /// Where blocks start, so that a block's id is its start's rank.
    pub(crate) starts: OffsetSet,
    /// Where instructions start.
    pub(crate) instructions: OffsetSet,
    /// In the order of their blocks.
    pub(crate) case_tests: Vec<AddedTest>,
    /// The places strictly inside a sequence that must stay whole.
    pub(crate) glued: OffsetSet,
}

impl Cfg {
    /// The CFG of code whose host has stated all its data and indirect jumps.
    pub fn of(source: Code) -> Result<Self, Error> {
        let mut cfg = Self { source, ..Self::default() };
        let mut outline = Outline::default();
        let code = &cfg.source;
        outline.begin(code)?;
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        outline.sweep(code, &code.data, |outline, run| {
            let (end, last) = outline.decode(code, &mut decoder, run)?;
            let is_unexplained = |site: &Site| {
                site.flow == Flow::IndirectJump && code.exits.binary_search(&end).is_err()
            };
            last.filter(is_unexplained).map_or(Ok(end), |jump| Err(Error::ComputedJump(jump.start)))
        })?;
        outline.cut(&mut cfg)?;
        Ok(cfg)
    }

    /// Its blocks, in the host's order.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Whether it is one block, which does not lead back to itself.
    #[doc(hidden)]
    pub fn is_straight_line(&self) -> bool {
        self.blocks.len() == 1 && self.edges.is_empty()
    }

    /// The block that holds a source offset, or the last before it.
    #[inline]
    pub(crate) fn block_at(&self, offset: SourceOffset) -> BlockId {
        let added = self.case_tests.partition_point(|it| it.at <= offset);
        BlockId((self.starts.rank(offset.0) + added) as u32)
    }

    /// The test that a block is, if it is one that was added.
    #[inline]
    pub(crate) fn case_test(&self, block: BlockId) -> Option<AddedTest> {
        let found = self.case_tests.binary_search_by_key(&block, |it| it.block).ok()?;
        Some(self.case_tests[found])
    }

    /// Calls `visit` with the offset of each instruction that starts in `run`, and the class of it.
    #[inline]
    pub(crate) fn classify_each(&self, run: Range<u32>, visit: impl FnMut(u32, Class)) {
        self.source.arch.classify_each(&self.source.bytes, self.instructions.within(run), visit)
    }

    /// What the comparison at `at` compares with.
    pub(crate) fn comparand(&self, at: u32) -> Option<Comparand> {
        let end = self.instructions.next_from(at + 1).unwrap_or(self.source.size());
        Some((self.source.arch.target().classifier.as_ref()?.comparand)(self.source.slice(at..end)))
    }

    /// Where control goes from `block`, past a few that only jump.
    #[doc(hidden)]
    #[inline]
    pub fn past_jumps(&self, block: BlockId) -> BlockId {
        let hops =
            std::iter::successors(Some(block), |to| self.blocks.get(to.index())?.only_jumps());
        hops.take(4).last().unwrap_or(block)
    }

    /// The blocks that the host has marked as seldom run.
    pub(crate) fn marked_cold(&self) -> impl Iterator<Item = BlockId> {
        let first_from = |at: u32| self.blocks.partition_point(|block| block.start.0 < at) as u32;
        self.source
            .cold
            .iter()
            .flat_map(move |range| {
                first_from(range.start + 1).saturating_sub(1)..first_from(range.end)
            })
            .map(BlockId)
    }

    /// The index of an edge, if there is such a one.
    pub(crate) fn edge(&self, from: BlockId, to: BlockId, kind: EdgeKind) -> Option<usize> {
        let all = self.edges_of(from);
        let own = &self.edges[all.clone()];
        // Cases are sorted, and come after any other edge.
        let first = if kind == EdgeKind::Case {
            own.partition_point(|it| it.kind != kind || it.to < to)
        } else {
            0
        };
        let found =
            own[first..].iter().take(2).position(|edge| (edge.to, edge.kind) == (to, kind))?;
        Some(all.start + first + found)
    }

    /// The indices of a block's edges.
    #[inline]
    pub(crate) fn edges_of(&self, block: BlockId) -> Range<usize> {
        let end = self
            .blocks
            .get(block.next().index())
            .map_or(self.edges.len(), |it| it.first_edge as usize);
        self.blocks[block].first_edge as usize..end
    }

    /// Whether there is such a block, and it must follow the one before it at once.
    #[inline]
    pub(crate) fn is_glued(&self, block: BlockId) -> bool {
        self.blocks.get(block.index()).is_some_and(|block| block.joint == Joint::Glued)
    }

    /// Whether a block's terminator is part of a sequence that must stay whole.
    #[inline]
    pub(crate) fn is_pinned(&self, block: BlockId) -> bool {
        let Block { body_end, end, .. } = self.blocks[block];
        body_end < end && self.glued.contains(body_end.0 + 1)
    }

    /// Whether a block is one instruction that traps.
    #[inline]
    pub(crate) fn is_trap_stub(&self, block: BlockId) -> bool {
        let block = &self.blocks[block];
        block.terminator == Terminator::Traps
            && block.end - block.start == self.source.arch.trap_len()
    }

    /// Whether a block ends in a trap, or only jumps to one that does.
    pub(crate) fn must_trap(&self, block: BlockId) -> bool {
        let target = self.blocks.get(self.past_jumps(block).index());
        target.is_some_and(|target| target.terminator == Terminator::Traps)
    }

    /// Whether control can run off the function's end, or into data.
    pub(crate) fn runs_off(&self) -> bool {
        let is_code = |index: usize| self.blocks.get(index).is_some_and(Block::is_code);
        self.blocks
            .iter()
            .enumerate()
            .any(|(index, block)| block.falls_through() && !is_code(index + 1))
    }

    /// The blocks that a table follows, in order.
    pub(crate) fn dispatches(&self) -> impl Iterator<Item = BlockId> {
        let tables = self.data.iter().filter(|data| data.kind == DataKind::Table);
        tables.map(|table| self.block_at(SourceOffset(table.range.start - 1)))
    }

    /// The targets of the table that follows a block, entry by entry.
    pub(crate) fn cases_of(&self, block: BlockId) -> impl Iterator<Item = BlockId> {
        let table =
            self.blocks.get(block.next().index()).filter(|it| it.data == Some(DataKind::Table));
        table.into_iter().flat_map(move |&Block { start, end, .. }| {
            let entries = (start.0..end.0)
                .step_by(4)
                .filter_map(move |at| self.source.table_entry(start.0, at));
            entries.map(|target| self.block_at(SourceOffset(target)))
        })
    }
}
