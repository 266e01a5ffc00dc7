//! Short seeded runs of each fuzz target. `CODEALIGN_FUZZ_SCALE=100` makes them that much longer.

use ar_archive_writer::{
    ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream,
};
use codealign_core::{Detail, Totals};
use codealign_driver::{Input, Target, compile};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::panic::RefUnwindSafe;
use std::path::Path;
use std::sync::Mutex;

fn run(
    cases: u64,
    target: impl Fn(&[u8]) + RefUnwindSafe,
    input: impl Fn(&mut ChaCha8Rng) -> Vec<u8>,
) {
    let scale = std::env::var("CODEALIGN_FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap());
    let fails = |&seed: &u64| {
        let data = input(&mut ChaCha8Rng::seed_from_u64(seed));
        std::panic::catch_unwind(|| target(&data)).is_err()
    };
    assert_eq!(
        (0..cases * scale).filter(fails).take(40).collect::<Vec<_>>(),
        [0; 0],
        "these seeds fail"
    );
}

fn noise(most: usize) -> impl Fn(&mut ChaCha8Rng) -> Vec<u8> {
    move |rng| (0..rng.random_range(0..most)).map(|_| rng.random()).collect()
}

/// One of `files`, with a few bytes replaced by some of `letters`, and now and then cut short.
fn damage(files: Vec<Vec<u8>>, letters: Vec<u8>) -> impl Fn(&mut ChaCha8Rng) -> Vec<u8> {
    move |rng| {
        let mut file = files.choose(rng).unwrap().clone();
        for _ in 0..rng.random_range(1..6) {
            let at = rng.random_range(0..file.len());
            let end = (at + *[1, 1, 1, 4, 8].choose(rng).unwrap()).min(file.len());
            file[at..end].fill(*letters.choose(rng).unwrap());
        }
        if rng.random_bool(0.05) {
            file.truncate(rng.random_range(0..file.len()));
        }
        file
    }
}

fn program(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/programs").join(name)
}

#[test]
fn flags() {
    run(3000, codealign_fuzz::flags, noise(30));
}

#[test]
fn lifters() {
    run(5000, codealign_fuzz::lifters, noise(200));
}

#[test]
fn pass() {
    run(3000, codealign_fuzz::pass, noise(400));
}

#[test]
fn binaries() {
    let object = |(name, target): (&str, &str)| {
        let input = Input::load(&program(name)).unwrap();
        let policy = "--preset=gcc-2.95".parse().unwrap();
        compile(&input, &target.parse().unwrap(), &policy, Detail::Sizes).unwrap().file
    };
    let mut files = [
        ("frames.clif", "alpha"),
        ("../filetests/table.clif", "alpha"),
        ("features.clif", "x86_64"),
        ("features.clif", "aarch64"),
        ("frames.clif", "x86_64-apple-darwin"),
        ("frames.clif", "x86_64-pc-windows-gnu"),
    ]
    .map(object)
    .to_vec();
    let mut archive = std::io::Cursor::new(Vec::new());
    let member = NewArchiveMember::new(files[0].clone(), &DEFAULT_OBJECT_READER, "frames.o".into());
    write_archive_to_stream(&mut archive, &[member], ArchiveKind::Gnu, false, None).unwrap();
    files.push(archive.into_inner());
    let extremes = [0, 1, 4, 0x7f, 0x80, 0xff].repeat(40);
    run(1500, codealign_fuzz::binaries, damage(files, (0..=255).chain(extremes).collect()));
}

#[test]
fn cwasm() {
    let compile = |(name, target, flags): (&str, &str, &str)| {
        let target = Target { wasmtime_flags: flags.into(), ..target.parse().unwrap() };
        compile(&Input::load(&program(name)).unwrap(), &target, &Default::default(), Detail::Sizes)
            .unwrap()
            .file
    };
    let files = [
        ("portable.wat", "x86_64", ""),
        ("portable.wat", "aarch64", "-D symbols=n"),
        ("runtime.wat", "x86_64-pc-windows-gnu", ""),
        ("runtime.wat", "aarch64-pc-windows-msvc", ""),
        ("runtime.wat", "x86_64", "-D debug-info=y"),
        ("adapters.wat", "x86_64", ""),
    ]
    .map(compile);
    // Most of such a file is the zeros that fill its pages, so the damage is aimed at the rest.
    let places = files
        .each_ref()
        .map(|file| Vec::from_iter((1..file.len()).filter(|&at| file[at] | file[at - 1] != 0)));
    run(1500, codealign_fuzz::cwasm, |rng| {
        let index = rng.random_range(0..files.len());
        let mut file = files[index].clone();
        for _ in 0..rng.random_range(1..4) {
            let at = *places[index].choose(rng).unwrap();
            file[at] = *[0, 1, 0x7f, 0x80, 0xff, file[at].wrapping_add(1), rng.random()]
                .choose(rng)
                .unwrap();
        }
        file
    });
}

#[test]
fn random_modules() {
    let trials = Mutex::new(Vec::new());
    let target = |data: &[u8]| {
        let trial = codealign_fuzz::wasm(data);
        trials.lock().unwrap().extend(trial);
    };
    // A zero ends a function.
    run(50, target, |rng| (0..40_000).map(|_| rng.random_range(1..=255)).collect());
    let trials = trials.into_inner().unwrap();
    let totals = trials.iter().fold(Totals::default(), |sum, it| sum + it.totals);
    let returns: usize = trials.iter().map(|it| it.returns).sum();
    println!("{} modules, in which {returns} calls returned: {totals:?}", trials.len());
    assert!(trials.len() >= 40 && returns >= trials.len());
    assert!(totals.elided_moves > 0 || !cfg!(target_arch = "x86_64"));
}

#[test]
fn profiles() {
    let saved =
        ["loops-1.profile", "loops-2.profile"].map(|name| std::fs::read(program(name)).unwrap());
    run(6000, codealign_fuzz::profiles, damage(saved.into(), vec![0, 0, 1, 2, 4, 5, 0x80, 0xff]));
}

#[test]
fn samples() {
    let saved = std::fs::read(program("samples-1.json")).unwrap();
    run(1000, codealign_fuzz::samples, damage(vec![saved], b"0019-e ,[]".to_vec()));
}
