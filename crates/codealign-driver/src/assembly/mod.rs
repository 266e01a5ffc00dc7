//! GNU assembly in: resolves `.prefalign` and the flags for whole functions.
//!
//! Only the assembler knows which labels are functions and how large code is, so it is run until what it reports
//! changes no alignment. Its last object is then held against the flags, so that no function is missed in silence.
//! Every edit stays on its line, and so its errors name the user's.

mod fill;
mod functions;
mod openings;
mod site;
mod statements;

use crate::Target;
use crate::run::{Toolchain, tied_to_parent};
use anyhow::{Context, Result, bail, ensure};
use codealign_core::{
    Boundary, Detail, Extent, Fill, FunctionReport, Policy, Report, Request, Rules, Setting,
};
use functions::{Function, Functions, Place};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};
use openings::Opening;
use site::{RECORDS, Site, Visit, Wish};
use statements::Statement;
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::io::{Seek, Write};
use std::ops::Range;
use std::path::Path;
use std::process::Command;

/// Alignments only grow, so the search ends. It could take a trial for each site, though, so after this
/// many, all get the boundary that they prefer.
const MOST_TRIALS: usize = 32;
const NO_END: &str = "the end of a body must be a label that is defined later in the same section";

/// Some assembly, resolved.
pub struct Assembled {
    /// What any GNU assembler takes.
    pub text: Vec<u8>,
    /// What the system's made of that.
    pub object: Vec<u8>,
    /// The assembler's warnings, and ours.
    pub warnings: Vec<String>,
}

enum Edit {
    Remove,
    /// A site's index, and what follows it.
    Site(usize, &'static str),
}

struct Resolver<'a> {
    source: &'a [u8],
    statements: &'a [Statement<'a>],
    path: &'a Path,
    rules: &'a Rules,
    assembler: String,
    sites: Vec<Site>,
    edits: Vec<(Range<usize>, Edit)>,
    /// The functions whose sites have their flags.
    aligned: HashSet<String>,
}

/// What a trial wrote down, one time that it passed a site.
struct Record {
    padding: i64,
    log2: i64,
    /// Of a directive's body.
    size: i64,
    /// Of a function's site.
    place: Option<Place>,
}

/// Assembles `source`, which was read from `path`.
pub fn assemble(source: &[u8], path: &Path, target: &Target, policy: &Policy) -> Result<Assembled> {
    ensure!(
        target.triple.binary_format == target_lexicon::BinaryFormat::Elf,
        "assembly is compiled only to ELF objects"
    );
    let rules = policy.resolve_for_binary(target.arch)?;
    refuse_block_flags(&rules)?;
    let source = &*without_byte_order_mark(source);
    let text = statements::without_comments(source, target.arch);
    let statements = statements::statements(&text);
    let mut resolver = Resolver {
        source,
        statements: &statements,
        path,
        rules: &rules,
        assembler: if target.is_host() { "as".into() } else { Toolchain(target.arch).tool("as") },
        sites: Vec::new(),
        edits: Vec::new(),
        aligned: HashSet::new(),
    };
    let mut warnings = Vec::new();
    for statement in &statements {
        if statement.is(&[".prefalign"]) {
            let place = || format!("{}:{}", path.display(), statement.line);
            let warning = resolver.add_directive(statement).with_context(place)?;
            warnings.extend(warning.map(|warning| format!("{}: {warning}", place())));
        } else if statement.is(&[".addrsig", ".addrsig_sym"]) {
            // Clang's hints for folding equal functions, which no GNU assembler takes.
            resolver.edits.push((statement.range.clone(), Edit::Remove));
        }
    }
    if changes_functions(&rules) || rules.has_overrides() {
        resolver.add_openings();
    }
    resolver.search()?;
    let text = resolver.render(false);
    let (object, said) = resolver.run_assembler(&text)?;
    warnings.extend(resolver.judge(&Functions::read(&object)?)?);
    warnings.extend(said);
    Ok(Assembled { text, object, warnings })
}

/// The assembler reads bytes, so only UTF-16 is decoded: a string in any other encoding keeps its own.
fn without_byte_order_mark(source: &[u8]) -> Cow<'_, [u8]> {
    match encoding_rs::Encoding::for_bom(source) {
        None => source.into(),
        Some((encoding, mark)) if encoding == encoding_rs::UTF_8 => source[mark..].into(),
        Some((encoding, _)) => encoding.decode(source).0.into_owned().into_bytes().into(),
    }
}

fn changes_functions(rules: &Rules) -> bool {
    !rules.keeps_found(Setting::Functions) || !rules.requests().is_empty()
}

/// The rules for `function`, by whichever of its names, unless they leave it as it is.
fn rules_of<'a>(rules: &'a Rules, function: &Function) -> Option<Cow<'a, Rules>> {
    function.names.iter().map(|name| rules.for_function(name)).find(|it| changes_functions(it))
}

fn refuse_block_flags(rules: &Rules) -> Result<()> {
    let is_for_blocks = |line: &&codealign_core::Explanation| match line.setting {
        Some(setting) => {
            !setting.is_for_functions() && (line.explicit || !rules.keeps_found(Setting::Loops))
        }
        None => line.explicit && line.name.starts_with("block"),
    };
    let Some(line) =
        rules.explanations().iter().filter(is_for_blocks).min_by_key(|it| !it.explicit)
    else {
        return Ok(());
    };
    let setting = if line.explicit { line.setting } else { None };
    let instead = match setting {
        Some(Setting::Loops) => ": give GCC or Clang -falign-loops=BYTES",
        Some(Setting::Jumps) => ": give GCC -falign-jumps=BYTES",
        Some(Setting::Labels) => ": give GCC -falign-labels=BYTES",
        Some(Setting::AllBlocks) => ": give Clang -mllvm -align-all-blocks=LOG2",
        Some(Setting::NoFallthroughBlocks) => {
            ": give Clang -mllvm -align-all-nofallthru-blocks=LOG2"
        }
        Some(Setting::Branches) => {
            ": give GCC -Wa,-mbranches-within-32B-boundaries, or Clang the same without -Wa,"
        }
        Some(Setting::Order) => ": GCC has -freorder-blocks, and it and Clang have -fprofile-use",
        _ => "",
    };
    bail!(
        "{} acts on blocks, and in assembly only whole functions are aligned{instead}",
        line.source
    )
}

impl Resolver<'_> {
    /// The bytes of the source behind `part`, which is a slice of `statement`'s operands.
    fn original(&self, statement: &Statement, part: &str) -> &[u8] {
        let start = statement.range.end - statement.operands.len()
            + (part.as_ptr().addr() - statement.operands.as_ptr().addr());
        &self.source[start..start + part.len()]
    }

    /// Returns a warning, if there is one.
    fn add_directive(&mut self, statement: &Statement) -> Result<Option<String>> {
        let operands: Vec<_> = statement.operands.split(',').map(str::trim).collect();
        let Some(&[log2, end, fill]) = Some(&operands[..]).filter(|it| !it.contains(&"")) else {
            bail!(".prefalign takes the log of a boundary, an end label, and `nop` or a byte")
        };
        let (fill, warning) = fill::parse(fill)?;
        let wish = Wish::Directive {
            log2: self.original(statement, log2).into(),
            end: self.original(statement, end).into(),
            fill,
        };
        self.edits.push((statement.range.clone(), Edit::Site(self.sites.len(), "")));
        self.sites.push(Site { line: statement.line, wish, visits: Vec::new() });
        Ok(warning)
    }

    fn add_openings(&mut self) {
        for opening in openings::find(self.statements, self.rules.arch()) {
            let Statement { line, range, .. } = &self.statements[opening.before];
            self.edits.push((range.start..range.start, Edit::Site(self.sites.len(), "; ")));
            self.sites.push(Site {
                line: *line,
                wish: Wish::Function(opening),
                visits: Vec::new(),
            });
        }
    }

    fn search(&mut self) -> Result<()> {
        if self.sites.is_empty() {
            return Ok(());
        }
        for trial in 1..=2 * MOST_TRIALS {
            self.edits.sort_by_key(|(range, _)| (range.start, range.end));
            let (object, _) = self.run_assembler(&self.render(true))?;
            let functions = Functions::read(&object)?;
            // The first trial has no directives at all.
            let mut is_settled = trial > 1;
            for (index, records) in self.read_records(&functions.file)?.into_iter().enumerate() {
                let mut visits = match self.sites[index].wish {
                    Wish::Directive { fill, .. } => self.visit_directive(index, fill, &records)?,
                    Wish::Function(opening) => {
                        self.visit_opening(opening, &records, &functions, trial == 1)
                    }
                };
                let known = &mut self.sites[index].visits;
                known.resize(visits.len(), Visit::default());
                for (visit, known) in visits.iter_mut().zip(&*known) {
                    visit.size =
                        if trial < MOST_TRIALS { visit.size.max(known.size) } else { i64::MAX };
                    is_settled &= visit.alignments() == known.alignments();
                }
                *known = visits;
            }
            if is_settled {
                return Ok(());
            }
        }
        bail!("{}: what is assembled keeps changing with its alignment", self.path.display())
    }

    /// Those of each site.
    fn read_records(&self, file: &object::File) -> Result<Vec<Vec<Record>>> {
        const RECORD_BYTES: usize = 32;
        let mut records = Vec::from_iter(self.sites.iter().map(|_| Vec::new()));
        let Some(section) = file.section_by_name(RECORDS) else { return Ok(records) };
        let relocations: HashMap<_, _> = section
            .relocations()
            .map(|(at, relocation)| (at as usize / RECORD_BYTES, relocation))
            .collect();
        for (number, fields) in section.data()?.as_chunks::<RECORD_BYTES>().0.iter().enumerate() {
            let [site, padding, log2, size] =
                std::array::from_fn(|field| i64::from_le_bytes(fields.as_chunks().0[field]));
            let place = |relocation: &object::Relocation| {
                let RelocationTarget::Symbol(symbol) = relocation.target() else { return None };
                let symbol = file.symbol_by_index(symbol).ok()?;
                let offset = symbol.address().wrapping_add_signed(relocation.addend());
                Some(Place { section: symbol.section_index()?.0, offset })
            };
            let relocation = relocations.get(&number);
            let size = if relocation.is_some() { -1 } else { size };
            let own = records.get_mut(site as usize);
            let own = own.with_context(|| format!("{RECORDS} is a section of our own"))?;
            own.push(Record { padding, log2, size, place: relocation.and_then(place) });
        }
        Ok(records)
    }

    fn visit_directive(&self, site: usize, fill: Fill, records: &[Record]) -> Result<Vec<Visit>> {
        let place = || format!("{}:{}", self.path.display(), self.sites[site].line);
        let visit = |&Record { padding, log2, size, .. }: &Record| {
            ensure!(size >= 0, "{}: {NO_END}", place());
            let boundary = u32::try_from(log2).ok().and_then(Boundary::from_log2).with_context(|| {
                let most = Boundary::MAX.log2();
                format!("{}: .prefalign takes the log of a boundary, from 0 to {most}, and not {log2}", place())
            })?;
            let request = Request { extent: Extent::Proportional(0), ..Request::new(boundary) };
            Ok(Visit { requests: vec![request], fill: Some(fill), size, padding })
        };
        records.iter().map(visit).collect()
    }

    /// A visit at which no function starts, or none that may be padded, asks for nothing.
    fn visit_opening(
        &mut self,
        opening: Opening,
        records: &[Record],
        functions: &Functions,
        is_first: bool,
    ) -> Vec<Visit> {
        let arch = self.rules.arch();
        let mut found = Vec::new();
        for record in records {
            found.push(record.place.and_then(|place| {
                let function = functions.by_place.get(&place)?;
                let start = Place { offset: place.offset - record.padding as u64, ..place };
                let may_pad = opening.is_apart || functions.is_a_boundary(start);
                let rules = rules_of(self.rules, function)?;
                (may_pad && !function.is_a_part && function.size > 0)
                    .then_some((start, function, rules))
            }));
        }
        // In a macro the default directive serves every function, and stays as a floor unless all replace it.
        let replaces_default = opening.default.is_some()
            && !found.is_empty()
            && found.iter().all(|it| {
                it.as_ref().is_some_and(|(.., rules)| !rules.keeps_found(Setting::Functions))
            });
        if let Some(default) = opening.default
            && replaces_default
            && is_first
        {
            self.edits.push((self.statements[default].range.clone(), Edit::Remove));
        }
        let mut visits = Vec::new();
        for (record, found) in records.iter().zip(found) {
            let Some((start, function, rules)) = found else {
                visits.push(Visit::default());
                continue;
            };
            let mut requests = rules.requests().to_vec();
            if replaces_default {
                // A pointer to a C++ member function has a flag in its low bit. Clang's one directive saw to that too.
                let may_be_member =
                    |name: &String| ["_ZN", "_ZZ", "_ZT"].iter().any(|it| name.starts_with(it));
                let floor =
                    Boundary::covering(1 + u32::from(function.names.iter().any(may_be_member)));
                requests.insert(0, Request::new(floor.max(arch.instruction_boundary())));
            }
            let fill = rules
                .fill()
                .filter(|&fill| fill != Fill::Nop && !functions.may_run_into(start, arch));
            visits.push(Visit {
                requests,
                fill,
                size: function.size as i64,
                padding: record.padding,
            });
            if is_first {
                self.aligned.extend(function.names.iter().cloned());
            }
        }
        visits
    }

    /// Holds the finished object against the flags, and returns the warnings.
    fn judge(&self, functions: &Functions) -> Result<Vec<String>> {
        let mut report = Report::new(self.rules);
        for (place, function) in &functions.by_place {
            for name in &function.names {
                refuse_block_flags(&self.rules.for_function(name))?;
                report.coverage.count(&FunctionReport::bare(name, 0));
            }
            let Some(rules) = rules_of(self.rules, function) else { continue };
            let name = &function.names[0];
            let has_site = self.aligned.contains(name);
            let section = functions.file.section_by_index(object::SectionIndex(place.section))?;
            let is_met = |(boundary, max_skip): (Boundary, Option<u32>)| {
                (has_site && max_skip.is_some())
                    || boundary.holds(place.offset | section.align().max(1))
            };
            let wanted = Visit {
                requests: rules.requests().to_vec(),
                size: function.size as i64,
                ..Visit::default()
            };
            if function.is_a_part
                || (function.size > 0 && wanted.alignments().into_iter().all(is_met))
            {
                continue;
            }
            let reason = if function.size == 0 {
                "it has no .size"
            } else {
                "its label is in an included file, or what is before it may lead into it"
            };
            ensure!(!rules.is_strict(), "--strict: {name} cannot be aligned: {reason}");
            let mut skipped = FunctionReport::bare(name, 0);
            skipped.skipped = Some(reason.into());
            report.add(skipped, Detail::Sizes);
        }
        report.judge(self.rules)?;
        Ok(report.warnings().collect())
    }

    fn render(&self, is_trial: bool) -> Vec<u8> {
        let mut text = Vec::with_capacity(self.source.len());
        let mut macros = String::new();
        let mut done = 0;
        for (range, edit) in &self.edits {
            text.extend_from_slice(&self.source[done..range.start]);
            done = range.end;
            if let Edit::Site(index, after) = edit {
                let own =
                    self.sites[*index].write(*index, self.rules.arch(), is_trial, &mut macros);
                if !own.is_empty() {
                    text.extend(own.iter().chain(after.as_bytes()));
                }
            }
        }
        text.extend_from_slice(&self.source[done..]);
        let first = self.statements.first().map_or(0, |first| first.range.start);
        text.splice(first..first, macros.into_bytes());
        text
    }

    /// The object, and the assembler's warnings.
    fn run_assembler(&self, text: &[u8]) -> Result<(Vec<u8>, Vec<String>)> {
        let mut input = crate::temporary_file()?;
        let folder = crate::temporary_folder()?;
        input.write_all(text).and_then(|()| input.rewind())?;
        let mut command = Command::new(&self.assembler);
        let output = folder.path().join("out.o");
        let ended =
            tied_to_parent(command.arg("-o").arg(&output).env("LC_ALL", "C").stdin(input)).output();
        let ended = ended.with_context(|| {
            format!(
                "cannot run {}, which is part of binutils for {}",
                self.assembler,
                self.rules.arch()
            )
        })?;
        let said = String::from_utf8_lossy(&ended.stderr)
            .replace("{standard input}", &self.path.display().to_string());
        let in_our_words = |line: &str| match line.split_once(" Error: ") {
            Some((place, error))
                if self.sites.iter().any(|it| place.ends_with(&format!(":{}:", it.line)))
                    && error.contains("resolve") =>
            {
                format!("{place} {NO_END}")
            }
            _ => line.to_owned(),
        };
        let messages: Vec<_> = said
            .lines()
            .filter(|line| !line.ends_with("Assembler messages:"))
            .take(10)
            .map(in_our_words)
            .collect();
        ensure!(
            ended.status.success(),
            "{}",
            if messages.is_empty() {
                format!("{} failed ({})", self.assembler, ended.status)
            } else {
                format!("{} (assembled for {})", messages.join("; "), self.rules.arch())
            }
        );
        Ok((std::fs::read(output)?, messages))
    }
}
