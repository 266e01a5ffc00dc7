//! Carries what is known of CLIF blocks across code generation, which keeps no block's identity.
//!
//! It does keep source locations. So the instructions that cannot leave a block are given a
//! location that stands for it, and their own is put back afterwards.

use super::cranelift_codegen::entity::SecondaryMap;
use super::cranelift_codegen::ir::{Block, Function, Inst, SourceLoc};
use super::machine_code::MachineCode;
use super::release::FIRST_MARK;
use codealign_core::Code;
use codealign_core::front_end::Tagged;

/// The `cold` marks and the weights of a function's blocks, on their way to a [`Pass`](super::Pass).
///
/// Call [`place`](Self::place), compile, call [`remove_from`](Self::remove_from), and give the marks
/// to [`Pass::set_marks`](super::Pass::set_marks). `AlignedModule` does so itself.
#[derive(Clone, Debug, Default)]
pub struct BlockMarks {
    marks: Vec<Mark>,
    calls: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
struct Mark {
    location: SourceLoc,
    is_cold: bool,
    weight: Option<u32>,
}

impl BlockMarks {
    /// Marks the blocks of `function` that are `cold`, or that have one of `weights`: how often
    /// each runs. The code that is generated does not change.
    pub fn place(function: &mut Function, weights: &[(Block, u32)]) -> Self {
        let mut weight_of = SecondaryMap::<Block, Option<u32>>::new();
        weights.iter().for_each(|&(block, weight)| weight_of[block] = Some(weight));
        let layout = &function.layout;
        let dfg = &function.dfg;
        let blocks =
            layout.blocks().filter(|&block| layout.is_cold(block) || weight_of[block].is_some());
        let stays = |&inst: &Inst| {
            let opcode = dfg.insts[inst].opcode();
            opcode.is_terminator() || opcode.is_call() || opcode.can_store() || opcode.can_trap()
        };
        let marked: Vec<_> = blocks
            .flat_map(|block| {
                layout.block_insts(block).filter(stays).map(move |inst| (block, inst))
            })
            .collect();
        let is_taken = |inst| {
            !function.srcloc(inst).is_default() && function.srcloc(inst).bits() >= FIRST_MARK
        };
        if marked.is_empty() || function.srclocs.keys().any(is_taken) {
            return Self::default();
        }
        let calls = layout.entry_block().and_then(|entry| weight_of[entry]);
        function.params.ensure_base_srcloc(SourceLoc::new(0));
        let mark = |((block, inst), number)| {
            let location = function.srcloc(inst);
            function.set_srcloc(inst, SourceLoc::new(number));
            Mark { location, is_cold: function.layout.is_cold(block), weight: weight_of[block] }
        };
        Self { marks: marked.into_iter().zip(FIRST_MARK..).map(mark).collect(), calls }
    }

    /// Gives the instructions of `function` their own source locations again.
    pub fn remove_from(&self, function: &mut Function) {
        for inst in function.srclocs.keys().take_while(|_| !self.is_empty()) {
            if let Some(mark) = self.at(function.srcloc(inst).bits()) {
                function.set_srcloc(inst, mark.location);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    fn at(&self, location: u32) -> Option<&Mark> {
        self.marks.get(location.checked_sub(FIRST_MARK)? as usize)
    }

    /// Adds to `code` what the marks in `machine` say.
    pub(super) fn describe(&self, machine: &MachineCode, code: &mut Code) {
        code.weights.extend(self.calls.map(|calls| (0, calls)));
        for &Tagged { start, tag, .. } in
            machine.source_ranges.iter().take_while(|_| !self.is_empty())
        {
            let Some(mark) = self.at(tag) else { continue };
            let block = machine.block_starts
                [..machine.block_starts.partition_point(|&it| it <= start)]
                .last()
                .map_or(start, |&it| it);
            code.weights.extend(mark.weight.map(|weight| (block, weight)));
            // Cranelift puts every cold block after all the others.
            if mark.is_cold && code.cold.is_empty() {
                code.cold.push(block..code.size());
            }
        }
    }

    /// Gives the source ranges of `machine` their own locations again.
    pub(super) fn remove_from_ranges(&self, machine: &mut MachineCode) {
        for Tagged { tag: location, .. } in
            machine.source_ranges.iter_mut().take_while(|_| !self.is_empty())
        {
            *location = self.at(*location).map_or(*location, |mark| mark.location.bits());
        }
    }
}
