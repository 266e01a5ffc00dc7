//! aarch64: the encodings that branch or name a place, the long conditional branch, and the probe.

mod cases;
pub(super) mod classify;

use super::inst::word;
use super::{
    Branching, Classifier, CounterAt, CounterField, Decoding, Dispatching, Field, Flow, Form, Inst,
    PeerDefaults, Probing, Role, Target, Test, signed_bits, word_at,
};
use crate::boundary::Boundary;

const NOP: u32 = 0xd503_201f;
const BRK: u32 = 0xd420_0000;
const B: u32 = 0x1400_0000;
/// `bti jc`, which any indirect jump or call may land on.
const BTI: u32 = 0xd503_24df;

pub(super) static TARGET: Target = Target {
    name: "aarch64",
    instruction_boundary: Boundary::covering(4),
    decoding: Decoding::Words { decode, is_plain },
    dispatching: Some(Dispatching {
        read: cases::read_dispatch,
        read_step: cases::read_step,
        write_test: cases::write_test,
        recognise_test: cases::recognise_test,
    }),
    classifier: Some(Classifier { comparand: classify::comparand, branch: classify::branch }),
    branching: Branching { read, forms, write, sense_bit, compare },
    trap_len: 4,
    breakpoint: &BRK.to_le_bytes(),
    linkers_trap: &[0xd4; 4],
    longest_nop: 4,
    write_nops: |out, _, len| super::repeat(out, &NOP.to_le_bytes(), len),
    jcc_erratum: None,
    probing: Some(Probing {
        write: write_probe,
        fields: &[(4, CounterField::Page), (8, CounterField::InPage)],
        recognise: recognise_probe,
    }),
    keeps_order: None,
    peer_defaults: PeerDefaults {
        gcc: [[16, 12, 0, 0], [4, 0, 0, 0], [8, 0, 0, 0]],
        gcc_adds_eight: false,
        has_max_skip: true,
        most_machine_log2: Boundary::MAX.log2(),
        llvm: Some([4, 1, 1]),
        ryujit_settles: Some(false),
        stock: [1, 1, 1],
    },
};

/// Bits 24 to 28 tell the classes of instruction apart. The rest hold `udf`, exclusive accesses,
/// `adr`, branches, hints and literal loads.
fn is_plain(word: u32) -> bool {
    const OTHERS: u32 = 1 | 1 << 0x08 | 1 << 0x10 | 0xf << 0x14 | 1 << 0x18 | 1 << 0x1c;
    OTHERS >> (word >> 24 & 31) & 1 == 0
}

const fn is_b_cond(word: u32) -> bool {
    word & 0xff00_0000 == 0x5400_0000
}

fn decode(word: u32) -> Inst {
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
    } else if is(0xffff_ff3f, 0xd503_241f) || is(0xffff_ffbf, 0xd503_233f) {
        // `bti`, `paciasp` and `pacibsp`.
        Inst::word(Flow::Next, Role::Landing)
    } else if is(0x3fa0_0000, 0x0800_0000) || is(0xbfa0_0000, 0x8820_0000) {
        let loads = word >> 22 & 1 == 1;
        Inst::word(Flow::Next, if loads { Role::LoadExclusive } else { Role::StoreExclusive })
    } else {
        plain(Flow::Next)
    }
}

/// A test is the branch with no distance. The conditions `al` and `nv` both mean "always", so
/// neither can be inverted.
fn read(inst: &[u8]) -> Option<Test> {
    let mut bytes = word(inst).to_le_bytes();
    let decoded = decode(word(inst));
    decoded.operand?.field.patch(&mut bytes, 0)?;
    match (decoded.flow, u32::from_le_bytes(bytes)) {
        (Flow::Jump, _) => Some(Test::ALWAYS),
        (Flow::Branch, word) if !(is_b_cond(word) && word & 0xe == 0xe) => Some(Test(word)),
        _ => None,
    }
}

/// The long form is the opposite branch over a `b`.
fn forms(test: Test) -> &'static [Form] {
    const LONG: Form = Form::new(8, 4, 28);
    match test {
        Test::ALWAYS => const { &[Form::new(4, 0, 28)] },
        Test(word) if word & 0x7e00_0000 == 0x3600_0000 => const { &[Form::new(4, 0, 16), LONG] },
        _ => const { &[Form::new(4, 0, 21), LONG] },
    }
}

fn sense_bit(Test(word): Test) -> u32 {
    if is_b_cond(word) { 1 } else { 1 << 24 }
}

fn write(out: &mut Vec<u8>, test: Test, form: u8, distance: i64) -> Option<()> {
    let mut push = |word, distance| super::write_word(out, word, decode(word), distance);
    match (test, form) {
        (Test::ALWAYS, _) => push(B, distance),
        (Test(word), 0) => push(word, distance),
        (Test(word), _) => push(word ^ sense_bit(test), 8).and_then(|()| push(B, distance - 4)),
    }
}

fn compare(old: &[u8], new: &[u8]) -> Option<bool> {
    let old = word_at(old, 0)?;
    let new = word_at(new, 0)?;
    let (distance, sense) = match old >> 24 & 0x7f {
        0x54 if old & 0xe != 0xe => (0x00ff_ffe0, 1),
        0x34 | 0x35 => (0x00ff_ffe0, 1 << 24),
        0x36 | 0x37 => (0x0007_ffe0, 1 << 24),
        _ => return None,
    };
    ((old ^ new) & !distance & !sense == 0).then_some((old ^ new) & sense == 0)
}

/// A probe may stand where an indirect jump lands, so it opens with `bti`. Then it takes the
/// counter's address in `x16`, and counts in `x17`. It does not save those two: that would move the
/// stack pointer, by which a function with no frame is unwound.
const PROBE_HEAD: [u32; 1] = [BTI];
const PROBE_TAIL: [u32; 3] = [0xf940_0211, 0x9100_0631, 0xf900_0211];
/// `adrp` and `add`.
const RELOCATED_ADDRESS: [u32; 2] = [0x9000_0010, 0x9100_0210];
/// `movz` and three `movk`s.
const ABSOLUTE_ADDRESS: [u32; 4] = [0xd280_0010, 0xf2a0_0010, 0xf2c0_0010, 0xf2e0_0010];

fn write_probe(out: &mut Vec<u8>, counter: CounterAt) {
    let mut push = |words: &[u32]| out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    push(&PROBE_HEAD);
    match counter {
        CounterAt::Relocated => push(&RELOCATED_ADDRESS),
        CounterAt::Address(address) => push(&std::array::from_fn::<_, 4, _>(|part| {
            ABSOLUTE_ADDRESS[part] | u32::from((address >> (16 * part)) as u16) << 5
        })),
    }
    push(&PROBE_TAIL);
}

fn recognise_probe(bytes: &[u8]) -> Option<u32> {
    let has = |at: u32, words: &[u32], mask: u32| {
        (at..)
            .step_by(4)
            .zip(words)
            .all(|(at, &word)| word_at(bytes, at).map(|it| it & mask) == Some(word))
    };
    let tail = [(12, &RELOCATED_ADDRESS[..], !0), (20, &ABSOLUTE_ADDRESS, !(0xffff << 5))]
        .into_iter()
        .find_map(|(tail, address, mask)| has(4, address, mask).then_some(tail))?;
    (has(0, &PROBE_HEAD, !0) && has(tail, &PROBE_TAIL, !0)).then_some(tail + 12)
}

#[test]
fn what_is_skimmed_is_plain() {
    let words = (0..=u32::MAX).step_by(4099).filter(|&word| is_plain(word));
    assert!(
        words
            .inspect(|&word| assert_eq!(decode(word), Inst::word(Flow::Next, Role::Plain)))
            .count()
            > 500_000
    );
}
