//! Tells kinds of file apart.

use anyhow::{Result, ensure};
use codealign_core::Arch;
use object::read::archive::ArchiveFile;
use object::{Architecture, FileKind, Object, ObjectKind};

/// Whether `bytes` are LLVM's bitcode.
pub fn is_bitcode(bytes: &[u8]) -> bool {
    bytes.starts_with(b"BC\xc0\xde")
}

/// Whether `bytes` are an archive, thin or not.
pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(b"!<")
}

#[doc(hidden)]
pub fn open_archive(bytes: &[u8]) -> Result<ArchiveFile<'_>> {
    let archive = ArchiveFile::parse(bytes)?;

    // Only the index shows that an archive was cut off between two members.
    for symbol in archive.symbols()?.into_iter().flatten() {
        ensure!(
            symbol?.offset().0 < bytes.len() as u64,
            "cut short: its index names a member that is missing"
        );
    }
    Ok(archive)
}

/// Whether GCC left only its own IR in this object, for `-flto`.
#[doc(hidden)]
pub fn is_slim_lto(file: &object::File) -> bool {
    file.kind() == ObjectKind::Relocatable && file.symbol_by_name("__gnu_lto_slim").is_some()
}

/// Whether `bytes` start as an object, an archive or a linked file does.
pub fn is_binary(bytes: &[u8]) -> bool {
    FileKind::parse(bytes).is_ok()
        || is_bitcode(bytes)
        || bytes.starts_with(b"\x7fELF")
        || is_archive(bytes)
}

#[doc(hidden)]
pub fn arch_of(file: &object::File) -> Option<Arch> {
    match file.architecture() {
        Architecture::X86_64 => Some(Arch::X86_64),
        Architecture::Aarch64 if file.is_little_endian() => Some(Arch::Aarch64),
        Architecture::Alpha => Some(Arch::Alpha),
        _ => None,
    }
}
