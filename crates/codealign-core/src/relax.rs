//! Finds a size for each branch and a pad for each block, such that all of them agree.
//!
//! Pads depend on branch sizes and the reverse, so this is a fixed point: place the blocks,
//! widen the branches that miss, and place again.
//!
//! Terminates: a branch only ever widens, and the size that a size-dependent request has
//! seen only ever grows, so every round but the last uses up one of finitely many steps.
//!
//! Linear: a chain in which each widening forces the next would take one round per branch.
//! After [`PATIENT_ROUNDS`], we widen at once every branch that could miss under any pads,
//! after which none can.

use crate::function::{Block, Function};
use crate::plan::{Placement, Plan};
use crate::policy::BranchSizes;
use crate::{Boundary, Error, Extent, MAX_OUTPUT_BYTES, Request, Rules, Start};

/// Compiled programs settle in a handful of rounds; this leaves room to spare.
const PATIENT_ROUNDS: u32 = 24;

/// Where one block goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    /// [`Layout::base`] plus all that comes before it.
    pub start: u32,
    pub size: u32,
    pub is_long: bool,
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
}

impl Layout {
    pub fn relax(
        &mut self,
        function: &Function,
        plan: &Plan,
        rules: &Rules,
        start: Start,
    ) -> Result<(), Error> {
        self.begin(function, plan, rules, start);
        for round in 0.. {
            self.place()?;
            let grew = self.grow_extents(function, plan);
            let widened = self.widen_misses(function);
            if !grew && !widened {
                tracing::debug!(rounds = round + 1, "relaxed");
                break;
            }
            if round == PATIENT_ROUNDS {
                self.widen_for_worst_case(function, plan);
            }
        }
        let boundaries = self.placements.iter().map(|placement| placement.request.boundary);
        self.alignment = boundaries.max().unwrap_or_default();
        Ok(())
    }

    /// Leaves every block where the source has it.
    pub fn keep(&mut self, function: &Function) {
        self.slots.clear();
        self.slots.extend(function.blocks.iter().map(|block| Slot {
            start: block.start,
            size: block.end - block.start,
            is_long: false,
        }));
    }

    /// The placement that decides the pad before `group`'s block, when the block before it
    /// ends at `address`, and that pad's size. Of the requests within their max skip, the
    /// one that needs most also meets the rest.
    #[inline]
    pub fn deciding(group: &[Placement], address: u32) -> Option<(&Placement, u32)> {
        let gaps = group.iter().filter_map(|placement| {
            let Request { boundary, max_skip, .. } = placement.request;
            let gap = boundary.gap(address.wrapping_sub(placement.residue));
            max_skip.is_none_or(|most| gap <= most).then_some((placement, gap))
        });
        gaps.min_by_key(|&(_, gap)| std::cmp::Reverse(gap))
    }

    fn begin(&mut self, function: &Function, plan: &Plan, rules: &Rules, start: Start) {
        self.base = match start {
            Start::At(offset) => (offset % u64::from(Boundary::MAX.bytes())) as u32,
            Start::Hidden { .. } => 0,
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
            let slot = Slot { start: address, size: block.size(is_long), is_long };
            address = slot.end();
            slot
        }));
        self.placements.clone_from(&plan.placements);
        for Placement { request, .. } in &mut self.placements {
            match request.extent {
                Extent::Any => {}
                Extent::Proportional(_) => request.boundary = Boundary::NONE,
                Extent::Limited(_) => request.max_skip = Some(0),
            }
        }
        self.grow_extents(function, plan);
    }

    fn place(&mut self) -> Result<(), Error> {
        let mut address = self.base;
        let mut groups = self.placements.chunk_by(|a, b| a.block == b.block).peekable();
        for (index, slot) in (0..).zip(&mut self.slots) {
            if let Some(group) = groups.next_if(|group| group[0].block == index) {
                address += Self::deciding(group, address).map_or(0, |(_, gap)| gap);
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
            let (Extent::Proportional(end) | Extent::Limited(end)) = wanted.request.extent else {
                continue;
            };
            let last = function.block_from(end).saturating_sub(1);
            let size = self.slots[last].end().saturating_sub(self.slots[now.block as usize].start);
            let before = now.request;
            if let Extent::Proportional(_) = before.extent {
                now.request.boundary =
                    Boundary::covering(size).clamp(before.boundary, wanted.request.boundary);
            } else {
                let most = wanted.request.max_skip.unwrap_or(wanted.request.boundary.bytes());
                now.request.max_skip = before.max_skip.max(Some(size.saturating_sub(1).min(most)));
            }
            grew |= now.request != before;
        }
        grew
    }

    fn widen_misses(&mut self, function: &Function) -> bool {
        let mut widened = false;
        for (index, block) in function.blocks.iter().enumerate() {
            let slot = self.slots[index];
            if let Some(branch) = block.branch.filter(|_| !slot.is_long) {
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

    fn widen_for_worst_case(&mut self, function: &Function, plan: &Plan) {
        let unit = i64::from(function.arch.instruction_boundary().bytes());
        let mut starts = vec![0; function.blocks.len()];
        for placement in &plan.placements {
            let start = &mut starts[placement.block as usize];
            *start = (i64::from(placement.request.boundary.bytes()) - unit).max(*start);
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
