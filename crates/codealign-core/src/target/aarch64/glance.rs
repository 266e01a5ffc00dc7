//! The instructions that Cranelift uses most, told apart by their encoding's class.

use crate::target::glance::{Action, Comparand, Condition, Glance};
use crate::target::{Test, word_at};

pub(super) fn branch(Test(word): Test) -> (Condition, Option<Glance>) {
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
        return (BY_CODE[word as usize & 15], None);
    }
    let with = if word >> 25 & 1 == 1 { Comparand::Bits(1) } else { Comparand::Constant(0) };
    let own = Glance {
        action: Action::Compare(with),
        register: Some(word as u8 & 31),
        is_wide: word >> 31 == 1,
    };
    (if word >> 24 & 1 == 1 { NotEqual } else { Equal }, Some(own))
}

#[inline]
pub(super) fn instruction(bytes: &[u8]) -> Glance {
    let Some(word) = word_at(bytes, 0) else { return Glance::OTHER };
    let [to, first, second] = [0, 5, 16].map(|shift| (word >> shift & 31) as u8);
    let is = |mask, bits| word & mask == bits;
    let sets_only_flags = word >> 29 & 1 == 1 && to == 31;
    let compare = |with| (Action::Compare(with), Some(first));
    let immediate = ((word >> 10 & 0xfff) << (12 * (word >> 22 & 1))) as i32;
    let (action, register) = match word >> 24 & 0x1f {
        _ if is(0xfc00_0000, 0x9400_0000) => (Action::Call, Some(0)),
        _ if is(0xffff_fc1f, 0xd63f_0000) => (Action::IndirectCall, Some(0)),
        0x08 | 0x09 | 0x0c | 0x0d | 0x18 | 0x19 | 0x1c | 0x1d => {
            let loads = if word >> 28 & 1 == 1 { word >> 22 & 3 != 0 } else { word >> 22 & 1 == 1 };
            match (loads, first == 31) {
                (false, true) => (Action::Spill, None),
                (false, false) => (Action::Store, None),
                (true, true) => (Action::Reload, Some(to)),
                (true, false) if word >> 31 == 0 => (Action::ByteLoad, Some(to)),
                (true, false) => (Action::Load, Some(to)),
            }
        }
        0x11 if sets_only_flags && word >> 30 & 1 == 1 => compare(Comparand::Constant(immediate)),
        0x11 if sets_only_flags => compare(Comparand::Constant(-immediate)),
        0x11 => (Action::AddConstant, Some(to)),
        0x0b if sets_only_flags => compare(Comparand::Register),
        0x0b => (Action::Add, Some(to)),
        0x12 if word >> 23 & 1 == 1 || first == 31 => (Action::Constant, Some(to)),
        0x12 | 0x0a if sets_only_flags && word >> 30 & 1 == 1 => compare(Comparand::Bits(0xff)),
        0x0a if is(0x7fe0_ffe0, 0x2a00_03e0) => (Action::Copy(second), Some(to)),
        0x12 | 0x0a => (Action::Mask, Some(to)),
        // An extension is a bitfield move that shifts nothing.
        0x13 if second == 0 => (Action::Copy(first), Some(to)),
        0x13 => (Action::Shift, Some(to)),
        0x1a if word >> 21 & 7 == 4 => (Action::Select, Some(to)),
        0x1a if is(0x7fe0_f000, 0x1ac0_2000) => (Action::Shift, Some(to)),
        0x1a | 0x1b => (Action::Other, Some(to)),
        0x1e if is(0xff20_fc07, 0x1e20_2000) => (Action::Compare(Comparand::Float), None),
        _ => (Action::Other, None),
    };
    Glance { action, register, is_wide: word >> 31 == 1 }
}
