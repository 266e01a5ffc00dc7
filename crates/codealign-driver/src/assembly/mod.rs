//! GNU assembly in: resolves `.prefalign` and the flags for whole functions.
//!
//! Only the assembler knows how large code is, so it is run until the sizes that it reports change no
//! alignment. Every edit stays on its line, and so its errors name the user's.

mod functions;
mod site;
mod statements;

use crate::Target;
use crate::run::{Toolchain, tied_to_parent};
use anyhow::{Context, Result, anyhow, bail, ensure};
use codealign_core::{
    Arch, Boundary, Fill, FunctionReport, Policy, Report, Request, Rules, Setting,
};
use object::{Object, ObjectSection};
use site::{RECORDS, Site, Visit, Wish};
use statements::Statement;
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
    Text(Vec<u8>),
    /// Only in a trial.
    Measure(Vec<u8>),
    /// A site's index, and what follows it.
    Site(usize, &'static str),
}

struct Resolver<'a> {
    source: &'a [u8],
    path: &'a Path,
    arch: Arch,
    assembler: String,
    sites: Vec<Site>,
    edits: Vec<(Range<usize>, Edit)>,
}

/// Assembles `source`, which was read from `path`.
pub fn assemble(source: &[u8], path: &Path, target: &Target, policy: &Policy) -> Result<Assembled> {
    ensure!(
        target.triple.binary_format == target_lexicon::BinaryFormat::Elf,
        "assembly is compiled only to ELF objects"
    );
    let (arch, rules) = (target.arch, policy.resolve_for_binary(target.arch)?);
    refuse_block_flags(&rules)?;
    let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(source);
    let assembler = if target.is_host() { "as".into() } else { Toolchain(arch).tool("as") };
    let mut resolver =
        Resolver { source, path, arch, assembler, sites: Vec::new(), edits: Vec::new() };
    let text = statements::without_comments(source, arch);
    let statements = statements::statements(&text);
    for statement in &statements {
        if statement.is(&[".prefalign"]) {
            resolver
                .add_directive(statement)
                .with_context(|| format!("{}:{}", path.display(), statement.line))?;
        } else if statement.is(&[".addrsig", ".addrsig_sym"]) {
            // Clang's hints for folding equal functions, which no GNU assembler takes.
            resolver.edits.push((statement.range.clone(), Edit::Text(Vec::new())));
        }
    }
    let mut warnings = resolver.add_functions(&statements, &rules)?;
    resolver.edits.sort_by_key(|(range, _)| (range.start, range.end));
    resolver.search()?;
    let text = resolver.render(false);
    let (object, said) = resolver.run_assembler(&text)?;
    warnings.extend(said);
    Ok(Assembled { text, object, warnings })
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
    let instead = match line.setting.filter(|_| line.explicit) {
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

    fn add_directive(&mut self, statement: &Statement) -> Result<()> {
        let operands: Vec<_> = statement.operands.split(',').map(str::trim).collect();
        let Some(&[log2, end, fill]) = Some(&operands[..]).filter(|it| !it.contains(&"")) else {
            bail!(".prefalign takes the log of a boundary, an end label, and `nop` or bytes in hex")
        };
        let fill: Fill = fill.parse().map_err(|why| anyhow!(".prefalign: `{fill}` {why}"))?;
        let wish = Wish::Directive {
            log2: self.original(statement, log2).into(),
            end: self.original(statement, end).into(),
        };
        self.edits.push((statement.range.clone(), Edit::Site(self.sites.len(), "")));
        self.sites.push(Site { line: statement.line, wish, fill, visits: Vec::new() });
        Ok(())
    }

    /// Returns the warnings.
    fn add_functions(&mut self, statements: &[Statement], rules: &Rules) -> Result<Vec<String>> {
        let ((functions, others), mut report) =
            (functions::find(statements, self.arch), Report::new(rules));
        let is_changed =
            |rules: &Rules| !rules.keeps_found(Setting::Functions) || !rules.requests().is_empty();
        for functions::Function { name, opening, default, end } in functions {
            report
                .coverage
                .count(&FunctionReport { name: name.into(), ..FunctionReport::default() });
            let rules = rules.for_function(name);
            refuse_block_flags(&rules)?;
            if !is_changed(&rules) {
                continue;
            }
            let mut requests = rules.requests().to_vec();
            if let Some(default) = default.filter(|_| !rules.keeps_found(Setting::Functions)) {
                self.edits.push((statements[default].range.clone(), Edit::Text(Vec::new())));
                // A pointer to a C++ member function has a flag in its low bit. Clang's one directive saw to that too.
                let may_be_member = ["_ZN", "_ZZ", "_ZT"].iter().any(|it| name.starts_with(it));
                let floor = self
                    .arch
                    .instruction_boundary()
                    .max(Boundary::covering(1 + u32::from(may_be_member)));
                requests.insert(0, Request::new(floor));
            }
            let (size, end, at) = (
                format!(".Lcodealign.size{}", self.sites.len()),
                &statements[end],
                statements[opening].range.start,
            );
            let since_start = format!(". - {name}");
            let expression = end
                .operands
                .split_once(',')
                .map_or(since_start.as_bytes(), |(_, it)| self.original(end, it));
            let measure = [format!("{size} = ").as_bytes(), expression, b"; "].concat();
            self.edits.extend([
                (at..at, Edit::Site(self.sites.len(), "; ")),
                (end.range.start..end.range.start, Edit::Measure(measure)),
            ]);
            let (line, fill) = (statements[opening].line, rules.fill().unwrap_or(Fill::Nop));
            self.sites.push(Site {
                line,
                wish: Wish::Function { requests, size },
                fill,
                visits: Vec::new(),
            });
        }
        for name in others.into_iter().filter(|name| is_changed(&rules.for_function(name))) {
            let reason = "it has no .size, or what is before it may lead into it";
            ensure!(!rules.is_strict(), "--strict: {name} cannot be aligned: {reason}");
            report.add(
                FunctionReport {
                    name: name.into(),
                    skipped: Some(reason.into()),
                    ..FunctionReport::default()
                },
                codealign::Detail::Sizes,
            );
        }
        report.judge(rules)?;
        Ok(report.warnings().collect())
    }

    fn search(&mut self) -> Result<()> {
        let has_sites = !self.sites.is_empty();
        for trial in (1..).take_while(|_| has_sites) {
            let (measured, mut is_settled) = (self.measure()?, true);
            for (site, visits) in self.sites.iter_mut().zip(measured) {
                site.visits.resize(visits.len(), Visit::default());
                for (index, visit) in visits.into_iter().enumerate() {
                    let known = site.visits[index];
                    let size =
                        if trial < MOST_TRIALS { visit.size.max(known.size) } else { i64::MAX };
                    site.visits[index] = Visit { size, ..visit };
                    // The first trial has no directives at all.
                    is_settled &=
                        trial > 1 && site.alignments(known) == site.alignments(site.visits[index]);
                }
            }
            ensure!(
                trial <= 2 * MOST_TRIALS,
                "{}: what is assembled keeps changing with its alignment",
                self.path.display()
            );
            if is_settled {
                break;
            }
        }
        Ok(())
    }

    /// The visits to each site, in a trial.
    fn measure(&self) -> Result<Vec<Vec<Visit>>> {
        let (object, _) = self.run_assembler(&self.render(true))?;
        let (file, mut visits) =
            (object::File::parse(&*object)?, vec![Vec::new(); self.sites.len()]);
        let Some(section) = file.section_by_name(RECORDS) else { return Ok(visits) };
        let unresolved: Vec<_> = section.relocations().map(|(at, _)| at as usize / 32).collect();
        for (number, record) in section.data()?.as_chunks::<32>().0.iter().enumerate() {
            let [site, padding, log2, size] =
                std::array::from_fn(|field| i64::from_le_bytes(record.as_chunks().0[field]));
            let line = self
                .sites
                .get(site as usize)
                .with_context(|| format!("{RECORDS} is a section of our own"))?
                .line;
            let (place, most) = (format!("{}:{line}", self.path.display()), Boundary::MAX.log2());
            ensure!(!unresolved.contains(&number) && size >= 0, "{place}: {NO_END}");
            ensure!(
                (0..=most.into()).contains(&log2),
                "{place}: .prefalign takes the log of a boundary, from 0 to {most}, and not {log2}"
            );
            visits[site as usize].push(Visit { log2, size, padding });
        }
        Ok(visits)
    }

    fn render(&self, is_trial: bool) -> Vec<u8> {
        let (mut text, mut done) = (Vec::with_capacity(self.source.len()), 0);
        for (range, edit) in &self.edits {
            text.extend_from_slice(
                &self.source[std::mem::replace(&mut done, range.end)..range.start],
            );
            match edit {
                Edit::Measure(_) if !is_trial => {}
                Edit::Text(own) | Edit::Measure(own) => text.extend_from_slice(own),
                Edit::Site(index, after) => {
                    let own = self.sites[*index].write(*index, self.arch, is_trial);
                    text.extend(
                        own.iter().chain(after.as_bytes().iter().filter(|_| !own.is_empty())),
                    );
                }
            }
        }
        text.extend_from_slice(&self.source[done..]);
        text
    }

    /// The object, and the assembler's warnings.
    fn run_assembler(&self, text: &[u8]) -> Result<(Vec<u8>, Vec<String>)> {
        let (mut input, folder) = (tempfile::tempfile()?, tempfile::tempdir()?);
        input.write_all(text).and_then(|()| input.rewind())?;
        let (mut command, output) = (Command::new(&self.assembler), folder.path().join("out.o"));
        let ended =
            tied_to_parent(command.arg("-o").arg(&output).env("LC_ALL", "C").stdin(input)).output();
        let ended = ended.with_context(|| {
            format!("cannot run {}, which is part of binutils for {}", self.assembler, self.arch)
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
                messages.join("; ")
            }
        );
        Ok((std::fs::read(output)?, messages))
    }
}
