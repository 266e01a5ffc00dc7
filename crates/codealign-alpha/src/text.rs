//! Disassembly, in the spelling of GNU objdump.

use crate::isa::{self, GROUPS, LITERAL, Qualifiers, RA, RB, RC, Shape};
use codealign_core::arch::signed_bits;

#[rustfmt::skip]
const REGISTERS: [&str; 32] = [
    "v0", "t0", "t1", "t2", "t3", "t4", "t5", "t6", "t7", "s0", "s1", "s2", "s3", "s4", "s5", "fp",
    "a0", "a1", "a2", "a3", "a4", "a5", "t8", "t9", "t10", "t11", "ra", "t12", "at", "gp", "sp", "zero",
];

#[rustfmt::skip]
const PAL_CALLS: [(u32, &str); 9] = [
    (0x00, "halt"), (0x02, "draina"), (0x80, "bpt"), (0x81, "bugchk"), (0x83, "callsys"),
    (0x86, "imb"), (0x9e, "rduniq"), (0x9f, "wruniq"), (0xaa, "gentrap"),
];

/// The text of `word` at `address`: a mnemonic, then a space and the operands if it has any.
///
/// ```
/// assert_eq!(codealign_alpha::disassemble(0x23de_fff0, 0), "lda sp,-16(sp)");
/// ```
pub fn disassemble(word: u32, address: u64) -> String {
    let fields = Fields { word, address };
    let text = match word >> 26 {
        0x00 => Some(fields.pal_call()),
        0x1a => Some(fields.jump()),
        // These five belong to each processor's own PALcode.
        opcode @ (0x19 | 0x1b | 0x1d..=0x1f) => {
            Some(format!("pal{opcode:x} {:#x}", word & 0x3ff_ffff))
        }
        _ => fields.by_table(),
    };
    text.unwrap_or_else(|| format!(".long {word:#x}"))
}

#[derive(Clone, Copy)]
struct Fields {
    word: u32,
    address: u64,
}

impl Fields {
    fn number(self, field: u32) -> u32 {
        self.word >> field & 31
    }

    fn is_zero(self, field: u32) -> bool {
        self.number(field) == 31
    }

    fn integer(self, field: u32) -> &'static str {
        REGISTERS[self.number(field) as usize]
    }

    fn float(self, field: u32) -> String {
        format!("$f{}", self.number(field))
    }

    fn has_literal(self) -> bool {
        self.word & LITERAL != 0
    }

    /// `rb`, or the literal in its place.
    fn second(self) -> String {
        if self.has_literal() {
            hex((self.word >> 13 & 0xff).into())
        } else {
            self.integer(RB).to_owned()
        }
    }

    fn target(self, bits: u32) -> String {
        format!("{:#x}", self.address.wrapping_add_signed(4 + signed_bits(self.word, 0, bits) * 4))
    }

    fn pal_call(self) -> String {
        let named = PAL_CALLS.iter().find(|&&(code, _)| code == self.word);
        named.map_or_else(|| format!("call_pal {:#x}", self.word), |(_, name)| (*name).to_owned())
    }

    fn jump(self) -> String {
        let ra = self.integer(RA);
        let rb = self.integer(RB);
        let hint = self.word & 0x3fff;
        match self.word >> 14 & 3 {
            0 if self.is_zero(RA) && hint == 0 => format!("jmp ({rb})"),
            0 => format!("jmp {ra},({rb}),{}", self.target(14)),
            1 => format!("jsr {ra},({rb}),{}", self.target(14)),
            2 if self.is_zero(RA) && rb == "ra" && hint == 1 => "ret".to_owned(),
            2 => format!("ret {ra},({rb}),{}", hex(hint.into())),
            _ => format!("jcr {ra},({rb}),{}", hex(hint.into())),
        }
    }

    fn by_table(self) -> Option<String> {
        let groups = GROUPS
            .iter()
            .filter(|(opcode, ..)| opcode.is_none_or(|opcode| opcode == self.word >> 26));
        let mut entries = groups.flat_map(|&(opcode, shape, entries)| {
            entries.iter().map(move |&(name, code)| (name, shape, isa::bits(opcode, shape, code)))
        });
        entries
            .find_map(|(name, shape, bits)| {
                let suffix = self.suffix(shape, bits)?;
                let (name, operands) = self
                    .alias(name, &suffix)
                    .or_else(|| Some((name, self.operands(name, shape)?)))?;
                Some(format!("{name}{suffix} {operands}").trim_end().to_owned())
            })
            .or_else(|| {
                (self.word & !31 == 0x47e0_3d80).then(|| format!("implver {}", self.integer(RC)))
            })
    }

    /// The qualifiers, if the word is the instruction with these `bits`.
    fn suffix(self, shape: Shape, bits: u32) -> Option<String> {
        let matches = |function: u32| (self.word ^ bits) & (0xfc00_0000 | function) == 0;
        let function = match shape {
            Shape::Memory | Shape::FloatMemory | Shape::Branch | Shape::FloatBranch => 0,
            Shape::Operate | Shape::Unary => 0xfe0,
            Shape::Registers | Shape::UnaryRegister => 0x1fe0,
            Shape::FloatToInteger | Shape::IntegerToFloat | Shape::ControlRegister => 0xffe0,
            Shape::Miscellaneous { .. } => 0xffff,
            Shape::Float(Qualifiers { traps, roundings })
            | Shape::FloatUnary(Qualifiers { traps, roundings }) => {
                let mode = |modes: &[(u32, &'static str)], shift: u32, mask: u32| match modes {
                    [] => matches(mask << shift).then_some(""),
                    _ => modes
                        .iter()
                        .find(|(value, _)| *value == self.word >> shift & mask)
                        .map(|&(_, text)| text),
                };
                let modes = [mode(traps, 13, 7)?, mode(roundings, 11, 3)?].concat();
                return matches(0x7e0)
                    .then(|| if modes.is_empty() { modes } else { format!("/{modes}") });
            }
        };
        matches(function).then(String::new)
    }

    /// The shorter name that an instruction has with these operands.
    fn alias(self, name: &str, suffix: &str) -> Option<(&'static str, String)> {
        let [a_zero, b_zero, c_zero] = [RA, RB, RC].map(|field| self.is_zero(field));
        let same = self.number(RA) == self.number(RB);
        let unary = |alias| Some((alias, format!("{},{}", self.second(), self.integer(RC))));
        let float_unary = |alias| Some((alias, format!("{},{}", self.float(RB), self.float(RC))));
        match name {
            "ldq_u" if a_zero => Some(("unop", String::new())),
            "br" if a_zero => Some(("br", self.target(21))),
            "or" if a_zero && b_zero && !self.has_literal() => Some(if c_zero {
                ("nop", String::new())
            } else {
                ("clr", self.integer(RC).to_owned())
            }),
            "or" if a_zero || (same && !self.has_literal()) => unary("mov"),
            "cpys" if a_zero && b_zero => {
                Some(if c_zero { ("fnop", String::new()) } else { ("fclr", self.float(RC)) })
            }
            "cpys" if a_zero => float_unary("fabs"),
            "cpys" if same => float_unary("fmov"),
            "cpysn" if same => float_unary("fneg"),
            _ if !a_zero => None,
            "addl" => unary("sextl"),
            "subl" => unary("negl"),
            "subq" => unary("negq"),
            "subl/v" => unary("negl/v"),
            "subq/v" => unary("negq/v"),
            "ornot" => unary("not"),
            "subs" if matches!(suffix, "" | "/su" | "/sui") => float_unary("negs"),
            "subt" if matches!(suffix, "" | "/su" | "/sui") => float_unary("negt"),
            "subf" if matches!(suffix, "" | "/s") => float_unary("negf"),
            "subg" if matches!(suffix, "" | "/s") => float_unary("negg"),
            _ => None,
        }
    }

    /// `None` if a field that the instruction does not use holds something.
    fn operands(self, name: &str, shape: Shape) -> Option<String> {
        let ra = self.integer(RA);
        let rb = self.integer(RB);
        let rc = self.integer(RC);
        let [fa, fb, fc] = [RA, RB, RC].map(|field| self.float(field));
        let displacement = self.word as i16;
        Some(match shape {
            Shape::Memory if name.starts_with("lda") && self.is_zero(RB) => {
                format!("{ra},{displacement}")
            }
            Shape::Memory => format!("{ra},{displacement}({rb})"),
            Shape::FloatMemory => format!("{fa},{displacement}({rb})"),
            Shape::Branch => format!("{ra},{}", self.target(21)),
            Shape::FloatBranch => format!("{fa},{}", self.target(21)),
            Shape::Operate | Shape::Registers => format!("{ra},{},{rc}", self.second()),
            Shape::Unary | Shape::UnaryRegister if self.is_zero(RA) => {
                format!("{},{rc}", self.second())
            }
            Shape::Float(_) => format!("{fa},{fb},{fc}"),
            Shape::FloatUnary(_) if self.is_zero(RA) => format!("{fb},{fc}"),
            Shape::FloatToInteger if self.is_zero(RB) => format!("{fa},{rc}"),
            Shape::IntegerToFloat if self.is_zero(RB) => format!("{ra},{fc}"),
            Shape::ControlRegister if fa == fb && fb == fc => fa,
            Shape::Miscellaneous { ra: true, .. } if name == "rpcc" => format!("{ra},{rb}"),
            Shape::Miscellaneous { ra: true, .. } => ra.to_owned(),
            Shape::Miscellaneous { rb: true, .. } if self.is_zero(RA) => format!("({rb})"),
            Shape::Miscellaneous { rb: false, .. } => String::new(),
            _ => return None,
        })
    }
}

/// As C's `%#x`, which writes zero bare.
fn hex(value: u64) -> String {
    if value == 0 { "0".to_owned() } else { format!("{value:#x}") }
}
