//! What one process has mapped at each address.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct MappedFile {
    pub path: Vec<u8>,
    /// Empty if the recording has none.
    pub build_id: Vec<u8>,
    /// The part of it that is mapped.
    pub offsets: Range<u64>,
    /// If it is memory and no file, the process that mapped it. Its offsets are then addresses.
    pub anonymous_in: Option<i32>,
}

impl MappedFile {
    pub fn has_name_of(&self, path: &Path) -> bool {
        Path::new(OsStr::from_bytes(&self.path)).file_name() == path.file_name()
    }
}

#[derive(Clone)]
struct Mapping {
    end: u64,
    /// What to add to an address for its offset in the file.
    bias: u64,
    file: Rc<MappedFile>,
}

/// By their starts. None overlap.
#[derive(Clone, Default)]
pub(super) struct Mappings(BTreeMap<u64, Mapping>);

impl Mappings {
    /// A recording says nothing of what is unmapped, so a new mapping replaces whatever it covers.
    pub fn add(&mut self, start: u64, len: u64, offset: u64, file: Rc<MappedFile>) {
        let end = start.saturating_add(len);
        while let Some((&old_start, old)) = self.0.range(..end).next_back()
            && old.end > start
        {
            let old = self.0.remove(&old_start).expect("it was just found");
            if old.end > end {
                self.0.insert(end, old.clone());
            }
            if old_start < start {
                self.0.insert(old_start, Mapping { end: start, ..old });
            }
        }
        if start < end {
            self.0.insert(start, Mapping { end, bias: offset.wrapping_sub(start), file });
        }
    }

    /// The file at `address`, and the offset in it.
    pub fn find(&self, address: u64) -> Option<(&Rc<MappedFile>, u64)> {
        let (_, mapping) = self.0.range(..=address).next_back()?;
        (address < mapping.end).then(|| (&mapping.file, address.wrapping_add(mapping.bias)))
    }
}

#[test]
fn a_mapping_replaces_just_what_it_covers() {
    let mut mappings = Mappings::default();
    for (name, start, len) in [(b'a', 100, 100), (b'b', 300, 10), (b'c', 140, 20), (b'd', 190, 200)]
    {
        mappings.add(
            start,
            len,
            1000,
            Rc::new(MappedFile { path: vec![name], ..MappedFile::default() }),
        );
    }
    let find = |address| mappings.find(address).map(|(file, offset)| (file.path[0], offset));
    let expected =
        [(b'a', 1039), (b'c', 1000), (b'a', 1060), (b'd', 1000), (b'd', 1115), (b'd', 1130)];
    assert_eq!([139, 140, 160, 190, 305, 320].map(find), expected.map(Some));
    assert_eq!([99, 390].map(find), [None; 2]);
}
