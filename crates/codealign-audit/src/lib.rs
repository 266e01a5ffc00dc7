//! Binaries in: where their bytes go, what another policy would cost, whether an alignment
//! survived the toolchain, and re-padding.

mod account;
mod branches;
pub mod chain;
mod companions;
mod conventions;
mod crossings;
pub mod diff;
mod eh_frame;
mod extents;
mod fillers;
pub mod growth;
mod habits;
mod hazards;
mod heat;
mod kinds;
mod lift;
pub mod listing;
mod packages;
pub mod perf;
mod prediction;
mod prefixes;
mod producer;
mod relayout;
mod samples;
mod section;
mod subject;
mod symbol_sizes;
mod units;

pub use account::{Account, Audit, ByCause, Grouping, LaidOut, Row, TinyFunction, Unread, WhatIf};
pub use crossings::{Crossing, changed_crossings};
pub use heat::{Heat, HotFunction, HotSpot};
pub use kinds::{is_archive, is_binary, is_bitcode};
pub use packages::package;
pub use producer::Producer;
pub use samples::{Sampled, SampledPlace};
pub use section::Section;
pub use subject::{Compiler, Subject};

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

/// The lifter and the layout of objects, for `codealign-realign`.
#[doc(hidden)]
pub mod for_realign {
    pub use crate::extents::{Stretch, within};
    pub use crate::hazards::Hold;
    pub use crate::kinds::{arch_of, is_archive, is_slim_lto, open_archive};
    pub use crate::prediction::relayout_object;
    pub use crate::relayout::{Moved, Relayout, WorkingMemory};
    pub mod eh_frame {
        pub use crate::eh_frame::*;
    }
}
