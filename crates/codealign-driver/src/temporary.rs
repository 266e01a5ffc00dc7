//! Temporary files, with an error that says where they could not be made.

use anyhow::{Context, Result};

fn cause() -> String {
    format!(
        "cannot write to the temporary folder {}, which TMPDIR sets",
        std::env::temp_dir().display()
    )
}

/// A file with no name, so that nothing is left behind on an interrupt.
pub fn temporary_file() -> Result<std::fs::File> {
    tempfile::tempfile().with_context(cause)
}

/// A folder that is removed when it is dropped.
pub fn temporary_folder() -> Result<tempfile::TempDir> {
    tempfile::Builder::new().prefix("codealign").tempdir().with_context(cause)
}
