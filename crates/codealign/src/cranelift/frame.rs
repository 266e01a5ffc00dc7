//! Reads the calling conventions and the frame of a function, which the elision of moves must know.

use super::cranelift_codegen::ExceptionContextLoc;
use super::cranelift_codegen::binemit::Reloc;
use super::cranelift_codegen::ir::{ExternalName, Function, LibCall, Opcode, StackSlot};
use super::cranelift_codegen::isa::{CallConv, TargetIsa};
use super::machine_code::{Handler, MachineCode, StackMap, Target};
use super::release;
use codealign_core::front_end::{Convention, Conventions, Frame, Moves};

/// What the ISA's settings say of every function.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    has_pinned_register: bool,
    libcalls: Convention,
}

/// What only a function's CLIF says.
#[derive(Clone, Debug)]
pub(super) struct Declarations {
    own: Convention,
    callees: Vec<Convention>,
    /// A plain load may have the same bytes as an `interrupt_poll`.
    has_polls: bool,
    /// The size of each explicit stack slot; `None` if some have no fixed size.
    slot_sizes: Option<Vec<(StackSlot, u32)>>,
}

fn convention_of(convention: CallConv) -> Convention {
    match convention {
        CallConv::SystemV | CallConv::Fast => Convention::SystemV,
        CallConv::Tail => Convention::Tail,
        CallConv::WindowsFastcall => Convention::Fastcall,
        _ => Convention::Other,
    }
}

/// Only later releases have the opcode, so it is looked up by its name.
fn has_polls(function: &Function) -> bool {
    let poll = "interrupt_poll".parse::<Opcode>();
    let mut all = function.layout.blocks().flat_map(|block| function.layout.block_insts(block));
    all.any(|inst| poll.is_err() || poll == Ok(function.dfg.insts[inst].opcode()))
}

impl Settings {
    pub fn of(isa: &dyn TargetIsa) -> Self {
        Self {
            has_pinned_register: isa.flags().enable_pinned_reg(),
            libcalls: convention_of(CallConv::for_libcall(isa.flags(), isa.default_call_conv())),
        }
    }
}

impl Declarations {
    pub fn of(function: &Function) -> Self {
        let mut callees = Vec::new();
        for signature in function.dfg.signatures.values() {
            let convention = convention_of(signature.call_conv);
            if !callees.contains(&convention) {
                callees.push(convention);
            }
        }
        let sizes = function.sized_stack_slots.iter().map(|(slot, data)| (slot, data.size));
        Self {
            own: convention_of(function.signature.call_conv),
            callees,
            has_polls: release::HAS_INTERRUPT_POLLS && has_polls(function),
            slot_sizes: function.dynamic_stack_slots.is_empty().then(|| sizes.collect()),
        }
    }

    /// The end of the explicit slots, whose addresses may be taken. The spills lie above.
    fn first_private(&self, machine: &MachineCode) -> Option<u32> {
        let mut end = 0;
        for &(slot, size) in self.slot_sizes.as_ref()? {
            end = end.max(release::slot_offset(machine.stock, slot)?.saturating_add(size));
        }
        Some(end)
    }
}

/// With no `declarations`, every register is taken to be read by each call and return.
pub(super) fn describe(
    machine: &MachineCode,
    settings: Settings,
    declarations: Option<&Declarations>,
) -> Moves {
    match find_frame(machine, settings, declarations) {
        Ok(frame) => Moves::Elidable(frame),
        Err(reason) => Moves::Kept(reason),
    }
}

fn find_frame(
    machine: &MachineCode,
    settings: Settings,
    declarations: Option<&Declarations>,
) -> Result<Frame, &'static str> {
    if machine.value_labels.iter().any(|(_, ranges)| !ranges.is_empty()) {
        return Err("it has value labels");
    }
    if !machine.debug_tags.is_empty() {
        return Err("it has debug tags");
    }
    if !machine.patchable_calls.is_empty() {
        return Err("it has a patchable call");
    }
    if !machine.polls.is_empty() && declarations.is_none_or(|it| it.has_polls) {
        return Err("the host may resume it after a fault");
    }
    if release::has_keyed_slot(machine.stock) {
        return Err("it has a stack slot that a debugger may look up");
    }

    let mut callees = declarations.map_or(vec![Convention::Other], |it| it.callees.clone());
    for reloc in &machine.relocations {
        match (reloc.target, reloc.kind) {
            (Target::Own(_), _) => {
                return Err("it takes the address of its own code");
            }
            (Target::External(ExternalName::LibCall(LibCall::Probestack)), _) => {
                return Err("it calls a stack probe");
            }
            (_, Reloc::ElfX86_64TlsGd | Reloc::MachOX86_64Tlv) => callees.push(Convention::SystemV),
            (Target::External(ExternalName::LibCall(_)), _) => callees.push(settings.libcalls),
            _ => {}
        }
    }

    let mut observed = Vec::new();
    for StackMap { map, .. } in &machine.stack_maps {
        observed.extend(
            map.entries().flat_map(|(ty, offset)| (offset..offset + ty.bytes()).step_by(8)),
        );
    }
    for handler in &machine.handlers {
        match *handler {
            Handler::Context(ExceptionContextLoc::SPOffset(offset)) => observed.push(offset),
            Handler::Context(ExceptionContextLoc::GPR(_)) => {
                return Err("an unwinder reads one of its registers");
            }
            Handler::Tag(..) | Handler::Default(_) => {}
        }
    }
    observed.sort_unstable();
    observed.dedup();

    let own = declarations.map_or(Convention::Other, |it| it.own);
    Ok(Frame {
        conventions: Conventions::x86_64(own, &callees, settings.has_pinned_register),
        first_private: declarations.and_then(|it| it.first_private(machine)).unwrap_or(0),
        observed,
        only_compares_stack_pointer: false,
        traps: machine.traps.iter().map(|trap| trap.offset).collect(),
    })
}
