//! The note in which our output says what made it.

use codealign_core::{Policy, Rules};
use std::fmt;

/// Wasmtime refuses a section that it does not know, unless its name starts like this one's.
pub(crate) const SECTION: &str = ".debug_codealign";

/// What laid a file out.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Provenance {
    /// The version of codealign.
    pub codealign: String,
    /// The policy's flags.
    pub policy: String,
    /// The names of the profile's files, with no folders, and a checksum of its counts.
    pub profile: Option<String>,
}

impl Provenance {
    pub(crate) fn new(policy: &Policy, rules: &Rules) -> Self {
        let profile = rules.any_profile().map(|profile| {
            let names = policy.guiding_profile_inputs().filter_map(|path| path.file_name());
            let mut words: Vec<_> = names.map(|name| name.display().to_string()).collect();
            words.push(format!("crc32:{:08x}", crc32fast::hash(&profile.to_bytes())));
            words.join(" ")
        });
        Self {
            codealign: env!("CARGO_PKG_VERSION").into(),
            policy: policy.flags().join(" "),
            profile,
        }
    }

    /// Each field ends with a zero, so that `readelf -p` shows them.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let fields = [&self.codealign, &self.policy].into_iter().chain(&self.profile);
        fields.flat_map(|field| field.bytes().chain([0])).collect()
    }

    pub(crate) fn from_bytes(section: &[u8]) -> Self {
        let text = String::from_utf8_lossy(section);
        let mut fields =
            text.split_terminator('\0').map(|field| field.replace(char::is_control, "?"));
        Self {
            codealign: fields.next().unwrap_or_default(),
            policy: fields.next().unwrap_or_default(),
            profile: fields.next(),
        }
    }
}

impl fmt::Display for Provenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "codealign {} under {}", self.codealign, self.policy)?;
        match &self.profile {
            Some(profile) => write!(f, ", with the profile {profile}"),
            None => Ok(()),
        }
    }
}
