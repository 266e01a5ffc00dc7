//! The instruction set as one table, for both the encoder and the disassembler.

/// How an instruction's fields read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// `ra, displacement(rb)`.
    Memory,
    FloatMemory,
    /// `ra, target`.
    Branch,
    FloatBranch,
    /// `ra, rb or literal, rc`.
    Operate,
    /// The same, where `rb` cannot be a literal.
    Registers,
    /// `rb or literal, rc`.
    Unary,
    UnaryRegister,
    /// `fa, fb, fc`, with these qualifiers.
    Float(Qualifiers),
    /// `fb, fc`, with these qualifiers.
    FloatUnary(Qualifiers),
    FloatToInteger,
    IntegerToFloat,
    /// `fa`, repeated in all three fields.
    ControlRegister,
    /// A function code in the displacement, with these operands.
    Miscellaneous {
        ra: bool,
        rb: bool,
    },
}

/// The trap and rounding modes that a floating-point instruction can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Qualifiers {
    /// The spelling of each allowed value of bits 13 to 15.
    pub traps: &'static [(u32, &'static str)],
    /// The spelling of each allowed value of bits 11 and 12; empty if they are no mode.
    pub roundings: &'static [(u32, &'static str)],
}

const ANY_ROUNDING: &[(u32, &str)] = &[(0, "c"), (1, "m"), (2, ""), (3, "d")];
const VAX_ROUNDING: &[(u32, &str)] = &[(0, "c"), (2, "")];
const FIXED: Qualifiers = Qualifiers { traps: &[], roundings: &[] };
const IEEE: Qualifiers =
    Qualifiers { traps: &[(0, ""), (1, "u"), (5, "su"), (7, "sui")], roundings: ANY_ROUNDING };
const IEEE_COMPARE: Qualifiers = Qualifiers { traps: &[(0, ""), (5, "su")], roundings: &[] };
const IEEE_TO_INTEGER: Qualifiers =
    Qualifiers { traps: &[(0, ""), (1, "v"), (5, "sv"), (7, "svi")], roundings: ANY_ROUNDING };
const IEEE_FROM_INTEGER: Qualifiers =
    Qualifiers { traps: &[(0, ""), (7, "sui")], roundings: ANY_ROUNDING };
const WIDEN: Qualifiers = Qualifiers { traps: &[(2, ""), (6, "s")], roundings: &[] };
const TO_LONGWORD: Qualifiers =
    Qualifiers { traps: &[(0, ""), (1, "v"), (5, "sv")], roundings: &[] };
const VAX: Qualifiers =
    Qualifiers { traps: &[(0, ""), (1, "u"), (4, "s"), (5, "su")], roundings: VAX_ROUNDING };
const VAX_COMPARE: Qualifiers = Qualifiers { traps: &[(0, ""), (4, "s")], roundings: &[] };
const VAX_TO_INTEGER: Qualifiers =
    Qualifiers { traps: &[(0, ""), (1, "v"), (4, "s"), (5, "sv")], roundings: VAX_ROUNDING };
const VAX_FROM_INTEGER: Qualifiers = Qualifiers { traps: &[], roundings: VAX_ROUNDING };

/// Instructions of one opcode and shape, each with its function code. Where the opcode is
/// `None`, the number beside each name is its opcode.
pub(crate) type Group = (Option<u32>, Shape, &'static [(&'static str, u32)]);

#[rustfmt::skip]
pub(crate) const GROUPS: &[Group] = {
    use Shape::*;
    &[
        (None, Memory, &[
            ("lda", 0x08), ("ldah", 0x09), ("ldbu", 0x0a), ("ldq_u", 0x0b), ("ldwu", 0x0c), ("stw", 0x0d),
            ("stb", 0x0e), ("stq_u", 0x0f), ("ldl", 0x28), ("ldq", 0x29), ("ldl_l", 0x2a), ("ldq_l", 0x2b),
            ("stl", 0x2c), ("stq", 0x2d), ("stl_c", 0x2e), ("stq_c", 0x2f),
        ]),
        (None, FloatMemory, &[
            ("ldf", 0x20), ("ldg", 0x21), ("lds", 0x22), ("ldt", 0x23), ("stf", 0x24), ("stg", 0x25),
            ("sts", 0x26), ("stt", 0x27),
        ]),
        (None, Branch, &[
            ("br", 0x30), ("bsr", 0x34), ("blbc", 0x38), ("beq", 0x39), ("blt", 0x3a), ("ble", 0x3b),
            ("blbs", 0x3c), ("bne", 0x3d), ("bge", 0x3e), ("bgt", 0x3f),
        ]),
        (None, FloatBranch, &[
            ("fbeq", 0x31), ("fblt", 0x32), ("fble", 0x33), ("fbne", 0x35), ("fbge", 0x36), ("fbgt", 0x37),
        ]),
        (Some(0x10), Operate, &[
            ("addl", 0x00), ("s4addl", 0x02), ("subl", 0x09), ("s4subl", 0x0b), ("cmpbge", 0x0f),
            ("s8addl", 0x12), ("s8subl", 0x1b), ("cmpult", 0x1d), ("addq", 0x20), ("s4addq", 0x22),
            ("subq", 0x29), ("s4subq", 0x2b), ("cmpeq", 0x2d), ("s8addq", 0x32), ("s8subq", 0x3b),
            ("cmpule", 0x3d), ("addl/v", 0x40), ("subl/v", 0x49), ("cmplt", 0x4d), ("addq/v", 0x60),
            ("subq/v", 0x69), ("cmple", 0x6d),
        ]),
        (Some(0x11), Operate, &[
            ("and", 0x00), ("andnot", 0x08), ("cmovlbs", 0x14), ("cmovlbc", 0x16), ("or", 0x20),
            ("cmoveq", 0x24), ("cmovne", 0x26), ("ornot", 0x28), ("xor", 0x40), ("cmovlt", 0x44),
            ("cmovge", 0x46), ("eqv", 0x48), ("cmovle", 0x64), ("cmovgt", 0x66),
        ]),
        (Some(0x11), Unary, &[("amask", 0x61)]),
        (Some(0x12), Operate, &[
            ("mskbl", 0x02), ("extbl", 0x06), ("insbl", 0x0b), ("mskwl", 0x12), ("extwl", 0x16),
            ("inswl", 0x1b), ("mskll", 0x22), ("extll", 0x26), ("insll", 0x2b), ("zap", 0x30),
            ("zapnot", 0x31), ("mskql", 0x32), ("srl", 0x34), ("extql", 0x36), ("sll", 0x39),
            ("insql", 0x3b), ("sra", 0x3c), ("mskwh", 0x52), ("inswh", 0x57), ("extwh", 0x5a),
            ("msklh", 0x62), ("inslh", 0x67), ("extlh", 0x6a), ("mskqh", 0x72), ("insqh", 0x77),
            ("extqh", 0x7a),
        ]),
        (Some(0x13), Operate, &[("mull", 0x00), ("mulq", 0x20), ("umulh", 0x30), ("mull/v", 0x40), ("mulq/v", 0x60)]),
        (Some(0x14), IntegerToFloat, &[("itofs", 0x004), ("itoff", 0x014), ("itoft", 0x024)]),
        (Some(0x14), FloatUnary(VAX), &[("sqrtf", 0x08a), ("sqrtg", 0x0aa)]),
        (Some(0x14), FloatUnary(IEEE), &[("sqrts", 0x08b), ("sqrtt", 0x0ab)]),
        (Some(0x15), Float(VAX), &[
            ("addf", 0x080), ("subf", 0x081), ("mulf", 0x082), ("divf", 0x083), ("addg", 0x0a0),
            ("subg", 0x0a1), ("mulg", 0x0a2), ("divg", 0x0a3),
        ]),
        (Some(0x15), Float(VAX_COMPARE), &[("cmpgeq", 0x0a5), ("cmpglt", 0x0a6), ("cmpgle", 0x0a7)]),
        (Some(0x15), FloatUnary(VAX), &[("cvtdg", 0x09e), ("cvtgf", 0x0ac), ("cvtgd", 0x0ad)]),
        (Some(0x15), FloatUnary(VAX_TO_INTEGER), &[("cvtgq", 0x0af)]),
        (Some(0x15), FloatUnary(VAX_FROM_INTEGER), &[("cvtqf", 0x0bc), ("cvtqg", 0x0be)]),
        (Some(0x16), Float(IEEE), &[
            ("adds", 0x080), ("subs", 0x081), ("muls", 0x082), ("divs", 0x083), ("addt", 0x0a0),
            ("subt", 0x0a1), ("mult", 0x0a2), ("divt", 0x0a3),
        ]),
        (Some(0x16), Float(IEEE_COMPARE), &[("cmptun", 0x0a4), ("cmpteq", 0x0a5), ("cmptlt", 0x0a6), ("cmptle", 0x0a7)]),
        (Some(0x16), FloatUnary(IEEE), &[("cvtts", 0x0ac)]),
        (Some(0x16), FloatUnary(IEEE_TO_INTEGER), &[("cvttq", 0x0af)]),
        (Some(0x16), FloatUnary(IEEE_FROM_INTEGER), &[("cvtqs", 0x0bc), ("cvtqt", 0x0be)]),
        (Some(0x16), FloatUnary(WIDEN), &[("cvtst", 0x2ac)]),
        (Some(0x17), Float(FIXED), &[
            ("cpys", 0x020), ("cpysn", 0x021), ("cpyse", 0x022), ("fcmoveq", 0x02a), ("fcmovne", 0x02b),
            ("fcmovlt", 0x02c), ("fcmovge", 0x02d), ("fcmovle", 0x02e), ("fcmovgt", 0x02f),
        ]),
        (Some(0x17), FloatUnary(FIXED), &[("cvtlq", 0x010)]),
        (Some(0x17), FloatUnary(TO_LONGWORD), &[("cvtql", 0x030)]),
        (Some(0x17), ControlRegister, &[("mt_fpcr", 0x024), ("mf_fpcr", 0x025)]),
        (Some(0x18), Miscellaneous { ra: false, rb: false }, &[("trapb", 0x0000), ("excb", 0x0400), ("mb", 0x4000), ("wmb", 0x4400)]),
        (Some(0x18), Miscellaneous { ra: false, rb: true }, &[
            ("fetch", 0x8000), ("fetch_m", 0xa000), ("ecb", 0xe800), ("wh64", 0xf800), ("wh64en", 0xfc00),
        ]),
        (Some(0x18), Miscellaneous { ra: true, rb: false }, &[("rpcc", 0xc000), ("rc", 0xe000), ("rs", 0xf000)]),
        (Some(0x1c), UnaryRegister, &[
            ("sextb", 0x00), ("sextw", 0x01), ("ctpop", 0x30), ("ctlz", 0x32), ("cttz", 0x33),
            ("unpkbw", 0x34), ("unpkbl", 0x35), ("pkwb", 0x36), ("pklb", 0x37),
        ]),
        (Some(0x1c), Registers, &[("perr", 0x31)]),
        (Some(0x1c), Operate, &[
            ("minsb8", 0x38), ("minsw4", 0x39), ("minub8", 0x3a), ("minuw4", 0x3b), ("maxub8", 0x3c),
            ("maxuw4", 0x3d), ("maxsb8", 0x3e), ("maxsw4", 0x3f),
        ]),
        (Some(0x1c), FloatToInteger, &[("ftoit", 0x70), ("ftois", 0x78)]),
    ]
};

/// The positions of the three register fields.
pub(crate) const RA: u32 = 21;
pub(crate) const RB: u32 = 16;
pub(crate) const RC: u32 = 0;
/// Set where `rb` holds a literal, in the eight bits above this one.
pub(crate) const LITERAL: u32 = 1 << 12;
/// `/su` or `/sv`: the system completes the instruction with the IEEE result.
pub(crate) const COMPLETED: u32 = 0x500 << 5;
/// Clear it for `/c`, which rounds toward zero.
pub(crate) const ROUND_TO_NEAREST: u32 = 0x080 << 5;
/// The bit of the opcode in which opposite branches differ.
pub(crate) const NEGATED: u32 = 4 << 26;
/// `jmp`, `jsr` and `ret`, with no registers.
pub(crate) const JMP: u32 = 0x1a << 26;
pub(crate) const JSR: u32 = JMP | 1 << 14;
pub(crate) const RET: u32 = JMP | 2 << 14 | 1;
pub(crate) const BUGCHK: u32 = 0x81;
pub(crate) const BPT: u32 = 0x80;

/// The bits that a group's entry gives an instruction.
pub(crate) const fn bits(opcode: Option<u32>, shape: Shape, code: u32) -> u32 {
    match (opcode, shape) {
        (None, _) => code << 26,
        (Some(opcode), Shape::Miscellaneous { .. }) => opcode << 26 | code,
        (Some(opcode), _) => opcode << 26 | code << 5,
    }
}

/// The instruction `name`, with zero in every operand field.
pub(crate) const fn encode(name: &str) -> u32 {
    let mut group = 0;
    while group < GROUPS.len() {
        let (opcode, shape, entries) = GROUPS[group];
        let mut entry = 0;
        while entry < entries.len() {
            if entries[entry].0.eq_ignore_ascii_case(name) {
                return bits(opcode, shape, entries[entry].1);
            }
            entry += 1;
        }
        group += 1;
    }
    panic!("no such instruction")
}

/// [`encode`] at compile time, so that a misspelt name does not build.
macro_rules! op {
    ($name:literal) => {
        const { $crate::isa::encode($name) }
    };
}

/// A memory-format instruction.
pub(crate) const fn memory(op: u32, ra: u32, displacement: i16, rb: u32) -> u32 {
    op | ra << RA | rb << RB | displacement as u16 as u32
}

/// An operate-format instruction on three registers.
pub(crate) const fn operate(op: u32, ra: u32, rb: u32, rc: u32) -> u32 {
    op | ra << RA | rb << RB | rc << RC
}

/// The halves that `ldah` and `lda` add to make `value`, if two can.
pub(crate) fn halves(value: i64) -> Option<(i16, i16)> {
    let low = value as i16;
    Some((i16::try_from(value.checked_sub(low.into())? >> 16).ok()?, low))
}
