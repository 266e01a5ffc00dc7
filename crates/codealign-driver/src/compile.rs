//! Compiles an input to an object file or a `.cwasm`.

use crate::clif::{Placement, Program, Settings};
use crate::{Input, Source, Target, wasm};
use anyhow::{Result, ensure};
use codealign::{AlignedModule, Detail, Policy, Report, Rules};
use codealign_core::Arch;
use cranelift_object::ObjectBuilder;

/// A compiled input.
#[derive(Debug)]
pub struct Compiled {
    /// The object file or `.cwasm`.
    pub file: Vec<u8>,
    /// What the pass did.
    pub report: Report,
    /// The policy as it applied.
    pub rules: Rules,
}

/// Compiles `input` for `target` under `policy`.
pub fn compile(
    input: &Input,
    target: &Target,
    policy: &Policy,
    detail: Detail,
) -> Result<Compiled> {
    // A bad flag is no fault of the file's, so it is reported without the file's name.
    policy.resolve(target.arch, codealign::OptLevel::Speed)?;
    input.in_context(|| match &input.source {
        Source::Wasm(module) => wasm::compile(module, target, policy, detail),
        Source::Clif(text) => {
            let program = Program::parse(text, target)?;
            compile_program(&program, &program.settings[0], target, policy, detail)
        }
    })
}

pub(crate) fn compile_program(
    program: &Program,
    settings: &Settings,
    target: &Target,
    policy: &Policy,
    detail: Detail,
) -> Result<Compiled> {
    ensure!(target.arch != Arch::Alpha, "Cranelift has no Alpha back end");
    let isa = settings.isa(target, policy, Placement::Object)?;
    let rules = policy.resolve(target.arch, codealign::opt_level_of(isa.flags()))?;
    let builder = ObjectBuilder::new(isa, "clif", cranelift_module::default_libcall_names())?;
    let mut module = AlignedModule::packed(builder, policy.clone())?.with_detail(detail);
    program.define(&mut module, 0..program.functions.len())?;
    let (product, report) = module.finish_with_report();
    Ok(Compiled { file: product.emit()?, report, rules })
}
