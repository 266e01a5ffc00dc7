//! The instructions that name a place outside their function: calls, tail calls, the taking of a function's
//! address, and loads of constants that have a section of their own. Wasmtime has resolved them all, and keeps no record of them.

use crate::Cwasm;
use crate::file::CONSTANTS;
use codealign_core::arch::{Decoder, Field, Flow, signed_bits, word_at};
use codealign_core::front_end::Exit;
use codealign_core::{Arch, Cfg};
use std::ops::RangeInclusive;

const PAGE_BITS: u32 = 12;

/// What an instruction names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    /// The entry of the function with this index.
    Function(usize),
    /// This offset in the section of constants, which follows the text.
    Constant(u32),
}

/// How it names that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operand {
    Distance(Field),
    /// aarch64's `adrp`. The constants start on a page, so the offset within one stays as it is.
    Page,
    /// `adrp`, and then an `add` of the offset within the page. The link is both instructions.
    PageAndOffset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    /// The instruction's offset in its function, and its size.
    pub at: u32,
    pub len: u32,
    operand: Operand,
    pub target: Target,
}

fn is_adrp(word: u32) -> bool {
    word & 0x9f00_0000 == 0x9000_0000
}

/// Where the `add` that follows an `adrp` has the offset within the page.
const OFFSET_SHIFT: u32 = 10;
const OFFSET_MASK: u32 = (1 << PAGE_BITS) - 1;

/// The offset that `next` adds to the result of `adrp`, if that is what it does.
fn offset_added(adrp: u32, next: u32) -> Option<u32> {
    const ADD_IMMEDIATE: u32 = 0x9100_0000;
    let register = adrp & 31;
    let is_add = next & !(OFFSET_MASK << OFFSET_SHIFT) == ADD_IMMEDIATE | register << 5 | register;
    is_add.then_some(next >> OFFSET_SHIFT & OFFSET_MASK)
}

fn set_offset_added(add: &mut [u8], place: u32) {
    let others = word_at(add, 0).expect("it was read") & !(OFFSET_MASK << OFFSET_SHIFT);
    add.copy_from_slice(&(others | (place & OFFSET_MASK) << OFFSET_SHIFT).to_le_bytes());
}

impl Link {
    /// The link at `at` in a function of `file`, if the instruction there is one.
    pub fn read(file: &Cwasm, function: usize, at: u32) -> Option<Self> {
        let code = file.code_of(function);
        let start = i64::from(file.functions()[function].range.start + at);
        if file.arch() == Arch::Aarch64
            && let Some(word) = word_at(code, at).filter(|&word| is_adrp(word))
        {
            let pages = signed_bits(word, 5, 19) << 2 | i64::from(word >> 29 & 3);
            let page = ((start >> PAGE_BITS) + pages) << PAGE_BITS;
            if let Some(target) = constant_at(file, page) {
                return Some(Self { at, len: 4, operand: Operand::Page, target });
            }
            let offset = offset_added(word, word_at(code, at + 4)?)?;
            let target = Target::Function(file.function_at(page + i64::from(offset))?);
            return Some(Self { at, len: 8, operand: Operand::PageAndOffset, target });
        }
        let inst = Decoder::new(file.arch(), code).decode(at)?;
        let operand = inst.operand?;
        let exit = Exit {
            at,
            len: inst.len,
            flow: inst.flow,
            field: operand.field,
            distance: operand.distance,
        };
        Self::of_exit(file, function, &exit)
    }

    fn of_exit(file: &Cwasm, function: usize, exit: &Exit) -> Option<Self> {
        let place = i64::from(file.functions()[function].range.start + exit.at) + exit.distance;
        let target = match (exit.flow, exit.field) {
            (Flow::Call | Flow::Jump, Field::Rel32(_) | Field::Imm26) => {
                Target::Function(file.function_at(place)?)
            }
            (Flow::Next, Field::Rel32(_)) => match file.function_at(place) {
                Some(function) => Target::Function(function),
                None => constant_at(file, place)?,
            },
            _ => return None,
        };
        Some(Self { at: exit.at, len: exit.len, operand: Operand::Distance(exit.field), target })
    }

    /// Sets the operand of `inst` to zero.
    pub fn clear(&self, inst: &mut [u8]) {
        match self.operand {
            Operand::Distance(field) => field.clear(inst),
            Operand::Page => Field::Adr21.clear(inst),
            Operand::PageAndOffset => {
                Field::Adr21.clear(&mut inst[..4]);
                set_offset_added(&mut inst[4..], 0);
            }
        }
    }

    pub fn moved_to(self, at: u32) -> Self {
        Self { at, ..self }
    }

    /// Makes `inst`, which lies at `start` in the text, name `place`. Fails if that is out of its reach.
    pub fn patch(&self, inst: &mut [u8], start: u32, place: u32) -> Option<()> {
        let pages = i64::from(place >> PAGE_BITS) - i64::from(start >> PAGE_BITS);
        match self.operand {
            Operand::Distance(field) => field.patch(inst, i64::from(place) - i64::from(start)),
            Operand::Page => Field::Adr21.patch(inst, pages),
            Operand::PageAndOffset => {
                set_offset_added(&mut inst[4..], place);
                Field::Adr21.patch(&mut inst[..4], pages)
            }
        }
    }
}

fn constant_at(file: &Cwasm, place: i64) -> Option<Target> {
    let offset = u32::try_from(place - file.text.len() as i64).ok()?;
    ((offset as usize) < file.sections.get(CONSTANTS)?.len()).then_some(Target::Constant(offset))
}

/// The links of the function that has just been lifted to `cfg` with these `exits`. Fails with the offset of one
/// that names neither a function nor a constant.
pub(crate) fn of_lifted(
    file: &Cwasm,
    function: usize,
    cfg: &Cfg,
    exits: &[Exit],
) -> Result<Vec<Link>, u32> {
    let mut links = Vec::with_capacity(exits.len());
    for exit in exits {
        links.push(Link::of_exit(file, function, exit).ok_or(exit.at)?);
    }
    if file.arch() == Arch::Aarch64 {
        let code = cfg.blocks().iter().filter(|block| block.is_code());
        let words = code.flat_map(|block| (block.start.0..block.end.0).step_by(4));
        for at in words.filter(|&at| word_at(&cfg.source.bytes, at).is_some_and(is_adrp)) {
            links.push(Link::read(file, function, at).ok_or(at)?);
        }
    }
    Ok(links)
}

/// The functions from the first to the last that must move as one with `function`, if we cannot tell its
/// instructions from its data. Every offset in it is tried as the start of an instruction of any kind.
pub(crate) fn possible_reach(file: &Cwasm, function: usize) -> RangeInclusive<usize> {
    let functions = file.functions();
    let code = file.code_of(function);
    // A page is no distance, and the constants move with the end of the text.
    let names_a_page = file.arch() == Arch::Aarch64
        && code.as_chunks().0.iter().any(|&word| is_adrp(u32::from_le_bytes(word)));
    if names_a_page || file.sections.get(CONSTANTS).is_some() {
        return 0..=functions.len() - 1;
    }
    let mut decoder = Decoder::new(file.arch(), code);
    let mut reach = function..=function;
    for at in (0..code.len() as u32).step_by(file.arch().instruction_boundary().bytes() as usize) {
        let Some(operand) = decoder.decode(at).and_then(|inst| inst.operand) else { continue };
        let place = i64::from(functions[function].range.start + at) + operand.distance;
        if (0..file.text.len() as i64).contains(&place) {
            let holder = functions.partition_point(|it| i64::from(it.range.end) <= place);
            let holder = holder.min(functions.len() - 1);
            reach = holder.min(*reach.start())..=holder.max(*reach.end());
        }
    }
    reach
}
