//! A folder that looks like a side's own, with our copies of some files in it.
//!
//! The folders on the way to those files are real. Everything else is a symbolic link to the original, so a
//! mirror is cheap however large the project is.

use super::files::Kind;
use super::loads::Load;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

enum Entry {
    Folder,
    /// A file that we have kept.
    Copy {
        kept: PathBuf,
        kind: Kind,
    },
    /// A symbolic link that leads here.
    Link(PathBuf),
    /// One that leads to this path in the mirror.
    InnerLink(PathBuf),
}

pub(super) struct Mirror {
    /// What it stands for: the side's folder, or one above that if the build puts its output elsewhere.
    root: PathBuf,
    folder: PathBuf,
    /// By their real paths, so that a folder comes before what it holds.
    entries: BTreeMap<PathBuf, Entry>,
}

impl Mirror {
    /// Copies `files` to `store` as they are now.
    pub fn new(folder: &Path, files: &[(&PathBuf, &Load)], store: &Path) -> Result<Self> {
        let holds_all = |root: &&Path| files.iter().all(|(file, _)| file.starts_with(root));
        let root = folder.ancestors().find(holds_all).expect("the paths are absolute");
        let mut entries = BTreeMap::new();
        // A link on the way to a file must be the mirror's own, or it would lead to the original.
        let mut ways = vec![folder.to_owned()];
        for (index, &(file, load)) in files.iter().enumerate() {
            let kept = store.join(format!("as-built-{index}"));
            copy_with_time(file, &kept)?;
            entries.insert(file.clone(), Entry::Copy { kept, kind: load.kind });
            let names = load.names.iter().chain([file]);
            ways.extend(
                names.flat_map(|name| name.ancestors().skip(1)).flat_map(Path::canonicalize),
            );
        }
        let folders: BTreeSet<_> =
            ways.iter().flat_map(|way| way.ancestors()).filter(|it| it.starts_with(root)).collect();
        entries.extend(folders.iter().map(|&folder| (folder.into(), Entry::Folder)));
        for folder in folders {
            for entry in folder.read_dir()? {
                let path = entry?.path();
                let target = if path.is_symlink() { path.canonicalize().ok() } else { None };
                entries.entry(path.clone()).or_insert(match target {
                    Some(target) if target.starts_with(root) => Entry::InnerLink(target),
                    _ => Entry::Link(path),
                });
            }
        }
        Ok(Self { root: root.into(), folder: folder.into(), entries })
    }

    /// Where `original` is in the mirror at `place`, if that covers it.
    pub fn image_of(&self, original: &Path, place: &Path) -> Option<PathBuf> {
        let within = original.strip_prefix(&self.root).ok()?;
        Some(place.components().chain(within.components()).collect())
    }

    /// The other way round.
    pub fn original_of(&self, image: &Path, place: &Path) -> Option<PathBuf> {
        Some(self.root.join(image.strip_prefix(place).ok()?))
    }

    /// Makes the mirror at `place`. `placed` has the files that stand in for some originals.
    pub fn create(&self, place: &Path, placed: &BTreeMap<PathBuf, PathBuf>) -> Result<()> {
        let image_of = |original| self.image_of(original, place).expect("it is under the root");
        for (original, entry) in &self.entries {
            let image = image_of(original);
            match entry {
                Entry::Folder => std::fs::create_dir_all(image)?,
                Entry::Link(target) => symlink(target, image)?,
                Entry::InnerLink(target) => symlink(image_of(target), image)?,
                Entry::Copy { kept, kind } => {
                    // A file starts sooner or later by how it was written, so each mirror has its own.
                    copy_with_time(placed.get(original).unwrap_or(kept), &image)?;
                    if *kind == Kind::Script {
                        relocate(&image, &self.folder, &image_of(&self.folder))?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// Caches such as Python's go by the time of the last write.
fn copy_with_time(from: &Path, to: &Path) -> Result<()> {
    std::fs::copy(from, to)?;
    Ok(std::fs::File::open(to)?.set_modified(from.metadata()?.modified()?)?)
}

/// Wrappers such as libtool's name the build's libraries by absolute paths.
fn relocate(script: &Path, from: &Path, to: &Path) -> Result<()> {
    let text = std::fs::read(script)?;
    let from = from.as_os_str().as_bytes();
    let mut relocated = Vec::new();
    let mut copied = 0;
    for at in memchr::memmem::find_iter(&text, from) {
        let is_whole_name =
            text.get(at + from.len()).is_none_or(|next| b"/:;'\" \n".contains(next));
        if is_whole_name {
            relocated.extend_from_slice(&text[copied..at]);
            relocated.extend_from_slice(to.as_os_str().as_bytes());
            copied = at + from.len();
        }
    }
    if copied > 0 {
        relocated.extend_from_slice(&text[copied..]);
        let permissions = script.metadata()?.permissions();
        std::fs::remove_file(script)?;
        std::fs::write(script, relocated)?;
        std::fs::set_permissions(script, permissions)?;
    }
    Ok(())
}
