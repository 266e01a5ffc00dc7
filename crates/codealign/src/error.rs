//! What can go wrong around the pass.

use crate::PolicyError;

/// An error from the pass or from the host that it drives.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The policy does not fit the target or the host.
    #[error(transparent)]
    Policy(#[from] PolicyError),
    /// The pass has no support for this architecture.
    #[error("code for {0} cannot be aligned: the targets are x86_64 and aarch64")]
    Unsupported(String),
    /// Under `--strict`, a function could not be aligned.
    #[error("--strict: {name} cannot be aligned: {reason}")]
    Skipped {
        /// The function.
        name: String,
        /// Why not.
        reason: String,
    },
    /// The host has yet to say whether the wrapper should write `.eh_frame`.
    #[error(
        "call `unwind_info(true)` on the `AlignedModule` to have it write .eh_frame, or `unwind_info(false)` if the host writes its own or wants none"
    )]
    UnwindInfoUndecided,
    /// The host asked for `.eh_frame`, which Cranelift cannot make for this code.
    #[error("{0}")]
    UnwindInfoImpossible(&'static str),
    /// Counts cannot be added to a file, which is left as it was.
    #[cfg(feature = "counters")]
    #[error(transparent)]
    ProfileOutput(#[from] crate::SaveError),
    /// Counters were asked of a host that cannot have them this way.
    #[error("-fprofile-generate {0}")]
    CannotCount(&'static str),
    /// A counting object defines a function that the code which saves its counts needs for itself.
    #[error("-fprofile-generate needs the name {0} for saving counts: rename that function")]
    NameTaken(String),
    /// Cranelift's serialised code is not laid out as this version of the pass expects.
    #[error("cannot exchange compiled code with Cranelift: {0}")]
    Serialisation(String),
    /// Cranelift refused to rebuild the ISA.
    #[error("{0}")]
    Isa(String),
    /// Wasmtime refused the module or the configuration.
    #[cfg(feature = "wasmtime")]
    #[error("{0:#}")]
    Wasmtime(::wasmtime::Error),
    /// What Wasmtime wrote could not be rewritten.
    #[cfg(feature = "wasmtime")]
    #[error(transparent)]
    Cwasm(codealign_cwasm::Error),
}

#[cfg(feature = "wasmtime")]
impl From<codealign_cwasm::Error> for Error {
    fn from(error: codealign_cwasm::Error) -> Self {
        use codealign_cwasm::Error as Cwasm;
        match error {
            Cwasm::Policy(error) => Self::Policy(error),
            Cwasm::Skipped { name, reason } => Self::Skipped { name, reason },
            Cwasm::CannotCount(reason) => Self::CannotCount(reason),
            other => Self::Cwasm(other),
        }
    }
}

impl From<postcard::Error> for Error {
    fn from(error: postcard::Error) -> Self {
        Self::Serialisation(error.to_string())
    }
}
