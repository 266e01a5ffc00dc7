//! `-felide-moves` and `--preset=speed`, through each interface.

use crate::execution::run;
use crate::support::{Folder, Suite, number, text_of, tool};
use crate::{pressure, random};
use codealign::Arch::X86_64;
use codealign::{Pass, Policy, with_block_info};
use codealign_driver::clif::{Linking, Program};
use cranelift_codegen::Context;

pub fn add(suite: &mut Suite) {
    suite.on(&[X86_64], "moves::random_programs_under_pressure", &[], |_| under_pressure());
    crate::tests!(
        suite,
        [&*tool(X86_64, "objdump")],
        the_report_counts_what_objdump_finds_gone,
        it_applies_only_where_it_is_understood,
        a_profile_counts_the_instructions_saved,
        each_change_is_marked,
        a_pass_elides_more_if_it_has_the_clif,
    );
}

fn report(folder: &Folder, arguments: &str) -> serde_json::Value {
    folder.run(&format!("codealign compile {arguments} --target x86_64 --report r.json"));
    folder.json("r.json")
}

/// `CODEALIGN_FUZZ_SCALE=100` tries that many times as many programs.
fn under_pressure() {
    let scale = std::env::var("CODEALIGN_FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap());
    let folder = Folder::new();
    for seed in 0..6 * scale {
        let mut rng = random::seeded(seed);
        folder.write("p.clif", pressure::program(&mut rng, 8));
        let expected = run(&folder, "p.clif", X86_64, "");
        assert_eq!(expected.lines().count(), 25);
        let random = format!("{} -felide-moves", random::policy(&mut rng, X86_64));
        for flags in ["--preset=speed -O2", &random, "-felide-moves -fshuffle-blocks=1"] {
            assert_eq!(run(&folder, "p.clif", X86_64, flags), expected, "seed {seed}, {flags}");
        }
        let report = report(&folder, "p.clif -felide-moves");
        assert!(number(&report["elided_moves"]) > 20.0, "seed {seed}");
        assert_eq!(number(&report["unelided_functions"]), 0.0, "seed {seed}");
    }
}

fn the_report_counts_what_objdump_finds_gone() {
    let folder = Folder::new();
    let count = |flags: &str| {
        let report = report(&folder, &format!("frames.clif {flags} -o p.o"));
        let listing = folder.run(&format!("{} -d --no-show-raw-insn p.o", tool(X86_64, "objdump")));
        let is_move = |line: &&str| {
            let mnemonic = line.split_whitespace().nth(1).unwrap_or_default();
            mnemonic.starts_with("mov") || (mnemonic == "add" && line.ends_with("%rsp"))
        };
        (listing.lines().filter(is_move).count() as f64, number(&report["elided_moves"]))
    };
    let (stock, _) = count("");
    let (left, elided) = count("-felide-moves");
    assert!(elided > 0.0);
    assert_eq!(stock - left, elided);
}

fn it_applies_only_where_it_is_understood() {
    let folder = Folder::new();
    let text = |arguments: &str| {
        folder.run(&format!("codealign compile portable.wat {arguments} -o p.cwasm"));
        text_of(&folder.read("p.cwasm"))
    };
    let fit = text("--target x86_64 --preset=fit");
    assert!(text("--target x86_64 --preset=speed --strict") != fit);
    assert!(text("--target x86_64 --preset=speed -fno-elide-moves") == fit);
    assert!(
        text("--target aarch64 --preset=speed --strict") == text("--target aarch64 --preset=fit")
    );
    let unmet = "codealign compile portable.wat --target aarch64 -felide-moves --strict -o p.cwasm";
    assert!(folder.fail(unmet, 2).contains("only on x86-64"));

    let elided = |arguments: &str| number(&report(&folder, arguments)["elided_moves"]);
    assert!(elided("portable.wat -felide-moves -O0") > 0.0);
    for kept in ["-O0", "-gcoff", "--wasmtime '-D debug-info=y'"] {
        assert_eq!(elided(&format!("portable.wat --preset=speed {kept}")), 0.0, "{kept}");
    }
    let counting = report(&folder, "loops.clif --preset=speed -fprofile-generate=p");
    assert_eq!(number(&counting["elided_moves"]), 0.0);

    let large = "set enable_probestack=true\nset probestack_strategy=inline
        function %large(i64) -> i64 {
            ss0 = explicit_slot 100000
        block0(v0: i64):
            v1 = stack_addr.i64 ss0
            store v0, v1
            return v0
        }";
    folder.write("large.clif", large);
    let report = report(&folder, "large.clif --preset=speed");
    assert_eq!(number(&report["unelided_functions"]), 1.0);
    assert!(report["by_function"][0]["unelided"].is_string());
}

fn a_profile_counts_the_instructions_saved() {
    let folder = Folder::new();
    folder.run("codealign run portable.wat --invoke 'sum(100)' -fprofile-generate=p");
    let [fit, speed] = ["fit", "speed"]
        .map(|preset| report(&folder, &format!("portable.wat --preset={preset} -fprofile-use=p")));
    assert!(number(&speed["instructions"]) < number(&fit["instructions"]));
    assert_eq!(number(&speed["profile_coverage"]), number(&fit["profile_coverage"]));
}

fn each_change_is_marked() {
    let folder = Folder::new();
    folder.write("p.clif", pressure::program(&mut random::seeded(1), 4));
    let listing = folder.run("codealign compile p.clif --target x86_64 --preset=speed -O2 -S");
    for mark in ["move elided", "move sunk to here", "operands changed"] {
        assert!(listing.contains(mark), "{mark}");
    }
    for command in ["diff loops.clif -b -felide-moves", "cfg loops.clif -felide-moves -o -"] {
        let output = folder.run(&format!("codealign {command} --target x86_64"));
        assert!(output.contains("move elided"), "{command}: {output}");
    }
}

fn a_pass_elides_more_if_it_has_the_clif() {
    let target = "x86_64".parse().unwrap();
    let program = Program::parse(&pressure::program(&mut random::seeded(2), 4), &target).unwrap();
    let isa = program.settings[0].isa(&target, &Policy::default(), Linking::Object).unwrap();
    let isa = with_block_info(&*isa).unwrap();
    let mut pass = Pass::new(&"-felide-moves --strict".parse().unwrap(), &*isa).unwrap();
    let [without, with] = [false, true].map(|has_clif| {
        let mut elided = 0;
        for function in &program.functions {
            let mut context = Context::for_function(function.clone());
            let mut code = context.compile(&*isa, &mut Default::default()).unwrap().clone();
            if has_clif {
                pass.set_function(&context.func);
            }
            elided += pass.run("f", &mut code).unwrap().elided_moves;
        }
        elided
    });
    assert!(0 < without && without < with, "{without}, {with}");
}
