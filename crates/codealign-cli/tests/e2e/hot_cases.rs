//! Tests of a jump table's cases, and `--weigh-by`, which counts what they save.

use crate::execution::run;
use crate::support::{Folder, Suite, number};
use codealign::Arch::{self, Aarch64, X86_64};

pub fn add(suite: &mut Suite) {
    suite.on(&[X86_64, Aarch64], "hot_cases::they_skip_the_table", &[], they_skip_the_table);
    suite.on(
        &[X86_64, Aarch64],
        "hot_cases::small_tables_are_replaced",
        &[],
        small_tables_are_replaced,
    );
    crate::tests!(
        suite,
        [],
        they_are_shown,
        weighing_changes_no_byte,
        a_lone_default_needs_no_table
    );
}

/// A loop of 1,000 dispatches. Seven in eight go to the `hot` entries in turn, and the rest to each of
/// the first ten. Entries 3 and 4 have one target. The table is too long to be replaced.
pub fn switch(hot: [u32; 2]) -> String {
    switch_of(hot, &", block3, block6, block8".repeat(7))
}

/// The same with `more` entries after the first eight.
pub fn switch_of(hot: [u32; 2], more: &str) -> String {
    let case = |number: u32| {
        format!(
            "block{number}:\n v{number}0 = iconst.i32 {number}\n v{number}1 = rotl v2, v{number}0\n v{number}2 = iadd v{number}1, v1\n jump block9(v{number}2)\n"
        )
    };
    format!(
        "function %f(i32, i32, i32) -> i32 {{\nblock0(v0: i32, v10: i32, v11: i32):\n v3 = iconst.i32 1\n v4 = iconst.i32 7\n v5 = iconst.i32 10\n jump block1(v0, v0)\n\
         block1(v1: i32, v2: i32):\n v12 = band v1, v3\n v13 = select v12, v10, v11\n v14 = band v1, v4\n v15 = udiv v1, v4\n v16 = urem v15, v5\n v17 = select v14, v13, v16\n\
         br_table v17, block8, [block2, block3, block4, block5, block5, block6, block7, block3{more}]\n{}\
         block9(v6: i32):\n v8 = isub v1, v3\n brif v8, block1(v8, v6), block10\nblock10:\n return v6\n}}\n; print: %f(1000, {}, {})\n",
        (2..=8).map(case).collect::<String>(),
        hot[0],
        hot[1]
    )
}

fn they_skip_the_table(arch: Arch) {
    let folder = Folder::new();
    let hots = [[0, 0], [2, 6], [3, 4], [99, 99]];
    // With BTI, a target that is reached directly must still be one that the table may jump to.
    let header = if arch == Aarch64 { "target aarch64 use_bti\n" } else { "" };
    let all_calls: String = hots.map(|[a, b]| format!("; print: %f(999, {a}, {b})\n")).concat();
    folder.write("all.clif", format!("{header}{}{all_calls}", switch([1, 5])));
    let expected = run(&folder, "all.clif", arch, "");
    for hot in hots {
        folder.write("switch.clif", format!("{header}{}", switch(hot)));
        run(&folder, "switch.clif", arch, &format!("-fprofile-generate=p{}", hot[0]));
        let guided = format!("-fprofile-use=p{} --strict", hot[0]);
        let dispatches = |flags: &str| {
            folder.run(&format!("codealign compile switch.clif --target {arch} {flags} --weigh-by p{} --report r.json", hot[0]));
            number(&folder.json("r.json")["dispatches"])
        };
        assert_eq!(
            [dispatches(""), dispatches(&format!("{guided} -fno-reorder-blocks"))],
            [dispatches("--preset=fit"); 2]
        );
        assert!(
            dispatches(&guided) <= 125.0 && (dispatches("") >= 875.0 || hot[0] == 99),
            "{hot:?}"
        );
        for flags in ["", "--preset=fit", "-align-all-blocks=4"] {
            assert_eq!(
                run(&folder, "all.clif", arch, &format!("{guided} {flags}")),
                expected,
                "{hot:?} {flags}"
            );
        }
    }
}

fn small_tables_are_replaced(arch: Arch) {
    let folder = Folder::new();
    let header = if arch == Aarch64 { "target aarch64 use_bti\n" } else { "" };
    let calls: String =
        (-1..11).map(|index| format!("; print: %f(99, {index}, {index})\n")).collect();
    for (more, is_small) in [(String::new(), true), (", block2, block4, block6".repeat(6), false)] {
        folder.write("switch.clif", format!("{header}{}{calls}", switch_of([2, 6], &more)));
        let expected = run(&folder, "switch.clif", arch, &format!("-fprofile-generate={is_small}"));
        let guided = format!("-fprofile-use={is_small}");
        for flags in ["--preset=fit", "-fshuffle-blocks=1 -align-all-blocks=4", &guided] {
            assert_eq!(run(&folder, "switch.clif", arch, &format!("{flags} --strict")), expected);
            let listing =
                folder.run(&format!("codealign compile switch.clif --target {arch} {flags} -S"));
            assert_eq!(listing.contains(".long"), !is_small, "{flags}: {listing}");
            assert_eq!(listing.contains("in place of a table"), is_small, "{flags}");
        }
        let kept = "--preset=fit -fno-reorder-blocks -S";
        assert!(
            folder
                .run(&format!("codealign compile switch.clif --target {arch} {kept}"))
                .contains(".long")
        );
    }
}

fn a_lone_default_needs_no_table() {
    let folder = Folder::new();
    let function = "function %f(i32) -> i32 {\nblock0(v0: i32):\n br_table v0, block1, []\nblock1:\n v1 = iconst.i32 7\n return v1\n}\n";
    folder.write("f.clif", format!("{function}; run: %f(0) == 7\n; run: %f(-1) == 7\n"));
    let has_table = |flags: &str| {
        folder
            .run(&format!("codealign compile f.clif --target x86_64 {flags} -S"))
            .contains("jmp r")
    };
    assert!(has_table("") && !has_table("--preset=fit"));
    folder.run("codealign run f.clif --preset=fit");
}

fn they_are_shown() {
    let folder = Folder::new();
    folder.write("switch.clif", switch([2, 6]));
    folder.run("codealign run switch.clif -fprofile-generate");
    for command in [
        "compile switch.clif -fprofile-use -S",
        "diff switch.clif -b -fprofile-use",
        "cfg switch.clif -fprofile-use",
    ] {
        let shown = folder.run(&format!("codealign {command}"));
        assert!(shown.contains("hot case"), "{command}: {shown}");
    }
}

fn weighing_changes_no_byte() {
    let folder = Folder::new();
    for (name, hot) in [("other", [0, 0]), ("own", [2, 6])] {
        folder.write("switch.clif", switch(hot));
        folder.run(&format!("codealign run switch.clif -fprofile-generate={name}"));
    }
    let taken = ["", "--preset=fit", "-fprofile-use=other", "-fprofile-use=own"].map(|flags| {
        folder.run(&format!("codealign compile switch.clif {flags} -o plain.o"));
        folder.run(&format!(
            "codealign compile switch.clif {flags} --weigh-by=own -o weighed.o --report r.json"
        ));
        assert_eq!(folder.read("plain.o"), folder.read("weighed.o"), "{flags}");
        let report = folder.json("r.json");
        number(&report["taken_branches"]) + number(&report["dispatches"])
    });
    assert!(taken[..3].iter().all(|&other| taken[3] < other), "{taken:?}");
}
