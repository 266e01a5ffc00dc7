//! Reads `perf record`'s samples, and finds their places in the files that are audited.

use crate::Subject;
use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;
use linux_perf_data::linux_perf_event_reader::{EventRecord, Mmap2FileId, RawData};
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use object::{Object, ObjectKind, ObjectSegment};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The samples of one recording.
#[derive(Debug, Default)]
pub struct Recording {
    /// By path and build id, which may be empty: the samples at each offset in the file.
    files: HashMap<MappedFile, HashMap<u64, u64>>,
    /// The number of samples, wherever they fell.
    pub samples: u64,
}

type MappedFile = (Vec<u8>, Vec<u8>);

/// A process's executable mappings, by start: the end, the offset in the file, and the file.
type Mappings = BTreeMap<u64, (u64, u64, std::rc::Rc<MappedFile>)>;

impl Recording {
    /// Reads a `perf.data`. Of several events, the first that has a sample counts.
    pub fn load(path: &Path) -> Result<Self> {
        let file = std::fs::File::open(path).with_context(|| path.display().to_string())?;
        Self::read(std::io::BufReader::new(file))
            .with_context(|| format!("{}: not a whole file from `perf record`", path.display()))
    }

    fn read(file: impl std::io::Read + std::io::Seek) -> Result<Self> {
        let PerfFileReader { mut perf_file, mut record_iter } = PerfFileReader::parse_file(file)?;
        let ids: HashMap<_, _> =
            perf_file.build_ids()?.into_values().map(|it| (it.path, it.build_id)).collect();
        let (mut recording, mut processes, mut event) =
            (Self::default(), HashMap::<i32, Mappings>::default(), None);
        let mapped = |path: RawData, id: Option<Vec<u8>>| {
            let path = path.as_slice().into_owned();
            let id = id.or_else(|| ids.get(&path).cloned()).unwrap_or_default();
            std::rc::Rc::new((path, id))
        };
        while let Some(record) = record_iter.next_record(&mut perf_file)? {
            let PerfFileRecord::EventRecord { attr_index, record } = record else { continue };
            match record.parse()? {
                EventRecord::Mmap(it) => {
                    processes.entry(it.pid).or_default().insert(
                        it.address,
                        (
                            it.address.saturating_add(it.length),
                            it.page_offset,
                            mapped(it.path, None),
                        ),
                    );
                }
                EventRecord::Mmap2(it) => {
                    let id =
                        if let Mmap2FileId::BuildId(id) = it.file_id { Some(id) } else { None };
                    processes.entry(it.pid).or_default().insert(
                        it.address,
                        (it.address.saturating_add(it.length), it.page_offset, mapped(it.path, id)),
                    );
                }
                EventRecord::Fork(it) if it.pid != it.ppid => {
                    processes.insert(it.pid, processes.get(&it.ppid).cloned().unwrap_or_default());
                }
                EventRecord::Comm(it) if it.is_execve => _ = processes.remove(&it.pid),
                EventRecord::Sample(sample) if *event.get_or_insert(attr_index) == attr_index => {
                    recording.samples += 1;
                    let Some((mappings, at)) =
                        sample.pid.and_then(|pid| processes.get(&pid)).zip(sample.ip)
                    else {
                        continue;
                    };
                    if let Some((start, (_, offset, file))) =
                        mappings.range(..=at).next_back().filter(|(_, (end, ..))| at < *end)
                    {
                        let counts = recording.files.entry(MappedFile::clone(file)).or_default();
                        *counts.entry((at - start).wrapping_add(*offset)).or_default() += 1;
                    }
                }
                _ => {}
            }
        }
        Ok(recording)
    }

    /// The samples in `subject`, by address. Fails if those under its name are of another build.
    pub(crate) fn samples_in(&self, subject: &Subject) -> Result<BTreeMap<u64, u64>> {
        let name = subject.path().display();
        let file = object::File::parse(subject.bytes())
            .ok()
            .filter(|it| it.kind() != ObjectKind::Relocatable);
        let file = file
            .with_context(|| format!("{name}: --perf needs an executable or a shared library"))?;
        let real = subject.path().canonicalize().unwrap_or_default();
        let own_id = file.build_id()?.unwrap_or_default();
        // Older versions of perf fill an id out to 20 bytes, and all cut it there.
        let is_own_id =
            |id: &[u8]| (0..20).all(|at| id.get(at).unwrap_or(&0) == own_id.get(at).unwrap_or(&0));
        let has_own_name =
            |path: &[u8]| Path::new(OsStr::from_bytes(path)).file_name() == real.file_name();
        let is_own = |(path, id): &MappedFile| {
            if id.is_empty() { has_own_name(path) } else { is_own_id(id) }
        };
        let mut samples = BTreeMap::new();
        for (&offset, &count) in
            self.files.iter().filter(|(mapped, _)| is_own(mapped)).flat_map(|(_, counts)| counts)
        {
            let address = file.segments().find_map(|segment| {
                let (start, len) = segment.file_range();
                offset
                    .checked_sub(start)
                    .filter(|&it| it < len)
                    .map(|it| segment.address().wrapping_add(it))
            });
            address.into_iter().for_each(|address| *samples.entry(address).or_default() += count);
        }
        if samples.is_empty()
            && let Some((_, id)) = self.files.keys().find(|(path, _)| has_own_name(path))
        {
            bail!(
                "{name}: the samples are of another build: their build id is {}, and its own is {}",
                hex::encode(id),
                hex::encode(own_id)
            );
        }
        ensure!(self.samples > 0, "the recording holds no samples");
        Ok(samples)
    }
}
