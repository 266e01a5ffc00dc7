//! The blocks in their final order, with the branches that this order needs.
//!
//! A *piece* is a run of source bytes, or a probe, with at most one branch after it. Most blocks
//! are one piece. A *position* is a piece's index, and the later phases speak only of those.

mod guards;
mod probes;
mod spans;

use crate::arch::{Arch, CaseTest, CounterAt, Form, Guarded, Test};
use crate::cfg::{Block, Cfg, Edge, EdgeKind, Joint, Terminator};
use crate::code::DataKind;
use crate::ids::{BlockId, SourceOffset, refill};
use crate::order::Order;
use crate::policy::Guards;
use crate::profile::Shape;
use crate::weigh::{Trust, Weights};
pub(crate) use spans::{LoopSpan, LoopSpans};

/// A direct branch or jump that is written anew.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Branch {
    pub test: Test,
    /// The position that it goes to.
    pub target: u32,
    /// The size of the source's branch that it stands for; 0 if it was added.
    pub source_len: u8,
    pub is_inverted: bool,
    /// Whether it goes where its block's own branch or jump went, and not where that fell.
    pub is_for_taken_way: bool,
    pub forms: &'static [Form],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub block: BlockId,
    /// The source bytes that are copied. The source's branch, if any, follows them.
    pub start: SourceOffset,
    pub end: SourceOffset,
    /// The counter that it adds to, in place of copying anything.
    pub probe: Option<u32>,
    /// The comparison that it makes, in place of copying anything.
    pub case_test: Option<CaseTest>,
    /// Its size without its branch.
    pub body_len: u32,
    pub branch: Option<Branch>,
    /// `None` for code.
    pub data: Option<DataKind>,
    pub joint: Joint,
    pub falls_through: bool,
    /// Whether anything branches to it or takes its address.
    pub is_target: bool,
    /// Whether the JCC rule keeps it off a boundary.
    pub is_guarded: bool,
    /// How often it runs, takes its branch, and falls through; zero with no weights.
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub runs: f64,
    pub taken: f64,
    pub falls: f64,
}

impl Piece {
    /// Its size with its branch, if any, in a given form.
    #[inline]
    pub fn size(&self, form: u8) -> u32 {
        self.body_len + self.branch.map_or(0, |branch| branch.forms[usize::from(form)].len.into())
    }

    pub fn is_code(&self) -> bool {
        self.data.is_none()
    }

    /// Returns its part before `at`, which falls into the rest.
    fn split_off_before(&mut self, at: SourceOffset, joint: Joint) -> Self {
        let after = self.end - at;
        let traffic = Traffic { taken: 0.0, falls: self.traffic.runs, ..self.traffic };
        let before = Self {
            end: at,
            body_len: self.body_len - after,
            branch: None,
            falls_through: true,
            traffic,
            ..*self
        };
        *self = Self {
            start: at,
            probe: None,
            body_len: after,
            joint,
            is_target: false,
            is_guarded: false,
            ..*self
        };
        before
    }

    /// The end of the source bytes that it stands for.
    #[inline]
    pub fn source_end(&self) -> SourceOffset {
        self.end + self.branch.map_or(0, |branch| branch.source_len.into())
    }
}

/// How a function is counted.
#[derive(Clone, Copy)]
pub(crate) struct Counting<'a> {
    pub shape: &'a Shape,
    pub first_counter: CounterAt,
}

/// Source bytes that are not written, such as a jump to the next piece.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropped {
    pub start: SourceOffset,
    pub end: SourceOffset,
    /// The block that control went on to.
    pub onward: BlockId,
}

#[derive(Debug, Default)]
pub(crate) struct Sequence {
    pub arch: Arch,
    pub pieces: Vec<Piece>,
    /// The position at which control enters each block, or its destination. After the blocks'
    /// come those of probes that a branch goes to.
    pub entries: Vec<u32>,
    /// The CFG's edges, which a report may need after the CFG has gone.
    pub edges: Vec<Edge>,
    pub block_count: usize,
    pub dropped: Vec<Dropped>,
    /// The position of each probe of a table, after its dispatch and first entry. Sorted.
    cases: Vec<((BlockId, u32), u32)>,
    pub is_in_hosts_order: bool,
    pub first_counter: Option<CounterAt>,
    probe_len: u32,
}

/// What a sequence is made from.
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a> {
    pub cfg: &'a Cfg,
    pub order: &'a Order,
    pub weights: &'a Weights,
    pub guards: Guards,
    pub counting: Option<Counting<'a>>,
}

impl Sequence {
    pub fn make(&mut self, parts: Parts) {
        let Parts { cfg, order, .. } = parts;
        self.arch = cfg.source.arch;
        self.block_count = cfg.blocks.len();
        self.is_in_hosts_order = order.is_hosts;
        self.pieces.clear();
        self.dropped.clear();
        self.edges.clone_from(&cfg.edges);
        refill(&mut self.entries, cfg.blocks.len(), 0);
        self.begin_probes(parts);
        for (index, &id) in order.blocks.iter().enumerate() {
            self.entries[id] = self.pieces.len() as u32;
            let mut piece = self.body(parts, id);
            if let Some(counting) = parts.counting
                && self.push_counted(parts, counting, &mut piece)
            {
                continue;
            }
            self.push_terminated(parts, piece, order.blocks.get(index + 1).copied());
            if parts.counting.is_some() {
                self.count_calls_after(parts, id);
            }
        }
        if !order.is_hosts {
            for (id, block) in BlockId::all(cfg.blocks.len()).zip(&cfg.blocks) {
                if order.destinations[id] != id {
                    self.entries[id] = self.entries[order.destinations[id]];
                    self.dropped.push(Dropped { start: block.start, end: block.end, onward: id });
                }
            }
        }
        self.resolve_targets(order);
    }

    /// Whether control can run into a pad before `position`.
    #[inline]
    pub fn is_fallen_into(&self, position: usize) -> bool {
        position > 0 && self.pieces[position - 1].falls_through
    }

    /// The position at which control enters a block.
    #[inline]
    pub fn entry_of(&self, block: BlockId) -> usize {
        self.entries[block] as usize
    }

    #[inline]
    fn body(&self, Parts { cfg, weights, order, .. }: Parts, id: BlockId) -> Piece {
        let block: &Block = &cfg.blocks[id];
        let traffic = match weights.trust {
            Trust::None => Traffic::default(),
            _ => {
                let (taken, falls) = weights.outcomes(cfg, id);
                Traffic { runs: weights.blocks[id], taken, falls }
            }
        };
        let added = cfg.case_test(id);
        Piece {
            block: id,
            start: block.start,
            end: block.body_end,
            probe: None,
            case_test: added.map(|it| it.test),
            body_len: added.map_or(block.body_end - block.start, |it| it.len),
            branch: None,
            data: block.data,
            joint: block.joint,
            falls_through: block.falls_through(),
            is_target: block.is_target && order.is_hosts,
            is_guarded: false,
            traffic,
        }
    }

    /// A branch to `entry`, an index of [`entries`](Self::entries), until targets are resolved.
    #[inline]
    fn branch(
        &self,
        test: Test,
        entry: usize,
        source_len: u32,
        is_inverted: bool,
    ) -> Option<Branch> {
        let branching = &self.arch.target().branching;
        let test = if is_inverted { branching.invert(test) } else { test };
        let target = entry as u32;
        let source_len = source_len as u8;
        let forms = (branching.forms)(test);
        Some(Branch {
            test,
            target,
            source_len,
            is_inverted,
            is_for_taken_way: !is_inverted,
            forms,
        })
    }

    /// Adds a block's piece, with whatever branches take it to its successors when `next` follows.
    #[inline]
    fn push_terminated(&mut self, parts: Parts, mut piece: Piece, next: Option<BlockId>) {
        let Parts { cfg, order, .. } = parts;
        let id = piece.block;
        let Traffic { taken: took, falls, .. } = piece.traffic;
        let len = cfg.blocks[id].end - piece.end;
        let is_next = |to: BlockId| Some(order.destinations[to]) == next;
        let is_free = !order.is_hosts && !cfg.is_pinned(id);
        let onward = match cfg.blocks[id].terminator {
            Terminator::Falls(to) => Some((to, false)),
            Terminator::Jumps(to) if is_free && is_next(to) => {
                self.dropped.push(Dropped { start: piece.end, end: piece.end + len, onward: to });
                piece.falls_through = true;
                piece.traffic = Traffic { taken: 0.0, falls: took, ..piece.traffic };
                None
            }
            Terminator::Jumps(to) => {
                piece.branch = self.branch(Test::ALWAYS, to.index(), len, false);
                None
            }
            Terminator::Branches { test, taken, otherwise } => {
                // If neither is next, the branch takes the commoner and a jump the rarer.
                let inverts = is_free && !is_next(otherwise) && (is_next(taken) || falls > took);
                let (target, onward) =
                    if inverts { (otherwise, taken) } else { (taken, otherwise) };
                if inverts {
                    piece.traffic = Traffic { taken: falls, falls: took, ..piece.traffic };
                }
                piece.branch = self.branch(test, target.index(), len, inverts);
                Some((onward, inverts))
            }
            Terminator::Dispatches | Terminator::Ends | Terminator::Traps => None,
        };
        self.push(parts, piece);
        if let Some(way) = onward.filter(|&(to, _)| !order.is_hosts && !is_next(to)) {
            self.push_jump(parts, &piece, way, None);
        }
    }

    /// Adds a jump that `after` falls into, with a probe before it if there is a `counter`.
    fn push_jump(
        &mut self,
        parts: Parts,
        after: &Piece,
        (to, is_for_taken_way): (BlockId, bool),
        counter: Option<u32>,
    ) {
        let runs = after.traffic.falls;
        let jump = Piece {
            branch: self
                .branch(Test::ALWAYS, to.index(), 0, false)
                .map(|it| Branch { is_for_taken_way, ..it }),
            falls_through: false,
            traffic: Traffic { runs, taken: runs, falls: 0.0 },
            ..self.added(after.block, after.source_end(), counter)
        };
        self.push(parts, jump);
    }

    /// A piece that the source does not have: a probe, or with no counter nothing yet.
    fn added(&self, block: BlockId, at: SourceOffset, probe: Option<u32>) -> Piece {
        Piece {
            block,
            start: at,
            end: at,
            probe,
            case_test: None,
            body_len: if probe.is_some() { self.probe_len } else { 0 },
            branch: None,
            data: None,
            joint: Joint::Inner,
            falls_through: true,
            is_target: false,
            is_guarded: false,
            traffic: Traffic::default(),
        }
    }

    #[inline]
    fn push(&mut self, Parts { cfg, guards, .. }: Parts, piece: Piece) {
        if guards.is_empty() || !piece.is_code() {
            self.pieces.push(piece);
        } else if piece.case_test.is_some() {
            self.pieces.push(Piece { is_guarded: guards.has(Guarded::Jcc), ..piece });
        } else {
            guards::cut(cfg, guards, piece, &mut self.pieces);
        }
    }

    fn resolve_targets(&mut self, order: &Order) {
        for position in 0..self.pieces.len() {
            if let Some(branch) = &mut self.pieces[position].branch {
                branch.target = self.entries[branch.target as usize];
                let target = branch.target as usize;
                let target = &mut self.pieces[target];
                target.is_target = true;
                // The `jmp` after a `jcc` starts a block once a branch goes to it.
                if target.joint == Joint::Inner && target.probe.is_none() {
                    target.joint = Joint::Leader;
                }
            }
        }
        let indirect =
            self.edges.iter().filter(|edge| matches!(edge.kind, EdgeKind::Case | EdgeKind::Hidden));
        if !order.is_hosts {
            for edge in indirect {
                self.pieces[self.entries[edge.to] as usize].is_target = true;
            }
        }
    }
}
