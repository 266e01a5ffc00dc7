//! [`AlignedModule`] over a `JITModule`.

use super::cranelift_codegen::CompiledCode;
use super::cranelift_codegen::entity::EntitySet;
use super::cranelift_jit::JITModule;
use super::cranelift_module::{
    DataId, FuncId, Module, ModuleError, ModuleRelocTarget, ModuleResult,
};
use super::machine_code::MachineCode;
use super::module::{AlignedModule, Backend, Compiled, Definition, Placing};
use crate::counting::ensure_counts_here;
use crate::{Error, Policy};
use std::collections::BTreeMap;

/// Functions are aligned once they add up to this much. If Cranelift and the pass take turns on each
/// small function, each finds its own code gone from the processor's caches and predictors.
const BATCH_BYTES: usize = 64 << 10;
/// Cranelift's record of even the smallest function takes several kilobytes.
const BATCH_FUNCTIONS: usize = 512;

/// What the wrapper keeps for a JIT.
#[derive(Default)]
pub struct JitTables {
    /// The functions that are yet to be aligned, and the size of their code.
    batch: Vec<(Compiled, CompiledCode)>,
    batch_bytes: usize,
    /// The first failure of a function in a batch, which `finalize_definitions` returns.
    late_error: Option<ModuleError>,
    /// The functions that are placed or in the batch.
    defined: EntitySet<FuncId>,
    /// How many of the report's functions have been finalized.
    finalized: usize,
    /// The exception tables of functions that are yet to be finalized, and of the others by their addresses.
    new_handlers: Vec<(FuncId, Handlers)>,
    handlers: BTreeMap<usize, Handlers>,
}

#[cfg_attr(not(feature = "wasmtime-unwinder"), expect(dead_code))]
struct Handlers {
    function_size: usize,
    table: Vec<u8>,
}

/// Stands in up to Cranelift 0.133, where `JITModule`'s own method is private. An address is then known only once its
/// function is finalized.
#[allow(dead_code)]
trait WithoutEarlyAddresses {
    fn get_address(&self, _: &ModuleRelocTarget) -> *const u8 {
        std::ptr::null()
    }
}

impl WithoutEarlyAddresses for JITModule {}

impl Backend for JITModule {}

impl Placing for JITModule {
    type Tables = JitTables;
    const NAME: &str = "the JIT";
    const RUNS_HERE: bool = true;

    fn prepare_to_count(&self, _: &mut JitTables, _: &Policy) -> Result<(), Error> {
        ensure_counts_here(self.isa().triple())
    }

    fn submit(
        module: &mut AlignedModule<Self>,
        function: Compiled,
        code: CompiledCode,
    ) -> ModuleResult<()> {
        // What the JIT would refuse does not wait, so that the host gets that error from this call.
        let is_definable =
            module.declarations().get_function_decl(function.id).linkage.is_definable();
        let is_new = module.tables.defined.insert(function.id);
        let is_strict = function.rules.as_ref().unwrap_or(module.rules()).is_strict();
        if !is_definable || !is_new || is_strict || module.pass.is_idle(function.rules.as_ref()) {
            Self::flush(module);
            return module.align_and_place(function, &code).map(drop);
        }
        module.tables.batch_bytes += code.code_buffer().len();
        module.tables.batch.push((function, code));
        if module.tables.batch_bytes >= BATCH_BYTES || module.tables.batch.len() >= BATCH_FUNCTIONS
        {
            Self::flush(module);
        }
        Ok(())
    }

    /// One that fails does not keep the others out.
    fn flush(module: &mut AlignedModule<Self>) {
        let mut batch = std::mem::take(&mut module.tables.batch);
        for (function, code) in batch.drain(..) {
            if let Err(error) = module.align_and_place(function, &code) {
                module.tables.late_error.get_or_insert(error);
            }
        }
        module.tables.batch = batch;
        module.tables.batch_bytes = 0;
    }

    fn place(
        &mut self,
        tables: &mut JitTables,
        Definition { id, alignment, bytes, relocs, .. }: Definition,
    ) -> ModuleResult<(u64, u32)> {
        self.define_function_bytes(id, alignment, bytes, relocs)?;
        tables.defined.insert(id);
        // What lies between functions belongs to the JIT's allocator, and is not counted.
        Ok(((*self).get_address(&id.into()).addr() as u64, 0))
    }

    fn keeps_metadata(&self, _: &JitTables, machine: &MachineCode) -> bool {
        cfg!(feature = "wasmtime-unwinder") && !machine.handlers.is_empty()
    }

    #[cfg_attr(not(feature = "wasmtime-unwinder"), expect(unused_variables))]
    fn keep(&self, tables: &mut JitTables, id: FuncId, code: &CompiledCode) -> ModuleResult<()> {
        #[cfg(feature = "wasmtime-unwinder")]
        {
            let mut table = super::wasmtime_unwinder::ExceptionTableBuilder::default();
            table.add_func(0, code.buffer.call_sites()).map_err(|error| {
                super::cranelift_codegen::CodegenError::Unsupported(format!(
                    "exception table: {error}"
                ))
            })?;
            let function_size = code.code_buffer().len();
            tables.new_handlers.push((id, Handlers { function_size, table: table.to_vec() }));
        }
        Ok(())
    }
}

impl AlignedModule<JITModule> {
    /// The counters of the functions that were defined under a counting policy.
    #[cfg(feature = "counters")]
    pub fn counters(&self) -> crate::Counters {
        self.pass.counters()
    }

    /// As `JITModule::finalize_definitions`.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        JITModule::flush(self);
        if let Some(error) = self.tables.late_error.take() {
            return Err(error);
        }
        self.inner.finalize_definitions()?;
        let address_of = |id| self.inner.get_finalized_function(id).addr();
        for index in self.tables.finalized..self.reported.len() {
            self.report.functions[index].address = address_of(self.reported[index]) as u64;
        }
        self.tables.finalized = self.reported.len();
        for (id, handlers) in self.tables.new_handlers.drain(..) {
            self.tables.handlers.insert(address_of(id), handlers);
        }
        Ok(())
    }

    /// As `JITModule::get_finalized_function`.
    pub fn get_finalized_function(&self, id: FuncId) -> *const u8 {
        self.inner.get_finalized_function(id)
    }

    /// As `JITModule::get_finalized_data`.
    pub fn get_finalized_data(&self, id: DataId) -> (*const u8, usize) {
        self.inner.get_finalized_data(id)
    }

    /// As `JITModule::free_memory`.
    ///
    /// # Safety
    ///
    /// No code or data of this module may be in use, now or later.
    pub unsafe fn free_memory(self) {
        // SAFETY: the caller makes the promise that the wrapped module asks for.
        unsafe {
            #[cfg(feature = "counters")]
            self.counters().release();
            self.inner.free_memory()
        }
    }

    /// As `JITModule::lookup_wasmtime_exception_data`. Call this one: the wrapped module has
    /// no tables for code that it did not compile.
    #[cfg(feature = "wasmtime-unwinder")]
    pub fn lookup_wasmtime_exception_data(
        &self,
        pc: usize,
    ) -> Option<(usize, super::wasmtime_unwinder::ExceptionTable<'_>)> {
        let (&start, handlers) = self.tables.handlers.range(..=pc).next_back()?;
        if pc - start >= handlers.function_size {
            return None;
        }
        Some((start, super::wasmtime_unwinder::ExceptionTable::parse(&handlers.table).ok()?))
    }
}
