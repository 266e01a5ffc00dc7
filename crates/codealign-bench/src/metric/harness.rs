//! Reads the figures that benchmark harnesses print.

use super::{Figure, compile};
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::sync::LazyLock;

/// A library that runs benchmarks for a set time, and prints what each took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Harness {
    /// Its console, JSON and CSV formats. The figure is the real time.
    GoogleBenchmark,
    /// The figure is its estimate.
    Criterion,
    /// Rust's own, and any that prints as it does.
    Libtest,
    /// The `testing` package.
    Go,
}

impl std::fmt::Display for Harness {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::GoogleBenchmark => "Google Benchmark",
            Self::Criterion => "criterion",
            Self::Libtest => "libtest",
            Self::Go => "Go",
        })
    }
}

/// One way in which a harness prints a figure.
struct Format {
    harness: Harness,
    /// Any output in this format has one of these. Looking for them first spares other programs the pattern.
    signs: &'static [&'static str],
    pattern: LazyLock<Regex>,
}

macro_rules! line_format {
    ($harness:ident, $signs:expr, $pattern:expr) => {
        Format {
            harness: Harness::$harness,
            signs: &$signs,
            pattern: LazyLock::new(|| compile($pattern).expect("it is valid")),
        }
    };
}

static FORMATS: [Format; 5] = [
    // The real time, the CPU time, and the iterations or repetitions.
    line_format!(
        GoogleBenchmark,
        ["Iterations"],
        r"^(?<name>\S.*?) +(?<value>[0-9.e+]+) (?<unit>[num]?s) +[0-9.e+]+ [num]?s +[0-9]+( |$)"
    ),
    line_format!(
        GoogleBenchmark,
        ["name,iterations,real_time"],
        r#"^"(?<name>.*?)",[0-9]+,(?<value>[0-9.e+-]+),[0-9.e+-]+,(?<unit>[num]?s),"#
    ),
    // A long name has a line to itself. The middle of the three times is the estimate.
    line_format!(
        Criterion,
        ["time:   ["],
        r"^(?<name>\S.*?)\s+time: +\[ *[0-9.]+ \S*s +(?<value>[0-9.]+) (?<unit>\S*s) +[0-9.]+ \S*s\]"
    ),
    line_format!(
        Libtest,
        ["ns/iter"],
        r"^test (?<name>.+?) +\.\.\. bench: +(?<value>[0-9,.]+) (?<unit>ns)/iter"
    ),
    // What a benchmark prints comes between its name and its figures.
    line_format!(
        Go,
        [" ns/op"],
        r"^(?<name>Benchmark\S*)([ \t].*\n([^B\n].*\n|\n)*?)??[ \t]+[0-9]+[ \t]+(?<value>[0-9.]+) (?<unit>ns)/op"
    ),
];

/// All the figures in `streams`, and the harness of the first.
pub(super) fn read(streams: &[String]) -> Option<(Harness, Vec<Figure>)> {
    let mut found = Vec::new();
    for text in streams {
        found.push((Harness::GoogleBenchmark, without_aggregates(read_json(text))));
        for format in FORMATS.iter().filter(|it| it.signs.iter().any(|sign| text.contains(sign))) {
            let matches = format.pattern.captures_iter(text);
            let mut figures = matches.filter_map(|it| Figure::of_match(&it).ok()).collect();
            if format.harness == Harness::GoogleBenchmark {
                figures = without_aggregates(figures);
            }
            found.push((format.harness, figures));
        }
    }
    let &(harness, _) = found.iter().find(|(_, figures)| !figures.is_empty())?;
    Some((harness, found.into_iter().flat_map(|(_, figures)| figures).collect()))
}

fn read_json(text: &str) -> Vec<Figure> {
    #[derive(Deserialize)]
    struct Report {
        benchmarks: Vec<Run>,
    }
    #[derive(Deserialize)]
    struct Run {
        name: String,
        real_time: Option<f64>,
        time_unit: Option<String>,
    }
    let figure = |run: Run| Some(Figure::new(&run.name, run.real_time?, &run.time_unit?));
    let runs = serde_json::from_str::<Report>(text).map_or(Vec::new(), |it| it.benchmarks);
    runs.into_iter().filter_map(figure).collect()
}

/// Google Benchmark follows repetitions with statistics of them. Its median stands in where it prints only those.
fn without_aggregates(figures: Vec<Figure>) -> Vec<Figure> {
    let names: HashSet<_> = figures.iter().map(|it| it.benchmark.name.clone()).collect();
    let keep = |mut figure: Figure| {
        let Some((run, statistic)) = figure.benchmark.name.rsplit_once('_') else {
            return Some(figure);
        };
        let is_aggregated =
            ["mean", "median", "stddev"].iter().all(|it| names.contains(&format!("{run}_{it}")));
        if !is_aggregated {
            return Some(figure);
        }
        if statistic != "median" || names.contains(run) {
            return None;
        }
        figure.benchmark.name = run.into();
        Some(figure)
    };
    figures.into_iter().filter_map(keep).collect()
}
