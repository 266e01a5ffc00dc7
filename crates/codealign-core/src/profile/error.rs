//! What can be wrong with a stored profile.

use std::collections::TryReserveError;

/// Why a profile cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// It is some other kind of file.
    #[error("not a codealign profile")]
    Foreign,
    /// A later release wrote it.
    #[error("its format is {0}, and this release reads only 1 and 2")]
    Version(u64),
    /// It was changed.
    #[error("a damaged profile: {0}")]
    Damaged(&'static str),
    /// It has nothing but torn batches.
    #[error("a damaged profile: it is cut short")]
    Torn,
    /// It is over the limit of 4 GiB, or there is no memory for it.
    #[error("too large: it is over the limit of 4 GiB, or there is not enough memory for it")]
    TooLarge,
    /// A folder holds no profile.
    #[error("the folder holds no profile")]
    EmptyFolder,
    /// A profile in a folder cannot be read.
    #[error("{}: {}", .0.display(), .1)]
    InFolder(std::path::PathBuf, Box<ProfileError>),
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<TryReserveError> for ProfileError {
    fn from(_: TryReserveError) -> Self {
        Self::TooLarge
    }
}
