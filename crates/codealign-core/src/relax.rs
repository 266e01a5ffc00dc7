//! Finds a form for each branch and a pad for each piece, such that all of them agree.
//!
//! Pads depend on branch sizes and the reverse, so this is a fixed point: place the pieces,
//! widen the branches that miss, and place again.
//!
//! Terminates: a branch only ever widens, and the size that a size-dependent request has
//! seen only ever grows, so every round but the last uses up one of finitely many steps.
//!
//! Linear: a chain in which each widening forces the next would take one round per branch.
//! After [`PATIENT_ROUNDS`], we widen at once every branch that could miss under any pads,
//! after which none can.

use crate::boundary::Boundary;
use crate::error::Error;
use crate::ids::OutputOffset;
use crate::limits::MAX_OUTPUT_BYTES;
use crate::plan::{PlacedRequest, Plan, Spacer};
use crate::policy::BranchSizes;
use crate::request::{Extent, Request};
use crate::sequence::{Branch, Piece, Sequence};
use std::ops::Range;

/// Compiled programs settle in a handful of rounds; this leaves room to spare.
const PATIENT_ROUNDS: u32 = 24;

/// What is known of where a function will start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The first free offset in its section is this. The pass chooses the gap.
    At(u64),
    /// The host will put it on any boundary that the pass names.
    Hidden,
}

/// Where one piece goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    /// Its address: [`Layout::base`] plus all that comes before it.
    pub start: u32,
    pub size: u32,
    /// Bytes before it that fit a loop. They come ahead of the pad that its requests make.
    pub lead: u8,
    /// The form that its branch needs.
    pub form: u8,
    /// Whether its branch takes the next form, only to fit a loop.
    pub is_stretched: bool,
}

impl Slot {
    pub fn end(&self) -> u32 {
        self.start + self.size
    }

    pub fn written_form(&self) -> u8 {
        self.form + u8::from(self.is_stretched)
    }
}

/// The settled position of every piece.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    /// The address of the first free byte, modulo the largest boundary.
    pub base: u32,
    /// Whether the host hides the function's offset.
    pub is_hidden: bool,
    /// Whether something comes before the function in its section, so that it can have a gap.
    pub has_gap: bool,
    pub slots: Vec<Slot>,
    /// The plan's requests, with size-dependent requests made definite.
    pub placed_requests: Vec<PlacedRequest>,
    /// The boundary that the section, or with a hidden offset the function, must lie on.
    pub alignment: Boundary,
    spacer: Spacer,
    /// The pieces that have a lead or a stretched branch.
    fitted: Vec<usize>,
}

impl Layout {
    pub fn relax(
        &mut self,
        sequence: &Sequence,
        plan: &Plan,
        sizes: BranchSizes,
        start: Start,
    ) -> Result<(), Error> {
        self.spacer = plan.spacer;
        self.is_hidden = start == Start::Hidden;
        self.has_gap = matches!(start, Start::At(1..));
        self.fitted.clear();
        self.base = match start {
            Start::At(offset) => (offset % u64::from(Boundary::MAX.bytes())) as u32,
            Start::Hidden => 0,
        };
        self.slots.clear();
        let mut address = 0;
        self.slots.extend(sequence.pieces.iter().map(|piece| {
            let form = piece.branch.map_or(0, |branch| first_form(sequence, piece, branch, sizes));
            let slot = Slot { start: address, size: piece.size(form), form, ..Slot::default() };
            address = slot.end();
            slot
        }));
        self.size_requests(plan);
        self.settle(sequence, plan, 0, |_| Boundary::NONE)
    }

    /// Places and widens until nothing changes. Before each round, `adjust` may set leads of up to
    /// `longest_lead` and stretch branches; it returns the boundary that those rely on.
    pub fn settle(
        &mut self,
        sequence: &Sequence,
        plan: &Plan,
        longest_lead: u8,
        mut adjust: impl FnMut(&mut Self) -> Boundary,
    ) -> Result<(), Error> {
        for round in 0.. {
            let boundaries = self.placed_requests.iter().map(|placed| placed.request.boundary);
            self.alignment = boundaries.max().unwrap_or_default();
            self.alignment = adjust(self).max(self.alignment);
            self.place()?;
            let grew = self.grow_extents(plan);
            if !self.widen_misses(sequence) && !grew {
                tracing::debug!(rounds = round + 1, "relaxed");
                break;
            }
            if round == PATIENT_ROUNDS {
                self.widen_for_worst_case(sequence, plan, longest_lead);
            }
        }
        Ok(())
    }

    /// Leaves every piece where the source has it.
    pub fn keep(&mut self, sequence: &Sequence) {
        self.slots.clear();
        self.slots.extend(sequence.pieces.iter().map(|piece| Slot {
            start: piece.start.0,
            size: piece.source_end() - piece.start,
            ..Slot::default()
        }));
    }

    /// Takes the plan's requests, made definite for the present sizes.
    pub fn size_requests(&mut self, plan: &Plan) {
        self.placed_requests.clone_from(&plan.placed_requests);
        for PlacedRequest { request, .. } in &mut self.placed_requests {
            match request.extent {
                Extent::Any => {}
                Extent::Proportional(_) => request.boundary = Boundary::NONE,
                Extent::Limited(_) | Extent::Clear(_) => request.max_skip = Some(0),
            }
        }
        self.grow_extents(plan);
    }

    /// Where a piece starts, from the function's symbol.
    #[inline]
    pub fn offset(&self, position: usize) -> OutputOffset {
        OutputOffset(self.slots[position].start - self.slots[0].start)
    }

    /// The size of the pad that `group` asks for before its piece, when the first free byte
    /// is at `address`.
    #[inline]
    pub fn padding_at(group: &[PlacedRequest], address: u32) -> u32 {
        Self::deciding(group, address).map_or(0, |(_, gap)| gap)
    }

    /// That pad's size, and the request that decides it. Of the requests within their max
    /// skip, the one that needs most also meets the rest. The JCC rule judges the outcome.
    #[inline]
    pub fn deciding(group: &[PlacedRequest], address: u32) -> Option<(&PlacedRequest, u32)> {
        let gap = |placed: &PlacedRequest, address: u32| {
            let Request { boundary, max_skip, residue, .. } = placed.request;
            let gap = boundary.padding_at(address.wrapping_sub(residue));
            if max_skip.is_none_or(|most| gap <= most) { gap } else { 0 }
        };
        let mut decided = None;
        let mut guard = None;
        for placed in group {
            if let Extent::Clear(_) = placed.request.extent {
                guard = Some(placed);
            } else if gap(placed, address) > decided.map_or(0, |(_, most)| most) {
                decided = Some((placed, gap(placed, address)));
            }
        }
        let so_far = decided.map_or(0, |(_, gap)| gap);
        let guarded = guard.map(|guard| (guard, so_far + gap(guard, address + so_far)));
        guarded.filter(|&(_, gap)| gap > so_far).or(decided)
    }

    /// The size of `pieces`, without their pads.
    pub fn size(&self, pieces: Range<usize>) -> u32 {
        self.slots[pieces].iter().map(|slot| slot.size).sum()
    }

    /// The same, unless it is over `most`. The time that this takes is bounded by `most`.
    pub fn size_within(&self, pieces: Range<usize>, most: u32) -> Option<u32> {
        self.slots[pieces]
            .iter()
            .try_fold(0, |sum, slot| Some(sum + slot.size).filter(|&sum| sum <= most))
    }

    /// Their size with the pads between them.
    pub fn span(&self, pieces: Range<usize>) -> u32 {
        self.slots[pieces.end - 1].end() - self.slots[pieces.start].start
    }

    /// What their span would be if they began at `start`.
    pub fn span_from(&self, pieces: Range<usize>, start: u32) -> u32 {
        let mut address = start;
        let mut next = pieces.start;
        for group in self.requests_within(pieces.clone()).chunk_by(|a, b| a.position == b.position)
        {
            address += self.size(next..group[0].position as usize);
            address += Self::padding_at(group, address);
            next = group[0].position as usize;
        }
        address + self.size(next..pieces.end) - start
    }

    /// The requests on all but the first of `pieces`.
    pub fn requests_within(&self, pieces: Range<usize>) -> &[PlacedRequest] {
        let from =
            |position| self.placed_requests.partition_point(|it| (it.position as usize) < position);
        &self.placed_requests[from(pieces.start + 1)..from(pieces.end)]
    }

    /// The size of the spacer, if that comes before one of `pieces`.
    pub fn spacer_among(&self, pieces: Range<usize>) -> u32 {
        if pieces.contains(&self.spacer.position) { self.spacer.bytes } else { 0 }
    }

    /// Puts a pad of less than a line before a piece.
    pub fn lead(&mut self, position: usize, bytes: u32) {
        self.slots[position].lead = bytes as u8;
        self.fitted.push(position);
    }

    /// Gives a branch its next form although it would reach.
    pub fn stretch(&mut self, position: usize, piece: &Piece) {
        let slot = &mut self.slots[position];
        slot.size = piece.size(slot.form + 1);
        slot.is_stretched = true;
        self.fitted.push(position);
    }

    /// Takes back every lead and stretch.
    pub fn unfit(&mut self, sequence: &Sequence) {
        for position in self.fitted.drain(..) {
            let slot = &mut self.slots[position];
            slot.size = sequence.pieces[position].size(slot.form);
            slot.lead = 0;
            slot.is_stretched = false;
        }
    }

    fn place(&mut self) -> Result<(), Error> {
        let mut address = self.base;
        let spacer = self.spacer;
        let mut groups = self.placed_requests.chunk_by(|a, b| a.position == b.position).peekable();
        for (position, slot) in self.slots.iter_mut().enumerate() {
            address +=
                u32::from(slot.lead) + if position == spacer.position { spacer.bytes } else { 0 };
            if let Some(group) = groups.next_if(|group| group[0].position as usize == position) {
                address += Self::padding_at(group, address);
            }
            if address > MAX_OUTPUT_BYTES {
                return Err(Error::OutputTooLarge);
            }
            slot.start = address;
            address += slot.size;
        }
        Ok(())
    }

    /// Lets each size-dependent request see its body's current size.
    fn grow_extents(&mut self, plan: &Plan) -> bool {
        let mut grew = false;
        let sized = self
            .placed_requests
            .iter_mut()
            .zip(&plan.placed_requests)
            .filter(|(now, _)| now.request.extent != Extent::Any);
        for (now, wanted) in sized {
            let size = self.slots[now.last as usize]
                .end()
                .saturating_sub(self.slots[now.position as usize].start);
            let before = now.request;
            if let Extent::Proportional(_) = before.extent {
                now.request.boundary =
                    Boundary::covering(size).clamp(before.boundary, wanted.request.boundary);
            } else {
                let most = wanted.request.max_skip.unwrap_or(wanted.request.boundary.bytes());
                let is_limited = matches!(before.extent, Extent::Limited(_));
                now.request.max_skip =
                    before.max_skip.max(Some(size.saturating_sub(is_limited.into()).min(most)));
            }
            grew |= now.request != before;
        }
        grew
    }

    fn widen_misses(&mut self, sequence: &Sequence) -> bool {
        let mut widened = false;
        for (position, piece) in sequence.pieces.iter().enumerate() {
            if let Some(branch) = &piece.branch {
                let from = self.slots[position].start + piece.body_len;
                let distance =
                    i64::from(self.slots[branch.target as usize].start) - i64::from(from);
                widened |= self.widen_unless_reaching(position, piece, branch, distance);
            }
        }
        widened
    }

    /// A branch that no form takes that far is left for emission to refuse.
    #[inline]
    fn widen_unless_reaching(
        &mut self,
        position: usize,
        piece: &Piece,
        branch: &Branch,
        distance: i64,
    ) -> bool {
        let slot = &mut self.slots[position];
        let mut form = slot.written_form();
        while usize::from(form) + 1 < branch.forms.len()
            && !branch.forms[usize::from(form)].reaches(distance)
        {
            form += 1;
        }
        let widens = form > slot.written_form();
        if widens {
            slot.size = piece.size(form);
            slot.form = form;
            slot.is_stretched = false;
        }
        widens
    }

    fn widen_for_worst_case(&mut self, sequence: &Sequence, plan: &Plan, longest_lead: u8) {
        self.unfit(sequence);
        let unit = i64::from(sequence.arch.instruction_boundary().bytes());
        let mut starts = vec![i64::from(longest_lead); sequence.pieces.len()];
        starts[self.spacer.position] += i64::from(self.spacer.bytes);
        for placed in &plan.placed_requests {
            starts[placed.position as usize] += i64::from(placed.request.boundary.bytes()) - unit;
        }
        let longest = |piece: &Piece| {
            i64::from(piece.size(piece.branch.map_or(0, |it| it.forms.len() as u8 - 1)))
        };
        let mut address = 0;
        for (start, piece) in starts.iter_mut().zip(&sequence.pieces) {
            *start += address;
            address = *start + longest(piece);
        }
        for (position, piece) in sequence.pieces.iter().enumerate() {
            if let Some(branch) = &piece.branch {
                // If it keeps its form, it does not grow across its own path.
                let own_growth = longest(piece) - i64::from(self.slots[position].size);
                let slack = if branch.target as usize > position { own_growth } else { 0 };
                let distance =
                    starts[branch.target as usize] - starts[position] - i64::from(piece.body_len);
                self.widen_unless_reaching(position, piece, branch, distance - slack);
            }
        }
    }
}

/// The form that a branch starts from.
#[inline]
fn first_form(sequence: &Sequence, piece: &Piece, branch: Branch, sizes: BranchSizes) -> u8 {
    let longest = branch.forms.len() - 1;
    let form = match sizes {
        BranchSizes::Short => 0,
        BranchSizes::Long => longest,
        BranchSizes::Keep => {
            branch.forms.iter().position(|form| form.len == branch.source_len).unwrap_or(longest)
        }
        BranchSizes::ShortInPlace => {
            let target = sequence.pieces[branch.target as usize].start;
            let distance = i64::from(target.0) - i64::from(piece.source_end().0);
            branch
                .forms
                .iter()
                .position(|form| form.reaches(distance + i64::from(form.len)))
                .unwrap_or(longest)
        }
    };
    form as u8
}
