//! Audits of other compilers' code, against what those compilers say and do.

use crate::support::{Folder, Suite, number, program, text_of, tool};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use object::{Object, ObjectSymbol};
use serde_json::Value;

pub fn add(suite: &mut Suite) {
    suite.on(
        &[X86_64, Aarch64, Alpha],
        "audit::padding_is_what_the_directives_made",
        &["gcc"],
        padding_is_what_the_directives_made,
    );
    suite.on(
        &[X86_64, Aarch64, Alpha],
        "audit::what_if_matches_a_recompile",
        &["gcc"],
        what_if_matches_a_recompile,
    );
    crate::tests!(suite, ["clang-19"], every_object_format_is_read);
    crate::tests!(
        suite,
        ["gcc", "strip", "ar"],
        stripped_files_and_archives_are_read,
        no_ops_that_are_not_padding_are_kept_out,
        bad_files_are_named
    );
    crate::tests!(
        suite,
        [],
        a_binary_tells_what_its_compilation_reported,
        the_limit_sets_the_exit_status,
        names_stay_text,
        diff_shows_only_real_changes
    );
}

pub fn audit(folder: &Folder, arguments: &str) -> Value {
    let report: Value =
        serde_json::from_str(&folder.run(&format!("codealign audit --format json {arguments}")))
            .unwrap();
    let sum = |keys: &[&str]| keys.iter().map(|key| report[key].as_u64().unwrap()).sum::<u64>();
    assert_eq!(
        sum(&["text_bytes"]),
        sum(&["code_bytes", "data_bytes", "padding_bytes", "unknown_bytes"])
    );
    let causes = report["padding_by_cause"]
        .as_object()
        .unwrap()
        .values()
        .map(|bytes| bytes.as_u64().unwrap());
    assert_eq!(causes.sum::<u64>(), sum(&["padding_bytes"]));
    report
}

fn padding_is_what_the_directives_made(arch: Arch) {
    let folder = Folder::new();
    let gcc = tool(arch, "gcc");
    folder.run(&format!(
        "{gcc} -O2 -falign-loops=32 -falign-jumps=16 -fno-reorder-functions -S switch.c"
    ));
    // Labels on both sides of each directive in the text measure it.
    let mut source = String::new();
    let mut in_text = false;
    for (number, line) in String::from_utf8(folder.read("switch.s")).unwrap().lines().enumerate() {
        let directive = line.split_whitespace().next().unwrap_or_default();
        in_text = directive == ".text"
            || (in_text && ![".section", ".data", ".bss"].contains(&directive));
        source += &if in_text && directive.ends_with("align") {
            format!("before{number}:\n{line}\nafter{number}:\n")
        } else {
            format!("{line}\n")
        };
    }
    folder.write("measured.s", source);
    folder.run(&format!("{gcc} -c measured.s switch.s"));
    let measured = folder.read("measured.o");
    let file = object::File::parse(&*measured).unwrap();
    let sum = |prefix| {
        file.symbols()
            .filter(|symbol| symbol.name().unwrap().starts_with(prefix))
            .map(|symbol| symbol.address())
            .sum::<u64>()
    };
    // On Alpha, gas also fills the end of the section.
    let last_end = file
        .symbols()
        .filter(|symbol| symbol.kind() == object::SymbolKind::Text)
        .map(|symbol| symbol.address() + symbol.size())
        .max()
        .unwrap();
    let expected = sum("after") - sum("before") + text_of(&measured).len() as u64 - last_end;

    let report = audit(&folder, "switch.o");
    assert!(expected > 50);
    assert_eq!((&report["padding_bytes"], &report["unknown_bytes"]), (&expected.into(), &0.into()));
}

fn what_if_matches_a_recompile(arch: Arch) {
    let folder = Folder::new();
    let gcc = tool(arch, "gcc");
    folder.run(&format!("{gcc} -O2 -c nest.c loops.c"));
    let report = audit(
        &folder,
        "nest.o loops.o --what-if --preset=none --what-if '' --what-if=-prefalign=4",
    );
    folder.run(&format!(
        "{gcc} -O2 -fno-align-functions -fno-align-jumps -fno-align-loops -c nest.c loops.c"
    ));
    assert_eq!(report["what_if"][0]["text_bytes"], audit(&folder, "nest.o loops.o")["text_bytes"]);
    assert_eq!(report["what_if"][0]["padding_bytes"], 0);
    assert_eq!(report["what_if"][1]["text_bytes"], report["text_bytes"]);
    assert_eq!(report["what_if"][2]["flags"], "-prefalign=4");
}

fn every_object_format_is_read() {
    let folder = Folder::new();
    folder.write("table.c", "int f(int), g(int);\nint pick(int x) { switch (x) { case 0: return f(3); case 1: return g(5) + 1; case 2: return f(x) * 3; case 3: return 9; case 4: return g(2) - 4; } return 0; }");
    for triple in [
        "x86_64-linux-gnu",
        "aarch64-linux-gnu",
        "x86_64-apple-macos",
        "arm64-apple-macos",
        "x86_64-windows-msvc",
        "aarch64-windows-msvc",
    ] {
        // Clang cannot write Windows unwind data for aarch64 functions that hold padding.
        let options = "-O1 -falign-loops=64 -fno-unwind-tables -fno-asynchronous-unwind-tables";
        folder.run(&format!("clang-19 --target={triple} {options} -c nest.c table.c"));
        let report = audit(&folder, "nest.o table.o");
        assert_eq!(
            [&report["functions"], &report["loops"], &report["unknown_bytes"]],
            [2, 1, 0],
            "{triple}"
        );
        assert!(number(&report["padding_by_cause"]["loop"]) > 0.0, "{triple}");
        // For Mach-O, Clang puts x86-64 jump tables in the text.
        assert_eq!(
            report["data_bytes"],
            if triple == "x86_64-apple-macos" { 20 } else { 0 },
            "{triple}"
        );
    }
}

fn stripped_files_and_archives_are_read() {
    let folder = Folder::new();
    folder.run("gcc -O2 -falign-loops=64 -c switch.c nest.c");
    folder.run("gcc switch.o -o full");
    folder.run("strip full -o stripped");
    let [full, stripped] = ["full", "stripped"].map(|name| audit(&folder, name));
    assert!(number(&full["padding_by_cause"]["loop"]) > 0.0);
    assert_eq!(full["padding_by_cause"]["loop"], stripped["padding_by_cause"]["loop"]);

    folder.run("ar rc both.a switch.o nest.o nest.c");
    let archive = audit(&folder, "both.a --by file -n 1");
    assert_eq!(archive["padding_bytes"], audit(&folder, "switch.o nest.o")["padding_bytes"]);
    assert_eq!(
        [&archive["rows"][0]["name"], &archive["rows"][1]["name"]],
        ["both.a(switch.o)", "[1 others]"]
    );
    assert_eq!(audit(&folder, "both.a --filter ^nest$")["functions"], 1);
}

fn no_ops_that_are_not_padding_are_kept_out() {
    let folder = Folder::new();
    folder.run("gcc -O2 -fPIC -fno-align-functions -fno-align-jumps -fno-align-loops -fpatchable-function-entry=8 -c switch.c");
    assert_eq!(audit(&folder, "switch.o")["padding_bytes"], 0);
    // The linker rewrites the TLS sequence, with NOPs to fill it out.
    folder.write(
        "tls.c",
        "__thread int value;\nint get(void) { return value; }\nint main(void) { return get(); }",
    );
    folder.run("gcc -O1 -fPIC tls.c -o tls");
    assert_eq!(audit(&folder, "tls --filter ^get$")["executed_padding_bytes"], 0);
}

fn bad_files_are_named() {
    let folder = Folder::new();
    folder.run("gcc -O2 -c nest.c");
    folder.run("ar rc nest.a nest.o");
    folder.run("gcc -O2 -flto -c loops.c");
    let lto = folder.read("loops.o");
    let object = folder.read("nest.o");
    let archive = folder.read("nest.a");
    let mut foreign = object.clone();
    foreign[18] = 243;
    // The address of the first section, `.text`.
    let mut wrapped = object.clone();
    let headers = u64::from_le_bytes(object[40..48].try_into().unwrap()) as usize;
    wrapped[headers + 64 + 16..][..8].fill(0xff);
    for (contents, expected) in [
        (&object[..object.len() / 2], "cut short"),
        (&object[..10], "cut short"),
        (&archive[..archive.len() - 100], "bad(nest.o)"),
        (&archive[..archive.len() - object.len() - 60], "cut short"),
        (&lto, "LTO"),
        (&wrapped, "end of the address space"),
        (&foreign, "Riscv64"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not an object"),
    ] {
        folder.write("bad", contents);
        let message = folder.fail("codealign audit bad", 2);
        assert!(
            message.starts_with("error: bad")
                && message.contains(expected)
                && message.lines().count() == 1,
            "{message}"
        );
    }
}

/// A folder whose `features.clif` has no stack probe. That loop is part of a prologue, and
/// nothing in a binary says so.
fn without_probe_loop() -> Folder {
    let folder = Folder::new();
    folder.write(
        "features.clif",
        program("features.clif").replace("probestack=true", "probestack=false"),
    );
    folder
}

/// The lifter for files knows none of Cranelift's metadata, and must find the same anyway.
fn a_binary_tells_what_its_compilation_reported() {
    let folder = without_probe_loop();
    for (input, target) in ["features.clif", "runtime.wat"]
        .into_iter()
        .flat_map(|input| [(input, "x86_64"), (input, "aarch64")])
    {
        let arguments = format!("{input} --target {target} -malign-loops=6 -malign-jumps=4");
        folder.run(&format!("codealign compile {arguments} -o out"));
        let found = audit(&folder, "out");
        let reported = audit(&folder, &arguments);
        for key in [
            "functions",
            "text_bytes",
            "padding_bytes",
            "executed_padding_bytes",
            "data_bytes",
            "unknown_bytes",
            "loops",
        ] {
            assert_eq!(number(&found[key]), number(&reported[key]), "{arguments}: {key}");
        }
    }
}

fn the_limit_sets_the_exit_status() {
    let folder = Folder::new();
    folder.run("codealign audit loops.clif --max-padding 5");
    assert!(
        folder
            .fail("codealign audit loops.clif -malign-loops=6 --max-padding 5", 1)
            .contains("over the limit of 5%")
    );
    let unmatched = folder.fail("codealign audit loops.clif --filter ^absent --max-padding 99", 2);
    assert!(unmatched.contains("examined nothing"), "{unmatched}");
    // With no symbols and no frames, nothing says where the functions are.
    let mut object = object::write::Object::new(
        object::BinaryFormat::Elf,
        object::Architecture::X86_64,
        object::Endianness::Little,
    );
    let text = object.section_id(object::write::StandardSection::Text);
    object.append_section_data(text, &[0x06; 100], 1);
    folder.write("unread.o", object.write().unwrap());
    assert!(
        folder.fail("codealign audit unread.o --max-padding 50", 2).contains("could not be read")
    );
    assert!(
        folder
            .fail("codealign chain unread.o --require -falign-functions=16", 2)
            .contains("could not be read")
    );
}

fn names_stay_text() {
    let folder = Folder::new();
    folder.run("codealign compile loops.clif -malign-loops=6 -o plain.o");
    let mut object = folder.read("plain.o");
    for (old, new) in [
        (&b"hash\0"[..], &b"<b>\"\0"[..]),
        (b"dot\0", b"=1\x1b\0"),
        (b"sum\0", "\u{ffff}\0".as_bytes()),
    ] {
        let at = object.windows(old.len()).position(|window| window == old).unwrap();
        object[at..at + new.len()].copy_from_slice(new);
    }
    folder.write("odd.o", object);
    let page = folder.run("codealign audit odd.o --format html --what-if --preset=none");
    assert!(page.contains(">&lt;b&gt;&quot;</td>") && !page.contains('\x1b'));
    let csv = folder.run("codealign audit odd.o --format csv");
    assert!(csv.contains("row,\"<b>\"\"\",") && csv.contains("row,'=1\\u{1b},"), "{csv}");
    assert!(folder.run("codealign audit odd.o").contains(" =1\\u{1b}\n"));
    assert!(
        folder.run("codealign cfg odd.o --function '<b>\"'").contains(": &lt;b&gt;&quot;</text>")
    );
    let drawing = folder.run("codealign cfg odd.o --function \u{ffff}");
    assert!(drawing.contains(": \\u{ffff}</text>") && !drawing.contains('\u{ffff}'));
    folder.run("codealign cfg odd.o --function '<b>\"' -o G.DOT");
    assert!(String::from_utf8(folder.read("G.DOT")).unwrap().contains("label=\"odd.o: <b>\\\"\""));
}

fn diff_shows_only_real_changes() {
    let folder = without_probe_loop();
    let changes = |line: &str| -> Vec<_> {
        folder
            .run(line)
            .lines()
            .skip(2)
            .filter(|line| line.starts_with(['+', '-']))
            .map(|line| line[7..].trim().to_owned())
            .collect()
    };
    let padded =
        changes("codealign diff features.clif -a -O2 -b '-malign-functions=6 -malign-jumps=5'");
    assert!(padded.len() > 5 && padded.iter().all(|line| line.starts_with("; pad")), "{padded:?}");

    folder.run("codealign compile features.clif -o old.o");
    folder.run("codealign compile features.clif -malign-functions=6 -malign-jumps=5 -o new.o");
    assert_eq!(changes("codealign diff old.o new.o --listing"), padded);
    assert_eq!(changes("codealign diff old.o old.o --listing"), [""; 0]);
}
