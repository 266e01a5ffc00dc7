//! What a person could do about an audit. It names only flags that the code's own compiler has.

use super::audit::Findings;
use crate::output::{count, shorten};
use codealign::Cause;
use codealign_audit::Producer;

impl Findings {
    /// The most telling first.
    pub fn advice(&self) -> Vec<String> {
        let caveats = self
            .what_if
            .iter()
            .filter_map(|it| Some(format!("What if '{}': {}.", it.flags, it.caveat.as_ref()?)));
        let advice = [
            self.on_unread(),
            self.on_crossings(),
            self.on_what_ifs(),
            self.on_padding(),
            self.on_tiny_functions(),
        ];
        advice.into_iter().flatten().chain(caveats).collect()
    }

    fn share(&self, bytes: u64) -> String {
        format!(
            "{} bytes ({:.1}% of the text)",
            count(bytes),
            100.0 * bytes as f64 / self.total.totals.text_bytes.max(1) as f64
        )
    }

    fn on_unread(&self) -> Option<String> {
        (self.total.unknown_bytes * 100 > self.total.totals.text_bytes)
            .then(|| format!("{} could not be read, so there may be more padding. A build with symbols may tell.", self.share(self.total.unknown_bytes)))
    }

    fn on_crossings(&self) -> Option<String> {
        let totals = Some(self.total.totals).filter(|it| it.needless_crossings > 0)?;
        let all = format!(
            "{} of {} inner loops cross a line needlessly",
            count(totals.needless_crossings),
            count(totals.loops)
        );
        let finding = match (
            self.heat.as_ref().map(|it| it.hot_crossings.first()),
            self.sampled.as_ref().map(|it| it.hot_crossings.first()),
        ) {
            (Some(Some(hot)), _) => format!(
                "The loop at {:#x} in {} ran {} times across a needless line.",
                hot.address,
                shorten(&hot.function),
                count(hot.runs)
            ),
            (_, Some(Some(hot))) => format!(
                "The loop at {:#x} in {} crosses a line needlessly, and has {:.1}% of the samples.",
                hot.address,
                shorten(&hot.function),
                hot.percent
            ),
            (None, None) => format!("{all}."),
            _ => return Some(format!("{all}, but none of them was seen to run.")),
        };
        Some(match self.producer.flag_for_fewer_crossings(self.arch) {
            Some(flag) if self.producer == Producer::Cranelift => {
                format!("{finding} {flag} moves such loops.")
            }
            Some(flag) => format!(
                "{finding} {}'s {flag} moves many such loops, and `codealign bench --build` shows whether that pays.",
                self.producer
            ),
            None if self.producer == Producer::Unknown => format!(
                "{finding} The file does not say which compiler made it, so no flag is named."
            ),
            None => format!("{finding} {} has no flag that moves them.", self.producer),
        })
    }

    fn on_what_ifs(&self) -> Option<String> {
        let best = self.what_if.iter().min_by_key(|it| it.totals.text_bytes)?;
        let saved = self
            .total
            .totals
            .text_bytes
            .checked_sub(best.totals.text_bytes)
            .filter(|&it| it > 0)?;
        Some(format!("Of the policies tried, '{}' saves most: {}.", best.flags, self.share(saved)))
    }

    fn on_padding(&self) -> Option<String> {
        let sizes = [Cause::Function, Cause::Loop, Cause::JumpTarget]
            .map(|cause| (self.total.padding_by_cause.0[cause as usize], cause));
        let (bytes, cause) = sizes.into_iter().max().filter(|&(bytes, _)| bytes > 0)?;
        let cure = self.producer.flag_for_less(cause, self.arch).map(|flag| {
            if self.producer == Producer::Cranelift {
                return format!(" {flag} saves much of that.");
            }
            format!(" {}'s {flag} saves much of that, in the code that it compiles.", self.producer)
        });
        Some(format!(
            "Aligning each {cause} takes {}.{}",
            self.share(bytes),
            cure.unwrap_or_default()
        ))
    }

    fn on_tiny_functions(&self) -> Option<String> {
        let cure = match self.producer {
            Producer::Gcc => "GCC's -flimit-function-alignment pads each by less than its size",
            Producer::Cranelift => "-prefalign=4 aligns each by its size",
            _ => return None,
        };
        (self.tiny_function_count > 0).then(|| {
            format!(
                "{} functions are smaller than their padding. {cure}.",
                count(self.tiny_function_count as u64)
            )
        })
    }
}
