//! Turns the names in a CLIF file into the numbered symbols of a module.

use anyhow::{Result, ensure};
use cranelift_codegen::ir::{
    ExternalName, Function, GlobalValueData, Signature, UserExternalName, UserFuncName,
};
use cranelift_codegen::packed_option::ReservedValue;
use cranelift_module::{Linkage, Module};
use std::collections::HashMap;

/// The namespaces that cranelift-module gives functions and data.
const FUNCTIONS: u32 = 0;
const DATA: u32 = 1;

/// The symbols of a program, numbered as a module will number them.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    /// The defined functions, then the imported ones.
    pub functions: Vec<(String, Signature)>,
    /// Imported data, and whether it is thread-local.
    pub data: Vec<(String, bool)>,
    /// Whether defined functions are local, so that they cannot clash with the C library.
    /// Those from this index on stay global.
    pub private_below: usize,
}

impl Symbols {
    /// Numbers every name that `functions` define or use, and rewrites the uses.
    pub(super) fn link(functions: &mut [Function]) -> Result<Self> {
        let mut symbols = Self::default();
        let mut numbers = HashMap::new();
        for function in functions.iter() {
            let name = plain(&function.name);
            let number = UserExternalName::new(FUNCTIONS, symbols.functions.len() as u32);
            ensure!(
                numbers.insert(name.clone(), number).is_none(),
                "function {name} is defined twice"
            );
            symbols.functions.push((name, function.signature.clone()));
        }
        for (own, Function { stencil, params, .. }) in functions.iter_mut().enumerate() {
            // The parser fills a gap in the numbering with entries that have no name and no
            // signature. Nothing can use them, so they are made to name the function itself.
            let unnamed = ExternalName::testcase("");
            let callees = stencil.dfg.ext_funcs.values_mut().map(|callee| &mut callee.name);
            let values = stencil.global_values.values_mut().filter_map(|value| match value {
                GlobalValueData::Symbol { name, .. } => Some(name),
                _ => None,
            });
            for name in callees.chain(values).filter(|name| **name == unnamed) {
                *name = ExternalName::testcase(&symbols.functions[own].0);
            }
            for callee in
                stencil.dfg.ext_funcs.values_mut().filter(|it| it.signature.is_reserved_value())
            {
                callee.signature = stencil.dfg.signatures.push(stencil.signature.clone());
            }
            let written = params.user_named_funcs().clone();
            let mut rename =
                |name: &mut ExternalName, add: &mut dyn FnMut(String) -> UserExternalName| {
                    let text = match name {
                        ExternalName::TestCase(name) => {
                            plain(&UserFuncName::Testcase(name.clone()))
                        }
                        ExternalName::User(name) => written[*name].to_string(),
                        _ => return,
                    };
                    let number = numbers.entry(text).or_insert_with_key(|text| add(text.clone()));
                    *name = ExternalName::User(params.ensure_user_func_name(number.clone()));
                };
            for callee in stencil.dfg.ext_funcs.values_mut() {
                rename(&mut callee.name, &mut |name| {
                    symbols
                        .functions
                        .push((name, stencil.dfg.signatures[callee.signature].clone()));
                    UserExternalName::new(FUNCTIONS, symbols.functions.len() as u32 - 1)
                });
            }
            for value in stencil.global_values.values_mut() {
                if let GlobalValueData::Symbol { name, tls, .. } = value {
                    rename(name, &mut |name| {
                        symbols.data.push((name, *tls));
                        UserExternalName::new(DATA, symbols.data.len() as u32 - 1)
                    });
                }
            }
        }
        Ok(symbols)
    }

    /// The symbol name and linkage of function `index`, when `defined` functions are defined.
    pub fn linkage(&self, index: usize, defined: usize) -> (String, Linkage) {
        let name = &self.functions[index].0;
        match index {
            _ if index < self.private_below => (format!("%{name}"), Linkage::Local),
            _ if index < defined => (name.clone(), Linkage::Export),
            _ => (name.clone(), Linkage::Import),
        }
    }

    pub(crate) fn declare(&self, module: &mut impl Module, defined: usize) -> Result<()> {
        for (index, (_, signature)) in self.functions.iter().enumerate() {
            let (name, linkage) = self.linkage(index, defined);
            module.declare_function(&name, linkage, signature)?;
        }
        for (name, is_thread_local) in &self.data {
            module.declare_data(name, Linkage::Import, true, *is_thread_local)?;
        }
        Ok(())
    }
}

fn plain(name: &UserFuncName) -> String {
    name.to_string().trim_start_matches('%').to_owned()
}
