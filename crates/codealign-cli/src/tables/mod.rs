//! Results as tables, for the terminal, CSV and pages alike.

pub mod audit;
pub mod bench;
pub mod sweep;

/// A heading that starts with `>` is that of a column of numbers.
pub struct Table {
    pub headings: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn text(self) -> String {
        crate::output::table(self.headings, self.rows)
    }
}

/// A policy's flags for a reader, to whom an empty cell would say nothing.
pub fn label(policy: &str) -> String {
    if policy.trim().is_empty() { "(no flags)".into() } else { policy.to_owned() }
}
