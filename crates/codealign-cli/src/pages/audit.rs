//! The audit as a page: its tables, a chart of the what-ifs, and a map of each function.

use super::{legend, page, table};
use crate::output::{count, printable, shorten};
use crate::tables::audit::Findings;
use codealign::{FunctionReport, Totals};
use codealign_audit::{Account, Audit, demangle};
use codealign_core::CACHE_LINE;
use maud::{Markup, html};
use std::cmp::Reverse;
use std::ops::Range;

/// One row of maps at a laptop's width, which keeps the tables in reach.
const LEADING_MAPS: usize = 3;

pub fn audit(audit: &Audit, findings: &Findings, top: usize) -> String {
    let mut functions: Vec<_> = audit.functions().collect();
    // What ran most comes first; with no profile, what a policy could change most.
    functions.sort_by_cached_key(|(section, function)| {
        let heat = section
            .samples_in(function, 0..function.size)
            .or(function.counts.map(|it| it.bytes_run));
        Reverse((heat.unwrap_or(0), Account::of(function).totals.padding_bytes))
    });
    let functions: Vec<_> = functions.into_iter().map(|(_, function)| function).collect();
    let top = top.min(functions.len());
    let first = if findings.heat.is_some() || findings.sampled.is_some() {
        "hottest"
    } else {
        "most padding"
    };
    let (leading, others) = functions[..top].split_at(top.min(LEADING_MAPS));
    let body = html! {
        p.answer { (findings.summary()) }
        ul { @for advice in findings.advice() { li { (printable(&advice)) } } }
        @if !findings.what_if.is_empty() { (chart(findings)) }
        h2 { (printable(&findings.subject)) ": Cache-line maps, " (first) " first" }
        p { "Each row is one 64-byte line. Point at a span for its offset and size." }
        (legend(&[("code", "code"), ("loop", "inner loop"), ("crossing", "loop on a needless line"), ("executed", "executed padding"), ("dead", "dead padding"), ("data", "data"), ("unknown", "unknown")]))
        div.maps { @for function in leading { (map(function)) } }
        @if !others.is_empty() {
            details {
                summary { (count(others.len() as u64)) " more maps" }
                div.maps { @for function in others { (map(function)) } }
            }
        }
        @for (title, found) in findings.tables() { h2 { (printable(&title)) } (table(&found)) }
    };
    page(&format!("Padding in {}", findings.subject), body)
}

fn chart(findings: &Findings) -> Markup {
    const LABELS: f64 = 330.0;
    const BARS: f64 = 480.0;
    let policies: Vec<(&str, Totals)> = [("as it is", findings.total.totals)]
        .into_iter()
        .chain(findings.what_if.iter().map(|it| (it.flags.as_str(), it.totals)))
        .collect();
    let scale =
        BARS / policies.iter().map(|(_, totals)| totals.text_bytes).fold(1, u64::max) as f64;
    html! {
        (legend(&[("code", "code and data"), ("dead", "dead padding"), ("executed", "executed padding")]))
        svg width="1080" height=(policies.len() * 26) {
            @for (row, (flags, totals)) in policies.iter().enumerate() {
                g transform={ "translate(" (LABELS) " " (row * 26) ")" } {
                    text x="-8" y="14" text-anchor="end" { title { (printable(flags)) } (printable(&crate::output::shorten_to(flags, 41))) }
                    @for (class, bytes) in [("executed", totals.text_bytes), ("dead", totals.text_bytes - totals.executed_padding_bytes), ("code", totals.text_bytes - totals.padding_bytes)] {
                        rect class=(class) width=(format!("{:.1}", bytes as f64 * scale)) height="20" {}
                    }
                    text x=(format!("{:.1}", totals.text_bytes as f64 * scale + 8.0)) y="14" { (count(totals.text_bytes)) " bytes, " (count(totals.needless_crossings)) " crossings" }
                }
            }
        }
    }
}

fn map(function: &FunctionReport) -> Markup {
    const BYTE: u64 = 5;
    const ROW: u64 = 7;
    let line = u64::from(CACHE_LINE);
    let at = |offset: u32, len: u32| {
        function.address + u64::from(offset)..function.address + u64::from(offset + len)
    };
    let gap = function.address - u64::from(function.gap)..function.address;
    let first_line = gap.start / line;
    let end = at(0, function.size).end;

    // Later spans are drawn over earlier ones.
    let mut spans: Vec<(&str, Range<u64>)> = vec![
        ("dead", gap),
        (if function.skipped.is_some() { "unknown" } else { "code" }, at(0, function.size)),
    ];
    spans.extend(function.loops.iter().map(|found| {
        (
            if found.crosses_needlessly(function.address) { "crossing" } else { "loop" },
            at(found.offset, found.span),
        )
    }));
    spans.extend(
        function.data.iter().map(|span| ("data", at(span.range.start, span.range.len() as u32))),
    );
    spans.extend(
        function
            .pads
            .iter()
            .map(|pad| (if pad.executed { "executed" } else { "dead" }, at(pad.offset, pad.len))),
    );
    let outline = |span: &Range<u64>| -> String {
        let rows = (span.start / line..span.end.div_ceil(line))
            .map(|row| (row, span.start.max(row * line), span.end.min((row + 1) * line)));
        rows.map(|(row, start, end)| {
            format!(
                "M{} {}h{2}v{3}h-{2}z",
                start % line * BYTE,
                (row - first_line) * ROW,
                (end - start) * BYTE,
                ROW - 1
            )
        })
        .collect()
    };
    html! {
        figure {
            figcaption { b { (printable(&shorten(&demangle(&function.name)))) } br; (count(function.size)) " bytes, " (count(Account::of(function).totals.padding_bytes)) " of padding" }
            div.scroll {
                svg width=(line * BYTE) height=((end.div_ceil(line) - first_line) * ROW) {
                    @for (class, span) in spans.iter().filter(|(_, span)| !span.is_empty()) {
                        path class=(class) d=(outline(span)) { title { (class) ": " (span.end - span.start) " bytes at " (format!("{:#x}", span.start)) } }
                    }
                }
            }
        }
    }
}
