//! Where a profile's run spent itself, in the layout that was audited.

use crate::{Audit, demangle};
use codealign_core::{FunctionReport, Loss, Setting};
use serde::Serialize;
use std::cmp::Reverse;

/// The hottest places, each list hottest first.
#[derive(Clone, Debug, Serialize)]
pub struct Heat {
    /// The functions, by the bytes of code that ran in them.
    pub hot_functions: Vec<HotFunction>,
    /// The loops that cross a line needlessly, by their iterations.
    pub hot_crossings: Vec<HotSpot>,
    /// The padding that ran, by how often.
    pub hot_padding: Vec<HotSpot>,
    /// The share of the profile's counts that found their branch.
    pub profile_coverage: f64,
    /// The functions of the profile whose counts did not.
    pub lost_functions: Vec<Loss>,
}

/// A function that ran.
#[derive(Clone, Debug, Serialize)]
pub struct HotFunction {
    /// Its name, demangled.
    pub function: String,
    /// Its share of all the bytes of code that ran, which stands for its share of the time. The
    /// shares add up to the profile's coverage.
    pub percent: f64,
    /// How often it was entered.
    pub calls: u64,
    /// The direct branches and jumps that it took.
    pub taken_branches: u64,
}

/// A loop or a pad that ran.
#[derive(Clone, Debug, Serialize)]
pub struct HotSpot {
    /// Its function, demangled.
    pub function: String,
    /// Its address, or its offset in its section.
    pub address: u64,
    /// Its size.
    pub bytes: u32,
    /// How often it ran.
    pub runs: u64,
    /// For a pad, who asked for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setting: Option<Setting>,
}

impl Audit<'_> {
    /// The `top` of each list; `None` with no profile.
    pub fn heat(&self, top: usize) -> Option<Heat> {
        let mut counted: Vec<_> = self
            .functions()
            .filter_map(|(_, function)| Some((function, function.counts?)))
            .collect();
        let all: f64 = counted.iter().map(|(_, counts)| counts.bytes_run as f64).sum();
        let coverages = || self.subjects.iter().filter_map(|it| Some(&it.report()?.coverage));
        let profile_coverage =
            coverages().filter_map(|it| Some(it.profile()?.profile_coverage)).reduce(f64::min)?;
        let mut lost_functions: Vec<_> = coverages().flat_map(|it| it.losses()).collect();
        lost_functions.sort_by(|a, b| b.percent.total_cmp(&a.percent));
        lost_functions.truncate(top);
        counted.retain(|(_, counts)| counts.bytes_run > 0);
        counted.sort_by_key(|(_, counts)| Reverse(counts.bytes_run));
        let ranked = |spots: &dyn Fn(&FunctionReport) -> Vec<HotSpot>| {
            let mut spots: Vec<_> =
                counted.iter().flat_map(|(function, _)| spots(function)).collect();
            spots.sort_by_key(|spot| Reverse(spot.runs));
            spots.truncate(top);
            spots
        };
        let spot = |function: &FunctionReport, offset: u32, bytes, runs: Option<u64>, setting| {
            let runs = runs.filter(|&runs| runs > 0)?;
            Some(HotSpot {
                function: demangle(&function.name),
                address: function.address + u64::from(offset),
                bytes,
                runs,
                setting,
            })
        };
        let hot_functions = counted.iter().take(top).map(|(function, counts)| HotFunction {
            function: demangle(&function.name),
            percent: 100.0 * profile_coverage * counts.bytes_run as f64 / all,
            calls: counts.calls,
            taken_branches: counts.taken_branches,
        });
        Some(Heat {
            profile_coverage,
            lost_functions,
            hot_functions: hot_functions.collect(),
            hot_crossings: ranked(&|function| {
                let crossings = function
                    .loops
                    .iter()
                    .filter(|found| found.crosses_needlessly(function.address));
                crossings
                    .filter_map(|found| spot(function, found.offset, found.size, found.runs, None))
                    .collect()
            }),
            hot_padding: ranked(&|function| {
                let executed = function.pads.iter().filter(|pad| pad.executed);
                executed
                    .filter_map(|pad| {
                        spot(function, pad.offset, pad.len, pad.runs, Some(pad.setting))
                    })
                    .collect()
            }),
        })
    }
}
