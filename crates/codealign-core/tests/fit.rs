//! Loop fitting: against brute force, and rule by rule.

use codealign_core::Arch::X86_64;
use codealign_core::*;
use rand::{Rng, SeedableRng};

const RET: &[u8] = &[0xc3];
const JNE: &[u8] = &[0x0f, 0x85, 0, 0, 0, 0];
const JMP: &[u8] = &[0xe9, 0, 0, 0, 0];
const CALL_RAX: &[u8] = &[0xff, 0xd0];
const CLC: u8 = 0xf8;

/// What a test function is made of.
#[derive(Clone, Copy, Debug)]
enum Part {
    /// Straight code of this size.
    Code(usize),
    /// A loop of this size, with a long branch.
    Loop(usize),
    /// A `jmp` to the next byte, so that nothing falls into what follows.
    Gap,
    /// A `jne` to the next byte.
    Branch,
    /// The host's count for what follows.
    Weight(u32),
}
use Part::*;

fn build(parts: &[Part]) -> Cfg {
    let mut function = Builder::new(X86_64);
    for &part in parts {
        let label = function.label();
        match part {
            Code(size) => function.code(&vec![CLC; size]),
            Loop(size) => {
                function.bind(label);
                function.code(&vec![CLC; size - JNE.len()]);
                function.refer(JNE, label);
            }
            Gap | Branch => {
                function.refer(if let Gap = part { JMP } else { JNE }, label);
                function.bind(label);
            }
            Weight(count) => function.weight(count),
        }
    }
    function.code(RET);
    function.finish().unwrap()
}

fn lay_out(code: &Cfg, flags: &str, start: Start) -> FunctionReport {
    let rules =
        flags.parse::<Policy>().unwrap().resolve(code.source.arch, OptLevel::Speed).unwrap();
    let mut aligner = Aligner::default();
    aligner.align(code, &rules, start).unwrap();
    aligner.report(Detail::Pads)
}

fn fit(parts: &[Part], flags: &str) -> FunctionReport {
    lay_out(&build(parts), flags, Start::At(0))
}

fn pads(report: &FunctionReport) -> Vec<(u32, u32, bool)> {
    report.pads.iter().map(|pad| (pad.offset, pad.len, pad.executed)).collect()
}

fn reasons(report: &FunctionReport) -> Vec<Reason> {
    report.loop_decisions.iter().map(|decision| decision.reason).collect()
}

/// The planner's prices outside any loop, in quarter bytes.
fn price(len: u32, runs: bool) -> u32 {
    if runs { 6 * len + 16 * len.div_ceil(11) } else { 4 * len }
}

/// The least cost of fitting every loop to 8-byte lines, by trying every pad at every place.
fn brute_force(parts: &[Part], address: u32, runs: bool) -> u32 {
    let Some((&part, rest)) = parts.split_first() else { return 0 };
    let after = |pad: u32| match part {
        Loop(size)
            if ((address + pad) % 8 + size as u32).div_ceil(8) > (size as u32).div_ceil(8) =>
        {
            None
        }
        Code(size) | Loop(size) => Some(brute_force(rest, address + pad + size as u32, true)),
        _ => Some(brute_force(rest, address + pad + JMP.len() as u32, false)),
    };
    let pads = if !runs || matches!(part, Loop(_)) { 0..8 } else { 0..1 };
    pads.filter_map(|pad| Some(price(pad, runs) + after(pad)?)).min().unwrap()
}

#[test]
fn the_planner_matches_brute_force() {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    for _ in 0..300 {
        let mut parts = vec![Code(rng.random_range(1..9))];
        for _ in 0..rng.random_range(1..5) {
            parts.push(if rng.random_bool(0.3) { Gap } else { Loop(rng.random_range(7..24)) });
            parts.push(Code(rng.random_range(1..9)));
        }
        let start = rng.random_range(1..9);
        let report = lay_out(&build(&parts), "-ffit-loops=8", Start::At(start.into()));
        let paid: u32 = report.pads.iter().map(|pad| price(pad.len, pad.executed)).sum();
        assert_eq!(
            paid + price(report.gap, false),
            brute_force(&parts, start, false),
            "{parts:?} at {start}"
        );
        assert!(
            reasons(&report).iter().all(|reason| matches!(reason, Reason::Fits | Reason::Moved))
        );
    }
}

#[test]
fn dead_bytes_come_first_then_long_branches_then_nops() {
    assert_eq!(pads(&fit(&[Code(56), Loop(20)], "-ffit-loops")), [(56, 8, true)]);
    assert_eq!(pads(&fit(&[Code(10), Gap, Code(41), Loop(20)], "-ffit-loops")), [(15, 8, false)]);
    let stretched =
        fit(&[Code(10), Branch, Branch, Code(42), Loop(20)], "-ffit-loops -mshort-branches");
    assert_eq!((pads(&stretched), stretched.loops[0].offset), (vec![], 64));
    let before = lay_out(&build(&[Code(50), Loop(20)]), "-ffit-loops", Start::At(6));
    assert_eq!((before.gap, pads(&before)), (8, vec![]));
}

#[test]
fn a_pad_goes_outside_the_outer_loop() {
    let mut function = Builder::new(X86_64);
    let [outer, inner] = [(); 2].map(|()| function.label());
    function.code(&[CLC; 40]);
    function.bind(outer);
    function.code(&[CLC; 16]);
    function.bind(inner);
    function.code(&[CLC; 14]);
    function.refer(JNE, inner);
    function.refer(JNE, outer);
    function.code(RET);
    let report = lay_out(&function.finish().unwrap(), "-ffit-loops", Start::At(0));
    assert_eq!(pads(&report), [(40, 8, true)]);
    assert_eq!(reasons(&report), [Reason::Outer, Reason::Moved]);
}

#[test]
fn each_loop_has_its_reason() {
    let parts =
        [Weight(1), Code(56), Weight(0), Loop(20), Weight(9), Loop(20), Loop(40), Loop(300)];
    let report = fit(&parts, "-ffit-loops");
    assert_eq!(reasons(&report), [Reason::Cold, Reason::Fits, Reason::Moved, Reason::TooLarge]);
    assert!(report.loops[0].crosses_needlessly(0));
}

#[test]
fn a_hidden_offset_gets_the_least_boundary_that_serves() {
    let boundary = |size| {
        let hidden = Start::Hidden;
        lay_out(&build(&[Code(2), Loop(size)]), "-ffit-loops", hidden).alignment.bytes()
    };
    assert_eq!([14, 30, 40].map(boundary), [16, 32, 64]);
}

#[test]
fn fitting_keeps_other_requests() {
    let report =
        fit(&[Code(40), Loop(20), Code(3), Gap, Loop(50)], "-ffit-loops -falign-loops=16:15:4");
    assert_eq!(report.loops.len(), 2);
    assert!(report.loops.iter().all(|found| found.offset % 4 == 0 && !found.crosses_needlessly(0)));
}

#[test]
fn the_preset_keeps_a_long_loops_hot_path_in_one_line() {
    // A loop of 150 bytes, whose header is all that every iteration runs.
    let mut function = Builder::new(X86_64);
    let top = function.label();
    let cases = [(); 4].map(|()| function.label());
    function.code(&[CLC; 50]);
    function.bind(top);
    function.code(&[CLC; 28]);
    function.indirect_jump(&[0xff, 0xe0], &cases);
    for case in cases {
        function.bind(case);
        function.code(&[CLC; 28]);
        function.refer(JMP, top);
    }
    let report = lay_out(&function.finish().unwrap(), "--preset=fit", Start::At(0));
    assert!((64..=128 - 30).contains(&report.loops[0].offset));
    assert_eq!(reasons(&report), [Reason::Weighed]);
}

#[test]
fn ryujit_pads_less_for_larger_loops() {
    for (before, size, expected) in [
        (20, 20, 12),
        // It fits its chunk as it is.
        (10, 20, 0),
        // 32 would take more than 15, and at 16 it is within the slack.
        (16, 20, 0),
        (13, 20, 3),
        (25, 60, 7),
        (24, 60, 8),
        (23, 60, 0),
        (30, 128, 2),
        (29, 128, 0),
        (31, 129, 0),
    ] {
        let report = fit(&[Code(before), Loop(size)], "--preset=ryujit");
        assert_eq!(report.loops[0].offset, (before + expected) as u32, "{size} bytes at {before}");
        assert_eq!(report.alignment.bytes(), 32);
    }
    assert_eq!(
        pads(&fit(&[Code(5), Gap, Code(10), Loop(20)], "--preset=ryujit")),
        [(10, 12, false)]
    );

    let mut calling = build(&[Code(20), Loop(20)]);
    calling.source.bytes[20..22].copy_from_slice(CALL_RAX);
    assert_eq!(reasons(&lay_out(&calling, "--preset=ryujit", Start::At(0))), [Reason::Calls]);
}
