//! `codealign cfg`.

use crate::options::{InputOptions, PerfOption};
use crate::{output, pages};
use anyhow::{Context, Result, bail, ensure};
use codealign::{Detail, FunctionReport, Policy};
use codealign_audit::listing::Item;
use codealign_audit::{Audit, Section, demangle};
use codealign_core::names;
use std::num::ParseIntError;
use std::ops::Range;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// CLIF or Wasm, or a binary
    input: PathBuf,
    #[command(flatten)]
    target: InputOptions,
    /// The function to draw [default: the hottest by the profile, or the first that has a loop]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Draw only the innermost loop around this address, in hex as audit lists it [default: the function's hottest or deepest loop]
    #[arg(long = "loop", value_name = "ADDRESS", value_parser = address)]
    one_loop: Option<Option<u64>>,
    #[command(flatten)]
    perf: PerfOption,
    /// Where to write the drawing: SVG, or Graphviz source if the name ends in .dot
    #[arg(short, long, value_name = "G.svg")]
    output: Option<PathBuf>,
}

fn address(text: &str) -> Result<u64, ParseIntError> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
}

pub fn run(options: &Options, policy: &Policy) -> Result<()> {
    output::check_outputs(
        policy
            .profile_inputs()
            .chain([&*options.input])
            .chain(options.perf.perf.as_deref())
            .chain(options.target.wasm()),
        [output::or_standard(&options.output)],
    )?;
    let subject =
        [super::subjects::open(&options.input, &options.target.get()?, policy, Detail::Blocks)?];
    super::subjects::ensure_target_is_used(&subject, &options.target.get()?)?;
    let path = options.input.display().to_string();
    ensure!(
        subject[0].report().is_some() || *policy == Policy::default(),
        "{path}: policy flags apply to CLIF, Wasm and a .cwasm, not to a binary"
    );
    let mut audit = Audit::new(&subject, Detail::Blocks, None, |_, _| {})?;
    options.perf.weigh(&mut audit)?;
    let drawable = audit
        .sections
        .iter()
        .flat_map(|entry| entry.1.iter().map(move |function| (entry, function)));
    let drawable = drawable.filter(|(_, function)| !function.blocks.is_empty());
    let ((section, functions), function) =
        choose_function(drawable, options).context(path.clone())?;

    let mut lines = section.text(functions).list(function);
    let mut title = format!("{path}: {}", output::shorten(&demangle(&function.name)));
    for line in &mut lines {
        if let (Item::Text(text), Some(samples @ 1..)) =
            (&mut line.item, section.samples_in(function, line.range.clone()))
        {
            *text += &format!("  ; {samples} samples");
        }
    }
    if let Some(address) = options.one_loop {
        let span = choose_loop(section, function, address)
            .with_context(|| format!("{title} has no such loop"))?;
        // The pad that places a loop is drawn with it.
        let pad = function.pads.iter().find(|pad| pad.offset + pad.len == span.start);
        lines.retain(|line| {
            (pad.map_or(span.start, |pad| pad.offset)..span.end).contains(&line.range.start)
        });
        title += &format!(", the loop at {:#x}", function.address + u64::from(span.start));
    }
    let graph = pages::Graph::new(&title, function, lines);
    let is_dot = options
        .output
        .as_ref()
        .and_then(|path| path.extension())
        .is_some_and(|extension| extension.eq_ignore_ascii_case("dot"));
    output::write_or_print(
        options.output.as_deref(),
        &if is_dot { graph.dot() } else { graph.svg() },
    )
}

/// A function, with its section and all the functions of that.
type Candidate<'a> = (&'a (Section<'a>, Vec<FunctionReport>), &'a FunctionReport);

fn choose_function<'a>(
    all: impl Iterator<Item = Candidate<'a>> + Clone,
    options: &Options,
) -> Result<Candidate<'a>> {
    let wanted = options.function.as_deref().map(|name| name.trim_start_matches('%'));
    let is_named = |symbol: &str| {
        wanted.is_none_or(|wanted| {
            names::spellings(symbol)
                .any(|name| name == wanted || name.rsplit("::").next() == Some(wanted))
        })
    };
    let mut all = all.filter(|(_, it)| is_named(&it.name));
    if let Some(Some(address)) = options.one_loop {
        // In an object, or a universal file, several functions may have one address.
        let start = |&((section, _), it): &Candidate| {
            Some(it.address + u64::from(choose_loop(section, it, Some(address))?.start))
        };
        let mut found: Vec<_> = all.filter(|it| start(it).is_some()).collect();
        if found.iter().any(|it| start(it) == Some(address)) {
            found.retain(|it| start(it) == Some(address));
        }
        if let [(_, first), (_, second), ..] = found[..] {
            let [first, second] = [first, second].map(|it| demangle(&it.name));
            bail!("both {first} and {second} have a loop at {address:#x}: give --function");
        }
        return found.pop().with_context(|| format!("has no loop at {address:#x}"));
    } else if let Some(wanted) = wanted {
        return all.next().with_context(|| format!("has no function {wanted}"));
    }
    let has_loop =
        |function: &FunctionReport| function.blocks.iter().any(|block| block.loop_end.is_some());
    let heat = |&((section, _), it): &Candidate| {
        section
            .weight_of(it, 0..it.size)
            .map(|it| it.period)
            .or(it.counts.map(|counts| counts.bytes_run))
    };
    let ran = all
        .clone()
        .filter(|it| heat(it) > Some(0) && (options.one_loop.is_none() || has_loop(it.1)));
    let chosen = ran.max_by_key(heat).or_else(|| all.clone().find(|(_, it)| has_loop(it)));
    chosen.or_else(|| all.next()).context("has no function to draw")
}

/// The offsets of the smallest loop around `address`; or with none, of the hottest or deepest.
fn choose_loop(
    section: &Section,
    function: &FunctionReport,
    address: Option<u64>,
) -> Option<Range<u32>> {
    let offset = match address {
        Some(address) => Some(
            u32::try_from(address.checked_sub(function.address)?)
                .ok()
                .filter(|&it| it < function.size)?,
        ),
        None => None,
    };
    let loops = function.blocks.iter().filter_map(|top| Some((top, top.offset..top.loop_end?)));
    let runs = |at| {
        let short = function.loops.iter().find(|it| it.offset == at);
        let long = function.long_loops.iter().find(|it| it.start == at).cloned();
        let span = short.map(|it| at..at + it.span).or(long)?;
        Some(section.weight_of(function, span).map(|it| it.period).or(short.and_then(|it| it.runs)))
    };
    match offset {
        Some(offset) => {
            loops.filter(|(_, span)| span.contains(&offset)).min_by_key(|(_, span)| span.len())
        }
        None => loops.rev().max_by_key(|(top, _)| (runs(top.offset), top.loop_depth)),
    }
    .map(|(_, span)| span)
}
