//! Refuses types and declarations outside the scalar subset. Lowering refuses opcodes.

use crate::Error;
use cranelift_codegen::ir::{ArgumentPurpose, Function, Inst, Type, types};

fn is_scalar(ty: Type) -> bool {
    [types::I8, types::I16, types::I32, types::I64, types::F32, types::F64].contains(&ty)
}

/// The error for an instruction that has no Alpha form.
pub(crate) fn refuse(function: &Function, inst: Inst) -> Error {
    Error::Unsupported(format!("`{}`", function.dfg.display_inst(inst).to_string().trim()))
}

pub(crate) fn check(function: &Function) -> Result<(), Error> {
    let dfg = &function.dfg;
    for inst in function.layout.blocks().flat_map(|block| function.layout.block_insts(block)) {
        if !dfg
            .inst_values(inst)
            .chain(dfg.inst_results(inst).iter().copied())
            .all(|value| is_scalar(dfg.value_type(value)))
        {
            return Err(refuse(function, inst));
        }
    }
    for signature in dfg.signatures.values().chain([&function.signature]) {
        let mut values = signature.params.iter().chain(&signature.returns);
        let is_plain =
            |purpose| matches!(purpose, ArgumentPurpose::Normal | ArgumentPurpose::VMContext);
        if let Some(odd) =
            values.find(|value| !is_scalar(value.value_type) || !is_plain(value.purpose))
        {
            return Err(Error::Unsupported(format!("a parameter or result `{odd}`")));
        }
    }
    if let Some((slot, data)) =
        function.sized_stack_slots.iter().find(|(_, data)| data.align_shift > 4)
    {
        return Err(Error::Unsupported(format!(
            "`{slot} = {data}`, which is aligned beyond the stack,"
        )));
    }
    match function.stack_limit {
        Some(_) => Err(Error::Unsupported("`stack_limit`".into())),
        None => Ok(()),
    }
}
