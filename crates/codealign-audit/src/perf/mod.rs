//! Reads `perf record`'s samples, and finds their places in the files that are audited.

mod cwasm;
mod lengths;
mod mappings;

use crate::{Subject, companions};
use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;
use linux_perf_data::linux_perf_event_reader::{EventRecord, Mmap2FileId, RawData};
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use mappings::{MappedFile, Mappings};
use object::{Object, ObjectKind, ObjectSegment};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// Some samples. They are ordered by their period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight {
    /// The events that they stand for. Where perf samples at a frequency, each sample has a period of its own.
    pub period: u64,
    /// How many there are.
    pub samples: u64,
}

impl std::ops::AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.period = self.period.saturating_add(other.period);
        self.samples += other.samples;
    }
}

impl std::iter::Sum for Weight {
    fn sum<I: Iterator<Item = Self>>(weights: I) -> Self {
        let mut sum = Self::default();
        weights.for_each(|weight| sum += weight);
        sum
    }
}

/// The samples of one event in a recording.
#[derive(Debug, Default)]
pub struct Recording {
    /// For each file, the samples at each offset in it.
    files: HashMap<Rc<MappedFile>, HashMap<u64, Weight>>,
    /// All the samples, wherever they fell.
    pub total: Weight,
    folder: PathBuf,
}

impl Recording {
    /// Reads a `perf.data`, written to a file or streamed. Of the events that have samples, the first listed counts.
    pub fn load(path: &Path) -> Result<Self> {
        let file = companions::map(path)?;
        let recording = Self::read(&file)
            .with_context(|| format!("{}: not a whole file from `perf record`", path.display()))?;
        Ok(Self { folder: path.parent().unwrap_or(path).to_owned(), ..recording })
    }

    fn read(file: &[u8]) -> Result<Self> {
        let cursor = std::io::Cursor::new(file);
        let PerfFileReader { mut perf_file, mut record_iter } = if lengths::is_streamed(file)? {
            PerfFileReader::parse_pipe(cursor)?
        } else {
            PerfFileReader::parse_file(cursor)?
        };
        let ids: HashMap<_, _> =
            perf_file.build_ids()?.into_values().map(|it| (it.path, it.build_id)).collect();
        let mut by_event = BTreeMap::<usize, Self>::new();
        let mut processes = HashMap::<i32, Mappings>::default();
        let map = |mappings: &mut Mappings,
                   process,
                   addresses: Range<u64>,
                   offset: u64,
                   path: RawData,
                   id: Option<Vec<u8>>| {
            let path = path.as_slice().into_owned();
            let len = addresses.end - addresses.start;
            let (offset, file) = if path == b"//anon" {
                (
                    addresses.start,
                    MappedFile { anonymous_in: Some(process), ..MappedFile::default() },
                )
            } else {
                let build_id = id.or_else(|| ids.get(&path).cloned()).unwrap_or_default();
                let offsets = offset..offset.saturating_add(len);
                (offset, MappedFile { path, build_id, offsets, anonymous_in: None })
            };
            mappings.add(addresses.start, len, offset, Rc::new(file));
        };
        while let Some(record) = record_iter.next_record(&mut perf_file)? {
            let PerfFileRecord::EventRecord { attr_index, record } = record else { continue };
            match record.parse()? {
                EventRecord::Mmap(it) => {
                    let addresses = it.address..it.address.saturating_add(it.length);
                    let mappings = processes.entry(it.pid).or_default();
                    map(mappings, it.pid, addresses, it.page_offset, it.path, None);
                }
                EventRecord::Mmap2(it) => {
                    let id =
                        if let Mmap2FileId::BuildId(id) = it.file_id { Some(id) } else { None };
                    let addresses = it.address..it.address.saturating_add(it.length);
                    let mappings = processes.entry(it.pid).or_default();
                    map(mappings, it.pid, addresses, it.page_offset, it.path, id);
                }
                EventRecord::Fork(it) if it.pid != it.ppid => {
                    processes.insert(it.pid, processes.get(&it.ppid).cloned().unwrap_or_default());
                }
                EventRecord::Comm(it) if it.is_execve => _ = processes.remove(&it.pid),
                EventRecord::Sample(sample) => {
                    // With a fixed period the samples may leave it out, and then all weigh the same.
                    let weight = Weight { period: sample.period.unwrap_or(1), samples: 1 };
                    let recording = by_event.entry(attr_index).or_default();
                    recording.total += weight;
                    if let Some(mappings) = sample.pid.and_then(|pid| processes.get(&pid))
                        && let Some((file, offset)) = sample.ip.and_then(|at| mappings.find(at))
                    {
                        *recording
                            .files
                            .entry(file.clone())
                            .or_default()
                            .entry(offset)
                            .or_default() += weight;
                    }
                }
                _ => {}
            }
        }
        Ok(by_event.into_values().next().unwrap_or_default())
    }

    /// The samples in `subject`, by address. Fails if those under its name are of another build.
    pub(crate) fn samples_in(&self, subject: &Subject) -> Result<BTreeMap<u64, Weight>> {
        let name = subject.path().display();
        if let Some(file) = subject.cwasm()? {
            ensure!(
                subject.report().is_none() || file.provenance().is_none(),
                "{name}: --perf needs the code that ran, and the policy changes it. Drop the policy, or record the laid-out file and give that"
            );
            let samples = self.samples_in_cwasm(subject.path(), &file)?.into_iter();
            return Ok(samples.map(|(offset, weight)| (offset.into(), weight)).collect());
        }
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
        let is_own = |file: &MappedFile| {
            if file.build_id.is_empty() {
                file.has_name_of(&real)
            } else {
                is_own_id(&file.build_id)
            }
        };
        let mut samples = BTreeMap::<u64, Weight>::new();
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
            && let Some(namesake) = self.files.keys().find(|file| file.has_name_of(&real))
        {
            bail!(
                "{name}: the samples are of another build: their build id is {}, and its own is {}",
                hex::encode(&namesake.build_id),
                hex::encode(own_id)
            );
        }
        ensure!(self.total.samples > 0, "the recording holds no samples");
        Ok(samples)
    }
}
