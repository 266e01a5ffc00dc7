//! Which of the NOPs that control falls into are padding.

use super::{Place, Surroundings, Switches};
use crate::conventions::conventions;
use codealign_core::Code;
use codealign_core::arch::{Decoder, Flow, Role};
use codealign_core::front_end::{Data, DataKind, Outline};
use std::ops::Range;

/// Adds to the data the runs of NOPs that are padding, of those that control falls into.
pub(super) fn find_padding(
    outline: &mut Outline,
    code: &Code,
    decoder: &mut Decoder,
    surroundings: Surroundings,
    switches: &Switches,
) {
    let mut data_ranges = std::mem::take(&mut outline.data);
    let before = data_ranges.len();

    for index in 0..outline.nop_runs.len() {
        let (run, previous) = &outline.nop_runs[index];
        // A backward branch into a run was not yet known when the sweep passed it.
        let mut start = run.start;
        while start < run.end {
            let end =
                outline.targets.next_from(start + 1).map_or(run.end, |next| next.min(run.end));
            let previous = if start == run.start { *previous } else { Flow::Next };
            let jump = switches.nearest(end);
            let padding =
                free_part(code, decoder, surroundings, start..end, previous).filter(|run| {
                    aligns_something(outline, code, surroundings, run, previous, jump.is_some())
                });
            // A place that is aligned though no branch names it is a case of a switch.
            let is_case = padding.is_some()
                && outline.instructions.contains(end)
                && !surroundings.place.habits.is_bare
                && previous != Flow::Branch
                && !outline.targets.contains(end)
                && code.labels.binary_search(&end).is_err();
            if is_case {
                outline.edges.extend(jump.map(|jump| (jump, end)));
            }
            data_ranges.extend(padding.map(|range| Data { range, kind: DataKind::Padding }));
            start = end;
        }
    }
    let last = data_ranges
        .iter()
        .map(|data| data.range.clone())
        .max_by_key(|range| range.end)
        .unwrap_or_default();
    let end = if last.end == code.size() { last.start } else { code.size() };
    if let Some(range) = next_functions_padding(outline, code, decoder, surroundings, end)
        .filter(|it| last.start == end || last.end <= it.start)
    {
        data_ranges.push(Data { range, kind: DataKind::Padding });
    }
    if data_ranges.len() > before {
        data_ranges.sort_unstable_by_key(|data| data.range.start);
    }
    // Whoever enters at the start of padding enters at its end.
    for Data { range, .. } in data_ranges.iter().filter(|data| data.kind == DataKind::Padding) {
        if outline.targets.next_from(range.start).is_some_and(|target| target < range.end) {
            redirect(outline, range);
        }
    }
    outline.data = data_ranges;
}

/// The fill up to `end` after a call that does not return, where that ends a function of no stated size.
fn next_functions_padding(
    outline: &Outline,
    code: &Code,
    decoder: &mut Decoder,
    surroundings: Surroundings,
    end: u32,
) -> Option<Range<u32>> {
    const LONGEST_INSTRUCTION: u32 = 15;
    let mut start = end;
    let target = conventions(code.arch);
    if surroundings.place.is_sized || target.states_sizes {
        return None;
    }
    loop {
        let last = (start.saturating_sub(LONGEST_INSTRUCTION)..start)
            .rfind(|&at| outline.instructions.contains(at))?;
        let inst = decoder.decode(last).filter(|inst| last + inst.len == start)?;
        if inst.flow == Flow::Call {
            let kept =
                if surroundings.place.habits.is_for_windows { target.windows_call_tail } else { 0 };
            return Some(start + kept..end).filter(|it| !it.is_empty());
        }
        let is_trap = (target.is_final_trap)(code.slice(last..start));
        if decoder.fill_at(last).is_none()
            || outline.targets.contains(last)
            || surroundings.filler_in(last..start).is_some()
        {
            return Some(start..end).filter(|it| is_trap && !it.is_empty());
        }
        start = last;
    }
}

fn redirect(outline: &mut Outline, padding: &Range<u32>) {
    while let Some(target) =
        outline.targets.next_from(padding.start).filter(|&target| target < padding.end)
    {
        outline.targets.remove(target);
    }
    outline.targets.insert(padding.end);
}

/// The end of a run of NOPs that nothing else accounts for. Patch sites, the NOPs of a relaxed sequence
/// and a scheduler's NOPs are no padding.
fn free_part(
    code: &Code,
    decoder: &mut Decoder,
    surroundings: Surroundings,
    mut run: Range<u32>,
    previous: Flow,
) -> Option<Range<u32>> {
    let Place { address, habits, .. } = surroundings.place;
    let entry = surroundings.filler_in(0..1).map_or(0, |room| room.end);
    let follows_landing = run.start == 4
        && !habits.is_bare
        && decoder.decode(0).is_some_and(|first| first.role == Role::Landing);
    match surroundings.filler_in(run.clone()) {
        Some(filler) => run.start = filler.end,
        None if run.start == entry || follows_landing => return None,
        None => {}
    }
    run.start = (conventions(code.arch).fill_start)(&code.bytes, address, &run, previous);
    let holds_one_of = |offsets: &[u32]| {
        offsets.get(offsets.partition_point(|&at| at < run.start)).is_some_and(|&at| at < run.end)
    };
    let last_whole = code.whole[..code.whole.partition_point(|whole| whole.start < run.end)].last();
    let is_pinned = last_whole.is_some_and(|whole| run.start < whole.end)
        || holds_one_of(&code.relocations)
        || holds_one_of(&code.labels);
    Some(run).filter(|run| !run.is_empty() && run.end != code.size() && !is_pinned)
}

/// Whether `run` is there to put what follows it on a boundary.
fn aligns_something(
    outline: &Outline,
    code: &Code,
    surroundings: Surroundings,
    run: &Range<u32>,
    previous: Flow,
    has_switch: bool,
) -> bool {
    let habits = surroundings.place.habits;
    let target = conventions(code.arch);
    let aligns_data = previous == Flow::Call
        && outline.referenced.contains(run.end)
        && !outline.instructions.contains(run.end);
    if habits.is_bare || aligns_data {
        return true;
    }
    let is_lone =
        target.has_lone_nops && run.len() as u32 == code.arch.instruction_boundary().bytes();
    let is_for_erratum = !outline.targets.contains(run.end)
        && (target.needs_nop_before)(&code.bytes[run.end as usize..]);
    if is_lone && (is_for_erratum || (habits.is_for_windows && previous == Flow::Call)) {
        return false;
    }
    let boundary = surroundings.boundary_at(run.end);
    let reaches_boundary = boundary >= 8 && (run.len() as u32) < boundary;
    if outline.targets.contains(run.end) || code.labels.binary_search(&run.end).is_ok() {
        return reaches_boundary || !is_lone;
    }
    let may_be_case = has_switch && !target.names_cases;
    reaches_boundary
        && (previous == Flow::Branch
            || may_be_case
            || (target.pads_branches && boundary >= 32 && !is_lone))
}
