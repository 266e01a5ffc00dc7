//! Follows control through the source, holds each instruction against its image, and writes down the steps
//! that [`flow`](super::flow) runs.

use super::Case;
use super::flow::{Part, Place, Program, REGISTERS, Step, Stretch, Value, Version, ZERO};
use super::instruction::{Locations, Move, Opcode, Opcodes, Parts, Stack};
use crate::code::{Code, DataKind};
use crate::edit_map::Image;
use crate::error::CheckError;
use crate::frame::Registers;
use crate::ids::refill;
use crate::offset_set::OffsetSet;
use crate::offsets::Side;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;

/// The set of slots is a `u128`.
const MOST_SLOTS: usize = 128 - REGISTERS;

#[derive(Debug, Default)]
pub(super) struct Pairing {
    pub program: Program,
    /// The source offsets of the paired instructions.
    pub paired: OffsetSet,
    /// Where stretches start, so that a stretch's index is its start's rank.
    starts: OffsetSet,
    /// The frame at the start of each stretch that control reaches.
    stacks: Vec<Option<Stack>>,
    pending: Vec<u32>,
    /// The bytes of the instructions that must stay just as they are.
    pinned: OffsetSet,
    opcodes: Opcodes,
    constants: hashbrown::HashMap<u32, Value, foldhash::fast::FixedState>,
}

/// What has been seen of the locations, each as a bit.
#[derive(Default)]
struct Usage {
    written_by_source: u128,
    written_by_edited: u128,
    written_by_prologue: u128,
    read_by_source: u128,
    /// The most bytes of arguments that a callee pops.
    popped: u32,
}

struct Walk<'a> {
    case: Case<'a>,
    pairing: &'a mut Pairing,
    locations: Locations<'a>,
    source: Decoder<'a>,
    edited: Decoder<'a>,
    prologue_end: u32,
    usage: Usage,
    /// The source offset of the instruction in hand, and the frame that it finds.
    at: u32,
    stack: Stack,
    /// Whether that instruction takes back the arguments that the call before it has popped.
    restores_arguments: bool,
}

impl Pairing {
    pub fn make(&mut self, case: Case) -> Result<(), CheckError> {
        let Case { source, frame, elision, .. } = case;
        if elision.slots.len() > MOST_SLOTS {
            return Err(CheckError::SharedSlot(0));
        }
        self.begin(case);
        let mut walk = Walk {
            case,
            pairing: self,
            locations: Locations {
                reserved: frame.conventions.reserved,
                slots: &elision.slots,
                frame_size: elision.frame_size,
                first_private: frame.first_private,
                only_compares_stack_pointer: frame.only_compares_stack_pointer,
            },
            // AMD takes a branch with an operand-size prefix for one of 16 bits, which nothing here accepts.
            source: Decoder::new(64, &source.bytes, DecoderOptions::AMD),
            edited: Decoder::new(64, &elision.code.bytes, DecoderOptions::AMD),
            prologue_end: source.probes_from.unwrap_or(0),
            usage: Usage::default(),
            at: 0,
            stack: Stack::Entered,
            restores_arguments: false,
        };
        walk.enter(0)?;
        while let Some(start) = walk.pairing.pending.pop() {
            walk.follow_stretch(start)?;
        }
        walk.check_usage()
    }

    /// Whether a jump or an unwinder may go to this source offset, with all proved that follows.
    pub fn is_entered_at(&self, offset: u32) -> bool {
        self.starts.contains(offset) && self.stacks[self.starts.rank(offset)].is_some()
    }

    fn begin(&mut self, Case { source, inventory, elision, .. }: Case) {
        for set in [&mut self.paired, &mut self.starts, &mut self.pinned] {
            set.reset(source.size());
        }
        self.starts.insert(0);
        for naming in inventory.namings.iter().filter(|it| it.runs) {
            self.starts.insert(naming.target.0);
        }
        for table in &inventory.tables {
            let cases =
                table.clone().step_by(4).filter_map(|at| source.table_entry(table.start, at));
            cases.for_each(|case| self.starts.insert(case));
        }
        source.edges.iter().for_each(|&(_, handler)| self.starts.insert(handler));
        self.starts.index();
        let stretches = self.starts.rank(source.size()) + 1;
        refill(&mut self.stacks, stretches, None);
        refill(&mut self.program.stretches, stretches, Stretch::default());
        self.program.steps.clear();
        self.program.slots = elision.slots.len();
        self.pending.clear();
        self.constants.clear();
        self.constants.insert(0, ZERO);

        let prologue = 0..source.probes_from.unwrap_or(0);
        let dispatches =
            inventory.dispatches.iter().map(|it| it.at.0..inventory.tables[it.table].start);
        for range in inventory.whole.iter().cloned().chain(dispatches).chain([prologue]) {
            self.pinned.insert_all(range.start..range.end.min(source.size()));
        }
    }
}

fn decode(decoder: &mut Decoder, at: u32) -> Option<Instruction> {
    decoder.set_position(at as usize).ok()?;
    decoder.set_ip(at.into());
    Some(decoder.decode()).filter(|instruction| !instruction.is_invalid())
}

/// The bytes that `instruction` moves the stack pointer down by, if it adds or subtracts a constant.
fn stack_growth(instruction: &Instruction) -> Option<i64> {
    let is_adjustment = instruction.op0_register() == Register::RSP
        && matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64);
    match instruction.mnemonic() {
        Mnemonic::Sub if is_adjustment => Some(instruction.immediate(1) as i64),
        Mnemonic::Add if is_adjustment => Some(-(instruction.immediate(1) as i64)),
        _ => None,
    }
}

fn copies(instruction: &Instruction, to: Register, from: Register) -> bool {
    instruction.mnemonic() == Mnemonic::Mov
        && instruction.op0_register() == to
        && instruction.op1_register() == from
}

impl Walk<'_> {
    #[inline]
    fn push(&mut self, step: Step) {
        self.pairing.program.steps.push((step, self.at));
    }

    fn changed(&self) -> CheckError {
        CheckError::Changed(self.at)
    }

    /// Notes one more way into the stretch at `start`, and returns its index.
    fn enter(&mut self, start: u32) -> Result<u32, CheckError> {
        let Pairing { starts, stacks, pending, program, .. } = &mut *self.pairing;
        if !starts.contains(start) {
            return Err(CheckError::WrongTarget(self.at));
        }
        let stretch = starts.rank(start);
        program.stretches[stretch].ways_in += 1;
        match stacks[stretch].replace(self.stack) {
            None => pending.push(start),
            Some(known) if known != self.stack => return Err(CheckError::UnknownFrame(self.at)),
            Some(_) => {}
        }
        Ok(stretch as u32)
    }

    fn leave_for(&mut self, target: u32) -> Result<(), CheckError> {
        const UD2: &[u8] = &[0x0f, 0x0b];
        let Case { source, elision, .. } = self.case;
        let image = elision.map.image_of(target);
        let only_traps = source.bytes.get(target as usize..).is_some_and(|it| it.starts_with(UD2))
            && image.source == target
            && image.landing == image.start
            && elision.code.slice(image.landing..image.end) == UD2;
        if only_traps {
            // It reads no value, and so needs none from the many branches to it.
            self.pairing.paired.insert(target);
            return Ok(());
        }
        let stretch = self.enter(target)?;
        self.push(Step::Leave(stretch));
        Ok(())
    }

    fn follow_stretch(&mut self, start: u32) -> Result<(), CheckError> {
        let stretch = self.pairing.starts.rank(start);
        let first_step = self.pairing.program.steps.len();
        self.stack = self.pairing.stacks[stretch].ok_or(self.changed())?;
        self.at = start;
        let images = self.case.elision.map.images_from(start);
        for &[image, next] in images.array_windows() {
            let old = decode(&mut self.source, self.at).ok_or(self.changed())?;
            if image.source != self.at || u64::from(next.source) != old.next_ip() {
                return Err(self.changed());
            }
            if !self.follow_instruction(&old, image)? {
                break;
            }
            self.at = next.source;
            if !self.case.inventory.starts.contains(self.at) {
                return Err(CheckError::RunsIntoData(self.at));
            }
            if self.pairing.starts.contains(self.at) {
                if self.restores_arguments {
                    return Err(CheckError::UnknownFrame(self.at));
                }
                self.leave_for(self.at)?;
                break;
            }
        }
        let program = &mut self.pairing.program;
        program.stretches[stretch].steps = first_step..program.steps.len();
        Ok(())
    }

    /// Returns whether control can go on to the next instruction.
    #[inline]
    fn follow_instruction(&mut self, old: &Instruction, image: Image) -> Result<bool, CheckError> {
        let Case { source, frame, inventory, elision } = self.case;
        let bytes = self.at..old.next_ip() as u32;
        let is_relocated = inventory.relocated.contains_any(bytes.clone());
        let is_pinned =
            is_relocated || self.restores_arguments || self.pairing.pinned.contains(self.at);
        if image.landing < image.start {
            if is_pinned {
                return Err(CheckError::SplitSequence(self.at));
            }
            self.run_edited_moves(image.landing..image.start)?;
        }
        let is_same = source.slice(bytes) == elision.code.slice(image.start..image.end);
        if let Some(found) = self.locations.as_move(old, self.stack)
            && !is_relocated
        {
            self.run_move(found, Version::Source);
            if is_pinned || frame.traps.binary_search(&self.at).is_ok() {
                if !is_same {
                    return Err(self.changed());
                }
                self.pairing.paired.insert(self.at);
            }
            if is_same {
                self.run_move(found, Version::Edited);
            } else {
                self.run_edited_moves(image.start..image.end)?;
            }
            return Ok(true);
        }
        if image.start == image.end && !is_pinned && self.is_unseen_adjustment(old) {
            self.push(Step::ForgetFlags);
            return Ok(true);
        }

        self.pairing.paired.insert(self.at);
        let opcode = self.pairing.opcodes.of(old);
        let names_a_place = !is_relocated
            && (old.is_ip_rel_memory_operand() || old.op0_kind() == OpKind::NearBranch64);
        let parts = self.take_apart(old, &opcode)?;
        if is_same && !names_a_place {
            self.pair(&parts, &parts, &opcode)?;
        } else {
            let new = decode(&mut self.edited, image.start).ok_or(self.changed())?;
            let new_parts = self.take_apart(&new, &opcode)?;
            let may_differ = !is_pinned
                || (names_a_place && old.len() == new.len() && parts.uses() == new_parts.uses());
            if new.next_ip() != u64::from(image.end)
                || new_parts.shape != parts.shape
                || !may_differ
            {
                return Err(self.changed());
            }
            if names_a_place {
                self.check_target(old, &new)?;
            }
            self.pair(&parts, &new_parts, &opcode)?;
        }
        self.follow_frame(old, &parts, &opcode)?;
        self.follow_control(old, is_relocated)
    }

    #[inline]
    fn take_apart(&self, instruction: &Instruction, opcode: &Opcode) -> Result<Parts, CheckError> {
        let parts = self.locations.take_apart(instruction, opcode, self.stack);
        parts.ok_or(CheckError::SharedSlot(self.at))
    }

    /// Whether `old` leaves the stack pointer as it is, or sets it just before the next instruction does.
    fn is_unseen_adjustment(&mut self, old: &Instruction) -> bool {
        if copies(old, Register::RSP, Register::RBP) {
            return self.stack == Stack::Framed(0);
        }
        let end = old.next_ip() as u32;
        let next_image = self.case.elision.map.image_of(end);
        stack_growth(old).is_some_and(|growth| growth < 0)
            && !self.pairing.starts.contains(end)
            && next_image.landing == next_image.start
            && next_image.start < next_image.end
            && decode(&mut self.source, end)
                .is_some_and(|it| copies(&it, Register::RSP, Register::RBP))
    }

    /// Runs edited code that stands for no paired instruction.
    fn run_edited_moves(&mut self, range: Range<u32>) -> Result<(), CheckError> {
        let mut at = range.start;
        while at < range.end {
            let new = decode(&mut self.edited, at).ok_or(self.changed())?;
            at = new.next_ip() as u32;
            let does_nothing = new.code() == iced_x86::Code::Nopd
                || (new.is_jmp_short_or_near()
                    && new.op0_kind() == OpKind::NearBranch64
                    && new.near_branch_target() == new.next_ip());
            if !does_nothing {
                let found = self.locations.as_move(&new, self.stack).ok_or(self.changed())?;
                self.run_move(found, Version::Edited);
            }
        }
        if at == range.end { Ok(()) } else { Err(self.changed()) }
    }

    #[inline]
    fn run_move(&mut self, found: Move, version: Version) {
        let place = |location| Place::new(location, version);
        let step = match found {
            Move::Copy { to, from } => Step::Copy { to: place(to), from: place(from) },
            Move::Extend { to, from } => Step::Extend { to: place(to), from: place(from) },
            Move::Set { to, value } => {
                let halves = [value as u32, (value >> 32) as u32].map(|half| self.constant(half));
                Step::Set { to: place(to), halves }
            }
            Move::Clear { to } => {
                self.push(Step::ForgetFlags);
                Step::Set { to: place(to), halves: [ZERO; 2] }
            }
        };
        self.push(step);
        self.note_write(found.destination(), version);
        if let (Move::Copy { from, .. } | Move::Extend { from, .. }, Version::Source) =
            (found, version)
        {
            self.usage.read_by_source |= 1 << from;
        }
    }

    fn constant(&mut self, half: u32) -> Value {
        let next = ZERO + self.pairing.constants.len() as Value;
        *self.pairing.constants.entry(half).or_insert(next)
    }

    #[inline]
    fn note_write(&mut self, location: u8, version: Version) {
        let written = match version {
            Version::Source => &mut self.usage.written_by_source,
            Version::Edited if self.at < self.prologue_end => &mut self.usage.written_by_prologue,
            Version::Edited => &mut self.usage.written_by_edited,
        };
        *written |= 1 << location;
    }

    /// Writes the steps of two instructions of one shape.
    #[inline]
    fn pair(&mut self, old: &Parts, new: &Parts, opcode: &Opcode) -> Result<(), CheckError> {
        if old.uses().len() != new.uses().len() {
            return Err(self.changed());
        }
        let uses = || old.uses().iter().zip(new.uses());
        for (old, new) in uses().filter(|(old, new)| old.is_read || new.is_read) {
            self.usage.read_by_source |= 1 << old.location;
            self.push(Step::Read {
                source: Place::new(old.location, Version::Source),
                edited: Place::new(new.location, Version::Edited),
                is_whole: old.is_whole || new.is_whole,
            });
        }
        let followed = !self.locations.unfollowed();
        self.read_registers(opcode.implicit_reads);
        if opcode.flags_read | opcode.flags_written != 0 {
            self.push(Step::Flags { read: opcode.flags_read, written: opcode.flags_written });
        }
        // If two results go to one register, which of them stays is not known here.
        let results = old.uses().iter().filter(|it| it.write.is_some()).count()
            + (opcode.implicit_writes & followed).count_ones() as usize;
        let has_several = results > 1;
        let mut written = opcode.implicit_writes & followed;
        for (old, new) in uses() {
            if old.write != new.write || (has_several && old.write.is_some() && old != new) {
                return Err(self.changed());
            }
            let Some(part) = old.write else { continue };
            self.note_write(old.location, Version::Source);
            self.note_write(new.location, Version::Edited);
            if has_several {
                // Each is then taken to be written whole, so whatever stays of it must be equal already.
                if part == Part::Low {
                    self.read_registers(1 << old.location);
                }
                written |= 1 << old.location;
            } else {
                self.push(Step::Write {
                    source: Place::new(old.location, Version::Source),
                    edited: Place::new(new.location, Version::Edited),
                    part,
                });
            }
        }
        if written != 0 {
            self.usage.written_by_source |= u128::from(written);
            self.push(Step::WriteRegisters(written));
        }
        Ok(())
    }

    #[inline]
    fn read_registers(&mut self, registers: Registers) {
        let followed = registers & !self.locations.unfollowed();
        if followed != 0 {
            self.push(Step::ReadRegisters(followed));
        }
    }

    /// `new` names the image of the code or the data that `old` names.
    fn check_target(&self, old: &Instruction, new: &Instruction) -> Result<(), CheckError> {
        let Case { source, inventory, elision, .. } = self.case;
        let wrong = CheckError::WrongTarget(self.at);
        let is_branch = old.op0_kind() == OpKind::NearBranch64;
        let [target, new_target] = [old, new]
            .map(|it| if is_branch { it.near_branch_target() } else { it.ip_rel_memory_address() });
        let target =
            u32::try_from(target).ok().filter(|&it| it < source.size()).ok_or(wrong.clone())?;
        let is_dispatch = inventory.dispatches.binary_search_by_key(&self.at, |it| it.at.0).is_ok();
        if !is_branch && !is_dispatch && !is_constant(source, target) {
            return Err(wrong);
        }
        let side = if is_branch { Side::Landing } else { Side::Start };
        if new_target == u64::from(elision.map.map(target, side)) { Ok(()) } else { Err(wrong) }
    }

    /// Follows what `old` does to the stack pointer and the frame pointer. Its image does the same.
    #[inline]
    fn follow_frame(
        &mut self,
        old: &Instruction,
        parts: &Parts,
        opcode: &Opcode,
    ) -> Result<(), CheckError> {
        let moves_implicitly = opcode.implicit_writes & self.locations.unfollowed() != 0
            && matches!(old.flow_control(), FlowControl::Next);
        if !parts.changes_frame && !moves_implicitly {
            let is_exposed = parts.exposes_frame && !self.is_probe(old);
            if is_exposed && !self.locations.slots.is_empty() {
                return Err(CheckError::SharedSlot(self.at));
            }
            return Ok(());
        }
        if std::mem::take(&mut self.restores_arguments) {
            return Ok(());
        }
        let unknown = CheckError::UnknownFrame(self.at);
        let is_on_frame_pointer =
            |mnemonic| old.mnemonic() == mnemonic && old.op0_register() == Register::RBP;
        self.stack = match (self.stack, stack_growth(old)) {
            (Stack::Entered, _) if is_on_frame_pointer(Mnemonic::Push) => Stack::Pushed,
            (Stack::Pushed | Stack::Framed(_), _) if copies(old, Register::RBP, Register::RSP) => {
                Stack::Framed(0)
            }
            (Stack::Framed(depth), Some(growth)) => {
                Stack::Framed(u32::try_from(i64::from(depth) + growth).map_err(|_| unknown)?)
            }
            (Stack::Framed(_), _) if copies(old, Register::RSP, Register::RBP) => Stack::Framed(0),
            (Stack::Framed(0), _) if is_on_frame_pointer(Mnemonic::Pop) => Stack::Left,
            // A tail call drops the arguments that it does not pass on.
            (Stack::Left, Some(growth)) if growth < 0 => Stack::Left,
            _ => return Err(unknown),
        };
        // The slots exist only at one depth, so it is enough to forget them on coming to that.
        if self.stack == Stack::Framed(self.locations.frame_size) {
            self.push(Step::ForgetSlots);
        }
        Ok(())
    }

    /// Whether `old` touches a new page of the stack, by storing the stack pointer there.
    fn is_probe(&self, old: &Instruction) -> bool {
        self.at < self.prologue_end
            && old.mnemonic() == Mnemonic::Mov
            && old.op0_kind() == OpKind::Memory
            && old.memory_base() == Register::RSP
            && old.memory_index() == Register::None
    }

    /// Returns whether control can go on to the next instruction.
    #[inline]
    fn follow_control(
        &mut self,
        old: &Instruction,
        is_relocated: bool,
    ) -> Result<bool, CheckError> {
        let Case { source, frame, .. } = self.case;
        let conventions = &frame.conventions;
        let end = old.next_ip() as u32;
        let handlers = &source.edges[source.edges.partition_point(|&(from, _)| from <= self.at)..];
        let handlers = &handlers[..handlers.partition_point(|&(from, _)| from <= end)];
        let flow = old.flow_control();
        let is_call = flow == FlowControl::IndirectCall || (old.is_call_near() && is_relocated);
        if is_call {
            self.follow_call(end, handlers)?;
            return Ok(true);
        }
        if !handlers.is_empty() {
            return Err(CheckError::UnknownJump(self.at));
        }
        match flow {
            FlowControl::Next => return Ok(true),
            FlowControl::ConditionalBranch if old.is_jcc_short_or_near() && !is_relocated => {
                self.leave_for(old.near_branch_target() as u32)?;
                return Ok(true);
            }
            FlowControl::UnconditionalBranch if !is_relocated => {
                self.leave_for(old.near_branch_target() as u32)?
            }
            FlowControl::IndirectBranch if source.exits.binary_search(&end).is_err() => {
                self.follow_dispatch(end)?
            }
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                self.exit(conventions.call.reads | conventions.preserved)?
            }
            FlowControl::Return if old.mnemonic() == Mnemonic::Ret => {
                self.exit(conventions.results | conventions.preserved)?
            }
            FlowControl::Exception if old.mnemonic() == Mnemonic::Ud2 => {}
            _ => return Err(CheckError::UnknownJump(self.at)),
        }
        Ok(false)
    }

    fn exit(&mut self, reads: Registers) -> Result<(), CheckError> {
        if !matches!(self.stack, Stack::Entered | Stack::Left) {
            return Err(CheckError::UnknownFrame(self.at));
        }
        self.read_registers(reads);
        Ok(())
    }

    fn follow_call(&mut self, end: u32, handlers: &[(u32, u32)]) -> Result<(), CheckError> {
        let conventions = &self.case.frame.conventions;
        let frame_size = self.locations.frame_size;
        // Under the tail convention the callee pops its arguments, and the caller takes the room back at once.
        let popped =
            decode(&mut self.source, end).as_ref().and_then(stack_growth).unwrap_or(0).max(0);
        if self.stack != Stack::Framed(frame_size) || popped > i64::from(frame_size) {
            return Err(CheckError::UnknownFrame(self.at));
        }
        self.restores_arguments = popped > 0;
        self.usage.popped = self.usage.popped.max(popped as u32);
        let effect = if handlers.is_empty() { conventions.call } else { conventions.guarded_call };
        self.read_registers(effect.reads);
        self.push(Step::WriteRegisters(effect.writes));
        self.push(Step::ForgetFlags);
        for &(_, handler) in handlers {
            let stretch = self.enter(handler)?;
            self.push(Step::Leave(stretch));
        }
        Ok(())
    }

    fn follow_dispatch(&mut self, end: u32) -> Result<(), CheckError> {
        let Case { source, inventory, .. } = self.case;
        let earlier = inventory.dispatches.partition_point(|it| it.at.0 <= self.at);
        let found = inventory.dispatches[..earlier]
            .last()
            .filter(|it| inventory.tables[it.table].start == end);
        let table = found.ok_or(CheckError::UnknownJump(self.at))?.table;
        // Tests of the index may later stand in for the dispatch, and leave other flags.
        self.push(Step::ForgetFlags);
        for at in inventory.tables[table].clone().step_by(4) {
            self.leave_for(source.table_entry(end, at).ok_or(CheckError::WrongTarget(at))?)?;
        }
        Ok(())
    }

    /// Judges what can be known only once every instruction has been seen.
    fn check_usage(&self) -> Result<(), CheckError> {
        let Case { frame, elision, .. } = self.case;
        let usage = &self.usage;
        let unsaved = u128::from(frame.conventions.preserved) & !usage.written_by_source;
        let saves = usage.written_by_prologue >> REGISTERS << REGISTERS;
        if usage.written_by_edited & (unsaved | saves) != 0 {
            return Err(CheckError::OtherValue(0));
        }
        let mut free = frame.first_private.max(usage.popped);
        for (index, &slot) in elision.slots.iter().enumerate() {
            let end = slot.saturating_add(8);
            let is_observed =
                frame.observed.iter().any(|&at| at < end && slot < at.saturating_add(8));
            // The caller stores outgoing arguments, and never loads them.
            let is_loaded = usage.read_by_source >> (REGISTERS + index) & 1 == 1;
            if slot < free || end > elision.frame_size || is_observed || !is_loaded {
                return Err(CheckError::SharedSlot(0));
            }
            free = end;
        }
        Ok(())
    }
}

fn is_constant(code: &Code, offset: u32) -> bool {
    let data = code.data.get(code.data.partition_point(|data| data.range.end <= offset));
    data.is_some_and(|data| data.range.start <= offset && data.kind == DataKind::Constants)
}
