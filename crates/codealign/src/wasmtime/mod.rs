//! Aligned code from an unmodified Wasmtime, for modules and components.
//!
//! Wasmtime's one way in is Cranelift's incremental cache, and code can enter through it only
//! on a hit. So a module is compiled to record each function, and then translated again, without
//! code generation, to take the aligned functions from the cache.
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

mod align;
mod bodies;
mod code;
mod counting;
mod guess;
mod host;
mod locate;
mod store;

use crate::pass::{first_report, judge};
use crate::{
    Arch, Counters, Detail, Error, FunctionReport, Policy, Report, Rules, Spacing, mirror,
};
use align::Job;
use bodies::Bodies;
pub use counting::CountingCode;
use host::{HostConfig, Run};
use locate::Symbol;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use store::{Blob, Identities, Log, Recorder, Replayer};
use wasmtime::{CacheStore, Config};

/// A compiled module or component.
#[derive(Debug)]
pub struct Precompiled {
    /// An ordinary `.cwasm`, for `Module::deserialize` or `Component::deserialize`.
    pub bytes: Vec<u8>,
    /// What the pass did.
    pub report: Report,
    /// The policy as it applied under the host's `Config`.
    pub rules: Arc<Rules>,
}

const NOT_PORTABLE: Error = Error::CannotCount(
    "puts this process's addresses in Wasm code, so no other could load it: count with `codealign run`, or in a host with `precompile_counting`",
);

/// Like `Engine::precompile_module` or `precompile_component` under `config`, with the code laid
/// out by `policy`.
///
/// The config's optimisation level applies if the policy has no `-O` flag. The report lists
/// only skipped functions; [`Recording`] gives a full one.
pub fn precompile(config: &Config, wasm: &[u8], policy: &Policy) -> Result<Precompiled, Error> {
    let host = HostConfig::new(config)?;
    // A policy that changes nothing suits a compiler or a target that the pass does not know.
    let rules = host.rules(policy, host.arch().unwrap_or_default())?;
    // Only a recording shows which functions a glob or a profile matches.
    if rules.changes_nothing() && !rules.is_aimed() {
        let (bytes, report) = (host.compile_stock(wasm)?, first_report(&rules));
        return Ok(Precompiled { bytes, report, rules: rules.into() });
    } else if rules.counts_any() {
        return Err(NOT_PORTABLE);
    }
    Recording::of(host, wasm, None)?.replay(rules, Detail::Sizes, None)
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

/// A module's functions as Cranelift compiled them. One recording serves any number of
/// policies, each at a fraction of the cost of a compilation. A clone shares the functions.
#[derive(Clone)]
pub struct Recording<'a> {
    host: HostConfig,
    arch: Arch,
    wasm: &'a [u8],
    bodies: Arc<Bodies<'a>>,
    /// In the order that Wasmtime asks for them on one thread.
    blobs: Vec<Blob>,
    identities: Arc<Identities>,
    /// In address order.
    symbols: Arc<[Symbol]>,
    /// Of the stock text. The cache has source locations only as distances from one that it leaves out.
    address_map: Arc<[u8]>,
    /// By look-up; empty with no fuel.
    refuelling_calls: Arc<[Vec<u32>]>,
    codegen_time: Duration,
    spacing: Option<Arc<dyn Spacing>>,
    /// If the order is a guess: the place for a recording that has learnt it, should the guess fail.
    learnt: Option<Arc<OnceLock<Self>>>,
    /// What the output must show of that guess. See [`guess::Guess::bases`].
    bases: Arc<HashMap<usize, Option<u32>>>,
}

impl<'a> Recording<'a> {
    /// Compiles `wasm` under `config`, and keeps each function.
    pub fn new(config: &Config, wasm: &'a [u8]) -> Result<Self, Error> {
        Self::of(HostConfig::new(config)?, wasm, None)
    }

    /// The same for a host with an incremental cache, which a `Config` does not give back.
    /// Functions that `cache` has are not compiled, and the others are put there as Cranelift made them.
    pub fn with_cache(
        config: &Config,
        wasm: &'a [u8],
        cache: Arc<dyn CacheStore>,
    ) -> Result<Self, Error> {
        Self::of(HostConfig::new(config)?, wasm, Some(cache))
    }

    fn of(
        host: HostConfig,
        wasm: &'a [u8],
        cache: Option<Arc<dyn CacheStore>>,
    ) -> Result<Self, Error> {
        mirror::verify_layout()?;
        if cache.is_none() && host.has_cache() {
            return Err(Error::Config(
                "the cache of `enable_incremental_compilation` cannot be read from a `Config`: give it to `Recording::with_cache`",
            ));
        }
        Self::record(host, wasm, cache, None)
    }

    /// With the functions of an `earlier` recording, it only learns their order.
    fn record(
        host: HostConfig,
        wasm: &'a [u8],
        cache: Option<Arc<dyn CacheStore>>,
        earlier: Option<&Identities>,
    ) -> Result<Self, Error> {
        let arch = host.arch()?;
        let record = |known, run| {
            let recorder = Recorder::new(known, cache.clone());
            Ok::<_, Error>((host.compile(wasm, recorder.clone(), run)?, recorder.finish()?))
        };
        let blobs_of =
            |log: &Log| Vec::from_iter(log.functions.iter().map(|(_, blob)| blob.clone()));
        let (mut stock, mut log) = match earlier {
            Some(earlier) => record(earlier.recorded(), Run::LearnOrder)?,
            None => record(Vec::new(), Run::Record)?,
        };
        let is_in_order = earlier.is_some() || !host.is_parallel();
        let codegen_time = log.codegen_time;
        let guess = (!is_in_order).then(|| guess::guess(arch, &stock, &blobs_of(&log))).flatten();
        if !is_in_order && guess.is_none() {
            drop(stock);
            (stock, log) = record(log.functions, Run::LearnOrder)?;
        }
        let learnt = guess.as_ref().map(|_| Arc::default());
        let (symbols, lookups, bases) = match guess {
            Some(guess) => (guess.symbols, guess.lookups, guess.bases),
            None => (
                locate::symbols(&stock, &blobs_of(&log))?,
                blobs_of(&log).into_iter().map(|blob| (blob, true)).collect(),
                HashMap::new(),
            ),
        };
        let blobs: Vec<_> = lookups.iter().map(|(blob, _)| blob.clone()).collect();
        let refuelling_calls = locate::refuelling_calls(arch, &stock, &symbols, &blobs);
        Ok(Self {
            host,
            arch,
            wasm,
            bodies: Bodies::read(wasm).into(),
            blobs,
            refuelling_calls: refuelling_calls.unwrap_or_default().into(),
            identities: Identities::new(log.functions, lookups).into(),
            symbols: symbols.into(),
            address_map: locate::address_map(&stock).unwrap_or_default().into(),
            codegen_time,
            spacing: None,
            learnt,
            bases: bases.into(),
        })
    }

    /// Adds bytes to each function in the modules made from now on.
    pub fn set_spacing(&mut self, spacing: Option<Arc<dyn Spacing>>) {
        self.spacing = spacing;
    }

    /// The module, laid out by `policy`.
    pub fn precompile(&mut self, policy: &Policy, detail: Detail) -> Result<Precompiled, Error> {
        self.clone().finish(policy, detail)
    }

    /// Like [`precompile`](Self::precompile), for the last use of a recording.
    pub fn finish(self, policy: &Policy, detail: Detail) -> Result<Precompiled, Error> {
        let rules = self.host.rules(policy, self.arch)?;
        if rules.counts_any() { Err(NOT_PORTABLE) } else { self.replay(rules, detail, None) }
    }

    /// As [`precompile_counting`]. If `policy` has no `-fprofile-generate`, every function counts.
    pub fn precompile_counting(
        &self,
        policy: &Policy,
        detail: Detail,
    ) -> Result<(CountingCode, Counters), Error> {
        let mut rules = self.host.rules(policy, self.arch)?;
        if !rules.counts_any() {
            rules = self.host.rules(&policy.clone().counting(), self.arch)?;
        }
        self.host.ensure_runs_here()?;
        let counters = Counters::default();
        let Precompiled { bytes, report, .. } =
            self.clone().replay(rules, detail, Some(counters.clone()))?;
        Ok((CountingCode { bytes, report }, counters))
    }

    fn replay(
        self,
        rules: Rules,
        detail: Detail,
        counters: Option<Counters>,
    ) -> Result<Precompiled, Error> {
        let Some(learnt) = self.learnt.clone() else {
            return self.replay_in_order(rules, detail, counters);
        };
        let Self { host, wasm, spacing, identities, codegen_time, .. } = self.clone();
        if learnt.get().is_none() {
            match self.replay_in_order(rules.clone(), detail, counters.clone()) {
                Err(Error::Replay(reason)) => {
                    tracing::debug!(reason, "the guessed order was wrong")
                }
                outcome => return outcome,
            }
            counters.iter().for_each(Counters::clear);
            let _ = learnt
                .set(Self { codegen_time, ..Self::record(host, wasm, None, Some(&identities))? });
        }
        Self { spacing, ..learnt.get().expect("it was just set").clone() }
            .replay_in_order(rules, detail, counters)
    }

    fn replay_in_order(
        mut self,
        rules: Rules,
        detail: Detail,
        counters: Option<Counters>,
    ) -> Result<Precompiled, Error> {
        let (mut report, rules) = (first_report(&rules), Arc::new(rules));
        report.codegen_time = self.codegen_time;
        report.coverage.judge_whole();
        let (blobs, mut reports) =
            self.align(&Job { rules: &rules, detail, counters, foreign_builds: &[] }, &mut report)?;
        let replayer = Replayer::new(blobs, self.identities.clone());
        let bytes = self.host.compile(self.wasm, replayer.clone(), Run::Replay)?;
        replayer.finish()?;

        let boundary = |lookup: usize| reports[lookup].alignment.bytes() as usize;
        let in_place = self
            .symbols
            .iter()
            .map(|symbol| (&replayer.blobs[symbol.lookup], boundary(symbol.lookup)));
        let (addresses, mut end) = (locate::addresses(&bytes, in_place)?, 0);
        let address_map = locate::address_map(&bytes).unwrap_or_default();
        for (symbol, address) in self.symbols.iter().zip(addresses) {
            let base =
                || guess::base_of(&replayer.blobs[symbol.lookup], address as u32, address_map);
            if self.bases.get(&symbol.lookup).is_some_and(|&it| it.is_none() || it != base()) {
                return Err(Error::Replay("a function got the source locations of its twin"));
            }
            let function = std::mem::take(&mut reports[symbol.lookup]);
            let gap =
                (address - std::mem::replace(&mut end, address + u64::from(function.size))) as u32;
            judge(&rules, &function)?;
            report.add(FunctionReport { address, gap, ..function }, detail);
        }
        report.coverage.warnings().for_each(|warning| tracing::warn!("{warning}"));
        report.judge(&rules)?;
        Ok(Precompiled { bytes, report, rules })
    }
}
