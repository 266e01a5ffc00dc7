//! What the pipeline needs of an instruction set: control flow, branch forms and fill.

mod aarch64;
pub mod alpha;
mod x86_64;
mod x86_64_common;

use crate::{Boundary, Fill};
use std::fmt;
pub(crate) use x86_64::fuses;

/// An instruction set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Arch {
    /// x86-64.
    #[default]
    X86_64,
    /// 64-bit Arm, little-endian.
    Aarch64,
    /// DEC Alpha.
    Alpha,
}

impl Arch {
    /// The boundary that every instruction lies on.
    pub const fn instruction_boundary(self) -> Boundary {
        match self {
            Self::X86_64 => Boundary::NONE,
            Self::Aarch64 | Self::Alpha => Boundary::covering(4),
        }
    }

    /// The size of the shortest instruction that traps.
    pub const fn trap_len(self) -> u32 {
        match self {
            Self::X86_64 => 2,
            Self::Aarch64 | Self::Alpha => 4,
        }
    }

    /// The number of NOPs that we write for `len` bytes.
    #[inline]
    pub(crate) const fn nops_in(self, len: u32) -> u32 {
        match self {
            Self::X86_64 => len.div_ceil(x86_64::LONGEST_NOP),
            Self::Aarch64 | Self::Alpha => len / 4,
        }
    }

    /// Whether `fill` is made of whole instructions.
    pub fn accepts(self, fill: Fill) -> bool {
        !matches!(fill, Fill::Pattern { len, .. } if !self.instruction_boundary().holds(len.into()))
    }

    /// Appends `len` bytes of `fill`, the first of which will lie at `address`.
    pub fn write_fill(self, out: &mut Vec<u8>, fill: Fill, address: u32, len: u32) {
        let mut repeat = |unit: &[u8]| out.extend(unit.iter().cycle().take(len as usize));
        match (fill, self) {
            (Fill::Pattern { bytes, len }, _) => repeat(&bytes[..len as usize]),
            (Fill::Trap, Self::X86_64) => repeat(&[x86_64::INT3]),
            (Fill::Trap, Self::Aarch64) => repeat(&aarch64::BRK.to_le_bytes()),
            (Fill::Trap, Self::Alpha) => repeat(&alpha::BUGCHK.to_le_bytes()),
            (Fill::Nop, Self::X86_64) => x86_64::write_nops(out, len),
            (Fill::Nop, Self::Aarch64) => repeat(&aarch64::NOP.to_le_bytes()),
            (Fill::Nop, Self::Alpha) => repeat(&alpha::nop_pair(address).to_le_bytes()),
        }
    }

    /// The short and long sizes of the branch `inst`, if it has both.
    pub(crate) fn branch_sizes(self, inst: &[u8]) -> Option<[u8; 2]> {
        match self {
            Self::X86_64 => x86_64::branch_sizes(inst),
            Self::Aarch64 => aarch64::branch_sizes(word(inst)),
            // Every Alpha branch has the same reach, so there is nothing to widen to.
            Self::Alpha => None,
        }
    }

    /// Appends the branch `inst` in its short or long form, going `distance` from its start.
    pub(crate) fn write_branch(
        self,
        out: &mut Vec<u8>,
        inst: &[u8],
        long: bool,
        distance: i64,
    ) -> Option<()> {
        match self {
            Self::X86_64 => x86_64::write_branch(out, inst, long, distance),
            Self::Aarch64 => aarch64::write_branch(out, word(inst), long, distance),
            Self::Alpha => None,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
            Self::Alpha => "alpha",
        })
    }
}

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction.
    Next,
    /// To a callee, and back.
    Call,
    /// To its target or the next instruction.
    Branch,
    /// To its target.
    Jump,
    /// To an address in a register or in memory.
    IndirectJump,
    /// To the caller.
    Return,
    /// Nowhere.
    Trap,
}

impl Flow {
    /// Whether the next instruction can run after this one.
    pub fn falls_through(self) -> bool {
        matches!(self, Self::Next | Self::Call | Self::Branch)
    }

    /// The same in code of unknown origin, whose signal handler may step over a trap.
    pub fn may_resume(self) -> bool {
        self.falls_through() || self == Self::Trap
    }
}

/// What else the pipeline needs to know of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Nothing.
    Plain,
    /// It does nothing.
    Nop,
    /// Its operand is an address that it computes and does not read.
    Address,
    /// It opens an exclusive access.
    LoadExclusive,
    /// It closes an exclusive access, or is a compare-and-exchange.
    StoreExclusive,
}

/// The encoding of a pc-relative operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// x86-64: the last byte, from the instruction's end.
    Rel8,
    /// x86-64: four bytes at this index, from the instruction's end.
    Rel32(u8),
    /// aarch64 `tbz`: 14 bits of words.
    Imm14,
    /// aarch64 `b.cond`, `cbz` and literal loads: 19 bits of words.
    Imm19,
    /// aarch64 `b` and `bl`: 26 bits of words.
    Imm26,
    /// aarch64 `adr`: 21 bits of bytes, in two parts.
    Adr21,
    /// Alpha branches: 21 bits of words, from the instruction's end.
    Disp21,
}

impl Field {
    /// The field's value for a target `distance` from the start of an instruction of
    /// `len` bytes, if it fits.
    fn value(self, len: usize, distance: i64) -> Option<i32> {
        let (distance, scale, bits) = match self {
            Self::Rel8 => (distance - len as i64, 0, 8),
            Self::Rel32(_) => (distance - len as i64, 0, 32),
            Self::Imm14 => (distance, 2, 14),
            Self::Imm19 => (distance, 2, 19),
            Self::Imm26 => (distance, 2, 26),
            Self::Adr21 => (distance, 0, 21),
            Self::Disp21 => (distance - 4, 2, 21),
        };
        let value = distance >> scale;
        let fits = value << scale == distance && matches!(value >> (bits - 1), 0 | -1);
        fits.then_some(value as i32)
    }

    /// Whether an instruction of `len` bytes can name a target `distance` from its start.
    pub fn reaches(self, len: usize, distance: i64) -> bool {
        self.value(len, distance).is_some()
    }

    /// Makes `inst` name a target `distance` from its start; `None` if that is out of reach.
    pub fn patch(self, inst: &mut [u8], distance: i64) -> Option<()> {
        let value = self.value(inst.len(), distance)? as u32;
        let (mask, bits) = match self {
            Self::Rel8 => return inst.last_mut().map(|last| *last = value as u8),
            Self::Rel32(at) => {
                inst[at as usize..][..4].copy_from_slice(&value.to_le_bytes());
                return Some(());
            }
            Self::Imm14 => (0x3fff << 5, value << 5),
            Self::Imm19 => (0x7_ffff << 5, value << 5),
            Self::Imm26 => (0x3ff_ffff, value),
            Self::Adr21 => (0x60ff_ffe0, (value & 3) << 29 | (value >> 2 & 0x7_ffff) << 5),
            Self::Disp21 => (0x1f_ffff, value),
        };
        let patched = word(inst) & !mask | bits & mask;
        inst[..4].copy_from_slice(&patched.to_le_bytes());
        Some(())
    }

    /// The field's first byte within an instruction of `len` bytes: where a relocation points.
    pub fn position(self, len: u32) -> u32 {
        match self {
            Self::Rel8 => len - 1,
            Self::Rel32(at) => at.into(),
            _ => 0,
        }
    }
}

/// A pc-relative operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Its encoding.
    pub field: Field,
    /// Bytes from the instruction's start to the place that it names.
    pub distance: i64,
}

/// One instruction, as far as layout cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inst {
    /// Its size in bytes.
    pub len: u32,
    /// Where control goes next.
    pub flow: Flow,
    /// Anything special about it.
    pub role: Role,
    /// Its pc-relative operand, which a relocation may override.
    pub operand: Option<Operand>,
}

impl Inst {
    const fn word(flow: Flow, role: Role) -> Self {
        Self { len: 4, flow, role, operand: None }
    }

    const fn to(self, field: Field, distance: i64) -> Self {
        Self { operand: Some(Operand { field, distance }), ..self }
    }
}

/// Decodes instructions at any offset of a buffer.
pub struct Decoder<'a> {
    arch: Arch,
    bytes: &'a [u8],
    /// Made when first needed, which for many functions is never.
    iced: Option<x86_64::Decoder<'a>>,
}

impl<'a> Decoder<'a> {
    /// A decoder over `bytes`.
    pub fn new(arch: Arch, bytes: &'a [u8]) -> Self {
        Self { arch, bytes, iced: None }
    }

    /// The instruction at `offset`, unless it is invalid or cut short.
    #[inline]
    pub fn decode(&mut self, offset: u32) -> Option<Inst> {
        if self.arch == Arch::X86_64 {
            let rest = self.bytes.get(offset as usize..)?;
            let window = rest.first_chunk().copied().unwrap_or_else(|| {
                std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0))
            });
            if let Some(inst) = x86_64_common::decode(&window) {
                return (inst.len as usize <= rest.len()).then_some(inst);
            }
        }
        self.decode_afresh(offset)
    }

    /// The same with no short cut, for the checker.
    #[inline]
    pub(crate) fn decode_afresh(&mut self, offset: u32) -> Option<Inst> {
        match self.arch {
            Arch::X86_64 => {
                self.iced.get_or_insert_with(|| x86_64::Decoder::new(self.bytes)).decode(offset)
            }
            Arch::Aarch64 => word_at(self.bytes, offset).map(aarch64::decode),
            Arch::Alpha => word_at(self.bytes, offset).map(alpha::decode),
        }
    }

    /// The length of the instruction at `offset`, if it is quickly seen to be of no interest
    /// to layout. It may be cut short.
    #[inline]
    pub(crate) fn skim(&self, offset: u32) -> Option<u32> {
        let window = self.bytes.get(offset as usize..)?.first_chunk()?;
        if self.arch == Arch::X86_64 { x86_64_common::plain_len(window) } else { None }
    }

    /// The size of the unit of fill at `offset`: a NOP, a breakpoint or zeros. Only where
    /// control cannot fall in are the last two fill.
    pub fn fill_at(&mut self, offset: u32) -> Option<u32> {
        let is_x86 = self.arch == Arch::X86_64;
        match word_at(self.bytes, offset) {
            _ if is_x86 && matches!(self.bytes.get(offset as usize), Some(0 | &x86_64::INT3)) => {
                Some(1)
            }
            Some(0) if !is_x86 => Some(4),
            _ => self.decode(offset).filter(|inst| inst.role == Role::Nop).map(|nop| nop.len),
        }
    }
}

/// The little-endian word at `offset`, if `bytes` holds it.
#[inline]
pub fn word_at(bytes: &[u8], offset: u32) -> Option<u32> {
    bytes.get(offset as usize..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn word(inst: &[u8]) -> u32 {
    word_at(inst, 0).expect("fixed-width instructions have four bytes")
}

/// The signed field of `bits` bits whose lowest is bit `low` of `word`.
pub const fn signed_bits(word: u32, low: u32, bits: u32) -> i64 {
    ((word << (32 - low - bits)) as i32 >> (32 - bits)) as i64
}
