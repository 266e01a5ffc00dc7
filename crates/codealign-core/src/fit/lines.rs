//! Chooses all of a function's pads together, for the least cost.
//!
//! What is still to be paid after a stage depends only on the address there modulo the line.
//! So a dynamic program runs from the last stage to the first, keeping that cost for each
//! residue; a walk forward then reads off the best choice at each true address. Time and
//! memory are linear in the number of stages.

use super::adding::Adding;
use super::cost;
use super::crossings::Crossings;
use super::stage::Stage;
use crate::boundary::Boundary;
use crate::ids::refill;
use crate::plan::Subject;
use crate::relax::Layout;
use std::ops::Range;

/// A function, ready to be solved.
#[derive(Clone, Copy)]
pub(super) struct Problem<'a> {
    pub subject: Subject<'a>,
    pub layout: &'a Layout,
    pub stages: &'a [Stage],
    pub crossings: &'a Crossings,
    pub line: Boundary,
}

/// The cheapest plans from each stage on. Each table has a row for each stage, and counts
/// its columns in the units that instructions lie on.
#[derive(Debug, Default)]
pub(super) struct Planner {
    /// The cost of what follows the stage, up to the next one's end, at each place in the line.
    placing: Vec<f32>,
    /// The cost of adding each amount.
    adding: Vec<f32>,
    adding_costs: Adding,
    best: Solution,
    trial: Solution,
    /// By residue: the least cost from the first block of the stage in hand on.
    ahead: Vec<f32>,
}

/// The solution for addresses that are known modulo some boundary.
#[derive(Debug, Default)]
struct Solution {
    modulus: Boundary,
    /// By the residue that a stage's bytes lead to: the least cost of all that follows. Each
    /// row is there twice, so that a slice of it can wrap around.
    after: Vec<f32>,
}

impl Planner {
    /// Solves the function, and returns the boundary that its section, or with a hidden
    /// offset the function, must lie on. That is chosen unless it is `settled`.
    pub fn solve(&mut self, problem: Problem, settled: Option<Boundary>) -> Boundary {
        let Problem { layout, line, .. } = problem;
        self.tabulate(problem);
        // With a hidden offset, a smaller boundary wastes less before the function but leaves
        // more positions open, and the loops must suit them all.
        let given = if layout.is_hidden { layout.alignment.min(line) } else { line };
        let lowest = problem.least_modulus().max(given).max(settled.unwrap_or_default());
        let highest = if settled.is_some() { lowest } else { line };
        let mut least = f32::INFINITY;
        for modulus in (lowest.log2()..=highest.log2()).filter_map(Boundary::from_log2) {
            let mean_gap = (modulus.bytes() - given.bytes()) as f32 / 2.0 * cost::BYTE;
            if mean_gap < least {
                let total = mean_gap + self.try_modulus(problem, modulus);
                if total < least {
                    least = total;
                    std::mem::swap(&mut self.best, &mut self.trial);
                }
            }
        }
        self.best.modulus
    }

    /// The bytes that a stage should add, when it would otherwise end at `address`.
    pub fn choose(&self, line: Boundary, unit: Boundary, stage: usize, address: u32) -> u32 {
        let columns = 1 << (self.best.modulus.log2() - unit.log2());
        let adding = &self.adding[stage << (line.log2() - unit.log2())..][..columns];
        let after = &self.best.after
            [stage * 2 * columns + ((address >> unit.log2()) as usize & (columns - 1))..]
            [..columns];
        let mut best_units = 0;
        let mut least = after[0];
        for (units, (adding, after)) in (0..).zip(adding.iter().zip(after)) {
            if adding + after < least {
                best_units = units;
                least = adding + after;
            }
        }
        best_units << unit.log2()
    }

    /// Fills the tables that do not depend on the modulus.
    fn tabulate(&mut self, problem: Problem) {
        let Problem { subject, layout, stages, crossings, line } = problem;
        let arch = subject.sequence.arch;
        let unit = arch.instruction_boundary().log2();
        let columns = line.bytes() as usize >> unit;
        refill(&mut self.placing, stages.len() * columns, 0.0);
        self.adding.clear();
        for (index, (stage, placing)) in
            stages.iter().zip(self.placing.chunks_mut(columns)).enumerate()
        {
            self.adding_costs.tabulate(arch, stage, line, &mut self.adding);
            if !crossings.costs.is_empty() {
                let until = stages.get(index + 1).map_or(crossings.costs.len(), |next| next.end);
                crossings.tabulate(subject, layout, stage.end..until, placing);
            }
            if let Some(body) = &stage.candidate {
                problem.forbid_crossings(body, placing);
            }
        }
    }

    /// Fills the trial solution, and returns its cost.
    fn try_modulus(&mut self, problem: Problem, modulus: Boundary) -> f32 {
        let Problem { subject, layout, stages, line, .. } = problem;
        let unit = subject.sequence.arch.instruction_boundary().log2();
        let columns = 1 << (modulus.log2() - unit);
        let column = |address: u32| (address >> unit) as usize & (columns - 1);
        let Self { placing, adding, trial, ahead, .. } = self;
        trial.modulus = modulus;
        refill(&mut trial.after, stages.len() * 2 * columns, 0.0);
        refill(ahead, columns, 0.0);
        let width = line.bytes() as usize >> unit;
        let costs = placing.chunks(width).zip(adding.chunks(width));
        let share = modulus.bytes() as f32 / line.bytes() as f32;
        let mut paid = 0.0;
        for (((index, stage), (placing, adding)), after) in
            stages.iter().enumerate().zip(costs).zip(trial.after.chunks_mut(2 * columns)).rev()
        {
            for position in placing.chunks(columns) {
                ahead.iter_mut().zip(position).for_each(|(ahead, cost)| *ahead += cost * share);
            }
            // Only differences matter, and small numbers keep them exact.
            let least = least_of(ahead, |cost| cost);
            ahead.iter_mut().for_each(|cost| *cost -= least);
            paid += least;
            after[..columns].copy_from_slice(ahead);
            if stage.has_requests() {
                for (units, after) in (0..).zip(&mut after[..columns]) {
                    *after = ahead[column(stage.align(layout, units << unit))];
                }
            }
            after.copy_within(..columns, columns);
            let at_end = column(stage.advance);
            if index == 0 {
                // Only one residue matters here: the function's own.
                let after = &after[column(layout.base + stage.advance)..][..columns];
                ahead
                    .iter_mut()
                    .zip(adding.iter().zip(after))
                    .for_each(|(sum, (adding, after))| *sum = adding + after);
            } else if stage.is_free() {
                cheapest_steps(cost::BYTE * (1 << unit) as f32, after, ahead);
            } else {
                // No step is worth more than it can save.
                let most = -least_of(&after[..columns], |cost| -cost);
                let useful = adding[..columns]
                    .iter()
                    .rposition(|&cost| cost <= most)
                    .map_or(1, |last| last + 1);
                cheapest_sums(&adding[..useful], after, ahead);
            }
            ahead.rotate_left(at_end);
        }
        paid + least_of(ahead, |cost| cost)
    }
}

impl Problem<'_> {
    /// The least modulus at which each loop has a residue that fits wherever the line is.
    fn least_modulus(&self) -> Boundary {
        let last_line =
            |body: &Range<usize>| (self.layout.size(body.clone()) - 1) % self.line.bytes() + 1;
        Boundary::covering(
            self.stages
                .iter()
                .filter_map(|stage| stage.candidate.as_ref())
                .map(last_line)
                .max()
                .unwrap_or(1),
        )
    }

    fn forbid_crossings(&self, body: &Range<usize>, placing: &mut [f32]) {
        let size = self.layout.size(body.clone());
        // Pads within it have sizes that depend on where it starts.
        let is_elastic = !self.layout.requests_within(body.clone()).is_empty();
        let unit = self.subject.sequence.arch.instruction_boundary().log2();
        for (units, cost) in (0..).zip(placing) {
            let start = units << unit;
            let span = if is_elastic { self.layout.span_from(body.clone(), start) } else { size };
            *cost += cost::needless_lines(self.line, start, span, size) as f32 * cost::FORBIDDEN;
        }
    }
}

/// Unlike `f32::min`, this compiles to one instruction.
#[inline]
fn lesser(a: f32, b: f32) -> f32 {
    if b < a { b } else { a }
}

/// The least `key` of `costs`, found in lanes so that it is vectorised.
fn least_of(costs: &[f32], key: impl Fn(f32) -> f32) -> f32 {
    let (rows, rest) = costs.as_chunks::<8>();
    let lanes = rows.iter().fold([f32::INFINITY; 8], |least, row| {
        std::array::from_fn(|lane| lesser(least[lane], key(row[lane])))
    });
    lanes.into_iter().chain(rest.iter().copied().map(key)).fold(f32::INFINITY, lesser)
}

/// Sets `least[i]` to the least `adding[j] + after[i + j]`.
fn cheapest_sums(adding: &[f32], after: &[f32], least: &mut [f32]) {
    const LANES: usize = 16;
    let (rows, rest) = least.as_chunks_mut::<LANES>();
    for (row, least) in rows.iter_mut().enumerate() {
        let sums = adding.iter().zip(after[row * LANES..].array_windows::<LANES>());
        *least = sums.fold([f32::INFINITY; LANES], |least, (adding, after)| {
            std::array::from_fn(|lane| lesser(least[lane], adding + after[lane]))
        });
    }
    // Sizes are powers of two, so there is a rest only where there are no rows.
    for (column, least) in rest.iter_mut().enumerate() {
        *least = adding
            .iter()
            .zip(&after[column..])
            .map(|(adding, after)| adding + after)
            .fold(f32::INFINITY, lesser);
    }
}

/// The same where `adding[j]` is `j * step`.
fn cheapest_steps(step: f32, after: &[f32], least: &mut [f32]) {
    // With each column's own distance added, the best step is a minimum over a suffix.
    let (near, wrapped) = after.split_at(least.len());
    let distance = |column: usize| column as i32 as f32 * step;
    let from_start = |(column, cost): (usize, &f32)| cost + distance(column);
    let mut best = wrapped.iter().enumerate().map(from_start).fold(f32::INFINITY, lesser)
        + distance(near.len());
    for (column, (least, cost)) in least.iter_mut().zip(near).enumerate().rev() {
        best = lesser(best, cost + distance(column));
        *least = best - distance(column);
    }
}
