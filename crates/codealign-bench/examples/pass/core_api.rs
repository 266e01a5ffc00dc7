//! The core API by itself, as another compiler would call it.

use anyhow::Result;
use codealign_core::{Aligner, Arch, Builder, Cfg, OptLevel, Policy, Start};
use std::time::{Duration, Instant};

/// An x86-64 function of `count` loops of mixed sizes, with straight code between them.
fn function(count: usize) -> Result<Cfg> {
    const ADD: &[u8] = &[0x48, 0x01, 0xf7];
    let mut function = Builder::new(Arch::X86_64);
    for index in 0..count {
        let top = function.label();
        function.code(&ADD.repeat(20 + index % 11));
        function.bind(top);
        function.code(&ADD.repeat(3 + index % 17));
        function.refer(&[0x0f, 0x85, 0, 0, 0, 0], top);
    }
    function.code(&[0xc3]);
    Ok(function.finish()?)
}

/// Prints the time for a tiny and a huge function under each of `policies`.
pub fn time(policies: &[Policy]) -> Result<()> {
    let mut aligner = Aligner::default();
    for count in [1, 50_000] {
        let code = function(count)?;
        print!("core API, {} bytes with {count} loops:", code.source.size());
        for policy in policies {
            let rules = policy.resolve(code.source.arch, OptLevel::Speed)?;
            let mut least = Duration::MAX;
            let began = Instant::now();
            while began.elapsed() < Duration::from_secs(1) {
                let began = Instant::now();
                aligner.align(&code, &rules, Start::At(1))?;
                least = least.min(began.elapsed());
            }
            print!(" {least:.1?}");
        }
        println!();
    }
    Ok(())
}
