//! Recognises the code that sets a frame up, and the code that takes it down.

use crate::arch::{Arch, word_at};
use crate::code::Code;
use crate::offset_set::OffsetSet;
use iced_x86::{DecoderOptions, Instruction, Mnemonic, OpKind, Register};

/// More than any prologue has between two instructions that we recognise.
const LONGEST_STRETCH: usize = 8;

/// The end of the last instruction that sets up the frame, checks the stack's limit or probes the stack.
/// The saving of registers may follow.
pub(super) fn end(code: &Code) -> u32 {
    match code.arch {
        Arch::X86_64 => end_on_x86_64(&code.bytes),
        Arch::Aarch64 => end_on_aarch64(code),
        Arch::Alpha => 0,
    }
}

fn end_on_x86_64(bytes: &[u8]) -> u32 {
    const PUSH_RBP_AND_SET_IT: &[u8] = &[0x55, 0x48, 0x89, 0xe5];
    const RESTORE_RSP: &[u8] = &[0x48, 0x89, 0xec];
    if !bytes.starts_with(PUSH_RBP_AND_SET_IT) {
        return 0;
    }
    let mut end = PUSH_RBP_AND_SET_IT.len() as u32;
    let mut decoder =
        iced_x86::Decoder::with_ip(64, &bytes[end as usize..], end.into(), DecoderOptions::NONE);
    let mut compared_stack_pointer = false;
    let mut stretch = 0;
    while stretch < LONGEST_STRETCH {
        let inst = decoder.decode();
        // A small function comes straight to its epilogue, which also adds to the stack pointer.
        if bytes[(inst.next_ip() as usize).min(bytes.len())..].starts_with(RESTORE_RSP)
            && inst.mnemonic() == Mnemonic::Add
        {
            break;
        }
        let is_ours = match inst.mnemonic() {
            Mnemonic::Mov | Mnemonic::Cmp | Mnemonic::Lea => false,
            Mnemonic::Add | Mnemonic::Sub => inst.op0_register() == Register::RSP,
            _ if inst.is_jcc_short_or_near() && compared_stack_pointer => true,
            _ => break,
        };
        // The body compares only with copies of the stack pointer.
        compared_stack_pointer = inst.mnemonic() == Mnemonic::Cmp
            && [inst.op0_register(), inst.op1_register()].contains(&Register::RSP);
        stretch += 1;
        if is_ours {
            end = inst.next_ip() as u32;
            stretch = 0;
        }
    }
    end
}

fn end_on_aarch64(code: &Code) -> u32 {
    const SET_FRAME_POINTER: u32 = 0x9100_03fd;
    const STACK_POINTER: u32 = 31;
    /// The register that a probe loop counts in. No value of the body is ever put there.
    const X16: u32 = 16;
    let mut end = 0;
    let mut checked = false;
    let mut compared_stack_pointer = false;
    for at in (0..).step_by(4) {
        let Some(word) = word_at(&code.bytes, at) else { break };
        let is = |mask: u32, bits: u32| word & mask == bits;
        let first_source = word >> 5 & 31;
        let is_branch = is(0x1c00_0000, 0x1400_0000) && !is(0xffff_f01f, 0xd503_201f);
        // From Cranelift 0.139 the check may step over a jump to a handler, which lies outside.
        let is_to_handler =
            checked && is(0xfc00_0000, 0x1400_0000) && code.relocations.binary_search(&at).is_ok();
        checked = is(0xff00_0010, 0x5400_0000) && compared_stack_pointer;
        let is_check = checked || is_to_handler;
        if (is_branch && !is_check) || at - end >= 4 * LONGEST_STRETCH as u32 {
            break;
        }
        let is_landing_or_signing = at == end && is(0xffff_f01f, 0xd503_201f);
        let is_push = first_source == STACK_POINTER
            && (is(0x3bc0_0000, 0x2980_0000) || is(0x3b60_0c00, 0x3800_0c00));
        let moves_stack_pointer = is(0xbf80_03ff, 0x9100_03ff) || is(0xbfe0_03ff, 0x8b20_03ff);
        if is_check
            || is_landing_or_signing
            || is_push
            || moves_stack_pointer
            || word == SET_FRAME_POINTER
        {
            end = at + 4;
        }
        let compares_extended = is(0xbfe0_001f, 0xab20_001f);
        let compares_shifted = is(0xbfe0_001f, 0xab00_001f);
        compared_stack_pointer = (compares_extended
            && [STACK_POINTER, X16].contains(&first_source))
            || (compares_shifted && first_source == X16);
    }
    end
}

/// Whether the frame is taken down just before `jump`, which is then a tail call. After that may come the
/// dropping of stack arguments, and on aarch64 the check of the return address.
pub(super) fn follows_epilogue(code: &Code, instructions: &OffsetSet, jump: u32) -> bool {
    let earlier = std::iter::successors(Some(jump), |&at| instructions.previous(at));
    for at in earlier.skip(1).take(LONGEST_STRETCH) {
        let (pops_frame, may_follow) = match code.arch {
            Arch::X86_64 => {
                let bytes = &code.bytes[at as usize..];
                read_x86_64_epilogue(
                    &iced_x86::Decoder::new(64, bytes, DecoderOptions::NONE).decode(),
                )
            }
            _ => read_aarch64_epilogue(word_at(&code.bytes, at).unwrap_or_default()),
        };
        if pops_frame || !may_follow {
            return pops_frame;
        }
    }
    false
}

/// Whether `inst` restores the frame pointer, and whether it may stand between that and a tail call.
fn read_x86_64_epilogue(inst: &Instruction) -> (bool, bool) {
    let pops_frame = inst.mnemonic() == Mnemonic::Pop && inst.op0_register() == Register::RBP;
    let drops_arguments = inst.mnemonic() == Mnemonic::Add && inst.op0_register() == Register::RSP;
    let moves_return_address = inst.mnemonic() == Mnemonic::Mov
        && (inst.op0_kind() == OpKind::Memory || inst.op1_kind() == OpKind::Memory)
        && inst.memory_base() == Register::RSP;
    (pops_frame, drops_arguments || moves_return_address)
}

fn read_aarch64_epilogue(word: u32) -> (bool, bool) {
    const POP_FRAME: u32 = 0xa8c1_7bfd;
    let is_hint = word & 0xffff_f01f == 0xd503_201f;
    // A large size is first loaded into `x16`.
    let writes_stack_pointer_or_x16 = [31, 16].contains(&(word & 31));
    (word == POP_FRAME, is_hint || writes_stack_pointer_or_x16)
}
