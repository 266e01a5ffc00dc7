//! Finds what in an Alpha object depends on its present layout.
//!
//! The assembler resolves a distance between two labels and leaves no trace of it. So a function
//! is re-padded only if all that names its interior is understood: direct branches, and the
//! entries of a jump table that it dispatches through. Any other name, and any arithmetic on an
//! address in the text, makes a *hold*: a range that moves whole. What cannot be updated at all
//! makes a *refusal*, which leaves the object alone.

mod addresses;
mod alignments;
mod holds;
mod names;

use crate::extents::{Stretch, within};
use codealign_core::arch::{Decoder, Flow};
use codealign_core::{Arch, Boundary, Code};
use names::{Names, Naming};
use object::SectionIndex;
use std::ops::Range;

/// A section of code, as the search for hazards sees it.
#[derive(Clone, Copy)]
pub(crate) struct Text<'a> {
    pub index: SectionIndex,
    pub name: &'a str,
    pub bytes: &'a [u8],
    pub alignment: Boundary,
    pub stretches: &'a [Stretch<'a>],
}

/// Bytes between which no distance may change.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Hold {
    pub range: Range<u32>,
    pub reason: &'static str,
}

/// What stands in the way of moving one section's code.
#[derive(Debug, Default)]
#[doc(hidden)]
pub struct Hazards {
    pub refusal: Option<String>,
    pub holds: Vec<Hold>,
    /// For each stretch, the alignment that someone asked of it in particular, if any.
    pub asked: Vec<Boundary>,
    names: Names,
}

impl Hazards {
    /// The hazards of each of `texts`, which are all the code of `file`.
    pub(crate) fn find(file: &object::File, texts: &[Text]) -> Vec<Self> {
        let (names, refusal) = names::read(file, texts);
        let ragged = texts.iter().find(|text| {
            let bounds = text.stretches.iter().flat_map(|it| [it.range().start, it.range().end]);
            bounds.chain([text.bytes.len() as u32]).any(|at| at % 4 != 0)
        });
        let refusal = refusal
            .or(ragged.map(|text| format!("{} is not made of whole instructions", text.name)));
        let holds = holds::find(texts, &names);
        let asked = alignments::asked(texts);
        let parts = names.into_iter().zip(holds).zip(asked);
        parts
            .map(|((names, holds), asked)| Self { refusal: refusal.clone(), holds, asked, names })
            .collect()
    }

    /// Adds to `code`, which is the function at `range`, what the relocations say of it.
    pub fn describe(&self, range: Range<u32>, code: &mut Code) {
        let named = self.names.within(range.start + 1..range.end);
        code.labels.extend(named.iter().map(|(at, _)| at - range.start));
        // A gp load starts from its own address: that of the entry, or a return address.
        for (at, _) in within(&self.names.gp_loads, range.clone(), |&(at, _)| at) {
            let at = at - range.start;
            code.whole.push(if at == 0 { 0..8 } else { at.saturating_sub(4)..at + 4 });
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
            let jump = if matches!(naming, Naming::Table | Naming::Pointer) {
                jumps[..jumps.partition_point(|&jump| jump < label)].last().or(jumps.first())
            } else {
                None
            };
            code.edges.push((jump.map_or(4, |jump| jump + 4), label));
        }
        code.edges.sort_unstable();
    }
}
