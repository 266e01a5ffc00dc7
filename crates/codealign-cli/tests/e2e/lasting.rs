//! Counts follow a Wasm module through edits, stripping, other settings and another target.

use crate::random;
use crate::support::{Folder, Suite, number};
use rand::Rng;

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        counts_follow_the_code,
        added_branches_lose_no_counts,
        losses_are_named_and_gated,
        another_programs_profile_is_not_used
    );
}

/// A loop of branches that each lean far one way. `extra` goes among them.
fn function(seed: u64, extra: &str) -> String {
    let mut rng = random::seeded(seed);
    let mut branch = |index: u32| {
        let test = ["i32.lt_u", "i32.ge_u"][rng.random_range(0..2)];
        let limit = [16, 224][rng.random_range(0..2)] + rng.random_range(0..16);
        let [yes, no] = [0, 1].map(|way| {
            format!(
                "(i32.store offset={} (local.get 0) (i32.const {}))",
                8 * index + 4 * way,
                rng.random_range(0..999)
            )
        });
        let extra = if index == 3 { extra } else { "" };
        format!(
            "{extra} (if ({test} (i32.and (local.get 0) (i32.const 255)) (i32.const {limit})) (then {yes}) (else {no}))"
        )
    };
    let body: String = (0..8).map(&mut branch).collect();
    format!(
        "(param i32) (loop $again {body} (br_if $again (local.tee 0 (i32.sub (local.get 0) (i32.const 1)))))"
    )
}

/// A module that calls one function for each seed, and names it by `name`.
fn module(
    seeds: impl Iterator<Item = u64> + Clone,
    name: fn(u64) -> String,
    extra: &str,
) -> String {
    let functions: String = seeds
        .clone()
        .map(|seed| format!("(func {} {})", name(seed), function(seed, extra)))
        .collect();
    let calls: String =
        (0..seeds.count()).map(|index| format!("(call {index} (i32.const 2000))")).collect();
    format!("(module (memory 1) {functions} (func (export \"_start\") {calls}))")
}

fn named(seed: u64) -> String {
    format!("$f{seed}")
}

fn report(folder: &Folder, arguments: &str) -> serde_json::Value {
    folder.run(&format!("codealign compile {arguments} --preset=fit -o x.cwasm --report r.json"));
    folder.json("r.json")
}

fn counts_follow_the_code() {
    let folder = Folder::new();
    folder.write("old.wat", module(0..4, named, ""));
    folder.run("codealign run old.wat -fprofile-generate=old");
    let edit = "(if (i32.gt_u (local.get 0) (i32.const 9999)) (then (i32.store8 (i32.const 0) (i32.const 0))))";
    let same = module(0..4, named, "");
    let unnamed = |_| String::new();
    let cases = [
        (module(0..4, named, edit), "", 0.9),
        (module((0..4).rev(), unnamed, edit), "", 0.9),
        (module((0..4).rev(), unnamed, ""), "", 1.0),
        (same.clone(), "--wasmtime '-W epoch-interruption=y'", 0.97),
        (same.clone(), "--wasmtime '-W fuel=99999999'", 0.97),
        (same, "--wasmtime '-O signals-based-traps=n'", 0.97),
    ];
    for (index, (text, settings, least)) in cases.into_iter().enumerate() {
        folder.write("new.wat", text);
        folder.run(&format!("codealign run new.wat {settings} -fprofile-generate={index}"));
        let taken = |guide: &str| {
            number(
                &report(&folder, &format!("new.wat {settings} {guide} --weigh-by {index}"))["taken_branches"],
            )
        };
        let [none, fresh, old] =
            ["", &format!("-fprofile-use={index}"), "-fprofile-use=old --min-profile-coverage=95"]
                .map(taken);
        assert!(
            none > 1.2 * fresh && none - old >= least * (none - fresh),
            "{index}: {none} {fresh} {old}"
        );
    }
    // The Wasm says how often each store runs. Counts on the wrong ways would put the rare ones first.
    let [x86_64, aarch64] = ["x86_64", "aarch64"].map(|target| {
        let listing = folder.run(&format!("codealign compile old.wat --target {target} -fprofile-use=old --min-profile-coverage=100 -S"));
        let constants = listing.lines().filter(|line| line.contains("mov dword ptr") || line.contains("mov w"));
        let numbers = constants.filter_map(|line| u32::from_str_radix(line.rsplit_once("0x")?.1, 16).ok());
        numbers.filter(|&it| it > 511 && it < 999).take(3).collect::<Vec<_>>()
    });
    assert_eq!((x86_64.len(), &x86_64), (3, &aarch64));
}

/// Each part of the loop once lost its counts where the compiler adds or moves branches.
fn added_branches_lose_no_counts() {
    let folder = Folder::new();
    let rare = "(i32.eqz (i32.and (local.get 0) (i32.const 63)))";
    let loads: String = (0..20)
        .map(|index| format!("(i32.load offset={} (local.get 0)) i32.add", 999 * index))
        .collect::<Vec<_>>()
        .join(" ");
    let parts = [
        // A way that opens with a loop, and so with arithmetic on the fuel.
        format!(
            "(block (br_if 0 {rare}) (loop (br_if 0 (i32.and (local.tee 1 (i32.add (local.get 1) (i32.const 1))) (i32.const 1)))))"
        ),
        // A way with many bounds checks before its store.
        format!(
            "(if {rare} (then (i32.store (i32.const 4) (i32.const 0) {loads})) (else (i32.store8 (i32.const 8) (i32.const 0))))"
        ),
        // A choice between floats, which is a branch on x86-64.
        format!("(f64.store (i32.const 16) (select (f64.const 1) (f64.const 2) {rare}))"),
        // A bulk operation, which checks the fuel.
        "(memory.copy (i32.const 64) (i32.const 0) (i32.and (local.get 0) (i32.const 31)))"
            .to_owned(),
    ];
    let again = "(br_if 0 (local.tee 0 (i32.sub (local.get 0) (i32.const 1))))";
    let body = format!("(local.set 0 (i32.const 6400)) (loop {} {again})", parts.concat());
    folder.write(
        "new.wat",
        format!("(module (memory 1) (func (export \"_start\") (local i32 i32) {body}))"),
    );
    folder.run("codealign run new.wat -fprofile-generate=old");
    let bounds = "-O memory-reservation=0 -O memory-guard-size=0 -O signals-based-traps=n";
    for (index, settings) in
        ["-W fuel=99999999", "-W epoch-interruption=y", bounds].into_iter().enumerate()
    {
        let program = format!("new.wat --wasmtime '{settings}'");
        folder.run(&format!("codealign run {program} -fprofile-generate={index}"));
        let [fresh, old] = [&index.to_string(), "old"].map(|guide| {
            let flags = format!("{program} -fprofile-use={guide} --weigh-by {index}");
            number(&report(&folder, &flags)["taken_branches"])
        });
        assert!(fresh > 6000.0 && old <= 1.02 * fresh, "{settings}: {fresh} {old}");
    }
}

fn losses_are_named_and_gated() {
    let folder = Folder::new();
    folder.write("old.wat", module(0..4, named, ""));
    folder.write("new.wat", module(0..3, named, ""));
    folder.run("codealign run old.wat -fprofile-generate");
    let said = folder.fail("codealign compile new.wat -fprofile-use --min-profile-coverage=80 -o gated --report r.json", 1);
    assert!(
        said.contains("f3 (25.0%)")
            && !folder.path("gated").exists()
            && !folder.path("r.json").exists(),
        "{said}"
    );
    assert!(
        (number(&report(&folder, "new.wat -fprofile-use")["profile_coverage"]) - 0.75).abs() < 0.01
    );
    assert!(folder.run("codealign explain new.wat -fprofile-use").contains("25.0%  f3"));
    let audit = crate::audit::audit(&folder, "new.wat -fprofile-use");
    let shares: f64 =
        audit["hot_functions"].as_array().unwrap().iter().map(|it| number(&it["percent"])).sum();
    assert_eq!((shares.round(), &audit["lost_functions"][0]["function"]), (75.0, &"f3".into()));
    folder.fail("codealign compile new.wat --min-profile-coverage=80 -o gated", 2);
}

fn another_programs_profile_is_not_used() {
    let folder = Folder::new();
    folder.write("other.wat", module(0..24, named, ""));
    folder.write("own.wat", module(20..44, named, ""));
    folder.run("codealign run other.wat -fprofile-generate=other");
    let code = |flags: &str| {
        let said =
            folder.fail(&format!("codealign compile own.wat --preset=fit {flags} -o x.cwasm"), 0);
        (crate::support::text_of(&folder.read("x.cwasm")), said.contains("another program"))
    };
    assert!(code("-fprofile-use=other") == (code("").0, true));
    folder.run("codealign run own.wat -fprofile-generate=own");
    assert!(code("-fprofile-use=other -fprofile-use=own").0 != code("").0);
}
