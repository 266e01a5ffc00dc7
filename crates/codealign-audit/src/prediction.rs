//! What a policy would make of an object. For Alpha that is just what `realign` would write.

use crate::relayout::{Relayout, WorkingMemory};
use crate::{Section, branches};
use anyhow::{Result, bail};
use codealign_core::{Rules, Totals};

/// The text sections of one Alpha object, laid out again and with their branches mended.
pub fn relayout_object(
    memory: &mut WorkingMemory,
    sections: &[&Section],
    rules: &Rules,
) -> Result<Vec<Relayout>> {
    let relayout = |section: &&Section| {
        if let Some(reason) = section.hazards.as_ref().and_then(|hazards| hazards.refusal.as_ref())
        {
            bail!("{reason}");
        }
        let mut layout = memory.relayout(section, rules, true);
        branches::mend(section, &mut layout)?;
        Ok(layout)
    };
    sections.iter().map(relayout).collect()
}

/// What `rules` would make of one object's `sections`. A member that `realign` would copy
/// counts as it is; an object that it would refuse counts as if recompiled.
pub(crate) fn predict(
    memory: &mut WorkingMemory,
    sections: &[&Section],
    rules: &Rules,
    in_archive: bool,
) -> Totals {
    let is_copied = in_archive
        && sections[0].hazards.is_some()
        && relayout_object(memory, sections, rules).is_err();
    let predict = |section: &&Section| {
        if is_copied { section.totals() } else { memory.relayout(section, rules, false).totals }
    };
    sections.iter().map(predict).fold(Totals::default(), |sum, section| sum + section)
}
