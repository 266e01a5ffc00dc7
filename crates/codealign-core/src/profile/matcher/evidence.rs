//! How surely a record is of a function, by its name and its code.

use crate::names;
use crate::profile::FunctionKey;

/// What the function in hand is known by.
#[derive(Clone, Copy)]
pub(super) struct Traits<'a> {
    pub name: Option<&'a str>,
    pub checksum: Option<u32>,
    /// `None` until it has been worked out.
    pub content: Option<u64>,
}

/// What a record has in common with a function. Of two, the greater is the surer: each field counts for more than
/// all those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Evidence {
    /// Its checksum or its content is the same. That comes before the name, which may have gone to another function.
    pub has_same_code: bool,
    /// Without the hashes that rustc adds.
    pub has_name: bool,
    /// Functions that differ only in long constants have one content, and two checksums.
    pub has_checksum: bool,
    /// The very symbol tells apart the instances of one generic function.
    pub has_symbol: bool,
}

impl Evidence {
    /// `None` if the record that has `key` has neither the name nor the code.
    pub fn of(function: Traits, key: &FunctionKey) -> Option<Self> {
        let names = function.name.zip(key.name.as_deref());
        let has_name =
            names.is_some_and(|(own, theirs)| names::steady(own) == names::steady(theirs));
        let has_checksum = function.checksum.is_some() && key.checksum == function.checksum;
        // With no decision to go by, many functions have one content, and another name then speaks against it.
        let is_telling = key.counters > 1 || has_name || names.is_none();
        let has_content =
            is_telling && function.content.is_some() && key.content == function.content;
        let evidence = Self {
            has_same_code: has_checksum || has_content,
            has_name,
            has_checksum,
            has_symbol: names.is_some_and(|(own, theirs)| own == theirs),
        };
        (evidence.has_same_code || has_name).then_some(evidence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GENERIC: [&str; 2] = ["_ZN1a1f17h0000000000000000E", "_ZN1a1f17h1111111111111111E"];

    fn evidence(
        name: Option<&str>,
        checksum: u32,
        content: u64,
        counters: u32,
    ) -> Option<Evidence> {
        let function = Traits { name: Some(GENERIC[0]), checksum: Some(1), content: Some(1) };
        let key = FunctionKey {
            name: name.map(Into::into),
            checksum: Some(checksum),
            content: Some(content),
            counters,
            ..FunctionKey::default()
        };
        Evidence::of(function, &key)
    }

    #[test]
    fn the_same_code_comes_before_the_same_name() {
        let [own, instance] = GENERIC.map(Some);
        let surest_first = [
            evidence(own, 1, 1, 3),
            evidence(instance, 1, 1, 3),
            evidence(own, 2, 1, 3),
            evidence(instance, 2, 1, 3),
            evidence(Some("other"), 1, 1, 3),
            evidence(Some("other"), 2, 1, 3),
            evidence(own, 2, 2, 3),
            evidence(instance, 2, 2, 3),
            evidence(Some("other"), 2, 2, 3),
        ];
        assert!(surest_first.array_windows().all(|[surer, other]| surer > other));
        assert_eq!(surest_first[8], None);
    }

    #[test]
    fn straight_code_under_another_name_is_no_evidence() {
        assert_eq!(evidence(Some("other"), 2, 1, 1), None);
        assert!(evidence(None, 2, 1, 1).is_some_and(|it| it.has_same_code));
    }
}
