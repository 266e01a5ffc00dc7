//! What one block's instructions do, as far as the model asks.

use crate::arch::classify::{Action, Comparand, NO_REGISTER};
use crate::cfg::{AddedTest, Cfg, Terminator};
use crate::ids::BlockId;

/// Counts of instructions, each in a lane of one word so that they add up in one step. In a huge block a lane
/// may spill into the next, which only blurs a guess.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work(u64);

/// What a lane of [`Work`] counts, and its lowest bit.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Instructions = 0,
    Loads = 14,
    Stores = 26,
    Constants = 38,
    Calls = 48,
    IndirectCalls = 57,
}

impl Work {
    #[inline]
    fn of(action: Action) -> Self {
        Self(
            1 | match action {
                Action::Load | Action::ByteLoad => 1 << Lane::Loads as u32,
                Action::Store => 1 << Lane::Stores as u32,
                Action::Constant => 1 << Lane::Constants as u32,
                Action::Call => 1 << Lane::Calls as u32,
                Action::IndirectCall => 1 << Lane::Calls as u32 | 1 << Lane::IndirectCalls as u32,
                _ => 0,
            },
        )
    }

    #[inline]
    pub fn and(self, more: Self) -> Self {
        Self(self.0.wrapping_add(more.0))
    }

    #[inline]
    pub fn count(self, lane: Lane) -> u32 {
        let end = match lane {
            Lane::Instructions => Lane::Loads as u32,
            Lane::Loads => Lane::Stores as u32,
            Lane::Stores => Lane::Constants as u32,
            Lane::Constants => Lane::Calls as u32,
            Lane::Calls => Lane::IndirectCalls as u32,
            Lane::IndirectCalls => u64::BITS,
        };
        (self.0 << (u64::BITS - end) >> (u64::BITS - end + lane as u32)) as u32
    }
}

/// What a block's branch tests.
#[derive(Clone, Copy, Debug)]
pub(super) struct Comparison {
    pub register: u8,
    pub with: Comparand,
    /// What in the block made the value, past any copies.
    pub value: Option<Action>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Summary {
    pub work: Work,
    /// A bit for each register that it may read before it writes it.
    pub reads: u32,
    pub comparison: Option<Comparison>,
}

impl Summary {
    #[inline]
    pub fn of(cfg: &Cfg, block: BlockId) -> Self {
        let mut work = Work::default();
        let mut reads = 0;
        let mut written = 0u64;
        // An `Option` would be chosen through memory, which takes a tenth of the time.
        let mut compare_at = u32::MAX;
        let mut compared = NO_REGISTER;
        let mut values = [None; 64];
        cfg.classify_each(cfg.blocks[block].body(), |at, class| {
            use std::hint::select_unpredictable as select;
            let is_compare = class.action == Action::Compare;
            work = work.and(Work::of(class.action));
            reads |= class.reads & !(written as u32);
            compare_at = select(is_compare, at, compare_at);
            compared = select(is_compare, class.register, compared);
            let register = select(is_compare, NO_REGISTER, class.register) % 64;
            let copied = values[usize::from(class.source % 64)];
            values[usize::from(register)] =
                select(class.action == Action::Copy, copied, Some(class.action));
            written |= 1 << register;
        });
        values[usize::from(NO_REGISTER)] = Some(Action::Load);
        let comparison = || {
            let Terminator::Branches { test, .. } = cfg.blocks[block].terminator else {
                return None;
            };
            if let Some(AddedTest { test, .. }) = cfg.case_test(block) {
                let with = if test.first == 0 { Comparand::FirstCase } else { Comparand::Case };
                return Some(Comparison { register: test.dispatch.index, with, value: None });
            }
            let own = (cfg.source.arch.target().classifier.as_ref()?.branch)(test).comparison;
            let last =
                || Some((compared, cfg.comparand(Some(compare_at).filter(|&at| at != u32::MAX)?)?));
            let (register, with) = own.or_else(last)?;
            Some(Comparison { register, with, value: values[usize::from(register % 64)] })
        };
        Self { work, reads, comparison: comparison() }
    }
}
