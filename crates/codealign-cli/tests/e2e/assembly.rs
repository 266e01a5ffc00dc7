//! `compile IN.s`: the `.prefalign` directive, and the flags for whole functions.

use crate::support::{Folder, Suite, number, text_of, tool};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use object::{Object, ObjectSymbol};

pub fn add(suite: &mut Suite) {
    let all = [X86_64, Aarch64, Alpha];
    suite.on(&all, "assembly::each_body_gets_its_boundary", &["as"], each_body_gets_its_boundary);
    suite.on(
        &all,
        "assembly::function_flags_give_what_was_predicted",
        &["g++"],
        function_flags_give_what_was_predicted,
    );
    suite.on(&[X86_64], "assembly::sizes_are_the_assemblers", &["as"], sizes_are_the_assemblers);
    suite.on(
        &all,
        "assembly::the_assembler_says_what_the_functions_are",
        &["as"],
        the_assembler_says_what_the_functions_are,
    );
    suite.on(
        &[X86_64],
        "assembly::padding_that_runs_never_traps",
        &["as"],
        padding_that_runs_never_traps,
    );
    crate::tests!(
        suite,
        ["as"],
        errors_name_the_users_line,
        a_fill_may_be_an_integer,
        a_macro_may_be_used_often
    );
}

/// Compiles `in.s`, and sees that plain gas makes the same of what `-S` writes.
fn compile(folder: &Folder, arch: Arch, flags: &str) -> Vec<u8> {
    folder.run(&format!("codealign compile in.s --target {arch} {flags} -o out.o"));
    folder.run(&format!("codealign compile in.s --target {arch} {flags} -S -o out.s"));
    folder.run(&format!("{} out.s -o plain.o", tool(arch, "as")));
    assert_eq!(folder.read("out.o"), folder.read("plain.o"));
    folder.read("out.o")
}

fn address(object: &[u8], name: &str) -> u64 {
    object::File::parse(object).unwrap().symbol_by_name(name).unwrap().address()
}

fn each_body_gets_its_boundary(arch: Arch) {
    let folder = Folder::new();
    let sizes = [4, 12, 4, 8, 0, 100, 4, 20u64];
    let body = "\t.prefalign 5, 1f, 00010203 /* ; .prefalign */\nf\\n: .fill \\size, 1, 0xee; 1:\n";
    let in_macro = format!(
        ".macro body n, size\n{body}.endm\n{}",
        String::from_iter((0..).zip(sizes).map(|(n, size)| format!("body {n}, {size}\n")))
    );
    let plain: String = (0..)
        .zip(sizes)
        .map(|(n, size)| body.replace("\\n", &format!("{n}")).replace("\\size", &format!("{size}")))
        .collect();
    let mut expected = Vec::new();
    for size in sizes {
        while !(expected.len() as u64).is_multiple_of(size.next_power_of_two().min(32)) {
            expected.extend([0, 1, 2, 3]);
        }
        expected.resize(expected.len() + size as usize, 0xee);
    }
    for text in [in_macro, plain.replace('\n', "\r\n")] {
        folder.write("in.s", format!(".data\n.ascii \"; .prefalign \\\" #\"\n.text\n{text}"));
        assert!(text_of(&compile(&folder, arch, "")).starts_with(&expected), "{text}");
    }
    let marked = format!("\u{feff}{plain}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [marked.into_bytes(), utf16] {
        folder.write("in.s", contents);
        assert!(text_of(&compile(&folder, arch, "")).starts_with(&expected));
    }
}

fn sizes_are_the_assemblers(arch: Arch) {
    let folder = Folder::new();
    // The jump is short, so the first body has 3 bytes. The second has 17 or 1, by where it starts.
    folder.write("in.s", "ret\n.prefalign 4, .La, cc\na: jmp a\nret\n.La:\n.prefalign 6, .Lb, nop\nb: .p2align 4\nret\n.Lb:\n");
    let object = compile(&folder, arch, "");
    assert_eq!(
        (&text_of(&object)[..4], address(&object, "b")),
        (&[0xc3, 0xcc, 0xcc, 0xcc][..], 16)
    );
}

fn function_flags_give_what_was_predicted(arch: Arch) {
    let folder = Folder::new();
    let members: String = (0..40)
        .map(|it| {
            format!(
                "virtual int m{it}() {{ {} }}\n",
                ["return 0;", "throw this;", "return x * 77 + m0();"][it % 3]
            )
        })
        .collect();
    let definitions = members.replace("virtual int ", "int T::");
    let declarations: String = (0..40).map(|it| format!("virtual int m{it}();")).collect();
    let main = "extern \"C\" __attribute__((aligned(64))) void wide() {}\nint main() { T t; int (T::*m)() = &T::m1; try { (t.*m)(); } catch (T *) { return t.m3(); } return 1; }";
    folder.write("in.cc", format!("struct T {{ int x; {declarations} }};\n{definitions}{main}"));
    folder.run(&format!("{} -O2 -g -S in.cc", tool(arch, "g++")));
    folder.run(&format!("{} in.s -o stock.o", tool(arch, "as")));
    assert_eq!(compile(&folder, arch, ""), folder.read("stock.o"));
    for flags in ["-prefalign=4", "-falign-functions=32", "-fno-align-functions"] {
        let object = compile(&folder, arch, flags);
        assert_eq!((address(&object, "wide") % 64, address(&object, "_ZN1T2m1Ev") % 2), (0, 0));
        let predicted = number(
            &crate::audit::audit(&folder, &format!("stock.o --what-if {flags}"))["what_if"][0]["text_bytes"],
        );
        let actual = number(&crate::audit::audit(&folder, "out.o")["text_bytes"]);
        // The audit cannot see the attribute.
        assert!(
            (actual - predicted).abs() <= 128.0,
            "{flags}: {actual}, and {predicted} predicted"
        );
        folder.link_and_run(arch, "g++", "out.o");
    }
}

fn the_assembler_says_what_the_functions_are(arch: Arch) {
    let folder = Folder::new();
    let function = |name: &str| {
        format!(".type {name}, @function\n{name}: .fill 12, 1, 0\n.size {name}, . - {name}\n")
    };
    let in_macro =
        format!(".macro function name\n{}.endm\nfunction one\nfunction two\n", function("\\name"));
    let in_arms = format!(".if 0\n{0}.else\n{0}.endif\n", function("picked"));
    let repeated = format!(".irp name, three, four\n{}.endr\n", function("\\name"));
    let text = [function("fé"), function("fè"), in_macro, in_arms, repeated].concat();
    folder.write("in.s", &text);
    let object = compile(&folder, arch, "-malign-functions=6 --strict");
    let names = ["fé", "fè", "one", "two", "picked", "three", "four"];
    assert_eq!(names.map(|name| address(&object, name)), [0, 64, 128, 192, 256, 320, 384]);
    let object = compile(
        &folder,
        arch,
        "--for=fè -malign-functions=5 --for=two -malign-functions=6 --strict",
    );
    assert_eq!(["fè", "one", "two"].map(|name| address(&object, name)), [32, 44, 64]);

    folder.write("other.s", function("included"));
    for (missed, rest) in [
        ("included", ".include \"other.s\"\n".into()),
        ("prefixed", ".long 7\n".to_owned() + &function("prefixed")),
    ] {
        folder.write("in.s", function("first") + &rest);
        let line = format!("codealign compile in.s --target {arch} -malign-functions=6 -o out.o");
        assert!(folder.fail(&line, 0).contains(missed));
        assert!(folder.fail(&format!("{line} --strict"), 2).contains(missed));
    }
}

fn padding_that_runs_never_traps(arch: Arch) {
    let folder = Folder::new();
    for (body, may_trap) in [
        ("ret", true),
        ("jmp elsewhere", true),
        ("incl %edi", false),
        ("jz 1f; ret; 1:", false),
        ("call elsewhere", false),
    ] {
        let text = format!(
            ".type a, @function\na: {body}\n.size a, . - a\n.p2align 4\n.type b, @function\nb: ret\n.size b, 1\n"
        );
        folder.write("in.s", text);
        let text = text_of(&compile(&folder, arch, "-malign-functions=5 --fill=trap"));
        assert_eq!((text.len(), text.contains(&0xcc)), (33, may_trap), "{body}");
    }
}

fn a_fill_may_be_an_integer() {
    let folder = Folder::new();
    for (fill, byte, warns) in [
        ("0", 0, false),
        ("144", 0x90, false),
        ("0xcc", 0xcc, false),
        ("0x7", 7, false),
        ("cc", 0xcc, false),
        ("90", 0x90, true),
    ] {
        folder.write("in.s", format!(".byte 1\n.prefalign 4, 1f, {fill}\n.fill 16, 1, 2\n1:\n"));
        let said = folder.fail("codealign compile in.s -o out.o", 0);
        assert_eq!(
            (text_of(&folder.read("out.o"))[1], said.contains("LLVM")),
            (byte, warns),
            "{fill}"
        );
    }
}

fn a_macro_may_be_used_often() {
    let folder = Folder::new();
    let sizes = (0..3000).map(|index| 1 + index * 7 % 13usize);
    let uses: String = sizes.clone().map(|size| format!("body {size}\n")).collect();
    folder.write("in.s", format!("# A comment\n.macro body size\n.prefalign 4, 1f, 00\n.fill \\size, 1, 1\n1:\n.endm\n{uses}"));
    let mut expected = Vec::new();
    for size in sizes {
        expected.resize(expected.len().next_multiple_of(size.next_power_of_two()), 0);
        expected.resize(expected.len() + size, 1);
    }
    folder.run("codealign compile in.s -o out.o");
    assert!(text_of(&folder.read("out.o")) == expected);
    // The assembler reads a macro's line once for each use, so that line must not grow with their number.
    let listing = folder.run("codealign compile in.s -S");
    assert!(listing.lines().nth(2).unwrap().len() < 500);
}

fn errors_name_the_users_line() {
    let folder = Folder::new();
    for (line, cause) in [
        (".prefalign 4, end", "takes the log"),
        (".prefalign 4, end, zz", "`zz`"),
        (".prefalign 99, end, nop", "not 99"),
        (".prefalign 4, nowhere, nop", "defined later"),
        (".prefalign 4, start, nop", "defined later"),
        (".prefalign 4, end, nop; frobnicate", "frobnicate"),
    ] {
        folder.write("in.s", format!("start: nop\n\n{line}\nnop\nend:\n"));
        let said = folder.fail("codealign compile in.s -o out.o", 2);
        assert!(said.contains("in.s:3:") && said.contains(cause), "{said}");
    }
    // Data is no function, whatever its name.
    folder.write(
        "in.s",
        ".data\n.type a_function, @object\n.p2align 4\na_function: .byte 1\n.size a_function, 1\n",
    );
    assert_eq!(
        folder.run("codealign compile in.s -prefalign=4 --strict -S").as_bytes(),
        folder.read("in.s")
    );
    assert!(
        folder.fail("codealign compile in.s -malign-loops=5 -o out.o", 2).contains("-falign-loops")
    );
    for flags in ["--preset=fit", "--preset=size", "-freorder-blocks", "-fprofile-generate"] {
        folder.fail(&format!("codealign compile in.s {flags} -o out.o"), 2);
    }
}
