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
    FinalizedRelocTarget, MachBufferFrameLayout, MachDebugTagPos, ValueLocRange,
};
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Serialize, Deserialize)]
pub(crate) struct Mirror<'a> {
    version: &'a str,
    #[serde(with = "serde_bytes")]
    pub data: &'a [u8],
    pub relocs: Vec<FinalizedMachReloc>,
    /// Offset and code. This and the source ranges are most of the metadata, and serde inlines
    /// tuples where it would call a function for each struct.
    pub traps: Vec<(u32, u8)>,
    pub call_sites: Vec<CallSite>,
    pub patchable_calls: Vec<PatchableCall>,
    pub handlers: Vec<Handler>,
    /// Start, end and location.
    pub source_ranges: Vec<(u32, u32, u32)>,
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
        Ok(postcard::serialize_with_flavor(self, Sink(Vec::with_capacity(size_hint)))?)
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
        traps.iter_mut().for_each(|(offset, _)| visit(offset, Side::Start));
        call_sites.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        patchable_calls.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        for handler in handlers {
            if let Handler::Tag(_, offset) | Handler::Default(offset) = handler {
                visit(offset, Side::Start);
            }
        }
        for (start, end, _) in source_ranges {
            visit(start, Side::Start);
            visit(end, Side::End);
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
    let cached =
        (cranelift_codegen::VERSION, buffer, vcode, value_labels_ranges, bb_starts, bb_edges);
    Ok(postcard::serialize_with_flavor(&cached, Sink(blob))?)
}

/// Postcard's own sinks copy a slice of unknown length for each varint. Most are short.
struct Sink(Vec<u8>);

impl postcard::ser_flavors::Flavor for Sink {
    type Output = Vec<u8>;

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match *bytes {
            [a] => self.0.push(a),
            [a, b] => self.0.extend_from_slice(&[a, b]),
            [a, b, c] => self.0.extend_from_slice(&[a, b, c]),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<Vec<u8>> {
        Ok(self.0)
    }
}

/// An empty function whose source locations start at zero. Reading a blob "for" it leaves
/// the blob's locations as they are, and costs no hash of the real function.
pub(crate) fn carrier() -> Function {
    let mut function = Function::new();
    function.params.ensure_base_srcloc(SourceLoc::new(0));
    function
}
