//! Aligned code runs, and gives the answers of unpadded code.

use crate::random;
use crate::support::{Folder, POLICIES, Suite, tool};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use std::fmt::Write;

pub fn add(suite: &mut Suite) {
    let cranelift = [X86_64, Aarch64];
    let all = [X86_64, Aarch64, Alpha];
    suite.on(&cranelift, "execution::code_shapes", &[], code_shapes);
    suite.on(&all, "execution::random_programs", &[], random_programs);
    suite.on(
        &all,
        "execution::unwinding_behind_an_odd_object",
        &["g++"],
        unwinding_behind_an_odd_object,
    );
    suite.on(&cranelift, "execution::thread_locals", &["g++"], thread_locals);
    suite.on(
        &[Aarch64],
        "execution::islands_and_far_test_branches",
        &[],
        islands_and_far_test_branches,
    );
    suite.on(
        &[X86_64],
        "execution::displacements_around_the_short_limit",
        &[],
        displacements_around_the_short_limit,
    );
}

/// The output of `codealign run`, which must pass and skip no function.
#[track_caller]
pub fn run(folder: &Folder, file: &str, arch: Arch, flags: &str) -> String {
    let output = folder.fail(&format!("codealign run {file} --target {arch} {flags}"), 0);
    assert!(!output.contains("left unaligned"), "{flags}: {output}");
    output.lines().filter(|line| !line.starts_with("warning:")).collect::<Vec<_>>().join("\n")
}

fn code_shapes(arch: Arch) {
    let folder = Folder::new();
    for flags in POLICIES {
        assert_eq!(run(&folder, "features.clif", arch, flags), "10 passed, 0 failed");
        assert_eq!(run(&folder, "tail-calls.clif", arch, flags), "2 passed, 0 failed");
    }
}

fn random_programs(arch: Arch) {
    let folder = Folder::new();
    for seed in 0..4 {
        let mut rng = random::seeded(seed);
        folder.write("random.clif", random::program(&mut rng, 12));
        // The reference is the host's unpadded code, whatever the target.
        let expected = folder.run("codealign run random.clif");
        assert_eq!(expected.lines().count(), 37);
        for _ in 0..3 {
            let flags = random::policy(&mut rng, arch);
            assert_eq!(
                run(&folder, "random.clif", arch, &flags),
                expected.trim_end(),
                "seed {seed}, {flags}"
            );
        }
    }
}

fn unwinding_behind_an_odd_object(arch: Arch) {
    let folder = Folder::new();
    let odd_size = if arch == X86_64 { 13 } else { 12 };
    folder.write(
        "odd.s",
        format!(".text\n.balign 64\n.zero {odd_size}\n.section .note.GNU-stack,\"\",%progbits\n"),
    );
    folder.run(&format!("{} -c -O2 frames.cc -o main.o", tool(arch, "g++")));
    for flags in &POLICIES[..if arch == Alpha { 7 } else { POLICIES.len() }] {
        folder.run(&format!("codealign compile frames.clif --target {arch} {flags} -fmin-function-alignment=64 --strict -o frames.o"));
        assert_eq!(
            folder.link_and_run(arch, "g++", "main.o odd.s frames.o"),
            "34 2 15 0\n",
            "{flags}"
        );
    }
    folder.run(&format!("{} -shared -Wl,-z,text frames.o -o libframes.so", tool(arch, "g++")));
}

fn thread_locals(arch: Arch) {
    let folder = Folder::new();
    for flags in [POLICIES[2], POLICIES[3], POLICIES[7]] {
        folder
            .run(&format!("codealign compile tls.clif --target {arch} {flags} --strict -o tls.o"));
        assert_eq!(folder.link_and_run(arch, "g++", "tls.cc tls.o"), "110 110\n", "{flags}");
    }
}

/// A `tbz` over `blocks` blocks, each of which loads a constant and may trap.
pub fn far_test_branch(blocks: u32) -> String {
    let mut text = "function %far(i64, i64) -> i64 {\nblock0(v0: i64, v1: i64):\n v2 = iconst.i64 4\n v3 = band v0, v2\n".to_owned();
    writeln!(text, " brif v3, block1(v1), block{}(v0)", blocks + 1).unwrap();
    for block in 1..=blocks {
        let [sum, vector, splat, both, lane, quotient] =
            [0, 1, 2, 3, 4, 5].map(|index| format!("v{}", block * 10 + index));
        writeln!(text, "block{block}({sum}: i64):\n {vector} = vconst.i64x2 [{block} 0x123456789abc]\n {splat} = splat.i64x2 {sum}").unwrap();
        writeln!(text, " {both} = iadd {vector}, {splat}\n {lane} = extractlane {both}, 0\n {quotient} = udiv {lane}, v1").unwrap();
        writeln!(text, " jump block{}({quotient})", block + 1).unwrap();
    }
    let total = 1 + u64::from(blocks) * u64::from(blocks + 1) / 2;
    text + &format!(
        "block{}(v4: i64):\n return v4\n}}\n; run: %far(3, 1) == 3\n; run: %far(4, 1) == {total}\n",
        blocks + 1
    )
}

fn islands_and_far_test_branches(arch: Arch) {
    let folder = Folder::new();
    let listing =
        |flags| folder.run(&format!("codealign compile far.clif --target {arch} -S {flags}"));
    let after_test = |listing: &str| {
        listing.lines().skip_while(|line| !line.contains(" tb")).nth(1).unwrap().to_owned()
    };

    // Small enough for Cranelift's `tbz` to reach, until it is padded.
    folder.write("far.clif", far_test_branch(300));
    assert!(!after_test(&listing("")).contains(" b .L"));
    assert!(after_test(&listing("-align-all-blocks=8")).contains(" b .L"));
    assert_eq!(run(&folder, "far.clif", arch, "-align-all-blocks=8"), "2 passed, 0 failed");

    // Large enough for an island: constants with code after them.
    folder.write("far.clif", far_test_branch(1500));
    assert!(listing("").split_once(".byte").unwrap().1.contains("udiv"));
    for flags in [
        "",
        "-align-all-blocks=6 --fill=trap",
        "-malign-jumps=3 -falign-labels=8",
        "-fshuffle-blocks=2",
    ] {
        assert_eq!(run(&folder, "far.clif", arch, flags), "2 passed, 0 failed");
    }
}

fn displacements_around_the_short_limit(arch: Arch) {
    let mut text = String::new();
    // Stores of 4 and 5 bytes make bodies of every size, for a branch forward and one back.
    for size in 90..140 {
        let wide = size % 4;
        let stores = " store notrap v9, v3\n".repeat((size - wide * 5) / 4)
            + &" store notrap v9, v3+8\n".repeat(wide);
        write!(text, "function %f{size}(i64, i64) -> i64 {{\n ss0 = explicit_slot 16\nblock0(v0: i64, v1: i64):\n v2 = stack_addr.i64 ss0\n").unwrap();
        write!(text, " v3 = iadd v2, v1\n brif v0, block1(v0), block2(v0)\nblock1(v9: i64):\n{stores} v4 = iconst.i64 1\n v5 = ushr v9, v4\n").unwrap();
        write!(text, " brif v5, block1(v5), block2(v9)\nblock2(v6: i64):\n return v6\n}}\n; run: %f{size}(0, 0) == 0\n; run: %f{size}(77, 0) == 1\n").unwrap();
    }
    let folder = Folder::new();
    folder.write("sweep.clif", text);
    let mut seen = std::collections::BTreeSet::new();
    for flags in [
        "-O0 -mshort-branches",
        "-O0 -malign-loops=1",
        "-O0 -falign-labels=2",
        "-O0 -mshort-branches -falign-labels=2",
        "-O0 -mshort-branches -falign-labels=16",
    ] {
        assert_eq!(run(&folder, "sweep.clif", arch, flags), "100 passed, 0 failed");
        folder.run(&format!("codealign compile sweep.clif --target {arch} {flags} -o sweep.o"));
        let text = crate::support::text_of(&folder.read("sweep.o"));
        seen.extend(
            crate::peers::instructions(arch, &text)
                .filter_map(|(_, inst)| Some(inst.operand?.distance - i64::from(inst.len))),
        );
    }
    // A backward jump of 129 to 131 bytes grows past that when it is widened.
    let swept = (120..=136).chain(-128..=-120).chain(-136..=-132);
    assert_eq!(
        swept.filter(|displacement| !seen.contains(displacement)).collect::<Vec<_>>(),
        [0; 0]
    );
}
