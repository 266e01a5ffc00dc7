//! A function has one name, in every format, command, glob and filter.

use crate::audit::audit;
use crate::support::{Folder, Suite};
use serde_json::Value;

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        wasm_names_are_whole_and_readable,
        a_glob_that_matches_is_not_warned_of,
        diff_pairs_wasm_by_name
    );
    crate::tests!(suite, ["gcc", "objcopy", "strip"], stripped_symbols_are_found);
}

fn names(rows: &Value) -> Vec<&str> {
    rows.as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap()).collect()
}

fn wasm_names_are_whole_and_readable() {
    let folder = Folder::new();
    let long = format!("pair<char, {}>::get() const", "int ".repeat(40));
    let function = |name: &str| {
        format!("(func (@name \"{name}\") (param i32) (loop (br_if 0 (local.get 0))))")
    };
    let functions = function("_ZN3app4main17h0123456789abcdefE") + &function(&long);
    for text in [format!("(module {functions})"), format!("(component (core module {functions}))")]
    {
        folder.write("m.wat", text);
        folder.run("codealign compile m.wat --for=app::main -malign-loops=6 --strict -o m.cwasm --report r.json");
        assert_eq!(names(&folder.json("r.json")["by_function"])[..2], ["app::main", &long]);
        for file in ["m.wat", "m.cwasm"] {
            assert_eq!(
                names(&audit(&folder, &format!("{file} --filter '^pair<char, int'"))["rows"]),
                [&long]
            );
            assert_eq!(
                names(&audit(&folder, &format!("{file} --filter '^app::main$'"))["rows"]),
                ["app::main"]
            );
            assert!(
                folder
                    .run(&format!("codealign cfg {file} --function app::main"))
                    .contains("app::main")
            );
        }
    }
}

fn a_glob_that_matches_is_not_warned_of() {
    let folder = Folder::new();
    for (command, name) in [
        ("compile runtime.wat -o r.cwasm", "divide"),
        ("compile loops.clif -o l.o", "sum"),
        ("run component.wat", "triangle"),
        ("run run.clif", "f"),
    ] {
        folder.write("run.clif", "function %f() {\nblock0:\n return\n}\n; print: %f()");
        for flags in ["--preset=none", "-malign-loops=5"] {
            let run = |glob| folder.fail(&format!("codealign {command} --for={glob} {flags}"), 0);
            assert!(!run(name).contains("matches no function"), "{command} {flags}");
            assert!(run("nothing").contains("matches no function"), "{command} {flags}");
        }
    }
    folder.fail("codealign audit l.o --what-if '--for=nothing -malign-loops=5 --strict'", 2);
}

fn diff_pairs_wasm_by_name() {
    let folder = Folder::new();
    let kept = "(func $callee (export \"a\")) (func $caller (export \"b\") (call $callee)) (func (call $callee))";
    folder.write("old.wat", format!("(module {kept})"));
    folder.write("new.wat", format!("(module (func $added (export \"c\") (param f32)) {kept})"));
    let diff: Value =
        serde_json::from_str(&folder.run("codealign diff old.wat new.wat --format json --listing"))
            .unwrap();
    let is_new_or_gone = |row: &&Value| row["old_bytes"] == 0 || row["new_bytes"] == 0;
    let rows = diff["functions"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().filter(is_new_or_gone).map(|row| &row["name"])),
        ["added"]
    );
    assert!(!names(&diff["functions"]).contains(&"caller"), "{diff}");
}

fn stripped_symbols_are_found() {
    let folder = Folder::new();
    let has_names = || audit(&folder, "program --filter give_up")["functions"] == 1;
    for id in ["sha1", "none"] {
        let build = |level, out| {
            folder.run(&format!("gcc -O{level} -Wl,--build-id={id} leaves.c -o {out}"))
        };
        build(2, "program");
        folder.run("objcopy --only-keep-debug program program.debug");
        folder.run("strip program");
        assert!(!has_names());
        folder.run("objcopy --add-gnu-debuglink=program.debug program");
        assert!(has_names(), "{id}");
        assert!(folder.fail("codealign audit program.debug", 2).contains("none of its code"));
        build(1, "program.debug");
        assert!(!has_names(), "the symbols of another build were used");
    }
}
