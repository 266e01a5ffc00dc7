//! `.wasmtime.exceptions`: the calls that have handlers, and those handlers, each as three arrays.

use super::{Owners, Placed, words};
use codealign_core::Side;

/// A call that has handlers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GuardedCall {
    pub return_address: u32,
    /// How far below the frame pointer the stack pointer is in its handlers.
    pub frame_offset: u32,
    pub handlers: Vec<Handler>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handler {
    pub tag: u32,
    /// The offset from the stack pointer of the slot in which the unwinder finds the instance, or `u32::MAX`.
    pub context: u32,
    pub offset: u32,
}

pub(super) fn read(mut section: &[u8], owners: &mut Owners) -> Option<()> {
    let call_count = words::take_one(&mut section)?;
    let handler_count = words::take_one(&mut section)?;
    let return_addresses = words::take(&mut section, call_count).filter(|it| it.is_sorted())?;
    let frame_offsets = words::take(&mut section, call_count)?;
    let ends = words::take(&mut section, call_count)?;
    let tags = words::take(&mut section, handler_count)?;
    let contexts = words::take(&mut section, handler_count)?;
    let offsets = words::take(&mut section, handler_count)?;
    let mut next = 0;
    for (call, &in_text) in return_addresses.iter().enumerate() {
        let (_, return_address) = owners.of(in_text, Side::End)?;
        let function = &owners.functions[owners.last].range;
        let end = Some(ends[call] as usize).filter(|end| (next..=offsets.len()).contains(end))?;
        let handler = |index: usize| {
            let offset =
                function.contains(&offsets[index]).then(|| offsets[index] - function.start)?;
            Some(Handler { tag: tags[index], context: contexts[index], offset })
        };
        let handlers = (next..end).map(handler).collect::<Option<_>>()?;
        let call = GuardedCall { return_address, frame_offset: frame_offsets[call], handlers };
        owners.metadata[owners.last].guarded_calls.push(call);
        next = end;
    }
    (section.is_empty() && next == offsets.len()).then_some(())
}

pub(super) fn write(functions: &[Placed]) -> Vec<u8> {
    let calls = || {
        functions
            .iter()
            .flat_map(|(range, it)| it.guarded_calls.iter().map(|call| (range.start, call)))
    };
    let handlers =
        || calls().flat_map(|(start, call)| call.handlers.iter().map(move |it| (start, it)));
    let ends = calls().scan(0, |end, (_, call)| {
        *end += call.handlers.len() as u32;
        Some(*end)
    });
    let mut section = Vec::new();
    words::put(&mut section, [calls().count() as u32, handlers().count() as u32]);
    words::put(&mut section, calls().map(|(start, call)| start + call.return_address));
    words::put(&mut section, calls().map(|(_, call)| call.frame_offset));
    words::put(&mut section, ends);
    words::put(&mut section, handlers().map(|(_, handler)| handler.tag));
    words::put(&mut section, handlers().map(|(_, handler)| handler.context));
    words::put(&mut section, handlers().map(|(start, handler)| start + handler.offset));
    section
}
