//! `chain` catches the ways in which real toolchains lose an alignment.

use crate::support::{Folder, Suite};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        ["gcc"],
        a_good_build_raises_no_alarm,
        gcc_skips_cold_and_small_functions,
        subalign_is_the_linkers_fault,
        a_weak_section_is_the_objects_fault,
        a_loader_that_ignores_p_align_is_caught,
        code_is_judged_by_the_bytes_that_it_has,
        what_was_not_examined_does_not_pass
    );
    crate::tests!(suite, ["clang-19", "ld.lld-19"], lto_loses_loop_alignment);
    crate::tests!(suite, ["m68k-linux-gnu-as"], useless_alignment_shows_on_any_machine);
}

const PROGRAM: &str = r#"
#include <stdio.h>
_Alignas(256) long table[4] = {1};
__attribute__((noinline)) long one(void) { return table[0]; }
__attribute__((noinline)) COLD long two(long count) {
    long sum = 0;
    do { sum += one() ^ count; __asm__ volatile("" ::: "memory"); } while (--count);
    return sum;
}
int main(int count, char **arguments) { printf("%ld\n", two(count)); fflush(stdout); return getchar() == 0; }
"#;

fn build(compile: &str) -> Folder {
    let folder = Folder::new();
    folder.write("p.c", PROGRAM);
    folder.run(&format!("{compile} -c p.c"));
    folder
}

/// Runs `chain` while `program` runs. The program ends when its input closes.
fn with_process(folder: &Folder, program: &str, arguments: &str, status: i32) -> String {
    let mut child =
        folder.command(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let output = folder.fail(&format!("codealign chain {arguments} --pid {}", child.id()), status);
    child.wait().unwrap();
    output
}

fn a_good_build_raises_no_alarm() {
    let folder = build("gcc -DCOLD= -O2 -falign-functions=64 -falign-loops=32");
    folder.run("gcc p.o -o p");
    for files in ["p.o p", "p", ""] {
        let output = with_process(
            &folder,
            "./p",
            &format!("{files} --require '-falign-functions=64 -falign-loops=32'"),
            0,
        );
        assert!(
            output.ends_with("ok: every alignment holds\n") && output.contains("2**8"),
            "{output}"
        );
    }
    assert!(
        folder
            .fail("codealign chain p --require -falign-functions=64 --filter absent", 2)
            .contains("nothing was checked")
    );
    // With GCC's own max skips, a missed boundary is no loss.
    folder.run("gcc -DCOLD= -O2 -c p.c");
    folder.run("codealign chain p.o --require '-falign-functions -falign-loops'");
}

fn gcc_skips_cold_and_small_functions() {
    for flags in ["-DCOLD=__attribute__((cold)) -O2 -fno-reorder-functions", "-DCOLD= -Os"] {
        let folder = build(&format!("gcc {flags} -falign-functions=64"));
        folder.run("gcc p.o -o p");
        let output = folder.fail("codealign chain p.o p --require -falign-functions=64", 1);
        assert!(
            output.ends_with("first by the compiler\n") && output.contains(" two "),
            "{output}"
        );
    }
}

fn subalign_is_the_linkers_fault() {
    let folder = build("gcc -DCOLD= -O2 -falign-functions=64 -ffunction-sections");
    folder.write(
        "pack.ld",
        "SECTIONS { .packed : SUBALIGN(4) { p.o(.text .text.*) } } INSERT AFTER .text;",
    );
    folder.run("gcc p.o -Wl,-T,pack.ld -o p");
    // The object's own declaration is enough to tell.
    for required in ["--require -falign-functions=64", ""] {
        assert!(
            folder
                .fail(&format!("codealign chain p.o p {required}"), 1)
                .ends_with("first by the linker\n")
        );
    }
}

fn a_weak_section_is_the_objects_fault() {
    let folder = build("gcc -DCOLD= -O2 -falign-functions=64");
    folder.run("objcopy --set-section-alignment .text=4 p.o");
    assert!(
        folder
            .fail("codealign chain p.o --require -falign-functions=64", 1)
            .ends_with("first by the object\n")
    );
}

fn a_loader_that_ignores_p_align_is_caught() {
    let folder = Folder::new();
    folder.write("big.c", "_Alignas(65536) char big[1] = {1};");
    folder.write(
        "load.c",
        "#include <stdio.h>\n#include <sys/mman.h>\n#include <fcntl.h>\nint main(void) {
         mmap((void *)0x20001000, 4096, PROT_READ, MAP_PRIVATE | MAP_FIXED, open(\"big.so\", O_RDONLY), 0);
         puts(\"\"); fflush(stdout); return getchar() == 0; }",
    );
    for line in [
        "gcc -fPIC -c big.c",
        "gcc -shared big.o -o big.so",
        "gcc load.c -o load",
        "codealign chain big.o big.so",
    ] {
        folder.run(line);
    }
    assert!(with_process(&folder, "./load", "big.o big.so", 1).ends_with("first by the loader\n"));
}

fn code_is_judged_by_the_bytes_that_it_has() {
    let folder = Folder::new();
    const JCC: &str = "-mbranches-within-32B-boundaries";
    for (before, body, required, status) in [
        (28, "jo 1f\n1:", JCC, 0),
        (28, "{disp32} jo 1f\n1:", JCC, 1),
        (26, "{disp32} jo 1f\n1:", JCC, 1),
        (25, "{disp32} jo 1f\n1:", JCC, 0),
        (29, "cmp %eax, %ebx\njne 1f\n1:", JCC, 1),
        (29, "jmp elsewhere", JCC, 1),
        (58, "1: dec %eax\njne 1b", "-ffit-loops", 0),
        (58, "1: dec %eax\n{disp32} jne 1b", "-ffit-loops", 1),
    ] {
        folder.write("f.s", format!(".p2align 6\n.type f,@function\nf:\n.fill {before},1,0xf8\n{body}\nret\n.size f,.-f\n"));
        folder.run("gcc -c f.s");
        folder.fail(&format!("codealign chain f.o --require {required}"), status);
    }
}

fn what_was_not_examined_does_not_pass() {
    let folder = build("gcc -DCOLD= -O2 -falign-functions=64 -falign-loops=32");
    folder.run("gcc -s p.o -o stripped");
    folder.write("odd.s", ".p2align 6\n.type odd,@function\nodd: .byte 6\n.size odd,1\n");
    folder.run("gcc -c odd.s");
    folder.run("codealign chain p.o odd.o --require -falign-functions=64");
    for (arguments, expected) in [
        ("p.o --filter absent", "nothing was checked"),
        ("p.o stripped --require -falign-functions=64", "nothing was checked in stripped"),
        ("p.o odd.o --require -falign-loops=32", "odd and 0 more could not be read"),
    ] {
        let output = folder.fail(&format!("codealign chain {arguments}"), 2);
        assert!(output.contains(expected) && !output.contains("ok:"), "{output}");
    }
}

fn lto_loses_loop_alignment() {
    for (flags, status) in [("", 0), ("-flto", 1)] {
        let folder =
            build(&format!("clang-19 -DCOLD= -O2 -fno-unroll-loops -falign-loops=128 {flags}"));
        folder.run(&format!("clang-19 -O2 -falign-loops=128 {flags} -fuse-ld=lld-19 p.o -o p"));
        let output = folder.fail("codealign chain p.o p --require -falign-loops=128", status);
        assert_eq!(
            output.contains("(LTO)") && output.ends_with("first by the linker\n"),
            status == 1,
            "{output}"
        );
    }
}

fn useless_alignment_shows_on_any_machine() {
    let folder = Folder::new();
    folder.write("data.s", ".data\n.globl a, b, c\na: .word 1\nb: .long 2\nc: .long 3\n");
    folder.run("m68k-linux-gnu-as data.s -o data.o");
    let output = folder.run("codealign chain data.o");
    assert!(
        output.contains("2**2")
            && output.contains("useless: one symbol gets it; the rest are on 2**1 or more"),
        "{output}"
    );
}
