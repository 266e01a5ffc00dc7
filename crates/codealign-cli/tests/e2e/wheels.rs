//! Finished modules, compiled and then run by the releases of Wasmtime that PyPI has.

use crate::support::{Folder, Suite, number, repository, text_of};
use std::path::PathBuf;

/// The policies of the manual, orders at random, and one that makes the code several times as large.
const POLICIES: [&str; 7] = [
    "--preset=speed",
    "--preset=fit",
    "--preset=size",
    "-fshuffle-blocks=1 -mshort-branches",
    "-fshuffle-blocks=2",
    "-align-all-blocks=6 --fill=trap",
    "-falign-functions=64:20 -malign-loops=5 --fill=cc909090",
];

/// `scripts/install-wheels.sh` puts each of these in its folder.
const RELEASES: [u32; 4] = [36, 40, 45, 51];
const ON_AARCH64: [u32; 2] = [36, 51];

pub fn add(suite: &mut Suite) {
    let path = |name: &str| wheel(name).display().to_string();
    for release in RELEASES {
        let needs = [&*path(&release.to_string()), "python3", "gcc", "clang-19", WASI_LIBC];
        suite.test(format!("wheels::the_host_runs_what_it_did::{release}"), &needs, move || {
            the_host_runs_what_it_did(release)
        });
    }
    for release in ON_AARCH64 {
        let wheel = path(&format!("aarch64-{release}"));
        let needs = [&*wheel, "aarch64-linux-gnu-gcc", "qemu-aarch64"];
        suite.test(format!("wheels::on_aarch64::{release}"), &needs, move || on_aarch64(release));
    }
    let needs = [&*path("36"), &*path("51"), "python3", "clang-19", WASI_LIBC];
    crate::tests!(
        suite,
        needs,
        a_profile_serves_every_release,
        the_hosts_settings_hold,
        winch_is_refused
    );
}

pub const WASI_LIBC: &str = "/usr/lib/wasm32-wasi/libc.a";

pub fn wheel(name: &str) -> PathBuf {
    std::env::var_os("CODEALIGN_WHEELS")
        .map_or(repository("target/wheels"), PathBuf::from)
        .join(name)
}

pub fn python_host(release: u32) -> String {
    format!("env 'PYTHONPATH={}' python3 host.py", wheel(&release.to_string()).display())
}

/// Builds the host in C against a wheel's library.
fn build_c_host(folder: &Folder, compiler: &str, wheel_name: &str, arch: &str) {
    let libraries = wheel(wheel_name).join(format!("wasmtime/linux-{arch}"));
    let libraries = libraries.display();
    folder.run(&format!(
        "{compiler} -w host.c '{libraries}/_libwasmtime.so' '-Wl,-rpath,{libraries}' -o host"
    ));
}

pub fn build_words(folder: &Folder) {
    folder.run("clang-19 --target=wasm32-wasi -O2 -Wl,--strip-debug words.c -o words.wasm");
}

/// Has `host` compile `program`, and run it with `arguments` as it is and under each policy. Returns what it prints.
fn runs_as_stock(
    folder: &Folder,
    host: &str,
    program: &str,
    settings: &str,
    arguments: &str,
) -> String {
    folder.run(&format!("{host} compile {program} stock.cwasm {settings}"));
    let stock = folder.run(&format!("{host} run stock.cwasm {settings} {arguments}"));
    folder.run("codealign compile stock.cwasm -o same.cwasm --report r.json");
    assert!(folder.read("same.cwasm") == folder.read("stock.cwasm"), "{program}");
    for flags in POLICIES {
        folder.run(&format!(
            "codealign compile stock.cwasm --wasm {program} {flags} --strict -o new.cwasm"
        ));
        assert!(
            text_of(&folder.read("new.cwasm")) != text_of(&folder.read("stock.cwasm")),
            "{program} {flags}"
        );
        assert_eq!(
            folder.run(&format!("{host} run new.cwasm {settings} {arguments}")),
            stock,
            "{program} {flags}"
        );
    }
    stock
}

const PORTABLE_CALLS: &str = "sum:100 trap:0 trap:5";
const RUNTIME_CALLS: &str = "trap:5 exceptions:6 gc:20";

fn the_host_runs_what_it_did(release: u32) {
    let folder = Folder::new();
    let host = python_host(release);
    build_words(&folder);
    let printed = runs_as_stock(&folder, &host, "words.wasm", "", "");
    assert!(printed.contains("UNREACHABLE") && printed.contains("'abort'"), "{printed}");
    let printed = runs_as_stock(&folder, &host, "portable.wat", "", PORTABLE_CALLS);
    assert!(
        printed.contains("sum 1174408161") && printed.contains("(4, 'walk', 294)"),
        "{printed}"
    );

    assert_eq!(runs_as_stock(&folder, &host, "references.wat", "", "apply:5"), "apply 36\n");

    // The older wheels' Python has no components, exceptions or GC, but their C API does.
    build_c_host(&folder, "gcc", &release.to_string(), "x86_64");
    assert_eq!(runs_as_stock(&folder, "./host", "adapters.wat", "", ""), "instantiated\n");
    if release > 36 {
        assert!(
            runs_as_stock(&folder, "./host", "runtime.wat", "", RUNTIME_CALLS)
                .contains("exceptions 3009\ngc ")
        );
    }
}

fn on_aarch64(release: u32) {
    let folder = Folder::new();
    build_c_host(&folder, "aarch64-linux-gnu-gcc", &format!("aarch64-{release}"), "aarch64");
    let host = "qemu-aarch64 -L /usr/aarch64-linux-gnu ./host";
    assert!(
        runs_as_stock(&folder, host, "portable.wat", "", PORTABLE_CALLS).contains("sum 1174408161")
    );
    assert_eq!(runs_as_stock(&folder, host, "references.wat", "", "apply:5"), "apply 36\n");
    assert_eq!(runs_as_stock(&folder, host, "adapters.wat", "", ""), "instantiated\n");
    if release > 36 {
        assert!(
            runs_as_stock(&folder, host, "runtime.wat", "", RUNTIME_CALLS)
                .contains("exceptions 3009\ngc 140")
        );
    }
}

fn the_hosts_settings_hold() {
    let folder = Folder::new();
    let host = python_host(51);
    for settings in [
        "consume_fuel=y",
        "epoch_interruption=y",
        "signals_based_traps=n",
        "native_unwind_info=n",
        "debug_info=y",
    ] {
        // Native debug information keeps blocks in their order, so there a shuffle would be an unmet flag.
        if settings == "debug_info=y" {
            folder.run(&format!("{host} compile portable.wat stock.cwasm {settings}"));
            folder
                .fail("codealign compile stock.cwasm -fshuffle-blocks=1 --strict -o new.cwasm", 2);
            continue;
        }
        let printed = runs_as_stock(&folder, &host, "portable.wat", settings, PORTABLE_CALLS);
        assert_eq!(printed.contains("fuel used"), settings == "consume_fuel=y");
    }
    folder.run(&format!("{host} compile portable.wat stock.cwasm cranelift_opt_level=none"));
    assert!(
        folder
            .run("codealign explain stock.cwasm --preset=fit")
            .contains("-O0 drops the block order")
    );
}

fn a_profile_serves_every_release() {
    let folder = Folder::new();
    build_words(&folder);
    folder.fail("codealign run words.wasm -fprofile-generate=p", 1);
    for release in [36, 51] {
        folder.run(&format!("{} compile words.wasm stock.cwasm", python_host(release)));
        let report = |options: &str| {
            let warnings = folder.fail(
                &format!("codealign compile stock.cwasm --preset=fit {options} --report r.json"),
                0,
            );
            (folder.json("r.json"), warnings)
        };
        let (guided, warnings) = report("--wasm words.wasm -fprofile-use=p");
        let (unguided, _) = report("--wasm words.wasm --weigh-by=p");
        assert!(
            number(&guided["profile_coverage"]) > 0.95 && warnings.is_empty(),
            "{release}: {warnings}"
        );
        assert!(
            number(&guided["taken_branches"]) < 0.8 * number(&unguided["taken_branches"]),
            "{release}"
        );
        // Without the Wasm, only the functions whose machine code has kept its shape can match.
        let (bare, warnings) = report("-fprofile-use=p");
        assert!(
            number(&bare["profile_coverage"]) > 0.5 || warnings.contains("--wasm"),
            "{release}"
        );
    }
}

fn winch_is_refused() {
    let folder = Folder::new();
    folder.write("m.wat", "(module (func (export \"f\")))");
    build_c_host(&folder, "gcc", "51", "x86_64");
    folder.run("./host compile m.wat m.cwasm winch");
    let refusal = folder.fail("codealign compile m.cwasm --preset=fit -o new.cwasm", 2);
    assert!(refusal.contains("Winch"), "{refusal}");
}
