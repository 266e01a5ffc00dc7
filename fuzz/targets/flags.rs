//! Feeds `codealign_fuzz::flags` from libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| codealign_fuzz::flags(data));
