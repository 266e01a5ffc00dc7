//! What one x86-64 instruction reads and writes, by iced-x86.

use super::flow::{ALL_FLAGS, Part, REGISTERS};
use crate::frame::Registers;
use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

/// The frame as an instruction finds it. It is the same in both versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stack {
    /// As the caller left it.
    Entered,
    /// The caller's frame pointer has been pushed.
    Pushed,
    /// The stack pointer is so many bytes below the frame pointer.
    Framed(u32),
    /// The frame has been taken down.
    Left,
}

/// What holds for every instruction with one opcode.
#[derive(Clone, Copy, Debug)]
pub(super) struct Opcode {
    accesses: [OpAccess; 5],
    /// The general registers that it uses without naming them. All that it writes are taken to be read too,
    /// unless it is sure to replace them.
    pub implicit_reads: Registers,
    pub implicit_writes: Registers,
    pub flags_read: u8,
    pub flags_written: u8,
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
        *self.0[index].get_or_insert_with(|| Opcode::probe(*instruction))
    }
}

impl Opcode {
    /// iced-x86 lists named and implied registers together, and has special cases for operands that are the
    /// same. So it is asked about a twin whose operands all differ, and are registers that nothing implies.
    fn probe(mut twin: Instruction) -> Self {
        const FIRST_STAND_IN: u32 = 8;
        for operand in 0..twin.op_count() {
            if twin.op_kind(operand) == OpKind::Memory {
                twin.set_memory_base(Register::R14);
                twin.set_memory_index(Register::None);
            } else if twin.op_register(operand).is_gpr() {
                let first = match twin.op_register(operand).size() {
                    1 => Register::R8L,
                    2 => Register::R8W,
                    4 => Register::R8D,
                    _ => Register::R8,
                };
                twin.set_op_register(operand, first + operand);
            }
        }
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(&twin);
        let mut opcode = Self {
            accesses: std::array::from_fn(|operand| info.op_access(operand as u32)),
            implicit_reads: 0,
            implicit_writes: 0,
            flags_read: twin.rflags_read() as u8 & ALL_FLAGS,
            flags_written: (twin.rflags_modified() & !twin.rflags_undefined()) as u8 & ALL_FLAGS,
        };
        for used in info.used_registers().iter().filter(|it| it.register().is_gpr()) {
            let number = number_of(used.register());
            if u32::from(number) < FIRST_STAND_IN {
                if used.access() != OpAccess::Write || used.register().size() < 4 {
                    opcode.implicit_reads |= 1 << number;
                }
                if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                    opcode.implicit_writes |= 1 << number;
                }
            }
        }
        use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
        // A count of zero leaves the flags alone, and the twin has just one count.
        if matches!(twin.mnemonic(), Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd) {
            opcode.flags_written = 0;
        }
        if matches!(twin.mnemonic(), Rcl | Rcr) {
            opcode.flags_read = ALL_FLAGS;
        }
        opcode
    }
}

#[inline]
fn number_of(register: Register) -> u8 {
    register.full_register().number() as u8
}

/// The use of a location by one operand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Use {
    pub location: u8,
    pub is_read: bool,
    /// Whether the high half is read too.
    pub is_whole: bool,
    pub write: Option<Part>,
}

/// An instruction, taken apart.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parts {
    /// All of it but its locations and the place that it names in the function.
    pub shape: Instruction,
    uses: [Use; 6],
    use_count: usize,
    /// Whether it lets out an address from which a followed slot could be reached.
    pub exposes_frame: bool,
    /// Whether an operand that it writes is the stack pointer or the frame pointer.
    pub changes_frame: bool,
}

impl Parts {
    #[inline]
    pub fn uses(&self) -> &[Use] {
        &self.uses[..self.use_count]
    }

    #[inline]
    fn add(&mut self, found: Use) -> Option<()> {
        *self.uses.get_mut(self.use_count)? = found;
        self.use_count += 1;
        Some(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Move {
    Copy {
        to: u8,
        from: u8,
    },
    Extend {
        to: u8,
        from: u8,
    },
    Set {
        to: u8,
        value: u64,
    },
    /// Sets it to zero, and changes the flags.
    Clear {
        to: u8,
    },
}

impl Move {
    pub fn destination(self) -> u8 {
        match self {
            Self::Copy { to, .. }
            | Self::Extend { to, .. }
            | Self::Set { to, .. }
            | Self::Clear { to } => to,
        }
    }
}

/// Which registers and slots are followed. The other registers are written only by paired instructions that name
/// the same ones, so they are always equal.
#[derive(Clone, Copy)]
pub(super) struct Locations<'a> {
    pub reserved: Registers,
    /// By their offsets from the stack pointer, when that is `frame_size` below the frame pointer.
    pub slots: &'a [u32],
    pub frame_size: u32,
    pub first_private: u32,
    pub only_compares_stack_pointer: bool,
}

const FRAME_REGISTERS: Registers = 1 << 4 | 1 << 5;
/// The frame pointer points at its old value, and the return address follows.
const FIRST_INCOMING_ARGUMENT: i64 = 16;

impl Locations<'_> {
    pub fn unfollowed(self) -> Registers {
        self.reserved | FRAME_REGISTERS
    }

    #[inline]
    fn of_register(self, register: Register) -> Option<u8> {
        if !register.is_gpr() {
            return None;
        }
        Some(number_of(register)).filter(|number| self.unfollowed() >> number & 1 == 0)
    }

    /// The offset from the frame pointer that the memory operand's base and displacement come to.
    #[inline]
    fn position(instruction: &Instruction, stack: Stack) -> Option<i64> {
        let displacement = instruction.memory_displacement64() as i64;
        match (instruction.memory_base(), stack) {
            _ if instruction.has_segment_prefix() => None,
            (Register::RBP, Stack::Framed(_)) => Some(displacement),
            (Register::RSP, Stack::Framed(depth)) => Some(displacement - i64::from(depth)),
            _ => None,
        }
    }

    /// The first slot that ends after `position`, and how far after its start that lies.
    #[inline]
    fn slot_near(self, position: i64) -> Option<(u8, i64)> {
        let offset = position + i64::from(self.frame_size);
        let index = self.slots.partition_point(|&slot| i64::from(slot) + 8 <= offset);
        Some(((REGISTERS + index) as u8, offset - i64::from(*self.slots.get(index)?)))
    }

    #[inline]
    fn of_operand(self, instruction: &Instruction, operand: u32, stack: Stack) -> Option<u8> {
        match instruction.op_kind(operand) {
            OpKind::Register => self.of_register(instruction.op_register(operand)),
            OpKind::Memory
                if stack == Stack::Framed(self.frame_size)
                    && instruction.memory_index() == Register::None =>
            {
                let (slot, within) = self.slot_near(Self::position(instruction, stack)?)?;
                (within == 0).then_some(slot)
            }
            _ => None,
        }
    }

    #[inline]
    pub fn as_move(self, instruction: &Instruction, stack: Stack) -> Option<Move> {
        let location = |operand| self.of_operand(instruction, operand, stack);
        let register = || self.of_register(instruction.op0_register());
        match instruction.code() {
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => {
                Some(Move::Copy { to: location(0)?, from: location(1)? })
            }
            Code::Mov_r32_rm32 | Code::Mov_rm32_r32 => {
                Some(Move::Extend { to: register()?, from: location(1)? })
            }
            Code::Mov_r32_imm32 | Code::Mov_rm32_imm32 => {
                Some(Move::Set { to: register()?, value: instruction.immediate32().into() })
            }
            Code::Mov_r64_imm64 | Code::Mov_rm64_imm32 => {
                Some(Move::Set { to: location(0)?, value: instruction.immediate(1) })
            }
            Code::Xor_r32_rm32 | Code::Xor_rm32_r32 | Code::Xor_r64_rm64 | Code::Xor_rm64_r64
                if instruction.op0_register() == instruction.op1_register() =>
            {
                Some(Move::Clear { to: register()? })
            }
            _ => None,
        }
    }

    /// Takes apart an instruction that is no move. Fails if it touches a slot in a way that is not followed.
    #[inline]
    pub fn take_apart(
        self,
        instruction: &Instruction,
        opcode: &Opcode,
        stack: Stack,
    ) -> Option<Parts> {
        let mut parts = Parts {
            shape: *instruction,
            uses: Default::default(),
            use_count: 0,
            exposes_frame: false,
            changes_frame: false,
        };
        for operand in 0..instruction.op_count() {
            let access = opcode.accesses[operand as usize];
            match instruction.op_kind(operand) {
                OpKind::Register => self.take_register(&mut parts, operand, access)?,
                OpKind::Memory => self.take_memory(&mut parts, operand, access, stack)?,
                OpKind::NearBranch64 => parts.shape.set_near_branch64(0),
                OpKind::Immediate8
                | OpKind::Immediate8_2nd
                | OpKind::Immediate16
                | OpKind::Immediate32
                | OpKind::Immediate64
                | OpKind::Immediate8to16
                | OpKind::Immediate8to32
                | OpKind::Immediate8to64
                | OpKind::Immediate32to64 => {}
                _ => return None,
            }
        }
        Some(parts)
    }

    #[inline]
    fn take_register(self, parts: &mut Parts, operand: u32, access: OpAccess) -> Option<()> {
        let register = parts.shape.op_register(operand);
        let is_written = !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead);
        let Some(location) = self.of_register(register) else {
            if is_frame_register(register) {
                let is_compared = parts.shape.mnemonic() == Mnemonic::Cmp
                    || (self.only_compares_stack_pointer && register == Register::RSP);
                parts.changes_frame |= is_written;
                parts.exposes_frame |= !is_compared;
            }
            return Some(());
        };
        let is_high_byte = (Register::AH..=Register::BH).contains(&register);
        parts
            .shape
            .set_op_register(operand, if is_high_byte { Register::AH } else { Register::RAX });
        // A write that may not happen leaves the high half as it was.
        let is_conditional = matches!(access, OpAccess::CondWrite | OpAccess::ReadCondWrite)
            || matches!(parts.shape.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr) && is_written;
        let part = match register.size() {
            1 | 2 => Part::Low,
            4 if !is_conditional => Part::Extended,
            _ => Part::Whole,
        };
        parts.add(Use {
            location,
            is_read: access != OpAccess::Write || is_conditional || part == Part::Low,
            is_whole: part == Part::Whole,
            write: is_written.then_some(part),
        })
    }

    #[inline]
    fn take_memory(
        self,
        parts: &mut Parts,
        operand: u32,
        access: OpAccess,
        stack: Stack,
    ) -> Option<()> {
        let instruction = parts.shape;
        let base = instruction.memory_base();
        let index = instruction.memory_index();
        // The size of a displacement is only a matter of encoding.
        parts.shape.set_memory_displ_size(0);
        if instruction.is_ip_rel_memory_operand() {
            parts.shape.set_memory_displacement64(0);
        }
        parts.exposes_frame |= is_frame_register(index);
        if is_frame_register(base) {
            let Some(position) = Self::position(&instruction, stack) else {
                // With no frame there are no slots, but their bytes still lie below the stack pointer.
                let is_above = instruction.memory_displacement64() as i64 >= 0;
                let is_plain = base == Register::RSP && index == Register::None;
                return (is_above && is_plain && !instruction.has_segment_prefix()).then_some(());
            };
            parts.shape.set_memory_base(Register::RBP);
            parts.shape.set_memory_displacement64(position as u64);
            let size = instruction.memory_size().size() as i64;
            let takes_bit_offset = matches!(
                instruction.mnemonic(),
                Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts
            );
            if size == 0 || index != Register::None || takes_bit_offset {
                let offset = position + i64::from(self.frame_size);
                let is_contained = (0..i64::from(self.first_private)).contains(&offset);
                // Where no explicit slot is known, this may be the address of one with an offset added.
                let is_argument = position >= FIRST_INCOMING_ARGUMENT && self.first_private > 0;
                parts.exposes_frame |= !is_contained && !is_argument;
            } else if let Some((slot, within)) = self.slot_near(position)
                && within + size > 0
            {
                if stack != Stack::Framed(self.frame_size) {
                    // A stack probe. The slots are forgotten when the stack pointer next moves.
                    return (access == OpAccess::Write).then_some(());
                }
                if within != 0 || size > 8 || access != OpAccess::Read {
                    return None;
                }
                parts.shape.set_op_kind(operand, OpKind::Register);
                parts.shape.set_op_register(operand, Register::RAX);
                parts.shape.set_memory_base(Register::None);
                parts.shape.set_memory_displacement64(0);
                return parts.add(Use {
                    location: slot,
                    is_read: true,
                    is_whole: size > 4,
                    write: None,
                });
            }
        }
        // The low half of a sum depends on low halves alone.
        let is_whole = instruction.code() != Code::Lea_r32_m;
        let stand_in =
            |register: Register| if register.is_gpr64() { Register::RAX } else { Register::EAX };
        if let Some(location) = self.of_register(base) {
            parts.shape.set_memory_base(stand_in(base));
            parts.add(Use { location, is_read: true, is_whole, write: None })?;
        }
        if let Some(location) = self.of_register(index) {
            parts.shape.set_memory_index(stand_in(index));
            parts.add(Use { location, is_read: true, is_whole, write: None })?;
        }
        Some(())
    }
}

#[inline]
fn is_frame_register(register: Register) -> bool {
    register.is_gpr() && FRAME_REGISTERS >> number_of(register) & 1 == 1
}
