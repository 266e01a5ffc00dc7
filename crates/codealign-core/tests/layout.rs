//! Layout through the builder, and the checker's refusal of corrupted output.

use codealign_core::Arch::{Aarch64, X86_64};
use codealign_core::front_end::*;
use codealign_core::*;

const RET: &[u8] = &[0xc3];
const JNE: &[u8] = &[0x0f, 0x85, 0, 0, 0, 0];
const JMP: &[u8] = &[0xe9, 0, 0, 0, 0];
const CLC: u8 = 0xf8;

fn rules(arch: Arch, flags: &str) -> Rules {
    flags.parse::<Policy>().unwrap().resolve(arch, OptLevel::Speed).unwrap()
}

fn align(code: &Cfg, flags: &str, start: u64) -> Result<Aligned, Error> {
    Aligner::default().align(code, &rules(code.source.arch, flags), Start::At(start)).cloned()
}

/// x86-64 blocks of three bytes, each with an optional branch to a block.
fn graph(blocks: &[Option<(&[u8], usize)>]) -> (Cfg, Vec<u32>) {
    let mut function = Builder::new(X86_64);
    let labels: Vec<_> = blocks.iter().map(|_| function.label()).collect();
    let mut starts = Vec::new();
    for (block, &label) in blocks.iter().zip(&labels) {
        starts.push(function.offset());
        function.bind(label);
        function.code(&[CLC; 3]);
        match block {
            Some((branch, target)) => function.refer(branch, labels[*target]),
            None => function.code(RET),
        }
    }
    (function.finish().unwrap(), starts)
}

fn aligned_blocks(blocks: &[Option<(&[u8], usize)>], flags: &str) -> Vec<usize> {
    let (code, starts) = graph(blocks);
    let offsets = align(&code, flags, 0).unwrap().offsets;
    (1..blocks.len())
        .filter(|&block| offsets.start(starts[block]) != offsets.end(starts[block]))
        .collect()
}

#[test]
fn loops_come_from_dominance() {
    let loops = |blocks: &[_]| aligned_blocks(blocks, "-malign-loops=6");
    // A cold block that jumps back closes no loop.
    assert_eq!(loops(&[Some((JNE, 2)), None, Some((JMP, 1))]), [0; 0]);
    // Nor does a cycle with two entries.
    assert_eq!(loops(&[Some((JNE, 2)), Some((JNE, 3)), Some((JNE, 1)), None]), [0; 0]);
    // A loop entered at its bottom is aligned at its top.
    assert_eq!(loops(&[Some((JMP, 2)), Some((JNE, 3)), Some((JNE, 1)), None]), [1]);
    assert_eq!(
        loops(&[Some((JNE, 4)), Some((JNE, 4)), Some((JNE, 2)), Some((JNE, 1)), None]),
        [1, 2]
    );
}

#[test]
fn each_flag_reaches_its_own_blocks() {
    let diamond = [Some((JNE, 2)), Some((JMP, 3)), Some((JNE, 3)), None];
    assert_eq!(aligned_blocks(&diamond, "-malign-jumps=6"), [2]);
    assert_eq!(aligned_blocks(&diamond, "-align-all-nofallthru-blocks=6"), [2]);
    assert_eq!(aligned_blocks(&diamond, "-falign-labels=64"), [2, 3]);
    assert_eq!(aligned_blocks(&diamond, "-align-all-blocks=6"), [1, 2, 3]);
    assert_eq!(aligned_blocks(&diamond, "-align-all-blocks=6 -max-bytes-for-alignment=40"), [3]);
}

#[test]
fn a_branch_is_short_exactly_when_it_reaches() {
    for filler in 100..140 {
        let mut function = Builder::new(X86_64);
        let end = function.label();
        function.refer(JNE, end);
        function.code(&vec![CLC; filler]);
        function.bind(end);
        function.code(RET);
        let aligned =
            align(&function.finish().unwrap(), "-mshort-branches -falign-labels=8", 0).unwrap();
        let reaches = (2 + filler).next_multiple_of(8) - 2 <= 127;
        assert_eq!(aligned.bytes[0], if reaches { 0x75 } else { 0x0f }, "{filler}");
    }
}

#[test]
fn a_chain_of_forced_widenings_settles() {
    // Each branch just reaches over the next while that one is short; the last cannot reach.
    let count = 20_000;
    let mut function = Builder::new(X86_64);
    let labels: Vec<_> = (0..count).map(|_| function.label()).collect();
    for index in 0..=count {
        if let Some(&label) = labels.get(index) {
            function.refer(JNE, label);
        }
        function.code(&vec![CLC; if index == count { 99 } else { 25 }]);
        if index > 0 {
            function.bind(labels[index - 1]);
        }
        function.code(&[CLC; 73]);
    }
    function.code(RET);
    let code = function.finish().unwrap();
    assert!(align(&code, "-mshort-branches", 0).unwrap().bytes == code.source.bytes);
}

#[test]
fn prefalign_counts_the_bodys_own_padding() {
    let (code, _) = graph(&[Some((JMP, 1)), None]);
    let gap = |flags| align(&code, flags, 1).unwrap().gap.len();
    assert_eq!(gap("-prefalign=6"), 15);
    assert_eq!(gap("-prefalign=3"), 7);
    assert_eq!(gap("-prefalign=6 -malign-jumps=4"), 31);
    assert_eq!(gap("-falign-functions=64 -flimit-function-alignment"), 0);
}

#[test]
fn dead_pads_take_the_fill_and_live_ones_nops() {
    let (code, _) = graph(&[Some((JNE, 2)), Some((JMP, 2)), None]);
    let aligned = align(&code, "-align-all-blocks=4 --fill=ab", 14).unwrap();
    assert_eq!(aligned.gap, [0xab; 2]);
    assert_eq!(aligned.bytes[9..16], [0x0f, 0x1f, 0x80, 0, 0, 0, 0]);
    assert_eq!(aligned.bytes[24..32], [0xab; 8]);
}

#[test]
fn a_host_can_ask_for_any_boundary_skip_and_fill() {
    let lay_out = |request| {
        let mut function = Builder::new(X86_64);
        function.code(RET);
        function.align(request);
        function.code(RET);
        align(&function.finish().unwrap(), "", 0).unwrap().bytes
    };
    let eight = Request::new(Boundary::covering(8));
    assert_eq!(
        lay_out(eight.fill(Fill::pattern(&[1, 2]).unwrap())),
        [0xc3, 1, 2, 1, 2, 1, 2, 1, 0xc3]
    );
    assert_eq!(lay_out(eight.max_skip(7)).len(), 9);
    assert_eq!(lay_out(eight.max_skip(6)).len(), 2);
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn an_exclusive_loop_stays_whole() {
    // nop; ldaxr; cmp; b.ne out; stlxr; cbnz again; out: ret
    let bytes = words(&[
        0xd503_201f,
        0xc85f_fc01,
        0xeb02_003f,
        0x5400_0061,
        0xc803_fc04,
        0xb5ff_ff83,
        0xd65f_03c0,
    ]);
    let code = Cfg::of(Code { arch: Aarch64, bytes, ..Code::default() }).unwrap();
    let aligned = align(&code, "-align-all-blocks=6", 0).unwrap();
    assert_eq!(aligned.offsets.end(24) - aligned.offsets.start(4), 20);
    assert!(align(&code, "-malign-loops=6", 0).unwrap().pads.is_empty());
}

#[test]
fn a_literal_pushed_out_of_reach_is_an_error() {
    let mut function = Builder::new(Aarch64);
    let constant = function.label();
    function.refer(&words(&[0x5800_0000]), constant);
    for _ in 0..300 {
        let next = function.label();
        function.bind(next);
        function.code(&words(&[0x9100_0400]));
    }
    function.code(&words(&[0xd65f_03c0]));
    function.constants(constant, &[7; 8], Boundary::covering(8));
    let code = function.finish().unwrap();
    assert!(align(&code, "-align-all-blocks=11", 0).is_ok());
    assert_eq!(align(&code, "-align-all-blocks=12", 0).unwrap_err(), Error::OutOfReach(0));
}

#[test]
fn the_checker_refuses_corrupted_output() {
    let (code, starts) = graph(&[Some((JNE, 2)), Some((JMP, 2)), None]);
    let good = align(&code, "-align-all-blocks=4 --fill=trap", 0).unwrap();
    let mut checker = Checker::default();
    let mut judge = |corrupt: fn(&mut Aligned)| {
        let mut aligned = good.clone();
        corrupt(&mut aligned);
        checker.check(&code.source, &rules(X86_64, "-align-all-blocks=4"), &aligned, Start::At(0))
    };
    assert_eq!(judge(|aligned| aligned.bytes[5] += 1), Err(CheckError::WrongTarget(3)));
    assert_eq!(judge(|aligned| aligned.bytes[4] ^= 2), Err(CheckError::Changed(3)));
    assert_eq!(judge(|aligned| aligned.bytes[17] = 0xf9), Err(CheckError::Changed(9)));
    assert_eq!(judge(|aligned| aligned.bytes[9..16].fill(0xcc)), Err(CheckError::RunsIntoData(4)));
    assert_eq!(judge(|aligned| _ = aligned.bytes.pop()), Err(CheckError::Changed(17)));
    assert_eq!(
        judge(|aligned| aligned.alignment = Boundary::NONE),
        Err(CheckError::MissedBoundary(0))
    );
    assert_eq!(judge(|aligned| aligned.gap.push(0)), Err(CheckError::MissedBoundary(0)));
    assert_eq!(judge(|_| {}), Ok(()));

    let anchor =
        |new, side| checker.check_anchor(&code.source, &good, Anchor { old: starts[1], new, side });
    assert_eq!((anchor(16, Side::Start), anchor(9, Side::End)), (Ok(()), Ok(())));
    for (new, side) in [(9, Side::Start), (17, Side::Start), (16, Side::End)] {
        assert_eq!(anchor(new, side), Err(CheckError::MovedMetadata(starts[1])));
    }
}

#[test]
fn no_single_bit_of_live_code_can_change_unnoticed() {
    let (code, _) = graph(&[Some((JNE, 2)), Some((JNE, 1)), Some((JMP, 3)), None]);
    let good = align(&code, "-mshort-branches -malign-jumps=4 --fill=trap", 0).unwrap();
    let in_pad =
        |at: u32| good.pads.iter().any(|pad| (pad.offset..pad.offset + pad.len).contains(&at));
    Checker::default().check(&code.source, &rules(X86_64, ""), &good, Start::At(0)).unwrap();
    for bit in (0..good.bytes.len() * 8).filter(|bit| !in_pad(*bit as u32 / 8)) {
        let mut aligned = good.clone();
        aligned.bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(
            Checker::default()
                .check(&code.source, &rules(X86_64, ""), &aligned, Start::At(0))
                .is_err(),
            "bit {bit}"
        );
    }
}

#[test]
fn zeros_that_are_loaded_are_not_dropped_as_padding() {
    const LOAD: &[u8] = &[0x48, 0x8b, 0x05, 0, 0, 0, 0];
    let mut function = Builder::new(X86_64);
    let [zeros, vector, later] = [(); 3].map(|()| function.label());
    function.refer(LOAD, vector);
    function.code(&[CLC; 12]);
    function.refer(JMP, later);
    function.constants(zeros, &[0; 8], Boundary::covering(8));
    function.constants(vector, &[7; 16], Boundary::covering(16));
    function.bind(later);
    function.refer(LOAD, zeros);
    function.code(RET);
    let mut code = function.finish().unwrap();
    assert!(align(&code, "--preset=size", 0).is_ok());
    // As one pool, its first bytes look like the fill before the vector.
    code.source.data = vec![Data { range: 24..48, kind: DataKind::Constants }];
    assert_eq!(
        align(&Cfg::of(code.source).unwrap(), "--preset=size", 0).unwrap_err(),
        CheckError::WrongTarget(48).into()
    );
}
