//! The tables of an audit.

use super::{Table, cells};
use crate::output::{self, count, printable, shorten};
use anyhow::Result;
use codealign::Cause;
use codealign_audit::{
    Account, Crossing, Heat, HotFunction, HotSpot, Row, TinyFunction, Unread, WhatIf,
};
use serde::Serialize;

/// Everything that an audit shows.
#[derive(Serialize)]
pub struct Findings {
    /// The files, for a title.
    #[serde(skip)]
    pub subject: String,
    #[serde(flatten)]
    pub total: Account,
    pub what_if: Vec<WhatIf>,
    pub rows: Vec<Row>,
    pub crossings: Vec<Crossing>,
    pub tiny_function_count: usize,
    pub tiny_functions: Vec<TinyFunction>,
    pub unread: Vec<Unread>,
    #[serde(flatten)]
    pub heat: Option<Heat>,
}

fn hot_tables(heat: &Heat) -> [(String, Table); 4] {
    let function = |it: &HotFunction| {
        cells![format!("{:.1}%", it.percent), it.calls, it.taken_branches, shorten(&it.function)]
    };
    let spot = |it: &HotSpot| {
        cells![it.runs, format!("{:#x}", it.address), it.bytes, shorten(&it.function)]
    };
    let spots = |spots: &[HotSpot]| Table {
        headings: &[">runs", ">address", ">bytes", "function"],
        rows: spots.iter().map(spot).collect(),
    };
    let rows = heat.hot_functions.iter().map(function).collect();
    [
        (
            "Hot functions, by the code that ran".into(),
            Table { headings: &[">share", ">calls", ">taken branches", "function"], rows },
        ),
        ("Counts that found no branch".into(), super::losses(&heat.lost_functions)),
        ("Hot loops that cross a line needlessly".into(), spots(&heat.hot_crossings)),
        ("Padding that ran".into(), spots(&heat.hot_padding)),
    ]
}

impl Findings {
    pub fn summary(&self) -> String {
        let Account { totals, code_bytes, data_bytes, unknown_bytes, .. } = &self.total;
        format!(
            "{} bytes of text: {} code, {} data, {} padding ({:.1}%, {} executed), {} unknown",
            count(totals.text_bytes),
            count(*code_bytes),
            count(*data_bytes),
            count(totals.padding_bytes),
            self.total.padding_percent(),
            count(totals.executed_padding_bytes),
            count(*unknown_bytes)
        )
    }

    /// What a person could do next, the most telling first.
    pub fn advice(&self) -> Vec<String> {
        let (totals, mut advice) = (self.total.totals, Vec::new());
        let share = |bytes: u64| {
            format!(
                "{} bytes ({:.1}% of the text)",
                count(bytes),
                100.0 * bytes as f64 / totals.text_bytes.max(1) as f64
            )
        };
        if self.total.unknown_bytes * 100 > totals.text_bytes {
            advice.push(format!("{} could not be read, so there may be more padding. A build with symbols may tell.", share(self.total.unknown_bytes)));
        }
        if let Some(hot) = self.heat.as_ref().and_then(|heat| heat.hot_crossings.first()) {
            advice.push(format!("The loop at {:#x} in {} ran {} times across a needless line. -ffit-loops moves it.", hot.address, shorten(&hot.function), count(hot.runs)));
        }
        if let Some(best) = self
            .what_if
            .iter()
            .min_by_key(|it| it.totals.text_bytes)
            .filter(|it| it.totals.text_bytes < totals.text_bytes)
        {
            advice.push(format!(
                "Of the policies tried, '{}' saves most: {}.",
                best.flags,
                share(totals.text_bytes - best.totals.text_bytes)
            ));
        }
        let levers = [
            (Cause::Function, "-falign-functions"),
            (Cause::Loop, "-falign-loops"),
            (Cause::JumpTarget, "-falign-jumps"),
        ];
        let sizes = levers
            .map(|(cause, flag)| (self.total.padding_by_cause.0[cause as usize], cause, flag));
        if let Some((bytes, cause, flag)) = sizes.into_iter().max().filter(|&(bytes, ..)| bytes > 0)
        {
            advice.push(format!(
                "Aligning each {cause} takes {}. Price a lower {flag} with --what-if.",
                share(bytes)
            ));
        }
        if totals.needless_crossings > 0 {
            advice.push(format!("{} of {} inner loops cross a line needlessly. Price the cure with --what-if -ffit-loops.", count(totals.needless_crossings), count(totals.loops)));
        }
        advice
    }

    /// The tables that have rows, each with its title.
    pub fn tables(&self) -> Vec<(String, Table)> {
        let totals = self.total.totals;
        let crossings = format!(
            "{} of {} loops cross a 64-byte line needlessly",
            count(totals.needless_crossings),
            count(totals.loops)
        );
        let tiny = format!(
            "{} functions are smaller than their padding; try --what-if '-prefalign=4'",
            count(self.tiny_function_count as u64)
        );
        let mut tables: Vec<_> = self.heat.iter().flat_map(hot_tables).collect();
        tables.extend([
            ("What if".into(), self.what_ifs()),
            ("Padding by cause".into(), self.causes()),
            ("Most padding".into(), self.top_rows()),
            (crossings, self.crossing_loops()),
            (tiny, self.outweighed_functions()),
            ("Not read".into(), self.unread_parts()),
        ]);
        tables.retain(|(_, table)| !table.rows.is_empty());
        tables.iter_mut().for_each(|(title, _)| *title = format!("{}: {title}", self.subject));
        tables
    }

    fn what_ifs(&self) -> Table {
        let today =
            WhatIf { flags: "as it is".into(), totals: self.total.totals, warnings: Vec::new() };
        let row = |WhatIf { flags, totals, .. }: &WhatIf| {
            let change = output::change(today.totals.text_bytes, totals.text_bytes);
            cells![
                flags,
                totals.text_bytes,
                change,
                totals.padding_bytes,
                totals.executed_padding_bytes,
                totals.needless_crossings
            ]
        };
        let policies =
            [&today].into_iter().chain(&self.what_if).filter(|_| !self.what_if.is_empty());
        Table {
            headings: &["policy", ">text", ">change", ">padding", ">executed", ">crossings"],
            rows: policies.map(row).collect(),
        }
    }

    fn causes(&self) -> Table {
        let sizes =
            self.total.padding_by_cause.0.into_iter().zip(self.total.executed_padding_by_cause.0);
        let rows = Cause::ALL.into_iter().zip(sizes).map(|(cause, (bytes, executed))| {
            cells![cause.to_string(), bytes, executed, bytes - executed]
        });
        Table { headings: &["cause", ">padding", ">executed", ">dead"], rows: rows.collect() }
    }

    fn top_rows(&self) -> Table {
        let row = |(name, account): (&str, &Account)| {
            let (totals, share) = (account.totals, format!("{:.1}%", account.padding_percent()));
            cells![
                totals.text_bytes,
                totals.padding_bytes,
                share,
                totals.executed_padding_bytes,
                totals.needless_crossings,
                shorten(name)
            ]
        };
        let accounts = self
            .rows
            .iter()
            .map(|row| (row.name.as_str(), &row.account))
            .chain([("TOTAL", &self.total)]);
        Table {
            headings: &[">text", ">padding", ">share", ">executed", ">crossings", "name"],
            rows: accounts.map(row).collect(),
        }
    }

    fn crossing_loops(&self) -> Table {
        let row = |found: &Crossing| {
            cells![
                format!("{:#x}", found.address),
                found.bytes,
                found.depth,
                shorten(&found.function)
            ]
        };
        Table {
            headings: &[">address", ">bytes", ">depth", "function"],
            rows: self.crossings.iter().map(row).collect(),
        }
    }

    fn unread_parts(&self) -> Table {
        let row = |it: &Unread| cells![it.bytes, it.reason, shorten(&it.function)];
        Table {
            headings: &[">bytes", "reason", "function"],
            rows: self.unread.iter().map(row).collect(),
        }
    }

    fn outweighed_functions(&self) -> Table {
        let row =
            |tiny: &TinyFunction| cells![tiny.bytes, tiny.padding_bytes, shorten(&tiny.function)];
        Table {
            headings: &[">bytes", ">padding", "function"],
            rows: self.tiny_functions.iter().map(row).collect(),
        }
    }
}

pub fn text(findings: &Findings) -> String {
    format!(
        "{}: {}\n{}",
        printable(&findings.subject),
        findings.summary(),
        super::text(findings.tables())
    )
}

pub fn csv(findings: &Findings) -> Result<String> {
    let headings = [
        "kind",
        "name",
        ">text_bytes",
        ">padding_bytes",
        ">executed_padding_bytes",
        ">loops",
        ">needless_crossings",
        ">code_bytes",
        ">data_bytes",
        ">unknown_bytes",
    ];
    let row = |kind: &str, name: &str, totals: codealign::Totals, account: Option<&Account>| {
        let counts = [
            totals.text_bytes,
            totals.padding_bytes,
            totals.executed_padding_bytes,
            totals.loops,
            totals.needless_crossings,
        ]
        .map(Some);
        let kinds = [
            account.map(|it| it.code_bytes),
            account.map(|it| it.data_bytes),
            account.map(|it| it.unknown_bytes),
        ];
        let numbers = counts
            .into_iter()
            .chain(kinds)
            .map(|count| count.map_or(String::new(), |count| count.to_string()));
        [kind.to_owned(), name.to_owned()].into_iter().chain(numbers)
    };
    let rows =
        findings.rows.iter().map(|it| row("row", &it.name, it.account.totals, Some(&it.account)));
    let what_if = findings.what_if.iter().map(|it| row("what_if", &it.flags, it.totals, None));
    output::csv(
        &headings,
        rows.chain([row("total", "TOTAL", findings.total.totals, Some(&findings.total))])
            .chain(what_if),
    )
}
