//! The tables that say why a build grew.

use super::{Table, cells};
use crate::output::{change, count, shorten, signed};
use codealign_audit::growth::Change;
use codealign_audit::{Account, demangle};

/// Two builds, before and after.
pub struct Comparison {
    pub names: [String; 2],
    pub file_bytes: [u64; 2],
    pub accounts: [Account; 2],
    pub sections: Vec<Change>,
    pub causes: Vec<Change>,
    pub functions: Vec<Change>,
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
            "text {} -> {} bytes, {}: code {}, padding {}{}",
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
                cells![
                    it.old_bytes,
                    it.new_bytes,
                    change(it.old_bytes, it.new_bytes),
                    shorten(&it.name)
                ]
            };
            Table { headings, rows: changes.into_iter().map(row).collect() }
        };
        let function = |it: Change| {
            let padding = it.padding_change.unwrap_or_default();
            cells![
                it.old_bytes,
                it.new_bytes,
                signed(it.growth()),
                signed(it.growth() - padding),
                signed(padding),
                shorten(&demangle(&it.name))
            ]
        };
        let functions = Table {
            headings: &[">old", ">new", ">change", ">code", ">padding", "function"],
            rows: cut(&self.functions, top).into_iter().map(function).collect(),
        };
        let tables = [
            ("Totals", sizes(&[">old", ">new", ">change", "of"], self.totals())),
            (
                "By section",
                sizes(&[">old", ">new", ">change", "section"], cut(&self.sections, top)),
            ),
            ("Text, by cause", sizes(&[">old", ">new", ">change", "cause"], self.causes.clone())),
            ("Text, by function", functions),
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
