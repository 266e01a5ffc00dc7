//! The host's `Config`, and the engines that compile under it.

use crate::{Arch, Error, OptLevel, Policy, Rules, arch_of};
use codealign_core::Host;
use std::sync::Arc;
use wasmtime::{
    CacheStore, Config, Engine, InstanceAllocationStrategy, ProfilingStrategy, Strategy,
};

const DWARF_NEEDS_ORDER: &str = "Wasmtime's native debug information finds scopes by that order";

#[derive(Clone)]
pub(super) struct HostConfig {
    /// The host's, less what only a running engine needs.
    config: Config,
    engine: Engine,
}

/// Stands in where the host builds Wasmtime without components. Where it has them, `Engine`'s own
/// method is the one called. Turning the feature on here would change what every `.cwasm` asks of
/// its loader.
#[allow(dead_code)]
trait WithoutComponents {
    fn precompile_component(&self, _: &[u8]) -> wasmtime::Result<Vec<u8>> {
        Err(wasmtime::Error::msg("a component needs the `component-model` feature of wasmtime"))
    }
}

impl WithoutComponents for Engine {}

fn precompile(engine: &Engine, wasm: &[u8]) -> Result<Vec<u8>, Error> {
    let compiled = if wasmparser::Parser::is_component(wasm) {
        engine.precompile_component(wasm)
    } else {
        engine.precompile_module(wasm)
    };
    compiled.map_err(Error::Wasmtime)
}

impl HostConfig {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let mut config = config.clone();
        config
            .allocation_strategy(InstanceAllocationStrategy::OnDemand)
            .profiler(ProfilingStrategy::None);
        Ok(Self { engine: Engine::new(&config).map_err(Error::Wasmtime)?, config })
    }

    pub fn is_parallel(&self) -> bool {
        self.engine.get_parallel_compilation() && rayon::current_num_threads() > 1
    }

    pub fn honours_branch_hints(&self) -> bool {
        self.engine.get_wasm_branch_hinting()
    }

    /// Whether the host has set a compiler option that has no getter.
    fn has_set(&self, field: &str) -> bool {
        format!("{:?}", self.config).contains(&format!(" {field}: Some("))
    }

    pub fn has_cache(&self) -> bool {
        self.has_set("cache_store")
    }

    /// The instruction set, if Cranelift generates it and the pass knows it.
    pub fn arch(&self) -> Result<Arch, Error> {
        let target = self.engine.get_target().unwrap_or_default();
        match self.engine.get_strategy() {
            Some(Strategy::Winch) => Err(Error::Unsupported("Winch".into())),
            _ if self.engine.is_pulley() => Err(Error::Unsupported("Pulley".into())),
            _ => arch_of(&target.parse().map_err(|_| Error::Unsupported(target))?),
        }
    }

    pub fn rules(&self, policy: &Policy, arch: Arch) -> Result<Rules, Error> {
        let level = match self.engine.get_cranelift_opt_level() {
            Some(wasmtime::OptLevel::None) => OptLevel::None,
            Some(wasmtime::OptLevel::SpeedAndSize) => OptLevel::Size,
            _ => OptLevel::Speed,
        };
        let keeps_order = self.engine.get_debug_info().then_some(DWARF_NEEDS_ORDER);
        Ok(policy.resolve(arch, level)?.hosted_by(Host { keeps_order, ..Host::WASMTIME })?)
    }

    /// Fails unless its code can run in this process.
    pub fn ensure_runs_here(&self) -> Result<(), Error> {
        let target = self.engine.get_target().and_then(|target| target.parse().ok());
        target.map_or(Ok(()), |triple| crate::isa::ensure_runs_here(&triple))
    }

    pub fn compile_stock(&self, wasm: &[u8]) -> Result<Vec<u8>, Error> {
        precompile(&self.engine, wasm)
    }

    /// Compiles `wasm` with `store` as its cache.
    pub fn compile(
        &self,
        wasm: &[u8],
        store: Arc<dyn CacheStore>,
        run: Run,
    ) -> Result<Vec<u8>, Error> {
        let _run = tracing::debug_span!("wasmtime", ?run).entered();
        let mut config = self.config.clone();
        // SAFETY: the first flag only records block starts, and the second only stops the
        // cache from comparing our code with Cranelift's. Neither changes what is generated.
        unsafe {
            config.cranelift_flag_set("machine_code_cfg_info", "true");
            config.cranelift_flag_set("enable_incremental_compilation_cache_checks", "false");
        }
        config.parallel_compilation(run == Run::Record && self.is_parallel());
        config.enable_incremental_compilation(store).map_err(Error::Wasmtime)?;
        if run != Run::Replay {
            config.debug_symbols(true).generate_address_map(true);
        }
        // A function from the cache is not optimised, so its CLIF must not replace the host's copy.
        let scratch =
            (run != Run::Record && self.has_set("clif_dir")).then(tempfile::tempdir).transpose();
        let scratch = scratch.map_err(|_| {
            Error::Config("`emit_clif` needs a temporary folder, and none can be made")
        })?;
        if let Some(folder) = &scratch {
            config.emit_clif(folder.path());
        }
        precompile(&Engine::new(&config).map_err(Error::Wasmtime)?, wasm)
    }
}

/// The times that Wasmtime goes through a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Run {
    /// It generates code, on all cores.
    Record,
    /// It takes that code by key on one thread, which shows the order of its look-ups.
    LearnOrder,
    /// It takes the aligned code in that order.
    Replay,
}
