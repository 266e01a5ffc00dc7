//! `bench` and `tune` run, check answers and report. Nothing here depends on a time.

use crate::support::{Folder, Suite, number, repository};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use serde_json::Value;

pub fn add(suite: &mut Suite) {
    suite.on(
        &[X86_64, Aarch64, Alpha],
        "bench::every_kernel_gives_its_answer",
        &[],
        every_kernel_gives_its_answer,
    );
    crate::tests!(
        suite,
        [],
        a_run_reports_every_arm,
        samples_are_saved_merged_and_judged,
        bad_kernels_are_named,
        other_targets_get_sizes_only,
        a_sweep_covers_the_line,
        tune_keeps_to_the_size_limit,
        a_module_writes_only_where_it_is_let,
    );
}

fn json(folder: &Folder, line: &str) -> Value {
    serde_json::from_str(&folder.run(&format!("codealign {line} --format json"))).unwrap()
}

fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a Value> {
    rows.as_array().unwrap().iter().map(|row| &row[key]).collect()
}

fn every_kernel_gives_its_answer(arch: Arch) {
    let folder = Folder::new();
    let mut scalar = 0;
    for path in
        std::fs::read_dir(repository("bench-kernels")).unwrap().map(|entry| entry.unwrap().path())
    {
        let line =
            format!("codealign run '{}' --target {arch} --preset=fit --strict", path.display());
        if path.extension().unwrap() == "clif" {
            assert_eq!(folder.run(&line), "1 passed, 0 failed\n");
            scalar += 1;
        } else if crate::support::is_host(arch) {
            folder.run(&line);
        }
    }
    assert!(scalar >= 10);
}

fn a_run_reports_every_arm() {
    let folder = Folder::new();
    let report = json(
        &folder,
        "bench --kernel gcd --kernel sieve -p '' -p -malign-loops=6 -p=-O2 --time 0 --seed 7",
    );
    let results = &report["results"];
    assert_eq!(column(results, "kernel"), ["gcd", "gcd", "gcd", "sieve", "sieve", "sieve"]);
    assert_eq!(column(&report["summary"], "policy"), ["-malign-loops=6", "-O2", "control"]);
    assert_eq!(column(results, "identical"), [false, true, true, false, true, true]);
    assert_eq!((&results[1]["ratio"], &results[1]["verdict"]), (&1.0.into(), &"equivalent".into()));
    assert!(number(&results[0]["ci"][0]) < number(&results[0]["ratio"]));
    assert!(number(&results[0]["padding_bytes"]) > number(&results[2]["padding_bytes"]));
    assert_eq!(report["seeds"][0], 7);
}

fn samples_are_saved_merged_and_judged() {
    let folder = Folder::new();
    folder.write("<b>.clif", "function %f(i64) -> i64 {\nblock0(v0: i64):\n return v0\n}");
    for seed in 1..=2 {
        folder.run(&format!("codealign bench '<b>.clif' --entry '%f(3) == 3' --time 0 --seed {seed} --save {seed}.json"));
    }
    let one = json(&folder, "bench --load 1.json");
    let both = json(&folder, "bench --load 1.json 2.json");
    assert_eq!([&one["results"][0]["units"], &both["results"][0]["units"]], [6, 12]);
    assert!(folder.fail("codealign compare --load 1.json", 2).contains("for `bench --load`"));
    assert!(folder.fail("codealign bench --load 1.json 1.json", 2).contains("same seed"));
    assert!(folder.fail("codealign bench --load 1.json -o 1.json", 2).contains("would replace"));
    assert!(
        folder.run("codealign bench --load 1.json --format html").contains(">&lt;b&gt;</text>")
    );
    assert!(
        folder.run("codealign bench --load 1.json --format csv").contains("\n<b>,'--preset=fit,")
    );

    // These were saved by the first release, with `--handicap 50`.
    assert_eq!(json(&folder, "bench --load samples-1.json")["results"][0]["verdict"], "slower");
    folder.fail("codealign bench --load samples-1.json --fail-on-regression", 1);
    let same = "codealign bench --kernel gcd --kernel hash -p '' --time 0 --fail-on-regression";
    assert!(folder.fail(same, 2).contains("compared nothing"));
    assert!(
        folder.fail("codealign bench --load 1.json samples-1.json", 2).contains("policies changed")
    );
}

fn bad_kernels_are_named() {
    let folder = Folder::new();
    let clif = |body: &str| {
        format!(
            "function %f() -> i64 {{\nblock0:\n v0 = iconst.i64 8\n{body}\n}}\n; run: %f() == 1"
        )
    };
    let wat = |body: &str| format!("(module (func (export \"_start\") {body}))");
    folder.write("silent.stdout.expected", "hello\n");
    for (file, text, expected) in [
        ("wrong.clif", clif("return v0"), "a wrong answer"),
        ("traps.clif", clif("trap user1"), "trapped"),
        ("crashes.clif", clif("v1 = load.i64 v0\n return v1"), "crashed"),
        ("spins.clif", clif("jump block1\nblock1:\n jump block1"), "did not end within 1 s"),
        ("idle.clif", clif("return v0").replace("; run", "; no"), "--entry"),
        ("traps.wat", wat("unreachable"), "unreachable"),
        ("spins.wat", wat("(loop br 0)"), "did not end within 1 s"),
        ("silent.wat", wat(""), "not the expected one"),
    ] {
        folder.write(file, text);
        let message = folder.fail(&format!("codealign bench {file} --time 0 --timeout 1"), 2);
        assert!(
            message.starts_with(&format!("error: {file}: "))
                && message.contains(expected)
                && message.lines().count() == 1,
            "{message}"
        );
    }
}

fn a_module_writes_only_where_it_is_let() {
    let folder = Folder::new();
    folder.write(
        "unlink.wat",
        r#"(module (import "wasi_snapshot_preview1" "path_unlink_file" (func $unlink (param i32 i32 i32) (result i32)))
             (memory (export "memory") 1) (data (i32.const 0) "notes")
             (func (export "_start") (drop (call $unlink (i32.const 3) (i32.const 0) (i32.const 5)))))"#,
    );
    folder.write("notes", "");
    for (line, survives) in [("bench", true), ("tune", true), ("bench --dir .", false)] {
        folder.run(&format!("codealign {line} unlink.wat --time 0"));
        assert_eq!(folder.path("notes").exists(), survives, "{line}");
    }
}

fn other_targets_get_sizes_only() {
    let folder = Folder::new();
    let line = "bench --kernel gcd --target alpha -p -malign-loops=6";
    assert!(folder.run(&format!("codealign {line}")).contains("emulator"));
    let report = json(&folder, line);
    assert_eq!(report["results"][0].get("ratio"), Some(&Value::Null));
    assert!(number(&report["summary"][0]["text_ratio"]) > 1.0);
    assert!(
        folder
            .fail(&format!("codealign {line} --fail-on-regression"), 2)
            .contains("examined nothing")
    );
}

fn a_sweep_covers_the_line() {
    let folder = Folder::new();
    let line = "bench --sweep --kernel gcd -p '' --time 0";
    let sweep = json(&folder, line);
    let offsets = sweep["offsets"].as_array().unwrap();
    let ratios = sweep["series"][0]["ratios"].as_array().unwrap();
    assert!(number(offsets.last().unwrap()) >= 60.0 && offsets.len() == ratios.len());
    assert!(folder.run(&format!("codealign {line} -o sweep.svg")).contains("worst over best"));
    assert_eq!(
        String::from_utf8(folder.read("sweep.svg")).unwrap().matches("<title>offset").count(),
        offsets.len()
    );
}

fn tune_keeps_to_the_size_limit() {
    let folder = Folder::new();
    let tuning = json(&folder, "tune --kernel gcd --time 0 --max-growth 5");
    let ratios = column(&tuning["trials"], "text_ratio");
    assert!(!ratios.is_empty() && ratios.into_iter().all(|ratio| number(ratio) <= 1.05));
    let is_confirmed =
        tuning["confirmation"]["summary"][0]["verdict"].as_str().unwrap() == "faster";
    assert_eq!(tuning["flags"].is_string(), is_confirmed);
    assert!(
        folder
            .run("codealign tune --kernel gcd --time 0 --max-growth -90")
            .contains("nothing beats stock")
    );
}
