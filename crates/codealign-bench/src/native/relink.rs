//! Makes a link again, with its code in another place.
//!
//! A first link has a mark after each section of code. The marks show which sections the linker keeps,
//! and in what order, whichever linker it is. From then on each section's address can be chosen by the
//! dead bytes after the one before it.

use super::capture::{Argument, Link};
use super::room::{CodeSection, MOST_ROOM, make_room};
use super::{FILL, Mobility};
use anyhow::{Context, Result, ensure};
use codealign_driver::run::tied_to_parent;
use memmap2::MmapMut;
use object::write::{Symbol, SymbolSection};
use object::{Object, ObjectSection, SectionKind};
use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// A mark is this, and then the numbers of a file and of its section.
const MARK: &[u8; 8] = b"\xf1cod\xe4l\xefn";
const MARK_BYTES: usize = 16;
/// Keeps the linker from dropping our own first section.
const LEAD_SYMBOL: &str = "codealign.lead";

/// An input whose sections have room.
struct File {
    kept: PathBuf,
    path: PathBuf,
    bytes: MmapMut,
    sections: Vec<CodeSection>,
    is_orderless: bool,
}

impl File {
    fn set_dead_bytes(&mut self, section: usize, len: u64) {
        let CodeSection { size_field, size, .. } = self.sections[section];
        self.bytes[size_field..][..8].copy_from_slice(&(size + len).to_le_bytes());
    }
}

/// A section that is in the output.
#[derive(Clone, Copy)]
struct Live {
    file: usize,
    section: usize,
    /// The linker goes through the files once for each kind of section, such as `.text.startup`.
    pass: usize,
}

pub(super) struct Relinker {
    link: Link,
    /// In the order of the command line, after our own.
    files: Vec<File>,
    live: Vec<Live>,
    first_address: u64,
    /// The fingerprints and names of the build's own shared libraries.
    libraries: Vec<(u32, OsString)>,
}

/// An object with one dead section, of the kind that linkers put first.
fn lead_object() -> Result<Vec<u8>> {
    let arch = if cfg!(target_arch = "aarch64") {
        object::Architecture::Aarch64
    } else {
        object::Architecture::X86_64
    };
    let mut lead =
        object::write::Object::new(object::BinaryFormat::Elf, arch, object::Endianness::Little);
    let section = lead.add_section(Vec::new(), b".text.unlikely".into(), SectionKind::Text);
    // The room after a section grows with its size.
    lead.append_section_data(section, &[FILL; 8 * MOST_ROOM as usize], 4);
    lead.add_section(
        Vec::new(),
        b".note.GNU-stack".into(),
        SectionKind::Elf(object::elf::SHT_PROGBITS),
    );
    lead.add_symbol(Symbol {
        name: LEAD_SYMBOL.into(),
        value: 0,
        size: 0,
        kind: object::SymbolKind::Label,
        scope: object::SymbolScope::Linkage,
        weak: false,
        section: SymbolSection::Section(section),
        flags: object::SymbolFlags::None,
    });
    Ok(lead.write()?)
}

fn draw(seed: u64, key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (seed, key).hash(&mut hasher);
    hasher.finish()
}

impl Relinker {
    /// Keeps its files in `folder`. `None` if the link compiles code, which we then cannot move.
    pub fn new(link: Link, libraries: Vec<(u32, OsString)>, folder: &Path) -> Result<Option<Self>> {
        let mut inputs = vec![(PathBuf::from("lead.o"), lead_object()?)];
        for argument in &link.arguments {
            if let Argument::Code(kept) = argument
                && inputs.iter().all(|(known, _)| known != kept)
            {
                inputs.push((kept.clone(), std::fs::read(kept)?));
            }
        }
        let mut files = Vec::new();
        for (index, (kept, bytes)) in inputs.into_iter().enumerate() {
            let name = kept.file_name().unwrap_or_default();
            let Some(roomy) = make_room(&bytes).with_context(|| name.display().to_string())? else {
                return Ok(None);
            };
            let path = folder.join(index.to_string()).join(name);
            std::fs::create_dir_all(folder.join(index.to_string()))?;
            std::fs::write(&path, &roomy.bytes)?;
            // SAFETY: the file is in our own folder, and only linkers that we wait for read it.
            let bytes = unsafe {
                MmapMut::map_mut(&std::fs::File::options().read(true).write(true).open(&path)?)
            }?;
            files.push(File {
                kept,
                path,
                bytes,
                sections: roomy.sections,
                is_orderless: roomy.is_orderless && index > 0,
            });
        }
        // Our own section needs its room, and not its size.
        let lead = &mut files[0].sections[0];
        (lead.room_start, lead.size) = (lead.room_start - lead.size as usize + 4, 4);
        Ok(Some(Self { link, files, live: Vec::new(), first_address: 0, libraries }))
    }

    /// Links `output` with marks, and learns from them.
    pub fn calibrate(&mut self, output: &Path) -> Result<Mobility> {
        self.write_marks(true);
        self.run_linker(&Vec::from_iter(0..self.files.len()), output)?;
        self.write_marks(false);
        let (bytes, mut marks, mut mobility) =
            (std::fs::read(output)?, Vec::new(), Mobility::default());
        for text in
            object::File::parse(&*bytes)?.sections().filter(|it| it.kind() == SectionKind::Text)
        {
            let code = text.data()?;
            mobility.text_bytes += text.size();
            for at in memchr::memmem::find_iter(code, MARK) {
                let number =
                    |at: usize| Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?) as usize);
                let place = number(at + 8).zip(number(at + 12));
                let is_ours = |&(file, section): &(usize, usize)| {
                    self.files.get(file).is_some_and(|it| section < it.sections.len())
                };
                marks.extend(
                    place
                        .filter(is_ours)
                        .map(|(file, section)| (text.address() + at as u64, file, section)),
                );
            }
        }
        marks.sort_unstable();
        for &(end, file, section) in &marks {
            let CodeSection { size, functions, .. } = self.files[file].sections[section];
            if self.live.is_empty() {
                self.first_address = end - size;
            }
            let pass = self.live.last().map_or(0, |last| last.pass + usize::from(file < last.file));
            self.live.push(Live { file, section, pass });
            mobility.text_bytes -= MARK_BYTES as u64;
            // Start-up code is not the user's to compile otherwise.
            if file > 0
                && !self.files[file]
                    .path
                    .file_name()
                    .is_some_and(|it| it.to_string_lossy().contains("crt"))
            {
                mobility.sections += 1;
                mobility.functions += functions;
            }
            mobility.movable_bytes +=
                size.next_multiple_of(self.files[file].sections[section].alignment.min(64));
        }
        Ok(mobility)
    }

    fn write_marks(&mut self, are_on: bool) {
        for (number, file) in (0u32..).zip(&mut self.files) {
            for section in 0..file.sections.len() {
                let mark =
                    [&MARK[..], &number.to_le_bytes(), &(section as u32).to_le_bytes()].concat();
                let start = file.sections[section].room_start;
                file.bytes[start..][..MARK_BYTES].copy_from_slice(if are_on {
                    &mark
                } else {
                    &[FILL; MARK_BYTES]
                });
                file.set_dead_bytes(section, if are_on { MARK_BYTES as u64 } else { 0 });
            }
        }
    }

    /// Links `output` in the placement that `seed` and `turn` stand for. A section's place within a line
    /// depends on its largest function's name, so code that two builds share has the same luck in both.
    pub fn place(&mut self, seed: u64, turn: u8, output: &Path) -> Result<()> {
        let (order, mut live, mut address) =
            (self.draw_order(seed), self.live.clone(), self.first_address);
        let mut ranks = vec![0; order.len()];
        order.iter().enumerate().for_each(|(rank, &file)| ranks[file] = rank);
        live.sort_by_key(|it| (it.pass, ranks[it.file]));
        for pair in live.windows(2) {
            let [this, next] =
                [pair[0], pair[1]].map(|it| &self.files[it.file].sections[it.section]);
            let end = address.next_multiple_of(this.alignment) + this.size;
            let wanted =
                draw(seed, next.anchor.0).wrapping_add(turn.into()).wrapping_sub(next.anchor.1);
            let len = (wanted - wanted % next.alignment).wrapping_sub(end) % this.room;
            self.files[pair[0].file].set_dead_bytes(pair[0].section, len);
            address = end + len;
        }
        live.last()
            .into_iter()
            .for_each(|last| self.files[last.file].set_dead_bytes(last.section, 0));
        self.run_linker(&order, output)
    }

    /// The file for each place. Orderless objects change places, but never pass an archive or an option.
    fn draw_order(&self, seed: u64) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.files.len());
        let is_object = |argument: &Argument| {
            self.file_of(argument)
                .is_some_and(|it| !codealign_audit::is_archive(&self.files[it].bytes))
        };
        for run in self.link.arguments.split(|argument| !is_object(argument)) {
            let mut places: Vec<_> = run
                .iter()
                .filter_map(|it| self.file_of(it))
                .filter(|&it| self.files[it].is_orderless)
                .collect();
            places.sort_unstable();
            places.dedup();
            let mut files: Vec<_> = places.iter().map(|&place| order[place]).collect();
            files.sort_by_cached_key(|&file| draw(seed, self.files[file].path.file_name()));
            places.into_iter().zip(files).for_each(|(place, file)| order[place] = file);
        }
        order
    }

    fn file_of(&self, argument: &Argument) -> Option<usize> {
        let Argument::Code(kept) = argument else { return None };
        self.files.iter().position(|file| file.kept.as_os_str() == kept.as_os_str())
    }

    /// The build's own libraries must be beside `output` already.
    fn run_linker(&self, order: &[usize], output: &Path) -> Result<()> {
        let folder = output.parent().context("an output is in a folder")?;
        let mut words: Vec<OsString> =
            vec!["-u".into(), LEAD_SYMBOL.into(), self.files[0].path.clone().into()];
        if !self.libraries.is_empty() {
            words.extend([
                "-rpath".into(),
                "$ORIGIN".into(),
                "-rpath-link".into(),
                folder.into(),
                "-L".into(),
                folder.into(),
            ]);
        }
        let flavor = if matches!(self.link.arguments.first(), Some(Argument::Word(word)) if word == "-flavor")
        {
            2
        } else {
            0
        };
        let word = |argument: &Argument| match argument {
            Argument::Word(word) => word.clone(),
            Argument::Code(_) => self.files[order[self.file_of(argument).expect("each was kept")]]
                .path
                .clone()
                .into(),
            Argument::Shared(fingerprint, word) => {
                match self.libraries.iter().find(|it| it.0 == *fingerprint) {
                    Some((_, name)) => OsString::from_iter(["-l:".as_ref(), name.as_os_str()]),
                    None => word.clone(),
                }
            }
        };
        words.extend(self.link.arguments[flavor..].iter().map(word));
        words.extend(["-o".into(), output.into()]);
        // A large link is over the limit of a command line.
        let mut responses = tempfile::NamedTempFile::new_in(folder)?;
        let escape = |&byte: &u8| {
            (byte.is_ascii_whitespace() || b"\\'\"".contains(&byte))
                .then_some(b'\\')
                .into_iter()
                .chain([byte])
        };
        let text: Vec<_> = words
            .iter()
            .flat_map(|word| word.as_bytes().iter().flat_map(escape).chain([b'\n']))
            .collect();
        std::io::Write::write_all(&mut responses, &text)?;

        let linker = &self.link.linker;
        let variables = linker.environment.iter().filter_map(|variable| {
            let (name, value) = variable
                .as_bytes()
                .split_at(variable.as_bytes().iter().position(|&it| it == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        });
        let mut command = Command::new(&linker.program);
        command.arg0(&linker.arguments[0]).args(self.link.arguments[..flavor].iter().map(word));
        command
            .arg(OsString::from_iter(["@".as_ref(), responses.path().as_os_str()]))
            .env_clear()
            .envs(variables);
        command
            .current_dir(if linker.folder.is_dir() { &linker.folder } else { folder })
            .stdin(Stdio::null());
        let ended =
            tied_to_parent(&mut command).output().context("cannot start the linker again")?;
        ensure!(
            ended.status.success(),
            "cannot link again{}",
            crate::worker::last_words(&ended.stderr)
        );
        Ok(())
    }
}
