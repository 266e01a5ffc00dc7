//! Machine blocks: what lifting finds in a function's source.

use crate::target::Field;
use crate::{Arch, Span, SpanKind};

/// What separates a block from the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Seam {
    /// A block in the compiler's sense starts here.
    Leader,
    /// The compiler's block goes on, as with the `jmp` after a `jcc`. Alignment flags pass
    /// this place over, though a pad here would be harmless.
    Inner,
    /// Nothing may be put here.
    Glued,
}

/// A branch that has a short and a long form.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Branch {
    /// The block that it goes to.
    pub target: u32,
    /// Its size in the source.
    pub len: u8,
    /// Its short and long sizes.
    pub sizes: [u8; 2],
    /// The short form's operand.
    pub short_field: Field,
}

/// A span of source bytes that moves as one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub start: u32,
    pub end: u32,
    /// `None` for code.
    pub data: Option<SpanKind>,
    pub seam: Seam,
    /// Whether control can run off its end.
    pub falls_through: bool,
    /// Whether anything branches to it or takes its address.
    pub is_target: bool,
    /// Its last instruction, if that can change size.
    pub branch: Option<Branch>,
    /// Whether it is just a direct branch, or a fused pair, that was cut out to be guarded.
    pub is_guarded: bool,
}

impl Block {
    /// The size with the branch, if any, in its long or short form.
    #[inline]
    pub fn size(&self, long: bool) -> u32 {
        let len = self.end - self.start;
        self.branch.map_or(len, |branch| {
            len - u32::from(branch.len) + u32::from(branch.sizes[usize::from(long)])
        })
    }

    pub fn is_code(&self) -> bool {
        self.data.is_none()
    }
}

/// An instruction of fixed size that names a place in its own function.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reference {
    pub start: u32,
    pub len: u8,
    pub field: Field,
    pub target: u32,
}

/// A function as machine blocks, in layout order.
#[derive(Debug, Default)]
pub(crate) struct Function {
    pub arch: Arch,
    /// Source bytes between two blocks are padding, and are dropped.
    pub blocks: Vec<Block>,
    /// Control flow between blocks, sorted by origin. The retry edge of a sequence that
    /// stays whole is left out, since that is no loop to align.
    pub edges: Vec<(u32, u32)>,
    pub references: Vec<Reference>,
    /// Everything that is not code.
    pub spans: Vec<Span>,
    /// In a binary, the number of blocks that nothing is seen to reach.
    pub orphans: usize,
}

impl Function {
    /// Whether control can run into a pad before block `index`.
    pub fn is_fallen_into(&self, index: usize) -> bool {
        index > 0 && self.blocks[index - 1].falls_through
    }

    /// Whether block `index` is one instruction that goes nowhere: a trap, but for a bare return.
    pub fn is_trap_stub(&self, index: usize) -> bool {
        let block = &self.blocks[index];

        block.end - block.start == self.arch.trap_len()
            && block.branch.is_none()
            && !block.falls_through
    }

    /// The source padding that was dropped before block `index`.
    pub fn padding_before(&self, index: usize) -> u32 {
        self.blocks[index].start
            - index.checked_sub(1).map_or(0, |previous| self.blocks[previous].end)
    }

    /// The first block that starts at or after a source offset.
    pub fn block_from(&self, offset: u32) -> usize {
        self.blocks.partition_point(|block| block.start < offset)
    }
}
