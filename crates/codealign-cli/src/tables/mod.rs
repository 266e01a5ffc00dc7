//! Results as tables, for the terminal, CSV and pages alike.

mod advice;
pub mod audit;
pub mod bench;
pub mod compare;
pub mod diff;
pub mod sweep;

use crate::output::shorten;
use std::collections::{HashMap, HashSet};

/// The headings of the columns that hold symbols.
const NAMES: [&str; 2] = ["name", "function"];

/// Something that a table for people can hold.
pub trait Cell {
    fn cell(&self) -> String;
}

impl Cell for str {
    fn cell(&self) -> String {
        self.to_owned()
    }
}

impl Cell for u64 {
    fn cell(&self) -> String {
        crate::output::count(*self)
    }
}

impl Cell for u32 {
    fn cell(&self) -> String {
        crate::output::count(*self)
    }
}

/// A row of numbers and text.
macro_rules! cells {
    ($($cell:expr),+ $(,)?) => {{
        use $crate::tables::Cell;
        vec![$($cell.cell()),+]
    }};
}
use cells;

/// Tables, each under its title.
pub fn text(tables: Vec<(String, Table)>) -> String {
    let titled = |(title, table): (String, Table)| {
        format!("\n{}\n{}", crate::output::printable(&title), table.text())
    };
    tables.into_iter().map(titled).collect()
}

/// The same as Markdown.
pub fn markdown(tables: Vec<(String, Table)>) -> String {
    let titled = |(title, table): (String, Table)| {
        format!("\n### {}\n\n{}", crate::output::markdown_text(&title), table.markdown())
    };
    tables.into_iter().map(titled).collect()
}

/// A heading that starts with `>` is that of a column of numbers.
pub struct Table {
    pub headings: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn markdown(self) -> String {
        crate::output::markdown_table(self.headings, self.rows)
    }

    /// A terminal has no room for long names, so they are shortened wherever that leaves them distinct.
    pub fn text(mut self) -> String {
        for (column, _) in self.headings.iter().enumerate().filter(|(_, it)| NAMES.contains(it)) {
            let mut wholes = HashMap::<String, HashSet<String>>::new();
            for name in self.rows.iter().map(|row| &row[column]) {
                wholes.entry(shorten(name)).or_default().insert(name.clone());
            }
            for name in self.rows.iter_mut().map(|row| &mut row[column]) {
                let short = shorten(name);
                if wholes[&short].len() == 1 {
                    *name = short;
                }
            }
        }
        crate::output::table(self.headings, self.rows)
    }
}

/// A policy's flags for a reader, to whom an empty cell would say nothing.
pub fn label(policy: &str) -> String {
    if policy.trim().is_empty() { "(no flags)".into() } else { policy.to_owned() }
}

/// What a profile lost, by function.
pub fn losses(losses: &[codealign::Loss]) -> Table {
    let row = |it: &codealign::Loss| cells![format!("{:.1}%", it.percent), it.function];
    Table { headings: &[">share", "function"], rows: losses.iter().map(row).collect() }
}

/// Loops that cross a line, with their samples if they have any.
pub fn crossings(crossings: &[codealign_audit::Crossing]) -> Table {
    let row = |it: &codealign_audit::Crossing| {
        let cells = cells![format!("{:#x}", it.address), it.bytes, it.depth, it.function];
        it.samples.map(crate::output::count).into_iter().chain(cells).collect()
    };
    let first = usize::from(crossings.iter().all(|it| it.samples.is_none()));
    Table {
        headings: &[">samples", ">address", ">bytes", ">depth", "function"][first..],
        rows: crossings.iter().map(row).collect(),
    }
}
