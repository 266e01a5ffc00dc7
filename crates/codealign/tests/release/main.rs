//! The library against stock Cranelift, on whichever release has the plain names.
//!
//! The newest releases have no reader of CLIF, so the functions are built by hand.

mod jit;
#[cfg(all(feature = "object", target_os = "linux"))]
#[cfg(any(feature = "cranelift-135", not(feature = "cranelift-139")))]
mod object;
mod pass;
mod programs;

use codealign::crates::cranelift_codegen::isa::{self, OwnedTargetIsa};
use codealign::crates::cranelift_codegen::settings::{self, Configurable};
use target_lexicon::Triple;

fn isa_for(triple: Triple, more: &[(&str, &str)]) -> OwnedTargetIsa {
    let mut flags = settings::builder();
    for (name, value) in [("opt_level", "speed")].iter().chain(more) {
        flags.set(name, value).unwrap();
    }
    isa::lookup(triple).unwrap().finish(settings::Flags::new(flags)).unwrap()
}

fn policy(flags: &str) -> codealign::Policy {
    flags.parse().unwrap()
}
