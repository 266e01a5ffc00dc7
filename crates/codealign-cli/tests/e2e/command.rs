//! The command's contract: reports, messages, exit codes and files.

use crate::support::{Folder, Suite, program, repository, text_of};
use object::{Object, ObjectSymbol};
use std::os::unix::fs::PermissionsExt;

pub fn add(suite: &mut Suite) {
    crate::tests!(suite, ["alpha-linux-gnu-gcc"], each_example_in_the_help_runs);
    crate::tests!(
        suite,
        [],
        the_report_matches_the_object,
        the_log_shows_each_phase_and_each_pad,
        bad_input_is_one_line_and_leaves_old_output,
        a_failing_line_is_named_and_the_rest_still_run,
        wasi_commands_get_their_arguments_and_status,
        files_as_people_save_them_work_like_clean_ones,
        outputs_are_replaced_together_or_not_at_all,
        a_closed_pipe_changes_no_outcome,
        entities_may_be_numbered_with_gaps,
        a_target_with_an_unknown_part_is_refused,
        the_b_key_compiles_without_frames,
    );
}

fn the_report_matches_the_object() {
    let folder = Folder::new();
    folder.run("codealign compile frames.clif --target x86_64 -malign-loops=6 -malign-functions=4 -o out.o --report r.json");
    let report = folder.json("r.json");
    assert_eq!(report["text_bytes"], text_of(&folder.read("out.o")).len());
    for (key, value) in [
        ("format_version", 1),
        ("functions", 2),
        ("skipped_functions", 0),
        ("loops", 1),
        ("needless_crossings", 0),
    ] {
        assert_eq!(report[key], value, "{key}");
    }
    let pad = &report["by_function"][1]["pads"][0];
    assert_eq!((&pad["cause"], &pad["bytes"]), (&"loop".into(), &report["executed_padding_bytes"]));
    assert!(
        ["codegen_seconds", "pass_seconds", "check_seconds"]
            .iter()
            .all(|key| report[key].as_f64().unwrap() > 0.0)
    );
}

fn entities_may_be_numbered_with_gaps() {
    let folder = Folder::new();
    folder.write(
        "gaps.clif",
        "function %g() -> i32 {\nblock4:\n v7 = iconst.i32 7\n return v7\n}
         function %f() -> i32 {\n ss2 = explicit_slot 8\n gv3 = symbol colocated %g\n sig5 = () -> i32\n fn2 = colocated %g sig5
         block0:\n v0 = call fn2()\n v1 = symbol_value.i64 gv3\n v2 = call_indirect sig5, v1()\n v3 = iadd v0, v2\n return v3\n}
         ; run: %f() == 14",
    );
    assert_eq!(folder.run("codealign run gaps.clif"), "1 passed, 0 failed\n");
    for target in ["aarch64", "alpha"] {
        folder.run(&format!("codealign compile gaps.clif --target {target} -o gaps.o"));
        let object = folder.read("gaps.o");
        assert!(
            object::File::parse(&*object).unwrap().symbols().all(|it| !it.is_undefined()),
            "{target}"
        );
    }
    folder.write("early.clif", "; run: %f() == 1\nfunction %f() -> i8 {\nblock0:\n v0 = iconst.i8 0\n return v0\n}\n; run: %f() == 0");
    assert!(folder.fail("codealign run early.clif", 1).contains("1 passed, 1 failed"));
    assert!(folder.run("codealign --version").contains("Wasmtime 48.0."));
    assert!(folder.fail("codealign run loops.clif", 2).contains("nothing was run"));
}

fn a_target_with_an_unknown_part_is_refused() {
    let folder = Folder::new();
    for target in
        ["x86_64-banana", "x86_64-v3", "aarch64-banana-linux-gnu", "alphabet", "alpha-linux-banana"]
    {
        folder.fail(&format!("codealign compile loops.clif --target {target} -S"), 2);
        folder.write("header.clif", format!("target {target}\n{}", program("loops.clif")));
        assert!(folder.fail("codealign compile header.clif -S", 2).contains("line 1: target"));
    }
    for target in ["x86_64-linux-gnu", "aarch64-apple-darwin", "alpha-unknown-linux-gnu"] {
        folder.run(&format!("codealign compile loops.clif --target {target} -S"));
    }
}

fn the_b_key_compiles_without_frames() {
    let folder = Folder::new();
    for (unwinds, warnings) in [(false, 0), (true, 1)] {
        let header = format!(
            "set unwind_info={unwinds}\ntarget aarch64 sign_return_address sign_return_address_with_bkey"
        );
        folder.write("b.clif", format!("{header}\n{}", program("frames.clif")));
        assert_eq!(
            folder
                .fail("codealign compile b.clif --target aarch64 -o b.o", 0)
                .matches("B key")
                .count(),
            warnings
        );
        assert!(
            object::File::parse(&*folder.read("b.o"))
                .unwrap()
                .section_by_name(".eh_frame")
                .is_none()
        );
    }
    // Cranelift panics on this.
    folder.write("panic.clif", "function %wide(i128) {\nblock0(v0: i128):\n return\n}");
    let message = folder.fail("codealign compile panic.clif --target x86_64 -S", 2);
    assert!(message.starts_with("error: panic.clif: function wide: "), "{message}");
}

fn the_log_shows_each_phase_and_each_pad() {
    let folder = Folder::new();
    let output = folder
        .command("codealign compile frames.clif -malign-loops=7 -o out.o")
        .env("RUST_LOG", "codealign=debug")
        .output()
        .unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    for phase in ["lift", "loops", "plan", "relax", "emit", "check"] {
        assert!(
            log.contains(&format!("function{{name=\"call_back\"}}:{phase}:")),
            "{phase}: {log}"
        );
    }
    assert!(log.contains("executed=true cause=loop reason=\"-malign-loops=7\""), "{log}");
}

fn bad_input_is_one_line_and_leaves_old_output() {
    let folder = Folder::new();
    folder.write("out.o", "old");
    folder.write("syntax.clif", "function %f() {\nblock0:\n    retrun\n}");
    folder.write("types.clif", "function %f() -> i32 {\nblock0:\n    return\n}");
    folder.write("cut.wasm", b"\0asm\x01\0\0\0\x01\x20");
    folder.write("bad.wat", "(module\n  (fun))");
    folder.write("empty.clif", "");
    folder.write("gcd.clif", std::fs::read(repository("bench-kernels/gcd.clif")).unwrap());
    for (arguments, expected) in [
        ("missing.clif", "missing.clif: No such file"),
        ("syntax.clif", "syntax.clif: line 3: "),
        ("types.clif", "types.clif: function f: inst0"),
        ("cut.wasm", "cut.wasm: "),
        ("bad.wat", "bad.wat: expected valid module field at 2:4"),
        ("empty.clif", "empty.clif: has no functions"),
        ("frames.clif -malign-loops=16", "-malign-loops=16 is not between"),
        (
            "frames.clif -falign-loop=16",
            "-falign-loop=16 is not an alignment flag: did you mean -falign-loops?",
        ),
        ("out.o", "out.o: the output would replace the input"),
        ("frames.clif --report ./out.o", "./out.o: one output would replace another"),
        ("frames.clif --report missing/r.json", "missing/r.json: No such file"),
        (
            "gcd.clif -ffit-loops -align-all-blocks=8 --strict",
            "gcd.clif: --strict: gcd cannot be aligned: no padding can fit",
        ),
    ] {
        let message = folder.fail(&format!("codealign compile {arguments} -o out.o"), 2);
        assert!(
            message.starts_with(&format!("error: {expected}")) && message.lines().count() == 1,
            "{message}"
        );
        assert_eq!(folder.read("out.o"), b"old");
    }
}

fn outputs_are_replaced_together_or_not_at_all() {
    let folder = Folder::new();
    folder.write("out.o", "old");
    std::fs::set_permissions(folder.path("out.o"), PermissionsExt::from_mode(0o777)).unwrap();
    assert!(
        folder
            .fail("codealign compile frames.clif -o out.o --report /dev/full", 2)
            .contains("No space")
    );
    assert_eq!(folder.read("out.o"), b"old");
    folder.run("codealign compile frames.clif -o out.o");
    assert_eq!(folder.path("out.o").metadata().unwrap().permissions().mode() & 0o777, 0o777);
}

fn a_closed_pipe_changes_no_outcome() {
    let folder = Folder::new();
    let status = |line| {
        let (_, writer) = std::io::pipe().unwrap();
        folder.command(line).stdout(writer).output().unwrap().status.code()
    };
    assert_eq!(status("codealign compile frames.clif -S --report r.json"), Some(0));
    assert_eq!(folder.json("r.json")["functions"], 2);
    assert_eq!(status("codealign audit loops.clif -malign-loops=6 --max-padding 0"), Some(1));
}

fn a_failing_line_is_named_and_the_rest_still_run() {
    let folder = Folder::new();
    folder.write(
        "lines.clif",
        "function %divide(i32) -> i32 {\nblock0(v0: i32):\n v1 = udiv v0, v0\n return v1\n}
         function %spin() -> i8 {\nblock0:\n jump block1\nblock1:\n jump block1\n}
         ; run: %divide(0) == 1\n; run: %divide(2) == 5\n; run: %spin() == 0\n; run: %divide(2) == 1\n",
    );
    assert_eq!(
        folder.fail("codealign run lines.clif --timeout 1", 1),
        "FAILED run: %divide(0) == 1: trapped\nFAILED run: %divide(2) == 5: got 1\n\
         FAILED run: %spin() == 0: did not end within 1 s\n1 passed, 3 failed\n"
    );
}

fn wasi_commands_get_their_arguments_and_status() {
    let folder = Folder::new();
    folder.write(
        "count.wat",
        r#"(module (import "wasi_snapshot_preview1" "args_sizes_get" (func $sizes (param i32 i32) (result i32)))
             (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
             (import "bench" "start" (func $start)) (memory (export "memory") 1)
             (func (export "_start") (call $start) (drop (call $sizes (i32.const 0) (i32.const 4))) (call $exit (i32.load (i32.const 0)))))"#,
    );
    assert_eq!(folder.fail("codealign run count.wat -malign-loops=5 -- -O0 b c", 4), "");
    folder.write("trap.wat", r#"(module (func (export "_start") unreachable))"#);
    assert!(
        folder
            .fail("codealign run trap.wat --preset=gcc", 1)
            .starts_with("error: trap.wat: wasm trap: wasm `unreachable`")
    );
}

fn files_as_people_save_them_work_like_clean_ones() {
    let folder = Folder::new();
    for name in ["features.clif", "runtime.wat"] {
        let clean = folder.run(&format!("codealign compile {name} -S -malign-loops=5"));
        let text = String::from_utf8(folder.read(name)).unwrap();
        let utf16: Vec<u8> =
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved = format!("é dir {}", name.to_uppercase());
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for contents in [windows.into_bytes(), text.replace('\n', "\r").into_bytes(), utf16] {
            folder.write(&saved, contents);
            assert_eq!(
                folder.run(&format!("codealign compile '{saved}' -S -malign-loops=5")),
                clean
            );
        }
        let piped = crate::support::succeed(
            folder
                .command("codealign compile - -S -malign-loops=5")
                .stdin(std::fs::File::open(folder.path(&saved)).unwrap()),
        );
        assert_eq!(piped, clean);
    }
}

fn each_example_in_the_help_runs() {
    let folder = Folder::new();
    for command in
        "compile run explain audit chain diff cfg bench tune realign completions".split(' ')
    {
        let help = folder.run(&format!("codealign {command} --help"));
        let (_, example) = help.split_once("Example:").expect(command);
        let empty = tempfile::tempdir().unwrap();
        crate::support::succeed(folder.shell(example).current_dir(&empty));
    }
}
