//! The checker accepts a right edit of some moves, and refuses its wrong twin. Both are written by hand and
//! assembled by gas, so the pass has no part in them.

use crate::support::{Folder, Suite, text_of, tool};
use codealign::{Arch, OptLevel, Policy};
use codealign_core::front_end::{
    Convention, Conventions, EditMap, Elision, Fate, Frame, Image, Moves, Segment,
};
use codealign_core::{Aligned, CheckError, Checker, Code, OutputOffset, SourceOffset, Start};
use object::{Object, ObjectSymbol};
use std::fmt::Write;

/// A line of a body is an instruction that stays, or `source | right | wrong`. An image may be empty, or `=` for
/// the same; and `moves > image` has moves from elsewhere ahead of it. `name:` before a line is a label.
///
/// The frame has 32 bytes, and the slot at `[rsp+8]` is claimed to be private.
struct Case {
    name: &'static str,
    body: &'static str,
    /// Changes the facts that the wrong version is judged by.
    spoil: fn(&mut Frame),
    refusal: fn(u32) -> CheckError,
}

const fn wrong_value(name: &'static str, body: &'static str) -> Case {
    Case { name, body, spoil: |_| (), refusal: CheckError::OtherValue }
}

/// A spill and its reload both go. That is wrong only because somebody else sees the slot.
const fn shared_slot(name: &'static str, spoil: fn(&mut Frame)) -> Case {
    let body = "mov [rsp+8], rbx | |
                call rax
                mov rax, [rsp+8] | mov rax, rbx | mov rax, rbx";
    Case { name, body, spoil, refusal: CheckError::SharedSlot }
}

const CASES: &[Case] = &[
    wrong_value(
        "stale_across_a_call",
        "mov [rsp+8], rdi
         mov [rsp+8], rbx | = | mov [rsp+8], rdi
         call rax
         mov rax, [rsp+8] | mov rax, rbx | mov rax, rdi",
    ),
    wrong_value(
        "stale_register_across_a_call",
        "mov r11, rbx
         call rax
         mov rax, rbx | = | mov rax, r11",
    ),
    wrong_value(
        "stale_across_a_join",
        "mov [rsp+8], rdi
         mov rcx, rdi
         test rsi, rsi
         jz join
         add rdi, 1
         join: mov rax, [rsp+8] | mov rax, rcx | mov rax, rdi",
    ),
    wrong_value(
        "stale_round_a_loop",
        "mov [rsp+8], rdi
         mov rcx, rdi
         again: mov rax, [rsp+8] | mov rax, rcx | mov rax, rdi
         add rdi, rax
         sub rsi, 1
         jnz again",
    ),
    wrong_value(
        "stale_on_the_third_turn",
        "mov [rsp+8], rdi
         mov r8, rdi
         mov r9, rdi
         mov rcx, rdi
         again: mov rax, [rsp+8] | mov rax, rcx | mov rax, r9
         mov r9, r8
         mov r8, rdi
         add rdi, rax
         jnz again",
    ),
    wrong_value(
        "lost_zero_extension",
        "add edi, 1
         mov edi, edi | | =
         mov esi, esi | = |
         add rdi, [rdx+rsi]",
    ),
    wrong_value(
        "lost_zero_extension_after_a_byte",
        "mov sil, [rdx]
         mov r11d, esi
         mov rax, [rdi+r11] | = | mov rax, [rdi+rsi]",
    ),
    wrong_value(
        "lost_zero_extension_on_one_path",
        "test rdx, rdx
         jz join
         add esi, 1
         join: mov esi, esi | = |
         mov rax, [rdi+rsi]",
    ),
    wrong_value(
        "dropped_argument",
        "mov r11, rbx | |
         mov r9, rbx | = |
         call rax",
    ),
    wrong_value(
        "dropped_result",
        "mov r11, rdi | |
         mov r10, rdi | = |",
    ),
    wrong_value(
        "dropped_store_that_a_handler_needs",
        "mov [rsp+8], rdi | = |
         thrower: call rax
         jmp done
         handler: mov rax, [rsp+8]
         done: add rax, 1",
    ),
    wrong_value(
        "stale_in_a_handler",
        "mov [rsp+8], rbx
         thrower: call rax
         jmp done
         handler: mov rax, [rsp+8] | = | mov rax, rbx
         done: add rax, 1",
    ),
    shared_slot("dropped_store_that_a_stack_map_or_an_unwinder_needs", |frame| {
        frame.observed = vec![8]
    }),
    shared_slot("dropped_store_whose_high_half_a_stack_map_needs", |frame| {
        frame.observed = vec![12]
    }),
    shared_slot("dropped_store_in_an_explicit_slot", |frame| frame.first_private = 16),
    Case {
        name: "dropped_store_that_a_taken_address_reaches",
        body: "mov [rsp+8], rbx | |
               lea rdi, [rsp]
               call rax
               mov rax, [rsp+8] | mov rax, rbx | mov rax, rbx",
        spoil: |frame| frame.first_private = 0,
        refusal: CheckError::SharedSlot,
    },
    Case {
        name: "dropped_store_that_an_address_above_the_frame_reaches",
        body: "mov [rsp+8], rbx | |
               lea rdi, [rsp+800]
               call rax
               mov rax, [rsp+8] | mov rax, rbx | mov rax, rbx",
        spoil: |frame| frame.first_private = 0,
        refusal: CheckError::SharedSlot,
    },
    Case {
        name: "jump_of_16_bits",
        body: "mov r11, rdi | .byte 0xe9, 0, 0, 0, 0 | .byte 0x66, 0xe9, 0, 0, 0, 0",
        spoil: |_| (),
        refusal: CheckError::Changed,
    },
    wrong_value(
        "sunk_past_its_use",
        "mov r11, rdi | |
         test rsi, rsi
         jz done
         add rax, r11 | mov r11, rdi > = | =
         add rcx, r11 | = | mov r11, rdi > =
         done: add rax, 1",
    ),
    wrong_value(
        "sunk_past_a_change_of_its_source",
        "mov r11, rdi | |
         add rdi, 1 | mov r11, rdi > = | =
         add rax, r11 | = | mov r11, rdi > =",
    ),
    wrong_value(
        "clobbered_flag",
        "mov eax, 0 | |
         cmp rdi, rsi
         sete al | mov eax, 0 > = | xor eax, eax > =",
    ),
    wrong_value(
        "clobbered_flag_that_a_shift_may_keep",
        "cmp rdi, rsi
         mov eax, 0 | = | xor eax, eax
         shl rdx, cl
         sete al",
    ),
    wrong_value(
        "other_implied_operand",
        "mov r11, rsi | |
         mov rax, rdi | = |
         mul r11 | mul rsi | mul rsi",
    ),
    // An unwinder would find the wrong value in `r12` while the callee runs.
    wrong_value(
        "unsaved_register_borrowed",
        "mov [rsp+8], r11 | = | mov [rsp+8], r12; mov r12, r11
         call rax
         mov rax, [rsp+8] | = | mov rax, r12; mov r12, [rsp+8]",
    ),
    Case {
        name: "other_operation",
        body: "mov r11, rsi | |
               add eax, r11d | add eax, esi | add rax, rsi",
        spoil: |_| (),
        refusal: CheckError::Changed,
    },
];

pub fn add(suite: &mut Suite) {
    for case in CASES {
        suite.test(format!("wrong_moves::{}", case.name), &[&tool(Arch::X86_64, "as")], || {
            assert_eq!(judge(case, Column::Right), Ok(()));
            let refusal = judge(case, Column::Wrong).unwrap_err();
            let kind = std::mem::discriminant(&refusal);
            assert!(kind == std::mem::discriminant(&(case.refusal)(0)), "{refusal}");
        });
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Source,
    Right,
    Wrong,
}

/// One version, and where each line's image is in it. An image's `source` is its line.
struct Version {
    code: Code,
    images: Vec<Image>,
}

fn assemble(body: &str, column: Column) -> Version {
    const PROLOGUE: [&str; 3] = ["push rbp", "mov rbp, rsp", "sub rsp, 32"];
    // The checker follows a slot only if the source loads from it.
    const SLOT_USE: [&str; 2] = ["mov [rsp+8], r10", "mov r10, [rsp+8]"];
    const EPILOGUE: [&str; 3] = ["mov rsp, rbp", "pop rbp", "ret"];
    let lines: Vec<_> =
        PROLOGUE.into_iter().chain(SLOT_USE).chain(body.lines()).chain(EPILOGUE).collect();
    let mut text = String::from(".intel_syntax noprefix\n");
    for (index, line) in lines.iter().enumerate() {
        let (label, line) = line.split_once(':').unwrap_or(("", line));
        let columns: Vec<_> = line.split('|').collect();
        let written = columns.get(column as usize).unwrap_or(&columns[0]).replace('=', columns[0]);
        let (ahead, image) = written.split_once('>').unwrap_or(("", &written));
        if !label.is_empty() {
            writeln!(text, "{label}:").unwrap();
        }
        writeln!(text, "landing{index}: {ahead}\nstart{index}: {image}\nend{index}:").unwrap();
    }
    let folder = Folder::new();
    folder.write("f.s", text);
    folder.run(&format!("{} f.s -o f.o", tool(Arch::X86_64, "as")));
    let object = folder.read("f.o");
    let file = object::File::parse(&*object).unwrap();
    let offset = |name: &str| Some(file.symbol_by_name(name)?.address() as u32);
    let images: Vec<_> = (0..lines.len() as u32)
        .map(|line| {
            let [landing, start, end] =
                ["landing", "start", "end"].map(|it| offset(&format!("{it}{line}")).unwrap());
            Image { source: line, landing, start, end }
        })
        .collect();
    let thrower = images.iter().find(|it| it.start < it.end && Some(it.start) == offset("thrower"));
    let code = Code {
        arch: Arch::X86_64,
        bytes: text_of(&object),
        probes_from: Some(images[PROLOGUE.len()].landing),
        edges: Vec::from_iter(thrower.map(|call| (call.end, offset("handler").unwrap()))),
        ..Code::default()
    };
    Version { code, images }
}

fn judge(case: &Case, column: Column) -> Result<(), CheckError> {
    let mut source = assemble(case.body, Column::Source);
    let mut frame = Frame {
        conventions: Conventions::x86_64(Convention::Tail, &[Convention::Tail], false),
        first_private: 8,
        observed: Vec::new(),
        only_compares_stack_pointer: false,
        traps: Vec::new(),
    };
    if column == Column::Wrong {
        (case.spoil)(&mut frame);
    }
    source.code.moves = Moves::Elidable(frame);

    let Version { code, mut images } = assemble(case.body, column);
    for (image, line) in images.iter_mut().zip(&source.images) {
        image.source = line.start;
    }
    let size = code.size();
    images.push(Image { source: source.code.size(), landing: size, start: size, end: size });
    let whole = Segment {
        source: SourceOffset(0)..SourceOffset(size),
        output: OutputOffset(0)..OutputOffset(size),
        fate: Fate::Copied,
    };
    let mut aligned =
        Aligned { bytes: code.bytes.clone(), segments: vec![whole], ..Aligned::default() };
    let elision = Elision { code, map: EditMap::new(images), slots: vec![8], frame_size: 32 };
    aligned.offsets.replace_elision(Some(elision.into()));
    let policy: Policy = "-felide-moves".parse().unwrap();
    let rules = policy.resolve(Arch::X86_64, OptLevel::Speed).unwrap();
    Checker::default().check(&source.code, &rules, &aligned, Start::Hidden)
}
