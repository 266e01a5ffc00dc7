//! Reads a linker's command line, and keeps a copy of each file that it names.

use super::watch::Invocation;
use anyhow::{Context, Result};
use object::read::archive::ArchiveFile;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectKind, ObjectSection};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Options whose value is no input, though a file may have that name.
const NAMING: [&str; 12] = [
    "-soname",
    "-h",
    "-dynamic-linker",
    "-rpath",
    "-rpath-link",
    "-m",
    "-z",
    "-u",
    "-e",
    "-flavor",
    "-y",
    "-mllvm",
];
/// Options that write a file or serve LTO, which another link must do without.
const DROPPED: [&str; 12] = [
    "-Map",
    "-dependency-file",
    "-out-implib",
    "-reproduce",
    "-why-extract",
    "-print-archive-stats",
    "-plugin",
    "-plugin-opt",
    "-thinlto-cache-dir",
    "-lto-obj-path",
    "-print-symbol-order",
    "-print-symbol-counts",
];
const MOST_RESPONSE_FILES: usize = 1000;

#[derive(Clone, Debug)]
pub(super) enum Argument {
    Word(OsString),
    /// Our copy of an object or an archive.
    Code(PathBuf),
    /// A shared library, by its fingerprint, and the word that named it.
    Shared(u32, OsString),
}

/// A link, as it can be made again.
#[derive(Clone, Debug)]
pub(super) struct Link {
    pub linker: Invocation,
    pub arguments: Vec<Argument>,
    pub output: PathBuf,
    pub soname: Option<OsString>,
}

/// Keeps copies in a folder, one of each version of a file.
pub(super) struct Keeper {
    folder: PathBuf,
    known: HashMap<[u64; 5], Kept>,
}

#[derive(Clone)]
enum Kept {
    Code(PathBuf),
    Shared(u32),
    /// A script, or a list of symbols.
    Text(PathBuf),
}

/// Equal for two files that hold the same program, stripped or not.
pub(super) fn fingerprint(bytes: &[u8]) -> Option<u32> {
    let (file, mut sum) = (ElfFile64::<Endianness>::parse(bytes).ok()?, crc32fast::Hasher::new());
    for section in
        [".text", ".rodata", ".data"].iter().filter_map(|name| file.section_by_name(name))
    {
        sum.update(section.data().ok()?);
    }
    (file.kind() != ObjectKind::Relocatable).then(|| sum.finalize())
}

impl Keeper {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, known: HashMap::new() }
    }

    /// `None` for a link that makes no program or shared library.
    pub fn capture(&mut self, linker: Invocation) -> Result<Option<Link>> {
        let words = expand_responses(&linker);
        if words.iter().any(|word| {
            ["-r", "--relocatable", "-i", "--version"].contains(&&*word.to_string_lossy())
        }) {
            return Ok(None);
        }
        let mut link = Link {
            arguments: Vec::new(),
            output: linker.folder.join("a.out"),
            soname: None,
            linker,
        };
        let search: Vec<_> = options(&words)
            .filter(|it| it.0 == "-L")
            .map(|it| link.linker.folder.join(it.1))
            .collect();
        let mut is_static = false;
        for (option, value) in options(&words) {
            let joined = |separator: &str, value: &OsStr| {
                OsString::from_iter([option.as_ref(), separator.as_ref(), value])
            };
            let as_given = match &*option {
                "" | "-l" | "-L" => joined("", value),
                _ => joined(if value.is_empty() { "" } else { "=" }, value),
            };
            // The linker takes most long options with one dash or two.
            let name = with_one_dash(&option);
            let input = match name {
                "-o" | "-output" => {
                    link.output = link.linker.folder.join(value);
                    continue;
                }
                _ if DROPPED.contains(&name) => continue,
                _ if NAMING.contains(&name) => {
                    link.soname =
                        link.soname.or(matches!(name, "-soname" | "-h").then(|| value.to_owned()));
                    link.arguments.extend(
                        [option.as_ref(), value].map(|it: &OsStr| Argument::Word(it.to_owned())),
                    );
                    continue;
                }
                "-Bstatic" | "-static" | "-Bdynamic" => {
                    is_static = name != "-Bdynamic";
                    None
                }
                "-l" => find_library(&search, value, is_static),
                _ => Some(link.linker.folder.join(value)).filter(|path| path.is_file()),
            };
            let is_input = matches!(name, "" | "-l");
            link.arguments.push(match input.map(|path| self.keep(&path)).transpose()? {
                Some(Kept::Code(copy)) if is_input => Argument::Code(copy),
                Some(Kept::Shared(fingerprint)) if is_input => {
                    Argument::Shared(fingerprint, as_given)
                }
                // A library that is a script may name files beside it.
                Some(Kept::Text(copy)) if name != "-l" => {
                    Argument::Word(joined(if is_input { "" } else { "=" }, copy.as_ref()))
                }
                _ => Argument::Word(as_given),
            });
        }
        Ok(Some(link))
    }

    fn keep(&mut self, path: &Path) -> Result<Kept> {
        let context = || format!("cannot keep {} for linking again", path.display());
        let found = path.metadata().with_context(context)?;
        let version = [
            found.dev(),
            found.ino(),
            found.len(),
            found.ctime() as u64,
            found.ctime_nsec() as u64,
        ];
        if let Some(kept) = self.known.get(&version) {
            return Ok(kept.clone());
        }
        let mut bytes = std::fs::read(path).with_context(context)?;
        // A linker script may pick files by their names.
        let folder = self.folder.join(self.known.len().to_string());
        let copy = folder.join(path.file_name().unwrap_or_default());
        let kept = match fingerprint(&bytes) {
            Some(fingerprint) => Kept::Shared(fingerprint),
            None => {
                if bytes.starts_with(&object::archive::THIN_MAGIC) {
                    bytes = thicken(path, &bytes).with_context(context)?;
                }
                std::fs::create_dir_all(folder)
                    .and_then(|()| std::fs::write(&copy, &bytes))
                    .with_context(context)?;
                if codealign_audit::is_binary(&bytes) { Kept::Code(copy) } else { Kept::Text(copy) }
            }
        };
        Ok(self.known.entry(version).or_insert(kept).clone())
    }
}

/// An archive that holds the members which a thin one only names.
fn thicken(path: &Path, thin: &[u8]) -> Result<Vec<u8>> {
    let read = |member: object::Result<object::read::archive::ArchiveMember>| {
        let file = path.with_file_name(OsStr::from_bytes(member?.name()));
        Ok((
            file.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            std::fs::read(file)?,
        ))
    };
    super::room::write_archive(
        ArchiveFile::parse(thin)?.members().map(read).collect::<Result<_>>()?,
    )
}

/// The arguments, with the words of each `@file` in its place.
fn expand_responses(linker: &Invocation) -> Vec<OsString> {
    let (mut pending, mut words, mut files) =
        (Vec::from_iter(linker.arguments.iter().skip(1).rev().cloned()), Vec::new(), 0);
    while let Some(word) = pending.pop() {
        let name = word.as_bytes().strip_prefix(b"@").filter(|_| files < MOST_RESPONSE_FILES);
        let text =
            name.and_then(|name| std::fs::read(linker.folder.join(OsStr::from_bytes(name))).ok());
        files += usize::from(text.is_some());
        match text.and_then(|text| shlex::bytes::split(&text)) {
            Some(inner) => {
                pending.extend(inner.iter().rev().map(|word| OsStr::from_bytes(word).to_owned()))
            }
            None => words.push(word),
        }
    }
    words
}

/// Each option and its value, which may be empty. An input is a value with no option. So is the separate
/// value of an option that we do not know, which comes to the same words.
fn options(words: &[OsString]) -> impl Iterator<Item = (String, &OsStr)> {
    let mut words = words.iter().map(|word| word.as_bytes());
    std::iter::from_fn(move || {
        let word = words.next()?;
        let text = String::from_utf8_lossy(word);
        let name = with_one_dash(&text);
        let (option, value) = match word {
            _ if ["-o", "-output", "-l", "-L"]
                .iter()
                .chain(&NAMING)
                .chain(&DROPPED)
                .any(|&it| it == name) =>
            {
                (word, words.next().unwrap_or_default())
            }
            [b'-', b'l' | b'L', ..] => word.split_at(2),
            [b'-', ..] => {
                match word.iter().position(|&byte| byte == b'=').filter(|&at| at + 1 < word.len()) {
                    Some(at) => (&word[..at], &word[at + 1..]),
                    None => (word, &[][..]),
                }
            }
            _ => (&[][..], word),
        };
        Some((String::from_utf8_lossy(option).into_owned(), OsStr::from_bytes(value)))
    })
}

/// What `-l` means by `name`, if it is in one of the folders of `-L`.
fn find_library(folders: &[PathBuf], name: &OsStr, is_static: bool) -> Option<PathBuf> {
    let files: Vec<OsString> = match name.as_bytes().strip_prefix(b":") {
        Some(exact) => vec![OsStr::from_bytes(exact).into()],
        None => [".so", ".a"][usize::from(is_static)..]
            .iter()
            .map(|end| OsString::from_iter(["lib".as_ref(), name, end.as_ref()]))
            .collect(),
    };
    folders
        .iter()
        .flat_map(|folder| files.iter().map(|file| folder.join(file)))
        .find(|path| path.is_file())
}

/// Linkers take a long option with one dash or two.
fn with_one_dash(option: &str) -> &str {
    option.strip_prefix('-').filter(|it| it.starts_with('-')).unwrap_or(option)
}
