//! Aligned code from an unmodified Wasmtime.
//!
//! Wasmtime's one seam is Cranelift's incremental cache, and code can enter through it only
//! on a hit. So a module is compiled twice: once to record each function, and once more,
//! without code generation, to take the aligned functions from the cache.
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

mod locate;
mod store;

use crate::pass::{Outcome, first_report};
use crate::{
    Boundary, Detail, Error, FunctionReport, OptLevel, Pass, Policy, Report, Rules, Scatter,
    arch_of,
};
use codealign_core::{Host, Start};
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use store::{Blob, Key, Lookup, Store};
use wasmtime::{Config, Engine};

const WASMTIME: Host = Host { name: "Wasmtime", floor: Boundary::covering(32) };

/// A compiled module.
#[derive(Debug)]
pub struct Precompiled {
    /// An ordinary `.cwasm`, for `Module::deserialize`.
    pub bytes: Vec<u8>,
    /// What the pass did.
    pub report: Report,
}

/// Like `Engine::precompile_module` under `config`, with the code aligned by `policy`.
///
/// The config's optimisation level applies if the policy has no `-O` flag. The report lists
/// only skipped functions; [`Recording`] gives a full one.
pub fn precompile(config: &Config, wasm: &[u8], policy: &Policy) -> Result<Precompiled, Error> {
    let engine = Engine::new(config).map_err(Error::Wasmtime)?;
    let rules = rules_for(&engine, policy)?;
    if rules.changes_nothing() {
        let bytes = engine.precompile_module(wasm).map_err(Error::Wasmtime)?;
        return Ok(Precompiled { bytes, report: first_report(&rules) });
    }
    Recording::new(config, wasm)?.finish(policy, Detail::Sizes)
}

/// A module's functions as Cranelift compiled them. One recording serves any number of
/// policies, each at a fraction of the cost of a compilation. A clone shares the functions.
#[derive(Clone)]
pub struct Recording<'a> {
    engine: Engine,
    config: Config,
    wasm: &'a [u8],
    blobs: Vec<Blob>,
    by_key: Arc<HashMap<Key, usize>>,
    /// The blob for each look-up of a compilation on one thread, once that is known.
    order: Option<Arc<[usize]>>,
    codegen_time: Duration,
    scatter: Scatter,
}

impl<'a> Recording<'a> {
    /// Compiles `wasm` under `config`, and keeps each function.
    pub fn new(config: &Config, wasm: &'a [u8]) -> Result<Self, Error> {
        let mut config = config.clone();
        // SAFETY: the first flag only records block starts, and the second only stops the
        // cache from comparing our code with Cranelift's. Neither changes what is generated.
        unsafe {
            config.cranelift_flag_set("machine_code_cfg_info", "true");
            config.cranelift_flag_set("enable_incremental_compilation_cache_checks", "false");
        }
        let engine = Engine::new(&config).map_err(Error::Wasmtime)?;
        if engine.get_strategy() == Some(wasmtime::Strategy::Winch) {
            return Err(Error::Unsupported("Winch".into()));
        }
        let is_parallel = engine.get_parallel_compilation() && rayon::current_num_threads() > 1;
        let mut recording = Self {
            engine,
            config,
            wasm,
            blobs: Vec::new(),
            by_key: Arc::default(),
            order: None,
            codegen_time: Duration::ZERO,
            scatter: Scatter::None,
        };
        recording.compile(Lookup::Never, Vec::new(), is_parallel)?;
        Ok(recording)
    }

    /// For benchmarks: disturbs the position of each function in the modules made from now on.
    pub fn set_scatter(&mut self, scatter: Scatter) {
        self.scatter = scatter;
    }

    /// The module, aligned by `policy`.
    pub fn precompile(&mut self, policy: &Policy, detail: Detail) -> Result<Precompiled, Error> {
        self.replay(rules_for(&self.engine, policy)?, detail, true)
    }

    /// Like [`precompile`](Self::precompile), freeing each recorded function once aligned.
    pub fn finish(mut self, policy: &Policy, detail: Detail) -> Result<Precompiled, Error> {
        self.replay(rules_for(&self.engine, policy)?, detail, false)
    }

    fn replay(
        &mut self,
        rules: Rules,
        detail: Detail,
        keeps_blobs: bool,
    ) -> Result<Precompiled, Error> {
        let mut report = first_report(&rules);
        let mut aligned = Aligned {
            rules,
            detail,
            scatter: self.scatter,
            keeps_blobs,
            blobs: Vec::new(),
            reports: Vec::new(),
        };
        // A parallel recording shows no order, and its keys may not come again, since
        // Cranelift hashes leftovers of a context's last function. A run on one thread finds
        // the order and compiles what it misses; if it misses nothing, it is the result.
        let bytes = loop {
            aligned.catch_up(
                &mut self.blobs,
                self.engine.get_parallel_compilation(),
                &mut report,
            )?;
            let lookup = self.order.clone().map_or(Lookup::ByKey, Lookup::InOrder);
            if let Some(bytes) = self.compile(lookup, aligned.blobs.clone(), false)? {
                break bytes;
            }
        };
        report.codegen_time = self.codegen_time;

        let order = self.order.as_deref().expect("a run on one thread has found the order");
        let place = || locate::place_reports(&bytes, order, &aligned.blobs, &aligned.reports);
        if detail > Detail::Sizes {
            report.functions = place()?;
        } else if aligned.reports.iter().any(|function| function.skipped.is_some()) {
            // A module without symbols gives its functions no names, but is no less good.
            report.functions = place().unwrap_or_else(|_| aligned.reports.clone());
            report.functions.retain(|function| function.skipped.is_some());
        }
        let judge = Pass::with_rules(aligned.rules);
        report.functions.iter().try_for_each(|function| judge.judge(function))?;
        Ok(Precompiled { bytes, report })
    }

    /// Runs Wasmtime once. Returns its output if every function came from `served`.
    fn compile(
        &mut self,
        lookup: Lookup,
        served: Vec<Blob>,
        is_parallel: bool,
    ) -> Result<Option<Vec<u8>>, Error> {
        let _run = tracing::debug_span!("wasmtime", run = lookup.name()).entered();
        let store = Arc::new(Store::new(lookup, served, self.by_key.clone()));
        let mut config = self.config.clone();
        config
            .parallel_compilation(is_parallel)
            .enable_incremental_compilation(store.clone())
            .map_err(Error::Wasmtime)?;
        let bytes = Engine::new(&config)
            .and_then(|engine| engine.precompile_module(self.wasm))
            .map_err(Error::Wasmtime)?;

        let log = store.finish()?;
        tracing::debug!(lookups = log.order.len(), compiled = log.compiled.len(), "finished");
        if self.blobs.is_empty() {
            self.codegen_time = log.codegen_time;
        }
        if !is_parallel {
            self.order = Some(log.order.into());
        }
        let is_complete = log.compiled.is_empty();
        drop((store, config));
        for (key, blob) in log.compiled {
            Arc::make_mut(&mut self.by_key).insert(key, self.blobs.len());
            self.blobs.push(blob);
        }
        Ok(is_complete.then_some(bytes))
    }
}

/// The recorded functions under one policy, by the same indices.
struct Aligned {
    rules: Rules,
    detail: Detail,
    scatter: Scatter,
    keeps_blobs: bool,
    blobs: Vec<Blob>,
    reports: Vec<FunctionReport>,
}

impl Aligned {
    /// Aligns the recorded functions that are not aligned yet.
    fn catch_up(
        &mut self,
        recorded: &mut [Blob],
        is_parallel: bool,
        report: &mut Report,
    ) -> Result<(), Error> {
        let first = self.blobs.len();
        let new_pass = || {
            let mut pass = Pass::with_rules(self.rules.clone());
            pass.set_detail(self.detail);
            pass.set_scatter(self.scatter);
            pass
        };
        let align = |pass: &mut Pass, (index, recorded): (usize, &mut Blob)| {
            let source = if self.keeps_blobs { recorded.clone() } else { std::mem::take(recorded) };
            let name = format!("#{}", first + index);
            let Outcome { blob, report, .. } = pass.align_blob(&name, &source, Start::Hidden)?;
            let mut times = Report::default();
            pass.add_times_to(&mut times);
            Ok((
                blob.map_or(source, Arc::new),
                FunctionReport { name, ..report },
                times.pass_time,
                times.check_time,
            ))
        };
        let results: Result<Vec<_>, Error> = if is_parallel {
            recorded[first..].par_iter_mut().enumerate().map_init(new_pass, align).collect()
        } else {
            let mut pass = new_pass();
            recorded[first..].iter_mut().enumerate().map(|item| align(&mut pass, item)).collect()
        };
        for (blob, function, pass_time, check_time) in results? {
            self.blobs.push(blob);
            self.reports.push(function);
            report.pass_time += pass_time;
            report.check_time += check_time;
        }
        Ok(())
    }
}

fn rules_for(engine: &Engine, policy: &Policy) -> Result<Rules, Error> {
    let target = engine.get_target().unwrap_or_default();
    let arch = arch_of(&target.parse().map_err(|_| Error::Unsupported(target))?)?;
    let level = match engine.get_cranelift_opt_level() {
        Some(wasmtime::OptLevel::None) => OptLevel::None,
        Some(wasmtime::OptLevel::SpeedAndSize) => OptLevel::Size,
        _ => OptLevel::Speed,
    };
    Ok(policy.resolve(arch, level)?.hosted_by(WASMTIME)?)
}
