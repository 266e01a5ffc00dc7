//! x86-64: decoding through iced-x86, the two branch sizes, multi-byte NOPs and the probe.

mod cases;
pub(super) mod classify;
pub(super) mod common;

use super::{
    Branching, Classifier, CounterAt, CounterField, Decoding, Dispatching, Field, Flow, Form,
    Guarded, Inst, JccErratum, Operand, PeerDefaults, Probing, Role, Target, Test,
};
use crate::boundary::Boundary;
use iced_x86::{
    ConditionCode, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};

pub(super) static TARGET: Target = Target {
    name: "x86_64",
    instruction_boundary: Boundary::NONE,
    decoding: Decoding::X86,
    dispatching: Some(Dispatching {
        read: cases::read_dispatch,
        read_step: cases::read_step,
        write_test: cases::write_test,
        recognise_test: cases::recognise_test,
    }),
    classifier: Some(Classifier { comparand: classify::comparand, branch: classify::branch }),
    branching: Branching { read, forms, write, sense_bit: |_| 1, compare },
    trap_len: 2,
    breakpoint: &[0xcc],
    linkers_trap: &[0xcc],
    longest_nop: LONGEST_NOP as u32,
    write_nops,
    jcc_erratum: Some(JccErratum { kind: guarded_kind, fuses }),
    probing: Some(Probing {
        write: write_probe,
        fields: &[(4, CounterField::Relative32), (15, CounterField::Relative32)],
        recognise: recognise_probe,
    }),
    keeps_order: None,
    peer_defaults: PeerDefaults {
        gcc: [[16, 0, 0, 0], [16, 11, 8, 0], [16, 11, 8, 0]],
        gcc_adds_eight: true,
        has_max_skip: true,
        most_machine_log2: Boundary::MAX.log2(),
        llvm: Some([16, 1, 16]),
        ryujit_settles: Some(true),
        stock: [1, 1, 1],
    },
};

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

const LONGEST_NOP: usize = NOPS.len() - 1;

fn write_nops(out: &mut Vec<u8>, _: u32, len: u32) {
    for _ in 0..len as usize / LONGEST_NOP {
        out.extend_from_slice(NOPS[LONGEST_NOP]);
    }
    out.extend_from_slice(NOPS[len as usize % LONGEST_NOP]);
}

/// A test is a condition code. Prefixed branches, `jrcxz` and `loop` keep their bytes.
fn read(inst: &[u8]) -> Option<Test> {
    match inst {
        [0xeb | 0xe9, ..] => Some(Test::ALWAYS),
        [opcode @ 0x70..=0x7f, ..] | [0x0f, opcode @ 0x80..=0x8f, ..] => {
            Some(Test(u32::from(opcode & 0xf)))
        }
        _ => None,
    }
}

const JMP: [Form; 2] = [Form::new(2, 2, 8), Form::new(5, 5, 32)];
const JCC: [Form; 2] = [Form::new(2, 2, 8), Form::new(6, 6, 32)];
/// What a jump and a conditional branch grow by in their long forms. No other target has two sizes
/// of jump.
pub(crate) const LONG_BRANCH_GROWTH: [u32; 2] =
    [(JMP[1].len - JMP[0].len) as u32, (JCC[1].len - JCC[0].len) as u32];

fn forms(test: Test) -> &'static [Form] {
    if test == Test::ALWAYS { &JMP } else { &JCC }
}

fn guarded_kind(inst: Inst, bytes: &[u8]) -> Option<Guarded> {
    match inst.flow {
        Flow::Branch => Some(Guarded::Jcc),
        Flow::Jump => Some(Guarded::Jmp),
        Flow::Call => match bytes.iter().find(|byte| matches!(byte, 0xe8 | 0xff | 0x0f)) {
            Some(0xe8) => Some(Guarded::Call),
            Some(0xff) => Some(Guarded::Indirect),
            _ => None,
        },
        Flow::Return => Some(Guarded::Ret),
        Flow::IndirectJump => Some(Guarded::Indirect),
        Flow::Next | Flow::Trap => None,
    }
}

fn write(out: &mut Vec<u8>, test: Test, form: u8, distance: i64) -> Option<()> {
    let near = |len| i32::try_from(distance - len).ok().map(i32::to_le_bytes);
    let short = i8::try_from(distance - 2).ok().map(|it| it as u8);
    match (test, form) {
        (Test::ALWAYS, 0) => out.extend_from_slice(&[0xeb, short?]),
        (Test(code), 0) => out.extend_from_slice(&[0x70 | code as u8, short?]),
        (Test::ALWAYS, _) => {
            let [a, b, c, d] = near(5)?;
            out.extend_from_slice(&[0xe9, a, b, c, d]);
        }
        (Test(code), _) => {
            let [a, b, c, d] = near(6)?;
            out.extend_from_slice(&[0x0f, 0x80 | code as u8, a, b, c, d]);
        }
    }
    Some(())
}

fn compare(old: &[u8], new: &[u8]) -> Option<bool> {
    let code = |inst: &[u8]| match *inst {
        [0x0f, opcode, _, _, _, _] => opcode.checked_sub(0x80).filter(|&code| code < 16),
        [opcode, _] => opcode.checked_sub(0x70).filter(|&code| code < 16),
        _ => None,
    };
    let old = code(old)?;
    let new = code(new)?;
    (old / 2 == new / 2).then_some(old == new)
}

/// `push rax; mov rax, [counter]; lea rax, [rax + 1]; mov [counter], rax; pop rax`, which leaves
/// the flags alone. It overwrites the word below the stack pointer.
fn write_probe(out: &mut Vec<u8>, counter: CounterAt) {
    let access = |out: &mut Vec<u8>, absolute, relative| match counter {
        CounterAt::Address(address) => {
            out.extend([0x48, absolute].into_iter().chain(address.to_le_bytes()))
        }
        CounterAt::Relocated => out.extend([0x48, relative, 0x05, 0, 0, 0, 0]),
    };
    out.push(0x50);
    access(out, 0xa1, 0x8b);
    out.extend([0x48, 0x8d, 0x40, 1]);
    access(out, 0xa3, 0x89);
    out.push(0x58);
}

fn recognise_probe(bytes: &[u8]) -> Option<u32> {
    const RELOCATED: &[u8] = b"\x50\x48\x8b\x05\0\0\0\0\x48\x8d\x40\x01\x48\x89\x05\0\0\0\0\x58";
    let is_absolute = bytes.first_chunk::<26>().is_some_and(|probe| {
        probe[..3] == *b"\x50\x48\xa1"
            && probe[11..17] == *b"\x48\x8d\x40\x01\x48\xa3"
            && probe[3..11] == probe[17..25]
            && probe[25] == 0x58
    });
    if is_absolute {
        Some(26)
    } else {
        bytes.starts_with(RELOCATED).then_some(RELOCATED.len() as u32)
    }
}

/// Whether Intel cores fuse `pair`: an instruction, and the conditional branch after it.
fn fuses(pair: &[u8]) -> bool {
    use ConditionCode::{e, g, ge, l, le, ne, no, np, ns, o, p, s};
    let mut decoder = iced_x86::Decoder::new(64, pair, DecoderOptions::AMD);
    let first = decoder.decode();
    let condition = decoder.decode().condition_code();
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
            decoder: iced_x86::Decoder::new(64, bytes, DecoderOptions::AMD),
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
        // A distance from the low half of the pc is not one that we can move. Nor is that of a branch with
        // an operand-size prefix, which AMD cuts to 16 bits and Intel does not.
        if inst.is_invalid()
            || inst.memory_base() == Register::EIP
            || inst.op0_kind() == OpKind::NearBranch16
        {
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
            Mnemonic::Endbr64 => Role::Landing,
            Mnemonic::Lea if operand.is_some() => Role::Address,
            Mnemonic::Cmpxchg | Mnemonic::Cmpxchg16b => Role::StoreExclusive,
            _ => Role::Plain,
        };
        Some(Inst { len, flow, role, operand })
    }
}
