//! Finds what in an Alpha object depends on its present layout.
//!
//! There are three answers. A *doubt* makes a function move whole. A *tie* keeps two
//! neighbours and the gap between them together. A *refusal* leaves the object alone.

use super::eh_frame;
use crate::Section;
use crate::section::within;
use anyhow::Result;
use codealign_core::target::{Decoder, Flow, Role, signed_bits, word_at};
use codealign_core::{Arch, Code};
use object::{
    Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, SymbolKind, elf,
};
use std::collections::HashMap;
use std::ops::Range;

const RETURN_ADDRESS: u32 = 26;
const PROCEDURE_VALUE: u32 = 27;
const GP: u32 = 29;
const STACK: u32 = 30;
const ZERO: u32 = 31;

/// Where the target of an indirect jump or call comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Memory, a caller, or a table entry added to gp. In each case a relocation names it.
    Named,
    /// Another address plus a constant that no relocation marks.
    Offset,
    Unknown,
}

/// How a place in the text is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Naming {
    /// By data: a jump table, or a pointer.
    Table,
    /// By a symbol, or a relocated branch.
    Entry,
    /// By code that takes its address, and could add to that.
    Address,
}

/// What stands in the way of moving one section's code. Every list is sorted.
#[derive(Debug, Default)]
pub(crate) struct Hazards {
    pub refusal: Option<String>,
    named: Vec<(u32, Naming)>,
    /// Each `ldah` that starts a gp load, and the distance to its `lda`.
    gp_loads: Vec<(u32, u32)>,
    /// The offsets of relocations, and whether each is of the kind that data has.
    relocations: Vec<(u32, bool)>,
    /// The code that each frame entry covers, and whether it has an exception table.
    frames: Vec<(Range<u32>, bool)>,
}

/// Sections that hold distances within the text that no relocation marks.
const OPAQUE_SECTIONS: [&str; 7] =
    [".debug", ".zdebug", ".mdebug", ".stab", ".gnu.lto_", ".gnu.debuglto_", "__ex_table"];

impl Hazards {
    pub fn find(file: &object::File, sections: &mut [Section]) -> Result<()> {
        let mut all: HashMap<_, _> =
            sections.iter().map(|section| (section.index, Self::default())).collect();
        let mut refusal = None;
        for symbol in file.symbols().filter(|symbol| symbol.kind() != SymbolKind::Section) {
            if let Some(hazards) = symbol.section_index().and_then(|index| all.get_mut(&index)) {
                hazards.named.push((
                    symbol.address() as u32,
                    if symbol.kind() == SymbolKind::Data { Naming::Address } else { Naming::Entry },
                ));
            }
        }
        for section in file.sections() {
            let name = section.name()?;
            if OPAQUE_SECTIONS.iter().any(|prefix| name.starts_with(prefix)) {
                refusal.get_or_insert(format!("its section {name} cannot be updated: `strip --strip-debug` removes debug sections"));
            } else if let Err(reason) = Self::read_relocations(file, &section, &mut all) {
                refusal.get_or_insert(format!("{name}: {reason}"));
            }
        }
        for section in sections {
            let mut hazards = all.remove(&section.index).unwrap_or_default();
            hazards.named.sort_unstable();
            hazards.gp_loads.sort_unstable();
            hazards.relocations.sort_unstable();
            hazards.frames.sort_unstable_by_key(|(range, _)| range.start);
            let is_ragged = !section.bytes.len().is_multiple_of(4)
                || section
                    .pieces
                    .iter()
                    .any(|piece| (piece.extent.range.start | piece.extent.range.end) % 4 != 0);
            hazards.refusal = refusal.clone().or_else(|| {
                is_ragged.then(|| format!("{} is not made of whole instructions", section.name))
            });
            section.hazards = Some(hazards);
        }
        Ok(())
    }

    fn read_relocations(
        file: &object::File,
        section: &object::Section,
        all: &mut HashMap<object::SectionIndex, Self>,
    ) -> Result<()> {
        let is_frames = section.name() == Ok(".eh_frame");
        let frames = if is_frames { eh_frame::read(section.data()?)? } else { Vec::new() };
        let relocations: Vec<_> = section.relocations().collect();
        let relocated: std::collections::HashSet<_> =
            relocations.iter().filter(|_| is_frames).map(|&(at, _)| at as usize).collect();
        for (at, relocation) in relocations {
            let RelocationFlags::Elf { r_type } = relocation.flags() else { continue };
            let naming = naming(r_type)?;
            anyhow::ensure!(at < section.size(), "a relocation lies outside it");
            anyhow::ensure!(
                r_type != elf::R_ALPHA_GPDISP || at % 4 == 0,
                "a gp load is no instruction"
            );
            if let Some(own) = all.get_mut(&section.index()) {
                own.relocations.push((at as u32, matches!(r_type, elf::R_ALPHA_REFLONG..=elf::R_ALPHA_GPREL32 | elf::R_ALPHA_SREL16..=elf::R_ALPHA_SREL64)));
                own.gp_loads.extend(
                    (r_type == elf::R_ALPHA_GPDISP)
                        .then_some((at as u32, relocation.addend() as u32)),
                );
            }
            let (Some(naming), RelocationTarget::Symbol(symbol)) = (naming, relocation.target())
            else {
                continue;
            };
            let symbol = file.symbol_by_index(symbol)?;
            let Some((index, hazards)) =
                symbol.section_index().and_then(|index| Some((index, all.get_mut(&index)?)))
            else {
                continue;
            };
            let target = symbol.address().wrapping_add_signed(relocation.addend());
            anyhow::ensure!(
                target <= file.section_by_index(index)?.size(),
                "a relocation names a place outside the text"
            );
            if let Ok(found) =
                frames.binary_search_by_key(&(at as usize), eh_frame::Frame::start_field)
            {
                let frame = &frames[found];
                let has_table = frame.augmentation.clone().any(|at| relocated.contains(&at));
                hazards.frames.push((
                    target as u32..(target as u32).saturating_add(frame.code_size),
                    has_table,
                ));
            } else {
                // `label - table` has an addend that is no place at all.
                let is_difference =
                    matches!(r_type, elf::R_ALPHA_SREL16..=elf::R_ALPHA_SREL64) && !is_frames;
                anyhow::ensure!(
                    !is_difference,
                    "it holds a distance to code, which cannot be updated"
                );
                hazards.named.push((target as u32, naming));
            }
        }
        Ok(())
    }

    /// Adds to `code`, which is the function at `range`, what the relocations say of it.
    pub fn describe(&self, range: Range<u32>, code: &mut Code) {
        let named = within(&self.named, range.start + 1..range.end, |&(at, _)| at);
        code.labels.extend(named.iter().map(|(at, _)| at - range.start));
        // A gp load starts from its own address: that of the entry, or a return address.
        for (at, _) in within(&self.gp_loads, range.clone(), |&(at, _)| at) {
            code.whole.push(if *at == range.start {
                0..8
            } else {
                (at - range.start).saturating_sub(4)..at - range.start + 4
            });
        }
        if named.is_empty() {
            return;
        }
        // Which table a jump uses does not matter here, only that its cases are reached.
        let mut decoder = Decoder::new(Arch::Alpha, &code.bytes);
        let jumps: Vec<_> = (0..range.len() as u32)
            .step_by(4)
            .filter(|&at| decoder.decode(at).is_some_and(|inst| inst.flow == Flow::IndirectJump))
            .collect();
        for &(at, naming) in named {
            let label = at - range.start;
            let jump = jumps[..jumps.partition_point(|&jump| jump < label)]
                .last()
                .or(jumps.first())
                .filter(|_| naming == Naming::Table);
            code.edges.push((jump.map_or(4, |jump| jump + 4), label));
        }
        code.edges.sort_unstable();
    }

    /// Why the function at `range` of `text` must move whole, if it must.
    pub fn doubt(&self, text: &[u8], range: Range<u32>) -> Option<&'static str> {
        let named = within(&self.named, range.start + 1..range.end, |&(at, _)| at);
        if within(&self.frames, range.clone(), |(frame, _)| frame.start)
            .iter()
            .any(|(_, has_table)| *has_table)
        {
            return Some("it has an exception table");
        }
        if named.iter().any(|&(at, naming)| naming == Naming::Address || at % 4 != 0)
            || within(&self.relocations, range.clone(), |&(at, _)| at)
                .iter()
                .any(|&(_, is_data)| is_data)
        {
            return Some("it holds data, or takes the address of its own code");
        }
        let mut decoder = Decoder::new(Arch::Alpha, text);
        range.clone().step_by(4).find_map(|at| {
            let (inst, word) = (decoder.decode(at)?, word_at(text, at)?);
            let leaves_text = inst.operand.is_some_and(|operand| {
                !(0..text.len() as i64).contains(&(i64::from(at) + operand.distance))
            });
            let source = || self.source_of(text, range.start, at, word >> 16 & 31);
            match inst.flow {
                _ if leaves_text && !self.is_relocated(at) => {
                    Some("it holds data, or branches out of its section")
                }
                // `br` with a register reads the pc, which is harmless only to load gp.
                Flow::Call
                    if word >> 26 == 0x30
                        && !(word & 0x1f_ffff == 0 && self.loads_gp_at(at + 4)) =>
                {
                    Some("it computes with its own address")
                }
                Flow::Call
                    if word >> 26 == 0x34
                        && !self.is_relocated(at)
                        && is_local_call(word, at, &range) =>
                {
                    Some("it computes with its own address")
                }
                Flow::Call if word >> 26 == 0x1a && source() == Source::Offset => {
                    Some("it has a computed call")
                }
                Flow::IndirectJump if source() != Source::Named => Some("it has a computed jump"),
                _ => None,
            }
        })
    }

    /// Where the address in `register` at `jump` seems to come from, going back in a straight line.
    fn source_of(&self, text: &[u8], start: u32, jump: u32, mut register: u32) -> Source {
        let named_if = |is_named| if is_named { Source::Named } else { Source::Unknown };
        for at in (start..jump).step_by(4).rev().take(256) {
            let Some(word) = word_at(text, at) else { break };
            let (opcode, ra, rb, rc, function) =
                (word >> 26, word >> 21 & 31, word >> 16 & 31, word & 31, word >> 5 & 0xff);
            match opcode {
                0x29 if ra == register => return Source::Named,
                0x08 if ra == register && !self.is_relocated(at) && rb != ZERO && rb != STACK => {
                    return Source::Offset;
                }
                0x08..=0x0c | 0x28 | 0x2a | 0x2b if ra == register => {
                    return named_if(opcode == 0x08 && self.is_relocated(at));
                }
                0x11 if rc == register && function == 0x20 && (ra == ZERO || ra == rb) => {
                    register = rb
                }
                0x10..=0x13 | 0x1c if rc == register => {
                    return named_if(opcode == 0x10 && function == 0x20 && (ra == GP || rb == GP));
                }
                // A call's result, such as the address that a resolver returns.
                0x1a | 0x34 if register == 0 && ra != ZERO => return Source::Named,
                _ => {}
            }
        }
        // It came in as an argument.
        named_if(jump - start <= 256 * 4)
    }

    /// Why `gap`, which comes before piece `next`, ties its two sides together, if it does.
    pub fn tie(&self, section: &Section, next: usize, gap: Range<u32>) -> Option<&'static str> {
        let earlier_frame =
            self.frames[..self.frames.partition_point(|(frame, _)| frame.start < gap.end)].last();
        if earlier_frame.is_some_and(|(frame, _)| frame.end > gap.start) {
            return Some("one unwind entry covers more than the function");
        }
        // A mere label at a function's very end goes with that end.
        let is_end_label =
            |&(at, naming): &(u32, Naming)| next > 0 && at == gap.start && naming == Naming::Entry;
        let is_named = !within(&self.named, gap.clone(), |&(at, _)| at).iter().all(is_end_label);
        if is_named || !within(&self.relocations, gap.clone(), |&(at, _)| at).is_empty() {
            return Some("the fill next to it is in use");
        }
        // Only a callee's gp load starts from `$27`. Any other counts from a return address.
        let base = word_at(section.bytes, gap.end).map(|word| word >> 16 & 31);
        if next > 0 && self.loads_gp_at(gap.end) && base != Some(PROCEDURE_VALUE) {
            return Some("a call in it returns into the next symbol");
        }
        let previous = section.pieces[..next].last().filter(|_| next < section.pieces.len())?;
        let falls = previous.is_function
            && self.falls_off(section.bytes, previous.extent.range.start as u32..gap.start);
        let is_unknown = !previous.is_function || !section.pieces[next].is_function;
        falls
            .then_some("it falls through into the next symbol")
            .or(is_unknown.then_some("no function covers the bytes next to it"))
    }

    /// Whether control can run off the end of `range`, other than back from a call.
    fn falls_off(&self, text: &[u8], range: Range<u32>) -> bool {
        let mut decoder = Decoder::new(Arch::Alpha, text);
        let gp_loads = within(&self.gp_loads, range.clone(), |&(at, _)| at).last();
        let loads_gp = |at| {
            gp_loads
                .is_some_and(|&(high, distance)| at == high || at == high.wrapping_add(distance))
        };
        let last = range
            .step_by(4)
            .rev()
            .filter(|&at| !loads_gp(at))
            .filter_map(|at| decoder.decode(at))
            .find(|inst| inst.role != Role::Nop);
        last.is_none_or(|inst| matches!(inst.flow, Flow::Next | Flow::Branch))
    }

    fn is_relocated(&self, offset: u32) -> bool {
        self.relocations.binary_search_by_key(&offset, |&(at, _)| at).is_ok()
    }

    fn loads_gp_at(&self, offset: u32) -> bool {
        self.gp_loads.binary_search_by_key(&offset, |&(at, _)| at).is_ok()
    }
}

/// Whether the `bsr` at `at` stays within `function` and is no plain recursion. Then it may be
/// there only for the address that it leaves in a register.
fn is_local_call(word: u32, at: u32, function: &Range<u32>) -> bool {
    let target = at.wrapping_add_signed(4 + 4 * signed_bits(word, 0, 21) as i32);
    let is_recursion = word >> 21 & 31 == RETURN_ADDRESS
        && target <= at
        && [function.start, function.start + 8].contains(&target);
    function.contains(&target) && !is_recursion
}

/// How a relocation of this type names its symbol plus addend; `None` if it names no place.
fn naming(r_type: u32) -> Result<Option<Naming>> {
    /// A branch that skips its callee's gp load.
    const R_ALPHA_BRSGP: u32 = 28;
    Ok(match r_type {
        elf::R_ALPHA_NONE | elf::R_ALPHA_LITUSE | elf::R_ALPHA_GPDISP => None,
        elf::R_ALPHA_REFLONG..=elf::R_ALPHA_GPREL32 | elf::R_ALPHA_SREL16..=elf::R_ALPHA_SREL64 => {
            Some(Naming::Table)
        }
        elf::R_ALPHA_BRADDR | elf::R_ALPHA_HINT | R_ALPHA_BRSGP => Some(Naming::Entry),
        elf::R_ALPHA_LITERAL
        | elf::R_ALPHA_GPRELHIGH..=elf::R_ALPHA_GPREL16
        | elf::R_ALPHA_TLSGD..=elf::R_ALPHA_TPREL16 => Some(Naming::Address),
        _ => anyhow::bail!("its relocation type {r_type} is unknown"),
    })
}
