//! What the Wasm itself says of the function behind a symbol.

use codealign_core::names::WasmSymbol;
use std::collections::{HashMap, HashSet};
use wasmparser::{KnownCustom, Name, Parser, Payload, TypeRef};

/// The core modules of a module or a component, in the order that Wasmtime numbers them.
#[derive(Debug, Default)]
pub(super) struct Bodies<'a>(Vec<CoreModule<'a>>);

#[derive(Debug, Default)]
struct CoreModule<'a> {
    imported_functions: usize,
    bodies: Vec<&'a [u8]>,
    names: HashMap<u32, &'a str>,
    hinted: HashSet<usize>,
}

/// A function that the Wasm defines.
pub(super) struct Body<'a> {
    /// Its symbol, with its name whole.
    pub symbol: WasmSymbol<'a>,
    /// Its name as Wasmtime wrote that.
    short_name: Option<&'a str>,
    code: Option<&'a [u8]>,
    pub has_branch_hints: bool,
}

impl Body<'_> {
    /// Its name, or with none a hash of its code: its index would change with edits elsewhere.
    pub fn profile_name(&self) -> String {
        let hash = || format!("#{:x}", self.code.map_or(self.symbol.function, crc32fast::hash));
        self.short_name.map_or_else(hash, str::to_owned)
    }
}

impl<'a> Bodies<'a> {
    /// Reads `wasm`, which Wasmtime has accepted. Of text, it learns nothing.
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
                (Payload::CodeSectionEntry(body), Some(module)) => {
                    module.bodies.push(body.as_bytes())
                }
                (Payload::CustomSection(section), Some(module)) => match section.as_known() {
                    KnownCustom::BranchHints(hints) => module
                        .hinted
                        .extend(hints.into_iter().map_while(Result::ok).map(|it| it.func as usize)),
                    KnownCustom::Name(parts) => {
                        for part in parts.into_iter().map_while(Result::ok) {
                            if let Name::Function(names) = part {
                                module.names.extend(
                                    names
                                        .into_iter()
                                        .map_while(Result::ok)
                                        .map(|it| (it.index, it.name)),
                                );
                            }
                        }
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        Self(modules)
    }

    /// The function behind `symbol`; `None` for Wasmtime's own glue.
    pub fn of<'b>(&'b self, symbol: &'b str) -> Option<Body<'b>> {
        let symbol = WasmSymbol::parse(symbol)?;
        let (module, index) = (self.0.get(symbol.module), symbol.function as usize);
        let name = module.and_then(|module| module.names.get(&symbol.function).copied());
        Some(Body {
            symbol: WasmSymbol { name: name.or(symbol.name), ..symbol },
            short_name: symbol.name,
            code: module
                .and_then(|it| it.bodies.get(index.checked_sub(it.imported_functions)?).copied()),
            has_branch_hints: module.is_some_and(|module| module.hinted.contains(&index)),
        })
    }
}
