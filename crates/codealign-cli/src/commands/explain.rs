//! `codealign explain`.

use crate::arguments::{Format, TargetOption};
use crate::output;
use anyhow::Result;
use codealign::{OptLevel, Policy};
use serde_json::json;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: TargetOption,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options, policy: &Policy) -> Result<()> {
    let rules = policy.resolve(options.target.get()?.arch, OptLevel::Speed)?;
    let (target, settings) = (rules.arch().to_string(), rules.explanations());
    if options.format == Format::Json {
        return output::print(&output::json(
            json!({ "target": target, "settings": settings, "notes": rules.notes() }),
        )?);
    }
    let rows =
        settings.iter().map(|line| [line.name.to_owned(), line.value.clone(), line.source.clone()]);
    let notes: String = rules.notes().iter().map(|note| format!("note: {}\n", note.text)).collect();
    output::print(&format!(
        "target: {target}\n{}{notes}",
        output::table(&["setting", "value", "from"], rows)
    ))
}
