//! Self-contained HTML pages and SVG drawings. maud escapes every piece of text in them.

mod audit;
mod bench;
mod diff;
mod graph;
mod sweep;

pub use audit::audit;
pub use bench::{bench, compare};
pub use diff::diff;
pub use graph::Graph;
pub use sweep::{sweep, sweep_drawing};

use crate::output::printable;
use crate::tables::Table;
use maud::{DOCTYPE, Markup, PreEscaped, html};

const STYLE: &str = include_str!("style.css");

fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (printable(title)) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (printable(title)) }
                (body)
                script type="module" { (PreEscaped(include_str!("sort.js"))) }
            }
        }
    };
    page.into_string() + "\n"
}

/// A drawing that can stand as a file of its own.
fn drawing(width: f64, height: f64, body: Markup) -> String {
    let drawing = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height) viewBox={ "0 0 " (width) " " (height) } {
            style { (PreEscaped(STYLE)) }
            rect width="100%" height="100%" fill="white" {}
            (body)
        }
    };
    drawing.into_string() + "\n"
}

/// A table with the same headings as one for the terminal.
fn table(Table { headings, rows }: &Table) -> Markup {
    html! {
        table {
            thead {
                tr {
                    @for heading in *headings {
                        th.number[heading.starts_with('>')] { button { (heading.trim_start_matches('>')) } }
                    }
                }
            }
            @for row in rows {
                tr { @for (cell, heading) in row.iter().zip(*headings) { td.number[heading.starts_with('>')] { (printable(cell)) } } }
            }
        }
    }
}

/// A key to the colours: each class, and what it stands for.
fn legend(entries: &[(&str, &str)]) -> Markup {
    html! {
        p.legend { @for (class, meaning) in entries { svg width="14" height="14" { rect class=(class) width="14" height="14" {} } span { (meaning) } } }
    }
}
