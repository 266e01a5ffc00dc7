//! Compiles and runs Wasm with Wasmtime.

use crate::{Compiled, Target};
use anyhow::{Context, Result, ensure};
use codealign::wasmtime::{Precompiled, Recording, precompile};
use codealign::{Detail, OptLevel, Policy};
use codealign_core::Arch;
use std::path::Path;
use std::time::{Duration, Instant};
use wasmtime::{Config, Engine, Linker, Module, Store};
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::p2::pipe::MemoryOutputPipe;
use wasmtime_wasi::{FsPerms, I32Exit, WasiCtxBuilder};

/// A program that prints more than this gets a write error.
const MAX_CAPTURED_BYTES: usize = 1 << 30;

/// Wasmtime's default configuration, for `target` and the policy's `-O` level.
pub fn config(target: &Target, policy: &Policy) -> Result<Config> {
    ensure!(
        target.arch != Arch::Alpha,
        "Wasm cannot be compiled for alpha, which takes scalar CLIF only"
    );
    let mut config = Config::new();
    if !target.is_default {
        config.target(&target.triple.to_string())?;
    }
    config.cranelift_opt_level(match policy.opt_level() {
        Some(OptLevel::None) => wasmtime::OptLevel::None,
        Some(OptLevel::Size) => wasmtime::OptLevel::SpeedAndSize,
        Some(OptLevel::Speed) | None => wasmtime::OptLevel::Speed,
    });
    Ok(config)
}

pub(crate) fn compile(
    module: &[u8],
    target: &Target,
    policy: &Policy,
    detail: Detail,
) -> Result<Compiled> {
    let config = config(target, policy)?;
    let Precompiled { bytes, report } = match detail {
        Detail::Sizes => precompile(&config, module, policy)?,
        _ => Recording::new(&config, module)?.finish(policy, detail)?,
    };
    Ok(Compiled { file: bytes, report, rules: policy.resolve(target.arch, OptLevel::Speed)? })
}

/// What a WASI command may see.
#[derive(Clone, Copy, Debug)]
pub struct Sandbox<'a> {
    /// Its arguments, its own name first.
    pub args: &'a [String],
    /// The folder that it sees as `.`, if any.
    pub folder: Option<&'a Path>,
    /// Whether it may change what is in that folder.
    pub may_write: bool,
}

/// How a WASI command ended.
#[derive(Debug)]
pub struct Exit {
    /// Its exit status, or the trap that stopped it.
    pub status: Result<i32>,
    /// The time between `bench.start` and `bench.end`, or if it calls neither, all of it.
    pub time: Duration,
}

struct State {
    wasi: WasiP1Ctx,
    began: Option<Instant>,
    timed: Option<Duration>,
}

/// Loads a `.cwasm` that was just compiled under `config`.
///
/// # Safety
///
/// `cwasm` must be Wasmtime's own output, as it becomes executable unchecked.
pub unsafe fn load(config: &Config, cwasm: &[u8]) -> Result<Module> {
    // SAFETY: the caller vouches for the bytes.
    Ok(unsafe { Module::deserialize(&Engine::new(config)?, cwasm) }?)
}

/// Runs a WASI command. `wasi` has its standard streams set already.
fn run(module: &Module, mut wasi: WasiCtxBuilder, sandbox: Sandbox) -> Result<Exit> {
    wasi.args(sandbox.args).allow_blocking_current_thread(true);
    if let Some(folder) = sandbox.folder {
        let rights = if sandbox.may_write { FsPerms::ReadWrite } else { FsPerms::ReadOnly };
        let opened = wasi.preopened_dir(folder, ".", rights).map_err(anyhow::Error::from);
        opened.with_context(|| folder.display().to_string())?;
    }
    let mut linker = Linker::<State>::new(module.engine());
    wasmtime_wasi::p1::add_to_linker_sync(&mut linker, |state| &mut state.wasi)?;
    linker.func_wrap("bench", "start", |mut caller: wasmtime::Caller<State>| {
        caller.data_mut().began = Some(Instant::now())
    })?;
    linker.func_wrap("bench", "end", |mut caller: wasmtime::Caller<State>| {
        let state = caller.data_mut();
        if let Some(began) = state.began.take() {
            *state.timed.get_or_insert_default() += began.elapsed();
        }
    })?;

    let mut store =
        Store::new(module.engine(), State { wasi: wasi.build_p1(), began: None, timed: None });
    let linked = linker.instantiate_pre(module)?;
    ensure!(module.get_export("_start").is_some(), "is not a WASI command: it exports no _start");
    let mut whole = Duration::ZERO;
    let ended = linked.instantiate(&mut store).and_then(|instance| {
        let start = instance.get_typed_func::<(), ()>(&mut store, "_start")?;
        let began = Instant::now();
        let ended = start.call(&mut store, ());
        whole = began.elapsed();
        ended
    });
    let status = ended.map(|()| 0).or_else(|error| {
        error.downcast_ref::<I32Exit>().map(|exit| exit.0).ok_or_else(|| error.into())
    });
    Ok(Exit { status, time: store.data().timed.unwrap_or(whole) })
}

/// Runs a WASI command with no input, and returns what it wrote to standard output.
pub fn run_captured(module: &Module, sandbox: Sandbox) -> Result<(Exit, Vec<u8>)> {
    let (mut wasi, output) = (WasiCtxBuilder::new(), MemoryOutputPipe::new(MAX_CAPTURED_BYTES));
    wasi.stdout(output.clone());
    Ok((run(module, wasi, sandbox)?, output.contents().into()))
}

/// Compiles `module` under `policy` and runs it on this process's standard streams.
/// `warn` hears of each unmet flag and skipped function first.
pub fn compile_and_run(
    module: &[u8],
    target: &Target,
    policy: &Policy,
    sandbox: Sandbox,
    warn: impl FnMut(String),
) -> Result<Exit> {
    let config = config(&Target { is_default: target.is_host(), ..target.clone() }, policy)?;
    ensure!(target.is_host(), "Wasm runs only on the host; `compile` takes other targets");
    let compiled = precompile(&config, module, policy)?;
    compiled.report.warnings().for_each(warn);
    let mut wasi = WasiCtxBuilder::new();
    wasi.inherit_stdio();
    // SAFETY: the bytes were compiled just above.
    run(&unsafe { load(&config, &compiled.bytes) }?, wasi, sandbox)
}
