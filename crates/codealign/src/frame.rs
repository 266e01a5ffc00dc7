//! Reads the calling conventions and the frame of a function, which the elision of moves must know.

use crate::mirror::Mirror;
use codealign_core::front_end::{Convention, Conventions, Frame, Moves};
use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::{ExternalName, Function, LibCall, StackSlot};
use cranelift_codegen::isa::{CallConv, TargetIsa};
use cranelift_codegen::{
    ExceptionContextLoc, FinalizedMachExceptionHandler as Handler, FinalizedRelocTarget,
};

/// What the ISA's settings say of every function.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    has_pinned_register: bool,
    libcalls: Convention,
}

/// What only a function's CLIF says.
#[derive(Clone, Debug)]
pub(crate) struct Declarations {
    own: Convention,
    callees: Vec<Convention>,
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
            slot_sizes: function.dynamic_stack_slots.is_empty().then(|| sizes.collect()),
        }
    }

    /// The end of the explicit slots, whose addresses may be taken. The spills lie above.
    fn first_private(&self, mirror: &Mirror) -> Option<u32> {
        let layout = mirror.frame_layout.as_ref()?;
        let ends = self.slot_sizes.as_ref()?.iter();
        ends.map(|&(slot, size)| layout.stackslots[slot].offset.saturating_add(size)).max()
    }
}

/// With no `declarations`, every register is taken to be read by each call and return.
pub(crate) fn describe(
    mirror: &Mirror,
    settings: Settings,
    declarations: Option<&Declarations>,
) -> Moves {
    match find_frame(mirror, settings, declarations) {
        Ok(frame) => Moves::Elidable(frame),
        Err(reason) => Moves::Kept(reason),
    }
}

fn find_frame(
    mirror: &Mirror,
    settings: Settings,
    declarations: Option<&Declarations>,
) -> Result<Frame, &'static str> {
    if mirror.value_labels.iter().any(|(_, ranges)| !ranges.is_empty()) {
        return Err("it has value labels");
    }
    if !mirror.debug_tags.is_empty() {
        return Err("it has debug tags");
    }
    if !mirror.patchable_calls.is_empty() {
        return Err("it has a patchable call");
    }
    if mirror.frame_layout.iter().flat_map(|it| it.stackslots.values()).any(|it| it.key.is_some()) {
        return Err("it has a stack slot that a debugger may look up");
    }

    let mut callees = declarations.map_or(vec![Convention::Other], |it| it.callees.clone());
    for reloc in &mirror.relocs {
        match (&reloc.target, reloc.kind) {
            (FinalizedRelocTarget::Func(_), _) => {
                return Err("it takes the address of its own code");
            }
            (FinalizedRelocTarget::ExternalName(ExternalName::LibCall(LibCall::Probestack)), _) => {
                return Err("it calls a stack probe");
            }
            (_, Reloc::ElfX86_64TlsGd | Reloc::MachOX86_64Tlv) => callees.push(Convention::SystemV),
            (FinalizedRelocTarget::ExternalName(ExternalName::LibCall(_)), _) => {
                callees.push(settings.libcalls)
            }
            _ => {}
        }
    }

    let mut observed = Vec::new();
    for (.., map) in &mirror.stack_maps {
        observed.extend(
            map.entries().flat_map(|(ty, offset)| (offset..offset + ty.bytes()).step_by(8)),
        );
    }
    for handler in &mirror.handlers {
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
        first_private: declarations.and_then(|it| it.first_private(mirror)).unwrap_or(0),
        observed,
        only_compares_stack_pointer: false,
        traps: mirror.traps.iter().map(|&(offset, _)| offset).collect(),
    })
}
