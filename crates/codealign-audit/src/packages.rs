//! The Rust crate, Go package or outermost C++ namespace that a function or a variable is in.

use codealign_core::names;
use percent_encoding::percent_decode_str;

const NO_PACKAGE: &str = "[no package]";

/// The package of what has `symbol`.
pub fn package(symbol: &str) -> String {
    // Mach-O puts one more underscore before a name.
    let symbol = names::undecorated(symbol);
    let symbol = symbol
        .strip_prefix('_')
        .filter(|it| it.starts_with("_Z") || it.starts_with("_R"))
        .unwrap_or(symbol);
    let steady = names::steady(symbol);
    let is_rust = symbol.starts_with("_R")
        || symbol.strip_prefix(&*steady).is_some_and(|rest| rest.starts_with("17h"));
    let found = match symbol.strip_prefix("_Z") {
        Some(mangled) if !is_rust => outermost_namespace(mangled).map(str::to_owned),
        _ if is_rust || symbol.contains("::") => {
            let defining = symbol.strip_prefix("_R").and_then(defining_crate).map(str::to_owned);
            defining.or_else(|| crate_of_path(&names::readable(symbol)).map(str::to_owned))
        }
        _ => {
            go_package(symbol).map(|path| percent_decode_str(path).decode_utf8_lossy().into_owned())
        }
    };
    found.unwrap_or_else(|| NO_PACKAGE.into())
}

/// From rustc's newer mangling, after `_R`. The path of a method starts with that of its `impl`, which the
/// demangled name leaves out.
fn defining_crate(mut mangled: &str) -> Option<&str> {
    fn without_disambiguator(text: &str) -> Option<&str> {
        text.strip_prefix('s').map_or(Some(text), |rest| Some(rest.split_once('_')?.1))
    }
    loop {
        mangled = match mangled.split_at_checked(1)? {
            ("N", rest) => rest.get(1..)?,
            ("I", rest) => rest,
            ("M" | "X", rest) => without_disambiguator(rest)?,
            ("C", rest) => {
                let rest = without_disambiguator(rest)?;
                let (len, name) = rest.split_at(rest.find(|it: char| !it.is_ascii_digit())?);
                return name.strip_prefix('_').unwrap_or(name).get(..len.parse().ok()?);
            }
            _ => return None,
        };
    }
}

/// The older mangling writes `<T as Trait>::f` if the `impl` is beside the type or beside the trait. The standard
/// library knows no trait but its own, so for one of its types it is the trait's crate.
fn crate_of_path(name: &str) -> Option<&str> {
    let first = first_path_root(name)?;
    let is_standard = |name: &str| ["core", "alloc", "std"].contains(&name);
    if !name.starts_with('<') || !is_standard(first) {
        return Some(first);
    }
    let is_outermost = |before: &str| {
        let closed = before.matches('>').count() - before.matches("->").count();
        before.matches('<').count() == closed + 1
    };
    let outermost = name.match_indices(" as ").find(|&(at, _)| is_outermost(&name[..at]));
    let of_trait = outermost.and_then(|(at, _)| first_path_root(&name[at..]));
    Some(of_trait.filter(|&it| !is_standard(it)).unwrap_or(first))
}

/// The first name that `::` follows.
fn first_path_root(name: &str) -> Option<&str> {
    name.split_once("::")?
        .0
        .rsplit(|it: char| !it.is_alphanumeric() && it != '_')
        .next()
        .filter(|it| !it.is_empty())
}

/// From the Itanium ABI's mangling, after `_Z`. A class at the top counts as a namespace.
fn outermost_namespace(mangled: &str) -> Option<&str> {
    // A thunk has one offset or two ahead of its function, and a local entity has its function's name.
    let rest = match mangled.as_bytes() {
        [b'T', b'h', ..] => mangled.split_once('_')?.1,
        [b'T', b'v', ..] => mangled.splitn(3, '_').nth(2)?,
        // A class's table of virtual functions, its type and the name of that.
        [b'T', b'V' | b'I' | b'S' | b'T', first, ..] if first.is_ascii_digit() => {
            return leading_name(&mangled[2..]);
        }
        [b'T', b'V' | b'I' | b'S' | b'T', ..] | [b'G', b'V', ..] => &mangled[2..],
        _ => mangled,
    };
    let rest = rest.trim_start_matches('Z');
    let nested = rest.strip_prefix('N').map(|it| it.trim_start_matches(['r', 'V', 'K', 'R', 'O']));
    if nested.unwrap_or(rest).starts_with('S') {
        return Some("std");
    }
    leading_name(nested?)
}

fn leading_name(mangled: &str) -> Option<&str> {
    let (len, name) = mangled.split_at(mangled.find(|it: char| !it.is_ascii_digit())?);
    let name = name.get(..len.parse().ok()?)?;
    Some(if name.starts_with("_GLOBAL__N") { "(anonymous namespace)" } else { name })
}

/// The import path before a name. GCC's suffixes, such as `.cold` and `.part.0`, make no package.
fn go_package(symbol: &str) -> Option<&str> {
    // Before Go 1.20 these had a dot for the colon, which `go.uber.org` has too.
    const GENERATED: [&str; 11] = [
        "type:",
        "go:",
        "type.",
        "go.(",
        "go.buildid",
        "go.builtin.",
        "go.func.",
        "go.interface ",
        "go.itab.",
        "go.string.",
        "go.struct ",
    ];
    if GENERATED.iter().any(|prefix| symbol.starts_with(prefix)) {
        return Some("[generated by Go]");
    }
    let path = symbol.split(['(', '[']).next()?;
    let last = path.rfind('/').map_or(0, |at| at + 1);
    let (own, name) = path[last..].split_once('.')?;
    let first = name.split('.').next()?;
    let is_suffix = ["cold", "part", "isra", "constprop", "lto_priv", "llvm", "localalias"]
        .contains(&first)
        || first.starts_with(|it: char| it.is_ascii_digit());
    if own.is_empty() || (is_suffix && last == 0) {
        return None;
    }
    Some(&symbol[..last + own.len()])
}

#[test]
fn each_language_has_its_packages() {
    for (symbol, expected) in [
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core"),
        (
            "_ZN70_$LT$alloc..vec..Vec$LT$T$C$A$GT$$u20$as$u20$core..ops..drop..Drop$GT$4drop17h0123456789abcdefE",
            "alloc",
        ),
        ("_ZN42_$LT$$RF$T$u20$as$u20$core..fmt..Debug$GT$3fmt17h0123456789abcdefE.llvm.1", "core"),
        ("_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate"),
        ("wasm[0]::function[3]::_ZN5regex3new17h0123456789abcdefE", "regex"),
        ("_ZNK4YAML4Node2asIiEET_v", "YAML"),
        ("__ZThn16_N4pugi3xml4readEv", "pugi"),
        ("_ZSt4sortIPiEvT_S1_", "std"),
        ("_Z4funcN3foo3barE", NO_PACKAGE),
        ("regexp.(*Regexp).Find", "regexp"),
        ("regexp/syntax.Parse.func1", "regexp/syntax"),
        ("example.com/a/b.Map[go.shape.struct { a/b.x int }]", "example.com/a/b"),
        ("example.org/conf%2ev3.Count", "example.org/conf.v3"),
        ("type..eq.example.org/conf.Key", "[generated by Go]"),
        ("go.uber.org/zap.New", "go.uber.org/zap"),
        ("<alloc::vec::Vec<fn() -> u8> as shapes::Score>::score", "shapes"),
        ("<alloc::vec::Vec<shapes::Grid> as core::ops::Drop>::drop", "alloc"),
        ("_RNvXs_Cs15kBYyAo9fc_6shapesNtCs1_5alloc6StringNtCs2_4core4From4from", "shapes"),
        ("_ZTVN4pugi3xmlE", "pugi"),
        ("_ZTV5Shape", "Shape"),
        ("inflate.cold", NO_PACKAGE),
        ("[function at 0x10]", NO_PACKAGE),
    ] {
        assert_eq!(package(symbol), expected, "{symbol}");
    }
}
