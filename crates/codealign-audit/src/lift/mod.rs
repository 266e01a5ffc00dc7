//! The front end for a file on disk, which leaves much to inference: padding, inline data, and the
//! blocks that only a jump table or an unwinder reaches.

mod data;
mod dead;
mod padding;
mod switches;

use crate::habits::Habits;
use codealign_core::arch::{Decoder, Flow};
use codealign_core::front_end::{self, Data, DataKind, Irregularities, Linkage, Mobility, Outline};
use codealign_core::{Arch, Boundary, Cfg, Code, Error, Request, Rules, Setting};
use data::{Ahead, ImageTables};
use std::ops::Range;
use switches::Switches;

/// Where a function lies in its file.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    pub address: u64,
    /// The padding before it.
    pub gap: u32,
    /// The alignment of its section, which bounds what anything in it can have asked for.
    pub limit: Boundary,
    /// Whether its end was stated. If not, it holds the padding of the next function.
    pub is_sized: bool,
    pub habits: Habits,
    pub is_in_cwasm: bool,
}

/// What is known of a function besides its bytes.
#[derive(Clone, Copy)]
struct Surroundings<'a> {
    place: Place,
    fillers: &'a [Range<u32>],
    is_only_reading: bool,
}

impl Surroundings<'_> {
    /// The last filler that overlaps `range`.
    fn filler_in(&self, range: Range<u32>) -> Option<&Range<u32>> {
        let earlier = &self.fillers[..self.fillers.partition_point(|it| it.start < range.end)];
        earlier.last().filter(|it| it.end > range.start)
    }

    /// The largest boundary that `offset` can have been aligned to.
    fn boundary_at(&self, offset: u32) -> u32 {
        Boundary::of_address(self.place.address + u64::from(offset)).min(self.place.limit).bytes()
    }
}

/// The function in hand, and working memory.
#[derive(Default)]
pub(crate) struct Lifter {
    /// Fill in its source, and then call [`lift`](Self::lift).
    pub cfg: Cfg,
    /// Fill these in too: the filler that is no padding, in order.
    pub fillers: Vec<Range<u32>>,
    /// Whether the function will only be described, and never laid out again.
    pub is_only_reading: bool,
    /// Whether it has blocks that nothing is seen to reach.
    pub has_orphans: bool,
    place: Place,
    outline: Outline,
    ahead: Ahead,
    switches: Switches,
    cranelift: front_end::Lifter,
    proved: Cfg,
}

impl Lifter {
    pub fn lift(&mut self, place: Place) -> Result<(), Error> {
        let mut known = if place.is_in_cwasm { self.proved_tables() } else { Vec::new() };
        let code = &mut self.cfg.source;
        let outline = &mut self.outline;
        code.mobility = Mobility::Fixed;
        // A handler or the console may go on from Alpha's `bugchk` and `halt`.
        let resumes_after_traps =
            code.arch == Arch::Alpha && !(self.is_only_reading && place.habits.is_bare);
        code.irregularities =
            Irregularities { holds_padding: true, names_outside: true, resumes_after_traps };
        outline.begin(code)?;
        // A sled jumps to its own end, which must not be padded either.
        outline.whole.extend(self.fillers.iter().map(|filler| filler.start..filler.end + 1));
        let surroundings =
            Surroundings { place, fillers: &self.fillers, is_only_reading: self.is_only_reading };
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        let tables = ImageTables::find(code, place);
        self.ahead.clear();
        known.extend(tables.as_ref().map(|it| it.data.clone()));
        outline.sweep(code, &known, |outline, run| {
            let skipped = if run.start > 0 {
                dead::skip_dead_bytes(outline, code, &mut decoder, surroundings, run.clone())?
            } else {
                None
            };
            if let Some(end) = skipped {
                return Ok(end);
            }
            let data =
                self.ahead.next_data(outline, code, run.start).filter(|&data| data < run.end);
            match outline.decode(code, &mut decoder, run.start..data.unwrap_or(run.end)) {
                // Apple's linker fills with zeros, and after a call they decode in pairs.
                Err(Error::Undecodable(at))
                    if !place.is_sized && code.slice(at..code.size()) == [0] =>
                {
                    outline.add_data(code, Data { range: at..at + 1, kind: DataKind::Padding })?;
                    Ok(at + 1)
                }
                decoded => Ok(decoded?.0),
            }
        })?;
        self.switches.find(outline, code);
        self.switches.join_distant_tables(outline, code);
        tables.inspect(|tables| tables.add_cases(outline, code, self.switches.all()));
        if code.arch == Arch::X86_64 {
            keep_skipped_locks(outline, code);
        }
        padding::find_padding(outline, code, &mut decoder, surroundings, &self.switches);
        self.place = place;
        self.has_orphans = self.switches.adopt_orphans(outline) > 0;
        outline.cut(&mut self.cfg)
    }

    /// The tables that Cranelift's own front end proves. It refuses some of the code that we have
    /// laid out, and there they are inferred as in any binary.
    fn proved_tables(&mut self) -> Vec<Data> {
        self.proved.source.clone_from(&self.cfg.source);
        self.proved.source.irregularities = Irregularities::default();
        self.proved.source.alignment = Boundary::covering(16);
        if self.cranelift.lift(&mut self.proved, Linkage::Linked).is_err() {
            return Vec::new();
        }
        let tables = self.proved.blocks().iter().filter(|it| it.data == Some(DataKind::Table));
        tables.map(|it| Data { range: it.start.0..it.end.0, kind: DataKind::Table }).collect()
    }

    /// Asks again for the alignments that the function shows, where `rules` let those stand.
    pub fn keep_found_alignments(&mut self, rules: &Rules) {
        let Place { address, gap, limit, .. } = self.place;
        let blocks = self.cfg.blocks();
        let found = |(index, block): (usize, &codealign_core::front_end::Block)| {
            let (setting, padding) = match index.checked_sub(1).map(|previous| &blocks[previous]) {
                None => (Setting::Functions, gap),
                // GCC gives a loop's alignment to any hot label that is also fallen into.
                Some(previous) if previous.falls_through() => {
                    (Setting::Loops, block.start - previous.end)
                }
                Some(previous) => (Setting::Jumps, block.start - previous.end),
            };
            // A pad shows only a lower bound. Compilers mostly ask for 16 bytes.
            let address = address + u64::from(block.start.0);
            let likely = Boundary::of_address(address).min(limit).min(Boundary::covering(16));
            let boundary = likely.max(Boundary::covering(padding + 1));
            let request = Request {
                residue: address as u32 % boundary.bytes(),
                setting: Setting::Found,
                ..Request::new(boundary)
            };
            let stands =
                block.is_code() && rules.keeps_found(setting) && (index == 0 || padding > 0);
            stands.then_some((block.start.0, request))
        };
        let requests: Vec<_> = blocks.iter().enumerate().filter_map(found).collect();
        self.cfg.source.requests.extend(requests);
    }
}

/// glibc branches over a `lock` prefix when there is one thread. The branch and the instruction
/// stay together, and then their distance needs no care.
fn keep_skipped_locks(
    Outline { sites, instructions, targets, whole, .. }: &mut Outline,
    code: &Code,
) {
    for site in sites.iter_mut().filter(|site| site.flow == Flow::Branch) {
        let skips_lock = |target: u32| {
            target == site.end + 1
                && code.bytes[site.end as usize] == 0xf0
                && !instructions.contains(target)
        };
        if let Some((_, target)) = site.target.take_if(|&mut (_, target)| skips_lock(target)) {
            targets.remove(target);
            whole.push(site.start..target);
        }
    }
}
