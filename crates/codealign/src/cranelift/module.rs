//! A `Module` that aligns each function before the wrapped module gets it.

use super::cache;
use super::cranelift_codegen::control::ControlPlane;
use super::cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use super::cranelift_codegen::{CodegenError, CompiledCode, Context, ir};
use super::cranelift_module::{
    DataDescription, DataId, FuncId, Linkage, Module, ModuleDeclarations, ModuleError, ModuleReloc,
    ModuleRelocTarget, ModuleResult,
};
use super::frame::Declarations;
use super::isa::{rules_for, with_block_info};
use super::machine_code::{MachineCode, Target};
use super::marks::BlockMarks;
use super::pass::{Hints, Outcome, Pass, Task, plain_gap};
use super::release;
use crate::counting::{CounterStore, Probes};
use crate::{Detail, Error, Policy, Report, Rules};
use codealign_core::{Host, Scope, Start};
use std::collections::HashMap;
use std::time::Instant;

/// A module that [`AlignedModule`] can wrap: `JITModule` or `ObjectModule`.
pub trait Backend: Module + Placing {}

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

/// How a backend places code, and what it must keep since it did not compile that code. No other crate can name it.
pub trait Placing: Sized {
    type Tables: Default;
    /// Its name in notes.
    const NAME: &str;
    /// Whether its code runs in this process, and so can count here.
    const RUNS_HERE: bool;

    fn tables(&self) -> Self::Tables {
        Self::Tables::default()
    }

    /// The offset of the next function's gap if it may run, and if it never ran; unless the
    /// backend hides them.
    fn next_offsets(_: &Self::Tables) -> Option<[u64; 2]> {
        None
    }

    /// Fails if it cannot have the counters that `policy` asks for.
    fn prepare_to_count(&self, tables: &mut Self::Tables, policy: &Policy) -> Result<(), Error>;

    /// Finds room for counters that are not in this process.
    fn relocate_probes(
        &mut self,
        _: &mut Self::Tables,
        _: &Probes,
    ) -> ModuleResult<Vec<ModuleReloc>> {
        Ok(Vec::new())
    }

    /// Takes a function whose code the host will not read. It may wait for [`flush`](Self::flush).
    fn submit(
        module: &mut AlignedModule<Self>,
        function: Compiled,
        code: CompiledCode,
    ) -> ModuleResult<()>
    where
        Self: Backend,
    {
        module.align_and_place(function, &code).map(drop)
    }

    /// Places the functions that wait.
    fn flush(_: &mut AlignedModule<Self>)
    where
        Self: Backend,
    {
    }

    /// Returns the function's address or offset, and the size of the gap before it.
    fn place(
        &mut self,
        tables: &mut Self::Tables,
        definition: Definition,
    ) -> ModuleResult<(u64, u32)>;

    /// Whether [`keep`](Self::keep) has work to do for this function.
    fn keeps_metadata(&self, tables: &Self::Tables, machine: &MachineCode) -> bool;

    /// Keeps what the wrapped module would have kept of `code`.
    fn keep(&self, tables: &mut Self::Tables, id: FuncId, code: &CompiledCode) -> ModuleResult<()>;
}

/// What the host has said of one function that it is yet to define.
#[derive(Default)]
struct Wishes {
    rules: Option<Rules>,
    weights: Vec<(ir::Block, u32)>,
    is_unprofiled: bool,
}

/// A function that Cranelift has compiled, less its code.
pub struct Compiled {
    pub(super) id: FuncId,
    pub(super) rules: Option<Rules>,
    is_unprofiled: bool,
    hints: Hints,
    /// In the order of the code's own, and at Cranelift's offsets.
    relocs: Vec<ModuleReloc>,
}

/// Wraps a `JITModule` or an `ObjectModule`, and aligns every function defined through it.
///
/// After `define_function`, `Context::compiled_code` holds the aligned code.
pub struct AlignedModule<M: Backend> {
    pub(crate) inner: M,
    pub(crate) tables: M::Tables,
    /// The wrapped module's ISA with block starts on, once a function has needed that.
    marking_isa: Option<OwnedTargetIsa>,
    pub(super) pass: Pass,
    wishes: HashMap<FuncId, Wishes>,
    pub(crate) report: Report,
    /// The id of each function in the report.
    pub(crate) reported: Vec<FuncId>,
    /// Whether the host reads the context's compiled code.
    updates_context: bool,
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
        cache::verify_layout()?;
        let rules = Self::resolve(&inner, &mut tables, policy)?;
        let mut report = Report::new(&rules);
        let mut counters = CounterStore::default();
        if M::RUNS_HERE {
            report.coverage.set_scope(Scope::Functions);
            counters = CounterStore::in_process();
        }
        Ok(Self {
            marking_isa: None,
            report,
            pass: Pass::with_rules(rules.into(), inner.isa(), counters),
            inner,
            tables,
            wishes: HashMap::new(),
            reported: Vec::new(),
            updates_context: true,
        })
    }

    fn resolve(inner: &M, tables: &mut M::Tables, policy: &Policy) -> Result<Rules, Error> {
        let mut rules = rules_for(policy, inner.isa())?;
        if rules.counts_any() {
            inner.prepare_to_count(tables, policy)?;
        }
        if M::next_offsets(tables).is_none() {
            rules = rules.hosted_by(Host::named(M::NAME))?;
        }
        rules.log_unmet_requests();
        Ok(rules)
    }

    /// Gives function `id`, which is yet to be defined, a policy in place of the module's.
    pub fn set_policy(&mut self, id: FuncId, policy: &Policy) -> Result<(), Error> {
        let rules = Self::resolve(&self.inner, &mut self.tables, policy)?;
        for note in rules.notes() {
            if !self.report.notes.contains(note) {
                self.report.notes.push(note.clone());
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

    fn compile(
        &mut self,
        id: FuncId,
        context: &mut Context,
        control: &mut ControlPlane,
    ) -> ModuleResult<Compiled> {
        let Wishes { rules, weights, is_unprofiled } = self.wishes.remove(&id).unwrap_or_default();
        let mut hints = Hints::default();
        if !self.pass.is_idle(rules.as_ref()) {
            hints.marks = BlockMarks::place(&mut context.func, &weights);
        }
        // Cranelift takes quadratic time to list the edges of a large table, so it is asked only for marks.
        let isa = if hints.marks.is_empty() {
            Ok(self.inner.isa())
        } else {
            marking_isa(&mut self.marking_isa, self.inner.isa())
        };
        let began = Instant::now();
        let compiled =
            isa.map(|isa| context.compile(isa, control).map(drop).map_err(|it| it.inner));
        self.report.codegen_time += began.elapsed();
        hints.marks.remove_from(&mut context.func);
        compiled??;

        let code = context.compiled_code().expect("just compiled");
        if release::constant_references(code).is_some() {
            let problem = "a module has no place for a `separate_constant_pool`: use a `Pass`";
            return Err(CodegenError::Unsupported(problem.into()).into());
        }
        if rules.as_ref().unwrap_or(self.pass.rules()).may_elide_moves() {
            hints.declarations = Some(Declarations::of(&context.func));
        }
        let relocs = code.buffer.relocs().iter();
        let relocs = relocs.map(|it| ModuleReloc::from_mach_reloc(it, &context.func, id)).collect();
        Ok(Compiled { id, rules, is_unprofiled, hints, relocs })
    }

    /// Lays `stock` out, and gives it to the wrapped module. Returns whether it has changed, in which case the pass's
    /// cache entry holds it for a host that reads the context.
    pub(super) fn align_and_place(
        &mut self,
        function: Compiled,
        stock: &CompiledCode,
    ) -> ModuleResult<bool> {
        let Compiled { id, rules, is_unprofiled, hints, mut relocs } = function;
        let name = self.inner.declarations().get_function_decl(id).linkage_name(id);
        let mut task = Task { rules: rules.as_ref(), ..Task::new(&name, hints) };
        (task.start, task.extras.cold_start) = self.starts();
        if is_unprofiled {
            task.extras.identity = None;
        }
        let Outcome { machine, is_changed, gap, probes, is_cold, mut report } =
            self.pass.align(stock, task)?;
        name.as_ref().clone_into(&mut report.name);

        for (reloc, moved) in relocs.iter_mut().zip(&machine.relocations) {
            reloc.offset = moved.offset;
            if let Target::Own(offset) = moved.target {
                reloc.name = ModuleRelocTarget::FunctionOffset(id, offset);
            }
        }
        relocs.sort_by_key(|reloc| reloc.offset);
        if let Some(probes) = &probes {
            relocs.extend(self.inner.relocate_probes(&mut self.tables, probes)?);
        }
        let alignment = machine.alignment.max(report.alignment.bytes()).into();
        let definition = Definition {
            id,
            gap: &gap,
            alignment,
            bytes: &machine.bytes,
            relocs: &relocs,
            is_cold,
        };
        (report.address, report.gap) = self.inner.place(&mut self.tables, definition)?;

        let keeps_metadata = self.inner.keeps_metadata(&self.tables, &machine);
        if is_changed && (keeps_metadata || self.updates_context) {
            self.pass.timed(|pass| pass.entry.write(machine))?;
        }
        if keeps_metadata {
            let changed = is_changed.then(|| self.pass.timed(|pass| pass.entry.read()));
            self.inner.keep(
                &mut self.tables,
                id,
                changed.transpose()?.as_ref().unwrap_or(stock),
            )?;
        }

        // A function's own profile is not the module's, and numbers its records apart.
        if rules.is_some() {
            report.matches = Default::default();
        }
        if self.report.add(report, self.pass.detail()) {
            self.reported.push(id);
        }
        self.pass.add_times_to(&mut self.report);
        Ok(is_changed)
    }

    fn update_context(&mut self, context: &mut Context) -> Result<(), Error> {
        let mut isa = self.inner.isa();
        if isa.flags().enable_incremental_compilation_cache_checks() {
            isa = marking_isa(&mut self.marking_isa, isa)?;
        }
        let began = Instant::now();
        self.pass.entry.install(context, isa)?;
        self.report.pass_time += began.elapsed();
        Ok(())
    }
}

/// It is made on first use, since that takes as long as compiling a small function.
fn marking_isa<'a>(
    made: &'a mut Option<OwnedTargetIsa>,
    own: &dyn TargetIsa,
) -> Result<&'a dyn TargetIsa, Error> {
    let isa = made.take().map_or_else(|| with_block_info(own), Ok)?;
    Ok(&**made.insert(isa))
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
        let function = self.compile(id, context, control)?;
        if !self.updates_context {
            return M::submit(self, function, context.take_compiled_code().expect("just compiled"));
        }
        if self.align_and_place(function, context.compiled_code().expect("just compiled"))? {
            self.update_context(context)?;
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
        M::flush(self);
        let gap = plain_gap(alignment, self.starts().0);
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
