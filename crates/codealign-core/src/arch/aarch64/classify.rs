//! The instructions that Cranelift uses most, told apart by their encoding's class.

use crate::arch::classify::{Action, BranchClass, Class, Comparand, Condition, NO_REGISTER};
use crate::arch::{Test, word_at};

pub(super) fn branch(Test(word): Test) -> BranchClass {
    use Condition::*;
    const BY_CODE: [Condition; 16] = [
        Equal,
        NotEqual,
        AboveOrEqual,
        Below,
        Less,
        GreaterOrEqual,
        Unusual,
        Usual,
        Above,
        BelowOrEqual,
        GreaterOrEqual,
        Less,
        Greater,
        LessOrEqual,
        Usual,
        Usual,
    ];
    if super::is_b_cond(word) {
        return BranchClass { condition: BY_CODE[word as usize & 15], comparison: None };
    }
    let with = if word >> 25 & 1 == 1 { Comparand::Bits(1) } else { Comparand::Constant(0) };
    let condition = if word >> 24 & 1 == 1 { NotEqual } else { Equal };
    BranchClass { condition, comparison: Some((word as u8 & 31, with)) }
}

/// The instruction that starts with these eight bytes, which are little-endian.
#[inline(always)]
pub(in crate::arch) fn instruction(bytes: u64) -> Class {
    let word = bytes as u32;
    let [to, first, second] = [0, 5, 16].map(|shift| (word >> shift & 31) as u8);
    let is = |mask, bits| word & mask == bits;
    let sets_only_flags = word >> 29 & 1 == 1 && to == 31;
    let class = word >> 24 & 0x1f;
    let (action, register) = match class {
        _ if is(0xfc00_0000, 0x9400_0000) => (Action::Call, 0),
        _ if is(0xffff_fc1f, 0xd63f_0000) => (Action::IndirectCall, 0),
        0x08 | 0x09 | 0x0c | 0x0d | 0x18 | 0x19 | 0x1c | 0x1d => {
            let loads = if word >> 28 & 1 == 1 { word >> 22 & 3 != 0 } else { word >> 22 & 1 == 1 };
            match (loads, first == 31) {
                (false, true) => (Action::Spill, NO_REGISTER),
                (false, false) => (Action::Store, NO_REGISTER),
                (true, true) => (Action::Reload, to),
                (true, false) if word >> 31 == 0 => (Action::ByteLoad, to),
                (true, false) => (Action::Load, to),
            }
        }
        0x11 | 0x0b if sets_only_flags => (Action::Compare, first),
        0x11 => (Action::AddConstant, to),
        0x0b => (Action::Add, to),
        0x12 if word >> 23 & 1 == 1 || first == 31 => (Action::Constant, to),
        0x12 | 0x0a if sets_only_flags && word >> 30 & 1 == 1 => (Action::Compare, first),
        0x0a if is(0x7fe0_ffe0, 0x2a00_03e0) => (Action::Copy, to),
        0x12 | 0x0a => (Action::Mask, to),
        // An extension is a bitfield move that shifts nothing.
        0x13 if second == 0 => (Action::Copy, to),
        0x13 => (Action::Shift, to),
        0x1a if word >> 21 & 7 == 4 => (Action::Select, to),
        0x1a if is(0x7fe0_f000, 0x1ac0_2000) => (Action::Shift, to),
        0x1a | 0x1b => (Action::Other, to),
        0x1e if is(0xff20_fc07, 0x1e20_2000) => (Action::Compare, NO_REGISTER),
        _ => (Action::Other, NO_REGISTER),
    };
    let source = if class == 0x13 { first } else { second };
    // Of the classes that we know, only these have a register in the second's place.
    let has_second = matches!(class, 0x0a | 0x0b | 0x1a | 0x1b) || is(0x3b20_0c00, 0x3820_0800);
    let reads = match action {
        Action::Call | Action::Constant => 0,
        _ => {
            1 << first | u32::from(has_second) << second | u32::from(action == Action::Store) << to
        }
    };
    Class { action, register, source, reads }
}

pub(super) fn comparand(bytes: &[u8]) -> Comparand {
    let word = word_at(bytes, 0).unwrap_or_default();
    let immediate = ((word >> 10 & 0xfff) << (12 * (word >> 22 & 1))) as i32;
    match word >> 24 & 0x1f {
        0x11 if word >> 30 & 1 == 1 => Comparand::Constant(immediate),
        0x11 => Comparand::Constant(-immediate),
        0x0b => Comparand::Register,
        0x1e => Comparand::Float,
        _ => Comparand::Bits(0xff),
    }
}
