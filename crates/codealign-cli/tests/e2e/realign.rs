//! Re-padded Alpha objects link and run as before.

use crate::audit::audit;
use crate::support::{Folder, Suite, text_of};
use codealign::Arch::Alpha;

const SMALL: &str = "-malign-functions=2 -malign-jumps=2 -malign-loops=2";
const POLICIES: [&str; 5] = [
    SMALL,
    "-malign-functions=4 -malign-jumps=3 -malign-loops=3",
    "-align-all-blocks=5 --fill=trap",
    "-align-all-blocks=9",
    "--preset=fit",
];

pub fn add(suite: &mut Suite) {
    crate::tests!(suite, ["alpha-linux-gnu-gcc"], a_trap_word_between_functions_stays);
    crate::tests!(
        suite,
        ["alpha-linux-gnu-g++", "qemu-alpha"],
        programs_run_as_before,
        the_c_library_shrinks_and_works,
        doubtful_functions_move_whole,
        hidden_distances_survive,
        what_cannot_be_updated_is_refused,
        label_differences_and_asked_alignments_survive,
        resolved_distances_and_resumed_traps_survive,
        many_branches_may_leave_a_function_that_moves_whole,
        members_keep_names_that_are_not_utf8,
        what_leaves_no_trace_survives,
    );
}

/// Realigns `input` to `output`, and checks the prediction and that a second pass is idle.
#[track_caller]
fn realign(folder: &Folder, input: &str, flags: &str, output: &str) -> serde_json::Value {
    let report: serde_json::Value = serde_json::from_str(
        &folder.run(&format!("codealign realign {input} {flags} -o {output} --format json")),
    )
    .unwrap();
    assert_eq!(
        audit(folder, &format!("{input} --what-if '{flags}'"))["what_if"][0]["text_bytes"],
        report["text_bytes"],
        "{flags}"
    );
    assert_eq!(audit(folder, output)["text_bytes"], report["text_bytes"], "{flags}");
    folder.run(&format!("codealign realign {output} {flags} -o again"));
    assert!(folder.read("again") == folder.read(output), "{input} {flags}");
    report
}

fn programs_run_as_before() {
    let folder = Folder::new();
    for (driver, source, options) in [
        ("gcc", "switch.c", "-fasynchronous-unwind-tables"),
        ("gcc", "switch.c", "-fasynchronous-unwind-tables -fPIC -ffunction-sections"),
        ("g++", "throws.cc", ""),
    ] {
        let expected = folder.link_and_run(codealign::Arch::X86_64, driver, source);
        folder.run(&format!("alpha-linux-gnu-{driver} -O2 {options} -c {source} -o old.o"));
        for flags in POLICIES {
            let report = realign(&folder, "old.o", flags, "new.o");
            // The one with a computed `goto`, or the one with an exception table.
            assert_eq!(report["moved_whole"].as_array().unwrap().len(), 1, "{report}");
            assert_eq!(folder.link_and_run(Alpha, driver, "new.o"), expected, "{source} {flags}");
        }
    }
}

fn the_c_library_shrinks_and_works() {
    let folder = Folder::new();
    let libc = folder.run("alpha-linux-gnu-gcc -print-file-name=libc.a");
    let program = "-fasynchronous-unwind-tables switch.c";
    let expected = folder.link_and_run(Alpha, "gcc", program);
    let before = text_of(&folder.read("linked")).len();
    let report = realign(&folder, libc.trim(), SMALL, "libc.a");
    assert!(
        report["text_bytes"].as_f64().unwrap()
            <= 0.955 * report["text_bytes_before"].as_f64().unwrap()
    );
    assert_eq!(folder.link_and_run(Alpha, "gcc", &format!("-L. {program}")), expected);
    assert!(text_of(&folder.read("linked")).len() < before * 97 / 100);
}

fn doubtful_functions_move_whole() {
    let folder = Folder::new();
    folder.write("main.c", "#include <stdio.h>\nlong computed(void), falls(long);\nint main(void) { printf(\"%ld %ld\\n\", computed(), falls(0)); }");
    folder.run("alpha-linux-gnu-gcc -c doubtful.s");
    for flags in POLICIES {
        let report = realign(&folder, "doubtful.o", flags, "new.o");
        let names: Vec<_> = report["moved_whole"]
            .as_array()
            .unwrap()
            .iter()
            .map(|function| function["name"].as_str().unwrap())
            .collect();
        assert_eq!(names, ["computed", "falls"]);
        assert_eq!(folder.link_and_run(Alpha, "gcc", "main.c new.o"), "1 42\n", "{flags}");
    }
    assert!(
        folder
            .fail("codealign realign doubtful.o --strict -o new.o", 2)
            .contains("computed cannot be re-padded")
    );
}

fn label_differences_and_asked_alignments_survive() {
    let folder = Folder::new();
    for options in ["-O2", "-O2 -fno-toplevel-reorder", "-O2 -ffunction-sections -fPIC", "-Os"] {
        folder.run(&format!("alpha-linux-gnu-gcc {options} -c labels.c"));
        for flags in POLICIES.into_iter().chain(["-malign-loops=6", "--preset=none"]) {
            realign(&folder, "labels.o", flags, "new.o");
            assert_eq!(
                folder.link_and_run(Alpha, "gcc", "new.o"),
                "7 0\n94\n22\n1\n",
                "{options} {flags}"
            );
        }
    }
    // Where all functions are aligned alike, only a function flag or a preset lowers them.
    folder.run("alpha-linux-gnu-gcc -O2 -falign-functions=64 -c loops.c");
    for (flags, status) in [("-malign-loops=2", 0), ("-malign-functions=2", 1)] {
        realign(&folder, "loops.o", flags, "new.o");
        folder.fail("codealign chain new.o --require -falign-functions=64", status);
    }
}

fn resolved_distances_and_resumed_traps_survive() {
    let folder = Folder::new();
    folder.write(
        "main.c",
        r#"#include <signal.h>
           #include <stdio.h>
           long from_own_address(void), from_a_pointer(void), from_a_size(void), resumes(void);
           volatile int traps;
           void count(int signal) { traps++; }
           int main(void) {
               signal(SIGTRAP, count);
               long (*volatile indirectly)(void) = from_own_address, resumed = resumes();
               printf("%ld %ld %ld %ld %d", indirectly(), from_a_pointer(), from_a_size(), resumed, traps);
           }"#,
    );
    folder.run("alpha-linux-gnu-gcc -c distances.s");
    for flags in POLICIES.into_iter().chain(["-malign-functions=6 --fill=trap"]) {
        realign(&folder, "distances.o", flags, "new.o");
        assert_eq!(folder.link_and_run(Alpha, "gcc", "main.c new.o"), "42 42 42 42 2", "{flags}");
    }
}

/// A search of the function for each branch would take hours.
fn many_branches_may_leave_a_function_that_moves_whole() {
    let folder = Folder::new();
    let function = |name, body| {
        format!(".align 4\n.type {name},@function\n{name}: {body}\nret\n.size {name},.-{name}\n")
    };
    let body = "br $1,1f\n1:\n.rept 100000\nbeq $16,near\n.endr";
    folder
        .write("many.s", function("near", "") + &function("between", "") + &function("far", body));
    folder.run("alpha-linux-gnu-gcc -c many.s");
    assert_eq!(
        realign(&folder, "many.o", "-malign-functions=6", "new.o")["moved_whole"][0]["name"],
        "far"
    );
}

fn members_keep_names_that_are_not_utf8() {
    let script = r#"set -e; for name in 'a\377' 'a-long-name-for-the-table-\376'; do
            alpha-linux-gnu-gcc -O2 -c nest.c -o "$(printf "$name").o"; done
        alpha-linux-gnu-ar rc old.a a*.o; codealign realign old.a --preset=none -o new.a
        test "$(alpha-linux-gnu-ar t old.a)" = "$(alpha-linux-gnu-ar t new.a)""#;
    crate::support::succeed(&mut Folder::new().shell(script));
}

fn what_leaves_no_trace_survives() {
    let function = |name: &str, body: &str| {
        format!(".globl {name}\n.type {name},@function\n{name}: {body}\n.size {name},.-{name}\n")
    };
    let plain = |name: &str| format!(".align 4\n{}", function(name, "lda $0,7\nret"));
    let a = plain("a");
    let b = plain("b");
    let c = plain("c");
    let cases = [
        // A second function that asked for 64 bytes, and by chance needed few.
        (
            [
                &a[..],
                ".align 6\n",
                &function("p", ".rept 14\nclr $0\n.endr\nret"),
                ".align 6\n",
                &function("f", "ret"),
                &b,
                &c,
                &plain("d"),
            ]
            .concat(),
            "(long)f % 64 + 42",
        ),
        // A word of data ahead of an entry.
        ([&a[..], ".long 0\n", &function("f", "ret"), &b].concat(), "((volatile int *)f)[-1] + 42"),
        // A section that is walked with a stride.
        (
            [".section steps,\"ax\"\n", &a, ".align 4\n", &function("f", "lda $0,42\nret"), &b]
                .concat(),
            "((long (*)(void))(__start_steps + 16))()",
        ),
        // An address that is added to after it went through memory.
        (
            [
                ".align 4\n",
                &function("f", "stq $27,-8($30)\nldq $1,-8($30)\naddq $1,48,$27\njmp ($27)"),
                &a,
                &b,
                ".align 4\n",
                &function("g", "lda $0,42\nret"),
                &c,
            ]
            .concat(),
            "((long (*volatile)(void))f)()",
        ),
        // A return that skips an instruction of its caller.
        (
            [
                &function("f", "lda $0,42\nbsr $23,skip\n1: clr $0\nbne $0,2f\nbr 1b\n2: ret"),
                ".section .text.other,\"ax\"\n",
                &function("skip", "addq $23,4,$23\nret $31,($23),1"),
            ]
            .concat(),
            "f()",
        ),
    ];
    let folder = Folder::new();
    for (source, value) in cases {
        folder.write("case.s", &source);
        let declarations = "long f(void);\nextern char __start_steps[];";
        folder.write("main.c", format!("#include <stdio.h>\n{declarations}\nint main(void) {{ printf(\"%ld\", (long)({value})); }}"));
        folder.run("alpha-linux-gnu-gcc -c case.s");
        for flags in [SMALL, "-align-all-blocks=5 --fill=trap"] {
            realign(&folder, "case.o", flags, "new.o");
            assert_eq!(
                folder.link_and_run(Alpha, "gcc", "main.c new.o"),
                "42",
                "{flags}: {source}"
            );
        }
    }
}

fn hidden_distances_survive() {
    let folder = Folder::new();
    folder.write("main.c", "#include <stdio.h>\nlong named_zeros(void), reads_pc(void), returns_across(void);\nint main(void) { printf(\"%ld %ld %ld\", named_zeros(), reads_pc(), returns_across()); }");
    folder.run("alpha-linux-gnu-gcc -c tricky.s");
    for flags in POLICIES.into_iter().chain(["-malign-functions=6"]) {
        realign(&folder, "tricky.o", flags, "new.o");
        assert_eq!(folder.link_and_run(Alpha, "gcc", "main.c new.o"), "42 42 42", "{flags}");
    }
}

fn what_cannot_be_updated_is_refused() {
    let folder = Folder::new();
    // As an instruction, this number is a branch to the first function.
    let functions = ["a", "b", "c"].map(|name| format!(".align 4\n.globl {name}\n.type {name}, @function\n{name}: clr $0\nret\n.size {name}, 8\n"));
    folder.write("number.s", functions.concat() + ".long -11\n");
    folder.run("alpha-linux-gnu-gcc -c number.s");
    assert!(
        folder
            .fail(&format!("codealign realign number.o {SMALL} -o out"), 2)
            .contains("may be a branch or data")
    );
    folder.run("alpha-linux-gnu-gcc -O2 -g -c nest.c -o debug.o");
    folder.run("alpha-linux-gnu-gcc -O2 -c loops.c");
    assert!(
        folder
            .fail("codealign realign debug.o -o out", 2)
            .starts_with("error: debug.o: its section .debug_")
    );
    folder.run("codealign compile loops.clif --target aarch64 -o arm.o");
    assert!(folder.fail("codealign realign arm.o -o out", 2).contains("audit --what-if"));
    assert!(!folder.path("out").exists());

    folder.run("alpha-linux-gnu-ar rc mixed.a debug.o loops.o");
    assert_eq!(realign(&folder, "mixed.a", SMALL, "out.a")["copied"][0]["name"], "debug.o");
    let original = folder.read("debug.o");
    folder.run("alpha-linux-gnu-ar x out.a debug.o");
    assert!(folder.read("debug.o") == original);
    assert!(folder.run("alpha-linux-gnu-nm -s out.a").contains("hash in loops.o"));
}

fn a_trap_word_between_functions_stays() {
    let folder = Folder::new();
    let function =
        |name, body| format!(".globl {name}\n.ent {name}\n{name}: {body}\n.end {name}\n");
    let bugchk = ".long 0x81\n";
    folder.write(
        "words.s",
        function("g", "ret") + bugchk + &function("f", "jsr $26, ($27)") + bugchk,
    );
    folder.run("alpha-linux-gnu-gcc -c words.s");
    folder.run("codealign realign words.o --preset=none -o new.o");
    assert_eq!(
        crate::support::text_of(&folder.read("new.o")),
        crate::support::text_of(&folder.read("words.o"))
    );
}
