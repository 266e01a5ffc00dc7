//! The audit itself: every byte of text is code, data, padding or unknown.

use crate::relayout::WorkingMemory;
use crate::{Producer, Section, Subject, demangle, prediction};
use anyhow::Result;
use codealign_core::front_end::DataKind;
use codealign_core::{Arch, Cause, Detail, FunctionReport, Policy, Report, Rules, Totals};
use foldhash::{HashMap, HashMapExt};
use rayon::prelude::*;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Where some text's bytes go.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Account {
    /// The sums that a compilation reports too. Skipped functions are those not decoded.
    #[serde(flatten)]
    pub totals: Totals,
    /// Instructions.
    pub code_bytes: u64,
    /// Tables and constants.
    pub data_bytes: u64,
    /// Bytes that no function covers, or that do not decode.
    pub unknown_bytes: u64,
    /// The padding, by what it aligns.
    pub padding_by_cause: ByCause,
    /// The same, for the padding that control can fall into.
    pub executed_padding_by_cause: ByCause,
    /// Its samples, under `--perf`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    /// The sum of their periods.
    #[serde(skip)]
    pub period: u64,
}

/// Bytes for each of [`Cause::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByCause(pub [u64; Cause::ALL.len()]);

impl Serialize for ByCause {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Cause::ALL.into_iter().zip(self.0).collect::<BTreeMap<_, _>>().serialize(serializer)
    }
}

impl Account {
    /// The account of one function and the gap before it.
    pub fn of(function: &FunctionReport) -> Self {
        let mut account = Self::default();
        account.totals.count(function);
        account.padding_by_cause.0[Cause::Function as usize] = function.gap.into();
        for pad in &function.pads {
            account.padding_by_cause.0[pad.cause as usize] += u64::from(pad.len);
            account.executed_padding_by_cause.0[pad.cause as usize] +=
                if pad.executed { pad.len.into() } else { 0 };
        }
        account.data_bytes = function
            .data
            .iter()
            .filter(|data| data.kind != DataKind::Opaque)
            .map(|data| data.range.len() as u64)
            .sum();
        let rest = account.totals.text_bytes - account.totals.padding_bytes - account.data_bytes;
        *if function.skipped.is_some() {
            &mut account.unknown_bytes
        } else {
            &mut account.code_bytes
        } = rest;
        account
    }

    fn of_padding(cause: Cause, bytes: u64, executed: u64) -> Self {
        let totals = Totals::of_padding(bytes, executed);
        let mut account = Self { totals, ..Self::default() };
        account.padding_by_cause.0[cause as usize] = bytes;
        account.executed_padding_by_cause.0[cause as usize] = executed;
        account
    }

    /// Padding as a percentage of text.
    pub fn padding_percent(&self) -> f64 {
        100.0 * self.totals.padding_bytes as f64 / self.totals.text_bytes.max(1) as f64
    }

    fn add(&mut self, other: &Self) {
        self.totals = self.totals + other.totals;
        self.samples = self.samples.into_iter().chain(other.samples).reduce(|a, b| a + b);
        self.period = self.period.saturating_add(other.period);
        self.code_bytes += other.code_bytes;
        self.data_bytes += other.data_bytes;
        self.unknown_bytes += other.unknown_bytes;
        for cause in 0..Cause::ALL.len() {
            self.padding_by_cause.0[cause] += other.padding_by_cause.0[cause];
            self.executed_padding_by_cause.0[cause] += other.executed_padding_by_cause.0[cause];
        }
    }
}

/// What an audit's rows stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// Files, and members of archives.
    File,
    /// Sections, by name.
    Section,
    /// Functions, by name.
    Function,
    /// Rust crates, Go packages and outermost C++ namespaces.
    Package,
    /// The causes of padding. These rows hold nothing but padding.
    Cause,
}

/// One row of an audit.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// What it stands for, demangled.
    pub name: String,
    /// Its bytes.
    #[serde(flatten)]
    pub account: Account,
}

/// A function that is smaller than the padding that it causes.
#[derive(Clone, Debug, Serialize)]
pub struct TinyFunction {
    /// Its name, demangled.
    pub function: String,
    /// Its size.
    pub bytes: u32,
    /// The gap before it.
    pub padding_bytes: u32,
}

/// Text that counts as unknown.
#[derive(Clone, Debug, Serialize)]
pub struct Unread {
    /// Its function, demangled, or its place.
    pub function: String,
    /// Its address, or its offset in its section.
    pub address: u64,
    /// Its size.
    pub bytes: u32,
    /// Why it could not be read.
    pub reason: String,
}

/// What another policy would make of the same code.
#[derive(Clone, Debug, Serialize)]
pub struct WhatIf {
    /// The policy, as typed.
    pub flags: String,
    /// The flags among them that cannot be met, or that match no function.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// Where the code's own compiler would decide otherwise, if it was not compiled here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caveat: Option<String>,
    /// Its sizes and crossings.
    #[serde(flatten)]
    pub totals: Totals,
}

/// A `.cwasm` that is codealign's output.
#[derive(Clone, Debug, Serialize)]
pub struct LaidOut {
    /// Its path.
    pub file: String,
    /// What made it.
    #[serde(flatten)]
    pub provenance: codealign_cwasm::Provenance,
}

/// The survey of some files.
pub struct Audit<'a> {
    pub(crate) subjects: &'a [Subject],
    /// Each section, with its functions that pass the filter.
    pub sections: Vec<(Section<'a>, Vec<FunctionReport>)>,
    is_filtered: bool,
    /// The size of the recording that it was weighed by.
    pub(crate) recorded_samples: Option<crate::perf::Weight>,
}

impl<'a> Audit<'a> {
    /// Surveys `subjects`, keeping the functions whose name passes `filter`.
    /// `progress` hears of the bytes done, and of the bytes in all.
    pub fn new(
        subjects: &'a [Subject],
        detail: Detail,
        filter: Option<crate::Filter>,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Self> {
        let sections: Vec<_> = subjects
            .iter()
            .map(Subject::sections)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        let total = sections.iter().map(Section::size).sum();
        let survey = |section: Section<'a>| {
            let mut functions = section.survey(detail, &|done| progress(done, total));
            if let Some(filter) = filter {
                functions = functions
                    .into_par_iter()
                    .filter(|function| crate::passes(filter, &function.name))
                    .collect();
            }
            (section, functions)
        };
        Ok(Self {
            subjects,
            sections: sections.into_par_iter().map(survey).collect(),
            is_filtered: filter.is_some(),
            recorded_samples: None,
        })
    }

    /// The files that say what laid them out.
    pub fn provenances(&self) -> Vec<LaidOut> {
        let stored = self.subjects.iter().filter(|subject| subject.report().is_none());
        let describe = |subject: &Subject| {
            Some(LaidOut {
                file: subject.path().display().to_string(),
                provenance: subject.provenance()?,
            })
        };
        stored.filter_map(describe).collect()
    }

    /// Every function, with its section.
    pub fn functions(&self) -> impl Iterator<Item = (&Section<'a>, &FunctionReport)> {
        self.sections.iter().flat_map(|(section, functions)| {
            functions.iter().map(move |function| (section, function))
        })
    }

    /// Each function's account, and that of the fill at each section's end.
    fn entries(&self) -> impl Iterator<Item = (&Section<'a>, &str, Account)> {
        let tails = self
            .sections
            .iter()
            .map(|(section, _)| section)
            .filter(|section| section.tail() > 0 && !self.is_filtered);
        let tails = tails.map(|section| {
            let samples = section.samples.as_ref().map(|_| 0);
            (
                section,
                "[end of section]",
                Account { samples, ..Account::of_padding(Cause::Function, section.tail(), 0) },
            )
        });
        self.functions()
            .map(|(section, function)| {
                let weight = section.weight_of(function, 0..function.size);
                (
                    section,
                    function.name.as_str(),
                    Account {
                        samples: weight.map(|it| it.samples),
                        period: weight.map_or(0, |it| it.period),
                        ..Account::of(function)
                    },
                )
            })
            .chain(tails)
    }

    /// The sum over all files.
    pub fn total(&self) -> Account {
        let mut total = Account::default();
        self.entries().for_each(|(.., account)| total.add(&account));
        total
    }

    /// The samples in the executed padding that has `cause`.
    fn samples_of(&self, cause: Cause) -> Option<crate::perf::Weight> {
        let pads = self
            .functions()
            .flat_map(|(section, it)| it.pads.iter().map(move |pad| (section, it, pad)));
        let samples =
            pads.filter(|(.., pad)| pad.cause == cause).filter_map(|(section, it, pad)| {
                section.weight_of(it, pad.offset..pad.offset + pad.len)
            });
        self.recorded_samples.map(|_| samples.sum())
    }

    /// The compiler of most of the text, and its instruction set.
    pub fn producer(&self) -> (Producer, Arch) {
        let mut sizes = HashMap::<_, u64>::new();
        self.sections
            .iter()
            .for_each(|(it, _)| *sizes.entry(it.producer).or_default() += it.size());
        let most = self.sections.iter().map(|(it, _)| it).max_by_key(|it| sizes[&it.producer]);
        most.map_or((Producer::Unknown, Arch::default()), |it| (it.producer, it.arch))
    }

    /// The `top` groups with the most samples or else padding, and then one row for all the others.
    pub fn rows(&self, grouping: Grouping, top: usize) -> Vec<Row> {
        // Only the rows of causes are cut from the total.
        let total = if grouping == Grouping::Cause { self.total() } else { Account::default() };
        let causes = Cause::ALL.map(|cause| cause.to_string());
        let names =
            self.entries().map(|(_, name, _)| name).take_while(|_| grouping == Grouping::Package);
        let packages: Vec<_> = Vec::from_iter(names).into_par_iter().map(crate::package).collect();
        let entries = || -> Box<dyn Iterator<Item = (&str, Account)>> {
            let of_cause = |cause| {
                let [bytes, executed] = [total.padding_by_cause, total.executed_padding_by_cause]
                    .map(|it| it.0[cause as usize]);
                let weight = self.samples_of(cause);
                Account {
                    samples: weight.map(|it| it.samples),
                    period: weight.map_or(0, |it| it.period),
                    ..Account::of_padding(cause, bytes, executed)
                }
            };
            match grouping {
                Grouping::Cause => {
                    Box::new(causes.iter().map(String::as_str).zip(Cause::ALL.map(of_cause)))
                }
                Grouping::File => {
                    Box::new(self.entries().map(|(section, _, it)| (&*section.file, it)))
                }
                Grouping::Section => {
                    Box::new(self.entries().map(|(section, _, it)| (&*section.name, it)))
                }
                Grouping::Package => Box::new(
                    packages.iter().map(String::as_str).zip(self.entries().map(|(.., it)| it)),
                ),
                Grouping::Function => Box::new(self.entries().map(|(_, name, it)| (name, it))),
            }
        };
        // An account is large and there may be a million groups, so they are first ranked by size alone.
        let mut sizes: HashMap<&str, [u64; 3]> = HashMap::new();
        for (name, Account { totals, period, .. }) in entries() {
            let own = [period, totals.padding_bytes, totals.text_bytes];
            sizes
                .entry(name)
                .or_default()
                .iter_mut()
                .zip(own)
                .for_each(|(sum, more)| *sum = sum.saturating_add(more));
        }
        let mut ranked: Vec<_> =
            sizes.into_iter().map(|(name, sizes)| (Reverse(sizes), name)).collect();
        let others = ranked.len().saturating_sub(top);
        if others > 0 {
            ranked.select_nth_unstable(top);
            ranked.truncate(top);
        }
        ranked.sort_unstable();
        let places: HashMap<_, _> = ranked.iter().map(|&(_, name)| name).zip(0..).collect();
        let names = ranked
            .iter()
            .map(|(_, name)| demangle(name))
            .chain((others > 0).then(|| format!("[{others} others]")));
        let mut rows: Vec<_> =
            names.map(|name| Row { name, account: Account::default() }).collect();
        entries().for_each(|(name, it)| {
            rows[places.get(name).map_or(top, |&place| place)].account.add(&it)
        });
        rows
    }

    /// The number of functions that their gap outweighs, and the `top` by how far it does.
    pub fn tiny_functions(&self, top: usize) -> (usize, Vec<TinyFunction>) {
        let mut tiny: Vec<_> = self
            .functions()
            .map(|(_, function)| function)
            .filter(|function| function.gap > function.size && function.skipped.is_none())
            .collect();
        tiny.sort_by_key(|function| Reverse(function.gap - function.size));
        let describe = |function: &&FunctionReport| TinyFunction {
            function: demangle(&function.name),
            bytes: function.size,
            padding_bytes: function.gap,
        };
        (tiny.len(), tiny.iter().take(top).map(describe).collect())
    }

    /// The `top` largest parts of the unknown bytes.
    pub fn unread(&self, top: usize) -> Vec<Unread> {
        let skipped = self.functions().filter_map(|(_, it)| Some((it, it.skipped.as_ref()?)));
        let mut skipped: Vec<_> = skipped.collect();
        skipped.sort_by_key(|(function, _)| Reverse(function.size));
        let describe = |(function, reason): (&FunctionReport, &String)| Unread {
            function: demangle(&function.name),
            address: function.address,
            bytes: function.size,
            reason: reason.clone(),
        };
        skipped.into_iter().take(top).map(describe).collect()
    }

    /// Lays all the code out again under `flags`, whatever the filter. An input is compiled
    /// again; a binary goes through the pipeline as it is.
    pub fn what_if(&self, flags: &str) -> Result<WhatIf> {
        let policy: Policy = flags.parse()?;
        let mut totals = Totals::default();
        for subject in self.subjects.iter().filter(|subject| subject.can_recompile()) {
            totals = totals
                + subject.recompile(&policy)?.report().map(Report::totals).unwrap_or_default();
        }
        let binaries = self
            .sections
            .iter()
            .map(|(section, _)| section)
            .filter(|section| !section.can_recompile);
        let objects: Vec<Vec<_>> = binaries
            .collect::<Vec<_>>()
            .chunk_by(|a, b| a.is_beside(b))
            .map(<[_]>::to_vec)
            .collect();
        let rules_for =
            |section: &Section| policy.resolve_for_binary(section.arch).map(Rules::unchecked);
        let relayout = |memory: &mut WorkingMemory, sections: &Vec<&Section>| {
            Ok(prediction::predict(
                memory,
                sections,
                &rules_for(sections[0])?,
                sections[0].is_in_archive,
            ))
        };
        let predicted = objects
            .par_iter()
            .map_init(WorkingMemory::default, relayout)
            .collect::<Result<Vec<_>>>()?;
        let mut warnings = Vec::new();
        let mut caveat = None;
        if let Some(first) = objects.iter().flatten().last() {
            let rules = rules_for(first)?;
            let mut report = Report::new(&rules);
            if rules.has_overrides() {
                for (_, function) in self.functions() {
                    report.coverage.count(function);
                }
            }
            report.judge(&rules)?;
            warnings.extend(report.warnings());
            caveat = self.producer().0.caveat(&rules);
        }
        Ok(WhatIf {
            flags: flags.to_owned(),
            warnings,
            caveat,
            totals: predicted.into_iter().fold(totals, |sum, object| sum + object),
        })
    }
}
