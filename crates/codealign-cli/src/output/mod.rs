//! Where results and messages go.

mod files;
mod formats;

pub use files::{
    STANDARD, check_outputs, is_replaced, is_standard_output, or_standard, write_file, write_files,
    write_or_print,
};
pub use formats::{
    change, count, csv, duration, json, markdown_fence, markdown_table, markdown_text, shorten,
    shorten_to, signed, table,
};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use std::io::{self, Write};

/// Text from a user's file, made safe for a terminal and for XML: control characters, and the two
/// characters that XML forbids, become escapes.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}') {
            safe.extend(letter.escape_default())
        } else {
            safe.push(letter)
        }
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
    write_stream(anstream::stdout().lock(), text.as_bytes()).context("standard output")
}

/// A reader that has gone is no error, and no reason to skip a check or another output.
fn write_stream(mut stream: impl Write, bytes: &[u8]) -> io::Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// A bar on standard error, which shows only on a terminal and goes when it is dropped.
pub fn progress_bar(message: &'static str) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template("{msg} [{bar:40}] {percent}%, {eta} left")
        .expect("the template is valid");
    indicatif::ProgressBar::new(1).with_style(style.progress_chars("=> ")).with_message(message)
}
