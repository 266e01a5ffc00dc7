//! A DEC Alpha (EV67, Linux) back end for scalar Cranelift IR.
//!
//! Cranelift has no Alpha target and no way to add one from outside, so this crate borrows
//! its optimiser and does the rest: instruction selection, register allocation with
//! regalloc2, and block layout. The blocks then go through codealign's pipeline and checker
//! into an ELF object.

#[macro_use]
mod isa;

mod abi;
mod elf;
mod emit;
mod frame;
mod lower;
mod machine;
mod subset;
mod text;

pub use text::disassemble;

use codealign_core::{Aligner, Detail, Extras, Report, Rules};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::{CodegenError, Context, ir};
use cranelift_module::Linkage;
use std::time::Instant;

/// Why a function could not be compiled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The function uses something outside the scalar subset.
    #[error("{0} is not supported on alpha")]
    Unsupported(String),
    /// Cranelift's verifier or optimiser refused it.
    #[error(transparent)]
    Cranelift(#[from] CodegenError),
    /// The register allocator refused it.
    #[error("register allocation failed: {0}")]
    Allocation(#[from] regalloc2::RegAllocError),
    /// It could not be assembled or aligned.
    #[error(transparent)]
    Layout(#[from] codealign_core::Error),
    /// The object could not be written.
    #[error(transparent)]
    Object(#[from] object::write::Error),
}

/// The names in an object. As in cranelift-module, IR refers to function `i` as `u0:i` and
/// to data `i` as `u1:i`.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    /// The functions, defined and imported.
    pub functions: Vec<(String, Linkage)>,
    /// The imported data.
    pub data: Vec<String>,
}

/// Compiles functions into one Alpha ELF object.
pub struct Compiler<'a> {
    stand_in: &'a dyn TargetIsa,
    rules: &'a Rules,
    detail: Detail,
    context: Context,
    aligner: Aligner,
    object: elf::Writer,
    report: Report,
}

impl<'a> Compiler<'a> {
    /// `stand_in` is any 64-bit little-endian ISA: the optimiser reads its shared flags.
    /// `rules` must be resolved for Alpha.
    pub fn new(
        stand_in: &'a dyn TargetIsa,
        symbols: &Symbols,
        rules: &'a Rules,
        detail: Detail,
    ) -> Self {
        let report = Report::new(rules);
        Self {
            stand_in,
            rules,
            detail,
            context: Context::new(),
            aligner: Aligner::default(),
            object: elf::Writer::new(symbols),
            report,
        }
    }

    /// Compiles `function` as function symbol `index`, and appends it to the text.
    pub fn define(&mut self, index: usize, function: &ir::Function) -> Result<(), Error> {
        let name = self.object.name(index);
        let _function = tracing::debug_span!("function", name).entered();
        let began = Instant::now();
        let assembled = self.generate(function)?;
        self.report.codegen_time += began.elapsed();

        let began = Instant::now();
        let extras = Extras { name: name.trim_start_matches('%'), ..Extras::default() };
        self.aligner.align_with(&assembled.cfg, self.rules, self.object.start(), extras)?;
        let (aligned, checker) = self.aligner.last();
        let address = self.object.append(
            index,
            &assembled,
            aligned,
            self.rules.checks().then_some(checker),
        )?;
        let check_time = self.aligner.take_check_time();
        self.report.pass_time += began.elapsed().saturating_sub(check_time);
        self.report.check_time += check_time;
        let mut function = self.aligner.report(self.detail);
        function.name = name;
        function.address = address;
        self.report.add(function, self.detail);
        Ok(())
    }

    /// The machine blocks of `function`, before any alignment.
    pub fn blocks_of(&mut self, function: &ir::Function) -> Result<codealign_core::Cfg, Error> {
        Ok(self.generate(function)?.cfg)
    }

    /// The object file, and what the pass did.
    pub fn finish(self) -> Result<(Vec<u8>, Report), Error> {
        Ok((self.object.finish()?, self.report))
    }

    fn generate(&mut self, function: &ir::Function) -> Result<emit::Assembled, Error> {
        let context = &mut self.context;
        context.clear();
        context.func.clone_from(function);
        context.verify_if(self.stand_in)?;
        // Before the optimiser, so that an error names an instruction that the user wrote.
        subset::check(&context.func)?;
        context.optimize(self.stand_in, &mut Default::default())?;
        context.flowgraph();
        context.compute_loop_analysis();

        let machine = lower::lower(context)?;
        let allocation =
            regalloc2::run(&machine, &abi::ENVIRONMENT, &regalloc2::RegallocOptions::default())?;
        emit::assemble(&machine, &allocation, self.stand_in.flags().enable_probestack())
    }
}
