//! Benchmark results as text and CSV.

pub mod bench;
pub mod sweep;

/// A policy's flags for a reader, to whom an empty cell would say nothing.
pub fn label(policy: &str) -> String {
    if policy.trim().is_empty() { "(no flags)".into() } else { policy.to_owned() }
}
