//! Proves that aligned code means what its source meant.
//!
//! The checker reads the host's [`Code`], the [`Rules`] and the output bytes. From the pass it
//! takes one witness, the [`Segment`]s, and tests that. It sees no block, edge or request of the
//! pass, and decodes by other means.
//!
//! [`inventory`] follows control through the source, and so finds what is reached, and [`tables`] proves
//! where each table ends. An instruction that has a place in the output is a *node*. [`proof`] then shows:
//!
//! 1. the segments cover the source once, do not overlap in the output, and split no instruction;
//! 2. what was copied is the same but for its distances, and what was dropped is a jump, fill, or
//!    a jump through a table together with that table;
//! 3. from each node, under each outcome of the same test, control reaches the image of the same
//!    next node, and meets nothing on the way but NOPs, jumps and probes. Ahead of a jump through a
//!    table it may also meet tests of the index, each of which leads where the table would. If
//!    the table was dropped, [`cases`] shows the same for the indices that no test takes;
//! 4. each table entry and operand names the image of its old target;
//! 5. constants stay whole and aligned, and nothing lies inside a sequence that must stay whole.
//!
//! If moves were elided, [`moves`] first shows that the edited code does what the source did, and all of this is
//! then about the edited code.
//!
//! By induction on the nodes that run, both versions run the same ones in the same order.
//! [`requests`] shows that the boundaries asked for are met, [`probes`] that counting was asked for
//! and is relocated, and [`metadata`] judges moved offsets.

mod cases;
mod inventory;
mod loops;
mod metadata;
mod moves;
mod probes;
mod proof;
mod requests;
mod tables;

use crate::code::{Code, Mobility};
use crate::emit::Aligned;
use crate::error::CheckError;
use crate::ids::{OutputOffset, SourceOffset};
use crate::offset_set::OffsetSet;
use crate::offsets::{Fate, Segment};
use crate::policy::Rules;
use crate::relax::Start;
use inventory::{Inventory, TableJump};
pub use metadata::{Anchor, Tagged};
use std::time::{Duration, Instant};

/// Judges the pass's output. Reuse one to reuse its memory.
#[derive(Debug, Default)]
pub struct Checker {
    moves: moves::MoveChecker,
    inventory: Inventory,
    images: Images,
    proof: proof::Proof,
    requests: requests::Requests,
    time: Duration,
}

impl Checker {
    /// Judges `aligned` as the output for `code` under `rules`, laid out at `start`.
    pub fn check(
        &mut self,
        code: &Code,
        rules: &Rules,
        aligned: &Aligned,
        start: Start,
    ) -> Result<(), CheckError> {
        self.check_spaced(code, rules, aligned, start, 0)
    }

    /// The same where the host has asked for a `spacer` of so many bytes somewhere.
    pub(crate) fn check_spaced(
        &mut self,
        code: &Code,
        rules: &Rules,
        aligned: &Aligned,
        start: Start,
        spacer: u32,
    ) -> Result<(), CheckError> {
        let began = Instant::now();
        let verdict = self.prove(code, rules, aligned, start, spacer);
        self.time += began.elapsed();
        verdict
    }

    /// The time that it has taken since the last call.
    pub fn take_time(&mut self) -> Duration {
        std::mem::take(&mut self.time)
    }

    fn prove(
        &mut self,
        code: &Code,
        rules: &Rules,
        aligned: &Aligned,
        start: Start,
        spacer: u32,
    ) -> Result<(), CheckError> {
        let entry = match start {
            Start::At(offset) => offset + aligned.gap.len() as u64,
            Start::Hidden => 0,
        };
        if let Some(elision) = aligned.offsets.elision() {
            if !rules.elides_moves() || aligned.is_counting {
                return Err(CheckError::Changed(0));
            }
            self.moves.check(code, elision)?;
        }
        let code = aligned.offsets.elision().map_or(code, |elision| &elision.code);
        self.inventory.make(code)?;
        self.images.make(code, aligned)?;
        let drops_a_table =
            self.inventory.dispatches.iter().any(|it| self.images.is_dropped(it.at));
        if aligned.is_counting || drops_a_table {
            self.inventory.find_edge_ends(code);
        }
        self.images.judge_claims(code, aligned)?;
        self.images.follow_dropped(code, &self.inventory)?;
        let case = Case { code, aligned, entry, inventory: &self.inventory, images: &self.images };
        probes::check(case, rules)?;
        let has_max_skip = code.requests.iter().any(|(at, request)| {
            *at > 0 && (request.max_skip.is_some() || request.extent.end().is_some())
        });
        self.proof.make(
            case,
            rules.aligns_blocks_by_kind() || !rules.guards().is_empty() || has_max_skip,
        )?;
        self.requests.check(case, rules, &self.proof, spacer)?;
        tracing::debug!(segments = aligned.segments.len(), "accepted");
        Ok(())
    }
}

/// What is being judged.
#[derive(Clone, Copy)]
struct Case<'a> {
    code: &'a Code,
    aligned: &'a Aligned,
    /// The address of the output's first byte, as far as it is known.
    entry: u64,
    inventory: &'a Inventory,
    images: &'a Images,
}

/// The witness, once it is seen to be a one-to-one map.
#[derive(Debug, Default)]
struct Images {
    /// The segments in source order, then an empty one for the end. A dropped one's output is
    /// not the pass's claim, but the image of the node that it leads to. Only for a dropped table does the
    /// claim stand, as the place where the proof of its tests begins.
    segments: Vec<Segment>,
    starts: OffsetSet,
    /// The indices of those that were kept, in output order.
    kept: Vec<u32>,
    /// For the dropped ones, whether they have been followed: not, in progress, or to a node.
    states: Vec<u8>,
    path: Vec<usize>,
    /// Each dispatch that was dropped, with its table. Sorted.
    replaced: Vec<std::ops::Range<u32>>,
}

impl Images {
    fn make(&mut self, code: &Code, aligned: &Aligned) -> Result<(), CheckError> {
        let size = SourceOffset(code.size());
        let new_size = OutputOffset(aligned.bytes.len() as u32);
        self.starts.reset(size.0);
        for Segment { source, .. } in &aligned.segments {
            if source.is_empty() || source.end > size || self.starts.contains(source.start.0) {
                return Err(CheckError::Changed(source.start.0));
            }
            self.starts.insert(source.start.0);
        }
        self.starts.insert(size.0);
        self.starts.index();
        let end = Segment { source: size..size, output: new_size..new_size, fate: Fate::Copied };
        crate::ids::refill(&mut self.segments, aligned.segments.len() + 1, end);
        self.kept.clear();
        let mut written = OutputOffset(0);
        for segment @ Segment { source, output, fate } in &aligned.segments {
            let index = self.starts.rank(source.start.0);
            self.segments[index] = segment.clone();
            if *fate != Fate::Dropped {
                let is_in_place = written <= output.start
                    && output.start < output.end
                    && output.end <= new_size
                    && code
                        .arch
                        .instruction_boundary()
                        .holds(output.start.0.wrapping_sub(source.start.0).into())
                    && (*fate != Fate::Copied
                        || output.end - output.start == source.end - source.start);
                if !is_in_place {
                    return Err(CheckError::Changed(source.start.0));
                }
                written = output.end;
                self.kept.push(index as u32);
            }
        }
        let mut covered = SourceOffset(0);
        let hole = self
            .segments
            .iter()
            .find(|it| std::mem::replace(&mut covered, it.source.end) != it.source.start);
        hole.map_or(Ok(()), |segment| Err(CheckError::Changed(segment.source.start.0)))
    }

    /// Hosts leave their metadata alone when the offset map says that nothing moved, and unsorted when it
    /// says that the order stands. So check both claims.
    fn judge_claims(
        &self,
        code: &Code,
        Aligned { offsets, .. }: &Aligned,
    ) -> Result<(), CheckError> {
        let has_moved = |it: &&Segment| {
            (it.source.start.0, it.source.end.0) != (it.output.start.0, it.output.end.0)
        };
        if offsets.is_identity()
            && let Some(moved) = self.segments.iter().find(has_moved)
        {
            return Err(CheckError::MovedMetadata(moved.source.start.0));
        }
        let may_reorder = offsets.is_reordered()
            && code.mobility != Mobility::Fixed
            && code.arch.target().keeps_order.is_none();
        // The prologue's unwind rules hold for all that follows it, so it stays first in any order.
        let entry =
            self.kept.first().filter(|&&first| first > 0 && self.segments[0].fate != Fate::Dropped);
        let early = || {
            self.kept
                .array_windows()
                .find(|[first, second]| first > second && !may_reorder)
                .map(|[first, _]| first)
        };
        entry.or_else(early).map_or(Ok(()), |&index| {
            Err(CheckError::Reordered(self.segments[index as usize].source.start.0))
        })
    }

    /// Reads each dropped segment, and finds the node that control goes on to from it.
    fn follow_dropped(&mut self, code: &Code, inventory: &Inventory) -> Result<(), CheckError> {
        const FOLLOWING: u8 = 1;
        const FOLLOWED: u8 = 2;
        crate::ids::refill(&mut self.states, self.segments.len(), 0);
        self.path.clear();
        self.replaced.clear();
        for &TableJump { at, table, .. } in &inventory.dispatches {
            if self.is_dropped(at) {
                let index =
                    self.judge_dropped_table(code, inventory, at, &inventory.tables[table])?;
                self.states[index..index + 2].fill(FOLLOWED);
            }
        }
        for first in 0..self.segments.len() {
            let mut index = first;
            let mut at = self.segments[first].source.start;
            while self.segments[index].fate == Fate::Dropped && self.states[index] != FOLLOWED {
                // A cycle of jumps is an endless loop, which must not vanish.
                if std::mem::replace(&mut self.states[index], FOLLOWING) == FOLLOWING {
                    return Err(CheckError::Changed(at.0));
                }
                self.path.push(index);
                at = inventory.beyond_dropped(code, self.segments[index].source.clone())?;
                index = self.starts.rank(at.0);
            }
            while let Some(index) = self.path.pop() {
                let image = self.of(at);
                self.segments[index].output = image..image;
                self.states[index] = FOLLOWED;
            }
        }
        Ok(())
    }

    #[inline]
    fn is_dropped(&self, at: SourceOffset) -> bool {
        self.segment(at).fate == Fate::Dropped
    }

    /// The segment that holds `at`, which must lie in the function or at its end.
    #[inline]
    fn segment(&self, at: SourceOffset) -> &Segment {
        &self.segments[self.starts.rank(at.0)]
    }

    /// The image of the byte at `at`, or if that was dropped, of the next node.
    #[inline]
    fn of(&self, at: SourceOffset) -> OutputOffset {
        let Segment { source, output, .. } = self.segment(at);
        (output.start + (at - source.start)).min(output.end)
    }
}
