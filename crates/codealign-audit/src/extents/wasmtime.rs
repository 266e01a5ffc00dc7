//! The whole names of a `.cwasm`'s functions, which its symbols give only in part.

use codealign_core::names::WasmSymbol;
use object::{Object, ObjectSection};
use wasmtime_environ::component::ComponentArtifacts;
use wasmtime_environ::{CompiledModuleInfo, obj};

pub(crate) fn is_cwasm(file: &object::File) -> bool {
    file.section_by_name(obj::ELF_WASM_ENGINE).is_some()
}

pub(super) struct WasmNames<'a> {
    modules: Vec<CompiledModuleInfo>,
    text: &'a [u8],
}

impl<'a> WasmNames<'a> {
    /// `None` unless `file` is a `.cwasm` with names, in the layout of the Wasmtime that we link.
    pub fn of(file: &object::File<'a>) -> Option<Self> {
        let section = |name| file.section_by_name(name)?.data().ok();
        let (text, info) = (section(obj::ELF_NAME_DATA)?, section(obj::ELF_WASMTIME_INFO)?);
        let object::FileFlags::Elf { e_flags, .. } = file.flags() else { return None };
        let modules = if e_flags & obj::EF_WASMTIME_COMPONENT != 0 {
            let (component, _) = postcard::take_from_bytes::<ComponentArtifacts>(info).ok()?;
            component.static_modules.into_iter().map(|(_, module)| module).collect()
        } else {
            vec![postcard::take_from_bytes(info).ok()?.0]
        };
        Some(Self { modules, text })
    }

    /// `symbol`, with its name whole.
    pub fn complete(&self, symbol: &str) -> Option<String> {
        let symbol = WasmSymbol::parse(symbol)?;
        let names = &self.modules.get(symbol.module)?.func_names;
        let found =
            &names[names.binary_search_by_key(&symbol.function, |it| it.idx.as_u32()).ok()?];
        let name = self.text.get(found.offset as usize..)?.get(..found.len as usize)?;
        Some(WasmSymbol { name: Some(str::from_utf8(name).ok()?), ..symbol }.to_string())
    }
}
