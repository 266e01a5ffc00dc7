//! Audits of release builds: stripped, universal, hardened or made to be patched.

use crate::audit::audit;
use crate::random;
use crate::support::{Folder, Suite, number};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use serde_json::Value;

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        ["clang-19", "ld64.lld-19", "lld-link-19", "llvm-strip-19", "llvm-lipo-19", "llvm-ar-19"],
        stripped_mach_o_and_pe_read_as_with_symbols,
        universal_files_sum_their_slices,
        hot_patch_room_is_no_padding,
        mach_o_sleds_are_no_padding,
        msvc_tables_are_data,
        loops_around_switches_are_found,
        a_zero_entry_does_not_end_pdata,
        type_hashes_belong_to_their_functions
    );
    crate::tests!(
        suite,
        ["gcc", "ar", "llvm-objcopy-19"],
        thin_archives_are_followed_and_refusals_name_the_cause
    );
    crate::tests!(suite, ["go"], stripped_go_reads_as_with_symbols);
    crate::tests!(
        suite,
        ["gcc", "aarch64-linux-gnu-gcc", "clang-19", "ld.lld-19"],
        purposeful_filler_is_no_padding
    );
    crate::tests!(
        suite,
        ["gcc", "strip"],
        a_table_may_follow_a_call,
        data_in_the_text_stays_unknown,
        diff_says_why_a_build_grew
    );
    crate::tests!(suite, [], one_loop_can_be_drawn, constants_end_in_mach_o_and_coff);
    for arch in [X86_64, Aarch64, Alpha] {
        suite.test(format!("shipped::our_objects_read_as_reported::{arch}"), &[], move || {
            our_objects_read_as_reported(arch)
        });
    }
}

#[track_caller]
fn assert_alike(folder: &Folder, named: &str, stripped: &str) -> Value {
    let [expected, found] = [named, stripped].map(|file| audit(folder, file));
    for key in ["padding_bytes", "code_bytes", "data_bytes", "unknown_bytes", "functions", "loops"]
    {
        assert_eq!(number(&found[key]), number(&expected[key]), "{stripped}: {key}");
    }
    assert!(number(&found["padding_bytes"]) > 0.0, "{stripped}");
    assert!(number(&found["unknown_bytes"]) * 1000.0 < number(&found["text_bytes"]), "{stripped}");
    found
}

fn link_mach_o(folder: &Folder, arch: &str) {
    folder.run(&format!(
        "clang-19 --target={arch}-apple-macos12 -O2 -falign-functions=32 -c leaves.c -o {arch}.o"
    ));
    folder
        .run(&format!("ld64.lld-19 -arch {arch} -platform_version macos 12 12 {arch}.o -o {arch}"));
}

const LINK_PE: &str = "lld-link-19 /entry:main /subsystem:console /nodefaultlib";

fn stripped_mach_o_and_pe_read_as_with_symbols() {
    let folder = Folder::new();
    for arch in ["x86_64", "arm64"] {
        link_mach_o(&folder, arch);
        folder.run(&format!("llvm-strip-19 {arch} -o stripped"));
        assert_eq!(assert_alike(&folder, arch, "stripped")["functions"], 8);

        folder.run(&format!("clang-19 --target={arch}-pc-windows-msvc -O2 -falign-functions=32 -ffunction-sections -c leaves.c"));
        folder.run(&format!("{LINK_PE} leaves.o /debug:symtab /out:named.exe"));
        folder.run(&format!("{LINK_PE} leaves.o /out:plain.exe"));
        assert_eq!(assert_alike(&folder, "named.exe", "plain.exe")["functions"], 8);
    }
}

fn stripped_go_reads_as_with_symbols() {
    let folder = Folder::new();
    folder.write("main.go", "package main\nfunc main() { println(1) }\n");
    let go = format!(
        "env CGO_ENABLED=0 GOFLAGS=-buildvcs=false GOCACHE={}",
        folder.path("cache").display()
    );
    for platform in
        ["GOOS=linux GOARCH=amd64", "GOOS=windows GOARCH=amd64", "GOOS=darwin GOARCH=arm64"]
    {
        folder.run(&format!("{go} {platform} go build -o named main.go"));
        folder.run(&format!("{go} {platform} go build '-ldflags=-s -w' -o stripped main.go"));
        assert_alike(&folder, "named", "stripped");
        assert_eq!(audit(&folder, "stripped --filter main.main$")["functions"], 1, "{platform}");
    }
}

fn universal_files_sum_their_slices() {
    let folder = Folder::new();
    for arch in ["x86_64", "arm64"] {
        link_mach_o(&folder, arch);
        folder.run(&format!("llvm-ar-19 rc --format=darwin {arch}.a {arch}.o"));
    }
    for slices in ["x86_64 arm64", "x86_64.a arm64.a"] {
        folder.run(&format!("llvm-lipo-19 -create {slices} -output both"));
        assert_alike(&folder, slices, "both");
    }
    let rows = audit(&folder, "both --by file")["rows"].to_string();
    assert!(
        rows.contains("both[arm64](arm64.o)") && rows.contains("both[x86_64](x86_64.o)"),
        "{rows}"
    );

    folder.run("clang-19 --target=i386-apple-macos10.13 -O2 -c leaves.c -o i386.o");
    folder.run("llvm-lipo-19 -create i386.o x86_64.o -output mixed");
    assert!(number(&audit(&folder, "mixed")["unknown_bytes"]) > 100.0);
    assert!(folder.fail("codealign audit mixed --max-padding 50", 2).contains("could not be read"));
    folder.write("cut", &folder.read("both")[..100]);
    assert!(folder.fail("codealign audit cut", 2).contains("cut short"));
}

/// With alignment off there is no padding, and with it on, taking the padding away gives that build.
fn purposeful_filler_is_no_padding() {
    let folder = Folder::new();
    let (gcc, arm_gcc) = ("gcc", "aarch64-linux-gnu-gcc");
    let (clang, arm_clang) = ("clang-19", "clang-19 --target=aarch64-linux-gnu");
    for (compiler, flags) in [
        (gcc, "-fpatchable-function-entry=5"),
        (gcc, "-fpatchable-function-entry=16,16"),
        (gcc, "-fpatchable-function-entry=7,3 -fcf-protection"),
        (
            gcc,
            "-fno-pic -pg -mfentry -mnop-mcount -mrecord-mcount -minstrument-return=nop5 -mrecord-return",
        ),
        (gcc, "-fno-pic -pg -mfentry -mnop-mcount -fcf-protection"),
        (gcc, "-mharden-sls=all"),
        (gcc, "-mharden-sls=indirect-jmp"),
        (gcc, "-fpatchable-function-entry=2 '-Dnoinline=noinline,patchable_function_entry(16,8)'"),
        (arm_gcc, "-fpatchable-function-entry=4,2 -mbranch-protection=standard"),
        (gcc, "-mharden-sls=all -mindirect-branch=thunk -mfunction-return=thunk"),
        (gcc, "-Dnoinline=noinline,ms_hook_prologue"),
        (arm_gcc, "-fpatchable-function-entry=4,2"),
        (arm_gcc, "-fpatchable-function-entry=2 -mbranch-protection=standard -mharden-sls=all"),
        (clang, "-fpatchable-function-entry=9,4"),
        (clang, "-mharden-sls=all"),
        (clang, "-fxray-instrument -fxray-instruction-threshold=1"),
        (arm_clang, "-fpatchable-function-entry=3,1 -mbranch-protection=bti"),
        (arm_clang, "-fxray-instrument -fxray-instruction-threshold=1"),
    ] {
        let off = if compiler.starts_with("clang") {
            "-Os"
        } else {
            "-O2 -fno-align-functions -fno-align-loops -fno-align-jumps"
        };
        folder.run(&format!("{compiler} {off} {flags} -c leaves.c -o off.o"));
        folder.run(&format!("{compiler} {off} {flags} -falign-functions=32 -c leaves.c -o on.o"));
        let [off, on] = ["off.o", "on.o"]
            .map(|file| audit(&folder, &format!("{file} --what-if --preset=none")));
        // XRay keeps its sleds on even addresses.
        let slack = if compiler == clang && flags.contains("xray") { 16.0 } else { 0.0 };
        assert!(
            number(&off["padding_bytes"]) <= slack,
            "{compiler} {flags}: {}",
            off["padding_bytes"]
        );
        assert!(number(&on["padding_bytes"]) > 0.0, "{compiler} {flags}");
        for report in [&off, &on] {
            let lost = number(&off["text_bytes"]) - number(&report["what_if"][0]["text_bytes"]);
            assert!(
                lost.abs() <= slack && report["unknown_bytes"] == 0,
                "{compiler} {flags}: {lost}"
            );
        }
        if !flags.contains("-fno-pic") {
            for strip in ["", "-s"] {
                folder.run(&format!(
                    "ld.lld-19 {strip} -pie -e main --unresolved-symbols=ignore-all off.o -o linked"
                ));
                let padding = number(&audit(&folder, "linked")["padding_bytes"]);
                assert!(padding <= slack, "{compiler} {flags}, linked {strip}: {padding}");
            }
        }
    }
}

fn mach_o_sleds_are_no_padding() {
    let folder = Folder::new();
    folder.run("clang-19 --target=arm64-apple-macos12 -Os -fxray-instrument -fxray-instruction-threshold=1 -c leaves.c");
    assert_eq!(audit(&folder, "leaves.o")["padding_bytes"], 0);
}

/// Their symbols have no sizes, so nothing says where a function's constants end.
fn constants_end_in_mach_o_and_coff() {
    let folder = Folder::new();
    let function = |name| {
        format!(
            "function %{name}() -> i32x4 {{\nblock0:\n v0 = vconst.i32x4 [1 2 3 0]\n return v0\n}}\n"
        )
    };
    folder.write("two.clif", function("f") + &function("g"));
    for target in ["aarch64-apple-darwin", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"] {
        folder.run(&format!("codealign compile two.clif --target {target} -malign-functions=7 -o two.o --report report.json"));
        let reported = number(&folder.json("report.json")["padding_bytes"]);
        assert_eq!(number(&audit(&folder, "two.o")["padding_bytes"]), reported, "{target}");
    }
}

fn hot_patch_room_is_no_padding() {
    let folder = Folder::new();
    folder.run("clang-19 --target=x86_64-pc-windows-msvc -Os -fms-hotpatch -gcodeview -g -ffunction-sections -c leaves.c");
    let [plain, roomy] = ["", "/functionpadmin"].map(|option| {
        folder.run(&format!("{LINK_PE} leaves.o {option} /out:linked.exe"));
        audit(&folder, "linked.exe --what-if --preset=none")
    });
    let least = |report: &Value| number(&report["what_if"][0]["text_bytes"]);
    assert_eq!(least(&roomy), least(&plain) + 8.0 * 6.0);
}

fn msvc_tables_are_data() {
    let folder = Folder::new();
    folder.write(
        "table.s",
        ".globl main\nmain: cmp $2, %ecx\nja 3f\nlea __ImageBase(%rip), %rdx\nmov 4f@IMGREL(%rdx,%rcx,4), %eax\n\
         add %rdx, %rax\njmp *%rax\n1: mov $7, %eax\nret\n2: jmp leaf\n3: call leaf\n.p2align 2\n\
         4: .long 1b@IMGREL, 2b@IMGREL, 3b@IMGREL\n.byte 0, 2, 1, 6\n.p2align 5, 0xcc\nleaf: ret\n",
    );
    folder.run("clang-19 --target=x86_64-pc-windows-msvc -c table.s");
    folder.run(&format!("{LINK_PE} table.o /largeaddressaware:no /out:table.exe"));
    let report = audit(&folder, "table.exe");
    assert_eq!([&report["functions"], &report["data_bytes"], &report["unknown_bytes"]], [2, 16, 0]);
}

fn a_table_may_follow_a_call() {
    let folder = Folder::new();
    folder.write("table.s",
        ".globl f\nf: lea 3f(%rip), %rdx\nmovslq (%rdx,%rdi,4), %rax\nadd %rdx, %rax\njmp *%rax\n\
         1: je 1f\nlock\n1: incl (%rsi)\n2: call abort\n.p2align 2\n3: .long 2b-3b, f-3b, 2b-3b\n.size f, .-f\n");
    folder.run("gcc -c table.s");
    let report = audit(&folder, "table.o");
    assert_eq!(
        [&report["data_bytes"], &report["padding_bytes"], &report["unknown_bytes"]],
        [12, 2, 0]
    );
}

fn data_in_the_text_stays_unknown() {
    let folder = Folder::new();
    let mut noise = vec![0; 4096];
    rand::Rng::fill(&mut random::seeded(1), &mut noise[..]);
    folder.write("noise", noise);
    folder.write("noise.s", ".text\n.incbin \"noise\"\n.section .note.GNU-stack,\"\"\n");
    folder.run("gcc -O2 leaves.c noise.s -o linked");
    folder.run("strip linked");
    assert!(number(&audit(&folder, "linked")["unknown_bytes"]) > 4000.0);
}

fn our_objects_read_as_reported(arch: Arch) {
    let folder = Folder::new();
    let seeds = std::env::var("CODEALIGN_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let rng = &mut random::seeded(seed);
        folder.write("random.clif", random::program(rng, 4));
        let orders = ["", "-freorder-blocks", "-fshuffle-blocks=1"];
        let order = orders[if arch == Alpha { 0 } else { seed as usize % 3 }];
        let flags = format!(
            "{} {order} --fill={}",
            random::policy(rng, arch),
            ["nop", "trap"][seed as usize % 2]
        );
        folder.run(&format!(
            "codealign compile random.clif --target {arch} {flags} -o out.o --report report.json"
        ));
        let found = audit(&folder, "out.o");
        let reported = folder.json("report.json");
        for key in ["text_bytes", "padding_bytes"] {
            assert_eq!(
                number(&found[key]),
                number(&reported[key]),
                "seed {seed}, {key}: {}",
                folder.run(&format!(
                    "codealign diff random.clif out.o --target {arch} -a '{flags}' --listing"
                ))
            );
        }
    }
}

fn diff_says_why_a_build_grew() {
    let folder = Folder::new();
    folder.run("gcc -O2 -c leaves.c -o old.o");
    folder.write(
        "more.c",
        "#include \"leaves.c\"\nconst char table[500] = {1};\nint extra(void) { return 7; }\n",
    );
    folder.run("gcc -O2 -falign-functions=64 -c more.c -o new.o");
    let text = folder.run("codealign diff old.o new.o");
    assert!(
        text.lines().count() < 60 && text.contains("code +6,") && !text.contains("@@"),
        "{text}"
    );
    assert!(folder.run("codealign diff old.o new.o --listing").contains("@@ extra"));

    let json: Value =
        serde_json::from_str(&folder.run("codealign diff old.o new.o --format json")).unwrap();
    let growth = |row: &Value| number(&row["new_bytes"]) - number(&row["old_bytes"]);
    let grown = number(&json["new"]["text_bytes"]) - number(&json["old"]["text_bytes"]);
    for table in ["causes", "functions"] {
        assert_eq!(json[table].as_array().unwrap().iter().map(growth).sum::<f64>(), grown);
    }
    assert!(
        json["sections"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == ".rodata" && growth(it) >= 500.0)
    );
    assert_eq!(json["new"]["padding_by_cause"], audit(&folder, "new.o")["padding_by_cause"]);

    let percent = 100.0 * grown / number(&json["old"]["text_bytes"]);
    folder.run(&format!("codealign diff old.o new.o --max-growth {}", percent + 0.1));
    folder.fail(&format!("codealign diff old.o new.o --max-growth {}", percent - 0.1), 1);
    assert!(
        folder
            .fail("codealign diff old.o new.o --filter absent --max-growth 5", 2)
            .contains("examined nothing")
    );
    folder.fail("codealign diff old.o new.o -o old.o", 2);
    assert!(folder.run("codealign diff old.o new.o --format html").contains(">extra</td>"));
}

fn one_loop_can_be_drawn() {
    let folder = Folder::new();
    folder.run("codealign compile loops.clif -o loops.o --report report.json");
    let report = folder.json("report.json");
    let function = &report["by_function"][1];
    let address = (number(&function["address"]) + number(&function["loops"][0]["offset"])) as u64;
    let whole = folder.run(&format!("codealign cfg loops.o --function {}", function["name"]));
    let part = folder.run(&format!("codealign cfg loops.o --loop {:#x}", address + 1));
    assert!(
        part.contains(&format!("the loop at {address:#x}")) && part.contains("jump back"),
        "{part}"
    );
    assert!(whole.contains(" ret<") && !part.contains(" ret<"));
    assert!(folder.fail("codealign cfg loops.o --loop ffffff", 2).contains("no loop at 0xffffff"));
}

fn loops_around_switches_are_found() {
    let folder = Folder::new();
    for target in
        ["x86_64-linux-gnu", "x86_64-apple-macos11", "x86_64-pc-windows-msvc", "aarch64-linux-gnu"]
    {
        folder.run(&format!("clang-19 --target={target} -Os -c machine.c"));
        let report = audit(&folder, "machine.o");
        assert_eq!(number(&report["loops"]) + number(&report["uncounted_loops"]), 2.0, "{target}");
    }
}

fn a_zero_entry_does_not_end_pdata() {
    use object::{Object, ObjectSection};
    let folder = Folder::new();
    // The second function holds bytes that do not decode, so only its entry can show where it is.
    let function = |name, body| {
        format!(
            ".globl {name}\n.seh_proc {name}\n{name}: push %rbx\n.seh_pushreg %rbx\n.seh_endprologue\n{body}\n.seh_endproc\n"
        )
    };
    folder.write("p.s", function("main", "pop %rbx\nret") + &function("other", ".byte 6, 6"));
    folder.run("clang-19 --target=x86_64-pc-windows-msvc -c p.s");
    folder.run(&format!("{LINK_PE} p.o /out:p.exe"));
    let mut file = folder.read("p.exe");
    let expected = audit(&folder, "p.exe")["unread"].clone();
    let (at, _) = object::File::parse(&*file)
        .unwrap()
        .section_by_name(".pdata")
        .unwrap()
        .file_range()
        .unwrap();
    file[at as usize..][..12].fill(0);
    folder.write("p.exe", file);
    assert!(expected.to_string().contains("[function at"), "{expected}");
    assert_eq!(audit(&folder, "p.exe")["unread"], expected);
}

fn type_hashes_belong_to_their_functions() {
    let folder = Folder::new();
    for target in ["x86_64", "aarch64"] {
        for flags in ["kcfi", "kcfi -fpatchable-function-entry=5,5", "function"] {
            let clang = format!(
                "clang-19 --target={target}-linux-gnu -fsanitize={flags} -Os -fPIC -fasynchronous-unwind-tables"
            );
            folder.run(&format!("{clang} -falign-functions=64 -c leaves.c"));
            let report = audit(&folder, "leaves.o");
            assert_eq!(
                [&report["functions"], &report["unknown_bytes"]],
                [8, 0],
                "{target} {flags}"
            );
            folder.run("ld.lld-19 -shared -Bsymbolic leaves.o -o named");
            folder.run("llvm-strip-19 named -o stripped");
            assert_alike(&folder, "named", "stripped");
        }
    }
    // The sleds of events are longer than those of entries.
    folder.write(
        "event.c",
        "void f(char *p, long n) { __xray_customevent(p, n); __xray_typedevent(1, p, n); }",
    );
    for target in ["x86_64", "aarch64"] {
        folder.run(&format!("clang-19 --target={target}-linux-gnu -Os -fxray-instrument -fxray-instruction-threshold=1 -c event.c"));
        assert!(number(&audit(&folder, "event.o")["padding_bytes"]) <= 3.0, "{target}");
    }
}

fn thin_archives_are_followed_and_refusals_name_the_cause() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("lib")).unwrap();
    folder.run("gcc -O2 -c leaves.c loops.c");
    folder.run("ar rc whole.a leaves.o loops.o");
    folder.run("ar rcT lib/thin.a leaves.o loops.o");
    assert_alike(&folder, "whole.a", "lib/thin.a");
    assert!(folder.fail("codealign realign lib/thin.a -o out.a", 2).contains("thin archive"));
    std::fs::remove_file(folder.path("loops.o")).unwrap();
    assert!(folder.fail("codealign audit lib/thin.a", 2).contains("loops.o: No such file"));

    folder.run("gcc leaves.o -o program");
    folder.run("llvm-objcopy-19 --strip-sections program");
    assert!(folder.fail("codealign audit program", 2).contains("no section headers"));
}
