//! What differs between the releases of Wasmtime. A new release is one more row, and a run of the tests.

use crate::Error;

/// The releases that have a row, in words.
pub(crate) const SUPPORTED: &str = "36 and 40 to 52";

/// How to tell which release made a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReleaseOptions {
    /// The release, for a host that writes a version string of its own.
    pub release: Option<u32>,
    /// Whether a later release than we know is read as the latest that we do, under all the same checks.
    /// Its moves are kept, since no check shows that its calling conventions are the same.
    pub allows_newer: bool,
}

impl ReleaseOptions {
    /// The release that wrote `version`, which is its whole version or only the major number.
    pub(crate) fn major_of(self, version: &str) -> Result<u32, Error> {
        let written = version.split('.').next().and_then(|major| major.parse().ok());
        self.release.or(written).ok_or_else(|| Error::OwnVersion(version.into()))
    }
}

/// Where `.wasmtime.info` has each function's start and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InfoLayout {
    /// In each module's own lists.
    Scattered,
    /// In one table. The top bits of each namespace there are the kind of its functions.
    Table { kind_bits: u32 },
}

/// How the traps and the address map are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    Arrays,
    /// In blocks of 128 differences.
    Blocks,
}

/// What `.wasmtime.frames` holds. Each layout adds to the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FramesLayout {
    ProgramPoints,
    Breakpoints,
    FunctionStarts,
    BreakpointModules,
}

/// A field of Wasmtime's `Tunables` that only some releases have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tunable {
    DebugGuest,
    DebugSymbols,
    /// The costs of operators in fuel, which take so many bytes if the host has set them.
    OperatorCosts(usize),
    MmuInterruption,
    /// This one comes last.
    BranchHinting,
}

#[derive(Debug)]
pub(crate) struct Release {
    pub major: u32,
    pub info: InfoLayout,
    pub packing: Packing,
    pub frames: FramesLayout,
    pub tunables: &'static [Tunable],
}

#[rustfmt::skip]
static RELEASES: [Release; 14] = {
    use FramesLayout::{BreakpointModules, Breakpoints, FunctionStarts, ProgramPoints};
    use InfoLayout::Scattered;
    use Packing::{Arrays, Blocks};
    use Tunable::{BranchHinting, DebugGuest, DebugSymbols, MmuInterruption, OperatorCosts};
    const fn table(kind_bits: u32) -> InfoLayout {
        InfoLayout::Table { kind_bits }
    }
    const fn row(major: u32, info: InfoLayout, packing: Packing, frames: FramesLayout, tunables: &'static [Tunable]) -> Release {
        Release { major, info, packing, frames, tunables }
    }
    [
        row(36, Scattered, Arrays, ProgramPoints, &[]),
        row(40, table(3), Arrays, ProgramPoints, &[DebugGuest]),
        row(41, table(4), Arrays, Breakpoints, &[DebugGuest]),
        row(42, table(4), Arrays, Breakpoints, &[DebugGuest]),
        row(43, table(4), Arrays, Breakpoints, &[DebugGuest, OperatorCosts(627)]),
        row(44, table(4), Arrays, Breakpoints, &[DebugGuest, OperatorCosts(627)]),
        row(45, table(4), Arrays, Breakpoints, &[DebugGuest, OperatorCosts(627)]),
        row(46, table(4), Arrays, Breakpoints, &[DebugGuest, OperatorCosts(627), BranchHinting]),
        row(47, table(4), Blocks, Breakpoints, &[DebugGuest, DebugSymbols, OperatorCosts(627), BranchHinting]),
        row(48, table(4), Blocks, Breakpoints, &[DebugGuest, DebugSymbols, OperatorCosts(643), BranchHinting]),
        row(49, table(4), Blocks, Breakpoints, &[DebugGuest, DebugSymbols, OperatorCosts(643), BranchHinting]),
        row(50, table(4), Blocks, Breakpoints, &[DebugGuest, DebugSymbols, OperatorCosts(643), BranchHinting]),
        row(51, table(4), Blocks, FunctionStarts, &[DebugGuest, DebugSymbols, OperatorCosts(644), BranchHinting]),
        row(52, table(4), Blocks, BreakpointModules, &[DebugGuest, DebugSymbols, OperatorCosts(644), MmuInterruption, BranchHinting]),
    ]
};

impl Release {
    /// The row by which the files of release `major` are read.
    pub fn of(major: u32, options: ReleaseOptions) -> Result<&'static Self, Error> {
        let newest = &RELEASES[RELEASES.len() - 1];
        match RELEASES.iter().find(|release| release.major == major) {
            Some(release) => Ok(release),
            None if major < newest.major => Err(Error::OldRelease(major)),
            None if options.allows_newer => Ok(newest),
            None => Err(Error::NewRelease(major)),
        }
    }

    pub fn has(&self, tunable: Tunable) -> bool {
        self.tunables.contains(&tunable)
    }

    pub fn operator_costs_len(&self) -> Option<usize> {
        self.tunables.iter().find_map(|tunable| match tunable {
            Tunable::OperatorCosts(len) => Some(*len),
            _ => None,
        })
    }
}
