//! The tables of an audit.

use super::{Table, cells};
use crate::output::{self, count, printable};
use anyhow::Result;
use codealign::Cause;
use codealign_audit::{
    Account, Crossing, Heat, HotFunction, HotSpot, LaidOut, Producer, Row, Sampled, SampledPlace,
    TinyFunction, Unread, WhatIf,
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
    #[serde(flatten)]
    pub sampled: Option<Sampled>,
    pub producer: Producer,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub laid_out_by: Vec<LaidOut>,
    #[serde(skip)]
    pub arch: codealign::Arch,
}

fn sampled_tables(sampled: &Sampled) -> [(String, Table); 4] {
    let row = |it: &SampledPlace| {
        cells![
            format!("{:.1}%", it.percent),
            it.samples,
            format!("{:#x}", it.address),
            it.bytes,
            it.function
        ]
    };
    let functions =
        format!("Hot functions, of the recording's {} samples", count(sampled.recorded_samples));
    let lists = [
        (&*functions, &sampled.hot_functions),
        ("Hot inner loops", &sampled.hot_loops),
        ("Hot loops that cross a line needlessly", &sampled.hot_crossings),
        ("Padding that ran", &sampled.hot_padding),
    ];
    lists.map(|(title, places)| {
        (
            title.into(),
            Table {
                headings: &[">share", ">samples", ">address", ">bytes", "function"],
                rows: places.iter().map(row).collect(),
            },
        )
    })
}

fn hot_tables(heat: &Heat) -> [(String, Table); 4] {
    let function = |it: &HotFunction| {
        cells![format!("{:.1}%", it.percent), it.calls, it.taken_branches, it.function]
    };
    let spot = |it: &HotSpot| cells![it.runs, format!("{:#x}", it.address), it.bytes, it.function];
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
        let origin =
            |it: &LaidOut| format!("; {} was laid out by {}", printable(&it.file), it.provenance);
        let origins: String = self.laid_out_by.iter().map(origin).collect();
        format!(
            "{} bytes of text: {} code, {} data, {} padding ({:.1}%, {} executed), {} unknown{origins}",
            count(totals.text_bytes),
            count(*code_bytes),
            count(*data_bytes),
            count(totals.padding_bytes),
            self.total.padding_percent(),
            count(totals.executed_padding_bytes),
            count(*unknown_bytes)
        )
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
            "{} functions are smaller than their padding",
            count(self.tiny_function_count as u64)
        );
        let mut tables: Vec<_> = self.heat.iter().flat_map(hot_tables).collect();
        tables.extend(self.sampled.iter().flat_map(sampled_tables));
        tables.extend([
            ("What if".into(), self.what_ifs()),
            ("Padding by cause".into(), self.causes()),
            (
                if self.sampled.is_some() { "Most samples" } else { "Most padding" }.into(),
                self.top_rows(),
            ),
            (crossings, super::crossings(&self.crossings)),
            (tiny, self.outweighed_functions()),
            ("Not read".into(), self.unread_parts()),
        ]);
        tables.retain(|(_, table)| !table.rows.is_empty());
        tables.iter_mut().for_each(|(title, _)| *title = format!("{}: {title}", self.subject));
        tables
    }

    fn what_ifs(&self) -> Table {
        let today = WhatIf {
            flags: "as it is".into(),
            totals: self.total.totals,
            warnings: Vec::new(),
            caveat: None,
        };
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
        let baseline = (!self.what_if.is_empty()).then_some(&today);
        let policies = baseline.into_iter().chain(&self.what_if);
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
            let totals = account.totals;
            let share = format!("{:.1}%", account.padding_percent());
            cells![
                totals.text_bytes,
                totals.padding_bytes,
                share,
                totals.executed_padding_bytes,
                totals.needless_crossings,
                name
            ]
            .into_iter()
            .chain(account.samples.map(count))
            .collect()
        };
        let accounts = self
            .rows
            .iter()
            .map(|row| (row.name.as_str(), &row.account))
            .chain([("TOTAL", &self.total)]);
        Table {
            headings: &[
                ">text",
                ">padding",
                ">share",
                ">executed",
                ">crossings",
                "name",
                ">samples",
            ][..6 + usize::from(self.sampled.is_some())],
            rows: accounts.map(row).collect(),
        }
    }

    fn unread_parts(&self) -> Table {
        let row = |it: &Unread| cells![it.bytes, it.reason, it.function];
        Table {
            headings: &[">bytes", "reason", "function"],
            rows: self.unread.iter().map(row).collect(),
        }
    }

    fn outweighed_functions(&self) -> Table {
        let row = |tiny: &TinyFunction| cells![tiny.bytes, tiny.padding_bytes, tiny.function];
        Table {
            headings: &[">bytes", ">padding", "function"],
            rows: self.tiny_functions.iter().map(row).collect(),
        }
    }
}

pub fn text(findings: &Findings) -> String {
    let advice: String =
        findings.advice().iter().map(|line| format!("- {}\n", printable(line))).collect();
    let heading = if advice.is_empty() { "" } else { "\nAdvice\n" };
    format!(
        "{}: {}\n{}{heading}{advice}",
        printable(&findings.subject),
        findings.summary(),
        super::text(findings.tables())
    )
}

pub fn markdown(findings: &Findings) -> String {
    let advice: String = findings
        .advice()
        .iter()
        .map(|line| format!("- {}\n", output::markdown_text(line)))
        .collect();
    let summary = output::markdown_text(&format!("{}: {}", findings.subject, findings.summary()));
    format!("**{summary}**\n\n{advice}{}", super::markdown(findings.tables()))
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
        ">samples",
    ];
    let headings = &headings[..headings.len() - usize::from(findings.sampled.is_none())];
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
            account.and_then(|it| it.samples),
        ];
        let numbers = counts
            .into_iter()
            .chain(kinds)
            .map(|count| count.map_or(String::new(), |count| count.to_string()));
        [kind.to_owned(), name.to_owned()].into_iter().chain(numbers).take(headings.len())
    };
    let rows =
        findings.rows.iter().map(|it| row("row", &it.name, it.account.totals, Some(&it.account)));
    let what_if = findings.what_if.iter().map(|it| row("what_if", &it.flags, it.totals, None));
    output::csv(
        headings,
        rows.chain([row("total", "TOTAL", findings.total.totals, Some(&findings.total))])
            .chain(what_if),
    )
}
