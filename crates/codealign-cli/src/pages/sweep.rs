//! A sweep as a drawing: one bar chart for each policy, all to one scale.

use super::{drawing, page};
use crate::output::printable;
use crate::tables::sweep::{caption, ceiling};
use codealign_bench::Sweep;
use maud::{PreEscaped, html};

const LEFT: f64 = 48.0;
/// The width of one byte of offset.
const BYTE: f64 = 11.0;
const BARS: f64 = 110.0;
const PANEL: f64 = BARS + 56.0;
/// A bar this far above its policy's best is marked as a cliff.
const CLIFF: f64 = 1.25;

pub fn sweep(sweep: &Sweep) -> String {
    page(&format!("Sweep of {}", sweep.kernel), PreEscaped(sweep_drawing(sweep)))
}

pub fn sweep_drawing(sweep: &Sweep) -> String {
    let ceiling = ceiling(sweep);
    let y = |ratio: f64| (BARS * (1.0 - ratio / ceiling)).round();
    let right = LEFT + 64.0 * BYTE;
    let bar = (64 / sweep.offsets.len()) as f64 * BYTE - 1.0;
    let height = 72.0 + PANEL * sweep.series.len() as f64;
    let margin = format!("{:.0}% of its policy's best", 100.0 * (CLIFF - 1.0));
    let legend = [
        (8, "loop", format!("within {margin}")),
        (280, "slower", "slower than that: a cliff".into()),
    ];
    let body = html! {
        text x="8" y="18" { (printable(&sweep.kernel)) ": time by start offset, over the first policy's best" }
        @for (x, class, meaning) in legend {
            rect class=(class) x=(x) y="28" width="12" height="12" {}
            text.faint x=(x + 18) y="38" { (meaning) }
        }
        @for (panel, series) in sweep.series.iter().enumerate() {
            @let best = series.ratios.iter().copied().fold(f64::INFINITY, f64::min);
            g transform={ "translate(0 " (76.0 + PANEL * panel as f64) ")" } {
                text x=(LEFT) y="-10" font-weight="bold" { (caption(series)) }
                @for tick in [0.0, 1.0, ceiling] {
                    line.rule x1=(LEFT) x2=(right) y1=(y(tick)) y2=(y(tick)) {}
                    text.faint x=(LEFT - 6.0) y=(y(tick) + 4.0) text-anchor="end" { (format!("{tick:.1}")) }
                }
                @for (&offset, &ratio) in sweep.offsets.iter().zip(&series.ratios) {
                    @let x = LEFT + f64::from(offset) * BYTE;
                    rect class=(if ratio > best * CLIFF { "slower" } else { "loop" }) x=(x) y=(y(ratio)) width=(bar) height=(BARS - y(ratio)) {
                        title { (format!("offset {offset}: {ratio:.3}")) }
                    }
                    @if offset % 8 == 0 { text.faint x=(x) y=(BARS + 16.0) { (offset) } }
                }
            }
        }
        text.faint x="8" y=(height - 8.0) { (printable(&sweep.cpu)) }
    };
    drawing(right + 12.0, height, body)
}
