//! No output loses or spoils a file, and a killed command leaves nothing behind.

use crate::support::{Folder, Suite, succeed};
use codealign::Arch::{self, Alpha, X86_64};
use std::time::{Duration, Instant};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        streams_and_links_are_written_through,
        an_input_is_never_spoilt,
        outputs_are_never_mixed,
        a_signal_leaves_no_temporary_file,
        paths_need_not_be_utf8,
    );
    suite.on(
        &[X86_64, Alpha],
        "outputs::children_end_with_their_parent",
        &[],
        children_end_with_their_parent,
    );
}

fn text(folder: &Folder, name: &str) -> String {
    String::from_utf8(folder.read(name)).unwrap()
}

fn streams_and_links_are_written_through() {
    let folder = Folder::new();
    let listing = folder.run("codealign compile loops.clif -S");
    for name in ["/dev/stdout", "/dev/fd/3", "/proc/self/fd/1", "to-stdout", "-"] {
        succeed(&mut folder.shell(&format!(
            "ln -sf /dev/stdout to-stdout; {{ echo first; codealign compile loops.clif -S -o {name} 3>&1; echo last; }} > log"
        )));
        assert_eq!(text(&folder, "log"), format!("first\n{listing}last\n"), "{name}");
    }
    succeed(
        &mut folder
            .shell("ln -s absent link; codealign compile loops.clif -S -o link; test -L link"),
    );
    assert_eq!(text(&folder, "absent"), listing);
}

fn an_input_is_never_spoilt() {
    let folder = Folder::new();
    succeed(&mut folder.shell("ln loops.clif hard; ln -s loops.clif soft; codealign compile loops.clif --target alpha -o a.o"));
    let inputs = || [folder.read("loops.clif"), folder.read("a.o"), folder.read("samples-1.json")];
    let before = inputs();
    for line in [
        "compile - -o loops.clif < loops.clif",
        "compile /dev/stdin -o loops.clif < loops.clif",
        "compile loops.clif -o hard",
        "compile soft --report loops.clif",
        "compile loops.clif -S >> loops.clif",
        "cfg loops.clif -o /dev/stdout >> loops.clif",
        "audit - -o a.o < a.o",
        "diff a.o a.o >> a.o",
        "chain a.o >> a.o",
        "realign a.o -o /dev/stdout >> a.o",
        "bench --load samples-1.json >> samples-1.json",
    ] {
        let output = folder.shell(&format!("codealign {line}")).output().unwrap();
        assert_eq!((output.status.code(), inputs() == before), (Some(2), true), "{line}");
    }
}

fn outputs_are_never_mixed() {
    let folder = Folder::new();
    for line in [
        "compile loops.clif -o - --report /dev/stdout",
        "compile loops.clif -S --report -",
        "bench --load samples-1.json --save -",
    ] {
        assert!(folder.fail(&format!("codealign {line}"), 2).contains("mixed"), "{line}");
    }
    folder.run("codealign compile loops.clif --target alpha -o a.o");
    folder.run("codealign realign a.o --preset=none -o b.o");
    let piped =
        folder.command("codealign realign a.o --preset=none -o /dev/stdout").output().unwrap();
    assert!(piped.stdout == folder.read("b.o"));
}

fn a_signal_leaves_no_temporary_file() {
    let folder = Folder::new();
    let script = "mkdir out; echo old > out/a.o; (ulimit -c 0; ulimit -f 1; codealign compile loops.clif -malign-functions=12 -o out/a.o) || ls -A out";
    assert_eq!(
        (succeed(&mut folder.shell(script)), text(&folder, "out/a.o")),
        ("a.o\n".into(), "old\n".into())
    );
}

fn paths_need_not_be_utf8() {
    let script = r#"set -e; d=$(printf 'd\377'); mkdir "$d"; n="$d/$(printf 'n\376')"
        cp features.clif "$n.clif"; cp loops.clif "$n.scalar"; echo '(module (func (export "_start")))' > "$n.wat"
        codealign compile "$n.scalar" --target alpha -o "$n.o" --report="$n.json"
        codealign run "$n.clif"; codealign run "$n.wat" --dir "$d"
        codealign audit "$n.o" --format html -o "$n.html"; codealign audit "$n.o" --by file --format json
        codealign chain "$n.o" --format json; codealign diff "$n.o" "$n.o"; codealign cfg "$n.o" -o "$n.svg"
        codealign realign "$n.o" -o "$n.o"
        codealign bench "$n.wat" --time 0 --save "$n.json"; codealign bench --load "$n.json" --format csv
        codealign tune "$n.wat" --dir "$d" --time 0"#;
    succeed(&mut Folder::new().shell(script));
}

fn children_end_with_their_parent(arch: Arch) {
    let folder = Folder::new();
    folder.write(
        "spin.clif",
        "function %f() -> i8 {\nblock0:\n jump block1\nblock1:\n jump block1\n}\n; run: %f() == 1",
    );
    std::fs::create_dir(folder.path("tmp")).unwrap();
    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let eventually = |holds: &mut dyn FnMut() -> bool| {
        let began = Instant::now();
        while !holds() {
            assert!(began.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    for command in ["run", "bench"].into_iter().take(if arch == Alpha { 1 } else { 2 }) {
        let mut parent =
            folder.command(&format!("codealign {command} spin.clif --target {arch} --timeout 0"));
        let mut parent = parent.env("TMPDIR", folder.path("tmp")).spawn().unwrap();
        let id = parent.id();
        let mut child = String::new();
        eventually(&mut || {
            child = read(format!("/proc/{id}/task/{id}/children")).trim().to_owned();
            read(format!("/proc/{child}/comm")).starts_with(if arch == Alpha {
                "qemu"
            } else {
                "codealign"
            })
        });
        parent.kill().unwrap();
        parent.wait().unwrap();
        eventually(&mut || {
            let status = read(format!("/proc/{child}/status"));
            status.is_empty() || status.contains("State:\tZ")
        });
        assert_eq!(std::fs::read_dir(folder.path("tmp")).unwrap().count(), 0);
    }
}
