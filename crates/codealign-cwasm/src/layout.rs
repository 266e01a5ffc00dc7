//! Lays the functions out one after another, in their order.
//!
//! A function's layout depends on where it starts, and so on all the functions before it. To use every core,
//! stretches of functions are first laid out from a guessed start. One pass then joins them. It keeps a function
//! if its guess was right as far as its own boundaries can tell, and otherwise lays it out again. That soon falls
//! into step with the guess, and the result is the same on any number of threads.

use crate::file::MAX_TEXT_BYTES;
use crate::function::{Job, Output, Unreadable, Worker};
use crate::{Error, links};
use codealign_core::{Boundary, CACHE_LINE, names};
use rayon::prelude::*;
use std::ops::Range;
use std::time::{Duration, Instant};

/// More stretches even out the threads' work, but each seam costs a few functions.
const STRETCHES_FOR_EACH_THREAD: usize = 4;
const SMALLEST_STRETCH_BYTES: usize = 16 << 10;

/// Why a function keeps its bytes, and its distance from its neighbours.
#[derive(Clone, Debug)]
enum Hold {
    /// The policy changes nothing.
    Stock,
    /// Its links are unknown.
    Unreadable(String),
    /// The function with this index is unreadable, and may call this one or one beyond it.
    Reached { from: usize },
}

#[derive(Default)]
pub(crate) struct Layout {
    pub functions: Vec<Output>,
    /// Summed over threads. The first includes the second.
    pub time: Duration,
    pub check_time: Duration,
}

/// A function as it was laid out with its gap at `free`.
struct Attempt {
    free: u64,
    outcome: Result<Output, Unreadable>,
}

/// Lays out every function of the job's file. If `keeps_all`, each stays where it is.
pub(crate) fn lay_out(job: Job, keeps_all: bool) -> Result<Layout, Error> {
    let mut holds = vec![keeps_all.then_some(Hold::Stock); job.file.functions().len()];
    let mut layout = Layout::default();
    loop {
        let unreadable = layout.attempt(job, &holds)?;
        if unreadable.is_empty() {
            return Ok(layout);
        }
        // Terminates: a function that is held as unreadable is not lifted again.
        hold_around(job, unreadable, &mut holds);
    }
}

/// A call that we cannot find is still right if its distance stays. So each of `unreadable` moves as one with all
/// the functions up to the furthest that it may call.
fn hold_around(job: Job, unreadable: Vec<(usize, Unreadable)>, holds: &mut [Option<Hold>]) {
    let mut reaches = Vec::new();
    for (function, Unreadable(reason)) in unreadable {
        holds[function] = Some(Hold::Unreadable(reason));
        reaches.push((links::possible_reach(job.file, function), function));
    }
    reaches.sort_by_key(|(reach, _)| *reach.start());
    let mut held_until = 0;
    for (reach, from) in reaches {
        for hold in holds.iter_mut().take(reach.end() + 1).skip(held_until.max(*reach.start())) {
            hold.get_or_insert(Hold::Reached { from });
        }
        held_until = held_until.max(reach.end() + 1);
    }
}

impl Layout {
    /// Returns the functions that turned out to be unreadable. The layout is good only if there are none.
    fn attempt(
        &mut self,
        job: Job,
        holds: &[Option<Hold>],
    ) -> Result<Vec<(usize, Unreadable)>, Error> {
        let guess = |stretch: Range<usize>| {
            let began = Instant::now();
            let mut worker = Worker::default();
            let mut free = 0;
            let mut attempts = Vec::with_capacity(stretch.len());
            for function in stretch {
                let outcome = place(&mut worker, job, holds, function, free);
                let footprint = outcome.as_ref().map_or(0, Output::footprint);
                attempts.push(Attempt { free, outcome });
                free = within_limit(free + footprint)?;
            }
            Ok((attempts, began.elapsed(), worker.take_check_time()))
        };
        let guesses: Result<Vec<_>, Error> = match &stretches(job)[..] {
            [whole] => guess(whole.clone()).map(|only| vec![only]),
            stretches => stretches.par_iter().with_max_len(1).cloned().map(guess).collect(),
        };

        let began = Instant::now();
        let mut worker = Worker::default();
        let mut unreadable = Vec::new();
        let mut free = 0u64;
        self.functions.clear();
        for (attempts, time, check_time) in guesses? {
            self.time += time;
            self.check_time += check_time;
            for Attempt { free: guessed, mut outcome } in attempts {
                let function = self.functions.len();
                if outcome
                    .as_ref()
                    .is_ok_and(|output| !output.modulus.holds(free.wrapping_sub(guessed)))
                {
                    outcome = place(&mut worker, job, holds, function, free);
                }
                let mut output = outcome.unwrap_or_else(|reason| {
                    unreadable.push((function, reason));
                    Output::default()
                });
                output.report.name.clone_from(&job.file.functions()[function].symbol);
                output.report.address = free + output.gap.len() as u64;
                output.report.gap =
                    (output.gap.len() as u32) + self.functions.last().map_or(0, |last| last.tail);
                free = within_limit(free + output.footprint())?;
                self.functions.push(output);
            }
        }
        self.time += began.elapsed();
        self.check_time += worker.take_check_time();
        Ok(unreadable)
    }
}

fn within_limit(size: u64) -> Result<u64, Error> {
    if size > MAX_TEXT_BYTES.into() {
        return Err(Error::TooLarge("the text would be over the limit of 2 GiB"));
    }
    Ok(size)
}

/// Divides the functions into stretches of about the same size.
fn stretches(Job { file, options, .. }: Job) -> Vec<Range<usize>> {
    let most = file.text.len() / SMALLEST_STRETCH_BYTES;
    let threads = if options.is_parallel && most > 1 { rayon::current_num_threads() } else { 1 };
    let count = if threads > 1 { most.min(threads * STRETCHES_FOR_EACH_THREAD) } else { 1 };
    let first_of = |stretch: usize| {
        let offset = file.text.len() as u64 * stretch as u64 / count as u64;
        file.functions().partition_point(|function| u64::from(function.range.start) < offset)
    };
    (0..count).map(|stretch| first_of(stretch)..first_of(stretch + 1)).collect()
}

fn place(
    worker: &mut Worker,
    job: Job,
    holds: &[Option<Hold>],
    function: usize,
    free: u64,
) -> Result<Output, Unreadable> {
    let Some(hold) = &holds[function] else { return worker.lay_out(job, function, free) };
    let functions = job.file.functions();
    let mut output = match hold {
        Hold::Unreadable(_) => Output::verbatim(job.file, function),
        Hold::Stock | Hold::Reached { .. } => worker.keep(job, function)?,
    };
    output.report.skipped = match hold {
        Hold::Stock => None,
        Hold::Unreadable(reason) => Some(reason.clone()),
        Hold::Reached { from } => Some(format!(
            "it keeps its distance from {}, whose calls cannot be found",
            names::readable(&functions[*from].symbol)
        )),
    };
    let start = functions[function].range.start;
    let gap = match function.checked_sub(1) {
        Some(previous) if holds[previous].is_none() => {
            // The first of a run keeps its place in a line, and with it go all the alignments within the run.
            output.modulus = Boundary::covering(CACHE_LINE).max(job.file.engine.least_alignment);
            output.modulus.padding_at((free as u32).wrapping_sub(start))
        }
        previous => {
            output.modulus = Boundary::NONE;
            start - previous.map_or(0, |previous| functions[previous].range.end)
        }
    };
    output.gap = vec![0; gap as usize];
    Ok(output)
}
