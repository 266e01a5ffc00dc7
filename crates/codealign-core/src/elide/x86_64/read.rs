//! Reads a function into a [`Program`].

use super::opcodes::Opcode;
use super::stack::{growth, sets_from_other};
use super::{BASE, Decoded, INDEX, X86_64, number_of};
use crate::cfg::{Block, Cfg, EdgeKind, Terminator};
use crate::code::DataKind;
use crate::elide::Refusal;
use crate::elide::program::{
    Access, FlagUse, Instruction, Kind, Location, Operand, Program, Width,
};
use crate::frame::{Frame, Registers};
use crate::ids::{BlockId, refill};
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

const UNUSUAL_FRAME: Refusal = "it moves the stack pointer in an unusual way";
const UNUSUAL_INSTRUCTION: Refusal = "it has an instruction that is not understood";

/// The size of the frame that the prologue makes, and the offset at which it has made it.
fn read_prologue(cfg: &Cfg) -> Result<(u32, u32), Refusal> {
    let code = &cfg.source;
    let prologue = code.slice(0..code.probes_from.unwrap_or(0).min(code.size()));
    let mut size = 0;
    let mut made_at = 0;
    for instruction in Decoder::new(64, prologue, DecoderOptions::NONE) {
        if instruction.is_jcc_short_or_near() && instruction.near_branch_target() < instruction.ip()
        {
            return Err("it probes its stack in a loop");
        }
        if let Some(growth) = growth(&instruction) {
            size += growth;
            made_at = instruction.next_ip() as u32;
        }
        if sets_from_other(&instruction, Register::RBP) {
            size = 0;
        }
    }
    Ok((u32::try_from(size).map_err(|_| UNUSUAL_FRAME)?, made_at))
}

/// Where the instructions that read the table after `block` start, if there is one.
fn dispatch_start(cfg: &Cfg, block: BlockId) -> Option<u32> {
    let table =
        cfg.blocks.get(block.next().index()).filter(|it| it.data == Some(DataKind::Table))?;
    let before = cfg.fixups.partition_point(|fixup| fixup.at < table.start);
    cfg.fixups[..before].last().map(|address| address.at.0)
}

impl X86_64 {
    /// Decodes every instruction, and notes how it uses the stack.
    pub(super) fn decode(
        &mut self,
        cfg: &Cfg,
        frame: &Frame,
        weights: &[f32],
    ) -> Result<(), Refusal> {
        let code = &cfg.source;
        let names_code = |target: u32| cfg.instructions.contains(target);
        if cfg.fixups.iter().any(|fixup| names_code(fixup.target.0)) {
            return Err("it takes the address of its own code");
        }
        let prologue_end = code.probes_from.unwrap_or(0);
        let (size, made_at) = read_prologue(cfg)?;
        self.saves = made_at..prologue_end;
        self.stack.begin(size, frame);
        self.decoded.clear();
        let mut decoder = Decoder::new(64, &code.bytes, DecoderOptions::NONE);
        let mut relocations = code.relocations.iter().copied().peekable();
        for (id, block) in
            BlockId::all(cfg.blocks.len()).zip(&cfg.blocks).filter(|(_, it)| it.is_code())
        {
            decoder.set_position(block.start.0 as usize).map_err(|_| UNUSUAL_INSTRUCTION)?;
            decoder.set_ip(block.start.0.into());
            let dispatch = dispatch_start(cfg, id).unwrap_or(u32::MAX);
            let mut has_frame = true;
            let mut follows_call = false;
            while decoder.ip() < block.end.0.into() {
                let instruction = decoder.decode();
                if instruction.is_invalid() {
                    return Err(UNUSUAL_INSTRUCTION);
                }
                let at = instruction.ip() as u32;
                let end = instruction.next_ip() as u32;
                let opcode = self.opcodes.of(&instruction);
                let mut is_pinned = at < prologue_end
                    || at >= dispatch
                    || cfg.glued.contains(at + 1)
                    || instruction.is_ip_rel_memory_operand();
                while relocations.next_if(|&field| field < end).is_some() {
                    is_pinned = true;
                }
                let mut is_in_body = has_frame && at >= prologue_end;
                if is_in_body && let Some(growth) = growth(&instruction) {
                    match u32::try_from(growth) {
                        Ok(popped) if follows_call => self.stack.share(0, popped),
                        Ok(_) => return Err(UNUSUAL_FRAME),
                        Err(_) => has_frame = false,
                    }
                    is_pinned |= follows_call && growth > 0;
                    is_in_body = false;
                } else if is_in_body && sets_from_other(&instruction, Register::RSP) {
                    has_frame = false;
                    is_in_body = false;
                } else if is_in_body
                    && self.stack.size == 0
                    && sets_from_other(&instruction, Register::RBP)
                {
                    // The prologue has made room for a tail call's arguments.
                    is_pinned = true;
                } else if is_in_body {
                    self.note_stack_use(&instruction, &opcode, weights[id.index()], frame);
                }
                follows_call = instruction.mnemonic() == Mnemonic::Call;
                self.decoded.push(Decoded { instruction, is_pinned, is_in_body });
            }
        }
        Ok(())
    }

    #[inline]
    fn note_stack_use(
        &mut self,
        instruction: &iced_x86::Instruction,
        opcode: &Opcode,
        weight: f32,
        frame: &Frame,
    ) {
        let memory =
            (0..instruction.op_count()).find(|&it| instruction.op_kind(it) == OpKind::Memory);
        let only_loads = memory.is_some_and(|it| opcode.accesses[it as usize] == Access::Read);
        self.stack.note(instruction, only_loads, weight, frame);
    }

    pub(super) fn make_runs(
        &mut self,
        cfg: &Cfg,
        frame: &Frame,
        weights: &[f32],
        program: &mut Program,
    ) -> Result<(), Refusal> {
        refill(&mut self.first_runs, cfg.blocks.len(), u32::MAX);
        let handlers = &cfg.source.edges;
        let mut next_handler = 0;
        let mut origin = 0;
        let mut written = 0;
        let mut run = 0;
        let mut goes_on = false;
        // Until every block has its run, a successor is the id of a block.
        let mut guarded_calls = Vec::new();
        for (id, block) in
            BlockId::all(cfg.blocks.len()).zip(&cfg.blocks).filter(|(_, it)| it.is_code())
        {
            let weight = weights[id.index()];
            if !goes_on {
                run = program.start_run(id, weight, !self.decoded[origin].is_pinned) as usize;
            }
            self.first_runs[id.index()] = run as u32;
            while let Some(decoded) =
                self.decoded.get(origin).filter(|it| it.instruction.ip() < block.end.0.into())
            {
                let end = decoded.instruction.next_ip() as u32;
                let count =
                    handlers[next_handler..].iter().take_while(|&&(from, _)| from <= end).count();
                let instruction =
                    self.translate(origin, count > 0, frame).ok_or(UNUSUAL_INSTRUCTION)?;
                written |= instruction.accesses().writes.registers(program.registers);
                program.runs_mut()[run].instructions.push(instruction);
                origin += 1;
                if count > 0 {
                    let own = handlers[next_handler..][..count].iter();
                    let blocks = own.map(|&(_, handler)| cfg.starts.rank(handler) as u32);
                    program.runs_mut()[run].successors.extend(blocks);
                    guarded_calls.push(run);
                    next_handler += count;
                    run = program.start_run(id, weight, false) as usize;
                }
            }
            goes_on = runs_on(cfg, id, block);
            let last = &mut program.runs_mut()[run];
            last.ends_in_jump = matches!(block.terminator, Terminator::Jumps(_));
            if !goes_on {
                let edges = cfg.edges[cfg.edges_of(id)].iter();
                let onward =
                    edges.filter(|it| it.kind != EdgeKind::Hidden && !cfg.is_trap_stub(it.to));
                last.successors.extend(onward.map(|edge| edge.to.0));
                // A sequence's branch back to its own start has no edge.
                if let Terminator::Branches { taken, .. } = block.terminator
                    && !cfg.is_trap_stub(taken)
                    && !last.successors.contains(&taken.0)
                {
                    last.successors.push(taken.0);
                }
            }
        }
        for run in program.runs_mut() {
            for successor in &mut run.successors {
                *successor = self.first_runs[*successor as usize];
            }
        }
        for run in guarded_calls {
            program.runs_mut()[run].successors.push(run as u32 + 1);
        }
        program.writable = self.followed & (written | !frame.conventions.preserved);
        program.finish();
        self.drop_unseen_adjustments(program);
        Ok(())
    }

    /// An epilogue frees the frame, and then sets the stack pointer anyway.
    fn drop_unseen_adjustments(&self, program: &mut Program) {
        for run in program.runs_mut().iter_mut().filter(|run| run.successors.is_empty()) {
            let decoded = |instruction: &Instruction| &self.decoded[instruction.origin as usize];
            let restores =
                |it: &Instruction| sets_from_other(&decoded(it).instruction, Register::RSP);
            let Some(restore) = run.instructions.iter().rposition(restores) else { continue };
            let frees = restore.checked_sub(1).filter(|&before| {
                growth(&decoded(&run.instructions[before]).instruction).is_some_and(|it| it < 0)
            });
            let needless = if self.stack.size == 0 { Some(restore) } else { frees };
            if let Some(instruction) = needless.map(|index| &mut run.instructions[index])
                && !decoded(instruction).is_pinned
            {
                instruction.elide();
            }
        }
    }

    #[inline]
    fn register(&self, register: Register) -> Option<Location> {
        if !register.is_gpr() {
            return None;
        }
        Some(number_of(register)).filter(|number| self.followed >> number & 1 == 1)
    }

    /// Fails for an instruction whose effects are not known.
    #[inline]
    fn translate(&self, origin: usize, has_handlers: bool, frame: &Frame) -> Option<Instruction> {
        let Decoded { instruction: decoded, is_pinned, is_in_body } = self.decoded[origin];
        let opcode = self.opcodes.known(&decoded);
        let mut instruction = Instruction::new(origin as u32, Kind::Other);
        instruction.flags = opcode.flags;
        // With a REX prefix, the numbers of `ah` to `bh` mean other registers.
        let has_high_byte = (0..decoded.op_count())
            .any(|it| (Register::AH..=Register::BH).contains(&decoded.op_register(it)));
        let is_fixed = is_pinned || has_high_byte || !is_in_body;
        let has_slots = is_in_body || self.saves.contains(&(decoded.ip() as u32));
        for field in 0..decoded.op_count() as u8 {
            let access = opcode.accesses[usize::from(field)];
            match decoded.op_kind(field.into()) {
                OpKind::Register => {
                    let register = decoded.op_register(field.into());
                    let Some(location) = self.register(register) else { continue };
                    let is_written = access != Access::Read;
                    let (access, width) = match register.size() {
                        1 | 2 if is_written => (Access::Merge, Width::Low),
                        _ if is_written && opcode.may_not_write => (Access::Modify, Width::Whole),
                        8 => (access, Width::Whole),
                        _ => (access, Width::Low),
                    };
                    let is_fixed = is_fixed
                        || opcode.fixed_operands >> field & 1 == 1
                        || (opcode.is_irregular && is_written);
                    instruction.add(Operand { location, width, access, is_fixed, field })?;
                }
                OpKind::Memory => match self.stack.location_of(&decoded) {
                    Some(location) if has_slots => {
                        let width = if decoded.memory_size().size() > 4 {
                            Width::Whole
                        } else {
                            Width::Low
                        };
                        let is_fixed = is_fixed || opcode.memory_operand != Some(field);
                        instruction.add(Operand { location, width, access, is_fixed, field })?;
                    }
                    _ => {
                        let width = if decoded.code() == Code::Lea_r32_m {
                            Width::Low
                        } else {
                            Width::Whole
                        };
                        for (field, register) in
                            [(BASE, decoded.memory_base()), (INDEX, decoded.memory_index())]
                        {
                            if let Some(location) = self.register(register) {
                                instruction.add(Operand {
                                    location,
                                    width,
                                    access: Access::Read,
                                    is_fixed,
                                    field,
                                })?;
                            }
                        }
                    }
                },
                _ => {}
            }
        }
        if opcode.is_irregular {
            self.add_implicit_registers(&decoded, &mut instruction);
        }
        self.add_convention(&decoded, has_handlers, frame, &mut instruction)?;
        // Its bytes do not say what a relocated constant is.
        if !is_pinned || decoded.code() != Code::Mov_r64_imm64 {
            recognise_move(&decoded, &mut instruction);
        }
        if instruction.kind != Kind::Other
            && frame.traps.binary_search(&(decoded.ip() as u32)).is_ok()
        {
            instruction.operands_mut().iter_mut().for_each(|operand| operand.is_fixed = true);
        }
        Some(instruction)
    }

    #[cold]
    fn add_implicit_registers(
        &self,
        decoded: &iced_x86::Instruction,
        instruction: &mut Instruction,
    ) {
        /// All that such an instruction may imply: `rax`, `rcx`, `rdx` and `rbx`.
        const IMPLIED: Registers = 0xf;
        let mut factory = InstructionInfoFactory::new();
        for used in factory.info(decoded).used_registers() {
            let Some(register) = self.register(used.register()) else { continue };
            let bit = 1 << register;
            let is_written = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
            if used.access() != OpAccess::Write || used.register().size() < 4 {
                instruction.implicit_reads |= if is_written { bit } else { bit & IMPLIED };
            }
            if is_written {
                instruction.implicit_writes |= bit;
            }
        }
    }

    #[inline]
    fn add_convention(
        &self,
        decoded: &iced_x86::Instruction,
        has_handlers: bool,
        frame: &Frame,
        instruction: &mut Instruction,
    ) -> Option<()> {
        let conventions = &frame.conventions;
        let Decoded { is_pinned, is_in_body, .. } = self.decoded[instruction.origin as usize];
        match decoded.flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch | FlowControl::Exception => {}
            FlowControl::Call | FlowControl::IndirectCall
                if decoded.mnemonic() == Mnemonic::Call =>
            {
                let effect = if has_handlers { conventions.guarded_call } else { conventions.call };
                instruction.implicit_reads = effect.reads;
                instruction.implicit_writes = effect.writes;
            }
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                if !is_in_body && (is_pinned || decoded.op0_kind() != OpKind::NearBranch64) {
                    instruction.implicit_reads = conventions.call.reads | conventions.preserved;
                }
            }
            FlowControl::Return => {
                instruction.implicit_reads = conventions.results | conventions.preserved
            }
            _ => return None,
        }
        Some(())
    }
}

/// Whether the run of `block` goes on into the next block, since the branch between them leads only to a trap.
fn runs_on(cfg: &Cfg, id: BlockId, block: &Block) -> bool {
    matches!(block.terminator, Terminator::Branches { taken, .. } if cfg.is_trap_stub(taken))
        && cfg.blocks.get(id.next().index()).is_some_and(|next| next.is_code() && !next.is_target)
}

#[inline]
fn recognise_move(decoded: &iced_x86::Instruction, instruction: &mut Instruction) {
    let operands = instruction.operands();
    if operands.iter().zip(0..).any(|(operand, field)| operand.field != field) {
        return;
    }
    match (decoded.code(), operands) {
        (
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64 | Code::Mov_r32_rm32 | Code::Mov_rm32_r32,
            [_, _],
        ) => instruction.kind = Kind::Copy,
        (Code::Mov_r32_imm32 | Code::Mov_rm32_imm32, [_]) => {
            instruction.kind = Kind::Constant(decoded.immediate32().into())
        }
        (Code::Mov_r64_imm64 | Code::Mov_rm64_imm32, [_]) => {
            instruction.kind = Kind::Constant(decoded.immediate(1))
        }
        (
            Code::Xor_r32_rm32 | Code::Xor_rm32_r32 | Code::Xor_r64_rm64 | Code::Xor_rm64_r64,
            [first, second],
        ) if first.location == second.location => {
            debug_assert_eq!(instruction.flags, FlagUse::Replaces);
            instruction.operands_mut()[0].access = Access::Write;
            instruction.keep_only_destination(Kind::Constant(0));
        }
        _ => {}
    }
}
