//! The answer of `compare`, in words and as a table.

use super::bench::{interval, number};
use super::{Table, cells};
use crate::output::{self, markdown_text, printable};
use anyhow::Result;
use codealign_bench::{Analysis, Comparison, Finding, Verdict};
use std::time::Duration;

pub struct Answer {
    pub names: [String; 2],
    pub comparison: Comparison,
    pub budget: Duration,
}

fn figures(finding: &Finding) -> String {
    format!("{} of the old time ({})", number(finding.ratio, 3), interval(finding.ci))
}

impl Answer {
    /// The answer, and then what the two programs do as they were built.
    pub fn lines(&self) -> Vec<String> {
        let ([old, new], Comparison { overall, as_built, is_luck, .. }) =
            (&self.names, &self.comparison);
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
        let luck = match (is_luck, are_apart) {
            (true, true) => {
                ". That difference is luck: it comes from where the code happens to lie."
            }
            (true, false) => ". That difference may be luck: it was not shown over placements.",
            (false, true) => {
                ". It differs from the answer by the luck of where the code happens to lie."
            }
            (false, false) => "",
        };
        vec![answer, format!("as built: {}, at {}{luck}", as_built.verdict, figures(as_built))]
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

    pub fn table(&self) -> Table {
        let row = |(name, analysis): (&str, &Analysis)| {
            let [new, control] = [&analysis.results[0], &analysis.results[1]];
            let [old_time, new_time] =
                [control, new].map(|it| it.seconds.map(output::duration).unwrap_or_default());
            cells![
                name,
                old_time,
                new_time,
                number(new.ratio, 3),
                interval(new.ci),
                new.verdict.to_string(),
                number(control.ratio, 3),
                new.placements as u64
            ]
        };
        Table {
            headings: &[
                "timed", ">old", ">new", ">ratio", "interval", "verdict", ">control", ">samples",
            ],
            rows: self.rows().map(row).collect(),
        }
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes: Vec<_> = self
            .names
            .iter()
            .zip(&self.comparison.mobility)
            .map(|(name, it)| format!("{name}: {it}."))
            .collect();
        if let Some(analysis) = &self.comparison.overall.analysis {
            if let [new, old] =
                [0, 1].map(|row| analysis.results[row].worst_placement.unwrap_or(1.0))
                && old.max(new) >= 1.02
            {
                notes.push(format!("The slowest placement took {old:.2} times as long as the fastest on the old side, and {new:.2} on the new."));
            }
            let settling = analysis.results[0].times_longer_to_settle;
            notes.extend(settling.map(|factor| {
                format!(
                    "About --time {:.0} would settle it.",
                    (self.budget.as_secs_f64() * factor).ceil()
                )
            }));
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
        format!("{}\n{}\n{}", lines(self.lines()), self.table().text(), lines(self.notes()))
    }

    pub fn markdown(&self) -> String {
        let lines: Vec<_> = self.lines().iter().map(|line| markdown_text(line)).collect();
        let notes: String =
            self.notes().iter().map(|note| format!("- {}\n", markdown_text(note))).collect();
        format!("**{}**\n\n{}\n\n{}\n{notes}", lines[0], lines[1], self.table().markdown())
    }

    pub fn csv(&self) -> Result<String> {
        let row = |(name, analysis): (&str, &Analysis)| {
            let new = &analysis.results[0];
            let [ratio, low, high] =
                [new.ratio, new.ci.map(|it| it[0]), new.ci.map(|it| it[1])].map(|it| number(it, 5));
            [name.into(), ratio, low, high, new.verdict.to_string()]
        };
        output::csv(&["timed", ">ratio", ">ci_low", ">ci_high", "verdict"], self.rows().map(row))
    }
}
