//! Benchmarks as people have them: a harness's own figures, their own hosts, a threshold and saved samples.

use crate::compare::{json, sides};
use crate::support::{Folder, Suite, number};
use crate::wheels::{python_host, wheel};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        ["gcc"],
        each_benchmark_has_a_row_and_the_gate_a_threshold,
        saved_samples_merge,
        a_run_may_be_prepared_and_may_fail,
        messages_name_the_cause,
    );
    crate::tests!(suite, ["g++", "/usr/include/benchmark/benchmark.h"], google_benchmark_is_read);
    crate::tests!(suite, ["go"], gos_testing_is_read);
    let needs = ["python3", &wheel("51").display().to_string()];
    crate::tests!(suite, needs, a_users_host_runs_each_placed_module);
}

/// One benchmark stays, one is 10% slower on the new side, and each side has one to itself.
fn suite_of_four() -> Folder {
    let folder = sides(&[]);
    for (side, time) in [("old", 100), ("newer", 110)] {
        std::fs::create_dir(folder.path(side)).unwrap();
        let lines = format!(
            r"BenchmarkSame 1 0.25 ns/op\nBenchmarkWorse 1 {time} ns/op\nBenchmark_{side} 1 5 ns/op"
        );
        folder.write(
            &format!("{side}/m.c"),
            format!("int main() {{ __builtin_puts(\"{lines}\"); }}"),
        );
    }
    folder
}

const COMPARE: &str = "compare old newer --build 'gcc m.c' --run ./a.out";

fn each_benchmark_has_a_row_and_the_gate_a_threshold() {
    let folder = suite_of_four();
    let found = json(&folder, &format!("{COMPARE} --save s.json"));
    let row = |it: &serde_json::Value| format!("{} {}", it["name"], it["verdict"]).replace('"', "");
    let rows: Vec<_> = found["benchmarks"].as_array().unwrap().iter().map(row).collect();
    assert_eq!(
        rows,
        [
            "BenchmarkSame equivalent",
            "BenchmarkWorse slower",
            "Benchmark_newer null",
            "Benchmark_old null"
        ]
    );
    assert!((number(&found["ratio"]) - 1.1f64.sqrt()).abs() < 1e-9);
    assert!(found["metric"] == "Go's own figures" && number(&found["peak_bytes"][1]) > 1e5);
    for (threshold, status) in [("", 1), ("=9", 1), ("=11", 0)] {
        folder.fail(
            &format!("codealign compare --load s.json --fail-on-regression{threshold}"),
            status,
        );
    }
    for format in ["text", "csv", "markdown", "html"] {
        let report = folder.run(&format!("codealign compare --load s.json --format {format}"));
        assert!(report.contains("BenchmarkWorse") && report.contains("newer"), "{format}");
    }
    let found = json(&folder, &format!(r"{COMPARE} --metric 'Worse 1 (?<value>\d+)'"));
    assert!((number(&found["ratio"]) - 1.1).abs() < 1e-9);
    assert!(
        folder.fail(&format!("codealign {COMPARE} --metric wall"), 2).contains("--ignore-output")
    );
}

fn saved_samples_merge() {
    let folder = suite_of_four();
    for seed in [1, 2] {
        json(&folder, &format!("{COMPARE} --seed {seed} --save {seed}.json"));
    }
    let merged = folder.run("codealign compare --load 1.json 2.json");
    assert!(
        merged.lines().any(|it| it.starts_with("over placements") && it.ends_with(" 12")),
        "{merged}"
    );
    assert!(folder.fail("codealign compare --load 1.json 1.json", 2).contains("same seed"));
    assert!(folder.fail("codealign bench --load 1.json", 2).contains("for `compare --load`"));
    folder.write(
        "newer/m.c",
        String::from_utf8(folder.read("newer/m.c")).unwrap().replace("110", "120"),
    );
    json(&folder, &format!("{COMPARE} --seed 3 --save 3.json"));
    assert!(folder.fail("codealign compare --load 1.json 3.json", 2).contains("changed"));
    assert!(folder.run("codealign compare --load comparison-2.json").starts_with("slower: newer"));
}

fn a_run_may_be_prepared_and_may_fail() {
    let folder =
        sides(&[("m.c", "#include <stdio.h>\nint main() { return remove(\"token\") ? 9 : 3; }")]);
    let compare = format!("{COMPARE} --prepare 'touch token'");
    assert!(folder.fail(&format!("codealign {compare}"), 2).contains("status 3"));
    assert!(json(&folder, &format!("{compare} --ignore-failure"))["ratio"].is_number());
    folder.write("newer/m.c", "int main() { return 4; }");
    assert!(
        folder
            .fail(&format!("codealign {compare} --ignore-failure"), 2)
            .contains("the first run had")
    );
    assert!(
        folder
            .fail(&format!("codealign {COMPARE} --prepare false"), 2)
            .contains("--prepare failed")
    );
}

fn messages_name_the_cause() {
    let folder = sides(&[("m.c", "#include <unistd.h>\nint main() { return usleep(100000); }")]);
    let said = folder.fail(&format!("codealign {COMPARE} --time 0.5"), 0);
    assert!(said.contains("--time 0.5 is too little"), "{said}");
    folder.write("a.s", "nop");
    for line in [COMPARE, "compile a.s -o a.o", "bench --kernel gcd"] {
        let ended = folder.command(&format!("codealign {line}")).env("TMPDIR", "missing").output();
        assert!(String::from_utf8_lossy(&ended.unwrap().stderr).contains("TMPDIR"), "{line}");
    }
}

fn names(found: &serde_json::Value) -> Vec<&str> {
    let rows = found["benchmarks"].as_array().unwrap().iter();
    rows.filter(|it| number(&it["ratio"]) > 0.0).map(|it| it["name"].as_str().unwrap()).collect()
}

fn google_benchmark_is_read() {
    let program = "#include <benchmark/benchmark.h>
        template <class A, class B> void Copy(benchmark::State &state) { A a = 0; for (auto _ : state) benchmark::DoNotOptimize(++a); }
        BENCHMARK_TEMPLATE(Copy, int, long)->Arg(8)->Iterations(1000)->Repetitions(2);
        BENCHMARK_MAIN();";
    let folder = sides(&[("m.cc", program)]);
    folder.run("g++ -c old/m.cc");
    for format in ["console", "json", "csv"] {
        let options =
            format!("--build 'g++ ../m.o -lbenchmark' --run './a.out --benchmark_format={format}'");
        let found = json(&folder, &format!("compare old newer {options}"));
        assert_eq!(names(&found), ["Copy<int, long>/8/iterations:1000/repeats:2"], "{format}");
    }
}

fn gos_testing_is_read() {
    let program = "package m\nimport \"testing\"\nvar sum int
        func BenchmarkSum(b *testing.B) { b.Run(\"all\", func(b *testing.B) { println(\"noise\"); for i := 0; i < b.N; i++ { sum += i } }) }";
    let folder = sides(&[("go.mod", "module m\ngo 1.19\n"), ("m_test.go", program)]);
    let build = "--build 'rm -f t; go test -c -o t'";
    let run = "--run './t -test.bench=. -test.benchtime=1000x -test.cpu=1'";
    let found = json(&folder, &format!("compare old newer {build} {run}"));
    assert_eq!(names(&found["as_built"]), ["BenchmarkSum/all"]);
}

fn a_users_host_runs_each_placed_module() {
    let folder = Folder::new();
    let host = python_host(51);
    folder.run(&format!("{host} compile portable.wat app.cwasm"));
    folder.write("host.sh", format!("cksum < \"$1\" >> log; exec {host} run \"$1\" sum:100"));
    let found = json(
        &folder,
        "bench app.cwasm --wasm portable.wat -p --preset=speed --run 'sh host.sh {cwasm}'",
    );
    assert!(
        found["results"][0]["ratio"].is_number()
            && number(&found["summary"][0]["text_ratio"]) < 1.0
    );
    assert!(crate::compare::variety(&folder)[0] >= 12);
    assert!(folder.fail("codealign bench app.cwasm", 2).contains("{cwasm}"));
    assert!(
        folder
            .fail("codealign bench app.cwasm --run 'sh host.sh app.cwasm'", 2)
            .contains("{cwasm}")
    );
}
