//! Feeds `codealign_fuzz::samples` from libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| codealign_fuzz::samples(data));
