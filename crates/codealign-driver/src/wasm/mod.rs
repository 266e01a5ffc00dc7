//! Compiles and runs Wasm with Wasmtime.

mod options;
mod sandbox;
mod start;

use crate::saving::Saver;
use crate::{Compiled, Target};
use anyhow::{Result, ensure};
use codealign::wasmtime::{Precompiled, Recording, precompile, precompile_counting};
use codealign::{Detail, OptLevel, Policy};
pub use options::WasmtimeOptions;
pub use sandbox::Sandbox;
pub use start::{Captured, Exit, Loaded};

pub(crate) fn compile(
    wasm: &[u8],
    target: &Target,
    policy: &Policy,
    detail: Detail,
) -> Result<Compiled> {
    let options = WasmtimeOptions::new(target, policy)?;
    let Precompiled { bytes, report } = match detail {
        Detail::Sizes => precompile(&options.config, wasm, policy)?,
        _ => Recording::new(&options.config, wasm)?.finish(policy, detail)?,
    };
    Ok(Compiled { file: bytes, report, rules: policy.resolve(target.arch, options.level)? })
}

/// Compiles `wasm` under `policy` and runs it on this process's standard streams.
/// `warn` hears of each unmet flag and skipped function first.
pub fn compile_and_run(
    wasm: &[u8],
    target: &Target,
    policy: &Policy,
    sandbox: &Sandbox,
    warn: impl FnMut(String),
) -> Result<Exit> {
    let options =
        WasmtimeOptions::new(&Target { is_default: target.is_host(), ..target.clone() }, policy)?;
    ensure!(target.is_host(), "Wasm runs only on the host; `compile` takes other targets");
    policy.resolve(target.arch, OptLevel::Speed)?;
    let saver = Saver::new(policy)?;
    let compiled = match &saver {
        None => precompile(&options.config, wasm, policy)?,
        Some(saver) => {
            let (compiled, counters) = precompile_counting(&options.config, wasm, policy)?;
            saver.watch(counters);
            compiled
        }
    };
    compiled.report.warnings().for_each(warn);
    // SAFETY: the bytes were compiled just above, in this process.
    let exit = unsafe { Loaded::new(options, &compiled.bytes) }?.run(sandbox)?;
    saver.map_or(Ok(()), |saver| saver.save())?;
    Ok(exit)
}
