//! Describes a function's decisions so that they can be recognised in another build.
//!
//! Where the host gives the program that the code was compiled from, the description is of that, and
//! so holds for any target and settings. Otherwise it is of the machine code, without its registers.

use super::shape::{Counter, Shape};
use super::stir;
use crate::arch::classify::{Action, Class, Comparand};
use crate::cfg::{Cfg, Terminator};
use crate::ids::BlockId;
use crate::origins;
use serde::{Deserialize, Serialize};

/// What a profile knows a function by.
#[derive(Clone, Copy, Default)]
pub struct Identity<'a> {
    /// Its name, if it has one.
    pub name: Option<&'a str>,
    /// The name that format 1 gave it, if that differs.
    pub format_1_name: Option<&'a str>,
    /// What it was compiled from, if [`Code::origins`](crate::code::Code::origins) point into that.
    pub program: Option<&'a dyn Program>,
    /// The builds in the guiding profile that it takes no counts from. See [`Coverage::foreign_builds`](crate::Coverage::foreign_builds).
    pub foreign_builds: &'a [u64],
}

/// A function as it was before compilation.
pub trait Program {
    /// A checksum of its bytes.
    fn checksum(&self) -> u32;
    /// Each straight run of its operations, in order: the position of the last, and their fingerprint.
    fn runs(&self) -> Vec<(u32, Fingerprint)>;
}

/// Two hashes of a straight run of operations. Neither depends on addresses or the numbering of
/// variables and functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of the operations and their small constants.
    #[serde(with = "postcard::fixint::le")]
    pub strict: u32,
    /// Of the kinds of operation alone, with each comparison taken for its opposite too.
    #[serde(with = "postcard::fixint::le")]
    pub loose: u32,
}

impl Fingerprint {
    /// Adds an operation to the strict hash, and to the loose one unless that leaves it out.
    pub fn add(&mut self, strict: u64, loose: Option<u64>) {
        let add = |hash: u32, word: u64| (stir(hash.into(), word.wrapping_add(1)) >> 32) as u32;
        self.strict = add(self.strict, strict);
        self.loose = loose.map_or(self.loose, |word| add(self.loose, word));
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Description {
    /// In the order of the program.
    pub decisions: Vec<Decision>,
    /// The branches that the compiler added, but for checks that trap. Sorted.
    pub added: Vec<AddedBranch>,
}

/// A branch within the code for one operation, such as a conversion or a choice between floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct AddedBranch {
    /// The operation's position, and the kind of test.
    pub place: (u32, u8),
    /// The first of its two.
    pub counter: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Decision {
    /// Where it is in the program. In machine code, where its block ends.
    pub position: u32,
    /// Of the run that ends with it.
    pub fingerprint: Fingerprint,
    /// Whether, of its two ways, the near one is known to be first.
    pub is_oriented: bool,
    pub ways: Vec<Way>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Way {
    pub counter: u32,
    /// Of the first run on it that does something.
    pub fingerprint: Fingerprint,
    /// The decision that it leads to.
    pub next: Option<u32>,
}

/// The straight runs of a function, each after its last position.
#[derive(Debug, Default)]
pub(super) struct Runs(Vec<(u32, Fingerprint)>);

impl Runs {
    pub fn of(cfg: &Cfg, identity: Identity) -> Self {
        Self(identity.program.map_or_else(|| machine_runs(cfg), Program::runs))
    }

    /// A hash of them all.
    pub fn content(&self) -> u64 {
        self.0.iter().map(|(_, run)| run.strict.into()).fold(0, stir)
    }

    fn at(&self, position: u32) -> Fingerprint {
        self.0
            .get(self.0.partition_point(|&(last, _)| last < position))
            .map(|&(_, run)| run)
            .unwrap_or_default()
    }
}

impl Description {
    /// With no `runs` it has no fingerprints.
    pub fn of(cfg: &Cfg, shape: &Shape, identity: Identity, runs: &Runs) -> Self {
        let has_program = identity.program.is_some();
        let position = |block: BlockId| {
            if has_program {
                origins::position_of_decision(cfg, block)
            } else {
                Some(cfg.blocks[block].end.0)
            }
        };
        let mut placed: Vec<_> = (0..)
            .zip(&shape.decisions)
            .filter_map(|(index, &block)| Some((position(block)?, index)))
            .collect();
        // x86-64 tests floats with two branches. The first is for NaNs, so the second stands for both.
        placed.sort_unstable_by_key(|&(position, index)| {
            (position, std::cmp::Reverse(shape.decisions[index]))
        });
        placed.dedup_by_key(|&mut (position, _)| position);
        let mut new_index = vec![None; shape.decisions.len()];
        (0..).zip(&placed).for_each(|(new, &(_, old))| new_index[old] = Some(new));
        let way = |counter: usize| {
            let start = shape.counters[counter].target(cfg);
            let landmark = match has_program {
                _ if runs.0.is_empty() || start.index() >= cfg.blocks.len() => None,
                true => origins::landmark(cfg, start),
                false => Some(cfg.blocks[first_with_work(cfg, start)].end.0),
            };
            let next = shape.leads_to[counter].and_then(|next| new_index[next as usize]);
            Way {
                counter: counter as u32,
                fingerprint: landmark.map(|it| runs.at(it)).unwrap_or_default(),
                next,
            }
        };
        let describe = |&(position, index): &(u32, usize)| {
            let block = shape.decisions[index];
            let mut ways = Vec::from_iter(shape.counters_of(index).map(way));
            let is_near_first = match shape.counters[ways[0].counter as usize] {
                Counter::Outcome(_, is_taken) if has_program => {
                    origins::is_taken_near(cfg, block, position).map(|it| it == is_taken)
                }
                _ => Some(true),
            };
            if is_near_first == Some(false) {
                ways.reverse();
            }
            Decision {
                position,
                fingerprint: runs.at(position),
                is_oriented: is_near_first.is_some(),
                ways,
            }
        };
        let describe_added = |index: usize| {
            let block = shape.decisions[index];
            let classifier = cfg.source.arch.target().classifier.as_ref()?;
            let Terminator::Branches { test, taken, otherwise } = cfg.blocks[block].terminator
            else {
                return None;
            };
            // Checks come and go with the host's settings, and need no counts.
            if [taken, otherwise].into_iter().any(|way| cfg.must_trap(way)) {
                return None;
            }
            // An operation that the optimiser rewrote has no origin, and is known by what follows it.
            let own = origins::of_last_instruction(cfg, block).map(|origin| origin.position);
            let position =
                own.or_else(|| if has_program { origins::landmark(cfg, taken) } else { None })?;
            let place = (position, (classifier.branch)(test).condition as u8 / 2);
            Some(AddedBranch { place, counter: shape.counters_of(index).start as u32 })
        };
        let others = (0..shape.decisions.len()).filter(|&index| new_index[index].is_none());
        let mut added: Vec<_> = others.filter_map(describe_added).collect();
        added.sort_unstable();
        Self { decisions: placed.iter().map(describe).collect(), added }
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector has room")
    }

    /// Has no decisions unless `bytes` describe a function with so many `counters`.
    pub fn decode(bytes: &[u8], counters: u32) -> Self {
        let is_sound = |found: &Self| {
            let mut ways = found.decisions.iter().flat_map(|decision| &decision.ways);
            found.added.iter().all(|branch| branch.counter < counters - 1)
                && ways.all(|way| {
                    way.counter < counters
                        && way.next.is_none_or(|next| (next as usize) < found.decisions.len())
                })
        };
        postcard::from_bytes(bytes).ok().filter(is_sound).unwrap_or_default()
    }
}

/// Register allocation adds blocks that only copy, so those say nothing of a way.
fn first_with_work(cfg: &Cfg, start: BlockId) -> BlockId {
    let past_copies = |&block: &BlockId| match cfg.blocks[block].terminator {
        Terminator::Falls(next) | Terminator::Jumps(next) if next.index() < cfg.blocks.len() => {
            (fingerprint_block(cfg, block) == Fingerprint::default()).then_some(next)
        }
        _ => None,
    };
    std::iter::successors(Some(start), past_copies).take(4).last().unwrap_or(start)
}

fn machine_runs(cfg: &Cfg) -> Vec<(u32, Fingerprint)> {
    let runs =
        BlockId::all(cfg.blocks.len()).map(|id| (cfg.blocks[id].end.0, fingerprint_block(cfg, id)));
    runs.filter(|&(_, run)| run != Fingerprint::default()).collect()
}

fn fingerprint_block(cfg: &Cfg, block: BlockId) -> Fingerprint {
    let Some(classifier) = &cfg.source.arch.target().classifier else {
        return Fingerprint::default();
    };
    let mut run = Fingerprint::default();
    let branch = match cfg.blocks[block].terminator {
        Terminator::Branches { test, .. } => Some((classifier.branch)(test)),
        _ => None,
    };
    let condition = branch.map(|it| it.condition);
    let own = branch.and_then(|it| it.comparison);
    let mut add = |action: Action, with: Option<Comparand>| {
        // These numbers are stored, by way of the hashes.
        let (kind, constant) = match action {
            Action::Copy | Action::Spill | Action::Reload => return,
            Action::Call | Action::IndirectCall => (1, 0),
            Action::Store => (2, 0),
            Action::ByteLoad => (3, 0),
            Action::Load => (4, 0),
            Action::Constant => (5, 0),
            Action::AddConstant | Action::Add => (6, 0),
            Action::Mask => (7, 0),
            Action::Shift => (8, 0),
            Action::Select => (9, 0),
            Action::Compare => match with {
                Some(Comparand::Constant(value)) => (10, value as u32),
                Some(Comparand::Bits(bits)) => (11, bits),
                _ => (12, 0),
            },
            Action::Other => (13, 0),
        };
        run.add(kind | u64::from(constant) << 8, Some(kind).filter(|&kind| kind != 5));
    };
    cfg.classify_each(cfg.blocks[block].body(), |at, Class { action, .. }| {
        add(action, (action == Action::Compare).then(|| cfg.comparand(at)).flatten())
    });
    if let Some((_, with)) = own {
        add(Action::Compare, Some(with));
    }
    if let Some(test) = condition.map(|condition| 16 + condition as u64 / 2) {
        run.add(test, Some(test));
    }
    run
}
