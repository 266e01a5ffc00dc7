//! Cranelift's lifter, on its own code and on that code damaged.

use crate::policy;
use arbitrary::{Result, Unstructured};
use codealign::{Arch, Detail, Pass, Policy};
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::{CompiledCode, Context, settings};
use std::sync::LazyLock;

/// Tables, constants, atomics, calls and handlers, as Cranelift compiles them for each target.
static SEEDS: LazyLock<[(Arch, OwnedTargetIsa, Vec<CompiledCode>); 2]> = LazyLock::new(|| {
    let functions =
        cranelift_reader::parse_functions(include_str!("../../tests/programs/features.clif"));
    let functions = functions.expect("the file is valid");
    [Arch::X86_64, Arch::Aarch64].map(|arch| {
        let builder = isa::lookup_by_name(&arch.to_string()).expect("Cranelift has the target");
        let isa =
            builder.finish(settings::Flags::new(settings::builder())).expect("no flag is set");
        let compile = |function: &cranelift_codegen::ir::Function| {
            let mut context = Context::for_function(function.clone());
            context.compile(&*isa, &mut Default::default()).expect("it compiles").clone()
        };
        let compiled = functions.iter().map(compile).collect();
        (arch, isa, compiled)
    })
});

/// Cranelift's own code is never skipped. Damaged code is aligned, or is left exactly as it was.
pub(crate) fn lift(mut data: Unstructured) -> Result<()> {
    let (arch, isa, functions) = data.choose(&*SEEDS)?;
    let flags = policy::valid(&mut data, *arch)?;
    let policy: Policy = flags.parse().expect("the flags are valid");
    let mut code = data.choose(functions)?.clone();
    let faults = data.int_in_range(0..=3)?;
    for _ in 0..faults {
        let at = data.choose_index(code.code_buffer().len())?;
        code.buffer.data_mut()[at] = data.arbitrary()?;
    }
    let source = code.code_buffer().to_vec();
    let mut pass = Pass::new(&policy, &**isa).expect("it resolves");
    pass.set_detail(Detail::Blocks);
    if let Some(reason) = pass.run("f", &mut code).expect("it is not strict").skipped {
        assert!(faults > 0, "{flags}: {reason}");
        assert!(code.code_buffer() == source, "{flags}: a skipped function changed");
    }
    Ok(())
}
