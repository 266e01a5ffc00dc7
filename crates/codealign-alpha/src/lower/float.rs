//! Floating point. Instructions carry `/su`, so that NaNs, infinities and denormals get
//! their IEEE results where the hardware alone would trap.

use super::Lowering;
use super::builder::Source;
use super::compare::Test;
use crate::isa::{COMPLETED, ROUND_TO_NEAREST};
use crate::machine::Symbol;
use cranelift_codegen::ir::{self, InstructionData, LibCall, Opcode, Type, Value, types};
use regalloc2::RegClass::{Float, Int};

const TWO_TO_THE_63: f64 = (1u64 << 63) as f64;

impl Lowering<'_> {
    /// `None` if `inst` is no floating-point operation or cast.
    pub(super) fn float(&mut self, inst: ir::Inst) -> Option<Source> {
        let (opcode, arguments, ty) = self.parts(inst)?;
        let by_width = |single, double| if ty == types::F32 { single } else { double };
        let call_by_width =
            |single, double| Symbol::LibCall(if ty == types::F32 { single } else { double });
        let arithmetic = |lowering: &mut Self, bits: u32| {
            let x = lowering.value(arguments[0]);
            let y = lowering.value(arguments[1]);
            lowering.on_registers(bits, Float, x, y)
        };
        let unary = |lowering: &mut Self, bits: u32| {
            let x = lowering.value(arguments[0]);
            lowering.on_registers(bits, Float, 0, x)
        };
        Some(match (opcode, self.function.dfg.insts[inst]) {
            (_, InstructionData::UnaryIeee32 { imm, .. }) => {
                Source::Register(self.build_constant((imm.bits() as i32).into(), ty))
            }
            (_, InstructionData::UnaryIeee64 { imm, .. }) => {
                self.double(f64::from_bits(imm.bits()))
            }
            (Opcode::Fadd, _) => arithmetic(self, by_width(op!("adds"), op!("addt")) | COMPLETED),
            (Opcode::Fsub, _) => arithmetic(self, by_width(op!("subs"), op!("subt")) | COMPLETED),
            (Opcode::Fmul, _) => arithmetic(self, by_width(op!("muls"), op!("mult")) | COMPLETED),
            (Opcode::Fdiv, _) => arithmetic(self, by_width(op!("divs"), op!("divt")) | COMPLETED),
            (Opcode::Sqrt, _) => unary(self, by_width(op!("sqrts"), op!("sqrtt")) | COMPLETED),
            (Opcode::Fdemote, _) => unary(self, op!("cvtts") | COMPLETED),
            (Opcode::Fpromote, _) => unary(self, op!("cvtst") | 0x400 << 5),
            (Opcode::Fabs, _) => unary(self, op!("cpys")),
            (Opcode::Fneg | Opcode::Fcopysign, _) => {
                let x = self.value(arguments[0]);
                let sign = self.value(*arguments.last()?);
                self.on_registers(
                    if opcode == Opcode::Fneg { op!("cpysn") } else { op!("cpys") },
                    Float,
                    sign,
                    x,
                )
            }
            (Opcode::Fmin | Opcode::Fmax, _) => self.extreme(
                opcode == Opcode::Fmin,
                arguments[0],
                arguments[1],
                by_width(op!("adds"), op!("addt")),
            ),
            (Opcode::Ceil, _) => {
                self.library_call(call_by_width(LibCall::CeilF32, LibCall::CeilF64), arguments, ty)
            }
            (Opcode::Floor, _) => self.library_call(
                call_by_width(LibCall::FloorF32, LibCall::FloorF64),
                arguments,
                ty,
            ),
            (Opcode::Trunc, _) => self.library_call(
                call_by_width(LibCall::TruncF32, LibCall::TruncF64),
                arguments,
                ty,
            ),
            (Opcode::Nearest, _) => self.library_call(
                call_by_width(LibCall::NearestF32, LibCall::NearestF64),
                arguments,
                ty,
            ),
            (Opcode::Fma, _) => {
                self.library_call(call_by_width(LibCall::FmaF32, LibCall::FmaF64), arguments, ty)
            }
            (Opcode::FcvtFromSint | Opcode::FcvtFromUint, _) => {
                self.convert_integer(arguments[0], ty, opcode == Opcode::FcvtFromSint)
            }
            (Opcode::FcvtToSint | Opcode::FcvtToUint, _) => {
                self.convert_float(arguments[0], ty, opcode == Opcode::FcvtToSint, false)
            }
            (Opcode::FcvtToSintSat | Opcode::FcvtToUintSat, _) => {
                self.convert_float(arguments[0], ty, opcode == Opcode::FcvtToSintSat, true)
            }
            (Opcode::Bitcast, _) => {
                let bits = self.bits_of(arguments[0]);
                if ty.is_float() { self.cast_to_float(bits, ty) } else { bits }
            }
            _ => return None,
        })
    }

    fn double(&mut self, value: f64) -> Source {
        Source::Register(self.build_constant(value.to_bits() as i64, types::F64))
    }

    /// The bits of `value`, as a canonical integer of its width.
    pub(super) fn bits_of(&mut self, value: Value) -> Source {
        match (self.value(value), self.ty(value)) {
            (source, types::F32) => self.on_registers(op!("ftois"), Int, source, 0),
            (source, types::F64) => self.on_registers(op!("ftoit"), Int, source, 0),
            (source, _) => source,
        }
    }

    pub(super) fn cast_to_float(&mut self, bits: Source, ty: Type) -> Source {
        self.on_registers(
            if ty == types::F32 { op!("itofs") } else { op!("itoft") },
            Float,
            bits,
            0,
        )
    }

    /// CLIF's minimum and maximum give NaN for a NaN, and put -0 below +0.
    fn extreme(&mut self, is_minimum: bool, x: Value, y: Value, add: u32) -> Source {
        let a = self.value(x);
        let b = self.value(y);
        let a_wins = if is_minimum {
            self.float_test(op!("cmptlt"), a, b)
        } else {
            self.float_test(op!("cmptlt"), b, a)
        };
        let ordered = self.select(a_wins, Float, a, b);

        let a_bits = self.bits_of(x);
        let b_bits = self.bits_of(y);
        let merged = self.op(if is_minimum { op!("or") } else { op!("and") }, a_bits, b_bits);
        let merged = self.cast_to_float(merged, self.ty(x));
        let are_equal = self.float_test(op!("cmpteq"), a, b);
        let ordered = self.select(are_equal, Float, merged, ordered);

        let nan = self.on_registers(add | COMPLETED, Float, a, b);
        let are_unordered = self.float_test(op!("cmptun"), a, b);
        self.select(are_unordered, Float, nan, ordered)
    }

    fn convert_integer(&mut self, x: Value, ty: Type, is_signed: bool) -> Source {
        let [convert, add] = if ty == types::F32 {
            [op!("cvtqs"), op!("adds")]
        } else {
            [op!("cvtqt"), op!("addt")]
        };
        let convert = |lowering: &mut Self, integer| {
            let bits = lowering.cast_to_float(integer, types::F64);
            lowering.on_registers(convert, Float, 0, bits)
        };
        let wide = self.wide_value(x, is_signed);
        let direct = convert(self, wide);
        if is_signed || self.ty(x) != types::I64 {
            return direct;
        }
        // Halve a number with its top bit set, keeping the lost bit so that it rounds the same.
        let half = self.op(op!("srl"), wide, 1);
        let lost = self.op(op!("and"), wide, 1);
        let half = self.op(op!("or"), half, lost);
        let half = convert(self, half);
        let doubled = self.on_registers(add | COMPLETED, Float, half, half);
        self.select(Test { branch: op!("blt"), on: wide }, Float, doubled, direct)
    }

    /// In a register, an `f32` that matters here is already the `f64` of the same value.
    fn convert_float(&mut self, x: Value, ty: Type, is_signed: bool, saturates: bool) -> Source {
        let x = self.value(x);
        let magnitude_bits = ty.bits() - u32::from(is_signed);
        let least = if is_signed { -1 << magnitude_bits } else { 0 };
        let greatest = (u64::MAX >> (64 - magnitude_bits)) as i64;
        // Below i64::MIN there is no fraction to cut off, nor a float one less.
        let (compare, floor) = if least == i64::MIN {
            (op!("cmptle"), least as f64)
        } else {
            (op!("cmptlt"), (least - 1) as f64)
        };
        let floor = self.double(floor);
        let ceiling = self.double(2f64.powi(magnitude_bits as i32));
        let is_above = self.float_test(compare, floor, x);
        let is_below = self.float_test(op!("cmptlt"), x, ceiling);

        let mut result = self.truncate(x);
        if magnitude_bits == 64 {
            let half = self.double(TWO_TO_THE_63);
            let excess = self.on_registers(op!("subt") | COMPLETED, Float, x, half);
            let excess = self.truncate(excess);
            let large = self.op(op!("xor"), excess, i64::MIN);
            let is_small = self.float_test(op!("cmptlt"), x, half);
            result = self.select(is_small, Int, result, large);
        }
        if saturates {
            result = self.select(is_below, Int, result, greatest.into());
            result = self.select(is_above, Int, result, least.into());
            let is_number = self.float_test(op!("cmpteq"), x, x);
            result = self.select(is_number, Int, result, 0.into());
        } else {
            self.trap_if(op!("fbeq"), is_above.on);
            self.trap_if(op!("fbeq"), is_below.on);
        }
        self.narrow(result, ty)
    }

    fn truncate(&mut self, x: Source) -> Source {
        let integer =
            self.on_registers((op!("cvttq") | COMPLETED) & !ROUND_TO_NEAREST, Float, 0, x);
        self.on_registers(op!("ftoit"), Int, integer, 0)
    }
}
