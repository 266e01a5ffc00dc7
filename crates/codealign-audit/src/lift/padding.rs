//! Which of the NOPs that control falls into are padding.

use super::{Place, Surroundings, Switches};
use codealign_core::front_end::{Data, DataKind, Outline};
use codealign_core::target::{Decoder, Flow, Role, alpha, word_at};
use codealign_core::{Arch, Code};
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
            let padding = padding_in(
                outline,
                code,
                decoder,
                surroundings,
                start..end,
                previous,
                jump.is_some(),
            );
            // A place that is aligned though no branch names it is a case of a switch.
            let is_case = padding.is_some()
                && outline.instructions.contains(end)
                && !surroundings.place.habits.is_bare
                && previous != Flow::Branch
                && !outline.targets.contains(end)
                && code.labels.binary_search(&end).is_err();
            outline.edges.extend(jump.filter(|_| is_case).map(|jump| (jump, end)));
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
    if surroundings.place.is_sized || code.arch == Arch::Alpha {
        return None;
    }
    loop {
        let last = (start.saturating_sub(LONGEST_INSTRUCTION)..start)
            .rfind(|&at| outline.instructions.contains(at))?;
        let inst = decoder.decode(last).filter(|inst| last + inst.len == start)?;
        if inst.flow == Flow::Call {
            // On Windows, the one instruction after such a call is part of the function.
            let is_kept = surroundings.place.habits.is_for_windows && code.arch == Arch::X86_64;
            return Some(start + u32::from(is_kept)..end).filter(|it| !it.is_empty());
        }
        let is_trap =
            code.arch == Arch::Aarch64 && word_at(&code.bytes, last)? & 0xffe0_001f == 0xd420_0000;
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

/// The padding at the end of a run of NOPs. Patch sites, the NOPs of a relaxed sequence
/// and a scheduler's NOPs are none.
fn padding_in(
    outline: &Outline,
    code: &Code,
    decoder: &mut Decoder,
    surroundings: Surroundings,
    mut run: Range<u32>,
    previous: Flow,
    has_switch: bool,
) -> Option<Range<u32>> {
    let Place { address, habits, .. } = surroundings.place;
    let entry = surroundings.filler_in(0..1).map_or(0, |room| room.end);
    let opens_function = run.start == entry
        || (run.start == 4
            && !habits.is_bare
            && decoder.decode(0).is_some_and(|first| first.role == Role::Landing));
    let filler = surroundings.filler_in(run.clone());
    run.start = filler.map_or(run.start, |filler| filler.end);
    if code.arch == Arch::Alpha {
        run.start = alpha_fill_start(code, address, &run, previous);
    }
    let named = code.labels.partition_point(|&label| label < run.start);
    let is_site = (opens_function && filler.is_none())
        || code.labels.get(named).is_some_and(|&label| label < run.end);
    let is_pinned = code.whole[..code.whole.partition_point(|whole| whole.start < run.end)]
        .last()
        .is_some_and(|whole| run.start < whole.end)
        || code
            .relocations
            .get(code.relocations.partition_point(|&at| at < run.start))
            .is_some_and(|&at| at < run.end);
    if run.is_empty() || run.end == code.size() || is_site || is_pinned {
        return None;
    }
    let boundary = surroundings.boundary_at(run.end);
    let reaches_boundary = boundary >= 8 && (run.len() as u32) < boundary;
    // Unoptimised code has single NOPs of its own before labels.
    let is_single =
        code.arch != Arch::Alpha && run.len() as u32 == code.arch.instruction_boundary().bytes();
    // The Cortex-A53's erratum 835769 takes a NOP ahead of a 64-bit multiply-accumulate.
    let is_for_erratum = code.arch == Arch::Aarch64
        && !outline.targets.contains(run.end)
        && word_at(&code.bytes, run.end).is_some_and(|next| next >> 24 == 0x9b);
    let is_for_unwinder = habits.is_for_windows && previous == Flow::Call;
    let aligns_data = previous == Flow::Call
        && outline.referenced.contains(run.end)
        && !outline.instructions.contains(run.end);
    let is_padding = if habits.is_bare || aligns_data {
        true
    } else if is_single && (is_for_erratum || is_for_unwinder) {
        false
    } else if outline.targets.contains(run.end) || code.labels.binary_search(&run.end).is_ok() {
        reaches_boundary || !is_single
    } else {
        // Alpha's cases are all named by relocations. On x86-64, a pad may also keep a
        // branch off a 32-byte boundary.
        let may_be_case = has_switch && code.arch != Arch::Alpha;
        reaches_boundary
            && (previous == Flow::Branch
                || may_be_case
                || (boundary >= 32 && !is_single && code.arch == Arch::X86_64))
    };
    is_padding.then_some(run)
}

/// The start of the tail of `run` that has gas's alternating pattern. The linker's own NOPs
/// are all `unop`s: two in place of the gp load after a call.
fn alpha_fill_start(code: &Code, address: u64, run: &Range<u32>, previous: Flow) -> u32 {
    let is_unop = |at| word_at(&code.bytes, at) == Some(alpha::UNOP);
    let is_relaxed = previous == Flow::Call && is_unop(run.start) && is_unop(run.start + 4);
    let floor = if is_relaxed { run.start + 8 } else { run.start };
    let mut start = run.end;
    while start > floor && is_unop(start - 4) == (address + u64::from(start)).is_multiple_of(8) {
        start -= 4;
    }
    start
}
