//! What a Wasm program is given to run with.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::Path;
use wasmtime_wasi::p2::pipe::MemoryInputPipe;
use wasmtime_wasi::{FsPerms, WasiCtxBuilder};

/// All that a program may see, and what to call in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sandbox {
    /// Its own name.
    pub name: String,
    /// Its arguments after that.
    pub args: Vec<String>,
    /// Its environment.
    pub env: Vec<(String, String)>,
    /// Its standard input, in place of this process's or of none.
    #[serde(with = "serde_bytes")]
    pub stdin: Option<Vec<u8>>,
    /// The folder that it sees as `.`, if any.
    pub folder: Option<OsString>,
    /// Whether it may change what is in that folder.
    pub may_write: bool,
    /// The export to call in place of its `main`, such as `f(1, 2)`.
    pub invoke: Option<String>,
}

impl Sandbox {
    pub(super) fn grant(&self, wasi: &mut WasiCtxBuilder) -> Result<()> {
        wasi.arg(&self.name).args(&self.args).envs(&self.env).allow_blocking_current_thread(true);
        if let Some(input) = &self.stdin {
            wasi.stdin(MemoryInputPipe::new(input.clone()));
        }
        if let Some(folder) = self.folder.as_ref().map(Path::new) {
            let rights = if self.may_write { FsPerms::ReadWrite } else { FsPerms::ReadOnly };
            let opened = wasi.preopened_dir(folder, ".", rights).map_err(anyhow::Error::from);
            opened.with_context(|| folder.display().to_string())?;
        }
        Ok(())
    }
}
