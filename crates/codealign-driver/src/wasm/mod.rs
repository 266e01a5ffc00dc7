//! Compiles and runs Wasm with Wasmtime.

mod options;
mod sandbox;
mod start;

use crate::saving::Saver;
use crate::{Compiled, Target};
use anyhow::{Result, ensure};
use codealign::wasmtime::{Precompiled, Recording, precompile, precompile_counting};
use codealign::{Detail, OptLevel, Policy, Rules};
pub use options::WasmtimeOptions;
pub use sandbox::Sandbox;
pub use start::{Captured, Exit, Loaded};
use std::time::Duration;

pub(crate) fn compile(
    wasm: &[u8],
    target: &Target,
    policy: &Policy,
    detail: Detail,
) -> Result<Compiled> {
    let options = WasmtimeOptions::new(target, policy)?;
    let Precompiled { bytes, report, rules } = match detail {
        Detail::Sizes => precompile(&options.config, wasm, policy)?,
        _ => Recording::new(&options.config, wasm)?.finish(policy, detail)?,
    };
    Ok(Compiled { file: bytes, report, rules })
}

/// What `policy` comes to under the Wasmtime options of `target`.
pub fn rules(target: &Target, policy: &Policy) -> Result<Rules> {
    Ok(codealign::wasmtime::rules(&WasmtimeOptions::new(target, policy)?.config, policy)?)
}

/// Compiles `wasm` under `policy` and runs it on this process's standard streams.
/// `warn` hears of each unmet flag and skipped function first. A run that outlasts `limit` ends as a trap.
pub fn compile_and_run(
    wasm: &[u8],
    target: &Target,
    policy: &Policy,
    sandbox: &Sandbox,
    limit: Option<Duration>,
    warn: impl FnMut(String),
) -> Result<Exit> {
    let options =
        WasmtimeOptions::new(&Target { is_default: target.is_host(), ..target.clone() }, policy)?;
    ensure!(target.is_host(), "Wasm runs only on the host; `compile` takes other targets");
    policy.resolve(target.arch, OptLevel::Speed)?;
    let saver = Saver::new(policy)?;
    let (report, loaded) = match &saver {
        None => {
            let Precompiled { bytes, report, .. } = precompile(&options.config, wasm, policy)?;
            // SAFETY: the bytes were compiled just above, in this process.
            (report, unsafe { Loaded::new(options, &bytes) }?)
        }
        Some(saver) => {
            let (code, counters) = precompile_counting(&options.config, wasm, policy)?;
            saver.watch(counters);
            let loaded = Loaded::counting(options, &code)?;
            (code.report, loaded)
        }
    };
    report.warnings().for_each(warn);
    let exit = loaded.run(sandbox.clone(), limit)?;
    saver.map_or(Ok(()), |saver| saver.save())?;
    Ok(exit)
}
