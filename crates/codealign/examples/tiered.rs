//! A tiered JIT: compile with counters, run, and compile again by the counts.
//!
//! `cargo run --release -p codealign --example tiered`

use codealign::{AlignedModule, Policy};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Linkage, Module, default_libcall_names};
use std::time::Instant;

type Steps = extern "C" fn(u64) -> u64;

/// Each tier is a module of its own, since a JIT module defines a function once.
fn compile(policy: Policy) -> anyhow::Result<(AlignedModule<JITModule>, Steps)> {
    let builder = JITBuilder::with_flags(&[("opt_level", "speed")], default_libcall_names())?;
    let mut module = AlignedModule::new(JITModule::new(builder), policy)?;
    let mut context = module.make_context();
    context.func = cranelift_reader::parse_functions(include_str!("steps.clif"))?.remove(0);
    context.func.signature.call_conv = module.isa().default_call_conv();
    let id = module.declare_function("steps", Linkage::Export, &context.func.signature)?;
    module.define_function(id, &mut context)?;
    module.finalize_definitions()?;
    // SAFETY: the function was compiled with this signature and the C convention.
    let steps =
        unsafe { std::mem::transmute::<*const u8, Steps>(module.get_finalized_function(id)) };
    Ok((module, steps))
}

fn main() -> anyhow::Result<()> {
    let (_, stock) = compile(Policy::default())?;

    let (first_tier, counting) = compile(Policy::default().counting())?;
    counting(10_000);
    let profile = first_tier.counters().profile();
    // SAFETY: the counting code is not called again.
    unsafe { first_tier.free_memory() };

    let (second_tier, guided) = compile("--preset=fit".parse::<Policy>()?.with_profile(profile))?;
    println!("{}", second_tier.report());
    for (name, steps) in [("stock", stock), ("guided", guided)] {
        let began = Instant::now();
        println!("{name}: {} in {:.1?}", steps(50_000_000), began.elapsed());
    }
    Ok(())
}
