//! The tables that say why a build grew.

use super::{Table, cells};
use crate::output::{change, count, signed};
use codealign_audit::growth::Change;
use codealign_audit::{Account, Crossing, demangle};

/// Two builds, before and after.
pub struct Comparison {
    pub names: [String; 2],
    pub file_bytes: [u64; 2],
    pub accounts: [Account; 2],
    pub sections: Vec<Change>,
    pub causes: Vec<Change>,
    /// By function, or by package.
    pub functions: Vec<Change>,
    /// By symbol, or by package.
    pub data: Vec<Change>,
    pub is_by_package: bool,
    /// Those that only the new build has, and those that only the old has.
    pub crossings: [Vec<Crossing>; 2],
}

impl Comparison {
    pub fn title(&self) -> String {
        self.names.join(" -> ")
    }

    /// The answer in one line.
    pub fn summary(&self) -> String {
        let [old, new] = &self.accounts;
        let growth = |of: fn(&Account) -> u64| of(new) as i64 - of(old) as i64;
        let rest = growth(|it| it.data_bytes + it.unknown_bytes);
        format!(
            "file {} -> {} bytes, {}; text {} -> {} bytes, {}: code {}, padding {}{}",
            count(self.file_bytes[0]),
            count(self.file_bytes[1]),
            change(self.file_bytes[0], self.file_bytes[1]),
            count(old.totals.text_bytes),
            count(new.totals.text_bytes),
            change(old.totals.text_bytes, new.totals.text_bytes),
            signed(growth(|it| it.code_bytes)),
            signed(growth(|it| it.totals.padding_bytes)),
            if rest == 0 { String::new() } else { format!(", data and unknown {}", signed(rest)) }
        )
    }

    /// The tables that have rows, each with its title and at most `top` rows before the rest.
    pub fn tables(&self, top: usize) -> Vec<(String, Table)> {
        let sizes = |headings, changes: Vec<Change>| {
            let row = |it: Change| {
                cells![it.old_bytes, it.new_bytes, change(it.old_bytes, it.new_bytes), it.name]
            };
            Table { headings, rows: changes.into_iter().map(row).collect() }
        };
        let function = |it: Change| {
            // Of code that we cannot decode, the padding is not known.
            let code = it.padding_change.map(|padding| signed(it.growth() - padding));
            cells![
                it.old_bytes,
                it.new_bytes,
                signed(it.growth()),
                code.unwrap_or_default(),
                it.padding_change.map(signed).unwrap_or_default(),
                demangle(&it.name)
            ]
        };
        let functions = Table {
            headings: &[">old", ">new", ">change", ">code", ">padding", "name"],
            rows: cut(&self.functions, top).into_iter().map(function).collect(),
        };
        let titles =
            [("began", &self.crossings[0]), ("ceased", &self.crossings[1])].map(|(verb, loops)| {
                format!(
                    "Loops that {verb} to cross a line needlessly ({})",
                    count(loops.len() as u64)
                )
            });
        let [began, ceased] =
            self.crossings.each_ref().map(|it| super::crossings(&it[..top.min(it.len())]));
        let tables = [
            ("Totals", sizes(&[">old", ">new", ">change", "of"], self.totals())),
            (
                "By section",
                sizes(&[">old", ">new", ">change", "section"], cut(&self.sections, top)),
            ),
            ("Text, by cause", sizes(&[">old", ">new", ">change", "cause"], self.causes.clone())),
            (if self.is_by_package { "Text, by package" } else { "Text, by function" }, functions),
            (
                if self.is_by_package { "Data, by package" } else { "Data, by symbol" },
                sizes(&[">old", ">new", ">change", "name"], cut(&self.data, top)),
            ),
            (&titles[0], began),
            (&titles[1], ceased),
        ];
        let filled = tables.into_iter().filter(|(_, table)| !table.rows.is_empty());
        filled.map(|(title, table)| (format!("{}: {title}", self.title()), table)).collect()
    }

    fn totals(&self) -> Vec<Change> {
        let totals = self.accounts.each_ref().map(|it| it.totals);
        let rows = [
            ("bytes in the file", self.file_bytes),
            ("bytes of text", totals.map(|it| it.text_bytes)),
            ("bytes of padding", totals.map(|it| it.padding_bytes)),
            ("functions", totals.map(|it| it.functions)),
            ("needless crossings", totals.map(|it| it.needless_crossings)),
        ];
        rows.map(|(name, sizes)| Change::new(name, sizes)).into()
    }
}

/// The first `top`, and one row for the others.
fn cut(changes: &[Change], top: usize) -> Vec<Change> {
    let (shown, others) = changes.split_at(top.min(changes.len()));
    let rest = Change::sum(format!("[{} others]", count(others.len() as u64)), others);
    shown.iter().cloned().chain((!others.is_empty()).then_some(rest)).collect()
}
