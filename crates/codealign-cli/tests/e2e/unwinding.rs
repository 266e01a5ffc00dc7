//! LLVM's readers, and Wasmtime's own debugger, find a rewritten `.cwasm`'s unwind rules and debug information on the right code.

use crate::support::{Folder, Suite, text_of};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use regex::Regex;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use wasmtime::{
    Config, DebugEvent, DebugHandler, Engine, Instance, Module, Store, StoreContextMut,
};

pub fn add(suite: &mut Suite) {
    crate::tests!(suite, [], a_guest_debugger_steps_as_in_stock);
    crate::tests!(suite, ["llvm-dwarfdump-19"], eh_frame_follows_the_code);
    crate::tests!(suite, ["llvm-mc-19", "llvm-readobj-19"], windows_rules_follow_the_code);
    crate::tests!(
        suite,
        ["clang-19", "llvm-dwarfdump-19"],
        native_debug_information_follows_the_code
    );
}

/// These shorten the branch in each x86-64 prologue, and move every function.
const FLAGS: &str = "--preset=fit -falign-functions=128 -malign-jumps=4 --strict";

fn functions(cwasm: &[u8]) -> Vec<Range<usize>> {
    let file = object::File::parse(cwasm).unwrap();
    let symbols = file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
    symbols.map(|it| it.address() as usize..(it.address() + it.size()) as usize).collect()
}

fn hex(digits: &str) -> usize {
    u64::from_str_radix(digits.trim_start_matches("0x"), 16).unwrap() as usize
}

/// The last bytes of the instruction that ends at `end`, unless that is a branch, whose distance changes.
fn instruction_before(text: &[u8], end: usize) -> Vec<u8> {
    let is_x86_branch = text[end.saturating_sub(6)..].starts_with(&[0x0f, 0x87])
        || text[end.saturating_sub(2)] == 0x77;
    let is_aarch64_branch = text[end - 1] == 0x54;
    if is_x86_branch || is_aarch64_branch { Vec::new() } else { text[end - 1..end].to_vec() }
}

/// Compiles for `target`, and checks that `rules_of` says the same of the stock file and the rewritten one.
fn rules_are_as_stock<T: PartialEq + std::fmt::Debug>(
    target: &str,
    rules_of: impl Fn(&Folder, &str) -> Vec<T>,
) {
    let folder = Folder::new();
    folder.run(&format!("codealign compile portable.wat --target {target} -o stock.cwasm"));
    folder.run(&format!("codealign compile stock.cwasm {FLAGS} -o new.cwasm"));
    let stock = rules_of(&folder, "stock.cwasm");
    assert!(stock.len() > 10, "{target}");
    assert_eq!(rules_of(&folder, "new.cwasm"), stock, "{target}");
    assert_ne!(functions(&folder.read("new.cwasm")), functions(&folder.read("stock.cwasm")));
}

fn eh_frame_follows_the_code() {
    let description = Regex::new(r"FDE cie=\w+ pc=(\w+)\.\.\.(\w+)").unwrap();
    let row = Regex::new(r"(?m)^  0x(\w+): (CFA=.*)$").unwrap();
    for target in ["x86_64-apple-darwin", "aarch64-apple-darwin", "x86_64", "aarch64"] {
        rules_are_as_stock(target, |folder, name| {
            let cwasm = folder.read(name);
            let text = text_of(&cwasm);
            // The section follows the text, and the reader takes it to be at 0.
            let offset = |address: &str| hex(address).wrapping_add(text.len());
            let dump = folder.run(&format!("llvm-dwarfdump-19 --eh-frame {name}"));
            let described =
                description.captures_iter(&dump).map(|it| offset(&it[1])..offset(&it[2]));
            let functions = functions(&cwasm);
            assert_eq!(described.collect::<Vec<_>>(), functions);
            let rule = |found: regex::Captures| {
                let at = offset(&found[1]);
                let is_entry = functions.iter().any(|function| function.start == at);
                (
                    found[2].to_owned(),
                    if is_entry { Vec::new() } else { instruction_before(&text, at) },
                )
            };
            row.captures_iter(&dump).map(rule).collect()
        });
    }
}

/// Puts the text and the two tables of a `.cwasm` into a COFF object, and returns LLVM's reading of that.
fn read_as_coff(folder: &Folder, name: &str, triple: &str, entry_words: usize) -> String {
    let cwasm = folder.read(name);
    let file = object::File::parse(&*cwasm).unwrap();
    let [text, xdata, pdata] =
        [".text", ".xdata", ".pdata"].map(|it| file.section_by_name(it).unwrap());
    assert_eq!(xdata.file_range().unwrap().0, text.file_range().unwrap().0 + text.size());
    folder.write("text", text.data().unwrap());
    folder.write("xdata", xdata.data().unwrap());
    let mut assembly = String::from(
        ".text\ncode: .incbin \"text\"\n.section .xdata\nrules: .incbin \"xdata\"\n.section .pdata\n",
    );
    for (index, &word) in pdata.data().unwrap().as_chunks().0.iter().enumerate() {
        let address = u64::from(u32::from_le_bytes(word));
        assembly += &if index % entry_words == entry_words - 1 {
            format!(".rva rules+{}\n", address - text.size())
        } else {
            format!(".rva code+{address}\n")
        };
    }
    folder.write("tables.s", assembly);
    folder.run(&format!("llvm-mc-19 -triple {triple} -filetype=obj tables.s -o tables.obj"));
    folder.run("llvm-readobj-19 --unwind tables.obj")
}

fn windows_rules_follow_the_code() {
    let place = r"code(?: \+0x(\w+))?";
    let offset = |found: Option<regex::Match>| found.map_or(0, |it| hex(it.as_str()));
    let target = "x86_64-pc-windows-msvc";
    let function = Regex::new(&format!(
        r"(?s)StartAddress: {place}.*?EndAddress: {place}.*?UnwindCodes \[(.*?)\]"
    ))
    .unwrap();
    let code = Regex::new(r"0x(\w+): (.*)").unwrap();
    rules_are_as_stock(target, |folder, name| {
        let cwasm = folder.read(name);
        let text = text_of(&cwasm);
        let dump = read_as_coff(folder, name, target, 3);
        let described =
            function.captures_iter(&dump).map(|it| offset(it.get(1))..offset(it.get(2)));
        assert_eq!(described.collect::<Vec<_>>(), functions(&cwasm));
        let mut rules = Vec::new();
        for found in function.captures_iter(&dump) {
            let rule = |it: regex::Captures| {
                (it[2].to_owned(), instruction_before(&text, offset(found.get(1)) + hex(&it[1])))
            };
            rules.extend(code.captures_iter(&found[3]).map(rule));
        }
        rules
    });

    let target = "aarch64-pc-windows-msvc";
    let function = Regex::new(&format!(
        r"(?s)Function: {place}.*?FunctionLength: (\d+).*?Prologue \[(.*?)\n +\]"
    ))
    .unwrap();
    rules_are_as_stock(target, |folder, name| {
        let dump = read_as_coff(folder, name, target, 2);
        let described = function
            .captures_iter(&dump)
            .map(|it| offset(it.get(1))..offset(it.get(1)) + it[2].parse::<usize>().unwrap());
        assert_eq!(described.collect::<Vec<_>>(), functions(&folder.read(name)));
        function.captures_iter(&dump).map(|it| it[3].to_owned()).collect()
    });
}

fn native_debug_information_follows_the_code() {
    let folder = Folder::new();
    folder.run(
        "clang-19 --target=wasm32 -O1 -g -nostdlib -Wl,--no-entry,--export=run scopes.c -o s.wasm",
    );
    folder.run(
        "codealign compile s.wasm --target aarch64 --wasmtime '-D debug-info=y' -o stock.cwasm",
    );
    folder.run("codealign compile stock.cwasm -align-all-blocks=6 --strict -o new.cwasm");
    let row = Regex::new(r"(?m)^0x(\w{16}) +(\d+) +(\d+) .*$").unwrap();
    let range =
        Regex::new(r"[\[(]0x(\w{16}), 0x(\w{16})\)(.*)|(DW_AT_(?:low|high)_pc)\s+\(0x(\w{16})")
            .unwrap();
    let facts_of = |name: &str| {
        let text = text_of(&folder.read(name));
        // A branch has another distance, and the end of the function no instruction.
        let size = functions(&folder.read(name))[0].end;
        let opcode = |address: &str| {
            text[hex(address)..size.max(hex(address))].get(3).map(|byte| byte & 0xfc)
        };
        let lines = folder.run(&format!("llvm-dwarfdump-19 --debug-line {name}"));
        let mut facts: Vec<_> = row
            .captures_iter(&lines)
            .map(|it| format!("{}:{} {:?}", &it[2], &it[3], opcode(&it[1])))
            .collect();
        let entries = folder.run(&format!("llvm-dwarfdump-19 --debug-info {name}"));
        facts.extend(range.captures_iter(&entries).map(|it| match it.get(5) {
            Some(address) => format!("{} {:?}", &it[4], opcode(address.as_str())),
            None => format!("{:?} {:?} {}", opcode(&it[1]), opcode(&it[2]), &it[3]),
        }));
        (facts, size)
    };
    let (stock, stock_size) = facts_of("stock.cwasm");
    let (new, new_size) = facts_of("new.cwasm");
    assert!(stock.len() > 40 && new_size > 2 * stock_size);
    assert_eq!(new, stock);
    assert!(
        folder
            .run("llvm-dwarfdump-19 --debug-frame new.cwasm")
            .contains(&format!("...{new_size:08x}"))
    );
}

/// Notes the Wasm's place and its locals at each breakpoint.
#[derive(Clone, Default)]
struct Tracer(Arc<Mutex<Vec<String>>>);

impl DebugHandler for Tracer {
    type Data = ();

    async fn handle(&self, mut store: StoreContextMut<'_, ()>, _: DebugEvent<'_>) {
        let frame = store.debug_exit_frames().next().unwrap();
        let place = frame.wasm_function_index_and_pc(&mut store).unwrap();
        let local = frame.local(&mut store, 0).unwrap().i32();
        self.0.lock().unwrap().push(format!("{place:?} {local:?}"));
    }
}

fn a_guest_debugger_steps_as_in_stock() {
    let mut config = Config::new();
    config.guest_debug(true);
    let engine = Engine::new(&config).unwrap();
    let wasm = wat::parse_str(crate::support::program("portable.wat")).unwrap();
    let steps_of = |flags: &str| {
        let compiled =
            codealign::wasmtime::precompile(&config, &wasm, &flags.parse().unwrap()).unwrap();
        // SAFETY: the bytes were just compiled under this configuration.
        let module = unsafe { Module::deserialize(&engine, &compiled.bytes) }.unwrap();
        let tracer = Tracer::default();
        let mut store = Store::new(&engine, ());
        store.set_debug_handler(tracer.clone());
        let run = async {
            let instance = Instance::new_async(&mut store, &module, &[]).await.unwrap();
            store.edit_breakpoints().unwrap().single_step(true).unwrap();
            let sum = instance.get_typed_func::<i32, i32>(&mut store, "sum").unwrap();
            sum.call_async(&mut store, 9).await.unwrap()
        };
        // Nothing here ever waits.
        assert!(std::pin::pin!(run).poll(&mut Context::from_waker(Waker::noop())).is_ready());
        (text_of(&compiled.bytes), std::mem::take(&mut *tracer.0.lock().unwrap()))
    };
    let (stock_text, stock) = steps_of("");
    assert!(stock.len() > 100);
    for flags in ["--preset=fit --strict", "-align-all-blocks=6 --fill=trap --strict"] {
        let (text, steps) = steps_of(flags);
        assert!(text != stock_text && steps == stock, "{flags}");
    }
}
