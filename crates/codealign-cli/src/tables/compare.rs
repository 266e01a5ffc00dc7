//! The answer of `compare`, in words and as a table.

use super::bench::{interval, longer_run, number, typical, unjudged};
use super::{Table, cells};
use crate::output::{self, markdown_text, printable};
use anyhow::Result;
use codealign_bench::{Analysis, Comparison, Finding, Row, Verdict};

pub struct Answer {
    pub names: [String; 2],
    pub comparison: Comparison,
    /// The budget that it had.
    pub seconds: f64,
}

/// The new side's row of each benchmark, with the control's.
pub fn benchmarks(analysis: &Analysis) -> &[[Row; 2]] {
    analysis.results.as_chunks().0
}

fn figures(finding: &Finding) -> String {
    let rows = finding.analysis.as_ref().map_or(&[][..], benchmarks);
    let kind = if rows.iter().any(|[new, _]| new.value.is_some()) { "figure" } else { "time" };
    let mean = match rows.len() {
        0 | 1 => String::new(),
        count => format!(", in the geomean of {count} benchmarks"),
    };
    format!("{} of the old {kind} ({}){mean}", number(finding.ratio, 3), interval(finding.ci))
}

impl Answer {
    /// The answer, and then what the two programs do as they were built.
    pub fn lines(&self) -> Vec<String> {
        let [old, new] = &self.names;
        let Comparison { overall, as_built, is_luck, .. } = &self.comparison;
        let answer = match overall.verdict {
            _ if overall.ratio.is_none() => {
                "no verdict: the code cannot be moved, so a difference cannot be told from luck"
                    .into()
            }
            Verdict::Faster | Verdict::Slower => {
                format!("{0}: {new} is {0} than {old}, at {1}", overall.verdict, figures(overall))
            }
            Verdict::Equivalent => {
                format!("equivalent: {new} is within 1% of {old}, at {}", figures(overall))
            }
            Verdict::Inconclusive => format!(
                "inconclusive: no difference was shown between {old} and {new}, at {}",
                figures(overall)
            ),
        };
        let are_apart =
            overall.ci.zip(as_built.ci).is_some_and(|(a, b)| a[1] < b[0] || b[1] < a[0]);
        let differs_only_as_built = overall.ci.is_some()
            && matches!(as_built.verdict, Verdict::Faster | Verdict::Slower)
            && as_built.verdict != overall.verdict;
        let luck = if *is_luck {
            ". That difference is luck: it comes from where the code happens to lie."
        } else if are_apart {
            ". It differs from the answer by the luck of where the code happens to lie."
        } else if differs_only_as_built {
            ". The placements neither confirm that nor rule it out."
        } else {
            ""
        };
        let mut lines =
            vec![answer, format!("as built: {}, at {}{luck}", as_built.verdict, figures(as_built))];
        // A geomean can hide one benchmark's loss.
        let slower = overall.benchmarks.iter().filter(|it| it.verdict == Some(Verdict::Slower));
        let slower: Vec<_> = slower.map(|it| &*it.name).collect();
        if overall.benchmarks.len() > 1 && !slower.is_empty() {
            lines.push(format!("slower benchmarks: {}", slower.join(", ")));
        }
        lines
    }

    /// Each run that was made, with its name.
    pub fn rows(&self) -> impl Iterator<Item = (&'static str, &Analysis)> {
        let findings = [
            ("over placements", &self.comparison.overall),
            ("as built", &self.comparison.as_built),
        ];
        findings.into_iter().filter_map(|(name, finding)| Some((name, finding.analysis.as_ref()?)))
    }

    pub fn control_failed(&self) -> bool {
        self.comparison.overall.analysis.as_ref().is_some_and(Analysis::control_failed)
    }

    /// The run that says most: over placements, if there were any.
    pub fn best_run(&self) -> &Analysis {
        self.rows().next().expect("it was timed as built").1
    }

    /// One for the runs, and then one for the benchmarks if there are several.
    pub fn tables(&self) -> Vec<Table> {
        let run = |(name, analysis): (&str, &Analysis)| {
            let [new, control] = [&analysis.summary[0], &analysis.summary[1]];
            let [new_time, old_time] = match benchmarks(analysis) {
                [only] => only.each_ref().map(typical),
                _ => Default::default(),
            };
            cells![
                name,
                old_time,
                new_time,
                number(new.geomean, 3),
                interval(new.ci),
                new.verdict.to_string(),
                number(control.geomean, 3),
                analysis.results[0].placements as u64
            ]
        };
        let mut tables = vec![Table {
            headings: &[
                "timed", ">old", ">new", ">ratio", "interval", "verdict", ">control", ">samples",
            ],
            rows: self.rows().map(run).collect(),
        }];
        let benchmark = |[new, control]: &[Row; 2]| {
            cells![
                new.kernel.clone(),
                typical(control),
                typical(new),
                number(new.ratio, 3),
                interval(new.ci),
                new.verdict.to_string(),
                number(control.ratio, 3)
            ]
        };
        let rows = benchmarks(self.best_run());
        if rows.len() > 1 {
            let headings: &[_] = match self.comparison.overall.analysis {
                Some(_) => {
                    &["benchmark", ">old", ">new", ">ratio", "interval", "verdict", ">control"]
                }
                None => &["as built", ">old", ">new", ">ratio", "interval", "verdict", ">control"],
            };
            tables.push(Table { headings, rows: rows.iter().map(benchmark).collect() });
        }
        tables
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes: Vec<_> = self
            .names
            .iter()
            .zip(&self.comparison.mobility)
            .map(|(name, it)| format!("{name}: {it}."))
            .collect();
        let memory = self.comparison.peak_bytes.map_or(String::new(), |peaks| {
            let [old, new] = peaks.map(|bytes| bytes as f64 / 1e6);
            format!(" Peak memory: {old:.1} MB on the old side, and {new:.1} MB on the new.")
        });
        notes.insert(0, format!("Compared: {}.{memory}", self.comparison.metric));
        notes.extend(unjudged(self.best_run()));
        if let Some(analysis) = &self.comparison.overall.analysis {
            if let [new, old] =
                [0, 1].map(|row| analysis.results[row].worst_placement.unwrap_or(1.0))
                && old.max(new) >= 1.02
            {
                notes.push(format!("The slowest placement took {old:.2} times as long as the fastest on the old side, and {new:.2} on the new."));
            }
            let settling = analysis.summary[0].times_longer_to_settle;
            notes.extend(
                settling
                    .map(|it| format!("{} would settle it.", longer_run(it, Some(self.seconds)))),
            );
        }
        notes.extend(self.control_failed().then(|| {
            "The control, which is the old side again, differs from it: distrust this run.".into()
        }));
        let setup = self.rows().last().map(|(_, analysis)| &analysis.setup);
        notes.extend(setup.map(|it| {
            format!(
                "Intervals hold at 99%. {}; seed {}; codealign {}",
                it.cpu, self.comparison.seed, it.version
            )
        }));
        notes
    }

    pub fn text(&self) -> String {
        let lines =
            |lines: Vec<String>| String::from_iter(lines.iter().map(|line| printable(line) + "\n"));
        let tables: Vec<_> = self.tables().into_iter().map(Table::text).collect();
        format!("{}\n{}\n{}", lines(self.lines()), tables.join("\n"), lines(self.notes()))
    }

    pub fn markdown(&self) -> String {
        let lines: Vec<_> = self.lines().iter().map(|line| markdown_text(line)).collect();
        let notes: String =
            self.notes().iter().map(|note| format!("- {}\n", markdown_text(note))).collect();
        let tables: Vec<_> = self.tables().into_iter().map(Table::markdown).collect();
        format!("**{}**\n\n{}\n\n{}\n{notes}", lines[0], lines[1..].join("\n\n"), tables.join("\n"))
    }

    /// The rows of the two runs have no benchmark. Each benchmark's rows follow, if there are several.
    pub fn csv(&self) -> Result<String> {
        let row =
            |run: &str, ratio, ci: Option<[f64; 2]>, verdict: Option<Verdict>, benchmark: &str| {
                let [ratio, low, high] =
                    [ratio, ci.map(|it| it[0]), ci.map(|it| it[1])].map(|it| number(it, 5));
                let verdict = verdict.map(|it| it.to_string()).unwrap_or_default();
                [run.into(), ratio, low, high, verdict, benchmark.into()]
            };
        let mut rows = Vec::new();
        for (run, analysis) in self.rows() {
            let new = &analysis.summary[0];
            rows.push(row(run, new.geomean, new.ci, Some(new.verdict), ""));
        }
        for (run, analysis) in self.rows().filter(|(_, it)| it.benchmarks.len() > 1) {
            rows.extend(
                analysis
                    .benchmarks
                    .iter()
                    .map(|it| row(run, it.ratio, it.ci, it.verdict, &it.name)),
            );
        }
        output::csv(&["timed", ">ratio", ">ci_low", ">ci_high", "verdict", "benchmark"], rows)
    }
}
