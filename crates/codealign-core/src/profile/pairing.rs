//! Pairs the decisions of a function with those of an older version of it.
//!
//! This is Heckel's method ("A technique for isolating differences between files", 1978). What has a
//! fingerprint that is unique on both sides is paired, wherever it lies. Then each pair vouches for
//! its neighbours, in the text and in the control flow. The time is linear.

use super::description::{AddedBranch, Decision, Description, Fingerprint, Way};
use foldhash::{HashMap, HashMapExt, HashSet};
use std::hash::Hash;

/// For each item on one side, its partner on the other.
pub(super) struct Pairs {
    of_new: Vec<Option<u32>>,
    of_old: Vec<Option<u32>>,
    /// How many of the pairs rest on good evidence.
    pub sure: usize,
    /// The pairs whose neighbours are yet to be tried.
    pending: Vec<(usize, usize)>,
}

impl Pairs {
    fn new(old: usize, new: usize) -> Self {
        Self { of_new: vec![None; new], of_old: vec![None; old], sure: 0, pending: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.of_new.iter().flatten().count()
    }

    /// Each pair, as the old index and the new.
    pub fn all(&self) -> impl Iterator<Item = (usize, usize)> {
        self.of_new.iter().enumerate().filter_map(|(new, old)| Some(((*old)? as usize, new)))
    }

    fn are_free(&self, old: usize, new: usize) -> bool {
        self.of_old.get(old) == Some(&None) && self.of_new.get(new) == Some(&None)
    }

    fn join(&mut self, old: usize, new: usize) {
        self.of_old[old] = Some(new as u32);
        self.of_new[new] = Some(old as u32);
        self.pending.push((old, new));
    }

    /// Pairs the free items whose key no other free item has.
    fn join_unique<T, K: Hash + Eq>(&mut self, old: &[T], new: &[T], key: impl Fn(&T) -> K) {
        const NONE: usize = usize::MAX;
        const MANY: usize = usize::MAX - 1;
        let mut places = HashMap::with_capacity(old.len());
        for (side, (items, partners)) in
            [(old, &self.of_old), (new, &self.of_new)].into_iter().enumerate()
        {
            for index in (0..items.len()).filter(|&index| partners[index].is_none()) {
                let place = &mut places.entry(key(&items[index])).or_insert([NONE; 2])[side];
                *place = if *place == NONE { index } else { MANY };
            }
        }
        let mut unique: Vec<_> =
            places.into_values().filter(|both| both.iter().all(|&it| it < MANY)).collect();
        unique.sort_unstable();
        unique.into_iter().for_each(|[old, new]| self.join(old, new));
    }

    /// Pairs the free neighbours of each new pair, where they `agree`.
    fn spread(
        &mut self,
        successors: impl Fn(usize, usize, &mut Vec<(usize, usize)>),
        agree: impl Fn(usize, usize) -> bool,
    ) {
        let mut neighbours = Vec::new();
        while let Some((old, new)) = self.pending.pop() {
            successors(old, new, &mut neighbours);
            neighbours.extend([
                (old.wrapping_add(1), new.wrapping_add(1)),
                (old.wrapping_sub(1), new.wrapping_sub(1)),
            ]);
            for (old, new) in neighbours.drain(..) {
                if self.are_free(old, new) && agree(old, new) {
                    self.join(old, new);
                }
            }
        }
    }

    /// Has every pair vouch again, and the two ends of the lists too.
    fn revisit(&mut self) {
        self.pending = [(usize::MAX, usize::MAX), (self.of_old.len(), self.of_new.len())]
            .into_iter()
            .chain(self.all())
            .collect();
    }
}

/// For two compilations of the very same program.
pub(super) fn pair_by_position(old: &Description, new: &Description) -> Pairs {
    let mut pairs = Pairs::new(old.decisions.len(), new.decisions.len());
    pairs.join_unique(&old.decisions, &new.decisions, |decision| decision.position);
    pairs
}

/// The old and new counters of the branches that two compilations of one program both added.
pub(super) fn pair_added(old: &Description, new: &Description) -> Vec<(u32, u32)> {
    let mut olds = old.added.chunk_by(|a, b| a.place == b.place).peekable();
    let mut pairs = Vec::new();
    for after in new.added.chunk_by(|a, b| a.place == b.place) {
        while let Some(before) = olds.next_if(|before| before[0].place <= after[0].place) {
            if (before[0].place, before.len()) == (after[0].place, after.len()) {
                pairs.extend(before.iter().zip(after).flat_map(|(old, new)| {
                    [0, 1].map(|way| (old.counter + way, new.counter + way))
                }));
            }
        }
    }
    pairs
}

/// The first counters of added branches that are not among those `paired`, but are likely to be the same. The
/// optimiser may hoist a choice out of a loop in one compilation, and copy it in another. So each new
/// branch that is left takes after the nearest old one that is left and has the same kind of test.
pub(super) fn pair_moved(
    old: &Description,
    new: &Description,
    paired: &[(u32, u32)],
) -> Vec<(u32, u32)> {
    let (olds, news): (HashSet<u32>, HashSet<u32>) = paired.iter().copied().unzip();
    let mut left: Vec<_> = old.added.iter().filter(|it| !olds.contains(&it.counter)).collect();
    left.sort_by_key(|it| (it.place.1, it.place.0));
    let nearest = |&AddedBranch { place: (position, test), counter }: &AddedBranch| {
        let next = left.partition_point(|it| (it.place.1, it.place.0) < (test, position));
        let around = left[next.saturating_sub(1)..].iter().take(2).filter(|it| it.place.1 == test);
        Some((around.min_by_key(|it| it.place.0.abs_diff(position))?.counter, counter))
    };
    new.added.iter().filter(|it| !news.contains(&it.counter)).filter_map(nearest).collect()
}

pub(super) fn pair_by_fingerprint(old: &Description, new: &Description) -> Pairs {
    let old = &old.decisions[..];
    let new = &new.decisions[..];
    let mut pairs = Pairs::new(old.len(), new.len());
    let successors = |before: usize, after: usize, found: &mut Vec<(usize, usize)>| {
        let Some((before, after)) = old.get(before).zip(new.get(after)) else { return };
        let nexts = pair_ways(before, after, false)
            .into_iter()
            .filter_map(|(old, new)| old.next.zip(new.next));
        found.extend(nexts.map(|(old, new)| (old as usize, new as usize)));
    };
    // From the surest evidence to the weakest, so that a doubtful pair never takes a good one's place.
    type Key = fn(&Decision) -> (u32, u32);
    let keys: [Key; 3] = [
        |it| (it.fingerprint.strict, ways_hash(it, |way| way.strict)),
        |it| (it.fingerprint.strict, is_table(it).into()),
        |it| (it.fingerprint.loose, ways_hash(it, |way| way.loose)),
    ];
    for (key, least) in keys.into_iter().zip([4, 3, 3]) {
        pairs.join_unique(old, new, key);
        pairs.revisit();
        pairs.spread(successors, |before, after| likeness(&old[before], &new[after]) >= least);
    }
    pairs.sure = pairs.len();
    for least in [2, 1] {
        pairs.revisit();
        pairs.spread(successors, |before, after| likeness(&old[before], &new[after]) >= least);
    }
    pairs
}

fn is_table(decision: &Decision) -> bool {
    decision.ways.len() != 2
}

/// A hash of a decision's ways, in any order.
pub(super) fn ways_hash(decision: &Decision, of: fn(Fingerprint) -> u32) -> u32 {
    decision.ways.iter().map(|way| of(way.fingerprint)).fold(0, u32::wrapping_add)
}

fn agreement(old: Fingerprint, new: Fingerprint) -> u32 {
    u32::from(old.strict == new.strict) + u32::from(old.loose == new.loose)
}

/// How well the ways of two branches agree as they stand, and with one branch turned round.
fn agreements(old: &Decision, new: &Decision) -> [u32; 2] {
    [0, 1].map(|turn| {
        (0..2)
            .map(|way| agreement(old.ways[way].fingerprint, new.ways[way ^ turn].fingerprint))
            .sum()
    })
}

/// From 0 to 6: two points each for the decision's own run and for each way.
fn likeness(old: &Decision, new: &Decision) -> u32 {
    let own = agreement(old.fingerprint, new.fingerprint);
    match (is_table(old), is_table(new)) {
        (false, false) => own + agreements(old, new).into_iter().fold(0, u32::max),
        (true, true) => own + 2,
        _ => 0,
    }
}

/// The ways of two paired decisions that are the same way. Where that is in doubt they are left out,
/// since a branch that is turned round is worse than a guess.
pub(super) fn pair_ways(old: &Decision, new: &Decision, is_same_program: bool) -> Vec<(Way, Way)> {
    let in_order = || old.ways.iter().copied().zip(new.ways.iter().copied()).collect();
    let are_oriented = old.is_oriented && new.is_oriented;
    if is_same_program {
        return if are_oriented && is_table(old) == is_table(new) {
            in_order()
        } else {
            Vec::new()
        };
    } else if is_table(old) || is_table(new) {
        return pair_entries(&old.ways, &new.ways);
    }
    let [straight, turned] = agreements(old, new);
    let is_same_test = old.fingerprint.strict == new.fingerprint.strict && are_oriented;
    match straight.cmp(&turned) {
        std::cmp::Ordering::Less => {
            old.ways.iter().copied().zip(new.ways.iter().copied().rev()).collect()
        }
        std::cmp::Ordering::Equal if !is_same_test => Vec::new(),
        _ => in_order(),
    }
}

/// A table may have gained or lost entries anywhere.
fn pair_entries(old: &[Way], new: &[Way]) -> Vec<(Way, Way)> {
    let mut pairs = Pairs::new(old.len(), new.len());
    let agree =
        |before: usize, after: usize| agreement(old[before].fingerprint, new[after].fingerprint);
    if old.len() == new.len()
        && (0..old.len()).filter(|&it| agree(it, it) > 0).count() * 2 >= old.len()
    {
        return old.iter().copied().zip(new.iter().copied()).collect();
    }
    pairs.join_unique(old, new, |way| way.fingerprint.strict);
    pairs.revisit();
    pairs.spread(|_, _, _| {}, |before, after| agree(before, after) > 0);
    pairs.join_unique(old, new, |way| way.fingerprint.loose);
    pairs.spread(|_, _, _| {}, |before, after| agree(before, after) > 0);
    // An entry that changed is known by its neighbours on both sides.
    for after in 1..new.len().saturating_sub(1) {
        if let [Some(left), None, Some(right)] = pairs.of_new[after - 1..=after + 1]
            && right == left + 2
            && pairs.are_free(left as usize + 1, after)
        {
            pairs.join(left as usize + 1, after);
        }
    }
    pairs.all().map(|(before, after)| (old[before], new[after])).collect()
}
