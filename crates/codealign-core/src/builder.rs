//! Assembles a function from instructions and labels, for compilers that have both.

use crate::arch::{Arch, Decoder};
use crate::boundary::Boundary;
use crate::cfg::Cfg;
use crate::code::{Code, Data, DataKind, Mobility};
use crate::error::Error;
use crate::request::{Extent, Request};
use std::ops::Range;

/// A place in a function that a [`Builder`] is assembling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(u32);

/// Assembles a function in the host's order.
///
/// Each branch must reach its target in the unpadded function, so on x86-64 give the long
/// form and let `-mshort-branches` shrink it. The pass widens what padding pushes too far.
///
/// ```
/// use codealign_core::{Aligner, Arch, Boundary, Builder, OptLevel, Policy, Request, Start};
///
/// // A 3-byte function under `.prefalign 4` needs only a 4-byte boundary.
/// let mut function = Builder::new(Arch::X86_64);
/// let end = function.label();
/// function.align_by_size(Request::new(Boundary::covering(16)), end);
/// function.code(&[0x31, 0xc0, 0xc3]);
/// function.bind(end);
///
/// let rules = Policy::default().resolve(Arch::X86_64, OptLevel::Speed)?;
/// let mut aligner = Aligner::default();
/// assert_eq!(aligner.align(&function.finish()?, &rules, Start::At(1))?.gap.len(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Builder {
    code: Code,
    bound: Vec<Option<u32>>,
    uses: Vec<Reference>,
}

/// A use of a label, to be filled in once that is bound.
#[derive(Clone, Copy, Debug)]
struct Reference {
    at: u32,
    kind: Use,
    label: Label,
}

#[derive(Clone, Copy, Debug)]
enum Use {
    Operand,
    TableEntry { table: u32 },
    Edge,
    EndOfRequest(usize),
}

impl Builder {
    /// An empty function.
    pub fn new(arch: Arch) -> Self {
        Self { code: Code { arch, ..Code::default() }, bound: Vec::new(), uses: Vec::new() }
    }

    /// The source offset of whatever is added next.
    pub fn offset(&self) -> u32 {
        self.code.size()
    }

    /// A new label, to be bound once.
    pub fn label(&mut self) -> Label {
        self.bound.push(None);
        Label(self.bound.len() as u32 - 1)
    }

    /// Starts a block here and names it `label`.
    pub fn bind(&mut self, label: Label) {
        self.bound[label.0 as usize] = Some(self.offset());
        self.code.labels.push(self.offset());
    }

    /// The source offset of `label`; an error if it is not bound.
    pub fn offset_of(&self, label: Label) -> Result<u32, Error> {
        self.bound[label.0 as usize].ok_or(Error::UnboundLabel(label.0))
    }

    /// Adds instructions that name no label.
    pub fn code(&mut self, instructions: &[u8]) {
        self.code.bytes.extend_from_slice(instructions);
    }

    /// Adds one branch, call or pc-relative access, and points its operand at `target`.
    pub fn refer(&mut self, instruction: &[u8], target: Label) {
        self.uses.push(Reference { at: self.offset(), kind: Use::Operand, label: target });
        self.code(instruction);
    }

    /// Adds one instruction whose field at byte `field` the linker will fill in.
    pub fn relocated(&mut self, instruction: &[u8], field: u32) {
        self.code.relocations.push(self.offset() + field);
        self.code(instruction);
    }

    /// Adds an indirect jump that may go to `targets`, or with none, leaves the function.
    pub fn indirect_jump(&mut self, instruction: &[u8], targets: &[Label]) {
        self.code(instruction);
        let end = self.offset();
        self.code.exits.push(end);
        self.uses.extend(targets.iter().map(|&target| Reference {
            at: end,
            kind: Use::Edge,
            label: target,
        }));
    }

    /// Adds the table of the indirect jump just added: a 32-bit offset from the table's
    /// start for each target.
    pub fn table(&mut self, targets: &[Label]) {
        let table = self.offset();
        for &target in targets {
            self.uses.push(Reference {
                at: self.offset(),
                kind: Use::TableEntry { table },
                label: target,
            });
            self.code(&[0; 4]);
        }
        self.code.data.push(Data { range: table..self.offset(), kind: DataKind::Table });
    }

    /// Adds constants named `label`, on a boundary of at most 64 bytes. Control must not
    /// fall into them.
    pub fn constants(&mut self, label: Label, bytes: &[u8], boundary: Boundary) {
        let start = self.offset();
        let aligned = start + boundary.padding_at(start);
        self.code.bytes.resize(aligned as usize, 0);
        self.bind(label);
        self.code(bytes);
        let end = self.offset() + self.code.arch.instruction_boundary().padding_at(self.offset());
        self.code.bytes.resize(end as usize, 0);
        self.code.data.push(Data { range: start..end, kind: DataKind::Constants });
        self.code.alignment = self.code.alignment.max(boundary);
    }

    /// Says how often the code from here on runs, for order and fitting. Give the entry's count
    /// first. A loop of weight 0 is left alone.
    pub fn weight(&mut self, count: u32) {
        self.code.weights.push((self.offset(), count));
    }

    /// Says that the code in `range` seldom runs, so that it goes last and gets no fitting.
    pub fn cold(&mut self, range: Range<u32>) {
        self.code.cold.push(range);
    }

    /// Lets a preset reorder the blocks. Say so if you move your metadata by
    /// [`OffsetMap::ranges`](crate::OffsetMap::ranges) and sort it again, and no unwind rule
    /// depends on order.
    pub fn allow_reordering(&mut self) {
        self.code.mobility = Mobility::Free;
    }

    /// Forbids padding inside `range`, in source offsets, and keeps its blocks together.
    pub fn keep_whole(&mut self, range: Range<u32>) {
        self.code.whole.push(range);
    }

    /// Asks that whatever is added next be aligned, like `.p2align`.
    pub fn align(&mut self, request: Request) {
        self.code.requests.push((self.offset(), request));
    }

    /// Like [`align`](Self::align), but to no more than the final size from here to `end`,
    /// rounded up to a power of two: `.prefalign`.
    pub fn align_by_size(&mut self, request: Request, end: Label) {
        self.uses.push(Reference {
            at: self.offset(),
            kind: Use::EndOfRequest(self.code.requests.len()),
            label: end,
        });
        self.align(request);
    }

    /// Fills in every use of a label. Fails if one is unbound or out of reach.
    pub fn finish(mut self) -> Result<Cfg, Error> {
        for Reference { at, kind, label } in std::mem::take(&mut self.uses) {
            let target = self.offset_of(label)?;
            let code = &mut self.code;
            match kind {
                Use::Operand => {
                    let inst = Decoder::new(code.arch, &code.bytes)
                        .decode(at)
                        .ok_or(Error::Undecodable(at))?;
                    let field = inst.operand.ok_or(Error::NotRelative(at))?.field;
                    let bytes = &mut code.bytes[at as usize..][..inst.len as usize];
                    field
                        .patch(bytes, i64::from(target) - i64::from(at))
                        .ok_or(Error::OutOfReach(at))?;
                }
                Use::TableEntry { table } => {
                    code.bytes[at as usize..][..4]
                        .copy_from_slice(&target.wrapping_sub(table).to_le_bytes());
                }
                Use::Edge => code.edges.push((at, target)),
                Use::EndOfRequest(index) => {
                    code.requests[index].1.extent = Extent::Proportional(target)
                }
            }
        }
        self.code.whole.sort_by_key(|range| range.start);
        self.code.cold.sort_by_key(|range| range.start);
        Cfg::of(self.code)
    }
}
