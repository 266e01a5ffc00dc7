//! A compiled function with its metadata, in one form for every release.
//!
//! It is read through Cranelift's public accessors. The records that are ours have the fields of Cranelift's own, in
//! the same order, since `cache.rs` hands them back by serialising them.

use super::cranelift_codegen::binemit::Reloc;
use super::cranelift_codegen::ir::{ExceptionTag, ExternalName, UserStackMap, ValueLabel};
use super::cranelift_codegen::isa::unwind::UnwindInst;
use super::cranelift_codegen::{CompiledCode, ExceptionContextLoc, ValueLocRange};
use super::release::{self, ExceptionHandler};
use codealign_core::front_end::{Tagged, is_interrupt_poll};
use codealign_core::{Arch, Side};
use serde::Serialize;
use std::borrow::Cow;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct MachineCode<'a> {
    /// What Cranelift made. It has the fields that hold no offset into the code.
    pub stock: &'a CompiledCode,
    pub bytes: Cow<'a, [u8]>,
    pub alignment: u32,
    /// In Cranelift's order, wherever their instructions go.
    pub relocations: Vec<Relocation<'a>>,
    /// Where it names constants that lie apart from it. These keep Cranelift's order too.
    pub constant_references: Vec<u32>,
    pub traps: Vec<Trap>,
    pub source_ranges: Vec<Tagged>,
    pub call_sites: Vec<CallSite>,
    pub handlers: Vec<Handler>,
    pub patchable_calls: Vec<PatchableCall>,
    pub debug_tags: Vec<(u32, Side)>,
    pub stack_maps: Vec<StackMap<'a>>,
    /// The offsets, as Cranelift gave them, of the loads that may be an `interrupt_poll`. The pass finds these.
    pub polls: Vec<u32>,
    /// The indices of the stack maps that are those loads', and not a call's.
    pub maps_of_polls: Vec<usize>,
    pub unwind: Vec<(u32, UnwindInst)>,
    pub value_labels: Vec<(ValueLabel, Vec<ValueLocRange>)>,
    pub block_starts: Vec<u32>,
    pub block_edges: Vec<(u32, u32)>,
    /// The text that `Context::set_disasm` asks for.
    pub listing: Option<Cow<'a, str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Relocation<'a> {
    pub offset: u32,
    pub kind: Reloc,
    pub target: Target<'a>,
    pub addend: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Target<'a> {
    External(&'a ExternalName),
    /// An offset in the function itself.
    Own(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Trap {
    pub offset: u32,
    pub code: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct StackMap<'a> {
    /// A call's return address, or the start of a poll.
    pub offset: u32,
    pub frame_size: u32,
    pub map: &'a UserStackMap,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CallSite {
    pub return_address: u32,
    pub frame_offset: Option<u32>,
    /// Indices of the function's handlers.
    pub handlers: Range<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Handler {
    Tag(ExceptionTag, u32),
    Default(u32),
    Context(ExceptionContextLoc),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct PatchableCall {
    pub return_address: u32,
    pub len: u32,
}

impl<'a> MachineCode<'a> {
    pub fn read(stock: &'a CompiledCode) -> Self {
        let buffer = &stock.buffer;
        let relocations = buffer.relocs().iter().map(|it| {
            let target = match &it.target {
                release::ExternalTarget(name) => Target::External(name),
                release::OwnTarget(label) => Target::Own(release::offset_of_label(*label)),
            };
            Relocation { offset: it.offset, kind: it.kind, target, addend: it.addend }
        });
        let mut handlers = Vec::new();
        let call_sites = buffer.call_sites().map(|call| {
            let first = handlers.len() as u32;
            handlers.extend(call.exception_handlers.iter().map(Handler::read));
            CallSite {
                return_address: call.ret_addr,
                frame_offset: release::frame_offset(&call),
                handlers: first..handlers.len() as u32,
            }
        });
        let source_ranges = buffer.get_srclocs_sorted().iter();
        let stack_maps = buffer.user_stack_maps().iter();
        let value_labels = stock.value_labels_ranges.iter();
        Self {
            stock,
            bytes: buffer.data().into(),
            alignment: release::alignment(stock),
            relocations: relocations.collect(),
            constant_references: release::constant_references(stock).unwrap_or_default(),
            traps: buffer
                .traps()
                .iter()
                .map(|it| Trap { offset: it.offset, code: it.code.as_raw().get() })
                .collect(),
            source_ranges: source_ranges
                .map(|it| Tagged { start: it.start, end: it.end, tag: release::location(it) })
                .collect(),
            call_sites: call_sites.collect(),
            handlers,
            patchable_calls: release::patchable_calls(stock),
            debug_tags: release::debug_tags(stock),
            stack_maps: stack_maps
                .map(|&(offset, frame_size, ref map)| StackMap { offset, frame_size, map })
                .collect(),
            polls: Vec::new(),
            maps_of_polls: Vec::new(),
            unwind: release::unwind(stock),
            value_labels: value_labels.map(|(label, ranges)| (*label, ranges.clone())).collect(),
            block_starts: stock.bb_starts.clone(),
            block_edges: stock.bb_edges.clone(),
            listing: stock.vcode.as_deref().map(Cow::Borrowed),
        }
    }

    /// The source ranges as Cranelift stores them, each with the `location` of its tag.
    pub fn stored_ranges<L: Serialize>(&self, location: fn(u32) -> L) -> impl Serialize {
        Vec::from_iter(self.source_ranges.iter().map(|it| (it.start, it.end, location(it.tag))))
    }

    /// Finds [`polls`](Self::polls), and their stack maps.
    pub fn find_polls(&mut self, arch: Arch) {
        if !release::HAS_INTERRUPT_POLLS {
            return;
        }
        let traps = self.traps.iter().map(|trap| trap.offset);
        self.polls.extend(traps.filter(|&it| is_interrupt_poll(arch, &self.bytes, it)));
        self.polls.sort_unstable();
        let is_of_poll =
            |&index: &usize| self.polls.binary_search(&self.stack_maps[index].offset).is_ok();
        self.maps_of_polls = (0..self.stack_maps.len()).filter(is_of_poll).collect();
    }

    /// Visits every code offset that is no end of a range, with the instruction that it belongs to.
    pub fn for_each_offset(&mut self, mut visit: impl FnMut(&mut u32, Side)) {
        // No `..`: a new field must be thought about here.
        let Self {
            relocations,
            constant_references,
            traps,
            call_sites,
            handlers,
            patchable_calls,
            debug_tags,
            stack_maps,
            maps_of_polls,
            polls: _,
            unwind,
            block_starts,
            block_edges,
            source_ranges: _,
            value_labels: _,
            stock: _,
            bytes: _,
            alignment: _,
            listing: _,
        } = self;
        for relocation in relocations {
            visit(&mut relocation.offset, Side::Within);
            if let Target::Own(target) = &mut relocation.target {
                visit(target, Side::Landing);
            }
        }
        constant_references.iter_mut().for_each(|offset| visit(offset, Side::Within));
        traps.iter_mut().for_each(|trap| visit(&mut trap.offset, Side::Start));
        call_sites.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        patchable_calls.iter_mut().for_each(|call| visit(&mut call.return_address, Side::End));
        for handler in handlers {
            if let Handler::Tag(_, offset) | Handler::Default(offset) = handler {
                visit(offset, Side::Landing);
            }
        }
        debug_tags.iter_mut().for_each(|(offset, side)| visit(offset, *side));
        for (index, StackMap { offset, .. }) in stack_maps.iter_mut().enumerate() {
            let is_of_poll = maps_of_polls.binary_search(&index).is_ok();
            visit(offset, if is_of_poll { Side::Start } else { Side::End });
        }
        unwind.iter_mut().for_each(|(offset, _)| visit(offset, Side::End));
        let edges = block_edges.iter_mut().flat_map(|(from, to)| [from, to]);
        block_starts.iter_mut().chain(edges).for_each(|offset| visit(offset, Side::Within));
    }

    /// Puts the tables back in the order of their offsets, which hosts rely on.
    pub fn sort(&mut self) {
        self.traps.sort_by_key(|trap| trap.offset);
        self.call_sites.sort_by_key(|call| call.return_address);
        self.patchable_calls.sort_by_key(|call| call.return_address);
        self.stack_maps.sort_by_key(|map| map.offset);
        self.block_starts.sort();
        self.block_starts.dedup();
    }
}

impl Handler {
    fn read(handler: &ExceptionHandler) -> Self {
        match *handler {
            ExceptionHandler::Tag(tag, label) => Self::Tag(tag, release::offset_of_label(label)),
            ExceptionHandler::Default(label) => Self::Default(release::offset_of_label(label)),
            ExceptionHandler::Context(location) => Self::Context(location),
        }
    }
}
