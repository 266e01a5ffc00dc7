//! Computes values straight into the registers that they are copied to.
//!
//! A *web* is the writes and reads of one register that reach each other, anywhere in the function. The two webs
//! that a copy joins can share a register if one of them may take the other's: then the copy does nothing. This is
//! Chaitin's coalescing, done after allocation.

use super::liveness::Liveness;
use super::program::{Access, Kind, Location, Program, Width, each};
use crate::ids::refill;
use crate::offset_set::OffsetSet;
use std::ops::Range;

/// A web with more stretches than this keeps its register, so that the time stays linear.
const MOST_STRETCHES: u32 = 96;
const NONE: u32 = u32::MAX;

/// Instruction `n` of the function reads at the point `2 * n`, and writes at the next.
type Point = u32;

/// A list in one of the pools.
#[derive(Clone, Copy, Debug)]
struct List {
    first: u32,
    last: u32,
    len: u32,
}

#[derive(Clone, Copy, Debug)]
struct Web {
    /// The web that it has been joined to, or itself.
    parent: u32,
    register: Location,
    is_fixed: bool,
    stretches: List,
    mentions: List,
}

/// An operand in a web.
#[derive(Clone, Copy, Debug)]
struct Mention {
    run: u32,
    instruction: u32,
    operand: u8,
}

#[derive(Clone, Copy, Debug)]
struct Copy {
    weight: f32,
    run: u32,
    instruction: u32,
    webs: [u32; 2],
}

/// The nodes of many linked lists.
#[derive(Debug)]
struct Pool<T>(Vec<Node<T>>);

#[derive(Debug)]
struct Node<T> {
    item: T,
    next: u32,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Pool<T> {
    const EMPTY: List = List { first: NONE, last: NONE, len: 0 };

    #[inline]
    fn push(&mut self, list: &mut List, item: T) {
        let index = self.0.len() as u32;
        self.0.push(Node { item, next: list.first });
        *list = List {
            first: index,
            last: if list.len == 0 { index } else { list.last },
            len: list.len + 1,
        };
    }

    #[inline]
    fn join(&mut self, first: List, second: List) -> List {
        if first.len == 0 || second.len == 0 {
            return if first.len == 0 { second } else { first };
        }
        self.0[first.last as usize].next = second.first;
        List { first: first.first, last: second.last, len: first.len + second.len }
    }

    #[inline]
    fn iter(&self, list: List) -> impl Iterator<Item = &T> {
        let nodes = std::iter::successors(self.0.get(list.first as usize), |node| {
            self.0.get(node.next as usize)
        });
        nodes.map(|node| &node.item)
    }
}

/// Working memory.
#[derive(Debug, Default)]
pub(super) struct Webs {
    webs: Vec<Web>,
    stretches: Pool<Range<Point>>,
    mentions: Pool<Mention>,
    copies: Vec<Copy>,
    /// For each run and register, the web that is live at its start.
    at_entries: Vec<u32>,
    /// For each register, the points at which it is in use.
    occupied: Vec<OffsetSet>,
}

impl Webs {
    /// Gives the two sides of as many copies as it can one register, the commonest first. `liveness` must be up to
    /// date, and is not afterwards.
    pub fn coalesce(&mut self, program: &mut Program, liveness: &Liveness) {
        self.find(program, liveness);
        self.copies.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        for index in 0..self.copies.len() {
            let Copy { run, instruction, webs, .. } = self.copies[index];
            let [to, from] = webs.map(|web| self.root(web));
            let is_shared = self.webs[to as usize].register == self.webs[from as usize].register
                || self.try_to_move(program, from, to)
                || self.try_to_move(program, to, from);
            if is_shared {
                self.join(to, from);
                program.runs_mut()[run as usize].instructions[instruction as usize].elide();
            }
        }
    }

    #[inline]
    fn root(&mut self, mut web: u32) -> u32 {
        while self.webs[web as usize].parent != web {
            let grandparent = self.webs[self.webs[web as usize].parent as usize].parent;
            self.webs[web as usize].parent = grandparent;
            web = grandparent;
        }
        web
    }

    #[inline]
    fn join(&mut self, first: u32, second: u32) {
        let [first, second] = [first, second].map(|web| self.root(web) as usize);
        if first != second {
            let other = self.webs[second];
            let web = &mut self.webs[first];
            web.is_fixed |= other.is_fixed;
            web.stretches = self.stretches.join(web.stretches, other.stretches);
            web.mentions = self.mentions.join(web.mentions, other.mentions);
            self.webs[second].parent = first as u32;
        }
    }

    #[inline]
    fn new_web(&mut self, register: Location, is_fixed: bool) -> u32 {
        let parent = self.webs.len() as u32;
        let empty = Pool::<()>::EMPTY;
        self.webs.push(Web { parent, register, is_fixed, stretches: empty, mentions: empty });
        parent
    }

    #[inline]
    fn add_stretch(&mut self, web: u32, points: Range<Point>) {
        let root = self.root(web);
        let web = &mut self.webs[root as usize];
        self.occupied[usize::from(web.register)].insert_all(points.clone());
        if !web.is_fixed || web.stretches.len <= MOST_STRETCHES {
            self.stretches.push(&mut web.stretches, points);
        }
    }

    /// The web of `register` at the start of `run`, or if that has none yet, `web`.
    #[inline]
    fn meet_entry(&mut self, program: &Program, run: u32, register: Location, web: u32) {
        let known = &mut self.at_entries[run as usize * program.registers + usize::from(register)];
        match *known {
            NONE => *known = web,
            other => self.join(other, web),
        }
    }

    fn find(&mut self, program: &Program, liveness: &Liveness) {
        self.webs.clear();
        self.stretches.0.clear();
        self.mentions.0.clear();
        self.copies.clear();
        refill(&mut self.at_entries, program.runs().len() * program.registers, NONE);
        // Each run also has a point before its first instruction.
        let mut end: Point = program
            .order
            .iter()
            .map(|&run| 2 * program.runs()[run as usize].instructions.len() as u32 + 2)
            .sum();
        self.occupied.resize_with(program.registers, OffsetSet::default);
        self.occupied.iter_mut().for_each(|points| points.reset(end));
        for &run in program.order.iter().rev() {
            let start = end - 2 * program.runs()[run as usize].instructions.len() as u32 - 2;
            self.find_in_run(program, liveness, run, start..end);
            end = start;
        }
        for register in 0..program.registers {
            if self.at_entries[register] != NONE {
                let from_caller = self.root(self.at_entries[register]);
                self.webs[from_caller as usize].is_fixed = true;
            }
        }
    }

    /// Goes through a run backwards. `open` has each live register's web, and the end of its stretch.
    fn find_in_run(
        &mut self,
        program: &Program,
        liveness: &Liveness,
        index: u32,
        points: Range<Point>,
    ) {
        let run = &program.runs()[index as usize];
        let registers = program.registers;
        let mut open: [Option<(u32, Point)>; 32] = [None; 32];
        for &successor in &run.successors {
            for register in each(liveness.entries[successor as usize].any().registers(registers)) {
                let known = self.at_entries[successor as usize * registers + usize::from(register)];
                let new = || if known == NONE { self.new_web(register, false) } else { known };
                let web = open[usize::from(register)].map_or_else(new, |(web, _)| web);
                open[usize::from(register)] = Some((web, points.end));
                self.meet_entry(program, successor, register, web);
            }
        }
        let mut live = liveness.after(program, index as usize);
        for (position, instruction) in run.instructions.iter().enumerate().rev() {
            if instruction.kind == Kind::Elided {
                continue;
            }
            let read_at = points.start + 2 * position as Point + 2;
            let mut webs = [NONE; 4];
            let own = || {
                instruction
                    .operands()
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| usize::from(it.location) < registers)
            };
            for (operand, it) in own().filter(|(_, it)| it.writes()) {
                let slot = &mut open[usize::from(it.location)];
                let (web, end) =
                    slot.unwrap_or_else(|| (self.new_web(it.location, false), read_at + 2));
                webs[operand] = web;
                *slot = (it.access != Access::Write).then_some((web, end));
                if it.access == Access::Write {
                    self.add_stretch(web, read_at + 1..end);
                }
            }
            for register in each(instruction.implicit_writes) {
                match open[usize::from(register)].take() {
                    Some((web, end)) => {
                        self.fix(web);
                        self.add_stretch(web, read_at + 1..end);
                    }
                    None => self.occupied[usize::from(register)].insert(read_at + 1),
                }
            }
            let mut read = |webs: &mut Self, register: Location| {
                open[usize::from(register)]
                    .get_or_insert_with(|| (webs.new_web(register, false), read_at + 1))
                    .0
            };
            for register in each(instruction.implicit_reads) {
                let web = read(self, register);
                self.fix(web);
            }
            for (operand, it) in own().filter(|(_, it)| it.access == Access::Read) {
                webs[operand] = read(self, it.location);
            }

            let is_plain_copy = instruction.kind == Kind::Copy
                && instruction.is_free_move()
                && !webs[..2].contains(&NONE)
                && {
                    let to = instruction.operands()[0];
                    to.width == Width::Whole || !live.high.has(to.location)
                };
            if is_plain_copy {
                self.copies.push(Copy {
                    weight: run.weight,
                    run: index,
                    instruction: position as u32,
                    webs: [webs[0], webs[1]],
                });
            }
            for (operand, it) in own() {
                let root = self.root(webs[operand]);
                let web = &mut self.webs[root as usize];
                web.is_fixed |= it.is_fixed;
                let mention =
                    Mention { run: index, instruction: position as u32, operand: operand as u8 };
                self.mentions.push(&mut web.mentions, mention);
            }
            live.step_back(instruction);
        }
        for (register, open) in (0..).zip(open) {
            if let Some((web, end)) = open {
                self.add_stretch(web, points.start..end);
                self.meet_entry(program, index, register, web);
            }
        }
    }

    #[inline]
    fn fix(&mut self, web: u32) {
        let root = self.root(web);
        self.webs[root as usize].is_fixed = true;
    }

    /// Gives `web` the register of `partner`, if nothing is in the way.
    fn try_to_move(&mut self, program: &mut Program, web: u32, partner: u32) -> bool {
        let Web { register: old, is_fixed, stretches, mentions, .. } = self.webs[web as usize];
        let new = self.webs[partner as usize].register;
        if is_fixed || stretches.len > MOST_STRETCHES || program.writable >> new & 1 == 0 {
            return false;
        }
        let occupied = &self.occupied[usize::from(new)];
        let is_free =
            self.stretches.iter(stretches).all(|points| !occupied.contains_any(points.clone()));
        if !is_free {
            return false;
        }
        for points in self.stretches.iter(stretches) {
            self.occupied[usize::from(old)].remove_all(points.clone());
            self.occupied[usize::from(new)].insert_all(points.clone());
        }
        for mention in self.mentions.iter(mentions) {
            let instruction = &mut program.runs_mut()[mention.run as usize].instructions
                [mention.instruction as usize];
            if instruction.kind != Kind::Elided {
                instruction.set_location(mention.operand.into(), new);
            }
        }
        self.webs[web as usize].register = new;
        true
    }
}
