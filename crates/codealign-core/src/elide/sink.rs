//! Sinks a move past a branch, into the one successor that needs it.

use super::liveness::Liveness;
use super::program::{Accesses, History, Instruction, Locations, Program};

/// A run with no work is dropped from the order, so giving it some costs a jump. That pays only where it is this rare.
const SHARE_OF_EMPTY_RUN: f32 = 0.2;

#[derive(Debug, Default)]
pub(super) struct Sinker {
    /// The moves that leave the run in hand, the last first, each with its new run.
    leaving: Vec<(usize, Instruction)>,
}

impl Sinker {
    /// Goes from the entry on, so that a move may sink several times. `liveness` must be up to date.
    pub fn sink(&mut self, program: &mut Program, liveness: &mut Liveness) {
        for position in 0..program.order.len() {
            let run = program.order[position] as usize;
            if program.runs()[run].successors.len() > 1 {
                self.sink_from(program, liveness, run);
            }
        }
    }

    fn sink_from(&mut self, program: &mut Program, liveness: &mut Liveness, run: usize) {
        let mut read_later = Locations::NONE;
        let mut written_later = Locations::NONE;
        for index in (0..program.runs()[run].instructions.len()).rev() {
            let instruction = program.runs()[run].instructions[index];
            let Accesses { reads, writes } = instruction.accesses();
            let can_pass = instruction.is_free_move()
                && (read_later | written_later) & writes == Locations::NONE
                && written_later & reads == Locations::NONE;
            if can_pass
                && let Some(successor) = only_successor_for(program, liveness, run, &instruction)
            {
                let mut last = successor;
                for run in way_past_idle_runs(program, successor) {
                    liveness.entries[run].step_back(&instruction);
                    last = run;
                }
                let successor = last;
                let mut sunk = instruction;
                sunk.history = History::Relocated;
                self.leaving.push((successor, sunk));
                program.runs_mut()[run].instructions[index].elide();
            } else {
                read_later |= reads;
                written_later |= writes;
            }
        }
        // Those for one run keep their order, and go in together.
        self.leaving.reverse();
        self.leaving.sort_by_key(|&(successor, _)| successor);
        for moves in self.leaving.chunk_by(|a, b| a.0 == b.0) {
            program.runs_mut()[moves[0].0]
                .instructions
                .splice(0..0, moves.iter().map(|&(_, it)| it));
        }
        self.leaving.clear();
    }
}

/// The successor of `run` that should take the move, if no other needs it.
fn only_successor_for(
    program: &Program,
    liveness: &Liveness,
    run: usize,
    instruction: &Instruction,
) -> Option<usize> {
    /// Looking through more for each move would take quadratic time.
    const MOST_SUCCESSORS: usize = 16;
    let runs = program.runs();
    let successors = Some(&runs[run].successors).filter(|all| all.len() <= MOST_SUCCESSORS)?;
    let mut needing = successors
        .iter()
        .map(|&it| it as usize)
        .filter(|&it| liveness.entries[it].needs(instruction));
    let (Some(only), None) = (needing.next(), needing.next()) else { return None };
    let is_own = runs[only].is_open && runs[only].predecessors == 1;
    let successor = &runs[way_past_idle_runs(program, only).last()?];
    let is_worth_it =
        !successor.is_idle() || successor.weight <= runs[run].weight * SHARE_OF_EMPTY_RUN;
    (is_own && is_worth_it).then_some(only)
}

/// `first`, and while a run does nothing, the one that it alone leads to.
fn way_past_idle_runs(program: &Program, first: usize) -> impl Iterator<Item = usize> {
    const MOST_HOPS: usize = 4;
    let runs = program.runs();
    let way = std::iter::successors(Some(first), |&run| match runs[run].successors[..] {
        [next]
            if runs[next as usize].is_open
                && runs[next as usize].predecessors == 1
                && runs[run].is_idle() =>
        {
            Some(next as usize)
        }
        _ => None,
    });
    way.take(MOST_HOPS)
}
