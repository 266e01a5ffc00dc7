//! Resolves a [`Policy`] for a target: presets, the exceptions, ranges and precedence.

use super::preset::Defaults;
use super::profiles::Profiles;
use super::{
    BranchSizes, Explanation, Fitting, Flagged, GccAlignment, Guards, OptLevel, Ordering, Policy,
    PolicyError, Preset, Rules, Spelling,
};
use crate::arch::Arch;
use crate::boundary::{Boundary, CACHE_LINE};
use crate::request::{Extent, Request, Setting};

/// What a policy is resolved for.
#[derive(Clone, Debug)]
pub(super) struct Context {
    pub arch: Arch,
    host_level: OptLevel,
    is_binary: bool,
    pub profiles: Profiles,
}

/// A policy part of the way to being rules.
struct Resolver<'a> {
    policy: &'a Policy,
    rules: Rules,
    defaults: Defaults,
    /// The preset's flag, or that there was none.
    preset: String,
    /// The flag or setting behind the optimisation level.
    level: String,
    keeps_found: bool,
}

impl Policy {
    /// Resolves the policy for `arch`. `host_level` applies if there was no `-O` flag.
    ///
    /// Fails if a value or preset does not exist on the target, or a profile cannot be read.
    pub fn resolve(&self, arch: Arch, host_level: OptLevel) -> Result<Rules, PolicyError> {
        self.resolve_in(&Context {
            arch,
            host_level,
            is_binary: false,
            profiles: self.load_profiles()?,
        })
    }

    /// Resolves the policy for code that is already in a binary. There, `stock` stands for
    /// the alignments that the binary has, and branches are short where they reach.
    #[doc(hidden)]
    pub fn resolve_for_binary(&self, arch: Arch) -> Result<Rules, PolicyError> {
        let profiles = self.load_profiles()?;
        self.resolve_in(&Context { arch, host_level: OptLevel::Speed, is_binary: true, profiles })
    }

    pub(super) fn resolve_in(&self, context: &Context) -> Result<Rules, PolicyError> {
        Resolver::new(self, context)?.run()?.with_overrides(self)
    }
}

impl<'a> Resolver<'a> {
    fn new(policy: &'a Policy, context: &Context) -> Result<Self, PolicyError> {
        let Context { arch, host_level, is_binary, .. } = *context;
        let preset = policy
            .preset
            .clone()
            .unwrap_or(Flagged { value: Preset::Stock, flag: "--preset=stock".into() });
        let defaults = preset.value.defaults(arch);
        let mut defaults = defaults.ok_or_else(|| {
            preset
                .invalid(format!("follows a compiler that has no {arch} target: try --preset=gcc"))
        })?;
        let level =
            policy.opt_level.as_ref().map_or(flag_of(host_level), |level| &level.flag).to_owned();
        defaults.short_branches |= is_binary;
        let rules = Rules {
            context: context.clone(),
            overrides: None,
            opt_level: policy.opt_level().unwrap_or(host_level),
            requests: Vec::new(),
            branch_sizes: BranchSizes::Keep,
            fitting: None,
            guards: Guards::NONE,
            ordering: None,
            elides_moves: false,
            peer: defaults.peer,
            uses_profile: policy.profile_use.is_some(),
            counts: policy.profile_generate.is_some(),
            profile_output: policy.profile_generate.as_ref().and_then(|flag| flag.value.clone()),
            keeps_branches: policy.keeps_branches,
            host: None,
            explicit: Vec::new(),
            limits_functions: false,
            fill: None,
            replaces_hosts_boundary: matches!(preset.value, Preset::None | Preset::Size)
                || policy.functions.is_some()
                || policy.prefalign.is_some(),
            kept: Vec::new(),
            strict: policy.strict,
            checks: !policy.unchecked,
            explanations: Vec::new(),
            notes: Vec::new(),
        };
        let keeps_found = is_binary && preset.value == Preset::Stock;
        Ok(Self { policy, rules, defaults, preset: preset.flag, level, keeps_found })
    }

    fn run(mut self) -> Result<Rules, PolicyError> {
        self.functions()?;
        self.blocks()?;
        self.fitting()?;
        self.profiles()?;
        self.order()?;
        self.moves()?;
        self.guards()?;
        self.branches()?;
        self.fill()?;
        self.level();
        Ok(self.rules)
    }

    fn functions(&mut self) -> Result<(), PolicyError> {
        let policy = self.policy;
        let dropped = match (&policy.prefalign, self.rules.opt_level) {
            (Some(prefalign), _) => Some(prefalign.flag.clone()),
            (None, OptLevel::Size) => Some(self.level.clone()),
            (None, _) => None,
        };
        self.with_default(
            "functions",
            Setting::Functions,
            &policy.functions,
            self.defaults.functions,
            dropped,
        )?;
        if let Some(limit) = policy.limit_functions.as_ref().filter(|limit| limit.value) {
            self.rules.limits_functions = true;
            // The planner fills in each function's end.
            self.rules.requests.iter_mut().for_each(|request| request.extent = Extent::Limited(0));
            self.explain(
                "function skip limit",
                "less than the function's size".into(),
                &limit.flag,
                None,
                true,
            );
        }
        self.if_given("function floor", Setting::MinFunctions, &policy.min_functions)?;
        self.if_given("functions, by size", Setting::Prefalign, &policy.prefalign)
    }

    fn blocks(&mut self) -> Result<(), PolicyError> {
        let policy = self.policy;
        let dropped = self.exception();
        self.with_default(
            "jumps",
            Setting::Jumps,
            &policy.jumps,
            self.defaults.jumps,
            dropped.clone(),
        )?;
        self.with_default("loops", Setting::Loops, &policy.loops, self.defaults.loops, dropped)?;
        self.if_given("labels", Setting::Labels, &policy.labels)?;
        self.if_given("all blocks", Setting::AllBlocks, &policy.all_blocks)?;
        self.if_given(
            "no-fall-through blocks",
            Setting::NoFallthroughBlocks,
            &policy.no_fallthrough_blocks,
        )?;
        if let Some(most) = policy.max_bytes.as_ref().filter(|most| most.value > 0) {
            self.explain(
                "block and loop skip limit",
                format!("{} bytes", most.value),
                &most.flag,
                None,
                true,
            );
        }
        Ok(())
    }

    /// The flag that drops a preset's jump and loop alignments, if one does.
    fn exception(&self) -> Option<String> {
        let ecoff = self
            .policy
            .ecoff
            .as_ref()
            .filter(|ecoff| ecoff.value)
            .map(|ecoff| format!("{} (ECOFF symbols)", ecoff.flag));
        if self.rules.opt_level == OptLevel::Speed { ecoff } else { Some(self.level.clone()) }
    }

    fn fitting(&mut self) -> Result<(), PolicyError> {
        let policy = self.policy;
        let preset = self.preset.clone();
        // RyuJIT's rule is its loop alignment, which a flag for loops replaces.
        let default = self
            .defaults
            .fitting
            .filter(|&fitting| fitting != Fitting::Adaptive || policy.loops.is_none());
        let (fitting, source) = match (&policy.fit_loops, default, self.exception()) {
            (Some(flag), ..) => (flag.value.map(Fitting::Lines), flag.flag.clone()),
            (None, None, _) => return Ok(()),
            (None, default, None) => (default, preset),
            (None, _, Some(cause)) => {
                self.rules.note(false, format!("{cause} drops the loop fitting of {preset}"))?;
                (None, format!("{cause}, which drops the preset's"))
            }
        };
        let value = match fitting {
            None => "none".into(),
            Some(Fitting::Adaptive) => "to 32 or 16 bytes, by RyuJIT's adaptive rule".into(),
            Some(Fitting::Lines(line)) => format!("every inner loop, to {line}-byte lines"),
            Some(Fitting::Flow) => format!(
                "to {CACHE_LINE}-byte lines: small inner loops, and other paths where it pays"
            ),
        };
        self.rules.fitting = fitting;
        self.explain(
            "loop fitting",
            value,
            &source,
            Some(Setting::Fit),
            policy.fit_loops.is_some(),
        );
        Ok(())
    }

    fn profiles(&mut self) -> Result<(), PolicyError> {
        let Policy { profile_use, profile_generate, profiles, judging_profiles, .. } = self.policy;
        let arch = self.rules.arch();
        let problem =
            match arch.target().probing {
                None => Some(format!("is not for {arch}, which has no counting probe")),
                _ => self.rules.context.is_binary.then(|| {
                    "is for code that is being compiled, not for a finished binary".into()
                }),
            };
        if let Some(problem) = problem {
            profile_use.as_ref().map_or(Ok(()), |flag| Err(flag.invalid(&problem)))?;
            profile_generate.as_ref().map_or(Ok(()), |flag| Err(flag.invalid(&problem)))?;
            judging_profiles.first().map_or(Ok(()), |flag| Err(flag.invalid(&problem)))?;
        }
        if let Some(flag) = profile_generate {
            self.explain(
                "counters",
                "on every way out of a decision".into(),
                &flag.flag,
                None,
                true,
            );
        }
        if let Some(profile) = self.rules.profile() {
            let ran = profile.functions().filter(|(_, counts)| !counts.is_empty()).count();
            let value = format!("{} functions, of which {ran} ran", profile.len());
            let flags: Vec<_> = profiles.iter().map(|source| &*source.flag).collect();
            self.explain("profile", value, &flags.join(" "), None, true);
        }
        Ok(())
    }

    fn order(&mut self) -> Result<(), PolicyError> {
        let policy = self.policy;
        let preset = self.preset.clone();
        let by_profile =
            policy.profile_use.as_ref().map(|it| (Some(Ordering::ByWeight), it.flag.clone()));
        let flagged = policy.ordering.as_ref().map(|it| (it.value, it.flag.clone())).or(by_profile);
        let explicit = flagged.is_some();
        let Some((mut ordering, mut source)) =
            flagged.or(self.defaults.ordering.map(|it| (Some(it), preset)))
        else {
            return Ok(());
        };
        let obstacle = match self.rules.arch().target().keeps_order {
            _ if self.rules.context.is_binary => {
                Some("a binary's unwind rules depend on its order")
            }
            None if self.rules.counts => Some("counting code keeps it"),
            reason => reason,
        };
        if ordering.is_some()
            && let Some(reason) = obstacle
        {
            let is_unmet = policy.ordering.is_some() && !self.rules.counts;
            self.rules
                .note(is_unmet, format!("{source} leaves blocks in their order: {reason}"))?;
            ordering = None;
            source = reason.into();
        } else if !explicit && let Some(cause) = self.exception() {
            self.rules.note(false, format!("{cause} drops the block order of {source}"))?;
            ordering = None;
            source = format!("{cause}, which drops the preset's");
        }
        let value = match ordering {
            None => "as compiled",
            Some(Ordering::Shuffled(_)) => "at random",
            Some(_) if self.rules.uses_profile => {
                "by the profile, or where that has no match by estimate"
            }
            Some(Ordering::ByWeight) => "by estimate",
        };
        self.rules.ordering = ordering;
        self.explain("block order", value.into(), &source, Some(Setting::Order), explicit);
        Ok(())
    }

    fn moves(&mut self) -> Result<(), PolicyError> {
        let flag = self.policy.elide_moves.as_ref();
        let source = match flag {
            Some(flag) => flag.flag.clone(),
            None if self.defaults.elides_moves => self.preset.clone(),
            None => return Ok(()),
        };
        let explicit = flag.is_some();
        self.rules.elides_moves = flag.is_none_or(|flag| flag.value);
        let value =
            if self.rules.elides_moves { "elided where they are needless" } else { "as compiled" };
        self.explain("moves", value.into(), &source, Some(Setting::Moves), explicit);
        if self.rules.arch() != Arch::X86_64 {
            self.rules.keep_moves("they are elided only on x86-64", explicit)
        } else if self.rules.context.is_binary {
            self.rules.keep_moves("a binary does not state its conventions and frames", explicit)
        } else if self.rules.counts {
            self.rules.keep_moves("counting code keeps them", false)
        } else if let Some(cause) = self.exception()
            && !explicit
        {
            self.rules.keep_moves(&format!("{cause} drops the preset's elision"), false)
        } else {
            Ok(())
        }
    }

    fn guards(&mut self) -> Result<(), PolicyError> {
        let (guards, flag) = match (&self.policy.guard_branches, &self.policy.guarded_kinds) {
            (Some(Flagged { value: false, .. }), _) | (None, None) => return Ok(()),
            (_, Some(kinds)) => (kinds.value, &kinds.flag),
            (Some(rule), None) => (Guards::USUAL, &rule.flag),
        };
        let arch = self.rules.arch();
        if arch.target().jcc_erratum.is_none() {
            return self
                .rules
                .note(false, format!("{flag} has no effect on {arch}, which has no JCC erratum"));
        }
        self.rules.guards = guards;
        let kinds = if guards == Guards::USUAL { String::new() } else { format!(": {guards}") };
        let value = format!("clear of each 32-byte boundary{kinds}");
        self.explain("branch boundaries", value, flag, Some(Setting::Branches), true);
        Ok(())
    }

    fn branches(&mut self) -> Result<(), PolicyError> {
        let flag = self.policy.short_branches.as_ref();
        if !self.rules.arch().has_short_branches() {
            let unused = flag.map(|flag| {
                format!(
                    "{} has no effect on {}, whose branches have one size",
                    flag.flag,
                    self.rules.arch()
                )
            });
            return unused.map_or(Ok(()), |text| self.rules.note(false, text));
        }
        let (sizes, value) =
            match flag.map(|flag| flag.value).or(self.defaults.short_branches.then_some(true)) {
                Some(true) if self.rules.kept.len() == 3 && self.rules.changes_nothing() => {
                    (BranchSizes::ShortInPlace, "short where they reach")
                }
                Some(true) => (BranchSizes::Short, "short where they reach"),
                Some(false) => (BranchSizes::Long, "long"),
                None => (BranchSizes::Keep, "as compiled"),
            };
        self.rules.branch_sizes = sizes;
        let source = flag.map_or(&self.preset, |flag| &flag.flag).clone();
        self.explain("branches", value.into(), &source, None, flag.is_some());
        Ok(())
    }

    fn fill(&mut self) -> Result<(), PolicyError> {
        match &self.policy.fill {
            Some(fill) if !self.rules.arch().accepts(fill.value) => {
                let arch = self.rules.arch();
                return Err(fill.invalid(format!(
                    "is not whole {arch} instructions: give 4, 8, 12 or 16 bytes, or --fill=trap"
                )));
            }
            Some(fill) => {
                self.rules.fill = Some(fill.value);
                self.explain("fill", fill.value.to_string(), &fill.flag, None, true);
            }
            None => self.explain("fill", "nop".into(), "default", None, false),
        }
        Ok(())
    }

    fn level(&mut self) {
        let flag = self.policy.opt_level.as_ref();
        self.explain(
            "optimisation",
            self.level.clone(),
            flag.map_or("default", |flag| &flag.flag),
            None,
            flag.is_some(),
        );
    }

    /// Resolves a setting that presets have a default for, unless `dropped_by` drops it.
    fn with_default(
        &mut self,
        name: &'static str,
        setting: Setting,
        flag: &Option<Flagged<Spelling>>,
        default: GccAlignment,
        dropped_by: Option<String>,
    ) -> Result<(), PolicyError> {
        if flag.is_some() {
            return self.if_given(name, setting, flag);
        }
        let requests = default.requests(self.rules.arch(), setting);
        let preset = self.preset.clone();
        let has_effect =
            self.keeps_found || requests.iter().any(|request| self.has_effect(request));
        match if has_effect { dropped_by } else { None } {
            Some(cause) => {
                self.add(
                    name,
                    setting,
                    Vec::new(),
                    &format!("{cause}, which drops the preset's"),
                    false,
                );
                self.rules.note(
                    false,
                    format!("{cause} drops the alignment that {preset} gives {name}"),
                )?;
            }
            None if self.keeps_found => {
                self.rules.kept.push(setting);
                self.explain(name, "as found".into(), &preset, Some(setting), false);
            }
            None => self.add(name, setting, requests, &preset, false),
        }
        Ok(())
    }

    fn if_given(
        &mut self,
        name: &'static str,
        setting: Setting,
        flag: &Option<Flagged<Spelling>>,
    ) -> Result<(), PolicyError> {
        let Some(flag) = flag else { return Ok(()) };
        let arch = self.rules.arch();
        let requests = match flag.value {
            Spelling::Machine(log2) => {
                let most = arch.target().peer_defaults.most_machine_log2;
                vec![Request::new(in_range(flag, log2, arch.instruction_boundary().log2(), most)?)]
            }
            Spelling::Llvm(log2) => {
                vec![Request::new(in_range(flag, log2, 0, Boundary::MAX.log2())?)]
            }
            Spelling::Gcc(value) if value.is_target_default() => {
                let gcc = Preset::Gcc.defaults(arch).expect("GCC has every target");
                let default = match setting {
                    Setting::Functions => gcc.functions,
                    Setting::Jumps => gcc.jumps,
                    Setting::Loops => gcc.loops,
                    _ => GccAlignment::OFF,
                };
                default.requests(arch, setting)
            }
            Spelling::Gcc(value) => value.requests(arch, setting),
        };
        self.add(name, setting, requests, &flag.flag, true);
        Ok(())
    }

    fn has_effect(&self, request: &Request) -> bool {
        request.boundary > self.rules.arch().instruction_boundary()
    }

    fn add(
        &mut self,
        name: &'static str,
        setting: Setting,
        mut requests: Vec<Request>,
        source: &str,
        explicit: bool,
    ) {
        requests.retain(|request| self.has_effect(request));
        let is_capped =
            matches!(setting, Setting::Loops | Setting::AllBlocks | Setting::NoFallthroughBlocks);
        let cap = self
            .policy
            .max_bytes
            .as_ref()
            .map(|most| most.value)
            .filter(|&most| is_capped && most > 0);
        for request in &mut requests {
            request.setting = setting;
            request.max_skip = request
                .max_skip
                .into_iter()
                .chain(cap)
                .min()
                .filter(|&most| most < request.boundary.bytes() - 1);
            if setting == Setting::Prefalign {
                request.extent = Extent::Proportional(0);
            }
        }
        let words: Vec<_> = requests.iter().map(describe).collect();
        let value = if words.is_empty() { "none".into() } else { words.join(", then ") };
        self.explain(name, value, source, Some(setting), explicit);
        self.rules.requests.extend(requests);
    }

    fn explain(
        &mut self,
        name: &'static str,
        value: String,
        source: &str,
        setting: Option<Setting>,
        explicit: bool,
    ) {
        if explicit {
            self.rules.explicit.extend(setting);
        }
        self.rules.explanations.push(Explanation {
            name,
            value,
            source: source.to_owned(),
            setting,
            explicit,
        });
    }
}

fn flag_of(level: OptLevel) -> &'static str {
    match level {
        OptLevel::None => "-O0",
        OptLevel::Speed => "-O2",
        OptLevel::Size => "-Os",
    }
}

fn describe(request: &Request) -> String {
    let boundary = request.boundary;
    match (request.extent, request.max_skip) {
        (Extent::Proportional(_), _) => format!("up to {boundary} bytes"),
        (_, Some(most)) => format!("{boundary} bytes if that takes at most {most}"),
        (_, None) => format!("{boundary} bytes"),
    }
}

/// Checks an exponent. One that is out of range was most likely meant as bytes.
fn in_range(
    flag: &Flagged<Spelling>,
    log2: i64,
    least: u32,
    most: u32,
) -> Result<Boundary, PolicyError> {
    let checked =
        |log2: u32| if (least..=most).contains(&log2) { Boundary::from_log2(log2) } else { None };
    let given = u32::try_from(log2).ok();
    given.and_then(checked).ok_or_else(|| {
        let name = flag.flag.split('=').next().unwrap_or_default();
        let fix = match given
            .filter(|bytes| bytes.is_power_of_two())
            .and_then(|bytes| checked(bytes.ilog2()))
        {
            Some(meant) => format!(": it takes log2, so {meant} bytes is {name}={}", meant.log2()),
            None => String::new(),
        };
        flag.invalid(format!("is not between {least} and {most}{fix}"))
    })
}
