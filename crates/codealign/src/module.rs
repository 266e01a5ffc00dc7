//! A `Module` that aligns each function before the wrapped module gets it.

use crate::pass::{Outcome, first_report, rules_for};
use crate::{Boundary, Detail, Error, Pass, Policy, Report, with_block_info};
use codealign_core::{Host, Start};
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::incremental_cache::CacheKvStore;
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::{CompiledCode, Context, ir};
use cranelift_module::{
    DataDescription, DataId, FuncId, Linkage, Module, ModuleDeclarations, ModuleError, ModuleReloc,
    ModuleResult,
};
use std::borrow::Cow;
use std::time::Instant;

/// A module that [`AlignedModule`] can wrap: `JITModule` or `ObjectModule`.
pub trait Backend: Module + sealed::Placing {}

pub(crate) mod sealed {
    use super::*;

    /// A function on its way into the wrapped module.
    pub struct Definition<'a> {
        pub id: FuncId,
        pub gap: &'a [u8],
        pub alignment: u64,
        pub bytes: &'a [u8],
        pub relocs: &'a [ModuleReloc],
    }

    /// How a backend places code, and what it must keep since it did not compile that code.
    pub trait Placing: Sized {
        type Tables;
        /// Its name in notes.
        const NAME: &str;

        fn tables(&self) -> Self::Tables;

        /// The offset of the next function's gap, unless the backend hides it.
        fn next_offset(_: &Self::Tables) -> Option<u64> {
            None
        }

        /// Returns the function's address or offset, and the size of the gap before it.
        fn place(
            &mut self,
            tables: &mut Self::Tables,
            definition: Definition,
        ) -> ModuleResult<(u64, u32)>;

        /// Keeps what the wrapped module would have kept of `code`.
        fn keep(
            &self,
            tables: &mut Self::Tables,
            id: FuncId,
            address: u64,
            code: &CompiledCode,
        ) -> ModuleResult<()>;
    }
}

use sealed::Definition;

/// Wraps a `JITModule` or an `ObjectModule`, and aligns every function defined through it.
///
/// After `define_function`, `Context::compiled_code` holds the aligned code.
pub struct AlignedModule<M: Backend> {
    pub(crate) inner: M,
    pub(crate) tables: M::Tables,
    /// The wrapped module's ISA, with block starts on.
    isa: OwnedTargetIsa,
    pass: Pass,
    pub(crate) report: Report,
    /// The id of each function in the report.
    pub(crate) reported: Vec<FuncId>,
}

impl<M: Backend> AlignedModule<M> {
    /// Wraps `module`. Its ISA's `opt_level` applies if the policy has no `-O` flag.
    ///
    /// Fails if the policy does not fit the module's target. Over an `ObjectModule`, call
    /// `unwind_info` next.
    pub fn new(module: M, policy: Policy) -> Result<Self, Error> {
        let tables = module.tables();
        Self::with_tables(module, tables, &policy)
    }

    pub(crate) fn with_tables(inner: M, tables: M::Tables, policy: &Policy) -> Result<Self, Error> {
        let mut rules = rules_for(policy, inner.isa())?;
        if M::next_offset(&tables).is_none() {
            rules = rules.hosted_by(Host { name: M::NAME, floor: Boundary::NONE })?;
        }
        let report = first_report(&rules);
        Ok(Self {
            isa: with_block_info(inner.isa())?,
            inner,
            tables,
            pass: Pass::with_rules(rules),
            report,
            reported: Vec::new(),
        })
    }

    /// Asks for a report on each function defined from now on.
    pub fn with_detail(mut self, detail: Detail) -> Self {
        self.pass.set_detail(detail);
        self
    }

    /// What the pass has done. Without [`with_detail`](Self::with_detail) it lists only the
    /// skipped functions, so that a long-lived JIT does not grow.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The wrapped module.
    pub fn inner(&self) -> &M {
        &self.inner
    }

    fn start(&self) -> Start {
        M::next_offset(&self.tables).map_or(Start::Hidden, Start::At)
    }

    /// Makes `blob` the context's compiled code. The cache is the only way to set it.
    fn install(&mut self, context: &mut Context, blob: &[u8]) -> Result<(), Error> {
        self.pass.timed(|pass| {
            std::mem::swap(&mut context.func, &mut pass.carrier);
            let read = context.compile_with_cache(
                &*self.isa,
                &mut OneEntry(blob),
                &mut ControlPlane::default(),
            );
            let was_read = matches!(read, Ok((_, true)));
            std::mem::swap(&mut context.func, &mut pass.carrier);
            was_read
                .then_some(())
                .ok_or_else(|| Error::Serialisation("it refused the aligned code".into()))
        })
    }
}

struct OneEntry<'a>(&'a [u8]);

impl CacheKvStore for OneEntry<'_> {
    fn get(&self, _: &[u8]) -> Option<Cow<'_, [u8]>> {
        Some(Cow::Borrowed(self.0))
    }

    fn insert(&mut self, _: &[u8], _: Vec<u8>) {}
}

impl From<Error> for ModuleError {
    fn from(error: Error) -> Self {
        Self::Backend(error.into())
    }
}

impl<M: Backend> Module for AlignedModule<M> {
    fn define_function_with_control_plane(
        &mut self,
        id: FuncId,
        context: &mut Context,
        control: &mut ControlPlane,
    ) -> ModuleResult<()> {
        let began = Instant::now();
        let code = context
            .compile(if self.pass.is_idle() { self.inner.isa() } else { &*self.isa }, control)?;
        self.report.codegen_time += began.elapsed();

        let start = self.start();
        let name = self.inner.declarations().get_function_decl(id).linkage_name(id);
        let Outcome { blob, gap, mut report } = self.pass.align_compiled(&name, code, start)?;
        if let Some(blob) = blob {
            self.install(context, &blob)?;
        }
        self.pass.add_times_to(&mut self.report);

        let code = context.compiled_code().expect("just compiled");
        let relocs: Vec<_> = code
            .buffer
            .relocs()
            .iter()
            .map(|reloc| ModuleReloc::from_mach_reloc(reloc, &context.func, id))
            .collect();
        let alignment = code.buffer.alignment.max(report.alignment.bytes()).into();
        let definition =
            Definition { id, gap: &gap, alignment, bytes: code.code_buffer(), relocs: &relocs };
        (report.address, report.gap) = self.inner.place(&mut self.tables, definition)?;
        self.inner.keep(&mut self.tables, id, report.address, code)?;
        if self.pass.detail() > Detail::Sizes || report.skipped.is_some() {
            self.report.functions.push(report);
            self.reported.push(id);
        }
        Ok(())
    }

    /// Bytes that the host made itself go in as they are.
    fn define_function_bytes(
        &mut self,
        id: FuncId,
        alignment: u64,
        bytes: &[u8],
        relocs: &[ModuleReloc],
    ) -> ModuleResult<()> {
        let gap = Outcome::unchanged(bytes, alignment as u32, self.start()).gap;
        self.inner
            .place(&mut self.tables, Definition { id, gap: &gap, alignment, bytes, relocs })
            .map(drop)
    }

    fn isa(&self) -> &dyn TargetIsa {
        self.inner.isa()
    }

    fn declarations(&self) -> &ModuleDeclarations {
        self.inner.declarations()
    }

    fn declare_function(
        &mut self,
        name: &str,
        linkage: Linkage,
        signature: &ir::Signature,
    ) -> ModuleResult<FuncId> {
        self.inner.declare_function(name, linkage, signature)
    }

    fn declare_anonymous_function(&mut self, signature: &ir::Signature) -> ModuleResult<FuncId> {
        self.inner.declare_anonymous_function(signature)
    }

    fn declare_data(
        &mut self,
        name: &str,
        linkage: Linkage,
        writable: bool,
        tls: bool,
    ) -> ModuleResult<DataId> {
        self.inner.declare_data(name, linkage, writable, tls)
    }

    fn declare_anonymous_data(&mut self, writable: bool, tls: bool) -> ModuleResult<DataId> {
        self.inner.declare_anonymous_data(writable, tls)
    }

    fn define_data(&mut self, id: DataId, data: &DataDescription) -> ModuleResult<()> {
        self.inner.define_data(id, data)
    }
}
