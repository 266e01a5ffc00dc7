//! Binaries in: where their bytes go, what another policy would cost, whether an alignment
//! survived the toolchain, and re-padding.

mod account;
pub mod chain;
mod companions;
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
mod prefixes;
pub mod realign;
mod relayout;
mod section;
mod subject;
mod units;

pub use account::{Account, Audit, ByCause, Crossing, Grouping, Row, TinyFunction, Unread, WhatIf};
pub use heat::{Heat, HotFunction, HotSpot};
pub use section::Section;
pub use subject::{Compiler, Subject, is_binary};

/// The name of the function that has `symbol`.
pub fn demangle(symbol: &str) -> String {
    codealign_core::names::readable(symbol).into_owned()
}

/// Says whether a name is one that the user asked for.
pub type Filter<'a> = &'a (dyn Fn(&str) -> bool + Sync);

/// Whether `filter` passes any spelling of `symbol`.
fn passes(filter: Filter, symbol: &str) -> bool {
    codealign_core::names::spellings(symbol).any(|name| filter(&name))
}
