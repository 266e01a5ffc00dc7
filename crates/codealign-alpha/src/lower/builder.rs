//! Emits single machine instructions and constants.

use super::Lowering;
use crate::abi::ZERO;
use crate::isa::{self, LITERAL, RA, RB, RC};
use crate::machine::{Inst, Op};
use cranelift_codegen::ir::{Type, types};
use regalloc2::{Operand, OperandConstraint, OperandKind, OperandPos, PRegSet, RegClass, VReg};

/// An operand. A constant of zero is the zero register of either class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Register(VReg),
    Constant(i64),
}

impl From<i64> for Source {
    fn from(constant: i64) -> Self {
        Self::Constant(constant)
    }
}

/// `value`, cut to `ty` and extended as a register holds that type.
pub(super) fn canonical(value: i64, ty: Type) -> i64 {
    match ty {
        types::I8 => (value as u8).into(),
        types::I16 => (value as u16).into(),
        types::I32 => (value as i32).into(),
        _ => value,
    }
}

/// One word and its operands, as they are gathered.
pub(super) struct Word {
    bits: u32,
    fields: [Option<u8>; 4],
    operands: Vec<Operand>,
}

impl Word {
    pub fn new(bits: u32) -> Self {
        Self { bits, fields: [None; 4], operands: Vec::new() }
    }

    fn with(mut self, operand: Operand, field: Option<u32>) -> Self {
        self.fields[self.operands.len()] = field.map(|field| field as u8);
        self.operands.push(operand);
        self
    }

    pub fn writing(self, register: VReg, field: u32) -> Self {
        self.with(Operand::reg_def(register), Some(field))
    }
}

impl Lowering<'_> {
    pub(super) fn fresh(&mut self, class: RegClass) -> VReg {
        self.registers += 1;
        VReg::new(self.registers - 1, class)
    }

    pub(super) fn push(&mut self, op: Op, operands: Vec<Operand>) {
        self.out.push(Inst { op, operands, clobbers: PRegSet::empty() });
    }

    pub(super) fn push_word(&mut self, Word { bits, fields, operands }: Word) {
        self.push(Op::Word { bits, fields }, operands);
    }

    /// Adds `source` to `word`, as a register in `field`.
    pub(super) fn reading(&mut self, word: Word, source: Source, field: u32) -> Word {
        match source {
            Source::Constant(0) => Word { bits: word.bits | ZERO << field, ..word },
            _ => word.with(Operand::reg_use(self.in_register(source, RegClass::Int)), Some(field)),
        }
    }

    /// Adds `source` as the second operand of an operate instruction, which may be a literal.
    fn reading_second(&mut self, word: Word, source: Source) -> Word {
        match source {
            Source::Constant(literal @ 1..=255) => {
                Word { bits: word.bits | (literal as u32) << 13 | LITERAL, ..word }
            }
            _ => self.reading(word, source, RB),
        }
    }

    /// An integer operate instruction.
    pub(super) fn op(&mut self, bits: u32, a: impl Into<Source>, b: impl Into<Source>) -> Source {
        let result = self.fresh(RegClass::Int);
        let word = self.reading(Word::new(bits).writing(result, RC), a.into(), RA);
        let word = self.reading_second(word, b.into());
        self.push_word(word);
        Source::Register(result)
    }

    /// An operate instruction that takes no literal, with a result of `class`.
    pub(super) fn on_registers(
        &mut self,
        bits: u32,
        class: RegClass,
        a: impl Into<Source>,
        b: impl Into<Source>,
    ) -> Source {
        let result = self.fresh(class);
        // The system completes a floating-point trap from the operands, so they must survive.
        let position =
            if matches!(bits >> 26, 0x14 | 0x16) { OperandPos::Early } else { OperandPos::Late };
        let word = Word::new(bits).with(
            Operand::new(result, OperandConstraint::Reg, OperandKind::Def, position),
            Some(RC),
        );
        let word = self.reading(word, a.into(), RA);
        let word = self.reading(word, b.into(), RB);
        self.push_word(word);
        Source::Register(result)
    }

    /// The conditional move `bits`: `then` if `condition` passes, or else `otherwise`.
    pub(super) fn move_if(
        &mut self,
        bits: u32,
        class: RegClass,
        condition: Source,
        then: impl Into<Source>,
        otherwise: impl Into<Source>,
    ) -> Source {
        let result = self.fresh(class);
        let otherwise = self.in_register(otherwise.into(), class);
        let word = Word::new(bits)
            .with(Operand::reg_reuse_def(result, 1), Some(RC))
            .with(Operand::reg_use(otherwise), None);
        let word = self.reading(word, condition, RA);
        let word = self.reading_second(word, then.into());
        self.push_word(word);
        Source::Register(result)
    }

    /// A memory-format instruction that writes `ra`.
    pub(super) fn fetch(
        &mut self,
        bits: u32,
        class: RegClass,
        base: Source,
        displacement: i16,
    ) -> Source {
        let result = self.fresh(class);
        let word = self.reading(
            Word::new(isa::memory(bits, 0, displacement, 0)).writing(result, RA),
            base,
            RB,
        );
        self.push_word(word);
        Source::Register(result)
    }

    /// `base + constant`, in 64 bits.
    pub(super) fn add_constant(&mut self, base: Source, constant: i64) -> Source {
        let Some((high, low)) = isa::halves(constant) else {
            return self.op(op!("addq"), base, constant);
        };
        let upper =
            if high == 0 { base } else { self.fetch(op!("ldah"), RegClass::Int, base, high) };
        if low == 0 { upper } else { self.fetch(op!("lda"), RegClass::Int, upper, low) }
    }

    pub(super) fn in_register(&mut self, source: Source, class: RegClass) -> VReg {
        match source {
            Source::Register(register) => register,
            Source::Constant(bits) => self
                .build_constant(bits, if class == RegClass::Int { types::I64 } else { types::F64 }),
        }
    }

    /// A register that holds `bits` as an `i64`, an `f32` or an `f64`.
    pub(super) fn build_constant(&mut self, bits: i64, ty: Type) -> VReg {
        if self.is_in_loop {
            return self.hoist_constant(bits, ty);
        }
        let built = match ty {
            _ if ty.is_float() && bits == 0 => {
                self.on_registers(op!("cpys"), RegClass::Float, 0, 0)
            }
            types::F32 | types::F64 => self.cast_to_float(bits.into(), ty),
            _ if bits == 0 => self.op(op!("or"), 0, 0),
            _ => self.build_integer(bits),
        };
        self.in_register(built, RegClass::Int)
    }

    fn hoist_constant(&mut self, bits: i64, ty: Type) -> VReg {
        if let Some(&register) = self.hoisted_constants.get(&(bits, ty)) {
            return register;
        }
        std::mem::swap(&mut self.out, &mut self.hoisted);
        self.is_in_loop = false;
        let register = self.build_constant(bits, ty);
        self.is_in_loop = true;
        std::mem::swap(&mut self.out, &mut self.hoisted);
        self.hoisted_constants.insert((bits, ty), register);
        register
    }

    /// Builds a constant that is not zero, 16 or 32 bits at a time.
    fn build_integer(&mut self, value: i64) -> Source {
        if isa::halves(value).is_some() {
            return self.add_constant(0.into(), value);
        }
        let low = Some(i64::from(value as i32))
            .filter(|&low| isa::halves(low).is_some())
            .unwrap_or((value as i16).into());
        let rest = value.wrapping_sub(low);
        let upper = self.build_integer(rest >> rest.trailing_zeros());
        let shifted = self.op(op!("sll"), upper, i64::from(rest.trailing_zeros()));
        self.add_constant(shifted, low)
    }

    /// The low bits of `source`, zero-extended from `ty`.
    pub(super) fn zero_extend(&mut self, source: Source, ty: Type) -> Source {
        match (source, ty) {
            (_, types::I64) => source,
            (Source::Constant(constant), _) => (constant & ((1 << ty.bits()) - 1)).into(),
            _ => self.op(op!("zapnot"), source, (1 << ty.bytes()) - 1),
        }
    }

    /// The low bits of `source`, sign-extended from `ty`.
    pub(super) fn sign_extend(&mut self, source: Source, ty: Type) -> Source {
        match (source, ty) {
            (_, types::I64) => source,
            (Source::Constant(constant), _) => {
                (constant << (64 - ty.bits()) >> (64 - ty.bits())).into()
            }
            (_, types::I32) => self.op(op!("addl"), 0, source),
            (_, types::I16) => self.on_registers(op!("sextw"), RegClass::Int, 0, source),
            _ => self.on_registers(op!("sextb"), RegClass::Int, 0, source),
        }
    }

    /// The low bits of `source`, in the canonical form of `ty`.
    pub(super) fn narrow(&mut self, source: Source, ty: Type) -> Source {
        if ty == types::I32 { self.sign_extend(source, ty) } else { self.zero_extend(source, ty) }
    }

    /// A canonical value of `ty`, as the 64-bit number that it stands for.
    pub(super) fn widen(&mut self, source: Source, ty: Type, is_signed: bool) -> Source {
        match (ty == types::I32, is_signed) {
            (true, false) => self.zero_extend(source, ty),
            (false, true) => self.sign_extend(source, ty),
            _ => source,
        }
    }
}
