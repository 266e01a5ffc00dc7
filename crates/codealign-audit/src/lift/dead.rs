//! The bytes that control does not fall into: fill, constants and tables.

use super::{Surroundings, data};
use codealign_core::arch::{Decoder, Flow, Role, word_at};
use codealign_core::front_end::{Data, DataKind, Outline};
use codealign_core::{Arch, Code, Error};
use std::ops::Range;

/// Steps over the fill or data at the start of `rest`, which nothing falls into.
/// Returns where it ends, or `None` if code starts there.
pub(super) fn skip_dead_bytes(
    outline: &mut Outline,
    code: &Code,
    decoder: &mut Decoder,
    surroundings: Surroundings,
    rest: Range<u32>,
) -> Result<Option<u32>, Error> {
    let start = rest.start;
    let is_named = |outline: &Outline, at| {
        outline.targets.contains(at)
            || outline.referenced.contains(at)
            || code.labels.binary_search(&at).is_ok()
    };
    if !is_named(outline, start)
        && let Some(end) = end_of_filler(outline, code, decoder, surroundings, start)
    {
        outline.add_data(code, Data { range: start..end, kind: DataKind::Opaque })?;
        return Ok(Some(end));
    }
    let mut fill_end = start;
    while fill_end < rest.end
        && !is_named(outline, fill_end)
        && surroundings.filler_in(fill_end..fill_end + 1).is_none()
    {
        match decoder.fill_at(fill_end).filter(|len| fill_end + len <= rest.end) {
            Some(len) => fill_end += len,
            None => break,
        }
    }
    let is_instruction = match code.arch {
        // A lone zero that code follows is the first byte of an instruction.
        Arch::X86_64 => {
            code.slice(start..fill_end) == [0]
                && fill_end < rest.end
                && !is_named(outline, fill_end)
        }
        Arch::Aarch64 => false,
        // Zero is `halt`, and GCC leaves a `bugchk` where it thinks that control cannot come.
        Arch::Alpha => (start..fill_end).step_by(4).any(|at| match decoder.decode(at) {
            _ if word_at(&code.bytes, at) == Some(0) => true,
            inst => {
                inst.is_some_and(|it| it.flow == Flow::Trap)
                    && !(surroundings.is_only_reading
                        && (surroundings.place.habits.is_bare
                            || surroundings.boundary_at(fill_end) >= 8))
            }
        }),
    };
    // GCC puts a NOP after an Alpha call that ends a function, for the unwinder's sake.
    let (end, kind) = if code.arch == Arch::Alpha
        && start + 4 == code.size()
        && fill_end == code.size()
        && !is_instruction
    {
        (fill_end, DataKind::Opaque)
    } else if fill_end > start && !is_instruction {
        (fill_end, DataKind::Padding)
    } else if outline.targets.contains(start) || !outline.referenced.contains(start) {
        return Ok(None);
    } else if outline.loaded.contains(start) {
        let end = outline.targets.next_from(start).map_or(rest.end, |next| next.min(rest.end));
        let holds_gap = end == code.size() && !surroundings.place.is_sized;
        (
            if holds_gap { data::end_of_last_pool(outline, code, decoder) } else { end },
            DataKind::Constants,
        )
    } else {
        (guess_table_end(outline, code, decoder, rest), DataKind::Table)
    };
    if end > start {
        outline.add_data(code, Data { range: start..end, kind })?;
    }
    Ok((end > start).then_some(end))
}

/// The end of the filler at `start` that is there on purpose, if there is any.
fn end_of_filler(
    outline: &Outline,
    code: &Code,
    decoder: &mut Decoder,
    surroundings: Surroundings,
    start: u32,
) -> Option<u32> {
    if let Some(filler) = surroundings.filler_in(start..start + 1) {
        return decoder.fill_at(start).map(|_| filler.end);
    }
    let last =
        outline.sites.last().filter(|site| site.end == start && code.arch == Arch::X86_64)?;
    let habits = surroundings.place.habits;
    let is_filler = match code.bytes[start as usize] {
        0xcc if habits.is_hardened => last.flow != Flow::Trap,
        // Hardening may be for indirect jumps alone. Within a function, compilers pad with NOPs.
        0xcc => {
            last.flow == Flow::IndirectJump
                && !habits.is_bare
                && surroundings.place.is_sized
                && code.bytes.get(start as usize + 1) != Some(&0xcc)
        }
        // A linker makes `jmp *f@GOTPCREL(%rip)` into `jmp f; nop`. As padding, one byte would
        // end on a boundary, and within the function.
        0x90 => {
            let leaves =
                last.flow == Flow::Jump && last.target.is_none() && start - last.start == 5;
            let is_last = start + 1 == code.size() && surroundings.place.is_sized;
            let may_align = surroundings.boundary_at(start + 1) >= 8 && !is_last;
            habits.is_linked
                && !habits.is_for_windows
                && leaves
                && !may_align
                && decoder.fill_at(start + 1).is_none_or(|len| len > 1)
        }
        _ => false,
    };
    is_filler.then_some(start + 1)
}

/// A table runs while its words can be entries, up to the next place that is named.
fn guess_table_end(outline: &Outline, code: &Code, decoder: &mut Decoder, rest: Range<u32>) -> u32 {
    let mut end = rest.start;
    let mut next_code = outline.targets.next_from(end).unwrap_or(rest.end).min(rest.end);
    while end + 4 <= next_code && (end == rest.start || !outline.referenced.contains(end)) {
        // Cranelift leaves dead jumps after a table, and one of those can read as an entry.
        let mut at = end;
        while let Some(inst) = decoder
            .decode(at)
            .filter(|inst| at < next_code && (inst.flow == Flow::Jump || inst.role == Role::Nop))
        {
            at += inst.len;
        }
        if at == next_code {
            break;
        }
        let Some(target) = code.table_entry(rest.start, end) else {
            break;
        };
        if target > end {
            next_code = next_code.min(target);
        }
        end += 4;
    }
    end
}
