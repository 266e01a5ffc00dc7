//! Output that is written by hand to look right, and that the checker must refuse.

use CheckError::*;
use codealign_core::Arch::{Aarch64, Alpha, X86_64};
use codealign_core::arch::CounterAt;
use codealign_core::front_end::Fate::{Copied, Dropped, Rewritten};
use codealign_core::front_end::*;
use codealign_core::*;
use std::ops::Range;

const COUNT: &str = "-fprofile-generate=unused";
const NOP: u32 = 0xd503_201f;
const RET: u32 = 0xd65f_03c0;
const LDXR: u32 = 0xc85f_7c01;
const STXR: u32 = 0xc802_7c03;
/// `jne 1f; clc; ret; 1: stc; ret`.
const FORK: &[u8] = &[0x75, 2, 0xf8, 0xc3, 0xf9, 0xc3];

fn b(words: i32) -> u32 {
    0x1400_0000 | words as u32 & 0x3ff_ffff
}

fn cbnz(words: i32) -> u32 {
    0xb500_0001 | (words as u32 & 0x7ffff) << 5
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn code(arch: Arch, bytes: &[u8]) -> Code {
    Code { arch, bytes: bytes.to_vec(), probes_from: Some(0), ..Code::default() }
}

fn rules(arch: Arch, flags: &str) -> Rules {
    format!("--preset=none {flags}")
        .parse::<Policy>()
        .unwrap()
        .resolve(arch, OptLevel::Speed)
        .unwrap()
}

fn real(code: &Code, flags: &str) -> Result<Aligned, Error> {
    let extras = Extras {
        identity: Some(Default::default()),
        counters: Some(&|_| CounterAt::Relocated),
        ..Extras::default()
    };
    Aligner::default()
        .align_with(&Cfg::of(code.clone())?, &rules(code.arch, flags), Start::At(0), extras)
        .cloned()
}

fn shuffled_fork() -> Aligned {
    let shuffles =
        (0..).map(|seed| real(&code(X86_64, FORK), &format!("-fshuffle-blocks={seed}")).unwrap());
    shuffles.take(99).find(|it| it.offsets.start(4) < it.offsets.start(2)).unwrap()
}

/// Output whose offset map admits to moving and reordering.
fn claim(bytes: &[u8], segments: &[(Range<u32>, Range<u32>, Fate)]) -> Aligned {
    let segment = |(source, output, fate): &(Range<u32>, Range<u32>, Fate)| Segment {
        source: SourceOffset(source.start)..SourceOffset(source.end),
        output: OutputOffset(output.start)..OutputOffset(output.end),
        fate: *fate,
    };
    Aligned {
        bytes: bytes.to_vec(),
        segments: segments.iter().map(segment).collect(),
        alignment: Boundary::MAX,
        ..shuffled_fork()
    }
}

fn accept(code: &Code, flags: &str, aligned: &Aligned) -> Result<Checker, CheckError> {
    let mut checker = Checker::default();
    checker.check(code, &rules(code.arch, flags), aligned, Start::At(0)).map(|()| checker)
}

fn refusal(code: &Code, flags: &str, aligned: &Aligned) -> CheckError {
    accept(code, flags, aligned).unwrap_err()
}

#[test]
fn the_offset_map_and_the_order_are_not_taken_on_trust() {
    let fork = code(X86_64, FORK);
    let moved = shuffled_fork();
    assert!(matches!(
        refusal(&fork, "", &Aligned { offsets: OffsetMap::default(), ..moved.clone() }),
        MovedMetadata(_)
    ));
    assert_eq!(refusal(&Code { mobility: Mobility::Fixed, ..fork }, "", &moved), Reordered(4));
    let add = 0x4000_3400;
    let ret = 0x6bfa_8001;
    let swapped = claim(
        &words(&[0xf420_0001, ret, add, ret]),
        &[(0..4, 0..4, Rewritten), (12..16, 4..8, Copied), (4..12, 8..16, Copied)],
    );
    assert_eq!(
        refusal(&code(Alpha, &words(&[0xe420_0002, add, ret, ret])), "", &swapped),
        Reordered(12)
    );
}

#[test]
fn the_entry_stays_first() {
    let entry = words(&[0xd503_245f, RET]);
    assert_eq!(
        refusal(
            &code(Aarch64, &entry),
            "",
            &claim(&[words(&[NOP]), entry.clone()].concat(), &[(0..8, 4..12, Copied)])
        ),
        WrongTarget(0)
    );
    let body_first =
        claim(&[0xeb, 1, 0xc3, 0x55, 0xeb, 0xfc], &[(1..2, 2..3, Copied), (0..1, 3..4, Copied)]);
    assert_eq!(refusal(&code(X86_64, &[0x55, 0xc3]), "", &body_first), Reordered(1));
    let endbr64 = code(X86_64, &[0xf3, 0x0f, 0x1e, 0xfa, 0xc3]);
    assert_eq!(real(&endbr64, COUNT).unwrap_err(), WrongTarget(0).into());
}

#[test]
fn probes_must_be_asked_for_relocated_and_harmless() {
    let fork = code(X86_64, FORK);
    let good = real(&fork, COUNT).unwrap();
    assert_eq!(refusal(&fork, "", &good), Probes);
    assert_eq!(
        refusal(&fork, COUNT, &Aligned { counter_fields: Vec::new(), ..good.clone() }),
        Probes
    );
    let mut astray = good.clone();
    astray.counter_fields[0].offset += 1;
    assert_eq!(refusal(&fork, COUNT, &astray), Probes);
    assert_eq!(refusal(&Code { probes_from: None, ..fork }, COUNT, &good), WrongTarget(0));
    let store_first = code(Aarch64, &words(&[b(3), STXR, RET, LDXR, cbnz(-3), RET]));
    assert_eq!(real(&store_first, COUNT).unwrap_err(), Probes.into());
}

#[test]
fn nothing_hides_inside_a_whole_sequence() {
    let swap = code(Aarch64, &words(&[LDXR, cbnz(2), STXR, RET]));
    let in_a_branch = claim(
        &words(&[LDXR, cbnz(3), NOP, STXR, RET]),
        &[(0..4, 0..4, Copied), (4..8, 4..12, Rewritten), (8..16, 12..20, Copied)],
    );
    assert_eq!(refusal(&swap, "", &in_a_branch), SplitSequence(8));
    let skip = code(Aarch64, &words(&[LDXR, cbnz(2), 0x9100_0463, STXR, RET]));
    let detour = claim(
        &words(&[LDXR, cbnz(4), 0x9100_0463, STXR, RET, b(-2)]),
        &[(0..4, 0..4, Copied), (4..8, 4..8, Rewritten), (8..20, 8..20, Copied)],
    );
    assert_eq!(refusal(&skip, "", &detour), SplitSequence(12));
}

#[test]
fn dead_bytes_cannot_swallow_live_ones() {
    let in_a_jump = claim(
        &[0xeb, 1, 0xcc, 0xf8, 0xc3],
        &[(0..2, 0..2, Copied), (2..4, 2..4, Rewritten), (4..5, 4..5, Copied)],
    );
    assert_eq!(refusal(&code(X86_64, &[0xeb, 1, 0xeb, 0xf9, 0xc3]), "", &in_a_jump), Changed(2));
    let in_a_nop = claim(
        &[0xeb, 0, 0xc3],
        &[(0..2, 0..2, Rewritten), (6..7, 2..3, Copied), (2..6, 2..2, Dropped)],
    );
    assert_eq!(
        refusal(&code(X86_64, &[0xeb, 3, 0x0f, 0x1f, 0x40, 0xf9, 0xc3]), "", &in_a_nop),
        Changed(2)
    );
    let with_data = Code {
        data: vec![Data { range: 1..3, kind: DataKind::Opaque }],
        ..code(X86_64, &[0xc3, 0x90, 0x90])
    };
    assert_eq!(
        refusal(&with_data, "", &claim(&[0xc3], &[(0..1, 0..1, Copied), (1..3, 1..1, Dropped)])),
        Changed(1)
    );
}

#[test]
fn an_unknown_jump_or_distance_is_refused() {
    // A dispatch but for its scale of 8.
    let lookalike = [
        0x48, 0x8d, 5, 9, 0, 0, 0, 0x48, 0x63, 0x0c, 0xf8, 0x48, 0x01, 0xc8, 0xff, 0xe0, 4, 0, 0,
        0, 0xc3,
    ];
    assert_eq!(
        refusal(&code(X86_64, &lookalike), "", &claim(&lookalike, &[(0..21, 0..21, Copied)])),
        UnknownJump(14)
    );
    assert_eq!(
        real(&code(X86_64, &[0x67, 0x8b, 5, 1, 0, 0, 0, 0xc3]), "").unwrap_err(),
        Error::Undecodable(0)
    );
    let reads_pc = Code {
        labels: vec![8],
        ..code(Alpha, &words(&[0x4000_3400, 0xc020_0000, 0x4000_3400, 0x6bfa_8001]))
    };
    assert_eq!(real(&reads_pc, "-align-all-blocks=4").unwrap().offsets.start(8), 8);
}

#[test]
fn metadata_cannot_point_just_anywhere() {
    let source = code(X86_64, &[0xf8, 0xeb, 0, 0xc3, 0xc3]);
    let good = claim(
        &[0xf8, 0xc3, 0xc3],
        &[(0..1, 0..1, Copied), (3..5, 1..3, Copied), (1..3, 1..1, Dropped)],
    );
    let checker = accept(&source, "", &good).unwrap();
    let holds =
        |old, new, side| checker.check_anchor(&source, &good, Anchor { old, new, side }).is_ok();
    assert_eq!(
        [
            holds(3, 1, Side::End),
            holds(3, 99, Side::End),
            holds(3, 1, Side::Landing),
            holds(4, 2, Side::Landing)
        ],
        [true, false, true, false]
    );
    let tagged = |range: std::ops::Range<u32>, tag: char| codealign_core::front_end::Tagged {
        start: range.start,
        end: range.end,
        tag: tag.into(),
    };
    assert!(
        checker.check_ranges(&good, &[tagged(0..5, 'a')], &[tagged(0..3, 'a')]).is_ok()
            && checker.check_ranges(&good, &[tagged(0..5, 'a')], &[tagged(0..99, 'a')]).is_err()
    );
    assert!(
        checker.check_range(0..4, &[0..1, 1..2]).is_ok()
            && checker.check_range(0..4, &[0..1, 1..3]).is_err()
    );
}

#[test]
fn a_probe_stands_only_where_its_registers_are_free() {
    // `mov x16, #0x8000; ldr x0, [sp, x16]; ret`
    let code = code(Aarch64, &words(&[0xd290_0010, 0xf870_6be0, RET]));
    let good = real(&code, COUNT).unwrap();
    let probe = &good.bytes[..good.bytes.len() - 12];
    let len = good.bytes.len() as u32;
    let bytes = [&code.bytes[..4], probe, &code.bytes[4..]].concat();
    let counter_fields = good
        .counter_fields
        .iter()
        .map(|&it| codealign_core::CounterRelocation { offset: it.offset + 4, ..it })
        .collect();
    let claimed = claim(&bytes, &[(0..4, 0..4, Copied), (4..12, len - 8..len, Copied)]);
    assert_eq!(
        refusal(&code, COUNT, &Aligned { counter_fields, is_counting: true, ..claimed }),
        Probes
    );
}

#[test]
fn a_rewritten_branch_hides_no_probe_and_has_no_prefix() {
    let source = code(X86_64, &[0x75, 2, 0xf8, 0xc3, 0xf9, 0xc3]);
    let counting = real(&code(X86_64, &[0xc3]), COUNT).unwrap().bytes;
    let probe = &counting[..counting.len() - 1];
    let end = counting.len() as u32 + 1;
    let bytes = [&[0x75, end as u8], probe, &source.bytes[2..]].concat();
    let claimed = claim(&bytes, &[(0..2, 0..end, Rewritten), (2..6, end..end + 4, Copied)]);
    assert_eq!(refusal(&source, COUNT, &Aligned { is_counting: true, ..claimed }), Probes);
    let prefixed =
        claim(&[0xf8, 0x66, 0xeb, 0, 0xc3], &[(0..1, 0..1, Copied), (1..2, 4..5, Copied)]);
    assert_eq!(refusal(&code(X86_64, &[0xf8, 0xc3]), "", &prefixed), RunsIntoData(1));
}

/// `clc; lea rax, [table]; movsxd rcx, [rax + rdi * 4]; add rax, rcx; jmp rax`, its table, and three ways out.
fn switch(entries: [i32; 3]) -> Code {
    let dispatch =
        [0xf8, 0x48, 0x8d, 5, 9, 0, 0, 0, 0x48, 0x63, 0x0c, 0xb8, 0x48, 1, 0xc8, 0xff, 0xe0];
    let table = words(&entries.map(|target| (target - 17) as u32));
    let bytes = [&dispatch[..], &table, &[0xf8, 0xc3, 0xf9, 0xc3, 0xf5, 0xc3]].concat();
    Code { allows_case_tests: true, data: vec![table_at(17..29)], ..code(X86_64, &bytes) }
}

fn table_at(range: Range<u32>) -> Data {
    Data { range, kind: DataKind::Table }
}

/// A [`switch`] whose table is not stated, after `clamp`. Output that is the same is accepted only if that bounds it.
fn is_bounded_by(clamp: &[u8]) -> bool {
    let bytes = [clamp, &switch([29, 31, 33]).bytes[1..]].concat();
    let size = bytes.len() as u32;
    accept(&code(X86_64, &bytes), "", &claim(&bytes, &[(0..size, 0..size, Copied)])).is_ok()
}

#[test]
fn a_tables_length_must_follow_from_its_clamp() {
    let [mov_edi, mov_edx] = [0xbf, 0xba].map(|opcode| move |value: u8| [opcode, value, 0, 0, 0]);
    let cmp_esi_edi = [0x39, 0xfe];
    let cmp_esi_edx = [0x39, 0xd6];
    let cmovb_edi_esi = [0x0f, 0x42, 0xfe];
    let spill_rdx = [0x48, 0x89, 0x54, 0x24, 8];
    let reload_rdi = [0x48, 0x8b, 0x7c, 0x24, 8];
    assert!(is_bounded_by(&[&mov_edi(2)[..], &cmp_esi_edi, &cmovb_edi_esi].concat()));
    assert!(is_bounded_by(
        &[&mov_edx(2)[..], &spill_rdx, &cmp_esi_edx, &reload_rdi, &cmovb_edi_esi].concat()
    ));

    assert!(!is_bounded_by(&[0x90]));
    assert!(!is_bounded_by(&[&mov_edi(2)[..], &cmovb_edi_esi].concat()));
    assert!(!is_bounded_by(&[&mov_edi(2)[..], &mov_edx(9), &cmp_esi_edx, &cmovb_edi_esi].concat()));
    assert!(!is_bounded_by(&[&mov_edi(2)[..], &cmp_esi_edi, &cmovb_edi_esi, &reload_rdi].concat()));
    // The table would run into the code after it.
    assert!(!is_bounded_by(&[&mov_edi(3)[..], &cmp_esi_edi, &cmovb_edi_esi].concat()));
    // A branch goes past the constant.
    assert!(!is_bounded_by(&[&[0x74, 5][..], &mov_edi(2), &cmp_esi_edi, &cmovb_edi_esi].concat()));
}

/// Output in which `tests` stand for the dispatch and the table of a [`switch`].
fn replaced_by(tests: &[u8]) -> Aligned {
    let end = 1 + tests.len() as u32;
    claim(
        &[&[0xf8], tests, &[0xf8, 0xc3, 0xf9, 0xc3, 0xf5, 0xc3]].concat(),
        &[
            (0..1, 0..1, Copied),
            (29..35, end..end + 6, Copied),
            (1..17, 1..1, Dropped),
            (17..29, 1..1, Dropped),
        ],
    )
}

#[test]
fn tests_that_replace_a_table_must_cover_it() {
    let source = switch([29, 31, 33]);
    // `cmp rdi, 1; je second; cmp rdi, 2; je third`, and the first case falls through.
    let tests = [0x48, 0x83, 0xff, 1, 0x74, 8, 0x48, 0x83, 0xff, 2, 0x74, 4];
    let good = replaced_by(&tests);
    let checker = accept(&source, "", &good).unwrap();
    let lands =
        |old| checker.check_anchor(&source, &good, Anchor { old, new: 1, side: Side::Landing });
    assert_eq!(lands(8), Err(MovedMetadata(8)));

    assert_eq!(
        refusal(&source, "", &replaced_by(&[0x48, 0x83, 0xff, 1, 0x74, 2])),
        WrongTarget(17)
    );
    assert_eq!(refusal(&switch([31, 31, 33]), "", &good), WrongTarget(17));
    assert_eq!(
        refusal(&Code { allows_case_tests: false, ..source.clone() }, "", &good),
        WrongTarget(17)
    );
    // An endless loop through the table must not vanish.
    assert_eq!(refusal(&switch([1, 1, 1]), "", &replaced_by(&[])), WrongTarget(17));
    for entered in [
        Code { labels: vec![8], ..source.clone() },
        Code { edges: vec![(1, 12)], ..source.clone() },
        Code { edges: vec![(12, 29)], ..source.clone() },
        Code { relocations: vec![21], ..source.clone() },
        switch([29, 31, 15]),
    ] {
        assert_eq!(refusal(&entered, "", &good), Changed(1));
    }
}

#[test]
fn a_table_that_is_also_loaded_from_is_refused() {
    // `mov edx, [rip + entry 2]` would see that entry change, or go.
    let bytes = [&[0x8b, 0x15, 25, 0, 0, 0][..], &switch([29, 31, 33]).bytes].concat();
    let source = Code { bytes: bytes.clone(), data: vec![table_at(23..35)], ..switch([0; 3]) };
    let tests = [0x8b, 0x15, 13, 0, 0, 0, 0xf8, 0x48, 0x83, 0xff, 1, 0x74, 2];
    let claimed = claim(
        &[&tests[..], &bytes[35..], &bytes[31..35]].concat(),
        &[
            (0..7, 0..7, Copied),
            (35..41, 13..19, Copied),
            (31..35, 19..23, Copied),
            (7..23, 7..7, Dropped),
            (23..31, 7..7, Dropped),
        ],
    );
    assert_eq!(refusal(&source, "", &claimed), RunsIntoData(31));
}

#[test]
fn tests_of_cases_keep_their_boundaries() {
    // The `jne` of `cmp rdi, 1; jne +2; jmp second` crosses 32 bytes.
    let tests = [
        &[0x48, 0x83, 0xff, 2, 0x74, 32][..],
        &[0x90; 20],
        &[0x48, 0x83, 0xff, 1, 0x75, 2, 0xeb, 2],
    ]
    .concat();
    let source = switch([29, 31, 33]);
    let crossing = replaced_by(&tests);
    accept(&source, "", &crossing).unwrap();
    assert_eq!(refusal(&source, "-mbranches-within-32B-boundaries", &crossing), MissedBoundary(0));

    // One table leads to another, which spins. Its tests are put between two words.
    let dispatch = [0x1000_0081, 0xb8a0_5822, 0x8b02_0021, 0xd61f_0020];
    let spin = [-16i32 as u32; 2];
    let source = Code {
        allows_case_tests: true,
        data: vec![table_at(16..20), table_at(36..44)],
        ..code(Aarch64, &words(&[&dispatch[..], &[4], &dispatch, &spin].concat()))
    };
    let at = |offset: u32| {
        let tests = words(&[0x7100_001f, 0x54ff_ffe0, b(-2)]);
        let bytes = [words(&dispatch), words(&[offset - 16]), vec![0; offset as usize - 20], tests]
            .concat();
        let image = offset..offset;
        claim(
            &bytes,
            &[(0..20, 0..20, Copied), (20..36, image.clone(), Dropped), (36..44, image, Dropped)],
        )
    };
    accept(&source, "", &at(24)).unwrap();
    assert_eq!(refusal(&source, "", &at(22)), Changed(20));
}
