//! Orders groups loop by loop, for when weights are only guessed.
//!
//! Going from the inside out, each loop's groups and finished inner loops are its *items*. They
//! are chained along their heaviest ways (Pettis and Hansen, "Profile guided code positioning",
//! 1990), and the chains follow in the host's order. Then the loop is rotated to the cut that
//! takes fewest branches, which puts a test at its bottom. A finished loop is never split, so
//! every loop is contiguous but for its cold blocks.

use super::Rank;
use super::graph::Graph;
use crate::ids::refill;
use crate::loops::Loops;

const NONE: usize = usize::MAX;
/// What it saves to fall into a loop, as a share of the weight of its header.
const FALLING_IN: f64 = 1.25 / 8.0;

/// A run of groups that stays as it is.
#[derive(Clone, Copy, Debug)]
struct Item {
    head: usize,
    tail: usize,
    /// Its first group in the host's order.
    key: usize,
    /// The next item of its region.
    sibling: usize,
}

/// An item's place in a chain.
#[derive(Clone, Copy, Debug)]
struct Link {
    next: usize,
    has_previous: bool,
    /// For the first or last of a chain, the other.
    other_end: usize,
}

#[derive(Debug, Default)]
pub(super) struct Nest {
    items: Vec<Item>,
    /// The first of each region's items.
    members: Vec<usize>,
    /// The group that follows each group.
    next: Vec<usize>,
    /// The items of the region in hand, and for each group, the index there of the item that it heads.
    own: Vec<Item>,
    heads: Vec<usize>,
    links: Vec<Link>,
    ways: Vec<(f64, usize, usize)>,
    row: Vec<Item>,
}

impl Nest {
    /// Appends the warm groups to `order`.
    pub fn order(&mut self, graph: &Graph, loops: &Loops, order: &mut Vec<usize>) {
        self.items.clear();
        refill(&mut self.members, loops.all.len() + 1, NONE);
        refill(&mut self.next, graph.groups.len(), NONE);
        refill(&mut self.heads, graph.groups.len(), NONE);
        for (index, group) in
            graph.groups.iter().enumerate().rev().filter(|(_, it)| it.rank == Rank::Warm)
        {
            self.add(
                loops.region(group.first),
                Item { head: index, tail: index, key: index, sibling: NONE },
            );
        }
        for (region, found) in loops.all.iter().enumerate() {
            let header = graph.group_of[found.header];
            if let Some(key) = self.chain(graph, region, header) {
                if key > 0 {
                    self.rotate(graph, loops, region, header);
                }
                let item = self.join(key);
                self.add(found.parent, item);
            }
        }
        self.chain(graph, loops.all.len(), 0);
        self.join(0);
        order.extend(std::iter::successors(Some(0), |&group| {
            Some(self.next[group]).filter(|&it| it != NONE)
        }));
    }

    fn add(&mut self, region: usize, item: Item) {
        let sibling = std::mem::replace(&mut self.members[region], self.items.len());
        self.items.push(Item { sibling, ..item });
    }

    /// Puts a region's items in a row, from the one that `header` heads. Returns the least key.
    fn chain(&mut self, graph: &Graph, region: usize, header: usize) -> Option<usize> {
        let Self { items, own, heads, links, ways, row, .. } = self;
        own.clear();
        own.extend(std::iter::successors(items.get(self.members[region]), |item| {
            items.get(item.sibling)
        }));
        own.sort_unstable_by_key(|item| (item.key > 0, item.head != header, item.key));
        (0..).zip(&*own).for_each(|(index, item)| heads[item.head] = index);
        ways.clear();
        for (from, item) in own.iter().enumerate() {
            let inward =
                graph.groups[item.tail].ways().filter(|way| !matches!(heads[way.to], 0 | NONE));
            ways.extend(inward.map(|way| (way.gain, from, heads[way.to])));
        }
        ways.sort_unstable_by(|a, b| {
            b.0.total_cmp(&a.0)
                .then((a.2.wrapping_sub(a.1), a.1).cmp(&(b.2.wrapping_sub(b.1), b.1)))
        });
        links.clear();
        links.extend((0..own.len()).map(|index| Link {
            next: NONE,
            has_previous: false,
            other_end: index,
        }));
        for &(_, from, to) in &*ways {
            if links[from].next == NONE && !links[to].has_previous && links[from].other_end != to {
                let (first, last) = (links[from].other_end, links[to].other_end);
                (links[from].next, links[to].has_previous) = (to, true);
                (links[first].other_end, links[last].other_end) = (last, first);
            }
        }
        row.clear();
        for first in (0..own.len()).filter(|&index| !links[index].has_previous) {
            let chain = std::iter::successors(Some(first), |&at| {
                Some(links[at].next).filter(|&it| it != NONE)
            });
            row.extend(chain.map(|index| own[index]));
        }
        own.iter().for_each(|item| heads[item.head] = NONE);
        own.iter().map(|item| item.key).min()
    }

    /// Rotates the row, which is a loop, to where least is lost by not falling round.
    fn rotate(&mut self, graph: &Graph, loops: &Loops, region: usize, header: usize) {
        let row = &self.row;
        let value = |first: usize| {
            let (top, bottom) =
                (row[first].head, &graph.groups[row[(first + row.len() - 1) % row.len()].tail]);
            let exits = bottom.ways().filter(|way| {
                let target = &graph.groups[way.to];
                target.rank == Rank::Warm && !loops.contains(region, loops.region(target.first))
            });
            let falling_in =
                if top == header { FALLING_IN * graph.groups[header].weight } else { 0.0 };
            falling_in + exits.map(|way| way.gain).fold(0.0, f64::max) - bottom.gain_before(top)
        };
        let best = (1..row.len()).fold((0, value(0)), |best, first| {
            Some((first, value(first))).filter(|own| own.1 > best.1).unwrap_or(best)
        });
        self.row.rotate_left(best.0);
    }

    /// Makes one item of the row.
    fn join(&mut self, key: usize) -> Item {
        self.row.windows(2).for_each(|pair| self.next[pair[0].tail] = pair[1].head);
        Item { head: self.row[0].head, tail: self.row[self.row.len() - 1].tail, key, sibling: NONE }
    }
}
