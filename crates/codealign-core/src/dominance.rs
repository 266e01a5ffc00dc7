//! Dominators, by the simple algorithm of Lengauer and Tarjan ("A fast algorithm for
//! finding dominators in a flowgraph", 1979). It takes O(E log N) on any graph, where the
//! iterative algorithms are quadratic on deep nests. Its first step, a depth-first search, is all
//! that most functions need.

use crate::cfg::Edge;
use crate::ids::refill;

/// No block, or a block that the entry does not reach.
pub(crate) const NONE: u32 = u32::MAX;

/// Each block's neighbours, in one flat list.
#[derive(Debug, Default)]
pub(crate) struct Adjacency {
    bounds: Vec<u32>,
    neighbours: Vec<u32>,
}

impl Adjacency {
    fn rebuild(&mut self, blocks: usize, edges: impl Iterator<Item = (u32, u32)> + Clone) {
        refill(&mut self.bounds, blocks + 2, 0);
        edges.clone().for_each(|(from, _)| self.bounds[from as usize + 2] += 1);
        (2..blocks + 2).for_each(|index| self.bounds[index] += self.bounds[index - 1]);
        refill(&mut self.neighbours, self.bounds[blocks + 1] as usize, 0);
        for (from, to) in edges {
            let slot = &mut self.bounds[from as usize + 1];
            self.neighbours[*slot as usize] = to;
            *slot += 1;
        }
    }

    pub fn of(&self, block: u32) -> &[u32] {
        &self.neighbours
            [self.bounds[block as usize] as usize..self.bounds[block as usize + 1] as usize]
    }
}

/// A reached block. Every field but `block` holds a depth-first number.
#[derive(Clone, Copy, Debug)]
struct Node {
    block: u32,
    parent: u32,
    semi: u32,
    dominator: u32,
    /// The link of the path-compressed forest, and the best node on the skipped path.
    ancestor: u32,
    best: u32,
    /// The list of nodes whose semidominator this is, and this node's link in its own list.
    bucket: u32,
    next_in_bucket: u32,
    /// Its subtree of the search tree or of the dominator tree, as an interval of a preorder.
    first: u32,
    size: u32,
}

/// The dominator tree of the blocks that block 0 reaches.
#[derive(Debug, Default)]
pub(crate) struct Dominance {
    /// Where each block's edges start, and last where they all end.
    first_edges: Vec<u32>,
    pub predecessors: Adjacency,
    number: Vec<u32>,
    nodes: Vec<Node>,
    stack: Vec<(u32, u32)>,
}

impl Dominance {
    /// Makes the tree that of a depth-first search. `edges` are sorted by origin.
    pub fn search(&mut self, blocks: usize, edges: &[Edge]) {
        debug_assert!(edges.is_sorted_by_key(|edge| edge.from));
        refill(&mut self.first_edges, blocks + 1, 0);
        edges.iter().for_each(|edge| self.first_edges[edge.from.next()] += 1);
        (1..=blocks).for_each(|block| self.first_edges[block] += self.first_edges[block - 1]);
        self.number_depth_first(blocks, edges);
        for own in (1..self.nodes.len()).rev() {
            let Node { parent, size, .. } = self.nodes[own];
            self.nodes[parent as usize].size += size;
        }
    }

    pub fn find_predecessors(&mut self, edges: &[Edge]) {
        self.predecessors
            .rebuild(self.number.len(), edges.iter().map(|edge| (edge.to.0, edge.from.0)));
    }

    /// Makes the tree that of the dominators. The predecessors must have been found.
    pub fn refine(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.size = 1);
        self.find_dominators();
        self.number_tree();
    }

    pub fn is_reached(&self, block: u32) -> bool {
        self.number[block as usize] != NONE
    }

    /// Whether `lower` is `upper`, or lies under it in the tree.
    #[inline]
    pub fn is_above(&self, upper: u32, lower: u32) -> bool {
        let node = |block: u32| self.nodes.get(self.number[block as usize] as usize);
        node(upper)
            .zip(node(lower))
            .is_some_and(|(upper, lower)| lower.first.wrapping_sub(upper.first) < upper.size)
    }

    /// A block's place in the search, which is after all above it in either tree.
    pub fn rank(&self, block: u32) -> u32 {
        self.number[block as usize]
    }

    fn number_depth_first(&mut self, blocks: usize, edges: &[Edge]) {
        refill(&mut self.number, blocks, NONE);
        self.nodes.clear();
        self.stack.push((0, 0));
        while let Some((block, parent)) = self.stack.pop() {
            if self.is_reached(block) {
                continue;
            }
            let own = self.nodes.len() as u32;
            self.number[block as usize] = own;
            self.nodes.push(Node {
                block,
                parent,
                semi: own,
                dominator: 0,
                ancestor: NONE,
                best: own,
                bucket: NONE,
                next_in_bucket: NONE,
                first: own,
                size: 1,
            });
            let [first, end] = [block, block + 1].map(|it| self.first_edges[it as usize] as usize);
            for edge in edges[first..end].iter().rev().filter(|edge| self.number[edge.to] == NONE) {
                self.stack.push((edge.to.0, own));
            }
        }
    }

    fn find_dominators(&mut self) {
        let Self { nodes, stack, .. } = self;
        for own in (1..nodes.len()).rev() {
            let mut semi = nodes[own].semi;
            for &predecessor in self.predecessors.of(nodes[own].block) {
                let number = self.number[predecessor as usize];
                if number != NONE {
                    let best = lowest_on_path(nodes, stack, number);
                    semi = semi.min(nodes[best as usize].semi);
                }
            }
            let parent = nodes[own].parent;
            nodes[own].semi = semi;
            nodes[own].ancestor = parent;
            nodes[own].next_in_bucket =
                std::mem::replace(&mut nodes[semi as usize].bucket, own as u32);
            let mut waiting = std::mem::replace(&mut nodes[parent as usize].bucket, NONE);
            while waiting != NONE {
                let best = lowest_on_path(nodes, stack, waiting);
                let defers = nodes[best as usize].semi < nodes[waiting as usize].semi;
                nodes[waiting as usize].dominator = if defers { best } else { parent };
                waiting = nodes[waiting as usize].next_in_bucket;
            }
        }
        for own in 1..nodes.len() {
            if nodes[own].dominator != nodes[own].semi {
                nodes[own].dominator = nodes[nodes[own].dominator as usize].dominator;
            }
        }
    }

    fn number_tree(&mut self) {
        let nodes = &mut self.nodes;
        for own in (1..nodes.len()).rev() {
            // Until the next loop, `first` is relative to the dominator's.
            let dominator = nodes[own].dominator as usize;
            nodes[own].first = nodes[dominator].size;
            nodes[dominator].size += nodes[own].size;
        }
        for own in 1..nodes.len() {
            nodes[own].first += nodes[nodes[own].dominator as usize].first;
        }
    }
}

/// The node of least semidominator on the forest path above `start`, compressing the path.
fn lowest_on_path(nodes: &mut [Node], path: &mut Vec<(u32, u32)>, start: u32) -> u32 {
    let mut at = start;
    while nodes
        .get(nodes[at as usize].ancestor as usize)
        .is_some_and(|above| above.ancestor != NONE)
    {
        path.push((at, nodes[at as usize].ancestor));
        at = nodes[at as usize].ancestor;
    }
    while let Some((below, above)) = path.pop() {
        let Node { best, ancestor, .. } = nodes[above as usize];
        if nodes[best as usize].semi < nodes[nodes[below as usize].best as usize].semi {
            nodes[below as usize].best = best;
        }
        nodes[below as usize].ancestor = ancestor;
    }
    nodes[start as usize].best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::BlockId;
    use rand::{Rng, SeedableRng};

    fn reaches_without(edges: &[(u32, u32)], goal: u32, removed: Option<u32>) -> bool {
        let mut seen = vec![0];
        seen.retain(|&entry| Some(entry) != removed);
        while let Some(&(_, to)) = edges
            .iter()
            .find(|(from, to)| seen.contains(from) && !seen.contains(to) && Some(*to) != removed)
        {
            seen.push(to);
        }
        seen.contains(&goal)
    }

    #[test]
    fn agrees_with_the_definition_on_random_graphs() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut dominance = Dominance::default();
        for _ in 0..500 {
            let blocks = rng.random_range(1..12);
            let mut edges: Vec<_> = (0..rng.random_range(0..blocks * 3))
                .map(|_| (rng.random_range(0..blocks), rng.random_range(0..blocks)))
                .collect();
            let edge = |&(from, to)| Edge {
                from: BlockId(from),
                to: BlockId(to),
                kind: crate::cfg::EdgeKind::Taken,
            };
            edges.sort();
            let sorted = Vec::from_iter(edges.iter().map(edge));
            dominance.search(blocks as usize, &sorted);
            dominance.find_predecessors(&sorted);
            dominance.refine();
            for (upper, lower) in
                (0..blocks).flat_map(|upper| (0..blocks).map(move |lower| (upper, lower)))
            {
                let expected = reaches_without(&edges, lower, None)
                    && !reaches_without(&edges, lower, Some(upper));
                assert_eq!(
                    dominance.is_above(upper, lower),
                    expected,
                    "{upper} over {lower} in {edges:?}"
                );
            }
        }
    }
}
