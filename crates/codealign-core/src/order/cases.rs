//! Chooses the cases of jump tables that get a compare and a direct branch.
//!
//! A direct branch is cheaper than a load and an indirect jump, and ordering can make it fall through. So with
//! a profile, a table's commonest cases are tested ahead of it. And with or without one, a table that a few tests
//! can stand for is replaced by them, as a native compiler would never have made it.

use crate::arch::{CaseTest, Dispatch, MOST_HOT_CASES, MOST_REPLACING_TESTS};
use crate::cfg::{CaseBranch, Cfg, EdgeKind, TestedTable};
use crate::edit_map::EditMap;
use crate::ids::{BlockId, SourceOffset};
use crate::offsets::Side;
use crate::weigh::{Trust, Weights};

/// A case is hot if it has this share of the dispatches that get as far as its test.
const SHARE_OF_REST: f64 = 0.3;
/// It must also have this share of them all.
const SHARE_OF_ALL: f64 = 0.05;
/// A guess at the size of a test's branch, which may turn out short or long.
const BRANCH_LEN: u32 = 4;

/// Neighbouring entries with one target, which can share a test.
#[derive(Clone, Copy, Debug)]
struct Run {
    first: u32,
    last: u32,
    target: BlockId,
    count: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Cases {
    /// In the order of their dispatches.
    tables: Vec<TestedTable>,
    /// The function with its tests.
    pub cfg: Cfg,
    runs: Vec<Run>,
    bytes: Vec<u8>,
}

impl Cases {
    /// Chooses the tests, by `weights` if those are a profile's. Returns whether there are any, and if so
    /// makes [`cfg`](Self::cfg).
    pub fn choose(&mut self, cfg: &Cfg, weights: &Weights) -> bool {
        self.tables.clear();
        if !cfg.source.allows_case_tests {
            return false;
        }
        for dispatch in cfg.dispatches() {
            let table = self.choose_for(cfg, dispatch, weights);
            self.tables.extend(table.filter(|it| !it.branches.is_empty() || it.default.is_some()));
        }
        if !self.tables.is_empty() {
            self.cfg.copy_with_tests(cfg, &self.tables);
        }
        !self.tables.is_empty()
    }

    /// Makes [`cfg`](Self::cfg) the `edited` function, with the same tests.
    pub fn follow_edits(&mut self, edited: &Cfg, map: &EditMap) {
        for table in &mut self.tables {
            table.at = SourceOffset(map.map(table.at.0, Side::Start));
        }
        self.cfg.copy_with_tests(edited, &self.tables);
    }

    fn choose_for(
        &mut self,
        cfg: &Cfg,
        dispatch: BlockId,
        weights: &Weights,
    ) -> Option<TestedTable> {
        let (at, registers) = find_sequence(cfg, dispatch)?;
        let is_counted = weights.trust == Trust::WithinProgram;
        self.find_runs(cfg, dispatch, if is_counted { weights.entries_of(dispatch) } else { &[] });
        let Self { runs, bytes, .. } = self;
        if runs.iter().any(|run| cfg.is_glued(run.target)) {
            return None;
        }
        let write_test = cfg.source.arch.target().dispatching.as_ref()?.write_test;
        let mut branch = |&Run { first, last, target, .. }: &Run, is_hot: bool| {
            let case = CaseTest { dispatch: registers, first, last, is_hot };
            bytes.clear();
            let test = write_test(bytes, case)?;
            Some(CaseBranch { case, test, len: bytes.len() as u32, target })
        };
        let is_hot = is_counted && weights.blocks[dispatch] >= weights.unit;
        let (hot, others) = runs.split_at(if is_hot { count_hot_cases(runs) } else { 0 });
        let mut branches = hot.iter().map(|run| branch(run, true)).collect::<Option<Vec<_>>>()?;

        let may_run =
            !weights.is_dormant && (!is_counted || others.iter().any(|run| run.count > 0.0));
        let mut replace = || {
            let default = choose_default(cfg, others)?;
            if !can_drop(cfg, dispatch, at) {
                return None;
            }
            let tested = others.iter().filter(|run| run.target != default);
            let more = tested.map(|run| branch(run, false)).collect::<Option<Vec<_>>>()?;
            let size: u32 = more.iter().map(|it| it.len + BRANCH_LEN).sum();
            (may_run || size <= cfg.blocks[dispatch.next()].end - at).then_some((more, default))
        };
        let (more, default) = replace().unzip();
        branches.extend(more.into_iter().flatten());
        Some(TestedTable { dispatch, at, branches, default })
    }

    /// Finds the runs of a table: the commonest first, and those that trap last.
    fn find_runs(&mut self, cfg: &Cfg, dispatch: BlockId, counts: &[f64]) {
        self.runs.clear();
        for (entry, target) in (0..).zip(cfg.cases_of(dispatch)) {
            let count = counts.get(entry as usize).copied().unwrap_or(0.0);
            match self.runs.last_mut().filter(|run| run.target == target) {
                Some(run) => (run.last, run.count) = (entry, run.count + count),
                None => self.runs.push(Run { first: entry, last: entry, target, count }),
            }
        }
        let traps = |run: &Run| cfg.must_trap(run.target);
        self.runs.sort_by(|a, b| b.count.total_cmp(&a.count).then_with(|| traps(a).cmp(&traps(b))));
    }

    /// If `weights` are a profile's, for the host's blocks in `old`, makes them those of the function with its tests.
    pub fn divide_weights(&self, old: &Cfg, weights: &mut Weights) {
        if weights.trust != Trust::WithinProgram {
            return;
        }
        let mut blocks = Vec::new();
        let mut edges = Vec::new();
        let mut tables = self.tables.iter().peekable();
        let mut is_dropped_table = false;
        for id in BlockId::all(old.blocks.len()) {
            let mut rest = weights.blocks[id];
            let table = tables.next_if(|table| table.dispatch == id);
            if let Some(table) = table {
                blocks.push(rest);
                edges.push(rest);
                for &CaseBranch { case, target, .. } in &table.branches {
                    let entries =
                        weights.entries_of(id).get(case.first as usize..=case.last as usize);
                    let hits = entries.unwrap_or_default().iter().sum::<f64>().round();
                    let edge = old.edge(id, target, EdgeKind::Case);
                    let through_table =
                        &mut weights.edges[edge.expect("a table's entry is an edge")];
                    *through_table = (*through_table - hits).max(0.0).round();
                    blocks.push(rest);
                    rest = (rest - hits).max(0.0).round();
                    edges.extend([rest, hits]);
                }
            }
            let is_dropped = is_dropped_table || table.is_some_and(|table| table.default.is_some());
            blocks.push(if is_dropped { 0.0 } else { rest });
            if !is_dropped {
                edges.extend_from_slice(&weights.edges[old.edges_of(id)]);
            }
            is_dropped_table = is_dropped && table.is_some();
        }
        weights.blocks = blocks;
        weights.edges = edges;
        weights.tables.clear();
        weights.finish_counts();
    }
}

/// Where the instructions that read the table start, and their registers, if tests may stand before them.
fn find_sequence(cfg: &Cfg, dispatch: BlockId) -> Option<(SourceOffset, Dispatch)> {
    let block = &cfg.blocks[dispatch];
    let fixups = &cfg.fixups[..cfg.fixups.partition_point(|fixup| fixup.at < block.end)];
    let at = fixups.last().map(|address| address.at).filter(|&at| at > block.start)?;
    let read = cfg.source.arch.target().dispatching.as_ref()?.read;
    let is_open = !cfg.glued.contains_any(at.0..block.end.0) && Some(at.0) > cfg.source.probes_from;
    if is_open { Some((at, read(cfg.source.slice(at.0..block.end.0))?)) } else { None }
}

/// How many of `runs`, from the first, are hot. One is always left, for the table or for a default.
fn count_hot_cases(runs: &[Run]) -> usize {
    let all: f64 = runs.iter().map(|run| run.count).sum();
    let mut rest = all;
    let is_hot = |run: &&Run| {
        let is_hot = run.count > 0.0 && run.count >= (rest * SHARE_OF_REST).max(all * SHARE_OF_ALL);
        rest -= run.count;
        is_hot
    };
    runs.iter().take(MOST_HOT_CASES.min(runs.len().saturating_sub(1))).take_while(is_hot).count()
}

/// The target to leave untested, if few enough tests are then needed for the others of `runs`.
fn choose_default(cfg: &Cfg, runs: &[Run]) -> Option<BlockId> {
    // Two runs of one target have another between them, unless that is a hot case.
    let runs =
        Some(runs).filter(|runs| runs.len() <= 2 * MOST_REPLACING_TESTS + MOST_HOT_CASES + 1)?;
    let share = |target: BlockId| runs.iter().filter(|run| run.target == target).count();
    let default =
        runs.iter().map(|run| run.target).max_by_key(|&it| (share(it), !cfg.must_trap(it)))?;
    (runs.len() - share(default) <= MOST_REPLACING_TESTS).then_some(default)
}

/// Whether nothing else depends on the dispatch at `at`, or on its table.
fn can_drop(cfg: &Cfg, dispatch: BlockId, at: SourceOffset) -> bool {
    let table = dispatch.next();
    let source = &cfg.source;
    let inside = at.0..cfg.blocks[table].end.0;
    let next_relocation =
        source.relocations.get(source.relocations.partition_point(|&it| it < inside.start));
    !cfg.is_glued(table.next())
        && !cfg.glued.contains_any(inside.clone())
        && !next_relocation.is_some_and(|it| inside.contains(it))
        && cfg.edges[cfg.edges_of(dispatch)].iter().all(|edge| edge.kind == EdgeKind::Case)
}
