//! Finds which halves of which locations are yet to be read, and drops the moves that fill no such half.

use super::Machine;
use super::program::{
    Access, Instruction, Kind, Location, Locations, MOST_LOCATIONS, Program, Width,
};
use crate::ids::refill;

/// The locations whose low halves are live, and those whose high halves are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Live {
    pub low: Locations,
    pub high: Locations,
}

impl Live {
    #[inline]
    pub fn any(self) -> Locations {
        self.low | self.high
    }

    /// Whether anything reads what the move `instruction` writes.
    #[inline]
    pub fn needs(self, instruction: &Instruction) -> bool {
        self.any().has(instruction.operands()[0].location)
    }

    /// Makes this what is live before `instruction`. A move that nothing needs reads nothing.
    #[inline]
    pub fn step_back(&mut self, instruction: &Instruction) {
        match (instruction.kind, instruction.operands()) {
            (Kind::Elided, _) => {}
            (Kind::Copy, &[to, from]) => {
                let needs_low = self.low.has(to.location) || to.is_fixed;
                let needs_high =
                    (self.high.has(to.location) || to.is_fixed) && to.width == Width::Whole;
                self.remove(Locations::only(to.location));
                if needs_low {
                    self.low |= Locations::only(from.location);
                }
                if needs_high {
                    self.high |= Locations::only(from.location);
                }
            }
            (_, operands) => {
                let mut written = Locations::of_registers(instruction.implicit_writes);
                let mut read = Self::whole(Locations::of_registers(instruction.implicit_reads));
                for operand in operands {
                    let location = Locations::only(operand.location);
                    if matches!(operand.access, Access::Write | Access::Modify) {
                        written |= location;
                    }
                    if operand.reads() {
                        read.low |= location;
                        if operand.width == Width::Whole {
                            read.high |= location;
                        }
                    }
                }
                self.remove(written);
                self.add(read);
            }
        }
    }

    fn whole(locations: Locations) -> Self {
        Self { low: locations, high: locations }
    }

    #[inline]
    fn add(&mut self, other: Self) {
        self.low |= other.low;
        self.high |= other.high;
    }

    #[inline]
    fn remove(&mut self, locations: Locations) {
        self.low = self.low & !locations;
        self.high = self.high & !locations;
    }
}

#[derive(Debug, Default)]
pub(super) struct Liveness {
    /// For each run, what is live at its start.
    pub entries: Vec<Live>,
    /// For each run, what was live at its end when it was last gone through.
    exits: Vec<Option<Live>>,
}

/// The one operand that reads a register's value, while a run is gone through backwards.
#[derive(Clone, Copy)]
struct SoleUse {
    instruction: usize,
    operand: usize,
}

impl Liveness {
    /// What is live at the end of a run.
    #[inline]
    pub fn after(&self, program: &Program, run: usize) -> Live {
        let mut live = Live::default();
        program.runs()[run].successors.iter().for_each(|&it| live.add(self.entries[it as usize]));
        live
    }

    pub fn solve(&mut self, program: &Program) {
        refill(&mut self.entries, program.runs().len(), Live::default());
        refill(&mut self.exits, program.runs().len(), None);
        // Terminates: the sets only grow.
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for run in program.order.iter().rev().map(|&it| it as usize) {
                let mut live = self.after(program, run);
                if self.exits[run].replace(live) != Some(live) {
                    program.runs()[run].instructions.iter().rev().for_each(|it| live.step_back(it));
                    has_grown |= std::mem::replace(&mut self.entries[run], live) != live;
                }
            }
        }
    }

    /// Drops the moves that nothing needs, and folds each reload that has one use into that. Neither changes what
    /// is live at the start of any run.
    pub fn prune(&mut self, program: &mut Program, machine: &mut impl Machine) {
        self.solve(program);
        let registers = program.registers;
        for position in 0..program.order.len() {
            let run = program.order[position] as usize;
            let mut live = self.after(program, run);
            let instructions = &mut program.runs_mut()[run].instructions;
            let mut sole_uses: [Option<SoleUse>; 32] = [None; 32];
            // For each location, the next instruction that writes it.
            let mut next_writes = [u32::MAX; MOST_LOCATIONS];
            for index in (0..instructions.len()).rev() {
                let instruction = &mut instructions[index];
                if instruction.is_free_move() && is_needless(instruction, live) {
                    instruction.elide();
                }
                if instruction.kind == Kind::Elided {
                    continue;
                }
                let instruction = *instruction;
                let before = live.any();
                live.step_back(&instruction);
                if let (Kind::Copy, &[to, from]) = (instruction.kind, instruction.operands())
                    && usize::from(from.location) >= registers
                    && !to.is_fixed
                    && let Some(sole) = sole_uses[usize::from(to.location)].take()
                    && next_writes[usize::from(from.location)] as usize > sole.instruction
                    && fold(
                        &mut instructions[sole.instruction],
                        sole.operand,
                        &instruction,
                        registers,
                        machine,
                    )
                {
                    instructions[index].elide();
                    continue;
                }
                note_uses(&instruction, index, before, &mut sole_uses[..registers]);
                for operand in instruction.operands().iter().filter(|it| it.writes()) {
                    next_writes[usize::from(operand.location)] = index as u32;
                }
            }
        }
    }
}

/// Whether nothing reads what a move changes.
#[inline]
fn is_needless(instruction: &Instruction, live: Live) -> bool {
    match *instruction.operands() {
        [to, from] if to.location == from.location => {
            to.width == Width::Whole || !live.high.has(to.location)
        }
        _ => !live.needs(instruction),
    }
}

/// Updates the sole use of each register, going back over `instruction`. `live_after` is what was live after it.
#[inline]
fn note_uses(
    instruction: &Instruction,
    index: usize,
    live_after: Locations,
    sole_uses: &mut [Option<SoleUse>],
) {
    let writes = instruction.accesses().writes;
    let mut is_read_again =
        live_after & !writes | Locations::of_registers(instruction.implicit_reads);
    for register in
        super::program::each(writes.registers(sole_uses.len()) | instruction.implicit_reads)
    {
        sole_uses[usize::from(register)] = None;
    }
    for (position, operand) in
        instruction.operands().iter().enumerate().filter(|(_, it)| it.reads())
    {
        if let Some(sole) = sole_uses.get_mut(usize::from(operand.location)) {
            let is_sole = !is_read_again.has(operand.location)
                && operand.access == Access::Read
                && !operand.is_fixed;
            *sole = is_sole.then_some(SoleUse { instruction: index, operand: position });
        }
        is_read_again |= Locations::only(operand.location);
    }
}

/// Makes an operand of `user` the slot that `reload` reads, if it can be.
fn fold(
    user: &mut Instruction,
    operand: usize,
    reload: &Instruction,
    registers: usize,
    machine: &mut impl Machine,
) -> bool {
    let &[loaded, slot] = reload.operands() else { return false };
    let has_slot = user.operands().iter().any(|it| usize::from(it.location) >= registers);
    let is_narrower = loaded.width == Width::Low && user.operands()[operand].width == Width::Whole;
    let slot: Location = slot.location;
    let can_fold =
        !has_slot && !is_narrower && (user.kind == Kind::Copy || machine.takes_slot(user, operand));
    if can_fold {
        user.set_location(operand, slot);
    }
    can_fold
}
