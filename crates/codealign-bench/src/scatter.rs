//! Moves code about as unrelated edits would, so that a benchmark samples many layouts.

use codealign::{Opening, Spacer, Spacing};
use std::hash::{DefaultHasher, Hash, Hasher};

/// How to disturb each function's position. Only what the policy leaves free is disturbed.
///
/// A shift puts bytes ahead of a function's loops before the policy sees them. They are dead
/// where the function has a place for that, and otherwise NOPs that run once a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scatter {
    /// Shift every function by this many bytes.
    Shift(u8),
    /// Give each function a shift, and dead bytes after it, both drawn at random. The
    /// same function gets the same under every policy.
    Seeded {
        /// What to draw from.
        seed: u64,
        /// Bytes to add to each shift, around the line. Evenly spaced turns of one seed
        /// sample a line with less luck than separate seeds do.
        turn: u8,
    },
}

impl Spacing for Scatter {
    /// The bytes go ahead of every loop and, where there is such a place, where they never run.
    /// Without a loop they are not worth running.
    fn within(&self, code: &[u8], openings: &[Opening]) -> Option<Spacer> {
        let opening = openings.iter().find(|opening| !opening.runs || opening.is_loop_top)?;
        Some(Spacer { position: opening.position, bytes: self.of(code).0.into() })
    }

    fn after(&self, code: &[u8]) -> u32 {
        self.of(code).1.into()
    }
}

impl Scatter {
    /// The shift of the function whose stock code is `bytes`, and the dead bytes after it.
    fn of(self, bytes: &[u8]) -> (u8, u8) {
        match self {
            Self::Shift(shift) => (shift, 0),
            Self::Seeded { seed, turn } => {
                let mut hasher = DefaultHasher::new();
                (seed, bytes).hash(&mut hasher);
                let [shift, tail, ..] = hasher.finish().to_le_bytes();
                // What the turn adds before a function's loops is taken from the bytes after it, so
                // that the next function starts in the same place at every turn.
                (shift.wrapping_add(turn) % 64, tail.wrapping_sub(turn) % 128)
            }
        }
    }
}
