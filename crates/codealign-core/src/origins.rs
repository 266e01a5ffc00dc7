//! Ties machine branches to the branches of the program that they were compiled from.
//!
//! An instruction's origin says which branch it is, but not which way is which, since a compiler
//! turns branches round. So each way is followed to its first *landmark*: a call, a store or a
//! branch, which no optimiser moves and every target has. The *near* way is the one whose landmark
//! comes sooner after the branch in the program.

use crate::cfg::{Cfg, Terminator};
use crate::code::{Origin, OriginKind};
use crate::ids::BlockId;

/// How far a way is followed, in blocks.
const MOST_BLOCKS: usize = 12;

pub(crate) fn of_last_instruction(cfg: &Cfg, block: BlockId) -> Option<&Origin> {
    let (origins, last_byte) = (&cfg.source.origins, cfg.blocks[block].end.0.checked_sub(1)?);
    origins
        .get(origins.partition_point(|it| it.code.end <= last_byte))
        .filter(|it| it.code.start <= last_byte)
}

/// The position of the program's branch that `block` ends with, if it ends with one.
pub(crate) fn position_of_decision(cfg: &Cfg, block: BlockId) -> Option<u32> {
    of_last_instruction(cfg, block).filter(|it| it.kind == OriginKind::Branch).map(|it| it.position)
}

/// The origins on the way from `start`, up to its landmark.
fn way(cfg: &Cfg, start: BlockId) -> impl Iterator<Item = &Origin> {
    let onward = |&block: &BlockId| {
        match cfg.blocks[block].terminator {
            Terminator::Falls(next) | Terminator::Jumps(next) => Some(next),
            // This is a check that the compiler added, and its slow path lies later.
            Terminator::Branches { taken, otherwise, .. } => {
                let target = cfg.past_jumps(otherwise);
                Some(if block < taken && taken < target { taken } else { otherwise })
            }
            _ => None,
        }
        .filter(|next| next.index() < cfg.blocks.len())
    };
    let first = Some(start).filter(|start| start.index() < cfg.blocks.len());
    let blocks = std::iter::successors(first, onward).take(MOST_BLOCKS).map(|id| &cfg.blocks[id]);
    // A lone jump is the second half of the branch before it.
    let origins = blocks.filter(|block| block.only_jumps().is_none()).flat_map(|block| {
        let all = &cfg.source.origins;
        let later = &all[all.partition_point(|it| it.code.end <= block.start.0)..];
        later.iter().take_while(|it| it.code.start < block.end.0)
    });
    let mut is_past = false;
    origins.take_while(move |it| !std::mem::replace(&mut is_past, it.kind != OriginKind::Other))
}

/// The position of the first landmark from `start` on.
pub(crate) fn landmark(cfg: &Cfg, start: BlockId) -> Option<u32> {
    way(cfg, start).last().filter(|it| it.kind != OriginKind::Other).map(|it| it.position)
}

/// For the taken way and the other: how long after `position` its landmark comes, and its nearest
/// instruction of any kind. What lies before wraps round to the end.
fn distances(cfg: &Cfg, block: BlockId, position: u32) -> Option<[(u32, u32); 2]> {
    let Terminator::Branches { taken, otherwise, .. } = cfg.blocks[block].terminator else {
        return None;
    };
    Some([taken, otherwise].map(|start| {
        way(cfg, start).fold((u32::MAX, u32::MAX), |(_, nearest), origin| {
            let distance = origin.position.wrapping_sub(position + 1);
            let nearest = if origin.position > position { nearest.min(distance) } else { nearest };
            (if origin.kind == OriginKind::Other { u32::MAX } else { distance }, nearest)
        })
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
        match [taken.0 < reach, falls.0 < reach, taken.1 < reach, falls.1 < reach] {
            [true, false, ..] | [false, false, true, false] => true,
            [false, true, ..] | [false, false, false, true] => false,
            _ => return None,
        };
    Some(is_taken_straight == hint.goes_straight_on)
}
