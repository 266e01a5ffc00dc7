//! `codealign tune`.

use super::kernels::{KernelOptions, seconds};
use crate::options::{Format, HostOptions};
use crate::{output, tables};
use anyhow::Result;
use codealign_bench::Tuning;
use codealign_driver::Target;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    kernels: KernelOptions,
    #[command(flatten)]
    host: HostOptions,
    /// Also try policies that use this profile; may be repeated. `-fprofile-use=FILE` is the same
    #[arg(long = "fprofile-use", value_name = "FILE", conflicts_with = "build")]
    profiles: Vec<String>,
    /// The time budget
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    time: Duration,
    /// The most that text may grow over stock's; may be negative
    #[arg(long, value_name = "PCT", allow_negative_numbers = true)]
    max_growth: Option<f64>,
    /// How to write the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    output::check_outputs(options.kernels.files(), [output::STANDARD])?;
    let max_text_ratio = options.max_growth.map_or(f64::INFINITY, |percent| 1.0 + percent / 100.0);
    let flags: Vec<_> =
        options.profiles.iter().map(|file| format!("-fprofile-use={file}")).collect();
    let quote = |flag: &String| {
        if flag.contains(|it: char| it.is_whitespace() || "'\"\\".contains(it)) {
            Ok(shlex::try_quote(flag)?.into())
        } else {
            Ok(flag.clone())
        }
    };
    let profile_flags = flags.iter().map(quote).collect::<Result<Vec<String>>>()?.join(" ");
    let tuning =
        options.kernels.in_lab(&options.host.apply(Target::host()?)?, |lab, progress| {
            Tuning::search(
                lab,
                options.time,
                options.kernels.run.seed(),
                max_text_ratio,
                &profile_flags,
                progress,
            )
        })?;
    output::print(&match options.format {
        Format::Text => text(&tuning),
        Format::Json => output::json(&tuning)?,
    })
}

fn text(tuning: &Tuning) -> String {
    let Some(confirmation) = &tuning.confirmation else {
        return "No policy is within the size limit, so nothing beats stock.\n".into();
    };
    let rows = tuning.trials.iter().map(|trial| {
        [trial.policy.clone(), format!("{:.3}", trial.geomean), format!("{:.3}", trial.text_ratio)]
    });
    let outcome = match &tuning.flags {
        Some(flags) => format!("These flags beat stock:\n{flags}"),
        None => "Nothing was shown to beat stock.".into(),
    };
    format!(
        "The search, whose best times are flattered by luck:\n{}\nThe winner, on fresh placements:\n{}\n{outcome}\n",
        output::table(&["policy", ">time", ">text"], rows),
        tables::bench::text(confirmation, None)
    )
}
