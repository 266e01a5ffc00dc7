//! Disassembly with labels in place of addresses, and each pad folded into one line.

use anyhow::{Context, Result};
use codealign_core::arch::{Decoder, Flow, Inst, word_at};
use codealign_core::front_end::DataKind;
use codealign_core::names;
use codealign_core::{Arch, Change, FunctionReport, Pad, Reason};
use iced_x86::Formatter;
use object::{
    Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, SectionKind, elf,
};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use yaxpeax_arch::{Decoder as _, U8Reader};

/// One line of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// The offsets that it covers, from the function's symbol.
    pub range: Range<u32>,
    /// What it shows.
    pub item: Item,
}

/// What a [`Line`] shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    /// A place that something names.
    Label(String),
    /// An instruction or a fragment of data.
    Text(String),
    /// Padding.
    Pad(Pad),
    /// The top of a counted loop: its size, and whether it crosses a line needlessly.
    Loop(u32, bool),
    /// What loop fitting made of the loop that starts here.
    Decision(Reason),
    /// What ordering or counting did to the code that follows.
    Change(Change),
}

impl std::fmt::Display for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Label(label) => write!(f, "{label}:"),
            Self::Text(text) => f.write_str(text),
            Self::Pad(pad) => write!(
                f,
                "; pad {} bytes, {}: {}",
                pad.len,
                if pad.executed { "executed" } else { "dead" },
                pad.cause
            ),
            Self::Change(change) => write!(f, "; {change}"),
            Self::Decision(reason) => write!(f, "; loop {reason}"),
            Self::Loop(size, true) => {
                write!(f, "; loop of {size} bytes: crosses a line needlessly")
            }
            Self::Loop(size, false) => write!(f, "; loop of {size} bytes: fits its lines"),
        }
    }
}

/// A section of code, and the names that its instructions use.
#[derive(Debug, Default)]
pub struct Text<'a> {
    /// The instruction set.
    pub arch: Arch,
    /// The address of the first byte.
    pub address: u64,
    /// The section's contents.
    pub bytes: &'a [u8],
    /// The symbol of each relocated field, by address.
    relocations: BTreeMap<u64, &'a str>,
    /// The name of each function, by address.
    functions: BTreeMap<u64, &'a str>,
}

impl<'a> Text<'a> {
    /// A section at `address`, which holds `functions`.
    pub fn new(
        arch: Arch,
        address: u64,
        bytes: &'a [u8],
        relocations: &[(u32, &'a str)],
        functions: &'a [FunctionReport],
    ) -> Self {
        let named = relocations.iter().filter(|(_, symbol)| !symbol.is_empty());
        Self {
            arch,
            address,
            bytes,
            relocations: named
                .map(|&(offset, symbol)| (address.wrapping_add(offset.into()), symbol))
                .collect(),
            functions: functions
                .iter()
                .map(|function| (function.address, function.name.as_str()))
                .collect(),
        }
    }

    /// The text of an object or `.cwasm` that holds `functions`.
    pub fn of_file(file: &'a [u8], arch: Arch, functions: &'a [FunctionReport]) -> Result<Self> {
        let file = object::File::parse(file)?;
        let is_text = |section: &object::Section| {
            section.kind() == SectionKind::Text || section.name() == Ok(".text")
        };
        let section = file.sections().find(is_text).context("has no text section")?;
        Ok(Self::new(
            arch,
            section.address(),
            section.data()?,
            &relocations(&file, &section),
            functions,
        ))
    }

    /// The bytes of `function`.
    pub fn bytes_of(&self, function: &FunctionReport) -> &'a [u8] {
        let start = function.address.saturating_sub(self.address) as usize;
        self.bytes.get(start..start + function.size as usize).unwrap_or_default()
    }

    /// Lists `function`.
    pub fn list(&self, function: &FunctionReport) -> Vec<Line> {
        let bytes = self.bytes_of(function);
        let fragments = split(self.arch, bytes, function);
        let inside =
            |target: i64| u32::try_from(target).ok().filter(|&target| target < function.size);
        let targets: BTreeSet<_> = fragments
            .iter()
            .filter_map(|(range, fragment)| inside(self.target(function, range, fragment)?))
            .collect();
        let labels: BTreeMap<_, _> = targets
            .into_iter()
            .zip(0..)
            .map(|(offset, number)| (offset, format!(".L{number}")))
            .collect();

        let mut lines = Vec::with_capacity(fragments.len() + labels.len());
        let mut x86_formatter = x86_formatter();
        let mut loops = function.loops.iter().peekable();
        let mut decisions = function.loop_decisions.iter().peekable();
        let mut edits = function.edits.iter().peekable();
        for (range, fragment) in fragments {
            let here = labels
                .range(range.clone())
                .map(|(&at, label)| Line { range: at..at, item: Item::Label(label.clone()) });
            lines.extend(here);
            if let Some(found) = loops.next_if(|found| found.offset <= range.start) {
                lines.push(Line {
                    range: range.start..range.start,
                    item: Item::Loop(found.size, found.crosses_needlessly(function.address)),
                });
            }
            while let Some(decision) = decisions.next_if(|it| it.offset <= range.start) {
                lines.push(Line {
                    range: range.start..range.start,
                    item: Item::Decision(decision.reason),
                });
            }
            while let Some(edit) = edits.next_if(|edit| edit.offset <= range.start) {
                lines.push(Line {
                    range: range.start..range.start,
                    item: Item::Change(edit.change),
                });
            }
            let own = &bytes[range.start as usize..range.end as usize];
            let place =
                self.target(function, &range, &fragment).map(|target| match inside(target) {
                    Some(offset) => labels[&offset].clone(),
                    None => self.name_of(function.address.wrapping_add_signed(target)),
                });
            let name = self.relocation(function, &range).map(names::readable);
            let symbol = name.as_deref();
            let item = match fragment {
                Fragment::Pad(pad) => Item::Pad(pad),
                Fragment::Entry(_) => Item::Text(format!(".long {}", place.unwrap_or_default())),
                Fragment::Data => Item::Text(
                    symbol.map_or_else(|| data_text(own), |symbol| format!(".quad {symbol}")),
                ),
                Fragment::Inst(inst) => {
                    let text = disassemble(self.arch, own, &mut x86_formatter);
                    Item::Text(match (place.as_deref().or(symbol), inst.operand) {
                        (Some(name), Some(_)) => with_operand(self.arch, &text, inst, name),
                        (Some(symbol), None) => format!("{text}  ; {symbol}"),
                        (None, _) => text,
                    })
                }
            };
            lines.push(Line { range, item });
        }
        lines
    }

    fn relocation(&self, function: &FunctionReport, range: &Range<u32>) -> Option<&str> {
        let addresses =
            function.address + u64::from(range.start)..function.address + u64::from(range.end);
        self.relocations.range(addresses).next().map(|(_, symbol)| *symbol)
    }

    /// The offset that a fragment names, unless a relocation overrides it.
    fn target(
        &self,
        function: &FunctionReport,
        range: &Range<u32>,
        fragment: &Fragment,
    ) -> Option<i64> {
        match fragment {
            Fragment::Entry(target) => Some(*target),
            Fragment::Inst(_) if self.relocation(function, range).is_some() => None,
            Fragment::Inst(inst) => {
                inst.operand.map(|operand| i64::from(range.start) + operand.distance)
            }
            Fragment::Pad(_) | Fragment::Data => None,
        }
    }

    /// A name that stays the same when code moves.
    fn name_of(&self, address: u64) -> String {
        let in_section = address.wrapping_sub(self.address) < self.bytes.len() as u64;
        let function = if in_section { self.functions.range(..=address).next_back() } else { None };
        match function {
            Some((_, symbol)) if !names::is_named(symbol) => "<unnamed>".to_owned(),
            Some((&start, symbol)) if start == address => names::readable(symbol).into_owned(),
            Some((_, symbol)) => format!("{}+...", names::readable(symbol)),
            None => "<elsewhere>".to_owned(),
        }
    }
}

/// The offset of each relocation in `section`, and the symbol or section that it names. The
/// name is empty for those that only pair Alpha instructions or give hints.
pub fn relocations<'a>(
    file: &object::File<'a>,
    section: &object::Section<'a, '_>,
) -> Vec<(u32, &'a str)> {
    let name = |relocation: &object::Relocation| match (relocation.target(), relocation.flags()) {
        (
            _,
            RelocationFlags::Elf {
                r_type: elf::R_ALPHA_GPDISP | elf::R_ALPHA_LITUSE | elf::R_ALPHA_HINT,
            },
        ) if file.architecture() == object::Architecture::Alpha => Some(""),
        (RelocationTarget::Symbol(index), _) => {
            let symbol = file.symbol_by_index(index).ok()?;
            let section = || file.section_by_index(symbol.section_index()?).ok()?.name().ok();
            symbol.name().ok().filter(|name| !name.is_empty()).or_else(section)
        }
        _ => None,
    };
    section
        .relocations()
        .map(|(offset, relocation)| (offset as u32, name(&relocation).unwrap_or("?")))
        .collect()
}

enum Fragment {
    Inst(Inst),
    Pad(Pad),
    /// A table entry, and its target.
    Entry(i64),
    Data,
}

fn split(arch: Arch, bytes: &[u8], function: &FunctionReport) -> Vec<(Range<u32>, Fragment)> {
    let mut decoder = Decoder::new(arch, bytes);
    let mut pads = function.pads.iter().peekable();
    let mut spans = function.data.iter().peekable();
    let mut fragments = Vec::new();
    let mut at = 0;
    let end = bytes.len() as u32;
    while at < end {
        while spans.next_if(|span| span.range.end <= at).is_some() {}
        let (len, fragment) = if let Some(&pad) = pads.next_if(|pad| pad.offset <= at) {
            (pad.len, Fragment::Pad(pad))
        } else if let Some(span) = spans.peek().filter(|span| span.range.start <= at) {
            let entry = if span.kind == DataKind::Table { word_at(bytes, at) } else { None };
            match entry {
                Some(entry) => {
                    (4, Fragment::Entry(i64::from(span.range.start) + i64::from(entry as i32)))
                }
                None => ((span.range.end - at).min(8), Fragment::Data),
            }
        } else {
            decoder.decode(at).map_or((1, Fragment::Data), |inst| (inst.len, Fragment::Inst(inst)))
        };
        fragments.push((at..(at + len).min(end), fragment));
        at += len;
    }
    fragments
}

fn data_text(bytes: &[u8]) -> String {
    format!(
        ".byte {}",
        bytes.iter().map(|byte| format!("{byte:#04x}")).collect::<Vec<_>>().join(", ")
    )
}

fn x86_formatter() -> iced_x86::IntelFormatter {
    let mut formatter = iced_x86::IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_space_after_operand_separator(true);
    options.set_rip_relative_addresses(true);
    options.set_show_branch_size(false);
    formatter
}

fn disassemble(arch: Arch, bytes: &[u8], x86_formatter: &mut iced_x86::IntelFormatter) -> String {
    let word = word_at(bytes, 0).unwrap_or_default();
    match arch {
        Arch::X86_64 => {
            let mut text = String::new();
            x86_formatter.format(&iced_x86::Decoder::new(64, bytes, 0).decode(), &mut text);
            text
        }
        Arch::Aarch64 => {
            let decoded =
                yaxpeax_arm::armv8::a64::InstDecoder::default().decode(&mut U8Reader::new(bytes));
            decoded.map_or_else(|_| format!(".long {word:#x}"), |inst| inst.to_string())
        }
        Arch::Alpha => codealign_alpha::disassemble(word, 0),
    }
}

/// `text`, with `name` in place of its pc-relative operand.
fn with_operand(arch: Arch, text: &str, inst: Inst, name: &str) -> String {
    if let Some((before, after)) =
        text.split_once("[rip").and_then(|(before, rest)| Some((before, rest.split_once(']')?.1)))
    {
        return format!("{before}[{name}]{after}");
    }
    // Elsewhere it is the last operand. Both x86-64 sizes of a branch would read alike.
    let is_short = arch == Arch::X86_64 && inst.len == 2 && inst.flow != Flow::Call;
    let before = text.trim_end_matches(|letter| letter != ' ' && letter != ',');
    format!("{before}{}{name}", if is_short { "short " } else { "" })
}
