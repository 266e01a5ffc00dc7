//! The tables of an A/B run.

use super::{Table, label};
use crate::output::{self, printable};
use anyhow::Result;
use codealign_bench::{Analysis, CONTROL, Row, Speed};
use std::time::Duration;

pub fn text(analysis: &Analysis, budget: Option<Duration>) -> String {
    let [summary, results] = [summary(analysis), results(analysis)].map(Table::text);
    let notes: Vec<_> = notes(analysis, budget).iter().map(|note| printable(note)).collect();
    format!("{summary}\n{results}\n{}\n", notes.join("\n"))
}

pub fn markdown(analysis: &Analysis, budget: Option<Duration>) -> String {
    let [summary, results] = [summary(analysis), results(analysis)].map(Table::markdown);
    let notes: String = notes(analysis, budget)
        .iter()
        .map(|note| format!("- {}\n", output::markdown_text(note)))
        .collect();
    format!("{summary}\n{results}\n{notes}")
}

/// How to read the tables, and the conditions of the run. `budget` is the time that it took.
pub fn notes(analysis: &Analysis, budget: Option<Duration>) -> Vec<String> {
    let setup = &analysis.setup;
    let baseline = label(&setup.policies[0]);
    if !is_timed(analysis) {
        return vec![format!(
            "Sizes only, against {baseline}: {} is not this machine, and an emulator's times say nothing about alignment.",
            setup.target
        )];
    }
    let seeds: Vec<_> = analysis.seeds.iter().map(u64::to_string).collect();
    let placements: usize =
        analysis.results.iter().filter(|row| row.policy == CONTROL).map(|row| row.placements).sum();
    let mut notes = vec![
        format!(
            "Compared: {}, over that of {baseline}, which the control repeats. All intervals hold together at 99%, for the speeds that the machine had in this run.",
            analysis.metric
        ),
        "Worst is a policy's slowest placement over its fastest, both timed again.".into(),
        format!(
            "{}; {}; seed {}; {placements} placements; codealign {}",
            setup.cpu,
            setup.target,
            seeds.join(", "),
            setup.version
        ),
    ];
    for row in analysis.results.iter().filter(|row| !row.by_speed.is_empty()) {
        let at = |it: &Speed| {
            format!("{:.3} where it took {}", it.ratio, output::duration(it.baseline_seconds))
        };
        let speeds: Vec<_> = row.by_speed.iter().map(at).collect();
        notes.push(format!(
            "{} under {}: the ratio moves with the baseline's own time: {}.",
            row.kernel,
            label(&row.policy),
            speeds.join(", and ")
        ));
    }
    let unsettled = analysis
        .results
        .iter()
        .filter(|row| row.policy != CONTROL)
        .filter_map(|row| row.times_longer_to_settle);
    if let Some(factor) = unsettled.reduce(f64::max) {
        let time = longer_run(factor, budget.map(|it| it.as_secs_f64()));
        notes.push(format!("{time} would settle what is inconclusive."));
    }
    notes.extend(unjudged(analysis));
    if setup.handicap > 0.0 {
        notes
            .push(format!("The last policy was slowed by {}% on purpose.", setup.handicap * 100.0));
    }
    if analysis.control_failed() {
        notes.push("The control differs from the baseline: distrust this run.".into());
    }
    notes
}

/// A run `factor` times as long as one of so many `seconds`, to start a sentence.
pub fn longer_run(factor: f64, seconds: Option<f64>) -> String {
    match seconds {
        Some(seconds) => format!("About --time {:.0}", (seconds.max(1.0) * factor).ceil()),
        None => format!("A run about {:.0} times as long", factor.ceil()),
    }
}

/// A note that lists the benchmarks with no verdict, if there are any.
pub fn unjudged(analysis: &Analysis) -> Option<String> {
    let names: Vec<_> = analysis.unjudged().collect();
    (!names.is_empty())
        .then(|| format!("Not judged, since some runs lack them or give 0: {}.", names.join(", ")))
}

/// What a typical run took, or printed.
pub fn typical(row: &Row) -> String {
    row.seconds.map_or_else(|| number(row.value, 3), output::duration)
}

pub fn is_timed(analysis: &Analysis) -> bool {
    analysis.results.iter().any(|row| row.ratio.is_some())
}

pub fn number(value: Option<f64>, digits: usize) -> String {
    value.map_or_else(String::new, |value| format!("{value:.digits$}"))
}

pub fn interval(ci: Option<[f64; 2]>) -> String {
    ci.map_or_else(String::new, |[low, high]| format!("{low:.3} to {high:.3}"))
}

fn sizes(row: &Row) -> [String; 4] {
    [row.text_bytes, row.padding_bytes, row.executed_padding_bytes, row.needless_crossings]
        .map(|count| count.to_string())
}

pub fn summary(analysis: &Analysis) -> Table {
    let rows = analysis.summary.iter().map(|it| {
        vec![
            label(&it.policy),
            number(it.geomean, 3),
            interval(it.ci),
            it.verdict.to_string(),
            number(Some(it.text_ratio), 3),
        ]
    });
    if is_timed(analysis) {
        return Table {
            headings: &["policy", ">geomean", "interval", "verdict", ">text"],
            rows: rows.collect(),
        };
    }
    let rows =
        rows.take(analysis.summary.len() - 1).map(|row| vec![row[0].clone(), row[4].clone()]);
    Table { headings: &["policy", ">text"], rows: rows.collect() }
}

pub fn results(analysis: &Analysis) -> Table {
    if !is_timed(analysis) {
        let row = |row: &Row| {
            let policy =
                if row.policy == CONTROL { &analysis.setup.policies[0] } else { &row.policy };
            [row.kernel.clone(), label(policy)].into_iter().chain(sizes(row)).collect()
        };
        let headings = &["kernel", "policy", ">text", ">padding", ">executed", ">crossings"];
        return Table { headings, rows: analysis.results.iter().map(row).collect() };
    }
    let row = |row: &Row| {
        let mark = if row.identical && row.policy != CONTROL { ", same bytes" } else { "" };
        let verdict = format!("{}{mark}", row.verdict);
        let timing = [
            row.kernel.clone(),
            label(&row.policy),
            typical(row),
            number(row.ratio, 3),
            interval(row.ci),
            verdict,
            number(row.worst_placement, 2),
        ];
        timing.into_iter().chain(sizes(row)).collect()
    };
    let headings = &[
        "kernel",
        "policy",
        ">time",
        ">ratio",
        "interval",
        "verdict",
        ">worst",
        ">text",
        ">padding",
        ">executed",
        ">crossings",
    ];
    Table { headings, rows: analysis.results.iter().map(row).collect() }
}

/// One table with a value to a cell: the geomeans, and then the kernels.
pub fn csv(analysis: &Analysis) -> Result<String> {
    let headings = &[
        "kernel",
        "policy",
        ">ratio",
        ">ci_low",
        ">ci_high",
        "verdict",
        "identical",
        ">worst_placement",
        ">text_bytes",
        ">padding_bytes",
        ">executed_padding_bytes",
        ">needless_crossings",
        ">seconds",
    ];
    let figures = |ratio: Option<f64>, ci: Option<[f64; 2]>| {
        [ratio, ci.map(|ci| ci[0]), ci.map(|ci| ci[1])].map(|value| number(value, 5))
    };
    let summary = analysis.summary.iter().map(|it| {
        let mut row = [
            &["[geomean]".into(), it.policy.clone()][..],
            &figures(it.geomean, it.ci),
            &[it.verdict.to_string()],
        ]
        .concat();
        row.resize(headings.len(), String::new());
        row
    });
    let results = analysis.results.iter().map(|row| {
        let judged =
            [row.verdict.to_string(), row.identical.to_string(), number(row.worst_placement, 3)];
        [
            &[row.kernel.clone(), row.policy.clone()][..],
            &figures(row.ratio, row.ci),
            &judged,
            &sizes(row),
            &[number(row.seconds, 9)],
        ]
        .concat()
    });
    output::csv(headings, summary.chain(results))
}
