//! The host's `Config`, and the engines that compile under it.

use crate::{Arch, Error, OptLevel, Policy, Rules, arch_of};
use codealign_cwasm::{Debugging, Options};
use wasmtime::{Config, Engine, InstanceAllocationStrategy, ProfilingStrategy, Strategy};

/// The release of Wasmtime that this crate links.
pub(super) const RELEASE: u32 = 48;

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
        let debugging = Debugging {
            is_native: self.engine.get_debug_info(),
            is_guest: self.engine.get_guest_debug(),
        };
        Ok(policy.resolve(arch, level)?.hosted_by(debugging.host())?)
    }

    pub fn compile(&self, wasm: &[u8]) -> Result<Vec<u8>, Error> {
        precompile(&self.engine, wasm)
    }

    /// Compiles with the address map and the symbols, which profiles and reports need. The options leave out
    /// again what the host did not ask for.
    pub fn compile_for_rewriting(&self, wasm: &[u8]) -> Result<(Vec<u8>, Options), Error> {
        let mut options = Options::default();
        options.is_parallel = self.engine.get_parallel_compilation();
        options.omits_address_map = !self.engine.get_generate_address_map();
        // Native debug information refers to whatever symbols there are.
        options.omits_symbols = !self.engine.get_debug_symbols() && !self.engine.get_debug_info();
        if !options.omits_address_map && !options.omits_symbols {
            return Ok((self.compile(wasm)?, options));
        }
        let mut config = self.config.clone();
        config.generate_address_map(true);
        if options.omits_symbols {
            config.debug_symbols(true);
        }
        Ok((precompile(&Engine::new(&config).map_err(Error::Wasmtime)?, wasm)?, options))
    }
}
