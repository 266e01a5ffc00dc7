//! Encodes the instructions of a [`Program`].

use super::{BASE, Decoded, INDEX, X86_64};
use crate::cfg::Cfg;
use crate::elide::program::{
    FlagUse, History, Instruction, Kind, Location, Operand, Program, Width,
};
use iced_x86::{Code, OpKind, Register};

/// How far on it is looked whether the flags are read.
const FLAG_HORIZON: usize = 16;

pub(super) struct Encoder(iced_x86::Encoder);

impl Default for Encoder {
    fn default() -> Self {
        Self(iced_x86::Encoder::new(64))
    }
}

impl std::fmt::Debug for Encoder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Encoder")
    }
}

fn register_of(location: Location, size: usize) -> Register {
    let number = u32::from(location);
    match size {
        // The four high bytes come between `bl` and `spl`.
        1 if number >= 4 => Register::SPL + (number - 4),
        1 => Register::AL + number,
        2 => Register::AX + number,
        4 => Register::EAX + number,
        _ => Register::RAX + number,
    }
}

/// Whether the flags are sure not to be read before they are next set, going on through `later`.
fn are_flags_dead(later: &[Instruction]) -> bool {
    let kept = later.iter().take(FLAG_HORIZON).filter(|it| it.kind == Kind::Other);
    kept.map(|it| it.flags).find(|&flags| flags != FlagUse::None) == Some(FlagUse::Replaces)
}

impl X86_64 {
    /// Appends the first of `instructions`.
    #[inline]
    pub(super) fn write_instruction(
        &mut self,
        cfg: &Cfg,
        program: &Program,
        instructions: &[Instruction],
        bytes: &mut Vec<u8>,
    ) -> Option<()> {
        let instruction = &instructions[0];
        let Decoded { instruction: old, is_pinned, is_in_body } =
            self.decoded[instruction.origin as usize];
        let may_change = is_in_body
            && !is_pinned
            && !instruction
                .operands()
                .iter()
                .any(|it| it.is_fixed && instruction.kind != Kind::Other);
        let in_stack = if may_change { self.stack.offset_of(&old) } else { None };
        let has_shorter_base =
            in_stack.is_some_and(|offset| self.base_for(offset) != old.memory_base());
        if instruction.history == History::AsCompiled && !has_shorter_base {
            bytes.extend_from_slice(cfg.source.slice(old.ip() as u32..old.next_ip() as u32));
            return Some(());
        }
        let new = match (instruction.kind, instruction.operands()) {
            (Kind::Copy, &[to, from]) => self.copy(program, instruction, to, from),
            (Kind::Constant(value), &[to]) => {
                // An `xor` that has not moved changes flags that it changed before.
                let was_xor = instruction.flags == FlagUse::Replaces
                    && instruction.history != History::Relocated;
                self.constant(program, to, value, was_xor || are_flags_dead(&instructions[1..]))
            }
            (_, operands) => self.with_operands(program, old, in_stack, operands),
        };
        let encoder = &mut self.encoder.0;
        encoder.set_buffer(std::mem::take(bytes));
        let outcome = encoder.encode(&new, 0);
        *bytes = encoder.take_buffer();
        outcome.ok().map(drop)
    }

    /// The register that gives the shortest address of `offset` from the stack pointer. That itself takes a byte more.
    #[inline]
    fn base_for(&self, offset: i64) -> Register {
        let is_near = |displacement: i64| i8::try_from(displacement).is_ok();
        let from_frame_pointer = offset - i64::from(self.stack.size);
        if offset == 0 || (is_near(offset) && !is_near(from_frame_pointer)) {
            Register::RSP
        } else {
            Register::RBP
        }
    }

    fn set_stack_address(&self, new: &mut iced_x86::Instruction, offset: i64) {
        let base = self.base_for(offset);
        let displacement =
            if base == Register::RSP { offset } else { offset - i64::from(self.stack.size) };
        new.set_memory_base(base);
        new.set_memory_displacement64(displacement as u64);
        // The encoder widens a displacement that needs it.
        new.set_memory_displ_size((displacement != 0).into());
    }

    fn set_operand(
        &self,
        program: &Program,
        new: &mut iced_x86::Instruction,
        operand: u32,
        location: Location,
        size: usize,
    ) {
        if program.is_register(location) {
            new.set_op_kind(operand, OpKind::Register);
            new.set_op_register(operand, register_of(location, size));
        } else {
            new.set_op_kind(operand, OpKind::Memory);
            new.set_op_register(operand, Register::None);
            self.set_stack_address(
                new,
                program.slots[usize::from(location) - program.registers].into(),
            );
        }
    }

    fn copy(
        &self,
        program: &Program,
        instruction: &Instruction,
        to: Operand,
        from: Operand,
    ) -> iced_x86::Instruction {
        let (code, size) = if !program.is_register(to.location) {
            (Code::Mov_rm64_r64, 8)
        } else if to.width == Width::Low || instruction.has_zero_high_half {
            (Code::Mov_r32_rm32, 4)
        } else {
            (Code::Mov_r64_rm64, 8)
        };
        let mut new = iced_x86::Instruction::new();
        new.set_code(code);
        self.set_operand(program, &mut new, 0, to.location, size);
        self.set_operand(program, &mut new, 1, from.location, size);
        new
    }

    fn constant(
        &self,
        program: &Program,
        to: Operand,
        value: u64,
        may_change_flags: bool,
    ) -> iced_x86::Instruction {
        let mut new = iced_x86::Instruction::default();
        let is_register = program.is_register(to.location);
        let mut size = 4;
        if is_register && value == 0 && may_change_flags {
            new.set_code(Code::Xor_r32_rm32);
            self.set_operand(program, &mut new, 1, to.location, size);
        } else if is_register && let Ok(value) = u32::try_from(value) {
            new.set_code(Code::Mov_r32_imm32);
            new.set_op1_kind(OpKind::Immediate32);
            new.set_immediate32(value);
        } else if i32::try_from(value as i64).is_ok() {
            size = 8;
            new.set_code(Code::Mov_rm64_imm32);
            new.set_op1_kind(OpKind::Immediate32to64);
            new.set_immediate32to64(value as i64);
        } else {
            size = 8;
            new.set_code(Code::Mov_r64_imm64);
            new.set_op1_kind(OpKind::Immediate64);
            new.set_immediate64(value);
        }
        self.set_operand(program, &mut new, 0, to.location, size);
        new
    }

    /// `old` with these `operands`. `in_stack` is the offset of its memory operand, if that is in the stack.
    fn with_operands(
        &self,
        program: &Program,
        old: iced_x86::Instruction,
        in_stack: Option<i64>,
        operands: &[Operand],
    ) -> iced_x86::Instruction {
        let mut new = old;
        if let Some(offset) = in_stack {
            self.set_stack_address(&mut new, offset);
        }
        for &Operand { location, field, .. } in operands.iter().filter(|it| !it.is_fixed) {
            match field {
                BASE => {
                    new.set_memory_base(register_of(location, old.memory_base().size()));
                    new.set_memory_displ_size((old.memory_displacement64() != 0).into());
                }
                INDEX => new.set_memory_index(register_of(location, old.memory_index().size())),
                _ => {
                    let size = match old.op_kind(field.into()) {
                        OpKind::Memory => old.memory_size().size(),
                        _ => old.op_register(field.into()).size(),
                    };
                    self.set_operand(program, &mut new, field.into(), location, size);
                }
            }
        }
        new
    }
}
