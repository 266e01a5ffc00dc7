//! A finished `.cwasm` as an input: what is refused, what is recorded, and what holds between functions.

use crate::audit::audit;
use crate::support::{Folder, Suite, number, text_of};
use crate::wheels::{WASI_LIBC, build_words};
use object::{Object, ObjectSection};
use wasmtime::{Config, Engine, Instance, Module, Store};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        the_release_is_checked,
        damage_is_refused,
        the_output_says_what_made_it,
        another_wasm_is_refused,
        every_command_takes_one,
        a_file_with_no_symbols_reads_as_its_twin,
        a_profile_needs_the_address_map,
        max_skips_and_fill_apply_between_functions,
        a_table_of_unknown_length_keeps_its_calls_right,
        fuel_costs_of_the_hosts_own_are_passed,
    );
    crate::tests!(suite, ["llvm-objcopy-19"], an_unknown_section_is_refused);
    crate::tests!(suite, ["clang-19", WASI_LIBC], the_output_is_the_same_on_any_number_of_threads);
}

/// A folder with `stock.cwasm`, compiled from `portable.wat` with these options.
fn with_stock(options: &str) -> Folder {
    let folder = Folder::new();
    folder.run(&format!("codealign compile portable.wat {options} -o stock.cwasm"));
    folder
}

const FIT: &str = "codealign compile changed.cwasm --preset=fit -o new.cwasm";

fn range_of(file: &[u8], section: &str) -> std::ops::Range<usize> {
    let (start, len) =
        object::File::parse(file).unwrap().section_by_name(section).unwrap().file_range().unwrap();
    start as usize..(start + len) as usize
}

fn sum(cwasm: &[u8], config: &Config) -> i32 {
    let engine = Engine::new(config).unwrap();
    // SAFETY: the test has just made the file.
    let module = unsafe { Module::deserialize(&engine, cwasm) }.unwrap();
    let mut store = Store::new(&engine, ());
    store.set_fuel(u64::MAX).ok();
    let instance = Instance::new(&mut store, &module, &[]).unwrap();
    instance.get_typed_func(&mut store, "sum").unwrap().call(&mut store, 100).unwrap()
}

const SUM: i32 = 1174408161;

fn the_release_is_checked() {
    let folder = with_stock("");
    let with_version = |version: &[u8; 2]| {
        let mut file = folder.read("stock.cwasm");
        let at = range_of(&file, ".wasmtime.engine").start + 2;
        file[at..at + 2].copy_from_slice(version);
        folder.write("changed.cwasm", file);
    };
    for version in [b"35", b"39", b"53", b"my"] {
        with_version(version);
        assert!(folder.fail(FIT, 2).contains("36 and 40 to 52"));
    }
    assert!(folder.fail(FIT, 2).contains("--wasmtime-release"));
    folder.run(&format!("{FIT} --wasmtime-release 48"));
    with_version(b"39");
    folder.fail(&format!("{FIT} --allow-newer"), 2);
    // These bytes are not those of the latest release, and the checks see that.
    with_version(b"53");
    assert!(!folder.fail(&format!("{FIT} --allow-newer"), 2).contains("36 and 40 to 52"));
    assert!(
        folder
            .fail("codealign compile portable.wat --allow-newer -S", 2)
            .contains("apply to a .cwasm")
    );
}

fn damage_is_refused() {
    let folder = with_stock("");
    let stock = folder.read("stock.cwasm");
    folder.write("changed.cwasm", &stock[..stock.len() / 2]);
    assert!(folder.fail(FIT, 2).contains("damaged"));
    for section in [
        ".wasmtime.traps",
        ".wasmtime.addrmap",
        ".wasmtime.info",
        ".wasmtime.exceptions",
        ".eh_frame",
        ".symtab",
    ] {
        let mut file = stock.clone();
        let range = range_of(&file, section);
        file[range].fill(0x7f);
        folder.write("changed.cwasm", file);
        assert!(folder.fail(FIT, 2).contains("changed.cwasm: cut short or damaged"), "{section}");
    }
    assert!(!folder.path("new.cwasm").exists());
}

fn an_unknown_section_is_refused() {
    let folder = with_stock("");
    folder.run("llvm-objcopy-19 --add-section .wasmtime.hints=host.c stock.cwasm changed.cwasm");
    assert!(folder.fail(FIT, 2).contains(".wasmtime.hints"));
}

fn the_output_says_what_made_it() {
    let folder = with_stock("");
    folder.run("mkdir counts");
    folder.run(
        "codealign run portable.wat --invoke 'sum(100)' -fprofile-generate=counts/sum.profile",
    );
    let flags = "--preset=fit -fprofile-use=counts/sum.profile --for=walk -malign-loops=6";
    folder.run(&format!(
        "codealign compile stock.cwasm --wasm portable.wat {flags} -o changed.cwasm"
    ));
    let origin = &audit(&folder, "changed.cwasm")["laid_out_by"][0];
    assert_eq!(origin["codealign"], env!("CARGO_PKG_VERSION"));
    assert_eq!(origin["policy"], "--preset=fit -fprofile-use --for=walk -malign-loops=6");
    assert!(origin["profile"].as_str().unwrap().starts_with("sum.profile crc32:"));
    assert!(folder.run("codealign audit changed.cwasm").contains("under --preset=fit"));
    assert!(audit(&folder, "stock.cwasm").get("laid_out_by").is_none());
    assert!(folder.fail(FIT, 2).contains("already laid out"));
    assert_eq!(sum(&folder.read("changed.cwasm"), &Config::new()), SUM);
}

fn another_wasm_is_refused() {
    let folder = with_stock("");
    let text = crate::support::program("portable.wat");
    let others = [
        text.replace("(i32.const 13))", "(i32.const 1300))"),
        text.replace("$classify", "$classifz"),
        text.replace("(func $deep", "(func) (func $deep"),
    ];
    for other in others {
        folder.write("other.wat", other);
        let refusal = folder
            .fail("codealign compile stock.cwasm --wasm other.wat --preset=fit -o new.cwasm", 2);
        assert!(refusal.contains("not compiled from that Wasm"), "{refusal}");
    }
    folder.fail("codealign compile stock.cwasm --wasm portable.wat -o portable.wat", 2);
}

fn every_command_takes_one() {
    let folder = with_stock("");
    folder.run("codealign compile portable.wat --preset=fit -o direct.cwasm");
    folder.run("codealign compile stock.cwasm --preset=fit -o new.cwasm");
    assert!(folder.read("new.cwasm") == folder.read("direct.cwasm"));
    let laid_out = audit(&folder, "new.cwasm");
    assert_eq!(audit(&folder, "stock.cwasm --preset=fit")["text_bytes"], laid_out["text_bytes"]);
    assert_eq!(
        audit(&folder, "stock.cwasm --what-if --preset=fit")["what_if"][0]["text_bytes"],
        laid_out["text_bytes"]
    );
    assert_eq!(laid_out["unknown_bytes"], 0);
    assert!(
        folder.run("codealign compile stock.cwasm --preset=fit -S").contains("branch inverted")
    );
    assert!(
        folder.run("codealign explain stock.cwasm --preset=fit").contains("Wasmtime's default")
    );
    assert!(folder.run("codealign diff stock.cwasm -b --preset=fit").contains("classify"));
    assert!(folder.run("codealign cfg stock.cwasm --preset=fit --function walk").contains("<svg"));
    assert!(
        folder.fail("codealign compile stock.cwasm --target aarch64 -S", 2).contains("--target")
    );
}

fn a_file_with_no_symbols_reads_as_its_twin() {
    for program in ["portable.wat", "runtime.wat", "component.wat"] {
        let folder = Folder::new();
        for (name, options) in [("named", ""), ("bare", "--wasmtime '-D symbols=n'")] {
            folder.run(&format!("codealign compile {program} {options} -o {name}.cwasm"));
            folder.run(&format!(
                "codealign compile {name}.cwasm --preset=fit --strict -o fit-{name}.cwasm"
            ));
        }
        assert!(
            object::File::parse(&*folder.read("fit-bare.cwasm"))
                .unwrap()
                .symbols()
                .next()
                .is_none()
        );
        assert!(
            text_of(&folder.read("fit-bare.cwasm")) == text_of(&folder.read("fit-named.cwasm"))
        );
        let [named, bare] = ["named", "bare"]
            .map(|name| audit(&folder, &format!("fit-{name}.cwasm --filter function")));
        assert!(number(&named["code_bytes"]) > 0.0);
        assert_eq!(named["rows"], bare["rows"], "{program}");
    }
}

fn a_profile_needs_the_address_map() {
    let folder = with_stock("--wasmtime '-D address-map=n'");
    folder.run("codealign run portable.wat --invoke 'sum(100)' -fprofile-generate=p");
    let compile = "codealign compile stock.cwasm --wasm portable.wat -fprofile-use=p -o new.cwasm";
    assert!(folder.fail(compile, 0).contains("generate_address_map"));
    folder.fail(&format!("{compile} --strict"), 2);
    // Where we compile, the map is there for the profile, and gone from the output.
    folder.run("codealign compile portable.wat --wasmtime '-D address-map=n' -fprofile-use=p --strict --min-profile-coverage=99 -o new.cwasm");
    assert!(
        object::File::parse(&*folder.read("new.cwasm"))
            .unwrap()
            .section_by_name(".wasmtime.addrmap")
            .is_none()
    );
}

fn max_skips_and_fill_apply_between_functions() {
    let folder = with_stock("--target x86_64");
    let gaps = |flags: &str| {
        folder.run(&format!(
            "codealign compile stock.cwasm {flags} --strict -o new.cwasm --report r.json"
        ));
        let report = folder.json("r.json");
        let own = report["by_function"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["symbol"].as_str().unwrap().contains("::function["));
        own.map(|it| (number(&it["address"]) as usize, number(&it["gap"]) as usize))
            .collect::<Vec<_>>()
    };
    assert!(gaps("--preset=gcc").iter().all(|&(address, _)| address % 32 == 0));
    assert!(gaps("--preset=none").iter().all(|&(_, gap)| gap == 0));
    let limited = gaps("-falign-functions=64:24 --fill=trap");
    assert!(limited.iter().all(|&(address, gap)| gap < 16 || (gap < 24 && address % 64 == 0)));
    assert!(limited.iter().any(|&(address, _)| address % 64 != 0));
    let (address, gap) = *gaps("-falign-functions=128 --fill=trap").last().unwrap();
    assert!(
        gap > 0
            && text_of(&folder.read("new.cwasm"))[address - gap..address]
                .iter()
                .all(|&byte| byte == 0xcc)
    );
}

fn a_table_of_unknown_length_keeps_its_calls_right() {
    const SOURCE: &str = "(module
        (func $before (param i32) (result i32) (loop (br_if 0 (local.tee 0 (i32.shr_u (local.get 0) (i32.const 1))))) (i32.const 4))
        (func $callee (param i32) (result i32) (if (local.get 0) (then (return (call $before (local.get 0))))) (i32.const 9))
        (func $switch (param i32) (result i32)
            (block (block (br_table 0 1 0 (local.get 0))) (return (i32.const 1)))
            (call $callee (local.get 0)))
        (func (export \"sum\") (param i32) (result i32) (i32.add (call $switch (i32.const 1)) (call $switch (local.get 0)))))";
    if !cfg!(target_arch = "x86_64") {
        return;
    }
    let folder = Folder::new();
    folder.write("m.wat", SOURCE);
    folder.run("codealign compile m.wat -o stock.cwasm");
    // `cmovbe` clamps as `cmovb` does, but is not what Cranelift writes.
    let mut file = folder.read("stock.cwasm");
    let text = range_of(&file, ".text");
    let at = text.start + file[text].windows(2).position(|pair| pair == [0x0f, 0x42]).unwrap();
    file[at + 1] = 0x46;
    folder.write("changed.cwasm", file);
    let compile =
        "codealign compile changed.cwasm -align-all-blocks=6 -o new.cwasm --report r.json";
    let warnings = folder.fail(compile, 0);
    assert!(
        warnings.contains("switch was left unaligned: the end of the jump table"),
        "{warnings}"
    );
    assert!(
        warnings.contains("callee was left unaligned: it keeps its distance from switch"),
        "{warnings}"
    );
    assert_eq!(folder.json("r.json")["skipped_functions"], 2);
    assert_eq!(sum(&folder.read("new.cwasm"), &Config::new()), 5);
    folder.fail(&format!("{compile} --strict"), 2);
}

fn fuel_costs_of_the_hosts_own_are_passed() {
    let mut config = Config::new();
    config
        .consume_fuel(true)
        .operator_cost(wasmtime::OperatorCost { I32Add: 200, ..Default::default() });
    let wasm = wat::parse_str(crate::support::program("portable.wat")).unwrap();
    let stock = Engine::new(&config).unwrap().precompile_module(&wasm).unwrap();
    let rewritten =
        codealign_cwasm::rewrite(&stock, &"--preset=fit --strict".parse().unwrap()).unwrap();
    assert!(rewritten.bytes != stock);
    assert_eq!(sum(&rewritten.bytes, &config), SUM);
}

fn the_output_is_the_same_on_any_number_of_threads() {
    let folder = Folder::new();
    build_words(&folder);
    folder.run("codealign compile words.wasm -o stock.cwasm");
    for flags in
        ["--preset=fit", "--preset=size", "-falign-functions=64:24 -ffit-loops", "--preset=ryujit"]
    {
        let [one, three, eight] = [1, 3, 8].map(|threads| {
            folder.run(&format!(
                "env RAYON_NUM_THREADS={threads} {} compile stock.cwasm {flags} -o new.cwasm",
                env!("CARGO_BIN_EXE_codealign")
            ));
            folder.read("new.cwasm")
        });
        assert!(one == three && one == eight, "{flags}");
    }
}
