//! The reader and the writer of `.cwasm` files.

use codealign_cwasm::{Cwasm, Error, ReleaseOptions, rewrite};

/// Any bytes are refused, or are rewritten to a file that reads back as it was meant.
pub fn cwasm(data: &[u8]) {
    for flags in ["--preset=speed", "-fshuffle-blocks=1 -align-all-blocks=4"] {
        match rewrite(data, &flags.parse().expect("the flags are valid")) {
            Ok(rewritten) => {
                Cwasm::read(&rewritten.bytes, ReleaseOptions::default())
                    .expect("the output can be read");
            }
            Err(Error::ReadBack(fault)) => panic!("{flags}: {fault}"),
            Err(_) => return,
        }
    }
}
