//! `codealign audit`.

use crate::options::{FilterOption, InputOptions, PerfOption, TableFormat, TopOption, percentage};
use crate::tables::{self, audit::Findings};
use crate::{output, pages, status};
use anyhow::{Result, ensure};
use codealign::{Detail, Policy};
use codealign_audit::{Account, Audit, Grouping, Subject};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// Objects, archives, executables or libraries; or a .cwasm, Wasm or CLIF, which is laid out under the policy flags
    #[arg(required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    target: InputOptions,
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
    perf: PerfOption,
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
    Package,
    Cause,
}

pub fn run(options: &Options, policy: &Policy) -> Result<ExitCode> {
    let subjects = open(options, policy)?;
    let filter = options.filter.get();
    let bar = output::progress_bar("auditing");
    let mut audit = Audit::new(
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
    options.perf.weigh(&mut audit)?;
    let findings = find(&audit, options)?;
    drop(bar);

    let text = match options.format {
        TableFormat::Text => tables::audit::text(&findings),
        TableFormat::Json => output::json(&findings)?,
        TableFormat::Csv => tables::audit::csv(&findings)?,
        TableFormat::Markdown => tables::audit::markdown(&findings),
        TableFormat::Html => pages::audit(&audit, &findings, options.top.get()),
    };
    output::write_or_print(options.output.as_deref(), &text)?;
    options.max_padding.map_or(Ok(ExitCode::SUCCESS), |most| gate(&findings.total, most))
}

/// Judges the share of padding. Unread bytes could all be padding.
fn gate(total: &Account, most: f64) -> Result<ExitCode> {
    ensure!(total.totals.text_bytes > 0, "--max-padding examined nothing: no code here matches");
    let percent = total.padding_percent();
    if percent > most {
        output::error(&format!("padding is {percent:.2}% of the text, over the limit of {most}%"));
        return Ok(status(false));
    }
    let unread = 100.0 * total.unknown_bytes as f64 / total.totals.text_bytes as f64;
    ensure!(
        percent + unread <= most,
        "--max-padding cannot tell: padding is {percent:.2}% of the text, but another {unread:.2}% could not be read"
    );
    Ok(status(true))
}

fn open(options: &Options, policy: &Policy) -> Result<Vec<Subject>> {
    let target = options.target.get()?;
    let what_ifs =
        options.what_if.iter().map(|flags| flags.parse()).collect::<Result<Vec<Policy>, _>>()?;
    let profiles = what_ifs.iter().chain([policy]).flat_map(Policy::profile_inputs);
    output::check_outputs(
        options
            .files
            .iter()
            .chain(&options.perf.perf)
            .map(AsRef::as_ref)
            .chain(profiles)
            .chain(options.target.wasm()),
        [output::or_standard(&options.output)],
    )?;
    let open = |path: &PathBuf| super::subjects::open(path, &target, policy, Detail::Pads);
    let subjects = options.files.iter().map(open).collect::<Result<Vec<_>>>()?;
    ensure!(
        subjects.iter().any(|subject| subject.report().is_some()) || *policy == Policy::default(),
        "policy flags apply to CLIF, Wasm and a .cwasm; for a binary, give them as --what-if 'FLAGS'"
    );
    super::subjects::ensure_target_is_used(&subjects, &target)?;
    Ok(subjects)
}

fn find(audit: &Audit, options: &Options) -> Result<Findings> {
    let grouping = match options.by {
        By::File => Grouping::File,
        By::Section => Grouping::Section,
        By::Function => Grouping::Function,
        By::Package => Grouping::Package,
        By::Cause => Grouping::Cause,
    };
    ensure!(
        options.what_if.is_empty() || options.filter.get().is_none(),
        "--what-if lays out whole sections, so it cannot take --filter"
    );
    let top = options.top.get();
    let (tiny_function_count, tiny_functions) = audit.tiny_functions(top);
    let what_if =
        options.what_if.iter().map(|flags| audit.what_if(flags)).collect::<Result<Vec<_>>>()?;
    what_if.iter().flat_map(|it| &it.warnings).for_each(output::warning);
    let more = match options.files.len() - 1 {
        0 => String::new(),
        others => format!(" and {} more", output::count(others as u64)),
    };
    let (producer, arch) = audit.producer();
    Ok(Findings {
        producer,
        laid_out_by: audit.provenances(),
        arch,
        sampled: audit.sampled(top),
        subject: format!("{}{more}", options.files[0].display()),
        total: audit.total(),
        what_if,
        rows: audit.rows(grouping, top),
        crossings: audit.crossings(top),
        tiny_function_count,
        tiny_functions,
        unread: audit.unread(top),
        heat: audit.heat(top),
    })
}
