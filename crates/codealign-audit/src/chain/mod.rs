//! Follows alignments from the compiler to the running process, and names the stage that
//! lost each one.
//!
//! Every judgement is of a real offset or address. A header that claims an alignment proves
//! nothing: GNU ld keeps `2**6` on a section whose contents `SUBALIGN(4)` has packed.

mod demands;
mod process;
mod sections;

use crate::kinds::arch_of;
use crate::subject::Member;
use crate::{Subject, demangle};
use anyhow::{Result, ensure};
use codealign_core::{Boundary, Policy};
use demands::{Demand, Demands};
use object::{Object, ObjectKind, ObjectSegment};
pub use process::executable_of;
pub use sections::SectionLine;
use serde::Serialize;
use std::collections::{HashMap, HashSet};
use std::fmt;

/// A stage of the toolchain, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// It chooses offsets within a section.
    Compiler,
    /// It declares the section's alignment.
    Object,
    /// With no object to look at, the two cannot be told apart.
    CompilerOrLinker,
    /// It chooses addresses and `p_align`, and with LTO generates the code too.
    Linker,
    /// It chooses the load address.
    Loader,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Compiler => "compiler",
            Self::Object => "object",
            Self::CompilerOrLinker => "compiler or linker",
            Self::Linker => "linker",
            Self::Loader => "loader",
        })
    }
}

/// One alignment that did not survive.
#[derive(Clone, Debug, Serialize)]
pub struct Loss {
    /// The first stage at which it no longer holds.
    pub stage: Stage,
    /// The file in which that shows.
    pub file: String,
    /// The symbol, demangled.
    pub symbol: String,
    /// What was to be aligned, and what was found.
    pub detail: String,
}

/// The result of following the chain.
#[derive(Debug, Default, Serialize)]
pub struct Chain {
    /// The number of alignments judged in each file, and in the process.
    pub checked: Vec<(String, usize)>,
    /// Those that were lost, earliest stage first.
    pub losses: Vec<Loss>,
    /// The sections that hold symbols.
    pub sections: Vec<SectionLine>,
    /// Whether there was a flag or a linked file to judge by. If not, the sections are only listed.
    pub could_break: bool,
    /// Remarks on how the files were judged.
    pub notes: Vec<String>,
    /// What was asked about and could not be judged. With any, the chain is not shown to hold.
    pub unexamined: Vec<String>,
}

/// What the objects hand on to the linker.
#[derive(Default)]
struct Promises {
    /// The alignment that each symbol's offset and section give it; the least, if names repeat.
    symbols: HashMap<String, u64>,
    /// Symbols whose loss has been put down to an earlier stage.
    lost: HashSet<String>,
    has_objects: bool,
    has_bitcode: bool,
}

/// `2**N`, as objdump writes an alignment.
pub fn power(alignment: u64) -> String {
    format!("2**{}", alignment.max(1).ilog2())
}

/// The alignment of `address`. Zero lies on every boundary that a section can have.
fn alignment_of(address: u64) -> u64 {
    1 << address.trailing_zeros().min(32)
}

/// Follows `required` and every declared alignment through `subjects`, which are objects,
/// archives and linked files, and into process `pid`. Only symbols that pass `filter` count.
pub fn follow(
    subjects: &[Subject],
    required: &Policy,
    pid: Option<u32>,
    filter: crate::Filter,
) -> Result<Chain> {
    let mut follower = Follower {
        required,
        filter,
        chain: Chain::default(),
        promises: Promises::default(),
        misses: None,
    };
    let mut linked = Vec::new();
    for subject in subjects {
        for Member { name, file } in subject.members()? {
            match file {
                None => follower.promises.has_bitcode = true,
                Some(file) if file.kind() == ObjectKind::Relocatable => {
                    follower.object(&name, &file)?
                }
                Some(file) => linked.push((subject, name, file)),
            }
        }
    }
    ensure!(
        !linked.is_empty() || follower.promises.has_objects,
        "an object for LTO has no machine code yet: name the linked file too"
    );
    follower.chain.could_break = !linked.is_empty() || *required != Policy::default();
    let mut is_running = false;
    for (subject, name, file) in linked {
        let bias =
            pid.map(|pid| process::load_bias(pid, subject.path(), &file)).transpose()?.flatten();
        is_running |= bias.is_some();
        follower.linked(&name, &file, pid.zip(bias))?;
    }
    ensure!(
        is_running || pid.is_none(),
        "process {} has none of these files loaded",
        pid.unwrap_or_default()
    );
    follower.chain.unexamined.extend(follower.misses.into_iter().flatten());
    let has_checked = follower.chain.checked.iter().any(|(_, count)| *count > 0);
    if !has_checked {
        let reason = "nothing was checked: no symbol here matches, and has an alignment to keep";
        follower.chain.unexamined.push(reason.into());
    }
    follower.chain.losses.sort_by_key(|loss| loss.stage);
    Ok(follower.chain)
}

struct Follower<'a> {
    required: &'a Policy,
    filter: crate::Filter<'a>,
    chain: Chain,
    promises: Promises,
    /// The `--for` flags that no file so far has a function for.
    misses: Option<Vec<String>>,
}

impl Follower<'_> {
    /// What the flags ask of those symbols of `file` that pass the filter and are `wanted`.
    fn demands(
        &mut self,
        name: &str,
        file: &object::File,
        wanted: impl Fn(&Promises, &str) -> bool,
    ) -> Result<Vec<Demand>> {
        let Demands { mut demands, unread, coverage } = demands::of_policy(file, self.required)?;
        let misses: Vec<_> = coverage.misses().collect();
        self.misses.get_or_insert_with(|| misses.clone()).retain(|miss| misses.contains(miss));
        let counts =
            |symbol: &str| wanted(&self.promises, symbol) && crate::passes(self.filter, symbol);
        let unread: Vec<_> = unread.iter().filter(|symbol| counts(symbol)).collect();
        if let Some(first) = unread.first() {
            let first = demangle(first);
            let more = unread.len() - 1;
            self.chain.unexamined.push(format!(
                "{name}: {first} and {more} more could not be read, so the flags may not hold there"
            ));
        }
        let note = format!(
            "{:?} code is not decoded, so only its symbols are judged",
            file.architecture()
        );
        if arch_of(file).is_none() && !self.chain.notes.contains(&note) {
            self.chain.notes.push(note);
        }
        demands.retain(|demand| counts(&demand.symbol));
        self.chain.sections.extend(sections::describe(name, file));
        Ok(demands)
    }

    fn lose(&mut self, stage: Stage, file: &str, demand: &Demand, found: String) {
        let detail = format!("{} {}, but {found}", demand.what, demand.need());
        self.chain.losses.push(Loss {
            stage,
            file: file.to_owned(),
            symbol: demangle(&demand.symbol),
            detail,
        });
    }

    fn object(&mut self, name: &str, file: &object::File) -> Result<()> {
        self.promises.has_objects = true;
        let mut declared = 0;
        for symbol in sections::placed_symbols(file) {
            declared += usize::from(crate::passes(self.filter, &symbol.name));
            let alignment = alignment_of(symbol.address).min(symbol.section_alignment);
            let promise = self.promises.symbols.entry(symbol.name).or_insert(alignment);
            *promise = alignment.min(*promise);
        }
        let demands = self.demands(name, file, |_, _| true)?;
        for demand in &demands {
            let (stage, found) = if !demand.holds(0) {
                (
                    Stage::Compiler,
                    format!(
                        "its offset {:#x} is on {}",
                        demand.address,
                        power(alignment_of(demand.address))
                    ),
                )
            } else if demand.section_alignment < demand.boundary {
                (
                    Stage::Object,
                    format!("its section declares only {}", power(demand.section_alignment)),
                )
            } else {
                continue;
            };
            self.lose(stage, name, demand, found);
            self.promises.lost.insert(demand.symbol.clone());
        }
        let count = if *self.required == Policy::default() { declared } else { demands.len() };
        self.chain.checked.push((name.to_owned(), count));
        Ok(())
    }

    fn linked(
        &mut self,
        name: &str,
        file: &object::File,
        process: Option<(u32, u64)>,
    ) -> Result<()> {
        // With objects to go by, the rest is someone else's code, built with other flags.
        let is_ours = |Promises { symbols, lost, has_objects, has_bitcode }: &Promises,
                       symbol: &str| {
            let is_unseen = (*has_bitcode || !has_objects) && !demands::is_runtime(symbol);
            (symbols.contains_key(symbol) || is_unseen) && !lost.contains(symbol)
        };
        let mut demands = self.demands(name, file, is_ours)?;
        let symbols = &self.promises.symbols;
        if self.promises.has_objects
            && !sections::placed_symbols(file).any(|it| symbols.contains_key(&it.name))
        {
            let reason = "it has none of the objects' symbols, and may be stripped";
            self.chain.unexamined.push(format!("nothing was checked in {name}: {reason}"));
        }
        let promised = demands::of_promises(file, symbols, &demands);
        demands.extend(
            promised.into_iter().filter(|demand| crate::passes(self.filter, &demand.symbol)),
        );

        let segments: Vec<_> = file
            .segments()
            .map(|segment| {
                (
                    segment.address()..segment.address().saturating_add(segment.size()),
                    segment.align(),
                )
            })
            .collect();
        for demand in &demands {
            let has_object = self.promises.symbols.contains_key(&demand.symbol);
            let segment = segments
                .iter()
                .find(|(range, _)| range.contains(&demand.address))
                .map(|&(_, alignment)| alignment);
            // The loader puts a file on a page at least, whatever its segments ask.
            let weak_segment = segment.filter(|&alignment| {
                file.kind() == ObjectKind::Dynamic
                    && alignment.max(Boundary::MAX.bytes().into()) < demand.boundary
            });
            let at = |address: u64| {
                format!("its address {address:#x} is on {}", power(alignment_of(address)))
            };
            match (demand.holds(0), weak_segment, process) {
                (false, ..) if has_object => {
                    self.lose(Stage::Linker, name, demand, at(demand.address))
                }
                (false, ..) if self.promises.has_bitcode => self.lose(
                    Stage::Linker,
                    name,
                    demand,
                    format!("{}, in code generated at link time (LTO)", at(demand.address)),
                ),
                (false, ..) => self.lose(Stage::CompilerOrLinker, name, demand, at(demand.address)),
                (_, Some(alignment), _) => self.lose(
                    Stage::Linker,
                    name,
                    demand,
                    format!("its segment's p_align is {}", power(alignment)),
                ),
                (_, _, Some((pid, bias))) if !demand.holds(bias) => self.lose(
                    Stage::Loader,
                    &format!("process {pid}"),
                    demand,
                    at(demand.address.wrapping_add(bias)),
                ),
                _ => {}
            }
        }
        self.chain.checked.push((name.to_owned(), demands.len()));
        self.chain.checked.extend(process.map(|(pid, bias)| {
            (format!("process {pid}, which has it at {bias:#x}"), demands.len())
        }));
        Ok(())
    }
}
