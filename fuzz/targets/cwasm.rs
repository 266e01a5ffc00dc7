//! Feeds `codealign_fuzz::cwasm` from libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| codealign_fuzz::cwasm(data));
