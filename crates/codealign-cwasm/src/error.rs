//! Why a `.cwasm` could not be read or rewritten.

use crate::release::SUPPORTED;
use codealign_core::PolicyError;

/// Why a `.cwasm` could not be read or rewritten.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It has no address map, which a profile needs.
    #[error(
        "it has no address map: compile with `Config::generate_address_map(true)`, or `-D address-map=y`"
    )]
    NoAddressMap,
    /// The bytes are not Wasmtime's output.
    #[error("not a .cwasm")]
    NotCwasm,
    /// Some part of the file is not as Wasmtime writes it.
    #[error("cut short or damaged: {0}")]
    Damaged(String),
    /// The file is from a release whose formats we do not know.
    #[error("it is from Wasmtime {0}, and codealign reads {SUPPORTED}")]
    OldRelease(u32),
    /// The same for a later one, which [`ReleaseOptions`](crate::ReleaseOptions) can allow.
    #[error(
        "it is from Wasmtime {0}, and codealign reads {SUPPORTED}: --allow-newer tries it under the same checks"
    )]
    NewRelease(u32),
    /// The host has replaced Wasmtime's version with a string of its own.
    #[error(
        "its version, {0:?}, is no release that codealign reads, which are {SUPPORTED}: if the host wrote it, give --wasmtime-release N"
    )]
    OwnVersion(String),
    /// The code is not Cranelift's, or is for a processor that we do not know.
    #[error("code for {0} cannot be aligned: it must be Cranelift's, for x86_64 or aarch64")]
    Unsupported(String),
    /// The file has a section that we do not know.
    #[error(
        "it has a section that codealign does not know, {0:?}, which may hold offsets into the code"
    )]
    UnknownSection(String),
    /// The file is codealign's own output.
    #[error("it was already laid out by {0}: give the file that Wasmtime wrote")]
    AlreadyLaidOut(Box<crate::Provenance>),
    /// The Wasm that was given is not the one that was compiled.
    #[error("it was not compiled from that Wasm: {0}")]
    OtherWasm(String),
    /// The policy does not fit the target or the file.
    #[error(transparent)]
    Policy(#[from] PolicyError),
    /// Under `--strict`, a function could not be aligned.
    #[error("--strict: {name} cannot be aligned: {reason}")]
    Skipped {
        /// The function.
        name: String,
        /// Why not.
        reason: String,
    },
    /// Counters were asked for where they cannot work.
    #[error("-fprofile-generate {0}")]
    CannotCount(&'static str),
    /// The new layout does not fit the format.
    #[error("under this policy {0}")]
    TooLarge(&'static str),
    /// The native debug information is of a form that we do not know.
    #[error("its DWARF cannot be moved: {0}")]
    Dwarf(String),
    /// What was written is not what was meant. No file comes of it.
    #[error("the rewritten file failed its check: {0}")]
    ReadBack(String),
}

impl Error {
    pub(crate) fn damaged(what: impl std::fmt::Display) -> Self {
        Self::Damaged(what.to_string())
    }
}
