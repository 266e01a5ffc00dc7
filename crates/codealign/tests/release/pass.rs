//! `Pass`, whose result goes back through Cranelift's serialised form.

use crate::{isa_for, policy, programs};
use codealign::Pass;
use codealign::crates::cranelift_codegen::ir::Function;
use codealign::crates::cranelift_codegen::isa::TargetIsa;
use codealign::crates::cranelift_codegen::{CompiledCode, Context};
use codealign::crates::cranelift_jit::{JITBuilder, JITModule};
use codealign::crates::cranelift_module::{Linkage, Module, default_libcall_names};
use std::collections::BTreeSet;

const TARGETS: [&str; 2] = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"];

fn compile(isa: &dyn TargetIsa, seed: u64) -> CompiledCode {
    let mut function = Function::new();
    function.signature = programs::signature(isa.default_call_conv());
    // A module knows the fields of a callee in its own release.
    let mut module = JITModule::new(JITBuilder::new(default_libcall_names()).unwrap());
    let callee = module.declare_function("g", Linkage::Local, &function.signature).unwrap();
    let callee = module.declare_func_in_func(callee, &mut function);
    programs::fill(&mut function, seed, Some(callee));
    let mut context = Context::for_function(function);
    context.set_disasm(true);
    context.compile(isa, &mut Default::default()).unwrap();
    context.take_compiled_code().unwrap()
}

/// The first bytes at each of `offsets`, in no order.
fn bytes_at(code: &CompiledCode, offsets: impl Iterator<Item = u32>) -> Vec<&[u8]> {
    let mut found: Vec<_> = offsets.map(|at| &code.code_buffer()[at as usize..][..2]).collect();
    found.sort_unstable();
    found
}

fn described(code: &CompiledCode) -> [Vec<&[u8]>; 3] {
    let buffer = &code.buffer;
    [
        bytes_at(code, buffer.traps().iter().map(|trap| trap.offset)),
        bytes_at(code, buffer.relocs().iter().map(|reloc| reloc.offset)),
        bytes_at(code, buffer.call_sites().map(|call| call.ret_addr - 4)),
    ]
}

fn locations(code: &CompiledCode) -> BTreeSet<String> {
    code.buffer.get_srclocs_sorted().iter().map(|range| format!("{:?}", range.loc)).collect()
}

#[test]
fn metadata_follows_its_instructions() {
    for target in TARGETS {
        let isa = isa_for(target.parse().unwrap(), &[]);
        let flags = "-align-all-blocks=5 -fshuffle-blocks=3 --strict";
        let mut pass = Pass::new(&policy(flags), &*isa).unwrap();
        let mut records = [0; 3];
        for seed in 0..12 {
            let stock = compile(&*isa, seed);
            let mut code = stock.clone();
            pass.run("f", &mut code).unwrap();
            assert_ne!(code.code_buffer(), stock.code_buffer());
            assert_eq!(described(&code), described(&stock), "{target} {seed}");
            assert_eq!(locations(&code), locations(&stock), "{target} {seed}");
            let [frames, stock_frames] =
                [&code, &stock].map(|it| it.create_unwind_info(&*isa).unwrap());
            assert!(frames.is_some() && stock_frames.is_some());
            (0..3).for_each(|kind| records[kind] += described(&stock)[kind].len());
        }
        assert!(records.iter().all(|&count| count > 0), "{records:?}");
    }
}

#[test]
fn a_new_alignment_changes_nothing_else() {
    for target in TARGETS {
        let isa = isa_for(target.parse().unwrap(), &[("machine_code_cfg_info", "true")]);
        let stock = compile(&*isa, 1);
        let mut code = stock.clone();
        let mut pass = Pass::new(&policy("-fmin-function-alignment=256"), &*isa).unwrap();
        pass.run("f", &mut code).unwrap();
        let [ours, theirs] = [&code, &stock].map(|it| format!("{it:#?}"));
        let changed: Vec<_> = ours.lines().zip(theirs.lines()).filter(|(a, b)| a != b).collect();
        assert!(
            matches!(changed[..], [(line, _)] if line.ends_with("alignment: 256,")),
            "{changed:?}"
        );
        assert_eq!(ours.lines().count(), theirs.lines().count());
    }
}

#[test]
fn the_listing_says_that_it_is_not_ours() {
    let isa = isa_for(TARGETS[0].parse().unwrap(), &[]);
    let stock = compile(&*isa, 0);
    let mut code = stock.clone();
    Pass::new(&policy("--preset=fit"), &*isa).unwrap().run("f", &mut code).unwrap();
    let (first, rest) = code.vcode.as_ref().unwrap().split_once('\n').unwrap();
    assert!(first.contains("before codealign"), "{first}");
    assert_eq!(Some(rest), stock.vcode.as_deref());
}

#[test]
#[cfg(all(feature = "cranelift-139", not(feature = "cranelift-135")))]
fn references_to_a_separate_pool_follow_their_instructions() {
    let isa = isa_for(TARGETS[0].parse().unwrap(), &[("separate_constant_pool", "true")]);
    let stock = compile(&*isa, 2);
    let mut code = stock.clone();
    let mut pass = Pass::new(&policy("-fshuffle-blocks=1 --strict"), &*isa).unwrap();
    pass.run("f", &mut code).unwrap();
    let references = |code: &CompiledCode| {
        let all = code.constants.as_ref().unwrap().refs.iter();
        let instruction = |at: u32| code.code_buffer()[at as usize - 3..at as usize + 4].to_vec();
        all.map(|it| (it.constant, instruction(it.offset))).collect::<BTreeSet<_>>()
    };
    assert!(!references(&stock).is_empty());
    assert_eq!(references(&code), references(&stock));
    assert_ne!(code.constants, stock.constants);
}

/// A loop that opens with a poll, across which one stack slot holds a reference.
#[cfg(all(feature = "cranelift-139", not(feature = "cranelift-135")))]
#[test]
fn a_poll_keeps_its_registers_and_its_stack_map() {
    use codealign::crates::cranelift_codegen::cursor::{Cursor, FuncCursor};
    use codealign::crates::cranelift_codegen::ir::types::I64;
    use codealign::crates::cranelift_codegen::ir::{
        InstBuilder, StackSlotData, StackSlotKind, TrapCode, UserStackMapEntry,
    };

    for target in TARGETS {
        let isa = isa_for(target.parse().unwrap(), &[]);
        let mut function = Function::new();
        function.signature =
            programs::signature(codealign::crates::cranelift_codegen::isa::CallConv::Tail);
        let slot =
            function.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, 8, 3));
        let [entry, top, exit] = [(); 3].map(|()| function.dfg.make_block());
        let [context, page] = [entry, top].map(|block| function.dfg.append_block_param(block, I64));
        let mut cursor = FuncCursor::new(&mut function);
        cursor.insert_block(entry);
        cursor.ins().jump(top, &[context.into()]);
        cursor.insert_block(top);
        let next = cursor.ins().interrupt_poll(page, context, TrapCode::unwrap_user(1));
        let poll = cursor.func.dfg.value_def(next).unwrap_inst();
        cursor
            .func
            .dfg
            .append_user_stack_map_entry(poll, UserStackMapEntry { ty: I64, slot, offset: 0 });
        cursor.ins().brif(next, top, &[next.into()], exit, &[]);
        cursor.insert_block(exit);
        cursor.ins().return_(&[next]);

        let mut context = Context::for_function(function);
        let stock = context.compile(&*isa, &mut Default::default()).unwrap().clone();
        for knows_function in [false, true] {
            let mut pass = Pass::new(&policy("--preset=speed -malign-loops=6"), &*isa).unwrap();
            if knows_function {
                pass.set_function(&context.func);
            }
            let mut code = stock.clone();
            let report = pass.run("f", &mut code).unwrap();
            assert_eq!(report.unelided.is_some(), target == TARGETS[0]);
            let [map, trap] = [code.buffer.user_stack_maps()[0].0, code.buffer.traps()[0].offset];
            assert_eq!([map, trap], [64; 2], "{target}");
        }
    }
}
