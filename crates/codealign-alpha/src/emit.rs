//! Encodes allocated instructions as machine blocks, with their relocations and unwind rules.

use crate::Error;
use crate::abi::{DIVISION_RETURN, GP, PROCEDURE, RETURN_ADDRESS, SCRATCH, SP, ZERO};
use crate::frame::Frame;
use crate::isa::{self, BUGCHK, JMP, JSR, NEGATED, RA, RET, memory, operate};
use crate::machine::{Inst, Machine, Op, Symbol};
use codealign_core::{Arch, Builder, Cfg, Label};
use gimli::Register;
use gimli::write::CallFrameInstruction as Rule;
use object::elf;
use regalloc2::{Allocation, Block, Edit, Function, InstOrEdit, Output, PReg, RegClass};

const PAGE: i64 = 8192;
/// The `R_ALPHA_LITUSE` addend for a division call, which must not go through a PLT that
/// would change registers.
const LITUSE_JSRDIV: i64 = 6;

/// What a relocation names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Symbol(Symbol),
    /// One of this function's jump tables.
    Table(usize),
    /// Nothing: the addend says it all.
    Addend(i64),
}

/// A function before alignment. Offsets are source offsets.
pub(crate) struct Assembled {
    pub cfg: Cfg,
    pub relocations: Vec<(u32, u32, Target)>,
    /// The targets of each jump table.
    pub tables: Vec<Vec<u32>>,
    /// Each rule holds from the end of the instruction that ends at its offset.
    pub unwind: Vec<(u32, Rule)>,
    pub loads_gp: bool,
}

struct Emitter<'a> {
    machine: &'a Machine,
    allocation: &'a Output,
    frame: Frame,
    builder: Builder,
    /// The block that a jump to each block really goes to, past empty edge blocks.
    destinations: Vec<usize>,
    labels: Vec<Label>,
    trap: Option<Label>,
    relocations: Vec<(u32, u32, Target)>,
    tables: Vec<Vec<Label>>,
    unwind: Vec<(u32, Rule)>,
}

pub(crate) fn assemble(
    machine: &Machine,
    allocation: &Output,
    probes_stack: bool,
) -> Result<Assembled, Error> {
    let mut builder = Builder::new(Arch::Alpha);
    let labels = machine.blocks.iter().map(|_| builder.label()).collect();
    let frame = Frame::new(machine, allocation)?;
    let destinations = thread_jumps(machine, allocation);
    let mut emitter = Emitter {
        machine,
        allocation,
        frame,
        builder,
        destinations,
        labels,
        trap: None,
        relocations: Vec::new(),
        tables: Vec::new(),
        unwind: Vec::new(),
    };
    emitter.prologue(probes_stack);
    let kept: Vec<_> =
        (0..machine.blocks.len()).filter(|&block| emitter.destinations[block] == block).collect();
    for (position, &block) in kept.iter().enumerate() {
        emitter.block(block, kept.get(position + 1).copied())?;
    }
    if let Some(trap) = emitter.trap {
        emitter.builder.bind(trap);
        emitter.word(BUGCHK);
    }

    let Emitter { builder, relocations, tables, unwind, .. } = emitter;
    let offsets =
        |table: &Vec<Label>| table.iter().map(|&label| builder.offset_of(label)).collect();
    let tables = tables.iter().map(offsets).collect::<Result<_, _>>()?;
    Ok(Assembled {
        cfg: builder.finish()?,
        relocations,
        tables,
        unwind,
        loads_gp: machine.uses_gp(),
    })
}

/// Skips each block that only jumps. A cycle of them keeps one, to spin in.
fn thread_jumps(machine: &Machine, allocation: &Output) -> Vec<usize> {
    let mut destinations: Vec<_> = (0..machine.blocks.len()).collect();
    let find = |destinations: &mut [usize], mut block: usize| {
        while destinations[block] != block {
            destinations[block] = destinations[destinations[block]];
            block = destinations[block];
        }
        block
    };
    for (index, block) in machine.blocks.iter().enumerate().skip(1) {
        let is_bare = allocation.block_insts_and_edits(machine, Block::new(index)).count() == 1;
        if is_bare && matches!(machine.insts[block.insts.start].op, Op::Jump) {
            destinations[index] = find(&mut destinations, block.successors[0].index());
        }
    }
    (0..machine.blocks.len()).map(|block| find(&mut destinations, block)).collect()
}

fn number(register: PReg) -> u32 {
    register.hw_enc() as u32
}

/// The quadword load and store for a register's class. They keep all 64 bits of a float.
fn whole_accesses(register: PReg) -> [u32; 2] {
    if register.class() == RegClass::Int {
        [op!("ldq"), op!("stq")]
    } else {
        [op!("ldt"), op!("stt")]
    }
}

fn dwarf(register: PReg) -> Register {
    Register(register.hw_enc() as u16 + if register.class() == RegClass::Int { 0 } else { 32 })
}

impl Emitter<'_> {
    fn word(&mut self, word: u32) {
        self.builder.code(&word.to_le_bytes());
    }

    fn relocated(&mut self, word: u32, kind: u32, target: Target) {
        self.relocations.push((self.builder.offset(), kind, target));
        self.builder.relocated(&word.to_le_bytes(), 0);
    }

    fn branch(&mut self, bits: u32, register: u32, label: Label) {
        self.builder.refer(&(bits | register << RA).to_le_bytes(), label);
    }

    fn rule(&mut self, rule: Rule) {
        self.unwind.push((self.builder.offset(), rule));
    }

    /// A memory-format instruction at any offset from the stack pointer.
    fn on_stack(&mut self, bits: u32, register: u32, offset: i64) -> Result<(), Error> {
        let (high, low) = isa::halves(offset)
            .ok_or_else(|| Error::Unsupported(format!("a stack offset of {offset}")))?;
        if high != 0 {
            self.word(memory(op!("ldah"), SCRATCH, high, SP));
        }
        self.word(memory(bits, register, low, if high == 0 { SP } else { SCRATCH }));
        Ok(())
    }

    fn in_frame(&mut self, bits: u32, register: u32, offset: i64) {
        self.on_stack(bits, register, offset).expect("a frame's size is limited");
    }

    /// Computes gp from `base`, which holds the address of the first of these two words.
    fn load_gp(&mut self, base: u32) {
        self.relocated(memory(op!("ldah"), GP, 0, base), elf::R_ALPHA_GPDISP, Target::Addend(4));
        self.word(memory(op!("lda"), GP, 0, GP));
    }

    fn prologue(&mut self, probes_stack: bool) {
        if self.machine.uses_gp() {
            self.load_gp(PROCEDURE);
        }
        let size = self.frame.size;
        if probes_stack && size > PAGE {
            // Touch each page from the top, so that none skips the guard page.
            let again = self.builder.label();
            self.word(memory(op!("lda"), PROCEDURE, 0, SP));
            self.in_frame(op!("lda"), SCRATCH, -size + PAGE);
            self.builder.bind(again);
            self.word(memory(op!("lda"), PROCEDURE, -PAGE as i16, PROCEDURE));
            self.word(memory(op!("stq"), ZERO, 0, PROCEDURE));
            self.word(operate(op!("cmpult"), SCRATCH, PROCEDURE, 0));
            self.branch(op!("bne"), 0, again);
        }
        if size > 0 {
            self.in_frame(op!("lda"), SP, -size);
            self.rule(Rule::CfaOffset(size as i32));
        }
        for (register, offset) in self.frame.saved.clone() {
            self.in_frame(whole_accesses(register)[1], number(register), offset);
            self.rule(Rule::Offset(dwarf(register), (offset - size) as i32));
        }
        // Callers that share our gp enter at offset 8, so that much at least must stay put.
        self.builder.keep_whole(0..self.builder.offset());
    }

    fn epilogue(&mut self) {
        for (register, offset) in self.frame.saved.clone() {
            self.in_frame(whole_accesses(register)[0], number(register), offset);
        }
        let has_frame = self.frame.size > 0;
        if has_frame {
            self.in_frame(op!("lda"), SP, self.frame.size);
            self.rule(Rule::RememberState);
            self.rule(Rule::CfaOffset(0));
            self.frame
                .saved
                .clone()
                .into_iter()
                .for_each(|(register, _)| self.rule(Rule::Restore(dwarf(register))));
        }
        self.word(operate(RET, ZERO, RETURN_ADDRESS, 0));
        if has_frame {
            self.rule(Rule::RestoreState);
        }
    }

    fn block(&mut self, block: usize, next: Option<usize>) -> Result<(), Error> {
        self.builder.bind(self.labels[block]);
        let machine = self.machine;
        let allocation = self.allocation;
        let successors: Vec<_> = machine
            .block_succs(Block::new(block))
            .iter()
            .map(|successor| self.destinations[successor.index()])
            .collect();
        for item in allocation.block_insts_and_edits(machine, Block::new(block)) {
            match item {
                InstOrEdit::Edit(&Edit::Move { from, to }) => self.copy(from, to),
                InstOrEdit::Inst(inst) => self.instruction(
                    &machine.insts[inst.index()],
                    allocation.inst_allocs(inst),
                    &successors,
                    next,
                )?,
            }
        }
        Ok(())
    }

    fn copy(&mut self, from: Allocation, to: Allocation) {
        let spill = |place: Allocation| {
            self.frame.spill_offset(place.as_stack().expect("what is no register is a spill"))
        };
        match (from.as_reg(), to.as_reg()) {
            (Some(from), Some(to)) if from.class() == RegClass::Int => {
                self.word(operate(op!("or"), ZERO, number(from), number(to)))
            }
            (Some(from), Some(to)) => {
                self.word(operate(op!("cpys"), number(from), number(from), number(to)))
            }
            (Some(from), None) => self.in_frame(whole_accesses(from)[1], number(from), spill(to)),
            (None, Some(to)) => self.in_frame(whole_accesses(to)[0], number(to), spill(from)),
            (None, None) => unreachable!("regalloc2 moves nothing from stack to stack"),
        }
    }

    fn instruction(
        &mut self,
        inst: &Inst,
        places: &[Allocation],
        successors: &[usize],
        next: Option<usize>,
    ) -> Result<(), Error> {
        let register =
            |index: usize| number(places[index].as_reg().expect("every operand is a register"));
        match &inst.op {
            Op::Arguments => {}
            Op::Word { bits, fields } => {
                let filled = fields
                    .iter()
                    .enumerate()
                    .filter_map(|(index, field)| field.map(|field| register(index) << field));
                self.word(filled.fold(*bits, |word, field| word | field));
            }
            Op::Frame { bits, place } => {
                self.on_stack(*bits, register(0), self.frame.offset(*place))?
            }
            Op::Address(symbol) => self.load_address(register(0), *symbol),
            Op::Call(symbol) => {
                let start = self.builder.offset();
                self.call(*symbol, RETURN_ADDRESS, elf::LITUSE_ALPHA_JSR.into());
                self.load_gp(RETURN_ADDRESS);
                self.builder.keep_whole(start..self.builder.offset());
            }
            Op::Divide(routine) => {
                self.call(Some(Symbol::Division(routine)), DIVISION_RETURN, LITUSE_JSRDIV)
            }
            Op::TrapIf(bits) => {
                let trap = *self.trap.get_or_insert_with(|| self.builder.label());
                self.branch(*bits, register(0), trap);
            }
            Op::Trap => self.word(BUGCHK),
            Op::Return => self.epilogue(),
            Op::Jump => self.jump(successors[0], next),
            Op::Branch(bits) => {
                let (bits, taken, other) = if Some(successors[0]) == next {
                    (bits ^ NEGATED, 1, 0)
                } else {
                    (*bits, 0, 1)
                };
                self.branch(bits, register(0), self.labels[successors[taken]]);
                self.jump(successors[other], next);
            }
            Op::Switch(entries) => self.switch(
                register(0),
                entries.iter().map(|&entry| self.labels[successors[entry as usize]]).collect(),
            ),
        }
        Ok(())
    }

    fn load_address(&mut self, register: u32, symbol: Symbol) {
        self.relocated(
            memory(op!("ldq"), register, 0, GP),
            elf::R_ALPHA_LITERAL,
            Target::Symbol(symbol),
        );
    }

    fn call(&mut self, symbol: Option<Symbol>, link: u32, usage: i64) {
        let jump = operate(JSR, link, PROCEDURE, 0);
        let Some(symbol) = symbol else { return self.word(jump) };
        self.load_address(PROCEDURE, symbol);
        self.relocated(jump, elf::R_ALPHA_LITUSE, Target::Addend(usage));
    }

    fn jump(&mut self, target: usize, next: Option<usize>) {
        if Some(target) != next {
            self.branch(op!("br"), ZERO, self.labels[target]);
        }
    }

    /// As GCC does it: the table is read-only data, and holds offsets from gp.
    fn switch(&mut self, index: u32, targets: Vec<Label>) {
        let table = Target::Table(self.tables.len());
        self.relocated(memory(op!("ldah"), SCRATCH, 0, GP), elf::R_ALPHA_GPRELHIGH, table);
        self.word(operate(op!("s4addq"), index, SCRATCH, SCRATCH));
        self.relocated(memory(op!("ldl"), SCRATCH, 0, SCRATCH), elf::R_ALPHA_GPRELLOW, table);
        self.word(operate(op!("addq"), GP, SCRATCH, SCRATCH));
        self.builder.indirect_jump(&operate(JMP, ZERO, SCRATCH, 0).to_le_bytes(), &targets);
        self.tables.push(targets);
    }
}
