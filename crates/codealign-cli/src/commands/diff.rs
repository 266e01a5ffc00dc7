//! `codealign diff`.

use super::subjects;
use crate::arguments::{FilterOption, Format, TargetOption};
use crate::output::{self, printable};
use anstyle::{AnsiColor, Style};
use anyhow::{Result, ensure};
use codealign::{Detail, Policy, Totals};
use codealign_audit::Audit;
use codealign_audit::diff::{FunctionDiff, diff};
use serde_json::json;
use std::fmt::Write;
use std::path::PathBuf;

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
    target: TargetOption,
    #[command(flatten)]
    filter: FilterOption,
    /// Lines of context around each change
    #[arg(short = 'U', long, value_name = "N", default_value_t = 3)]
    context: usize,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        options.new.is_some() || options.a.is_some() || options.b.is_some(),
        "give a second file, or policies with -a and -b"
    );
    output::check_outputs(options.new.iter().chain([&options.old]), [output::STANDARD])?;
    let target = options.target.get()?;
    let policy = |flags: &Option<String>| flags.as_deref().unwrap_or_default().parse::<Policy>();
    let (a, b) = (policy(&options.a)?, policy(&options.b)?);
    let old = subjects::open(&options.old, &target, &a, Detail::Pads)?;
    let new = options.new.as_ref().map_or_else(
        || old.recompile(&b),
        |path| subjects::open(path, &target, &b, Detail::Pads),
    )?;
    let sides = [([old], &options.a), ([new], &options.b)];

    let filter = options.filter.get();
    let [old, new] = sides.each_ref().map(|(subject, flags)| {
        let path = subject[0].path().display();
        ensure!(
            flags.is_none() || subject[0].report().is_some(),
            "{path}: -a and -b apply to CLIF and Wasm, not to a binary"
        );
        let audit = Audit::new(
            subject,
            Detail::Pads,
            filter.as_ref().map(|filter| filter as _),
            |_, _| {},
        )?;
        Ok((format!("{path} {}", flags.as_deref().unwrap_or_default()), audit))
    });
    let ((old_name, old), (new_name, new)) = (old?, new?);
    let (functions, before, after) =
        (diff(&old, &new, options.context), old.total().totals, new.total().totals);
    output::print(&match options.format {
        Format::Json => {
            output::json(json!({ "old": before, "new": after, "functions": functions }))?
        }
        Format::Text => format!(
            "--- {}\n+++ {}\n{}{}",
            printable(old_name.trim()),
            printable(new_name.trim()),
            hunks(&functions)?,
            summary(before, after)
        ),
    })
}

fn hunks(functions: &[FunctionDiff]) -> Result<String> {
    let mut out = String::new();
    let colour = |colour: AnsiColor| Style::new().fg_color(Some(colour.into()));
    for function in functions {
        let (heading, change) = (
            colour(AnsiColor::Cyan),
            output::change(function.old_bytes.into(), function.new_bytes.into()),
        );
        for (index, hunk) in function.hunks.iter().enumerate() {
            let sizes = if index == 0 {
                format!(": {} -> {} bytes, {change}", function.old_bytes, function.new_bytes)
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
                let [old, new] = line
                    .boundaries
                    .map(|boundary| boundary.map(|bytes| bytes.to_string()).unwrap_or_default());
                writeln!(
                    out,
                    "{style}{}{old:>2}|{new:<2} {}{style:#}",
                    line.sign,
                    printable(&line.text)
                )?;
            }
        }
    }
    Ok(out)
}

fn summary(old: Totals, new: Totals) -> String {
    format!(
        "text {} -> {} bytes, {}; padding {} -> {}; needless crossings {} -> {}\n",
        old.text_bytes,
        new.text_bytes,
        output::change(old.text_bytes, new.text_bytes),
        old.padding_bytes,
        new.padding_bytes,
        old.needless_crossings,
        new.needless_crossings
    )
}
