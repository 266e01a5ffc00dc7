//! x86-64: decoding through iced-x86, the two branch sizes, and multi-byte NOPs.

use super::{Field, Flow, Inst, Operand, Role};
use iced_x86::{
    ConditionCode, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};

pub(super) const INT3: u8 = 0xcc;

/// The NOP of each length, as gas writes them.
const NOPS: [&[u8]; 12] = [
    &[],
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0x00],
    &[0x0f, 0x1f, 0x40, 0],
    &[0x0f, 0x1f, 0x44, 0, 0],
    &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
    &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
    &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    &[0x66, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    &[0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    &[0x66, 0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
];

pub(super) const LONGEST_NOP: u32 = NOPS.len() as u32 - 1;

pub(super) fn write_nops(out: &mut Vec<u8>, len: u32) {
    let longest = LONGEST_NOP as usize;
    for _ in 0..len as usize / longest {
        out.extend_from_slice(NOPS[longest]);
    }
    out.extend_from_slice(NOPS[len as usize % longest]);
}

/// Prefixed branches, `jrcxz` and `loop` keep the size that they came in.
pub(super) fn branch_sizes(inst: &[u8]) -> Option<[u8; 2]> {
    match inst {
        [0xeb | 0xe9, ..] => Some([2, 5]),
        [0x70..=0x7f, ..] | [0x0f, 0x80..=0x8f, ..] => Some([2, 6]),
        _ => None,
    }
}

pub(super) fn write_branch(
    out: &mut Vec<u8>,
    inst: &[u8],
    long: bool,
    distance: i64,
) -> Option<()> {
    let condition = match inst {
        [0xeb | 0xe9, ..] => None,
        [0x0f, opcode, ..] | [opcode, ..] => Some(opcode & 0xf),
        [] => return None,
    };
    let (form, field): (&[u8], _) = match (condition, long) {
        (None, false) => (&[0xeb, 0], Field::Rel8),
        (None, true) => (&[0xe9, 0, 0, 0, 0], Field::Rel32(1)),
        (Some(condition), false) => (&[0x70 | condition, 0], Field::Rel8),
        (Some(condition), true) => (&[0x0f, 0x80 | condition, 0, 0, 0, 0], Field::Rel32(2)),
    };
    let start = out.len();
    out.extend_from_slice(form);
    field.patch(&mut out[start..], distance)
}

/// Whether Intel cores fuse `pair`: an instruction, and the conditional branch after it.
pub(crate) fn fuses(pair: &[u8]) -> bool {
    use ConditionCode::{e, g, ge, l, le, ne, no, np, ns, o, p, s};
    let mut decoder = iced_x86::Decoder::new(64, pair, DecoderOptions::NONE);
    let (first, condition) = (decoder.decode(), decoder.decode().condition_code());
    let writes_memory = first.op0_kind() == OpKind::Memory;
    let has_immediate = first.try_immediate(1).is_ok();
    let is_on_sign_parity_or_overflow = matches!(condition, o | no | s | ns | p | np);
    !first.is_ip_rel_memory_operand()
        && match first.mnemonic() {
            _ if writes_memory && has_immediate => false,
            Mnemonic::Test => true,
            Mnemonic::Cmp => !is_on_sign_parity_or_overflow,
            _ if writes_memory => false,
            Mnemonic::And => true,
            Mnemonic::Add | Mnemonic::Sub => !is_on_sign_parity_or_overflow,
            Mnemonic::Inc | Mnemonic::Dec => matches!(condition, e | ne | l | ge | le | g),
            _ => false,
        }
}

pub(super) struct Decoder<'a> {
    decoder: iced_x86::Decoder<'a>,
    last: Instruction,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self {
            decoder: iced_x86::Decoder::new(64, bytes, DecoderOptions::NONE),
            last: Instruction::new(),
        }
    }

    #[inline]
    pub(super) fn decode(&mut self, offset: u32) -> Option<Inst> {
        self.decoder.set_position(offset as usize).ok()?;
        // With every instruction at address 0, a decoded address is a distance.
        self.decoder.set_ip(0);
        self.decoder.decode_out(&mut self.last);
        let inst = &self.last;
        if inst.is_invalid() {
            return None;
        }
        let len = inst.len() as u32;
        let flow = match inst.flow_control() {
            FlowControl::Next | FlowControl::Interrupt => Flow::Next,
            FlowControl::Call | FlowControl::IndirectCall => Flow::Call,
            FlowControl::ConditionalBranch => Flow::Branch,
            FlowControl::XbeginXabortXend if inst.op0_kind() == OpKind::NearBranch64 => {
                Flow::Branch
            }
            FlowControl::XbeginXabortXend => Flow::Next,
            FlowControl::UnconditionalBranch => Flow::Jump,
            FlowControl::IndirectBranch => Flow::IndirectJump,
            FlowControl::Return => Flow::Return,
            FlowControl::Exception => Flow::Trap,
        };
        let operand = if inst.op0_kind() == OpKind::NearBranch64 {
            let offsets = self.decoder.get_constant_offsets(inst);
            let field = match offsets.immediate_size() {
                1 => Field::Rel8,
                4 => Field::Rel32(offsets.immediate_offset() as u8),
                _ => return None,
            };
            Some(Operand { field, distance: inst.near_branch64() as i64 })
        } else if inst.memory_base() == Register::RIP {
            let at = self.decoder.get_constant_offsets(inst).displacement_offset();
            Some(Operand {
                field: Field::Rel32(at as u8),
                distance: inst.memory_displacement64() as i64,
            })
        } else {
            None
        };
        let role = match inst.mnemonic() {
            Mnemonic::Nop => Role::Nop,
            Mnemonic::Lea if operand.is_some() => Role::Address,
            Mnemonic::Cmpxchg | Mnemonic::Cmpxchg16b => Role::StoreExclusive,
            _ => Role::Plain,
        };
        Some(Inst { len, flow, role, operand })
    }
}
