//! The instructions that Cranelift uses most, told apart by their opcode and ModRM byte.

use super::common::table;
use crate::arch::classify::{Action, BranchClass, Class, Comparand, Condition, NO_REGISTER};
use crate::arch::{Test, window};
use std::hint::select_unpredictable;

pub(super) fn branch(Test(code): Test) -> BranchClass {
    use Condition::*;
    const BY_CODE: [Condition; 16] = [
        Unusual,
        Usual,
        Below,
        AboveOrEqual,
        Equal,
        NotEqual,
        BelowOrEqual,
        Above,
        Less,
        GreaterOrEqual,
        Unusual,
        Usual,
        Less,
        GreaterOrEqual,
        LessOrEqual,
        Greater,
    ];
    BranchClass { condition: BY_CODE[code as usize & 15], comparison: None }
}

/// What the ModRM byte's `rm` field names.
const REGISTER: usize = 0;
/// The register that the `reg` field names too.
const SAME_REGISTER: usize = 1;
const STACK: usize = 2;
const MEMORY: usize = 3;

/// Where an instruction names the register that it writes or compares.
#[derive(Clone, Copy)]
enum Named {
    InReg,
    InRm,
    InOpcode,
    AsRax,
    Nowhere,
}

/// `opcode` has 0x100 added after an escape. `extension` is the ModRM byte's `reg` field.
const fn classify(opcode: usize, extension: usize, operand: usize) -> (Action, Named) {
    use Named::*;
    let is_register = operand <= SAME_REGISTER;
    match opcode {
        0xe8 => (Action::Call, AsRax),
        0xff if extension == 2 => (Action::IndirectCall, AsRax),
        0x88 | 0x89 | 0xc6 | 0xc7 | 0x111 | 0x17f if operand == STACK => (Action::Spill, Nowhere),
        0x88 | 0x89 | 0xc6 | 0xc7 | 0x111 | 0x17f if !is_register => (Action::Store, Nowhere),
        0x88 | 0x89 => (Action::Copy, InRm),
        0x8b | 0x63 | 0x1b6 | 0x1b7 | 0x1be | 0x1bf => match operand {
            STACK => (Action::Reload, InReg),
            MEMORY if opcode > 0x100 => (Action::ByteLoad, InReg),
            MEMORY => (Action::Load, InReg),
            _ => (Action::Copy, InReg),
        },
        0xb8..=0xbf => (Action::Constant, InOpcode),
        0xc7 => (Action::Constant, InRm),
        0x31 | 0x33 if operand == SAME_REGISTER => (Action::Constant, InRm),
        0x8d => (Action::AddConstant, InReg),
        0x03 | 0x2b => (Action::Add, InReg),
        0x01 | 0x29 => (Action::Add, InRm),
        0x0b | 0x23 | 0x33 => (Action::Mask, InReg),
        0x09 | 0x21 | 0x31 => (Action::Mask, InRm),
        0x05 | 0x2d => (Action::AddConstant, AsRax),
        0x0d | 0x25 | 0x35 => (Action::Mask, AsRax),
        0x80 | 0x81 | 0x83 => match extension {
            7 => (Action::Compare, InRm),
            0 | 5 => (Action::AddConstant, InRm),
            _ => (Action::Mask, InRm),
        },
        0x3c | 0x3d | 0xa8 | 0xa9 => (Action::Compare, AsRax),
        0x38 | 0x39 | 0x84 | 0x85 | 0x1a3 | 0x1ba => (Action::Compare, InRm),
        0x3a | 0x3b => (Action::Compare, InReg),
        0xf6 | 0xf7 if extension == 0 => (Action::Compare, InRm),
        0x12e | 0x12f => (Action::Compare, Nowhere),
        0xc0 | 0xc1 | 0xd0..=0xd3 => (Action::Shift, InRm),
        0x140..=0x14f => (Action::Select, InReg),
        0x190..=0x19f => (Action::Select, InRm),
        0x69 | 0x6b | 0x1af => (Action::Other, InReg),
        _ => (Action::Other, Nowhere),
    }
}

const fn class(index: usize) -> (Action, Named) {
    classify(index >> 5, index >> 2 & 7, index & 3)
}

/// Mispredicted branches would cost most of the time, so the classes are looked up.
static CLASSES: [(Action, Named); 512 << 5] = table!(class, 16384);

/// An instruction's start, past its other prefixes.
struct Head {
    /// The REX byte, or 0.
    rex: u8,
    /// With 0x100 added if it is escaped.
    opcode: usize,
    /// The bytes after that.
    rest: u64,
}

#[inline]
fn head(mut bytes: u64) -> Head {
    bytes >>= 8 * u32::from(matches!(bytes as u8, 0x66 | 0xf2 | 0xf3));
    let has_rex = bytes & 0xf0 == 0x40;
    let rex = bytes as u8 * u8::from(has_rex);
    bytes >>= 8 * u32::from(has_rex);
    // VEX stands for the prefixes and the escape. Only its first map holds anything that we know.
    match bytes as u8 {
        0xc5 => {
            Head { rex: 0, opcode: 0x100 | usize::from((bytes >> 16) as u8), rest: bytes >> 24 }
        }
        0xc4 if bytes >> 8 & 3 == 1 => {
            Head { rex: 0, opcode: 0x100 | usize::from((bytes >> 24) as u8), rest: bytes >> 32 }
        }
        first => {
            let is_escaped = first == 0x0f;
            bytes >>= 8 * u32::from(is_escaped);
            let opcode = usize::from(is_escaped) << 8 | usize::from(bytes as u8);
            Head { rex, opcode, rest: bytes >> 8 }
        }
    }
}

/// The instruction that starts with these eight bytes, which are little-endian.
#[inline(always)]
pub(in crate::arch) fn instruction(bytes: u64) -> Class {
    let Head { rex, opcode, rest } = head(bytes);
    let [modrm, sib, ..] = rest.to_le_bytes();
    let reg = modrm >> 3 & 7 | (rex & 4) << 1;
    let base = modrm & 7 | (rex & 1) << 3;
    let is_register = modrm >= 0xc0;
    let has_sib = modrm & 7 == 4;
    let is_stack = has_sib & (sib == 0x24) & (rex & 3 == 0);
    let (operand, rm) = select_unpredictable(
        is_register,
        (REGISTER + usize::from(reg == base), base),
        (MEMORY - usize::from(is_stack), NO_REGISTER),
    );
    let (action, named) =
        CLASSES[(opcode << 5 | usize::from(reg & 7) << 2 | operand) % CLASSES.len()];
    let in_opcode = opcode as u8 & 7 | (rex & 1) << 3;
    let registers = u64::from_le_bytes([reg, rm, in_opcode, 0, NO_REGISTER, 0, 0, 0]);
    let in_sib = 1 << (sib & 7 | (rex & 1) << 3) | 1 << (sib >> 3 & 7 | (rex & 2) << 2);
    let reads = select_unpredictable(has_sib & !is_register, in_sib, 1 << base)
        | u32::from(opcode & !1 == 0x88 || opcode < 0x40) << reg;
    Class {
        action,
        register: (registers >> (8 * named as u32)) as u8,
        source: select_unpredictable(matches!(named, Named::InReg), rm, reg),
        reads: select_unpredictable(matches!(named, Named::InOpcode | Named::AsRax), 0, reads),
    }
}

pub(super) fn comparand(bytes: &[u8]) -> Comparand {
    let Head { rex, opcode, rest } = head(window(bytes));
    let last = bytes.last().map_or(0, |&byte| byte as i8);
    let last_four = bytes.last_chunk().map_or(0, |&word| i32::from_le_bytes(word));
    let is_one_register =
        rest as u8 >= 0xc0 && rest >> 3 & 7 == rest & 7 && rex >> 2 & 1 == rex & 1;
    match opcode {
        0x3c | 0x80 | 0x83 => Comparand::Constant(last.into()),
        0x3d | 0x81 => Comparand::Constant(last_four),
        0x84 | 0x85 if is_one_register => Comparand::Constant(0),
        0x84 | 0x85 => Comparand::Bits(u32::MAX),
        0xa8 | 0xf6 => Comparand::Bits((last as u8).into()),
        0xa9 | 0xf7 => Comparand::Bits(last_four as u32),
        0x1a3 | 0x1ba => Comparand::Bits(1),
        0x12e | 0x12f => Comparand::Float,
        _ => Comparand::Register,
    }
}
