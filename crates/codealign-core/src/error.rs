//! Why a function could not be aligned.

use crate::boundary::Boundary;
use crate::limits::{MAX_FUNCTION_BYTES, MAX_OUTPUT_BYTES};

/// Why a function could not be aligned. Offsets are into the source.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes at this offset are no instruction.
    #[error("no instruction decodes at offset {0:#x}")]
    Undecodable(u32),
    /// A target, label or range of data names a place inside an instruction or outside the code.
    #[error("offset {0:#x} is not the start of an instruction")]
    Misplaced(u32),
    /// The instruction here names a place outside the function, with no relocation.
    #[error("the instruction at offset {0:#x} leaves the function without a relocation")]
    Escapes(u32),
    /// An indirect jump here may go anywhere.
    #[error(
        "the indirect jump at offset {0:#x} is no jump table, tail call or stack switch of a known shape"
    )]
    ComputedJump(u32),
    /// The jump table here has no certain end.
    #[error("the end of the jump table at offset {0:#x} is unknown")]
    UnboundedTable(u32),
    /// The instruction here has no form that reaches its target.
    #[error("the instruction at offset {0:#x} cannot reach its target")]
    OutOfReach(u32),
    /// A request names a place where nothing may be inserted.
    #[error("the alignment requested at offset {0:#x} is inside a sequence that must stay whole")]
    SplitsSequence(u32),
    /// A fill pattern is not made of whole instructions.
    #[error("the fill requested at offset {0:#x} is not made of whole instructions")]
    PartialFill(u32),
    /// [`Builder::refer`](crate::Builder::refer) got an instruction that names no place.
    #[error("the instruction at offset {0:#x} has no pc-relative operand")]
    NotRelative(u32),
    /// A label was used but never bound.
    #[error("label {0} was never bound")]
    UnboundLabel(u32),
    /// The rules were resolved for another architecture than the code's.
    #[error("the policy was resolved for another architecture")]
    WrongArch,
    /// Under `--strict`, `-ffit-loops` found no way to fit the loop at this output offset.
    #[error("no padding can fit the loop at offset {0:#x}")]
    NoRoom(u32),
    /// Probes were asked for, and would spoil the code or do not exist for its target.
    #[error("it cannot be counted: its target has no probe, or its host has not allowed one")]
    CannotCount,
    /// The function needs a boundary above [`Boundary::MAX`].
    #[error("it needs a boundary above {} bytes", Boundary::MAX)]
    OverAligned,
    /// The source is over [`MAX_FUNCTION_BYTES`].
    #[error("the function is over the limit of {} MiB", MAX_FUNCTION_BYTES >> 20)]
    TooLarge,
    /// The padded code would be over [`MAX_OUTPUT_BYTES`].
    #[error("padding would take the function over the limit of {} MiB", MAX_OUTPUT_BYTES >> 20)]
    OutputTooLarge,
    /// The padded code would be longer than its unwind rules can say.
    #[error("padding would take the function past the size that its unwind rules can describe")]
    TooLargeToUnwind,
    /// The checker refused the output.
    #[error("the checker refused the output: {0}")]
    Check(#[from] CheckError),
}

/// Why the checker refused some output. Offsets are into the source.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CheckError {
    /// An instruction or datum changed, went missing or was added.
    #[error("the code at offset {0:#x} changed")]
    Changed(u32),
    /// Control or a distance leads to something other than its old target.
    #[error("the code at offset {0:#x} lost its target")]
    WrongTarget(u32),
    /// Control can reach data, or fill that is not NOPs.
    #[error("control can reach bytes at offset {0:#x} that are not code")]
    RunsIntoData(u32),
    /// Where an indirect jump may go is not known.
    #[error("the indirect jump at offset {0:#x} may go anywhere")]
    UnknownJump(u32),
    /// Something lies inside a sequence that must stay whole.
    #[error("the sequence at offset {0:#x} is split")]
    SplitSequence(u32),
    /// Blocks changed places where they may not, or where the offset map does not say so.
    #[error("the block at offset {0:#x} is out of its order")]
    Reordered(u32),
    /// A probe was not asked for, could do harm, or would not be pointed at a counter.
    #[error("its probes are not as they must be")]
    Probes,
    /// A boundary was not met.
    #[error("the boundary asked for at offset {0:#x} is not met")]
    MissedBoundary(u32),
    /// A piece of metadata is no longer on its instruction, or never was on one.
    #[error("the metadata at offset {0:#x} is not on its instruction")]
    MovedMetadata(u32),
    /// With its moves elided, an instruction, a callee or the caller may find another value.
    #[error("the code at offset {0:#x} may find another value")]
    OtherValue(u32),
    /// A stack slot whose moves were elided may be seen in some other way.
    #[error("the code at offset {0:#x} may share a stack slot that was taken to be private")]
    SharedSlot(u32),
    /// The stack pointer cannot be followed.
    #[error("the frame at offset {0:#x} is not understood")]
    UnknownFrame(u32),
}
