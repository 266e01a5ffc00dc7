//! Compiles Wasm with the Wasmtime that this crate links, and lays the result out.
//!
//! Wasmtime compiles once, as it would without us, and [`codealign_cwasm`] rewrites what it wrote. A host on
//! another release of Wasmtime calls that crate itself.
//!
//! ```
//! use wasmtime::{Config, Engine, Module};
//!
//! let (config, wasm) = (Config::new(), b"\0asm\x01\0\0\0");
//! let compiled = codealign::wasmtime::precompile(&config, wasm, &"-malign-loops=6".parse()?)?;
//! // SAFETY: the bytes come straight from Wasmtime's own compiler.
//! let module = unsafe { Module::deserialize(&Engine::new(&config)?, &compiled.bytes)? };
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod counting;
mod host;

use crate::{Counters, Detail, Error, Policy, Report, Rules, Spacing};
pub use codealign_cwasm::Rewritten as Precompiled;
use codealign_cwasm::{Cwasm, Options, ReleaseOptions};
pub use counting::CountingCode;
use host::HostConfig;
use std::sync::Arc;
use std::time::{Duration, Instant};
use wasmtime::{CacheStore, Config};

/// Like `Engine::precompile_module` or `precompile_component` under `config`, with the code laid
/// out by `policy`.
///
/// The config's optimisation level applies if the policy has no `-O` flag. The report lists
/// only skipped functions; [`Recording`] gives a full one.
pub fn precompile(config: &Config, wasm: &[u8], policy: &Policy) -> Result<Precompiled, Error> {
    let host = HostConfig::new(config)?;
    // A policy that changes nothing suits a compiler or a target that the pass does not know.
    let rules = host.rules(policy, host.arch().unwrap_or_default())?;
    if rules.changes_nothing() {
        let bytes = host.compile(wasm)?;
        rules.log_unmet_requests();
        return Ok(Precompiled { bytes, report: Report::new(&rules), rules: rules.into() });
    }
    Recording::of(&host, wasm)?.finish(policy, Detail::Sizes)
}

/// What `policy` comes to under `config`.
pub fn rules(config: &Config, policy: &Policy) -> Result<Rules, Error> {
    let host = HostConfig::new(config)?;
    host.rules(policy, host.arch()?)
}

/// Like [`precompile`] with counters, which give a [`Profile`](crate::Profile) at any time.
pub fn precompile_counting(
    config: &Config,
    wasm: &[u8],
    policy: &Policy,
) -> Result<(CountingCode, Counters), Error> {
    Recording::new(config, wasm)?.precompile_counting(policy, Detail::Sizes)
}

/// A module as Wasmtime compiled it. One recording serves any number of policies, each at a fraction of the
/// cost of a compilation. A clone shares the code.
#[derive(Clone)]
pub struct Recording<'a> {
    wasm: &'a [u8],
    /// With an address map and symbols, whether or not the host asked for them.
    stock: Arc<Vec<u8>>,
    options: Options,
    compile_time: Duration,
}

impl<'a> Recording<'a> {
    /// Compiles `wasm` under `config`.
    pub fn new(config: &Config, wasm: &'a [u8]) -> Result<Self, Error> {
        Self::of(&HostConfig::new(config)?, wasm)
    }

    /// The same with `cache` as the config's incremental cache.
    pub fn with_cache(
        config: &Config,
        wasm: &'a [u8],
        cache: Arc<dyn CacheStore>,
    ) -> Result<Self, Error> {
        Self::new(
            config.clone().enable_incremental_compilation(cache).map_err(Error::Wasmtime)?,
            wasm,
        )
    }

    fn of(host: &HostConfig, wasm: &'a [u8]) -> Result<Self, Error> {
        host.arch()?;
        let began = Instant::now();
        let (stock, options) = host.compile_for_rewriting(wasm)?;
        Ok(Self { wasm, stock: stock.into(), options, compile_time: began.elapsed() })
    }

    /// Adds bytes to each function in the modules made from now on.
    #[doc(hidden)]
    pub fn set_spacing(&mut self, spacing: Option<Arc<dyn Spacing>>) {
        self.options.spacing = spacing;
    }

    /// The module, laid out by `policy`.
    pub fn precompile(&mut self, policy: &Policy, detail: Detail) -> Result<Precompiled, Error> {
        self.options.detail = detail;
        let mut compiled = self.read()?.rewrite(policy, &self.options)?;
        self.complete(&mut compiled.report);
        Ok(compiled)
    }

    /// Like [`precompile`](Self::precompile), for the last use of a recording.
    pub fn finish(mut self, policy: &Policy, detail: Detail) -> Result<Precompiled, Error> {
        self.precompile(policy, detail)
    }

    /// As [`precompile_counting`]. If `policy` has no `-fprofile-generate`, every function counts.
    pub fn precompile_counting(
        &self,
        policy: &Policy,
        detail: Detail,
    ) -> Result<(CountingCode, Counters), Error> {
        let mut options = self.options.clone();
        options.detail = detail;
        let mut counting = self.read()?.rewrite_counting(policy, &options)?;
        self.complete(&mut counting.report);
        let bytes = counting.bytes_for_this_process().to_vec();
        Ok((CountingCode { bytes, report: counting.report }, counting.counters))
    }

    fn read(&self) -> Result<Cwasm<'_>, Error> {
        // The host may write a version string of its own.
        let release = ReleaseOptions { release: Some(host::RELEASE), allows_newer: false };
        Ok(Cwasm::read(&self.stock, release)?.with_its_own_wasm(self.wasm))
    }

    fn complete(&self, report: &mut Report) {
        report.codegen_time = self.compile_time;
        report.warnings().for_each(|warning| tracing::warn!("{warning}"));
    }
}
