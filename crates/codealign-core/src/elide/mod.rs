//! Removes the copies, spills and reloads that register allocation left and nothing needs.
//!
//! A target's [`Machine`] reads the function into a [`Program`], in which instructions read and write *locations*:
//! the general registers, and the stack slots that nothing else can see. Four steps then edit that:
//!
//! 1. [`values`] finds which locations are equal. It drops a move to where its value already is, and reads each
//!    operand from the register that has had the value longest.
//! 2. [`liveness`] drops the moves that nothing reads any more, and folds a reload into its one use.
//! 3. [`webs`] computes a value straight into the register that it is copied to.
//! 4. [`sink`] takes a move past a branch, to the one successor that needs it.
//!
//! Each keeps the same thing true, which is why the whole is right: every instruction that is no move stays, in its
//! order, and reads the values that it read. So it writes, branches and traps as it did. A call or a return is such
//! an instruction, and reads every register that its convention lets anyone look at. Memory other than the private
//! slots is never reasoned about, and nothing is ever learnt from a branch.
//!
//! None of this is trusted. [`check::moves`](crate::check) proves it again from the bytes, and where it cannot, the
//! function is laid out with its moves as they were.

mod assemble;
mod liveness;
mod program;
mod sink;
mod values;
mod webs;
mod x86_64;

use crate::cfg::Cfg;
use crate::edit_map::Elision;
use crate::frame::{Frame, Registers};
use crate::report::Edit;
use program::{Instruction, Program};

/// Why a function keeps its moves.
pub(crate) type Refusal = &'static str;

/// What a target must tell the steps.
trait Machine {
    /// Makes `program` the function in `cfg`, whose blocks run as often as `weights` say.
    fn read(
        &mut self,
        cfg: &Cfg,
        frame: &Frame,
        weights: &[f32],
        program: &mut Program,
    ) -> Result<(), Refusal>;

    /// The registers that are locations, in the function last read.
    fn readable_registers(&self) -> Registers;

    /// Whether an operand of `instruction` that is read may be a slot.
    fn takes_slot(&self, instruction: &Instruction, operand: usize) -> bool;

    /// The source offset of `instruction`.
    fn offset_of(&self, instruction: &Instruction) -> u32;

    /// Appends the bytes of the instruction at `index` of `run`. A distance in them is still the source's.
    fn write(
        &mut self,
        cfg: &Cfg,
        program: &Program,
        run: &[Instruction],
        index: usize,
        bytes: &mut Vec<u8>,
    ) -> Result<(), Refusal>;

    /// Appends an instruction that does nothing: a jump to its own end, or else the shortest that there is.
    fn write_idle(&self, is_jump: bool, bytes: &mut Vec<u8>);

    /// How far the stack pointer is below the frame pointer, where the slots are used.
    fn frame_size(&self) -> u32;
}

/// Working memory, and what was made of the last function.
#[derive(Debug, Default)]
pub(crate) struct Elider {
    machine: x86_64::X86_64,
    program: Program,
    values: values::Values,
    liveness: liveness::Liveness,
    webs: webs::Webs,
    sinker: sink::Sinker,
    /// The edited function, whose blocks and edges have the source's ids.
    pub cfg: Cfg,
    /// What was done, by offsets in that.
    pub edits: Vec<Edit>,
    pub elided_moves: u32,
}

impl Elider {
    /// Edits the function in `cfg`. The result lacks its code, which is that of [`cfg`](Self::cfg).
    ///
    /// A block must keep some instruction. If `drops_jumps`, one that has lost all gets a jump to the next.
    pub fn elide(
        &mut self,
        cfg: &Cfg,
        frame: &Frame,
        weights: &[f32],
        drops_jumps: bool,
    ) -> Result<Elision, Refusal> {
        let Self { machine, program, values, liveness, webs, sinker, .. } = self;
        machine.read(cfg, frame, weights, program)?;
        values.propagate(program, machine);
        liveness.prune(program, machine);
        webs.coalesce(program, liveness);
        liveness.solve(program);
        sinker.sink(program, liveness);
        self.assemble(cfg, drops_jumps)
    }
}
