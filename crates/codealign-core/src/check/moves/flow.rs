//! Carries symbolic values through both versions at once, until nothing changes.
//!
//! Each half of each location, in each version, is a *cell*. Cells with the same value are equal on every path so
//! far. A loop is first assumed to keep what holds ahead of it. Going round can only part cells, so a read that
//! fails on the way would fail at the end too.

use crate::error::CheckError;
use crate::frame::Registers;
use crate::ids::refill;
use std::ops::Range;

/// A constant, or an unknown that means something only within one state.
pub(super) type Value = u32;

/// The values from here up stand for constants, and this one for zero.
pub(super) const ZERO: Value = 1 << 31;

pub(super) const REGISTERS: usize = 16;

/// A register or a slot in one of the versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place(u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    Source,
    Edited,
}

impl Place {
    #[inline]
    pub fn new(location: u8, version: Version) -> Self {
        Self(2 * u16::from(location) + version as u16)
    }

    #[inline]
    fn index(self) -> usize {
        self.0.into()
    }
}

/// How much of a register a write changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Whole,
    /// The low half, and the high one becomes zero.
    Extended,
    /// The low half alone.
    Low,
}

/// The status flags, as iced-x86 numbers them.
pub(super) const ALL_FLAGS: u8 = 0x3f;

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Copy {
        to: Place,
        from: Place,
    },
    /// Copies the low half, and clears the high one.
    Extend {
        to: Place,
        from: Place,
    },
    Set {
        to: Place,
        halves: [Value; 2],
    },
    /// A paired instruction reads these, so they must be equal.
    Read {
        source: Place,
        edited: Place,
        is_whole: bool,
    },
    Write {
        source: Place,
        edited: Place,
        part: Part,
    },
    ReadRegisters(Registers),
    WriteRegisters(Registers),
    /// The flags that a paired instruction reads, and those that it is sure to write.
    Flags {
        read: u8,
        written: u8,
    },
    /// From here on these may differ between the versions.
    ForgetSlots,
    ForgetFlags,
    /// Control may go on to this stretch.
    Leave(u32),
}

/// Code that control enters only at its start.
#[derive(Clone, Debug, Default)]
pub(super) struct Stretch {
    pub steps: Range<usize>,
    pub ways_in: u32,
}

/// Both versions of a function. The first stretch is its entry.
#[derive(Debug, Default)]
pub(super) struct Program {
    pub slots: usize,
    pub stretches: Vec<Stretch>,
    /// Each with the source offset that it is for.
    pub steps: Vec<(Step, u32)>,
}

/// What holds at one place, besides the cells.
#[derive(Clone, Copy, Debug, Default)]
struct Summary {
    /// No cell has this unknown, or a later one.
    next_unknown: Value,
    equal_flags: u8,
}

#[derive(Debug, Default)]
pub(super) struct Flow {
    /// The cells at the start of each stretch. At a join, an unknown is the index of the first cell that has it.
    entries: Vec<[Value; 2]>,
    /// `None` until a stretch is reached.
    summaries: Vec<Option<Summary>>,
    is_pending: Vec<bool>,
    order: Vec<u32>,
    cells: Vec<[Value; 2]>,
    summary: Summary,
    /// For each unknown, the first cell that has it, or [`UNSEEN`].
    first_cells: Vec<Value>,
    parted: Vec<Parted>,
}

const UNSEEN: Value = Value::MAX;

/// Cells that had `class` at a join and now bring `value` get `new_class`.
#[derive(Clone, Copy, Debug)]
struct Parted {
    class: Value,
    value: Value,
    new_class: Value,
}

impl Flow {
    pub fn check(&mut self, program: &Program) -> Result<(), CheckError> {
        let places = 2 * (REGISTERS + program.slots);
        let stretches = program.stretches.len();
        self.entries.resize(stretches * places, [0; 2]);
        refill(&mut self.summaries, stretches, None);
        self.find_order(program);
        refill(&mut self.is_pending, stretches, false);

        refill(&mut self.cells, places, [0; 2]);
        self.summary = Summary { next_unknown: 0, equal_flags: ALL_FLAGS };
        self.write_registers(Registers::MAX);
        self.forget(2 * REGISTERS..places);
        self.leave_for(program, 0);
        // Terminates: a join is pending again only if it has lost an equality.
        let mut has_run = true;
        while std::mem::take(&mut has_run) {
            for position in 0..self.order.len() {
                let stretch = self.order[position] as usize;
                if let Some(summary) = self.summaries[stretch]
                    && std::mem::take(&mut self.is_pending[stretch])
                {
                    has_run = true;
                    self.summary = summary;
                    self.cells.copy_from_slice(&self.entries[stretch * places..][..places]);
                    for &(step, at) in &program.steps[program.stretches[stretch].steps.clone()] {
                        if !self.run(program, step) {
                            return Err(CheckError::OtherValue(at));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Reverse postorder, in which the fewest rounds are needed.
    fn find_order(&mut self, program: &Program) {
        let is_seen = &mut self.is_pending;
        refill(is_seen, program.stretches.len(), false);
        is_seen[0] = true;
        self.order.clear();
        let mut path = vec![(0, program.stretches[0].steps.clone())];
        while let Some((stretch, steps)) = path.last_mut() {
            let unseen = steps.rev().find_map(|step| match program.steps[step].0 {
                Step::Leave(next) if !is_seen[next as usize] => Some(next),
                _ => None,
            });
            if let Some(next) = unseen {
                is_seen[next as usize] = true;
                path.push((next, program.stretches[next as usize].steps.clone()));
            } else {
                self.order.push(*stretch);
                path.pop();
            }
        }
        self.order.reverse();
    }

    #[inline]
    fn unknown(&mut self) -> Value {
        self.summary.next_unknown += 1;
        self.summary.next_unknown - 1
    }

    fn write_registers(&mut self, registers: Registers) {
        for register in members(registers) {
            let value = [self.unknown(), self.unknown()];
            self.cells[2 * register..][..2].fill(value);
        }
    }

    fn forget(&mut self, places: Range<usize>) {
        for place in places {
            self.cells[place] = [self.unknown(), self.unknown()];
        }
    }

    /// Returns whether what `step` reads is the same in both versions.
    #[inline]
    fn run(&mut self, program: &Program, step: Step) -> bool {
        match step {
            Step::Copy { to, from } => self.cells[to.index()] = self.cells[from.index()],
            Step::Extend { to, from } => {
                self.cells[to.index()] = [self.cells[from.index()][0], ZERO]
            }
            Step::Set { to, halves } => self.cells[to.index()] = halves,
            Step::Read { source, edited, is_whole } => {
                let old = self.cells[source.index()];
                let new = self.cells[edited.index()];
                return if is_whole { old == new } else { old[0] == new[0] };
            }
            Step::Write { source, edited, part } => {
                let low = self.unknown();
                let high = match part {
                    Part::Whole => Some(self.unknown()),
                    Part::Extended => Some(ZERO),
                    Part::Low => None,
                };
                for place in [source, edited] {
                    let cells = &mut self.cells[place.index()];
                    *cells = [low, high.unwrap_or(cells[1])];
                }
            }
            Step::ReadRegisters(registers) => {
                return members(registers).all(|it| self.cells[2 * it] == self.cells[2 * it + 1]);
            }
            Step::WriteRegisters(registers) => self.write_registers(registers),
            Step::Flags { read, written } => {
                let are_equal = read & !self.summary.equal_flags == 0;
                self.summary.equal_flags |= written;
                return are_equal;
            }
            Step::ForgetSlots => self.forget(2 * REGISTERS..self.cells.len()),
            Step::ForgetFlags => self.summary.equal_flags = 0,
            Step::Leave(stretch) => self.leave_for(program, stretch as usize),
        }
        true
    }

    fn leave_for(&mut self, program: &Program, stretch: usize) {
        let places = stretch * self.cells.len()..(stretch + 1) * self.cells.len();
        if program.stretches[stretch].ways_in == 1 {
            self.entries[places].copy_from_slice(&self.cells);
            self.summaries[stretch] = Some(self.summary);
            self.is_pending[stretch] = true;
            return;
        }
        let mut summary = Summary { next_unknown: 2 * self.cells.len() as Value, ..self.summary };
        self.is_pending[stretch] |= match self.summaries[stretch] {
            None => {
                self.start_join(places);
                true
            }
            Some(known) => {
                summary.equal_flags &= known.equal_flags;
                self.meet(places) || summary.equal_flags != known.equal_flags
            }
        };
        self.summaries[stretch] = Some(summary);
    }

    /// Gives a join the equalities of the first way in.
    fn start_join(&mut self, places: Range<usize>) {
        let values = self.cells.as_flattened();
        let unknowns = self.summary.next_unknown as usize;
        if self.first_cells.len() < unknowns {
            self.first_cells.resize(unknowns, UNSEEN);
        }
        let classes = self.entries[places].as_flattened_mut();
        for (cell, &value) in values.iter().enumerate() {
            classes[cell] = value;
            if value < ZERO {
                let first = &mut self.first_cells[value as usize];
                *first = (*first).min(cell as Value);
                classes[cell] = *first;
            }
        }
        for &value in values.iter().filter(|&&value| value < ZERO) {
            self.first_cells[value as usize] = UNSEEN;
        }
    }

    /// Keeps at a join only the equalities that hold now too. Returns whether it lost any.
    fn meet(&mut self, places: Range<usize>) -> bool {
        let values = self.cells.as_flattened();
        self.parted.clear();
        for (cell, class) in self.entries[places].as_flattened_mut().iter_mut().enumerate() {
            let value = values[cell];
            let expected = if *class < ZERO { values[*class as usize] } else { *class };
            if value == expected {
                continue;
            }
            match self.parted.iter().find(|it| it.class == *class && it.value == value) {
                Some(parted) => *class = parted.new_class,
                None => {
                    self.parted.push(Parted { class: *class, value, new_class: cell as Value });
                    *class = cell as Value;
                }
            }
        }
        !self.parted.is_empty()
    }
}

#[inline]
fn members(registers: Registers) -> impl Iterator<Item = usize> {
    (0..REGISTERS).filter(move |register| registers >> register & 1 == 1)
}
