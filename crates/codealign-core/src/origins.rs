//! Ties machine branches to the branches of the program that they were compiled from.
//!
//! An instruction's origin says which branch it is, but not which way is which, since a compiler
//! turns branches round. So each way is followed to its first *landmark*: a call, a store or a
//! branch, which no optimiser moves and every target has. The *near* way is the one whose landmark
//! comes sooner after the branch in the program.

use crate::cfg::{Block, Cfg, Terminator};
use crate::code::{Origin, OriginKind};
use crate::ids::BlockId;

/// How far a way is followed, in blocks. With explicit bounds checks, each load ends one.
const MOST_BLOCKS: usize = 96;
/// The same in origins, which keeps the time linear where many branches lead to one long stretch.
const MOST_ORIGINS: usize = 1024;

pub(crate) fn of_last_instruction(cfg: &Cfg, block: BlockId) -> Option<&Origin> {
    let origins = &cfg.source.origins;
    let last_byte = cfg.blocks[block].end.0.checked_sub(1)?;
    origins
        .get(origins.partition_point(|it| it.code.end <= last_byte))
        .filter(|it| it.code.start <= last_byte)
}

/// The position of the program's branch that `block` ends with, if it ends with one.
pub(crate) fn position_of_decision(cfg: &Cfg, block: BlockId) -> Option<u32> {
    of_last_instruction(cfg, block).filter(|it| it.kind == OriginKind::Branch).map(|it| it.position)
}

/// The block that control goes on to from `block`, unless the program itself decides that.
fn onward(cfg: &Cfg, block: BlockId) -> Option<BlockId> {
    let next = match cfg.blocks[block].terminator {
        Terminator::Falls(next) | Terminator::Jumps(next) => next,
        // This is a check that the compiler added. Its slow path traps, or lies later.
        Terminator::Branches { taken, otherwise, .. } => {
            let target = cfg.past_jumps(otherwise);
            let is_slow = (cfg.must_trap(target) && landmark_in(cfg, target).is_none())
                || (block < taken && taken < target);
            if is_slow { taken } else { otherwise }
        }
        _ => return None,
    };
    Some(next).filter(|next| next.index() < cfg.blocks.len())
}

fn origins_in(cfg: &Cfg, block: BlockId) -> impl Iterator<Item = &Origin> {
    let all = &cfg.source.origins;
    let block = &cfg.blocks[block];
    // A lone jump is the second half of the branch before it.
    let end = if block.only_jumps().is_some() { 0 } else { block.end.0 };
    let later = &all[all.partition_point(|it| it.code.end <= block.start.0)..];
    later.iter().take_while(move |it| it.code.start < end)
}

/// Whether the code of `origin` in `block` is the branch or the effect itself. Arithmetic that belongs to one,
/// such as an address or a count of fuel, may have been moved anywhere.
fn is_landmark(cfg: &Cfg, block: BlockId, origin: &Origin) -> bool {
    let Block { start, body_end, end, terminator, .. } = cfg.blocks[block];
    let is_last = origin.code.end >= end.0;
    match origin.kind {
        OriginKind::Other => false,
        OriginKind::Branch => {
            is_last && matches!(terminator, Terminator::Branches { .. } | Terminator::Dispatches)
        }
        OriginKind::Effect
            if is_last && matches!(terminator, Terminator::Ends | Terminator::Traps) =>
        {
            true
        }
        OriginKind::Effect => {
            let own = origin.code.start.max(start.0)..origin.code.end.min(body_end.0);
            let mut has_effect = false;
            cfg.classify_each(own, |_, class| has_effect |= class.may_have_effect());
            has_effect
        }
    }
}

fn landmark_in(cfg: &Cfg, block: BlockId) -> Option<&Origin> {
    origins_in(cfg, block).take(MOST_ORIGINS).find(|origin| is_landmark(cfg, block, origin))
}

/// The positions on the way from `start` up to its landmark, each with whether it is that.
fn way(cfg: &Cfg, start: BlockId) -> impl Iterator<Item = (u32, bool)> {
    let first = Some(start).filter(|start| start.index() < cfg.blocks.len());
    let blocks = std::iter::successors(first, |&block| onward(cfg, block)).take(MOST_BLOCKS);
    let positions = blocks.flat_map(move |block| {
        origins_in(cfg, block).map(move |it| (it.position, is_landmark(cfg, block, it)))
    });
    let mut is_past = false;
    positions
        .take(MOST_ORIGINS)
        .take_while(move |&(_, is_landmark)| !std::mem::replace(&mut is_past, is_landmark))
}

/// The position of the first landmark from `start` on.
pub(crate) fn landmark(cfg: &Cfg, start: BlockId) -> Option<u32> {
    way(cfg, start).find(|&(_, is_landmark)| is_landmark).map(|(position, _)| position)
}

/// How long after a branch's position the code of one of its ways comes. What lies before wraps round to the end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    to_landmark: u32,
    /// To its nearest instruction of any kind.
    to_nearest: u32,
}

/// For the taken way and the other.
fn distances(cfg: &Cfg, block: BlockId, position: u32) -> Option<[Distance; 2]> {
    let Terminator::Branches { taken, otherwise, .. } = cfg.blocks[block].terminator else {
        return None;
    };
    Some([taken, otherwise].map(|start| {
        let mut found = Distance { to_landmark: u32::MAX, to_nearest: u32::MAX };
        for (own, is_landmark) in way(cfg, start) {
            let distance = own.wrapping_sub(position + 1);
            found.to_landmark = if is_landmark { distance } else { u32::MAX };
            if own > position {
                found.to_nearest = found.to_nearest.min(distance);
            }
        }
        found
    }))
}

/// Whether the branch of `block`, from `position`, is taken for its near way. `None` if they look alike.
pub(crate) fn is_taken_near(cfg: &Cfg, block: BlockId, position: u32) -> Option<bool> {
    let [taken, falls] = distances(cfg, block, position)?;
    (taken != falls).then_some(taken < falls)
}

/// Whether the host's hint says that the branch of `block` is taken, if there is a hint.
pub(crate) fn is_hinted_taken(cfg: &Cfg, block: BlockId) -> Option<bool> {
    let hints = Some(&cfg.source.hints).filter(|hints| !hints.is_empty())?;
    let position = position_of_decision(cfg, block)?;
    let hint = hints[hints.binary_search_by_key(&position, |hint| hint.position).ok()?];
    let reach = hint.straight_until.saturating_sub(position);
    let [taken, falls] = distances(cfg, block, position)?;
    // The way that goes straight on is the only one with code from that stretch.
    let is_taken_straight =
        match [taken.to_landmark, falls.to_landmark, taken.to_nearest, falls.to_nearest]
            .map(|it| it < reach)
        {
            [true, false, ..] | [false, false, true, false] => true,
            [false, true, ..] | [false, false, false, true] => false,
            _ => return None,
        };
    Some(is_taken_straight == hint.goes_straight_on)
}
