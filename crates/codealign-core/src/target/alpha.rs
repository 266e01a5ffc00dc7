//! Alpha: the encodings that branch, and the fill that gas uses.

use super::{Field, Flow, Inst, Role, signed_bits};

const NOP: u32 = 0x47ff_041f;
const UNOP: u32 = 0x2ffe_0000;
pub(super) const BUGCHK: u32 = 0x81;
const ZERO_REGISTER: u32 = 31;

/// Eight bytes of NOPs for `address`. A `nop` and a `unop` issue together, and gas puts
/// the `nop` first in each aligned pair.
pub(super) fn nop_pair(address: u32) -> u64 {
    let pair = u64::from(UNOP) << 32 | u64::from(NOP);
    pair.rotate_left((address & 4) * 8)
}

#[inline]
pub(super) fn decode(word: u32) -> Inst {
    let plain = |flow| Inst::word(flow, Role::Plain);
    let relative = |flow| plain(flow).to(Field::Disp21, 4 + signed_bits(word, 0, 21) * 4);
    let links = word >> 21 & 31 != ZERO_REGISTER;
    match word >> 26 {
        0x00 if word == BUGCHK || word == 0 => plain(Flow::Trap),
        0x1a if links => plain(Flow::Call),
        // A `ret` returns only with a hint of 1; with others it is a computed jump.
        0x1a if word & 0xffff == 0x8001 => plain(Flow::Return),
        0x1a => plain(Flow::IndirectJump),
        0x2a | 0x2b => Inst::word(Flow::Next, Role::LoadExclusive),
        0x2e | 0x2f => Inst::word(Flow::Next, Role::StoreExclusive),
        0x30 | 0x34 => relative(if links { Flow::Call } else { Flow::Jump }),
        0x31..=0x3f => relative(Flow::Branch),
        _ if word == NOP || word == UNOP => Inst::word(Flow::Next, Role::Nop),
        _ => plain(Flow::Next),
    }
}
