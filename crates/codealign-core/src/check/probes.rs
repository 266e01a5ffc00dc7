//! Shows that probes were asked for, and that the host is told to relocate their fields and no
//! other bytes.

use super::{Case, CheckError};
use crate::arch::CounterAt;
use crate::offsets::Fate;
use crate::policy::Rules;

pub(super) fn check(
    Case { code, aligned, images, inventory, .. }: Case,
    rules: &Rules,
) -> Result<(), CheckError> {
    let (Some(probing), true) = (&code.arch.target().probing, aligned.is_counting) else {
        return if aligned.counter_fields.is_empty() { Ok(()) } else { Err(CheckError::Probes) };
    };
    let mut relocated = Vec::new();
    let mut fields = Vec::new();
    let mut at = 0;
    (probing.write)(&mut relocated, CounterAt::Relocated);
    let kept = images
        .kept
        .iter()
        .map(|&index| &images.segments[index as usize])
        .filter(|segment| segment.fate == Fate::Copied)
        .chain(images.segments.last());
    for output in kept.map(|segment| &segment.output) {
        for start in (at..output.start.0)
            .filter(|&start| aligned.bytes[start as usize..].starts_with(&relocated))
        {
            fields.extend(probing.fields.iter().map(|&(offset, field)| (start + offset, field)));
        }
        at = output.end.0;
    }
    let are_listed = aligned.counter_fields.iter().map(|it| (it.offset, it.field)).eq(fields);
    let name_one_counter = aligned
        .counter_fields
        .chunks(probing.fields.len())
        .all(|own| own.iter().all(|it| it.counter == own[0].counter));
    // A probe's store between an exclusive load and its store could make that fail for ever.
    let is_sound =
        rules.counts() && are_listed && name_one_counter && !inventory.has_lone_exclusive;
    if is_sound { Ok(()) } else { Err(CheckError::Probes) }
}
