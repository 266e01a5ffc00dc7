//! Feeds `codealign_fuzz::binaries` from libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| codealign_fuzz::binaries(data));
