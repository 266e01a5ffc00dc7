//! The same graphs get the same pads from us as from gas, GCC and LLVM.

use crate::random::seeded;
use crate::support::{Folder, Suite, text_of, tool};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use codealign::{OptLevel, Policy};
use codealign_core::arch::{Decoder, Flow, Inst, Role};
use codealign_core::{Aligned, Aligner, Boundary, Builder, Cfg, Code, Request, Start};
use object::{Object, ObjectSection};
use rand::Rng;
use std::fmt::Write;

pub fn add(suite: &mut Suite) {
    suite.on(&[X86_64, Aarch64, Alpha], "peers::gas", &["as"], gas);
    suite.on(&[X86_64, Aarch64], "peers::gcc", &["gcc"], gcc);
    crate::tests!(suite, ["clang-19", "llc-19"], llc);
    crate::tests!(suite, ["clang-19", "as"], the_jcc_rule, each_kind_of_branch);
}

pub fn instructions(arch: Arch, text: &[u8]) -> impl Iterator<Item = (u32, Inst)> {
    let mut decoder = Decoder::new(arch, text);
    let mut at = 0;
    std::iter::from_fn(move || {
        let inst = decoder.decode(at)?;
        at += inst.len;
        Some((at - inst.len, inst))
    })
}

/// Where the instructions that do something lie. Peers differ in their choice of NOPs.
pub fn real_offsets(arch: Arch, text: &[u8]) -> Vec<u32> {
    instructions(arch, text).filter(|(_, inst)| inst.role != Role::Nop).map(|(at, _)| at).collect()
}

pub fn align(code: &Cfg, flags: &str) -> Aligned {
    let rules =
        flags.parse::<Policy>().unwrap().resolve(code.source.arch, OptLevel::Speed).unwrap();
    Aligner::default().align(code, &rules, Start::At(0)).unwrap().clone()
}

/// Random directives and branches, byte for byte. Where a branch could settle at either
/// size, gas and we may settle differently, so with short branches a few graphs may differ.
fn gas(arch: Arch) {
    let (plain, branch, plain_text, branch_text): (&[u8], &[u8], _, _) = match arch {
        X86_64 => (&[0xf8], &[0x0f, 0x85, 0, 0, 0, 0], "clc", "jne"),
        Alpha => (&[1, 0x34, 0x20, 0x40], &[0, 0, 0x20, 0xf4], "addq $1, 1, $1", "bne $1,"),
        Aarch64 => (&[0, 4, 0, 0x91], &[1, 0, 0, 0x54], "add x0, x0, 1", "b.ne"),
    };
    let folder = Folder::new();
    let mut identical = 0;
    let mut our_bytes = 0;
    let mut their_bytes = 0;
    for seed in 0..40 {
        let mut rng = seeded(seed);
        let mut function = Builder::new(arch);
        let mut source = String::new();
        let labels: Vec<_> = (0..12).map(|_| function.label()).collect();
        for (index, &label) in labels.iter().enumerate() {
            let log2 = rng.random_range(0..=5);
            let skip = rng.random_range(1..32);
            let count = rng.random_range(1..30);
            let target = rng.random_range(0..labels.len());
            function.align(Request::new(Boundary::from_log2(log2).unwrap()).max_skip(skip));
            function.bind(label);
            function.code(&plain.repeat(count));
            function.refer(branch, labels[target]);
            writeln!(source, ".p2align {log2},,{skip}\n.L{index}:\n.rept {count}\n{plain_text}\n.endr\n{branch_text} .L{target}").unwrap();
        }
        let assemble = |source: &str| {
            folder.write("graph.s", source);
            folder.run(&format!("{} graph.s -o graph.o", tool(arch, "as")));
            // On Alpha, gas also pads the end of the section.
            let mut text = text_of(&folder.read("graph.o"));
            if arch == Alpha
                && let Some(&last) = real_offsets(arch, &text).last()
            {
                text.truncate(last as usize + 4);
            }
            text
        };
        let code = function.finish().unwrap();
        assert!(
            align(&code, "--preset=none").bytes == assemble(&source.replace("jne", "{disp32} jne")),
            "seed {seed}"
        );
        let ours = align(&code, "--preset=size").bytes;
        let theirs = assemble(&source);
        identical += usize::from(ours == theirs);
        our_bytes += ours.len();
        their_bytes += theirs.len();
    }
    assert!(
        identical >= 32 && our_bytes * 200 <= their_bytes * 201,
        "{identical} identical; {our_bytes} bytes against {their_bytes}"
    );
}

/// Each kind of instruction before each kind of branch, at each offset near a boundary.
fn the_jcc_rule() {
    const FIRST: &str = "cmp %eax, %ebx; cmp (%rdi), %eax; cmp %eax, 8(%rdi); cmpl $1, (%rdi); cmp $1000, %rbx; \
        test %eax, %eax; testb $1, (%rdi); test %eax, (%rdi); and %eax, %ebx; and $1, %eax; add $1, %rbx; sub (%rdi), %eax; \
        addl $1, (%rdi); inc %eax; dec %rbx; decl (%rdi); xor %eax, %ebx; mov %eax, %ebx; cmp 4096(%rip), %eax";
    let mut source = String::new();
    for (first, branch) in FIRST.split("; ").flat_map(|first| {
        ["jne", "jb", "jl", "js", "jo", "jp", "jmp"].map(|branch| (first, branch))
    }) {
        for before in 22..32 {
            writeln!(
                source,
                ".p2align 5\n.rept {before}\nclc\n.endr\n{first}\n{branch} 1f\n1: ret"
            )
            .unwrap();
        }
    }
    guard_like_assemblers(&source, "-mbranches-within-32B-boundaries");
}

fn each_kind_of_branch() {
    const LAST: &str = "cmp %eax, %ebx\njne 1f; clc\njne 1f; jmp 1f; call 1f\nclc; call *%rax; call *8(%r12); ret $8";
    let mut source = String::new();
    for (last, before) in
        LAST.split("; ").flat_map(|last| (24..33).map(move |before| (last, before)))
    {
        writeln!(source, ".p2align 5\n.rept {before}\nclc\n.endr\n{last}\n1: ret").unwrap();
    }
    for kinds in
        ["fused+ret", "jcc", "jmp", "call", "ret", "indirect", "fused+jcc+jmp+call+ret+indirect"]
    {
        guard_like_assemblers(
            &source,
            &format!("-mbranches-within-32B-boundaries -malign-branch={kinds}"),
        );
    }
}

fn guard_like_assemblers(source: &str, flags: &str) {
    let folder = Folder::new();
    folder.write("pairs.s", source);
    let assemble = |command: &str| {
        folder.run(&format!("{command} pairs.s -o pairs.o"));
        text_of(&folder.read("pairs.o"))
    };
    let branches = |text: &[u8]| -> Vec<_> {
        instructions(X86_64, text)
            .filter(|(_, inst)| inst.flow != Flow::Next)
            .map(|(at, _)| at % 32)
            .collect()
    };
    // Each case is a function of its own, as each began on a boundary.
    let plain = assemble("as");
    let mut ours = Vec::new();
    let mut start = 0;
    for (end, _) in
        instructions(X86_64, &plain).filter(|(_, inst)| inst.flow == Flow::Return && inst.len == 1)
    {
        let mut code =
            Code { bytes: plain[start as usize..=end as usize].to_vec(), ..Code::default() };
        code.irregularities.names_outside = true;
        ours.extend(branches(&align(&Cfg::of(code).unwrap(), flags).bytes));
        start = (end + 1).next_multiple_of(32);
    }
    assert!(ours != branches(&plain), "{flags}");
    // Clang takes an indirect call for a `call`, where gas and we take it for `indirect`.
    if !flags.ends_with("=call") && !flags.ends_with("=indirect") {
        assert_eq!(
            ours,
            branches(&assemble(&format!("clang-19 -c {}", flags.replace('+', ",")))),
            "{flags}"
        );
    }
    assert_eq!(
        ours,
        branches(&assemble(&format!("as {flags} -malign-branch-prefix-size=0"))),
        "{flags}"
    );
}

/// Aligns the peer's unpadded function by `flags`, and compares it with the peer's own.
fn compare(arch: Arch, unpadded: &[u8], padded: &[u8], flags: &str) -> Aligned {
    let file = object::File::parse(unpadded).unwrap();
    let relocations =
        file.section_by_name(".text").unwrap().relocations().map(|(at, _)| at as u32).collect();
    let code =
        Cfg::of(Code { arch, bytes: text_of(unpadded), relocations, ..Code::default() }).unwrap();
    let ours = align(&code, &format!("--preset=size {flags}"));
    assert_eq!(
        real_offsets(arch, &ours.bytes),
        real_offsets(arch, &text_of(padded)),
        "{arch} {flags}"
    );
    ours
}

fn gcc(arch: Arch) {
    let folder = Folder::new();
    // The parameters turn off GCC's guesses at frequency, which we do not make.
    let base = "-O2 -fno-tree-vectorize -fno-align-functions -fno-align-jumps -fno-align-loops --param=align-threshold=65536 --param=align-loop-iterations=0";
    let compile = |file, flags| {
        folder.run(&format!("{} {base} {flags} -c {file} -o peer.o", tool(arch, "gcc")));
        folder.read("peer.o")
    };
    for (file, flags) in [
        ("add-one.c", "-falign-loops=32"),
        ("add-one.c", "-falign-loops=64:7:16"),
        ("add-one.c", "-falign-jumps=32"),
        ("add-one.c", "-falign-labels=16"),
        ("nest.c", "-falign-labels=32:20"),
    ] {
        assert!(
            !compare(arch, &compile(file, ""), &compile(file, flags), flags).pads.is_empty(),
            "{file} {flags}"
        );
    }
}

fn llc() {
    let folder = Folder::new();
    for (arch, file) in
        [X86_64, Aarch64].into_iter().flat_map(|arch| [(arch, "add-one.c"), (arch, "nest.c")])
    {
        // At -Os, LLVM aligns no loops of its own accord, and duplicates no tails.
        folder.run(&format!(
            "clang-19 --target={arch}-linux-gnu -Os -fno-vectorize -S -emit-llvm {file} -o graph.ll"
        ));
        let compile = |flags| {
            folder.run(&format!("llc-19 {flags} -filetype=obj graph.ll -o peer.o"));
            folder.read("peer.o")
        };
        for flags in [
            "-align-all-nofallthru-blocks=5",
            "-align-all-blocks=4",
            "-align-all-blocks=5 -max-bytes-for-alignment=20",
        ] {
            // LLVM also aligns blocks that only one other falls into, which leave no trace.
            if file == "nest.c" && flags.contains("all-blocks") {
                continue;
            }
            let padded = compare(arch, &compile(""), &compile(flags), flags);
            assert!(!padded.pads.is_empty() || flags != "-align-all-blocks=4", "{file}");
        }
    }
}
