//! The readers of files.

use codealign_audit::{Audit, Grouping, Subject, chain, diff, realign};
use codealign_bench::{Analysis, Samples};
use codealign_core::{Detail, Policy};

/// Any file is audited, followed, listed and re-padded, or refused.
pub fn binaries(data: &[u8]) {
    let policy: Policy =
        "-malign-functions=3 -malign-loops=5".parse().expect("the flags are valid");
    let subject = [Subject::from_bytes("fuzz".as_ref(), data.to_vec())];
    if let Ok(audit) = Audit::new(&subject, Detail::Blocks, None, |_, _| {}) {
        let total = audit.total();
        assert_eq!(
            total.totals.text_bytes,
            total.code_bytes + total.data_bytes + total.totals.padding_bytes + total.unknown_bytes
        );
        audit.rows(Grouping::Function, 5);
        audit.crossings(5);
        let _ = audit.what_if("--preset=fit");
        assert!(diff::diff(&audit, &audit, 3).is_empty());
    }
    let _ = chain::follow(&subject, &policy, None, &|_| true);
    let _ = realign::realign(data, &policy);
}

/// Any text is analysed, or refused.
pub fn samples(data: &[u8]) {
    if let Ok(samples) = Samples::load(&String::from_utf8_lossy(data)) {
        Analysis::new(&samples, true);
    }
}
