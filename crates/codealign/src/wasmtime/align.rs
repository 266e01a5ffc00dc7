//! Runs the pass on each function of a recording.

use super::Recording;
use super::bodies::Body;
use super::locate::Symbol;
use super::store::Blob;
use crate::pass::{Outcome, Task};
use crate::{Counters, Detail, Error, FunctionReport, Pass, Report, Rules};
use codealign_core::profile::Identity;
use codealign_core::{Code, Extras, Start};
use rayon::prelude::*;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) struct Job<'a> {
    pub rules: &'a Arc<Rules>,
    pub detail: Detail,
    pub counters: Option<Counters>,
    pub foreign_builds: &'a [u64],
}

/// Each function aligned, and its report, by look-up.
type Aligned = (Vec<Blob>, Vec<FunctionReport>);

impl Recording<'_> {
    /// Takes the recorded functions and aligns them. Their times are added to `report`.
    pub(super) fn align(&mut self, job: &Job, report: &mut Report) -> Result<Aligned, Error> {
        let recorded = std::mem::take(&mut self.blobs);
        if job.rules.any_profile().is_none() || job.counters.is_some() {
            return self.align_all(recorded, job, report);
        }
        // Only the whole module shows whether a profile is of another program.
        let (aligned, mut coverage) =
            (self.align_all(recorded.clone(), job, report)?, report.coverage.clone());
        aligned.1.iter().for_each(|function| coverage.count(function));
        let foreign_builds = &coverage.foreign_builds();
        if foreign_builds.is_empty() {
            return Ok(aligned);
        }
        let mut again =
            self.align_all(recorded, &Job { foreign_builds, counters: None, ..*job }, report)?;
        again
            .1
            .iter_mut()
            .zip(aligned.1)
            .for_each(|(function, first)| function.matches = first.matches);
        Ok(again)
    }

    fn align_all(
        &self,
        recorded: Vec<Blob>,
        job: &Job,
        report: &mut Report,
    ) -> Result<Aligned, Error> {
        let began = Instant::now();
        let needs_origins = job.rules.needs_identities() || self.honours_hints();
        let entries =
            wasmtime_environ::iterate_address_map(&self.address_map).filter(|_| needs_origins);
        let origins: Vec<_> = entries
            .into_iter()
            .flatten()
            .map(|(at, from)| (at, from.file_offset().unwrap_or(u32::MAX)))
            .collect();
        report.pass_time += began.elapsed();
        let mut symbols: Vec<_> = self.symbols.iter().collect();
        symbols.sort_unstable_by_key(|symbol| symbol.lookup);
        let new_pass = || {
            let mut pass = Pass::with_rules(job.rules.clone(), job.counters.clone());
            pass.set_detail(job.detail);
            pass.set_spacing(self.spacing.clone());
            pass
        };
        let align = |pass: &mut Pass, (source, symbol): (Blob, &Symbol)| {
            let own = origins.partition_point(|it| it.0 < symbol.stock.start)
                ..origins.partition_point(|it| it.0 < symbol.stock.end);
            let Outcome { blob, report, .. } =
                self.align_one(pass, &source, symbol, &origins[own], job)?;
            let mut times = Report::default();
            pass.add_times_to(&mut times);
            Ok(((blob.map_or(source, Blob::from), report), [times.pass_time, times.check_time]))
        };
        let results: Result<Vec<_>, Error> = if self.host.is_parallel() {
            recorded.into_par_iter().zip(symbols).map_init(new_pass, align).collect()
        } else {
            let mut pass = new_pass();
            recorded.into_iter().zip(symbols).map(|function| align(&mut pass, function)).collect()
        };
        let count_times = |(aligned, [pass_time, check_time]): (_, [Duration; 2])| {
            report.pass_time += pass_time;
            report.check_time += check_time;
            aligned
        };
        Ok(results?.into_iter().map(count_times).unzip())
    }

    fn honours_hints(&self) -> bool {
        self.host.honours_branch_hints() && self.bodies.has_hints()
    }

    /// `origins` are the function's entries in the address map.
    fn align_one(
        &self,
        pass: &mut Pass,
        source: &[u8],
        symbol: &Symbol,
        origins: &[(u32, u32)],
        job: &Job,
    ) -> Result<Outcome, Error> {
        let body = self.bodies.of(&symbol.name);
        let whole_name = body.as_ref().map(|body| body.symbol.to_string());
        let identity = body.as_ref().map(|body| Identity {
            name: body.symbol.name,
            format_1_name: body.short_name,
            program: body.code.as_ref().map(|code| code as _),
            foreign_builds: job.foreign_builds,
        });
        let describe = |code: &mut Code| {
            let refuelling = self.refuelling_calls.get(symbol.lookup).into_iter().flatten();
            code.cold.extend(refuelling.map(|&at| at..at + 1));
            let Some(Body { code: Some(wasm), hints, .. }) =
                body.as_ref().filter(|_| !origins.is_empty())
            else {
                return;
            };
            wasm.describe_origins(
                origins.iter().map(|&(at, from)| (at - symbol.stock.start, from)),
                code,
            );
            if self.host.honours_branch_hints() && !hints.is_empty() {
                wasm.describe_hints(hints, code);
            }
        };
        let task = Task {
            extras: Extras {
                name: whole_name.as_deref().unwrap_or(&symbol.name),
                identity,
                ..Extras::default()
            },
            start: Start::Hidden,
            rules: None,
            // Wasmtime compiles its builtins in the order that relocations first name them, and
            // the replay depends on that order.
            keeps_relocation_order: true,
            needs_blocks: false,
            needs_source_ranges: true,
            describe: Some(&describe),
        };
        pass.align_blob(source, task)
    }
}
