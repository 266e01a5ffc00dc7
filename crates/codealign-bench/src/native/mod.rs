//! Native programs, in placements that are shown to be the program that was built.
//!
//! 1. [`links`] watches the build, and keeps each link's command and inputs.
//! 2. [`loads`] traces one run, to find which of the build's programs and libraries it uses.
//! 3. [`relink`] proves, for each of those, that its link run again gives the very same module.
//! 4. [`mirror`] makes a folder like the side's own with our copies in it, and a second traced run shows that it
//!    is those that are loaded.
//!
//! Where a step fails, the program is timed only as it was built, and [`Mobility`] has the cause.

mod build;
mod files;
mod links;
mod loads;
mod mirror;
mod mobility;
mod placer;
mod project;
mod relink;
mod replay;
mod revision;
mod room;
mod trace;

pub(crate) use build::{Build, Site};
pub(crate) use files::Stamp;
pub use mobility::Mobility;
pub use project::{Project, Side};
