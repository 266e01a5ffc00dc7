//! `codealign explain`.

use crate::options::{CoverageGate, Format, InputOptions, TopOption};
use crate::{output, status, tables};
use anyhow::Result;
use codealign::{Detail, OptLevel, Policy, ProfileTotals};
use codealign_driver::{Input, compile, wasm};
use serde::Serialize;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// CLIF, Wasm or a .cwasm, to see what a profile or a --for matches in it
    input: Option<PathBuf>,
    #[command(flatten)]
    target: InputOptions,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    top: TopOption,
    #[command(flatten)]
    gate: CoverageGate,
}

pub fn run(options: &Options, policy: &Policy) -> Result<ExitCode> {
    #[derive(Serialize)]
    struct Json<'a> {
        target: String,
        settings: &'a [codealign_core::Explanation],
        notes: &'a [codealign::Note],
        #[serde(flatten)]
        matched: Option<ProfileTotals>,
        #[serde(skip_serializing_if = "Option::is_none")]
        lost_functions: Option<&'a [codealign::Loss]>,
    }
    let target = options.target.get()?;
    output::check_outputs(
        policy.profile_inputs().chain(options.input.as_deref()),
        [output::STANDARD],
    )?;
    if options.input.is_none() {
        target.ensure_has_no_cwasm_settings()?;
    }
    let (rules, report) = match &options.input {
        None if target.wasmtime_flags.is_empty() => {
            (policy.resolve(target.arch, OptLevel::Speed)?.into(), None)
        }
        None => (wasm::rules(&target, policy)?.into(), None),
        Some(path) => compile(&Input::load(path)?, &target, policy, Detail::Sizes)
            .map(|it| (it.rules, Some(it.report)))?,
    };
    report.iter().flat_map(|report| report.coverage.warnings()).for_each(output::warning);
    let (notes, matched) =
        report.as_ref().map_or((rules.notes(), None), |it| (&it.notes, it.coverage.profile()));
    let target = rules.arch().to_string();
    let settings = rules.explanations();
    let mut losses = report.as_ref().map(|it| it.coverage.losses()).unwrap_or_default();
    losses.truncate(options.top.get());
    let status = status(options.gate.passes(matched)?);
    if options.format == Format::Json {
        let lost_functions = matched.map(|_| &losses[..]);
        return output::print(&output::json(Json {
            target,
            settings,
            notes,
            matched,
            lost_functions,
        })?)
        .map(|()| status);
    }
    let rows =
        settings.iter().map(|line| [line.name.to_owned(), line.value.clone(), line.source.clone()]);
    let mut text =
        format!("target: {target}\n{}", output::table(&["setting", "value", "from"], rows));
    text.extend(notes.iter().map(|note| format!("note: {}\n", output::printable(&note.text))));
    match matched {
        Some(it) => {
            text += &format!(
                "the profile matches {} functions; {} functions in the profile were not found; {:.1}% of its counts found their branch\n",
                it.profiled_functions,
                it.stale_functions,
                (it.profile_coverage * 1000.0).floor() / 10.0
            )
        }
        None if rules.any_profile().is_some() => {
            text += "name the program too, to see what the profile matches\n"
        }
        None => {}
    }
    if !losses.is_empty() {
        text +=
            &tables::text(vec![("Counts that found no branch".into(), tables::losses(&losses))]);
    }
    output::print(&text).map(|()| status)
}
