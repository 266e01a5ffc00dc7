//! `codealign explain`.

use crate::arguments::{Format, TargetOption};
use crate::output;
use anyhow::Result;
use codealign::{Detail, OptLevel, Policy, ProfileTotals};
use codealign_driver::{Input, compile, wasm};
use serde::Serialize;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// CLIF or Wasm, to see what a profile or a --for matches in it
    input: Option<PathBuf>,
    #[command(flatten)]
    target: TargetOption,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options, policy: &Policy) -> Result<()> {
    #[derive(Serialize)]
    struct Json<'a> {
        target: String,
        settings: &'a [codealign_core::Explanation],
        notes: &'a [codealign::Note],
        #[serde(flatten)]
        matched: Option<ProfileTotals>,
    }
    let target = options.target.get()?;
    output::check_outputs(
        policy.profile_inputs().chain(options.input.as_deref()),
        [output::STANDARD],
    )?;
    let (rules, report) = match &options.input {
        None if target.wasmtime_flags.is_empty() => {
            (policy.resolve(target.arch, OptLevel::Speed)?.into(), None)
        }
        None => (wasm::rules(&target, policy)?.into(), None),
        Some(path) => compile(&Input::load(path)?, &target, policy, Detail::Sizes)
            .map(|it| (it.rules, Some(it.report)))?,
    };
    report.iter().flat_map(|report| report.coverage.misses()).for_each(output::warning);
    let (notes, matched) =
        report.as_ref().map_or((rules.notes(), None), |it| (&it.notes, it.coverage.profile()));
    let (target, settings) = (rules.arch().to_string(), rules.explanations());
    if options.format == Format::Json {
        return output::print(&output::json(Json { target, settings, notes, matched })?);
    }
    let rows =
        settings.iter().map(|line| [line.name.to_owned(), line.value.clone(), line.source.clone()]);
    let mut text =
        format!("target: {target}\n{}", output::table(&["setting", "value", "from"], rows));
    text.extend(notes.iter().map(|note| format!("note: {}\n", output::printable(&note.text))));
    match matched {
        Some(it) => {
            text += &format!(
                "the profile matches {} functions; {} of its own match nothing\n",
                it.profiled_functions, it.stale_functions
            )
        }
        None if rules.any_profile().is_some() => {
            text += "name the program too, to see what the profile matches\n"
        }
        None => {}
    }
    output::print(&text)
}
