//! `codealign audit`.

use crate::arguments::{FilterOption, TableFormat, TargetOption, TopOption};
use crate::output::{self, shorten};
use crate::{pages, status};
use anyhow::{Result, ensure};
use codealign::{Cause, Detail, Policy};
use codealign_audit::{Account, Audit, Crossing, Grouping, Row, Subject, TinyFunction, WhatIf};
use serde::Serialize;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// Objects, archives, executables, libraries or .cwasm files; or CLIF or Wasm, which is compiled under the policy flags
    #[arg(required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    target: TargetOption,
    /// Also show what these flags would give; may be repeated
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    what_if: Vec<String>,
    /// Exit 1 if padding is over this percentage of the text
    #[arg(long, value_name = "PCT", value_parser = percentage)]
    max_padding: Option<f64>,
    /// What each row stands for
    #[arg(long, value_enum, default_value_t = By::Function)]
    by: By,
    #[command(flatten)]
    filter: FilterOption,
    #[command(flatten)]
    top: TopOption,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: TableFormat,
    /// Write the result to this file
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    File,
    Section,
    Function,
    Cause,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|value| (0.0..=100.0).contains(value))
        .ok_or("give a number from 0 to 100")
}

/// Everything that an audit shows.
#[derive(Serialize)]
pub struct Findings {
    #[serde(flatten)]
    pub total: Account,
    pub what_if: Vec<WhatIf>,
    pub rows: Vec<Row>,
    pub crossings: Vec<Crossing>,
    pub tiny_function_count: usize,
    pub tiny_functions: Vec<TinyFunction>,
}

pub fn run(options: &Options, policy: &Policy) -> Result<ExitCode> {
    options.what_if.iter().try_for_each(|flags| flags.parse::<Policy>().map(drop))?;
    let subjects = open(options, policy)?;
    let (filter, bar) = (options.filter.get(), output::progress_bar("auditing"));
    let audit = Audit::new(
        &subjects,
        Detail::Pads,
        filter.as_ref().map(|filter| filter as _),
        |done, total| {
            bar.update(|state| {
                state.set_len(total);
                state.set_pos(state.pos() + done);
            })
        },
    )?;
    let findings = find(&audit, options)?;
    drop(bar);

    let text = match options.format {
        TableFormat::Text => text(&findings),
        TableFormat::Json => output::json(&findings)?,
        TableFormat::Csv => csv(&findings)?,
        TableFormat::Html => pages::audit(&options.files, &audit, &findings, options.top.get()),
    };
    output::write_or_print(options.output.as_deref(), &text)?;
    let percent = findings.total.padding_percent();
    let exceeded = options.max_padding.filter(|&most| percent > most);
    exceeded.inspect(|most| {
        output::error(&format!("padding is {percent:.2}% of the text, over the limit of {most}%"))
    });
    Ok(status(exceeded.is_none()))
}

fn open(options: &Options, policy: &Policy) -> Result<Vec<Subject>> {
    let target = options.target.get()?;
    output::check_outputs(&options.files, &options.output)?;
    let open = |path: &PathBuf| Subject::open(path, &target, policy, Detail::Pads);
    let subjects = options.files.iter().map(open).collect::<Result<Vec<_>>>()?;
    let compiled: Vec<_> = subjects.iter().filter_map(Subject::compiled).collect();
    ensure!(
        !compiled.is_empty() || *policy == Policy::default(),
        "policy flags apply to CLIF and Wasm; for a binary, give them as --what-if 'FLAGS'"
    );
    compiled.iter().flat_map(|(.., compiled)| compiled.report.warnings()).for_each(output::warning);
    Ok(subjects)
}

fn find(audit: &Audit, options: &Options) -> Result<Findings> {
    let grouping = match options.by {
        By::File => Grouping::File,
        By::Section => Grouping::Section,
        By::Function => Grouping::Function,
        By::Cause => Grouping::Cause,
    };
    ensure!(
        options.what_if.is_empty() || options.filter.get().is_none(),
        "--what-if lays out whole sections, so it cannot take --filter"
    );
    let top = options.top.get();
    let (tiny_function_count, tiny_functions) = audit.tiny_functions(top);
    let what_if =
        options.what_if.iter().map(|flags| audit.what_if(flags)).collect::<Result<_>>()?;
    Ok(Findings {
        total: audit.total(),
        what_if,
        rows: audit.rows(grouping, top),
        crossings: audit.crossings(top),
        tiny_function_count,
        tiny_functions,
    })
}

/// A table with a title, for the terminal and the page alike.
pub struct Table {
    pub title: String,
    pub headings: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Findings {
    pub fn summary(&self) -> String {
        let Account { totals, code_bytes, data_bytes, unknown_bytes, .. } = &self.total;
        format!(
            "{} bytes of text: {code_bytes} code, {data_bytes} data, {} padding ({:.1}%, {} executed), {unknown_bytes} unknown",
            totals.text_bytes,
            totals.padding_bytes,
            self.total.padding_percent(),
            totals.executed_padding_bytes
        )
    }

    /// The tables that have rows.
    pub fn tables(&self) -> Vec<Table> {
        let total = &self.total;
        let today = WhatIf { flags: "as it is".into(), totals: total.totals };
        let what_if =
            [&today].into_iter().chain(&self.what_if).filter(|_| !self.what_if.is_empty()).map(
                |WhatIf { flags, totals }| {
                    let change = output::change(total.totals.text_bytes, totals.text_bytes);
                    vec![
                        flags.clone(),
                        totals.text_bytes.to_string(),
                        change,
                        totals.padding_bytes.to_string(),
                        totals.executed_padding_bytes.to_string(),
                        totals.needless_crossings.to_string(),
                    ]
                },
            );
        let causes = Cause::ALL
            .into_iter()
            .zip(total.padding_by_cause.0)
            .zip(total.executed_padding_by_cause.0);
        let causes = causes.map(|((cause, bytes), executed)| {
            vec![
                cause.to_string(),
                bytes.to_string(),
                executed.to_string(),
                (bytes - executed).to_string(),
            ]
        });
        let rows = self
            .rows
            .iter()
            .map(|row| (shorten(&row.name), &row.account))
            .chain([("TOTAL".to_owned(), total)])
            .map(|(name, account)| {
                let totals = account.totals;
                let counts = [totals.executed_padding_bytes, totals.needless_crossings]
                    .map(|count| count.to_string());
                [
                    totals.text_bytes.to_string(),
                    totals.padding_bytes.to_string(),
                    format!("{:.1}%", account.padding_percent()),
                ]
                .into_iter()
                .chain(counts)
                .chain([name])
                .collect()
            });
        let crossings = self.crossings.iter().map(|found| {
            vec![
                format!("{:#x}", found.address),
                found.bytes.to_string(),
                found.depth.to_string(),
                shorten(&found.function),
            ]
        });
        let tiny = self.tiny_functions.iter().map(|tiny| {
            vec![tiny.bytes.to_string(), tiny.padding_bytes.to_string(), shorten(&tiny.function)]
        });
        let mut tables = vec![
            Table {
                title: "What if".into(),
                headings: &["policy", ">text", ">change", ">padding", ">executed", ">crossings"],
                rows: what_if.collect(),
            },
            Table {
                title: "Padding by cause".into(),
                headings: &["cause", ">padding", ">executed", ">dead"],
                rows: causes.collect(),
            },
            Table {
                title: "Most padding".into(),
                headings: &[">text", ">padding", ">share", ">executed", ">crossings", "name"],
                rows: rows.collect(),
            },
            Table {
                title: format!(
                    "{} of {} loops cross a 64-byte line needlessly",
                    total.totals.needless_crossings, total.totals.loops
                ),
                headings: &[">address", ">bytes", ">depth", "function"],
                rows: crossings.collect(),
            },
            Table {
                title: format!(
                    "{} functions are smaller than their padding; try --what-if '-prefalign=4'",
                    self.tiny_function_count
                ),
                headings: &[">bytes", ">padding", "function"],
                rows: tiny.collect(),
            },
        ];
        tables.retain(|table| !table.rows.is_empty());
        tables
    }
}

fn text(findings: &Findings) -> String {
    let tables = findings
        .tables()
        .into_iter()
        .map(|table| format!("\n{}\n{}", table.title, output::table(table.headings, table.rows)));
    format!("{}\n{}", findings.summary(), tables.collect::<String>())
}

fn csv(findings: &Findings) -> Result<String> {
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
