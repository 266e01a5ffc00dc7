//! Sums over the reports of functions.

use super::FunctionReport;
use crate::boundary::CACHE_LINE;
use serde::Serialize;

/// Sums over functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Totals {
    /// The number of functions.
    pub functions: u64,
    /// How many of them kept their source bytes.
    pub skipped_functions: u64,
    /// The instructions that `-felide-moves` removed from them.
    #[serde(default)]
    pub elided_moves: u64,
    /// How many of them that flag applies to, but left alone.
    #[serde(default)]
    pub unelided_functions: u64,
    /// Their sizes and gaps.
    pub text_bytes: u64,
    /// Their pads and gaps.
    pub padding_bytes: u64,
    /// The pads that control can fall into.
    pub executed_padding_bytes: u64,
    /// The counted loops.
    pub loops: u64,
    /// The innermost loops that span too much to be counted.
    #[serde(default)]
    pub uncounted_loops: u64,
    /// The loops that touch more lines than their size needs.
    pub needless_crossings: u64,
    /// Those of them that would fit in one line.
    pub small_needless_crossings: u64,
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            functions: self.functions + other.functions,
            skipped_functions: self.skipped_functions + other.skipped_functions,
            elided_moves: self.elided_moves + other.elided_moves,
            unelided_functions: self.unelided_functions + other.unelided_functions,
            text_bytes: self.text_bytes + other.text_bytes,
            padding_bytes: self.padding_bytes + other.padding_bytes,
            executed_padding_bytes: self.executed_padding_bytes + other.executed_padding_bytes,
            loops: self.loops + other.loops,
            uncounted_loops: self.uncounted_loops + other.uncounted_loops,
            needless_crossings: self.needless_crossings + other.needless_crossings,
            small_needless_crossings: self.small_needless_crossings
                + other.small_needless_crossings,
        }
    }
}

impl Totals {
    /// Those of padding that belongs to no function.
    #[doc(hidden)]
    pub fn of_padding(bytes: u64, executed: u64) -> Self {
        Self {
            text_bytes: bytes,
            padding_bytes: bytes,
            executed_padding_bytes: executed,
            ..Self::default()
        }
    }

    /// Counts one more function.
    pub fn count(&mut self, function: &FunctionReport) {
        self.functions += 1;
        self.skipped_functions += u64::from(function.skipped.is_some());
        self.elided_moves += u64::from(function.elided_moves);
        self.unelided_functions += u64::from(function.unelided.is_some());
        self.text_bytes += u64::from(function.gap) + u64::from(function.size);
        self.padding_bytes += u64::from(function.gap);
        for pad in &function.pads {
            self.padding_bytes += u64::from(pad.len);
            self.executed_padding_bytes += if pad.executed { pad.len.into() } else { 0 };
        }
        self.loops += function.loops.len() as u64;
        self.uncounted_loops += u64::from(function.uncounted_loops);
        for crossing in
            function.loops.iter().filter(|found| found.crosses_needlessly(function.address))
        {
            self.needless_crossings += 1;
            self.small_needless_crossings += u64::from(crossing.size <= CACHE_LINE);
        }
    }
}
