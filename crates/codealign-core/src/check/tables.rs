//! Proves the length of a jump table, by running the code ahead of its dispatch on abstract values.
//!
//! The front end looks backwards for the constant that the index is clamped to. This goes forwards, and
//! also requires the comparison to be with that same constant.

use crate::arch::Dispatch;
use crate::arch::clamp::{Holder, Limit, MOST_STEPS, Step};
use crate::code::Code;

#[derive(Clone, Copy, Debug)]
enum Value {
    Constant(u32),
    /// An index into a table of so many entries.
    Index(u32),
}

/// Something that is known, and the position of the first step that this rests on.
#[derive(Clone, Copy, Debug)]
struct Fact<T> {
    value: T,
    since: usize,
}

#[derive(Default)]
struct State {
    holders: Vec<(Holder, Fact<Value>)>,
    /// The constant that the flags come from a comparison with.
    limit: Option<Fact<u32>>,
}

impl State {
    fn get(&self, holder: Holder) -> Option<Fact<Value>> {
        self.holders.iter().find(|(it, _)| *it == holder).map(|&(_, fact)| fact)
    }

    fn constant(&self, holder: Holder) -> Option<Fact<u32>> {
        match self.get(holder)? {
            Fact { value: Value::Constant(value), since } => Some(Fact { value, since }),
            _ => None,
        }
    }

    /// What `step` leaves in its destination.
    fn result(&self, position: usize, step: Step) -> Option<Fact<Value>> {
        match step {
            Step::Constant { value, .. } => {
                Some(Fact { value: Value::Constant(value), since: position })
            }
            Step::Insert { to, mask, bits } => {
                let Fact { value, since } = self.constant(to)?;
                Some(Fact { value: Value::Constant(value & !mask | bits), since })
            }
            Step::Copy { from, .. } => self.get(from),
            Step::ClampToLast { last, .. } => {
                let limit = self.limit?;
                let last = self.constant(last).filter(|last| last.value == limit.value)?;
                let value = Value::Index(last.value.checked_add(1)?);
                Some(Fact { value, since: last.since.min(limit.since) })
            }
            Step::ClampToFirst { .. } => {
                self.limit.map(|Fact { value, since }| Fact { value: Value::Index(value), since })
            }
            Step::Overwrite { .. } | Step::Compare(_) | Step::Idle => None,
        }
    }

    fn run(&mut self, position: usize, step: Step) {
        match step {
            Step::Compare(Limit::Immediate(value)) => {
                self.limit = Some(Fact { value, since: position })
            }
            Step::Compare(Limit::In(holder)) => self.limit = self.constant(holder),
            _ => {}
        }
        if let Some(to) = step.destination() {
            let result = self.result(position, step);
            self.holders.retain(|(holder, _)| *holder != to);
            self.holders.extend(result.map(|fact| (to, fact)));
        }
    }
}

/// The number of entries that `dispatch` may read, given the offsets of the instructions that run before it,
/// the latest first. The proof holds only if nothing else leads to the offsets that it adds to `interior`.
pub(super) fn count_entries(
    code: &Code,
    dispatch: Dispatch,
    earlier: impl Iterator<Item = u32>,
    interior: &mut Vec<u32>,
) -> Option<u32> {
    let read = |at: u32| Some((at, code.arch.read_step(&code.bytes[at as usize..])?));
    let mut steps: Vec<_> = earlier.take(MOST_STEPS).map_while(read).collect();
    steps.reverse();
    let mut state = State::default();
    for (position, &(_, step)) in steps.iter().enumerate() {
        state.run(position, step);
    }
    let Fact { value: Value::Index(entries), since } =
        state.get(Holder::Register(dispatch.index))?
    else {
        return None;
    };
    interior.extend(steps[since + 1..].iter().map(|&(at, _)| at));
    Some(entries)
}
