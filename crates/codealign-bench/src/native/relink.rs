//! Makes a link again, with its code and data in other places.
//!
//! First comes the proof: with room after every section and none of it used, the link must give what the build's
//! gave. The next link has a tag after each section of code. The tags show which sections the linker keeps, and
//! where, whichever linker it is. From then on each section's address can be chosen by the dead bytes after the
//! one before it.

use super::Mobility;
use super::files::{Fingerprint, Kind};
use super::links::Link;
use super::replay::{Substitutes, replay};
use super::room::{Contents, FILL, Section, make_room};
use anyhow::{Context, Result, ensure};
use codealign_core::CACHE_LINE;
use memmap2::MmapMut;
use object::{Object, ObjectSection, SectionKind};
use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A tag is this, and then the checksum of its section.
const TAG: &[u8; 8] = b"\xf1cod\xe4l\xefn";
const TAG_BYTES: u64 = 16;

/// The sections that have the same bytes. All get the same dead bytes, so that a linker folds them in every
/// placement if it did in the build.
struct Twins {
    /// Each with the index of its file.
    sections: Vec<(usize, Section)>,
    is_the_systems: bool,
}

impl Twins {
    fn first(&self) -> &Section {
        &self.sections[0].1
    }
}

/// A section of code that is in the output.
struct Live {
    checksum: u64,
    /// The bytes ahead of it that are not ours to move, or for the first, its address.
    gap: u64,
}

pub(super) struct Relinker {
    link: Link,
    folder: PathBuf,
    substitutes: Substitutes,
    /// The inputs that have room.
    files: Vec<MmapMut>,
    twins: HashMap<u64, Twins>,
    /// The names of the module's sections.
    outputs: Vec<String>,
    /// What the next object that can take leads gets them for.
    unled: Vec<Contents>,
    live: Vec<Live>,
    /// Of this one module.
    pub mobility: Mobility,
    /// What one link takes.
    pub link_time: Duration,
}

fn draw(seed: u64, key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (seed, key).hash(&mut hasher);
    hasher.finish()
}

impl Relinker {
    /// For the `link` that made `module`. Keeps its files in `folder`. Fails with the reason if the link cannot
    /// be shown to be the build's.
    pub fn new(link: Link, module: &Path, folder: PathBuf) -> Result<Self> {
        let bytes = std::fs::read(module)?;
        let file = object::File::parse(&*bytes)?;
        let outputs = file.sections().flat_map(|it| it.name()).map(str::to_owned).collect();
        std::fs::create_dir_all(&folder)?;
        let inputs = link.inputs.clone();
        let mut relinker = Self {
            link,
            folder,
            substitutes: Substitutes::default(),
            files: Vec::new(),
            twins: HashMap::new(),
            outputs,
            unled: Vec::new(),
            live: Vec::new(),
            mobility: Mobility::default(),
            link_time: Duration::ZERO,
        };
        // A script that places sections may gather data into tables.
        let has_own_layout =
            inputs.iter().filter(|it| it.kind == Kind::Other && !it.is_the_systems).any(|it| {
                std::fs::read(&it.kept)
                    .is_ok_and(|it| memchr::memmem::find(&it, b"SECTIONS").is_some())
            });
        relinker.mobility.moves_data = !has_own_layout;
        let mut needs_lto = false;
        let mut seen = HashSet::new();
        let objects: Vec<_> = inputs
            .iter()
            .filter(|it| it.kind == Kind::LinkerInput && seen.insert(&it.kept))
            .collect();
        // lld orders its output by the first input that has each section. So the leads of data wait for the last of
        // the start-up files, where they seldom change that order.
        let start_up_files = objects.iter().take_while(|it| it.is_the_systems).count();
        relinker.unled = vec![Contents::Code];
        for (index, input) in objects.into_iter().enumerate() {
            if index + 1 == start_up_files.max(1) {
                relinker.unled.push(Contents::Data);
            }
            let copy = relinker.folder.join(format!("input-{}", relinker.files.len()));
            let context = || input.path.display().to_string();
            match relinker.add(&input.kept, &copy, input.is_the_systems).with_context(context)? {
                Added::Room => _ = relinker.substitutes.inputs.insert(input.kept.clone(), copy),
                Added::NeedsLto => needs_lto = true,
                Added::Nothing => {}
            }
        }
        let trial = relinker.folder.join("trial");
        if relinker.prove(&trial).is_err() {
            relinker.withdraw_data_leads();
            relinker.prove(&trial)?;
        }
        let generated = relinker.substitutes.generated.clone();
        ensure!(
            !needs_lto || !generated.is_empty(),
            "its code is made within the linker. Build without LTO"
        );
        if !generated.is_empty() {
            for object in &generated {
                relinker.add(object, object, false)?;
            }
            relinker.prove(&trial)?;
        }
        relinker.find_live_sections(&trial)?;
        std::fs::remove_file(trial)?;
        Ok(relinker)
    }

    /// Writes `file` to `copy` with room in it.
    fn add(&mut self, file: &Path, copy: &Path, is_the_systems: bool) -> Result<Added> {
        let mut roomy = make_room(&std::fs::read(file)?)?;
        if roomy.needs_lto {
            return Ok(Added::NeedsLto);
        }
        if roomy.sections.is_empty() {
            return Ok(Added::Nothing);
        }
        self.unled.retain(|&contents| roomy.add_leads(contents, &self.outputs).is_none());
        std::fs::write(copy, &roomy.bytes)?;
        let opened = std::fs::File::options().read(true).write(true).open(copy)?;
        // SAFETY: the file is in our own folder, and only linkers that we wait for read it.
        self.files.push(unsafe { MmapMut::map_mut(&opened) }?);
        for section in roomy.sections {
            let twins = self.twins.entry(section.checksum);
            let twins = twins.or_insert(Twins { sections: Vec::new(), is_the_systems });
            twins.sections.push((self.files.len() - 1, section));
        }
        Ok(Added::Room)
    }

    /// For a link that they change. Only the first data of each kind then stays where it is.
    fn withdraw_data_leads(&mut self) {
        let is_data_lead = |it: &Section| it.contents == Contents::Data && it.size == 0;
        for (_, leads) in self.twins.extract_if(|_, twins| is_data_lead(twins.first())) {
            leads.sections.iter().for_each(|(file, lead)| lead.exclude(&mut self.files[*file]));
        }
    }

    fn run_linker(&mut self, output: &Path) -> Result<()> {
        let began = Instant::now();
        replay(&self.link, &mut self.substitutes, &self.folder, output)?;
        self.link_time = began.elapsed();
        Ok(())
    }

    fn prove(&mut self, trial: &Path) -> Result<()> {
        self.run_linker(trial).context("its link cannot be run again")?;
        ensure!(
            Fingerprint::of(trial)? == self.link.result,
            "its link, run again, does not give what the build's gave"
        );
        Ok(())
    }

    fn set_dead_bytes(&mut self, checksum: u64, len: u64) {
        for (file, section) in &self.twins[&checksum].sections {
            let size = section.size + len;
            self.files[*file][section.size_field..][..8].copy_from_slice(&size.to_le_bytes());
        }
    }

    fn checksums(&self, contents: Contents) -> Vec<u64> {
        let twins = self.twins.iter().filter(|(_, twins)| twins.first().contents == contents);
        twins.map(|(&checksum, _)| checksum).collect()
    }

    fn write_tags(&mut self, are_on: bool) {
        for checksum in self.checksums(Contents::Code) {
            let mut tag = [&TAG[..], &checksum.to_le_bytes()].concat();
            if !are_on {
                tag.fill(FILL);
            }
            for (file, section) in &self.twins[&checksum].sections {
                self.files[*file][section.room_start..][..tag.len()].copy_from_slice(&tag);
            }
            self.set_dead_bytes(checksum, if are_on { TAG_BYTES } else { 0 });
        }
    }

    fn find_live_sections(&mut self, trial: &Path) -> Result<()> {
        self.write_tags(true);
        self.run_linker(trial).context("its link fails with dead bytes in it")?;
        self.write_tags(false);
        let bytes = std::fs::read(trial)?;
        let file = object::File::parse(&*bytes)?;
        let mut texts: Vec<_> =
            file.sections().filter(|it| it.kind() == SectionKind::Text).collect();
        texts.sort_by_key(ObjectSection::address);
        let mut end = 0u64;
        for text in texts {
            let code = text.data()?;
            // The stubs for calls into other modules are the linker's own.
            if !text.name().is_ok_and(|name| name.starts_with(".plt")) {
                self.mobility.text_bytes += text.size();
            }
            for at in memchr::memmem::find_iter(code, TAG) {
                let checksum =
                    code[at + TAG.len()..].first_chunk().copied().map(u64::from_le_bytes);
                let Some(twins) = checksum.and_then(|it| self.twins.get(&it)) else { continue };
                let section = twins.first();
                let start = (text.address() + at as u64).saturating_sub(section.size);
                let gap = start.saturating_sub(end.next_multiple_of(section.alignment));
                self.live.push(Live { checksum: section.checksum, gap });
                self.mobility.text_bytes = self.mobility.text_bytes.saturating_sub(TAG_BYTES);
                self.mobility.movable_bytes +=
                    section.size.next_multiple_of(section.alignment.min(CACHE_LINE.into()));
                // The system's code moves too, but is not the user's to compile otherwise.
                if !twins.is_the_systems && section.size > 0 {
                    self.mobility.sections += 1;
                    self.mobility.functions += section.functions;
                }
                end = start + section.size + TAG_BYTES;
            }
        }
        Ok(())
    }

    /// Links `output` in the placement that `seed` and `turn` stand for. A section's place within a line
    /// depends on its largest function's name, so code that two builds share has the same luck in both.
    pub fn place(&mut self, seed: u64, turn: u8, output: &Path) -> Result<()> {
        let mut dead_bytes = HashMap::new();
        let mut address = 0u64;
        for [this, next] in self.live.array_windows() {
            let [section, following] = [this, next].map(|it| self.twins[&it.checksum].first());
            let end = address.next_multiple_of(section.alignment) + this.gap + section.size;
            let start_of_anchor =
                draw(seed, following.anchor.name_checksum).wrapping_add(turn.into());
            let wanted = start_of_anchor.wrapping_sub(following.anchor.offset);
            let wanted = wanted - wanted % following.alignment;
            let len = wanted.wrapping_sub(end + next.gap) % section.room;
            address = end + *dead_bytes.entry(this.checksum).or_insert(len);
        }
        if self.mobility.moves_data {
            for checksum in self.checksums(Contents::Data) {
                let room = self.twins[&checksum].first().room;
                dead_bytes.insert(checksum, draw(seed, (checksum, turn)) % room);
            }
        }
        for (checksum, len) in dead_bytes {
            self.set_dead_bytes(checksum, len);
        }
        self.run_linker(output).context("cannot link again")
    }

    /// The files that it still needs.
    pub fn kept_inputs(&self) -> impl Iterator<Item = &Path> {
        let kept = self.link.inputs.iter().map(|input| &*input.kept);
        kept.filter(|&kept| !self.substitutes.inputs.contains_key(kept))
    }
}

/// What became of an input.
enum Added {
    Room,
    /// It has no section that can move.
    Nothing,
    NeedsLto,
}
