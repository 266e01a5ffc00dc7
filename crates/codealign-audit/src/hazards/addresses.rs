//! Follows addresses of code through a function's registers, to see whether it adds to one.

use super::names::{Names, Naming};
use codealign_core::arch::alpha::{self, Operation, ZERO_REGISTER};
use codealign_core::arch::{Flow, word_at};
use object::elf;
use std::ops::Range;

pub(super) const PROCEDURE_VALUE: u32 = 27;
const RETURN_ADDRESS: u32 = 26;
const GP: u32 = 29;
/// How far back a register's last writer is looked for, in instructions.
const LOOK_BACK: usize = 256;

/// One function.
pub(super) struct Body<'a> {
    pub bytes: &'a [u8],
    pub range: Range<u32>,
    pub names: &'a Names,
}

/// Arithmetic on an address in the text.
pub(super) enum Arithmetic {
    /// From one known place to another.
    Between(i64, i64),
    /// To anywhere.
    Unbounded,
}

/// Where the target of an indirect jump or call comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// A loaded word added to gp, as in a jump table.
    Table,
    /// Any other sum.
    Computed,
    /// Memory, a caller or a callee.
    Elsewhere,
}

/// A set of registers.
type Registers = u32;

impl Body<'_> {
    pub fn words(&self) -> impl DoubleEndedIterator<Item = (u32, u32)> {
        self.range.clone().step_by(4).filter_map(|at| Some((at, word_at(self.bytes, at)?)))
    }

    /// Each use that it makes of an address in the text, other than to pass it on, to jump to
    /// it or to load gp from it.
    pub fn arithmetic(&self) -> impl Iterator<Item = Arithmetic> {
        let holders = self.holders();
        self.words().zip(holders).filter_map(|((at, word), holders)| {
            let holds = |register: u32| holders >> register & 1 == 1;
            match Operation::of(word) {
                _ if self.names.has_field(at, elf::R_ALPHA_GPDISP) => None,
                Operation::Offset { base, offset, .. } | Operation::Access { base, offset, .. }
                    if holds(base) =>
                {
                    let follows_link = self.operation_before(at)
                        == Some(Operation::Branch { link: base })
                        && word_at(self.bytes, at - 4).is_some_and(|word| word & 0x1f_ffff == 0);
                    Some(if follows_link {
                        Arithmetic::Between(at.into(), i64::from(at) + offset)
                    } else {
                        Arithmetic::Unbounded
                    })
                }
                Operation::Sum { terms, .. } if terms.into_iter().any(holds) => {
                    Some(Arithmetic::Unbounded)
                }
                _ => None,
            }
        })
    }

    pub fn operation_before(&self, at: u32) -> Option<Operation> {
        word_at(self.bytes, at.checked_sub(4)?).map(Operation::of)
    }

    /// For each instruction, the registers that may hold an address in the text before it.
    fn holders(&self) -> Vec<Registers> {
        let count = self.range.len() / 4;
        let index = |at: i64| {
            usize::try_from((at - i64::from(self.range.start)) / 4).ok().filter(|&it| it < count)
        };
        // The last entry stands for all indirect jumps, which lead to all cases.
        let mut holders = vec![0; count + 1];
        holders[0] = 1 << PROCEDURE_VALUE | 1 << RETURN_ADDRESS;
        let (mut pending, mut successors): (Vec<_>, _) = ((0..count).rev().collect(), Vec::new());
        while let Some(own) = pending.pop() {
            let at = self.range.start + 4 * own as u32;
            let mut after = holders[own];
            if own < count
                && let Some(word) = word_at(self.bytes, at)
            {
                let inst = alpha::decode(word);
                after = self.step(at, word, after);
                let target = if self.names.is_relocated(at) { None } else { inst.operand };
                successors.extend(target.and_then(|it| index(i64::from(at) + it.distance)));
                if inst.flow.may_resume() {
                    successors.extend(index(i64::from(at) + 4));
                }
                successors.extend((inst.flow == Flow::IndirectJump).then_some(count));
            } else {
                let cases = self.names.within(self.range.clone()).iter();
                let cases = cases.filter(|(_, naming)| *naming != Naming::Function);
                successors.extend(cases.filter_map(|&(at, _)| index(at.into())));
            }
            for next in successors.drain(..) {
                if after & !holders[next] != 0 {
                    holders[next] |= after;
                    pending.push(next);
                }
            }
        }
        holders
    }

    fn step(&self, at: u32, word: u32, before: Registers) -> Registers {
        let operation = Operation::of(word);
        let holds = |register: u32| before >> register & 1 == 1;
        let takes_address = self
            .names
            .fields_within(at..at + 1)
            .iter()
            .any(|field| field.names_text.is_some() && field.kind != elf::R_ALPHA_GPRELHIGH);
        let (kept, gives_address) = match operation {
            Operation::Copy { from, .. } => (before, holds(from)),
            Operation::Select { to, from } => (before, holds(from) || holds(to)),
            // A callee leaves its result in `$0`, or if it divides, in `$27`.
            Operation::Branch { link } | Operation::Jump { link, .. } if link != ZERO_REGISTER => {
                (before & !(1 | 1 << PROCEDURE_VALUE), true)
            }
            _ => (before, takes_address),
        };
        let result = 1 << operation.result();
        (kept & !result | if gives_address { result } else { 0 }) & !(1 << ZERO_REGISTER)
    }

    /// Where the value of `register` at `end` seems to come from, going back in a straight line.
    pub fn source_of(&self, end: u32, register: u32) -> Source {
        match self.writer_of(end, register) {
            Some((at, Operation::Sum { terms: [GP, entry] | [entry, GP], .. }))
                if matches!(self.writer_of(at, entry), Some((_, Operation::Access { .. }))) =>
            {
                Source::Table
            }
            Some((at, Operation::Offset { .. })) if self.names.is_relocated(at) => {
                Source::Elsewhere
            }
            Some((_, Operation::Sum { .. } | Operation::Offset { .. })) => Source::Computed,
            _ => Source::Elsewhere,
        }
    }

    /// The last instruction before `end` that made the value in `register`, past any moves.
    fn writer_of(&self, end: u32, mut register: u32) -> Option<(u32, Operation)> {
        for at in (self.range.start..end).step_by(4).rev().take(LOOK_BACK) {
            match Operation::of(word_at(self.bytes, at)?) {
                _ if register == ZERO_REGISTER => return None,
                Operation::Copy { to, from } if to == register => register = from,
                operation if operation.result() == register => return Some((at, operation)),
                Operation::Branch { link } | Operation::Jump { link, .. }
                    if register == 0 && link != ZERO_REGISTER =>
                {
                    return None;
                }
                _ => {}
            }
        }
        None
    }
}
