//! The places in a file that must be aligned.

use super::sections::placed_symbols;
use crate::Section;
use crate::kinds::arch_of;
use crate::lift::Lifter;
use anyhow::Result;
use codealign_core::front_end::Surveyor;
use codealign_core::{
    Arch, Boundary, Cfg, Coverage, Detail, Extent, FunctionReport, Policy, Request, Rules, Setting,
};
use std::collections::{HashMap, HashSet};

/// One place that must be aligned.
pub(super) struct Demand {
    pub symbol: String,
    pub what: String,
    pub address: u64,
    pub boundary: u64,
    condition: Condition,
    pub section_alignment: u64,
}

/// What a demand asks of its address.
#[derive(Clone, Copy)]
enum Condition {
    /// To lie on the boundary.
    On,
    /// The same, unless that would take over `most` bytes from `free`, where what precedes ends.
    OnWithin { free: u64, most: u32 },
    /// That `span` bytes from it touch no more than this many lines of the boundary's size.
    Touches { span: u64, lines: u64 },
}

/// What some flags ask of a file.
#[derive(Default)]
pub(super) struct Demands {
    pub demands: Vec<Demand>,
    /// The symbols of which they may ask more than could be seen.
    pub unread: Vec<String>,
    /// Whether each `--for` has met a function.
    pub coverage: Coverage,
}

impl Demand {
    /// Whether it is met, or exempt by its max skip, in a file loaded at `bias`.
    pub fn holds(&self, bias: u64) -> bool {
        let gap = |address: u64| address.wrapping_add(bias).wrapping_neg() % self.boundary;
        match self.condition {
            Condition::On => gap(self.address) == 0,
            Condition::OnWithin { free, most } => gap(self.address) == 0 || gap(free) > most.into(),
            Condition::Touches { span, lines } => {
                (self.address.wrapping_add(bias) % self.boundary + span).div_ceil(self.boundary)
                    <= lines
            }
        }
    }

    pub fn need(&self) -> String {
        match self.condition {
            Condition::Touches { .. } => {
                format!("must keep clear of {}", super::power(self.boundary))
            }
            _ => format!("needs {}", super::power(self.boundary)),
        }
    }
}

/// Start-up code and stubs that the toolchain adds, which no flag of the user's reaches.
pub(super) fn is_runtime(symbol: &str) -> bool {
    const NAMES: &str = "_start _init _fini __wrap_main deregister_tm_clones register_tm_clones __do_global_dtors_aux \
        frame_dummy call_weak_fn __libc_csu_init __libc_csu_fini _dl_relocate_static_pie atexit __stack_chk_fail_local";
    NAMES.split_whitespace().any(|name| name == symbol) || symbol.starts_with("__aarch64_")
}

/// What `policy` asks of the code in `file`.
pub(super) fn of_policy(file: &object::File, policy: &Policy) -> Result<Demands> {
    // Only what the flags say is required, and the peers' presets; not a target's `stock`.
    let mut policy = policy.clone();
    policy.default_to_no_preset();
    let rules = policy.resolve_for_binary(arch_of(file).unwrap_or(Arch::X86_64))?.unchecked();
    let mut coverage = Coverage::new(&rules);
    for symbol in placed_symbols(file).filter(|symbol| rules.has_overrides() && symbol.is_function)
    {
        coverage.count(&FunctionReport::bare(&symbol.name, 0));
    }
    if arch_of(file).is_none() {
        let functions = placed_symbols(file)
            .filter(|it| it.is_function && rules.for_function(&it.name).looks_inside_functions());
        return Ok(Demands {
            demands: of_symbols(file, &rules),
            unread: functions.map(|it| it.name).collect(),
            coverage,
        });
    }
    let mut surveyor = Surveyor::default();
    let mut lifter = Lifter::default();
    let mut all = Demands { coverage, ..Demands::default() };
    let asks =
        rules.has_overrides() || rules.looks_inside_functions() || !rules.requests().is_empty();
    let is_the_linkers =
        |section: &Section| section.is_stubs || [".init", ".fini"].contains(&&*section.name);
    for section in Section::all_of("", file, None, None, None)?
        .iter()
        .filter(|section| asks && !is_the_linkers(section))
    {
        // The cold part that GCC splits off is no function, and has no entry to align.
        for stretch in
            section.stretches.iter().filter(|stretch| !stretch.extent.name.contains(".cold"))
        {
            let rules = &*rules.for_function(&stretch.extent.name);
            let symbol = section.name_of(stretch);
            let address = section.address + stretch.extent.range.start as u64;
            let is_lifted = stretch.is_function && section.lift(stretch, &mut lifter).is_ok();
            let found = is_lifted
                .then(|| of_function(&mut surveyor, &lifter.cfg, rules, address, stretch.gap))
                .flatten();
            if found.is_none() && (rules.looks_inside_functions() || !stretch.is_function) {
                all.unread.push(symbol.clone());
            }
            let entry = if stretch.is_function { entry_request(rules) } else { None };
            let entry = || {
                Vec::from_iter(entry.map(|it| Asked {
                    what: "the function".into(),
                    offset: 0,
                    boundary: it.boundary,
                    condition: Condition::On,
                }))
            };
            all.demands.extend(found.unwrap_or_else(entry).into_iter().map(
                |Asked { what, offset, boundary, condition }| Demand {
                    symbol: symbol.clone(),
                    what,
                    address: address + u64::from(offset),
                    boundary: boundary.bytes().into(),
                    condition,
                    section_alignment: section.alignment.bytes().into(),
                },
            ));
        }
    }
    Ok(all)
}

/// A demand on a place that is known by its offset in its function.
struct Asked {
    what: String,
    offset: u32,
    boundary: Boundary,
    condition: Condition,
}

/// What `rules` ask of each place in a function, by the bytes that it has; `None` if it does not
/// decode.
fn of_function(
    surveyor: &mut Surveyor,
    cfg: &Cfg,
    rules: &Rules,
    address: u64,
    gap: u32,
) -> Option<Vec<Asked>> {
    let requests = surveyor.demands(cfg, rules).ok()?;
    let report = surveyor.survey(cfg, Detail::Pads);
    let of_request = |(offset, request): (u32, Request)| {
        let pad = report.pads.binary_search_by_key(&offset, |pad| pad.offset + pad.len);
        let padding = if offset == 0 { gap } else { pad.map_or(0, |index| report.pads[index].len) };
        let condition = match (request.extent, request.max_skip) {
            // A branch may not end on the boundary either, so it counts a byte longer.
            (Extent::Clear(end), _) => {
                Condition::Touches { span: u64::from(end - offset) + 1, lines: 1 }
            }
            (_, Some(most)) => {
                Condition::OnWithin { free: address + u64::from(offset) - u64::from(padding), most }
            }
            (_, None) => Condition::On,
        };
        let what = match request.setting {
            Setting::Branches => format!("the branch at +{offset:#x}"),
            _ if offset == 0 => "the function".to_owned(),
            Setting::Loops => format!("the loop at +{offset:#x}"),
            _ => format!("the block at +{offset:#x}"),
        };
        Asked { what, offset, boundary: request.boundary, condition }
    };
    let asked = requests.into_iter().filter(|(_, request)| request.setting != Setting::Required);
    let fitted = rules.fitted_loops().into_iter().flat_map(|(line, most)| {
        report.loops.iter().filter(move |found| found.size <= most).map(move |found| {
            let lines = found.size.div_ceil(line.bytes()).into();
            let what = format!("the loop at +{:#x}", found.offset);
            let condition = Condition::Touches { span: found.span.into(), lines };
            Asked { what, offset: found.offset, boundary: line, condition }
        })
    });
    Some(asked.map(of_request).chain(fitted).collect())
}

/// The one request on a function that can be judged without decoding it.
fn entry_request(rules: &Rules) -> Option<Request> {
    Some(rules.function_floor()).filter(|&floor| floor > Boundary::NONE).map(Request::new)
}

fn of_symbols(file: &object::File, rules: &Rules) -> Vec<Demand> {
    let functions = placed_symbols(file).filter(|symbol| symbol.is_function);
    functions
        .filter_map(|symbol| {
            Some(Demand {
                boundary: entry_request(&rules.for_function(&symbol.name))?.boundary.bytes().into(),
                symbol: symbol.name,
                what: "the function".into(),
                address: symbol.address,
                condition: Condition::On,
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
            condition: Condition::On,
            section_alignment: symbol.section_alignment,
        })
    };
    placed_symbols(file).filter_map(demand).collect()
}
