//! The Linux Alpha calling convention. Every CLIF convention maps to it.

use cranelift_codegen::ir::{AbiParam, Signature, Type};
use regalloc2::{MachineEnv, PReg, PRegSet, RegClass};

pub(crate) const RETURN_ADDRESS: u32 = 26;
/// The callee's own address, from which it computes its gp.
pub(crate) const PROCEDURE: u32 = 27;
/// Never allocated, so that any one machine instruction may use it.
pub(crate) const SCRATCH: u32 = 28;
pub(crate) const GP: u32 = 29;
pub(crate) const SP: u32 = 30;
pub(crate) const ZERO: u32 = 31;

/// The C library's division routines take these two, return through the third to
/// [`PROCEDURE`], and change nothing else but [`SCRATCH`].
pub(crate) const DIVIDEND: u32 = 24;
pub(crate) const DIVISOR: u32 = 25;
pub(crate) const DIVISION_RETURN: u32 = 23;

const REGISTER_ARGUMENTS: usize = 6;
const FIRST_ARGUMENT: u32 = 16;
/// C returns one value, in the first of each list. CLIF may return more.
const INTEGER_RESULTS: [u32; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 8];
const FLOAT_RESULTS: [u32; 8] = [0, 1, 10, 11, 12, 13, 14, 15];

pub(crate) const fn integer(number: u32) -> PReg {
    PReg::new(number as usize, RegClass::Int)
}

const fn set(class: RegClass, mask: u32) -> PRegSet {
    let mut set = PRegSet::empty();
    let mut number = 0;
    while number < 32 {
        if mask >> number & 1 == 1 {
            set = set.with(PReg::new(number, class));
        }
        number += 1;
    }
    set
}

/// `$0` to `$8`, `$16` to `$25` and `$27`; `$f0`, `$f1` and `$f10` to `$f30`.
const VOLATILE: [PRegSet; 3] =
    [set(RegClass::Int, 0x0bff_01ff), set(RegClass::Float, 0x7fff_fc03), PRegSet::empty()];
/// `$9` to `$15`; `$f2` to `$f9`.
const PRESERVED: [PRegSet; 3] =
    [set(RegClass::Int, 0xfe00), set(RegClass::Float, 0x03fc), PRegSet::empty()];

pub(crate) static ENVIRONMENT: MachineEnv = MachineEnv {
    preferred_regs_by_class: VOLATILE,
    non_preferred_regs_by_class: PRESERVED,
    scratch_by_class: [None; 3],
    fixed_stack_slots: Vec::new(),
};

/// The registers that a call may change.
pub(crate) fn volatile() -> PRegSet {
    VOLATILE[0] | VOLATILE[1]
}

pub(crate) fn is_preserved(register: PReg) -> bool {
    PRESERVED[register.class() as usize].contains(register)
}

pub(crate) fn class_of(ty: Type) -> RegClass {
    if ty.is_float() { RegClass::Float } else { RegClass::Int }
}

/// Where an argument or a result goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Location {
    Register(PReg),
    /// This far above the stack pointer at the call.
    Stack(i64),
}

/// The position decides: the third argument is in `$18` or `$f18`, whatever came before.
pub(crate) fn argument(index: usize, ty: Type) -> Location {
    match index.checked_sub(REGISTER_ARGUMENTS) {
        None => Location::Register(PReg::new(FIRST_ARGUMENT as usize + index, class_of(ty))),
        Some(slot) => Location::Stack(slot as i64 * 8),
    }
}

/// Results beyond the registers take the place of the stack arguments, which the callee has
/// read by then.
pub(crate) fn results(returns: &[AbiParam]) -> impl Iterator<Item = Location> {
    let mut free = [INTEGER_RESULTS.iter(), FLOAT_RESULTS.iter()];
    let mut stack_bytes = 0;
    returns.iter().map(move |result| {
        let class = class_of(result.value_type);
        match free[class as usize].next() {
            Some(&number) => Location::Register(PReg::new(number as usize, class)),
            None => {
                stack_bytes += 8;
                Location::Stack(stack_bytes - 8)
            }
        }
    })
}

/// The stack that a call needs for its arguments and results.
pub(crate) fn outgoing_bytes(signature: &Signature) -> i64 {
    let on_stack =
        results(&signature.returns).filter(|location| matches!(location, Location::Stack(_)));
    signature.params.len().saturating_sub(REGISTER_ARGUMENTS).max(on_stack.count()) as i64 * 8
}
