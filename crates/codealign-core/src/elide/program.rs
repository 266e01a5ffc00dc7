//! A function as the steps of elision see it: instructions that read and write *locations*, which are the general
//! registers and then the private stack slots.

use crate::frame::Registers;
use crate::ids::BlockId;
use std::ops::{BitAnd, BitOr, BitOrAssign, Not};

/// The most locations, which makes each state and set small. The slots that are used least are left out.
pub(super) const MOST_LOCATIONS: usize = 128;

pub(super) type Location = u8;

/// How much of a location an operand is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Width {
    /// At most its low 32 bits. Writing them clears the others.
    #[default]
    Low,
    Whole,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Access {
    #[default]
    Read,
    Write,
    /// Both.
    Modify,
    /// It changes some of the low half, and leaves the rest.
    Merge,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Operand {
    pub location: Location,
    pub width: Width,
    pub access: Access,
    /// Whether no other location can stand here.
    pub is_fixed: bool,
    /// Which part of the instruction it is, in the target's own terms.
    pub field: u8,
}

impl Operand {
    pub fn reads(self) -> bool {
        self.access != Access::Write
    }

    pub fn writes(self) -> bool {
        self.access != Access::Read
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// It copies its second operand to its first.
    Copy,
    /// It sets its one operand.
    Constant(u64),
    /// A move that has been elided.
    Elided,
    /// Anything else. It is never dropped or moved, though its operands may change.
    Other,
}

/// What an instruction does with the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FlagUse {
    None,
    Reads,
    /// It sets them all, and reads none.
    Replaces,
}

/// What has been done to an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum History {
    AsCompiled,
    /// It has other operands.
    Changed,
    /// It is a move from another block.
    Relocated,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Instruction {
    /// Which of the source's instructions it is, or was.
    pub origin: u32,
    pub kind: Kind,
    pub history: History,
    pub flags: FlagUse,
    /// For a copy: whether its result is known to fit in the low half, which may have a shorter encoding.
    pub has_zero_high_half: bool,
    operands: [Operand; 4],
    operand_count: u8,
    /// The registers that it reads and writes whole, besides its operands.
    pub implicit_reads: Registers,
    pub implicit_writes: Registers,
}

impl Instruction {
    pub fn new(origin: u32, kind: Kind) -> Self {
        Self {
            origin,
            has_zero_high_half: false,
            kind,
            history: History::AsCompiled,
            flags: FlagUse::None,
            operands: Default::default(),
            operand_count: 0,
            implicit_reads: 0,
            implicit_writes: 0,
        }
    }

    /// Fails if there is no room for one more.
    #[inline]
    pub fn add(&mut self, operand: Operand) -> Option<()> {
        *self.operands.get_mut(usize::from(self.operand_count))? = operand;
        self.operand_count += 1;
        Some(())
    }

    #[inline]
    pub fn operands(&self) -> &[Operand] {
        &self.operands[..self.operand_count.into()]
    }

    #[inline]
    pub fn operands_mut(&mut self) -> &mut [Operand] {
        &mut self.operands[..self.operand_count.into()]
    }

    /// Whether it is a move that may be dropped or put elsewhere.
    #[inline]
    pub fn is_free_move(&self) -> bool {
        matches!(self.kind, Kind::Copy | Kind::Constant(_)) && !self.operands[0].is_fixed
    }

    pub fn set_location(&mut self, operand: usize, location: Location) {
        self.operands[operand].location = location;
        self.mark_changed();
    }

    pub fn keep_only_destination(&mut self, kind: Kind) {
        self.kind = kind;
        self.operand_count = 1;
    }

    pub fn mark_changed(&mut self) {
        if self.history == History::AsCompiled {
            self.history = History::Changed;
        }
    }

    pub fn elide(&mut self) {
        self.kind = Kind::Elided;
        self.operand_count = 0;
    }

    #[inline]
    pub fn accesses(&self) -> Accesses {
        let mut reads = Locations::of_registers(self.implicit_reads);
        let mut writes = Locations::of_registers(self.implicit_writes);
        for operand in self.operands() {
            if operand.reads() {
                reads |= Locations::only(operand.location);
            }
            if operand.writes() {
                writes |= Locations::only(operand.location);
            }
        }
        Accesses { reads, writes }
    }
}

/// The locations that an instruction reads, and those that it writes.
pub(super) struct Accesses {
    pub reads: Locations,
    pub writes: Locations,
}

/// A set of locations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Locations(u128);

impl Locations {
    pub const NONE: Self = Self(0);

    #[inline]
    pub fn only(location: Location) -> Self {
        Self(1 << (location % MOST_LOCATIONS as u8))
    }

    #[inline]
    pub fn of_registers(registers: Registers) -> Self {
        Self(registers.into())
    }

    /// Those of the first `count` locations that it has.
    #[inline]
    pub fn registers(self, count: usize) -> Registers {
        self.0 as Registers & (Registers::MAX >> (32 - count))
    }

    #[inline]
    pub fn has(self, location: Location) -> bool {
        self & Self::only(location) != Self::NONE
    }
}

impl BitOr for Locations {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Locations {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Locations {
    type Output = Self;

    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Not for Locations {
    type Output = Self;

    #[inline]
    fn not(self) -> Self {
        Self(!self.0)
    }
}

/// The members of a set of registers.
#[inline]
pub(super) fn each(mut registers: Registers) -> impl Iterator<Item = Location> {
    std::iter::from_fn(move || {
        let lowest = (registers != 0).then(|| registers.trailing_zeros() as Location)?;
        registers &= registers - 1;
        Some(lowest)
    })
}

/// Straight code. It runs on through the CFG's branches to trap stubs, which need no values, and ends at a call
/// that has handlers.
#[derive(Debug, Default)]
pub(super) struct Run {
    pub instructions: Vec<Instruction>,
    /// The first of the CFG's blocks that it is part of.
    pub block: BlockId,
    /// How often it runs.
    pub weight: f32,
    pub successors: Vec<u32>,
    /// How many edges lead to it from runs that can be reached.
    pub predecessors: u32,
    /// Whether a move may be put at its start.
    pub is_open: bool,
    pub ends_in_jump: bool,
}

impl Run {
    /// Whether it does nothing but go on to another.
    pub fn is_idle(&self) -> bool {
        let mut kept = self.instructions.iter().filter(|it| it.kind != Kind::Elided);
        kept.nth(self.ends_in_jump.into()).is_none()
    }
}

#[derive(Debug, Default)]
pub(super) struct Program {
    /// In the source's order. Those past `len` only keep their memory.
    pool: Vec<Run>,
    len: usize,
    /// The runs that can be reached, in reverse postorder.
    pub order: Vec<u32>,
    pub registers: usize,
    /// The registers that the output may write.
    pub writable: Registers,
    /// Each slot's offset in the frame, in the target's own terms.
    pub slots: Vec<u32>,
    stack: Vec<(u32, usize)>,
}

impl Program {
    pub fn clear(&mut self) {
        self.len = 0;
        self.slots.clear();
    }

    pub fn locations(&self) -> usize {
        self.registers + self.slots.len()
    }

    #[inline]
    pub fn is_register(&self, location: Location) -> bool {
        usize::from(location) < self.registers
    }

    #[inline]
    pub fn runs(&self) -> &[Run] {
        &self.pool[..self.len]
    }

    #[inline]
    pub fn runs_mut(&mut self) -> &mut [Run] {
        &mut self.pool[..self.len]
    }

    /// Starts another run, and returns its index.
    pub fn start_run(&mut self, block: BlockId, weight: f32, is_open: bool) -> u32 {
        if self.len == self.pool.len() {
            self.pool.push(Run::default());
        }
        let run = &mut self.pool[self.len];
        run.instructions.clear();
        run.successors.clear();
        run.predecessors = 0;
        run.block = block;
        run.weight = weight;
        run.is_open = is_open;
        run.ends_in_jump = false;
        self.len += 1;
        self.len as u32 - 1
    }

    /// Finds the order, and counts each run's predecessors. The entry counts its caller as one.
    pub fn finish(&mut self) {
        self.order.clear();
        self.pool[0].predecessors = 1;
        self.stack.push((0, 0));
        while let Some((run, done)) = self.stack.last_mut() {
            // Backwards, so that the order mostly follows the source's.
            let Some(&next) = self.pool[*run as usize].successors.iter().nth_back(*done) else {
                self.order.push(*run);
                self.stack.pop();
                continue;
            };
            *done += 1;
            self.pool[next as usize].predecessors += 1;
            if self.pool[next as usize].predecessors == 1 {
                self.stack.push((next, 0));
            }
        }
        self.order.reverse();
    }
}
