//! What real hosts bring: components, their own settings, and policies for some functions only.

use crate::plugin::{define, jit};
use crate::support::{Folder, Suite, number, program};
use codealign::wasmtime::{Recording, precompile};
use codealign::{AlignedModule, Detail, Pass, Policy, Reason};
use cranelift_codegen::ir::Block;
use cranelift_module::{FuncId, Module as _};
use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use wasmtime::{Config, Engine, Module};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        a_component_goes_through_every_command,
        a_cwasm_loads_in_the_engine_that_it_was_made_for,
        the_hosts_config_works_as_in_stock,
        the_hosts_cache_is_used,
        a_guess_does_not_undo_a_branch_hint,
        a_policy_or_weights_by_id,
        a_service_can_be_run_and_timed,
        each_wasmtime_option_acts_or_is_refused,
        other_compilers_work_only_as_stock,
        a_what_if_on_a_cwasm_is_exact,
        twins_may_be_treated_differently,
        counting_code_stays_in_this_process
    );
    crate::tests!(suite, ["clang-19", "llvm-dwarfdump-19"], debug_scopes_stay_sound);
    crate::tests!(suite, ["gcc"], a_glob_confines_flags, two_globs_ask_for_what_neither_does_alone);
}

fn module() -> Vec<u8> {
    wat::parse_str(program("runtime.wat")).unwrap()
}

fn fit() -> Policy {
    "--preset=fit --strict".parse().unwrap()
}

fn a_component_goes_through_every_command() {
    let folder = Folder::new();
    folder.run("codealign run component.wat -fprofile-generate=p");
    assert_eq!(folder.run("codealign run component.wat --preset=fit -fprofile-use=p --strict --invoke 'triangle(4)'"), "10\n");
    folder.run("codealign compile component.wat -fshuffle-blocks=1 -fprofile-use=p -o c.cwasm --report r.json");
    assert_eq!(folder.json("r.json")["profiled_functions"], 2);
    // SAFETY: the file was just compiled.
    unsafe {
        wasmtime::component::Component::deserialize(&Engine::default(), folder.read("c.cwasm"))
    }
    .unwrap();
    assert_eq!(crate::audit::audit(&folder, "component.wat")["loops"], 1);
    assert!(folder.run("codealign explain component.wat -fprofile-use=p").contains("2 functions"));
    assert!(folder.run("codealign tune component.wat --time 0").contains("stock"));
    assert!(folder.run("codealign cfg component.wat").contains("triangle"));
    assert!(folder.run("codealign diff component.wat -b -malign-loops=6").contains("triangle"));
    assert!(
        folder.run("codealign bench component.wat --time 0 -p -fprofile-use=p").contains("control")
    );
}

fn a_cwasm_loads_in_the_engine_that_it_was_made_for() {
    let folder = Folder::new();
    let loads = |options: &str, config: &Config| {
        folder.run(&format!("codealign compile runtime.wat --preset=fit {options} -o r.cwasm"));
        // SAFETY: the file was just compiled.
        unsafe { Module::deserialize(&Engine::new(config).unwrap(), folder.read("r.cwasm")) }
            .is_ok()
    };
    let epochs = Config::new().epoch_interruption(true).clone();
    assert!(loads("--wasmtime '-W epoch-interruption=y'", &epochs) && !loads("", &epochs));
    let text = |cpu: &str| {
        folder.write(
            "count.wat",
            "(module (func (export \"f\") (param i64) (result i64) (i64.clz (local.get 0))))",
        );
        folder.run(&format!("codealign compile count.wat --target x86_64 -march={cpu} -S"))
    };
    assert!(text("x86-64-v3").contains("lzcnt") && !text("x86-64-v2").contains("lzcnt"));
    assert!(folder.fail("codealign compile runtime.wat -march=z80 -S", 2).contains("x86-64-v3"));
    assert!(
        folder
            .fail("codealign compile runtime.wat --wasmtime '-W nonsense' -S", 2)
            .contains("nonsense")
    );
}

/// Each section's name and contents, but for those that only describe the file.
fn loaded_sections(cwasm: &[u8]) -> Vec<(String, Vec<u8>)> {
    use object::{Object, ObjectSection, SectionKind};
    let file = object::File::parse(cwasm).unwrap();
    assert!(file.symbols().next().is_none() || file.section_by_name(".wasmtime.addrmap").is_none());
    let sections = file.sections().filter(|it| it.kind() != SectionKind::Metadata);
    sections.map(|it| (it.name().unwrap().into(), it.data().unwrap().into())).collect()
}

fn the_hosts_config_works_as_in_stock() {
    let changes: [fn(&mut Config) -> &mut Config; 11] = [
        |config| config.debug_symbols(false),
        |config| config.debug_info(true),
        |config| config.consume_fuel(true),
        |config| config.epoch_interruption(true),
        |config| config.signals_based_traps(false),
        |config| config.generate_address_map(false),
        |config| config.native_unwind_info(false),
        |config| config.parallel_compilation(false),
        |config| config.compiler_inlining(wasmtime::Inlining::Yes),
        |config| config.cranelift_regalloc_algorithm(wasmtime::RegallocAlgorithm::SinglePass),
        |config| config.allocation_strategy(wasmtime::InstanceAllocationStrategy::pooling()),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let config = change(&mut Config::new()).clone();
        let wasm = module();
        let engine = Engine::new(&config).unwrap();
        let mut recording = Recording::new(&config, &wasm).unwrap();
        let stock = engine.precompile_module(&wasm).unwrap();
        let unchanged = recording.precompile(&Policy::default(), Detail::Pads).unwrap().bytes;
        if engine.get_debug_info() {
            // Wasmtime gives each compilation's DWARF another file name.
            assert!(crate::support::text_of(&unchanged) == crate::support::text_of(&stock));
        } else if engine.get_debug_symbols() && engine.get_generate_address_map() {
            assert!(unchanged == stock, "{index}");
        } else {
            assert!(loaded_sections(&unchanged) == loaded_sections(&stock), "{index}");
        }
        let compiled = recording
            .finish(&"-fshuffle-blocks=1".parse().unwrap(), Detail::Pads)
            .unwrap_or_else(|error| panic!("{index}: {error}"));
        assert_eq!(
            compiled.report.warnings().count(),
            usize::from(engine.get_debug_info()),
            "{index}"
        );
        assert!(
            compiled.report.functions.iter().any(|function| function.name.ends_with("divide")),
            "{index}"
        );
        assert_eq!(
            crate::wasm::observe(&engine, &compiled.bytes),
            crate::wasm::observe(&engine, &stock),
            "{index}"
        );
    }

    let clif = |compile: &dyn Fn(&Config)| {
        let folder = Folder::new();
        compile(Config::new().emit_clif(&folder.path("")));
        folder.read("wasm[0]--function[1]--divide.clif")
    };
    let stock = clif(&|config| drop(Engine::new(config).unwrap().precompile_module(&module())));
    assert!(clif(&|config| drop(precompile(config, &module(), &fit()).unwrap())) == stock);
}

#[derive(Debug, Default)]
struct Cache(Mutex<HashMap<Vec<u8>, Vec<u8>>>, Mutex<usize>);

impl wasmtime::CacheStore for Cache {
    fn get(&self, key: &[u8]) -> Option<Cow<'_, [u8]>> {
        self.0
            .lock()
            .unwrap()
            .get(key)
            .cloned()
            .map(Cow::Owned)
            .inspect(|_| *self.1.lock().unwrap() += 1)
    }

    fn insert(&self, key: &[u8], value: Vec<u8>) -> bool {
        self.0.lock().unwrap().insert(key.into(), value).is_none()
    }
}

fn the_hosts_cache_is_used() {
    let cache = Arc::new(Cache::default());
    let wasm = module();
    let mut config = Config::new();
    let expected = precompile(&config, &wasm, &fit()).unwrap().bytes;
    let given = Recording::with_cache(&config, &wasm, cache.clone()).unwrap();
    assert!(given.finish(&fit(), Detail::Sizes).unwrap().bytes == expected);
    config.enable_incremental_compilation(cache.clone()).unwrap();
    assert!(precompile(&config, &wasm, &fit()).unwrap().bytes == expected);
    assert!(*cache.1.lock().unwrap() >= 5);
}

fn a_guess_does_not_undo_a_branch_hint() {
    let folder = Folder::new();
    // Whichever way the model leans, one of each pair of hints says otherwise.
    let branches = [
        "(if (then (call $yes)) (else (call $no)))",
        "(if (then (call $yes) (return))) (call $no)",
        "(br_if $true) (call $no) (return)) (call $yes) (block",
    ];
    for (target, branch) in
        ["x86_64", "aarch64"].into_iter().flat_map(|it| branches.map(|branch| (it, branch)))
    {
        for (hint, likely) in [("00", "no"), ("01", "yes")] {
            let function = format!(
                r#"(func $g (param i32) (block $true (local.get 0) (@metadata.code.branch_hint "\{hint}") {branch}))"#
            );
            folder.write("hint.wat", format!("(module {function} (func $yes) (func $no))"));
            let listing = folder.run(&format!("codealign compile hint.wat --target {target} --preset=fit --wasmtime '-W branch-hinting=y' -S"));
            let first = listing.lines().find(|line| line.contains("call ") || line.contains("bl "));
            assert!(
                first.is_some_and(|line| line.ends_with(likely)),
                "{branch}, {hint}: {listing}"
            );
        }
    }
}

fn a_policy_or_weights_by_id() {
    let (program, inner) = jit(&program("loops.clif"));
    let mut module = AlignedModule::new(inner, "-falign-functions=16 -ffit-loops".parse().unwrap())
        .unwrap()
        .with_detail(Detail::Pads);
    module.set_policy(FuncId::from_u32(1), &"-falign-functions=256".parse().unwrap()).unwrap();
    module.set_weights(
        FuncId::from_u32(2),
        [(0, 9), (1, 0), (2, 9)].map(|(block, count)| (Block::from_u32(block), count)),
    );
    let compiled = define(&program, &mut module);
    module.finalize_definitions().unwrap();
    assert_eq!(module.get_finalized_function(FuncId::from_u32(1)).addr() % 256, 0);
    assert!(
        compiled[2].buffer.alignment == 16
            && compiled[2].buffer.get_srclocs_sorted().iter().all(|range| range.loc.is_default())
    );
    assert_eq!(module.report().functions[2].loop_decisions[0].reason, Reason::Cold);
    assert!(module.report().to_string().contains("functions: 3"));
}

fn two_globs_ask_for_what_neither_does_alone() {
    let folder = Folder::new();
    let straight =
        |name| format!("function %{name}(i64) -> i64 {{\nblock0(v0: i64):\nreturn v0\n}}\n");
    folder.write("straight.clif", ["aa", "ab", "bb"].map(straight).concat());
    // GCC aligns no function under `-Os`.
    for base in ["", "--preset=fit"] {
        let flags = format!("{base} -Os --for=a* --preset=gcc --for=*b -O2 --target x86_64");
        folder.run(&format!("codealign compile straight.clif {flags} --strict -o straight.o"));
        let symbols = folder.run("nm straight.o");
        assert!(symbols.contains("0000000000000010 T ab"), "{symbols}");
    }

    let elided = |flags: &str| {
        folder
            .run(&format!("codealign compile loops.clif --target x86_64 {flags} --report r.json"));
        number(&folder.json("r.json")["elided_moves"])
    };
    assert!(elided("--preset=speed") > 0.0);
    assert_eq!(elided("-O0 --for=* --preset=speed --for=* -O2"), elided("--preset=speed"));
}

fn a_glob_confines_flags() {
    let folder = Folder::new();
    let flags = "-falign-functions=16 --for=ha* -falign-functions=256 --for=*h -malign-loops=6";
    folder
        .run(&format!("codealign compile loops.clif {flags} --strict -o loops.o --report r.json"));
    let report = folder.json("r.json");
    assert_eq!(
        [1, 2].map(|index| number(&report["by_function"][index]["address"])),
        [256.0, 368.0]
    );
    assert_eq!(report["by_function"][1]["loops"][0]["offset"], 64);
    folder.run("gcc -shared loops.o -o loops.so");
    folder.run(&format!("codealign chain loops.o loops.so --require '{flags}'"));
    folder.fail("codealign chain loops.o --require '--for=dot -falign-functions=256'", 1);
    folder.fail("codealign chain loops.o --require '--for=nothing -falign-functions=256'", 2);
    let unmet = "codealign compile runtime.wat --for divide -malign-loops=6 --for=nothing -malign-loops=6 -o r.cwasm";
    assert_eq!(folder.fail(unmet, 0).trim(), "warning: --for=nothing matches no function");
    folder.fail(&format!("{unmet} --strict"), 2);
}

fn a_service_can_be_run_and_timed() {
    let folder = Folder::new();
    folder.write("in", "hello");
    let options = "service.wat --stdin in --env A=1 --env B=2 --invoke";
    assert_eq!(folder.fail(&format!("codealign run {options} 'serve(100)'"), 0), "1107\nhello");
    let report =
        folder.run(&format!("codealign bench {options} 'serve(100)' --time 0 --format json"));
    assert!(
        number(
            &serde_json::from_str::<serde_json::Value>(&report).unwrap()["results"][0]["seconds"]
        ) > 0.0
    );
    assert!(
        folder
            .fail(&format!("codealign bench {options} 'serve(0)'"), 2)
            .contains("its standard error ends: hello")
    );
    assert!(folder.fail("codealign run service.wat", 2).contains("--invoke"));
    assert!(
        folder
            .fail("codealign run service.wat --invoke 'serve(1, 2)'", 2)
            .contains("arguments of serve")
    );
}

fn each_wasmtime_option_acts_or_is_refused() {
    let folder = Folder::new();
    folder.write(
        "m.wat",
        r#"(module (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
        (memory (export "memory") 1) (data (i32.const 0) "\10\00\00\00\01")
        (func (export "wait") (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8))))
        (func (export "spin") (loop (br 0))) (func $deep (export "deep") (call $deep)) (func (export "end")))"#,
    );
    for (call, options, status, message) in [
        ("spin", "--wasmtime '-W timeout=50ms'", 1, "interrupt"),
        ("spin", "--timeout 1", 1, "interrupt"),
        ("deep", "--wasmtime '-W max-wasm-stack=100000000'", 1, "call stack exhausted"),
        ("end", "--wasmtime '-W epoch-interruption=y'", 0, ""),
        ("end", "--wasmtime '-W unknown-exports-allow'", 2, "-W unknown-exports-allow"),
        ("end", "--wasmtime '-D logging'", 2, "-D logging"),
        ("end", "--wasmtime '-O pooling-total-stacks=1'", 2, "without -O pooling-allocator"),
    ] {
        let output = folder.fail(&format!("codealign run m.wat --invoke {call} {options}"), status);
        assert!(output.contains(message), "{options}: {output}");
    }
    let (input, _open) = std::io::pipe().unwrap();
    let mut waiting =
        folder.command("codealign run m.wat --invoke wait --wasmtime '-W timeout=50ms'");
    assert_eq!(waiting.stdin(input).output().unwrap().status.code(), Some(1));
}

fn other_compilers_work_only_as_stock() {
    let mut pulley = Config::new();
    pulley.target("pulley64").unwrap();
    // Our build of Wasmtime may lack the back end, and must then say so itself.
    let expected =
        Engine::new(&pulley).map_or_else(|error| format!("{error:#}"), |_| "Pulley".into());
    let refusal = precompile(&pulley, &module(), &fit()).unwrap_err().to_string();
    assert!(refusal.contains(&expected), "{refusal}");
}

fn a_what_if_on_a_cwasm_is_exact() {
    let folder = Folder::new();
    folder.run("codealign compile runtime.wat -o stock.cwasm");
    for flags in ["-prefalign=4", "--preset=none", "--preset=size", "-falign-functions=128"] {
        folder.run(&format!("codealign compile runtime.wat {flags} -o real.cwasm"));
        let promised =
            &crate::audit::audit(&folder, &format!("stock.cwasm --what-if {flags}"))["what_if"][0];
        assert_eq!(
            promised["text_bytes"],
            crate::audit::audit(&folder, "real.cwasm")["text_bytes"],
            "{flags}"
        );
    }
}

fn twins_may_be_treated_differently() {
    let folder = Folder::new();
    let twin = "(param i32) (result i32) (loop (br_if 0 (local.tee 0 (i32.shr_u (local.get 0) (i32.const 1))))) (local.get 0)";
    folder.write("twins.wat", format!("(module (func $first {twin}) (func $second {twin}))"));
    for options in ["", "--wasmtime '-D debug-info=y'"] {
        folder.run(&format!("codealign compile twins.wat {options} --for=second -malign-loops=6 --strict --report r.json"));
        let report = folder.json("r.json");
        let pads = |index: usize| report["by_function"][index]["pads"].as_array().unwrap().len();
        assert_eq!([pads(0), pads(1)], [0, 1], "{options}");
    }
}

fn counting_code_stays_in_this_process() {
    let counting = Policy::default().counting();
    let host = jit(&program("loops.clif")).1;
    let refusal = |result: Result<Pass, codealign::Error>| result.unwrap_err().to_string();
    assert!(refusal(Pass::new(&counting, host.isa())).contains("for_jit"));
    assert!(Pass::for_jit(&counting, host.isa()).is_ok());
    let foreign = if cfg!(target_arch = "x86_64") { "aarch64" } else { "x86_64" };
    let isa =
        cranelift_codegen::isa::lookup_by_name(foreign).unwrap().finish(host.isa().flags().clone());
    assert!(refusal(Pass::for_jit(&counting, &*isa.unwrap())).contains("another machine"));

    // A function's own policy names its own file.
    let folder = Folder::new();
    let (program, inner) = jit(&program("loops.clif"));
    let mut module = AlignedModule::new(inner, Policy::default()).unwrap();
    let own = format!("-fprofile-generate={}", folder.path("own").display());
    module.set_policy(FuncId::from_u32(0), &own.parse().unwrap()).unwrap();
    define(&program, &mut module);
    module.finalize_definitions().unwrap();
    // SAFETY: this is the signature of `sum`, which reads that many words.
    let sum: extern "C" fn(&[u64; 3], u64) -> u64 =
        unsafe { std::mem::transmute(module.get_finalized_function(FuncId::from_u32(0))) };
    assert_eq!(sum(&[1, 2, 3], 3), 6);
    module.counters().save_news().unwrap();
    assert_eq!(codealign::Profile::load(&folder.path("own")).unwrap().len(), 1);
}

fn debug_scopes_stay_sound() {
    let folder = Folder::new();
    folder.run(
        "clang-19 --target=wasm32 -O0 -g -nostdlib -Wl,--no-entry,--export=run scopes.c -o s.wasm",
    );
    let compile = "codealign compile s.wasm --wasmtime '-D debug-info=y' -o s.cwasm";
    let scopes = |flags: &str| {
        folder.run(&format!("{compile} {flags}"));
        let output = folder.command("llvm-dwarfdump-19 --verify s.cwasm").output().unwrap().stdout;
        let errors = String::from_utf8(output).unwrap().matches("error").count();
        (errors, folder.run("llvm-dwarfdump-19 s.cwasm").matches("DW_TAG_lexical_block").count())
    };
    let stock = scopes("");
    assert!(stock.1 >= 4);
    for flags in ["--preset=fit", "-fshuffle-blocks=1", "-align-all-blocks=5"] {
        assert_eq!(scopes(flags), stock, "{flags}");
    }
    assert!(
        folder
            .fail(&format!("{compile} -freorder-blocks --strict"), 2)
            .contains("debug information")
    );
}
