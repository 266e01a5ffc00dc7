//! Compiles an input to an object file or a `.cwasm`.

use crate::clif::{Linking, Program, Settings, explain};
use crate::{Input, Source, Target, cwasm, wasm};
use anyhow::Result;
use codealign::{AlignedModule, Detail, Policy, Report, Rules};
use codealign_core::Arch;
use cranelift_codegen::isa::TargetIsa;
use cranelift_object::ObjectBuilder;
use std::sync::Arc;

/// A compiled input.
#[derive(Debug)]
pub struct Compiled {
    /// The object file or `.cwasm`.
    pub file: Vec<u8>,
    /// What the pass did.
    pub report: Report,
    /// The policy as it applied.
    pub rules: Arc<Rules>,
}

/// Compiles `input` for `target` under `policy`.
pub fn compile(
    input: &Input,
    target: &Target,
    policy: &Policy,
    detail: Detail,
) -> Result<Compiled> {
    if !matches!(input.source, Source::Cwasm(_)) {
        target.ensure_has_no_cwasm_settings()?;
        // A bad flag is no fault of the file's, so it is reported without the file's name.
        policy.resolve(target.arch, codealign::OptLevel::Speed)?;
    }
    input.in_context(|| match &input.source {
        Source::Cwasm(bytes) => cwasm::rewrite(bytes, target, policy, detail),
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
    let isa = settings.isa(target, policy, Linking::Object)?;
    let rules = policy.resolve(target.arch, codealign::opt_level_of(isa.flags()))?;
    if target.arch == Arch::Alpha {
        let (file, report) = compile_for_alpha(program, &*isa, &rules, detail)?;
        return Ok(Compiled { file, report, rules: rules.into() });
    }
    let builder = ObjectBuilder::new(isa, "clif", cranelift_module::default_libcall_names())?;
    let mut module = AlignedModule::packed(builder, policy.clone())?.with_detail(detail);
    program.define(&mut module)?;
    let (product, report) = module.finish_with_report();
    Ok(Compiled { file: product.emit()?, report, rules: rules.into() })
}

fn compile_for_alpha(
    program: &Program,
    stand_in: &dyn TargetIsa,
    rules: &Rules,
    detail: Detail,
) -> Result<(Vec<u8>, Report)> {
    let symbols = codealign_alpha::Symbols {
        functions: (0..program.symbols.functions.len())
            .map(|index| program.symbols.linkage(index, program.functions.len()))
            .collect(),
        data: program.symbols.data.iter().map(|(name, _)| name.clone()).collect(),
    };
    let mut compiler = codealign_alpha::Compiler::new(stand_in, &symbols, rules, detail);
    for (index, function) in program.functions.iter().enumerate() {
        program.in_function(index, || {
            compiler.define(index, function).map_err(|error| match error {
                codealign_alpha::Error::Cranelift(error) => explain(error),
                other => other.into(),
            })
        })?;
    }
    let (file, report) = compiler.finish()?;
    report.judge(rules)?;
    Ok((file, report))
}
