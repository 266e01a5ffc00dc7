//! An A/B run as a page: its tables, and a plot of every ratio with its interval.

use super::{legend, page, table};
use crate::output::{printable, shorten_to};
use crate::tables::bench::{is_timed, notes, results, summary};
use crate::tables::compare::{Answer, benchmarks};
use crate::tables::label;
use codealign_bench::{Analysis, Row, Summary};
use maud::{Markup, html};

const LABELS: f64 = 260.0;
const WIDTH: f64 = 540.0;
/// The room for a ratio, its interval and the longest verdict.
const VERDICT: f64 = 300.0;
const ROW: usize = 22;
/// More dots than this add size and no information.
const MOST_DOTS: usize = 300;
const VERDICTS: [(&str, &str); 5] = [
    ("faster", "faster"),
    ("slower", "slower"),
    ("equivalent", "equivalent"),
    ("inconclusive", "inconclusive"),
    ("placement", "one placement"),
];

pub fn bench(analysis: &Analysis, budget: Option<std::time::Duration>) -> String {
    let summary = summary(analysis);
    let results = results(analysis);
    let body = html! {
        (table(&summary))
        @for note in notes(analysis, budget) { p { (printable(&note)) } }
        @if is_timed(analysis) {
            (legend(&VERDICTS))
            @for (arm, summary) in analysis.summary.iter().enumerate() {
                h2 { (printable(&label(&summary.policy))) }
                (plot(analysis.results.iter().skip(arm).step_by(analysis.summary.len()).collect(), reach(analysis)))
            }
        }
        h2 { "Every kernel" }
        (table(&results))
    };
    page(&format!("Policies against {}", label(&analysis.setup.policies[0])), body)
}

pub fn compare(answer: &Answer) -> String {
    let overall = |(name, analysis): (&str, &Analysis)| {
        let summary = &analysis.summary[0];
        let first = &analysis.results[0];
        let ratios =
            if benchmarks(analysis).len() == 1 { first.ratios.clone() } else { Vec::new() };
        let Summary { geomean: ratio, ci, verdict, .. } = *summary;
        Row { kernel: name.into(), ratio, ci, verdict, ratios, ..first.clone() }
    };
    let mut rows: Vec<_> = answer.rows().map(overall).collect();
    if let several @ [_, _, ..] = benchmarks(answer.best_run()) {
        rows.extend(several.iter().map(|[new, _]| new.clone()));
    }
    let body = html! {
        @for line in answer.lines() { p.answer { (printable(&line)) } }
        (legend(&VERDICTS))
        (plot(rows.iter().collect(), answer.rows().map(|(_, analysis)| reach(analysis)).fold(0.0, f64::max)))
        @for each in answer.tables() { (table(&each)) }
        @for note in answer.notes() { p { (printable(&note)) } }
    };
    page(&answer.names.join(" -> "), body)
}

/// The log of the ratio at the edge of every plot. Every interval fits, unless it is so wide that
/// the means would be lost in the middle.
fn reach(analysis: &Analysis) -> f64 {
    let furthest =
        |ratios: &mut dyn Iterator<Item = f64>| ratios.map(|it| it.ln().abs()).fold(0.05, f64::max);
    let means = furthest(&mut analysis.results.iter().filter_map(|row| row.ratio));
    let ends = furthest(&mut analysis.results.iter().filter_map(|row| row.ci).flatten());
    (ends * 1.05).clamp(means * 1.6, (means * 1.6).max(std::f64::consts::LN_2))
}

fn plot(rows: Vec<&Row>, reach: f64) -> Markup {
    let x =
        |ratio: f64| (LABELS + WIDTH / 2.0 * (1.0 + (ratio.ln() / reach).clamp(-1.0, 1.0))).round();
    let is_within = |ratio: f64| ratio.ln().abs() <= reach;
    // It stands at the edge, for a value that lies beyond.
    let arrowhead = |ratio: f64, size: f64| {
        let outward = size.copysign(ratio.ln());
        format!("M{} {} v{} l{outward} {} z", x(ratio), -size, 2.0 * size, -size)
    };
    let bottom = rows.len() * ROW;
    html! {
        svg.plot viewBox={ "0 0 " (LABELS + WIDTH + VERDICT) " " (bottom + 24) } {
            @for tick in [-1.0, -0.5, 0.0, 0.5, 1.0].map(|share: f64| (share * reach).exp()) {
                line class=(if tick == 1.0 { "fall" } else { "rule" }) x1=(x(tick)) x2=(x(tick)) y2=(bottom) {}
                text.faint x=(x(tick)) y=(bottom + 16) text-anchor="middle" { (format!("{tick:.2}")) }
            }
            @for (index, row) in rows.iter().enumerate() {
                g transform={ "translate(0 " (index * ROW + ROW / 2) ")" } {
                    text x=(LABELS - 12.0) y="4" text-anchor="end" { title { (printable(&row.kernel)) } (printable(&shorten_to(&row.kernel, 30))) }
                    @for (dot, &ratio) in row.ratios.iter().step_by(row.ratios.len().div_ceil(MOST_DOTS).max(1)).enumerate() {
                        @if is_within(ratio) {
                            circle.placement cx=(x(ratio)) cy=(dot as i32 % 13 - 6) r="1.5" {}
                        } @else {
                            path.placement d=(arrowhead(ratio, 3.0)) {}
                        }
                    }
                    @if let Some((ratio, [low, high])) = row.ratio.zip(row.ci) {
                        rect class=(row.verdict) x=(x(low)) width=((x(high) - x(low)).max(1.0)) y="-2" height="4" {}
                        @for end in [low, high].into_iter().filter(|&end| !is_within(end)) {
                            path.cut.(row.verdict) d=(arrowhead(end, 7.0)) {}
                        }
                        circle class=(row.verdict) cx=(x(ratio)) r="4.5" {}
                        text x=(LABELS + WIDTH + 12.0) y="4" { (format!("{ratio:.3} ({low:.3} to {high:.3}) {}", row.verdict)) }
                    }
                }
            }
        }
    }
}
