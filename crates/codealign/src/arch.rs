//! The instruction set of a target.

use crate::{Arch, Error};
use target_lexicon::{Aarch64Architecture, Architecture, Triple};

/// The instruction set of `triple`; an error if the pass does not support it.
pub fn arch_of(triple: &Triple) -> Result<Arch, Error> {
    match triple.architecture {
        Architecture::X86_64 | Architecture::X86_64h => Ok(Arch::X86_64),
        Architecture::Aarch64(Aarch64Architecture::Aarch64) => Ok(Arch::Aarch64),
        other => Err(Error::Unsupported(other.to_string())),
    }
}
