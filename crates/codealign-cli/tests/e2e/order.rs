//! Block order: what it does to loops, and that code and metadata survive any order.

use crate::execution::{far_test_branch, run};
use crate::random;
use crate::support::{Folder, Suite, number, program, repository, text_of};
use codealign::Arch::{self, Aarch64, X86_64};
use codealign::Pass;
use codealign_core::{Aligner, Builder, OptLevel, Policy, Start};
use codealign_driver::clif::{Linking, Program};

pub fn add(suite: &mut Suite) {
    suite.on(
        &[X86_64, Aarch64],
        "order::random_programs_in_random_orders",
        &[],
        random_programs_in_random_orders,
    );
    suite.on(
        &[Aarch64],
        "order::functions_with_islands_are_never_skipped",
        &[],
        functions_with_islands_are_never_skipped,
    );
    suite.on(&[Aarch64], "order::reaches_hold_past_a_mebibyte", &[], reaches_hold_past_a_mebibyte);
    crate::tests!(
        suite,
        [],
        a_scattered_loop_counts_and_is_fitted,
        a_preset_reorders_a_builder_only_once_allowed,
        alignment_flags_and_exceptions_keep_the_order,
        cold_blocks_go_last_and_get_no_padding,
    );
}

fn random_programs_in_random_orders(arch: Arch) {
    let folder = Folder::new();
    for seed in 10..14 {
        let mut rng = random::seeded(seed);
        folder.write("random.clif", random::program(&mut rng, 12));
        let expected = folder.run("codealign run random.clif");
        for order in ["-freorder-blocks".into(), format!("-fshuffle-blocks={seed}")] {
            let flags = format!("{} {order}", random::policy(&mut rng, arch));
            assert_eq!(
                run(&folder, "random.clif", arch, &flags),
                expected.trim_end(),
                "seed {seed}, {flags}"
            );
        }
    }
}

/// One test of a bit makes Cranelift put an island of veneers in every 32 KiB.
fn functions_with_islands_are_never_skipped(arch: Arch) {
    let folder = Folder::new();
    let mut rng = random::seeded(1);
    let text =
        format!("set enable_verifier=false\n{}", random::program_of(&mut rng, 1, 1500..1501));
    folder.write("large.clif", &text);
    let expected = folder.run("codealign run large.clif");
    let flags = "--preset=fit -malign-jumps=4 --fill=trap";
    assert_eq!(run(&folder, "large.clif", arch, flags), expected.trim_end());

    let target = arch.to_string().parse().unwrap();
    let program = Program::parse(&text, &target).unwrap();
    let isa = program.settings[0].isa(&target, &Policy::default(), Linking::Object).unwrap();
    let isa = codealign::with_block_info(&*isa).unwrap();
    let mut context = cranelift_codegen::Context::for_function(program.functions[0].clone());
    let code = context.compile(&*isa, &mut Default::default()).unwrap();
    assert!(code.code_buffer().len() > 128 << 10);
    for seed in 0..30 {
        let order =
            ["", "-freorder-blocks", &format!("-fshuffle-blocks={seed}")][seed % 3].to_owned();
        let own =
            if seed < 3 { "-align-all-blocks=5".into() } else { random::policy(&mut rng, arch) };
        let mut pass = Pass::new(&format!("{own} {order}").parse().unwrap(), &*isa).unwrap();
        assert_eq!(pass.run("f", &mut code.clone()).unwrap().skipped, None, "{own} {order}");
    }
}

fn reaches_hold_past_a_mebibyte(arch: Arch) {
    let folder = Folder::new();
    folder.write(
        "far.clif",
        format!(
            "set opt_level=none\nset enable_verifier=false\nset regalloc_algorithm=single_pass\n{}",
            far_test_branch(22_000)
        ),
    );
    folder.run(&format!(
        "codealign compile far.clif --target {arch} -freorder-blocks --strict --report r.json"
    ));
    let function = &folder.json("r.json")["by_function"][0];
    assert!(
        number(&function["size"]) > 1.1e6 && function["edits"].is_array(),
        "{}",
        function["size"]
    );
    assert_eq!(run(&folder, "far.clif", arch, "-fshuffle-blocks=1"), "2 passed, 0 failed");
}

fn with_while() -> Folder {
    let folder = Folder::new();
    std::fs::copy(repository("tests/filetests/while.clif"), folder.path("while.clif")).unwrap();
    folder
}

fn a_scattered_loop_counts_and_is_fitted() {
    let folder = with_while();
    for target in ["x86_64", "aarch64"] {
        folder.run(&format!(
            "codealign compile while.clif --target {target} -o while.o --report r.json"
        ));
        assert_eq!(folder.json("r.json")["loops"], 1);
        assert_eq!(crate::audit::audit(&folder, "while.o")["loops"], 1);
        folder.run(&format!(
            "codealign compile while.clif --target {target} -ffit-loops=16 -o while.o --strict"
        ));
        folder.run("codealign chain while.o --require -ffit-loops=16");
    }
}

fn a_preset_reorders_a_builder_only_once_allowed() {
    let is_reordered = |flags: &str, is_allowed| {
        let mut function = Builder::new(X86_64);
        let [top, body] = [(); 2].map(|()| function.label());
        function.code(&[0xf8]);
        function.bind(top);
        function.weight(100);
        function.refer(&[0x0f, 0x85, 0, 0, 0, 0], body);
        function.weight(1);
        function.code(&[0xc3]);
        function.bind(body);
        function.weight(99);
        function.code(&[0xf8]);
        function.refer(&[0xe9, 0, 0, 0, 0], top);
        if is_allowed {
            function.allow_reordering();
        }
        let rules = flags.parse::<Policy>().unwrap().resolve(X86_64, OptLevel::Speed).unwrap();
        Aligner::default()
            .align(&function.finish().unwrap(), &rules, Start::At(0))
            .unwrap()
            .offsets
            .is_reordered()
    };
    let cases = [("--preset=fit", false), ("--preset=fit", true), ("-freorder-blocks", false)];
    assert_eq!(
        cases.map(|(flags, is_allowed)| is_reordered(flags, is_allowed)),
        [false, true, true]
    );
}

fn alignment_flags_and_exceptions_keep_the_order() {
    let folder = with_while();
    let moves = |flags: &str| {
        folder.run(&format!("codealign compile while.clif -S {flags}")).contains("; block moved")
    };
    for flags in [
        "-malign-loops=6 -ffit-loops",
        "--preset=gcc",
        "--preset=fit -O0",
        "--preset=fit -gcoff",
        "--preset=fit -fno-reorder-blocks",
    ] {
        assert!(!moves(flags), "{flags}");
    }
    assert!(moves("--preset=fit") && moves("-freorder-blocks -gcoff"));
    let warning =
        folder.fail("codealign compile loops.clif --target alpha -freorder-blocks -o a.o", 0);
    assert!(
        warning.contains("leaves blocks in their order") && warning.contains("unwind"),
        "{warning}"
    );
    folder.fail("codealign compile loops.clif --target alpha -freorder-blocks --strict -o a.o", 2);
}

fn cold_blocks_go_last_and_get_no_padding() {
    let folder = Folder::new();
    let warm = program("loops.clif");
    folder.write("cold.clif", warm.replace("i64):\n    v8 = load", "i64) cold:\n    v8 = load"));
    let reason = |file: &str| {
        folder.run(&format!("codealign compile {file} --preset=fit --report r.json"));
        folder.json("r.json")["by_function"][0]["loop_decisions"][0]["reason"].clone()
    };
    assert_eq!(reason("cold.clif"), "cold");
    assert_ne!(reason("loops.clif"), "cold");
    // A cold block in a loop leaves it, however the model would judge its branch.
    for (cold, last) in [("block2", "imul"), ("block3", "xor")] {
        let text = "function %f(i64) -> i64 {\nblock0(v0: i64):\n jump block1(v0)\nblock1(v1: i64):\n v2 = load.i64 v1\n brif v2, block2, block3\n\
        block2:\n v3 = imul v2, v2\n store v3, v1\n jump block1(v2)\nblock3:\n v4 = bxor v1, v0\n store v4, v1\n brif v4, block1(v4), block4\nblock4:\n return v1\n}";
        folder.write("either.clif", text.replace(&format!("{cold}:"), &format!("{cold} cold:")));
        let listing = folder.run("codealign compile either.clif --target x86_64 --preset=fit -S");
        let (_, after_warm) =
            listing.split_once(if last == "imul" { "xor" } else { "imul" }).unwrap();
        assert!(after_warm.contains(last) && !after_warm.contains("; pad"), "{listing}");
    }
    // The marks that carry this across leave no trace in the code.
    let text = |flags: &str| {
        folder.run(&format!("codealign compile cold.clif {flags} -o cold.o"));
        text_of(&folder.read("cold.o"))
    };
    assert_eq!(text(""), text("-malign-functions=2 -fno-align-functions --fill=00"));
}
