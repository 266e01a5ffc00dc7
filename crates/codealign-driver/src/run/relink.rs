//! Compiles a program once, and links it into this process many times over, each time under
//! another policy or in another place.

use super::{Jit, jit};
use crate::Target;
use crate::clif::{Linking, Program, Settings, explain};
use anyhow::Result;
use codealign::{BlockMarks, Pass, Policy, Report, Spacing};
use codealign_core::CACHE_LINE;
use cranelift_codegen::ir::{Function, Signature};
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::{CompiledCode, Context};
use cranelift_jit::{ArenaMemoryProvider, JITModule};
use cranelift_module::{FuncId, Module, ModuleReloc};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

const PAGE: usize = 4096;

/// Where a program's functions go, as far as a policy leaves that free.
#[derive(Clone, Debug)]
pub struct Arrangement {
    /// The whole cache lines to skip from the start of a page. They are no part of the hash.
    pub lines: usize,
    /// The dead bytes from there to the first function.
    pub lead: usize,
    /// The index of each function, in address order.
    pub order: Vec<usize>,
    /// What is added within and after each function.
    pub spacing: Option<Arc<dyn Spacing>>,
}

/// A program as stock Cranelift compiled it.
pub struct Relinker<'a> {
    program: &'a Program,
    isa: OwnedTargetIsa,
    functions: Vec<Compiled>,
}

struct Compiled {
    function: Function,
    code: CompiledCode,
    marks: BlockMarks,
}

impl<'a> Relinker<'a> {
    /// Compiles `program`, which has its dispatcher, at the `-O` level of `policy`.
    pub fn new(
        program: &'a Program,
        settings: &Settings,
        target: &Target,
        policy: &Policy,
    ) -> Result<Self> {
        let isa = codealign::with_block_info(&*settings.isa(target, policy, Linking::Jit)?)?;
        let compile = |(index, function): (usize, &Function)| {
            let mut context = Context::for_function(function.clone());
            let marks = BlockMarks::place(&mut context.func, &[]);
            program.in_function(index, || {
                context
                    .compile(&*isa, &mut Default::default())
                    .map(drop)
                    .map_err(|it| explain(it.inner))
            })?;
            let code = context.take_compiled_code().expect("just compiled");
            Ok(Compiled { function: context.func, code, marks })
        };
        let functions = program.functions.iter().enumerate().map(compile).collect::<Result<_>>()?;
        Ok(Self { program, isa, functions })
    }

    /// The program, aligned by `policy`; and a hash of its code and of where that lies.
    pub fn link(&self, policy: &Policy, arrangement: &Arrangement) -> Result<(Jit, u64)> {
        let mut pass = Pass::new(policy, &*self.isa)?;
        pass.set_spacing(arrangement.spacing.clone());
        let mut aligned = Vec::new();
        let mut end = arrangement.lead;
        let mut layout = DefaultHasher::new();
        for &index in &arrangement.order {
            let stock = &self.functions[index];
            let mut code = stock.code.clone();
            pass.set_marks(stock.marks.clone());
            pass.set_function(&stock.function);
            pass.run(self.program.name(index), &mut code)?;
            let start = end.next_multiple_of(code.buffer.alignment as usize);
            (start, code.code_buffer()).hash(&mut layout);
            end = start + code.code_buffer().len();
            aligned.push((index, code));
        }

        let skipped = arrangement.lines * CACHE_LINE as usize;
        // The default allocator starts a new page whenever one is full, which would align code
        // by accident. The arena is kept small, as copies that lie a large power of two apart
        // share branch predictor entries.
        let mut builder = jit::builder(self.program, self.isa.clone())?;
        builder.memory_provider(Box::new(ArenaMemoryProvider::new_with_size(
            2 * (skipped + end) + 3 * PAGE,
        )?));
        let mut module = JITModule::new(builder);
        self.program.symbols.declare(&mut module, self.functions.len())?;
        if skipped + arrangement.lead > 0 {
            let spacer =
                module.declare_anonymous_function(&Signature::new(self.isa.default_call_conv()))?;
            module.define_function_bytes(spacer, 1, &vec![0; skipped + arrangement.lead], &[])?;
        }
        for (index, code) in &aligned {
            let id = FuncId::from_u32(*index as u32);
            let function = &self.functions[*index].function;
            let relocs: Vec<_> = code
                .buffer
                .relocs()
                .iter()
                .map(|reloc| ModuleReloc::from_mach_reloc(reloc, function, id))
                .collect();
            module.define_function_bytes(
                id,
                code.buffer.alignment.into(),
                code.code_buffer(),
                &relocs,
            )?;
        }
        module.finalize_definitions()?;
        Ok((Jit::of(&module, self.program, Report::default()), layout.finish()))
    }
}
