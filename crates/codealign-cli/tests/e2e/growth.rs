//! `diff` names what grew, in data and for any processor, and names stay apart.

use crate::support::{Folder, Suite, number};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        ["g++"],
        data_is_named,
        a_clone_pairs_with_its_function,
        long_names_stay_apart
    );
    crate::tests!(suite, ["clang-19"], any_processor_has_sections_and_symbols);
}

fn changes(folder: &Folder, options: &str, key: &str) -> Vec<(String, f64)> {
    let found = folder.run(&format!("codealign diff old.o new.o --format json {options}"));
    let found: serde_json::Value = serde_json::from_str(&found).unwrap();
    let change = |it: &serde_json::Value| {
        (
            it["name"].as_str().unwrap().to_owned(),
            number(&it["new_bytes"]) - number(&it["old_bytes"]),
        )
    };
    found[key].as_array().unwrap().iter().map(change).collect()
}

fn data_is_named() {
    let folder = Folder::new();
    folder.write(
        "m.cc",
        "namespace codec { extern const int table[N] = {1}; char buffer[N]; } int same[9] = {1};",
    );
    folder.run("g++ -c m.cc -DN=100 -o old.o");
    folder.run("g++ -c m.cc -DN=300 -o new.o");
    assert_eq!(
        changes(&folder, "", "data"),
        [("codec::table".into(), 800.0), ("codec::buffer".into(), 200.0)]
    );
    assert_eq!(changes(&folder, "--by package", "data"), [("codec".into(), 1000.0)]);
    assert!(folder.run("codealign diff old.o new.o").contains("codec::table"));
}

fn a_clone_pairs_with_its_function() {
    let folder = Folder::new();
    for (side, name, body) in [("old", "scan", "ret"), ("new", "scan.constprop.0", "ret; ret")] {
        folder.write(
            "m.s",
            format!(".type {name}, @function\n{name}: {body}\n.size {name}, . - {name}\n"),
        );
        folder.run(&format!("g++ -c m.s -o {side}.o"));
    }
    assert!(matches!(&changes(&folder, "", "functions")[..], [(name, 1.0..)] if name == "scan"));
}

fn long_names_stay_apart() {
    let folder = Folder::new();
    let program = "#include <map>\n#include <string>\nusing Map = std::map<std::string, std::string>;
        namespace n { template <class T> Map parse(T) { return {}; } template Map parse(int); template Map parse(char); }
        template <class T> Map header(T) { return {}; } template Map header(int);";
    folder.write("new.cc", program);
    folder.write("old.cc", "void f() {}");
    folder.run("g++ -O2 -c old.cc new.cc");
    for format in ["text", "markdown", "html"] {
        let report = folder.run(&format!("codealign diff old.o new.o --format {format}"));
        assert!(["header", "(char)", "(int)"].iter().all(|it| report.contains(it)), "{report}");
    }
    assert!(folder.run("codealign cfg new.o --function 'n::parse<char>'").contains("<svg"));
}

fn any_processor_has_sections_and_symbols() {
    let folder = Folder::new();
    folder.write(
        "m.c",
        "int sum(int *p, int n) { int s = 0; while (n--) s = s * 31 + *p++; return s; }",
    );
    for target in ["thumbv7m-none-eabi", "riscv64", "aarch64_be-linux-gnu"] {
        folder.run(&format!("clang-19 --target={target} -Os -c m.c -o old.o"));
        folder.run(&format!("clang-19 --target={target} -O0 -c m.c -o new.o"));
        let text = changes(&folder, "", "sections").into_iter().find(|(name, _)| name == ".text");
        assert_eq!(
            changes(&folder, "", "functions"),
            [("sum".into(), text.unwrap().1)],
            "{target}"
        );
        folder.fail("codealign diff old.o new.o --max-growth 1", 1);
    }
    assert!(folder.fail("codealign audit new.o", 2).contains("big-endian"));
}
