//! What each target's compilers, assemblers and linkers do that looks like padding, or hides it.

use codealign_core::Arch;
use codealign_core::arch::{Flow, alpha, word_at};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;

pub(crate) struct Conventions {
    /// Whether unoptimised code has single NOPs of its own before labels.
    pub has_lone_nops: bool,
    /// Whether a NOP ahead of the instruction that these bytes start with mends an erratum.
    pub needs_nop_before: fn(&[u8]) -> bool,
    /// Whether a pad may keep a branch off a 32-byte boundary, and so align no label.
    pub pads_branches: bool,
    /// Whether a relocation names each case of a switch, so that none needs to be guessed.
    pub names_cases: bool,
    /// Whether a function's size is always stated.
    pub states_sizes: bool,
    /// The bytes after a last call that belong to the function on Windows, for its unwinder's sake.
    pub windows_call_tail: u32,
    /// Whether these bytes start with a breakpoint that ends a function, and is no fill.
    pub is_final_trap: fn(&[u8]) -> bool,
    /// Where the assembler's fill starts in a run of NOPs. It takes the function's bytes and address,
    /// and the flow of the instruction before the run.
    pub fill_start: fn(&[u8], u64, &Range<u32>, Flow) -> u32,
    /// Whether the instruction that these bytes start with takes down a frame.
    pub ends_frame: fn(&[u8]) -> bool,
    /// Whether the indirect jump that they start with goes through a pointer that no index chose.
    pub jumps_through_pointer: fn(&[u8]) -> bool,
    /// The bytes that the pc-relative load which they start with reads.
    pub load_width: fn(&[u8]) -> u32,
}

pub(crate) fn conventions(arch: Arch) -> &'static Conventions {
    match arch {
        Arch::X86_64 => &X86_64,
        Arch::Aarch64 => &AARCH64,
        Arch::Alpha => &ALPHA,
    }
}

pub(crate) fn x86_instruction(bytes: &[u8]) -> Instruction {
    iced_x86::Decoder::new(64, bytes, 0).decode()
}

fn first_word(bytes: &[u8]) -> u32 {
    word_at(bytes, 0).unwrap_or_default()
}

const PLAIN: Conventions = Conventions {
    has_lone_nops: true,
    needs_nop_before: |_| false,
    pads_branches: false,
    names_cases: false,
    states_sizes: false,
    windows_call_tail: 0,
    is_final_trap: |_| false,
    fill_start: |_, _, run, _| run.start,
    ends_frame: |_| false,
    jumps_through_pointer: |_| false,
    load_width: |_| 8,
};

const X86_64: Conventions = Conventions {
    pads_branches: true,
    windows_call_tail: 1,
    ends_frame: |bytes| {
        let instruction = x86_instruction(bytes);
        matches!(instruction.mnemonic(), Mnemonic::Pop | Mnemonic::Leave)
            || instruction.op0_register() == Register::RSP
    },
    jumps_through_pointer: |bytes| {
        let jump = x86_instruction(bytes);
        jump.op0_kind() == OpKind::Memory && jump.memory_index() == Register::None
    },
    load_width: |bytes| x86_instruction(bytes).memory_size().size() as u32,
    ..PLAIN
};

const AARCH64: Conventions = Conventions {
    // The Cortex-A53's erratum 835769 takes one ahead of a 64-bit multiply-accumulate.
    needs_nop_before: |bytes| first_word(bytes) >> 24 == 0x9b,
    is_final_trap: |bytes| first_word(bytes) & 0xffe0_001f == 0xd420_0000,
    // `ldp` or `ldr` that moves `sp` on, or `add sp, sp, n`.
    ends_frame: |bytes| {
        let word = first_word(bytes);
        word & 0xffc0_03e0 == 0xa8c0_03e0
            || word & 0xffe0_0fe0 == 0xf840_07e0
            || word & 0xff80_03ff == 0x9100_03ff
    },
    // The top two bits of a literal load give its size, but for `ldrsw`.
    load_width: |bytes| if bytes[3] == 0x98 { 4 } else { 4 << (bytes[3] >> 6) },
    ..PLAIN
};

const ALPHA: Conventions = Conventions {
    has_lone_nops: false,
    names_cases: true,
    states_sizes: true,
    fill_start: alpha_fill_start,
    ..PLAIN
};

/// gas fills with two NOPs in turn. The linker's own are all `unop`s: two in place of the gp load after a call.
fn alpha_fill_start(bytes: &[u8], address: u64, run: &Range<u32>, previous: Flow) -> u32 {
    let is_unop = |at| word_at(bytes, at) == Some(alpha::UNOP);
    let is_relaxed = previous == Flow::Call && is_unop(run.start) && is_unop(run.start + 4);
    let floor = if is_relaxed { run.start + 8 } else { run.start };
    let mut start = run.end;
    while start > floor && is_unop(start - 4) == (address + u64::from(start)).is_multiple_of(8) {
        start -= 4;
    }
    start
}

/// How many of the words that `bytes` start with are entries of one of MSVC's jump tables. Those count
/// from the image's base, and must lie in `cases`, which counts the same way.
pub(crate) fn msvc_table_entries(bytes: &[u8], cases: Range<u32>) -> usize {
    bytes
        .as_chunks()
        .0
        .iter()
        .take_while(|&&word| cases.contains(&u32::from_le_bytes(word)))
        .count()
}
