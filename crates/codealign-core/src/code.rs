//! The pipeline's input: a function's bytes, and the facts that decoding cannot recover.

use crate::{Arch, Boundary, Request};
use std::ops::Range;

/// Where code came from, which decides how much of it must be understood.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// A compiler that describes its output fully. Anything unexplained is an error.
    #[default]
    Compiler,
    /// A file on disk. Its padding is recognised and dropped, its data is inferred, and its
    /// references to places outside the function are left as they are.
    Binary {
        /// The function's address, or its offset in its section.
        address: u64,
        /// The padding before it.
        gap: u32,
        /// The alignment of its section. An address says nothing beyond that.
        limit: Boundary,
    },
}

/// What a span that is not code holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SpanKind {
    /// Constants, which keep their offset modulo the code's alignment (at most 64).
    Constants,
    /// A jump table: 32-bit offsets from its own start. It stays with the code before it.
    Table,
    /// Bytes that control never reaches, carried along as they are.
    Opaque,
    /// Padding of the source, which is dropped.
    Padding,
}

/// A span of a function that is not code.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Span {
    /// Its offsets.
    #[serde(flatten)]
    pub range: Range<u32>,
    /// What it holds.
    pub kind: SpanKind,
}

/// An assembled function. Every list is sorted by its first offset.
#[derive(Clone, Debug, Default)]
pub struct Code {
    /// The instruction set.
    pub arch: Arch,
    /// Where the code came from.
    pub origin: Origin,
    /// The bytes, with every internal distance filled in.
    pub bytes: Vec<u8>,
    /// The alignment that the function needs in order to be correct.
    pub alignment: Boundary,
    /// The spans that are known not to be code.
    pub spans: Vec<Span>,
    /// The offsets of relocated fields, whose bits mean nothing yet.
    pub relocations: Vec<u32>,
    /// Places that start a block whether or not anything branches to them.
    pub labels: Vec<u32>,
    /// The compiler's own block starts. They bound jump tables, and start no block.
    pub block_hints: Vec<u32>,
    /// Control flow that no instruction shows, such as from a call to its exception
    /// handler: the end of the instruction, and where it may go.
    pub edges: Vec<(u32, u32)>,
    /// The ends of indirect jumps that leave the function. The ends of calls may be listed too,
    /// and then tell loop fitting that a loop is longer than it looks.
    pub exits: Vec<u32>,
    /// Sequences that nothing may be put inside.
    pub whole: Vec<Range<u32>>,
    /// The host's own alignment requests, by offset.
    pub requests: Vec<(u32, Request)>,
    /// How often the code from each offset to the next runs. Loop fitting goes by these, or
    /// with none by loop depth. An entry for offset 0 counts the function's calls.
    pub weights: Vec<(u32, u32)>,
    /// For benchmarks: bytes to put ahead of the loops, as an unrelated edit would.
    pub shift: u8,
}

impl Code {
    /// Empties the code for another function, keeping its allocations.
    pub fn clear(&mut self) {
        let Self {
            bytes,
            spans,
            relocations,
            labels,
            block_hints,
            edges,
            exits,
            whole,
            requests,
            weights,
            ..
        } = self;
        bytes.clear();
        spans.clear();
        relocations.clear();
        labels.clear();
        block_hints.clear();
        edges.clear();
        exits.clear();
        whole.clear();
        requests.clear();
        weights.clear();
        self.shift = 0;
        self.alignment = Boundary::NONE;
    }

    pub(crate) fn len(&self) -> u32 {
        self.bytes.len() as u32
    }

    pub(crate) fn slice(&self, range: Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }

    pub(crate) fn is_relocated(&self, offset: u32) -> bool {
        self.relocations.binary_search(&offset).is_ok()
    }

    /// The modulus that constants keep their offset in. No load needs more than 64.
    pub(crate) fn constant_boundary(&self) -> Boundary {
        self.alignment.min(Boundary::covering(64)).max(self.arch.instruction_boundary())
    }
}
