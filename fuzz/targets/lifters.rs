//! Feeds `codealign_fuzz::lifters` from libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| codealign_fuzz::lifters(data));
