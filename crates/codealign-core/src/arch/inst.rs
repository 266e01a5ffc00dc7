//! One instruction, as far as layout cares, and the encodings of distances.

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
    /// An indirect jump may land on it, where the processor guards against landing elsewhere.
    Landing,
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

    /// About how far it reaches, either way.
    pub fn reach(self) -> u32 {
        match self {
            Self::Rel8 => 1 << 7,
            Self::Rel32(_) => 1 << 31,
            Self::Imm14 => 1 << 15,
            Self::Imm19 | Self::Adr21 => 1 << 20,
            Self::Imm26 => 1 << 27,
            Self::Disp21 => 1 << 22,
        }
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

    /// Sets the field of `inst` to zero, as it is under a relocation.
    pub fn clear(self, inst: &mut [u8]) {
        let origin = match self {
            Self::Rel8 | Self::Rel32(_) => inst.len() as i64,
            Self::Disp21 => 4,
            Self::Imm14 | Self::Imm19 | Self::Imm26 | Self::Adr21 => 0,
        };
        self.patch(inst, origin).expect("zero fits in any field");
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
    pub(super) const fn word(flow: Flow, role: Role) -> Self {
        Self { len: 4, flow, role, operand: None }
    }

    pub(super) const fn to(self, field: Field, distance: i64) -> Self {
        Self { operand: Some(Operand { field, distance }), ..self }
    }
}

/// The little-endian word at `offset`, if `bytes` holds it.
#[inline]
pub fn word_at(bytes: &[u8], offset: u32) -> Option<u32> {
    bytes.get(offset as usize..)?.first_chunk().copied().map(u32::from_le_bytes)
}

/// The first eight of `bytes` as a little-endian number, with zeros past their end.
#[inline]
pub(crate) fn window(bytes: &[u8]) -> u64 {
    let padded = || std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
    u64::from_le_bytes(bytes.first_chunk().copied().unwrap_or_else(padded))
}

pub(super) fn word(inst: &[u8]) -> u32 {
    word_at(inst, 0).expect("fixed-width instructions have four bytes")
}

/// The signed field of `bits` bits whose lowest is bit `low` of `word`.
pub const fn signed_bits(word: u32, low: u32, bits: u32) -> i64 {
    ((word << (32 - low - bits)) as i32 >> (32 - bits)) as i64
}
