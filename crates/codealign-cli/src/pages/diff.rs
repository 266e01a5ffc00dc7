//! Two builds as a page: what grew, and under `--listing` the changes to each function.

use super::{page, table};
use crate::output::{change, printable, signed};
use crate::tables::diff::Comparison;
use codealign_audit::diff::FunctionDiff;
use maud::{Markup, html};

pub fn diff(comparison: &Comparison, top: usize, listings: &[FunctionDiff]) -> String {
    let body = html! {
        p.answer { (comparison.summary()) }
        (chart(comparison))
        @for (title, found) in comparison.tables(top) {
            h2 { (printable(&title)) }
            (table(&found))
        }
        @if !listings.is_empty() { h2 { "Listings" } }
        @for function in listings {
            details {
                summary { (printable(&function.name)) ": " (change(function.old_bytes.into(), function.new_bytes.into())) }
                @for hunk in &function.hunks {
                    pre {
                        @for line in hunk {
                            div.added[line.sign == '+'].removed[line.sign == '-'] { (printable(&line.to_string())) }
                        }
                    }
                }
            }
        }
    };
    page(&comparison.title(), body)
}

/// A bar for each cause: to the right for growth, and to the left for a saving.
fn chart(Comparison { causes, .. }: &Comparison) -> Markup {
    const AXIS: f64 = 500.0;
    const BARS: f64 = 220.0;
    let largest = causes.iter().map(|it| it.growth().unsigned_abs()).fold(1, u64::max);
    html! {
        svg width="860" height=(causes.len() * 24) {
            @for (row, cause) in causes.iter().enumerate() {
                @let len = BARS * cause.growth() as f64 / largest as f64;
                @let (y, class) = (row * 24, if len > 0.0 { "slower" } else { "faster" });
                text x="0" y=(y + 14) { (cause.name) }
                text x=(AXIS - BARS - 12.0) y=(y + 14) text-anchor="end" { (signed(cause.growth())) " bytes" }
                rect class=(class) x=(format!("{:.1}", AXIS + len.min(0.0))) y=(y) width=(format!("{:.1}", len.abs().max(1.0))) height="18" {}
            }
            line.rule x1=(AXIS) x2=(AXIS) y1="0" y2="100%" {}
        }
    }
}
