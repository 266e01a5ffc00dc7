//! The checker refuses real output that is wrong in each way that the pass could err.

use crate::peers::instructions;
use crate::random;
use crate::support::{Suite, program};
use codealign::Arch::{self, Aarch64, Alpha, X86_64};
use codealign::{Detail, OptLevel, Pass, Policy, Rules, with_block_info};
use codealign_core::arch::{Decoder, Flow, Inst, Role};
use codealign_core::front_end::{DataKind, Fate};
use codealign_core::{Aligned, Aligner, Checker, Code, Fill, Start};
use codealign_driver::clif::{Linking, Program};
use cranelift_codegen::Context;
use std::collections::{BTreeMap, BTreeSet};

pub fn add(suite: &mut Suite) {
    for arch in [X86_64, Aarch64, Alpha] {
        suite.test(format!("mutations::each_error_is_caught::{arch}"), &[], move || {
            each_error_is_caught(arch)
        });
    }
    for arch in [X86_64, Aarch64] {
        suite.test(format!("mutations::a_wrong_case_test_is_caught::{arch}"), &[], move || {
            a_wrong_case_test_is_caught(arch)
        });
    }
}

fn rules(arch: Arch, flags: &str) -> Rules {
    flags.parse::<Policy>().unwrap().resolve(arch, OptLevel::Speed).unwrap()
}

/// Each function of some real programs, and its output under `flags`.
fn outputs(arch: Arch, flags: &str) -> Vec<(Code, Aligned)> {
    let target = arch.to_string().parse().unwrap();
    let features = if arch == Alpha { String::new() } else { program("features.clif") };
    let program =
        Program::parse(&(features + &random::program(&mut random::seeded(7), 5)), &target).unwrap();
    let isa = with_block_info(
        &*program.settings[0].isa(&target, &Policy::default(), Linking::Object).unwrap(),
    )
    .unwrap();
    let output = |function: &cranelift_codegen::ir::Function| {
        if arch == Alpha {
            let rules = rules(arch, flags);
            let cfg =
                codealign_alpha::Compiler::new(&*isa, &Default::default(), &rules, Detail::Sizes)
                    .blocks_of(function)
                    .unwrap();
            let aligned = Aligner::default().align(&cfg, &rules, Start::Hidden).unwrap().clone();
            return (cfg.source, aligned);
        }
        let mut code = Context::for_function(function.clone())
            .compile(&*isa, &mut Default::default())
            .unwrap()
            .clone();
        let mut pass = Pass::new(&format!("{flags} --strict").parse().unwrap(), &*isa).unwrap();
        pass.set_detail(Detail::Pads);
        pass.run("f", &mut code).unwrap();
        pass.last()
    };
    program.functions.iter().map(output).collect()
}

/// The instructions that were written anew or added, each with its offset.
fn new_instructions(arch: Arch, aligned: &Aligned) -> Vec<(usize, Inst)> {
    let copies: Vec<_> =
        aligned.segments.iter().filter(|it| it.fate == Fate::Copied).map(|it| &it.output).collect();
    let ends = copies.iter().skip(1).map(|next| next.start.0).chain([aligned.bytes.len() as u32]);
    let between = copies.iter().zip(ends).flat_map(|(copy, end)| {
        let start = copy.end.0 as usize;
        instructions(arch, &aligned.bytes[start..end as usize])
            .map(move |(at, inst)| (start + at as usize, inst))
    });
    between.collect()
}

/// The first instruction from `at` on that does something. Two ways that meet there are one.
fn destination(arch: Arch, bytes: &[u8], mut at: i64) -> i64 {
    for _ in 0..100 {
        match Decoder::new(arch, bytes).decode(at as u32) {
            Some(Inst { role: Role::Nop, len, .. }) => at += i64::from(len),
            Some(Inst { flow: Flow::Jump, operand: Some(operand), .. }) => at += operand.distance,
            _ => break,
        }
    }
    at
}

fn overwrite_with_nops(arch: Arch, bytes: &mut [u8]) {
    let mut nops = Vec::new();
    arch.write_fill(&mut nops, Fill::Nop, 0, bytes.len() as u32);
    bytes.copy_from_slice(&nops);
}

/// The output offsets of the instructions that control can reach. Cranelift leaves some jumps that it cannot.
fn reached(code: &Code, good: &Aligned) -> BTreeSet<usize> {
    let tables = good.data.iter().filter(|data| data.kind == DataKind::Table);
    let cases = tables.flat_map(|table| {
        table.range.clone().step_by(4).filter_map(|at| code.table_entry(table.range.start, at))
    });
    let roots = cases.chain(code.edges.iter().map(|edge| edge.1)).chain([0]);
    let mut pending: Vec<_> = roots.map(|at| good.offsets.start(at)).collect();
    let mut reached = BTreeSet::new();
    while let Some(at) = pending.pop() {
        let Some(inst) = Decoder::new(code.arch, &good.bytes).decode(at) else { continue };
        if !reached.insert(at as usize) {
            continue;
        }
        if inst.flow.falls_through() {
            pending.push(at + inst.len);
        }
        if let (Flow::Branch | Flow::Jump, Some(operand)) = (inst.flow, inst.operand) {
            pending.push(at.wrapping_add_signed(operand.distance as i32));
        }
    }
    reached
}

/// Wrong versions of `good`, each with the name of its error.
fn mutants(code: &Code, good: &Aligned) -> Vec<(&'static str, Aligned)> {
    let arch = code.arch;
    let mut mutants = Vec::new();
    let mut add = |error, change: &dyn Fn(&mut Aligned)| {
        let mut wrong = good.clone();
        change(&mut wrong);
        mutants.push((error, wrong));
    };
    let reached = reached(code, good);
    let branches = new_instructions(arch, good).into_iter().filter(|(at, _)| reached.contains(at));
    for (at, inst) in branches.filter(|(_, it)| matches!(it.flow, Flow::Branch | Flow::Jump)) {
        let operand = inst.operand.unwrap();
        let end = at + inst.len as usize;
        let taken = destination(arch, &good.bytes, at as i64 + operand.distance);
        if taken == destination(arch, &good.bytes, end as i64) {
            continue;
        }
        let lost = if inst.flow == Flow::Jump { "a lost jump" } else { "a lost branch" };
        add(lost, &|wrong| overwrite_with_nops(arch, &mut wrong.bytes[at..end]));
        add("a wrong target", &|wrong| {
            operand.field.patch(&mut wrong.bytes[at..end], inst.len.into()).unwrap()
        });
        let (byte, bit) = match arch {
            X86_64 => (usize::from(inst.len > 2), 1),
            Aarch64 => (if good.bytes[at + 3] == 0x54 { 0 } else { 3 }, 1),
            Alpha => (3, 0x10),
        };
        if inst.flow == Flow::Branch {
            add("a wrong sense", &|wrong| wrong.bytes[at + byte] ^= bit);
        }
    }
    for (index, segment) in
        good.segments.iter().enumerate().filter(|(_, it)| it.fate == Fate::Copied)
    {
        let output = segment.output.start.0 as usize..segment.output.end.0 as usize;
        if good.data.iter().any(|data| {
            data.kind == DataKind::Opaque && data.range.contains(&segment.source.start.0)
        }) {
            continue;
        }
        add("a block dropped", &|wrong| {
            overwrite_with_nops(arch, &mut wrong.bytes[output.clone()])
        });
        add("a block called padding", &|wrong| {
            overwrite_with_nops(arch, &mut wrong.bytes[output.clone()]);
            wrong.segments[index].fate = Fate::Dropped;
        });
        add("a block forgotten", &|wrong| _ = wrong.segments.remove(index));
        add("a block doubled", &|wrong| {
            let start = wrong.bytes.len() as u32;
            let mut copy = segment.clone();
            wrong.bytes.extend_from_within(output.clone());
            (copy.output.start.0, copy.output.end.0) = (start, start + output.len() as u32);
            wrong.segments.push(copy);
        });
    }
    for table in good.data.iter().filter(|data| data.kind == DataKind::Table) {
        let is_kept = good.offsets.ranges(table.range.clone()).next().is_some();
        if is_kept {
            for entry in table.range.clone().step_by(4) {
                let old = code.slice(entry..entry + 4);
                let at = good.offsets.start(entry) as usize;
                if good.bytes[at..at + 4] != *old {
                    add("a stale table entry", &|wrong| {
                        wrong.bytes[at..at + 4].copy_from_slice(old)
                    });
                }
            }
        }
    }
    mutants
}

fn each_error_is_caught(arch: Arch) {
    let orders = if arch == Alpha {
        ["", "--preset=fit"]
    } else {
        ["-fshuffle-blocks=2 -mshort-branches", "--preset=fit -freorder-blocks"]
    };
    let mut checker = Checker::default();
    let mut caught = BTreeMap::<_, u32>::new();
    for flags in orders.into_iter().chain(["-align-all-blocks=4"]) {
        let [own, demanding] =
            [flags, &format!("{flags} -falign-loops=512")].map(|flags| rules(arch, flags));
        let aligned_loops = outputs(arch, &format!("{flags} -falign-loops=512"));
        for ((code, mut good), (_, aligned)) in outputs(arch, flags).into_iter().zip(aligned_loops)
        {
            let has_loop = aligned.pads.iter().any(|pad| pad.setting == codealign::Setting::Loops);
            checker.check(&code, &own, &good, Start::Hidden).unwrap();
            for (error, wrong) in mutants(&code, &good) {
                assert!(
                    checker.check(&code, &own, &wrong, Start::Hidden).is_err(),
                    "{flags}: {error} was accepted"
                );
                *caught.entry(error).or_default() += 1;
            }
            // Each function that has a loop must be refused, and no other.
            good.alignment = codealign::Boundary::MAX;
            assert_eq!(
                checker.check(&code, &demanding, &good, Start::Hidden).is_err(),
                has_loop,
                "{flags}"
            );
            *caught.entry("a forgotten request").or_default() += u32::from(has_loop);
        }
    }
    // Alpha's tables lie outside its code, and their entries are checked as metadata.
    assert_eq!(
        caught.values().filter(|&&count| count >= 5).count(),
        if arch == Alpha { 9 } else { 10 },
        "{caught:?}"
    );
}

/// Each bit of each test of a case is flipped, ahead of a table and in place of one.
fn a_wrong_case_test_is_caught(arch: Arch) {
    let target = arch.to_string().parse().unwrap();
    let folder = crate::support::Folder::new();
    let mut flipped = 0;
    let long = [[0, 0], [2, 6], [3, 4]].map(|hot| (hot, crate::hot_cases::switch(hot)));
    let replaced = ([5, 6], crate::hot_cases::switch_of([5, 6], ""));
    for (hot, text) in long.into_iter().chain([replaced]) {
        folder.write("switch.clif", &text);
        let profile = folder.path(&format!("{}.profile", hot[0]));
        folder.run(&format!(
            "codealign run switch.clif --target {arch} -fprofile-generate={}",
            profile.display()
        ));
        let flags = format!("-fprofile-use={} --strict", profile.display());
        let program = Program::parse(&text, &target).unwrap();
        let isa = program.settings[0].isa(&target, &Policy::default(), Linking::Object).unwrap();
        let isa = with_block_info(&*isa).unwrap();
        let mut context = Context::for_function(program.functions[0].clone());
        let mut compiled = context.compile(&*isa, &mut Default::default()).unwrap().clone();
        let mut pass = Pass::new(&flags.parse().unwrap(), &*isa).unwrap();
        pass.run("f", &mut compiled).unwrap();
        let (code, good) = &pass.last();
        let rules = rules(arch, &flags);
        let mut checker = Checker::default();
        checker.check(code, &rules, good, Start::Hidden).unwrap();
        let forbidding = Code { allows_case_tests: false, ..code.clone() };
        assert!(checker.check(&forbidding, &rules, good, Start::Hidden).is_err());
        let entry = good.data.iter().find(|it| it.kind == DataKind::Table).unwrap().range.start;
        assert!(
            checker
                .check(
                    &Code { relocations: vec![entry], ..code.clone() },
                    &rules,
                    good,
                    Start::Hidden
                )
                .is_err()
        );
        let added = new_instructions(arch, good).into_iter().map(|(at, inst)| (at as u32, inst));
        let is_pad =
            |at| good.pads.iter().any(|pad| (pad.offset..pad.offset + pad.len).contains(&at));
        let added = added.filter(|&(at, inst)| inst.flow == Flow::Next && !is_pad(at));
        let mut accepted = 0;
        for (at, inst) in added {
            // A REX prefix has bits that say nothing.
            let skipped = u32::from(arch == X86_64);
            for bit in 8 * (at + skipped)..8 * (at + inst.len) {
                let mut wrong = good.clone();
                wrong.bytes[bit as usize / 8] ^= 1 << (bit % 8);
                accepted += u32::from(checker.check(code, &rules, &wrong, Start::Hidden).is_ok());
                flipped += 1;
            }
        }
        // A test of entries 3 and 4 is still right if it takes in only the first.
        assert!(accepted <= u32::from(hot == [3, 4]), "{hot:?}: {accepted}");
        for (error, wrong) in mutants(code, good) {
            assert!(
                checker.check(code, &rules, &wrong, Start::Hidden).is_err(),
                "{hot:?}: {error}"
            );
        }
    }
    assert!(flipped >= 100, "{flipped}");
}
