//! What a front end must state before any move can be elided: the calling conventions, and who else can see the
//! frame. The checker believes these facts, so each errs on the side of caution.

/// A set of general registers, by their numbers in the target's encoding.
pub type Registers = u32;

/// Whether a function's moves may be elided.
#[derive(Clone, Debug, Default)]
pub enum Moves {
    /// The front end does not know its conventions or its frame.
    #[default]
    Unknown,
    /// It does, but they must stay as they are, for this reason.
    Kept(&'static str),
    /// They may.
    Elidable(Frame),
}

/// A function's frame, and the conventions by which it calls and is called.
#[derive(Clone, Debug)]
pub struct Frame {
    /// The conventions.
    pub conventions: Conventions,
    /// The offset from the stack pointer below which others may see the frame. An address that is taken there is
    /// known to reach no higher.
    pub first_private: u32,
    /// The offsets of other bytes that a collector or an unwinder reads, each the first of at most eight.
    pub observed: Vec<u32>,
    /// Whether a copy of the stack pointer is only ever compared, and so exposes no slot.
    pub only_compares_stack_pointer: bool,
    /// The starts of the instructions that have a trap record, in order.
    pub traps: Vec<u32>,
}

/// One of Cranelift's calling conventions on x86-64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Convention {
    /// `system_v` and `fast`.
    SystemV,
    /// `tail`.
    Tail,
    /// `windows_fastcall`.
    Fastcall,
    /// Any other, or one that is not known. It may read, keep or change every register.
    Other,
}

/// What a call may do to the registers. It keeps those that it does not write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallEffect {
    /// Those whose values it may use, or may leave in place for the caller to use.
    pub reads: Registers,
    /// Those that it may change.
    pub writes: Registers,
}

/// What holds at each call and return of one function, whichever of its callees' conventions applies there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conventions {
    /// A call with no handlers.
    pub call: CallEffect,
    /// A call that has handlers, whether it returns or throws.
    pub guarded_call: CallEffect,
    /// The registers that may hold results.
    pub results: Registers,
    /// Those that the function must keep for its caller.
    pub preserved: Registers,
    /// Those that anyone may read or write at any time, such as Cranelift's pinned register.
    pub reserved: Registers,
}

const RAX: Registers = 1 << 0;
const RCX: Registers = 1 << 1;
const RDX: Registers = 1 << 2;
const RBX: Registers = 1 << 3;
const RSI: Registers = 1 << 6;
const RDI: Registers = 1 << 7;
const R8: Registers = 1 << 8;
const R9: Registers = 1 << 9;
const R10: Registers = 1 << 10;
const R11: Registers = 1 << 11;
const R12_TO_R15: Registers = 0xf << 12;
const R15: Registers = 1 << 15;
/// All but the stack pointer and the frame pointer.
const ALL: Registers = RAX | RCX | RDX | RBX | RSI | RDI | R8 | R9 | R10 | R11 | R12_TO_R15;

impl Convention {
    fn arguments(self) -> Registers {
        match self {
            // A variadic callee reads its number of vector arguments in `al`, but Cranelift never sets that.
            Self::SystemV | Self::Tail => RDI | RSI | RDX | RCX | R8 | R9,
            Self::Fastcall => RCX | RDX | R8 | R9,
            Self::Other => ALL,
        }
    }

    fn results(self) -> Registers {
        match self {
            Self::SystemV => RAX | RDX | RCX,
            Self::Tail => RAX | RCX | RDX | RSI | RDI | R8 | R9 | R10,
            Self::Fastcall => RAX | RDX,
            Self::Other => ALL,
        }
    }

    /// The registers that a callee is sure to keep.
    fn kept(self, has_handlers: bool) -> Registers {
        // Whether an unwinder restores registers is up to the host, so no value is assumed to outlast one.
        if has_handlers { 0 } else { self.callee_saved() }
    }

    /// The registers that the caller is sure not to rely on after a call.
    fn lost(self, has_handlers: bool) -> Registers {
        match self {
            Self::Other => 0,
            Self::Tail if has_handlers => ALL,
            _ => ALL & !self.callee_saved(),
        }
    }

    fn callee_saved(self) -> Registers {
        match self {
            Self::SystemV | Self::Tail => RBX | R12_TO_R15,
            Self::Fastcall => RBX | RSI | RDI | R12_TO_R15,
            Self::Other => 0,
        }
    }
}

impl Conventions {
    /// For a function of convention `own` whose calls each have one of `callees`.
    pub fn x86_64(own: Convention, callees: &[Convention], has_pinned_register: bool) -> Self {
        let reserved = if has_pinned_register { R15 } else { 0 };
        let callees = if callees.is_empty() { &[Convention::Other] } else { callees };
        let effect = |has_handlers: bool| {
            let mut arguments = 0;
            let mut kept = ALL;
            let mut lost = ALL;
            for callee in callees {
                arguments |= callee.arguments();
                kept &= callee.kept(has_handlers);
                lost &= callee.lost(has_handlers);
            }
            let uncertain = ALL & !kept & !lost;
            CallEffect {
                reads: (arguments | uncertain) & !reserved,
                writes: ALL & !kept & !reserved,
            }
        };
        Self {
            call: effect(false),
            guarded_call: effect(true),
            results: own.results() & !reserved,
            preserved: ALL & !own.lost(false) & !reserved,
            reserved,
        }
    }
}
