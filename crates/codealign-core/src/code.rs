//! A function as its host states it: the bytes, and the facts that decoding cannot recover. The
//! checker believes these and nothing else. All offsets are source offsets.

use crate::arch::Arch;
use crate::boundary::Boundary;
use crate::error::Error;
use crate::frame::Moves;
use crate::limits::MAX_FUNCTION_BYTES;
use crate::request::Request;
use std::ops::Range;

/// Whether a function's blocks may change places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mobility {
    /// Never: something that we cannot move depends on their order.
    Fixed,
    /// Under a flag that says so, but not under a preset.
    #[default]
    OnRequest,
    /// Under a preset too: the host moves its metadata wherever its blocks go.
    Free,
}

/// What code may do that a compiler's own output does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Irregularities {
    /// Its NOPs may be padding, and be dropped.
    pub holds_padding: bool,
    /// It may name places outside itself with no relocation, and jump through any register.
    /// Whoever places it looks after those distances.
    pub names_outside: bool,
    /// Control may go on from a trap.
    pub resumes_after_traps: bool,
}

/// What a part that is not code holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DataKind {
    /// Constants, which keep their offset modulo the code's alignment (at most 64).
    Constants,
    /// A jump table: 32-bit offsets from its own start. It stays with the code before it.
    Table,
    /// Bytes that control never reaches, carried along as they are.
    Opaque,
    /// Padding of the source, which is dropped.
    Padding,
}

/// A part of a function that is not code.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Data {
    /// Its offsets.
    #[serde(flatten)]
    pub range: Range<u32>,
    /// What it holds.
    pub kind: DataKind,
}

/// The operation of the host's program that some instructions came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The instructions.
    pub code: Range<u32>,
    /// Where the operation is in its function.
    pub position: u32,
    /// What it is.
    pub kind: OriginKind,
}

/// The kinds of [`Origin`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OriginKind {
    /// A conditional branch, or a jump through a table.
    Branch,
    /// A call, a store, a return or a trap, which an optimiser leaves in its place.
    Effect,
    /// Anything that may be moved, merged or dropped.
    Other,
}

/// Which way a branch of the host's program usually goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hint {
    /// The branch's [position](Origin::position).
    pub position: u32,
    /// Whether it usually goes on to the next operation.
    pub goes_straight_on: bool,
    /// The last position that control reaches from there with no other way in and no jump.
    pub straight_until: u32,
}

/// An assembled function. Every list is sorted by its first offset.
#[derive(Clone, Debug, Default)]
pub struct Code {
    /// The instruction set.
    pub arch: Arch,
    /// Whether its blocks may change places.
    pub mobility: Mobility,
    /// What it may do that a compiler's output does not.
    pub irregularities: Irregularities,
    /// The end of its prologue, if probes may stand at any branch from there on. On x86-64 a probe
    /// pushes, so the frame must be found by `rbp`, and nothing kept below the stack pointer. On
    /// aarch64 it overwrites `x16` and `x17`, as a veneer may.
    pub probes_from: Option<u32>,
    /// Whether a jump through a table leaves nothing that is read later: not in the flags, nor in the two
    /// registers that it works in. If so, a direct branch to a case may stand in for it.
    pub allows_case_tests: bool,
    /// Whether its moves may be elided, and the facts that this takes.
    pub moves: Moves,
    /// The bytes, with every internal distance filled in.
    pub bytes: Vec<u8>,
    /// The alignment that the function needs in order to be correct.
    pub alignment: Boundary,
    /// The parts that are known not to be code.
    pub data: Vec<Data>,
    /// The offsets of relocated fields, whose bits mean nothing yet.
    pub relocations: Vec<u32>,
    /// Places that start a block whether or not anything branches to them.
    pub labels: Vec<u32>,
    /// Control flow that no instruction shows, such as from a call to its exception
    /// handler: the end of the instruction, and where it may go.
    pub edges: Vec<(u32, u32)>,
    /// The ends of indirect jumps that leave the function.
    pub exits: Vec<u32>,
    /// Sequences that nothing may be put inside.
    pub whole: Vec<Range<u32>>,
    /// The host's own alignment requests, by offset.
    pub requests: Vec<(u32, Request)>,
    /// How often the code from each offset to the next runs. Order and fitting go by these, or
    /// with none by a guess. An entry for offset 0 counts the function's calls.
    pub weights: Vec<(u32, u32)>,
    /// Code that the host has marked as seldom run. Each block that a range touches is cold.
    pub cold: Vec<Range<u32>>,
    /// Where its instructions came from, if a profile or a hint needs that.
    pub origins: Vec<Origin>,
    /// The hints on the branches among those, by position.
    pub hints: Vec<Hint>,
}

impl Code {
    /// Empties the code for another function, keeping its allocations.
    pub fn clear(&mut self) {
        let Self {
            bytes, data, relocations, labels, edges, exits, whole, requests, weights, ..
        } = self;
        bytes.clear();
        data.clear();
        relocations.clear();
        labels.clear();
        edges.clear();
        exits.clear();
        whole.clear();
        requests.clear();
        weights.clear();
        self.cold.clear();
        self.origins.clear();
        self.hints.clear();
        self.alignment = Boundary::NONE;
        self.probes_from = None;
        self.moves = Moves::Unknown;
    }

    /// Its size.
    #[inline]
    pub fn size(&self) -> u32 {
        self.bytes.len() as u32
    }

    /// The bytes of `range`.
    #[inline]
    pub fn slice(&self, range: Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }

    /// Whether a relocated field starts at `offset`.
    pub fn is_relocated(&self, offset: u32) -> bool {
        self.relocations.binary_search(&offset).is_ok()
    }

    /// The target of the word at `at`, if it can be an entry of the table at `table`.
    pub fn table_entry(&self, table: u32, at: u32) -> Option<u32> {
        let target = table.checked_add_signed(crate::arch::word_at(&self.bytes, at)? as i32)?;
        let outside_table = target < table || target >= at + 4;
        let aligned = self.arch.instruction_boundary().holds(target.into());
        (outside_table && aligned && target < self.size()).then_some(target)
    }

    /// Refuses facts that lie outside the function, so that later steps can index freely.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.bytes.len() > MAX_FUNCTION_BYTES as usize {
            return Err(Error::TooLarge);
        }
        let mut end = 0;
        for Data { range, .. } in &self.data {
            if range.start < end || range.end <= range.start {
                return Err(Error::Misplaced(range.start));
            }
            end = range.end;
        }
        let edges = self.edges.iter().flat_map(|&(from, to)| [from.wrapping_sub(1), to]);
        let inside =
            edges.chain(self.requests.iter().map(|&(at, _)| at)).map(|at| at.saturating_add(1));
        match inside.chain(self.labels.iter().copied()).chain([end]).find(|&at| at > self.size()) {
            Some(outside) => Err(Error::Misplaced(outside)),
            None => Ok(()),
        }
    }

    /// The modulus that constants keep their offset in. No load needs more than 64.
    pub fn constant_boundary(&self) -> Boundary {
        self.alignment.min(Boundary::covering(64)).max(self.arch.instruction_boundary())
    }
}
