//! Instruction selection.
//!
//! Every integer lives in a 64-bit register in one *canonical* form, which each operation
//! restores: an `i32` is sign-extended, as Alpha's longword instructions and its ABI have it,
//! and an `i8` or `i16` is zero-extended, as its loads leave it. An `f32` is in the register
//! format that `lds` gives.
//!
//! Blocks are visited in postorder and instructions last first, so each use is seen before
//! its definition. A use may fold its operand's definition in; a pure instruction whose
//! result nobody then asked for is left out. No lowering makes control flow of its own.

mod blocks;
mod builder;
mod calls;
mod compare;
mod float;
mod integer;
mod memory;

use crate::machine::{Inst, Machine};
use crate::{Error, abi, subset};
use builder::Source;
use cranelift_codegen::Context;
use cranelift_codegen::entity::{EntityRef, EntitySet, SecondaryMap};
use cranelift_codegen::ir::{self, Function, InstructionData, Opcode, StackSlot, Type, Value};
use regalloc2::VReg;
use std::collections::HashMap;

struct Lowering<'a> {
    function: &'a Function,
    /// Value `i` is virtual register `i`; temporaries follow.
    registers: usize,
    is_used: EntitySet<Value>,
    /// The register that a value's lowering left it in.
    aliases: SecondaryMap<Value, Option<VReg>>,
    /// The code of the instruction being lowered.
    out: Vec<Inst>,
    /// Constants that loops need are built once, on entry.
    hoisted: Vec<Inst>,
    hoisted_constants: HashMap<(i64, Type), VReg>,
    is_in_loop: bool,
    slot_offsets: SecondaryMap<StackSlot, i64>,
}

/// Selects instructions for the context's function, whose analyses must be current.
pub(crate) fn lower(context: &Context) -> Result<Machine, Error> {
    let function = &context.func;
    let (slot_offsets, local_bytes) = lay_out_slots(function);
    let mut lowering = Lowering {
        function,
        registers: function.dfg.num_values(),
        is_used: EntitySet::new(),
        aliases: SecondaryMap::new(),
        out: Vec::new(),
        hoisted: Vec::new(),
        hoisted_constants: HashMap::new(),
        is_in_loop: false,
        slot_offsets,
    };
    let mut lowered = SecondaryMap::new();
    for &block in context.domtree.cfg_postorder() {
        lowering.is_in_loop = context.loop_analysis.innermost_loop(block).is_some();
        lowered[block] = lowering.block(block)?;
    }
    let entry = lowering.entry();
    Ok(Machine { local_bytes, ..lowering.connect(context, entry, lowered) })
}

/// Stack slots lie above the outgoing arguments.
fn lay_out_slots(function: &Function) -> (SecondaryMap<StackSlot, i64>, i64) {
    let outgoing = function.dfg.signatures.values().map(abi::outgoing_bytes);
    let mut offsets = SecondaryMap::new();
    let mut end = outgoing.max().unwrap_or(0) as u64;
    for (slot, data) in &function.sized_stack_slots {
        let start = end.next_multiple_of(8.max(1 << data.align_shift));
        offsets[slot] = start as i64;
        end = start + u64::from(data.size);
    }
    (offsets, end.next_multiple_of(8) as i64)
}

impl<'a> Lowering<'a> {
    /// Lowers one instruction that is not a terminator into `out`.
    fn instruction(&mut self, inst: ir::Inst) -> Result<(), Error> {
        let dfg = &self.function.dfg;
        let opcode = dfg.insts[inst].opcode();
        let results = dfg.inst_results(inst);
        let has_effect = opcode.can_trap()
            || opcode.can_load()
            || opcode.can_store()
            || opcode.is_call()
            || opcode.other_side_effects();
        if !has_effect && results.iter().all(|&result| !self.is_used.contains(result)) {
            return Ok(());
        }
        let produced = if opcode.is_call() {
            self.call_instruction(inst)
        } else {
            let single = |result: Option<Source>| result.map(|result| vec![result]);
            single(
                self.integer(inst).or_else(|| self.comparison(inst)).or_else(|| self.float(inst)),
            )
            .or_else(|| self.overflow(inst))
            .or_else(|| self.memory(inst))
            .or_else(|| self.trap(inst))
        };
        let produced = produced.ok_or_else(|| subset::refuse(self.function, inst))?;
        for (&result, source) in results.iter().zip(produced) {
            self.aliases[result] = Some(self.in_register(source, abi::class_of(self.ty(result))));
        }
        Ok(())
    }

    fn ty(&self, value: Value) -> Type {
        self.function.dfg.value_type(value)
    }

    /// The opcode, arguments and first result's type of `inst`.
    fn parts(&self, inst: ir::Inst) -> Option<(Opcode, &'a [Value], Type)> {
        let dfg = &self.function.dfg;
        Some((
            dfg.insts[inst].opcode(),
            dfg.inst_args(inst),
            self.ty(*dfg.inst_results(inst).first()?),
        ))
    }

    fn definition(&self, value: Value) -> Option<InstructionData> {
        Some(self.function.dfg.insts[self.function.dfg.value_def(value).inst()?])
    }

    /// The arguments of `value`'s definition, if that is a binary `opcode`.
    fn binary(&self, value: Value, wanted: Opcode) -> Option<[Value; 2]> {
        match self.definition(value)? {
            InstructionData::Binary { opcode, args } if opcode == wanted => Some(args),
            _ => None,
        }
    }

    /// The canonical value of an integer constant.
    fn constant_of(&self, value: Value) -> Option<i64> {
        match self.definition(value)? {
            InstructionData::UnaryImm { opcode: Opcode::Iconst, imm } => {
                Some(builder::canonical(imm.bits(), self.ty(value)))
            }
            _ => None,
        }
    }

    /// `value` as an operand. A constant is not built unless it must be.
    fn value(&mut self, value: Value) -> Source {
        match self.constant_of(value) {
            Some(constant) => Source::Constant(constant),
            None => Source::Register(self.register(value)),
        }
    }

    fn register(&mut self, value: Value) -> VReg {
        self.is_used.insert(value);
        VReg::new(value.index(), abi::class_of(self.ty(value)))
    }

    /// The register that stands for `register` once every value is lowered.
    fn resolve(&mut self, register: VReg) -> VReg {
        let alias = |aliases: &SecondaryMap<Value, Option<VReg>>, register: VReg| {
            aliases[Value::new(register.vreg())]
        };
        let mut resolved = register;
        while let Some(next) = alias(&self.aliases, resolved) {
            resolved = next;
        }
        if resolved != register {
            self.aliases[Value::new(register.vreg())] = Some(resolved);
        }
        resolved
    }
}
