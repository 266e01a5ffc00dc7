//! Compares the listings of two builds.
//!
//! The lines that are compared hold no addresses, so code that only moved is equal. Where it
//! lies against 32- and 64-byte boundaries is kept beside each line.

use crate::growth::identity;
use crate::listing::{Item, Text};
use crate::{Audit, Section, demangle};
use codealign_core::{CACHE_LINE, FunctionReport};
use rayon::prelude::*;
use serde::Serialize;
use similar::{Algorithm, ChangeTag};
use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

/// A function whose listing changed, came or went.
#[derive(Debug, Serialize)]
pub struct FunctionDiff {
    /// Its name, demangled.
    pub name: String,
    /// Its row in the table by function, which those with no name share.
    pub group: String,
    /// Its size with its gap, before; 0 if it is new.
    pub old_bytes: u32,
    /// The same, after.
    pub new_bytes: u32,
    /// The changes, each with its context.
    pub hunks: Vec<Vec<DiffLine>>,
}

/// One line of a hunk.
#[derive(Debug, Serialize)]
pub struct DiffLine {
    /// `-`, `+` or a space.
    pub sign: char,
    /// The boundary, 32 or 64, that starts within the line's bytes before and after.
    pub boundaries: [Option<u32>; 2],
    /// The line.
    pub text: String,
}

impl std::fmt::Display for DiffLine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [old, new] =
            self.boundaries.map(|it| it.map(|bytes| bytes.to_string()).unwrap_or_default());
        write!(f, "{}{old:>2}|{new:<2} {}", self.sign, self.text)
    }
}

#[derive(Default)]
struct Listing {
    lines: Vec<String>,
    boundaries: Vec<Option<u32>>,
}

type Side<'a> = Option<(&'a Text<'a>, &'a FunctionReport)>;

/// The functions that differ, by falling change in size. Those of one name pair up in order.
pub fn diff(old: &Audit, new: &Audit, context: usize) -> Vec<FunctionDiff> {
    fn texts<'a>(
        sections: &'a [(Section<'a>, Vec<FunctionReport>)],
    ) -> Vec<(Text<'a>, &'a [FunctionReport])> {
        sections
            .iter()
            .map(|(section, functions)| (section.text(functions), &functions[..]))
            .collect()
    }
    fn sides<'a>(
        texts: &'a [(Text<'a>, &'a [FunctionReport])],
    ) -> impl Iterator<Item = (&'a Text<'a>, &'a FunctionReport)> {
        texts
            .iter()
            .flat_map(|(text, functions)| functions.iter().map(move |function| (text, function)))
    }
    let old = texts(&old.sections);
    let new = texts(&new.sections);
    let mut pairs: Vec<(Side, Side)> = sides(&old).map(|side| (Some(side), None)).collect();
    let mut unpaired: HashMap<_, VecDeque<_>> = HashMap::new();
    sides(&old).enumerate().for_each(|(index, (_, function))| {
        unpaired.entry(demangle(identity(function))).or_default().push_back(index)
    });
    for side in sides(&new) {
        match unpaired.get_mut(&demangle(identity(side.1))).and_then(VecDeque::pop_front) {
            Some(index) => pairs[index].1 = Some(side),
            None => pairs.push((None, Some(side))),
        }
    }
    let mut diffs: Vec<_> =
        pairs.into_par_iter().filter_map(|(old, new)| diff_function(old, new, context)).collect();
    diffs.sort_by_key(|diff| Reverse((diff.old_bytes.abs_diff(diff.new_bytes), diff.hunks.len())));
    diffs
}

fn diff_function(old: Side, new: Side, context: usize) -> Option<FunctionDiff> {
    let [before, after] = [old, new]
        .map(|side| side.map(|(text, function)| list(text, function)).unwrap_or_default());
    if before.lines == after.lines {
        return None;
    }
    let changes = similar::capture_diff_slices(Algorithm::Patience, &before.lines, &after.lines);
    let line = |change: similar::Change<String>| DiffLine {
        sign: match change.tag() {
            ChangeTag::Equal => ' ',
            ChangeTag::Delete => '-',
            ChangeTag::Insert => '+',
        },
        boundaries: [
            change.old_index().and_then(|index| before.boundaries[index]),
            change.new_index().and_then(|index| after.boundaries[index]),
        ],
        text: change.value(),
    };
    let hunk = |group: Vec<similar::DiffOp>| {
        group.iter().flat_map(|op| op.iter_changes(&before.lines, &after.lines)).map(line).collect()
    };
    let [old_bytes, new_bytes] =
        [old, new].map(|side| side.map_or(0, |(_, function)| function.gap + function.size));
    Some(FunctionDiff {
        name: demangle(&new.or(old)?.1.name),
        group: demangle(identity(new.or(old)?.1)),
        old_bytes,
        new_bytes,
        hunks: similar::group_diff_ops(changes, context).into_iter().map(hunk).collect(),
    })
}

fn list(text: &Text, function: &FunctionReport) -> Listing {
    let mut listing = Listing::default();
    let mut push = |line, boundary| {
        listing.lines.push(line);
        listing.boundaries.push(boundary);
    };
    if function.gap > 0 {
        push(format!("    ; pad {} bytes, dead: function", function.gap), None);
    }
    for line in text.list(function) {
        let [start, end] =
            [line.range.start, line.range.end].map(|offset| function.address + u64::from(offset));
        let boundary = [CACHE_LINE, 32]
            .into_iter()
            .find(|&boundary| start.next_multiple_of(boundary.into()) < end);
        push(
            if let Item::Label(_) = line.item {
                line.item.to_string()
            } else {
                format!("    {}", line.item)
            },
            boundary,
        );
    }
    listing
}
