//! Carries the samples of our own output over to a stock compilation of the same function.
//!
//! Both have positions in the Wasm, but a position may have code in several blocks, and two releases may put the
//! same operation in different ones. So each basic block that ran goes as a whole to the stock block that most of
//! its positions name.

use super::Located;
use crate::tables::NO_POSITION;
use codealign_core::arch::Flow;
use codealign_core::front_end::{Block, Terminator};
use codealign_core::{Cfg, SampledInstruction};
use std::collections::{BTreeMap, HashMap, HashSet};

/// A position with code in more blocks says little, and would make the time quadratic.
const MOST_HOLDERS: usize = 32;
/// Each round goes one branch further from the blocks that have positions.
const ROUNDS: usize = 3;

/// The instructions of one basic block of the code that ran. There is at least one.
type Ran<'a, 'code> = &'a [Located<'code>];

/// Those of `instructions` that can be told to be in one block of `stock`, which has `stock_positions`.
pub(super) fn to_stock<'a>(
    instructions: &[Located<'a>],
    stock: &Cfg,
    stock_positions: &[(u32, u32)],
    samples_at: impl Fn(u32) -> f64,
) -> Vec<SampledInstruction<'a>> {
    let targets: HashSet<_> = instructions.iter().filter_map(|it| it.target).collect();
    let are_in_one_block = |first: &Located, second: &Located| {
        matches!(first.flow, Flow::Next | Flow::Call) && !targets.contains(&second.offsets.start)
    };
    let blocks: Vec<Ran> = instructions.chunk_by(are_in_one_block).collect();

    let holders = blocks_by_position(stock, stock_positions);
    let mut counterparts: Vec<_> =
        blocks.iter().map(|block| elect(block, stock, &holders)).collect();
    for _ in 0..ROUNDS {
        for block in 0..blocks.len() {
            match_other_successor(block, &blocks, stock, &mut counterparts);
        }
    }

    let mut carried = Vec::new();
    for (block, counterpart) in blocks.iter().zip(counterparts) {
        let Some(counterpart) = counterpart else { continue };
        carried.extend(block.iter().map(|it| SampledInstruction {
            offset: stock.blocks()[counterpart].start.0,
            samples: samples_at(it.offsets.start),
            previous: it.previous,
        }));
    }
    carried
}

/// The index of the block of `stock` that gets most votes from the instructions of `block`, unless there is a tie.
fn elect(block: Ran, stock: &Cfg, holders: &HashMap<u32, Vec<usize>>) -> Option<usize> {
    let mut votes = BTreeMap::<usize, f64>::new();
    for instruction in block.iter().filter(|it| it.position != NO_POSITION) {
        let Some(named) = holders.get(&instruction.position) else { continue };
        if named.len() > MOST_HOLDERS {
            continue;
        }
        for &candidate in named.iter().filter(|&&it| ends_alike(block, &stock.blocks()[it])) {
            *votes.entry(candidate).or_default() += 1.0 / named.len() as f64;
        }
    }
    let most = votes.values().copied().reduce(f64::max)?;
    let mut winners = votes.into_iter().filter(|&(_, count)| count == most);
    match (winners.next(), winners.next()) {
        (Some((winner, _)), None) => Some(winner),
        _ => None,
    }
}

/// A block that branches must have decided something in stock too, if only through a table that we have replaced.
fn ends_alike(block: Ran, stock: &Block) -> bool {
    block[block.len() - 1].flow != Flow::Branch
        || matches!(stock.terminator, Terminator::Branches { .. } | Terminator::Dispatches)
}

/// Code that the optimiser rewrote has no position. But if a branch and one of its successors have their
/// counterparts, the other successors are each other's.
fn match_other_successor(
    block: usize,
    blocks: &[Ran],
    stock: &Cfg,
    counterparts: &mut [Option<usize>],
) -> Option<()> {
    let branch = blocks[block].last().filter(|it| it.flow == Flow::Branch)?;
    let Terminator::Branches { taken, otherwise, .. } =
        stock.blocks()[counterparts[block]?].terminator
    else {
        return None;
    };
    let theirs = [taken, otherwise].map(|it| stock.past_jumps(it).index());
    let target = branch.target?;
    let ours = [blocks.partition_point(|it| it[0].offsets.start < target), block + 1];

    for (known, unknown) in [(ours[0], ours[1]), (ours[1], ours[0])] {
        if counterparts.get(unknown)?.is_some() {
            continue;
        }
        let is_trap = blocks.get(known)?[0].flow == Flow::Trap;
        let is_known = |&successor: &usize| {
            let traps =
                stock.blocks().get(successor).is_some_and(|it| it.terminator == Terminator::Traps);
            counterparts[known] == Some(successor) || (is_trap && traps)
        };
        let Some(side) = theirs.iter().position(is_known) else { continue };
        let other = theirs[1 - side];
        if ends_alike(blocks[unknown], stock.blocks().get(other)?) {
            counterparts[unknown] = Some(other);
        }
    }
    Some(())
}

/// For each position, the indices of the blocks that have code from it, in order.
fn blocks_by_position(cfg: &Cfg, positions: &[(u32, u32)]) -> HashMap<u32, Vec<usize>> {
    let mut holders = HashMap::<_, Vec<_>>::new();
    for (index, block) in cfg.blocks().iter().enumerate() {
        if block.data.is_some() || block.terminator == Terminator::Traps {
            continue;
        }
        let first =
            positions.partition_point(|&(start, _)| start <= block.start.0).saturating_sub(1);
        for (_, position) in positions[first..].iter().take_while(|(start, _)| *start < block.end.0)
        {
            let blocks = holders.entry(*position).or_default();
            if blocks.last() != Some(&index) {
                blocks.push(index);
            }
        }
    }
    holders
}
