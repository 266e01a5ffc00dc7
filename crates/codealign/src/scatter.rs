//! Moves code about as unrelated edits would, so that a benchmark samples many layouts.

use std::hash::{DefaultHasher, Hash, Hasher};

/// How to disturb each function's position. Only what the policy leaves free is disturbed.
///
/// A shift puts bytes ahead of a function's loops before the policy sees them. They are dead
/// where the function has a place for that, and otherwise NOPs that run once a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scatter {
    /// Not at all.
    #[default]
    None,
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

impl Scatter {
    /// The shift of the function whose stock code is `bytes`, and the dead bytes after it.
    pub(crate) fn of(self, bytes: &[u8]) -> (u8, u8) {
        match self {
            Self::None => (0, 0),
            Self::Shift(shift) => (shift, 0),
            Self::Seeded { seed, turn } => {
                let mut hasher = DefaultHasher::new();
                (seed, bytes).hash(&mut hasher);
                let [shift, tail, ..] = hasher.finish().to_le_bytes();
                // The tail takes the turn back, so that turns do not add up over functions.
                (shift.wrapping_add(turn) % 64, tail.wrapping_sub(turn) % 128)
            }
        }
    }
}
