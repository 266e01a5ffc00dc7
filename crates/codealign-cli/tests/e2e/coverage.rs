//! What a profile is said to cover is what guides the code.

use crate::support::{Folder, Suite, number};
use crate::wheels::{WASI_LIBC, build_words};
use codealign::{AlignedModule, OptLevel, Policy};
use codealign_driver::clif::Program;
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Linkage, Module};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        inlined_code_is_not_covered,
        counts_follow_the_code_when_names_shift,
        each_function_counts_to_its_own_file,
        a_jit_is_judged_on_what_it_compiled,
        a_policy_reads_a_file_again_only_if_it_has_changed,
    );
    crate::tests!(suite, ["clang-19", WASI_LIBC], another_programs_counts_are_set_aside);
    crate::tests!(suite, ["gcc"], a_linked_program_appends_after_any_tear);
}

fn coverage(folder: &Folder, arguments: &str) -> f64 {
    folder.run(&format!("codealign compile {arguments} --report r.json"));
    number(&folder.json("r.json")["profile_coverage"])
}

fn inlined_code_is_not_covered() {
    let folder = Folder::new();
    let module = r#"(module (global $odd (mut i32) (i32.const 0))
        (func $note (param i32) (if (i32.and (local.get 0) (i32.const 1)) (then (global.set $odd (local.get 0)))))
        (func (export "_start") (local i32)
          (loop (call $note (local.get 0)) (br_if 0 (i32.ne (local.tee 0 (i32.add (local.get 0) (i32.const 1))) (i32.const 999))))))"#;
    folder.write("m.wat", module);
    let inlining = "--wasmtime '-C inlining=y'";
    folder.run("codealign run m.wat -fprofile-generate=plain");
    folder.run(&format!("codealign run m.wat {inlining} -fprofile-generate=fresh"));
    assert_eq!(coverage(&folder, "m.wat -fprofile-use=plain"), 1.0);
    assert_eq!(coverage(&folder, &format!("m.wat {inlining} -fprofile-use=fresh")), 1.0);
    assert!(coverage(&folder, &format!("m.wat {inlining} -fprofile-use=plain")) < 0.9);
    assert!(
        folder
            .fail(&format!("codealign compile m.wat {inlining} -fprofile-use=plain -o m.cwasm"), 0)
            .contains("inlined")
    );
}

/// A function with a `; run:` line, and so many decisions in a row.
fn decisions(name: &str, count: usize) -> String {
    let blocks: String = (1..=count)
        .map(|it| format!("block{it}:\n v{it} = iconst.i64 {it}\n v1{it} = icmp eq v0, v{it}\n brif v1{it}, block99, block{}\n", it + 1))
        .collect();
    format!(
        "function %{name}(i64) -> i64 {{\nblock0(v0: i64):\n jump block1\n{blocks}block{}:\n v90 = ineg v0\n return v90\nblock99:\n return v0\n}}\n; run: %{name}(-7) == 7\n",
        count + 1
    )
}

fn counts_follow_the_code_when_names_shift() {
    let folder = Folder::new();
    folder.write("old.clif", decisions("lambda0", 5) + &decisions("lambda1", 1));
    folder.write("new.clif", decisions("lambda1", 5) + &decisions("lambda2", 1));
    folder.run("codealign run old.clif -fprofile-generate=p");
    assert_eq!(coverage(&folder, "new.clif -fprofile-use=p"), 1.0);
}

fn each_function_counts_to_its_own_file() {
    let folder = Folder::new();
    folder.write("m.clif", decisions("first", 1) + &decisions("second", 2));
    let flags = "--for=first -fprofile-generate=a --for=second -fprofile-generate=b";
    folder.run(&format!("codealign run m.clif {flags}"));
    let [a, b] = ["a", "b"].map(|file| folder.run(&format!("codealign profile show {file}")));
    assert!(
        a.contains("first")
            && !a.contains("second")
            && b.contains("second")
            && !b.contains("first")
    );
    assert!(
        folder.fail(&format!("codealign compile m.clif {flags} -o m.o"), 2).contains("one file")
    );
}

fn a_jit_is_judged_on_what_it_compiled() {
    let folder = Folder::new();
    folder.write("m.clif", decisions("hot", 2) + &decisions("other", 8));
    folder.run("codealign run m.clif -fprofile-generate=p");
    let policy: Policy = format!("-fprofile-use={}", folder.path("p").display()).parse().unwrap();
    let warnings = |text: &str| {
        let target = codealign_driver::Target::host().unwrap();
        let function = Program::parse(text, &target).unwrap().functions.remove(0);
        let builder = JITBuilder::with_flags(
            &[("opt_level", "speed")],
            cranelift_module::default_libcall_names(),
        );
        let mut module =
            AlignedModule::new(JITModule::new(builder.unwrap()), policy.clone()).unwrap();
        let id = module.declare_function("hot", Linkage::Export, &function.signature).unwrap();
        module
            .define_function(id, &mut cranelift_codegen::Context::for_function(function))
            .unwrap();
        module.finalize_definitions().unwrap();
        module.report().warnings().count()
    };
    assert_eq!(warnings(&decisions("hot", 2)), 0);
    assert_eq!(warnings(&decisions("hot", 0)), 1);
}

fn a_policy_reads_a_file_again_only_if_it_has_changed() {
    let folder = Folder::new();
    folder.write("m.clif", decisions("f", 1));
    let policy: Policy = format!("-fprofile-use={}", folder.path("p").display()).parse().unwrap();
    let resolve = || policy.clone().resolve(codealign::Arch::X86_64, OptLevel::Speed).unwrap();
    folder.run("codealign run m.clif -fprofile-generate=p");
    let [first, second] = [resolve(), resolve()];
    assert!(std::ptr::eq(first.any_profile().unwrap(), second.any_profile().unwrap()));
    folder.run("codealign run m.clif -fprofile-generate=p");
    let calls =
        |rules: &codealign::Rules| rules.any_profile().unwrap().functions().next().unwrap().1[0];
    assert_eq!([calls(&first), calls(&resolve())], [1, 2]);
}

fn another_programs_counts_are_set_aside() {
    let folder = Folder::new();
    build_words(&folder);
    let other = r#"#include <stdio.h>
        int main(int count, char **words) { unsigned steps = 0; for (unsigned i = count; i < 9000; i++) for (unsigned n = i; n > 1; steps++) n = n & 1 ? 3 * n + 1 : n / 2; printf("%u %f\n", steps, steps / 3.0); }"#;
    folder.write("other.c", other);
    folder.run("clang-19 --target=wasm32-wasi -w -O2 other.c -o other.wasm");
    folder.fail("codealign run words.wasm -fprofile-generate=profiles/words", 1);
    folder.run("codealign run other.wasm -fprofile-generate=profiles/other");
    for module in ["words", "other"] {
        assert_eq!(
            coverage(&folder, &format!("{module}.wasm -fprofile-use=profiles --strict")),
            1.0
        );
    }
    let said = folder
        .fail("codealign compile words.wasm -fprofile-use=profiles/other --strict -o w.cwasm", 2);
    assert!(said.contains("another program"), "{said}");
}

fn a_linked_program_appends_after_any_tear() {
    let folder = Folder::new();
    folder.write("f.clif", decisions("f", 0));
    folder.write("main.c", "long f(long); int main(void) { return f(0); }");
    folder.run("codealign compile f.clif -fprofile-generate=p -o f.o");
    folder.run("gcc main.c f.o");
    for len in 1..=17 {
        folder.write("p", &b"\x89caprof\n\x02\0\0\0\0\0\0\0\x01"[..len]);
        (0..3).for_each(|_| _ = folder.run("./a.out"));
        let shown: serde_json::Value =
            serde_json::from_str(&folder.run("codealign profile show p --format json")).unwrap();
        assert_eq!(shown["functions"][0]["calls"], 3, "{len}");
    }
}
