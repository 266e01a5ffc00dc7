//! aarch64: the encodings that branch or name a place, and the long conditional branch.

use super::{Field, Flow, Inst, Role, signed_bits};

pub(super) const NOP: u32 = 0xd503_201f;
pub(super) const BRK: u32 = 0xd420_0000;
const B: u32 = 0x1400_0000;

const fn is_b_cond(word: u32) -> bool {
    word & 0xff00_0000 == 0x5400_0000
}

#[inline]
pub(super) fn decode(word: u32) -> Inst {
    let plain = |flow| Inst::word(flow, Role::Plain);
    let is = |mask, bits| word & mask == bits;
    let imm19 = signed_bits(word, 5, 19) * 4;
    if is(0x7c00_0000, B) {
        let flow = if word >> 31 == 0 { Flow::Jump } else { Flow::Call };
        plain(flow).to(Field::Imm26, signed_bits(word, 0, 26) * 4)
    } else if is_b_cond(word) || is(0x7e00_0000, 0x3400_0000) {
        plain(Flow::Branch).to(Field::Imm19, imm19)
    } else if is(0x7e00_0000, 0x3600_0000) {
        plain(Flow::Branch).to(Field::Imm14, signed_bits(word, 5, 14) * 4)
    } else if is(0xfe00_0000, 0xd600_0000) {
        // Branch to a register; bit 24 only adds pointer authentication.
        plain(match word >> 21 & 7 {
            0 => Flow::IndirectJump,
            1 => Flow::Call,
            _ => Flow::Return,
        })
    } else if is(0x3b00_0000, 0x1800_0000) {
        plain(Flow::Next).to(Field::Imm19, imm19)
    } else if is(0x9f00_0000, 0x1000_0000) {
        Inst::word(Flow::Next, Role::Address).to(Field::Adr21, imm19 | i64::from(word >> 29 & 3))
    } else if word >> 16 == 0 {
        plain(Flow::Trap)
    } else if word == NOP {
        Inst::word(Flow::Next, Role::Nop)
    } else if is(0x3fa0_0000, 0x0800_0000) || is(0xbfa0_0000, 0x8820_0000) {
        let loads = word >> 22 & 1 == 1;
        Inst::word(Flow::Next, if loads { Role::LoadExclusive } else { Role::StoreExclusive })
    } else {
        plain(Flow::Next)
    }
}

/// The conditions `al` and `nv` both mean "always", so neither can be inverted.
pub(super) fn branch_sizes(word: u32) -> Option<[u8; 2]> {
    let always = is_b_cond(word) && word & 0xe == 0xe;
    (decode(word).flow == Flow::Branch && !always).then_some([4, 8])
}

/// The long form is the opposite branch over a `b`.
pub(super) fn write_branch(out: &mut Vec<u8>, word: u32, long: bool, distance: i64) -> Option<()> {
    let mut push = |word: u32, distance| {
        let mut bytes = word.to_le_bytes();
        decode(word).operand?.field.patch(&mut bytes, distance)?;
        out.extend_from_slice(&bytes);
        Some(())
    };
    if !long {
        return push(word, distance);
    }
    push(word ^ if is_b_cond(word) { 1 } else { 1 << 24 }, 8)?;
    push(B, distance - 4)
}
