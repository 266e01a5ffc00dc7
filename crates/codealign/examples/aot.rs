//! A tiny ahead-of-time compiler that takes alignment flags among its own arguments.
//!
//! `cargo run -p codealign --example aot -- --preset=gcc sum.o -malign-loops=5`

use anyhow::{anyhow, bail};
use codealign::{AlignedModule, Detail, Policy};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_module::{Linkage, Module, default_libcall_names};
use cranelift_object::ObjectBuilder;

fn main() -> anyhow::Result<()> {
    let (policy, own_arguments) = Policy::from_args(std::env::args().skip(1))?;
    let [output] = &own_arguments[..] else { bail!("usage: aot [ALIGNMENT FLAGS] OUT.o") };

    let mut flags = settings::builder();
    flags.set("opt_level", "speed")?;
    flags.enable("is_pic")?;
    let isa = cranelift_native::builder()
        .map_err(|why| anyhow!(why))?
        .finish(settings::Flags::new(flags))?;
    let builder = ObjectBuilder::new(isa, "sum", default_libcall_names())?;
    let mut module = AlignedModule::packed(builder, policy)?.with_detail(Detail::Pads);

    for mut function in cranelift_reader::parse_functions(include_str!("sum.clif"))? {
        function.signature.call_conv = module.isa().default_call_conv();
        let id = module.declare_function(
            &function.name.to_string()[1..],
            Linkage::Export,
            &function.signature,
        )?;
        module.define_function(id, &mut cranelift_codegen::Context::for_function(function))?;
    }

    let (product, report) = module.finish_with_report();
    std::fs::write(output, product.emit()?)?;
    let totals = report.totals();
    println!(
        "{output}: {} bytes of text, {} of them padding",
        totals.text_bytes, totals.padding_bytes
    );
    Ok(())
}
