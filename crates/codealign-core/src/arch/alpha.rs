//! Alpha: the encodings that branch, and the fill that gas uses.

use super::inst::word;
use super::{
    Branching, Decoding, Field, Flow, Form, Inst, PeerDefaults, Role, Target, Test, signed_bits,
    word_at,
};
use crate::boundary::Boundary;

const NOP: u32 = 0x47ff_041f;
/// The NOP that a linker writes, and that gas writes second in each aligned pair.
pub const UNOP: u32 = 0x2ffe_0000;
const BUGCHK: u32 = 0x81;
const BR: u32 = 0xc3e0_0000;
const DISTANCE: u32 = 0x1f_ffff;

pub(super) static TARGET: Target = Target {
    name: "alpha",
    instruction_boundary: Boundary::covering(4),
    decoding: Decoding::Words {
        decode,
        is_plain: |word| matches!(word >> 26, 0x08..=0x0a | 0x10 | 0x12..=0x17 | 0x20..=0x29 | 0x2c | 0x2d),
    },
    // Its tables are read-only data, outside the text.
    dispatching: None,
    classifier: None,
    branching: Branching {
        read,
        forms: |_| const { &[Form::new(4, 4, 23)] },
        write: |out, test, _, distance| {
            let word = if test == Test::ALWAYS { BR } else { test.0 };
            super::write_word(out, word, decode(word), distance)
        },
        sense_bit: |_| 4 << 26,
        compare: |old, new| {
            let difference = (word_at(old, 0)? ^ word_at(new, 0)?) >> 21;
            [0, 4 << 5].contains(&difference).then_some(difference == 0)
        },
    },
    trap_len: 4,
    breakpoint: &BUGCHK.to_le_bytes(),
    linkers_trap: &[],
    longest_nop: 4,
    write_nops: |out, address, len| super::repeat(out, &nop_pair(address).to_le_bytes(), len),
    jcc_erratum: None,
    probing: None,
    keeps_order: Some("its unwind rules follow each epilogue in address order"),
    peer_defaults: PeerDefaults {
        gcc: [[16, 0, 0, 0]; 3],
        gcc_adds_eight: false,
        has_max_skip: false,
        most_machine_log2: 6,
        llvm: None,
        ryujit_settles: None,
        // Cranelift has no Alpha, so this is what GCC 2.95 does.
        stock: [32, 16, 16],
    },
};

/// A test is the branch with no distance. `bsr $31` jumps too, but keeps its own bits.
fn read(inst: &[u8]) -> Option<Test> {
    match (decode(word(inst)).flow, word(inst) & !DISTANCE) {
        (Flow::Branch, test) => Some(Test(test)),
        (_, BR) => Some(Test::ALWAYS),
        _ => None,
    }
}
/// The register that reads as zero, and drops what is written to it.
pub const ZERO_REGISTER: u32 = 31;

/// What an instruction does with the integer registers, as far as an address could pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each field is a register number, but for `offset`")]
pub enum Operation {
    /// `lda` and `ldah`.
    Offset { to: u32, base: u32, offset: i64 },
    /// A move.
    Copy { to: u32, from: u32 },
    /// A conditional move, which may leave `to` as it was.
    Select { to: u32, from: u32 },
    /// An addition or subtraction, scaled or not. A literal counts as the zero register.
    Sum { to: u32, terms: [u32; 2] },
    /// A load, or with the zero register as `to`, any other access to memory.
    Access { to: u32, base: u32, offset: i64 },
    /// `br` and `bsr`.
    Branch { link: u32 },
    /// `jmp`, `jsr` and `ret`.
    Jump { link: u32, through: u32 },
    /// Anything else.
    Other { to: u32 },
}

impl Operation {
    /// The operation of `word`.
    pub fn of(word: u32) -> Self {
        let ra = word >> 21 & 31;
        let rb = word >> 16 & 31;
        let rc = word & 31;
        let function = word >> 5 & 0x7f;
        let offset = signed_bits(word, 0, 16);
        let operand = if word >> 12 & 1 == 1 { ZERO_REGISTER } else { rb };
        match (word >> 26, function) {
            // PALcode returns its result in `$0`.
            (0x00, _) => Self::Other { to: 0 },
            (0x08, _) => Self::Offset { to: ra, base: rb, offset },
            (0x09, _) => Self::Offset { to: ra, base: rb, offset: offset << 16 },
            (0x0b, _) if ra == ZERO_REGISTER => Self::Other { to: ra },
            (0x0a..=0x0c | 0x28..=0x2b | 0x2e | 0x2f, _) => {
                Self::Access { to: ra, base: rb, offset }
            }
            (0x0d..=0x0f | 0x20..=0x2d, _) => Self::Access { to: ZERO_REGISTER, base: rb, offset },
            (0x10, _) if matches!(function & 0xf, 0 | 2 | 9 | 0xb) => {
                Self::Sum { to: rc, terms: [ra, operand] }
            }
            (0x11, 0x20) if ra == ZERO_REGISTER || ra == operand => {
                Self::Copy { to: rc, from: operand }
            }
            (0x11, 0x20) if word >> 12 & 0x1f1 == 0x1f0 => Self::Copy { to: rc, from: ra },
            (0x11, _) if matches!(function & 0xf, 4 | 6) => Self::Select { to: rc, from: operand },
            (0x10..=0x13 | 0x1c, _) => Self::Other { to: rc },
            (0x18, _) if word & 0xc000 == 0xc000 => Self::Other { to: ra },
            (0x1a, _) => Self::Jump { link: ra, through: rb },
            (0x30 | 0x34, _) => Self::Branch { link: ra },
            _ => Self::Other { to: ZERO_REGISTER },
        }
    }

    /// The register that it may write.
    pub fn result(self) -> u32 {
        match self {
            Self::Offset { to, .. }
            | Self::Copy { to, .. }
            | Self::Select { to, .. }
            | Self::Sum { to, .. }
            | Self::Access { to, .. }
            | Self::Other { to } => to,
            Self::Branch { link } | Self::Jump { link, .. } => link,
        }
    }
}

/// Eight bytes of NOPs for `address`. A `nop` and a `unop` issue together, and gas puts
/// the `nop` first in each aligned pair.
fn nop_pair(address: u32) -> u64 {
    let pair = u64::from(UNOP) << 32 | u64::from(NOP);
    pair.rotate_left((address & 4) * 8)
}

/// How `word` bears on layout.
#[inline]
pub fn decode(word: u32) -> Inst {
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
