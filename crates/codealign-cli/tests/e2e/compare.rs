//! `compare`, and native builds under it, `bench` and `tune`. No test depends on a time: where one needs a
//! verdict, its programs print their figures.

use crate::support::{Folder, Suite, number, succeed};
use std::collections::BTreeSet;

pub fn add(suite: &mut Suite) {
    crate::tests!(suite, [], clif_and_wasm_are_compared);
    crate::tests!(suite, ["gcc", "make", "clang-19", "ld.lld"], code_moves_and_keeps_its_alignment);
    crate::tests!(suite, ["g++", "cmake", "ninja"], libraries_and_exceptions_survive);
    crate::tests!(suite, ["cargo"], a_cargo_build_is_seen);
    crate::tests!(
        suite,
        ["gcc", "clang-19", "ld.lld"],
        what_cannot_be_judged_is_said,
        flags_pass_through_unread,
        nothing_outlives_us
    );
}

pub fn json(folder: &Folder, line: &str) -> serde_json::Value {
    serde_json::from_str(&folder.run(&format!("codealign {line} --time 0 --format json"))).unwrap()
}

fn clif_and_wasm_are_compared() {
    let folder = Folder::new();
    for (side, nanoseconds) in [("old", 10), ("new", 30)] {
        let text = format!("BenchmarkA 1 {nanoseconds} ns/op");
        folder.write(
            &format!("{side}.wat"),
            format!(
                r#"(module (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
                (memory (export "memory") 1) (data (i32.const 0) "\08\00\00\00\15\00\00\00{text}")
                (func (export "_start") (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 96)))))"#
            ),
        );
    }
    let found = json(&folder, "compare new.wat old.wat -p --preset=fit");
    assert!(
        found["verdict"] == "faster" && (number(&found["ratio"]) * 3.0 - 1.0).abs() < 1e-9,
        "{found}"
    );
    let said = folder.fail(
        "codealign compare old.wat new.wat --time 0 --fail-on-regression --format markdown",
        1,
    );
    assert!(said.starts_with("**slower: new.wat is slower than old.wat"), "{said}");
    for metric in ["wall", "cpu"] {
        let found =
            json(&folder, &format!("compare old.wat new.wat --ignore-output --metric {metric}"));
        assert!(
            number(&found["ratio"]) > 0.0 && found["metric"].as_str().unwrap().ends_with("time")
        );
    }
    folder.write(
        "old.clif",
        "function %f(i32) -> i32 {\nblock0(v0: i32):\n return v0\n}\n; run: %f(1) == 1",
    );
    folder.write(
        "other.clif",
        String::from_utf8(folder.read("old.clif")).unwrap().replace("(1) == 1", "(2) == 2"),
    );
    assert!(folder.fail("codealign compare old.clif other.clif", 2).contains("--ignore-output"));
    json(&folder, "compare old.clif other.clif --ignore-output");
    folder.fail("codealign compare old.clif old.wat", 2);
}

/// Two folders with the same `files`.
pub fn sides(files: &[(&str, &str)]) -> Folder {
    let folder = Folder::new();
    for (side, (name, text)) in
        ["old", "newer"].into_iter().flat_map(|side| files.iter().map(move |file| (side, file)))
    {
        let path = folder.path(side).join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

/// How many values each column of the file `log` has.
pub fn variety(folder: &Folder) -> Vec<usize> {
    let log = String::from_utf8(folder.read("log")).unwrap();
    std::fs::remove_file(folder.path("log")).unwrap();
    let columns = log.lines().next().unwrap().split(' ').count();
    (0..columns)
        .map(|column| {
            BTreeSet::from_iter(log.lines().map(|line| line.split(' ').nth(column))).len()
        })
        .collect()
}

fn code_moves_and_keeps_its_alignment() {
    let main = r#"#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
int archived(void), aligned(void), a(void), b(void);
char data[100] = {1};
int main(void) {
    fprintf(fopen("log", "a"), "%ld %ld %ld %ld %zu\n", (long)main % 4096, (long)archived % 4096, (long)data % 64 + a() + b(), (long)aligned % 128, strlen((char *)getauxval(AT_EXECFN)));
}"#;
    let makefile = "p: main.c a.o b.o x.o y.o\n\tar rcs$(THIN) libx.a x.o y.o\n\techo a.o b.o -L. -lx > inputs\n\t$(CC) $(CFLAGS) main.c @inputs -Wl,-Map=map,--gc-sections -s -o p\n\tcksum map > sum; rm *.o libx.a\n";
    let folder = sides(&[
        ("main.c", main),
        ("a.c", "int a(void) { return 1; }"),
        ("b.c", "int b(void) { return 2; }"),
        ("x.c", "int archived(void) { return 3; }"),
        ("y.c", "__attribute__((aligned(128))) int aligned(void) { return 4; }"),
        ("Makefile", makefile),
    ]);
    for tools in [
        "CC=gcc CFLAGS=-O2",
        "CC=clang-19 THIN=T CFLAGS=\"-O2 -w -ffunction-sections -fuse-ld=lld\"",
    ] {
        let found = json(
            &folder,
            &format!("compare old newer --seed 1 --build 'make -B {tools}' --run ./p"),
        );
        assert!(found["ratio"].is_number() && found["mobility"][0]["sections"] == 5, "{found}");
        // Timed runs have one length of path. So has each side in its own folder, and so have the trials.
        let variety = variety(&folder);
        assert!(matches!(variety[..], [4..4096, 4..4096, 2..64, 1, 4]), "{tools}: {variety:?}");
        succeed(&mut folder.shell("cd old; cksum map | cmp - sum"));
    }
}

fn libraries_and_exceptions_survive() {
    let cmake = "cmake_minimum_required(VERSION 3.13)\nproject(p CXX)\nadd_library(inner SHARED inner.cc)\nadd_library(outer SHARED outer.cc)\n\
        set_target_properties(inner PROPERTIES SOVERSION 2)\ntarget_link_libraries(outer PRIVATE inner)\nadd_executable(p main.cc z.cc a.cc)\ntarget_link_libraries(p outer)\n";
    let folder = sides(&[
        ("CMakeLists.txt", cmake),
        ("inner.cc", "void inner() { throw (long)inner; }"),
        (
            "outer.cc",
            "void inner(); long outer() { try { inner(); } catch (long at) { return at; } return 0; }",
        ),
        ("z.cc", "#include <stdio.h>\nint z = puts(\"first\");"),
        ("a.cc", "#include <stdio.h>\nint a = puts(\"second\");"),
        (
            "main.cc",
            "#include <stdio.h>\nlong outer(); int main() { fprintf(fopen(\"log\", \"a\"), \"%ld\\n\", outer() % 4096); }",
        ),
    ]);
    json(&folder, "compare old newer --build 'cmake -G Ninja -B out && ninja -C out' --run out/p");
    assert!(variety(&folder)[0] >= 4);
    assert!(
        folder
            .fail("codealign compare old newer --build 'ninja -C out' --run out/p", 2)
            .contains("no link of old/out/p was seen")
    );
}

fn a_cargo_build_is_seen() {
    let main = r#"use std::io::Write;
fn main() { writeln!(std::fs::File::options().append(true).create(true).open("log").unwrap(), "{}", main as fn() as usize % 4096).unwrap(); }"#;
    let folder = sides(&[
        ("Cargo.toml", "[package]\nname = \"p\"\nedition = \"2021\"\n[workspace]\n"),
        ("src/main.rs", main),
    ]);
    json(
        &folder,
        "compare old newer --build 'cargo build --offline --target-dir t' --run t/debug/p",
    );
    assert!(variety(&folder)[0] >= 4);
}

fn what_cannot_be_judged_is_said() {
    let folder = sides(&[("m.c", "int main(int count) { return count > 1; }")]);
    let compare = |build: &str, rest: &str, status| {
        folder
            .fail(&format!("codealign compare old newer --time 0 --build '{build}' {rest}"), status)
    };
    let said = compare("clang-19 -w -flto -fuse-ld=lld m.c", "--run ./a.out", 0);
    assert!(
        said.starts_with("no verdict: the code cannot be moved") && said.contains("without LTO")
    );
    compare("clang-19 -w -flto -fuse-ld=lld m.c", "--run ./a.out --fail-on-regression", 2);
    assert!(compare("gcc -w m.c", "--run './a.out < input'", 2).contains("--stdin"));
    assert!(compare("gcc -w m.c", "--run ./other", 2).contains("did not make old/other"));
    assert!(compare("gcc missing.c", "--run ./a.out", 2).contains("missing.c: No such file"));
    assert!(compare("gcc -w m.c", "--run './a.out fail'", 2).contains("the program failed"));
}

fn flags_pass_through_unread() {
    let folder = Folder::new();
    folder.write("m.c", "int main(int count, char **words) { int sum = 0; while (*words[0]) sum += *words[0]++; return !sum; }");
    let native = "--build 'echo {flags} >> built; gcc -O2 {flags} m.c' --run ./a.out";
    let found = json(&folder, &format!("bench {native} -p '-fno-pie -no-pie' --save s.json"));
    assert_eq!(
        (&found["results"][0]["policy"], folder.read("built")),
        (&"-fno-pie -no-pie".into(), b"\n-fno-pie -no-pie\n".into())
    );
    assert!(folder.run("codealign bench --load s.json").contains("-no-pie"));
    let trials = json(&folder, &format!("tune {native}"))["trials"].to_string();
    assert!(trials.contains("-falign-loops=64") && !trials.contains("preset"), "{trials}");
    assert!(folder.read("built").ends_with(b"\n\n"), "tune leaves the stock build");
    let ignored = folder.fail("codealign tune --build ': {flags}; gcc -O2 m.c' --run ./a.out", 2);
    assert!(ignored.contains("do not reach the compiler"), "{ignored}");
    assert!(
        folder
            .fail("codealign bench --build 'gcc m.c' --run ./a.out -p -O2", 2)
            .contains("{flags}")
    );
}

fn nothing_outlives_us() {
    let program = "#include <stdio.h>\n#include <unistd.h>\nint main(void) { if (!fork()) { FILE *f = fopen(\"new\", \"w\"); fprintf(f, \"%d\", getpid()); fclose(f); rename(\"new\", \"pid\"); } pause(); }";
    let folder = sides(&[("m.c", program)]);
    for build in ["gcc m.c", "sleep 999 & echo $! > ../new; mv ../new ../pid; wait"] {
        let script = format!(
            "mkdir -p tmp; TMPDIR=$PWD/tmp \"$CODEALIGN\" compare old newer --build '{build}' --run ./a.out & \
             until [ -f pid ]; do kill -0 $! || exit 1; sleep 0.05; done; kill -KILL $!; \
             for try in $(seq 200); do [ -e /proc/$(cat pid)/exe ] || [ -n \"$(ls tmp)\" ] || exec rm pid; sleep 0.05; done; exit 1"
        );
        succeed(&mut folder.shell(&script));
    }
}
