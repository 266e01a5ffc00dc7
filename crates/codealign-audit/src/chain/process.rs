//! Where a running process has a file.

use anyhow::{Context, Result};
use object::{Object, ObjectSegment};
use std::path::{Path, PathBuf};

/// The executable of process `pid`.
pub fn executable_of(pid: u32) -> Result<PathBuf> {
    std::fs::read_link(format!("/proc/{pid}/exe")).with_context(|| format!("process {pid}"))
}

/// What the loader added to the addresses of `file`; `None` if the process does not have it.
pub(super) fn load_bias(pid: u32, path: &Path, file: &object::File) -> Result<Option<u64>> {
    let maps =
        std::fs::read(format!("/proc/{pid}/maps")).with_context(|| format!("process {pid}"))?;
    let path = path.canonicalize().with_context(|| path.display().to_string())?;
    // Each line is `start-end permissions offset device inode path`, by rising address.
    let first_mapping = String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let [range, _, offset, _, _, name] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let number = |text| u64::from_str_radix(text, 16).ok();
        if name.trim_start() != path.to_string_lossy() {
            return None;
        }
        number(range.split('-').next()?).zip(number(offset))
    });
    let first_segment = file.segments().min_by_key(ObjectSegment::address);
    Ok(first_mapping.zip(first_segment).map(|((start, offset), segment)| {
        start
            .wrapping_sub(offset)
            .wrapping_sub(segment.address().wrapping_sub(segment.file_range().0))
    }))
}
