//! Both ends of a call.

use super::Lowering;
use super::builder::Source;
use super::memory::Address;
use crate::abi::{self, Location, PROCEDURE, class_of};
use crate::machine::{Inst, Op, Stack, Symbol};
use cranelift_codegen::ir::{
    self, AbiParam, ArgumentExtension, InstructionData, Opcode, Type, Value, types,
};
use regalloc2::{Operand, PReg};

impl Lowering<'_> {
    /// The code that takes the arguments, and builds the constants that loops use.
    pub(super) fn entry(&mut self) -> Vec<Inst> {
        self.is_in_loop = false;
        self.push(Op::Arguments, Vec::new());
        let entry = self.function.layout.entry_block().expect("the verifier found an entry block");
        for (index, &parameter) in self.function.dfg.block_params(entry).iter().enumerate() {
            if !self.is_used.contains(parameter) {
                continue;
            }
            let ty = self.ty(parameter);
            let argument = self.receive(0, ty, abi::argument(index, ty), Stack::Incoming);
            self.aliases[parameter] = Some(self.in_register(argument, class_of(ty)));
        }
        self.out.append(&mut self.hoisted);
        std::mem::take(&mut self.out)
    }

    /// Takes a value that instruction `definer` of `out` leaves at `location`.
    fn receive(
        &mut self,
        definer: usize,
        ty: Type,
        location: Location,
        stack: fn(i64) -> Stack,
    ) -> Source {
        let register = match location {
            Location::Stack(offset) => return self.load(ty, Address::Frame(stack(offset))),
            Location::Register(register) => register,
        };
        let arrived = self.fresh(register.class());
        self.out[definer].operands.push(Operand::reg_fixed_def(arrived, register));
        self.out[definer].clobbers.remove(register);
        // C may have sign-extended a byte or a word. The ABI sign-extends every longword.
        if ty.bits() < 32 {
            self.narrow(Source::Register(arrived), ty)
        } else {
            Source::Register(arrived)
        }
    }

    fn in_fixed_register(&mut self, source: Source, register: PReg) -> Operand {
        Operand::reg_fixed_use(self.in_register(source, register.class()), register)
    }

    /// Puts `value` where the other end of a call expects it, extended as it is declared.
    fn hand_over(
        &mut self,
        value: Value,
        declared: &AbiParam,
        location: Location,
        stack: fn(i64) -> Stack,
    ) -> Option<Operand> {
        let source = if declared.extension == ArgumentExtension::Sext {
            self.wide_value(value, true)
        } else {
            self.value(value)
        };
        match location {
            Location::Register(register) => Some(self.in_fixed_register(source, register)),
            Location::Stack(offset) => {
                let ty =
                    if declared.value_type.is_int() { types::I64 } else { declared.value_type };
                self.store(ty, source, Address::Frame(stack(offset)));
                None
            }
        }
    }

    pub(super) fn return_values(&mut self, values: &[Value]) {
        let returns = &self.function.signature.returns;
        let places = values.iter().zip(returns).zip(abi::results(returns));
        let operands = places
            .filter_map(|((&value, declared), location)| {
                self.hand_over(value, declared, location, Stack::Incoming)
            })
            .collect();
        self.push(Op::Return, operands);
    }

    /// `None` if `inst` is no plain call.
    pub(super) fn call_instruction(&mut self, inst: ir::Inst) -> Option<Vec<Source>> {
        let dfg = &self.function.dfg;
        let values = dfg.inst_args(inst);
        let (symbol, pointer, signature, arguments) = match dfg.insts[inst] {
            InstructionData::Call { opcode: Opcode::Call, func_ref, .. } => {
                let callee = &dfg.ext_funcs[func_ref];
                if callee.patchable {
                    return None;
                }
                (Some(self.symbol(&callee.name)?), None, callee.signature, values)
            }
            InstructionData::CallIndirect { opcode: Opcode::CallIndirect, sig_ref, .. } => {
                (None, Some(self.value(values[0])), sig_ref, &values[1..])
            }
            _ => return None,
        };
        let signature = &dfg.signatures[signature];
        Some(self.call(symbol, pointer, arguments, &signature.params, &signature.returns))
    }

    /// Calls a routine of the maths library, whose arguments and result are all of `ty`.
    pub(super) fn library_call(&mut self, symbol: Symbol, arguments: &[Value], ty: Type) -> Source {
        let declared = [AbiParam::new(ty); 3];
        self.call(Some(symbol), None, arguments, &declared, &declared[..1])[0]
    }

    fn call(
        &mut self,
        symbol: Option<Symbol>,
        pointer: Option<Source>,
        arguments: &[Value],
        parameters: &[AbiParam],
        returns: &[AbiParam],
    ) -> Vec<Source> {
        let mut operands: Vec<_> = pointer
            .map(|pointer| self.in_fixed_register(pointer, abi::integer(PROCEDURE)))
            .into_iter()
            .collect();
        for (index, (&argument, declared)) in arguments.iter().zip(parameters).enumerate() {
            operands.extend(self.hand_over(
                argument,
                declared,
                abi::argument(index, declared.value_type),
                Stack::Local,
            ));
        }
        let call = self.out.len();
        self.out.push(Inst { op: Op::Call(symbol), operands, clobbers: abi::volatile() });
        let places = returns.iter().zip(abi::results(returns));
        places
            .map(|(declared, location)| {
                self.receive(call, declared.value_type, location, Stack::Local)
            })
            .collect()
    }
}
