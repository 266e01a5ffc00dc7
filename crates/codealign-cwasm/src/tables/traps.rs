//! `.wasmtime.traps`: the start of each instruction that may trap, and the trap's code.

use super::{Owners, Placed, packed, words};
use crate::release::Packing;
use codealign_core::Side;
use gimli::Reader;

pub(super) fn read(mut section: &[u8], packing: Packing, owners: &mut Owners) -> Option<()> {
    let mut last = 0;
    let mut add = |offset: u32, code: u8| {
        last = Some(offset).filter(|&offset| offset >= last)?;
        let (metadata, offset) = owners.of(offset, Side::Start)?;
        metadata.traps.push((offset, code));
        Some(())
    };
    if packing == Packing::Arrays {
        let count = words::take_one(&mut section)?;
        let offsets = words::take(&mut section, count)?;
        let codes = Some(section).filter(|codes| codes.len() == offsets.len())?;
        return offsets.into_iter().zip(codes).try_for_each(|(offset, &code)| add(offset, code));
    }
    packed::read(section, |mut offset, entries, body| {
        let usual_code = body.read_u8().ok()?;
        for _ in 0..entries {
            let has_own_code = packed::read_step(body, &mut offset)?;
            add(offset, if has_own_code { body.read_u8().ok()? } else { usual_code })?;
        }
        Some(())
    })
}

pub(super) fn write(functions: &[Placed], packing: Packing) -> Vec<u8> {
    let mut traps = Vec::new();
    for (range, metadata) in functions {
        traps.extend(metadata.traps.iter().map(|&(offset, code)| (range.start + offset, code)));
    }
    if packing == Packing::Arrays {
        let mut section = Vec::new();
        words::put(&mut section, [traps.len() as u32]);
        words::put(&mut section, traps.iter().map(|trap| trap.0));
        section.extend(traps.iter().map(|&(_, code)| code));
        return section;
    }
    packed::write(&traps, |block, body| {
        let mut counts = [0u8; 256];
        block.iter().for_each(|&(_, code)| counts[usize::from(code)] += 1);
        let codes = block.iter().map(|&(_, code)| code);
        let usual_code = codes.max_by_key(|&code| counts[usize::from(code)]).unwrap_or_default();
        body.push(usual_code);
        let mut last = block[0].0;
        for &(offset, code) in block {
            packed::write_step(body, offset - last, code != usual_code);
            if code != usual_code {
                body.push(code);
            }
            last = offset;
        }
    })
}
