//! `codealign realign`.

use crate::options::{Format, TopOption};
use crate::output;
use anyhow::{Context, Result};
use codealign::{Arch, Detail, Policy, Report};
use codealign_audit::Audit;
use codealign_realign::{Exception, Realigned, realign};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// An Alpha ELF object or archive
    input: PathBuf,
    /// Where to write the result; it may be the input
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    top: TopOption,
    /// How to write the report
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options, policy: &Policy) -> Result<()> {
    let rules = policy.resolve_for_binary(Arch::Alpha)?;
    // The report has no place on a stream that carries the object.
    let report = (!output::is_standard_output(&options.output)).then_some(output::STANDARD);
    output::check_outputs([&options.input], report)?;
    let spoilt = (!output::is_replaced(&options.output)).then_some(&options.input);
    output::check_outputs(spoilt, [&options.output])?;
    let subject = super::subjects::open_binary(&options.input)?;
    let realigned =
        realign(subject.bytes(), policy).with_context(|| options.input.display().to_string())?;
    let mut reached = Report::new(&rules);
    if rules.has_overrides() {
        let audit = Audit::new(std::slice::from_ref(&subject), Detail::Sizes, None, |_, _| {})?;
        audit.functions().for_each(|(_, function)| reached.coverage.count(function));
    }
    reached.judge(&rules)?;
    reached.warnings().for_each(output::warning);
    output::write_file(&options.output, &realigned.bytes)?;
    match options.format {
        _ if report.is_none() => Ok(()),
        Format::Json => output::print(&output::json(&realigned)?),
        Format::Text => output::print(&text(&realigned, options.top.get())),
    }
}

fn text(realigned: &Realigned, top: usize) -> String {
    let list = |heading: &str, exceptions: &[Exception]| {
        let rows = exceptions
            .iter()
            .take(top)
            .map(|exception| [exception.name.clone(), exception.reason.clone()]);
        let more = if exceptions.len() > top {
            format!("... and {} more; --top 0 lists all\n", exceptions.len() - top)
        } else {
            String::new()
        };
        if exceptions.is_empty() {
            String::new()
        } else {
            format!("{}{more}\n", output::table(&[heading, "because"], rows))
        }
    };
    let before = realigned.text_bytes_before;
    let after = realigned.text_bytes;
    let lists =
        list("moved whole", &realigned.moved_whole) + &list("copied unchanged", &realigned.copied);
    format!("{lists}text {before} -> {after} bytes, {}\n", output::change(before, after))
}
