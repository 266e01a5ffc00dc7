//! Profiles: how often each way through each function ran, and how those counts find their code again.
//!
//! A counting function has a *counter* for its calls and for each way out of each *decision*, a
//! two-way branch or a jump table. Its *record* holds the counts, the *shape* that they belong to,
//! and a *description* by which the decisions can be recognised once the shape has changed.

mod description;
mod error;
mod files;
mod format;
mod format_1;
mod index;
mod inference;
mod matcher;
mod pairing;
mod shape;
mod store;

pub use description::{Fingerprint, Identity, Program};
pub use error::ProfileError;
pub use format::{Batch, ensure_appendable};
pub use matcher::Match;
pub(crate) use matcher::Matcher;
pub(crate) use shape::{Counter, Shape};
pub use store::{FunctionKey, FunctionSummary, Profile};

/// The little-endian words that both formats are made of.
fn words(bytes: &[u8]) -> impl Iterator<Item = u64> + Clone {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

/// Stirs `word` into `hash`. Stored shapes, fingerprints and checksums depend on this.
pub const fn stir(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(STIR_ROTATION) ^ word).wrapping_mul(STIR_FACTOR)
}

/// The file for counts when none is named.
pub const DEFAULT_PROFILE: &str = "default.profile";

/// How often a save that is interrupted or cut short is tried.
pub const SAVE_ATTEMPTS: usize = 8;

/// The rotation in [`stir`].
pub const STIR_ROTATION: u32 = 23;
/// The factor in [`stir`].
pub const STIR_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
