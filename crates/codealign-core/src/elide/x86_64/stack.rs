//! Finds the size of the frame, and the slots in it that nothing but this function's own moves can change.

use super::REGISTERS;
use crate::elide::program::{Location, MOST_LOCATIONS};
use crate::frame::Frame;
use crate::ids::refill;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

const SLOT_BYTES: u32 = 8;

/// Only so many bytes at the top of a frame are looked at. Spills lie above all other slots.
const SEARCHED_BYTES: u32 = 1 << 16;

/// Each block has a state for each location. Past this many in all, fewer slots are followed.
const MOST_STATES: usize = 1 << 22;

/// Where the caller's part of the stack starts, above the frame pointer.
const INCOMING_ARGUMENTS: i64 = 16;

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    /// How often it is used.
    weight: f32,
    is_loaded: bool,
    /// Whether something else may see it, or it is used in a way that is not followed.
    is_shared: bool,
    location: Option<Location>,
}

#[derive(Debug, Default)]
pub(super) struct Stack {
    /// How far the stack pointer is below the frame pointer, in the function's body.
    pub size: u32,
    /// The offset from the stack pointer of the first of `slots`.
    first: u32,
    slots: Vec<Slot>,
    /// Whether an address has been taken from which any slot could be reached.
    is_exposed: bool,
}

/// The constant that `instruction` takes from the stack pointer, if it adds or subtracts one.
#[inline]
pub(super) fn growth(instruction: &Instruction) -> Option<i64> {
    if instruction.op0_register() != Register::RSP {
        return None;
    }
    match instruction.code() {
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => Some(instruction.immediate(1) as i64),
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => Some(-(instruction.immediate(1) as i64)),
        _ => None,
    }
}

/// Whether `instruction` copies the frame pointer or the stack pointer to the other, which is `to`.
#[inline]
pub(super) fn sets_from_other(instruction: &Instruction, to: Register) -> bool {
    let from = if to == Register::RSP { Register::RBP } else { Register::RSP };
    instruction.op0_register() == to
        && instruction.op1_register() == from
        && instruction.mnemonic() == Mnemonic::Mov
}

impl Stack {
    pub fn begin(&mut self, size: u32, frame: &Frame) {
        self.size = size;
        self.first = size
            .saturating_sub(SEARCHED_BYTES)
            .max(frame.first_private)
            .min(size)
            .next_multiple_of(SLOT_BYTES);
        self.is_exposed = false;
        refill(
            &mut self.slots,
            (size.saturating_sub(self.first) / SLOT_BYTES) as usize,
            Slot::default(),
        );
        for &offset in &frame.observed {
            self.share(offset.into(), SLOT_BYTES);
        }
    }

    /// Notes that others may see `len` bytes at `offset` from the stack pointer.
    pub fn share(&mut self, offset: i64, len: u32) {
        let index = |offset: i64| {
            let within = (offset - i64::from(self.first)).max(0) as usize;
            (within / SLOT_BYTES as usize).min(self.slots.len())
        };
        let touched = index(offset)..index(offset + i64::from(len + SLOT_BYTES - 1));
        self.slots[touched].iter_mut().for_each(|slot| slot.is_shared = true);
    }

    /// The offset from the stack pointer of the memory operand, if that is a fixed place in the stack.
    #[inline]
    pub fn offset_of(&self, instruction: &Instruction) -> Option<i64> {
        let displacement = instruction.memory_displacement64() as i64;
        match instruction.memory_base() {
            _ if instruction.memory_index() != Register::None => None,
            Register::RSP => Some(displacement),
            Register::RBP => Some(displacement + i64::from(self.size)),
            _ => None,
        }
    }

    #[inline]
    fn index_of(&self, offset: i64) -> Option<usize> {
        let within = usize::try_from(offset - i64::from(self.first)).ok()?;
        Some(within / SLOT_BYTES as usize)
            .filter(|&index| within % SLOT_BYTES as usize == 0 && index < self.slots.len())
    }

    /// The location that the memory operand is, if it is one.
    #[inline]
    pub fn location_of(&self, instruction: &Instruction) -> Option<Location> {
        self.slots[self.index_of(self.offset_of(instruction)?)?].location
    }

    /// Notes how an instruction of the body uses the stack. `only_loads` is for its memory operand.
    #[inline]
    pub fn note(
        &mut self,
        instruction: &Instruction,
        only_loads: bool,
        weight: f32,
        frame: &Frame,
    ) {
        let is_frame_register =
            |it: Register| matches!(it.full_register(), Register::RSP | Register::RBP);
        for operand in 0..instruction.op_count() {
            let register = instruction.op_register(operand);
            if instruction.op_kind(operand) == OpKind::Register && is_frame_register(register) {
                let is_compared = instruction.mnemonic() == Mnemonic::Cmp
                    || (frame.only_compares_stack_pointer && register == Register::RSP);
                self.is_exposed |= !is_compared;
            }
        }
        self.is_exposed |= is_frame_register(instruction.memory_index());
        let base = instruction.memory_base();
        if !is_frame_register(base) {
            return;
        }
        let len = instruction.memory_size().size() as u32;
        let offset = if len > 0 { self.offset_of(instruction) } else { None };
        match offset {
            Some(offset) => {
                let is_spill =
                    matches!(instruction.code(), Code::Mov_rm64_r64 | Code::Mov_rm64_imm32)
                        && !is_frame_register(instruction.op1_register());
                match self.index_of(offset) {
                    Some(index) if len <= SLOT_BYTES && (only_loads || is_spill) => {
                        self.slots[index].weight += weight;
                        self.slots[index].is_loaded |= only_loads;
                    }
                    _ => self.share(offset, len),
                }
            }
            None => {
                let below = if base == Register::RBP { self.size } else { 0 };
                let offset = instruction.memory_displacement64() as i64 + i64::from(below);
                let is_contained = (0..i64::from(frame.first_private)).contains(&offset);
                let is_argument =
                    offset >= i64::from(self.size) + INCOMING_ARGUMENTS && frame.first_private > 0;
                self.is_exposed |= !is_contained && !is_argument;
            }
        }
    }

    /// Gives the private slots that are used most their locations, and lists their offsets in `chosen`.
    pub fn choose_slots(&mut self, blocks: usize, chosen: &mut Vec<u32>) {
        if self.is_exposed {
            return;
        }
        // Outgoing arguments are stored and never loaded.
        let private = (0..).zip(&self.slots).filter(|(_, slot)| slot.is_loaded && !slot.is_shared);
        chosen.extend(private.map(|(index, _): (u32, _)| index));
        let most = (MOST_STATES / blocks).min(MOST_LOCATIONS).saturating_sub(REGISTERS);
        if chosen.len() > most {
            chosen.sort_by(|&a, &b| {
                self.slots[b as usize].weight.total_cmp(&self.slots[a as usize].weight)
            });
            chosen.truncate(most);
            chosen.sort_unstable();
        }
        for (location, slot) in (REGISTERS as Location..).zip(chosen) {
            self.slots[*slot as usize].location = Some(location);
            *slot = self.first + *slot * SLOT_BYTES;
        }
    }
}
