//! Turns rules into requests on blocks.

use crate::dominance::refill;
use crate::fit::Fitting;
use crate::function::{Function, Seam};
use crate::loops::Loops;
use crate::{Boundary, Cause, Code, Error, Extent, Origin, Request, Rules, Setting, SpanKind};
use std::cmp::Reverse;

/// A request on one block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub block: u32,
    pub request: Request,
    /// The offset from the boundary to aim for. Constants may have one.
    pub residue: u32,
}

/// What a block is, as far as alignment flags tell blocks apart.
#[derive(Clone, Copy, Debug, Default)]
struct Kind {
    is_loop_top: bool,
    /// Whether the compiler's block before it has an edge to it.
    succeeds_previous: bool,
}

/// Every request on a function's blocks.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Sorted by block, then largest boundary first.
    pub placements: Vec<Placement>,
    kinds: Vec<Kind>,
    previous_leader: Vec<u32>,
}

impl Plan {
    pub fn make(
        &mut self,
        code: &Code,
        function: &Function,
        loops: &Loops,
        rules: &Rules,
    ) -> Result<(), Error> {
        self.placements.clear();
        if function.blocks.is_empty() {
            return Ok(());
        }
        self.classify(function, loops);
        if rules.asks_for(Setting::NoFallthroughBlocks) {
            self.find_successions(function);
        }
        self.place_entry(code, rules);
        if rules.fitting() == Some(Fitting::Adaptive) && !loops.all.is_empty() && code.len() > 16 {
            self.push(0, Request::new(Fitting::Adaptive.line()).by(Setting::Fit));
        }
        self.place_blocks(code, function, rules);
        self.place_found(code, function, rules);
        self.place_host_requests(code, function)?;
        self.placements
            .sort_by_key(|placement| (placement.block, Reverse(placement.request.boundary)));
        Ok(())
    }

    /// The heading that a pad before `block` is counted under.
    pub fn cause(&self, function: &Function, block: usize, setting: Setting) -> Cause {
        match setting {
            _ if block == 0 => Cause::Function,
            _ if !function.blocks[block].is_code() => Cause::Constant,
            Setting::Jumps | Setting::NoFallthroughBlocks if !self.kinds[block].is_loop_top => {
                Cause::JumpTarget
            }
            Setting::Fit => Cause::Loop,
            Setting::Labels | Setting::AllBlocks | Setting::Branches | Setting::Shift => {
                Cause::Block
            }
            _ if self.kinds[block].is_loop_top => Cause::Loop,
            _ if !function.is_fallen_into(block) => Cause::JumpTarget,
            _ => Cause::Block,
        }
    }

    pub fn classify(&mut self, function: &Function, loops: &Loops) {
        refill(&mut self.kinds, function.blocks.len(), Kind::default());
        for found in &loops.all {
            self.kinds[found.top as usize].is_loop_top = true;
        }
    }

    fn find_successions(&mut self, function: &Function) {
        let mut leader = 0;
        self.previous_leader.clear();
        self.previous_leader.extend((0..).zip(&function.blocks).map(|(index, block)| {
            let previous = leader;
            if block.seam == Seam::Leader {
                leader = index;
            }
            previous
        }));
        for &(from, to) in &function.edges {
            self.kinds[to as usize].succeeds_previous |=
                (self.previous_leader[to as usize]..to).contains(&from);
        }
    }

    fn push(&mut self, block: usize, request: Request) {
        self.placements.push(Placement { block: block as u32, request, residue: 0 });
    }

    fn place_entry(&mut self, code: &Code, rules: &Rules) {
        let required = code.alignment.max(code.arch.instruction_boundary());
        for &request in rules.requests().iter().filter(|request| request.setting.is_for_functions())
        {
            let extent = match request.extent {
                Extent::Any | Extent::Clear(_) => Extent::Any,
                Extent::Proportional(_) => Extent::Proportional(code.len()),
                Extent::Limited(_) => Extent::Limited(code.len()),
            };
            self.push(0, Request { extent, ..request });
        }
        self.push(0, Request::new(required).by(Setting::Required));
    }

    fn place_blocks(&mut self, code: &Code, function: &Function, rules: &Rules) {
        let for_blocks =
            || rules.requests().iter().filter(|request| !request.setting.is_for_functions());
        for (index, block) in function.blocks.iter().enumerate() {
            if block.data == Some(SpanKind::Constants) && block.seam != Seam::Glued {
                let boundary = code.constant_boundary();
                let request = Request::new(boundary).by(Setting::Required);
                self.placements.push(Placement {
                    block: index as u32,
                    request,
                    residue: block.start % boundary.bytes(),
                });
            }
            if block.is_guarded && block.seam != Seam::Glued {
                let request = Request::new(Boundary::covering(32)).by(Setting::Branches);
                self.push(index, Request { extent: Extent::Clear(block.end), ..request });
            }
            if block.seam != Seam::Leader {
                continue;
            }
            let Kind { is_loop_top, succeeds_previous } = self.kinds[index];
            let only_jumped_to = index > 0 && block.is_target && !function.is_fallen_into(index);
            for &request in for_blocks() {
                let applies = match request.setting {
                    Setting::Loops => is_loop_top,
                    Setting::Jumps => only_jumped_to,
                    Setting::Labels => block.is_target,
                    Setting::NoFallthroughBlocks => only_jumped_to && !succeeds_previous,
                    // A block that nothing reaches is not worth a pad.
                    _ => index == 0 || block.is_target || function.is_fallen_into(index),
                };
                if applies {
                    self.push(index, request);
                }
            }
        }
    }

    /// Asks again for the alignments that a binary's padding shows.
    fn place_found(&mut self, code: &Code, function: &Function, rules: &Rules) {
        let Origin::Binary { address, gap, limit } = code.origin else { return };
        for (index, block) in
            function.blocks.iter().enumerate().filter(|(_, block)| block.is_code())
        {
            // GCC gives a loop's alignment to any hot label that is also fallen into.
            let (setting, padding) = match index {
                0 => (Setting::Functions, gap),
                _ if function.is_fallen_into(index) => {
                    (Setting::Loops, function.padding_before(index))
                }
                _ => (Setting::Jumps, function.padding_before(index)),
            };
            if rules.keeps_found(setting) && (index == 0 || padding > 0) {
                // A pad shows only a lower bound. Compilers mostly ask for 16 bytes.
                let address = address + u64::from(block.start);
                let likely = Boundary::of_address(address).min(limit).min(Boundary::covering(16));
                let boundary = likely.max(Boundary::covering(padding + 1));
                let (request, residue) =
                    (Request::new(boundary).by(Setting::Found), address as u32 % boundary.bytes());
                self.placements.push(Placement { block: index as u32, request, residue });
            }
        }
    }

    fn place_host_requests(&mut self, code: &Code, function: &Function) -> Result<(), Error> {
        for &(offset, request) in &code.requests {
            let index = function.block_from(offset);
            match function
                .blocks
                .get(index)
                .filter(|block| block.start == offset && block.is_code())
            {
                None => return Err(Error::Misplaced(offset)),
                Some(block) if block.seam == Seam::Glued => {
                    return Err(Error::SplitsSequence(offset));
                }
                Some(_) if request.fill.is_some_and(|fill| !code.arch.accepts(fill)) => {
                    return Err(Error::PartialFill(offset));
                }
                Some(_) if request.boundary == Boundary::NONE => {}
                Some(_) => self.push(index, request),
            }
        }
        Ok(())
    }
}
