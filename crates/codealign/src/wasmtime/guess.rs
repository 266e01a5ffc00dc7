//! Guesses the order of Wasmtime's look-ups from the text that it made on many threads, which saves
//! translating the module once more to learn it.
//!
//! The guess is then tested. In the replay each key that is known must ask for the function that we
//! expect, and the finished text must hold each function in its place.

use super::locate::{self, Pattern, Symbol};
use super::store::{Blob, are_alike, are_alike_after};
use crate::Arch;
use crate::mirror::{Head, Mirror};
use codealign_core::names::WasmSymbol;
use cranelift_codegen::FinalizedRelocTarget;
use cranelift_codegen::ir::ExternalName;
use crc32fast::hash as fingerprint;
use std::collections::{HashMap, HashSet};

pub(super) struct Guess {
    /// In address order.
    pub symbols: Vec<Symbol>,
    /// Each look-up's function, and whether no other could be the one in its place, [`bases`](Self::bases) apart.
    pub lookups: Vec<(Blob, bool)>,
    /// By look-up, for a function whose twins differ only in where their source locations count from: the
    /// [`base_of`] its locations that makes it the right one.
    pub bases: HashMap<usize, Option<u32>>,
}

/// `None` for a component, and for anything else that is not as expected.
pub(super) fn guess(arch: Arch, cwasm: &[u8], recorded: &[Blob]) -> Option<Guess> {
    let (text, mut symbols) =
        locate::functions(cwasm).ok().filter(|it| it.1.len() == recorded.len())?;
    let ranks = symbols.iter().map(|it| rank(&it.name)).collect::<Option<Vec<_>>>()?;
    let address_map = locate::address_map(cwasm)?;
    let found = identify(arch, text, address_map, &symbols, recorded)?;
    let (mut order, builtins): (Vec<_>, Vec<_>) =
        (0..symbols.len()).partition(|&it| ranks[it] != BUILTIN);
    order.sort_by_key(|&index| ranks[index]);

    // Builtins come last, in the order in which the others first call them.
    let mut builtins: HashMap<_, _> =
        builtins.into_iter().map(|index| (symbols[index].stock.start, index)).collect();
    for caller in 0..order.len() {
        if builtins.is_empty() {
            break;
        }
        let head = Head::read(found[order[caller]][0]).ok()?;
        let calls =
            head.relocs.iter().map(|reloc| symbols[order[caller]].stock.start + reloc.offset);
        let called: Vec<_> =
            calls.filter_map(|at| builtins.remove(&locate::callee(arch, text, at)?)).collect();
        order.extend(called);
    }
    order.iter().enumerate().for_each(|(lookup, &index)| symbols[index].lookup = lookup);
    // Of several that fit, the likeliest is the one that some thread compiled right after the function before.
    let successions: HashSet<_> =
        recorded.windows(2).map(|pair| (fingerprint(&pair[0]), fingerprint(&pair[1]))).collect();
    let (mut lookups, mut bases) = (Vec::<(Blob, bool)>::new(), HashMap::new());
    for (fitting, symbol) in order.into_iter().map(|index| (&found[index], &symbols[index])) {
        let follows = |blob: &&&Blob| {
            lookups.last().is_some_and(|(last, _)| {
                successions.contains(&(fingerprint(last), fingerprint(blob)))
            })
        };
        let likeliest = fitting[1..].iter().find(follows).unwrap_or(&fitting[0]);
        if !fitting[1..].iter().all(|other| are_alike(other, fitting[0])) {
            bases.insert(lookups.len(), base_of(likeliest, symbol.stock.start, address_map));
        }
        let is_certain = fitting[1..].iter().all(|other| differ_only_in_base(other, fitting[0]));
        lookups.push(((*likeliest).clone(), is_certain));
    }
    builtins.is_empty().then_some(Guess { symbols, lookups, bases })
}

const BUILTIN: [usize; 3] = [usize::MAX; 3];

/// Wasmtime takes each function and then its trampoline, then a module's start-up code, and after all the
/// modules the trampolines for signatures. Equal ranks keep their order in the text.
fn rank(symbol: &str) -> Option<[usize; 3]> {
    let mut numbers = symbol.split(['[', ']']).filter_map(|part| part.parse::<usize>().ok());
    match WasmSymbol::parse(symbol) {
        Some(function) => Some([function.module, function.function as usize, 0]),
        None if symbol.contains("]::array_to_wasm_trampoline[") => {
            Some([numbers.next()?, numbers.next()?, 1])
        }
        None if symbol.starts_with("module_start[") => {
            Some([numbers.next()?, usize::MAX, symbol.ends_with("Array").into()])
        }
        None if symbol.starts_with("signatures[") => Some([usize::MAX, 0, 0]),
        None => symbol.starts_with("wasmtime_builtin_").then_some(BUILTIN),
    }
}

/// The recorded functions that fit each symbol, of which there is at least one.
fn identify<'a>(
    arch: Arch,
    text: &[u8],
    address_map: &[u8],
    symbols: &[Symbol],
    recorded: &'a [Blob],
) -> Option<Vec<Vec<&'a Blob>>> {
    // Functions may have the same code and other metadata, and a size has a list of each kind of code.
    let (mut seen, mut twins, mut by_size) =
        (HashSet::new(), HashMap::<_, Vec<_>>::new(), HashMap::<_, (usize, Vec<_>)>::new());
    for blob in recorded.iter().filter(|&blob| seen.insert(&blob[..])) {
        let pattern = Pattern::of(blob).ok()?;
        let own = twins.entry(pattern.bytes).or_default();
        own.push(blob);
        if own.len() == 1 {
            by_size.entry(pattern.bytes.len()).or_default().1.push(pattern);
        }
    }
    let identify = |symbol: &Symbol| {
        // Each thread records in the order of the text, so the next is seldom far from the last.
        let ((last, patterns), code) =
            (by_size.get_mut(&symbol.stock.len())?, text.get(symbol.stock.start as usize..)?);
        *last =
            (*last..patterns.len()).chain(0..*last).find(|&index| patterns[index].starts(code))?;
        let twins = &twins[patterns[*last].bytes];
        let fitting = twins.iter().copied().filter(|blob| {
            twins.len() == 1
                || (has_locations_of(blob, symbol.stock.start, address_map)
                    && has_calls_of(arch, blob, symbol.stock.start, text, symbols))
        });
        Some(Vec::from_iter(fitting)).filter(|it| !it.is_empty())
    };
    symbols.iter().map(identify).collect()
}

/// For each source location in `blob`, what Wasmtime must have added to it if that function lies at `address`.
fn bases(blob: &[u8], address: u32, address_map: &[u8]) -> Vec<Option<u32>> {
    let ranges = Mirror::read(blob).map(|mirror| mirror.source_ranges).unwrap_or_default();
    let base = |(start, _, location): (u32, u32, u32)| {
        let mapped = wasmtime_environ::lookup_file_pos(address_map, (address + start) as usize);
        mapped?.file_offset().map(|offset| offset.wrapping_sub(location))
    };
    ranges.into_iter().filter(|range| range.2 != u32::MAX).map(base).collect()
}

/// The offset in the Wasm that the source locations of the function at `address` count from.
pub(super) fn base_of(blob: &[u8], address: u32, address_map: &[u8]) -> Option<u32> {
    *bases(blob, address, address_map).first()?
}

/// Whether the source locations in `blob` lie as far apart as those that Wasmtime mapped at `address`.
fn has_locations_of(blob: &[u8], address: u32, address_map: &[u8]) -> bool {
    bases(blob, address, address_map).array_windows().all(|[first, second]| first == second)
}

/// Whether two calls in `blob` name one callee just where those at `address` in `text` lead to one.
fn has_calls_of(arch: Arch, blob: &[u8], address: u32, text: &[u8], symbols: &[Symbol]) -> bool {
    let Ok(head) = Head::read(blob) else { return false };
    let (mut callees, mut names) = (HashMap::new(), HashMap::new());
    head.relocs.iter().all(|reloc| {
        let FinalizedRelocTarget::ExternalName(ExternalName::User(name)) = reloc.target else {
            return true;
        };
        let callee = locate::callee(arch, text, address + reloc.offset);
        // Calls to one function may go through different veneers, so those say nothing.
        if symbols.binary_search_by_key(&callee, |it| Some(it.stock.start)).is_err() {
            return true;
        }
        *callees.entry(name).or_insert(callee) == callee
            && *names.entry(callee).or_insert(name) == name
    })
}

fn differ_only_in_base(first: &Blob, second: &Blob) -> bool {
    are_alike_after(first, second, |mirror| {
        let mut located =
            mirror.source_ranges.iter_mut().filter(|range| range.2 != u32::MAX).peekable();
        let base = located.peek().map_or(0, |range| range.2);
        located.for_each(|range| range.2 = range.2.wrapping_sub(base));
    })
}

#[cfg(test)]
mod tests {
    use crate::wasmtime::{Identities, Recording};
    use crate::{Detail, Policy};

    /// Twins with other source locations, twins with other calls, trampolines, start-up code and builtins.
    const MODULE: &str = r#"(module (import "a" "b" (func (param f32))) (memory 1) (table 1 funcref) (data (i32.const 0) "x")
        (func (export "a") (result i32) (memory.grow (i32.const 1)))
        (func (param i32) (result i32) (i32.load (local.get 0)))
        (func (export "c") (param i32) (result i32) local.get 0 i32.load nop nop)
        (func (call 5) (call 5)) (func (call 4) (call 5))
        (func (memory.fill (i32.const 0) (i32.const 0) (memory.size)) (call_indirect (i32.const 0))))"#;

    #[test]
    fn twins_are_told_apart_by_where_their_locations_start() {
        // The constant that is dropped is the first instruction, and the load lies further from it in one.
        let twin = |gap| {
            format!("(func (param i32) (result i32) i32.const 0 drop {gap} local.get 0 i32.load)")
        };
        let wasm = wat::parse_str(format!("(module (memory 1) {} {})", twin(""), twin("nop nop")))
            .unwrap();
        let policy = "--preset=fit".parse::<Policy>().unwrap();
        let record = |threads| {
            Recording::new(wasmtime::Config::new().parallel_compilation(threads), &wasm).unwrap()
        };
        let expected = record(false).finish(&policy, Detail::Sizes).unwrap().bytes;
        rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap().install(|| {
            let mut recording = record(true);
            assert!(recording.precompile(&policy, Detail::Sizes).unwrap().bytes == expected);
            // With no key to go by and the twins' places taken for each other's, only the bases show it.
            let (mut wrong, right) = (record(false), record(false).blobs);
            wrong.blobs.swap(0, 1);
            let lookups = wrong.blobs.iter().map(|blob| (blob.clone(), true)).collect();
            wrong.identities = Identities::new(Vec::new(), lookups).into();
            let base = super::base_of(&right[1], wrong.symbols[0].stock.start, &wrong.address_map);
            assert!(wrong.precompile(&policy, Detail::Sizes).unwrap().bytes != expected);
            wrong.bases = std::sync::Arc::new([(0, base)].into());
            assert!(wrong.finish(&policy, Detail::Sizes).is_err());
        });
    }

    #[test]
    fn a_guess_holds_and_a_wrong_one_is_mended() {
        let (wasm, policy) = (
            wat::parse_str(MODULE).unwrap(),
            "--preset=fit -malign-functions=6".parse::<Policy>().unwrap(),
        );
        let record = |threads| {
            Recording::new(wasmtime::Config::new().parallel_compilation(threads), &wasm).unwrap()
        };
        let expected = record(false).finish(&policy, Detail::Sizes).unwrap().bytes;
        rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap().install(|| {
            for swapped in [None, Some([0, 1]), Some([2, 3])] {
                let mut recording = record(true);
                let learnt = recording.learnt.clone().unwrap();
                swapped.into_iter().for_each(|[first, second]| recording.blobs.swap(first, second));
                let lookups = recording.blobs.iter().map(|blob| (blob.clone(), true)).collect();
                recording.identities =
                    Identities::new(recording.identities.recorded(), lookups).into();
                assert!(recording.finish(&policy, Detail::Sizes).unwrap().bytes == expected);
                assert_eq!(learnt.get().is_some(), swapped.is_some());
            }
        });
    }
}
