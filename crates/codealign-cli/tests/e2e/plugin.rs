//! The Cranelift plugin against stock Cranelift.

use crate::support::{Folder, Suite, program, text_of};
use codealign::{AlignedModule, Detail, Pass, Policy, Reason, with_block_info};
use codealign_driver::Target;
use codealign_driver::clif::{Linking, Program};
use cranelift_codegen::ir::{
    self, Function, SourceLoc, ValueLabel, ValueLabelAssignments, ValueLabelStart,
};
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::{
    CompiledCode, Context, FinalizedMachExceptionHandler as Handler, MachDebugTagPos,
};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Module, default_libcall_names};
use cranelift_object::{ObjectBuilder, ObjectModule};
use object::{Object, ObjectSection, ObjectSymbol};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        objects_are_stock_without_flags,
        the_jit_is_stock_without_flags,
        objects_keep_their_promises_in_every_format,
        jit_addresses_hold_and_the_context_has_the_aligned_code,
        the_serialised_layout_is_the_one_that_we_mirror,
        metadata_follows_its_instruction,
        a_jit_aligns_in_batches,
        the_code_is_the_same_without_the_context,
        metadata_follows_its_block,
        the_jit_keeps_exception_tables,
        a_function_that_cannot_be_lifted_keeps_its_bytes,
        a_loop_after_a_far_symbol_is_aligned,
        the_hosts_own_alignment_is_never_lowered,
        a_hosts_weights_reach_the_planner,
        a_ready_object_module_must_say_who_writes_frames,
    );
}

const TRIPLES: [&str; 5] = [
    "x86_64-unknown-linux-gnu",
    "aarch64-unknown-linux-gnu",
    "x86_64-apple-darwin",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-gnu",
];

fn policy(flags: &str) -> Policy {
    flags.parse().unwrap()
}

fn load(text: &str, target: &Target, linking: Linking) -> (Program, OwnedTargetIsa) {
    let program = Program::parse(text, target).unwrap();
    let isa = program.settings[0].isa(target, &Policy::default(), linking).unwrap();
    (program, isa)
}

/// Defines `program` as a host would, and returns what the context held after each function.
pub fn define(program: &Program, module: &mut impl Module) -> Vec<CompiledCode> {
    for (index, (_, signature)) in program.symbols.functions.iter().enumerate() {
        let (name, linkage) = program.symbols.linkage(index, program.functions.len());
        module.declare_function(&name, linkage, signature).unwrap();
    }
    let define = |(index, function): (u32, &Function)| {
        let mut context = Context::for_function(function.clone());
        module.define_function(FuncId::from_u32(index), &mut context).unwrap();
        assert_eq!(context.func.name, function.name);
        context.take_compiled_code().unwrap()
    };
    (0..).zip(&program.functions).map(define).collect()
}

fn objects_are_stock_without_flags() {
    for triple in TRIPLES {
        let (program, isa) =
            load(&program("features.clif"), &triple.parse().unwrap(), Linking::Object);
        let builder = || ObjectBuilder::new(isa.clone(), "test", default_libcall_names()).unwrap();
        let mut stock = ObjectModule::new(builder());
        define(&program, &mut stock);
        let stock = stock.finish().emit().unwrap();
        // Asking for pads forces a lift and a fresh emission.
        for detail in [Detail::Sizes, Detail::Pads] {
            for wrapped in [
                AlignedModule::new(ObjectModule::new(builder()), policy("--strict")),
                AlignedModule::packed(builder(), policy("--strict")),
            ] {
                let mut module = wrapped.unwrap().with_detail(detail).unwind_info(false);
                define(&program, &mut module);
                assert!(module.finish().emit().unwrap() == stock, "{triple} {detail:?}");
            }
        }
    }
}

pub fn jit(text: &str) -> (Program, JITModule) {
    let (program, isa) = load(text, &Target::host().unwrap(), Linking::Jit);
    let mut builder = JITBuilder::with_isa(isa, default_libcall_names());
    // These tests read the code and never run it, so any address will do for a libcall.
    builder.symbol_lookup_fn(Box::new(|_| Some(std::ptr::dangling())));
    (program, JITModule::new(builder))
}

fn in_memory(address: *const u8, code: &CompiledCode) -> Vec<u8> {
    // SAFETY: the JIT has put this many bytes there, and its memory is never freed.
    unsafe { std::slice::from_raw_parts(address, code.code_buffer().len()) }.to_vec()
}

fn the_jit_is_stock_without_flags() {
    let (program, mut stock) = jit(&program("features.clif"));
    let expected = define(&program, &mut stock);
    for detail in [Detail::Sizes, Detail::Pads] {
        let mut module = AlignedModule::new(
            jit(&crate::support::program("features.clif")).1,
            policy("--strict"),
        )
        .unwrap()
        .with_detail(detail);
        define(&program, &mut module);
        module.finalize_definitions().unwrap();
        for (index, code) in (0..).zip(&expected) {
            assert_eq!(
                in_memory(module.get_finalized_function(FuncId::from_u32(index)), code),
                code.code_buffer()
            );
        }
    }
}

fn objects_keep_their_promises_in_every_format() {
    for (triple, is_split) in
        TRIPLES.into_iter().flat_map(|triple| [(triple, false), (triple, true)])
    {
        let (program, isa) =
            load(&program("frames.clif"), &triple.parse().unwrap(), Linking::Object);
        let mut builder = ObjectBuilder::new(isa, "test", default_libcall_names()).unwrap();
        builder.per_function_section(is_split);
        let flags = policy("-malign-loops=7 --strict");
        let wrapped = if is_split {
            AlignedModule::new(ObjectModule::new(builder), flags)
                .map(|it| it.unwind_info(triple.contains("linux")))
        } else {
            AlignedModule::packed(builder, flags)
        };
        let mut module = wrapped.unwrap().with_detail(Detail::Pads);
        let code = define(&program, &mut module).remove(1);
        let (product, report) = module.finish_with_report();
        let bytes = product.emit().unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let symbol =
            file.symbols().find(|symbol| symbol.name().unwrap().ends_with("call_back")).unwrap();
        let section = file.section_by_index(symbol.section_index().unwrap()).unwrap();
        assert_eq!(
            (section.align(), symbol.address() - section.address()),
            (128, report.functions[1].address),
            "{triple}"
        );
        assert_eq!(
            (symbol.address() + u64::from(report.functions[1].loops[0].offset)) % 128,
            0,
            "{triple}"
        );
        let last_relocation =
            symbol.address() + u64::from(code.buffer.relocs().last().unwrap().offset);
        assert!(section.relocations().any(|(at, _)| at == last_relocation), "{triple}");
        assert_eq!(
            file.section_by_name(".eh_frame").is_some(),
            triple.contains("linux"),
            "{triple}"
        );
        assert!(is_split || text_of(&bytes).len() as u64 == report.totals().text_bytes, "{triple}");
    }
}

fn a_ready_object_module_must_say_who_writes_frames() {
    let (program, isa) =
        load(&program("loops.clif"), &TRIPLES[0].parse().unwrap(), Linking::Object);
    let wrap = || {
        let builder = ObjectBuilder::new(isa.clone(), "test", default_libcall_names()).unwrap();
        AlignedModule::new(ObjectModule::new(builder), policy("")).unwrap()
    };
    assert!(program.define(&mut wrap()).unwrap_err().to_string().contains("unwind_info(true)"));
    for writes in [false, true] {
        let mut module = wrap().unwind_info(writes);
        define(&program, &mut module);
        let object = module.finish().emit().unwrap();
        assert_eq!(
            object::File::parse(&*object).unwrap().section_by_name(".eh_frame").is_some(),
            writes
        );
    }
}

fn jit_addresses_hold_and_the_context_has_the_aligned_code() {
    let (program, inner) = jit(&crate::random::program(&mut crate::random::seeded(1), 20));
    let mut module = AlignedModule::new(inner, policy("-malign-loops=9 -malign-functions=6"))
        .unwrap()
        .with_detail(Detail::Blocks);
    let compiled = define(&program, &mut module);
    module.finalize_definitions().unwrap();
    let mut tops = 0;
    for ((index, code), function) in (0..).zip(&compiled).zip(&module.report().functions) {
        let address = module.get_finalized_function(FuncId::from_u32(index));
        assert_eq!((address.addr() % 64, address.addr() as u64), (0, function.address));
        assert!(!code.buffer.relocs().is_empty() || in_memory(address, code) == code.code_buffer());
        for top in function.blocks.iter().filter(|block| block.loop_end.is_some()) {
            assert_eq!((address.addr() + top.offset as usize) % 512, 0);
            tops += 1;
        }
    }
    assert!(tops > 10);
}

/// A function with every kind of metadata. Its `try_call` falls through into a loop.
const METADATA: &str = "
function %rich(i64, i64) -> i64 tail {
    ss0 = explicit_slot 8
    sig0 = (i64) -> i64 tail
    sig1 = () preserve_all
    fn0 = colocated %rich sig0
    fn1 = colocated patchable %hook sig1
block0(v0: i64, v1: i64):
    <1, ss0> call fn1()
    <2> v9 = call fn0(v1), stack_map=[i64 @ ss0+0]
    try_call fn0(v0), sig0, block1(ret0), [tag1: block3(exn0), default: block3(exn0)]
block1(v2: i64):
    <3> sequence_point
    v3 = load.i64 v2
    v4 = udiv v3, v9
    brif v4, block1(v4), block2
block2:
    return v3
block3(v5: i64):
    v6 = iadd v5, v1
    return v6
}
function %hook() preserve_all {
block0:
    return
}";

fn compile_rich(triple: &str) -> (OwnedTargetIsa, CompiledCode) {
    compile_with_lines(METADATA, triple)
}

fn compile_with_lines(text: &str, triple: &str) -> (OwnedTargetIsa, CompiledCode) {
    let (mut program, isa) = load(text, &triple.parse().unwrap(), Linking::Object);
    let isa = with_block_info(&*isa).unwrap();
    let mut function = program.functions.remove(0);
    let instructions: Vec<_> =
        function.layout.blocks().flat_map(|block| function.layout.block_insts(block)).collect();
    (100..)
        .zip(instructions)
        .for_each(|(line, inst)| function.set_srcloc(inst, SourceLoc::new(line)));
    function.collect_debug_info();
    let label = ValueLabelStart { from: ir::RelSourceLoc::new(0), label: ValueLabel::from_u32(0) };
    function
        .dfg
        .values_labels
        .as_mut()
        .unwrap()
        .insert(ir::Value::from_u32(9), ValueLabelAssignments::Starts(vec![label]));
    let mut context = Context::for_function(function);
    context.set_disasm(true);
    context.compile(&*isa, &mut Default::default()).unwrap();
    (isa, context.take_compiled_code().unwrap())
}

/// If this fails after an upgrade of Cranelift, see "Upgrading Cranelift" in the manual.
fn the_serialised_layout_is_the_one_that_we_mirror() {
    for triple in &TRIPLES[..2] {
        let (isa, mut expected) = compile_rich(triple);
        let mut code = expected.clone();
        // Only the alignment changes, so everything else makes the round trip as it is.
        Pass::new(&policy("-malign-functions=8 --strict"), &*isa)
            .unwrap()
            .run("rich", &mut code)
            .unwrap();
        expected.buffer.alignment = 256;
        assert_eq!(code, expected);
    }
}

/// Every offset in the metadata, through Cranelift's own accessors, and whether it is the
/// end of an instruction.
fn offsets(code: &CompiledCode) -> Vec<(&'static str, u32, bool)> {
    let buffer = &code.buffer;
    let handler = |handler: &Handler| match *handler {
        Handler::Tag(_, at) | Handler::Default(at) => Some(("handler", at, false)),
        Handler::Context(_) => None,
    };
    let mut all = Vec::new();
    all.extend(buffer.relocs().iter().map(|reloc| ("relocation", reloc.offset, false)));
    all.extend(buffer.traps().iter().map(|trap| ("trap", trap.offset, false)));
    all.extend(buffer.call_sites().map(|call| ("call", call.ret_addr, true)));
    all.extend(
        buffer.call_sites().flat_map(|call| call.exception_handlers.iter().filter_map(handler)),
    );
    all.extend(buffer.patchable_call_sites().map(|call| ("patchable", call.ret_addr, true)));
    all.extend(buffer.user_stack_maps().iter().map(|map| ("stack map", map.0, true)));
    all.extend(
        buffer
            .get_srclocs_sorted()
            .iter()
            .flat_map(|range| [("source", range.start, false), ("source", range.end, true)]),
    );
    all.extend(
        buffer
            .debug_tags()
            .map(|tags| ("debug tag", tags.offset, tags.pos == MachDebugTagPos::Post)),
    );
    all.extend(buffer.unwind_info.iter().map(|unwind| ("unwind", unwind.0, true)));
    all.extend(
        code.value_labels_ranges
            .values()
            .flatten()
            .flat_map(|range| [("value", range.start, false), ("value", range.end, false)]),
    );
    all.extend(code.bb_starts.iter().map(|&at| ("block", at, false)));
    all
}

fn metadata_follows_its_instruction() {
    for triple in &TRIPLES[..2] {
        let (isa, before) = compile_rich(triple);
        let mut pass = Pass::new(&policy("-align-all-blocks=7 --strict"), &*isa).unwrap();
        pass.set_detail(Detail::Pads);
        let mut after = before.clone();
        let pads = pass.run("rich", &mut after).unwrap().pads;
        assert!(pads.len() >= 3);
        // No branch changes size here, so an offset moves by the pads before it.
        let moved = |(kind, at, is_end): (&'static str, u32, bool)| {
            let touches_next = kind == "source" && offsets(&before).contains(&(kind, at, false));
            let passes =
                |at: u32, offset| at > offset || (at == offset && (!is_end || touches_next));
            (
                kind,
                pads.iter()
                    .fold(at, |at, pad| if passes(at, pad.offset) { at + pad.len } else { at }),
                is_end,
            )
        };
        let kinds: std::collections::BTreeSet<_> =
            offsets(&before).iter().map(|offset| offset.0).collect();
        assert_eq!(kinds.len(), 11, "{kinds:?}");
        // A source range takes in a pad between it and the next, and is split around one within it.
        let expected: Vec<_> = offsets(&before).into_iter().map(moved).collect();
        let is_split = |own @ &(kind, at, _): &_| {
            kind == "source"
                && !expected.contains(own)
                && pads.iter().any(|pad| [pad.offset, pad.offset + pad.len].contains(&at))
        };
        assert_eq!(
            offsets(&after).into_iter().filter(|it| !is_split(it)).collect::<Vec<_>>(),
            expected,
            "{triple}"
        );
    }
}

/// Each record is compared by the bytes that it stands on, with no help from the pass's own map.
fn metadata_follows_its_block() {
    let describe = |code: &CompiledCode| {
        let buffer = &code.buffer;
        let bytes = code.code_buffer();
        let line = |at: u32| {
            buffer
                .get_srclocs_sorted()
                .iter()
                .find(|it| (it.start..it.end).contains(&at))
                .map(|it| it.loc.bits())
        };
        let is_live = |at: u32| {
            code.value_labels_ranges.values().flatten().any(|it| (it.start..it.end).contains(&at))
        };
        let on = |(kind, at, is_end): (&'static str, u32, bool)| {
            let at = at - u32::from(is_end);
            (kind, bytes[at as usize], line(at), is_live(at))
        };
        let points = offsets(code)
            .into_iter()
            .filter(|(kind, ..)| !["source", "value", "block", "unwind"].contains(kind));
        let mut records: Vec<_> = points.map(on).collect();
        records.sort_unstable();
        assert!(
            buffer.traps().is_sorted_by_key(|it| it.offset)
                && buffer.call_sites().is_sorted_by_key(|it| it.ret_addr)
        );
        assert!(
            buffer.get_srclocs_sorted().is_sorted_by_key(|it| it.start)
                && code.bb_starts.is_sorted()
        );
        records
    };
    for triple in &TRIPLES[..2] {
        let text =
            METADATA.replace("<1, ss0> ", "").replace("<2> ", "").replace("<3> sequence_point", "");
        let (isa, before) = compile_with_lines(&text, triple);
        let is_moved = |seed: &u32| {
            let mut after = before.clone();
            Pass::new(&policy(&format!("-fshuffle-blocks={seed} --strict")), &*isa)
                .unwrap()
                .run("rich", &mut after)
                .unwrap();
            assert_eq!(describe(&after), describe(&before), "{triple} {seed}");
            after.code_buffer() != before.code_buffer()
        };
        assert!(
            (0..12).filter(is_moved).count() > 6 && describe(&before).iter().any(|record| record.3)
        );
    }
}

fn the_jit_keeps_exception_tables() {
    let (program, inner) = jit(METADATA);
    let mut module =
        AlignedModule::new(inner, policy("-align-all-blocks=6 -mshort-branches")).unwrap();
    let code = define(&program, &mut module).remove(0);
    module.finalize_definitions().unwrap();
    let start = module.get_finalized_function(FuncId::from_u32(0)).addr();
    let call = code.buffer.call_sites().find(|call| !call.exception_handlers.is_empty()).unwrap();
    let (base, table) =
        module.lookup_wasmtime_exception_data(start + call.ret_addr as usize).unwrap();
    let handlers: Vec<_> =
        table.lookup_pc(call.ret_addr).1.map(|handler| handler.handler_offset % 64).collect();
    assert_eq!((base, handlers), (start, vec![0, 0]));
}

fn a_function_that_cannot_be_lifted_keeps_its_bytes() {
    let (program, isa) =
        load(&program("features.clif"), &TRIPLES[0].parse().unwrap(), Linking::Object);
    let mut context = Context::for_function(program.functions[2].clone());
    let mut stock = context.compile(&*isa, &mut Default::default()).unwrap().clone();
    // With `cmovae` for the clamp's `cmovb`, the jump table has no certain end.
    let bytes = stock.buffer.data_mut();
    let clamp = bytes.windows(2).position(|it| it == [0x0f, 0x42]).unwrap();
    bytes[clamp + 1] = 0x43;
    let mut code = stock.clone();
    let report =
        Pass::new(&policy("-align-all-blocks=5"), &*isa).unwrap().run("table", &mut code).unwrap();
    assert!(report.skipped.unwrap().contains("jump table"));
    assert_eq!(code, stock);
    Pass::new(&policy("-fmin-function-alignment=64"), &*isa)
        .unwrap()
        .run("table", &mut code)
        .unwrap();
    assert_eq!((code.code_buffer(), code.buffer.alignment), (stock.code_buffer(), 64));
    let error = Pass::new(&policy("-align-all-blocks=5 --strict"), &*isa)
        .unwrap()
        .run("table", &mut code)
        .unwrap_err();
    assert!(error.to_string().starts_with("--strict: table cannot be aligned"));
}

fn a_loop_after_a_far_symbol_is_aligned() {
    let folder = Folder::new();
    folder.write(
        "far.clif",
        "set is_pic=false\nfunction %f(i64) -> i64 {\n gv0 = symbol %outside\nblock0(v0: i64):\n v1 = symbol_value.i64 gv0\n jump block1(v0)
         block1(v2: i64):\n v3 = isub v2, v1\n brif v3, block1(v3), block2\nblock2:\n return v1\n}",
    );
    folder.run(
        "codealign compile far.clif --target aarch64 -malign-loops=6 --strict --report r.json",
    );
    assert_eq!(folder.json("r.json")["by_function"][0]["loops"][0]["offset"], 64);
}

fn the_hosts_own_alignment_is_never_lowered() {
    let folder = Folder::new();
    folder.write(
        "wide.clif",
        format!("set log2_min_function_alignment=13\n{}", program("loops.clif")),
    );
    folder.run("codealign compile wide.clif --preset=fit --report r.json");
    assert_eq!(folder.json("r.json")["by_function"][1]["address"], 8192);
}

fn a_hosts_weights_reach_the_planner() {
    let (program, isa) =
        load(&program("loops.clif"), &TRIPLES[0].parse().unwrap(), Linking::Object);
    let stock = Context::for_function(program.functions[0].clone())
        .compile(&*isa, &mut Default::default())
        .unwrap()
        .clone();
    let mut pass = Pass::new(&policy("-ffit-loops"), &*isa).unwrap();
    pass.set_detail(Detail::Pads);
    pass.set_weights([(0, 0)]);
    // The weights are for one function only.
    let reasons =
        [(); 2].map(|()| pass.run("sum", &mut stock.clone()).unwrap().loop_decisions[0].reason);
    assert_eq!(reasons, [Reason::Cold, Reason::Moved]);
}

fn a_jit_aligns_in_batches() {
    // These are more than one batch holds.
    const FUNCTIONS: usize = 170;
    let target = codealign_driver::Target::host().unwrap();
    let flags = policy("--preset=fit");
    let text = crate::random::program(&mut crate::random::seeded(4), FUNCTIONS);
    let program = Program::parse(&text, &target).unwrap();
    let jit = |reads_code: bool| {
        let isa = program.settings[0].isa(&target, &flags, Linking::Jit).unwrap();
        let builder =
            cranelift_jit::JITBuilder::with_isa(isa, cranelift_module::default_libcall_names());
        let module =
            AlignedModule::new(cranelift_jit::JITModule::new(builder), flags.clone()).unwrap();
        let module = if reads_code { module } else { module.without_compiled_code() };
        let mut module = module.with_detail(codealign::Detail::Pads);
        program.define(&mut module).unwrap();
        module
    };
    let mut each = jit(true);
    let mut batched = jit(false);
    let placed = batched.report().functions.len();
    assert!((1..FUNCTIONS).contains(&placed), "{placed}");
    let [each_ran, batched_ran] = [&mut each, &mut batched].map(|module| {
        module.finalize_definitions().unwrap();
        let call = |function: &codealign::FunctionReport| {
            // SAFETY: each function of a random program takes three numbers, and returns one.
            let code: extern "C" fn(i64, i64, i64) -> i64 =
                unsafe { std::mem::transmute(function.address as usize) };
            (function.size, code(5, 7, 60))
        };
        module.report().functions.iter().map(call).collect::<Vec<_>>()
    });
    assert_eq!((each_ran.len(), &each_ran), (FUNCTIONS, &batched_ran));

    // A function that is defined twice is refused at once, and the module stays usable.
    let mut context = cranelift_codegen::Context::for_function(program.functions[0].clone());
    let defined = batched.define_function(cranelift_module::FuncId::from_u32(0), &mut context);
    let error = defined.unwrap_err();
    batched.finalize_definitions().unwrap();
    assert!(matches!(error, cranelift_module::ModuleError::DuplicateDefinition(_)), "{error}");
}

fn the_code_is_the_same_without_the_context() {
    for triple in &TRIPLES[..2] {
        let text = crate::support::program("features.clif")
            + &crate::random::program(&mut crate::random::seeded(3), 6);
        let target = triple.parse().unwrap();
        let flags = policy("--preset=fit -malign-jumps=4 --strict");
        let program = Program::parse(&text, &target).unwrap();
        let [full, bare] = [true, false].map(|reads_code| {
            let isa = program.settings[0].isa(&target, &flags, Linking::Object).unwrap();
            let builder = cranelift_object::ObjectBuilder::new(
                isa,
                "o",
                cranelift_module::default_libcall_names(),
            )
            .unwrap();
            let module = AlignedModule::packed(builder, flags.clone()).unwrap().unwind_info(false);
            let mut module = if reads_code { module } else { module.without_compiled_code() };
            program.define(&mut module).unwrap();
            module.finish().emit().unwrap()
        });
        assert!(full == bare, "{triple}");
    }
}
