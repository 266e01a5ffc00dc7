//! Numbers the values in all locations across the whole function, and uses what is found to be equal.
//!
//! Each half of a location is a *cell* with a number of its own, so a 32-bit copy or a zero extension needs no
//! rule: it copies one cell, and sets the other to the constant 0. Where runs join, cells keep a number in common
//! only if they have one on every way in. What a branch has tested is never used.

use super::Machine;
use super::program::{Access, Instruction, Kind, Location, Operand, Program, Width, each};
use crate::ids::refill;

/// A value's number. With [`CONSTANT`] set it is the low 31 bits of a constant, whose top two bits are equal.
type Value = u32;

const CONSTANT: Value = 1 << 31;
const ZERO: Value = CONSTANT;

fn value_of_constant(half: u32) -> Option<Value> {
    (half >> 31 == half >> 30 & 1).then_some(half | CONSTANT)
}

fn constant_of(value: Value) -> Option<u32> {
    (value >= CONSTANT).then_some(((value << 1) as i32 >> 1) as u32)
}

/// The value in each cell: first a location's low half, and then its high half.
#[derive(Debug, Default)]
struct State {
    cells: Vec<[Value; 2]>,
    /// The number that the next new value gets.
    next: Value,
}

impl State {
    #[inline]
    fn fresh(&mut self) -> Value {
        self.next += 1;
        self.next - 1
    }

    #[inline]
    fn get(&self, location: Location) -> [Value; 2] {
        self.cells[usize::from(location)]
    }

    /// What a move puts in its destination.
    #[inline]
    fn result(&mut self, instruction: &Instruction) -> [Value; 2] {
        match (instruction.kind, instruction.operands()) {
            (Kind::Constant(value), _) => [value as u32, (value >> 32) as u32]
                .map(|half| value_of_constant(half).unwrap_or_else(|| self.fresh())),
            (_, &[to, from]) if to.width == Width::Low => [self.get(from.location)[0], ZERO],
            (_, operands) => self.get(operands[1].location),
        }
    }

    #[inline]
    fn run(&mut self, instruction: &Instruction) {
        match instruction.kind {
            Kind::Elided => {}
            Kind::Copy | Kind::Constant(_) => {
                let result = self.result(instruction);
                self.cells[usize::from(instruction.operands()[0].location)] = result;
            }
            Kind::Other => {
                for operand in instruction.operands().iter().filter(|it| it.writes()) {
                    let high = match (operand.access, operand.width) {
                        (Access::Merge, _) => self.get(operand.location)[1],
                        (_, Width::Low) => ZERO,
                        (_, Width::Whole) => self.fresh(),
                    };
                    self.cells[usize::from(operand.location)] = [self.fresh(), high];
                }
                for register in each(instruction.implicit_writes) {
                    self.cells[usize::from(register)] = [self.fresh(), self.fresh()];
                }
            }
        }
    }
}

/// Working memory.
#[derive(Debug, Default)]
pub(super) struct Values {
    /// The state at the start of each run, one after another. At a join, a cell's number is the index of the
    /// first cell that is equal to it.
    entries: Vec<[Value; 2]>,
    /// For each run, the first number that its state does not use; 0 until it is reached.
    next_values: Vec<Value>,
    is_stale: Vec<bool>,
    state: State,
    /// For each number, the last join that met it and the first cell that had it there.
    first_cells: Vec<(u32, Value)>,
    joins_met: u32,
    /// The cells that have just left their class: the class, the value that came in, and the new class.
    splits: Vec<[Value; 3]>,
    /// For each run and register, when that was last written on the first way in.
    ages: Vec<u32>,
}

impl Values {
    /// Drops each move to where its value already is, and reads each value from the register that has had it longest.
    /// That leaves many copies and spills dead.
    pub fn propagate(&mut self, program: &mut Program, machine: &impl Machine) {
        self.solve(program);
        let registers = program.registers;
        refill(&mut self.ages, program.runs().len() * registers, 0);
        refill(&mut self.is_stale, program.runs().len(), true);
        let mut clock = 0;
        for position in 0..program.order.len() {
            let index = program.order[position] as usize;
            self.enter(program, index);
            let mut ages = [0; 32];
            let ages = &mut ages[..registers];
            ages.copy_from_slice(&self.ages[index * registers..][..registers]);
            let usable = machine.readable_registers();
            let run = &mut program.runs_mut()[index];
            for instruction in &mut run.instructions {
                clock += 1;
                self.state.improve(instruction, ages, usable);
                for register in each(instruction.accesses().writes.registers(registers)) {
                    ages[usize::from(register)] = clock;
                }
                self.state.run(instruction);
            }
            for &successor in &run.successors {
                if std::mem::take(&mut self.is_stale[successor as usize]) {
                    self.ages[successor as usize * registers..][..registers].copy_from_slice(ages);
                }
            }
        }
    }

    fn enter(&mut self, program: &Program, run: usize) {
        let len = program.locations();
        self.state.cells.clear();
        self.state.cells.extend_from_slice(&self.entries[run * len..][..len]);
        self.state.next = self.next_values[run];
    }

    /// Finds the state at the start of each run. It first assumes that each loop keeps what holds ahead of it.
    fn solve(&mut self, program: &Program) {
        let len = program.locations();
        let runs = program.runs();
        // Each entry is written before it is read.
        self.entries.resize(runs.len() * len, [0; 2]);
        refill(&mut self.next_values, runs.len(), 0);
        refill(&mut self.is_stale, runs.len(), false);
        for (cell, value) in self.entries[..len].as_flattened_mut().iter_mut().zip(0..) {
            *cell = value;
        }
        self.next_values[0] = 2 * len as Value;
        self.is_stale[0] = true;
        let mut stale = 1;
        // Terminates: a join becomes stale only when one of its classes splits.
        while stale > 0 {
            for index in program.order.iter().map(|&index| index as usize) {
                if !std::mem::take(&mut self.is_stale[index]) {
                    continue;
                }
                stale -= 1;
                self.enter(program, index);
                runs[index].instructions.iter().for_each(|instruction| self.state.run(instruction));
                for successor in runs[index].successors.iter().map(|&it| it as usize) {
                    let has_changed = self.pass_on(successor, runs[successor].predecessors > 1);
                    if has_changed && !std::mem::replace(&mut self.is_stale[successor], true) {
                        stale += 1;
                    }
                }
            }
        }
    }

    /// Takes the state to the start of `successor`, and returns whether that changed what is known there.
    fn pass_on(&mut self, successor: usize, is_join: bool) -> bool {
        let incoming = self.state.cells.as_flattened();
        let entry = self.entries[successor * self.state.cells.len()..][..self.state.cells.len()]
            .as_flattened_mut();
        if !is_join {
            entry.copy_from_slice(incoming);
            self.next_values[successor] = self.state.next;
            return true;
        }
        if std::mem::replace(&mut self.next_values[successor], incoming.len() as Value) == 0 {
            self.joins_met += 1;
            if self.first_cells.len() < self.state.next as usize {
                self.first_cells.resize(self.state.next as usize, (0, 0));
            }
            for ((class, &value), cell) in entry.iter_mut().zip(incoming).zip(0..) {
                *class = match self.first_cells.get_mut(value as usize) {
                    None => value,
                    Some((join, first)) if *join == self.joins_met => *first,
                    Some(unmet) => {
                        *unmet = (self.joins_met, cell);
                        cell
                    }
                };
            }
            return true;
        }
        self.splits.clear();
        for ((class, &value), cell) in entry.iter_mut().zip(incoming).zip(0..) {
            let of_class = incoming.get(*class as usize).copied().unwrap_or(*class);
            if value != of_class {
                let split = self
                    .splits
                    .iter()
                    .find(|split| split[..2] == [*class, value])
                    .map(|split| split[2]);
                if split.is_none() {
                    self.splits.push([*class, value, cell]);
                }
                *class = split.unwrap_or(cell);
            }
        }
        !self.splits.is_empty()
    }
}

impl State {
    /// Changes `instruction` in ways that leave every location with the value that it would have had.
    #[inline]
    fn improve(&mut self, instruction: &mut Instruction, ages: &[u32], usable: u32) {
        if instruction.is_free_move() {
            let to = instruction.operands()[0];
            // Asking for the result may use up numbers, which must not shift those that follow.
            let next = self.next;
            let result = self.result(instruction);
            self.next = next;
            if self.get(to.location) == result {
                return instruction.elide();
            }
            if let (Kind::Copy, [low, ZERO]) = (instruction.kind, result)
                && usize::from(to.location) < ages.len()
            {
                return self.improve_narrow_copy(instruction, low, ages, usable);
            }
        }
        for index in 0..instruction.operands().len() {
            let operand = instruction.operands()[index];
            if operand.access == Access::Read
                && !operand.is_fixed
                && let Some(oldest) = self.oldest_holder(operand, ages, usable)
            {
                instruction.set_location(index, oldest);
            }
        }
    }

    /// For a copy to a register whose result has a high half of zero, any location that has the `low` one will do.
    #[inline]
    fn improve_narrow_copy(&self, copy: &mut Instruction, low: Value, ages: &[u32], usable: u32) {
        let from = Operand { width: Width::Low, ..copy.operands()[1] };
        if let Some(oldest) = self.oldest_holder(from, ages, usable) {
            copy.set_location(1, oldest);
        }
        let from = copy.operands()[1].location;
        if let Some(value) = constant_of(low)
            && usize::from(from) >= ages.len()
        {
            copy.keep_only_destination(Kind::Constant(value.into()));
            return copy.mark_changed();
        }
        // A whole copy is one that can be coalesced, or folded into any use.
        let width = if self.get(from)[1] == ZERO { Width::Whole } else { Width::Low };
        copy.operands_mut().iter_mut().for_each(|operand| operand.width = width);
        copy.has_zero_high_half = true;
    }

    /// The register that has held the value of `operand` for longest, unless that is the operand itself.
    #[inline]
    fn oldest_holder(&self, operand: Operand, ages: &[u32], usable: u32) -> Option<Location> {
        let value = self.get(operand.location);
        let mut holders = 0;
        for (register, held) in self.cells[..ages.len()].iter().enumerate() {
            let is_equal =
                (held[0] == value[0]) & (operand.width == Width::Low || held[1] == value[1]);
            holders |= u32::from(is_equal) << register;
        }
        let age_of =
            |location: Location| ages.get(usize::from(location)).copied().unwrap_or(u32::MAX);
        each(holders & usable)
            .min_by_key(|&it| age_of(it))
            .filter(|&it| age_of(it) < age_of(operand.location))
    }
}
