//! The type hashes that compilers put ahead of a function's symbol, for checks on indirect calls.
//!
//! They are part of their function, and are neither padding nor functions themselves.

use crate::extents::{Extent, skip_fill};
use codealign_core::Arch;
use codealign_core::arch::Decoder;
use std::ops::Range;

/// The first word of `-fsanitize=function`'s two.
const SIGNATURE: [u8; 4] = 0xc105_cafe_u32.to_le_bytes();
/// kcfi's x86-64 hash is the operand of `mov eax`.
const MOV_EAX: u8 = 0xb8;
const MOV_LEN: usize = 5;

/// Whether a symbol marks the x86-64 prefix of kcfi, or that of Linux's function padding.
fn is_prefix_symbol(name: &str) -> bool {
    name.starts_with("__cfi_") || name.starts_with("__pfx_")
}

/// Makes each function start at its prefix. Returns the prefixes, in order.
pub(crate) fn claim(arch: Arch, bytes: &[u8], extents: &mut Vec<Extent>) -> Vec<Range<u32>> {
    let mut prefixes = claim_named(extents);
    if prefixes.is_empty() {
        prefixes = claim_unnamed(arch, bytes, extents);
    }
    prefixes.into_iter().map(|it| it.start as u32..it.end as u32).collect()
}

fn claim_named(extents: &mut Vec<Extent>) -> Vec<Range<usize>> {
    let mut prefixes = Vec::new();
    extents.dedup_by(|function, prefix| {
        let is_its_own = is_prefix_symbol(&prefix.name) && prefix.name[6..] == function.name;
        if is_its_own {
            prefixes.push(prefix.range.start..function.range.start);
            *prefix = Extent { range: prefix.range.start..function.range.end, ..function.clone() };
        }
        is_its_own
    });
    prefixes
}

/// A hash is any word, so it shows only as all that lies between two functions besides fill.
fn claim_unnamed(arch: Arch, bytes: &[u8], extents: &mut [Extent]) -> Vec<Range<usize>> {
    let mut decoder = Decoder::new(arch, bytes);
    let mut prefixes = Vec::new();
    let mut fill_end =
        |room: Range<usize>| skip_fill(&mut decoder, room.start as u32..room.end as u32) as usize;
    let mut bare_hashes = Vec::new();
    for index in 0..extents.len() {
        let entry = extents[index].range.start;
        let free = index.checked_sub(1).map_or(0, |it| extents[it].range.end);
        let hash = fill_end(free..entry);
        let signature = entry.checked_sub(8).filter(|&at| bytes[at..].starts_with(&SIGNATURE));
        let is_after_fill = |at: &usize| match index.checked_sub(1).map(|it| &extents[it]) {
            Some(previous) if !previous.is_sized => previous.range.start < *at,
            _ => *at >= free,
        };
        if let Some(start) = signature.filter(is_after_fill) {
            prefixes.push((index, start));
        } else if arch == Arch::Aarch64 && hash + 4 <= entry && fill_end(hash + 4..entry) == entry {
            bare_hashes.push((index, hash));
        } else if arch == Arch::X86_64
            && hash + MOV_LEN <= entry
            && bytes[hash] == MOV_EAX
            && fill_end(hash + MOV_LEN..entry) == entry
        {
            // One-byte NOPs ahead of the hash keep the entry on the function's boundary.
            let nops = bytes[free..hash].iter().rev().take_while(|&&byte| byte == 0x90).count();
            let start = hash - nops;
            bare_hashes.push((index, start + (entry - start) % 2));
        }
    }
    // Every function whose address may be taken has one, so a few are chance.
    if bare_hashes.len() * 4 >= extents.len() {
        prefixes.extend(bare_hashes);
        prefixes.sort_unstable();
    }
    let take = |(index, start): (usize, usize)| {
        if let Some(previous) = index.checked_sub(1).map(|it| &mut extents[it].range) {
            previous.end = previous.end.min(start);
        }
        start..std::mem::replace(&mut extents[index].range.start, start)
    };
    prefixes.into_iter().map(take).collect()
}
