//! Cuts out the instructions that the JCC rule guards, so that each can have a pad of its own.

use super::Piece;
use crate::arch::{Decoder, Flow, Guarded, JccErratum, Test};
use crate::cfg::{Cfg, Joint};
use crate::ids::SourceOffset;
use crate::policy::Guards;

/// Appends `rest` to `pieces`, cut before and after each instruction or fused pair that is guarded.
pub(super) fn cut(cfg: &Cfg, guards: Guards, mut rest: Piece, pieces: &mut Vec<Piece>) {
    let code = &cfg.source;
    let Some(JccErratum { kind, fuses }) = code.arch.target().jcc_erratum else {
        return pieces.push(rest);
    };
    // Where the guarded run starts, if the conditional branch at `start..end` is guarded.
    let conditional = |previous: Option<u32>, start: u32, end: u32| {
        let partner = previous
            .filter(|&partner| guards.has(Guarded::Fused) && fuses(code.slice(partner..end)));
        guards.has(Guarded::Jcc).then(|| partner.unwrap_or(start))
    };
    let mut decoder = Decoder::new(code.arch, &code.bytes);
    let mut at = rest.start.0;
    let mut previous = None;
    while at < rest.end.0
        && let Some(inst) = decoder.decode(at)
    {
        let end = at + inst.len;
        let start = match kind(inst, code.slice(at..end)) {
            Some(Guarded::Jcc)
                if (code.arch.target().branching.read)(code.slice(at..end)).is_none() =>
            {
                None
            }
            Some(Guarded::Jcc) => conditional(previous, at, end),
            kind => kind.filter(|&kind| guards.has(kind)).map(|_| at),
        };
        previous = (inst.flow == Flow::Next).then_some(at);
        at = end;
        let Some(start) = start else { continue };
        split(cfg, &mut rest, start, pieces);
        rest.is_guarded = true;
        if end < rest.source_end().0 {
            split(cfg, &mut rest, end, pieces);
        }
    }
    let start = rest.branch.and_then(|branch| match branch.test {
        Test::ALWAYS => guards.has(Guarded::Jmp).then_some(at),
        _ => conditional(previous, at, rest.source_end().0),
    });
    if let Some(start) = start {
        split(cfg, &mut rest, start, pieces);
        rest.is_guarded = true;
    }
    pieces.push(rest);
}

/// Moves what comes before `at`, if anything does, from `rest` to `pieces`.
fn split(cfg: &Cfg, rest: &mut Piece, at: u32, pieces: &mut Vec<Piece>) {
    let at = SourceOffset(at);
    if rest.end - at < rest.body_len {
        let joint = if cfg.glued.contains(at.0) { Joint::Glued } else { Joint::Inner };
        pieces.push(rest.split_off_before(at, joint));
    }
}
