//! Wasm code that counts, and so must stay in this process.

use crate::{Error, Report};
use wasmtime::{Engine, Module};

/// A module or component that was compiled with counters.
///
/// Its code holds the counters' addresses, so it would corrupt any other process. That is why it
/// gives no bytes. Do not `serialize` what it loads.
#[derive(Debug)]
pub struct CountingCode {
    pub(super) bytes: Vec<u8>,
    /// What the pass did.
    pub report: Report,
}

impl CountingCode {
    /// Loads it as a module. Fails if it is a component, or if `engine` has other settings.
    pub fn module(&self, engine: &Engine) -> Result<Module, Error> {
        // SAFETY: the bytes come from Wasmtime's own compiler, in this process.
        unsafe { Module::deserialize(engine, &self.bytes) }.map_err(Error::Wasmtime)
    }

    /// Loads it as a component. This needs the `wasmtime-components` feature.
    #[cfg(feature = "wasmtime-components")]
    pub fn component(&self, engine: &Engine) -> Result<wasmtime::component::Component, Error> {
        // SAFETY: as for a module.
        unsafe { wasmtime::component::Component::deserialize(engine, &self.bytes) }
            .map_err(Error::Wasmtime)
    }

    /// Whether it is a component.
    pub fn is_component(&self) -> bool {
        Engine::detect_precompiled(&self.bytes) == Some(wasmtime::Precompiled::Component)
    }
}
