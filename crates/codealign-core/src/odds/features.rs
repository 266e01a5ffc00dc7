//! What the model is told of a branch: a few facts about it, and about each of its two ways.
//!
//! A *way* is the code from one of the branch's successors up to the next decision or join.

use super::vocabulary::{
    BlockKind, Calls, FEATURES, Facts, InLoop, LENGTHS, OF_BRANCH, OF_WAY, POWERS, Value, WayEnd,
    With,
};
use super::work::{Lane, Summary, Work};
use crate::arch::Test;
use crate::arch::classify::{Action, Comparand, NO_REGISTER};
use crate::cfg::{Cfg, Terminator};
use crate::ids::{BlockId, refill};
use crate::loops::Loops;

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

fn kind_of_calls(work: Work) -> Calls {
    if work.count(Lane::IndirectCalls) > 0 {
        Calls::Indirect
    } else if work.count(Lane::Calls) > 0 {
        Calls::Direct
    } else {
        Calls::None
    }
}

/// One of a branch's ways.
#[derive(Clone, Copy)]
struct Way {
    start: BlockId,
    /// The block that it goes on to, if it ends in no decision and does not leave the function.
    join: Option<BlockId>,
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
        let instructions = own.work.count(Lane::Instructions);
        let calls = own.work.count(Lane::Calls);
        let mut facts = BlockFacts {
            own,
            way: own.work,
            way_reads: own.reads,
            last: id,
            owns: instructions,
            owns_calls: calls,
            ..self.blocks[id]
        };
        let mut ways = 0;
        let mut exits = 0;
        let mut owned_successor = None;
        let mut nearest = u32::MAX;
        let mut longest = 0;
        for edge in &cfg.edges[cfg.edges_of(id)] {
            if is_rare[edge.to.index()] && !is_rare[id.index()] {
                continue;
            }
            ways += 1;
            exits += u32::from(loops.is_exit(id, edge.to));
            if edge.to > id {
                let next = &self.blocks[edge.to];
                nearest = nearest.min(next.to_return);
                longest = longest.max(next.longest);
                if next.predecessors == 1 {
                    facts.owns += next.owns;
                    facts.owns_calls += next.owns_calls;
                    owned_successor = Some(next);
                }
            }
        }
        if ways == 1
            && let Some(next) = owned_successor
        {
            facts.way = own.work.and(next.way);
            facts.last = next.last;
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
        let [taken, fallen] = ways.map(|successor| self.way_from(cfg, successor));
        let both = [
            self.of_way(cfg, loops, block, taken, fallen),
            self.of_way(cfg, loops, block, fallen, taken),
        ];
        [0, 1].map(|side| {
            let mut facts = [0; FEATURES.len()];
            facts[..OF_BRANCH].copy_from_slice(&shared);
            // The way that is fallen into has the opposite condition.
            facts[0] ^= side as u8;
            facts[OF_BRANCH..][..OF_WAY].copy_from_slice(&both[side]);
            facts[OF_BRANCH + OF_WAY..].copy_from_slice(&both[1 - side]);
            facts
        })
    }

    fn way_from(&self, cfg: &Cfg, successor: BlockId) -> Way {
        let start = cfg.past_jumps(successor);
        let join = match cfg.blocks[self.blocks[start].last].terminator {
            Terminator::Falls(join) | Terminator::Jumps(join)
                if join.index() < cfg.blocks.len() =>
            {
                Some(cfg.past_jumps(join))
            }
            _ => None,
        };
        Way { start, join }
    }

    /// The register that the branch of `block` tests.
    fn compared(&self, block: BlockId) -> Option<u8> {
        self.blocks[block].own.comparison.map(|it| it.register).filter(|&it| it != NO_REGISTER)
    }

    #[inline]
    fn kind_of_block(&self, loops: &Loops, block: BlockId) -> BlockKind {
        let BlockFacts { predecessors, predecessor, .. } = self.blocks[block];
        let before = &self.blocks[predecessor];
        if is_header(loops, block) {
            BlockKind::LoopHeader
        } else if self.blocks[BlockId::ENTRY].last == block {
            BlockKind::Entry
        } else if predecessors > 1 {
            BlockKind::Join
        } else if before.own.comparison.is_none() || before.last != predecessor {
            BlockKind::Plain
        } else if self.compared(block).is_some()
            && self.compared(block) == self.compared(predecessor)
        {
            BlockKind::AfterTestOfSameValue
        } else {
            BlockKind::AfterTest
        }
    }

    #[inline]
    fn of_test(&self, cfg: &Cfg, loops: &Loops, block: BlockId, test: Test) -> [u8; OF_BRANCH] {
        let own = self.blocks[block].own;
        let region = loops.region(block);
        let around = loops.all.get(region);
        let classifier = cfg.source.arch.target().classifier.as_ref();
        let with = own.comparison.map_or(With::Unknown, |it| kind_of_comparand(it.with));
        let value = kind_of_value(own.comparison.and_then(|it| it.value));
        let RegionFacts { blocks, calls, exits } = self.regions[region];
        [
            classifier.map_or(0, |it| (it.branch)(test).condition as u8),
            with as u8,
            value as u8,
            self.kind_of_block(loops, block) as u8,
            power(own.work.count(Lane::Instructions)),
            kind_of_calls(own.work) as u8,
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
        way: Way,
        other: Way,
    ) -> [u8; OF_WAY] {
        let facts = &self.blocks[way.start];
        let in_loop = if loops.is_exit(from, way.start) {
            InLoop::Leaves
        } else if loops.is_header_around(way.start, from) {
            InLoop::Repeats
        } else if is_header(loops, way.start) {
            InLoop::Enters
        } else if loops.region(from) == loops.all.len() {
            InLoop::NoLoop
        } else {
            InLoop::Stays
        };
        let end = match (cfg.blocks[facts.last].terminator, way.join) {
            (Terminator::Branches { .. }, _) => WayEnd::Branch,
            (Terminator::Dispatches, _) => WayEnd::Table,
            (_, None) => WayEnd::Return,
            (_, Some(join)) if join == other.start => WayEnd::OtherWay,
            (_, Some(join)) if loops.is_header_around(join, from) => WayEnd::NextIteration,
            (_, Some(join)) if is_header(loops, join) => WayEnd::InnerLoop,
            (_, join) if join == other.join => WayEnd::SameJoin,
            (_, Some(_)) => WayEnd::Join,
        };
        [
            in_loop as u8,
            end as u8,
            kind_of_calls(facts.way) as u8,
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

#[inline]
fn is_header(loops: &Loops, block: BlockId) -> bool {
    loops.all.get(loops.region(block)).is_some_and(|it| it.header == block)
}

fn kind_of_comparand(comparand: Comparand) -> With {
    match comparand {
        Comparand::Constant(0) => With::Zero,
        Comparand::Constant(1) => With::One,
        Comparand::Constant(-1) => With::MinusOne,
        Comparand::Constant(2..16) => With::Small,
        Comparand::Constant(16..256) => With::Byte,
        Comparand::Constant(256..) => With::Large,
        Comparand::Constant(_) => With::Negative,
        Comparand::Bits(bits) if bits.is_power_of_two() => With::Bit,
        Comparand::Bits(_) => With::Bits,
        Comparand::Register => With::Register,
        Comparand::Float => With::Float,
        Comparand::FirstCase => With::FirstCase,
        Comparand::Case => With::Case,
    }
}

fn kind_of_value(made_by: Option<Action>) -> Value {
    match made_by {
        None => Value::EarlierBlock,
        Some(Action::Call | Action::IndirectCall) => Value::Call,
        Some(Action::ByteLoad) => Value::ByteLoad,
        Some(Action::Load) => Value::Load,
        Some(Action::Reload) => Value::Reload,
        Some(Action::AddConstant) => Value::AddConstant,
        Some(Action::Add) => Value::Add,
        Some(Action::Mask) => Value::Mask,
        Some(Action::Shift) => Value::Shift,
        Some(Action::Select) => Value::Select,
        Some(_) => Value::Other,
    }
}
