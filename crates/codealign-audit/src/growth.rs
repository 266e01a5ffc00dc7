//! Why one build is larger than another: by section, by cause and by function.

pub use crate::symbol_sizes::{Contents, by_symbol};
use crate::{Account, Audit, Subject};
use anyhow::Result;
use codealign_core::{Cause, FunctionReport, names};
use foldhash::{HashMap, HashMapExt};
use object::{Object, ObjectSection};
use rayon::prelude::*;
use serde::Serialize;
use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Something whose size changed.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Change {
    /// What it is.
    pub name: String,
    /// Its size before; 0 if it is new. A function's includes its gap.
    pub old_bytes: u64,
    /// Its size after.
    pub new_bytes: u64,
    /// For a function, how much of the change is padding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub padding_change: Option<i64>,
}

impl Change {
    /// A change from one size to another.
    pub fn new(name: impl Into<String>, [old_bytes, new_bytes]: [u64; 2]) -> Self {
        Self { name: name.into(), old_bytes, new_bytes, padding_change: None }
    }

    /// How much it grew.
    pub fn growth(&self) -> i64 {
        self.new_bytes as i64 - self.old_bytes as i64
    }

    /// All of `changes` as one.
    pub fn sum(name: String, changes: &[Self]) -> Self {
        Self {
            name,
            old_bytes: changes.iter().map(|it| it.old_bytes).sum(),
            new_bytes: changes.iter().map(|it| it.new_bytes).sum(),
            padding_change: changes.iter().map(|it| it.padding_change).sum(),
        }
    }
}

/// Keeps what changed, the largest change first.
pub(crate) fn rank(changes: impl Iterator<Item = Change>) -> Vec<Change> {
    let has_changed = |it: &Change| it.growth() != 0 || it.padding_change.is_some_and(|by| by != 0);
    let mut changes: Vec<_> = changes.filter(has_changed).collect();
    let key = |it: &Change| Reverse(it.growth().unsigned_abs());
    changes.par_sort_unstable_by(|a, b| key(a).cmp(&key(b)).then_with(|| a.name.cmp(&b.name)));
    changes
}

/// The sections that changed, text or not. Those of one name are summed.
pub fn by_section(subjects: [&Subject; 2]) -> Result<Vec<Change>> {
    let mut sizes: BTreeMap<String, [u64; 2]> = BTreeMap::new();
    for (side, subject) in subjects.into_iter().enumerate() {
        for file in subject.members()?.iter().filter_map(|member| member.file.as_ref()) {
            for section in file.sections() {
                let name = String::from_utf8_lossy(section.name_bytes().unwrap_or_default());
                let size = &mut sizes.entry(family(&name).to_owned()).or_default()[side];
                // A damaged header may claim any size, and sums and differences must not overflow.
                *size = size.saturating_add(section.size()).min(i64::MAX as u64 >> 20);
            }
        }
    }
    Ok(rank(sizes.into_iter().map(|(name, sizes)| Change::new(name, sizes))))
}

/// The section that a linker would put a function's or a variable's own section in.
fn family(name: &str) -> &str {
    let families =
        [".text", ".rela.text", ".rodata", ".data.rel.ro", ".data", ".bss", ".gcc_except_table"];
    families
        .into_iter()
        .find(|it| name.strip_prefix(it).is_some_and(|rest| rest.starts_with('.')))
        .unwrap_or(name)
}

/// The kinds of text that changed. Their changes add up to the text's.
pub fn by_cause(accounts: [&Account; 2]) -> Vec<Change> {
    let kinds = [
        Change::new("code", accounts.map(|it| it.code_bytes)),
        Change::new("data in the text", accounts.map(|it| it.data_bytes)),
        Change::new("unknown", accounts.map(|it| it.unknown_bytes)),
    ];
    let padding = Cause::ALL.map(|cause| {
        Change::new(
            format!("padding: {cause}"),
            accounts.map(|it| it.padding_by_cause.0[cause as usize]),
        )
    });
    rank(kinds.into_iter().chain(padding))
}

/// The functions that changed in size or padding. Those of one name are summed, and so are those
/// with none.
pub fn by_function(audits: [&Audit; 2]) -> Vec<Change> {
    by_name(audits, names::readable)
}

/// The same for whole packages.
pub fn by_package(audits: [&Audit; 2]) -> Vec<Change> {
    by_name(audits, |symbol| crate::package(symbol).into())
}

fn by_name(audits: [&Audit; 2], name_of: fn(&str) -> Cow<str>) -> Vec<Change> {
    let mut by_symbol: HashMap<&str, [[u64; 2]; 2]> = HashMap::new();
    for (side, audit) in audits.into_iter().enumerate() {
        for (_, function) in audit.functions() {
            let [sizes, pads] = by_symbol.entry(identity(function)).or_default();
            let totals = Account::of(function).totals;
            sizes[side] += totals.text_bytes;
            pads[side] += totals.padding_bytes;
        }
    }
    let changed = by_symbol
        .into_par_iter()
        .filter(|(_, [sizes, pads])| sizes[0] != sizes[1] || pads[0] != pads[1]);
    let changed: Vec<_> = changed.map(|(symbol, sums)| (name_of(symbol), sums)).collect();
    let mut by_name: HashMap<Cow<str>, [[u64; 2]; 2]> = HashMap::with_capacity(changed.len());
    for (name, sums) in changed {
        let totals = by_name.entry(name).or_default().as_flattened_mut();
        totals.iter_mut().zip(sums.as_flattened()).for_each(|(total, sum)| *total += sum);
    }
    rank(by_name.into_iter().map(|(name, [sizes, [old, new]])| Change {
        padding_change: Some(new as i64 - old as i64),
        ..Change::new(name, sizes)
    }))
}

/// A function's symbol without an address or an index, which is no part of what it is.
pub(crate) fn identity(function: &FunctionReport) -> &str {
    let symbol = &function.name;
    match symbol.strip_prefix('[').and_then(|name| name.split_once(" at 0x")) {
        Some((section, _)) if section != "function" => "[other text]",
        _ if !names::is_named(symbol) => "[unnamed functions]",
        _ if names::is_numbered_glue(symbol) => "[trampolines]",
        _ => without_clone_suffix(names::undecorated(symbol)),
    }
}

/// GCC numbers the copies and the parts of a function that it makes, such as `scan.constprop.0`. Whether it makes
/// one changes with any edit.
pub(crate) fn without_clone_suffix(symbol: &str) -> &str {
    const KINDS: [&str; 5] = ["constprop.", "isra.", "part.", "lto_priv.", "specialized."];
    let is_suffix = |&(at, _): &(usize, &str)| {
        let number = KINDS.iter().find_map(|kind| symbol[at + 1..].strip_prefix(kind));
        number.is_some_and(|it| it.starts_with(|first: char| first.is_ascii_digit()))
    };
    symbol.match_indices('.').find(is_suffix).map_or(symbol, |(at, _)| &symbol[..at])
}
