//! `codealign compile`.

use crate::options::{CoverageGate, InputOptions};
use crate::output::{self, count, printable};
use crate::status;
use anyhow::{Result, ensure};
use codealign::{Detail, FunctionReport, Policy, Report, Rules};
use codealign_audit::listing::{Item, Text};
use codealign_core::{CACHE_LINE, GivenUp};
use codealign_driver::assembly::assemble;
use codealign_driver::{Compiled, Input, compile};
use serde::Serialize;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// A .cwasm, .wasm, .wat or .clif file, or - for standard input; or a .s file of GNU assembly
    input: PathBuf,
    #[command(flatten)]
    target: InputOptions,
    /// Where to write the object, the .cwasm or the listing
    #[arg(short, long, value_name = "OUT", required_unless_present_any = ["listing", "report"])]
    output: Option<PathBuf>,
    /// Write a listing, with each pad and its reason, in place of the code. For assembly, write assembly
    #[arg(short = 'S', long)]
    listing: bool,
    /// Also write a JSON report of sizes, pads, loops and times
    #[arg(long, value_name = "R.json")]
    report: Option<PathBuf>,
    /// Take the report's taken branches and dispatches from this profile. It changes no code; may be repeated
    #[arg(long, value_name = "FILE")]
    weigh_by: Vec<PathBuf>,
    #[command(flatten)]
    gate: CoverageGate,
}

pub fn run(options: &Options, policy: &Policy) -> Result<ExitCode> {
    let mut policy =
        options.weigh_by.iter().fold(policy.clone(), |policy, it| policy.weighed_by(it));
    policy.read_profiles()?;
    let code_path =
        options.output.as_deref().or(options.listing.then_some(output::STANDARD.as_ref()));
    let counts_to =
        if code_path.is_some_and(output::is_replaced) { policy.profile_output() } else { None };
    output::check_outputs(counts_to, code_path)?;
    output::check_outputs(
        policy.profile_inputs().chain([&*options.input]).chain(options.target.wasm()),
        code_path.into_iter().chain(options.report.as_deref()),
    )?;
    if options.input.extension().is_some_and(|it| it == "s" || it == "S") {
        ensure!(
            options.report.is_none() && options.weigh_by.is_empty(),
            "--report and --weigh-by are for CLIF and Wasm: `audit` the object"
        );
        ensure!(
            options.input.extension() != Some("S".as_ref()),
            "a .S file needs the C preprocessor first: `cc -E` makes a .s file of it"
        );
        options.gate.passes(None)?;
        options.target.get()?.ensure_has_no_cwasm_settings()?;
        let assembled = assemble(
            &Input::read(&options.input)?,
            &options.input,
            &options.target.get()?,
            &policy,
        )?;
        assembled.warnings.iter().for_each(output::warning);
        let bytes = if options.listing { assembled.text } else { assembled.object };
        return output::write_file(output::or_standard(&options.output), &bytes)
            .map(|()| status(true));
    }
    let detail =
        if options.listing || options.report.is_some() { Detail::Pads } else { Detail::Sizes };
    let compiled = compile(&Input::load(&options.input)?, &options.target.get()?, &policy, detail)?;
    compiled.report.warnings().for_each(output::warning);
    if !options.gate.passes(compiled.report.coverage.profile())? {
        return Ok(status(false));
    }
    let listing = options.listing.then(|| listing(&compiled)).transpose()?;
    let report = options
        .report
        .as_ref()
        .map(|_| report_json(&compiled.report, &compiled.rules))
        .transpose()?;
    let code = code_path.zip(Some(listing.as_ref().map_or(&compiled.file[..], String::as_bytes)));
    let report = options.report.as_deref().zip(report.as_deref().map(str::as_bytes));
    output::write_files(&Vec::from_iter(code.into_iter().chain(report)))?;
    Ok(status(true))
}

fn report_json(report: &Report, rules: &Rules) -> Result<String> {
    #[derive(Serialize)]
    struct Json<'a> {
        target: String,
        #[serde(flatten)]
        totals: codealign::Totals,
        #[serde(flatten)]
        profile: Option<codealign::ProfileTotals>,
        codegen_seconds: f64,
        pass_seconds: f64,
        check_seconds: f64,
        settings: &'a [codealign_core::Explanation],
        notes: &'a [codealign::Note],
        by_function: &'a [FunctionReport],
    }
    output::json(Json {
        target: report.arch.to_string(),
        totals: report.totals(),
        profile: report.coverage.profile(),
        codegen_seconds: report.codegen_time.as_secs_f64(),
        pass_seconds: report.pass_time.as_secs_f64(),
        check_seconds: report.check_time.as_secs_f64(),
        settings: rules.explanations(),
        notes: &report.notes,
        by_function: &report.functions,
    })
}

fn listing(Compiled { file, report, rules }: &Compiled) -> Result<String> {
    let text = Text::of_file(file, report.arch, &report.functions)?;
    let mut out = String::new();
    for function in &report.functions {
        list_function(&mut out, &text, function, rules)?;
    }
    for note in &report.notes {
        writeln!(out, "; note: {}", note.text)?;
    }
    let totals = report.totals();
    writeln!(
        out,
        "; text {} bytes, padding {} ({} executed)",
        count(totals.text_bytes),
        count(totals.padding_bytes),
        count(totals.executed_padding_bytes)
    )?;
    writeln!(
        out,
        "; loops {}, needless {CACHE_LINE}-byte crossings {}",
        count(totals.loops),
        count(totals.needless_crossings)
    )?;
    Ok(out)
}

fn list_function(
    out: &mut String,
    text: &Text,
    function: &FunctionReport,
    rules: &Rules,
) -> Result<()> {
    if function.gap > 0 {
        let reason = function.gap_setting.map_or_else(
            || format!("the host, or its boundary of {}", function.alignment),
            |setting| rules.source_of(setting).to_owned(),
        );
        writeln!(
            out,
            "{:6x}    ; pad {} bytes, dead: function ({reason})",
            function.address - u64::from(function.gap),
            function.gap
        )?;
    }
    writeln!(out, "{}:", printable(&function.readable_name()))?;
    if let Some(reason) = &function.skipped {
        writeln!(out, "          ; left unaligned: {reason}")?;
    }
    let mut given_up = function.given_up.iter().peekable();
    for line in text.list(function) {
        let address = function.address + u64::from(line.range.start);
        let item = &line.item;
        while let Some(GivenUp { boundary, max_skip, setting, .. }) =
            given_up.next_if(|it| it.offset <= line.range.start)
        {
            let source = rules.source_of(*setting);
            writeln!(
                out,
                "          ; pad to {boundary} given up: it needs over {max_skip} bytes ({source})"
            )?;
        }
        match item {
            Item::Label(_) => writeln!(out, "        {item}")?,
            Item::Loop(..) | Item::Decision(_) | Item::Change(_) => {
                writeln!(out, "          {item}")?
            }
            Item::Text(text) => writeln!(out, "{address:6x}    {}", printable(text))?,
            Item::Pad(pad) => {
                writeln!(out, "{address:6x}    {item} ({})", rules.source_of(pad.setting))?
            }
        }
        let end = function.address + u64::from(line.range.end);
        let edge = end - end % u64::from(CACHE_LINE);
        if edge > address {
            let place = if edge < end { ", inside the above" } else { "" };
            writeln!(out, "          ; ---- line ends at {edge:x}{place}")?;
        }
    }
    Ok(writeln!(out)?)
}
