//! Feeds `codealign_fuzz::profiles` from libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| codealign_fuzz::profiles(data));
