//! What the pipeline needs of an instruction set. Each target is one module that fills in a
//! `Target`; nothing outside this folder asks which one it has.

mod aarch64;
pub mod alpha;
pub(crate) mod clamp;
pub(crate) mod classify;
mod inst;
mod x86_64;

use crate::boundary::Boundary;
use crate::request::Fill;
use classify::{Class, Classifier};
use inst::window;
pub use inst::{Field, Flow, Inst, Operand, Role, signed_bits, word_at};
use std::fmt;
use std::ops::RangeInclusive;
pub(crate) use x86_64::LONG_BRANCH_GROWTH;

/// The most bytes from an exclusive load to its store. Hardware gives up long before.
pub(crate) const EXCLUSIVE_REACH: u32 = 128;

/// An instruction set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Arch {
    /// x86-64.
    #[default]
    X86_64,
    /// 64-bit Arm, little-endian.
    Aarch64,
    /// DEC Alpha.
    Alpha,
}

/// All that differs between instruction sets.
pub(crate) struct Target {
    pub name: &'static str,
    pub instruction_boundary: Boundary,
    pub decoding: Decoding,
    /// `None` if its jump tables lie outside the code.
    pub dispatching: Option<Dispatching>,
    pub classifier: Option<Classifier>,
    pub branching: Branching,
    /// The size of the shortest instruction that traps.
    pub trap_len: u32,
    /// What `--fill=trap` repeats.
    pub breakpoint: &'static [u8],
    /// What lld writes between sections of code.
    pub linkers_trap: &'static [u8],
    pub longest_nop: u32,
    /// Appends NOPs, given their address and size.
    pub write_nops: fn(&mut Vec<u8>, u32, u32),
    pub jcc_erratum: Option<JccErratum>,
    pub probing: Option<Probing>,
    /// Why its blocks must keep their order, if they must.
    pub keeps_order: Option<&'static str>,
    pub peer_defaults: PeerDefaults,
}

pub(crate) enum Decoding {
    /// Each instruction is one word. The mask and bits select a class that is sure to be plain.
    Words {
        decode: fn(u32) -> Inst,
        is_plain: fn(u32) -> bool,
    },
    X86,
}

/// When a branch is taken, in a target's own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test(pub(crate) u32);

impl Test {
    /// The test of a jump.
    pub const ALWAYS: Self = Self(u32::MAX);
}

/// One way to write a branch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Form {
    pub len: u8,
    /// The least and greatest distance from its start.
    least: i64,
    greatest: i64,
}

impl Form {
    /// A form whose distance counts from `origin` bytes into it, and has `bits` bits.
    const fn new(len: u8, origin: i64, bits: u32) -> Self {
        Self { len, least: origin - (1 << (bits - 1)), greatest: origin + (1 << (bits - 1)) - 1 }
    }

    #[inline]
    pub fn reaches(&self, distance: i64) -> bool {
        (self.least..=self.greatest).contains(&distance)
    }
}

/// The direct branches that can be written anew.
pub(crate) struct Branching {
    /// The test of a direct branch or jump, unless it must keep its bytes.
    pub read: fn(&[u8]) -> Option<Test>,
    /// Its forms, from the shortest to the one that reaches furthest.
    pub forms: fn(Test) -> &'static [Form],
    /// Appends a branch, given its form's index and the distance from its start.
    pub write: fn(&mut Vec<u8>, Test, u8, i64) -> Option<()>,
    /// The bit that negates a test.
    pub sense_bit: fn(Test) -> u32,
    /// For the checker, and so written apart from the rest: whether two conditional branches
    /// test the same thing, and if so whether in the same sense.
    pub compare: fn(&[u8], &[u8]) -> Option<bool>,
}

impl Branching {
    pub fn invert(&self, test: Test) -> Test {
        Test(test.0 ^ (self.sense_bit)(test))
    }
}

/// The most tests of hot cases ahead of one jump table.
pub(crate) const MOST_HOT_CASES: usize = 4;
/// The most tests after those that replace the table. `rfcs/0009-learnt-odds.md` has the experiment.
pub(crate) const MOST_REPLACING_TESTS: usize = 8;

/// The registers of a jump through a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dispatch {
    /// It holds the number of the entry.
    pub index: u8,
    /// The jump's first instruction overwrites it.
    pub scratch: u8,
}

/// A test of whether a jump through a table would take one of these entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaseTest {
    pub dispatch: Dispatch,
    pub first: u32,
    pub last: u32,
    /// Whether it is made for its count, and not only to replace the table.
    pub is_hot: bool,
}

/// The size of a test up to its branch, the entries that it is for, and whether those take the branch.
pub(crate) type RecognisedTest = (u32, RangeInclusive<u32>, bool);

/// Jumps through a table that follows them, and tests that may stand ahead of those.
pub(crate) struct Dispatching {
    /// Reads bytes that take the address just past their end, add to it a 32-bit entry of the table
    /// there, and jump to the sum.
    pub read: fn(&[u8]) -> Option<Dispatch>,
    /// Reads the instruction that these bytes start with, if it can be part of the clamp of an index.
    pub read_step: fn(&[u8]) -> Option<clamp::Step>,
    /// Appends a test's comparison, which writes only the flags and the scratch register. Returns
    /// the test of the branch to the case.
    pub write_test: fn(&mut Vec<u8>, CaseTest) -> Option<Test>,
    /// For the checker, and so written apart: the test that these bytes start with.
    pub recognise_test: fn(&[u8], Dispatch) -> Option<RecognisedTest>,
}

/// A kind of instruction that the JCC rule can keep off a boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guarded {
    /// The instruction that a guarded conditional branch fuses with. As in gas, it is nothing alone.
    Fused,
    Jcc,
    Jmp,
    Call,
    Ret,
    /// A jump or call through a register or memory.
    Indirect,
}

/// What the JCC rule needs, on a target with that erratum.
pub(crate) struct JccErratum {
    /// The kind of an instruction, given its bytes.
    pub kind: fn(Inst, &[u8]) -> Option<Guarded>,
    /// Whether an instruction and the branch after it fuse.
    pub fuses: fn(&[u8]) -> bool,
}

/// Where a probe's counter is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterAt {
    /// At this address, in the process that will run the code.
    Address(u64),
    /// Wherever the host's relocations will say.
    Relocated,
}

/// A field of a probe that the host must point at the counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterField {
    /// x86-64: 32 bits, from the field's end.
    Relative32,
    /// aarch64: the page, in an `adrp`.
    Page,
    /// aarch64: the offset in that page, in an `add`.
    InPage,
}

/// Code that adds one to a 64-bit counter. It keeps the flags, and every register that
/// [`Code::probes_from`](crate::Code::probes_from) does not give up.
pub(crate) struct Probing {
    pub write: fn(&mut Vec<u8>, CounterAt),
    /// The fields of the relocated form, by offset.
    pub fields: &'static [(u32, CounterField)],
    /// For the checker: the size of the probe that these bytes start with, if they do.
    pub recognise: fn(&[u8]) -> Option<u32>,
}

/// What other compilers do on a target. Alignments are GCC's `n:m:n2:m2`, for functions, jumps
/// and loops.
pub(crate) struct PeerDefaults {
    pub gcc: [[u32; 4]; 3],
    /// Whether GCC follows a directive that may be skipped with one for 8 bytes.
    pub gcc_adds_eight: bool,
    /// Whether the assembler's directive has a max skip.
    pub has_max_skip: bool,
    /// The greatest `-malign-X`.
    pub most_machine_log2: u32,
    pub llvm: Option<[u32; 3]>,
    /// Whether RyuJIT settles for 16 bytes where 32 is too far; `None` if it lacks the target.
    pub ryujit_settles: Option<bool>,
    /// The boundaries of the `stock` preset.
    pub stock: [u32; 3],
}

impl Arch {
    #[inline]
    pub(crate) const fn target(self) -> &'static Target {
        match self {
            Self::X86_64 => &x86_64::TARGET,
            Self::Aarch64 => &aarch64::TARGET,
            Self::Alpha => &alpha::TARGET,
        }
    }

    /// Calls `visit` with the class of the instruction at each of `starts` in `code`. This is a `match`, and no
    /// pointer in [`Target`], so that each target's loop is compiled as one.
    #[inline]
    pub(crate) fn classify_each(
        self,
        code: &[u8],
        starts: impl Iterator<Item = u32>,
        mut visit: impl FnMut(u32, Class),
    ) {
        let windows = starts.map(|at| (at, window(&code[at as usize..])));
        match self {
            Self::X86_64 => {
                windows.for_each(|(at, it)| visit(at, x86_64::classify::instruction(it)))
            }
            Self::Aarch64 => {
                windows.for_each(|(at, it)| visit(at, aarch64::classify::instruction(it)))
            }
            Self::Alpha => {}
        }
    }

    /// The boundary that every instruction lies on.
    #[inline]
    pub const fn instruction_boundary(self) -> Boundary {
        self.target().instruction_boundary
    }

    /// The size of the shortest instruction that traps.
    pub const fn trap_len(self) -> u32 {
        self.target().trap_len
    }

    /// Whether a jump has several sizes to choose from.
    pub fn has_short_branches(self) -> bool {
        (self.target().branching.forms)(Test::ALWAYS).len() > 1
    }

    /// Whether `sequence` takes the address just past its end, adds to it a 32-bit entry of the
    /// table there, and jumps to the sum.
    pub fn is_dispatch(self, sequence: &[u8]) -> bool {
        self.read_dispatch(sequence).is_some()
    }

    pub(crate) fn read_dispatch(self, sequence: &[u8]) -> Option<Dispatch> {
        (self.target().dispatching.as_ref()?.read)(sequence)
    }

    pub(crate) fn read_step(self, bytes: &[u8]) -> Option<clamp::Step> {
        (self.target().dispatching.as_ref()?.read_step)(bytes)
    }

    /// Whether `fill` is made of whole instructions.
    pub fn accepts(self, fill: Fill) -> bool {
        !matches!(fill, Fill::Pattern { len, .. } if !self.instruction_boundary().holds(len.into()))
    }

    /// Appends `len` bytes of `fill`, the first of which will lie at `address`.
    pub fn write_fill(self, out: &mut Vec<u8>, fill: Fill, address: u32, len: u32) {
        match fill {
            Fill::Pattern { bytes, len: unit } => repeat(out, &bytes[..unit as usize], len),
            Fill::Trap => repeat(out, self.target().breakpoint, len),
            Fill::Nop => (self.target().write_nops)(out, address, len),
        }
    }
}

fn repeat(out: &mut Vec<u8>, unit: &[u8], len: u32) {
    out.extend(unit.iter().cycle().take(len as usize));
}

/// Appends the instruction `word`, with its operand set to `distance`.
fn write_word(out: &mut Vec<u8>, word: u32, inst: Inst, distance: i64) -> Option<()> {
    let mut bytes = word.to_le_bytes();
    inst.operand?.field.patch(&mut bytes, distance)?;
    out.extend_from_slice(&bytes);
    Some(())
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.target().name)
    }
}

/// Decodes instructions at any offset of a buffer.
pub struct Decoder<'a> {
    target: &'static Target,
    bytes: &'a [u8],
    /// Made when first needed, which for many functions is never.
    iced: Option<x86_64::Decoder<'a>>,
    has_short_cuts: bool,
}

impl<'a> Decoder<'a> {
    /// A decoder over `bytes`.
    pub fn new(arch: Arch, bytes: &'a [u8]) -> Self {
        Self { target: arch.target(), bytes, iced: None, has_short_cuts: true }
    }

    /// One that never uses our own table of common instructions, for the checker.
    pub(crate) fn without_short_cuts(arch: Arch, bytes: &'a [u8]) -> Self {
        Self { has_short_cuts: false, ..Self::new(arch, bytes) }
    }

    /// The instruction at `offset`, unless it is invalid or cut short.
    #[inline]
    pub fn decode(&mut self, offset: u32) -> Option<Inst> {
        if self.has_short_cuts
            && let Decoding::X86 = self.target.decoding
        {
            let rest = self.bytes.get(offset as usize..)?;
            if let Some(inst) = x86_64::common::decode(&window(rest).to_le_bytes()) {
                return (inst.len as usize <= rest.len()).then_some(inst);
            }
        }

        match self.target.decoding {
            Decoding::Words { decode, .. } => word_at(self.bytes, offset).map(decode),
            Decoding::X86 => {
                self.iced.get_or_insert_with(|| x86_64::Decoder::new(self.bytes)).decode(offset)
            }
        }
    }

    /// The length of the instruction at `offset`, if it is quickly seen to be of no interest
    /// to layout. It may be cut short.
    #[inline]
    pub fn skim(&self, offset: u32) -> Option<u32> {
        match self.target.decoding {
            Decoding::Words { is_plain, .. } => is_plain(word_at(self.bytes, offset)?).then_some(4),
            Decoding::X86 => {
                x86_64::common::plain_len(self.bytes.get(offset as usize..)?.first_chunk()?)
            }
        }
    }

    /// The size of the unit of fill at `offset`: a NOP, a breakpoint or zeros. Only where
    /// control cannot fall in are the last two fill.
    pub fn fill_at(&mut self, offset: u32) -> Option<u32> {
        let len = self.target.instruction_boundary.bytes();
        let unit = self.bytes.get(offset as usize..)?.get(..len as usize)?;
        if unit == self.target.breakpoint
            || unit == self.target.linkers_trap
            || unit.iter().all(|&byte| byte == 0)
        {
            return Some(len);
        }
        self.decode(offset).filter(|inst| inst.role == Role::Nop).map(|nop| nop.len)
    }
}
