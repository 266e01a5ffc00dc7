//! The features that the model's rules can ask about, and the names of their values.

/// A fact, and the names of its values.
#[derive(Clone, Copy, Debug)]
pub struct Feature {
    /// What the model's table calls it.
    pub name: &'static str,
    /// Its values.
    pub values: &'static [&'static str],
    /// Whether they rise, so that a rule takes a run of them.
    pub is_ordered: bool,
}

const fn kinds(name: &'static str, values: &'static [&'static str]) -> Feature {
    Feature { name, values, is_ordered: false }
}

const fn amounts(name: &'static str, values: &'static [&'static str]) -> Feature {
    Feature { name, values, is_ordered: true }
}

/// Declares a feature's values beside their names in the model's table, so that the two cannot get out of step.
macro_rules! values {
    ($(#[$doc:meta])* $name:ident { $($value:ident: $text:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(super) enum $name {
            $($value),+
        }

        impl $name {
            const NAMES: &[&str] = &[$($text),+];
        }
    };
}

values! {
    /// What the tested value is compared with.
    With {
        Unknown: "unknown",
        Zero: "zero",
        One: "one",
        MinusOne: "minus-one",
        Small: "small",
        Byte: "byte",
        Large: "large",
        Negative: "negative",
        Bit: "bit",
        Bits: "bits",
        Register: "register",
        Float: "float",
        FirstCase: "first-case",
        Case: "case",
    }
}

values! {
    /// What made the tested value.
    Value {
        EarlierBlock: "earlier",
        Call: "call",
        ByteLoad: "byte-load",
        Load: "load",
        Reload: "stack",
        AddConstant: "add-constant",
        Add: "add",
        Mask: "mask",
        Shift: "shift",
        Select: "select",
        Other: "other",
    }
}

values! {
    /// Where the branch's block lies.
    BlockKind {
        Entry: "entry",
        LoopHeader: "loop-header",
        Join: "join",
        AfterTest: "after-test",
        AfterTestOfSameValue: "after-same-test",
        Plain: "plain",
    }
}

values! {
    /// What a way does to the loop around its branch.
    InLoop {
        NoLoop: "none",
        Repeats: "repeats",
        Leaves: "leaves",
        Enters: "enters",
        Stays: "stays",
    }
}

values! {
    /// What a way comes to.
    WayEnd {
        Return: "return",
        Branch: "branch",
        Table: "table",
        NextIteration: "repeat",
        InnerLoop: "loop",
        OtherWay: "other-way",
        SameJoin: "same-join",
        Join: "join",
    }
}

values! {
    /// The calls that some code makes.
    Calls {
        None: "none",
        Direct: "direct",
        Indirect: "indirect",
    }
}

/// Each stands for the amounts from it up to the next.
pub(super) const POWERS: &[&str] = &["0", "1", "2", "4", "8", "16", "32", "64", "128", "256"];
const NO_YES: &[&str] = &["no", "yes"];
pub(super) const LENGTHS: &[&str] =
    &["0", "2", "4", "8", "16", "32", "64", "128", "256", "512", "1024", "2048", "4096"];

/// The features, in the order of [`Facts`]. Those that start with `other` are of the other way.
#[rustfmt::skip]
pub const FEATURES: [Feature; OF_BRANCH + 2 * OF_WAY] = [
    kinds("if", &["eq", "ne", "ult", "uge", "ugt", "ule", "slt", "sge", "sgt", "sle", "unusual", "usual"]),
    kinds("with", With::NAMES),
    kinds("value", Value::NAMES),
    kinds("block", BlockKind::NAMES),
    amounts("block-size", POWERS),
    kinds("block-calls", Calls::NAMES),
    amounts("block-stores", POWERS),
    amounts("depth", POWERS),
    amounts("loop-blocks", POWERS),
    amounts("loop-calls", POWERS),
    amounts("loop-exits", POWERS),
    kinds("loop", InLoop::NAMES),
    kinds("ends", WayEnd::NAMES),
    kinds("calls", Calls::NAMES),
    kinds("uses-value", NO_YES),
    amounts("size", POWERS),
    amounts("loads", POWERS),
    amounts("stores", POWERS),
    amounts("constants", POWERS),
    amounts("owns", POWERS),
    amounts("owns-calls", POWERS),
    amounts("to-return", POWERS),
    amounts("longest", LENGTHS),
    kinds("other-loop", InLoop::NAMES),
    kinds("other-ends", WayEnd::NAMES),
    kinds("other-calls", Calls::NAMES),
    kinds("other-uses-value", NO_YES),
    amounts("other-size", POWERS),
    amounts("other-loads", POWERS),
    amounts("other-stores", POWERS),
    amounts("other-constants", POWERS),
    amounts("other-owns", POWERS),
    amounts("other-owns-calls", POWERS),
    amounts("other-to-return", POWERS),
    amounts("other-longest", LENGTHS),
];
pub(super) const OF_BRANCH: usize = 11;
pub(super) const OF_WAY: usize = 12;

/// For each of [`FEATURES`], the index of its value for one way of a branch.
pub type Facts = [u8; FEATURES.len()];
