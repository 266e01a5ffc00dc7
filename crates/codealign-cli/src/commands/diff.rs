//! `codealign diff`.

use super::subjects;
use crate::options::{FilterOption, InputOptions, PerfOption};
use crate::output::{self, count, printable};
use crate::tables::{self, diff::Comparison};
use crate::{pages, status};
use anstyle::{AnsiColor, Style};
use anyhow::{Result, ensure};
use codealign::{Detail, Policy};
use codealign_audit::diff::{FunctionDiff, diff};
use codealign_audit::{Audit, Subject, growth};
use serde_json::json;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// CLIF or Wasm, or a binary
    old: PathBuf,
    /// What to compare it with [default: the same input]
    new: Option<PathBuf>,
    /// The policy for the first side
    #[arg(short, value_name = "FLAGS", allow_hyphen_values = true)]
    a: Option<String>,
    /// The policy for the second side
    #[arg(short, value_name = "FLAGS", allow_hyphen_values = true)]
    b: Option<String>,
    #[command(flatten)]
    target: InputOptions,
    #[command(flatten)]
    filter: FilterOption,
    /// The most rows in each table, or functions in the listing; 0 for all [default: 15 rows]
    #[arg(short = 'n', long, value_name = "N")]
    top: Option<usize>,
    /// Also compare each function's instructions, as is done for one input under two policies
    #[arg(long)]
    listing: bool,
    /// Lines of context around each change of the listing, which this asks for [default: 3]
    #[arg(short = 'U', long, value_name = "N")]
    context: Option<usize>,
    /// Exit 1 if the text grew by more than this percentage
    #[arg(long, value_name = "PCT", value_parser = percentage, allow_hyphen_values = true)]
    max_growth: Option<f64>,
    /// Exit 1 if the whole file grew by more than this percentage
    #[arg(long, value_name = "PCT", value_parser = percentage, allow_hyphen_values = true)]
    max_file_growth: Option<f64>,
    /// What each row of the text stands for
    #[arg(long, value_enum, default_value_t = By::Function)]
    by: By,
    #[command(flatten)]
    perf: PerfOption,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Write the result to this file
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Markdown,
    Html,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Function,
    Package,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|value: &f64| value.is_finite())
        .ok_or("give a number, such as 2.5")
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let subjects = open(options)?;
    let filter = options.filter.get();
    let [old, new] = subjects.each_ref().map(|subject| {
        Audit::new(
            std::slice::from_ref(subject),
            Detail::Pads,
            filter.as_ref().map(|filter| filter as _),
            |_, _| {},
        )
    });
    let old = old?;
    let mut new = new?;
    let is_by_package = options.by == By::Package;
    options.perf.weigh(&mut new)?;
    let name = |(subject, flags): (&Subject, &Option<String>)| {
        format!("{} {}", subject.path().display(), flags.as_deref().unwrap_or_default())
            .trim()
            .to_owned()
    };
    let accounts = [old.total(), new.total()];
    let filter = filter.as_ref().map(|filter| filter as _);
    let by_symbol =
        |contents| growth::by_symbol(subjects.each_ref(), contents, is_by_package, filter);
    let is_decoded = subjects[0].is_decodable()? && subjects[1].is_decodable()?;
    let functions = match (is_decoded, is_by_package) {
        (true, true) => growth::by_package([&old, &new]),
        (true, false) => growth::by_function([&old, &new]),
        (false, _) => by_symbol(growth::Contents::Code)?,
    };
    let comparison = Comparison {
        names: [(&subjects[0], &options.a), (&subjects[1], &options.b)].map(name),
        file_bytes: subjects.each_ref().map(|subject| subject.file_bytes()),
        sections: growth::by_section(subjects.each_ref())?,
        causes: growth::by_cause(accounts.each_ref()),
        functions,
        data: by_symbol(growth::Contents::Data)?,
        is_by_package,
        crossings: codealign_audit::changed_crossings([&old, &new]),
        accounts,
    };
    let top = options.top.map(|top| if top == 0 { usize::MAX } else { top });
    let lists =
        options.listing || options.context.is_some() || (options.new.is_none() && !is_by_package);
    let mut listings = lists.then(|| diff(&old, &new, options.context.unwrap_or(3)));
    listings.iter_mut().for_each(|it| it.truncate(top.unwrap_or(usize::MAX)));

    let rows = top.unwrap_or(15);
    let shown = listings.as_deref().unwrap_or_default();
    let text = match options.format {
        Format::Json => json(&comparison, listings, top.unwrap_or(usize::MAX))?,
        Format::Html => pages::diff(&comparison, rows, shown),
        Format::Markdown => markdown(&comparison, rows, shown)?,
        Format::Text => {
            let [old, new] = comparison.names.each_ref().map(|name| printable(name));
            let summary = comparison.summary();
            let tables = tables::text(comparison.tables(rows));
            format!("--- {old}\n+++ {new}\n{summary}\n{tables}{}", hunks(shown)?)
        }
    };
    match &options.output {
        Some(path) => {
            output::write_file(path, anstream::adapter::strip_str(&text).to_string().as_bytes())?
        }
        None => output::print(&text)?,
    }
    let text_bytes = comparison.accounts.each_ref().map(|it| it.totals.text_bytes);
    let gates = [
        ("--max-growth", "text", text_bytes, options.max_growth),
        ("--max-file-growth", "file", comparison.file_bytes, options.max_file_growth),
    ];
    let passes = gates
        .into_iter()
        .filter_map(|(flag, what, sizes, most)| Some(gate(flag, what, sizes, most?)));
    Ok(status(passes.collect::<Result<Vec<_>>>()?.into_iter().all(|it| it)))
}

fn markdown(comparison: &Comparison, rows: usize, listings: &[FunctionDiff]) -> Result<String> {
    let title = output::markdown_text(&comparison.title());
    let prefix = format!("{}: ", comparison.title());
    let tables = comparison
        .tables(rows)
        .into_iter()
        .map(|(title, table)| (title.replacen(&prefix, "", 1), table));
    let listing = anstream::adapter::strip_str(&hunks(listings)?).to_string();
    let fence = output::markdown_fence(&listing, 3);
    let listing =
        if listing.is_empty() { listing } else { format!("\n{fence}diff{listing}{fence}\n") };
    Ok(format!(
        "**{}**\n\n{title}\n{}{listing}",
        comparison.summary(),
        tables::markdown(tables.collect())
    ))
}

fn open(options: &Options) -> Result<[Subject; 2]> {
    ensure!(
        options.new.is_some() || options.a.is_some() || options.b.is_some(),
        "give a second file, or policies with -a and -b"
    );
    let policy = |flags: &Option<String>| flags.as_deref().unwrap_or_default().parse::<Policy>();
    let a = policy(&options.a)?;
    let b = policy(&options.b)?;
    let target = options.target.get()?;
    let files =
        options.new.iter().chain([&options.old]).chain(&options.perf.perf).map(PathBuf::as_path);
    output::check_outputs(
        files.chain(a.profile_inputs()).chain(b.profile_inputs()).chain(options.target.wasm()),
        [output::or_standard(&options.output)],
    )?;
    let old = subjects::open(&options.old, &target, &a, Detail::Pads)?;
    let new = options.new.as_ref().map_or_else(
        || old.recompile(&b),
        |path| subjects::open(path, &target, &b, Detail::Pads),
    )?;
    for (subject, flags) in [(&old, &options.a), (&new, &options.b)] {
        let path = subject.path().display();
        ensure!(
            flags.is_none() || subject.can_recompile(),
            "{path}: -a and -b apply to CLIF, Wasm and a .cwasm, not to a binary"
        );
    }
    let both = [old, new].map(Subject::for_any_processor);
    subjects::ensure_target_is_used(&both, &target)?;
    Ok(both)
}

/// Whether `what` grew by at most `most` percent. A size is exact however much could be read, so only an
/// empty side is in doubt.
fn gate(flag: &str, what: &str, [old, new]: [u64; 2], most: f64) -> Result<bool> {
    for (bytes, side) in [(old, "old"), (new, "new")] {
        ensure!(bytes > 0, "{flag} examined nothing: no code in the {side} build matches");
    }
    let percent = 100.0 * (new as f64 - old as f64) / old as f64;
    if percent > most {
        output::error(&format!("the {what} grew by {percent:.2}%, over the limit of {most}%"));
    }
    Ok(percent <= most)
}

fn json(
    comparison: &Comparison,
    listings: Option<Vec<FunctionDiff>>,
    top: usize,
) -> Result<String> {
    let Comparison { accounts: [old, new], sections, causes, functions, .. } = comparison;
    let mut hunks = BTreeMap::<_, Vec<_>>::new();
    let unchanged_in_size = listings
        .iter()
        .flatten()
        .filter(|it| it.old_bytes == it.new_bytes && !comparison.is_by_package)
        .map(|it| growth::Change {
            padding_change: Some(0),
            ..growth::Change::new(&it.group, [it.old_bytes.into(); 2])
        });
    listings.iter().flatten().for_each(|it| hunks.entry(&it.group).or_default().extend(&it.hunks));
    let mut seen = HashSet::new();
    let rows = functions
        .iter()
        .cloned()
        .chain(unchanged_in_size)
        .filter(|it| seen.insert(it.name.clone()));
    let row = |it: growth::Change| json!({ "hunks": hunks.remove(&it.name).unwrap_or_default(), "name": it.name, "old_bytes": it.old_bytes, "new_bytes": it.new_bytes, "padding_change": it.padding_change });
    let functions: Vec<_> = rows.take(top).map(row).collect();
    let sections = &sections[..top.min(sections.len())];
    let [began, ceased] = comparison.crossings.each_ref().map(|it| &it[..top.min(it.len())]);
    let mut body = json!({
        "old": old, "new": new, "sections": sections, "causes": causes, "functions": functions,
        "data": &comparison.data[..top.min(comparison.data.len())],
        "new_crossings": began, "lost_crossings": ceased,
    });
    for (side, bytes) in ["old", "new"].into_iter().zip(comparison.file_bytes) {
        body[side]["file_bytes"] = bytes.into();
    }
    output::json(body)
}

fn hunks(functions: &[FunctionDiff]) -> Result<String> {
    let mut out = String::from(if functions.is_empty() { "" } else { "\n" });
    let colour = |colour: AnsiColor| Style::new().fg_color(Some(colour.into()));
    for function in functions {
        let heading = colour(AnsiColor::Cyan);
        let change = output::change(function.old_bytes.into(), function.new_bytes.into());
        for (index, hunk) in function.hunks.iter().enumerate() {
            let sizes = if index == 0 {
                format!(
                    ": {} -> {} bytes, {change}",
                    count(function.old_bytes),
                    count(function.new_bytes)
                )
            } else {
                String::new()
            };
            writeln!(out, "{heading}@@ {}{sizes} @@{heading:#}", printable(&function.name))?;
            for line in hunk {
                let style = match line.sign {
                    '-' => colour(AnsiColor::Red),
                    '+' => colour(AnsiColor::Green),
                    _ => Style::new(),
                };
                writeln!(out, "{style}{}{style:#}", printable(&line.to_string()))?;
            }
        }
    }
    Ok(out)
}
