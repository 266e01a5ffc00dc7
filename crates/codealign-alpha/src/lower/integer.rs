//! Integer arithmetic, shifts and bit counts.

use super::Lowering;
use super::builder::{Source, canonical};
use crate::abi::{self, DIVIDEND, DIVISION_RETURN, DIVISOR, PROCEDURE};
use crate::machine::{Inst, Op};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self, InstructionData, Opcode, Type, Value, types};
use regalloc2::{Operand, PRegSet, RegClass};

impl Lowering<'_> {
    /// `None` if `inst` is none of these.
    pub(super) fn integer(&mut self, inst: ir::Inst) -> Option<Source> {
        let (opcode, arguments, ty) = self.parts(inst)?;
        Some(match (opcode, arguments) {
            (Opcode::Band | Opcode::Bor | Opcode::Bxor | Opcode::Bnot | Opcode::Bitselect, _) => {
                self.bitwise(opcode, arguments, ty)
            }
            _ if !ty.is_int() => return None,
            (Opcode::Iconst, _) => self.constant_of(self.function.dfg.first_result(inst))?.into(),
            (Opcode::Iadd, &[x, y]) => self.add(x, y, ty),
            (Opcode::Ishl | Opcode::Ushr | Opcode::Sshr | Opcode::Rotl | Opcode::Rotr, &[x, y]) => {
                self.shift(opcode, x, y, ty)
            }
            (Opcode::Udiv | Opcode::Sdiv | Opcode::Urem | Opcode::Srem, &[x, y]) => {
                self.divide(opcode, x, y, ty)
            }
            (Opcode::Umulhi | Opcode::Smulhi, &[x, y]) => {
                self.multiply_high(x, y, ty, opcode == Opcode::Smulhi)
            }
            (Opcode::Isub | Opcode::Imul, &[x, y]) => {
                let x = self.value(x);
                let y = self.value(y);
                let forms = if opcode == Opcode::Isub {
                    [op!("subl"), op!("subq")]
                } else {
                    [op!("mull"), op!("mulq")]
                };
                self.arithmetic(forms, x, y, ty)
            }
            (Opcode::Smin, &[x, y]) => self.pick(IntCC::SignedLessThan, x, y),
            (Opcode::Smax, &[x, y]) => self.pick(IntCC::SignedGreaterThan, x, y),
            (Opcode::Umin, &[x, y]) => self.pick(IntCC::UnsignedLessThan, x, y),
            (Opcode::Umax, &[x, y]) => self.pick(IntCC::UnsignedGreaterThan, x, y),
            (_, &[x]) if self.ty(x).is_int() => return self.unary(opcode, x, ty),
            _ => return None,
        })
    }

    /// One of a pair of longword and quadword instructions, giving a canonical result.
    fn arithmetic(
        &mut self,
        [longword, quadword]: [u32; 2],
        x: Source,
        y: Source,
        ty: Type,
    ) -> Source {
        if ty == types::I32 {
            return self.op(longword, x, y);
        }
        let result = self.op(quadword, x, y);
        self.narrow(result, ty)
    }

    fn add(&mut self, x: Value, y: Value, ty: Type) -> Source {
        for (x, y) in [(x, y), (y, x)] {
            let scaled = self.binary(x, Opcode::Ishl).and_then(|[index, amount]| {
                match self.constant_of(amount)? {
                    2 => Some((index, [op!("s4addl"), op!("s4addq")])),
                    3 => Some((index, [op!("s8addl"), op!("s8addq")])),
                    _ => None,
                }
            });
            if let Some((index, forms)) = scaled {
                let index = self.value(index);
                let y = self.value(y);
                return self.arithmetic(forms, index, y, ty);
            }
        }
        let (x, y) = if self.constant_of(x).is_some() {
            (self.value(y), self.value(x))
        } else {
            (self.value(x), self.value(y))
        };
        match y {
            Source::Constant(constant @ -255..0) => {
                self.arithmetic([op!("subl"), op!("subq")], x, (-constant).into(), ty)
            }
            Source::Constant(constant) if ty == types::I64 && i16::try_from(constant).is_ok() => {
                self.add_constant(x, constant)
            }
            _ => self.arithmetic([op!("addl"), op!("addq")], x, y, ty),
        }
    }

    /// These work on floats too, through their bits.
    fn bitwise(&mut self, opcode: Opcode, arguments: &[Value], ty: Type) -> Source {
        let mut bits = arguments.iter().map(|&argument| self.bits_of(argument)).collect::<Vec<_>>();
        if matches!(bits[..], [Source::Constant(_), _]) {
            bits.reverse();
        }
        let result = match (opcode, &bits[..]) {
            (Opcode::Band, &[x, Source::Constant(mask @ -256..0)]) => {
                self.op(op!("andnot"), x, !mask)
            }
            (Opcode::Band, &[x, y]) => self.op(op!("and"), x, y),
            (Opcode::Bor, &[x, y]) => self.op(op!("or"), x, y),
            (Opcode::Bxor, &[x, y]) => self.op(op!("xor"), x, y),
            (_, &[x]) if ty.bits() >= 32 => self.op(op!("ornot"), 0, x),
            (_, &[x]) => self.op(op!("xor"), x, canonical(-1, ty)),
            _ => {
                let set = self.op(op!("and"), bits[1], bits[0]);
                let clear = self.op(op!("andnot"), bits[2], bits[0]);
                self.op(op!("or"), set, clear)
            }
        };
        if ty.is_float() { self.cast_to_float(result, ty) } else { result }
    }

    fn shift(&mut self, opcode: Opcode, x: Value, amount: Value, ty: Type) -> Source {
        let x = self.value(x);
        let amount = self.value(amount);
        let mask = i64::from(ty.bits()) - 1;
        let masked = |lowering: &mut Self, amount| match amount {
            Source::Constant(amount) => (amount & mask).into(),
            // The hardware looks at six bits only.
            _ if ty == types::I64 => amount,
            _ => lowering.op(op!("and"), amount, mask),
        };
        let amount = masked(self, amount);
        if opcode == Opcode::Ishl {
            let shifted = self.op(op!("sll"), x, amount);
            return self.narrow(shifted, ty);
        }
        let wide = self.widen(x, ty, opcode == Opcode::Sshr);
        let (shifted, is_canonical) = match opcode {
            Opcode::Sshr => (self.op(op!("sra"), wide, amount), ty.bits() >= 32),
            Opcode::Ushr => (
                self.op(op!("srl"), wide, amount),
                ty != types::I32 || matches!(amount, Source::Constant(1..)),
            ),
            _ => {
                let negated = match amount {
                    Source::Constant(amount) => (-amount).into(),
                    _ => self.op(op!("subq"), 0, amount),
                };
                let rest = masked(self, negated);
                let (left, right) =
                    if opcode == Opcode::Rotl { (amount, rest) } else { (rest, amount) };
                let high = self.op(op!("sll"), wide, left);
                let low = self.op(op!("srl"), wide, right);
                (self.op(op!("or"), high, low), false)
            }
        };
        if is_canonical { shifted } else { self.narrow(shifted, ty) }
    }

    pub(super) fn wide_value(&mut self, value: Value, is_signed: bool) -> Source {
        let source = self.value(value);
        self.widen(source, self.ty(value), is_signed)
    }

    /// Alpha has no divide instruction; the ABI has routines for it.
    fn divide(&mut self, opcode: Opcode, x: Value, y: Value, ty: Type) -> Source {
        let is_signed = matches!(opcode, Opcode::Sdiv | Opcode::Srem);
        let x = self.wide_value(x, is_signed);
        let y = self.wide_value(y, is_signed);
        self.trap_if(op!("beq"), y);
        if opcode == Opcode::Sdiv {
            let not_least = self.op(op!("xor"), x, i64::MIN >> (64 - ty.bits()));
            let not_minus_one = self.op(op!("addq"), y, 1);
            let fits = self.op(op!("or"), not_least, not_minus_one);
            self.trap_if(op!("beq"), fits);
        }
        let routine = match opcode {
            Opcode::Udiv => "__divqu",
            Opcode::Sdiv => "__divq",
            Opcode::Urem => "__remqu",
            _ => "__remq",
        };
        let x = self.in_register(x, RegClass::Int);
        let y = self.in_register(y, RegClass::Int);
        let result = self.fresh(RegClass::Int);
        self.out.push(Inst {
            op: Op::Divide(routine),
            operands: vec![
                Operand::reg_fixed_use(x, abi::integer(DIVIDEND)),
                Operand::reg_fixed_use(y, abi::integer(DIVISOR)),
                Operand::reg_fixed_def(result, abi::integer(PROCEDURE)),
            ],
            clobbers: PRegSet::empty().with(abi::integer(DIVISION_RETURN)),
        });
        self.narrow(Source::Register(result), ty)
    }

    fn multiply_high(&mut self, x: Value, y: Value, ty: Type, is_signed: bool) -> Source {
        let x = self.wide_value(x, is_signed);
        let y = self.wide_value(y, is_signed);
        if ty != types::I64 {
            let product = self.op(op!("mulq"), x, y);
            let high = self.op(op!("srl"), product, i64::from(ty.bits()));
            return self.narrow(high, ty);
        }
        let mut high = self.op(op!("umulh"), x, y);
        // Read as unsigned, a negative factor is 2^64 too large.
        if is_signed {
            for (factor, other) in [(x, y), (y, x)].into_iter() {
                let sign = self.op(op!("sra"), factor, 63);
                let excess = self.op(op!("and"), sign, other);
                high = self.op(op!("subq"), high, excess);
            }
        }
        high
    }

    fn unary(&mut self, opcode: Opcode, x: Value, ty: Type) -> Option<Source> {
        let width = i64::from(ty.bits());
        let count = |lowering: &mut Self, bits, source| {
            lowering.on_registers(bits, RegClass::Int, 0, source)
        };
        let wide = match opcode {
            Opcode::Ireduce => self.value(x),
            Opcode::Uextend => return Some(self.wide_value(x, false)),
            Opcode::Sextend if ty != types::I16 => return Some(self.wide_value(x, true)),
            Opcode::Sextend => self.wide_value(x, true),
            Opcode::Ineg => {
                let x = self.value(x);
                return Some(self.arithmetic([op!("subl"), op!("subq")], 0.into(), x, ty));
            }
            Opcode::Iabs => {
                let x = self.wide_value(x, true);
                let negated = self.op(op!("subq"), 0, x);
                self.move_if(op!("cmovge"), RegClass::Int, x, x, negated)
            }
            Opcode::Bmask => {
                let x = self.value(x);
                let is_set = self.op(op!("cmpult"), 0, x);
                self.op(op!("subq"), 0, is_set)
            }
            Opcode::Popcnt => {
                let x = self.wide_value(x, false);
                return Some(count(self, op!("ctpop"), x));
            }
            Opcode::Ctz => {
                let x = self.value(x);
                let bounded = if width == 64 { x } else { self.op(op!("or"), x, 1 << width) };
                return Some(count(self, op!("cttz"), bounded));
            }
            Opcode::Clz => {
                let x = self.wide_value(x, false);
                let zeros = count(self, op!("ctlz"), x);
                return Some(self.add_constant(zeros, width - 64));
            }
            Opcode::Cls => {
                let x = self.wide_value(x, true);
                let sign = self.op(op!("sra"), x, 63);
                let magnitude = self.op(op!("xor"), x, sign);
                let zeros = count(self, op!("ctlz"), magnitude);
                return Some(self.add_constant(zeros, width - 65));
            }
            Opcode::Bswap | Opcode::Bitrev => {
                let x = self.value(x);
                return Some(self.reverse(x, ty, if opcode == Opcode::Bswap { 8 } else { 1 }));
            }
            _ => return None,
        };
        Some(self.narrow(wide, ty))
    }

    /// Reverses the groups of `unit` bits, by swapping ever larger neighbours.
    pub(super) fn reverse(&mut self, mut x: Source, ty: Type, unit: u32) -> Source {
        for step in (unit.ilog2()..ty.bits().ilog2()).map(|log2| 1 << log2) {
            let mask = Source::Register(
                self.in_register(((u64::MAX / ((1 << step) + 1)) as i64).into(), RegClass::Int),
            );
            let low = self.op(op!("and"), x, mask);
            let shifted = self.op(op!("srl"), x, step);
            let raised = self.op(op!("sll"), low, step);
            let lowered = self.op(op!("and"), shifted, mask);
            x = self.op(op!("or"), raised, lowered);
        }
        self.narrow(x, ty)
    }

    /// Arithmetic that also reports, or traps on, overflow.
    pub(super) fn overflow(&mut self, inst: ir::Inst) -> Option<Vec<Source>> {
        let (opcode, arguments, ty) = self.parts(inst)?;
        let (operation, is_signed) = match opcode {
            Opcode::UaddOverflow | Opcode::UaddOverflowCin | Opcode::UaddOverflowTrap => {
                (op!("addq"), false)
            }
            Opcode::SaddOverflow | Opcode::SaddOverflowCin => (op!("addq"), true),
            Opcode::UsubOverflow | Opcode::UsubOverflowBin => (op!("subq"), false),
            Opcode::SsubOverflow | Opcode::SsubOverflowBin => (op!("subq"), true),
            Opcode::UmulOverflow => (op!("mulq"), false),
            Opcode::SmulOverflow => (op!("mulq"), true),
            _ => return None,
        };
        let x = self.wide_value(arguments[0], is_signed);
        let y = self.wide_value(arguments[1], is_signed);
        let (mut result, mut overflows) = if operation == op!("mulq") && ty == types::I64 {
            let low = self.op(operation, x, y);
            let high = self.multiply_high(arguments[0], arguments[1], ty, is_signed);
            let expected = if is_signed { self.op(op!("sra"), low, 63) } else { 0.into() };
            (low, self.differ(high, expected))
        } else {
            self.checked(operation, x, y, ty, is_signed)
        };
        if let Some(&carry) = arguments.get(2) {
            let carry = self.value(carry);
            let wide = self.widen(result, ty, is_signed);
            let carry = self.differ(carry, 0.into());
            let (carried, overflows_again) = self.checked(operation, wide, carry, ty, is_signed);
            // A second overflow undoes a first; without sign, there cannot be two.
            result = carried;
            overflows = self.op(op!("xor"), overflows, overflows_again);
        }
        if let InstructionData::IntAddTrap { .. } = self.function.dfg.insts[inst] {
            self.trap_if(op!("bne"), overflows);
        }
        Some(vec![result, overflows])
    }

    /// The canonical result of `operation` on widened operands, and whether it overflowed.
    fn checked(
        &mut self,
        operation: u32,
        x: Source,
        y: Source,
        ty: Type,
        is_signed: bool,
    ) -> (Source, Source) {
        let result = self.op(operation, x, y);
        if ty != types::I64 {
            let narrowed = self.narrow(result, ty);
            let restored = self.widen(narrowed, ty, is_signed);
            return (narrowed, self.differ(result, restored));
        }
        let (lesser, greater) = if operation == op!("addq") { (result, x) } else { (x, result) };
        if !is_signed {
            return (result, self.op(op!("cmpult"), lesser, greater));
        }
        let went_back = self.op(op!("cmplt"), lesser, greater);
        let should_go_back = self.op(op!("cmplt"), y, 0);
        (result, self.op(op!("xor"), went_back, should_go_back))
    }

    /// 1 if the two differ, or else 0.
    pub(super) fn differ(&mut self, x: Source, y: Source) -> Source {
        let difference = if y == Source::Constant(0) { x } else { self.op(op!("xor"), x, y) };
        self.op(op!("cmpult"), 0, difference)
    }
}
