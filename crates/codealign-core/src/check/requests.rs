//! Shows that the boundaries which the host and the rules ask for are met.
//!
//! The blocks of each kind are found from the output's own jumps. Where a kind's edge is a matter
//! of taste, the checker asks for less than the plan gives, and never for more.

use super::proof::{Proof, Transfer};
use super::{Case, CheckError, loops};
use crate::arch::{Decoder, Flow, Guarded, Role};
use crate::boundary::Boundary;
use crate::ids::{OutputOffset, SourceOffset};
use crate::offset_set::OffsetSet;
use crate::offsets::{Fate, Segment};
use crate::policy::Rules;
use crate::request::{Extent, Request, Setting};

#[derive(Debug, Default)]
pub(super) struct Requests {
    /// The places in the output that something jumps to, and the tops of its loops.
    targets: OffsetSet,
    tops: OffsetSet,
    /// The targets that the block before them may jump to.
    near_targets: OffsetSet,
}

impl Requests {
    pub fn check(
        &mut self,
        case: Case,
        rules: &Rules,
        proof: &Proof,
        spacer: u32,
    ) -> Result<(), CheckError> {
        let Case { code, aligned, entry, images, .. } = case;
        // A spacer and the bytes that fit a loop come first, and a max skip counts from after them.
        let lead = spacer + rules.fitting().map_or(0, |fitting| fitting.line().bytes() - 1);
        let meets = |case, request, start, end| meets(case, proof, lead, request, start, end);
        if code.bytes.is_empty() {
            return Ok(());
        } else if aligned.alignment < code.alignment || !code.alignment.holds(entry) {
            return Err(CheckError::MissedBoundary(0));
        }
        for &(at, request) in &code.requests {
            let start = if at == 0 { OutputOffset(0) } else { images.of(SourceOffset(at)) };
            let end = request
                .extent
                .end()
                .filter(|&end| end < code.size())
                .map(|end| end_image(case, end));
            // A probe may stand between a block's pad and its code.
            if at == 0 || !aligned.is_counting {
                meets(case, request, start, end).ok_or(CheckError::MissedBoundary(at))?;
            }
        }
        // With a profile, a peer's preset passes over what is cold.
        let asked = || {
            rules
                .requests()
                .iter()
                .filter(|it| rules.profile().is_none() || rules.peer_of(it.setting).is_none())
        };
        for &request in
            asked().filter(|it| it.setting.is_for_functions() || it.setting == Setting::AllBlocks)
        {
            meets(case, request, OutputOffset(0), None).ok_or(CheckError::MissedBoundary(0))?;
        }
        if aligned.is_counting {
            return Ok(());
        }
        check_guards(case, rules, proof)?;
        if !rules.aligns_blocks_by_kind() {
            return Ok(());
        }
        self.find_targets(case, proof);
        self.tops.reset(aligned.bytes.len() as u32);
        if rules.asks_for(Setting::Loops) {
            self.find_tops(case, proof);
        }
        let mut follows_branch = false;
        let mut follows_dead_jump = false;
        for Segment { source, output, fate } in
            images.kept.iter().map(|&index| &images.segments[index as usize])
        {
            let at = output.start.0;
            let is_open = at > 0
                && case.inventory.starts.contains(source.start.0)
                && !proof.glued.contains(source.start.0);
            let is_target = self.targets.contains(at);
            let is_fallen_into = proof.fallen_into.contains(at);
            if is_open {
                for &request in asked() {
                    let applies = match request.setting {
                        Setting::Loops => self.tops.contains(at),
                        Setting::Jumps => is_target && !is_fallen_into,
                        Setting::Labels => is_target,
                        Setting::NoFallthroughBlocks => {
                            let is_near = follows_dead_jump || self.near_targets.contains(at);
                            is_target && !is_fallen_into && !is_near
                        }
                        Setting::AllBlocks => {
                            is_target || (follows_branch && is_fallen_into && *fate == Fate::Copied)
                        }
                        _ => false,
                    };
                    if applies {
                        meets(case, request, output.start, None)
                            .ok_or(CheckError::MissedBoundary(source.start.0))?;
                    }
                }
            }
            follows_branch = *fate == Fate::Rewritten;
            follows_dead_jump = follows_branch && !case.inventory.starts.contains(source.start.0);
        }
        Ok(())
    }

    fn find_targets(&mut self, Case { aligned, .. }: Case, proof: &Proof) {
        self.targets.reset(aligned.bytes.len() as u32);
        self.near_targets.reset(aligned.bytes.len() as u32);
        proof.transfers.iter().for_each(|it| self.targets.insert(it.to.0));
        for Transfer { from, to, .. } in proof.transfers.iter().filter(|it| it.from < it.to) {
            if self.targets.next_from(from.0 + 1) == Some(to.0) {
                self.near_targets.insert(to.0);
            }
        }
    }

    /// Finds natural loops among the segments, and marks the first of each in the output.
    fn find_tops(&mut self, Case { code, images, .. }: Case, proof: &Proof) {
        let node = |at: SourceOffset| {
            // The loops are those of the source, where a jump that was dropped may be a second entry.
            if images.segment(at).fate == Fate::Dropped && !code.irregularities.holds_padding {
                return (images.kept.len() + images.starts.rank(at.0)) as u32;
            }
            let image = images.of(at);
            let after = images
                .kept
                .partition_point(|&it| images.segments[it as usize].output.start <= image);
            after.saturating_sub(1) as u32
        };
        let is_retry = |from: SourceOffset, to: SourceOffset| {
            to <= from && (to.0 + 1..=from.0 + 1).all(|at| proof.glued.contains(at))
        };
        let ways = proof.edges.iter().filter(|&&(from, to)| {
            to.0 < images.segments[images.segments.len() - 1].source.end.0 && !is_retry(from, to)
        });
        let edges: Vec<_> = ways.map(|&(from, to)| (node(from), node(to))).collect();
        let mut places: Vec<_> =
            images.kept.iter().map(|&it| images.segments[it as usize].output.start.0).collect();
        places.resize(images.kept.len() + images.segments.len(), u32::MAX);
        for &(at, origin) in &proof.case_tests {
            let place = &mut places[node(origin) as usize];
            *place = at.0.min(*place);
        }
        loops::lowest_places(places, &edges)
            .into_iter()
            .filter(|&it| it != u32::MAX)
            .for_each(|top| self.tops.insert(top));
        // A loop through the entry has its top there, even if the entry was a jump and is gone.
        if images.segments[0].fate == Fate::Dropped {
            self.tops.remove(images.of(SourceOffset(0)).0);
        }
    }
}

fn end_image(Case { images, .. }: Case, end: u32) -> OutputOffset {
    let Segment { source, output, fate } = images.segment(SourceOffset(end.saturating_sub(1)));
    if *fate == Fate::Copied { output.start + (end - source.start.0) } else { output.end }
}

/// `Some` if the code from `start` to `end`, or to the function's end, meets `request` or is exempt.
fn meets(
    case @ Case { aligned, entry, .. }: Case,
    proof: &Proof,
    lead: u32,
    request: Request,
    start: OutputOffset,
    end: Option<OutputOffset>,
) -> Option<()> {
    let size = end.map_or(aligned.bytes.len() as u32, |end| end.0).saturating_sub(start.0);
    let (boundary, max_skip) = match request.extent {
        Extent::Any => (request.boundary, request.max_skip),
        Extent::Proportional(_) => {
            (request.boundary.min(Boundary::covering(size)), request.max_skip)
        }
        Extent::Limited(_) => {
            (request.boundary, Some(request.max_skip.unwrap_or(size).min(size.saturating_sub(1))))
        }
        Extent::Clear(_) => (request.boundary, Some(request.max_skip.unwrap_or(size).min(size))),
    };
    let gap = |address: u64| boundary.padding_at((address as u32).wrapping_sub(request.residue));
    let address = entry + u64::from(start.0);
    let is_exempt = |most| {
        let is_too_far = |padding: u32| {
            let needed = gap(address.wrapping_sub(padding.into()));
            needed > most || needed < lead.min(padding)
        };
        match start.0 {
            0 => is_too_far(aligned.gap.len() as u32),
            _ => ends_of_code_before(case, proof, start).any(|end| is_too_far(start.0 - end)),
        }
    };
    (aligned.alignment >= boundary && (gap(address) == 0 || max_skip.is_some_and(is_exempt)))
        .then_some(())
}

/// The places where the padding before `start` may begin: after the last segment, or after a jump or
/// a test that was added since.
fn ends_of_code_before(
    Case { code, aligned, images, .. }: Case,
    proof: &Proof,
    start: OutputOffset,
) -> impl Iterator<Item = u32> {
    let output = |&index: &u32| &images.segments[index as usize].output;
    let earlier = &images.kept[..images.kept.partition_point(|it| output(it).start < start)];
    let end = earlier.last().map_or(0, |last| output(last).end.0.min(start.0));
    // The proof does not follow a jump that only dead code leads to.
    let mut decoder = Decoder::without_short_cuts(code.arch, &aligned.bytes[..start.0 as usize]);
    let mut at = end;
    while let Some(nop) = decoder.decode(at).filter(|inst| inst.role == Role::Nop) {
        at += nop.len;
    }
    let after_jump =
        decoder.decode(at).filter(|inst| inst.flow == Flow::Jump).map(|jump| at + jump.len);
    (end..=start.0).filter(move |&at| at == end || proof.added_ends.contains(at)).chain(after_jump)
}

/// No guarded branch crosses or ends on 32 bytes.
fn check_guards(
    Case { code, aligned, entry, images, inventory }: Case,
    rules: &Rules,
    proof: &Proof,
) -> Result<(), CheckError> {
    let guards = rules.guards();
    if guards.is_empty() {
        return Ok(());
    }
    let Some(erratum) = &code.arch.target().jcc_erratum else { return Ok(()) };
    let crosses = |at: OutputOffset, len: u32| {
        aligned.alignment.bytes() < 32 || (entry + u64::from(at.0)) % 32 + u64::from(len) >= 32
    };
    let mut decoder = Decoder::without_short_cuts(code.arch, &aligned.bytes);
    // A fused partner that is inside a whole sequence takes the branch in with it.
    let is_open = |at: u32| !proof.glued.contains_any(at.saturating_sub(1)..at + 1);
    let sources = std::iter::successors(inventory.starts.next_from(0), |&at| {
        inventory.starts.next_from(at + 1)
    });
    for at in sources.filter(|&at| is_open(at)).map(SourceOffset) {
        let fate = images.segment(at).fate;
        let image = images.of(at);
        let is_astray = decoder.decode(image.0).is_some_and(|inst| {
            let is_guarded = (erratum.kind)(inst, &aligned.bytes[image.0 as usize..])
                .is_some_and(|kind| guards.has(kind));
            is_guarded
                && (inst.flow != Flow::Branch || fate == Fate::Rewritten)
                && crosses(image, inst.len)
        });
        if fate != Fate::Dropped && is_astray {
            return Err(CheckError::MissedBoundary(at.0));
        }
    }
    let is_added = |at: OutputOffset| {
        images
            .kept
            .binary_search_by_key(&at, |&it| images.segments[it as usize].output.start)
            .is_err()
    };
    let mut is_guarded = |at: OutputOffset| {
        let is_jump = decoder.decode(at.0).is_some_and(|inst| inst.flow == Flow::Jump);
        guards.has(if is_jump { Guarded::Jmp } else { Guarded::Jcc })
    };
    let mut added = proof.transfers.iter().filter(|it| is_added(it.from) && is_guarded(it.from));
    if added.any(|it| it.len.is_some_and(|len| crosses(it.from, len))) {
        Err(CheckError::MissedBoundary(0))
    } else {
        Ok(())
    }
}
