//! The Alpha target, against GNU's Alpha tools and qemu.

use crate::random;
use crate::support::{Folder, Suite, text_of};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use codealign_core::arch::Flow;
use rand::Rng;

const OBJDUMP: &str = "alpha-linux-gnu-objdump";

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        ["alpha-linux-gnu-gcc", "qemu-alpha"],
        the_patchs_three_experiments,
        inner_loops_are_close_to_gccs,
        relaxed_and_shared_links_work
    );
    crate::tests!(
        suite,
        ["alpha-linux-gnu-gcc", OBJDUMP],
        the_listing_agrees_with_objdump_on_libc,
        the_listing_agrees_with_objdump_on_every_function_code
    );
    crate::tests!(suite, [], what_is_outside_the_subset_is_named, missing_tools_are_named);
    suite.on(&[Alpha], "alpha::c_calls_and_is_called", &["gcc"], c_calls_and_is_called);
    suite.on(&[X86_64, Aarch64, Alpha], "alpha::traps", &[], traps);
}

fn the_patchs_three_experiments() {
    let folder = Folder::new();
    folder.write("random.clif", random::program(&mut random::seeded(7), 10));
    let compile = |flags| {
        folder.run(&format!("codealign compile random.clif --target alpha {flags} -o out.o"));
        folder.read("out.o")
    };
    let flags = |[functions, jumps, loops]: [u32; 3]| {
        format!("-malign-functions={functions} -malign-jumps={jumps} -malign-loops={loops}")
    };
    assert!(compile(String::new()) == compile(flags([5, 4, 4])));
    let sizes =
        [[2, 2, 2], [4, 3, 3], [5, 4, 4]].map(|values| text_of(&compile(flags(values))).len());
    assert!(sizes[0] < sizes[1] && sizes[1] < sizes[2], "{sizes:?}");
    let expected = folder.run("codealign run random.clif");
    for flags in [flags([2, 2, 2]), flags([4, 3, 3]), "-O0".into()] {
        assert_eq!(
            folder.run(&format!("codealign run random.clif --target alpha {flags}")),
            expected
        );
    }
}

fn c_calls_and_is_called(arch: Arch) {
    let folder = Folder::new();
    folder.run(&format!("codealign compile abi.clif --target {arch} -align-all-blocks=5 -o abi.o"));
    assert_eq!(
        folder.link_and_run(arch, "gcc", "abi.c abi.o"),
        "-1 2.5 4000000000 4.5 65535 -6 7.5 -8 9 -10 1013.75\n"
    );
}

/// Linker relaxation enters functions past their gp load, and a shared library must need
/// no text relocations.
fn relaxed_and_shared_links_work() {
    let folder = Folder::new();
    folder.run("codealign compile frames.clif --target alpha -align-all-blocks=6 -o frames.o");
    folder.write("main.c", "long call_back(long); long callback(long x) { return x * x; } int main(void) { return call_back(4); }");
    folder.run("alpha-linux-gnu-gcc -shared -Wl,-z,text frames.o -o libframes.so");
    for inputs in ["frames.o", "./libframes.so"] {
        folder.run(&format!("alpha-linux-gnu-gcc -O2 -Wl,--relax main.c {inputs} -o linked"));
        folder.fail("qemu-alpha -L /usr/alpha-linux-gnu linked", 34);
    }
}

fn traps(arch: Arch) {
    let output = Folder::new()
        .fail(&format!("codealign run traps.clif --target {arch} -align-all-blocks=4"), 1);
    assert_eq!(output.matches(": trapped\n").count(), 7, "{output}");
    assert!(output.ends_with("3 passed, 7 failed\n"), "{output}");
}

/// The number of instructions from each backward branch's target to that branch.
fn loop_lengths(object: &[u8]) -> Vec<i64> {
    let text = text_of(object);
    let branches = crate::peers::instructions(Alpha, &text)
        .filter(|(_, inst)| matches!(inst.flow, Flow::Branch | Flow::Jump));
    branches
        .filter_map(|(_, inst)| Some(1 - inst.operand?.distance / 4))
        .filter(|&length| length > 1)
        .collect()
}

fn inner_loops_are_close_to_gccs() {
    let folder = Folder::new();
    folder.run("codealign compile loops.clif --target alpha --preset=none -o ours.o");
    folder.run("alpha-linux-gnu-gcc -O2 -mcpu=ev67 -fno-align-loops -fno-align-jumps -c loops.c -o theirs.o");
    let [ours, theirs] = ["ours.o", "theirs.o"].map(|name| loop_lengths(&folder.read(name)));
    println!("ours {ours:?}, GCC's {theirs:?}");
    assert_eq!((ours.len(), theirs.len()), (3, 3), "{ours:?} {theirs:?}");
    assert!(
        ours.iter().zip(&theirs).all(|(ours, theirs)| ours * 2 <= theirs * 3),
        "{ours:?} against {theirs:?}"
    );
}

/// Compares every instruction of an objdump listing with ours, and counts them.
fn compare_listing(listing: &str) -> usize {
    let mut differences = Vec::new();
    let lines = listing.lines().filter_map(|line| {
        let [address, bytes, text] = line.splitn(3, '\t').collect::<Vec<_>>()[..] else {
            return None;
        };
        let word = u32::from_str_radix(&bytes.replace(' ', ""), 16).ok()?.swap_bytes();
        Some((u64::from_str_radix(address.trim().trim_end_matches(':'), 16).ok()?, word, text))
    });
    let count = lines
        .inspect(|&(address, word, text)| {
            // With symbols, objdump writes an address bare and names it after.
            let plain = |text: &str| {
                text.split(" <").next().unwrap().trim().replace('\t', " ").replace("0x", "")
            };
            let ours = codealign_alpha::disassemble(word, address);
            if plain(&ours) != plain(text) {
                differences.push(format!("{word:08x}: {ours} | {text}"));
            }
        })
        .count();
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences
            .iter()
            .step_by(differences.len() / 30 + 1)
            .cloned()
            .collect::<Vec<_>>()
            .join("\n")
    );
    count
}

fn the_listing_agrees_with_objdump_on_libc() {
    let folder = Folder::new();
    let libc = folder.run("alpha-linux-gnu-gcc -print-file-name=libc.a");
    assert!(compare_listing(&folder.run(&format!("{OBJDUMP} -dz {libc}"))) > 300_000);
}

fn the_listing_agrees_with_objdump_on_every_function_code() {
    let mut rng = random::seeded(3);
    let mut source = String::new();
    // The five opcodes left out belong to each processor's own PALcode.
    for opcode in (0..64).filter(|opcode| !matches!(opcode, 0x19 | 0x1b | 0x1d..=0x1f)) {
        for function in (0..if matches!(opcode, 0x10..=0x1c) { 2048 } else { 16 })
            .flat_map(|function| [function; 4])
        {
            let [ra, rb, rc] =
                [(); 3].map(|()| [31, 31, 0, rng.random_range(0..32)][rng.random_range(0..4)]);
            let word: u32 = opcode << 26 | ra << 21 | rb << 16 | function << 5 | rc;
            source += &format!(".long {}\n", if opcode == 0 { word & 0x1ff } else { word });
        }
    }
    let folder = Folder::new();
    folder.write("words.s", source);
    folder.run("alpha-linux-gnu-gcc -c words.s");
    assert!(compare_listing(&folder.run(&format!("{OBJDUMP} -dz words.o"))) > 90_000);
}

fn what_is_outside_the_subset_is_named() {
    let folder = Folder::new();
    folder.write("fence.clif", "function %fenced() {\nblock0:\n fence\n return\n}");
    for (file, expected) in [
        (
            "features.clif",
            "function constant: `brif.i32 v1, block1, block2(v0)` is not supported on alpha",
        ),
        ("fence.clif", "function fenced: `fence` is not supported on alpha"),
        ("tail-calls.clif", "function is_even: `return_call"),
        ("runtime.wat", "Wasm cannot be compiled for alpha"),
    ] {
        let message = folder.fail(&format!("codealign compile {file} --target alpha -S"), 2);
        assert!(message.contains(expected), "{message}");
    }
}

fn missing_tools_are_named() {
    let output = Folder::new()
        .command("codealign run traps.clif --target alpha")
        .env("PATH", "")
        .output()
        .unwrap();
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("gcc-alpha-linux-gnu, libc6.1-dev-alpha-cross, qemu-user")
    );
}
