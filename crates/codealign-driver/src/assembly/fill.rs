//! The fill of `.prefalign`. LLVM's is one byte, written as an integer. We also take a pattern in pairs of hex digits.

use anyhow::{Result, anyhow};
use codealign_core::Fill;

/// The fill, and a warning if LLVM would read `text` as another.
pub(super) fn parse(text: &str) -> Result<(Fill, Option<String>)> {
    let integer = integer(text).and_then(|byte| Fill::pattern(&[byte]));
    match (text.parse::<Fill>(), integer) {
        (Ok(fill), Some(llvms)) if fill != llvms => {
            let warning = format!(
                ".prefalign takes `{text}` for bytes in hex, where LLVM would take it for the byte 0x{llvms}. \
                 Write a byte as 0xNN, which both read alike"
            );
            Ok((fill, Some(warning)))
        }
        (Ok(fill), _) | (Err(_), Some(fill)) => Ok((fill, None)),
        (Err(why), None) => {
            Err(anyhow!(".prefalign: `{text}` {why}, nor an integer from 0 to 255"))
        }
    }
}

fn integer(text: &str) -> Option<u8> {
    let text = text.to_ascii_lowercase();
    let prefixes = [("0x", 16), ("0b", 2), ("0", 8), ("", 10)];
    let (digits, radix) = prefixes.into_iter().find_map(|(prefix, radix)| {
        Some((text.strip_prefix(prefix).filter(|digits| !digits.is_empty())?, radix))
    })?;
    u8::from_str_radix(digits, radix).ok()
}
