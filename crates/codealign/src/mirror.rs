//! Cranelift's compiled code, as its incremental cache serialises it.
//!
//! Exception handlers and stack maps can be written only through serde, so all metadata
//! goes that way. Postcard stores no field names: these structs repeat the field order of
//! `CachedFunc`, `CompiledCodeBase` and `MachBufferFinalized` in cranelift-codegen.

use crate::Error;
use codealign_core::Side;
use cranelift_codegen::ir::{DebugTag, Function, SourceLoc, UserStackMap, ValueLabel};
use cranelift_codegen::isa::unwind::UnwindInst;
use cranelift_codegen::{
    CompiledCode, FinalizedMachExceptionHandler as Handler, FinalizedMachReloc,
    FinalizedRelocTarget, MachBufferFrameLayout, MachDebugTagPos, MachTrap, ValueLocRange,
};
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Serialize, Deserialize)]
pub(crate) struct Mirror<'a> {
    version: &'a str,
    #[serde(with = "serde_bytes")]
    pub data: &'a [u8],
    pub relocs: Vec<FinalizedMachReloc>,
    pub traps: Vec<MachTrap>,
    pub call_sites: Vec<CallSite>,
    pub patchable_calls: Vec<PatchableCall>,
    pub handlers: Vec<Handler>,
    pub source_ranges: Vec<SourceRange>,
    debug_tags: Vec<DebugTags>,
    debug_tag_pool: Vec<DebugTag>,
    stack_maps: Vec<(u32, u32, UserStackMap)>,
    frame_layout: Option<MachBufferFrameLayout>,
    pub unwind: Vec<(u32, UnwindInst)>,
    pub alignment: u32,
    #[serde(borrow)]
    nop_units: Vec<&'a serde_bytes::Bytes>,
    vcode: Option<&'a str>,
    value_labels: Vec<(ValueLabel, Vec<ValueLocRange>)>,
    pub block_starts: Vec<u32>,
    block_edges: Vec<(u32, u32)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CallSite {
    pub return_address: u32,
    frame_offset: Option<u32>,
    pub handlers: Range<u32>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PatchableCall {
    pub return_address: u32,
    pub len: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SourceRange {
    start: u32,
    pub end: u32,
    location: u32,
}

#[derive(Serialize, Deserialize)]
struct DebugTags {
    offset: u32,
    position: MachDebugTagPos,
    tags: Range<u32>,
}

impl<'a> Mirror<'a> {
    pub fn read(blob: &'a [u8]) -> Result<Self, Error> {
        match postcard::take_from_bytes::<Self>(blob)? {
            (mirror, []) if mirror.version == cranelift_codegen::VERSION => Ok(mirror),
            (mirror, _) => {
                Err(Error::Serialisation(format!("unknown layout from version {}", mirror.version)))
            }
        }
    }

    pub fn write(&self, size_hint: usize) -> Result<Vec<u8>, Error> {
        Ok(postcard::to_extend(self, Vec::with_capacity(size_hint))?)
    }

    /// Visits every code offset, with the instruction that it belongs to.
    pub fn for_each_offset(&mut self, mut visit: impl FnMut(&mut u32, Side)) {
        // No `..`: a new field must be thought about here.
        let Self {
            relocs,
            traps,
            call_sites,
            patchable_calls,
            handlers,
            source_ranges,
            debug_tags,
            stack_maps,
            unwind,
            value_labels,
            block_starts,
            block_edges,
            version: _,
            data: _,
            debug_tag_pool: _,
            frame_layout: _,
            alignment: _,
            nop_units: _,
            vcode: _,
        } = self;
        for reloc in relocs {
            visit(&mut reloc.offset, Side::Within);
            if let FinalizedRelocTarget::Func(target) = &mut reloc.target {
                visit(target, Side::Start);
            }
        }
        traps.iter_mut().for_each(|trap| visit(&mut trap.offset, Side::Start));
        call_sites.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        patchable_calls.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        for handler in handlers {
            if let Handler::Tag(_, offset) | Handler::Default(offset) = handler {
                visit(offset, Side::Start);
            }
        }
        for range in source_ranges {
            visit(&mut range.start, Side::Start);
            visit(&mut range.end, Side::End);
        }
        for tags in debug_tags {
            visit(
                &mut tags.offset,
                if tags.position == MachDebugTagPos::Pre { Side::Start } else { Side::End },
            );
        }
        stack_maps.iter_mut().for_each(|(return_address, ..)| visit(return_address, Side::End));
        unwind.iter_mut().for_each(|(offset, _)| visit(offset, Side::End));
        // Both bounds follow the next instruction, so that a live value stays live in a pad.
        for range in value_labels.iter_mut().flat_map(|(_, ranges)| ranges) {
            visit(&mut range.start, Side::Within);
            visit(&mut range.end, Side::Within);
        }
        let edges = block_edges.iter_mut().flat_map(|(from, to)| [from, to]);
        block_starts.iter_mut().chain(edges).for_each(|offset| visit(offset, Side::Within));
    }
}

/// Serialises `code` as the cache would, with its source locations left absolute.
pub(crate) fn serialise(code: &CompiledCode, mut blob: Vec<u8>) -> Result<Vec<u8>, Error> {
    let CompiledCode { buffer, vcode, value_labels_ranges, bb_starts, bb_edges } = code;
    blob.clear();
    Ok(postcard::to_extend(
        &(cranelift_codegen::VERSION, buffer, vcode, value_labels_ranges, bb_starts, bb_edges),
        blob,
    )?)
}

/// An empty function whose source locations start at zero. Reading a blob "for" it leaves
/// the blob's locations as they are, and costs no hash of the real function.
pub(crate) fn carrier() -> Function {
    let mut function = Function::new();
    function.params.ensure_base_srcloc(SourceLoc::new(0));
    function
}
