//! Finds a recording's samples in a `.cwasm`, which has no build id to go by.
//!
//! A host that maps the file is known by the mapping's name and size. One that loads its bytes is known by Wasmtime's
//! perf map, which must have each function at its distance and size. Either way, samples must fall on instructions.

use super::mappings::MappedFile;
use super::{Recording, Weight};
use anyhow::{Result, bail, ensure};
use codealign_cwasm::Cwasm;
use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

impl Recording {
    /// The samples in `file`, which is at `path`, by their offsets in its text. Fails if there are none, or they are
    /// of another file.
    pub fn samples_in_cwasm(&self, path: &Path, file: &Cwasm) -> Result<BTreeMap<u32, Weight>> {
        let name = path.display();
        let text = file.text_range();
        let mut samples = BTreeMap::<u32, Weight>::new();
        let mut has_other_namesake = false;
        let mut has_perf_map = false;
        for (mapped, weights) in &self.files {
            let text_starts = match mapped.anonymous_in {
                Some(process) => {
                    let map = self.perf_map(process);
                    has_perf_map |= !map.is_empty();
                    find_in_perf_map(&map, file)
                }
                None if !is_namesake(mapped, path) => continue,
                None if mapped.offsets == text => vec![text.start],
                None => {
                    has_other_namesake = true;
                    continue;
                }
            };
            for (&at, &weight) in weights {
                let offsets = text_starts.iter().filter_map(|start| at.checked_sub(*start));
                for offset in offsets.filter(|&it| it < text.end - text.start) {
                    *samples.entry(offset as u32).or_default() += weight;
                }
            }
        }
        ensure!(self.total.samples > 0, "the recording holds no samples");
        if samples.is_empty() {
            ensure!(
                !has_other_namesake,
                "{name}: the samples are of another file of this name, whose text has another size"
            );
            let hint = if let Some(other) = self.sampled_cwasm() {
                format!("Give the file that ran, which may be {other}")
            } else if has_perf_map {
                "The host's perf map describes other code".into()
            } else {
                "The host must map a file of this name, as `deserialize_file` does, or have Wasmtime's perf map on. That map is looked for in /tmp, and beside the recording".into()
            };
            bail!("{name}: none of the recording's samples is in it. {hint}");
        }
        ensure!(
            file.has_instructions_at(samples.keys().copied()),
            "{name}: the samples are of another file, since some fall between the starts of its instructions"
        );
        Ok(samples)
    }

    /// The path of some `.cwasm` that has samples.
    fn sampled_cwasm(&self) -> Option<Cow<'_, str>> {
        let paths = self.files.keys().map(|mapped| &mapped.path);
        paths.filter(|path| path.ends_with(b".cwasm")).min().map(|it| String::from_utf8_lossy(it))
    }

    /// The start and the size of each function that `process` has listed.
    fn perf_map(&self, process: i32) -> HashSet<(u64, u64)> {
        let name = format!("perf-{process}.map");
        let read = |folder: &Path| std::fs::read(folder.join(&name)).ok();
        let map = read(&self.folder).or_else(|| read("/tmp".as_ref())).unwrap_or_default();
        let parse = |line: &str| {
            let mut numbers =
                line.split(' ').map(|it| u64::from_str_radix(it.trim_start_matches("0x"), 16).ok());
            Some((numbers.next()??, numbers.next()??))
        };
        String::from_utf8_lossy(&map).lines().filter_map(parse).collect()
    }
}

/// perf records the name that a link leads to.
fn is_namesake(mapped: &MappedFile, path: &Path) -> bool {
    mapped.has_name_of(path) || mapped.has_name_of(&path.canonicalize().unwrap_or_default())
}

/// Each address at which `map` has the text of `file`.
fn find_in_perf_map(map: &HashSet<(u64, u64)>, file: &Cwasm) -> Vec<u64> {
    let places: Vec<_> = file
        .functions()
        .iter()
        .map(|it| (u64::from(it.range.start), it.range.len() as u64))
        .collect();
    let Some(&(offset, size)) = places.iter().max_by_key(|&&(_, size)| size) else {
        return Vec::new();
    };
    let starts = map
        .iter()
        .filter(|&&(_, own)| own == size)
        .filter_map(|(start, _)| start.checked_sub(offset));
    let has_all = |start: &u64| {
        places.iter().all(|&(offset, size)| map.contains(&(start.wrapping_add(offset), size)))
    };
    starts.filter(has_all).collect()
}
