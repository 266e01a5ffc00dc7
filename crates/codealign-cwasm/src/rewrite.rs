//! The steps from a file that has been read to the one that is written.

use crate::function::Job;
use crate::layout::{self, Layout};
use crate::link::{self, Text};
use crate::{Counters, Cwasm, Error, Provenance, info, read_back};
use codealign_core::{Detail, Host, OptLevel, Policy, Report, Rules, Scope, Spacing};
use std::sync::Arc;
use std::time::Instant;

/// How to rewrite a file, besides the policy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How much the report holds. At the default it lists only the functions that were skipped.
    pub detail: Detail,
    /// Whether to use rayon's threads. The output is the same either way.
    pub is_parallel: bool,
    /// Bytes to add to each function, as a benchmark does.
    pub spacing: Option<Arc<dyn Spacing>>,
    /// Leaves the address map out, for a host that turned it on only so that a profile would match.
    pub omits_address_map: bool,
    /// The same for the symbols.
    pub omits_symbols: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            detail: Detail::Sizes,
            is_parallel: true,
            spacing: None,
            omits_address_map: false,
            omits_symbols: false,
        }
    }
}

/// A module or component, laid out.
#[derive(Debug)]
pub struct Rewritten {
    /// An ordinary `.cwasm`, for `Module::deserialize` or `Component::deserialize`.
    pub bytes: Vec<u8>,
    /// What the pass did.
    pub report: Report,
    /// The policy as it applied under the host's settings.
    pub rules: Arc<Rules>,
}

/// A module or component with counters.
#[derive(Debug)]
pub struct Counting {
    bytes: Vec<u8>,
    /// What the pass did.
    pub report: Report,
    /// They give a [`Profile`](crate::Profile) at any time.
    pub counters: Counters,
}

impl Counting {
    /// The `.cwasm`. Its code holds the addresses of this process's counters, so it would corrupt any other.
    /// Load it here, and never store it or `serialize` what it loads.
    pub fn bytes_for_this_process(&self) -> &[u8] {
        &self.bytes
    }
}

/// What a host's settings rule out.
#[derive(Clone, Copy, Debug)]
pub struct Debugging {
    /// Whether it has native debug information.
    pub is_native: bool,
    /// Whether it has guest debugging.
    pub is_guest: bool,
}

impl Debugging {
    /// Wasmtime with these settings.
    pub fn host(self) -> Host {
        let keeps_order = if self.is_native {
            Some("Wasmtime's native debug information finds scopes by that order")
        } else if self.is_guest {
            Some("guest debugging finds the Wasm's state by that order")
        } else {
            None
        };
        let keeps_moves = keeps_order.map(|_| "debug information says where each value is");
        Host { keeps_order, keeps_moves, ..Host::WASMTIME }
    }
}

impl Cwasm<'_> {
    /// What `policy` comes to for this file. Its own optimisation level applies if the policy has no `-O` flag.
    pub fn rules(&self, policy: &Policy) -> Result<Rules, Error> {
        let debugging =
            Debugging { is_native: self.has_dwarf, is_guest: self.tables.has_guest_debugging() };
        let mut host = debugging.host();
        host.keeps_moves = host.keeps_moves.or(self.engine.keeps_moves);
        let mut rules = policy.resolve(self.arch(), self.engine.opt_level)?.hosted_by(host)?;
        let has_hints = self.engine.honours_branch_hints
            && self.bodies.as_ref().is_some_and(|it| it.has_hints());
        if !self.tables.has_address_map && (rules.needs_identities() || has_hints) {
            let text = "profiles and branch hints need the address map: compile with `Config::generate_address_map(true)`, or `-D address-map=y`";
            rules.note(true, text.into())?;
        }
        Ok(rules)
    }

    /// The file, laid out by `policy`. If that changes nothing, it is the input byte for byte.
    pub fn rewrite(&self, policy: &Policy, options: &Options) -> Result<Rewritten, Error> {
        let rules = self.rules(policy)?;
        if rules.counts_any() {
            return Err(Error::CannotCount(
                "puts this process's addresses in Wasm code, so no other could load it: count with `codealign run`, or in a host with `precompile_counting` or `rewrite_counting`",
            ));
        }
        match self.rewrite_by(policy, rules, options, None) {
            Err(error @ Error::Dwarf(_)) => {
                let mut rules = self.rules(policy)?;
                rules.note(true, format!("the code is left as it is, since {error}"))?;
                let report = Report::new(&rules);
                Ok(Rewritten { bytes: self.bytes.to_vec(), report, rules: rules.into() })
            }
            outcome => outcome,
        }
    }

    /// The same with counters. If `policy` has no `-fprofile-generate`, every function of the Wasm counts.
    pub fn rewrite_counting(&self, policy: &Policy, options: &Options) -> Result<Counting, Error> {
        let system = if cfg!(target_os = "macos") { "darwin" } else { std::env::consts::OS };
        if self.arch().to_string() != std::env::consts::ARCH || !self.target().contains(system) {
            return Err(Error::CannotCount(
                "puts this process's addresses in the code, which is for another machine",
            ));
        }
        let policy = if self.rules(policy)?.counts_any() {
            policy.clone()
        } else {
            policy.clone().counting()
        };
        let counters = Counters::default();
        let Rewritten { bytes, report, .. } =
            self.rewrite_by(&policy, self.rules(&policy)?, options, Some(&counters))?;
        Ok(Counting { bytes, report, counters })
    }

    fn rewrite_by(
        &self,
        policy: &Policy,
        mut rules: Rules,
        options: &Options,
        counters: Option<&Counters>,
    ) -> Result<Rewritten, Error> {
        if let Some(provenance) = &self.provenance {
            return Err(Error::AlreadyLaidOut(provenance.clone().into()));
        }
        let mut keeps_all = rules.changes_nothing() && options.spacing.is_none();
        let has_omissions = options.omits_address_map || options.omits_symbols;
        let has_veneers = !info::has_empty_gaps(self.text, self.functions());
        if has_veneers && !keeps_all {
            rules.note(true, "the code is left as it is: there are veneers between its functions, as in aarch64 text of 128 MiB".into())?;
            keeps_all = true;
        }
        let mut report = Report::new(&rules);
        report.coverage.set_scope(Scope::Program);
        if self.bodies.is_none() {
            report.coverage.advise("give the Wasm too, with --wasm");
        }
        if keeps_all && options.detail == Detail::Sizes && !rules.has_overrides() && !has_omissions
        {
            return Ok(Rewritten { bytes: self.bytes.to_vec(), report, rules: rules.into() });
        }

        let stock_rules = Policy::default().resolve(self.arch(), OptLevel::Speed)?;
        let job = Job { counters, ..Job::new(self, &rules, &stock_rules, options) };
        let mut layout = lay_out_by_own_counts(job, keeps_all, &report)?;
        if crate::inlining::note_unguided_copies(self, &mut layout.functions) {
            report
                .coverage
                .advise("they are inlined, so profile with the same settings for inlining");
        }
        for function in &layout.functions {
            function.report.judge(&rules).map_err(|reason| Error::Skipped {
                name: function.report.readable_name(),
                reason,
            })?;
        }

        let began = Instant::now();
        let mut text = Text::link(self, &layout.functions)?;
        if keeps_all {
            text.bytes = self.text.to_vec();
        }
        let is_changed = text.bytes != self.text;
        let mut bytes = self.bytes.to_vec();
        if is_changed || has_omissions {
            let provenance = is_changed.then(|| Provenance::new(policy, &rules));
            bytes = link::write(self, &layout.functions, &text, provenance.as_ref(), options)?;
        }
        report.pass_time = layout.time.saturating_sub(layout.check_time) + began.elapsed();
        let began = Instant::now();
        if (is_changed || has_omissions) && rules.checks() {
            read_back::check(self, &layout.functions, &bytes, options)?;
        }
        report.check_time = layout.check_time + began.elapsed();

        for function in layout.functions.drain(..) {
            if let Some(((key, slots), counters)) = function.counters.zip(counters) {
                counters.add(
                    key,
                    slots,
                    rules.for_function(&function.report.name).profile_output(),
                );
            }
            report.add(function.report, options.detail);
        }
        report.judge(&rules)?;
        Ok(Rewritten { bytes, report, rules: rules.into() })
    }
}

/// Lays the functions out, and again if that shows some of the profile to be of another program.
fn lay_out_by_own_counts(job: Job, keeps_all: bool, report: &Report) -> Result<Layout, Error> {
    let first = layout::lay_out(job, keeps_all)?;
    if job.rules.any_profile().is_none() || job.counters.is_some() {
        return Ok(first);
    }
    let mut coverage = report.coverage.clone();
    first.functions.iter().for_each(|function| coverage.count(&function.report));
    let foreign_builds = &coverage.foreign_builds();
    if foreign_builds.is_empty() {
        return Ok(first);
    }
    let mut second = layout::lay_out(Job { foreign_builds, ..job }, keeps_all)?;
    second.time += first.time;
    second.check_time += first.check_time;
    for (function, first) in second.functions.iter_mut().zip(first.functions) {
        function.report.matches = first.report.matches;
    }
    Ok(second)
}
