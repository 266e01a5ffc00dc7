//! Where a recording's samples fell.

use crate::{Audit, Section, demangle, perf};
use anyhow::{Result, ensure};
use codealign_core::FunctionReport;
use serde::Serialize;
use std::ops::Range;

/// The hottest places, each list hottest first.
#[derive(Clone, Debug, Serialize)]
pub struct Sampled {
    /// The samples in the whole recording.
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
    /// Their periods, as a percentage of the recording's.
    pub percent: f64,
}

/// An offset, a span and a size. A loop's size leaves out its own padding.
type Place = (u32, u32, u32);

impl Section<'_> {
    /// The samples at these `offsets` of `function`, if the audit has any.
    pub fn samples_in(&self, function: &FunctionReport, offsets: Range<u32>) -> Option<u64> {
        Some(self.weight_of(function, offsets)?.samples)
    }

    /// The same with their periods, which is what they are ranked by.
    pub fn weight_of(
        &self,
        function: &FunctionReport,
        offsets: Range<u32>,
    ) -> Option<perf::Weight> {
        let [start, end] =
            [offsets.start, offsets.end].map(|offset| function.address + u64::from(offset));
        Some(self.samples.as_ref()?.range(start..end).map(|(_, &weight)| weight).sum())
    }
}

impl Audit<'_> {
    /// Weighs the code by `recording`, which must have samples in it.
    pub fn weigh(&mut self, recording: &perf::Recording) -> Result<()> {
        let mut has_any = false;
        for subject in self.subjects {
            let samples = recording.samples_in(subject)?;
            let name = subject.path().display().to_string();
            has_any |= !samples.is_empty();
            let own = self.sections.iter_mut().filter(|(section, _)| section.file == name);
            own.for_each(|(section, _)| section.samples = Some(samples.clone()));
        }
        ensure!(
            has_any,
            "none of the recording's samples is in {}, by its build id",
            self.subjects[0].path().display()
        );
        self.recorded_samples = Some(recording.total);
        Ok(())
    }

    /// The `top` of each list, if it has been weighed.
    pub fn sampled(&self, top: usize) -> Option<Sampled> {
        let total = self.recorded_samples?;
        let ran: Vec<_> = self
            .functions()
            .filter(|(section, it)| section.samples_in(it, 0..it.size) > Some(0))
            .collect();

        let ranked = |places: &dyn Fn(&FunctionReport) -> Vec<Place>| {
            let mut found = Vec::new();
            for (section, function) in &ran {
                for (offset, span, bytes) in places(function) {
                    let weight = section.weight_of(function, offset..offset + span);
                    found.extend(weight.filter(|it| it.samples > 0).map(|weight| SampledPlace {
                        function: demangle(&function.name),
                        address: function.address + u64::from(offset),
                        bytes,
                        samples: weight.samples,
                        percent: 100.0 * weight.period as f64 / total.period.max(1) as f64,
                    }));
                }
            }
            found.sort_by(|a, b| b.percent.total_cmp(&a.percent));
            found.truncate(top);
            found
        };
        Some(Sampled {
            recorded_samples: total.samples,
            hot_functions: ranked(&|it| vec![(0, it.size, it.size)]),
            hot_loops: ranked(&|it| {
                let short = it.loops.iter().map(|found| (found.offset, found.span, found.size));
                let long =
                    it.long_loops.iter().map(|it| (it.start, it.end - it.start, it.end - it.start));
                short.chain(long).collect()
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
