//! Jump table dispatches, and the tests of their hot cases.

use crate::arch::clamp::{Holder, Limit, Step};
use crate::arch::{CaseTest, Dispatch, RecognisedTest, Test};
use iced_x86::{ConditionCode, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

/// `lea t, [rip + table]; movsxd u, [t + i * 4]; add t, u; jmp t`.
pub(super) fn read_dispatch(sequence: &[u8]) -> Option<Dispatch> {
    let mut decoder = iced_x86::Decoder::new(64, sequence, DecoderOptions::NONE);
    let [lea, load, add, jump] = [(); 4].map(|()| decoder.decode());
    let table = lea.op0_register();
    let entry = load.op0_register();
    let index = load.memory_index();
    let is_dispatch = [&lea, &load, &add, &jump].map(Instruction::mnemonic)
        == [Mnemonic::Lea, Mnemonic::Movsxd, Mnemonic::Add, Mnemonic::Jmp]
        && lea.is_ip_rel_memory_operand()
        && [lea.memory_displacement64(), jump.next_ip()] == [sequence.len() as u64; 2]
        && (load.memory_base(), load.memory_index_scale(), load.memory_displacement64())
            == (table, 4, 0)
        && load.segment_prefix() == Register::None
        && [add.op0_register(), add.op1_register(), jump.op0_register()] == [table, entry, table]
        && table != entry
        && index.is_gpr64()
        && index != table;
    is_dispatch.then(|| Dispatch { index: index.number() as u8, scratch: table.number() as u8 })
}

/// `cmp i, first` for one entry. For several, `lea t, [i - first]; cmp t, last - first`.
pub(super) fn write_test(out: &mut Vec<u8>, test: CaseTest) -> Option<Test> {
    const EQUAL: Test = Test(4);
    const BELOW_OR_EQUAL: Test = Test(6);
    let CaseTest { first, last, .. } = test;
    let Dispatch { index, scratch } = test.dispatch;
    if first == last {
        write_compare(out, index, first);
        return Some(EQUAL);
    } else if first > 0 {
        let is_short = first <= 128;
        let modrm = if is_short { 0x40 } else { 0x80 } | (scratch & 7) << 3 | index & 7;
        out.extend([0x48 | scratch >> 3 << 2 | index >> 3, 0x8d, modrm]);
        // `r12` as a base needs a SIB byte.
        out.extend((index & 7 == 4).then_some(0x24));
        out.extend(&first.wrapping_neg().to_le_bytes()[..if is_short { 1 } else { 4 }]);
    }
    write_compare(out, if first > 0 { scratch } else { index }, last - first);
    Some(BELOW_OR_EQUAL)
}

fn write_compare(out: &mut Vec<u8>, register: u8, value: u32) {
    let rex = 0x48 | register >> 3;
    let low = register & 7;
    match value {
        0 => out.extend([rex | register >> 3 << 2, 0x85, 0xc0 | low << 3 | low]),
        1..128 => out.extend([rex, 0x83, 0xf8 | low, value as u8]),
        _ => out.extend([rex, 0x81, 0xf8 | low].into_iter().chain(value.to_le_bytes())),
    }
}

/// The checker's reading, by the full decoder.
pub(super) fn recognise_test(bytes: &[u8], dispatch: Dispatch) -> Option<RecognisedTest> {
    let is =
        |register: Register, number: u8| register.is_gpr64() && register.number() == number.into();
    let mut decoder = iced_x86::Decoder::new(64, bytes, DecoderOptions::NONE);
    let mut compare = decoder.decode();
    let mut compared = dispatch.index;
    let mut bias = 0;
    if compare.mnemonic() == Mnemonic::Lea {
        let is_from_index =
            is(compare.memory_base(), dispatch.index) && compare.memory_index() == Register::None;
        bias = u32::try_from(compare.memory_displacement64().wrapping_neg()).ok()?;
        if !is_from_index || !is(compare.op0_register(), dispatch.scratch) {
            return None;
        }
        compare = decoder.decode();
        compared = dispatch.scratch;
    }
    let value = match (compare.mnemonic(), compare.op1_kind()) {
        _ if compare.op0_kind() != OpKind::Register || !is(compare.op0_register(), compared) => {
            return None;
        }
        (Mnemonic::Test, OpKind::Register) if is(compare.op1_register(), compared) => 0,
        (Mnemonic::Cmp, _) => u32::try_from(compare.try_immediate(1).ok()?).ok()?,
        _ => return None,
    };
    let last = bias.checked_add(value)?;
    let branch = decoder.decode();
    let (first, is_taken_on_hit) = match branch.condition_code() {
        _ if !branch.is_jcc_short_or_near() => return None,
        ConditionCode::e => (last, true),
        ConditionCode::ne => (last, false),
        ConditionCode::be => (bias, true),
        ConditionCode::a => (bias, false),
        _ => return None,
    };
    Some((branch.ip() as u32, first..=last, is_taken_on_hit))
}

/// `mov r, n; cmp i, r; cmovb r, i`, and the copies, spills and reloads among them.
pub(super) fn read_step(bytes: &[u8]) -> Option<Step> {
    let inst = iced_x86::Decoder::new(64, bytes, DecoderOptions::NONE).decode();
    let holder = |operand: u32| match inst.op_kind(operand) {
        OpKind::Register => {
            let register = inst.op_register(operand);
            let is_whole = register.is_gpr32() || register.is_gpr64();
            is_whole.then(|| Holder::Register(register.number() as u8))
        }
        OpKind::Memory => {
            let is_slot =
                inst.memory_base() == Register::RSP && inst.memory_index() == Register::None;
            is_slot.then(|| Holder::Slot(inst.memory_displacement32() as i32))
        }
        _ => None,
    };
    let immediate = || u32::try_from(inst.try_immediate(1).ok()?).ok();
    if inst.op0_register() == Register::RSP {
        return None;
    }
    match inst.mnemonic() {
        Mnemonic::Mov => {
            let to = holder(0)?;
            match (holder(1), immediate()) {
                (Some(from), _) => Some(Step::Copy { to, from }),
                (None, Some(value)) => Some(Step::Constant { to, value }),
                (None, None) => Some(Step::Overwrite { to }),
            }
        }
        // It writes the flags too, but Cranelift puts nothing between a comparison and its `cmov`.
        Mnemonic::Xor if holder(0) == holder(1) => {
            Some(Step::Constant { to: holder(0)?, value: 0 })
        }
        Mnemonic::Movzx => Some(Step::Overwrite { to: holder(0)? }),
        Mnemonic::Cmp => {
            holder(1).map(Limit::In).or(immediate().map(Limit::Immediate)).map(Step::Compare)
        }
        Mnemonic::Cmovb => holder(0).map(|to| Step::ClampToLast { to, last: to }),
        Mnemonic::Movdqa | Mnemonic::Movdqu | Mnemonic::Vmovdqa | Mnemonic::Vmovdqu => {
            match inst.op0_kind() {
                OpKind::Register => Some(Step::Idle),
                _ => Some(Step::Overwrite { to: holder(0)? }),
            }
        }
        _ => None,
    }
}
