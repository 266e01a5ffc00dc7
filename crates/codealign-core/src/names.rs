//! What a function is called. Reports, globs, filters and profiles all get their names here.

use std::borrow::Cow;

/// The name of the function that has `symbol`, as its source language writes it.
///
/// It leaves out what changes from build to build: the hashes of rustc and ThinLTO, and the index
/// that Wasmtime puts before a function that has a name.
///
/// ```
/// use codealign_core::names::readable;
///
/// assert_eq!(readable("_Z4funcPi"), "func(int*)");
/// assert_eq!(readable("wasm[0]::function[7]::_ZN3app4main17h0123456789abcdefE"), "app::main");
/// assert_eq!(readable("wasm[0]::function[7]"), "wasm[0]::function[7]");
/// ```
pub fn readable(symbol: &str) -> Cow<'_, str> {
    let own = undecorated(symbol);
    let own = own.split_once(".llvm.").map_or(own, |(own, _)| own);
    demangled(own).map_or_else(|| without_hash(own).into(), Cow::Owned)
}

cfg_select! {
    feature = "demangle" => {
        fn demangled(symbol: &str) -> Option<String> {
            let rust = rustc_demangle::try_demangle(symbol).ok().map(|name| format!("{name:#}"));
            rust.or_else(|| cpp_symbol(symbol)?.demangle().ok())
        }

        /// A C++ name without its parameters or its result.
        fn as_in_perf(symbol: &str) -> Option<String> {
            let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
            cpp_symbol(symbol)?.demangle_with_options(&options).ok()
        }

        fn cpp_symbol(symbol: &str) -> Option<cpp_demangle::Symbol<&str>> {
            // The demangler would read a short C name, such as `f`, as a type.
            if symbol.contains("_Z") { cpp_demangle::Symbol::new(symbol).ok() } else { None }
        }
    }
    _ => {
        fn demangled(_: &str) -> Option<String> {
            None
        }

        use demangled as as_in_perf;
    }
}

/// `symbol` without what changes from build to build. It is quicker to make than [`readable`], and
/// may still be mangled.
pub fn steady(symbol: &str) -> Cow<'_, str> {
    let own = undecorated(symbol);
    let own = own.split_once(".llvm.").map_or(own, |(own, _)| own);
    // rustc's older mangling ends with `17h`, a hash and `E`. Its newer one has hashes throughout.
    let path = own
        .strip_suffix('E')
        .and_then(|rest| rest.get(..rest.len().checked_sub(16)?)?.strip_suffix("17h"));
    match path {
        _ if own.starts_with("_R") => readable(own),
        Some(path) => path.into(),
        None => without_hash(own).into(),
    }
}

/// Each way that a user may write the function: its symbol, its readable name, that name
/// without its parameters, and for C++ also without its result, as perf prints it.
pub fn spellings(symbol: &str) -> impl Iterator<Item = Cow<'_, str>> {
    let demangled = std::iter::once_with(|| {
        let name = readable(symbol);
        let short = name.split_once('(').map(|(short, _)| short.to_owned().into());
        [Some(name), short, as_in_perf(undecorated(symbol)).map(Cow::Owned)].into_iter().flatten()
    });
    [symbol, undecorated(symbol)].map(Cow::Borrowed).into_iter().chain(demangled.flatten())
}

/// Whether `symbol` holds a name, and is not only a number or an address that stands for one.
pub fn is_named(symbol: &str) -> bool {
    let is_made_up = symbol.is_empty() || symbol.starts_with('[') || symbol.starts_with(".Lfn");
    !is_made_up && WasmSymbol::parse(symbol).is_none_or(|wasm| wasm.name.is_some())
}

/// Whether `symbol` is that of one of Wasmtime's trampolines, which are told apart only by number.
pub fn is_numbered_glue(symbol: &str) -> bool {
    let kinds = ["wasm[", "signatures[", "component-trampolines[", "component-resource-drop"];
    kinds.iter().any(|kind| symbol.starts_with(kind)) && WasmSymbol::parse(symbol).is_none()
}

/// `symbol` without the `%` of CLIF text, or Wasmtime's index.
pub fn undecorated(symbol: &str) -> &str {
    WasmSymbol::parse(symbol).and_then(|wasm| wasm.name).unwrap_or(symbol.trim_start_matches('%'))
}

/// A linker that demangles Rust's names leaves the hash as their last part.
fn without_hash(name: &str) -> &str {
    let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|it| it.is_ascii_hexdigit());
    name.rsplit_once("::h").filter(|(_, hash)| is_hash(hash)).map_or(name, |(path, _)| path)
}

/// Wasmtime's symbol for a function that the Wasm defines: `wasm[M]::function[F]::name`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WasmSymbol<'a> {
    /// The index of its core module.
    pub module: usize,
    /// Its index in that module.
    pub function: u32,
    /// Its name. Wasmtime cuts this at 96 characters, and puts `?` for spaces.
    pub name: Option<&'a str>,
}

impl<'a> WasmSymbol<'a> {
    /// `None` for any other symbol, such as that of a trampoline.
    pub fn parse(symbol: &'a str) -> Option<Self> {
        let (module, rest) = symbol.strip_prefix("wasm[")?.split_once("]::function[")?;
        let (function, rest) = rest.split_once(']')?;
        let name = rest.strip_prefix("::").filter(|name| !name.is_empty());
        Some(Self { module: module.parse().ok()?, function: function.parse().ok()?, name })
    }
}

impl std::fmt::Display for WasmSymbol<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "wasm[{}]::function[{}]", self.module, self.function)?;
        self.name.map_or(Ok(()), |name| write!(f, "::{name}"))
    }
}
