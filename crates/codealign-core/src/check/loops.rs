//! The checker's own search for natural loops, which shares nothing with the pass's.
//!
//! An edge to an ancestor in a depth-first search closes a loop if no path gets to its origin without
//! its target. Walking back from the origin shows that: such a path would leave the target's subtree.

const NONE: u32 = u32::MAX;
/// Only cycles with several entries make a walk fail and repeat. After this many steps for each edge
/// the search stops, and the loops around those are not judged.
const STEPS_FOR_EACH_EDGE: usize = 64;

/// For each natural loop of the graph that node 0 enters, the least of its nodes' `places`.
pub(super) fn lowest_places(mut places: Vec<u32>, edges: &[(u32, u32)]) -> Vec<u32> {
    let lists = |end: fn(&(u32, u32)) -> (u32, u32)| {
        let mut lists = vec![Vec::new(); places.len()];
        edges.iter().map(end).for_each(|(own, other)| lists[own as usize].push(other as usize));
        lists
    };
    let successors = lists(|&(from, to)| (from, to));
    let predecessors = lists(|&(from, to)| (to, from));
    let (preorder, subtrees) = search(&successors);
    let is_under = |upper: usize, lower: usize| subtrees[upper].contains(&subtrees[lower].start);
    // Each node of a finished loop leads to its header, which then stands for them all.
    let mut leaders: Vec<_> = (0..places.len()).collect();
    let mut seen_for = vec![usize::MAX; places.len()];
    let mut steps = 0;
    let mut lowest = Vec::new();
    for &header in preorder.iter().rev() {
        let mut body = Vec::new();
        let mut is_loop = false;
        seen_for[header] = header;
        for &latch in predecessors[header].iter().filter(|&&latch| is_under(header, latch)) {
            let kept = body.len();
            let mut pending = vec![latch];
            let mut is_natural = true;
            while is_natural && let Some(node) = pending.pop() {
                let node = leader_of(&mut leaders, node);
                steps += 1;
                if std::mem::replace(&mut seen_for[node], header) != header {
                    is_natural = is_under(header, node);
                    body.push(node);
                    pending.extend(
                        predecessors[node].iter().filter(|&&it| subtrees[it].start != NONE),
                    );
                }
            }
            if steps > STEPS_FOR_EACH_EDGE * edges.len() {
                return lowest;
            } else if !is_natural {
                body.drain(kept..).for_each(|node| seen_for[node] = usize::MAX);
            }
            is_loop |= is_natural;
        }
        for node in body {
            leaders[node] = header;
            places[header] = places[header].min(places[node]);
        }
        lowest.extend(is_loop.then_some(places[header]));
    }
    lowest
}

/// The nodes that node 0 reaches in preorder, and each one's subtree as places in that.
fn search(successors: &[Vec<usize>]) -> (Vec<usize>, Vec<std::ops::Range<u32>>) {
    let mut preorder = vec![0];
    let mut subtrees = vec![NONE..NONE; successors.len()];
    let mut path = vec![(0, successors[0].iter())];
    subtrees[0].start = 0;
    while let Some((node, rest)) = path.last_mut() {
        if let Some(&next) = rest.find(|&&next| subtrees[next].start == NONE) {
            subtrees[next].start = preorder.len() as u32;
            preorder.push(next);
            path.push((next, successors[next].iter()));
        } else {
            subtrees[*node].end = preorder.len() as u32;
            path.pop();
        }
    }
    (preorder, subtrees)
}

fn leader_of(leaders: &mut [usize], mut node: usize) -> usize {
    while leaders[node] != node {
        leaders[node] = leaders[leaders[node]];
        node = leaders[node];
    }
    node
}
