//! The stack frame. From the stack pointer up: outgoing arguments, stack slots, spills and
//! saved registers.

use crate::Error;
use crate::abi::{self, RETURN_ADDRESS};
use crate::machine::{Machine, Stack};
use regalloc2::{Edit, Output, PReg, PRegSet, SpillSlot};

/// Well within the 2 GiB that `ldah` and `lda` reach together.
const MAX_BYTES: i64 = 1 << 30;

pub(crate) struct Frame {
    pub size: i64,
    /// Each register to restore, and its offset from the stack pointer.
    pub saved: Vec<(PReg, i64)>,
    spills: i64,
}

impl Frame {
    pub fn new(machine: &Machine, allocation: &Output) -> Result<Self, Error> {
        let moved = allocation.edits.iter().map(|&(_, Edit::Move { to, .. })| to);
        let mut written = PRegSet::empty();
        let registers =
            allocation.allocs.iter().copied().chain(moved).filter_map(|place| place.as_reg());
        registers
            .filter(|&register| abi::is_preserved(register))
            .for_each(|register| written.add(register));
        let link = machine.makes_calls().then_some(abi::integer(RETURN_ADDRESS));

        let first_save = machine.local_bytes + allocation.num_spillslots as i64 * 8;
        let saved: Vec<_> =
            link.into_iter().chain(written).zip((first_save..).step_by(8)).collect();
        let size = (first_save + saved.len() as i64 * 8 + 15) & !15;
        if size > MAX_BYTES {
            return Err(Error::Unsupported(format!("a frame of over {} GiB", MAX_BYTES >> 30)));
        }
        Ok(Self { size, saved, spills: machine.local_bytes })
    }

    pub fn offset(&self, place: Stack) -> i64 {
        match place {
            Stack::Local(offset) => offset,
            Stack::Incoming(offset) => self.size + offset,
        }
    }

    pub fn spill_offset(&self, slot: SpillSlot) -> i64 {
        self.spills + slot.index() as i64 * 8
    }
}
