//! What is compared, and how it is read from a run. Less is always better.

mod harness;

use crate::process::last_words;
use anyhow::{Context, Result, ensure};
pub use harness::Harness;
use regex::Regex;
use serde::{Deserialize, Serialize};
use statrs::statistics::Statistics;
use std::collections::BTreeMap;
use std::time::Duration;

/// What to take from each run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// A harness's own figures if it prints any, and otherwise the wall time.
    Auto,
    /// The time that it takes.
    #[default]
    Wall,
    /// The time that processors spend on it.
    Cpu,
    /// The figures that this regular expression finds in its output.
    Pattern(String),
    /// The figures of this harness.
    Harness(Harness),
}

impl std::str::FromStr for Metric {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text {
            "auto" => Self::Auto,
            "wall" => Self::Wall,
            "cpu" => Self::Cpu,
            _ => {
                ensure!(
                    compile(text)?.capture_names().any(|name| name == Some("value")),
                    "give auto, wall, cpu, or a regular expression with a group (?<value>...)"
                );
                Self::Pattern(text.into())
            }
        })
    }
}

impl std::fmt::Display for Metric {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Auto => f.write_str("the program's own figures, or else wall time"),
            Self::Wall => f.write_str("wall time"),
            Self::Cpu => f.write_str("CPU time"),
            Self::Pattern(pattern) => write!(f, "the figures that match {pattern}"),
            Self::Harness(harness) => write!(f, "{harness}'s own figures"),
        }
    }
}

/// What one run did.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub wall_time: Duration,
    pub cpu_time: Duration,
    /// Of a whole process.
    pub peak_bytes: Option<u64>,
    pub status: i32,
    pub output: Vec<u8>,
    pub errors: Vec<u8>,
}

/// One thing that a run measures.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Benchmark {
    /// Empty if the program names none.
    pub name: String,
    /// `None` for a time, which is then in nanoseconds. Figures in two other units are never compared.
    pub unit: Option<String>,
}

impl Benchmark {
    /// The run as a whole.
    pub const WHOLE: Self = Self { name: String::new(), unit: None };
}

/// A number that a program printed.
struct Figure {
    benchmark: Benchmark,
    value: f64,
}

impl Figure {
    fn new(name: &str, value: f64, unit: &str) -> Self {
        let nanoseconds = match unit {
            "ps" => Some(1e-3),
            "ns" | "nsec" | "nanoseconds" => Some(1.0),
            "us" | "µs" | "μs" | "usec" | "microseconds" => Some(1e3),
            "ms" | "msec" | "milliseconds" => Some(1e6),
            "s" | "sec" | "secs" | "seconds" => Some(1e9),
            _ => None,
        };
        let unit = nanoseconds.is_none().then(|| unit.into());
        let benchmark = Benchmark { name: name.trim().into(), unit };
        Self { benchmark, value: value * nanoseconds.unwrap_or(1.0) }
    }

    /// From the groups `name`, `value` and `unit`.
    fn of_match(found: &regex::Captures) -> Result<Self> {
        let group = |name| found.name(name).map_or("", |it| it.as_str().trim());
        Ok(Self::new(group("name"), parse_number(group("value"))?, group("unit")))
    }
}

/// A comma is taken only between groups of three digits, since elsewhere it may be a decimal point.
fn parse_number(text: &str) -> Result<f64> {
    let whole = text.split('.').next().unwrap_or_default();
    let is_grouped = !text[whole.len()..].contains(',')
        && whole.split(',').skip(1).all(|group| group.len() == 3);
    let number = if is_grouped { text.replace(',', "").parse().ok() } else { None };
    number.filter(|it: &f64| it.is_finite()).with_context(|| format!("'{text}' is not a number"))
}

fn compile(pattern: &str) -> Result<Regex> {
    Ok(regex::RegexBuilder::new(pattern).multi_line(true).crlf(true).build()?)
}

/// What was read from one run.
pub(crate) struct Reading {
    /// What it turned out to be, which is never `Auto`.
    pub metric: Metric,
    pub values: BTreeMap<Benchmark, f64>,
}

impl Metric {
    /// Whether it is read from the output, which then differs from run to run.
    pub fn is_printed(&self) -> bool {
        matches!(self, Self::Pattern(_) | Self::Harness(_))
    }

    pub(crate) fn read(&self, outcome: &Outcome) -> Result<Reading> {
        let whole = |metric, time: Duration| {
            let nanoseconds = (time.as_nanos() as f64).max(1.0);
            Ok(Reading { metric, values: BTreeMap::from([(Benchmark::WHOLE, nanoseconds)]) })
        };
        let streams = || {
            [&outcome.output, &outcome.errors].map(|it| {
                String::from_utf8_lossy(&anstream::adapter::strip_bytes(it).into_vec()).into_owned()
            })
        };
        let (metric, figures) = match self {
            Self::Wall => return whole(Self::Wall, outcome.wall_time),
            Self::Cpu => return whole(Self::Cpu, outcome.cpu_time),
            Self::Auto | Self::Harness(_) => match harness::read(&streams()) {
                Some((harness, figures)) => (Self::Harness(harness), figures),
                None => return whole(Self::Wall, outcome.wall_time),
            },
            Self::Pattern(pattern) => {
                let streams = streams();
                let pattern = compile(pattern)?;
                let found = streams.iter().flat_map(|text| pattern.captures_iter(text));
                let figures: Vec<_> =
                    found.map(|it| Figure::of_match(&it)).collect::<Result<_>>()?;
                ensure!(
                    !figures.is_empty(),
                    "it printed nothing that --metric matches{}",
                    last_words(&outcome.errors)
                );
                (self.clone(), figures)
            }
        };
        let mut repetitions = BTreeMap::<_, Vec<_>>::new();
        for Figure { benchmark, value } in figures {
            repetitions.entry(benchmark).or_default().push(value);
        }
        // A median would hide a change in one of several figures that share a name.
        let values =
            repetitions.into_iter().map(|(benchmark, it)| (benchmark, it.geometric_mean()));
        Ok(Reading { metric, values: values.collect() })
    }
}

#[cfg(test)]
mod tests;
