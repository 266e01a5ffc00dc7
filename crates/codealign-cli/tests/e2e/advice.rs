//! What an audit tells the users of other compilers: flags that they have, and the loops that are hot.

use crate::audit::audit;
use crate::support::{Folder, Suite, number};

pub fn add(suite: &mut Suite) {
    crate::tests!(suite, ["gcc", "clang-19"], each_compiler_takes_its_advice);
    crate::tests!(suite, ["gcc"], a_diff_names_crossings_and_gates_the_file);
    crate::tests!(suite, ["gcc", "ld.lld", "perf"], samples_agree_with_perf_report);
}

/// Functions whose loops start at many offsets.
fn many_loops() -> String {
    let function = |it: usize| {
        format!(
            "long f{it}(volatile long *p, long n) {{ {} long s = 0; while (n--) s += *p * {it} ^ s >> 3; return s; }}\n",
            "*p = 1;".repeat(it)
        )
    };
    (0..40).map(function).collect()
}

fn each_compiler_takes_its_advice() {
    let folder = Folder::new();
    folder.write("l.c", many_loops());
    for (compiler, name) in [("gcc", "GCC's "), ("clang-19", "Clang's ")] {
        let build = |flags: &str| {
            folder.run(&format!("{compiler} -O2 -fno-unroll-loops {flags} -c l.c"));
            audit(&folder, "l.o")
        };
        let before = build("");
        let said = folder.run("codealign audit l.o --what-if -falign-loops=32");
        assert!(said.contains("guesses to be") && !said.contains("-ffit-loops"), "{said}");
        for (verb, key) in [(" moves", "needless_crossings"), (" saves", "padding_bytes")] {
            let flag = said
                .lines()
                .find_map(|line| Some(line.split_once(name)?.1.split_once(verb)?.0))
                .unwrap();
            assert!(number(&build(flag)[key]) < 0.7 * number(&before[key]), "{compiler} {flag}");
        }
    }
}

fn a_diff_names_crossings_and_gates_the_file() {
    let folder = Folder::new();
    folder.write("old.c", many_loops());
    folder.write("new.c", format!("const char table[99999] = {{1}};\nlong first(long *p) {{ return p[1] * p[2] / p[3] + p[400]; }}\n{}", many_loops()));
    folder.run("gcc -O2 -c old.c new.c");
    let found: serde_json::Value =
        serde_json::from_str(&folder.run("codealign diff old.o new.o --format json")).unwrap();
    let names = |list: &serde_json::Value| {
        Vec::from_iter(list.as_array().unwrap().iter().map(|it| it["function"].to_string()))
    };
    let [old, new] =
        ["old.o", "new.o"].map(|file| names(&audit(&folder, &format!("{file} -n 0"))["crossings"]));
    for (key, own, other) in [("new_crossings", &new, &old), ("lost_crossings", &old, &new)] {
        let mut listed = names(&found[key]);
        let mut expected = Vec::from_iter(own.iter().filter(|it| !other.contains(it)).cloned());
        listed.sort();
        expected.sort();
        assert!(!listed.is_empty() && listed == expected, "{key}: {listed:?}");
    }
    folder.run("codealign diff old.o new.o --max-growth 5");
    let said = folder
        .fail("codealign diff old.o new.o --max-file-growth 5 --by package --format markdown", 1);
    assert!(said.starts_with("**file ") && said.contains("| `[no package]` |"), "{said}");
}

fn samples_agree_with_perf_report() {
    let folder = Folder::new();
    folder.write("l.c", many_loops());
    folder.write("m.c", "long f3(long *, long), f9(long *, long), x;\nint main(void) { for (volatile int i = 0; i < 50000000; i++); f3(&x, 200000000); f9(&x, 50000000); }");
    folder.run("gcc -O2 -shared -fPIC l.c -o libl.so");
    for flags in ["-no-pie", "-fuse-ld=lld"] {
        folder.run(&format!("gcc -O2 {flags} m.c ./libl.so -o m"));
        folder.run("perf record -N -q -e cpu-clock:u -o perf.data ./m");
        let report = folder.run("perf report --stdio -q -F sample,sym");
        let found = audit(&folder, "m libl.so --perf perf.data -n 3");
        for row in found["rows"].as_array().unwrap().iter().take(3) {
            let line = report
                .lines()
                .find(|line| line.split_whitespace().last() == row["name"].as_str())
                .unwrap();
            assert_eq!(line.split_whitespace().next().unwrap(), row["samples"].to_string());
        }
        assert_eq!(found["hot_loops"][0]["function"], "f3");
    }
    assert!(folder.run("codealign cfg libl.so --perf perf.data --loop").contains(" samples"));
    folder.run("gcc -O1 -shared -fPIC l.c -o libl.so");
    assert!(folder.fail("codealign audit libl.so --perf perf.data", 2).contains("another build"));
    assert!(folder.fail("codealign audit m --perf m.c", 2).contains("perf record"));
}
