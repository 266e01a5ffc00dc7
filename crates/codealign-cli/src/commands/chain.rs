//! `codealign chain`.

use crate::options::{FilterOption, Format, TopOption};
use crate::{output, status};
use anyhow::Result;
use codealign::Policy;
use codealign_audit::chain::{self, Chain, power};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Options {
    /// Objects and archives, and what was linked from them [default: the executable of --pid]
    #[arg(required_unless_present = "pid")]
    files: Vec<PathBuf>,
    /// The alignments that must hold, beyond those that the objects declare
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, default_value = "")]
    require: Policy,
    /// Also check the addresses in this running process
    #[arg(long, value_name = "P")]
    pid: Option<u32>,
    #[command(flatten)]
    filter: FilterOption,
    #[command(flatten)]
    top: TopOption,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let paths = match options.pid {
        Some(pid) if options.files.is_empty() => vec![chain::executable_of(pid)?],
        _ => options.files.clone(),
    };
    output::check_outputs(&paths, [output::STANDARD])?;
    let subjects =
        paths.iter().map(|path| super::subjects::open_binary(path)).collect::<Result<Vec<_>>>()?;
    let filter = options.filter.get();
    let chain = chain::follow(&subjects, &options.require, options.pid, &|name| {
        filter.as_ref().is_none_or(|passes| passes(name))
    })?;
    output::print(&match options.format {
        Format::Text => text(&chain, options.top.get()),
        Format::Json => {
            #[derive(serde::Serialize)]
            struct Json<'a> {
                broken_by: Option<chain::Stage>,
                #[serde(flatten)]
                chain: &'a Chain,
            }
            output::json(Json {
                broken_by: chain.losses.first().map(|loss| loss.stage),
                chain: &chain,
            })?
        }
    })?;
    if chain.losses.is_empty()
        && let Some(gap) = chain.unexamined.first()
    {
        anyhow::bail!("{gap}");
    }
    Ok(status(chain.losses.is_empty()))
}

fn text(chain: &Chain, top: usize) -> String {
    let limited = |table: String, rows: usize| {
        if rows > top { format!("{table}... and {} more\n\n", rows - top) } else { table + "\n" }
    };
    let mut sections: Vec<_> = chain.sections.iter().collect();
    sections.sort_by_key(|line| line.useless.is_none() && chain.sections.len() > top);
    let sections = sections.into_iter().take(top).map(|line| {
        let segment = line.segment.map(power).unwrap_or_default();
        let share = format!("{} of {}", line.symbols_on_declared, line.symbols);
        [
            line.file.clone(),
            line.section.clone(),
            power(line.declared),
            segment,
            share,
            line.useless.as_ref().map(|why| format!("useless: {why}")).unwrap_or_default(),
        ]
    });
    let mut text = limited(
        output::table(&["file", "section", "declared", "p_align", ">symbols on it", ""], sections),
        chain.sections.len(),
    );
    text += &limited(
        output::table(
            &[">alignments", "checked in"],
            chain.checked.iter().take(top).map(|(file, count)| [count.to_string(), file.clone()]),
        ),
        chain.checked.len(),
    );
    text.extend(chain.notes.iter().map(|note| format!("note: {}\n", output::printable(note))));
    let Some(first) = chain.losses.first() else {
        return text
            + match (chain.unexamined.is_empty(), chain.could_break) {
                (true, true) => "ok: every alignment holds\n",
                (true, false) => {
                    "this is what the objects declare; to check it, name the linked file too, or give --require\n"
                }
                (false, _) => "",
            };
    };
    let losses = chain.losses.iter().take(top).map(|loss| {
        [
            loss.stage.to_string(),
            loss.file.clone(),
            output::shorten(&loss.symbol),
            loss.detail.clone(),
        ]
    });
    text +=
        &limited(output::table(&["lost by", "seen in", "symbol", ""], losses), chain.losses.len());
    text + &format!("broken: {} lost, first by the {}\n", chain.losses.len(), first.stage)
}
