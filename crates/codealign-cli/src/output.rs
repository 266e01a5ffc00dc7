//! Where results and messages go.

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result, ensure};
use comfy_table::{CellAlignment, Table};
use serde::Serialize;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Text from a user's file, made safe for a terminal: control characters become escapes.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { safe.extend(letter.escape_default()) } else { safe.push(letter) }
    }
    safe
}

fn message(kind: &str, colour: AnsiColor, text: &str) {
    let style = Style::new().bold().fg_color(Some(colour.into()));
    let one_line = text.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    // There is nowhere left to report a failure to write a message.
    let _ = writeln!(anstream::stderr(), "{style}{kind}:{style:#} {}", printable(&one_line));
}

pub fn warning(text: impl AsRef<str>) {
    message("warning", AnsiColor::Yellow, text.as_ref());
}

pub fn error(text: &str) {
    message("error", AnsiColor::Red, text);
}

/// Writes to standard output, with colour only if that is a terminal.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("standard output")
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes `text` to `path`, or with none to standard output.
pub fn write_or_print(path: Option<&Path>, text: &str) -> Result<()> {
    path.map_or_else(|| print(text), |path| write_file(path, text.as_bytes()))
}

/// Replaces `path` whole or not at all. `-` is standard output.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        if path == "-" {
            return io::stdout().write_all(bytes);
        }
        // A link is written through, and a device or pipe is not replaced.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return std::fs::write(path, bytes);
        }
        let folder = folder_of(&path)?;
        let permissions = old.map_or(PermissionsExt::from_mode(0o666), |old| old.permissions());
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
        file.as_file_mut().write_all(bytes)?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().with_context(|| path.display().to_string())
}

fn folder_of(path: &Path) -> io::Result<&Path> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    folder.metadata().map(|_| folder)
}

/// Fails now if [`write_file`] would find no place for `path`.
pub fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "{}: is a folder", path.display());
    if path == "-" || path.exists() {
        return Ok(());
    }
    folder_of(path)
        .and_then(tempfile::tempfile_in)
        .map(drop)
        .with_context(|| path.display().to_string())
}

/// Refuses to write over a file that the command reads.
pub fn refuse_overwrite<'a>(
    input: &Path,
    outputs: impl IntoIterator<Item = &'a Path>,
) -> Result<()> {
    for output in outputs {
        let is_same = (output == input && output != "-")
            || output
                .canonicalize()
                .is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output));
        ensure!(!is_same, "{}: the output would replace the input", output.display());
    }
    Ok(())
}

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

/// A bar on standard error, which shows only on a terminal and goes when it is dropped.
pub fn progress_bar(message: &'static str) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template("{msg} [{bar:40}] {percent}%, {eta} left")
        .expect("the template is valid");
    indicatif::ProgressBar::new(1).with_style(style.progress_chars("=> ")).with_message(message)
}

/// A size change, such as `+120 (+3.4%)`.
pub fn change(old: u64, new: u64) -> String {
    let difference = new as i64 - old as i64;
    if old == 0 {
        format!("{difference:+}")
    } else {
        format!("{difference:+} ({:+.1}%)", 100.0 * difference as f64 / old as f64)
    }
}

/// `name`, cut short for a table.
pub fn shorten(name: &str) -> String {
    const MOST: usize = 70;
    name.char_indices()
        .nth(MOST)
        .map_or_else(|| name.to_owned(), |(end, _)| format!("{}...", &name[..end]))
}
