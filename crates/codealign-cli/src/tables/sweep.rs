//! A sweep as a bar chart in text, and as CSV.

use super::label;
use crate::output::{self, printable};
use anyhow::Result;
use codealign_bench::{Series, Sweep};

const ROWS: usize = 8;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The top of the scale that every policy is drawn to. It starts at zero.
pub fn ceiling(sweep: &Sweep) -> f64 {
    let worst = sweep.series.iter().flat_map(|series| &series.ratios).copied().fold(1.0, f64::max);
    (worst * 2.0).ceil() / 2.0
}

pub fn caption(series: &Series) -> String {
    format!("{}: worst over best {:.2}", printable(&label(&series.policy)), series.worst_over_best)
}

pub fn text(sweep: &Sweep) -> String {
    let ceiling = ceiling(sweep);
    let width = 64 / sweep.offsets.len();
    let mut text = format!(
        "{}: time by start offset, over the first policy's best\n",
        printable(&sweep.kernel)
    );
    for series in &sweep.series {
        text += &format!("\n{}\n", caption(series));
        for row in (0..ROWS).rev() {
            let cell = |ratio: &f64| {
                let eighths = (ratio / ceiling * (8 * ROWS) as f64).round() as usize;
                std::iter::repeat_n(EIGHTHS[eighths.saturating_sub(8 * row).min(8)], width)
            };
            let bars: String = series.ratios.iter().flat_map(cell).collect();
            text +=
                &format!("{:5.2} │{}\n", ceiling * (row + 1) as f64 / ROWS as f64, bars.trim_end());
        }
        let ticks: String = (0..64).step_by(8).map(|offset| format!("{offset:<8}")).collect();
        text += &format!("       {}\n", ticks.trim_end());
    }
    text + &format!("\n{}; seed {}\n", sweep.cpu, sweep.seed)
}

pub fn csv(sweep: &Sweep) -> Result<String> {
    let rows = sweep.series.iter().flat_map(|series| {
        let row = |(offset, ratio): (&u8, &f64)| {
            [series.policy.clone(), offset.to_string(), format!("{ratio:.5}")]
        };
        sweep.offsets.iter().zip(&series.ratios).map(row)
    });
    output::csv(&["policy", ">offset", ">ratio"], rows)
}
