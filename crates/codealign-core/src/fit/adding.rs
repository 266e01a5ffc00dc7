//! What it costs to add each number of bytes to a stage.

use super::cost::{BRANCH_BYTE, BYTE, NOP, NOP_BYTE};
use super::stage::Stage;
use crate::arch::Arch;
use crate::boundary::Boundary;
use foldhash::HashMap;

/// The costs of adding bytes to a stage. Stages differ little, so it keeps what it has worked out from round to
/// round and from function to function.
#[derive(Debug, Default)]
pub(super) struct Adding {
    /// For some spare branches, the pad that each amount under a line still needs.
    pads: HashMap<([u32; 2], Boundary), Vec<u8>>,
}

impl Adding {
    /// Appends the cost of adding each amount under a line in `stage`; infinite if it has no means to.
    pub fn tabulate(&mut self, arch: Arch, stage: &Stage, line: Boundary, costs: &mut Vec<f32>) {
        let unit = arch.instruction_boundary().log2();
        let amounts = (0..line.bytes() as i32 >> unit).map(|units| (units << unit) as f32);
        let (of_byte, of_nop) = match stage.site.map(|site| site.weight) {
            None => (0.0, f32::INFINITY),
            Some(None) => return costs.extend(amounts.map(|bytes| bytes * BYTE)),
            Some(Some(weight)) => (NOP_BYTE, weight * NOP),
        };
        // A branch grows by at least three bytes, so more of them than this change nothing.
        let spare = stage.spare.map(|count| count.min(line.bytes() / 3));
        let pads = self.pads.entry((spare, line)).or_insert_with(|| {
            (0..line.bytes()).map(|bytes| stage.split(bytes).pad as u8).collect()
        });
        let per_byte = (arch.target().longest_nop as f32).recip();
        let cost = |bytes: f32, pad: f32| {
            let nops = ((pad - 0.5) * per_byte + 1.0) as i32 as f32;
            (bytes - pad) * BRANCH_BYTE
                + if pad == 0.0 { 0.0 } else { pad * of_byte + nops * of_nop }
        };
        match unit {
            0 => costs.extend(amounts.zip(&*pads).map(|(bytes, &pad)| cost(bytes, pad.into()))),
            // Only x86-64 has spare branches.
            _ => costs.extend(amounts.map(|bytes| cost(bytes, bytes))),
        }
    }
}
