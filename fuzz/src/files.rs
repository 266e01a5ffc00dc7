//! The readers of files.

use codealign_audit::{Audit, Grouping, Subject, chain, diff};
use codealign_bench::{Analysis, Samples};
use codealign_core::{Detail, Policy, Profile};

/// Any file is audited, followed, listed and re-padded, or refused.
pub fn binaries(data: &[u8]) {
    let policy: Policy =
        "-malign-functions=3 -malign-loops=5".parse().expect("the flags are valid");
    let subject = [Subject::from_bytes("fuzz".as_ref(), data.to_vec())];
    if let Ok(audit) = Audit::new(&subject, Detail::Blocks, None, |_, _| {}) {
        let total = audit.total();
        let in_sections: u64 = audit.sections.iter().map(|(section, _)| section.size()).sum();
        assert_eq!(total.totals.text_bytes, in_sections);
        audit.rows(Grouping::Function, 5);
        audit.crossings(5);
        let _ = audit.what_if("--preset=fit");
        assert!(diff::diff(&audit, &audit, 3).is_empty());
    }
    let _ = chain::follow(&subject, &policy, None, &|_| true);
    // Damage may show only to the checker, which then refuses the file. What it accepts must be final.
    if let Ok(once) = codealign_realign::realign(data, &policy) {
        let twice =
            codealign_realign::realign(&once.bytes, &policy).expect("its own output is sound");
        assert_eq!(twice.text_bytes, once.text_bytes);
    }
}

/// Any bytes are refused, or are a profile that is written as it is read. Chance would never get
/// past the checksum, so they are also tried as the records of a file whose header is right.
pub fn profiles(data: &[u8]) {
    use codealign_core::profile::stir;
    let body: Vec<_> =
        data.as_chunks::<8>().0.iter().skip(6).copied().map(u64::from_le_bytes).collect();
    let sum = |words: &[u64]| words.iter().copied().fold(0, stir);
    let magic = u64::from_le_bytes(*b"\x89caprof\n");
    let len = body.len() as u64;
    let keys = data.get(16).map_or(0, |&it| u64::from(it).min(len));
    let second = [magic, 2, keys, len - keys];
    let sealed =
        [vec![magic, 1, len, sum(&body)], [&second[..], &[sum(&second), sum(&body)]].concat()].map(
            |header| Vec::from_iter(header.iter().chain(&body).flat_map(|word| word.to_le_bytes())),
        );
    for profile in [data, &sealed[0], &sealed[1]].map(Profile::from_bytes).into_iter().flatten() {
        assert_eq!(
            Profile::from_bytes(&profile.to_bytes()).expect("what is written can be read"),
            profile
        );
        profile.summary();
    }
}

/// Any text is analysed, or refused.
pub fn samples(data: &[u8]) {
    if let Ok(samples) = Samples::load(&String::from_utf8_lossy(data)) {
        Analysis::new(&samples, true);
    }
}
