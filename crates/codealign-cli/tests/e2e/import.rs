//! `profile import` and `--perf`, on recordings of a host that knows nothing of us.

use crate::audit::audit;
use crate::support::{Folder, Suite, number};
use crate::wheels::{python_host, wheel};

pub fn add(suite: &mut Suite) {
    let needs = [&*wheel("51").display().to_string(), "python3", "perf"];
    crate::tests!(
        suite,
        needs,
        samples_find_the_hot_ways_in_any_layout,
        samples_of_another_file_are_refused,
        a_perf_map_finds_bytes_that_were_loaded,
    );
}

/// Case `hot` of a table of twelve runs 63 times in 64. All cases look alike, so only a run can tell.
fn module(hot: u32) -> String {
    let work = "(local.set $x (i32.xor (i32.mul (local.get $x) (local.get $x)) (i32.rotl (local.get $n) (local.get $x))))";
    let mut cases = format!(
        "(br_table 0 1 2 3 4 5 6 7 8 9 10 11 (select (i32.const {hot}) (i32.rem_u (local.get $n) (i32.const 12)) (i32.and (local.get $n) (i32.const 63))))"
    );
    for case in 0..12 {
        cases = format!(
            "(block {cases}) (local.set $x (i32.add (local.get $x) (i32.const {case}))) {} (br $next)",
            work.repeat(5)
        );
    }
    format!(
        r#"(module (func $idle (export "idle") (param i32) (result i32) (if (local.get 0) (then (return (i32.const 1)))) (i32.const 2))
          (func $spin (export "spin") (param $n i32) (result i32) (local $x i32)
            (loop $top (block $next {cases}) (br_if $top (local.tee $n (i32.sub (local.get $n) (i32.const 1))))) (local.get $x)))"#
    )
}

fn compiled(hot: u32) -> Folder {
    let folder = Folder::new();
    folder.write("m.wat", module(hot));
    folder.run(&format!("{} compile m.wat m.cwasm", python_host(51)));
    folder
}

fn record(folder: &Folder, arguments: &str) {
    let host = python_host(51);
    folder.run(&format!("perf record -N -q -e cpu-clock:u -F 10000 -o perf.data {host} run {arguments} spin:30000000"));
}

/// The jumps through the table that 6,400 turns would make, under these flags.
fn dispatches(folder: &Folder, flags: &str) -> f64 {
    folder.run(&format!("codealign compile m.cwasm --wasm m.wat --preset=speed {flags} --weigh-by counted --strict --report r.json -o fast.cwasm"));
    number(&folder.json("r.json")["dispatches"])
}

fn samples_find_the_hot_ways_in_any_layout() {
    let folder = compiled(7);
    folder.run("codealign run m.wat --invoke 'spin(6400)' -fprofile-generate=counted");
    assert_eq!(dispatches(&folder, ""), 6400.0);
    // From the second round on, the hot case no longer goes through the table.
    for file in ["m.cwasm", "fast.cwasm", "fast.cwasm"] {
        record(&folder, file);
        folder.run(&format!("codealign profile import perf.data {file} --wasm m.wat -o sampled"));
        assert_eq!(
            audit(&folder, &format!("{file} --perf perf.data"))["hot_functions"][0]["function"],
            "spin"
        );
        assert!(dispatches(&folder, "-fprofile-use=sampled") <= 100.0, "{file}");
        assert_eq!(folder.json("r.json")["profile_coverage"], 1.0);
    }
    // What has no samples is unknown, and not cold.
    let profile = codealign::Profile::load(&folder.path("sampled")).unwrap();
    let [(key, counts)] = &Vec::from_iter(profile.functions())[..] else { panic!("{profile:?}") };
    assert!(key.name.as_deref() == Some("spin") && !counts.contains(&0));
    folder.run("codealign profile merge sampled counted -o both");
    assert!(dispatches(&folder, "-fprofile-use=both") <= 100.0);
}

fn samples_of_another_file_are_refused() {
    let folder = compiled(7);
    record(&folder, "m.cwasm");
    let refusal = |file: &str| {
        folder.fail(&format!("codealign profile import perf.data {file} --wasm m.wat -o p"), 2)
    };
    folder.run("cp m.cwasm stock.cwasm");
    let said = refusal("stock.cwasm");
    assert!(
        said.contains("none of the recording's samples") && said.contains("/m.cwasm"),
        "{said}"
    );
    let said = folder.fail("codealign audit m.cwasm --preset=speed --perf perf.data", 2);
    assert!(said.contains("the policy changes it"), "{said}");
    folder.run("codealign compile stock.cwasm -align-all-blocks=10 -o m.cwasm");
    assert!(refusal("m.cwasm").contains("another size"));
    folder.run("codealign compile stock.cwasm --preset=speed -fshuffle-blocks=1 -o m.cwasm");
    assert!(refusal("m.cwasm").contains("starts of its instructions"));
    assert!(!folder.path("p").exists());
    assert!(
        folder
            .fail("codealign profile import perf.data stock.cwasm -o m.wat", 2)
            .contains("not replaced")
    );
}

fn a_perf_map_finds_bytes_that_were_loaded() {
    let folder = compiled(3);
    let host = r#"import os, shutil, wasmtime
config = wasmtime.Config()
config.profiler = "perfmap"
store = wasmtime.Store(wasmtime.Engine(config))
module = wasmtime.Module.deserialize(store.engine, open("m.cwasm", "rb").read())
wasmtime.Instance(store, module, []).exports(store)["spin"](store, 30000000)
shutil.move(f"/tmp/perf-{os.getpid()}.map", ".")
"#;
    folder.write("host.py", host);
    record(&folder, "");
    folder.run("cp m.cwasm renamed.cwasm");
    let said = folder.fail("codealign explain m.wat -fprofile-use", 2);
    assert!(said.contains("default.profile"), "{said}");
    let import = "codealign profile import perf.data renamed.cwasm --wasm m.wat";
    folder.run(import);
    folder.run("codealign run m.wat --invoke 'spin(6400)' -fprofile-generate=counted");
    assert!(dispatches(&folder, "-fprofile-use") <= 100.0);

    // The counts in a file that was not named are kept.
    folder.run("codealign profile merge default.profile counted -o both");
    folder.run("cp counted default.profile");
    folder.run(import);
    assert_eq!(folder.read("default.profile"), folder.read("both"));
    assert!(
        folder
            .fail("codealign profile import perf.data fast.cwasm --wasm m.wat", 2)
            .contains("perf map describes other code")
    );
}
