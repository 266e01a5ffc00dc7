//! What each opcode does with its operands. iced-x86 is asked once for each.

use crate::elide::program::{Access, FlagUse};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpCodeOperandKind};

#[derive(Clone, Copy, Debug)]
pub(super) struct Opcode {
    pub accesses: [Access; 5],
    /// Whether its result may leave the destination as it was, all 64 bits of it.
    pub may_not_write: bool,
    /// The operands that the encoding fixes, such as a shift's `cl`, each as a bit.
    pub fixed_operands: u8,
    /// The operand that may be either a general register or memory.
    pub memory_operand: Option<u8>,
    /// Whether it uses general registers that it does not name, or writes more than one.
    pub is_irregular: bool,
    pub flags: FlagUse,
}

#[derive(Debug, Default)]
pub(super) struct Opcodes(Vec<Option<Opcode>>);

impl Opcodes {
    #[inline]
    pub fn of(&mut self, instruction: &Instruction) -> Opcode {
        let index = instruction.code() as usize;
        if self.0.len() <= index {
            self.0.resize(index + 1, None);
        }
        *self.0[index].get_or_insert_with(|| Opcode::of(instruction))
    }

    /// The same for an instruction that has been asked about before.
    #[inline]
    pub fn known(&self, instruction: &Instruction) -> Opcode {
        self.0[instruction.code() as usize].expect("each instruction is looked up as it is read")
    }
}

impl Opcode {
    fn of(instruction: &Instruction) -> Self {
        use Mnemonic::*;
        use OpCodeOperandKind as Operand;
        let mnemonic = instruction.mnemonic();
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        let mut opcode = Self {
            accesses: std::array::from_fn(|operand| match info.op_access(operand as u32) {
                OpAccess::Write => Access::Write,
                OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite => {
                    Access::Modify
                }
                _ => Access::Read,
            }),
            may_not_write: matches!(mnemonic, Bsf | Bsr),
            fixed_operands: 0,
            memory_operand: None,
            is_irregular: matches!(
                mnemonic,
                Mul | Div
                    | Idiv
                    | Mulx
                    | Cbw
                    | Cwde
                    | Cdqe
                    | Cwd
                    | Cdq
                    | Cqo
                    | Xchg
                    | Xadd
                    | Cmpxchg
                    | Cmpxchg16b
            ) || (mnemonic == Imul && instruction.op_count() == 1),
            flags: flag_use(instruction),
        };
        // With two equal operands these only write, but the next such instruction may have others.
        if matches!(mnemonic, Xor | Sub) {
            opcode.accesses[0] = Access::Modify;
        }
        for (operand, kind) in (0..).zip(instruction.op_code().op_kinds()) {
            match kind {
                Operand::al
                | Operand::ax
                | Operand::eax
                | Operand::rax
                | Operand::cl
                | Operand::dx => opcode.fixed_operands |= 1 << operand,
                Operand::r8_or_mem
                | Operand::r16_or_mem
                | Operand::r32_or_mem
                | Operand::r64_or_mem
                    if !matches!(mnemonic, Bt | Btc | Btr | Bts) =>
                {
                    opcode.memory_operand = Some(operand)
                }
                _ => {}
            }
        }
        opcode
    }
}

fn flag_use(instruction: &Instruction) -> FlagUse {
    use Mnemonic::*;
    if instruction.rflags_read() != 0 {
        FlagUse::Reads
    } else if matches!(instruction.mnemonic(), Add | Sub | Cmp | Test | And | Or | Xor | Call | Ret)
    {
        FlagUse::Replaces
    } else {
        FlagUse::None
    }
}
