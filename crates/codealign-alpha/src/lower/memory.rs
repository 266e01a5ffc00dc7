//! Loads, stores and addresses.
//!
//! Accesses use the aligned instructions. Linux completes a misaligned one, slowly.

use super::Lowering;
use super::builder::{Source, Word};
use crate::abi::class_of;
use crate::isa::{self, RA, RB};
use crate::machine::{Op, Stack, Symbol};
use cranelift_codegen::ir::{
    self, Endianness, ExternalName, GlobalValueData, InstructionData, Opcode, Type, Value, types,
};
use regalloc2::{Operand, RegClass};

/// Where an access goes.
#[derive(Clone, Copy)]
pub(super) enum Address {
    Based(Source, i16),
    Frame(Stack),
}

/// The load and the store for `ty`.
fn accesses(ty: Type) -> [u32; 2] {
    match ty {
        types::I8 => [op!("ldbu"), op!("stb")],
        types::I16 => [op!("ldwu"), op!("stw")],
        types::I32 => [op!("ldl"), op!("stl")],
        types::F32 => [op!("lds"), op!("sts")],
        types::F64 => [op!("ldt"), op!("stt")],
        _ => [op!("ldq"), op!("stq")],
    }
}

/// The type in memory of an extending load or a truncating store, and whether it is signed.
fn narrow_access(opcode: Opcode) -> Option<(Type, bool)> {
    Some(match opcode {
        Opcode::Uload8 | Opcode::Sload8 | Opcode::Istore8 => (types::I8, opcode == Opcode::Sload8),
        Opcode::Uload16 | Opcode::Sload16 | Opcode::Istore16 => {
            (types::I16, opcode == Opcode::Sload16)
        }
        Opcode::Uload32 | Opcode::Sload32 | Opcode::Istore32 => {
            (types::I32, opcode == Opcode::Sload32)
        }
        _ => return None,
    })
}

impl Lowering<'_> {
    /// `None` if `inst` is no plain access or address.
    pub(super) fn memory(&mut self, inst: ir::Inst) -> Option<Vec<Source>> {
        let dfg = &self.function.dfg;
        let is_big_endian = |flags: ir::MemFlags| {
            dfg.mem_flags[flags].explicit_endianness() == Some(Endianness::Big)
        };
        let result = match dfg.insts[inst] {
            InstructionData::Load { opcode, arg, flags, offset } => {
                let ty = self.ty(dfg.first_result(inst));
                let (stored, is_signed) = narrow_access(opcode).unwrap_or((ty, false));
                let address = self.address(arg, offset.into());
                let mut loaded =
                    self.load(if is_big_endian(flags) { stored.as_int() } else { stored }, address);
                if is_big_endian(flags) {
                    loaded = self.reverse(loaded, stored.as_int(), 8);
                    loaded = if ty.is_float() { self.cast_to_float(loaded, ty) } else { loaded };
                }
                match (stored == ty, ty) {
                    (true, _) => loaded,
                    (false, types::I16) if is_signed => {
                        let wide = self.widen(loaded, stored, true);
                        self.narrow(wide, ty)
                    }
                    (false, _) => self.widen(loaded, stored, is_signed),
                }
            }
            InstructionData::Store { opcode, args: [value, base], flags, offset } => {
                let stored = narrow_access(opcode).map_or(self.ty(value), |(stored, _)| stored);
                let address = self.address(base, offset.into());
                if is_big_endian(flags) {
                    let bits = self.bits_of(value);
                    let swapped = self.reverse(bits, stored.as_int(), 8);
                    self.store(stored.as_int(), swapped, address);
                } else {
                    // A store cuts its value short by itself.
                    let whole = match self.definition(value) {
                        Some(InstructionData::Unary { opcode: Opcode::Ireduce, arg }) => {
                            self.value(arg)
                        }
                        _ => self.value(value),
                    };
                    self.store(stored, whole, address);
                }
                return Some(Vec::new());
            }
            InstructionData::StackAddr { stack_slot, offset, .. } => self.read_frame(
                op!("lda"),
                RegClass::Int,
                Stack::Local(self.slot_offsets[stack_slot] + i64::from(offset)),
            ),
            InstructionData::FuncAddr { func_ref, .. } => {
                self.symbol_address(&dfg.ext_funcs[func_ref].name, 0)?
            }
            InstructionData::UnaryGlobalValue { opcode: Opcode::SymbolValue, global_value } => {
                match &self.function.global_values[global_value] {
                    GlobalValueData::Symbol { name, offset, tls: false, .. } => {
                        self.symbol_address(name, offset.bits())?
                    }
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some(vec![result])
    }

    pub(super) fn symbol(&self, name: &ExternalName) -> Option<Symbol> {
        match name {
            ExternalName::User(name) => {
                let name = &self.function.params.user_named_funcs()[*name];
                Some(if name.namespace == 0 {
                    Symbol::Function(name.index)
                } else {
                    Symbol::Data(name.index)
                })
            }
            ExternalName::LibCall(call) => Some(Symbol::LibCall(*call)),
            _ => None,
        }
    }

    fn symbol_address(&mut self, name: &ExternalName, offset: i64) -> Option<Source> {
        let symbol = self.symbol(name)?;
        let address = self.fresh(RegClass::Int);
        self.push(Op::Address(symbol), vec![Operand::reg_def(address)]);
        Some(self.add_constant(Source::Register(address), offset))
    }

    fn address(&mut self, base: Value, offset: i64) -> Address {
        if let Some(InstructionData::StackAddr { stack_slot, offset: within, .. }) =
            self.definition(base)
        {
            return Address::Frame(Stack::Local(
                self.slot_offsets[stack_slot] + i64::from(within) + offset,
            ));
        }
        let folded = self.binary(base, Opcode::Iadd).and_then(|[base, addend]| {
            Some((base, i16::try_from(self.constant_of(addend)?.checked_add(offset)?).ok()?))
        });
        if let Some((base, displacement)) = folded {
            return Address::Based(self.value(base), displacement);
        }
        let base = self.value(base);
        let low = offset as i16;
        Address::Based(self.add_constant(base, offset - i64::from(low)), low)
    }

    fn read_frame(&mut self, bits: u32, class: RegClass, place: Stack) -> Source {
        let result = self.fresh(class);
        self.push(Op::Frame { bits, place }, vec![Operand::reg_def(result)]);
        Source::Register(result)
    }

    pub(super) fn load(&mut self, ty: Type, address: Address) -> Source {
        let [bits, _] = accesses(ty);
        match address {
            Address::Based(base, displacement) => {
                self.fetch(bits, class_of(ty), base, displacement)
            }
            Address::Frame(place) => self.read_frame(bits, class_of(ty), place),
        }
    }

    pub(super) fn store(&mut self, ty: Type, value: Source, address: Address) {
        let [_, bits] = accesses(ty);
        match address {
            Address::Based(base, displacement) => {
                let word =
                    self.reading(Word::new(isa::memory(bits, 0, displacement, 0)), value, RA);
                let word = self.reading(word, base, RB);
                self.push_word(word);
            }
            Address::Frame(place) => {
                let value = self.in_register(value, class_of(ty));
                self.push(Op::Frame { bits, place }, vec![Operand::reg_use(value)]);
            }
        }
    }
}
