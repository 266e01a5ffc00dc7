//! Joins each case of a switch to its indirect jump, so that a loop around the switch is found.
//!
//! A binary does not say which jump a table serves, and most tables lie outside the text.

use crate::conventions::{conventions, x86_instruction};
use codealign_core::arch::Flow;
use codealign_core::front_end::{DataKind, Outline, Site};
use codealign_core::{Arch, Code};
use iced_x86::{Instruction, Mnemonic};

/// The function's indirect jumps that may go through a table, in order.
#[derive(Default)]
pub(super) struct Switches(Vec<Site>);

impl Switches {
    pub fn find(&mut self, outline: &Outline, code: &Code) {
        let jumps = outline.sites.iter().filter(|site| site.flow == Flow::IndirectJump);
        self.0.clear();
        self.0.extend(jumps.clone().filter(|jump| !is_tail_call(outline, code, jump)));
        if self.0.is_empty() {
            self.0.extend(jumps);
        }
    }

    pub fn all(&self) -> &[Site] {
        &self.0
    }

    /// The end of the last jump before `at`, or with none, of the first.
    pub fn nearest(&self, at: u32) -> Option<u32> {
        let before = self.0.partition_point(|jump| jump.end <= at);
        self.0.get(before.saturating_sub(1)).map(|jump| jump.end)
    }

    /// Moves the edges of each table that does not follow its jump, as Clang's for Mach-O do not.
    pub fn join_distant_tables(&self, outline: &mut Outline, code: &Code) {
        let is_table = |at: u32| {
            let found = outline.data.binary_search_by_key(&at, |data| data.range.start);
            found.is_ok_and(|index| outline.data[index].kind == DataKind::Table)
        };
        let follows_jump = |at: u32| self.0.binary_search_by_key(&at, |jump| jump.end).is_ok();
        let mut users = Vec::new();
        for site in &outline.sites {
            if let Some((_, table)) =
                site.target.filter(|&(_, at)| is_table(at) && !follows_jump(at))
            {
                users.extend(self.user_of(outline, code, site).map(|jump| (table, jump)));
            }
        }
        users.sort_unstable();
        if !users.is_empty() {
            for (from, _) in outline.edges.iter_mut() {
                if let Ok(found) = users.binary_search_by_key(from, |&(table, _)| table) {
                    *from = users[found].1;
                }
            }
        }
    }

    /// The end of the jump that uses the address which `lea` takes. That may be hoisted out of a
    /// loop, ahead of other switches, so the two are paired by their register.
    fn user_of(&self, outline: &Outline, code: &Code, lea: &Site) -> Option<u32> {
        const MOST_TRIES: usize = 64;
        let later = &self.0[self.0.partition_point(|jump| jump.end <= lea.start)..];
        let adds_it = |jump: &&Site| {
            let base = x86_at(code, lea.start).op0_register();
            earlier(outline, jump.start).take(2).map(|at| x86_at(code, at)).any(|inst| {
                inst.mnemonic() == Mnemonic::Add
                    && [inst.op0_register(), inst.op1_register()].contains(&base)
            })
        };
        let paired = if code.arch == Arch::X86_64 {
            later.iter().take(MOST_TRIES).find(adds_it)
        } else {
            None
        };
        paired.or(later.first()).or(self.0.last()).map(|jump| jump.end)
    }

    /// Gives each block that nothing reaches an edge from the nearest switch, or with none from
    /// the block before, so that the loops behind it are found. Returns how many there were.
    pub fn adopt_orphans(&self, outline: &mut Outline) -> usize {
        outline.edges.iter().for_each(|&(_, target)| outline.targets.insert(target));
        let mut data_ranges = outline.data.iter().peekable();
        let before = outline.edges.len();
        for site in outline.sites.iter().filter(|site| !site.flow.falls_through()) {
            let mut next = site.end;
            while let Some(data) = data_ranges.next_if(|data| data.range.start <= next) {
                next = next.max(data.range.end);
            }
            if outline.instructions.contains(next)
                && !outline.targets.contains(next)
                && !outline.referenced.contains(next)
            {
                outline.edges.push((self.nearest(next).unwrap_or(site.end), next));
            }
        }
        outline.edges.len() - before
    }
}

/// The starts of the instructions just before `at`, the nearest first.
fn earlier(outline: &Outline, at: u32) -> impl Iterator<Item = u32> {
    (at.saturating_sub(32)..at).rev().filter(|&start| outline.instructions.contains(start))
}

fn x86_at(code: &Code, at: u32) -> Instruction {
    x86_instruction(&code.bytes[at as usize..])
}

/// Whether `jump` follows an epilogue, or goes through a pointer that no index chose.
fn is_tail_call(outline: &Outline, code: &Code, jump: &Site) -> bool {
    let target = conventions(code.arch);
    let from = |at: u32| &code.bytes[at as usize..];
    (target.jumps_through_pointer)(from(jump.start))
        || earlier(outline, jump.start).take(2).map(from).any(target.ends_frame)
}
