//! Results as text, JSON and CSV.

use super::printable;
use anyhow::Result;
use comfy_table::{CellAlignment, Table};
use serde::Serialize;

/// A JSON report: `body`'s keys, after the format version.
pub fn json(body: impl Serialize) -> Result<String> {
    #[derive(Serialize)]
    struct Versioned<T> {
        format_version: u32,
        #[serde(flatten)]
        body: T,
    }
    Ok(serde_json::to_string_pretty(&Versioned { format_version: 1, body })? + "\n")
}

/// A plain table. A heading that starts with `>` is right-aligned, as is its column.
pub fn table<R: IntoIterator<Item = String>>(
    headings: &[&str],
    rows: impl IntoIterator<Item = R>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(comfy_table::presets::NOTHING)
        .set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    for row in rows {
        table.add_row(row.into_iter().map(|cell| printable(&cell)));
    }
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}

/// Backticks that can enclose `text`: `more` than its longest run of them.
pub fn markdown_fence(text: &str, more: usize) -> String {
    "`".repeat(more + text.split(|it| it != '`').map(str::len).max().unwrap_or(0))
}

/// `text`, so that Markdown shows it as it is. A word that could be read as markup, a link or a mention
/// becomes code, which is the only thing that a forge leaves alone.
pub fn markdown_text(text: &str) -> String {
    let is_plain = |word: &str| {
        !word.contains(|letter| "\\`*_[]<>&|~@#$!".contains(letter))
            && !word.contains("://")
            && !word.contains("www.")
            && word.matches(':').count() < 2
    };
    let as_code = |word: &str| {
        let fence = markdown_fence(word, 1);
        let space = if word.contains('`') { " " } else { "" };
        format!("{fence}{space}{word}{space}{fence}")
    };
    let text = printable(text);
    let words: Vec<_> = text.split(' ').collect();
    let runs = words.chunk_by(|a, b| is_plain(a) == is_plain(b));
    Vec::from_iter(
        runs.map(|run| if is_plain(run[0]) { run.join(" ") } else { as_code(&run.join(" ")) }),
    )
    .join(" ")
}

/// A Markdown table with the same headings as [`table`].
pub fn markdown_table(headings: &[&str], rows: Vec<Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let names = headings.iter().map(|heading| heading.trim_start_matches('>').to_owned());
    let rules = headings
        .iter()
        .map(|heading| String::from(if heading.starts_with('>') { "--:" } else { "---" }));
    let rows = rows
        .into_iter()
        .map(|row| row.iter().map(|cell| markdown_text(cell).replace('|', "\\|")).collect());
    [names.collect(), rules.collect()].into_iter().chain(rows).map(line).collect()
}

/// CSV with the same headings as [`table`]. Text that a spreadsheet would run as a formula
/// gets a leading apostrophe.
pub fn csv<R: IntoIterator<Item = String>>(
    headings: &[&str],
    rows: impl IntoIterator<Item = R>,
) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(headings.iter().map(|heading| heading.trim_start_matches('>')))?;
    for row in rows {
        let guard = |(cell, heading): (String, &&str)| {
            let is_formula =
                !heading.starts_with('>') && cell.trim_start().starts_with(['=', '+', '-', '@']);
            if is_formula { format!("'{}", printable(&cell)) } else { printable(&cell) }
        };
        writer.write_record(row.into_iter().zip(headings).map(guard))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A number with its thousands set apart.
pub fn count(number: impl Into<u64>) -> String {
    indicatif::HumanCount(number.into()).to_string()
}

/// The same, with a sign.
pub fn signed(number: i64) -> String {
    format!("{}{}", if number < 0 { '-' } else { '+' }, count(number.unsigned_abs()))
}

/// A size change, such as `+1,200 (+3.4%)`.
pub fn change(old: u64, new: u64) -> String {
    let difference = new as i64 - old as i64;
    match old {
        0 => signed(difference),
        _ => format!("{} ({:+.1}%)", signed(difference), 100.0 * difference as f64 / old as f64),
    }
}

/// A time in the unit that suits it, such as `48.1µs`.
pub fn duration(seconds: f64) -> String {
    // A harness gives fractions of a nanosecond, which a `Duration` lacks.
    if seconds < 1e-7 {
        return format!("{:.2}ns", seconds * 1e9);
    }
    format!("{:.1?}", std::time::Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// `name`, made short for a table. What lies deepest in brackets goes first, since a C++ function's own name may
/// follow a long result type.
pub fn shorten(name: &str) -> String {
    const MOST: usize = 70;
    let outlines = [usize::MAX, 3, 2, 1].map(|depth| outline(name, depth));
    let fitting = outlines.iter().find(|it| it.chars().count() <= MOST);
    shorten_to(fitting.unwrap_or(&outlines[3]), MOST)
}

/// `name` with three dots for whatever is within so many brackets or more.
fn outline(name: &str, hidden_depth: usize) -> String {
    let mut outline = String::new();
    let mut depth = 0usize;
    // Rust's `<T as Trait>::f` starts with brackets that are part of its path.
    let hidden_depth = hidden_depth.saturating_add(name.starts_with('<').into());
    for (at, character) in name.char_indices() {
        let before = &name[..at];
        let is_operator =
            before.trim_end_matches(['<', '>', '=']).ends_with("operator") || before.ends_with('-');
        if matches!(character, '>' | ')') && (character == ')' || !is_operator) {
            depth = depth.saturating_sub(1);
        }
        if depth < hidden_depth {
            outline.push(character);
        } else if !outline.ends_with("...") {
            outline.push_str("...");
        }
        if character == '(' || (character == '<' && !is_operator) {
            depth += 1;
        }
    }
    outline
}

/// The same, to `most` characters and three dots.
pub fn shorten_to(name: &str, most: usize) -> String {
    name.char_indices()
        .nth(most)
        .map_or_else(|| name.to_owned(), |(end, _)| format!("{}...", &name[..end]))
}
