//! Counting, the stored profile, and what a profile may and may not change.

use crate::execution::run;
use crate::random;
use crate::support::{Folder, Suite, number, program, succeed, tool};
use codealign::Arch::{self, Aarch64, X86_64};
use codealign::wasmtime::{precompile, precompile_counting};
use codealign::{Policy, Profile};
use rand::Rng;
use std::collections::BTreeMap;
use std::fmt::Write;

pub fn add(suite: &mut Suite) {
    let both = [X86_64, Aarch64];

    suite.on(&both, "profiles::counts_equal_a_models", &[], counts_equal_a_models);
    suite.on(&both, "profiles::a_profile_is_only_advice", &[], a_profile_is_only_advice);
    suite.on(&both, "profiles::a_run_that_traps_is_counted", &[], a_run_that_traps_is_counted);
    suite.on(
        &both,
        "profiles::linked_objects_add_to_one_file",
        &["gcc"],
        linked_objects_add_to_one_file,
    );
    crate::tests!(
        suite,
        [],
        format_1_still_loads_and_matches,
        a_profile_survives_edits_and_other_cpus,
        bad_profiles_are_refused_and_nothing_is_lost,
        wasm_is_counted_however_it_ends,
        a_wasmtime_host_counts_in_memory_on_many_threads,
        people_get_answers,
        functions_that_never_ran_go_last_unpadded,
    );
}

pub fn load(folder: &Folder, name: &str) -> Profile {
    Profile::load(&folder.path(name)).unwrap()
}

pub fn counts_of(profile: &Profile, name: &str) -> Vec<u64> {
    profile
        .functions()
        .find(|(key, _)| key.name.as_deref() == Some(name))
        .unwrap_or_else(|| panic!("no {name}"))
        .1
        .to_vec()
}

/// A walk through a random graph, as CLIF and as a model that counts its own decisions.
fn counts_equal_a_models(arch: Arch) {
    const FACTOR: u64 = 6364136223846793005;
    let folder = Folder::new();
    let mut text = String::new();
    let mut expected = Vec::new();
    for seed in 0..25 {
        let mut rng = random::seeded(seed);
        let blocks = rng.random_range(4..12);
        let successors =
            |_| rand::seq::index::sample(&mut rng, blocks, [2, 2, 4][seed as usize % 3]).into_vec();
        let graph: Vec<_> = (0..blocks).map(successors).collect();
        writeln!(text, "function %f{seed}(i64, i64) -> i64 {{\nblock999(v0: i64, v1: i64):\n v2 = iconst.i64 {FACTOR}\n v3 = iconst.i64 1\n jump block0(v0, v1)").unwrap();
        for (block, next) in graph.iter().enumerate() {
            let [state, fuel, product, new, left, shift, high, choice] =
                [0, 1, 2, 3, 4, 5, 6, 7].map(|index| format!("v{}", 10 * block + 10 + index));
            writeln!(text, "block{block}({state}: i64, {fuel}: i64):\n {product} = imul {state}, v2\n {new} = iadd {product}, {fuel}\n {left} = isub {fuel}, v3").unwrap();
            writeln!(text, " brif {left}, block{0}, block998({new})\nblock{0}:", block + 100)
                .unwrap();
            writeln!(text, " {shift} = iconst.i64 {}\n {high} = ushr {new}, {shift}\n {choice} = ireduce.i32 {high}", 64 - next.len().ilog2()).unwrap();
            let to: Vec<_> =
                next.iter().map(|next| format!("block{next}({new}, {left})")).collect();
            match &to[..] {
                [zero, one] => writeln!(text, " brif {choice}, {one}, {zero}"),
                _ => writeln!(text, " br_table {choice}, {}, [{}]", to[3], to[..3].join(", ")),
            }
            .unwrap();
        }
        let mut block = 0;
        let mut state = seed;
        let mut counts = BTreeMap::<_, u64>::new();
        for fuel in (1..=500).rev() {
            state = state.wrapping_mul(FACTOR).wrapping_add(fuel);
            *counts.entry((block, if fuel > 1 { "goes on" } else { "ends" }, 0)).or_default() += 1;
            let choice = (state >> (64 - graph[block].len().ilog2())) as usize;
            *counts.entry((block, "chooses", choice)).or_default() += u64::from(fuel > 1);
            block = graph[block][choice];
        }
        writeln!(
            text,
            "block998(v4: i64):\n return v4\n}}\n; run: %f{seed}({seed}, 500) == {}",
            state as i64
        )
        .unwrap();
        expected.push(counts.into_values().chain([1]).collect::<Vec<_>>());
    }
    folder.write("walks.clif", text);
    assert_eq!(run(&folder, "walks.clif", arch, "-fprofile-generate=p"), "25 passed, 0 failed");
    let profile = load(&folder, "p");
    let sorted = |mut counts: Vec<u64>| {
        counts.retain(|&count| count > 0);
        counts.sort_unstable();
        counts
    };
    for (seed, expected) in expected.into_iter().enumerate() {
        assert_eq!(sorted(counts_of(&profile, &format!("f{seed}"))), sorted(expected), "{seed}");
    }
    // The same numbers on the wrong edges would not flow: each block must be left as often as it is entered.
    for seed in 0..3 {
        folder.run(&format!("codealign cfg walks.clif --function f{seed} --target {arch} -fprofile-use=p -fno-reorder-blocks -o g.dot"));
        let graph = String::from_utf8(folder.read("g.dot")).unwrap();
        let mut surplus = BTreeMap::<&str, i64>::new();
        for (from, rest) in graph.lines().filter_map(|line| line.trim().split_once(" -> ")) {
            let count = rest
                .split_once("label=\"")
                .map_or(0, |(_, it)| it.split('"').next().unwrap().parse().unwrap());
            *surplus.entry(from).or_default() -= count;
            *surplus.entry(rest.split([' ', ';']).next().unwrap()).or_default() += count;
        }
        let mut unbalanced: Vec<_> = surplus.into_values().filter(|&it| it != 0).collect();
        unbalanced.sort_unstable();
        assert_eq!(unbalanced, [-1, 1], "{graph}");
    }
}

fn a_profile_is_only_advice(arch: Arch) {
    let folder = Folder::new();
    let mut rng = random::seeded(5);
    folder.write("random.clif", program("features.clif") + &random::program(&mut rng, 12));
    let expected = run(&folder, "random.clif", arch, "");
    assert_eq!(run(&folder, "random.clif", arch, "-fprofile-generate=true --preset=fit"), expected);
    let counted = load(&folder, "true");
    let wrong: [&mut dyn FnMut() -> u64; 3] =
        [&mut || rng.random::<u64>() >> rng.random_range(0..64), &mut || u64::MAX, &mut || 0];
    for (name, count) in ["random", "saturated", "zero"].into_iter().zip(wrong) {
        let mut profile = Profile::default();
        counted
            .functions()
            .for_each(|(key, _)| profile.add(&key, (0..key.counters).map(|_| count())).unwrap());
        folder.write(name, profile.to_bytes());
    }
    for name in
        ["true", "random", "saturated", "zero", "saturated -fprofile-use=saturated --preset=gcc"]
    {
        assert_eq!(
            run(
                &folder,
                "random.clif",
                arch,
                &format!("--preset=fit --strict -fprofile-use={name}")
            ),
            expected,
            "{name}"
        );
    }
}

fn a_run_that_traps_is_counted(arch: Arch) {
    let folder = Folder::new();
    for runs in 1..=2 {
        folder.fail(&format!("codealign run traps.clif --target {arch} -fprofile-generate=p"), 1);
        assert_eq!(counts_of(&load(&folder, "p"), "checked")[0], 3 * runs);
    }
}

fn linked_objects_add_to_one_file(arch: Arch) {
    let folder = Folder::new();
    folder.write("other.clif", program("loops.clif").replace("function %", "function %other_"));
    let main = "#include <stdlib.h>\nlong sum(long *, long), other_sum(long *, long), v[9];\nint main(void) { sum(v, 9); other_sum(v, 4); exit(0); }";
    folder.write("main.c", main);
    let count_to = |file: &str| {
        for name in ["loops", "other"] {
            folder.run(&format!(
                "codealign compile {name}.clif --target {arch} -fprofile-generate={} -o {name}.o",
                folder.path(file).display()
            ));
        }
        folder.link_and_run(arch, "gcc", "main.c loops.o other.o");
    };
    let sorted = |name| {
        let mut counts = counts_of(&load(&folder, "p"), name);
        counts.sort_unstable();
        counts
    };
    count_to("p");

    count_to("p");
    assert_eq!(
        (sorted("sum"), sorted("other_sum"), sorted("dot")),
        (vec![2, 2, 16], vec![2, 2, 6], vec![])
    );
    folder.run(&format!(
        "codealign compile loops.clif --target {arch} -fprofile-use=p --strict --report r.json"
    ));
    assert_eq!(
        ["profiled_functions", "stale_functions"].map(|key| number(&folder.json("r.json")[key])),
        [3.0, 3.0]
    );

    count_to("main.c");
    assert_eq!(folder.read("main.c"), main.as_bytes());
    count_to("each-%p");
    assert_eq!(succeed(&mut folder.shell("ls each-[0-9]* | wc -l")).trim(), "1");
    folder.run(&format!("{} -shared -Wl,-z,text loops.o -o libloops.so", tool(arch, "gcc")));
}

fn format_1_still_loads_and_matches() {
    let folder = Folder::new();
    assert_eq!(counts_of(&load(&folder, "loops-1.profile"), "sum"), [1, 1, 8]);

    folder.run("codealign compile loops.clif --target x86_64 -fprofile-use=loops-1.profile --report r.json");
    assert_eq!(folder.json("r.json")["profiled_functions"], 3);
}

fn a_profile_survives_edits_and_other_cpus() {
    let folder = Folder::new();
    let text = random::program(&mut random::seeded(2), 8);
    folder.write("old.clif", &text);
    folder.write("new.clif", program("loops.clif") + &text.replace("%f7", "%renamed"));
    folder.run("codealign run old.clif -fprofile-generate=p");
    folder.run("codealign compile new.clif -march=native -fprofile-use=p --report r.json");
    assert_eq!(
        ["profiled_functions", "stale_functions"].map(|key| number(&folder.json("r.json")[key])),
        [8.0, 0.0]
    );
}

fn bad_profiles_are_refused_and_nothing_is_lost() {
    let folder = Folder::new();
    let good = folder.read("loops-1.profile");
    folder.write("short", &good[..good.len() - 8]);
    folder.write("changed", [&good[..good.len() - 1], &[9]].concat());
    folder.write("later", [&good[..8], &[3], &good[9..]].concat());
    for (file, cause) in [
        ("short", "cut short"),
        ("changed", "checksum"),
        ("later", "format is 3"),
        ("loops.c", "not a codealign profile"),
    ] {
        let before = folder.read(file);
        assert!(
            folder
                .fail(&format!("codealign compile loops.clif -fprofile-use={file} -S"), 2)
                .contains(cause)
        );
        assert!(
            folder
                .fail(&format!("codealign run features.clif -fprofile-generate={file}"), 2)
                .contains(cause)
        );
        assert_eq!(folder.read(file), before);
    }
    let foreign = "codealign compile traps.clif -fprofile-use=loops-1.profile -o t.o";
    assert!(folder.fail(foreign, 0).contains("matches no function"));
    folder.fail(&format!("{foreign} --strict"), 2);
    folder.fail("codealign compile loops.clif -fprofile-use=loops-1.profile -o loops-1.profile", 2);
    assert!(
        folder
            .fail("codealign compile runtime.wat -fprofile-generate=p -o r.cwasm", 2)
            .contains("no other could load it")
    );
    assert!(
        folder
            .fail("codealign compile loops.clif --target alpha -fprofile-generate=p -o a.o", 2)
            .contains("no counting probe")
    );
    assert_eq!(folder.read("loops-1.profile"), good);
}

pub const PRINT_AND_SPIN: &str = "(drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 16))) (loop $ever (br $ever))";

pub fn counting_module(ending: &str) -> String {
    format!(
        r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
          (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
          (memory (export "memory") 1) (data (i32.const 0) "\08\00\00\00\01\00\00\00\n")
          (func $main (export "_start") (local $n i32)
            (loop $again (br_if $again (i32.ne (local.tee $n (i32.add (local.get $n) (i32.const 1))) (i32.const 100))))
            {ending}))"#
    )
}

fn wasm_is_counted_however_it_ends() {
    let folder = Folder::new();
    for (index, (ending, status)) in
        [("", 0), ("(call $exit (i32.const 7))", 7), ("unreachable", 1)].into_iter().enumerate()
    {
        folder.write("m.wat", counting_module(ending));
        folder.fail(&format!("codealign run m.wat -fprofile-generate=p{index}"), status);
        assert!(
            counts_of(&load(&folder, &format!("p{index}")), "main")
                .iter()
                .any(|&count| count >= 99),
            "{ending}"
        );
    }
    folder.write("m.wat", counting_module(PRINT_AND_SPIN));
    let mut child = folder
        .command("codealign run m.wat -fprofile-generate=stopped")
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    succeed(&mut folder.shell(&format!("kill {}", child.id())));
    assert!(!child.wait().unwrap().success());
    assert!(counts_of(&load(&folder, "stopped"), "main").contains(&99));
}

fn a_wasmtime_host_counts_in_memory_on_many_threads() {
    let text = r#"(module (func $steps (export "steps") (param $n i64) (result i64) (local $steps i64)
        (loop $again
          (local.set $n (if (result i64) (i64.eqz (i64.and (local.get $n) (i64.const 1)))
            (then (i64.shr_u (local.get $n) (i64.const 1)))
            (else (i64.add (i64.mul (local.get $n) (i64.const 3)) (i64.const 1)))))
          (local.set $steps (i64.add (local.get $steps) (i64.const 1)))
          (br_if $again (i64.ne (local.get $n) (i64.const 1))))
        (local.get $steps)))"#;
    let config = wasmtime::Config::new();
    let wasm = wat::parse_str(text).unwrap();
    let engine = wasmtime::Engine::new(&config).unwrap();
    let work = |module: &wasmtime::Module, times| {
        let mut store = wasmtime::Store::new(&engine, ());
        let steps = wasmtime::Instance::new(&mut store, module, &[])
            .unwrap()
            .get_typed_func::<i64, i64>(&mut store, "steps")
            .unwrap();
        (0..times).for_each(|_| assert_eq!(steps.call(&mut store, 27).unwrap(), 111));
    };
    let (compiled, counters) = precompile_counting(&config, &wasm, &Policy::default()).unwrap();
    let counting = compiled.module(&engine).unwrap();
    work(&counting, 1);
    let mut counts = counts_of(&counters.profile(), "steps");
    counts.sort_unstable();
    assert_eq!(counts, [1, 1, 41, 70, 110]);
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| work(&counting, 5000))));
    // Threads may lose each other's counts, but not all of them.
    assert!((1000..=20_001).contains(&counts_of(&counters.profile(), "steps")[0]));
    let guided = precompile(
        &config,
        &wasm,
        &"--preset=fit".parse::<Policy>().unwrap().with_profile(counters.profile()),
    )
    .unwrap();
    assert_eq!(
        guided.report.coverage.profile().map(|it| (it.profiled_functions, it.stale_functions)),
        Some((1, 0))
    );
    // SAFETY: the bytes were just compiled.
    work(&unsafe { wasmtime::Module::deserialize(&engine, &guided.bytes) }.unwrap(), 1);
}

fn people_get_answers() {
    let folder = Folder::new();
    let flags = "loops.clif --target x86_64 -fprofile-use=loops-1.profile";
    let audit = crate::audit::audit(&folder, &format!("{flags} -malign-loops=5"));
    assert_eq!(
        (&audit["hot_functions"][0]["function"], &audit["hot_padding"][0]["runs"]),
        (&"sum".into(), &1.into())
    );
    folder.run(&format!("codealign cfg {flags} -o g.dot"));
    assert!(
        String::from_utf8(folder.read("g.dot")).unwrap().contains("constraint=false, label=\"8\"")
    );
    assert!(folder.run(&format!("codealign explain {flags}")).contains("matches 3 functions"));
    folder.run(&format!("codealign compile {flags} -fprofile-use=loops-1.profile --report r.json"));
    assert_eq!(folder.json("r.json")["taken_branches"], 16);
}

fn functions_that_never_ran_go_last_unpadded() {
    let folder = Folder::new();
    let functions: Vec<_> = program("loops.clif").split("function").map(str::to_owned).collect();
    folder.write(
        "reversed.clif",
        format!("function{}function{}function{}", functions[3], functions[2], functions[1]),
    );
    for (flags, is_padded) in [
        ("--preset=gcc", false),
        ("--preset=llvm", false),
        ("--preset=fit", false),
        ("-malign-loops=6", true),
    ] {
        folder.run(&format!("codealign compile reversed.clif --target x86_64 {flags} -fprofile-use=loops-1.profile -o r.o --report r.json"));
        let report = folder.json("r.json");
        assert_eq!(report["by_function"][0]["name"], "sum");
        assert_eq!(
            report["by_function"][2]["pads"].to_string().contains("loop"),
            is_padded,
            "{flags}"
        );
    }
}
