//! The places in a file that must be aligned.

use super::sections::placed_symbols;
use crate::Section;
use crate::subject::arch_of;
use anyhow::Result;
use codealign_core::{
    Aligner, Arch, Boundary, Code, Detail, Policy, Request, Rules, Setting, Start,
};
use std::collections::{HashMap, HashSet};

/// One place that must be aligned.
pub(super) struct Demand {
    pub symbol: String,
    pub what: String,
    pub address: u64,
    pub boundary: u64,
    /// The end of whatever comes before it, and the most padding that it may take.
    skip: Option<(u64, u32)>,
    pub section_alignment: u64,
}

impl Demand {
    /// Whether it is met, or excused by its max skip, in a file loaded at `bias`.
    pub fn holds(&self, bias: u64) -> bool {
        let gap = |address: u64| address.wrapping_add(bias).wrapping_neg() % self.boundary;
        gap(self.address) == 0 || self.skip.is_some_and(|(free, most)| gap(free) > most.into())
    }
}

/// Start-up code and stubs that the toolchain adds, which no flag of the user's reaches.
pub(super) fn is_runtime(symbol: &str) -> bool {
    const NAMES: &str = "_start _init _fini __wrap_main deregister_tm_clones register_tm_clones __do_global_dtors_aux \
        frame_dummy call_weak_fn __libc_csu_init __libc_csu_fini _dl_relocate_static_pie atexit __stack_chk_fail_local";
    NAMES.split_whitespace().any(|name| name == symbol) || symbol.starts_with("__aarch64_")
}

/// What `policy` asks of the code in `file`.
pub(super) fn of_policy(file: &object::File, policy: &Policy) -> Result<Vec<Demand>> {
    // Only what the flags say is required, and the peers' presets; not a target's `stock`.
    let mut policy = policy.clone();
    policy.default_to_no_preset();
    let rules = policy.resolve_for_binary(arch_of(file).unwrap_or(Arch::X86_64))?.unchecked();
    if arch_of(file).is_none() {
        return Ok(of_symbols(file, &rules));
    }
    let (mut aligner, mut code, mut demands) = (Aligner::default(), Code::default(), Vec::new());
    for section in Section::all_of("", file, None)?
        .iter()
        .filter(|section| !section.name.starts_with(".plt") && section.name != ".iplt")
    {
        // The cold part that GCC splits off is no function, and has no entry to align.
        for piece in section
            .pieces
            .iter()
            .filter(|piece| piece.is_function && !piece.extent.name.contains(".cold"))
        {
            section.describe(piece, &mut code);
            let address = section.address + piece.extent.range.start as u64;
            let (requests, pads) = match aligner.align(&code, &rules, Start::At(address)) {
                Ok(aligned) => (aligned.requests.clone(), aligner.survey(&code, Detail::Pads).pads),
                Err(_) => {
                    (Vec::from_iter(entry_request(&rules).map(|request| (0, request))), Vec::new())
                }
            };
            for (offset, request) in
                requests.into_iter().filter(|(_, request)| request.setting != Setting::Required)
            {
                let pad = pads
                    .binary_search_by_key(&offset, |pad| pad.offset + pad.len)
                    .map_or(0, |index| pads[index].len);
                let (address, padding) =
                    (address + u64::from(offset), if offset == 0 { piece.gap } else { pad });
                let what = match request.setting {
                    _ if offset == 0 => "the function".to_owned(),
                    Setting::Loops => format!("the loop at +{offset:#x}"),
                    _ => format!("the block at +{offset:#x}"),
                };
                let skip = request.max_skip.map(|most| (address - u64::from(padding), most));
                demands.push(Demand {
                    symbol: section.name_of(piece),
                    what,
                    address,
                    boundary: request.boundary.bytes().into(),
                    skip,
                    section_alignment: section.alignment.bytes().into(),
                });
            }
        }
    }
    Ok(demands)
}

/// The one request on a function that can be judged without decoding it.
fn entry_request(rules: &Rules) -> Option<Request> {
    Some(rules.function_floor()).filter(|&floor| floor > Boundary::NONE).map(Request::new)
}

fn of_symbols(file: &object::File, rules: &Rules) -> Vec<Demand> {
    let boundary = entry_request(rules).map(|request| u64::from(request.boundary.bytes()));
    let functions = placed_symbols(file).filter(|symbol| symbol.is_function);
    functions
        .filter_map(|symbol| {
            Some(Demand {
                symbol: symbol.name,
                what: "the function".into(),
                address: symbol.address,
                boundary: boundary?,
                skip: None,
                section_alignment: symbol.section_alignment,
            })
        })
        .collect()
}

/// What the objects promised of the symbols in the linked `file`, beyond the `known` demands.
/// A name that repeats there may be someone else's, and is left out.
pub(super) fn of_promises(
    file: &object::File,
    promises: &HashMap<String, u64>,
    known: &[Demand],
) -> Vec<Demand> {
    let known: HashSet<_> = known.iter().map(|demand| demand.address).collect();
    let mut counts: HashMap<_, u32> = HashMap::new();
    placed_symbols(file).for_each(|symbol| *counts.entry(symbol.name).or_default() += 1);
    let demand = |symbol: super::sections::PlacedSymbol| {
        let boundary = *promises.get(&symbol.name).filter(|&&boundary| {
            boundary > 1 && counts[&symbol.name] == 1 && !known.contains(&symbol.address)
        })?;
        let what = format!(
            "as its object declares, the {}",
            if symbol.is_function { "function" } else { "data" }
        );
        Some(Demand {
            symbol: symbol.name,
            what,
            address: symbol.address,
            boundary,
            skip: None,
            section_alignment: symbol.section_alignment,
        })
    };
    placed_symbols(file).filter_map(demand).collect()
}
