//! A placement of a native program is the program that was built, or there is no verdict.
//!
//! Each program appends a line to `log`: what it is, which must never vary, and then where some code lies.

use crate::compare::{json, sides, variety};
use crate::support::{Folder, Suite, succeed};

const MAIN: &str = r#"#include <stdio.h>
const char *kind(void);
int main(void) { return fprintf(fopen("log", "a"), "%s %ld\n", kind(), (long)kind() % 4096 ^ (long)main % 4096) < 0; }"#;
/// A library that says what it is, from within its own code.
const KIND: &str = r#"#define QUOTE(word) #word
#define TEXT(word) QUOTE(word)
__asm__(".text\nname: .asciz \"" TEXT(KIND) "\"\n.balign 16");
extern const char name[] __attribute__((visibility("hidden")));
const char *kind(void) { return name; }"#;

/// A build of `p`, in which `kind` must be the one called `right`.
struct Case {
    name: &'static str,
    tools: &'static [&'static str],
    build: &'static str,
}

const fn with_gcc(name: &'static str, build: &'static str) -> Case {
    Case { name, tools: &[], build }
}

const CASES: &[Case] = &[
    with_gcc(
        "a_later_link_of_the_same_object",
        "gcc -c main.c; for it in right wrong; do gcc -shared -fPIC -DKIND=$it kind.c -o lib$it.so;
         gcc main.o -L. -l$it -Wl,-rpath,$PWD -o $it; done; mv right p",
    ),
    with_gcc(
        "a_state_that_is_pushed_and_popped",
        "gcc -c -DKIND=wrong kind.c; ar rc libkind.a kind.o; gcc -shared -fPIC -DKIND=right kind.c -o libkind.so
         gcc main.c -L. -Wl,--push-state,-Bstatic -lm -Wl,--pop-state -lkind -o p",
    ),
    with_gcc(
        "a_library_that_appears_after_the_link",
        "gcc -c -DKIND=right kind.c; ar rc libkind.a kind.o; gcc main.c -L. -lkind -Wl,-rpath,$PWD -o p
         gcc -shared -fPIC -DKIND=wrong kind.c -o libkind.so",
    ),
    with_gcc(
        "an_archive_that_a_script_names",
        "gcc -c -DKIND=right kind.c; ar rc libpart.a kind.o; echo GROUP \\( libpart.a \\) > libwhole.a
         gcc main.c -L. -lwhole -o p; gcc -c -DKIND=wrong kind.c; ar rc libpart.a kind.o",
    ),
    with_gcc(
        "odd_names_and_options",
        "gcc -c -DKIND=right kind.c -o rsa_crt.o; echo text > words
         gcc main.c rsa_crt.o -Wl,-rpath, -Wl,-b,binary,words,-b,default -Wl,-z,noexecstack,--build-id=uuid -o p; strip p",
    ),
    with_gcc(
        "a_linker_of_any_name",
        "mkdir -p tools; cp -L $(command -v ld) tools/joiner; ln -sf joiner tools/ld; gcc -Btools -DKIND=right main.c kind.c -o p",
    ),
    with_gcc(
        "a_folder_that_is_gone",
        "mkdir gone; cd gone; gcc -c -DKIND=right ../*.c; gcc *.o -o p; mv p ..; cd ..; rm -r gone",
    ),
    with_gcc(
        "a_library_beside_the_program",
        "mkdir -p lib; gcc -shared -fPIC -DKIND=right kind.c -Wl,-soname,libz.so.1 -o lib/libz.so.1.2
         ln -sf libz.so.1.2 lib/libz.so.1; gcc main.c lib/libz.so.1 -Wl,--disable-new-dtags,-rpath,\\$ORIGIN/lib -o p",
    ),
    with_gcc("a_static_program", "gcc -static -Wl,--gc-sections -DKIND=right main.c kind.c -o p"),
    with_gcc("gccs_lto", "gcc -c -DKIND=right kind.c; gcc -O2 -flto main.c kind.o -o p"),
    with_gcc(
        "a_build_that_runs_a_sanitised_tool",
        "echo int main\\(\\) {} | gcc -fsanitize=address -xc - -o tool; ./tool; gcc -DKIND=right main.c kind.c -o p",
    ),
    Case { name: "gold", tools: &["ld.gold"], build: "gcc -fuse-ld=gold -DKIND=right main.c kind.c -o p" },
    Case { name: "mold", tools: &["mold"], build: "gcc -fuse-ld=mold -DKIND=right main.c kind.c -o p" },
    Case {
        name: "libtools_wrapper",
        tools: &["libtool"],
        build: "libtool --tag=CC --mode=compile gcc -DKIND=right -c kind.c
                libtool --tag=CC --mode=link gcc kind.lo -rpath /nowhere -o libkind.la
                libtool --tag=CC --mode=link gcc main.c libkind.la -o p",
    },
];

pub fn add(suite: &mut Suite) {
    for case in CASES {
        let tools = [case.tools, &["gcc"]].concat();
        suite.test(format!("placements::{}", case.name), &tools, || {
            let folder = project(case.build);
            let found = compare(&folder, "--run ./p");
            assert!(found["ratio"].is_number(), "{found}");
            assert_is_right_and_moves(&folder);
        });
    }
    crate::tests!(
        suite,
        ["gcc", "ld.gold"],
        folded_functions_stay_folded,
        what_is_not_the_built_program_gets_no_verdict,
        a_library_that_was_not_built_is_named,
        each_policy_has_its_own_files,
        a_daemon_outlives_the_build,
        a_program_may_start_itself_again,
    );
    crate::tests!(suite, ["gcc", "python3"], a_library_that_a_host_opens_is_placed);
    crate::tests!(suite, ["gcc", "git"], a_side_may_be_a_revision);
    crate::tests!(suite, ["gcc", "ld.lld", "go"], a_toolchain_may_place_the_code);
}

fn project(build: &str) -> Folder {
    sides(&[("main.c", MAIN), ("kind.c", KIND), ("build.sh", build)])
}

fn compare(folder: &Folder, options: &str) -> serde_json::Value {
    json(folder, &format!("compare old newer --seed 1 --build 'sh -e build.sh' {options}"))
}

#[track_caller]
fn assert_is_right_and_moves(folder: &Folder) {
    assert!(folder.read("log").starts_with(b"right "));
    assert!(matches!(variety(folder)[..], [1, 4..4096]));
}

fn folded_functions_stay_folded() {
    let folder = project(
        "gcc -O2 -fno-ipa-icf -ffunction-sections -fuse-ld=gold -Wl,--icf=all main.c twins.c -o p",
    );
    let twins = r#"int one(int x) { return x * 7; } int other(int x) { return x * 7; }
        int (*volatile both[2])(int) = {one, other};
        const char *kind(void) { return both[0] == both[1] ? "right" : "apart"; }"#;
    for side in ["old", "newer"] {
        folder.write(&format!("{side}/twins.c"), twins);
    }
    compare(&folder, "--run ./p");
    assert_is_right_and_moves(&folder);
}

fn what_is_not_the_built_program_gets_no_verdict() {
    let library = "gcc -shared -fPIC -DKIND=right kind.c -o libkind.so";
    for (build, cause) in [
        ("gcc -DKIND=wrong main.c kind.c -o p; sed -i s/wrong/right/ p", "changed afterwards"),
        (
            &format!("{library}; gcc main.c -L. -lkind -Wl,--disable-new-dtags,-rpath,$PWD -o p"),
            "does not load our copy of libkind.so",
        ),
        (
            "gcc -c -DKIND=right kind.c; cp kind.o data; gcc main.c kind.o -Wl,-b,binary,data,-b,default,-z,noexecstack -o p",
            "does not give what the build's gave",
        ),
    ] {
        let folder = project(build);
        let found = compare(&folder, "--run ./p");
        assert!(found["ratio"].is_null() && found["as_built"]["ratio"].is_number(), "{found}");
        assert!(found["mobility"][0]["obstacle"].as_str().unwrap().contains(cause), "{found}");
        assert!(folder.read("log").starts_with(b"right ") && variety(&folder) == [1, 1], "{build}");
    }
    let folder = project("gcc -DKIND=right main.c kind.c -o p");
    let line = "codealign compare old newer --build 'sh build.sh' --run 'env newer/p'";
    assert!(folder.fail(line, 2).contains("the other side's"));
}

fn a_library_that_was_not_built_is_named() {
    let folder = project("gcc main.c -L. -lkind -Wl,-rpath,\\$ORIGIN -o p");
    let prebuild =
        "for it in old newer; do gcc -shared -fPIC -DKIND=right $it/kind.c -o $it/libkind.so; done";
    succeed(&mut folder.shell(prebuild));
    assert_eq!(compare(&folder, "--run ./p")["mobility"][1]["unmoved"][0], "libkind.so");
    assert_is_right_and_moves(&folder);
}

fn each_policy_has_its_own_files() {
    let folder = Folder::new();
    let program = r#"#include <stdio.h>
        int main(int count, char **words) { printf("BenchmarkA 1 %c ns/op\n", fgetc(fopen(words[1], "r"))); }"#;
    folder.write("m.c", program);
    let bench = "bench --build 'echo {flags} > figure; gcc m.c' -p 1 -p 2";
    let found = json(&folder, &format!("{bench} --run './a.out {{dir}}/figure'"));
    assert!(
        found["results"][0]["verdict"] == "slower" && found["results"][0]["identical"] == false
    );
    let stale = folder.fail(&format!("codealign {bench} --run './a.out figure'"), 2);
    assert!(stale.contains("another build has replaced it"), "{stale}");
}

fn a_daemon_outlives_the_build() {
    let daemon =
        "for try in $(seq 600); do [ -e ../asked ] && exec touch answered; sleep 0.1; done";
    let folder =
        project(&format!("({daemon}) > /dev/null 2>&1 &\ngcc -DKIND=right main.c kind.c -o p"));
    compare(&folder, "--run ./p");
    let ask = "touch asked; for try in $(seq 200); do [ -e old/answered ] && exit; sleep 0.1; done; exit 1";
    succeed(&mut folder.shell(ask));
}

fn a_library_that_a_host_opens_is_placed() {
    let folder = project(
        "mkdir -p out; gcc -shared -fPIC -DKIND=right kind.c -o out/plugin.so; cp out/plugin.so .",
    );
    // Python looks for modules beside the real path of its script.
    let host = "import ctypes, sys
kind = ctypes.CDLL(sys.path[0] + '/plugin.so').kind
kind.restype = ctypes.c_void_p
print(ctypes.string_at(kind()).decode(), kind() % 4096, file=open('log', 'a'))";
    for side in ["old", "newer"] {
        folder.write(&format!("{side}/host.py"), host);
    }
    assert!(compare(&folder, "--run 'python3 {dir}/host.py'")["ratio"].is_number());
    assert_is_right_and_moves(&folder);
}

fn a_program_may_start_itself_again() {
    let folder = project("gcc -DKIND=right main.c kind.c -o p");
    let again = "int main(int count, char **words) { if (count == 1) return execl(words[0], words[0], \"again\", NULL);";
    let main = MAIN.replace("int main(void) {", &format!("#include <unistd.h>\n{again}"));
    for side in ["old", "newer"] {
        folder.write(&format!("{side}/main.c"), &main);
    }
    // First the current folder has no program of that name, and then it has another.
    for _ in 0..2 {
        assert!(compare(&folder, "--run ./p")["ratio"].is_number());
        assert_is_right_and_moves(&folder);
        folder.run("cp /bin/true p");
        folder.write("log", "");
    }
}

fn a_side_may_be_a_revision() {
    let folder = Folder::new();
    let commit = "git add -A; git -c user.name=test -c user.email=test@example.com commit -qm";
    let script = format!(
        "set -e; mkdir -p repository/part; cd repository; git init -q
         for it in 1 2; do echo \"int main() {{ __builtin_puts(\\\"BenchmarkA 1 $it ns/op\\\"); }}\" > part/m.c; {commit} $it; done
         cd part; sed -i s/2/4/ m.c
         codealign compare HEAD~1 . --build 'gcc m.c' --run ./a.out --time 0 --format json
         test \"$(git status --short)\" = ' M m.c\n?? a.out'
         codealign compare no-such . --build 'gcc m.c' --run ./a.out 2>&1 | grep -q 'a folder or a git revision'"
    );
    let found: serde_json::Value =
        serde_json::from_str(&succeed(&mut folder.shell(&script))).unwrap();
    assert!((found["ratio"].as_f64().unwrap() - 4.0).abs() < 1e-9);
}

fn a_toolchain_may_place_the_code() {
    let folder = project("");
    let build = "echo {seed} > seed; echo \"__asm__(\\\".text; .skip {seed} % 999\\\");\" > pad.c; gcc -DKIND=right pad.c main.c kind.c -o p";
    let found = json(&folder, &format!("compare old newer --build '{build}' --run ./p"));
    assert!(found["ratio"].is_number() && folder.read("old/seed") == b"0\n", "{found}");
    assert_is_right_and_moves(&folder);
    let unused = json(
        &folder,
        "compare old newer --build ': {seed}; gcc -DKIND=right main.c kind.c -o p' --run ./p",
    );
    assert!(unused["ratio"].is_null());

    let folder =
        sides(&[("go.mod", "module m\ngo 1.19\n"), ("m.go", "package main\nfunc main() {}\n")]);
    let said = folder
        .fail("codealign compare old newer --build 'rm -f m; go build' --run ./m --time 0", 0);
    assert!(said.contains("no verdict") && said.contains("-randlayout={seed}"), "{said}");
}
