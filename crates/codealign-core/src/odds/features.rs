//! What the model is told of a branch: a few facts about it, and about each of its two ways.
//!
//! A *way* is the code from one of the branch's successors up to the next decision or join.

use super::work::{Comparison, Lane, Summary, Work};
use crate::arch::Test;
use crate::arch::classify::{Action, Comparand, NO_REGISTER};
use crate::cfg::{Cfg, Terminator};
use crate::ids::{BlockId, refill};
use crate::loops::Loops;

/// A fact, and the names of its values.
#[derive(Clone, Copy, Debug)]
pub struct Feature {
    /// What the model's table calls it.
    pub name: &'static str,
    /// Its values.
    pub values: &'static [&'static str],
    /// Whether they rise, so that a rule takes a run of them.
    pub is_ordered: bool,
}

const fn kinds(name: &'static str, values: &'static [&'static str]) -> Feature {
    Feature { name, values, is_ordered: false }
}

const fn amounts(name: &'static str, values: &'static [&'static str]) -> Feature {
    Feature { name, values, is_ordered: true }
}

/// Each stands for the amounts from it up to the next.
const POWERS: &[&str] = &["0", "1", "2", "4", "8", "16", "32", "64", "128", "256"];
const LOOP: &[&str] = &["none", "repeats", "leaves", "enters", "stays"];
const ENDS: &[&str] =
    &["return", "branch", "table", "repeat", "loop", "other-way", "same-join", "join"];
const CALLS: &[&str] = &["none", "direct", "indirect"];
const NO_YES: &[&str] = &["no", "yes"];
const LENGTHS: &[&str] =
    &["0", "2", "4", "8", "16", "32", "64", "128", "256", "512", "1024", "2048", "4096"];

/// The features, in the order of [`Facts`]. Those that start with `other` are of the other way.
#[rustfmt::skip]
pub const FEATURES: [Feature; OF_BRANCH + 2 * OF_WAY] = [
    kinds("if", &["eq", "ne", "ult", "uge", "ugt", "ule", "slt", "sge", "sgt", "sle", "unusual", "usual"]),
    kinds("with", &[
        "unknown", "zero", "one", "minus-one", "small", "byte", "large", "negative", "bit", "bits", "register", "float",
        "first-case", "case",
    ]),
    kinds("value", &[
        "earlier", "call", "byte-load", "load", "stack", "add-constant", "add", "mask", "shift", "select", "other",
    ]),
    kinds("block", &["entry", "loop-header", "join", "after-test", "after-same-test", "plain"]),
    amounts("block-size", POWERS),
    kinds("block-calls", CALLS),
    amounts("block-stores", POWERS),
    amounts("depth", POWERS),
    amounts("loop-blocks", POWERS),
    amounts("loop-calls", POWERS),
    amounts("loop-exits", POWERS),
    kinds("loop", LOOP),
    kinds("ends", ENDS),
    kinds("calls", CALLS),
    kinds("uses-value", NO_YES),
    amounts("size", POWERS),
    amounts("loads", POWERS),
    amounts("stores", POWERS),
    amounts("constants", POWERS),
    amounts("owns", POWERS),
    amounts("owns-calls", POWERS),
    amounts("to-return", POWERS),
    amounts("longest", LENGTHS),
    kinds("other-loop", LOOP),
    kinds("other-ends", ENDS),
    kinds("other-calls", CALLS),
    kinds("other-uses-value", NO_YES),
    amounts("other-size", POWERS),
    amounts("other-loads", POWERS),
    amounts("other-stores", POWERS),
    amounts("other-constants", POWERS),
    amounts("other-owns", POWERS),
    amounts("other-owns-calls", POWERS),
    amounts("other-to-return", POWERS),
    amounts("other-longest", LENGTHS),
];
const OF_BRANCH: usize = 11;
const OF_WAY: usize = 12;

/// For each of [`FEATURES`], the index of its value for one way of a branch.
pub type Facts = [u8; FEATURES.len()];

#[derive(Clone, Copy, Debug, Default)]
struct BlockFacts {
    own: Summary,
    predecessors: u32,
    /// One of them.
    predecessor: BlockId,
    /// The work of the way that starts here, the registers that it reads, and its last block.
    way: Work,
    way_reads: u32,
    last: BlockId,
    /// The instructions that only this block leads to, up to the joins, and the calls among them.
    owns: u32,
    owns_calls: u32,
    /// Going forward to a return: the fewest decisions, and the most instructions.
    to_return: u32,
    longest: u32,
}

/// Of a region, without the loops within it or its rare blocks.
#[derive(Clone, Copy, Debug, Default)]
struct RegionFacts {
    blocks: u32,
    calls: u32,
    exits: u32,
}

/// The facts of one function's blocks.
#[derive(Debug, Default)]
pub(crate) struct Features {
    blocks: Vec<BlockFacts>,
    regions: Vec<RegionFacts>,
}

#[inline]
fn power(amount: u32) -> u8 {
    (u32::BITS - amount.leading_zeros()).min(POWERS.len() as u32 - 1) as u8
}

fn kind_of_calls(work: Work) -> u8 {
    u8::from(work.count(Lane::Calls) > 0) + u8::from(work.count(Lane::IndirectCalls) > 0)
}

impl Features {
    pub fn find(&mut self, cfg: &Cfg, loops: &Loops, is_rare: &[bool]) {
        refill(&mut self.blocks, cfg.blocks.len(), BlockFacts::default());
        refill(&mut self.regions, loops.all.len() + 1, RegionFacts::default());
        for edge in &cfg.edges {
            self.blocks[edge.to].predecessors += 1;
            self.blocks[edge.to].predecessor = edge.from;
        }
        for id in BlockId::all(cfg.blocks.len()).rev() {
            self.read_block(cfg, loops, id, is_rare);
        }
    }

    pub fn calls_in(&self, block: BlockId) -> u32 {
        self.blocks[block].own.work.count(Lane::Calls)
    }

    /// Successors that lie later are done already.
    #[inline]
    fn read_block(&mut self, cfg: &Cfg, loops: &Loops, id: BlockId, is_rare: &[bool]) {
        // The model never chooses between a rare way and a usual one, so a rare block is not worth reading.
        let own = if is_rare[id.index()] { Summary::default() } else { Summary::of(cfg, id) };
        let (instructions, calls) =
            (own.work.count(Lane::Instructions), own.work.count(Lane::Calls));
        let mut facts = BlockFacts {
            own,
            way: own.work,
            way_reads: own.reads,
            last: id,
            owns: instructions,
            owns_calls: calls,
            ..self.blocks[id]
        };
        let (mut ways, mut exits, mut only, mut nearest, mut longest) = (0, 0, None, u32::MAX, 0);
        for edge in &cfg.edges[cfg.edges_of(id)] {
            if is_rare[edge.to.index()] && !is_rare[id.index()] {
                continue;
            }
            ways += 1;
            exits += u32::from(loops.is_exit(id, edge.to));
            if edge.to > id {
                let next = &self.blocks[edge.to];
                (nearest, longest) = (nearest.min(next.to_return), longest.max(next.longest));
                if next.predecessors == 1 {
                    facts.owns += next.owns;
                    facts.owns_calls += next.owns_calls;
                    only = Some(next);
                }
            }
        }
        if ways == 1
            && let Some(next) = only
        {
            (facts.way, facts.last) = (own.work.and(next.way), next.last);
            facts.way_reads |= next.way_reads;
        }
        facts.to_return = if ways == 0 { 0 } else { nearest.saturating_add(u32::from(ways > 1)) };
        facts.longest = longest + instructions;
        self.blocks[id] = facts;
        if !is_rare[id.index()] {
            let region = &mut self.regions[loops.region(id)];
            region.blocks += 1;
            region.calls += calls;
            region.exits += exits;
        }
    }

    /// The facts of the way that the branch of `block` takes, and of the one that it falls into.
    pub fn of_branch(
        &self,
        cfg: &Cfg,
        loops: &Loops,
        block: BlockId,
        test: Test,
        ways: [BlockId; 2],
    ) -> [Facts; 2] {
        let shared = self.of_test(cfg, loops, block, test);
        let starts = ways.map(|way| cfg.past_jumps(way));
        let joins = starts.map(|start| match cfg.blocks[self.blocks[start].last].terminator {
            Terminator::Falls(join) | Terminator::Jumps(join)
                if join.index() < cfg.blocks.len() =>
            {
                Some(cfg.past_jumps(join))
            }
            _ => None,
        });
        let both = [
            self.of_way(cfg, loops, block, starts, joins),
            self.of_way(cfg, loops, block, [starts[1], starts[0]], [joins[1], joins[0]]),
        ];
        [0, 1].map(|side| {
            let mut facts = [0; FEATURES.len()];
            facts[..OF_BRANCH].copy_from_slice(&shared);
            facts[0] ^= side as u8;
            facts[OF_BRANCH..][..OF_WAY].copy_from_slice(&both[side]);
            facts[OF_BRANCH + OF_WAY..].copy_from_slice(&both[1 - side]);
            facts
        })
    }

    fn compared(&self, block: BlockId) -> Option<u8> {
        self.blocks[block].own.comparison.map(|it| it.register).filter(|&it| it != NO_REGISTER)
    }

    #[inline]
    fn of_test(&self, cfg: &Cfg, loops: &Loops, block: BlockId, test: Test) -> [u8; OF_BRANCH] {
        let (BlockFacts { own, predecessors, predecessor, .. }, region) =
            (self.blocks[block], loops.region(block));
        let (around, before) = (loops.all.get(region), &self.blocks[predecessor]);
        let kind = match self.compared(block) {
            _ if around.is_some_and(|it| it.header == block) => 1,
            _ if self.blocks[BlockId::ENTRY].last == block => 0,
            _ if predecessors > 1 => 2,
            _ if before.own.comparison.is_none() || before.last != predecessor => 5,
            Some(register) if self.compared(predecessor) == Some(register) => 4,
            _ => 3,
        };
        let classifier = cfg.source.arch.target().classifier.as_ref();
        let [with, value] = own.comparison.map_or([0; 2], describe_comparison);
        let RegionFacts { blocks, calls, exits } = self.regions[region];
        [
            classifier.map_or(0, |it| (it.branch)(test).0 as u8),
            with,
            value,
            kind,
            power(own.work.count(Lane::Instructions)),
            kind_of_calls(own.work),
            power(own.work.count(Lane::Stores)),
            power(around.map_or(0, |it| it.depth)),
            power(around.map_or(0, |_| blocks)),
            power(calls),
            power(exits),
        ]
    }

    #[inline]
    fn of_way(
        &self,
        cfg: &Cfg,
        loops: &Loops,
        from: BlockId,
        [start, other]: [BlockId; 2],
        [join, other_join]: [Option<BlockId>; 2],
    ) -> [u8; OF_WAY] {
        let facts = &self.blocks[start];
        let is_header =
            |block| loops.all.get(loops.region(block)).is_some_and(|it| it.header == block);
        let in_loop = match () {
            () if loops.is_exit(from, start) => 2,
            () if loops.is_header_around(start, from) => 1,
            () if is_header(start) => 3,
            () if loops.region(from) == loops.all.len() => 0,
            () => 4,
        };
        let ends = match (cfg.blocks[facts.last].terminator, join) {
            (Terminator::Branches { .. }, _) => 1,
            (Terminator::Dispatches, _) => 2,
            (_, None) => 0,
            (_, Some(join)) if join == other => 5,
            (_, Some(join)) if loops.is_header_around(join, from) => 3,
            (_, Some(join)) if is_header(join) => 4,
            _ if join == other_join => 6,
            _ => 7,
        };
        [
            in_loop,
            ends,
            kind_of_calls(facts.way),
            self.compared(from).is_some_and(|it| facts.way_reads >> it & 1 == 1).into(),
            power(facts.way.count(Lane::Instructions)),
            power(facts.way.count(Lane::Loads)),
            power(facts.way.count(Lane::Stores)),
            power(facts.way.count(Lane::Constants)),
            power(facts.owns),
            power(facts.owns_calls),
            power(facts.to_return),
            (facts.longest | 1).ilog2().min(LENGTHS.len() as u32 - 1) as u8,
        ]
    }
}

/// The features `with` and `value`.
fn describe_comparison(Comparison { with, value, .. }: Comparison) -> [u8; 2] {
    let with = match with {
        Comparand::Constant(0) => 1,
        Comparand::Constant(1) => 2,
        Comparand::Constant(-1) => 3,
        Comparand::Constant(2..16) => 4,
        Comparand::Constant(16..256) => 5,
        Comparand::Constant(256..) => 6,
        Comparand::Constant(_) => 7,
        Comparand::Bits(bits) if bits.is_power_of_two() => 8,
        Comparand::Bits(_) => 9,
        Comparand::Register => 10,
        Comparand::Float => 11,
        Comparand::FirstCase => 12,
        Comparand::Case => 13,
    };
    let value = match value {
        None => 0,
        Some(Action::Call | Action::IndirectCall) => 1,
        Some(Action::ByteLoad) => 2,
        Some(Action::Load) => 3,
        Some(Action::Reload) => 4,
        Some(Action::AddConstant) => 5,
        Some(Action::Add) => 6,
        Some(Action::Mask) => 7,
        Some(Action::Shift) => 8,
        Some(Action::Select) => 9,
        Some(_) => 10,
    };
    [with, value]
}
