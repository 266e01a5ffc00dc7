//! Where a function's data starts and ends. Control may seem to fall into it, after a call that
//! never returns.

use super::Place;
use crate::conventions::{conventions, msvc_table_entries};
use crate::extents::skip_fill;
use codealign_core::arch::{Decoder, Flow, Role, word_at};
use codealign_core::front_end::{Data, DataKind, Outline, Site};
use codealign_core::{Arch, Code};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The places ahead of the sweep that instructions have read, or taken the address of.
#[derive(Default)]
pub(super) struct Ahead {
    places: BinaryHeap<Reverse<u32>>,
    sites_seen: usize,
}

impl Ahead {
    pub fn clear(&mut self) {
        self.places.clear();
        self.sites_seen = 0;
    }

    /// The first constant or jump table after `start`.
    pub fn next_data(&mut self, outline: &Outline, code: &Code, start: u32) -> Option<u32> {
        let sites = &outline.sites[std::mem::replace(&mut self.sites_seen, outline.sites.len())..];
        let named =
            sites.iter().filter(|site| site.flow == Flow::Next).filter_map(|site| site.target);
        self.places.extend(named.map(|(_, place)| Reverse(place)));
        loop {
            let Reverse(place) = *self.places.peek()?;
            let is_table = || code.table_entry(place, place).is_some_and(|case| case < place);
            if place > start
                && !outline.targets.contains(place)
                && (outline.loaded.contains(place) || is_table())
            {
                return Some(place);
            }
            self.places.pop();
        }
    }
}

/// The end of the constants that close a function of no stated size: past the last byte that is
/// loaded, where only fill is left.
pub(super) fn end_of_last_pool(outline: &Outline, code: &Code, decoder: &mut Decoder) -> u32 {
    let loads = outline.sites.iter().filter(|it| it.flow == Flow::Next && it.role != Role::Address);
    let loaded_end = |site: &codealign_core::front_end::Site| {
        Some(site.target?.1 + (conventions(code.arch).load_width)(code.slice(site.start..site.end)))
    };
    let mut end = loads.filter_map(loaded_end).max().unwrap_or(code.size());
    while end < code.size() {
        match skip_fill(decoder, end..code.size()) {
            stop if stop < code.size() => end = (stop + 1).next_multiple_of(4),
            _ => break,
        }
    }
    end.min(code.size())
}

/// MSVC's jump tables, whose entries count from the image's base. They end a function, and tables
/// of bytes may lie among them.
pub(super) struct ImageTables {
    pub data: Data,
    /// What an entry for the function's first byte would be.
    origin: u32,
}

/// Code seldom looks like two entries by chance, and each try reads the function again.
const MOST_TRIES: usize = 32;

impl ImageTables {
    pub fn find(code: &Code, place: Place) -> Option<Self> {
        if code.arch != Arch::X86_64 {
            return None;
        }
        let base = place.habits.image_base?;
        let origin = place.address.wrapping_sub(base) as u32;
        let has_two_entries = |at: u32| {
            msvc_table_entries(
                code.slice(at..code.size().min(at + 8)),
                origin..origin.wrapping_add(at),
            ) == 2
        };
        let words = (origin.wrapping_neg() % 4..code.size()).step_by(4);
        let is_named = |at: u32| {
            memchr::memmem::find(code.slice(0..at), &origin.wrapping_add(at).to_le_bytes())
                .is_some()
        };
        let start =
            words.filter(|&at| has_two_entries(at)).take(MOST_TRIES).find(|&at| is_named(at))?;
        let fill =
            code.bytes.iter().rev().take_while(|&&byte| byte == 0xcc && !place.is_sized).count();
        Some(Self {
            data: Data { range: start..code.size() - fill as u32, kind: DataKind::Constants },
            origin,
        })
    }

    /// Gives each case an edge from the jump whose code names its table.
    pub fn add_cases(&self, outline: &mut Outline, code: &Code, switches: &[Site]) {
        let table_of = |jump: &Site| {
            let fields = (jump.start.saturating_sub(16)..jump.start).rev();
            let mut places =
                fields.filter_map(|at| Some(word_at(&code.bytes, at)?.wrapping_sub(self.origin)));
            Some((places.find(|place| self.data.range.contains(place))?, jump.end))
        };
        let mut tables: Vec<_> = switches.iter().filter_map(table_of).collect();
        tables.sort_unstable();
        for at in self.data.range.clone().step_by(4) {
            let own = tables[..tables.partition_point(|&(start, _)| start <= at)].last();
            let jump = own.map(|&(_, jump)| jump).or(switches.first().map(|jump| jump.end));
            let case = word_at(&code.bytes, at).map(|entry| entry.wrapping_sub(self.origin));
            if let Some((jump, case)) =
                jump.zip(case).filter(|&(_, it)| outline.instructions.contains(it))
            {
                outline.targets.insert(case);
                outline.edges.push((jump, case));
            }
        }
    }
}
