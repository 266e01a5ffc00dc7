//! Gives Cranelift a function that we have changed, as an entry of its incremental cache.
//!
//! Its handlers, its stack maps and a context's code can be set in no other way. An entry has no names for its
//! fields, so each release lists them in its own order, and that order is tried before it is used.

use super::cranelift_codegen::binemit::Reloc;
use super::cranelift_codegen::control::ControlPlane;
use super::cranelift_codegen::incremental_cache::{self, CacheKvStore};
use super::cranelift_codegen::ir::{Function, SourceLoc, ValueLabel};
use super::cranelift_codegen::isa::TargetIsa;
use super::cranelift_codegen::isa::unwind::UnwindInst;
use super::cranelift_codegen::{CompiledCode, Context, LabelValueLoc, VERSION, ValueLocRange};
use super::machine_code::{CallSite, Handler, MachineCode, Relocation, StackMap, Target, Trap};
use super::release;
use crate::Error;
use codealign_core::front_end::Tagged;
use std::borrow::Cow;
use std::sync::LazyLock;

/// One serialised function. It is reused from function to function.
#[derive(Debug)]
pub(super) struct CacheEntry {
    bytes: Vec<u8>,
    /// An empty function whose source locations start at zero. Reading the entry for it leaves the entry's
    /// locations as they are, and costs no hash of the real function.
    carrier: Function,
}

impl CacheEntry {
    pub fn new() -> Self {
        let mut carrier = Function::new();
        carrier.params.ensure_base_srcloc(SourceLoc::new(0));
        Self { bytes: Vec::new(), carrier }
    }

    pub fn write(&mut self, mut code: MachineCode) -> Result<(), Error> {
        code.relocations.sort_by_key(|relocation| relocation.offset);
        self.bytes.clear();
        let entry = (VERSION, release::fields(&code));
        Ok(postcard::serialize_with_flavor(&entry, Sink(&mut self.bytes))?)
    }

    pub fn read(&self) -> Result<CompiledCode, Error> {
        incremental_cache::try_finish_recompile(&self.carrier, &self.bytes)
            .map_err(|error| Error::Serialisation(error.to_string()))
    }

    /// Makes it the compiled code of `context`. `isa` must not check its cache against a fresh compilation.
    pub fn install(&mut self, context: &mut Context, isa: &dyn TargetIsa) -> Result<(), Error> {
        std::mem::swap(&mut context.func, &mut self.carrier);
        let mut cache = OneEntry(&self.bytes);
        let read = context.compile_with_cache(isa, &mut cache, &mut ControlPlane::default());
        let was_read = matches!(read, Ok((_, true)));
        std::mem::swap(&mut context.func, &mut self.carrier);
        if was_read { Ok(()) } else { Err(Error::Serialisation("it refused the code".into())) }
    }
}

struct OneEntry<'a>(&'a [u8]);

impl CacheKvStore for OneEntry<'_> {
    fn get(&self, _: &[u8]) -> Option<Cow<'_, [u8]>> {
        Some(Cow::Borrowed(self.0))
    }

    fn insert(&mut self, _: &[u8], _: Vec<u8>) {}
}

/// Fails if this patch release of Cranelift lays its entries out in another way.
pub(super) fn verify_layout() -> Result<(), Error> {
    static IS_AS_EXPECTED: LazyLock<bool> = LazyLock::new(|| survives_round_trip() == Some(true));
    if *IS_AS_EXPECTED {
        return Ok(());
    }
    Err(Error::Serialisation(format!(
        "cranelift-codegen {VERSION} stores it in a layout that this codealign does not know"
    )))
}

/// Has Cranelift read a function in which each offset is a different number, and say what it read.
fn survives_round_trip() -> Option<bool> {
    // In any layout, zeros are a function with nothing in it.
    let zeros = postcard::to_stdvec(&(VERSION, [0u8; 32])).ok()?;
    let mut entry = CacheEntry { bytes: zeros, ..CacheEntry::new() };
    let empty = entry.read().ok()?;
    let stack_map = postcard::from_bytes(&[0, 0]).ok()?;
    let range = ValueLocRange { loc: LabelValueLoc::CFAOffset(0), start: 17, end: 18 };
    let relocation = Relocation { offset: 1, kind: Reloc::Abs8, target: Target::Own(2), addend: 0 };
    let sample = MachineCode {
        bytes: Cow::Borrowed(&[0xc3; 32]),
        alignment: 64,
        relocations: vec![relocation],
        traps: vec![Trap { offset: 3, code: 4 }],
        source_ranges: vec![Tagged { start: 10, end: 11, tag: 12 }],
        call_sites: vec![CallSite { return_address: 5, frame_offset: None, handlers: 0..1 }],
        handlers: vec![Handler::Default(9)],
        stack_maps: vec![StackMap { offset: 14, frame_size: 15, map: &stack_map }],
        unwind: vec![(16, UnwindInst::StackAlloc { size: 0 })],
        value_labels: vec![(ValueLabel::from_u32(0), vec![range])],
        block_starts: vec![19],
        block_edges: vec![(20, 21)],
        listing: Some("listing".into()),
        ..MachineCode::read(&empty)
    };
    entry.write(sample.clone()).ok()?;
    let read = entry.read().ok()?;
    Some(MachineCode { stock: &empty, ..MachineCode::read(&read) } == sample)
}

/// Postcard's own sinks copy a slice of unknown length for each varint. Most are short.
struct Sink<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Sink<'_> {
    type Output = ();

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

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}
