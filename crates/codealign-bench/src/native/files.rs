//! What kind a file is, when it changed, and whether two hold the same program.

use anyhow::{Context, Result};
use object::read::elf::{ElfFile64, SectionHeader};
use object::{Endianness, Object, ObjectSection, elf};
use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What a file's first bytes say that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// An executable or a shared library.
    Module,
    /// An object, an archive or bitcode: what a linker takes code from.
    LinkerInput,
    /// It starts with `#!`.
    Script,
    Other,
}

impl Kind {
    /// `None` unless `path` is a regular file.
    pub fn of(path: &Path) -> Option<Self> {
        const TYPE_FIELD: usize = 16;
        if !path.is_file() {
            return None;
        }
        let mut head = Vec::new();
        File::open(path).ok()?.take(TYPE_FIELD as u64 + 2).read_to_end(&mut head).ok()?;
        Some(if head.starts_with(&elf::ELFMAG) {
            match head.get(TYPE_FIELD).map(|&low| u16::from(low)) {
                Some(elf::ET_EXEC | elf::ET_DYN) => Self::Module,
                Some(elf::ET_REL) => Self::LinkerInput,
                _ => Self::Other,
            }
        } else if codealign_audit::is_archive(&head) || codealign_audit::is_bitcode(&head) {
            Self::LinkerInput
        } else if head.starts_with(b"#!") {
            Self::Script
        } else {
            Self::Other
        })
    }
}

/// A time, by the clock that stamps files. That one lags behind the system's by a few milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Stamp {
    seconds: i64,
    nanoseconds: i64,
}

impl Stamp {
    pub fn now(folder: &Path) -> Result<Self> {
        Ok(Self::of_last_change(&tempfile::tempfile_in(folder)?.metadata()?))
    }

    /// No tool can set this time back, as `cp -p` does the time of the last write.
    pub fn of_last_change(file: &Metadata) -> Self {
        Self { seconds: file.ctime(), nanoseconds: file.ctime_nsec() }
    }
}

/// Equal for two files that give a process the same code and data, stripped or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    /// Of a module, it covers each section that is loaded but the build id, which may be drawn at random. Of any
    /// other file it covers every byte.
    pub fn of(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
        let mut hasher = DefaultHasher::new();
        match ElfFile64::<Endianness>::parse(&*bytes) {
            Ok(file) if file.sections().next().is_some() => {
                file.entry().hash(&mut hasher);
                for section in file.sections() {
                    let flags = section.elf_section_header().sh_flags(file.endian());
                    let is_loaded = flags & u64::from(elf::SHF_ALLOC) != 0;
                    if is_loaded && section.size() > 0 && section.name() != Ok(".note.gnu.build-id")
                    {
                        (section.address(), section.size(), section.data().ok()).hash(&mut hasher);
                    }
                }
            }
            _ => bytes.hash(&mut hasher),
        }
        Ok(Self(hasher.finish()))
    }
}
