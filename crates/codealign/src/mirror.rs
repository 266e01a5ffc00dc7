//! Cranelift's compiled code, as its incremental cache serialises it.
//!
//! Exception handlers and stack maps can be written only through serde, so all metadata
//! goes that way. Postcard stores no field names: these structs repeat the field order of
//! `CachedFunc`, `CompiledCodeBase` and `MachBufferFinalized` in cranelift-codegen.

use crate::Error;
use codealign_core::Side;
use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::{DebugTag, Function, SourceLoc, UserStackMap, ValueLabel};
use cranelift_codegen::isa::unwind::UnwindInst;
use cranelift_codegen::{
    CompiledCode, FinalizedMachExceptionHandler as Handler, FinalizedMachReloc,
    FinalizedRelocTarget, MachBufferFrameLayout, MachDebugTagPos, ValueLocRange,
};
use cranelift_codegen::{LabelValueLoc, incremental_cache};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::LazyLock;

#[derive(Default, Serialize, Deserialize)]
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
    pub debug_tags: Vec<DebugTags>,
    debug_tag_pool: Vec<DebugTag>,
    pub stack_maps: Vec<(u32, u32, UserStackMap)>,
    pub frame_layout: Option<MachBufferFrameLayout>,
    pub unwind: Vec<(u32, UnwindInst)>,
    pub alignment: u32,
    #[serde(borrow)]
    nop_units: Vec<&'a serde_bytes::Bytes>,
    vcode: Option<&'a str>,
    pub value_labels: Vec<(ValueLabel, Vec<ValueLocRange>)>,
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
pub(crate) struct DebugTags {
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

    /// What the pass needs of `code`, with no serialising; `None` if it has handlers or debug tags. It
    /// lacks the rest, so it must not be written. Only marks need its source ranges and block starts, and only the
    /// elision of moves its frame.
    pub fn borrow(code: &'a CompiledCode, has_marks: bool, needs_frame: bool) -> Option<Self> {
        let buffer = &code.buffer;
        let call_site = |call: cranelift_codegen::FinalizedMachCallSite| {
            call.exception_handlers.is_empty().then_some(CallSite {
                return_address: call.ret_addr,
                frame_offset: None,
                handlers: 0..0,
            })
        };
        buffer.debug_tags().next().is_none().then_some(())?;
        let source_ranges = if has_marks { buffer.get_srclocs_sorted() } else { &[] };
        Some(Self {
            call_sites: buffer.call_sites().map(call_site).collect::<Option<_>>()?,
            data: buffer.data(),
            relocs: buffer.relocs().to_vec(),
            traps: buffer
                .traps()
                .iter()
                .map(|trap| (trap.offset, trap.code.as_raw().get()))
                .collect(),
            patchable_calls: buffer
                .patchable_call_sites()
                .map(|call| PatchableCall { return_address: call.ret_addr, len: call.len })
                .collect(),
            source_ranges: source_ranges
                .iter()
                .map(|range| (range.start, range.end, range.loc.bits()))
                .collect(),
            stack_maps: if needs_frame { buffer.user_stack_maps().to_vec() } else { Vec::new() },
            frame_layout: if needs_frame { buffer.frame_layout().cloned() } else { None },
            unwind: buffer.unwind_info.to_vec(),
            alignment: buffer.alignment,
            block_starts: if has_marks { code.bb_starts.clone() } else { Vec::new() },
            ..Self::default()
        })
    }

    pub fn write(&self, size_hint: usize) -> Result<Vec<u8>, Error> {
        Ok(postcard::serialize_with_flavor(self, Sink(Vec::with_capacity(size_hint)))?)
    }

    /// Visits every code offset that is no end of a range, with the instruction that it belongs to.
    pub fn for_each_offset(&mut self, mut visit: impl FnMut(&mut u32, Side)) {
        // No `..`: a new field must be thought about here.
        let Self {
            relocs,
            traps,
            call_sites,
            patchable_calls,
            handlers,
            debug_tags,
            stack_maps,
            unwind,
            block_starts,
            block_edges,
            source_ranges: _,
            value_labels: _,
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
                visit(target, Side::Landing);
            }
        }
        traps.iter_mut().for_each(|(offset, _)| visit(offset, Side::Start));
        call_sites.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        patchable_calls.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        for handler in handlers {
            if let Handler::Tag(_, offset) | Handler::Default(offset) = handler {
                visit(offset, Side::Landing);
            }
        }
        for tags in debug_tags {
            visit(
                &mut tags.offset,
                if tags.position == MachDebugTagPos::Pre { Side::Start } else { Side::End },
            );
        }
        stack_maps.iter_mut().for_each(|(return_address, ..)| visit(return_address, Side::End));
        unwind.iter_mut().for_each(|(offset, _)| visit(offset, Side::End));
        let edges = block_edges.iter_mut().flat_map(|(from, to)| [from, to]);
        block_starts.iter_mut().chain(edges).for_each(|offset| visit(offset, Side::Within));
    }

    /// Puts the tables back in the order of their offsets, which hosts rely on.
    pub fn sort(&mut self, keeps_relocation_order: bool) {
        if !keeps_relocation_order {
            self.relocs.sort_by_key(|reloc| reloc.offset);
        }
        self.traps.sort_by_key(|&(offset, _)| offset);
        self.call_sites.sort_by_key(|call| call.return_address);
        self.patchable_calls.sort_by_key(|call| call.return_address);
        self.stack_maps.sort_by_key(|&(return_address, ..)| return_address);
        self.block_starts.sort();
        self.block_starts.dedup();
    }
}

/// Fails if this patch release of Cranelift lays its compiled code out in another way.
pub(crate) fn verify_layout() -> Result<(), Error> {
    static IS_AS_EXPECTED: LazyLock<bool> = LazyLock::new(|| survives_round_trip() == Some(true));
    let refusal = || {
        let version = cranelift_codegen::VERSION;
        Error::Serialisation(format!(
            "cranelift-codegen {version} stores it in a layout that this codealign does not know"
        ))
    };
    IS_AS_EXPECTED.then_some(()).ok_or_else(refusal)
}

/// Has Cranelift read a function in which each offset is a different number, and say what it read.
fn survives_round_trip() -> Option<bool> {
    let target = FinalizedRelocTarget::Func(2);
    let range = ValueLocRange { loc: LabelValueLoc::CFAOffset(0), start: 17, end: 18 };
    let sample = Mirror {
        version: cranelift_codegen::VERSION,
        data: &[0xc3; 32],
        relocs: vec![FinalizedMachReloc { offset: 1, kind: Reloc::Abs8, target, addend: 0 }],
        traps: vec![(3, 4)],
        call_sites: vec![CallSite { return_address: 5, frame_offset: Some(6), handlers: 0..1 }],
        patchable_calls: vec![PatchableCall { return_address: 8, len: 7 }],
        handlers: vec![Handler::Default(9)],
        source_ranges: vec![(10, 11, 12)],
        debug_tags: vec![DebugTags { offset: 13, position: MachDebugTagPos::Pre, tags: 0..1 }],
        debug_tag_pool: vec![DebugTag::User(0)],
        stack_maps: vec![(14, 15, postcard::from_bytes(&[0, 0]).ok()?)],
        frame_layout: None,
        unwind: vec![(16, UnwindInst::StackAlloc { size: 0 })],
        alignment: 64,
        nop_units: vec![serde_bytes::Bytes::new(&[0x90])],
        vcode: None,
        value_labels: vec![(ValueLabel::from_u32(0), vec![range])],
        block_starts: vec![19],
        block_edges: vec![(20, 21)],
    };
    let blob = sample.write(0).ok()?;
    let code = incremental_cache::try_finish_recompile(&carrier(), &blob).ok()?;
    let buffer = &code.buffer;
    let (call, patchable) = (buffer.call_sites().next()?, buffer.patchable_call_sites().next()?);
    let (source, map) = (buffer.get_srclocs_sorted().first()?, buffer.user_stack_maps().first()?);
    let read = [
        buffer.relocs().first()?.offset,
        buffer.traps().first()?.offset,
        call.ret_addr,
        call.frame_offset?,
        patchable.len,
        patchable.ret_addr,
        source.start,
        source.end,
        source.loc.bits(),
        buffer.debug_tags().next()?.offset,
        map.0,
        map.1,
        buffer.unwind_info.first()?.0,
        *code.bb_starts.first()?,
        code.bb_edges.first()?.0,
        buffer.alignment,
    ];
    let is_read_right = read == [1, 3, 5, 6, 7, 8, 10, 11, 12, 13, 14, 15, 16, 19, 20, 64]
        && (buffer.data(), call.exception_handlers) == (sample.data, &sample.handlers[..]);
    Some(is_read_right && serialise(&code, Vec::new()).ok()? == blob)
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
