//! One C entry point that can call any function of a program, whatever its signature.
//!
//! `codealign_call(index, slots)` loads function `index`'s arguments from 16-byte slots,
//! calls it, and stores its results over them.

use crate::clif::{Program, Run};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::{
    self, AbiParam, ExtFuncData, ExternalName, Function, InstBuilder, JumpTableData, MemFlagsData,
    Signature, UserExternalName, types,
};
use cranelift_reader::RunCommand;

const SLOT: usize = 16;

/// A function's index and its arguments.
#[derive(Clone, Debug)]
pub struct Call {
    /// The index of the function.
    pub function: u32,
    /// Room for the arguments and for the results, and one slot at least.
    pub slots: Vec<u128>,
}

impl Call {
    /// The call that `run` describes.
    pub fn new(program: &Program, run: &Run) -> Self {
        let (RunCommand::Run(invocation, ..) | RunCommand::Print(invocation)) = &run.command;
        let signature = &program.functions[run.function].signature;
        let mut slots = vec![0; signature.params.len().max(signature.returns.len()).max(1)];
        for (slot, argument) in slots.iter_mut().zip(&invocation.args) {
            let mut bytes = [0; SLOT];
            argument.write_to_slice_le(&mut bytes);
            *slot = u128::from_le_bytes(bytes);
        }
        Self { function: run.function as u32, slots }
    }

    /// The slots, as they lie in memory.
    pub fn bytes(&self) -> Vec<u8> {
        self.slots.iter().flat_map(|slot| slot.to_le_bytes()).collect()
    }
}

pub(super) fn results(signature: &Signature, slots: &[u8]) -> Vec<DataValue> {
    let typed = slots.chunks(SLOT).zip(&signature.returns);
    typed.map(|(slot, result)| DataValue::read_from_slice_le(slot, result.value_type)).collect()
}

impl Program {
    /// The program with its functions made local, and the dispatcher added after them.
    pub fn with_dispatcher(&self) -> Self {
        let mut program = self.clone();
        let index = program.functions.len();
        let dispatcher = self.dispatcher();
        // Imports are numbered after the definitions, so each moves up by one.
        for function in &mut program.functions {
            for (reference, name) in function.params.user_named_funcs().clone() {
                if name.namespace == 0 && name.index as usize >= index {
                    function
                        .params
                        .reset_user_func_name(reference, UserExternalName::new(0, name.index + 1));
                }
            }
        }
        program
            .symbols
            .functions
            .insert(index, ("codealign_call".into(), dispatcher.signature.clone()));
        program.symbols.private_below = index;
        program.functions.push(dispatcher);
        program
    }

    fn dispatcher(&self) -> Function {
        let mut function = Function::new();
        function.signature = Signature::new(self.c_convention);
        function.signature.params = vec![AbiParam::new(types::I32), AbiParam::new(types::I64)];
        let [entry, done] = [(); 2].map(|()| function.dfg.make_block());
        let [index, slots] =
            [types::I32, types::I64].map(|ty| function.dfg.append_block_param(entry, ty));
        let mut cases = vec![done; self.functions.len()];
        let mut cursor = FuncCursor::new(&mut function);
        cursor.func.layout.append_block(entry);
        for callee in self.runs.iter().map(|run| run.function) {
            if cases[callee] == done {
                cases[callee] = cursor.func.dfg.make_block();
                cursor.insert_block(cases[callee]);
                call_from_slots(
                    &mut cursor,
                    callee as u32,
                    &self.functions[callee].signature,
                    slots,
                );
            }
        }
        cursor.insert_block(done);
        cursor.ins().return_(&[]);

        cursor.goto_bottom(entry);
        let cases: Vec<_> =
            cases.into_iter().map(|case| cursor.func.dfg.block_call(case, &[])).collect();
        let otherwise = cursor.func.dfg.block_call(done, &[]);
        let table = cursor.func.create_jump_table(JumpTableData::new(otherwise, &cases));
        cursor.ins().br_table(index, table);
        function
    }
}

fn call_from_slots(cursor: &mut FuncCursor, callee: u32, signature: &Signature, slots: ir::Value) {
    let name = ExternalName::User(
        cursor.func.declare_imported_user_function(UserExternalName::new(0, callee)),
    );
    let imported = cursor.func.import_signature(signature.clone());
    let callee = cursor.func.import_function(ExtFuncData {
        name,
        signature: imported,
        colocated: true,
        patchable: false,
    });
    let offsets = (0..).step_by(SLOT);
    let load = |(param, offset): (&AbiParam, i32)| {
        cursor.ins().load(param.value_type, MemFlagsData::trusted(), slots, offset)
    };
    let arguments: Vec<_> = signature.params.iter().zip(offsets.clone()).map(load).collect();
    let call = cursor.ins().call(callee, &arguments);
    let results = cursor.func.dfg.inst_results(call).to_vec();
    for (result, offset) in results.into_iter().zip(offsets) {
        cursor.ins().store(MemFlagsData::trusted(), result, slots, offset);
    }
    cursor.ins().return_(&[]);
}
