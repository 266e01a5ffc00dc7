//! Chooses all of a function's pads together, for the least cost.
//!
//! What is still to be paid after a stage depends only on the address there modulo the line.
//! So a dynamic program runs from the last stage to the first, keeping that cost for each
//! residue; a walk forward then reads off the best choice at each true address. Time and
//! memory are linear in the number of stages.

use super::stage::Stage;
use super::{Candidate, Subject, cost};
use crate::dominance::refill;
use crate::relax::Layout;
use crate::{Boundary, Start};

/// The cheapest plans from each stage on.
#[derive(Debug, Default)]
pub(super) struct Planner {
    best: Tables,
    trial: Tables,
    /// The least cost from the stage in hand on, by the residue at its first block.
    ahead: Vec<f32>,
}

/// One row for each stage, and one column for each multiple of the instruction size that is
/// below the modulus.
#[derive(Debug, Default)]
struct Tables {
    modulus: Boundary,
    unit: Boundary,
    /// The cost of adding that many bytes.
    adding: Vec<f32>,
    /// The least cost of all that follows, once those bytes have led to that residue.
    after: Vec<f32>,
}

impl Planner {
    /// Solves the function, and returns the boundary that its section, or with a hidden
    /// offset the function, must lie on.
    pub fn solve(
        &mut self,
        subject: Subject,
        layout: &Layout,
        stages: &[Stage],
        line: Boundary,
        insists_up_to: u32,
    ) -> Boundary {
        let problem = Problem { subject, layout, stages, line, insists_up_to };
        // With a hidden offset, a smaller boundary wastes less before the function but leaves
        // more positions open, and the loops must suit them all.
        let given = match subject.start {
            Start::At(_) => line,
            Start::Hidden { .. } => layout.alignment.max(subject.rules.host_floor()).min(line),
        };
        let mut least = f32::INFINITY;
        for modulus in (given.log2()..=line.log2()).filter_map(Boundary::from_log2) {
            let mean_gap = (modulus.bytes() - given.bytes()) as f32 / 2.0 * cost::BYTE;
            if mean_gap < least && (modulus == line || problem.could_fit(modulus)) {
                let total = mean_gap + problem.tabulate(modulus, &mut self.trial, &mut self.ahead);
                if total < least {
                    least = total;
                    std::mem::swap(&mut self.best, &mut self.trial);
                }
            }
        }
        self.best.modulus
    }

    /// The bytes that a stage should add, when it would otherwise end at `address`.
    pub fn choose(&self, stage: usize, address: u32) -> u32 {
        let tables = &self.best;
        let columns = tables.columns();
        let row = stage * columns..(stage + 1) * columns;
        let (before, from) = tables.after[row.clone()].split_at(tables.column(address));
        let totals = tables.adding[row].iter().zip(from.iter().chain(before)).map(|(a, b)| a + b);
        let cheapest = (0..).zip(totals).min_by(|(_, a), (_, b)| a.total_cmp(b));
        cheapest.map_or(0, |(units, _)| units << tables.unit.log2())
    }
}

impl Tables {
    fn columns(&self) -> usize {
        1 << (self.modulus.log2() - self.unit.log2())
    }

    fn column(&self, address: u32) -> usize {
        (address >> self.unit.log2()) as usize & (self.columns() - 1)
    }
}

struct Problem<'a> {
    subject: Subject<'a>,
    layout: &'a Layout,
    stages: &'a [Stage],
    line: Boundary,
    insists_up_to: u32,
}

impl Problem<'_> {
    /// Whether each loop that must fit has a residue that fits wherever the line is.
    fn could_fit(&self, modulus: Boundary) -> bool {
        self.stages.iter().filter_map(|stage| stage.candidate).all(|found| {
            let size = self.layout.size(found.top, found.bottom);
            size > self.insists_up_to || (size - 1) % self.line.bytes() < modulus.bytes()
        })
    }

    /// Fills `tables` for addresses that are known modulo `modulus`; returns the least cost.
    fn tabulate(&self, modulus: Boundary, tables: &mut Tables, ahead: &mut Vec<f32>) -> f32 {
        let arch = self.subject.function.arch;
        (tables.modulus, tables.unit) = (modulus, arch.instruction_boundary());
        let (columns, unit) = (tables.columns(), tables.unit.log2());
        let mask = columns - 1;
        refill(&mut tables.adding, self.stages.len() * columns, 0.0);
        refill(&mut tables.after, self.stages.len() * columns, 0.0);
        refill(ahead, columns, 0.0);
        let mut paid = 0.0;
        let rows = tables.adding.chunks_mut(columns).zip(tables.after.chunks_mut(columns));
        for (stage, (adding, after)) in self.stages.iter().zip(rows).rev() {
            let body = stage.candidate.map(|found| Body::new(self, found));
            for (column, (adding, after)) in adding.iter_mut().zip(&mut *after).enumerate() {
                let bytes = (column as u32) << unit;
                let start = stage.align(self.layout, bytes);
                *adding = cost::of_adding(arch, stage, bytes);
                *after = ahead[(start >> unit) as usize & mask]
                    + body.as_ref().map_or(0.0, |body| body.cost(self, modulus, start));
            }
            cheapest_sums(adding, after, ahead);
            ahead.rotate_left((stage.advance >> unit) as usize & mask);
            // Only differences matter, and small numbers keep them exact.
            let least = ahead.iter().copied().fold(f32::INFINITY, f32::min);
            ahead.iter_mut().for_each(|cost| *cost -= least);
            paid += least;
        }
        paid + ahead[tables.column(self.layout.base)]
    }
}

/// A candidate's size, and what each needless line under it costs.
struct Body {
    found: Candidate,
    size: u32,
    /// Whether it holds pads, whose sizes depend on where it starts.
    is_elastic: bool,
    cost_of_line: f32,
}

impl Body {
    fn new(problem: &Problem, found: Candidate) -> Self {
        let size = problem.layout.size(found.top, found.bottom);
        Self {
            found,
            size,
            is_elastic: !problem.layout.placements_within(found.top, found.bottom).is_empty(),
            cost_of_line: cost::of_line(size, found.weight, problem.insists_up_to),
        }
    }

    /// Its mean cost over the addresses that are `start` modulo `modulus`.
    #[inline]
    fn cost(&self, problem: &Problem, modulus: Boundary, start: u32) -> f32 {
        let Candidate { top, bottom, .. } = self.found;
        let span =
            if self.is_elastic { problem.layout.span_from(top, bottom, start) } else { self.size };
        let positions = problem.line.bytes() >> modulus.log2();
        let needless = (0..positions).map(|position| {
            cost::needless_lines(problem.line, start + position * modulus.bytes(), span, self.size)
        });
        needless.sum::<u32>() as f32 * self.cost_of_line / positions as f32
    }
}

/// Sets `least[i]` to the least `adding[j] + after[i + j]`, with indices that wrap.
fn cheapest_sums(adding: &[f32], after: &[f32], least: &mut [f32]) {
    least.copy_from_slice(after);
    let worst = after.iter().copied().fold(0.0, f32::max);
    for (step, &cost) in adding.iter().enumerate().skip(1).filter(|(_, cost)| **cost < worst) {
        let (near, wrapped) = least.split_at_mut(after.len() - step);
        for (least, after) in [(near, &after[step..]), (wrapped, &after[..step])] {
            for (least, after) in least.iter_mut().zip(after) {
                // Unlike `f32::min`, this compiles to one vector instruction.
                let sum = cost + after;
                *least = if sum < *least { sum } else { *least };
            }
        }
    }
}
