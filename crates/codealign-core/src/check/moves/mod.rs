//! Proves that code whose moves were elided does what its source did.
//!
//! The two versions are run side by side, on symbolic values. The pass's [`Elision`] is only a witness: it says
//! where each source instruction went, and which stack slots to follow.
//!
//! A *move* is a copy between general registers and those slots, or the loading of a constant. Each version
//! runs its own moves. Every other instruction is *paired* with one image, in the same order, and [`pairing`]
//! shows that the two differ only in where they take their operands from and leave their results. [`flow`]
//! then shows that on every path
//!
//! 1. paired instructions read equal values and equal flags, so they write equal ones, do the same to all other
//!    memory and registers, and branch and trap alike;
//! 2. calls, returns and tail calls find equal values in each register that the convention lets anyone read.
//!
//! So by induction on the paired instructions that run, the versions differ only in the followed slots, in
//! registers that nobody reads, and in the flags. Nothing else can see those slots, since
//!
//! 3. each lies in the frame, above the outgoing arguments, and the source loads from it; no stack map or handler
//!    names it; no address that could reach it is taken; and every access to it is one that is followed.
//!
//! An unwinder finds what it did, since
//!
//! 4. the prologue is the same, the slots that it saves registers in are not written again, and the output
//!    writes no callee-saved register that the source leaves alone.
//!
//! Equalities come from copies and constants alone, never from what a branch has tested. So they also hold on a
//! path that is only speculated, and a zero extension goes only where the upper half is zero in any case.
//!
//! The rest of the checker then takes the edited code for its source, so the facts that it believes are
//! checked here too.

mod flow;
mod instruction;
mod pairing;

use super::inventory::Inventory;
use crate::arch::Arch;
use crate::code::{Code, Data, DataKind};
use crate::edit_map::Elision;
use crate::error::CheckError;
use crate::frame::{Frame, Moves};
use crate::offsets::Side;
use std::ops::Range;

#[derive(Debug, Default)]
pub(super) struct MoveChecker {
    /// Of the source.
    inventory: Inventory,
    pairing: pairing::Pairing,
    flow: flow::Flow,
}

/// What is being judged.
#[derive(Clone, Copy)]
struct Case<'a> {
    source: &'a Code,
    frame: &'a Frame,
    inventory: &'a Inventory,
    elision: &'a Elision,
}

impl MoveChecker {
    pub fn check(&mut self, source: &Code, elision: &Elision) -> Result<(), CheckError> {
        let (Moves::Elidable(frame), Arch::X86_64) = (&source.moves, source.arch) else {
            return Err(CheckError::Changed(0));
        };
        self.inventory.make(source)?;
        let case = Case { source, frame, inventory: &self.inventory, elision };
        case.check_tiling()?;
        case.check_data()?;
        case.check_facts()?;
        self.pairing.make(case)?;
        self.flow.check(&self.pairing.program)
    }

    /// The edited offset that stands for `offset`, if metadata may name that.
    pub fn follow(&self, source: &Code, elision: &Elision, offset: u32, side: Side) -> Option<u32> {
        let map = &elision.map;
        // Nothing is proved of code that control cannot reach, so that must be just as it was.
        let is_followed = |at: u32| {
            self.pairing.paired.contains(at)
                || (!self.inventory.reached.contains(at) && is_intact(source, elision, at))
        };
        let has_image = match side {
            Side::Within => true,
            Side::Start => is_followed(offset),
            Side::End if offset == 0 => true,
            Side::End => {
                let start = map.image_of(offset - 1).source;
                map.image_of(offset).source == offset && is_followed(start)
            }
            Side::Landing => self.pairing.is_entered_at(offset),
        };
        has_image.then(|| map.map(offset, side))
    }

    /// The source offset of each paired instruction, in order.
    pub fn paired(&self, elision: &Elision) -> impl Iterator<Item = u32> {
        let size = elision.map.images().last().map_or(0, |end| end.source);
        self.pairing.paired.within(0..size)
    }
}

/// Whether the part of the source that holds `offset` has the same bytes in the edited code.
fn is_intact(source: &Code, elision: &Elision, offset: u32) -> bool {
    match elision.map.images_from(offset) {
        [image, next, ..] => {
            source.slice(image.source..next.source) == elision.code.slice(image.start..image.end)
        }
        _ => offset == source.size(),
    }
}

impl Case<'_> {
    /// The images follow one another in the source's order, and leave nothing out.
    fn check_tiling(self) -> Result<(), CheckError> {
        let images = self.elision.map.images();
        let mut end = 0;
        for (index, image) in images.iter().enumerate() {
            let is_next = image.landing == end
                && image.landing <= image.start
                && image.start <= image.end
                && (index == 0 || images[index - 1].source < image.source);
            if !is_next {
                return Err(CheckError::Changed(image.source));
            }
            end = image.end;
        }
        let is_whole = images.first().is_some_and(|first| first.source == 0)
            && images.last().is_some_and(|it| it.source == self.source.size() && it.landing == end)
            && end == self.elision.code.size();
        if is_whole { Ok(()) } else { Err(CheckError::Changed(0)) }
    }

    /// The image of `range`, if that is one part of the map and has kept its size.
    fn image_of_data(self, range: &Range<u32>) -> Result<Range<u32>, CheckError> {
        let map = &self.elision.map;
        let image = map.image_of(range.start);
        let is_whole = image.source == range.start
            && map.image_of(range.end - 1) == image
            && image.end - image.start == range.end - range.start;
        if is_whole { Ok(image.start..image.end) } else { Err(CheckError::Changed(range.start)) }
    }

    /// Constants are the same and as aligned, each table leads to the same cases, and just those are stated.
    fn check_data(self) -> Result<(), CheckError> {
        let Self { source, inventory, elision, .. } = self;
        let edited = &elision.code;
        let mut expected = Vec::new();
        for Data { range, kind } in source.data.iter().filter(|it| it.kind != DataKind::Table) {
            let image = self.image_of_data(range)?;
            let moved = image.start.wrapping_sub(range.start);
            if source.slice(range.clone()) != edited.slice(image.clone())
                || !source.constant_boundary().holds(moved.into())
            {
                return Err(CheckError::Changed(range.start));
            }
            expected.push(Data { range: image, kind: *kind });
        }
        for table in &inventory.tables {
            let image = self.image_of_data(table)?;
            if image.start != elision.map.map(table.start, Side::End) {
                return Err(CheckError::SplitSequence(table.start));
            }
            for (at, new_at) in table.clone().step_by(4).zip(image.clone().step_by(4)) {
                let case = source.table_entry(table.start, at);
                let landing = case.map(|case| elision.map.map(case, Side::Landing));
                if landing.is_none() || edited.table_entry(image.start, new_at) != landing {
                    return Err(CheckError::WrongTarget(at));
                }
            }
            expected.push(Data { range: image, kind: DataKind::Table });
        }
        expected.sort_unstable_by_key(|data| data.range.start);
        if expected == edited.data { Ok(()) } else { Err(CheckError::Changed(0)) }
    }

    fn check_facts(self) -> Result<(), CheckError> {
        let Self { source, elision: Elision { code: edited, map, .. }, .. } = self;
        let start = |at: u32| map.map(at, Side::Within);
        let end = |at: u32| map.map(at, Side::End);
        let relocations = source.relocations.iter().map(|&at| start(at));
        let edges = source.edges.iter().map(|&(from, to)| (end(from), start(to)));
        let exits = source.exits.iter().map(|&at| end(at));
        let whole = source.whole.iter().map(|range| start(range.start)..end(range.end));
        let requests = source.requests.iter().map(|&(at, request)| (start(at), request.boundary));
        let are_images = relocations.eq(edited.relocations.iter().copied())
            && source.relocations.iter().all(|&at| is_intact(source, self.elision, at))
            && edges.eq(edited.edges.iter().copied())
            && exits.eq(edited.exits.iter().copied())
            && whole.eq(edited.whole.iter().cloned())
            && requests.eq(edited.requests.iter().map(|&(at, request)| (at, request.boundary)));
        let are_same = source.arch == edited.arch
            && source.alignment == edited.alignment
            && source.mobility == edited.mobility
            && source.allows_case_tests == edited.allows_case_tests
            && [source, edited].iter().all(|code| code.irregularities == Default::default());
        if are_images && are_same { Ok(()) } else { Err(CheckError::MovedMetadata(0)) }
    }
}
