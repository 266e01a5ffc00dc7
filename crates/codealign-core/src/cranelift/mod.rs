//! The front end for Cranelift's code. It knows that compiler's idioms, and refuses any other.
//!
//! It works from the bytes, so it serves a function that Cranelift has just emitted and one in a finished
//! `.cwasm` alike. The host states only what no instruction shows: relocations and exception handlers.

mod islands;
mod prologue;
mod tables;

use crate::arch::{Arch, Decoder, Flow, Role};
use crate::cfg::{Cfg, Exit, Outline, Site};
use crate::code::{Code, Data, DataKind};
use crate::error::Error;
use islands::Islands;
use std::ops::Range;

/// How a function names the code and data outside it.
#[derive(Clone, Copy, Debug)]
pub enum Linkage<'a> {
    /// By the relocations in its [`Code`].
    Relocated {
        /// The end of each call and tail call, in order.
        call_ends: &'a [u32],
    },
    /// By distances that a linker has filled in. Lifting turns those back into relocations.
    Linked,
}

/// Whether the instruction at `trap`, which has a trap record, may be an `interrupt_poll`. That looks like a plain load,
/// but a signal handler reads and writes registers there and then resumes it. Its stack map is at its start.
pub fn is_interrupt_poll(arch: Arch, bytes: &[u8], trap: u32) -> bool {
    const MOV_R10_FROM_R11: &[u8] = &[0x4d, 0x8b, 0x13];
    const LDR_X9_FROM_X10: &[u8] = &0xf940_0149u32.to_le_bytes();
    let load = if arch == Arch::X86_64 { MOV_R10_FROM_R11 } else { LDR_X9_FROM_X10 };
    bytes.get(trap as usize..).is_some_and(|rest| rest.starts_with(load))
}

/// Lifts functions. Reuse one to reuse its memory.
#[derive(Debug, Default)]
pub struct Lifter {
    outline: Outline,
    islands: Islands,
    findings: Findings,
}

/// What the sweep over one function has found, besides its outline.
#[derive(Debug, Default)]
struct Findings {
    /// The ends of the indirect jumps that go through no table.
    stack_switches: Vec<u32>,
    tail_calls: Vec<u32>,
    /// On x86-64, the lowest constant that has been named so far.
    first_constant: Option<u32>,
    /// The code that each table's length was read from. Nothing may branch into it.
    clamps: Vec<Range<u32>>,
}

impl Lifter {
    /// Makes the blocks of `cfg`, whose source the host has filled in, and adds to that source what the
    /// checker cannot find for itself. The source's `probes_from` may give the least that the prologue covers.
    pub fn lift(&mut self, cfg: &mut Cfg, linkage: Linkage) -> Result<(), Error> {
        let Self { outline, islands, findings } = self;
        let code = &mut cfg.source;
        // `br_table` declares both of its registers as scratch, and no flag outlives a block.
        code.allows_case_tests = true;
        // Cranelift gives every x86-64 function a frame pointer, and its long aarch64 veneer overwrites
        // `x16` and `x17` on any jump. So probes are safe after the prologue.
        let prologue_end = prologue::end(code).max(code.probes_from.unwrap_or(0));
        code.probes_from = Some(prologue_end);
        // Unwind rules have little room for their offsets, so nothing is put into the prologue.
        code.whole.insert(0, 0..prologue_end);

        outline.begin(code)?;
        outline.is_linked = matches!(linkage, Linkage::Linked);
        for &(_, handler) in &code.edges {
            outline.targets.insert(handler);
        }
        findings.clear();
        let known = match code.arch {
            Arch::Aarch64 => islands.find(code, outline, &mut findings.clamps)?,
            _ => &[],
        };
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        outline.sweep(code, known, |outline, run| {
            findings.read_run(code, &mut decoder, outline, run, linkage)
        })?;
        let is_entered =
            |clamp: &&Range<u32>| outline.targets.contains_any(clamp.start + 1..clamp.end);
        if let Some(clamp) = findings.clamps.iter().find(is_entered) {
            return Err(Error::UnboundedTable(clamp.end));
        }
        findings.state_in(code, outline);
        outline.cut(cfg)
    }

    /// The instructions of the last function lifted that named a place outside it, under
    /// [`Linkage::Linked`]. A call or jump to its own entry is one of them.
    pub fn exits(&self) -> &[Exit] {
        &self.outline.exits
    }
}

impl Findings {
    fn clear(&mut self) {
        self.stack_switches.clear();
        self.tail_calls.clear();
        self.first_constant = None;
        self.clamps.clear();
    }

    /// Reads from the start of `run` until control cannot go on, and returns where that is.
    fn read_run(
        &mut self,
        code: &Code,
        decoder: &mut Decoder,
        outline: &mut Outline,
        mut run: Range<u32>,
        linkage: Linkage,
    ) -> Result<u32, Error> {
        if let Some(first) = self.first_constant {
            if first < run.start {
                return Err(Error::Misplaced(first));
            }
            // The constants come last, after the zeros that align them.
            if code.slice(run.start..first).iter().all(|&byte| byte == 0) {
                outline.add_data(code, Data { range: run.clone(), kind: DataKind::Constants })?;
                return Ok(run.end);
            }
            run.end = first;
        }
        let earlier_sites = outline.sites.len();
        let (mut end, last) = outline.decode(code, decoder, run.clone())?;
        let mut code_address = None;
        if let Some(jump) = last
            && jump.flow == Flow::IndirectJump
        {
            code_address = Some(jump.end);
            end = self.explain_jump(code, outline, jump, run.end, linkage)?;
        }
        if code.arch == Arch::X86_64 {
            for site in outline.sites[earlier_sites..].iter().filter(|it| it.flow == Flow::Next) {
                let Some((_, target)) = site.target else { continue };
                let names_code = site.role == Role::Address
                    && (code_address == Some(target) || outline.targets.contains(target));
                if !names_code {
                    self.first_constant =
                        Some(self.first_constant.map_or(target, |it| it.min(target)));
                }
            }
        }
        Ok(end)
    }

    /// Accounts for where `jump` goes, and returns the offset at which to go on decoding.
    fn explain_jump(
        &mut self,
        code: &Code,
        outline: &mut Outline,
        jump: Site,
        limit: u32,
        linkage: Linkage,
    ) -> Result<u32, Error> {
        let names_next = |site: &Site| {
            site.role == Role::Address && site.target.is_some_and(|(_, to)| to == jump.end)
        };
        let Some(address) = outline.sites.iter().nth_back(1).copied().filter(names_next) else {
            let is_tail_call = match linkage {
                Linkage::Relocated { call_ends } => call_ends.binary_search(&jump.end).is_ok(),
                Linkage::Linked => {
                    prologue::follows_epilogue(code, &outline.instructions, jump.start)
                }
            };
            if !is_tail_call {
                return Err(Error::ComputedJump(jump.start));
            }
            self.tail_calls.push(jump.end);
            return Ok(jump.end);
        };
        if is_stack_switch(code, address, jump) {
            outline.whole.push(address.start..jump.end + 1);
            outline.edges.push((jump.end, jump.end));
            self.stack_switches.push(jump.end);
            return Ok(jump.end);
        }
        let dispatch = code.arch.read_dispatch(code.slice(address.start..jump.end));
        let dispatch = dispatch.ok_or(Error::ComputedJump(jump.start))?;
        // An aarch64 table is among the known data already.
        if code.arch == Arch::Aarch64 {
            return Ok(jump.end);
        }
        let earlier =
            std::iter::successors(Some(address.start), |&at| outline.instructions.previous(at));
        let unbounded = Error::UnboundedTable(jump.end);
        let clamp = tables::read_clamp(code, dispatch, earlier.skip(1)).ok_or(unbounded.clone())?;
        let table = clamp.table_at(jump.end, limit).ok_or(unbounded)?;
        self.clamps.push(clamp.start..jump.end);
        outline.add_data(code, Data { range: table.clone(), kind: DataKind::Table })?;
        Ok(table.end)
    }

    /// Adds the idioms that were recognised to the facts of `code`, and unlinks its exits.
    fn state_in(&self, code: &mut Code, outline: &Outline) {
        code.whole.clone_from(&outline.whole);
        code.exits.clone_from(&self.tail_calls);
        if !self.stack_switches.is_empty() {
            code.edges.extend(self.stack_switches.iter().map(|&end| (end, end)));
            code.edges.sort_unstable();
        }
        // Without this, the checker would take the address of a constant for that of code.
        if self.first_constant.is_some() {
            let constants = outline.data.iter().filter(|data| data.kind == DataKind::Constants);
            code.data.extend(constants.cloned());
        }
        for exit in &outline.exits {
            exit.field.clear(&mut code.bytes[exit.at as usize..][..exit.len as usize]);
            code.relocations.push(exit.at + exit.field.position(exit.len));
        }
    }
}

/// `lea t, [rip + resume]; mov [context], t; jmp r`, where `r` is not `t`.
fn is_stack_switch(code: &Code, address: Site, jump: Site) -> bool {
    let register = |rex: u8, modrm: u8| (rex & 4) << 1 | modrm >> 3 & 7;
    let (&[lea_rex, 0x8d, lea_modrm, ..], &[rex @ 0x48..=0x4f, 0x89, modrm @ ..0xc0, ..]) =
        (code.slice(address.start..address.end), code.slice(address.end..jump.start))
    else {
        return false;
    };
    let through = match *code.slice(jump.start..jump.end) {
        [0xff, modrm @ 0xe0..=0xe7] => modrm & 7,
        [rex @ 0x40..=0x4f, 0xff, modrm @ 0xe0..=0xe7] => (rex & 1) << 3 | modrm & 7,
        _ => return false,
    };
    let store = Decoder::new(code.arch, &code.bytes).decode(address.end);
    let saved = register(lea_rex, lea_modrm);
    code.arch == Arch::X86_64
        && store.is_some_and(|store| address.end + store.len == jump.start)
        && saved == register(rex, modrm)
        && saved != through
}
