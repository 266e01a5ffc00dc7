//! Reads a finished object back, and judges it against its source.
//!
//! The only claim taken from the rewriter is where each word of the text went. From the two files
//! this proves that the words keep their order, that those dropped or added cannot matter, and
//! that every branch, relocation, symbol and unwind rule names the image of its old place.

use anyhow::{Context, Result, ensure};
use codealign_audit::for_realign::Hold;
use codealign_core::Boundary;
use codealign_core::arch::{Flow, Role, alpha, word_at};
use gimli::{
    BaseAddresses, CallFrameInstruction, CieOrFde, EhFrame, EndianSlice, LittleEndian,
    UnwindSection,
};
use object::{
    File, Object, ObjectSection, ObjectSymbol, Relocation, RelocationFlags, RelocationTarget,
    Section, SectionIndex, SectionKind, SymbolKind, elf,
};
use std::collections::{HashMap, HashSet};

/// What is claimed of one section of code, and what its source requires.
#[derive(Clone)]
pub(super) struct Claim<'a> {
    /// The new offset of each word, unless it was dropped.
    pub images: Vec<Option<u32>>,
    pub holds: &'a [Hold],
    /// Source offsets that must stay on a boundary.
    pub alignments: Vec<(u32, Boundary)>,
}

pub(super) type Claims<'a> = HashMap<SectionIndex, Claim<'a>>;

/// Where a boundary between two words of the source went.
#[derive(Clone, Copy)]
struct Bound {
    /// The new end of the last word that was kept before it.
    end: u32,
    /// The new start of the first word that was kept after it.
    start: u32,
}

/// Where the words of a section went.
struct Places {
    bounds: Vec<Bound>,
    is_kept: Vec<bool>,
}

impl Places {
    fn new(images: &[Option<u32>], new_size: u32) -> Self {
        let mut bounds = vec![Bound { end: 0, start: new_size }; images.len() + 1];
        for (word, image) in images.iter().enumerate() {
            bounds[word + 1].end = image.map_or(bounds[word].end, |image| image + 4);
        }
        for (word, image) in images.iter().enumerate().rev() {
            bounds[word].start = image.unwrap_or(bounds[word + 1].start);
        }
        Self { bounds, is_kept: images.iter().map(Option::is_some).collect() }
    }

    /// Whether `new` lies between the same two instructions as `old`.
    fn is_between(&self, old: u64, new: u64) -> bool {
        let within = old % 4;
        self.bounds.get(old as usize / 4).is_some_and(|&Bound { end, start }| match within {
            0 => (end.into()..=start.into()).contains(&new),
            _ => new == u64::from(start) + within,
        })
    }

    /// Whether `new` names what `old` named.
    fn is_image(&self, old: u64, new: u64) -> bool {
        match self.is_kept.get(old as usize / 4) {
            Some(true) => new == u64::from(self.bounds[old as usize / 4].start) + old % 4,
            _ => self.is_between(old, new),
        }
    }
}

struct Judge<'a> {
    old: File<'a>,
    new: File<'a>,
    places: HashMap<SectionIndex, Places>,
}

pub(super) fn prove(old: &[u8], new: &[u8], claims: &Claims) -> Result<()> {
    let old = File::parse(old)?;
    let new = File::parse(new)?;
    let places = |(&index, claim): (&SectionIndex, &Claim)| {
        Ok((index, Places::new(&claim.images, new.section_by_index(index)?.size() as u32)))
    };
    let places = claims.iter().map(places).collect::<Result<_>>()?;
    let judge = Judge { old, new, places };
    ensure!(judge.old.sections().count() == judge.new.sections().count(), "a section came or went");
    for (old, new) in judge.old.sections().zip(judge.new.sections()) {
        let name = String::from_utf8_lossy(old.name_bytes()?);
        judge.section(&old, &new, claims.get(&old.index())).with_context(|| name.into_owned())?;
    }
    judge.symbols()
}

impl Judge<'_> {
    fn section(&self, old: &Section, new: &Section, claim: Option<&Claim>) -> Result<()> {
        ensure!(
            (old.name_bytes()?, old.flags(), old.kind())
                == (new.name_bytes()?, new.flags(), new.kind())
                && (claim.is_some() || old.align() == new.align()),
            "its header changed"
        );
        match claim {
            Some(claim) => {
                let places = &self.places[&old.index()];
                code(old, new, claim, places)?;
                requirements(old, new, claim)?;
                self.relocations(old, new, |old, new| places.is_image(old, new))
            }
            None if old.name() == Ok(".eh_frame") => self.frames(old, new),
            // Symbols and relocations are judged by what they mean.
            None if old.kind() == SectionKind::Metadata => Ok(()),
            None => {
                ensure!(
                    (old.size(), old.data()?) == (new.size(), new.data()?),
                    "its contents changed"
                );
                self.relocations(old, new, |old, new| old == new)
            }
        }
    }

    /// The section that a relocation names a place in, and that place.
    fn place(file: &File, relocation: &Relocation) -> Result<(Option<SectionIndex>, u64)> {
        let RelocationTarget::Symbol(index) = relocation.target() else {
            return Ok((None, relocation.addend() as u64));
        };
        let symbol = file.symbol_by_index(index)?;
        Ok((symbol.section_index(), symbol.address().wrapping_add_signed(relocation.addend())))
    }

    fn relocations(
        &self,
        old: &Section,
        new: &Section,
        is_image: impl Fn(u64, u64) -> bool,
    ) -> Result<()> {
        ensure!(
            old.relocations().count() == new.relocations().count(),
            "a relocation came or went"
        );
        for ((at, before), (new_at, after)) in old.relocations().zip(new.relocations()) {
            let (section, place) = Self::place(&self.old, &before)?;
            let (_, new_place) = Self::place(&self.new, &after)?;
            let names_the_same = match (before.flags(), section.and_then(|it| self.places.get(&it)))
            {
                (RelocationFlags::Elf { r_type: elf::R_ALPHA_GPDISP }, _) => {
                    // It counts from the return address of a call just before it.
                    let previous = word_at(old.data()?, (at as u32).wrapping_sub(4));
                    let follows_call =
                        previous.is_some_and(|word| alpha::decode(word).flow == Flow::Call);
                    is_image(
                        at.wrapping_add_signed(before.addend()),
                        new_at.wrapping_add_signed(after.addend()),
                    ) && (!follows_call || is_image(at - 4, new_at.wrapping_sub(4)))
                }
                (RelocationFlags::Elf { r_type: elf::R_ALPHA_NONE | elf::R_ALPHA_LITUSE }, _)
                | (_, None) => before.addend() == after.addend(),
                (_, Some(places)) => places.is_image(place, new_place),
            };
            ensure!(
                (before.flags(), before.target()) == (after.flags(), after.target())
                    && is_image(at, new_at)
                    && names_the_same,
                "the relocation at {at:#x} changed its meaning"
            );
        }
        Ok(())
    }

    fn symbols(&self) -> Result<()> {
        ensure!(self.old.symbols().count() == self.new.symbols().count(), "a symbol came or went");
        for (old, new) in self.old.symbols().zip(self.new.symbols()) {
            let end = |symbol: &object::Symbol| symbol.address().wrapping_add(symbol.size());
            let places = old.section_index().and_then(|index| self.places.get(&index));
            let is_in_place = match if old.kind() == SymbolKind::Section { None } else { places } {
                Some(places) if old.size() == 0 => {
                    places.is_image(old.address(), new.address()) && new.size() == 0
                }
                Some(places) => {
                    places.is_image(old.address(), new.address())
                        && places.is_between(end(&old), end(&new))
                }
                None => (old.address(), old.size()) == (new.address(), new.size()),
            };
            ensure!(
                is_in_place
                    && (old.name_bytes()?, old.flags(), old.section())
                        == (new.name_bytes()?, new.flags(), new.section()),
                "the symbol {} changed its meaning",
                String::from_utf8_lossy(old.name_bytes()?)
            );
        }
        Ok(())
    }

    fn frames(&self, old: &Section, new: &Section) -> Result<()> {
        let before = entries(&self.old, old)?;
        let after = entries(&self.new, new)?;
        ensure!(before.len() == after.len(), "an entry came or went");
        for (old, new) in before.iter().zip(&after) {
            let places = old.section.and_then(|index| self.places.get(&index));
            let is_same_rule = |((old_at, old), (new_at, new)): (&Rule, &Rule)| {
                old == new && places.map_or(old_at == new_at, |it| it.is_between(*old_at, *new_at))
            };
            ensure!(
                old.rules.len() == new.rules.len()
                    && old.rules.iter().zip(&new.rules).all(is_same_rule),
                "the entry at {:#x} changed its meaning",
                old.offset
            );
        }
        let within_entry = |entries: &[Entry], at: u64| {
            let index = entries.partition_point(|entry| entry.offset <= at).checked_sub(1)?;
            Some((index, at - entries[index].offset))
        };
        self.relocations(old, new, |old, new| {
            within_entry(&before, old) == within_entry(&after, new)
        })
    }
}

/// The words of a section keep their order and meaning, and the rest cannot matter.
fn code(old: &Section, new: &Section, claim: &Claim, places: &Places) -> Result<()> {
    let relocated: HashSet<_> = old.relocations().map(|(at, _)| at as u32).collect();
    let old = old.data()?;
    let new = new.data()?;
    ensure!(old.len() == claim.images.len() * 4 && new.len() % 4 == 0, "its size is ragged");
    let is_nop = |word| alpha::decode(word).role == Role::Nop;
    let only_nops =
        |from: u32, to: u32| (from..to).step_by(4).all(|at| word_at(new, at).is_some_and(is_nop));
    let mut end = 0;
    let mut flow = Flow::Return;
    for (at, image) in (0..).step_by(4).zip(&claim.images) {
        let word = word_at(old, at).context("it is cut short")?;
        let Some(image) = *image else {
            ensure!(is_nop(word) && !relocated.contains(&at), "the word at {at:#x} was dropped");
            continue;
        };
        ensure!(image >= end && image % 4 == 0, "the word at {at:#x} is out of order");
        ensure!(
            !flow.may_resume() || only_nops(end, image),
            "control can run into the fill before {at:#x}"
        );
        let inst = alpha::decode(word);
        let new_word = word_at(new, image).context("it is cut short")?;
        let operand = if relocated.contains(&at) { None } else { inst.operand };
        let target = operand.map(|it| i64::from(at) + it.distance);
        let is_same = match target.filter(|target| (0..old.len() as i64).contains(target)) {
            None => word == new_word,
            Some(target) => alpha::decode(new_word).operand.is_some_and(|operand| {
                let new_target = i64::from(image) + operand.distance;
                word >> 21 == new_word >> 21
                    && places.is_image(target as u64, new_target as u64)
                    && only_nops(new_target as u32, places.bounds[target as usize / 4].start)
            }),
        };
        ensure!(is_same, "the word at {at:#x} changed its meaning");
        // A NOP passes on whatever came before it, unless something names it.
        end = image + 4;
        flow = if is_nop(word) && !flow.falls_through() {
            Flow::Call
        } else if is_nop(word) {
            flow
        } else {
            inst.flow
        };
    }
    ensure!(
        !flow.may_resume() || only_nops(end, new.len() as u32),
        "control can run into the fill at its end"
    );
    Ok(())
}

/// Held ranges moved whole, and what was aligned on purpose still is.
fn requirements(old: &Section, new: &Section, claim: &Claim) -> Result<()> {
    let moved = |word: usize| Some(claim.images[word]?.wrapping_sub(4 * word as u32));
    let mut run_starts = vec![0; claim.images.len()];
    for word in 1..run_starts.len() {
        run_starts[word] = if moved(word) == moved(word - 1) { run_starts[word - 1] } else { word };
    }
    let modulus = Boundary::covering(old.align().try_into().unwrap_or(u32::MAX));
    for Hold { range, .. } in claim.holds {
        let first = range.start as usize / 4;
        let last = (range.end as usize - 1) / 4;
        let is_whole =
            run_starts[last] <= first && moved(last).is_some_and(|it| modulus.holds(it.into()));
        ensure!(
            is_whole && new.align() >= old.align(),
            "the code at {:#x} did not move whole",
            range.start
        );
    }
    for &(at, boundary) in &claim.alignments {
        let holds = claim.images[at as usize / 4].is_some_and(|image| boundary.holds(image.into()));
        ensure!(
            holds && new.align() >= boundary.bytes().into(),
            "the function at {at:#x} lost its alignment"
        );
    }
    Ok(())
}

/// An entry of `.eh_frame`.
struct Entry {
    offset: u64,
    /// The section of the code that it describes.
    section: Option<SectionIndex>,
    /// Its header, each rule and its end, each with the place from which it holds.
    rules: Vec<Rule>,
}

fn entries(file: &File, section: &Section) -> Result<Vec<Entry>> {
    let bytes = section.data()?;
    let bases = BaseAddresses::default().set_eh_frame(0);
    let frames = EhFrame::<EndianSlice<LittleEndian>>::new(bytes, LittleEndian);
    let relocations: HashMap<_, _> = section.relocations().collect();
    let raw = |offset: usize, len: usize| {
        bytes.get(offset..offset + 4 + len).unwrap_or_default().to_vec()
    };
    let mut reader = frames.entries(&bases);
    let mut entries = Vec::new();
    while let Some(entry) = reader.next()? {
        let frame = match entry {
            CieOrFde::Fde(partial) => partial.parse(EhFrame::cie_from_offset)?,
            CieOrFde::Cie(common) => {
                let rules = vec![(0, raw(common.offset(), common.entry_len()))];
                entries.push(Entry { offset: common.offset() as u64, section: None, rules });
                continue;
            }
        };
        let offset = frame.offset() as u64;
        let start = relocations.get(&(offset + 8)).map(|it| Judge::place(file, it)).transpose()?;
        let (section, start) = start.unwrap_or_default();
        let start_field = bytes[frame.offset() + 8..][..4].to_vec();
        let mut rules =
            vec![(start, raw(frame.cie().offset(), frame.cie().entry_len())), (start, start_field)];
        let mut at = start;
        let mut instructions = frame.instructions(&frames, &bases);
        while let Some(instruction) = instructions.next()? {
            use CallFrameInstruction::{
                AdvanceLoc, DefCfaExpression, Expression, Nop, ValExpression,
            };
            let rule = match instruction {
                Nop => continue,
                AdvanceLoc { delta } => {
                    at += u64::from(delta) * frame.cie().code_alignment_factor();
                    continue;
                }
                // An expression is known by its offset in the section, which may change.
                DefCfaExpression { expression } => {
                    format!("{:?}", expression.get(&frames)?.0.slice())
                }
                Expression { register, expression } | ValExpression { register, expression } => {
                    format!(
                        "{:?} {register:?} {:?}",
                        std::mem::discriminant(&instruction),
                        expression.get(&frames)?.0.slice()
                    )
                }
                other => format!("{other:?}"),
            };
            rules.push((at, rule.into_bytes()));
        }
        rules.push((start + frame.len(), Vec::new()));
        entries.push(Entry { offset, section, rules });
    }
    Ok(entries)
}

/// An unwind instruction, after the offset from which it holds.
type Rule = (u64, Vec<u8>);
