//! Finds a size for each branch and a pad for each block, such that all of them agree.
//!
//! Pads depend on branch sizes and the reverse, so this is a fixed point: place the blocks,
//! widen the branches that miss, and place again. Once that has settled, loops are fitted,
//! and fitted anew whenever their pads make another branch miss.
//!
//! Terminates: a branch only ever widens, and the size that a size-dependent request has
//! seen only ever grows, so every round but the last uses up one of finitely many steps.
//!
//! Linear: a chain in which each widening forces the next would take one round per branch.
//! After [`PATIENT_ROUNDS`], we widen at once every branch that could miss under any pads,
//! after which none can.

use crate::fit::{Fitter, Subject};
use crate::function::{Block, Function};
use crate::plan::{Placement, Plan};
use crate::policy::BranchSizes;
use crate::{Boundary, Error, Extent, MAX_OUTPUT_BYTES, Request, Start, shift};
use std::ops::Range;

/// Compiled programs settle in a handful of rounds; this leaves room to spare.
const PATIENT_ROUNDS: u32 = 24;

/// Where one block goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    /// [`Layout::base`] plus all that comes before it.
    pub start: u32,
    pub size: u32,
    /// Bytes before it that fit a loop. They come ahead of the pad that its requests make.
    pub lead: u8,
    /// Whether its branch is long because it must be.
    pub is_long: bool,
    /// Whether its branch is long only to fit a loop.
    pub is_stretched: bool,
}

impl Slot {
    pub fn end(&self) -> u32 {
        self.start + self.size
    }
}

/// The settled position of every block.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    /// The address of the first free byte, modulo the largest boundary.
    pub base: u32,
    pub slots: Vec<Slot>,
    /// The plan's placements, with size-dependent requests made definite.
    pub placements: Vec<Placement>,
    /// The boundary that the section, or with a hidden offset the function, must lie on.
    pub alignment: Boundary,
    /// The block that a benchmark's shift comes before, and its size.
    shift: (usize, u32),
    /// The blocks that have a lead or a stretched branch.
    fitted: Vec<usize>,
}

impl Layout {
    pub fn relax(
        &mut self,
        subject: Subject,
        plan: &Plan,
        fitter: &mut Fitter,
    ) -> Result<(), Error> {
        self.begin(subject, plan);
        self.settle(subject, plan, None)?;
        if fitter.begin(subject, self) {
            self.settle(subject, plan, Some(fitter))?;
        }
        Ok(())
    }

    fn settle(
        &mut self,
        subject: Subject,
        plan: &Plan,
        mut fitter: Option<&mut Fitter>,
    ) -> Result<(), Error> {
        let function = subject.function;
        for round in 0.. {
            let boundaries = self.placements.iter().map(|placement| placement.request.boundary);
            self.alignment = boundaries.max().unwrap_or_default();
            if let Some(fitter) = &mut fitter {
                self.alignment = fitter.plan(subject, self).max(self.alignment);
            }
            self.place()?;
            let grew = self.grow_extents(function, plan);
            let widened = self.widen_misses(function);
            if !grew && !widened {
                tracing::debug!(rounds = round + 1, "relaxed");
                break;
            }
            if round == PATIENT_ROUNDS {
                self.widen_for_worst_case(
                    function,
                    plan,
                    if fitter.is_some() { u8::MAX } else { 0 },
                );
            }
        }
        Ok(())
    }

    /// Leaves every block where the source has it.
    pub fn keep(&mut self, function: &Function) {
        self.slots.clear();
        self.slots.extend(function.blocks.iter().map(|block| Slot {
            start: block.start,
            size: block.end - block.start,
            ..Slot::default()
        }));
    }

    /// The size of the pad that `group` asks for before its block, when the first free byte
    /// is at `address`.
    #[inline]
    pub fn gap(group: &[Placement], address: u32) -> u32 {
        Self::deciding(group, address).map_or(0, |(_, gap)| gap)
    }

    /// That pad's size, and the placement that decides it. Of the requests within their max
    /// skip, the one that needs most also meets the rest. The JCC rule judges the outcome.
    #[inline]
    pub fn deciding(group: &[Placement], address: u32) -> Option<(&Placement, u32)> {
        let gap = |placement: &Placement, address: u32| {
            let Request { boundary, max_skip, .. } = placement.request;
            let gap = boundary.gap(address.wrapping_sub(placement.residue));
            if max_skip.is_none_or(|most| gap <= most) { gap } else { 0 }
        };
        let (mut decided, mut guard) = (None, None);
        for placement in group {
            if let Extent::Clear(_) = placement.request.extent {
                guard = Some(placement);
            } else if gap(placement, address) > decided.map_or(0, |(_, most)| most) {
                decided = Some((placement, gap(placement, address)));
            }
        }
        let so_far = decided.map_or(0, |(_, gap)| gap);
        let guarded = guard.map(|guard| (guard, so_far + gap(guard, address + so_far)));
        guarded.filter(|&(_, gap)| gap > so_far).or(decided)
    }

    /// The size of `blocks`, without their pads.
    pub fn size(&self, blocks: Range<usize>) -> u32 {
        self.slots[blocks].iter().map(|slot| slot.size).sum()
    }

    /// Their size with the pads between them.
    pub fn span(&self, blocks: Range<usize>) -> u32 {
        self.slots[blocks.end - 1].end() - self.slots[blocks.start].start
    }

    /// What their span would be if they began at `start`.
    pub fn span_from(&self, blocks: Range<usize>, start: u32) -> u32 {
        let (mut address, mut next) = (start, blocks.start);
        for group in self.placements_within(blocks.clone()).chunk_by(|a, b| a.block == b.block) {
            address += self.size(next..group[0].block as usize);
            address += Self::gap(group, address);
            next = group[0].block as usize;
        }
        address + self.size(next..blocks.end) - start
    }

    /// The placements on all but the first of `blocks`.
    pub fn placements_within(&self, blocks: Range<usize>) -> &[Placement] {
        let from = |block| self.placements.partition_point(|it| (it.block as usize) < block);
        &self.placements[from(blocks.start + 1)..from(blocks.end)]
    }

    /// The size of a benchmark's shift, if that comes before one of `blocks`.
    pub fn shift_among(&self, blocks: Range<usize>) -> u32 {
        if blocks.contains(&self.shift.0) { self.shift.1 } else { 0 }
    }

    /// Puts a pad of less than a line before `block`.
    pub fn lead(&mut self, block: usize, bytes: u32) {
        self.slots[block].lead = bytes as u8;
        self.fitted.push(block);
    }

    /// Leaves a branch long although it would reach.
    pub fn stretch(&mut self, index: usize, block: &Block) {
        self.slots[index] =
            Slot { size: block.size(true), is_stretched: true, ..self.slots[index] };
        self.fitted.push(index);
    }

    /// Takes back every lead and stretch.
    pub fn unfit(&mut self, function: &Function) {
        for index in self.fitted.drain(..) {
            let slot = &mut self.slots[index];
            *slot = Slot {
                size: function.blocks[index].size(slot.is_long),
                lead: 0,
                is_stretched: false,
                ..*slot
            };
        }
    }

    fn begin(&mut self, Subject { code, function, loops, rules, start }: Subject, plan: &Plan) {
        let unit = code.arch.instruction_boundary().bytes();
        let site = (code.shift > 0).then(|| shift::site(function, loops)).flatten();
        self.shift = site.map_or((0, 0), |block| (block, u32::from(code.shift) / unit * unit));
        self.fitted.clear();
        self.base = match start {
            Start::At(offset) => (offset % u64::from(Boundary::MAX.bytes())) as u32,
            Start::Hidden => 0,
        };
        self.slots.clear();
        let mut address = 0;
        self.slots.extend(function.blocks.iter().map(|block| {
            let is_long = block.branch.is_some_and(|branch| match rules.branch_sizes() {
                BranchSizes::Keep => branch.len == branch.sizes[1],
                BranchSizes::Short => false,
                BranchSizes::ShortInPlace => {
                    let distance = i64::from(function.blocks[branch.target as usize].start)
                        - i64::from(block.end);
                    !branch.short_field.reaches(0, distance)
                }
                BranchSizes::Long => true,
            });
            let slot =
                Slot { start: address, size: block.size(is_long), is_long, ..Slot::default() };
            address = slot.end();
            slot
        }));
        self.size_requests(function, plan);
    }

    /// Takes the plan's requests, made definite for the present sizes.
    pub fn size_requests(&mut self, function: &Function, plan: &Plan) {
        self.placements.clone_from(&plan.placements);
        for Placement { request, .. } in &mut self.placements {
            match request.extent {
                Extent::Any => {}
                Extent::Proportional(_) => request.boundary = Boundary::NONE,
                Extent::Limited(_) | Extent::Clear(_) => request.max_skip = Some(0),
            }
        }
        self.grow_extents(function, plan);
    }

    fn place(&mut self) -> Result<(), Error> {
        let (mut address, (shifted, shift)) = (self.base, self.shift);
        let mut groups = self.placements.chunk_by(|a, b| a.block == b.block).peekable();
        for (index, slot) in (0..).zip(&mut self.slots) {
            address += u32::from(slot.lead) + if index == shifted as u32 { shift } else { 0 };
            if let Some(group) = groups.next_if(|group| group[0].block == index) {
                address += Self::gap(group, address);
                if address > MAX_OUTPUT_BYTES {
                    return Err(Error::OutputTooLarge);
                }
            }
            slot.start = address;
            address += slot.size;
        }
        Ok(())
    }

    /// Lets each size-dependent request see its body's current size.
    fn grow_extents(&mut self, function: &Function, plan: &Plan) -> bool {
        let mut grew = false;
        for (now, wanted) in self.placements.iter_mut().zip(&plan.placements) {
            let last = match wanted.request.extent {
                Extent::Any => continue,
                Extent::Clear(end) if function.blocks[now.block as usize].end == end => {
                    now.block as usize
                }
                Extent::Proportional(end) | Extent::Limited(end) | Extent::Clear(end) => {
                    function.block_from(end).saturating_sub(1)
                }
            };
            let size = self.slots[last].end().saturating_sub(self.slots[now.block as usize].start);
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

    fn widen_misses(&mut self, function: &Function) -> bool {
        let mut widened = false;
        for (index, block) in function.blocks.iter().enumerate() {
            let slot = self.slots[index];
            if let Some(branch) = block.branch.filter(|_| !slot.is_long && !slot.is_stretched) {
                let target = self.slots[branch.target as usize].start;
                widened |= self.widen_unless_reaching(
                    index,
                    block,
                    i64::from(target) - i64::from(slot.end()),
                );
            }
        }
        widened
    }

    /// `distance` is from the end of the short branch.
    #[inline]
    fn widen_unless_reaching(&mut self, index: usize, block: &Block, distance: i64) -> bool {
        let Some(branch) = block.branch else { return false };
        let short = branch.sizes[0];
        if branch.short_field.reaches(short.into(), distance + i64::from(short)) {
            return false;
        }
        self.slots[index] = Slot { size: block.size(true), is_long: true, ..self.slots[index] };
        true
    }

    fn widen_for_worst_case(&mut self, function: &Function, plan: &Plan, longest_lead: u8) {
        let unit = i64::from(function.arch.instruction_boundary().bytes());
        let mut starts = vec![i64::from(longest_lead); function.blocks.len()];
        starts[self.shift.0] += i64::from(self.shift.1);
        for placement in &plan.placements {
            starts[placement.block as usize] +=
                i64::from(placement.request.boundary.bytes()) - unit;
        }
        let mut address = 0;
        for (start, block) in starts.iter_mut().zip(&function.blocks) {
            *start += address;
            address = *start + i64::from(block.size(true));
        }
        for (index, block) in function.blocks.iter().enumerate() {
            if let Some(branch) = block.branch {
                let end = starts[index] + i64::from(block.size(false));
                let slack = if branch.target as usize > index {
                    i64::from(branch.sizes[1] - branch.sizes[0])
                } else {
                    0
                };
                self.widen_unless_reaching(
                    index,
                    block,
                    starts[branch.target as usize] - end - slack,
                );
            }
        }
    }
}
