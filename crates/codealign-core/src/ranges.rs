//! Moves ranges of code that a host has tagged, such as with their source locations.

use crate::check::Tagged;
use crate::emit::Aligned;
use crate::offsets::Fate;

impl Aligned {
    /// Makes `new` the images of `old`, which are in order and do not overlap. It goes through the output
    /// from front to back, so that they come out in order too.
    pub fn move_ranges(&self, old: &[Tagged], new: &mut Vec<Tagged>) {
        let edited = self.offsets.elision().map(|elision| elision.map.map_ranges(old));
        let old = edited.as_deref().unwrap_or(old);
        new.clear();
        new.reserve(old.len());
        let mut next = 0;
        let mut reached = 0;
        for segment in self.segments.iter().filter(|segment| segment.fate != Fate::Dropped) {
            let start = segment.source.start.0;
            let end = segment.source.end.0;
            if start != reached {
                next = old.partition_point(|it| it.end <= start);
            }
            while let Some(&Tagged { start: from, end: to, tag }) =
                old.get(next).filter(|it| it.start < end)
            {
                let part = segment.clip(from..to);
                let had_no_gap =
                    from < start || (from == start && next > 0 && old[next - 1].end == from);
                // A pad goes with the code before it. Wasmtime's DWARF would give a gap to the scopes on both sides.
                if had_no_gap
                    && start == reached
                    && !part.is_empty()
                    && let Some(last) = new.last_mut()
                {
                    last.end = part.start;
                }
                match new.last_mut() {
                    _ if part.is_empty() => {}
                    Some(last) if from < start && last.end == part.start && last.tag == tag => {
                        last.end = part.end
                    }
                    _ => new.push(Tagged { start: part.start, end: part.end, tag }),
                }
                if to > end {
                    break;
                }
                next += 1;
            }
            reached = end;
        }
    }
}
