//! What the Wasm itself says of each function.

use super::code::WasmCode;
use crate::info::Definition;
use codealign_core::names::WasmSymbol;
use std::collections::HashMap;
use wasmparser::{KnownCustom, Name, Parser, Payload, TypeRef};

/// The core modules of a module or a component, in the order that Wasmtime numbers them.
#[derive(Debug, Default)]
pub(crate) struct Bodies<'a>(Vec<CoreModule<'a>>);

#[derive(Debug, Default)]
struct CoreModule<'a> {
    imported_functions: usize,
    bodies: Vec<WasmCode<'a>>,
    names: HashMap<u32, &'a str>,
    hints: HashMap<u32, Vec<(u32, bool)>>,
}

/// A function that the Wasm defines.
pub(crate) struct Body<'a> {
    /// Its symbol, with its name whole.
    pub symbol: WasmSymbol<'a>,
    pub code: WasmCode<'a>,
    /// The position of each hinted branch, and whether its condition is usually true.
    pub hints: &'a [(u32, bool)],
}

impl<'a> Bodies<'a> {
    /// Reads as much of `wasm` as is valid. Of text, it learns nothing.
    pub fn read(wasm: &'a [u8]) -> Self {
        let mut modules = Vec::new();
        for payload in Parser::new(0).parse_all(wasm).map_while(Result::ok) {
            match (payload, modules.last_mut()) {
                (Payload::Version { encoding: wasmparser::Encoding::Module, .. }, _) => {
                    modules.push(CoreModule::default())
                }
                (Payload::ImportSection(imports), Some(module)) => {
                    let imports = imports.into_imports().map_while(Result::ok);
                    module.imported_functions = imports
                        .filter(|it| matches!(it.ty, TypeRef::Func(_) | TypeRef::FuncExact(_)))
                        .count();
                }
                (Payload::CodeSectionEntry(body), Some(module)) => module
                    .bodies
                    .push(WasmCode { bytes: body.as_bytes(), offset: body.range().start as u32 }),
                (Payload::CustomSection(section), Some(module)) => {
                    module.read_custom(section.as_known())
                }
                _ => {}
            }
        }
        Self(modules)
    }

    pub fn of(&self, definition: Definition) -> Option<Body<'_>> {
        let module = self.0.get(definition.module)?;
        let function = (module.imported_functions + definition.index) as u32;
        let name = module.names.get(&function).copied().filter(|name| !name.is_empty());
        Some(Body {
            symbol: WasmSymbol { module: definition.module, function, name },
            code: *module.bodies.get(definition.index)?,
            hints: module.hints.get(&function).map_or(&[], Vec::as_slice),
        })
    }

    pub fn modules(&self) -> usize {
        self.0.len()
    }

    /// The number of functions that they define.
    pub fn functions(&self) -> usize {
        self.0.iter().map(|module| module.bodies.len()).sum()
    }

    pub fn has_hints(&self) -> bool {
        self.0.iter().any(|module| !module.hints.is_empty())
    }
}

impl<'a> CoreModule<'a> {
    fn read_custom(&mut self, section: KnownCustom<'a>) {
        match section {
            KnownCustom::BranchHints(functions) => {
                for function in functions.into_iter().map_while(Result::ok) {
                    let hints = function.hints.into_iter().map_while(Result::ok);
                    self.hints.insert(
                        function.func,
                        hints.map(|it| (it.func_offset, it.taken)).collect(),
                    );
                }
            }
            KnownCustom::Name(parts) => {
                for part in parts.into_iter().map_while(Result::ok) {
                    if let Name::Function(names) = part {
                        self.names.extend(
                            names.into_iter().map_while(Result::ok).map(|it| (it.index, it.name)),
                        );
                    }
                }
            }
            _ => {}
        }
    }
}
