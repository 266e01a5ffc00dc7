//! Binaries in: where their bytes go, what another policy would cost, whether an alignment
//! survived the toolchain, and re-padding.

mod account;
pub mod chain;
pub mod diff;
mod eh_frame;
mod extents;
mod fillers;
pub mod growth;
mod habits;
mod hazards;
mod heat;
mod lift;
pub mod listing;
pub mod realign;
mod relayout;
mod section;
mod subject;
mod units;

pub use account::{Account, Audit, ByCause, Crossing, Grouping, Row, TinyFunction, Unread, WhatIf};
pub use heat::{Heat, HotFunction, HotSpot};
pub use section::Section;
pub use subject::{Compiler, Subject, is_binary};

/// `name` as its source language writes it.
///
/// ```
/// assert_eq!(codealign_audit::demangle("_Z4funcPi"), "func(int*)");
/// assert_eq!(codealign_audit::demangle("main"), "main");
/// ```
pub fn demangle(name: &str) -> String {
    let rust = rustc_demangle::try_demangle(name).ok().map(|name| format!("{name:#}"));
    // The C++ demangler would read a short C name, such as `f`, as a type.
    let cpp =
        || cpp_demangle::Symbol::new(name).ok().filter(|_| name.contains("_Z"))?.demangle().ok();
    rust.or_else(cpp).unwrap_or_else(|| name.to_owned())
}
