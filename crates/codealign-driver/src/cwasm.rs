//! A finished `.cwasm` as an input.

use crate::{Compiled, Input, Source, Target};
use anyhow::{Context, Result, bail, ensure};
use codealign::{Detail, Policy};
use codealign_cwasm::{Cwasm, Options, ReleaseOptions, Rewritten};
use std::path::Path;
use std::sync::Arc;

/// What the user has said of a `.cwasm`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CwasmSettings {
    /// Which Wasmtime made it.
    pub release: ReleaseOptions,
    /// The Wasm that it was compiled from, in binary.
    pub wasm: Option<Arc<[u8]>>,
}

impl CwasmSettings {
    /// The settings with the Wasm or WAT at `wasm`.
    pub fn new(release: ReleaseOptions, wasm: Option<&Path>) -> Result<Self> {
        let load = |path: &Path| match Input::load(path).context("--wasm")?.source {
            Source::Wasm(wasm) => Ok(wasm.into()),
            _ => bail!("--wasm: {} is not Wasm", path.display()),
        };
        Ok(Self { release, wasm: wasm.map(load).transpose()? })
    }

    /// Reads `bytes` by these settings.
    pub fn read<'a>(&'a self, bytes: &'a [u8]) -> Result<Cwasm<'a>> {
        let file = Cwasm::read(bytes, self.release)?;
        Ok(match &self.wasm {
            Some(wasm) => file.with_wasm(wasm)?,
            None => file,
        })
    }
}

pub(crate) fn rewrite(
    bytes: &[u8],
    target: &Target,
    policy: &Policy,
    detail: Detail,
) -> Result<Compiled> {
    ensure!(
        target.cpu.is_none() && target.wasmtime_flags.is_empty(),
        "-march and --wasmtime apply to Wasm that codealign compiles: a .cwasm keeps the settings that it has"
    );
    let file = target.cwasm.read(bytes)?;
    ensure!(
        target.is_default || target.arch == file.arch(),
        "it is for {}, and --target cannot change that",
        file.target().escape_debug()
    );
    let mut options = Options::default();
    options.detail = detail;
    let Rewritten { bytes, report, rules } = file.rewrite(policy, &options)?;
    Ok(Compiled { file: bytes, report, rules })
}
