//! What the model is told of a branch: a few facts about it, and about each of its two ways.
//!
//! A *way* is the code from one of the branch's successors up to the next decision or join.

use crate::cfg::{Cfg, Terminator};
use crate::ids::{BlockId, refill};
use crate::loops::Loops;
use crate::target::Test;
use crate::target::glance::{Action, Comparand, Glance, Glancing};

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
const PLACES: &[&str] = &["behind", "next", "near", "far", "very-far"];

/// The features, in the order of [`Facts`]. Those that start with `other` are of the other way.
pub const FEATURES: [Feature; 28] = [
    kinds(
        "if",
        &["eq", "ne", "ult", "uge", "ugt", "ule", "slt", "sge", "sgt", "sle", "unusual", "usual"],
    ),
    kinds(
        "with",
        &[
            "unknown",
            "zero",
            "one",
            "minus-one",
            "small",
            "byte",
            "large",
            "negative",
            "bit",
            "bits",
            "register",
            "float",
        ],
    ),
    kinds(
        "value",
        &[
            "earlier",
            "call",
            "byte-load",
            "load",
            "stack",
            "add-constant",
            "add",
            "mask",
            "shift",
            "select",
            "other",
        ],
    ),
    kinds("wide", &["no", "yes"]),
    kinds("block", &["entry", "loop-header", "join", "after-test", "after-same-test", "plain"]),
    amounts("block-size", POWERS),
    kinds("block-calls", CALLS),
    amounts("block-stores", POWERS),
    amounts("depth", POWERS),
    amounts("loop-blocks", POWERS),
    kinds("loop", LOOP),
    kinds("ends", ENDS),
    kinds("calls", CALLS),
    amounts("size", POWERS),
    amounts("stores", POWERS),
    amounts("entries", POWERS),
    amounts("owns", POWERS),
    amounts("place", PLACES),
    amounts("to-return", POWERS),
    kinds("other-loop", LOOP),
    kinds("other-ends", ENDS),
    kinds("other-calls", CALLS),
    amounts("other-size", POWERS),
    amounts("other-stores", POWERS),
    amounts("other-entries", POWERS),
    amounts("other-owns", POWERS),
    amounts("other-place", PLACES),
    amounts("other-to-return", POWERS),
];
const OF_BRANCH: usize = 10;
const OF_WAY: usize = 9;

/// For each of [`FEATURES`], the index of its value for one way of a branch.
pub type Facts = [u8; FEATURES.len()];

/// What some instructions do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub instructions: u32,
    pub stores: u32,
    pub calls: u32,
    has_indirect_call: bool,
}

impl Work {
    fn and(self, more: Self) -> Self {
        Self {
            instructions: self.instructions + more.instructions,
            stores: self.stores + more.stores,
            calls: self.calls + more.calls,
            has_indirect_call: self.has_indirect_call || more.has_indirect_call,
        }
    }

    fn kind_of_calls(self) -> u8 {
        u8::from(self.calls > 0) + u8::from(self.has_indirect_call)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct BlockFacts {
    own: Work,
    /// The features `with`, `value` and `wide` of its branch.
    comparison: [u8; 3],
    compared: Option<u8>,
    predecessors: u32,
    /// One of them.
    predecessor: BlockId,
    /// The work of the way that starts here, and its last block.
    way: Work,
    last: BlockId,
    /// The instructions that only this block leads to, up to the joins.
    owns: u32,
    /// The fewest decisions between it and a return, going forward.
    to_return: u32,
}

/// The facts of one function's blocks.
#[derive(Debug, Default)]
pub(crate) struct Features {
    blocks: Vec<BlockFacts>,
    loop_blocks: Vec<u32>,
    glances: Vec<Glance>,
}

fn power(amount: u32) -> u8 {
    amount.checked_ilog2().map_or(0, |log| log + 1).min(POWERS.len() as u32 - 1) as u8
}

impl Features {
    pub fn find(&mut self, cfg: &Cfg, loops: &Loops, is_rare: &[bool]) {
        refill(&mut self.blocks, cfg.blocks.len(), BlockFacts::default());
        refill(&mut self.loop_blocks, loops.all.len() + 1, 0);
        let glancing = cfg.source.arch.target().glancing.as_ref();
        for id in BlockId::all(cfg.blocks.len()) {
            self.loop_blocks[loops.region(id)] += 1;
            if let Some(glancing) = glancing.filter(|_| cfg.blocks[id].is_code()) {
                self.read_block(cfg, id, glancing);
            }
        }
        for edge in &cfg.edges {
            self.blocks[edge.to].predecessors += 1;
            self.blocks[edge.to].predecessor = edge.from;
        }
        for id in BlockId::all(cfg.blocks.len()).rev() {
            self.join_successors(cfg, id, is_rare);
        }
    }

    pub fn work_of(&self, block: BlockId) -> Work {
        self.blocks[block].own
    }

    fn read_block(&mut self, cfg: &Cfg, id: BlockId, glancing: &Glancing) {
        let (facts, glances) = (&mut self.blocks[id], &mut self.glances);
        glances.clear();
        glances.extend(cfg.instructions_of(id).map(glancing.instruction));
        for glance in &*glances {
            facts.own.instructions += 1;
            facts.own.stores += u32::from(glance.action == Action::Store);
            facts.own.calls +=
                u32::from(matches!(glance.action, Action::Call | Action::IndirectCall));
            facts.own.has_indirect_call |= glance.action == Action::IndirectCall;
        }
        if let Terminator::Branches { test, .. } = cfg.blocks[id].terminator {
            let is_compare = |it: &mut Glance| matches!(it.action, Action::Compare(_));
            let compare = (glancing.branch)(test).1.or_else(|| glances.pop_if(is_compare));
            facts.comparison =
                compare.map_or([0; 3], |compare| describe_comparison(compare, glances));
            facts.compared = compare.and_then(|compare| compare.register);
        }
    }

    /// Successors that lie later are done already.
    fn join_successors(&mut self, cfg: &Cfg, id: BlockId, is_rare: &[bool]) {
        let mut facts = self.blocks[id];
        let usual = cfg.edges[cfg.edges_of(id)]
            .iter()
            .filter(|it| !is_rare[it.to.index()] || is_rare[id.index()]);
        let (mut ways, mut only, mut nearest) = (0, None, u32::MAX);
        (facts.way, facts.last, facts.owns) = (facts.own, id, facts.own.instructions);
        for edge in usual {
            ways += 1;
            if let Some(next) = Some(&self.blocks[edge.to]).filter(|_| edge.to > id) {
                nearest = nearest.min(next.to_return);
                if next.predecessors == 1 {
                    facts.owns += next.owns;
                    only = Some(next);
                }
            }
        }
        if let Some(next) = only.filter(|_| ways == 1) {
            (facts.way, facts.last) = (facts.own.and(next.way), next.last);
        }
        facts.to_return = if ways == 0 { 0 } else { nearest.saturating_add(u32::from(ways > 1)) };
        self.blocks[id] = facts;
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
        let (own, region) = (&self.blocks[block], loops.region(block));
        let around = loops.all.get(region);
        let before = &self.blocks[own.predecessor];
        let kind = match () {
            () if around.is_some_and(|it| it.header == block) => 1,
            () if self.blocks[BlockId::ENTRY].last == block => 0,
            () if own.predecessors > 1 => 2,
            () if before.comparison == [0; 3] || before.last != own.predecessor => 5,
            () if own.compared.is_some() && before.compared == own.compared => 4,
            () => 3,
        };
        let condition =
            cfg.source.arch.target().glancing.as_ref().map_or(0, |it| (it.branch)(test).0 as u8);
        let [with, value, wide] = own.comparison;
        let shared: [u8; OF_BRANCH] = [
            condition,
            with,
            value,
            wide,
            kind,
            power(own.own.instructions),
            own.own.kind_of_calls(),
            power(own.own.stores),
            power(around.map_or(0, |it| it.depth)),
            power(around.map_or(0, |_| self.loop_blocks[region])),
        ];
        let starts = ways.map(|way| cfg.past_jumps(way));
        let joins = starts.map(|start| match cfg.blocks[self.blocks[start].last].terminator {
            Terminator::Falls(join) | Terminator::Jumps(join)
                if join.index() < cfg.blocks.len() =>
            {
                Some(cfg.past_jumps(join))
            }
            _ => None,
        });
        let of_way = |side: usize| {
            self.of_way(
                cfg,
                loops,
                block,
                [starts[side], starts[1 - side]],
                [joins[side], joins[1 - side]],
            )
        };
        let both = [of_way(0), of_way(1)];
        [0, 1].map(|side| {
            let mut facts = [0; FEATURES.len()];
            facts[..OF_BRANCH].copy_from_slice(&shared);
            facts[0] ^= side as u8;
            facts[OF_BRANCH..][..OF_WAY].copy_from_slice(&both[side]);
            facts[OF_BRANCH + OF_WAY..].copy_from_slice(&both[1 - side]);
            facts
        })
    }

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
        let place = match start.0.checked_sub(from.0 + 1) {
            None => 0,
            Some(0..=1) if start < other || other <= from => 1,
            Some(0..=4) => 2,
            Some(5..=32) => 3,
            Some(_) => 4,
        };
        [
            in_loop,
            ends,
            facts.way.kind_of_calls(),
            power(facts.way.instructions),
            power(facts.way.stores),
            power(facts.predecessors),
            power(facts.owns),
            place,
            power(facts.to_return),
        ]
    }
}

/// The features `with`, `value` and `wide` of `compare`, which follows `earlier` in its block.
fn describe_comparison(compare: Glance, earlier: &[Glance]) -> [u8; 3] {
    let with = match compare.action {
        Action::Compare(Comparand::Constant(value)) => match value {
            0 => 1,
            1 => 2,
            -1 => 3,
            2..16 => 4,
            16..256 => 5,
            256.. => 6,
            _ => 7,
        },
        Action::Compare(Comparand::Bits(bits)) => {
            if bits.is_power_of_two() {
                8
            } else {
                9
            }
        }
        Action::Compare(Comparand::Register) => 10,
        _ => 11,
    };
    let mut register = compare.register;
    let mut writers = earlier.iter().rev().filter(|it| !matches!(it.action, Action::Compare(_)));
    let value = loop {
        let Some(wanted) = register else { break 3 };
        match writers.find(|it| it.register == Some(wanted)).map(|it| it.action) {
            Some(Action::Copy(from)) => register = Some(from),
            None => break 0,
            Some(Action::Call | Action::IndirectCall) => break 1,
            Some(Action::ByteLoad) => break 2,
            Some(Action::Load) => break 3,
            Some(Action::Reload) => break 4,
            Some(Action::AddConstant) => break 5,
            Some(Action::Add) => break 6,
            Some(Action::Mask) => break 7,
            Some(Action::Shift) => break 8,
            Some(Action::Select) => break 9,
            Some(_) => break 10,
        }
    };
    [with, value, compare.is_wide.into()]
}
