//! Machine instructions on virtual registers, as regalloc2 sees them.

use cranelift_codegen::ir::LibCall;
use regalloc2::{Block, InstRange, Operand, PRegSet, RegClass, VReg};

/// A symbol that code refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Symbol {
    Function(u32),
    Data(u32),
    LibCall(LibCall),
    /// A division routine of the C library.
    Division(&'static str),
}

/// A place in a stack frame.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stack {
    /// This far above the stack pointer: an outgoing argument or a stack slot.
    Local(i64),
    /// This far above the caller's stack pointer.
    Incoming(i64),
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// One word. Operand `i` goes in the field at `fields[i]`, if it has one.
    Word {
        bits: u32,
        fields: [Option<u8>; 4],
    },
    /// A memory-format instruction on the frame; its one operand is `ra`.
    Frame {
        bits: u32,
        place: Stack,
    },
    /// Defines the arguments that arrive in registers.
    Arguments,
    Address(Symbol),
    /// With no symbol, the callee is the operand in the procedure register.
    Call(Option<Symbol>),
    Divide(&'static str),
    /// Takes the branch `bits` on its operand, to a trap.
    TrapIf(u32),
    Trap,
    Return,
    Jump,
    /// Takes the branch `bits` on its operand to successor 0, or else goes to successor 1.
    Branch(u32),
    /// Its operand, which is in range, indexes this list of successors.
    Switch(Vec<u32>),
}

#[derive(Clone, Debug)]
pub(crate) struct Inst {
    pub op: Op,
    pub operands: Vec<Operand>,
    pub clobbers: PRegSet,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct MachineBlock {
    pub insts: std::ops::Range<usize>,
    pub parameters: Vec<VReg>,
    pub successors: Vec<Block>,
    pub predecessors: Vec<Block>,
    /// What a [`Op::Jump`] passes. Other terminators pass nothing.
    pub arguments: Vec<VReg>,
    pub is_cold: bool,
}

/// A function, with its blocks in layout order.
#[derive(Debug, Default)]
pub(crate) struct Machine {
    pub insts: Vec<Inst>,
    pub blocks: Vec<MachineBlock>,
    pub registers: usize,
    /// The size of the outgoing arguments and the stack slots.
    pub local_bytes: i64,
}

impl Machine {
    pub fn makes_calls(&self) -> bool {
        self.insts.iter().any(|inst| matches!(inst.op, Op::Call(_)))
    }

    pub fn uses_gp(&self) -> bool {
        self.insts.iter().any(|inst| {
            matches!(inst.op, Op::Address(_) | Op::Call(_) | Op::Divide(_) | Op::Switch(_))
        })
    }
}

impl regalloc2::Function for Machine {
    fn num_insts(&self) -> usize {
        self.insts.len()
    }

    fn num_blocks(&self) -> usize {
        self.blocks.len()
    }

    fn entry_block(&self) -> Block {
        Block::new(0)
    }

    fn block_insns(&self, block: Block) -> InstRange {
        let insts = &self.blocks[block.index()].insts;
        InstRange::new(regalloc2::Inst::new(insts.start), regalloc2::Inst::new(insts.end))
    }

    fn block_succs(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].successors
    }

    fn block_preds(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].predecessors
    }

    fn block_params(&self, block: Block) -> &[VReg] {
        &self.blocks[block.index()].parameters
    }

    fn is_ret(&self, inst: regalloc2::Inst) -> bool {
        matches!(self.insts[inst.index()].op, Op::Return | Op::Trap)
    }

    fn is_branch(&self, inst: regalloc2::Inst) -> bool {
        matches!(self.insts[inst.index()].op, Op::Jump | Op::Branch(_) | Op::Switch(_))
    }

    fn branch_blockparams(&self, block: Block, _: regalloc2::Inst, _: usize) -> &[VReg] {
        &self.blocks[block.index()].arguments
    }

    fn inst_operands(&self, inst: regalloc2::Inst) -> &[Operand] {
        &self.insts[inst.index()].operands
    }

    fn inst_clobbers(&self, inst: regalloc2::Inst) -> PRegSet {
        self.insts[inst.index()].clobbers
    }

    fn num_vregs(&self) -> usize {
        self.registers
    }

    fn spillslot_size(&self, _: RegClass) -> usize {
        1
    }

    fn is_block_cold(&self, block: Block) -> bool {
        self.blocks[block.index()].is_cold
    }
}
