//! The ranges of an object's text that must move whole, and why.

use super::addresses::{Arithmetic, Body, PROCEDURE_VALUE, Source};
use super::names::{Names, Naming};
use super::{Hold, Text};
use crate::extents::within;
use codealign_core::arch::alpha::{self, Operation, ZERO_REGISTER};
use codealign_core::arch::{Flow, Role, word_at};
use object::elf;
use std::ops::Range;

const COMPUTES: &str = "it computes with an address in the text";

/// The holds in each of `texts`. Of those on one function, the first gives the best reason.
pub(super) fn find(texts: &[Text], names: &[Names]) -> Vec<Vec<Hold>> {
    let mut search = Search { adrift: vec![false; texts.len()], has_computed_target: false };
    let mut all: Vec<_> =
        (0..texts.len()).map(|own| search.text(own, &texts[own], &names[own])).collect();
    for (own, holds) in all.iter_mut().enumerate() {
        // An address that went through memory may be the base of any computed target.
        let is_base =
            names[own].places.iter().any(|(_, it)| matches!(it, Naming::Pointer | Naming::Address));
        if search.adrift[own] || (search.has_computed_target && is_base) {
            let reason = "code in its object adds to an address in its section";
            holds.push(Hold { range: 0..texts[own].bytes.len() as u32, reason });
        }
    }
    all
}

struct Search {
    /// The texts in which an address has something unknown added to it.
    adrift: Vec<bool>,
    /// Whether something jumps to a sum that may leave its own function.
    has_computed_target: bool,
}

impl Search {
    fn text(&mut self, own: usize, text: &Text, names: &Names) -> Vec<Hold> {
        let size = text.bytes.len() as u32;
        let mut holds = Vec::new();
        // The bounds are of places, so a hold takes in the byte on each side.
        let around = |from: u32, to: u32| from.saturating_sub(1)..to.saturating_add(1).min(size);
        let mut hold = |range, reason| holds.push(Hold { range, reason });
        let mut targets = Vec::new();
        for stretch in text.stretches {
            let body = Body { bytes: text.bytes, range: stretch.range(), names };
            if !stretch.is_function {
                hold(stretch.range(), "no function covers it");
                continue;
            }
            let is_exact = body.arithmetic().any(|it| matches!(it, Arithmetic::Between(..)));
            if let Some(reason) = self.doubt(&body, (!is_exact).then_some(own), &mut targets) {
                hold(stretch.range(), reason);
            }
            let mut is_unbounded = false;
            for arithmetic in body.arithmetic() {
                match arithmetic {
                    Arithmetic::Between(from, to) if (0..=size.into()).contains(&to) => {
                        hold(around(from.min(to) as u32, from.max(to) as u32), COMPUTES)
                    }
                    _ => is_unbounded = true,
                }
            }
            if is_unbounded {
                hold(stretch.range(), COMPUTES);
                let taken =
                    names.fields_within(stretch.range()).iter().filter_map(|it| it.names_text);
                taken.chain([own]).for_each(|text| self.adrift[text] = true);
            }
        }
        // The linker marks the ends of such a section with symbols, and a program may stride between them.
        if text.name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
            hold(0..size, "its section may be walked from its __start_ symbol");
        }
        targets.sort_unstable();
        for next in 0..=text.stretches.len() {
            let start =
                next.checked_sub(1).map_or(0, |previous| text.stretches[previous].range().end);
            let gap = start..text.stretches.get(next).map_or(size, |stretch| stretch.range().start);
            if let Some(reason) = tie(text, names, &targets, next, gap.clone()) {
                hold(around(gap.start, gap.end), reason);
            }
        }
        for range in &names.offsets {
            hold(
                range.start..(range.end + 1).min(size),
                "a relocation counts from a symbol into it",
            );
        }
        // The assembler may have subtracted any label from any other, or from its function.
        let mut labels = names.places.iter().filter(|(_, naming)| *naming == Naming::Label);
        if let Some(&(first, _)) = labels.next() {
            let last = labels.next_back().map_or(first, |&(last, _)| last);
            hold(around(first, last), "it has a label that is no function");
        }
        holds.retain(|hold| !hold.range.is_empty());
        holds
    }

    /// Why a function must move whole, if it must. Adds the targets of its branches to `targets`.
    ///
    /// `base` is its text, unless the sums that it jumps to are known exactly.
    fn doubt(
        &mut self,
        body: &Body,
        base: Option<usize>,
        targets: &mut Vec<u32>,
    ) -> Option<&'static str> {
        let Body { names, range, bytes } = body;
        let interior = names.within(range.start + 1..range.end);
        let has = |wanted: &[Naming]| interior.iter().any(|(_, naming)| wanted.contains(naming));
        let takes_own_labels = has(&[Naming::Pointer, Naming::Address]);
        let mut doubt = None;
        let mut dispatches = false;
        for (at, word) in body.words() {
            let inst = alpha::decode(word);
            let operand = if names.is_relocated(at) { None } else { inst.operand };
            let target = operand.map(|it| i64::from(at) + it.distance);
            let place = target
                .and_then(|it| u32::try_from(it).ok())
                .filter(|&it| it as usize <= bytes.len());
            targets.extend(place);
            let found = match Operation::of(word) {
                _ if target.is_some() && place.is_none_or(|it| it as usize == bytes.len()) => {
                    Some("it holds data, or branches out of its section")
                }
                Operation::Branch { link } if link != ZERO_REGISTER => place
                    .filter(|&place| is_for_its_link(body, at, place))
                    .map(|_| "it computes with its own address"),
                Operation::Jump { through, .. } => match body.source_of(at, through) {
                    _ if names.has_field(at, elf::R_ALPHA_LITUSE) => None,
                    Source::Table if inst.flow == Flow::IndirectJump => {
                        dispatches = true;
                        None
                    }
                    Source::Computed => {
                        // C's computed `goto` stays among the labels of its own function.
                        if !(takes_own_labels && inst.flow == Flow::IndirectJump) {
                            self.has_computed_target = true;
                            // Its own address may have gone through memory, and a return may skip into any caller.
                            base.into_iter().for_each(|text| self.adrift[text] = true);
                            self.adrift
                                .iter_mut()
                                .for_each(|it| *it |= base.is_some() && inst.flow == Flow::Return);
                        }
                        Some("it has a computed jump")
                    }
                    _ => (inst.flow == Flow::IndirectJump).then_some("it has a computed jump"),
                },
                Operation::Offset { base, .. } if names.has_field(at, elf::R_ALPHA_GPDISP) => {
                    let is_usual = (at == range.start && base == PROCEDURE_VALUE)
                        || follows_call(body, at, base);
                    (!is_usual).then_some("it loads gp from an address that is not seen")
                }
                _ => None,
            };
            doubt = doubt.or(found);
        }
        let frames = within(&names.frames, range.clone(), |(frame, _)| frame.start);
        let holds_data = names.fields_within(range.clone()).iter().any(|field| field.is_data());
        [
            (frames.iter().any(|(_, has_table)| *has_table), "it has an exception table"),
            (holds_data || interior.iter().any(|(at, _)| at % 4 != 0), "it holds data"),
            (takes_own_labels, "the address of one of its labels is taken"),
            (has(&[Naming::Function, Naming::Label]), "it has a symbol inside it"),
            (has(&[Naming::Table]) && !dispatches, "a table names it that it is not seen to use"),
        ]
        .into_iter()
        .find_map(|(applies, reason)| applies.then_some(reason))
        .or(doubt)
    }
}

/// Whether the call at `at` may be there only for the address that it leaves in a register.
/// Plain recursion is not, and nor is a call that a gp load follows.
fn is_for_its_link(Body { range, names, .. }: &Body, at: u32, target: u32) -> bool {
    let is_recursion = target <= at && [range.start, range.start + 8].contains(&target);
    let loads_gp = target == at + 4 && names.has_field(target, elf::R_ALPHA_GPDISP);
    range.contains(&target) && !is_recursion && !loads_gp
}

fn follows_call(body: &Body, at: u32, register: u32) -> bool {
    matches!(body.operation_before(at), Some(Operation::Branch { link } | Operation::Jump { link, .. }) if link == register)
}

/// Why `gap`, which comes before stretch `next`, ties its two sides together, if it does.
fn tie(
    text: &Text,
    names: &Names,
    targets: &[u32],
    next: usize,
    gap: Range<u32>,
) -> Option<&'static str> {
    if gap.is_empty() && (next == 0 || next == text.stretches.len()) {
        return None;
    }
    let earlier_frame =
        names.frames[..names.frames.partition_point(|(frame, _)| frame.start < gap.end)].last();
    if earlier_frame.is_some_and(|(frame, _)| frame.end > gap.start) {
        return Some("one unwind entry covers more than the function");
    }
    if !names.within(gap.clone()).is_empty()
        || !names.fields_within(gap.clone()).is_empty()
        || !within(targets, gap.clone(), |&at| at).is_empty()
    {
        return Some("the fill next to it is in use");
    }
    // Only NOPs are sure to be fill. A zero or a trap may be a word of data, or be run on to.
    if gap
        .clone()
        .step_by(4)
        .any(|at| word_at(text.bytes, at).is_some_and(|it| alpha::decode(it).role != Role::Nop))
    {
        return Some("there is data next to it");
    }
    // Only a callee's gp load starts from `$27`. Any other counts from a return address.
    let first = word_at(text.bytes, gap.end).map(Operation::of);
    let is_entry = matches!(first, Some(Operation::Offset { base: PROCEDURE_VALUE, .. }));
    if next > 0 && names.has_field(gap.end, elf::R_ALPHA_GPDISP) && !is_entry {
        return Some("a call in it returns into the next symbol");
    }
    let previous = text.stretches[..next].last()?;
    let following = text.stretches.get(next)?;
    if !previous.is_function || !following.is_function {
        return Some("no function covers the bytes next to it");
    }
    let body = Body { bytes: text.bytes, range: previous.range(), names };
    falls_off(&body).then_some("it falls through into the next symbol")
}

/// Whether control can run off a function's end, other than back from a call or a trap.
fn falls_off(body: &Body) -> bool {
    let gp_load = within(&body.names.gp_loads, body.range.clone(), |&(at, _)| at).last();
    let loads_gp =
        |at| gp_load.is_some_and(|&(high, low)| at == high || at == high.wrapping_add(low));
    let others = body.words().rev().filter(|&(at, _)| !loads_gp(at));
    let last = others.map(|(_, word)| alpha::decode(word)).find(|inst| inst.role != Role::Nop);
    last.is_none_or(|inst| matches!(inst.flow, Flow::Next | Flow::Branch))
}
