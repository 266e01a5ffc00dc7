//! States the calling conventions and the frame of a Wasm function, which the elision of moves must know.

use crate::Cwasm;
use codealign_core::front_end::{Convention, Conventions, Frame, Moves};

/// In every release that we read, the Wasm's own functions have Cranelift's `tail` convention and call no other.
/// Trampolines have several, and hand out pointers into their frames.
pub(crate) fn describe(file: &Cwasm, function: usize) -> Moves {
    if file.functions()[function].definition.is_none() {
        return Moves::Unknown;
    }
    let metadata = &file.metadata[function];
    let mut maps: Vec<_> = metadata.stack_maps.iter().map(|&(_, map)| map).collect();
    maps.sort_unstable();
    maps.dedup();
    let references = maps.into_iter().flat_map(|map| file.tables.references_in(map));
    let handlers = metadata.guarded_calls.iter().flat_map(|call| &call.handlers);
    let contexts = handlers.map(|handler| handler.context).filter(|&offset| offset != u32::MAX);
    let mut observed: Vec<_> = references.chain(contexts).collect();
    observed.sort_unstable();
    observed.dedup();
    Moves::Elidable(Frame {
        conventions: Conventions::x86_64(Convention::Tail, &[Convention::Tail], false),
        first_private: 0,
        observed,
        // With no signal handlers, Wasmtime checks the stack's limit in the body.
        only_compares_stack_pointer: true,
        traps: metadata.traps.iter().map(|&(offset, _)| offset).collect(),
    })
}
