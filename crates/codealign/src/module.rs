//! A `Module` that aligns each function before the wrapped module gets it.

use crate::frame::Declarations;
use crate::isa::rules_for;
use crate::pass::{Outcome, Task, first_report};
use crate::{
    BlockMarks, Counters, Detail, Error, Pass, Policy, Report, Rules, mirror, with_block_info,
};
use codealign_core::{Host, Start};
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::entity::EntitySet;
use cranelift_codegen::incremental_cache::CacheKvStore;
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::{CompiledCode, Context, FinalizedMachReloc, FinalizedRelocTarget, ir};
use cranelift_module::{
    DataDescription, DataId, FuncId, Linkage, Module, ModuleDeclarations, ModuleError, ModuleReloc,
    ModuleRelocTarget, ModuleResult,
};
use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Instant;

/// A module that [`AlignedModule`] can wrap: `JITModule` or `ObjectModule`.
pub trait Backend: Module + sealed::Placing {}

pub(crate) mod sealed {
    use super::*;

    /// A function on its way into the wrapped module.
    #[derive(Clone, Copy)]
    pub struct Definition<'a> {
        pub id: FuncId,
        pub gap: &'a [u8],
        pub alignment: u64,
        pub bytes: &'a [u8],
        pub relocs: &'a [ModuleReloc],
        /// Whether it was laid out among the functions that never ran.
        pub is_cold: bool,
    }

    pub use crate::pass::Probes;

    /// How a backend places code, and what it must keep since it did not compile that code.
    pub trait Placing: Sized {
        type Tables;
        /// Its name in notes.
        const NAME: &str;
        /// Whether its code runs in this process, and so can count here.
        const RUNS_HERE: bool;

        fn tables(&self) -> Self::Tables;

        /// Whether [`keep`](Self::keep) has work to do for a function with no exception handlers.
        fn keeps_metadata(_: &Self::Tables) -> bool {
            false
        }

        /// The offset of the next function's gap if it may run, and if it never ran; unless the
        /// backend hides them.
        fn next_offsets(_: &Self::Tables) -> Option<[u64; 2]> {
            None
        }

        /// Fails if it cannot have the counters that `policy` asks for.
        fn prepare_to_count(&self, _: &mut Self::Tables, _: &Policy) -> Result<(), Error> {
            Ok(())
        }

        /// Finds room for counters that are not in this process.
        fn relocate_probes(
            &mut self,
            _: &mut Self::Tables,
            _: &Probes,
        ) -> ModuleResult<Vec<ModuleReloc>> {
            Ok(Vec::new())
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

/// What the host has said of one function that it is yet to define.
#[derive(Default)]
struct Wishes {
    rules: Option<Rules>,
    weights: Vec<(ir::Block, u32)>,
    is_unprofiled: bool,
}

/// What is known of a function besides its compiled code.
struct Compiled {
    id: FuncId,
    rules: Option<Rules>,
    is_unprofiled: bool,
    marks: BlockMarks,
    declarations: Option<Declarations>,
    /// In the order of the code's own. Their offsets may be stale.
    relocs: Vec<ModuleReloc>,
}

/// A JIT's functions are aligned once they add up to this much. If Cranelift and the pass take turns on each
/// small function, each finds its own code gone from the processor's caches and predictors.
const BATCH_BYTES: usize = 16 << 10;

/// Wraps a `JITModule` or an `ObjectModule`, and aligns every function defined through it.
///
/// After `define_function`, `Context::compiled_code` holds the aligned code.
pub struct AlignedModule<M: Backend> {
    pub(crate) inner: M,
    pub(crate) tables: M::Tables,
    /// The wrapped module's ISA, with block starts on.
    isa: OwnedTargetIsa,
    pub(crate) pass: Pass,
    wishes: HashMap<FuncId, Wishes>,
    pub(crate) report: Report,
    /// The id of each function in the report.
    pub(crate) reported: Vec<FuncId>,
    /// Whether the host reads the context's compiled code.
    updates_context: bool,
    /// The functions that are yet to be aligned, and the size of their code.
    waiting: Vec<(Compiled, CompiledCode)>,
    waiting_bytes: usize,
    /// The first failure of a function that waited, which `finalize_definitions` returns.
    pub(crate) late_error: Option<ModuleError>,
    /// The functions that the host has tried to define.
    defined: EntitySet<FuncId>,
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

    pub(crate) fn with_tables(
        inner: M,
        mut tables: M::Tables,
        policy: &Policy,
    ) -> Result<Self, Error> {
        mirror::verify_layout()?;
        let rules = Self::resolve(&inner, &mut tables, policy)?;
        let counters = M::RUNS_HERE.then(Counters::default);
        let mut report = first_report(&rules);
        if M::RUNS_HERE {
            report.coverage.set_scope(codealign_core::Scope::Functions);
        }
        Ok(Self {
            isa: with_block_info(inner.isa())?,
            report,
            pass: Pass::with_rules(rules.into(), inner.isa(), counters),
            inner,
            tables,
            wishes: HashMap::new(),
            reported: Vec::new(),
            updates_context: true,
            waiting: Vec::new(),
            waiting_bytes: 0,
            late_error: None,
            defined: EntitySet::new(),
        })
    }

    fn resolve(inner: &M, tables: &mut M::Tables, policy: &Policy) -> Result<Rules, Error> {
        let rules = rules_for(policy, inner.isa())?;
        if rules.counts_any() {
            inner.prepare_to_count(tables, policy)?;
        }
        match M::next_offsets(tables) {
            Some(_) => Ok(rules),
            None => Ok(rules.hosted_by(Host::named(M::NAME))?),
        }
    }

    /// Gives function `id`, which is yet to be defined, a policy in place of the module's.
    pub fn set_policy(&mut self, id: FuncId, policy: &Policy) -> Result<(), Error> {
        let rules = Self::resolve(&self.inner, &mut self.tables, policy)?;
        for note in first_report(&rules).notes {
            if !self.report.notes.contains(&note) {
                self.report.notes.push(note);
            }
        }
        self.wishes.entry(id).or_default().rules = Some(rules);
        Ok(())
    }

    /// Says how often each block of function `id`, which is yet to be defined, will run. Order
    /// and fitting go by these in place of a guess. Give every block a weight.
    pub fn set_weights(&mut self, id: FuncId, weights: impl IntoIterator<Item = (ir::Block, u32)>) {
        self.wishes.entry(id).or_default().weights = weights.into_iter().collect();
    }

    /// Keeps function `id`, which is yet to be defined, out of the reach of counters and profiles.
    pub fn leave_unprofiled(&mut self, id: FuncId) {
        self.wishes.entry(id).or_default().is_unprofiled = true;
    }

    /// The module's policy, resolved.
    pub fn rules(&self) -> &Rules {
        self.pass.rules()
    }

    /// Asks for a report on each function defined from now on.
    pub fn with_detail(mut self, detail: Detail) -> Self {
        self.pass.set_detail(detail);
        self
    }

    /// Says that the host does not read `Context::compiled_code`, which is then `None` after
    /// `define_function`. Putting the aligned code there is much of the time that a small function takes.
    ///
    /// A JIT then aligns small functions in batches, except under `--strict`. So its report is complete only after
    /// `finalize_definitions`, which is also the call that fails if there was no memory for one of them.
    pub fn without_compiled_code(mut self) -> Self {
        self.updates_context = false;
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

    /// Where the next function starts if it may run, and if it never ran.
    fn starts(&self) -> (Start, Option<Start>) {
        M::next_offsets(&self.tables)
            .map_or((Start::Hidden, None), |[warm, cold]| (Start::At(warm), Some(Start::At(cold))))
    }

    /// Returns the function's relocations too if it was aligned with no serialising, in which case its bytes
    /// are the pass's last.
    fn align(
        &mut self,
        function: &mut Compiled,
        code: &CompiledCode,
    ) -> Result<(Outcome, Option<Vec<FinalizedMachReloc>>), Error> {
        let name =
            self.inner.declarations().get_function_decl(function.id).linkage_name(function.id);
        let mut task = Task {
            rules: function.rules.as_ref(),
            keeps_relocation_order: !self.updates_context,
            ..Task::named(&name)
        };
        (task.start, task.extras.cold_start) = self.starts();
        task.extras.identity.take_if(|_| function.is_unprofiled);
        self.pass.set_marks(std::mem::take(&mut function.marks));
        self.pass.set_declarations(function.declarations.take());
        let needs_metadata = self.updates_context || M::keeps_metadata(&self.tables);
        let (outcome, bare_relocs) =
            (!needs_metadata).then(|| self.pass.align_bytes(code, task)).flatten().unzip();
        let mut outcome = outcome.map_or_else(|| self.pass.align_compiled(code, task), Ok)?;
        name.as_ref().clone_into(&mut outcome.report.name);
        Ok((outcome, bare_relocs))
    }

    /// Gives the wrapped module an aligned function. Unless it has `bare_relocs`, that is `code`.
    fn place(
        &mut self,
        Compiled { id, rules, mut relocs, .. }: Compiled,
        Outcome { gap, probes, is_cold, mut report, .. }: Outcome,
        bare_relocs: Option<Vec<FinalizedMachReloc>>,
        code: &CompiledCode,
    ) -> ModuleResult<()> {
        self.pass.add_times_to(&mut self.report);
        let bytes =
            if bare_relocs.is_some() { &self.pass.last().1.bytes } else { code.code_buffer() };
        for (reloc, moved) in
            relocs.iter_mut().zip(bare_relocs.as_deref().unwrap_or(code.buffer.relocs()))
        {
            reloc.offset = moved.offset;
            if let FinalizedRelocTarget::Func(offset) = moved.target {
                reloc.name = ModuleRelocTarget::FunctionOffset(id, offset);
            }
        }
        relocs.sort_by_key(|reloc| reloc.offset);
        if let Some(probes) = &probes {
            relocs.extend(self.inner.relocate_probes(&mut self.tables, probes)?);
        }
        let alignment = code.buffer.alignment.max(report.alignment.bytes()).into();
        let definition = Definition { id, gap: &gap, alignment, bytes, relocs: &relocs, is_cold };
        (report.address, report.gap) = self.inner.place(&mut self.tables, definition)?;
        if bare_relocs.is_none() {
            self.inner.keep(&mut self.tables, id, report.address, code)?;
        }
        // A function's own profile is not the module's, and numbers its records apart.
        if rules.is_some() {
            report.matches = Default::default();
        }
        if self.report.add(report, self.pass.detail()) {
            self.reported.push(id);
        }
        Ok(())
    }

    fn align_and_place(
        &mut self,
        mut function: Compiled,
        mut code: CompiledCode,
    ) -> ModuleResult<()> {
        let (outcome, bare_relocs) = self.align(&mut function, &code)?;
        if let Some(blob) = &outcome.blob {
            code = self.pass.read(blob)?;
        }
        self.place(function, outcome, bare_relocs, &code)
    }

    /// Aligns and places each function that is waiting. One that fails does not keep the others out.
    pub(crate) fn place_waiting(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        for (function, code) in waiting.drain(..) {
            if let Err(error) = self.align_and_place(function, code) {
                self.late_error.get_or_insert(error);
            }
        }
        (self.waiting, self.waiting_bytes) = (waiting, 0);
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
        let Wishes { rules, weights, is_unprofiled } = self.wishes.remove(&id).unwrap_or_default();
        let is_idle = self.pass.is_idle(rules.as_ref());
        let marks = if is_idle {
            BlockMarks::default()
        } else {
            BlockMarks::place(&mut context.func, &weights)
        };
        // Cranelift takes quadratic time to list the edges of a large table, so it is asked only for marks.
        let isa = if marks.is_empty() { self.inner.isa() } else { &*self.isa };
        let began = Instant::now();
        let compiled = context.compile(isa, control).map(drop).map_err(|error| error.inner);
        self.report.codegen_time += began.elapsed();
        marks.remove_from(&mut context.func);
        compiled?;
        let is_new = self.defined.insert(id);

        let code = context.compiled_code().expect("just compiled");
        let relocs_of = |code: &CompiledCode, function: &ir::Function| {
            let relocs = code.buffer.relocs().iter();
            relocs.map(|reloc| ModuleReloc::from_mach_reloc(reloc, function, id)).collect()
        };
        let elides_moves = rules.as_ref().unwrap_or(self.pass.rules()).elides_any_moves();
        let declarations = elides_moves.then(|| Declarations::of(&context.func));
        let mut function =
            Compiled { id, rules, is_unprofiled, marks, declarations, relocs: Vec::new() };
        if self.updates_context {
            let (outcome, _) = self.align(&mut function, code)?;
            if let Some(blob) = &outcome.blob {
                self.install(context, blob)?;
            }
            let code = context.compiled_code().expect("just compiled");
            function.relocs = relocs_of(code, &context.func);
            return self.place(function, outcome, None, code);
        }
        let rules = function.rules.as_ref().unwrap_or(self.pass.rules());
        // What the wrapped module would refuse does not wait, so that the host gets that error from this call.
        let is_definable = self.inner.declarations().get_function_decl(id).linkage.is_definable();
        let may_wait = M::RUNS_HERE && !is_idle && !rules.is_strict() && is_definable && is_new;
        function.relocs = relocs_of(code, &context.func);
        let code = context.take_compiled_code().expect("just compiled");
        if !may_wait {
            self.place_waiting();
            return self.align_and_place(function, code);
        }
        self.waiting_bytes += code.code_buffer().len();
        self.waiting.push((function, code));
        if self.waiting_bytes >= BATCH_BYTES {
            self.place_waiting();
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
        self.place_waiting();
        self.defined.insert(id);
        let gap = Outcome::unchanged(bytes, alignment as u32, self.starts().0).gap;
        self.inner
            .place(
                &mut self.tables,
                Definition { id, gap: &gap, alignment, bytes, relocs, is_cold: false },
            )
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
