//! The instructions that Cranelift uses most, told apart by their opcode and ModRM byte.

use crate::target::Test;
use crate::target::glance::{Action, Comparand, Condition, Glance};

pub(super) fn branch(Test(code): Test) -> (Condition, Option<Glance>) {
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
    (BY_CODE[code as usize & 15], None)
}

#[inline]
pub(super) fn instruction(bytes: &[u8]) -> Glance {
    let byte = |at: usize| bytes.get(at).copied().unwrap_or(0);
    let mut at = usize::from(matches!(byte(0), 0x66 | 0xf2 | 0xf3));
    let rex = if byte(at) & 0xf0 == 0x40 { byte(at) } else { 0 };
    at += usize::from(rex != 0);
    // VEX stands for the prefixes and the escape.
    let (escape, skipped) = match byte(at) {
        0x0f => (0x100, 1),
        0xc5 => (0x100, 2),
        0xc4 => (u16::from(byte(at + 1) & 3) << 8, 3),
        _ => (0, 0),
    };
    at += skipped;
    let (opcode, modrm) = (escape | u16::from(byte(at)), byte(at + 1));
    let (reg, extension) = (Some(modrm >> 3 & 7 | (rex & 4) << 1), modrm >> 3 & 7);
    let rm = (modrm >= 0xc0).then_some(modrm & 7 | (rex & 1) << 3);
    let is_stack = rm.is_none() && modrm & 7 == 4 && byte(at + 2) == 0x24 && rex & 3 == 0;
    let long = |from_end: usize| i32::from_le_bytes([0, 1, 2, 3].map(|it| byte(from_end + it)));
    let last = || i32::from(bytes.last().copied().unwrap_or(0) as i8);
    let last_four = || long(bytes.len().saturating_sub(4));
    let compare = |with| Action::Compare(with);
    let (action, register) = match opcode {
        0xe8 => (Action::Call, Some(0)),
        0xff if extension == 2 => (Action::IndirectCall, Some(0)),
        0x88 | 0x89 | 0xc6 | 0xc7 | 0x111 | 0x17f if is_stack => (Action::Spill, None),
        0x88 | 0x89 | 0xc6 | 0xc7 | 0x111 | 0x17f if rm.is_none() => (Action::Store, None),
        0x88 | 0x89 => (Action::Copy(reg.unwrap_or(0)), rm),
        0x8b | 0x63 | 0x1b6 | 0x1b7 | 0x1be | 0x1bf => match rm {
            Some(from) => (Action::Copy(from), reg),
            None if is_stack => (Action::Reload, reg),
            None if opcode > 0x100 => (Action::ByteLoad, reg),
            None => (Action::Load, reg),
        },
        0xb8..=0xbf => (Action::Constant, Some(opcode as u8 & 7 | (rex & 1) << 3)),
        0xc7 => (Action::Constant, rm),
        0x31 | 0x33 if reg == rm => (Action::Constant, rm),
        0x8d if modrm & 7 != 4 || byte(at + 2) & 0x38 == 0x20 => (Action::AddConstant, reg),
        0x8d | 0x03 | 0x2b => (Action::Add, reg),
        0x01 | 0x29 => (Action::Add, rm),
        0x0b | 0x23 | 0x33 => (Action::Mask, reg),
        0x09 | 0x21 | 0x31 => (Action::Mask, rm),
        0x05 | 0x2d => (Action::AddConstant, Some(0)),
        0x0d | 0x25 | 0x35 => (Action::Mask, Some(0)),
        0x80 | 0x81 | 0x83 => match extension {
            7 => (
                compare(Comparand::Constant(if opcode == 0x81 { last_four() } else { last() })),
                rm,
            ),
            0 | 5 => (Action::AddConstant, rm),
            _ => (Action::Mask, rm),
        },
        0x3c => (compare(Comparand::Constant(last())), Some(0)),
        0x3d => (compare(Comparand::Constant(last_four())), Some(0)),
        0x38 | 0x39 => (compare(Comparand::Register), rm),
        0x3a | 0x3b => (compare(Comparand::Register), reg),
        0x84 | 0x85 if reg == rm => (compare(Comparand::Constant(0)), rm),
        0x84 | 0x85 => (compare(Comparand::Bits(u32::MAX)), rm),
        0xa8 => (compare(Comparand::Bits(last() as u8 as u32)), Some(0)),
        0xa9 => (compare(Comparand::Bits(last_four() as u32)), Some(0)),
        0xf6 if extension == 0 => (compare(Comparand::Bits(last() as u8 as u32)), rm),
        0xf7 if extension == 0 => (compare(Comparand::Bits(last_four() as u32)), rm),
        0x1a3 | 0x1ba => (compare(Comparand::Bits(1)), rm),
        0x12e | 0x12f => (compare(Comparand::Float), None),
        0xc0 | 0xc1 | 0xd0..=0xd3 => (Action::Shift, rm),
        0x140..=0x14f => (Action::Select, reg),
        0x190..=0x19f => (Action::Select, rm),
        0x69 | 0x6b | 0x1af => (Action::Other, reg),
        _ => (Action::Other, None),
    };
    Glance { action, register, is_wide: rex & 8 != 0 }
}
