//! A function's control flow, drawn in address order.
//!
//! A general graph layout would reorder the blocks, and their order is the point: it decides
//! what falls through, where pads lie and which lines a loop touches.

use super::drawing;
use crate::output::{self, printable};
use codealign::{FunctionReport, Pad};
use codealign_audit::listing::{Item, Line};
use codealign_core::{BlockReport, CACHE_LINE};
use maud::{Markup, html};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::fmt::Write;

const LINE_HEIGHT: f64 = 15.0;
const LETTER_WIDTH: f64 = 7.3;
const NODE_GAP: f64 = 18.0;
const LANE: f64 = 9.0;
/// Further edges share lanes, so that a huge function stays a readable width.
const MOST_LANES: usize = 60;

enum Kind<'a> {
    Block(&'a BlockReport),
    Pad(Pad),
    Data,
}

struct Node<'a> {
    kind: Kind<'a>,
    lines: Vec<Line>,
}

pub struct Graph<'a> {
    title: String,
    function: &'a FunctionReport,
    nodes: Vec<Node<'a>>,
    /// Indices of nodes.
    jumps: Vec<(usize, usize)>,
    /// How often each jump is taken, by the profile.
    counts: HashMap<(usize, usize), u64>,
}

/// A jump between two nodes, as it is drawn.
#[derive(Clone, Copy)]
struct Arc {
    from: usize,
    to: usize,
    lane: usize,
}

impl Node<'_> {
    fn falls_through(&self) -> bool {
        match self.kind {
            Kind::Block(block) => block.falls_through,
            Kind::Pad(pad) => pad.executed,
            Kind::Data => false,
        }
    }

    /// How often control runs off its end, by the profile.
    fn falls(&self) -> Option<u64> {
        if !self.falls_through() {
            return None;
        }
        match self.kind {
            Kind::Block(block) => block.falls,
            Kind::Pad(pad) => pad.runs,
            Kind::Data => None,
        }
    }

    fn height(&self) -> f64 {
        self.lines.len() as f64 * LINE_HEIGHT + 8.0
    }

    fn class(&self) -> &'static str {
        match self.kind {
            Kind::Block(block) if block.loop_depth > 0 => "block looping",
            Kind::Block(_) => "block",
            Kind::Pad(pad) if pad.executed => "pad executed",
            Kind::Pad(_) => "pad dead",
            Kind::Data => "pad data",
        }
    }
}

impl<'a> Graph<'a> {
    /// Draws `lines`, which are all of the function's listing or a run of it.
    pub fn new(title: &str, function: &'a FunctionReport, lines: Vec<Line>) -> Self {
        let start = lines.first().map_or(0, |line| line.range.start);
        let mut nodes = Vec::<Node>::new();
        let mut by_offset = HashMap::new();
        let mut blocks = function.blocks.iter().skip_while(|block| block.offset < start).peekable();
        let mut block_end = 0;
        for line in lines {
            let kind = match (&line.item, blocks.next_if(|block| block.offset <= line.range.start))
            {
                (_, Some(block)) => {
                    by_offset.insert(block.offset, nodes.len());
                    block_end = block.offset + block.len;
                    Some(Kind::Block(block))
                }
                (Item::Pad(pad), _) => Some(Kind::Pad(*pad)),
                _ => (line.range.start >= block_end
                    && !matches!(nodes.last(), Some(Node { kind: Kind::Data, .. })))
                .then_some(Kind::Data),
            };
            nodes.extend(kind.map(|kind| Node { kind, lines: Vec::new() }));
            nodes.last_mut().expect("the first line starts a node").lines.push(line);
        }
        let mut jumps = Vec::new();
        let mut counts = HashMap::new();
        for (block, jump) in function
            .blocks
            .iter()
            .flat_map(|block| block.jumps.iter().map(move |jump| (block, jump)))
        {
            let Some((&from, &to)) = by_offset.get(&block.offset).zip(by_offset.get(&jump.to))
            else {
                // Where only a loop is drawn, a jump that leaves it becomes a line of its block.
                if let Some(&from) = by_offset.get(&block.offset) {
                    let times =
                        jump.count.map(|count| format!(", {count} times")).unwrap_or_default();
                    let text =
                        format!("; leaves for {:x}{times}", function.address + u64::from(jump.to));
                    nodes[from].lines.push(Line { range: 0..0, item: Item::Text(text) });
                }
                continue;
            };
            jumps.push((from, to));
            jump.count
                .into_iter()
                .for_each(|count| *counts.entry((from, to)).or_default() += count);
        }
        Self { title: printable(title), function, nodes, jumps, counts }
    }

    fn text(&self, line: &Line) -> String {
        let address = if line.range.is_empty() {
            String::new()
        } else {
            format!("{:x}", self.function.address + u64::from(line.range.start))
        };
        format!("{address:>6}  {}", printable(&output::shorten(&line.item.to_string())))
    }

    pub fn dot(&self) -> String {
        let quote =
            |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
        let label_of = |count: Option<u64>| {
            count.map(|count| format!(", label=\"{count}\"")).unwrap_or_default()
        };
        let mut dot = format!(
            "digraph {{\n  label=\"{}\"; labelloc=t;\n  node [shape=box, style=filled, fontname=monospace];\n",
            quote(&self.title)
        );
        for (index, node) in self.nodes.iter().enumerate() {
            let colour = match node.class() {
                "block" => "#f6f8fa",
                "block looping" => "#e1f0fc",
                "pad executed" => "#f3b3a1",
                "pad dead" => "#fae4b0",
                _ => "#c1dfce",
            };
            let label: String =
                node.lines.iter().map(|line| quote(&self.text(line)) + "\\l").collect();
            let _ = writeln!(dot, "  n{index} [label=\"{label}\", fillcolor=\"{colour}\"];");
            if index + 1 < self.nodes.len() {
                let _ = writeln!(
                    dot,
                    "  n{index} -> n{} [weight=100{}{}];",
                    index + 1,
                    label_of(node.falls()),
                    if node.falls_through() { "" } else { ", style=invis" }
                );
            }
        }
        dot.extend(self.jumps.iter().map(|(from, to)| {
            format!(
                "  n{from} -> n{to} [style=dashed, constraint=false{}];\n",
                label_of(self.counts.get(&(*from, *to)).copied())
            )
        }));
        dot + "}\n"
    }

    /// How often each node that can jump does so, by the profile.
    fn taken(&self) -> BTreeMap<usize, u64> {
        let mut taken = BTreeMap::new();
        self.counts
            .iter()
            .for_each(|(&(from, _), &count)| *taken.entry(from).or_default() += count);
        taken
    }

    /// A lane for each jump, such that jumps that overlap on one side get different lanes.
    /// Backward jumps go on the left.
    fn lanes(&self, is_backward: bool) -> Vec<Arc> {
        let mut jumps: Vec<_> =
            self.jumps.iter().filter(|(from, to)| (to <= from) == is_backward).collect();
        jumps.sort_by_key(|(from, to)| (*from.min(to), *from.max(to)));
        let mut busy = BinaryHeap::new();
        let mut free = BinaryHeap::new();
        let mut lanes = 0;
        let assign = |&(from, to): &(usize, usize)| {
            while let Some(&Reverse((_, lane))) =
                busy.peek().filter(|Reverse((end, _))| *end < from.min(to))
            {
                busy.pop();
                free.push(Reverse(lane));
            }
            let lane = free.pop().map_or_else(
                || {
                    lanes += 1;
                    lanes - 1
                },
                |Reverse(lane)| lane,
            );
            busy.push(Reverse((from.max(to), lane)));
            Arc { from, to, lane: lane % MOST_LANES }
        };
        jumps.into_iter().map(assign).collect()
    }

    pub fn svg(&self) -> String {
        let backward = self.lanes(true);
        let forward = self.lanes(false);
        let margin = |lanes: &[Arc]| {
            lanes.iter().map(|arc| arc.lane + 1).max().unwrap_or(0) as f64 * LANE + 30.0
        };
        let letters = self
            .nodes
            .iter()
            .flat_map(|node| &node.lines)
            .map(|line| self.text(line).len())
            .fold(40, usize::max);
        let left = margin(&backward);
        let width = (letters as f64 * LETTER_WIDTH + 16.0).round();
        let mut bottom = 76.0;
        let tops: Vec<_> = self
            .nodes
            .iter()
            .map(|node| {
                let top = bottom;
                bottom += node.height() + NODE_GAP;
                top
            })
            .collect();
        let arc = |Arc { from, to, lane }: Arc, edge: f64, direction: f64| {
            format!(
                "M{edge} {}H{}V{}H{}",
                tops[from] + self.nodes[from].height() - 7.0,
                edge + direction * (lane as f64 * LANE + 16.0),
                tops[to] + 7.0,
                edge + direction * 2.0
            )
        };
        let body = html! {
                    defs { marker #arrow viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" orient="auto" { path d="M0 0L8 4L0 8z" fill="#1c2530" {} } }
                    text x="12" y="20" font-weight="bold" { (self.title) }
                    text.faint x="12" y="40" { "solid arrow: falls through; dashed: jumps; blue: in a loop" }
                    text.faint x="12" y="56" { "red pad: executed; yellow: dead; purple tick: a 64-byte line starts" }
                    @for (node, top) in self.nodes.iter().zip(&tops) {
                        g transform={ "translate(" (left) " " (top) ")" } { (self.node(node, width)) }
                    }
                    @for (from, count) in self.taken() {
            text.count x=(left + width - 6.0) y=(tops[from] + self.nodes[from].height() - 8.0) text-anchor="end" { "jumps " (output::count(count)) }
        }
        @for &jump in &backward { path.jump.back d=(arc(jump, left, -1.0)) marker-end="url(#arrow)" {} }
                    @for &jump in &forward { path.jump d=(arc(jump, left + width, 1.0)) marker-end="url(#arrow)" {} }
                };
        let heading = (self.title.chars().count() as f64 * LETTER_WIDTH + 24.0).round().max(520.0);
        drawing((left + width + margin(&forward)).max(heading), bottom, body)
    }

    fn node(&self, node: &Node, width: f64) -> Markup {
        let starts_line = |line: &Line| {
            let [start, end] = [line.range.start, line.range.end]
                .map(|offset| self.function.address + u64::from(offset));
            start.next_multiple_of(CACHE_LINE.into()) < end
        };
        html! {
                    rect class=(node.class()) width=(width) height=(node.height()) rx="3" {}
                    @for (row, line) in node.lines.iter().enumerate() {
                        @let y = (row + 1) as f64 * LINE_HEIGHT;
                        text.faint[matches!(line.item, Item::Label(_) | Item::Loop(..) | Item::Decision(_) | Item::Change(_))] x="8" y=(y) xml:space="preserve" { (self.text(line)) }
                        @if starts_line(line) { path.boundary d={ "M0 " (y - 4.0) "h12" } {} }
                    }
                    @if let Some(count) = node.falls() { text.count x=(width / 2.0 + 8.0) y=(node.height() + 13.0) { (output::count(count)) } }
        @if node.falls_through() { path.fall d={ "M" (width / 2.0) " " (node.height()) "v" (NODE_GAP - 1.0) } marker-end="url(#arrow)" {} }
                }
    }
}
