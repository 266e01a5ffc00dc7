//! The adaptive loop alignment of RyuJIT, .NET's compiler: the more 32-byte chunks a loop
//! needs, the less padding it may have.

use super::stage::Stage;
use crate::arch::{Arch, Decoder, Flow};
use crate::boundary::Boundary;
use crate::code::Code;
use crate::policy::Fitting;
use crate::relax::Layout;
use crate::sequence::Piece;

const BOUNDARY: Boundary = Fitting::Adaptive.line();
const MAX_SIZE: u32 = Fitting::Adaptive.max_size();

/// The pad for the loop that ends `stage`, when the stage would otherwise end at `address`.
pub(super) fn choose(arch: Arch, layout: &Layout, stage: &Stage, address: u32) -> u32 {
    let (Some(body), Some(_)) = (stage.candidate.clone(), stage.site) else { return 0 };
    let size = layout.size(body);
    let chunks = size.div_ceil(BOUNDARY.bytes());
    let limit = BOUNDARY.bytes().unbounded_shr(chunks);
    let settles_for_half = arch.target().peer_defaults.ryujit_settles == Some(true)
        && BOUNDARY.padding_at(address) >= limit;
    let boundary = if settles_for_half { Boundary::covering(16) } else { BOUNDARY };
    let pad = boundary.padding_at(address);
    let slack = chunks * BOUNDARY.bytes() - size;
    if size <= MAX_SIZE && pad <= limit && address % boundary.bytes() > slack { pad } else { 0 }
}

pub(super) fn has_call(code: &Code, pieces: &[Piece]) -> bool {
    let mut decoder = Decoder::new(code.arch, &code.bytes);
    pieces.iter().filter(|piece| piece.is_code()).any(|piece| {
        let mut at = piece.start.0;
        let mut next = || {
            if at < piece.end.0 { decoder.decode(at).inspect(|inst| at += inst.len) } else { None }
        };
        std::iter::from_fn(&mut next).any(|inst| inst.flow == Flow::Call)
    })
}
