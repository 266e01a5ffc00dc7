//! Feeds `codealign_fuzz::pass` from libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| codealign_fuzz::pass(data));
