//! `codealign profile`.

use crate::options::{Format, TopOption};
use crate::output::{self, printable};
use anyhow::{Context, Result};
use codealign::{FunctionSummary, Profile};
use codealign_core::profile::DEFAULT_PROFILE;
use serde::Serialize;
use std::path::{Path, PathBuf};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the hottest functions. The text is stable, so it can serve as git's textconv
    Show {
        /// Profiles, or folders of them. Their counts add up
        #[arg(required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        top: TopOption,
        /// How to write the result
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Add profiles up into one compact file, whose bytes depend only on the counts
    Merge {
        /// Profiles, or folders of them
        #[arg(required_unless_present = "weighted_input")]
        files: Vec<PathBuf>,
        /// An input whose counts are multiplied by W, which may be a fraction; may be repeated
        #[arg(long, value_name = "W,FILE", value_parser = weighted)]
        weighted_input: Vec<(f64, PathBuf)>,
        /// Where to write the sum. It may be one of the inputs
        #[arg(short, long, value_name = "OUT")]
        output: PathBuf,
    },
    /// Make a profile from `perf record`'s samples of a .cwasm, in any host
    Import(super::import::Options),
}

fn weighted(text: &str) -> Result<(f64, PathBuf), &'static str> {
    let (weight, file) = text.split_once(',').ok_or("give a weight, a comma and a file")?;
    let weight = match weight.split_once('/') {
        Some((above, below)) => above.parse::<f64>().and_then(|it| Ok(it / below.parse::<f64>()?)),
        None => weight.parse(),
    };
    let weight = weight.ok().filter(|&it| it > 0.0 && it.is_finite());
    Ok((weight.ok_or("the weight must be a number above 0, such as 3, 0.25 or 1/4")?, file.into()))
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Show { files, top, format } => {
            output::check_outputs(files, [output::STANDARD])?;
            show(&sum(files, &[])?, top.get(), *format)
        }
        Command::Merge { files, weighted_input, output } => {
            ensure_replaceable(output)?;
            output::write_file(output, &sum(files, weighted_input)?.to_bytes())
        }
        Command::Import(options) => {
            let path = options.output.as_deref().unwrap_or(DEFAULT_PROFILE.as_ref());
            output::check_outputs(options.inputs(), [path])?;
            ensure_replaceable(path)?;
            let mut profile = super::import::import(options)?;
            // The user has not named this file, and it may hold counts that took long to get.
            if options.output.is_none() && path.metadata().is_ok_and(|it| it.len() > 0) {
                profile.add_path(path).context(DEFAULT_PROFILE)?;
            }
            output::write_file(path, &profile.to_bytes())
        }
    }
}

/// A slip such as `-o program.wasm` must not cost the user that file.
fn ensure_replaceable(path: &Path) -> Result<()> {
    output::check_outputs(None::<&Path>, [path])?;
    if output::is_replaced(path)
        && path.metadata().is_ok_and(|it| it.len() > 0)
        && let Err(error @ codealign::ProfileError::Foreign) = Profile::load(path)
    {
        return Err(error).with_context(|| format!("{}: not replaced", path.display()));
    }
    Ok(())
}

fn sum(files: &[PathBuf], weighted: &[(f64, PathBuf)]) -> Result<Profile> {
    let mut sum = Profile::default();
    for file in files {
        sum.add_path(file).with_context(|| file.display().to_string())?;
    }
    for (weight, file) in weighted {
        Profile::load(file)
            .and_then(|more| sum.merge_weighted(&more, *weight))
            .with_context(|| file.display().to_string())?;
    }
    sum.warnings().iter().for_each(output::warning);
    Ok(sum)
}

fn show(profile: &Profile, top: usize, format: Format) -> Result<()> {
    #[derive(Serialize)]
    struct Json {
        functions: Vec<FunctionSummary>,
    }
    let mut functions = profile.summary();
    functions.truncate(top);
    if format == Format::Json {
        return output::print(&output::json(Json { functions })?);
    }
    // The widths are fixed, so that a change to one function changes one line.
    let line = |it: &FunctionSummary| {
        format!("{:>16} {:>14}  {}\n", it.count, it.calls, printable(&it.name))
    };
    output::print(&format!(
        "{:>16} {:>14}  function\n{}",
        "count",
        "calls",
        String::from_iter(functions.iter().map(line))
    ))
}
