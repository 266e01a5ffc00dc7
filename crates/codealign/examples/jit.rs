//! Compiles a loop in a JIT, aligned by the flags on the command line, and runs it.
//!
//! `cargo run -p codealign --example jit -- -malign-loops=6`

use codealign::{AlignedModule, Detail, Policy};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Linkage, Module, default_libcall_names};

fn main() -> anyhow::Result<()> {
    let policy: Policy = std::env::args().skip(1).collect::<Vec<_>>().join(" ").parse()?;
    let builder = JITBuilder::with_flags(&[("opt_level", "speed")], default_libcall_names())?;
    let mut module = AlignedModule::new(JITModule::new(builder), policy)?.with_detail(Detail::Pads);

    let mut context = module.make_context();
    context.func = cranelift_reader::parse_functions(include_str!("sum.clif"))?.remove(0);
    context.func.signature.call_conv = module.isa().default_call_conv();
    let id = module.declare_function("sum", Linkage::Export, &context.func.signature)?;
    module.define_function(id, &mut context)?;
    module.finalize_definitions()?;

    // SAFETY: the function was compiled with this signature and the C convention.
    let sum: extern "C" fn(u64) -> u64 =
        unsafe { std::mem::transmute(module.get_finalized_function(id)) };
    println!("sum(100) = {}", sum(100));
    let function = &module.report().functions[0];
    for found in &function.loops {
        println!(
            "a loop of {} bytes runs at {:#x}",
            found.size,
            function.address + u64::from(found.offset)
        );
    }
    Ok(())
}
