//! The front end for Cranelift's output: it knows that compiler's idioms, and refuses any other.

mod facts;
mod islands;

use crate::mirror::Mirror;
use codealign_core::front_end::{Data, DataKind, Outline, Site};
use codealign_core::target::{Decoder, Flow, Role};
use codealign_core::{Arch, Cfg, Code, Error};
use islands::Islands;

/// Working memory, reused from function to function.
#[derive(Debug, Default)]
pub(crate) struct Lifter {
    outline: Outline,
    islands: Islands,
    idioms: Idioms,
}

/// The ends of the indirect jumps that go through no table.
#[derive(Debug, Default)]
struct Idioms {
    stack_switches: Vec<u32>,
    tail_calls: Vec<u32>,
}

impl Lifter {
    /// Makes `cfg` the function in `mirror`.
    pub fn lift(&mut self, mirror: &Mirror, cfg: &mut Cfg) -> Result<(), Error> {
        let Self { outline, islands, idioms } = self;
        facts::describe(mirror, &mut cfg.source);
        let code = &cfg.source;
        outline.begin(code)?;
        idioms.stack_switches.clear();
        idioms.tail_calls.clear();
        let known =
            if code.arch == Arch::Aarch64 { islands.find(code, outline)? } else { &code.data };
        let mut decoder = Decoder::new(code.arch, &code.bytes);
        outline.sweep(code, known, |outline, run| {
            match outline.decode(code, &mut decoder, run.clone())? {
                (_, Some(jump)) if jump.flow == Flow::IndirectJump => {
                    explain_jump(mirror, code, outline, jump, run.end, idioms)
                }
                (end, _) => Ok(end),
            }
        })?;
        // The idioms that were recognised are facts that the checker cannot find for itself.
        cfg.source.whole.clone_from(&outline.whole);
        cfg.source.exits.clone_from(&idioms.tail_calls);
        if !idioms.stack_switches.is_empty() {
            cfg.source.edges.extend(idioms.stack_switches.iter().map(|&end| (end, end)));
            cfg.source.edges.sort_unstable();
        }
        outline.cut(cfg)
    }
}

/// Accounts for where `jump` goes, and returns the offset at which to go on decoding.
fn explain_jump(
    mirror: &Mirror,
    code: &Code,
    outline: &mut Outline,
    jump: Site,
    limit: u32,
    idioms: &mut Idioms,
) -> Result<u32, Error> {
    let names_next = |site: &Site| {
        site.role == Role::Address && site.target.is_some_and(|(_, to)| to == jump.end)
    };
    match outline.sites.iter().nth_back(1).copied().filter(names_next) {
        Some(address) if code.arch.is_dispatch(code.slice(address.start..jump.end)) => {
            // An aarch64 table is among the known data already.
            if code.arch == Arch::Aarch64 {
                return Ok(jump.end);
            }
            let end = table_end(code, outline, jump.end, limit)?;
            outline.add_data(code, Data { range: jump.end..end, kind: DataKind::Table })?;
            Ok(end)
        }
        Some(address) if is_stack_switch(code, address, jump) => {
            outline.whole.push(address.start..jump.end + 1);
            outline.edges.push((jump.end, jump.end));
            idioms.stack_switches.push(jump.end);
            Ok(jump.end)
        }
        None if mirror
            .call_sites
            .binary_search_by_key(&jump.end, |call| call.return_address)
            .is_ok() =>
        {
            idioms.tail_calls.push(jump.end);
            Ok(jump.end)
        }
        _ => Err(Error::ComputedJump(jump.start)),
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

/// An x86-64 table has no stated length: it runs to the next place known to be code.
fn table_end(code: &Code, outline: &Outline, start: u32, limit: u32) -> Result<u32, Error> {
    let next_hint = code.block_hints.get(code.block_hints.partition_point(|&hint| hint <= start));
    let limit = next_hint.map_or(limit, |&hint| hint.min(limit));
    let mut end = start;
    while end < limit && !outline.targets.contains(end) {
        code.table_entry(start, end)
            .filter(|_| end + 4 <= limit)
            .ok_or(Error::UnboundedTable(start))?;
        end += 4;
    }
    if end == start || code.block_hints.is_empty() {
        Err(Error::UnboundedTable(start))
    } else {
        Ok(end)
    }
}
