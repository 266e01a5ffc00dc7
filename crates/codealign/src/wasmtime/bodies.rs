//! What the Wasm itself says of the function behind a symbol.

use std::collections::HashSet;
use wasmparser::{KnownCustom, Parser, Payload, TypeRef};

/// The core modules of a module or a component, in the order that Wasmtime numbers them.
#[derive(Debug, Default)]
pub(super) struct Bodies<'a>(Vec<CoreModule<'a>>);

#[derive(Debug, Default)]
struct CoreModule<'a> {
    imported_functions: usize,
    bodies: Vec<&'a [u8]>,
    hinted: HashSet<usize>,
}

/// A function that the Wasm defines.
pub(super) struct Body {
    /// Its name, or with none a hash of its code: its index would change with edits elsewhere.
    pub profile_name: String,
    pub has_branch_hints: bool,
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
                (Payload::CustomSection(section), Some(module)) => {
                    if let KnownCustom::BranchHints(hints) = section.as_known() {
                        module.hinted.extend(
                            hints.into_iter().map_while(Result::ok).map(|it| it.func as usize),
                        );
                    }
                }
                _ => {}
            }
        }
        Self(modules)
    }

    /// The function behind `wasm[M]::function[F]`, which `::name` may follow. Any other symbol is
    /// Wasmtime's own glue.
    pub fn of(&self, symbol: &str) -> Option<Body> {
        let (module, rest) = symbol.strip_prefix("wasm[")?.split_once("]::function[")?;
        let (index, rest) = rest.split_once(']')?;
        let (module, index) =
            (self.0.get(module.parse::<usize>().ok()?), index.parse::<usize>().ok()?);
        let hash = || {
            let body = module.and_then(|module| {
                module.bodies.get(index.checked_sub(module.imported_functions)?)
            });
            format!("#{:x}", body.map_or(index as u32, |body| crc32fast::hash(body)))
        };
        Some(Body {
            profile_name: rest.strip_prefix("::").map_or_else(hash, str::to_owned),
            has_branch_hints: module.is_some_and(|module| module.hinted.contains(&index)),
        })
    }
}
