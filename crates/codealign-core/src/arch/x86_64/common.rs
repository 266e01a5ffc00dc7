//! The commonest x86-64 instructions, decoded by table.
//!
//! Lifting needs little more than each instruction's length, and a full decoder spends most
//! of its time on the rest. Anything that is not listed here goes to iced-x86. A test compares
//! the two on every encoding, and the checker uses iced-x86 alone.

use crate::arch::{Field, Flow, Inst, Operand, Role};

/// The form of one opcode.
#[derive(Clone, Copy)]
struct Form {
    /// The size of all but ModRM's part, without and with `REX.W`.
    len: [u8; 2],
    /// 0xff if a ModRM byte follows.
    has_modrm: u8,
    /// A bit for each value of ModRM's `reg` field that this form covers.
    registers: u8,
}

const fn form(opcode: usize) -> Form {
    const ALL: u8 = 0xff;
    let (immediate, has_modrm, registers) = match opcode {
        0x00..=0x3f if opcode & 7 < 4 => (0, true, ALL),
        0x00..=0x3f if opcode & 7 == 4 => (1, false, ALL),
        0x00..=0x3f if opcode & 7 == 5 => (4, false, ALL),
        0x50..=0x5f | 0x98 | 0x99 => (0, false, ALL),
        0x63 | 0x84..=0x8b | 0x8d | 0xd0..=0xd3 => (0, true, ALL),
        0x69 | 0x81 => (4, true, ALL),
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => (1, true, ALL),
        0xa8 | 0xb0..=0xb7 => (1, false, ALL),
        0xa9 | 0xb8..=0xbf => (4, false, ALL),
        0xc6 => (1, true, 1),
        0xc7 => (4, true, 1),
        0xf6 | 0xf7 => (0, true, 0xfc),
        // After 0F: cmov, set, imul, movzx and movsx.
        0x140..=0x14f | 0x190..=0x19f | 0x1af | 0x1b6 | 0x1b7 | 0x1be | 0x1bf => (0, true, ALL),
        _ => (0, false, 0),
    };
    let len = 1 + (opcode >> 8) as u8 + immediate;
    let wide = if matches!(opcode, 0xb8..=0xbf) { len + 4 } else { len };
    Form { len: [len, wide], has_modrm: if has_modrm { 0xff } else { 0 }, registers }
}

/// A ModRM byte that needs a closer look: relative to rip, or with a SIB byte that may name
/// no base.
const UNUSUAL: u8 = 0x80;

/// The size of a ModRM byte with its SIB byte and displacement.
const fn modrm_len(modrm: usize) -> u8 {
    let sib = (modrm & 7 == 4) as u8;
    match (modrm >> 6, modrm & 7) {
        (0, 4 | 5) => UNUSUAL,
        (0, _) | (3, _) => 1,
        (1, _) => 2 + sib,
        _ => 5 + sib,
    }
}

macro_rules! table {
    ($entry:ident, $len:literal) => {{
        let mut table = [$entry(0); $len];
        let mut index = 0;
        while index < $len {
            table[index] = $entry(index);
            index += 1;
        }
        table
    }};
}

pub(super) use table;

static FORMS: [Form; 512] = table!(form, 512);
static MODRM_LENS: [u8; 256] = table!(modrm_len, 256);

/// The length of the instruction that starts `window`, if it is a common one that neither
/// branches nor names a place. Mispredictions would cost most of the time, so it has one branch.
#[inline]
pub(in crate::arch) fn plain_len(window: &[u8; 8]) -> Option<u32> {
    let bytes = u64::from_le_bytes(*window);
    let has_rex = u32::from(bytes & 0xf0 == 0x40);
    let is_wide = usize::from(bytes & 0xf8 == 0x48);
    let bytes = bytes >> (8 * has_rex);
    let is_escaped = u32::from(bytes & 0xff == 0x0f);
    let [opcode, modrm, sib, ..] = (bytes >> (8 * is_escaped)).to_le_bytes();
    let form = FORMS[(is_escaped << 8) as usize | usize::from(opcode)];
    let has_base = (modrm & 0xc7 == 4) & (sib & 7 != 5);
    let operand = if has_base { 2 } else { MODRM_LENS[usize::from(modrm)] } & form.has_modrm;
    let is_lea_of_register = (opcode == 0x8d) & (modrm >= 0xc0);
    let is_known =
        (form.registers >> (modrm >> 3 & 7) & 1 == 1) & (operand != UNUSUAL) & !is_lea_of_register;
    is_known.then_some(has_rex + u32::from(form.len[is_wide]) + u32::from(operand))
}

/// The instruction that starts `window`, if it is a common one.
#[inline]
pub(in crate::arch) fn decode(window: &[u8; 8]) -> Option<Inst> {
    let plain = |len, flow| Inst { len, flow, role: Role::Plain, operand: None };
    let relative = |len: u32, flow, field, displacement: i32| Inst {
        operand: Some(Operand { field, distance: i64::from(len) + i64::from(displacement) }),
        ..plain(len, flow)
    };
    let near = |opcode_len: u8, flow, field: [u8; 4]| {
        relative(
            u32::from(opcode_len) + 4,
            flow,
            Field::Rel32(opcode_len),
            i32::from_le_bytes(field),
        )
    };
    Some(match *window {
        [0x0f, 0x80..=0x8f, a, b, c, d, ..] => near(2, Flow::Branch, [a, b, c, d]),
        [0xe8, a, b, c, d, ..] => near(1, Flow::Call, [a, b, c, d]),
        [0xe9, a, b, c, d, ..] => near(1, Flow::Jump, [a, b, c, d]),
        [0x70..=0x7f, near, ..] => relative(2, Flow::Branch, Field::Rel8, (near as i8).into()),
        [0xeb, near, ..] => relative(2, Flow::Jump, Field::Rel8, (near as i8).into()),
        [0xc3, ..] => plain(1, Flow::Return),
        [0x0f, 0x0b, ..] => plain(2, Flow::Trap),
        _ => plain(plain_len(window)?, Flow::Next),
    })
}

#[cfg(test)]
mod tests {
    use super::super::Decoder;
    use super::decode;

    #[test]
    fn agrees_with_iced_on_every_opcode_and_modrm() {
        let mut known = 0;
        for prefix in [&[][..], &[0x41], &[0x48], &[0x4f], &[0x66], &[0x48, 0x48]] {
            for (escape, opcode) in
                (0..=255).flat_map(|opcode| [(&[][..], opcode), (&[0x0f], opcode)])
            {
                for (modrm, sib) in (0..=255).flat_map(|modrm| [(modrm, 0x24), (modrm, 0x8d)]) {
                    let bytes = [prefix, escape, &[opcode, modrm, sib], &[0x9c; 12]].concat();
                    if let Some(inst) = decode(bytes.first_chunk().unwrap()) {
                        assert_eq!(Some(inst), Decoder::new(&bytes).decode(0), "{bytes:02x?}");
                        known += 1;
                    }
                }
            }
        }
        assert!(known > 250_000, "{known}");
    }
}
