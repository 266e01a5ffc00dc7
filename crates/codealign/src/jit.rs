//! [`AlignedModule`] over a `JITModule`.

use crate::module::sealed::{Definition, Placing};
use crate::{AlignedModule, Backend, Counters, Error, Policy};
use cranelift_codegen::CompiledCode;
use cranelift_jit::JITModule;
use cranelift_module::{DataId, FuncId, Module, ModuleResult};

/// The exception table of each function, by its start address, with its end address.
#[derive(Default)]
pub struct JitTables(
    #[cfg(feature = "wasmtime-unwinder")] std::collections::BTreeMap<usize, (usize, Vec<u8>)>,
);

impl Backend for JITModule {}

impl Placing for JITModule {
    type Tables = JitTables;
    const NAME: &str = "the JIT";
    const RUNS_HERE: bool = true;

    fn tables(&self) -> JitTables {
        JitTables::default()
    }

    fn prepare_to_count(&self, _: &mut JitTables, _: &Policy) -> Result<(), Error> {
        crate::isa::ensure_runs_here(self.isa().triple())
    }

    fn place(
        &mut self,
        _: &mut JitTables,
        Definition { id, alignment, bytes, relocs, .. }: Definition,
    ) -> ModuleResult<(u64, u32)> {
        self.define_function_bytes(id, alignment, bytes, relocs)?;
        // What lies between functions belongs to the JIT's allocator, and is not counted.
        Ok((self.get_address(&id.into()).addr() as u64, 0))
    }

    #[cfg(not(feature = "wasmtime-unwinder"))]
    fn keep(&self, _: &mut JitTables, _: FuncId, _: u64, _: &CompiledCode) -> ModuleResult<()> {
        Ok(())
    }

    #[cfg(feature = "wasmtime-unwinder")]
    fn keep(
        &self,
        tables: &mut JitTables,
        _: FuncId,
        address: u64,
        code: &CompiledCode,
    ) -> ModuleResult<()> {
        let mut table = wasmtime_unwinder::ExceptionTableBuilder::default();
        let invalid = |error| {
            cranelift_codegen::CodegenError::Unsupported(format!("exception table: {error}"))
        };
        table.add_func(0, code.buffer.call_sites()).map_err(invalid)?;
        let start = address as usize;
        tables.0.insert(start, (start + code.code_buffer().len(), table.to_vec()));
        Ok(())
    }
}

impl AlignedModule<JITModule> {
    /// The counters of the functions that were defined under a counting policy.
    pub fn counters(&self) -> Counters {
        self.pass.counters()
    }

    /// As `JITModule::finalize_definitions`.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        self.place_waiting();
        match self.late_error.take() {
            Some(error) => Err(error),
            None => self.inner.finalize_definitions(),
        }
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
    ) -> Option<(usize, wasmtime_unwinder::ExceptionTable<'_>)> {
        let (&start, (_, table)) =
            self.tables.0.range(..=pc).next_back().filter(|(_, (end, _))| pc < *end)?;
        Some((start, wasmtime_unwinder::ExceptionTable::parse(table).ok()?))
    }
}
