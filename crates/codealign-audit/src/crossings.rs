//! The loops that touch more cache lines than they need, and those that began or ceased to.

use crate::growth::identity;
use crate::perf::Weight;
use crate::{Audit, Section, demangle};
use codealign_core::{FunctionReport, LoopReport, names};
use serde::Serialize;
use similar::{Algorithm, DiffOp};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A loop that touches more cache lines than its size needs.
#[derive(Clone, Debug, Serialize)]
pub struct Crossing {
    /// Its function, demangled.
    pub function: String,
    /// Its address, or its offset in its section.
    pub address: u64,
    /// Its size.
    pub bytes: u32,
    /// The number of loops around it, itself included.
    pub depth: u32,
    /// Its samples, under `--perf`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
}

#[derive(Clone, Copy)]
struct Loop<'a> {
    section: &'a Section<'a>,
    function: &'a FunctionReport,
    report: &'a LoopReport,
}

impl Loop<'_> {
    fn crosses(self) -> bool {
        self.report.crosses_needlessly(self.function.address)
    }

    fn samples(self) -> Option<Weight> {
        self.section
            .weight_of(self.function, self.report.offset..self.report.offset + self.report.span)
    }
}

/// The `top` of `loops`: those with most samples first, then the deepest, and then the smallest, since
/// they are the likeliest to be hot and lose the most.
fn ranked(mut loops: Vec<(Loop, Option<Weight>)>, top: usize) -> Vec<Crossing> {
    loops.sort_by_key(|&(Loop { report: found, .. }, samples)| {
        (Reverse((samples, found.depth)), found.size)
    });
    let describe =
        |(Loop { function, report: found, .. }, samples): (Loop, Option<Weight>)| Crossing {
            function: demangle(&function.name),
            address: function.address + u64::from(found.offset),
            bytes: found.size,
            depth: found.depth,
            samples: samples.map(|it| it.samples),
        };
    loops.into_iter().take(top).map(describe).collect()
}

impl Audit<'_> {
    fn loops(&self) -> impl Iterator<Item = Loop<'_>> {
        self.functions().flat_map(|(section, function)| {
            function.loops.iter().map(move |report| Loop { section, function, report })
        })
    }

    /// The `top` needless crossings, the likeliest to matter first.
    pub fn crossings(&self, top: usize) -> Vec<Crossing> {
        ranked(self.loops().filter(|it| it.crosses()).map(|it| (it, it.samples())).collect(), top)
    }
}

/// The crossings that only the new build has, and those that only the old has. A function's loops are
/// paired by their order and sizes. Samples are those of the new build.
pub fn changed_crossings(audits: [&Audit; 2]) -> [Vec<Crossing>; 2] {
    let mut by_name = BTreeMap::<_, [Vec<Loop>; 2]>::new();
    for (side, audit) in audits.into_iter().enumerate() {
        audit.loops().for_each(|found| {
            by_name.entry(names::steady(identity(found.function))).or_default()[side].push(found)
        });
    }
    // A stripped file's loops are all one list, and two such lists may have nothing in common.
    let deadline = Instant::now() + Duration::from_secs(5);
    let mut began = Vec::new();
    let mut ceased = Vec::new();
    let unpaired_samples = audits[1].recorded_samples.map(|_| Weight::default());
    for [old, new] in by_name.values() {
        let [before, after] = [old, new]
            .map(|loops| Vec::from_iter(loops.iter().map(|it| (it.report.size, it.report.depth))));
        let steps = if old.len() == new.len() {
            vec![DiffOp::Equal { old_index: 0, new_index: 0, len: old.len() }]
        } else {
            similar::capture_diff_slices_deadline(Algorithm::Myers, &before, &after, Some(deadline))
        };
        for step in steps {
            let old = &old[step.old_range()];
            let new = &new[step.new_range()];
            for (old, new) in (0..old.len().max(new.len()))
                .map(|index| (old.get(index).copied(), new.get(index).copied()))
            {
                let samples = new.map_or(unpaired_samples, Loop::samples);
                match [old, new].map(|it| it.filter(|it| it.crosses())) {
                    [None, Some(new)] => began.push((new, samples)),
                    [Some(old), None] => ceased.push((old, samples)),
                    _ => {}
                }
            }
        }
    }
    [began, ceased].map(|loops| ranked(loops, usize::MAX))
}
