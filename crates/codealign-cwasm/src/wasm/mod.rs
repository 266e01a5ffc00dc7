//! The Wasm that a file was compiled from, which has its whole names, its branch hints, and the fingerprints
//! that a profile knows its functions by.

mod bodies;
mod code;

use crate::tables::NO_POSITION;
use crate::{Cwasm, Error};
pub(crate) use bodies::Bodies;
pub(crate) use code::WasmCode;
use codealign_core::names::WasmSymbol;

impl<'a> Cwasm<'a> {
    /// Gives it the module or component that it was compiled from, in binary. Fails if that is shown to be another.
    pub fn with_wasm(self, wasm: &'a [u8]) -> Result<Self, Error> {
        let bodies = Bodies::read(wasm);
        self.ensure_is_from(&bodies).map_err(Error::OtherWasm)?;
        Ok(self.with_bodies(bodies))
    }

    /// The same with no check, for a host that has just compiled `wasm`. A wrong one can only mislead a profile.
    pub fn with_its_own_wasm(self, wasm: &'a [u8]) -> Self {
        self.with_bodies(Bodies::read(wasm))
    }

    fn with_bodies(mut self, bodies: Bodies<'a>) -> Self {
        for function in &mut self.info.functions {
            if let Some(body) = function.definition.and_then(|it| bodies.of(it))
                && (body.symbol.name.is_some() || function.name().is_none())
            {
                function.symbol = body.symbol.to_string();
            }
        }
        Self { bodies: Some(bodies), ..self }
    }

    fn ensure_is_from(&self, bodies: &Bodies) -> Result<(), String> {
        if bodies.modules() == 0 && self.functions().iter().any(|it| it.definition.is_some()) {
            return Err("that has no module".into());
        }
        // Wasmtime adds modules of its own to a component, after the others.
        let is_added = |module: usize| self.is_component && module >= bodies.modules();
        let mut defined = 0;
        for (function, metadata) in self.functions().iter().zip(&self.metadata) {
            let Some(definition) = function.definition.filter(|it| !is_added(it.module)) else {
                continue;
            };
            defined += 1;
            let name = codealign_core::names::readable(&function.symbol);
            let body = bodies.of(definition).filter(|body| body.code.offset == definition.body);
            let body = body
                .ok_or_else(|| format!("{name} is not at offset {:#x} there", definition.body))?;
            let own_name = WasmSymbol::parse(&function.symbol).and_then(|it| it.name);
            if let (Some(own), Some(other)) = (own_name, body.symbol.name)
                && crate::info::shortened(own) != crate::info::shortened(other)
            {
                return Err(format!("{name} is called {other:?} there"));
            }
            let positions = metadata
                .positions
                .iter()
                .map(|&(_, position)| position)
                .filter(|&it| it != NO_POSITION);
            if !body.code.has_operators_at(positions) {
                return Err(format!("{name} has other instructions there"));
            }
        }
        // Inlining may drop a function, but only of a component.
        if !self.is_component && defined != bodies.functions() {
            return Err(format!(
                "that defines {} functions, and not {defined}",
                bodies.functions()
            ));
        }
        Ok(())
    }
}
