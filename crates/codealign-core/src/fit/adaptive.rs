//! The adaptive loop alignment of RyuJIT, .NET's compiler: the more 32-byte chunks a loop
//! needs, the less padding it may have.

use super::stage::Stage;
use crate::relax::Layout;
use crate::target::{Decoder, Flow};
use crate::{Arch, Boundary, Code};
use std::ops::Range;

pub(super) const BOUNDARY: Boundary = Boundary::covering(32);
pub(super) const MAX_SIZE: u32 = 128;

/// The pad for the loop that ends `stage`, when the stage would otherwise end at `address`.
pub(super) fn choose(arch: Arch, layout: &Layout, stage: &Stage, address: u32) -> u32 {
    let Some(body) = stage.candidate.clone().filter(|_| stage.seam.is_some()) else { return 0 };
    let size = layout.size(body);
    let chunks = size.div_ceil(BOUNDARY.bytes());
    let limit = BOUNDARY.bytes().unbounded_shr(chunks);
    let settles_for_half = arch == Arch::X86_64 && BOUNDARY.gap(address) >= limit;
    let boundary = if settles_for_half { Boundary::covering(16) } else { BOUNDARY };
    let (pad, slack) = (boundary.gap(address), chunks * BOUNDARY.bytes() - size);
    if size <= MAX_SIZE && pad <= limit && address % boundary.bytes() > slack { pad } else { 0 }
}

pub(super) fn has_call(code: &Code, mut range: Range<u32>) -> bool {
    let mut decoder = Decoder::new(code.arch, &code.bytes);
    while let Some(inst) = decoder.decode(range.start).filter(|_| !range.is_empty()) {
        if inst.flow == Flow::Call {
            return true;
        }
        range.start += inst.len;
    }
    false
}
