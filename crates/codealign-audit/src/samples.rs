//! Where a recording's samples fell.

use crate::{Audit, Section, demangle, perf};
use anyhow::{Result, ensure};
use codealign_core::FunctionReport;
use serde::Serialize;
use std::cmp::Reverse;
use std::ops::Range;

/// The hottest places, each list hottest first.
#[derive(Clone, Debug, Serialize)]
pub struct Sampled {
    /// The samples in the whole recording. Each percentage is of these, as in `perf report`.
    pub recorded_samples: u64,
    /// The functions.
    pub hot_functions: Vec<SampledPlace>,
    /// The inner loops.
    pub hot_loops: Vec<SampledPlace>,
    /// Those of them that cross a line needlessly.
    pub hot_crossings: Vec<SampledPlace>,
    /// The padding that ran.
    pub hot_padding: Vec<SampledPlace>,
}

/// Some code that has samples.
#[derive(Clone, Debug, Serialize)]
pub struct SampledPlace {
    /// Its function, demangled.
    pub function: String,
    /// Its address.
    pub address: u64,
    /// Its size.
    pub bytes: u32,
    /// Its samples.
    pub samples: u64,
    /// The same, as a percentage.
    pub percent: f64,
}

/// An offset, a span and a size. A loop's size leaves out its own padding.
type Place = (u32, u32, u32);

impl Section<'_> {
    /// The samples at these `offsets` of `function`, if the audit has any.
    pub fn samples_in(&self, function: &FunctionReport, offsets: Range<u32>) -> Option<u64> {
        let [start, end] =
            [offsets.start, offsets.end].map(|offset| function.address + u64::from(offset));
        Some(self.samples.as_ref()?.range(start..end).map(|(_, count)| count).sum())
    }
}

impl Audit<'_> {
    /// Weighs the code by `recording`, which must have samples in it.
    pub fn weigh(&mut self, recording: &perf::Recording) -> Result<()> {
        let mut has_any = false;
        for subject in self.subjects {
            let (samples, name) =
                (recording.samples_in(subject)?, subject.path().display().to_string());
            has_any |= !samples.is_empty();
            let own = self.sections.iter_mut().filter(|(section, _)| section.file == name);
            own.for_each(|(section, _)| section.samples = Some(samples.clone()));
        }
        ensure!(
            has_any,
            "none of the recording's samples is in {}, by its build id",
            self.subjects[0].path().display()
        );
        self.recorded_samples = Some(recording.samples);
        Ok(())
    }

    /// The `top` of each list, if it has been weighed.
    pub fn sampled(&self, top: usize) -> Option<Sampled> {
        let recorded_samples = self.recorded_samples?;
        let ran: Vec<_> = self
            .functions()
            .filter(|(section, it)| section.samples_in(it, 0..it.size) > Some(0))
            .collect();

        let ranked = |places: &dyn Fn(&FunctionReport) -> Vec<Place>| {
            let mut found = Vec::new();
            for (section, function) in &ran {
                for (offset, span, bytes) in places(function) {
                    let samples =
                        section.samples_in(function, offset..offset + span).filter(|&it| it > 0);
                    found.extend(samples.map(|samples| SampledPlace {
                        function: demangle(&function.name),
                        address: function.address + u64::from(offset),
                        bytes,
                        samples,
                        percent: 100.0 * samples as f64 / recorded_samples as f64,
                    }));
                }
            }
            found.sort_by_key(|it| Reverse(it.samples));
            found.truncate(top);
            found
        };
        Some(Sampled {
            recorded_samples,
            hot_functions: ranked(&|it| vec![(0, it.size, it.size)]),
            hot_loops: ranked(&|it| {
                it.loops.iter().map(|found| (found.offset, found.span, found.size)).collect()
            }),
            hot_crossings: ranked(&|it| {
                it.loops
                    .iter()
                    .filter(|found| found.crosses_needlessly(it.address))
                    .map(|found| (found.offset, found.span, found.size))
                    .collect()
            }),
            hot_padding: ranked(&|it| {
                it.pads
                    .iter()
                    .filter(|pad| pad.executed)
                    .map(|pad| (pad.offset, pad.len, pad.len))
                    .collect()
            }),
        })
    }
}
