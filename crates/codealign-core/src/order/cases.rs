//! Tests a jump table's commonest cases ahead of the table.
//!
//! A direct branch is cheaper than a load and an indirect jump, and ordering can make it fall
//! through. Each test becomes a block of its own, just before the instructions that read the table.
//! So the bounds check, and its guard against speculation, still come first, and the table stays
//! whole for the other cases.

use crate::cfg::{Block, Cfg, Edge, EdgeKind, Joint, Terminator};
use crate::ids::{BlockId, SourceOffset};
use crate::target::{CaseTest, MOST_CASE_TESTS, Test};
use crate::weigh::Weights;

/// A case is tested if it has this share of the dispatches that get as far as its test.
const SHARE_OF_REST: f64 = 0.3;
/// It must also have this share of them all.
const SHARE_OF_ALL: f64 = 0.05;

#[derive(Clone, Copy, Debug)]
struct HotCase {
    dispatch: BlockId,
    /// Where the instructions that read the table start.
    at: SourceOffset,
    test: CaseTest,
    branch: Test,
    len: u32,
    target: BlockId,
}

#[derive(Debug, Default)]
pub(crate) struct HotCases {
    /// By dispatch, and then in the order of testing.
    cases: Vec<HotCase>,
    /// The function with its tests.
    pub cfg: Cfg,
    /// The new id of each block's first part.
    ids: Vec<BlockId>,
}

impl HotCases {
    /// Chooses the cases to test. Returns whether there are any, and if so makes [`cfg`](Self::cfg).
    pub fn choose(&mut self, cfg: &Cfg, weights: &Weights) -> bool {
        self.cases.clear();
        for &(dispatch, _) in weights.tables.iter().filter(|_| cfg.source.allows_case_tests) {
            if weights.blocks[dispatch] >= weights.unit {
                self.choose_for(cfg, dispatch, weights.entries_of(dispatch));
            }
        }
        if !self.cases.is_empty() {
            self.insert_tests(cfg);
        }
        !self.cases.is_empty()
    }

    fn choose_for(&mut self, cfg: &Cfg, dispatch: BlockId, counts: &[f64]) -> Option<()> {
        let (block, testing) =
            (&cfg.blocks[dispatch], cfg.source.arch.target().dispatching.as_ref()?);
        let fixups = &cfg.fixups[..cfg.fixups.partition_point(|fixup| fixup.at < block.end)];
        let at = fixups.last().map(|address| address.at).filter(|&at| at > block.start)?;
        let registers = (testing.read)(cfg.source.slice(at.0..block.end.0))?;
        if cfg.glued.contains_any(at.0..block.end.0) || Some(at.0) <= cfg.source.probes_from {
            return None;
        }
        // Neighbouring entries with one target can share a test.
        let mut runs: Vec<(f64, CaseTest, BlockId)> = Vec::new();
        for ((entry, target), &count) in (0..).zip(cfg.cases_of(dispatch)).zip(counts) {
            match runs.last_mut().filter(|run| run.2 == target) {
                Some((sum, test, _)) => (*sum, test.last) = (*sum + count, entry),
                None => runs.push((
                    count,
                    CaseTest { dispatch: registers, first: entry, last: entry },
                    target,
                )),
            }
        }
        runs.sort_by(|a, b| b.0.total_cmp(&a.0));
        let all: f64 = counts.iter().sum();
        let (mut rest, mut bytes) = (all, Vec::new());

        for (count, test, target) in runs.into_iter().take(MOST_CASE_TESTS) {
            if count < rest * SHARE_OF_REST || count < all * SHARE_OF_ALL || cfg.is_glued(target) {
                break;
            }
            bytes.clear();
            let branch = (testing.write_test)(&mut bytes, test)?;
            self.cases.push(HotCase {
                dispatch,
                at,
                test,
                branch,
                len: bytes.len() as u32,
                target,
            });
            rest -= count;
        }
        Some(())
    }

    /// Each block of the host's, with its tests.
    fn by_block(&self, blocks: usize) -> impl Iterator<Item = (BlockId, &[HotCase])> {
        let mut groups = self.cases.chunk_by(|a, b| a.dispatch == b.dispatch).peekable();
        BlockId::all(blocks)
            .map(move |id| (id, groups.next_if(|it| it[0].dispatch == id).unwrap_or_default()))
    }

    /// Cuts each dispatching block in two, and puts the tests between.
    fn insert_tests(&mut self, old: &Cfg) {
        let (mut ids, mut next) = (std::mem::take(&mut self.ids), 0);
        ids.clear();
        for (_, cases) in self.by_block(old.blocks.len() + 1) {
            ids.push(BlockId(next));
            next += if cases.is_empty() { 1 } else { cases.len() as u32 + 2 };
        }
        let mut cfg = std::mem::take(&mut self.cfg);
        cfg.clone_from(old);
        cfg.blocks.clear();
        cfg.edges.clear();
        for (id, cases) in self.by_block(old.blocks.len()) {
            let mut block =
                Block { terminator: old.blocks[id].terminator.renumbered(&ids), ..old.blocks[id] };
            if let Some(&HotCase { at, .. }) = cases.first() {
                let head = ids[id];
                cfg.push(
                    Block {
                        body_end: at,
                        end: at,
                        terminator: Terminator::Falls(head.next()),
                        ..block
                    },
                    [(head.next(), EdgeKind::Falls)],
                );
                block = Block { start: at, is_target: false, joint: Joint::Inner, ..block };
                for case in cases {
                    let (taken, otherwise) =
                        (ids[case.target], BlockId(cfg.blocks.len() as u32 + 1));
                    let terminator = Terminator::Branches { test: case.branch, taken, otherwise };
                    cfg.case_tests.push((
                        at,
                        BlockId(cfg.blocks.len() as u32),
                        case.test,
                        case.len,
                    ));
                    cfg.push(
                        Block { body_end: at, end: at, terminator, ..block },
                        [(otherwise, EdgeKind::Falls), (taken, EdgeKind::Taken)],
                    );
                    block.joint = Joint::Leader;
                }
                cfg.starts.insert(at.0);
            }
            cfg.push(
                block,
                old.edges[old.edges_of(id)].iter().map(|&Edge { to, kind, .. }| (ids[to], kind)),
            );
        }
        cfg.starts.index();
        (self.cfg, self.ids) = (cfg, ids);
    }

    /// Makes `weights`, which are of the host's blocks in `old`, those of the function with its tests.
    pub fn divide_weights(&self, old: &Cfg, weights: &mut Weights) {
        let (mut blocks, mut edges) = (Vec::new(), Vec::new());
        for (id, cases) in self.by_block(old.blocks.len()) {
            let mut rest = weights.blocks[id];
            if !cases.is_empty() {
                blocks.push(rest);
                edges.push(rest);
            }
            for &HotCase { test, target, .. } in cases {
                let entries = weights.entries_of(id).get(test.first as usize..=test.last as usize);
                let hits: f64 = entries.unwrap_or_default().iter().sum();
                let case =
                    old.edge(id, target, EdgeKind::Case).expect("a table's entry is an edge");
                weights.edges[case] = (weights.edges[case] - hits).max(0.0).round();
                blocks.push(rest);
                rest = (rest - hits).max(0.0).round();
                edges.extend([rest, hits.round()]);
            }
            blocks.push(rest);
            edges.extend_from_slice(&weights.edges[old.edges_of(id)]);
        }
        (weights.blocks, weights.edges) = (blocks, edges);
        weights.tables.clear();
        weights.finish_counts();
    }
}
