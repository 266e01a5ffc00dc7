//! The lifters on any bytes, and the pass on any valid function.

use crate::policy::{self, ARCHES};
use arbitrary::{Result, Unstructured};
use codealign_core::arch::CounterAt;
use codealign_core::front_end::*;
use codealign_core::*;

/// Any bytes with any metadata are aligned or refused, by the core's front end and by Cranelift's.
pub fn lifters(data: &[u8]) {
    // Running out of data only ends a case early.
    let _ = try_lifters(Unstructured::new(data));
    let _ = crate::cranelift::lift(Unstructured::new(data));
}

fn try_lifters(mut data: Unstructured) -> Result<()> {
    let arch = *data.choose(&ARCHES)?;
    let policy: Policy = policy::valid(&mut data, arch)?.parse().expect("the flags are valid");
    let mut code = if data.arbitrary()? {
        function(&mut data, arch)?.source
    } else {
        Code { arch, ..Code::default() }
    };
    let rules = if data.arbitrary()? {
        code.irregularities = Irregularities {
            holds_padding: true,
            names_outside: true,
            resumes_after_traps: data.arbitrary()?,
        };
        policy.resolve_for_binary(arch)
    } else {
        policy.resolve(arch, OptLevel::Speed)
    };
    for _ in 0..data.int_in_range(0..=3)? {
        let at = data.int_in_range(0..=200)?;
        let other = data.int_in_range(0..=200)?;
        match data.int_in_range(0..=8)? {
            0 => code.relocations.push(at),
            1 | 2 => code.labels.push(at),
            3 => code.edges.push((at, other)),
            4 => code.exits.push(at),
            5 => code.whole.push(at..other),
            6 => code.requests.push((
                at,
                Request {
                    extent: Extent::Proportional(other),
                    ..Request::new(Boundary::covering(16))
                },
            )),
            7 => code.data.push(Data {
                range: at..other,
                kind: *data.choose(&[
                    DataKind::Constants,
                    DataKind::Table,
                    DataKind::Opaque,
                    DataKind::Padding,
                ])?,
            }),
            _ => code.bytes.get_mut(at as usize).into_iter().for_each(|byte| *byte = other as u8),
        }
    }
    if code.bytes.is_empty() {
        code.bytes = data.take_rest().to_vec();
    }
    let (mut aligner, Ok(cfg)) = (Aligner::default(), Cfg::of(code)) else { return Ok(()) };
    if aligner.align(&cfg, &rules.expect("the flags are valid"), Start::At(4)).is_ok() {
        aligner.report(Detail::Blocks);
    }
    Surveyor::default().survey(&cfg, Detail::Blocks);
    Ok(())
}

/// Any valid function is aligned under any policy, the checker accepts it, and each loop that
/// is said to fit does.
pub fn pass(data: &[u8]) {
    let _ = try_pass(Unstructured::new(data));
}

fn try_pass(mut data: Unstructured) -> Result<()> {
    let arch = *data.choose(&ARCHES)?;
    let flags = policy::valid(&mut data, arch)?;
    let mut policy: Policy = flags.parse().expect("the flags are valid");
    let offset = data.int_in_range(0..=40)? * 4;
    let is_hidden = data.arbitrary()?;
    let start = if is_hidden { Start::Hidden } else { Start::At(offset) };
    let spacer = data.int_in_range(0..=1)? * 20;
    let profiling = data.int_in_range(0..=3)?;
    let cfg = function(&mut data, arch)?;
    let mut aligner = Aligner::default();
    // The counts are often those of another function of that name, which pairs what it can.
    let older = if data.arbitrary()? { function(&mut data, arch)? } else { cfg.clone() };
    let code = &cfg.source;
    let space =
        |openings: &[Opening]| Some(Spacer { position: openings.first()?.position, bytes: spacer });
    let key = std::cell::Cell::new(None);
    let count = |own| {
        key.set(Some(own));
        CounterAt::Address(0x1000)
    };
    let extras = Extras {
        name: "f",
        identity: Some(profile::Identity { name: Some("f"), ..Default::default() }),
        counters: Some(&count),
        spacing: Some(&space),
        ..Extras::default()
    };
    if profiling == 0 && arch != Arch::Alpha {
        let counting =
            policy.clone().counting().resolve(arch, OptLevel::Speed).expect("the flags are valid");
        aligner
            .align_with(&older, &counting, start, extras)
            .unwrap_or_else(|error| panic!("{flags}, counting: {error}"));
        aligner.report(Detail::Blocks);
        let key = key.take().expect("it counts");
        let mut profile = Profile::default();
        let counts = (0..key.counters)
            .map(|_| Ok(data.arbitrary::<u64>()?.unbounded_shr(data.int_in_range(0..=90)?)));
        profile.add(&key, counts.collect::<Result<Vec<_>>>()?).expect("there is memory");
        policy = policy.with_profile(profile);
    }
    let rules = policy.resolve(arch, OptLevel::Speed).expect("the flags are valid");
    aligner
        .align_with(&cfg, &rules, start, extras)
        .unwrap_or_else(|error| panic!("{flags} at {start:?}: {error}"));

    let report = aligner.report(Detail::Blocks);
    let address = if is_hidden {
        offset.next_multiple_of(report.alignment.bytes().into())
    } else {
        offset + u64::from(report.gap)
    };
    let fits_cache_lines =
        rules.explanations().iter().any(|line| line.value.contains("64-byte lines"));
    // Other pads may lie within a loop, or stand in its way.
    let is_alone = rules.requests().iter().all(|request| request.setting.is_for_functions())
        && !flags.contains("32B")
        && !flags.contains("-malign-branch");
    for found in
        report.loops.iter().filter(|found| fits_cache_lines && found.crosses_needlessly(address))
    {
        let decision = report
            .loop_decisions
            .iter()
            .find(|it| (it.offset, it.span) == (found.offset, found.span));
        let reason = decision.expect("each loop has a decision").reason;
        let overlaps = |other: &&LoopDecision| {
            other.offset < found.offset + found.span
                && found.offset < other.offset + other.span
                && other.span <= LoopReport::MAX_SIZE
        };
        let is_entangled = report
            .loop_decisions
            .iter()
            .filter(overlaps)
            .filter(|it| it.reason != Reason::Outer)
            .count()
            > 1;
        let had_no_room = reason == Reason::NoRoom
            && (is_entangled
                || !is_alone
                || found.offset == 0
                || !code.data.is_empty()
                || !code.whole.is_empty());
        assert!(
            had_no_room || matches!(reason, Reason::Weighed | Reason::Cold),
            "{flags} at {start:?}: {found:?} is {reason:?}"
        );
    }
    Ok(())
}

/// A function of any graph, with tables, constants, weights and sequences that stay whole.
fn function(data: &mut Unstructured, arch: Arch) -> Result<Cfg> {
    let [plain, branch, jump, indirect, leave]: [&[u8]; 5] = match arch {
        Arch::X86_64 => {
            [&[0x39, 0xc3], &[0x0f, 0x85, 0, 0, 0, 0], &[0xe9, 0, 0, 0, 0], &[0xff, 0xe0], &[0xc3]]
        }
        Arch::Aarch64 => [
            &[0, 4, 0, 0x91],
            &[0, 0, 0, 0x36],
            &[0, 0, 0, 0x14],
            &[0, 0, 0x1f, 0xd6],
            &[0xc0, 3, 0x5f, 0xd6],
        ],
        Arch::Alpha => [
            &[1, 0x34, 0x20, 0x40],
            &[0, 0, 0x20, 0xf4],
            &[0, 0, 0xe0, 0xc3],
            &[0, 0, 0xe1, 0x6b],
            &[1, 0x80, 0xfa, 0x6b],
        ],
    };
    let mut function = Builder::new(arch);
    let labels: Vec<_> = (0..data.int_in_range(1..=40)?).map(|_| function.label()).collect();
    function.allow_reordering();
    let has_weights = data.ratio(1, 8)?;
    for (index, &label) in labels.iter().enumerate() {
        // Near targets make small loops, which are the ones that get moved.
        let nearby = &labels[index.saturating_sub(2)..(index + 3).min(labels.len())];
        let choices = if data.ratio(3, 4)? { nearby } else { &labels };
        let target = *data.choose(choices)?;
        let start = function.offset();
        function.bind(label);
        if has_weights {
            function.weight(data.int_in_range(0..=300)?);
        }
        function.code(&plain.repeat(data.int_in_range(0..=12)?));
        match data.int_in_range(0..=19)? {
            0..=9 => function.refer(branch, target),
            10..=13 => function.refer(jump, target),
            14 => function.code(leave),
            15 => {
                function.indirect_jump(indirect, &[]);
                function.table(&[target, labels[0]]);
            }
            16 => {
                function.refer(jump, target);
                let constant = function.label();
                function.constants(constant, &[7; 16], Boundary::covering(16));
            }
            17 => {
                function.refer(branch, target);
                function.code(plain);
                function.keep_whole(start..function.offset());
            }
            _ => function.code(plain),
        }
    }
    function.code(leave);
    let mut cfg = function.finish().expect("every label is bound and in reach");
    cfg.source.probes_from = Some(0);
    Ok(cfg)
}
