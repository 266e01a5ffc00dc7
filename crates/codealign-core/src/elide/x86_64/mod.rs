//! x86-64 for the steps of elision. iced-x86 decodes and encodes, and says what each operand does.

mod opcodes;
mod read;
mod stack;
mod write;

use super::program::{Instruction, Program};
use super::{Machine, Refusal};
use crate::cfg::Cfg;
use crate::frame::{Frame, Registers};
use iced_x86::Register;

const REGISTERS: usize = 16;
const FRAME_REGISTERS: Registers = 1 << 4 | 1 << 5;

/// The [fields](super::program::Operand::field) for a memory operand's registers. The others are operands' indices.
const BASE: u8 = 8;
const INDEX: u8 = 9;

/// One instruction of the source.
#[derive(Clone, Copy, Debug)]
struct Decoded {
    instruction: iced_x86::Instruction,
    /// Whether it must keep its bytes.
    is_pinned: bool,
    /// Whether it runs between the prologue and an epilogue, where the slots are.
    is_in_body: bool,
}

#[derive(Debug, Default)]
pub(super) struct X86_64 {
    decoded: Vec<Decoded>,
    opcodes: opcodes::Opcodes,
    stack: stack::Stack,
    /// The part of the prologue that follows the making of the frame, and saves registers in its slots.
    saves: std::ops::Range<u32>,
    /// The registers that are locations.
    followed: Registers,
    /// For each block, its first run.
    first_runs: Vec<u32>,
    encoder: write::Encoder,
}

#[inline]
fn number_of(register: Register) -> u8 {
    register.full_register().number() as u8
}

impl Machine for X86_64 {
    fn read(
        &mut self,
        cfg: &Cfg,
        frame: &Frame,
        weights: &[f32],
        program: &mut Program,
    ) -> Result<(), Refusal> {
        self.followed = 0xffff & !FRAME_REGISTERS & !frame.conventions.reserved;
        program.clear();
        program.registers = REGISTERS;
        self.decode(cfg, frame, weights)?;
        self.stack.choose_slots(cfg.blocks.len(), &mut program.slots);
        self.make_runs(cfg, frame, weights, program)
    }

    fn readable_registers(&self) -> Registers {
        self.followed
    }

    fn takes_slot(&self, instruction: &Instruction, operand: usize) -> bool {
        let field = instruction.operands()[operand].field;
        let decoded = &self.decoded[instruction.origin as usize];
        self.opcodes.known(&decoded.instruction).memory_operand == Some(field)
            && decoded.is_in_body
            && (decoded.instruction.op_kind(field.into()) == iced_x86::OpKind::Register
                || self.stack.offset_of(&decoded.instruction).is_some())
    }

    #[inline]
    fn offset_of(&self, instruction: &Instruction) -> u32 {
        self.decoded[instruction.origin as usize].instruction.ip() as u32
    }

    #[inline]
    fn write(
        &mut self,
        cfg: &Cfg,
        program: &Program,
        run: &[Instruction],
        index: usize,
        bytes: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        self.write_instruction(cfg, program, &run[index..], bytes)
            .ok_or("an edited instruction has no encoding")
    }

    fn write_idle(&self, is_jump: bool, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(if is_jump { &[0xe9, 0, 0, 0, 0] } else { &[0x90] });
    }

    fn frame_size(&self) -> u32 {
        self.stack.size
    }
}
