//! Jump table dispatches, and the tests of their hot cases.

use crate::arch::clamp::{Holder, Limit, Step};
use crate::arch::{CaseTest, Dispatch, RecognisedTest, Test, word_at};

/// `adr t, +16; ldrsw u, [t, i, uxtw 2]; add t, t, u; br t`.
pub(super) fn read_dispatch(sequence: &[u8]) -> Option<Dispatch> {
    let &[adr, load, add, jump] = sequence.as_chunks::<4>().0 else { return None };
    let [adr, load, add, jump] = [adr, load, add, jump].map(u32::from_le_bytes);
    let table = adr & 31;
    let entry = load & 31;
    let index = load >> 16 & 31;
    let is_dispatch = adr == 0x1000_0080 | table
        && load & 0xffe0_ffe0 == 0xb8a0_5800 | table << 5
        && add == 0x8b00_0000 | entry << 16 | table << 5 | table
        && jump == 0xd61f_0000 | table << 5
        && table != entry
        && table != index
        // Register 31 is zero in one instruction, and the stack pointer in another.
        && ![table, entry, index].contains(&31);
    is_dispatch.then_some(Dispatch { index: index as u8, scratch: table as u8 })
}

/// `cmp wi, first` for one entry. For several, `sub wt, wi, first; cmp wt, last - first`.
pub(super) fn write_test(out: &mut Vec<u8>, test: CaseTest) -> Option<Test> {
    const SUB: u32 = 0x5100_0000;
    const CMP: u32 = 0x7100_001f;
    const EQUAL: Test = Test(0x5400_0000);
    const LOWER_OR_SAME: Test = Test(0x5400_0009);
    let CaseTest { first, last, dispatch, .. } = Some(test).filter(|test| test.last < 4096)?;
    let [index, scratch] = [dispatch.index, dispatch.scratch].map(u32::from);
    let mut push = |word: u32| out.extend(word.to_le_bytes());
    if first == last || first == 0 {
        push(CMP | last << 10 | index << 5);
    } else {
        push(SUB | first << 10 | index << 5 | scratch);
        push(CMP | (last - first) << 10 | scratch << 5);
    }
    Some(if first == last { EQUAL } else { LOWER_OR_SAME })
}

/// The checker's reading, field by field.
pub(super) fn recognise_test(bytes: &[u8], dispatch: Dispatch) -> Option<RecognisedTest> {
    // The opcode, immediate, source and destination of an instruction with a 12-bit immediate.
    let fields = |at| {
        word_at(bytes, at).map(|it| (it >> 22, it >> 10 & 0xfff, it as u16 >> 5 & 31, it & 31))
    };
    let index = u16::from(dispatch.index);
    let scratch = u16::from(dispatch.scratch);
    let (at, bias, compared) = match fields(0)? {
        (0x144, bias, from, to) if from == index && to == scratch.into() => (4, bias, scratch),
        _ => (0, 0, index),
    };
    let (0x1c4, value, from, 31) = fields(at)? else { return None };
    let (first, is_taken_on_hit) = match word_at(bytes, at + 4)? & 0xff00_001f {
        _ if from != compared => return None,
        0x5400_0000 => (bias + value, true),
        0x5400_0001 => (bias + value, false),
        0x5400_0009 => (bias, true),
        0x5400_0008 => (bias, false),
        _ => return None,
    };
    Some((at + 4, first..=bias + value, is_taken_on_hit))
}

/// `cmp wi, n; mov t, n; csel t, i, t, lo`, or in older releases `cmp wi, n; b.hs default; csel t, xzr, i, hs`,
/// and what may lie among them. Each constant is made just before its use, so slots are not followed.
pub(super) fn read_step(bytes: &[u8]) -> Option<Step> {
    const CSDB: u32 = 0xd503_229f;
    let word = word_at(bytes, 0)?;
    let is = |mask: u32, bits: u32| word & mask == bits;
    let to = Holder::Register(word as u8 & 31);
    let second_source = Holder::Register((word >> 16) as u8 & 31);
    let shift = (word >> 21 & 3) * 16;
    let halfword = (u64::from(word >> 5 & 0xffff) << shift) as u32;
    let is_load_or_store = is(0x3a00_0000, 0x3800_0000);
    let is_vector = word >> 26 & 1 == 1;
    Some(if is(0x7f80_0000, 0x5280_0000) {
        Step::Constant { to, value: halfword }
    } else if is(0x7f80_0000, 0x1280_0000) {
        Step::Constant { to, value: !halfword }
    } else if is(0x7f80_0000, 0x7280_0000) {
        Step::Insert { to, mask: (0xffff_u64 << shift) as u32, bits: halfword }
    } else if is(0xffc0_03e0, 0xb240_03e0) {
        // `orr` of a run of ones, rotated.
        let ones = u64::MAX >> (63 - (word >> 10 & 63));
        Step::Constant { to, value: ones.rotate_right(word >> 16 & 63) as u32 }
    } else if is(0x7fe0_ffe0, 0x2a00_03e0) {
        Step::Copy { to, from: second_source }
    } else if is(0xff80_001f, 0x7100_001f) {
        Step::Compare(Limit::Immediate((word >> 10 & 0xfff) << (12 * (word >> 22 & 1))))
    } else if is(0xffe0_fc1f, 0x6b00_001f) {
        Step::Compare(Limit::In(second_source))
    } else if is(0xffe0_fc00, 0x9a80_3000) {
        Step::ClampToLast { to, last: second_source }
    } else if is(0xffe0_ffe0, 0x9a80_23e0) {
        Step::ClampToFirst { to }
    } else if is_load_or_store && !is_vector && word >> 22 & 3 != 0 {
        Step::Overwrite { to }
    } else {
        let is_vector_copy = is(0xbfe0_fc00, 0x0ea0_1c00) || is(0xffbf_fc00, 0x1e20_4000);
        let is_branch = is(0xff00_001f, 0x5400_0002) || is(0xfc00_0000, 0x1400_0000);
        return (is_load_or_store || is_vector_copy || is_branch || word == CSDB)
            .then_some(Step::Idle);
    })
}
