//! A file to audit: a binary as it is, or an input compiled for the purpose.

use crate::kinds::{arch_of, is_archive, is_binary, is_bitcode, is_slim_lto, open_archive};
use crate::{Section, companions};
use anyhow::{Context, Result, bail};
use codealign_core::{Detail, Policy, Report};
use codealign_cwasm::{Cwasm, Provenance, ReleaseOptions};
use memmap2::Mmap;
use object::read::macho::{FatArch, MachOFatFile};
use object::{Architecture, FileKind, Object, ObjectSection};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Compiles some input under a policy, to an object file or a `.cwasm` and its report.
pub type Compiler = Arc<dyn Fn(&Policy, Detail) -> Result<(Vec<u8>, Report)> + Send + Sync>;

/// A file that holds machine code, or can be compiled to some.
pub struct Subject {
    path: PathBuf,
    contents: Contents,
    /// If it is a thin archive, its members.
    thin_members: Vec<Mmap>,
    /// If it is stripped, the file that has its symbols.
    debug_file: Option<Mmap>,
    /// What makes it again under another policy.
    compiler: Option<Compiler>,
    /// If it is a `.cwasm`, how to tell its release.
    release: ReleaseOptions,
    /// Whether text for a processor that we cannot decode counts as unknown, where it would be refused.
    takes_any_processor: bool,
}

enum Contents {
    Mapped(Mmap),
    Read(Vec<u8>),
    Compiled { file: Vec<u8>, report: Box<Report> },
}

/// One object file, which may be a member of an archive.
pub(crate) struct Member<'a> {
    /// `file`, `archive(member)`, or for a universal file `file[architecture]`.
    pub name: String,
    /// `None` for an object for LTO, which gets its code only when it is linked.
    pub file: Option<object::File<'a>>,
}

impl Subject {
    /// What `compiler` makes under `policy`. `path` is for messages.
    pub fn compile(
        path: &Path,
        compiler: Compiler,
        policy: &Policy,
        detail: Detail,
    ) -> Result<Self> {
        let (file, report) = compiler(policy, detail.max(Detail::Pads))?;
        let contents = Contents::Compiled { file, report: report.into() };
        Ok(Self { compiler: Some(compiler), ..Self::alone(path, contents) })
    }

    /// Says that it is a `.cwasm`, which `compiler` can lay out unless that has been done.
    pub fn into_cwasm(mut self, release: ReleaseOptions, compiler: Compiler) -> Self {
        self.release = release;
        if Cwasm::read(self.bytes(), release).is_ok_and(|file| file.provenance().is_none()) {
            self.compiler = Some(compiler);
        }
        self
    }

    /// Lets its text be for a processor that we cannot decode.
    pub fn for_any_processor(self) -> Self {
        Self { takes_any_processor: true, ..self }
    }

    /// Whether we can decode any of its code.
    pub fn is_decodable(&self) -> Result<bool> {
        let members = self.members()?;
        Ok(members.is_empty()
            || members.iter().any(|it| it.file.as_ref().and_then(arch_of).is_some()))
    }

    /// The file that has its symbols, if it is stripped.
    pub(crate) fn debug_file(&self) -> Option<object::File<'_>> {
        object::File::parse(self.debug_file.as_deref()?).ok()
    }

    /// Its tables, if it is a `.cwasm` whose formats we know. Any other is read by its symbols.
    pub(crate) fn cwasm(&self) -> Result<Option<Cwasm<'_>>> {
        match Cwasm::read(self.bytes(), self.release) {
            Err(error @ codealign_cwasm::Error::Damaged(_)) => {
                Err(error).context(self.path.display().to_string())
            }
            outcome => Ok(outcome.ok()),
        }
    }

    pub(crate) fn provenance(&self) -> Option<Provenance> {
        self.cwasm().ok()??.provenance().cloned()
    }

    /// Whether [`recompile`](Self::recompile) can work.
    pub fn can_recompile(&self) -> bool {
        self.compiler.is_some()
    }

    fn alone(path: &Path, contents: Contents) -> Self {
        Self {
            path: path.to_owned(),
            contents,
            thin_members: Vec::new(),
            debug_file: None,
            compiler: None,
            release: ReleaseOptions::default(),
            takes_any_processor: false,
        }
    }

    /// The same input under another policy. Fails for a binary.
    pub fn recompile(&self, policy: &Policy) -> Result<Self> {
        let Some(compiler) = &self.compiler else {
            bail!(
                "{}: a binary cannot be compiled again: try `audit --what-if`",
                self.path.display()
            )
        };
        Self::compile(&self.path, compiler.clone(), policy, Detail::Pads)
    }

    /// Maps the file at `path`, and those that it points to.
    pub fn map(path: &Path) -> Result<Self> {
        let mapped = companions::map(path)?;
        Ok(Self {
            thin_members: companions::thin_members(path, &mapped)?,
            debug_file: companions::debug_file(path, &mapped),
            ..Self::alone(path, Contents::Mapped(mapped))
        })
    }

    /// A binary that is already in memory. `path` is for messages.
    pub fn from_bytes(path: &Path, bytes: Vec<u8>) -> Self {
        Self::alone(path, Contents::Read(bytes))
    }

    /// Where it came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The binary's bytes.
    pub fn bytes(&self) -> &[u8] {
        match &self.contents {
            Contents::Mapped(bytes) => bytes,
            Contents::Read(bytes) => bytes,
            Contents::Compiled { file, .. } => file,
        }
    }

    /// The size of its file, and of the members of a thin archive.
    pub fn file_bytes(&self) -> u64 {
        self.thin_members.iter().map(|member| member.len() as u64).sum::<u64>()
            + self.bytes().len() as u64
    }

    /// What the pass did, if the subject was compiled here.
    pub fn report(&self) -> Option<&Report> {
        match &self.contents {
            Contents::Compiled { report, .. } => Some(report),
            _ => None,
        }
    }

    /// Its executable sections. Fails for an architecture that we cannot decode.
    pub fn sections(&self) -> Result<Vec<Section<'_>>> {
        let mut sections = Vec::new();
        let members = self.members()?;
        let has_ours = members.iter().any(|it| it.file.as_ref().and_then(arch_of).is_some());
        let is_universal = matches!(
            FileKind::parse(self.bytes()),
            Ok(FileKind::MachOFat32 | FileKind::MachOFat64)
        );
        let debug_file = self.debug_file();
        let cwasm = self.cwasm()?;
        for Member { name, file } in members {
            let Some(file) = file else {
                bail!("{name}: an object for LTO has no machine code yet: audit the linked file")
            };
            let found = match arch_of(&file) {
                None if (is_universal && has_ours) || self.takes_any_processor => {
                    Section::all_unread(&name, &file)
                }
                _ => Section::all_of(
                    &name,
                    &file,
                    debug_file.as_ref(),
                    cwasm.as_ref(),
                    self.report(),
                ),
            };
            sections.extend(found.context(name)?);
        }
        let is_archive = is_archive(self.bytes());
        for section in &mut sections {
            section.is_in_archive = is_archive;
            section.can_recompile = self.can_recompile();
        }
        Ok(sections)
    }

    pub(crate) fn members(&self) -> Result<Vec<Member<'_>>> {
        let name = self.path.display().to_string();
        let bytes = self.bytes();
        match FileKind::parse(bytes) {
            Ok(FileKind::MachOFat32) => {
                Member::all_of_slices::<object::macho::FatArch32>(&name, bytes)
            }
            Ok(FileKind::MachOFat64) => {
                Member::all_of_slices::<object::macho::FatArch64>(&name, bytes)
            }
            _ => Member::all_of(name, bytes, &self.thin_members),
        }
    }
}

impl<'a> Member<'a> {
    fn all_of_slices<Slice: FatArch>(name: &str, bytes: &'a [u8]) -> Result<Vec<Self>> {
        let damaged = || format!("{name}: cut short, or no universal file");
        let mut members = Vec::new();
        for slice in MachOFatFile::<Slice>::parse(bytes).with_context(damaged)?.arches() {
            let is_arm64e = slice.cpusubtype() & !object::macho::CPU_SUBTYPE_MASK
                == object::macho::CPU_SUBTYPE_ARM64E;
            let arch = match slice.architecture() {
                Architecture::Aarch64 if is_arm64e => "arm64e".into(),
                Architecture::Aarch64 => "arm64".into(),
                other => format!("{other:?}").to_lowercase(),
            };
            members.extend(Self::all_of(
                format!("{name}[{arch}]"),
                slice.data(bytes).with_context(damaged)?,
                &[],
            )?);
        }
        Ok(members)
    }

    fn all_of(name: String, bytes: &'a [u8], thin_members: &'a [Mmap]) -> Result<Vec<Self>> {
        if !is_archive(bytes) {
            return Ok(vec![Member::parse(name, bytes)?]);
        }
        let archive = open_archive(bytes).context(name.clone())?;
        let mut members = Vec::new();
        for (index, member) in archive.members().enumerate() {
            let member = member.context(name.clone())?;
            let name = format!("{name}({})", String::from_utf8_lossy(member.name()));
            let bytes = match thin_members.get(index) {
                Some(member) => member,
                None if member.is_thin() => bail!(
                    "{name}: a thin archive must be named as a file, so that its members can be found"
                ),
                None => member.data(bytes).context(name.clone())?,
            };
            // Archives also hold metadata and import stubs.
            if is_binary(bytes) && FileKind::parse(bytes) != Ok(FileKind::CoffImport) {
                members.push(Member::parse(name, bytes)?);
            }
        }
        Ok(members)
    }

    fn parse(name: String, bytes: &'a [u8]) -> Result<Self> {
        if is_bitcode(bytes) {
            return Ok(Self { name, file: None });
        }
        let parsed = object::File::parse(bytes).and_then(|file| {
            file.sections().try_for_each(|section| section.data().map(drop)).map(|()| file)
        });
        let file = parsed.with_context(|| match FileKind::parse(bytes) {
            Ok(FileKind::DyldCache | FileKind::CoffImport) => {
                format!("{name}: a kind of file that holds no object")
            }
            Ok(_) => format!("{name}: cut short or damaged"),
            Err(_) => format!("{name}: cut short, or no object file"),
        })?;
        Ok(Self { name, file: Some(file).filter(|file| !is_slim_lto(file)) })
    }
}
