//! The files that a binary points to: a thin archive's members, and a stripped file's symbols.

use anyhow::{Context, Result};
use memmap2::Mmap;
use object::Object;
use object::read::archive::ArchiveFile;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Where distributions install the symbols that they strip.
const DEBUG_FOLDER: &str = "/usr/lib/debug";

pub(crate) fn map(path: &Path) -> Result<Mmap> {
    // Opening a pipe would wait for a writer.
    let is_file = path.metadata().with_context(|| path.display().to_string())?.is_file();
    anyhow::ensure!(is_file, "{}: not a regular file", path.display());
    // SAFETY: as for any reader of a mapped file, nobody may shorten it meanwhile.
    let mapped = std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    mapped.with_context(|| path.display().to_string())
}

/// The members of the archive at `path`, in order, if it is thin.
pub(crate) fn thin_members(path: &Path, bytes: &[u8]) -> Result<Vec<Mmap>> {
    let Some(archive) = ArchiveFile::parse(bytes).ok().filter(ArchiveFile::is_thin) else {
        return Ok(Vec::new());
    };
    let real = path.canonicalize().unwrap_or_default();
    let folder = real.parent().unwrap_or(Path::new(""));
    let members = archive.members().map(|it| map(&folder.join(OsStr::from_bytes(it?.name()))));
    members
        .collect::<Result<_>>()
        .with_context(|| format!("{}: a member of this thin archive", path.display()))
}

/// The file that holds the symbols which were stripped from the one at `path`. It is looked for
/// where gdb looks, and taken only if it is of the same build.
pub(crate) fn debug_file(path: &Path, bytes: &[u8]) -> Option<Mmap> {
    let file = object::File::parse(bytes).ok().filter(|file| file.symbols().next().is_none())?;
    let build_id = file.build_id().ok()?;
    let link = file.gnu_debuglink().ok()?;
    let by_id = build_id.and_then(<[u8]>::split_first).map(|(first, rest)| {
        format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{}.debug", hex::encode(rest)).into()
    });
    let real = path.canonicalize().ok()?;
    let folder = real.parent()?;
    let folders = [
        folder.to_owned(),
        folder.join(".debug"),
        Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").ok()?),
    ];
    let by_link =
        link.iter().flat_map(|(name, _)| folders.iter().map(|it| it.join(OsStr::from_bytes(name))));
    let is_same_build = |debug: &Mmap| match (build_id, link) {
        (Some(_), _) => object::File::parse(&**debug)
            .is_ok_and(|it| it.build_id() == Ok(build_id) && it.symbols().next().is_some()),
        (None, link) => link.is_some_and(|(_, checksum)| checksum == crc32fast::hash(debug)),
    };
    by_link.chain(by_id).filter_map(|path| map(&path).ok()).find(is_same_build)
}
