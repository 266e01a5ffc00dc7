//! The rough class of an instruction, for guessing and for recognising code. A wrong
//! answer here can cost speed, and nothing else.

/// What an instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Call,
    IndirectCall,
    /// To memory other than the stack.
    Store,
    ByteLoad,
    Load,
    /// From the stack.
    Reload,
    /// To the stack.
    Spill,
    Copy,
    Constant,
    AddConstant,
    Add,
    Mask,
    Shift,
    /// It makes a value of the flags.
    Select,
    /// It sets only the flags.
    Compare,
    Other,
}

/// What a value is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparand {
    Constant(i32),
    /// These of its bits are tested.
    Bits(u32),
    Register,
    Float,
    /// Entries of a jump table, in a test that we added: from the first on, or later ones.
    FirstCase,
    Case,
}

/// Stands where a register might, for memory or for nothing.
pub(crate) const NO_REGISTER: u8 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Class {
    pub action: Action,
    /// The register that it writes, or that it compares.
    pub register: u8,
    /// The register that it copies, if it is a copy.
    pub source: u8,
    /// A bit for each register that it may read.
    pub reads: u32,
}

impl Class {
    /// Whether it may call, or write to memory other than the stack.
    pub fn may_have_effect(self) -> bool {
        match self.action {
            Action::Call | Action::IndirectCall => true,
            Action::Spill | Action::Compare => false,
            _ => self.register == NO_REGISTER,
        }
    }
}

/// When a branch is taken. Each even value is the opposite of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Equal,
    NotEqual,
    Below,
    AboveOrEqual,
    Above,
    BelowOrEqual,
    Less,
    GreaterOrEqual,
    Greater,
    LessOrEqual,
    /// Overflow, or a NaN.
    Unusual,
    Usual,
}

/// What a conditional branch tests.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BranchClass {
    pub condition: Condition,
    /// The register and what it is compared with, if the branch compares by itself.
    pub comparison: Option<(u8, Comparand)>,
}

/// How a target's instructions are classified.
pub(crate) struct Classifier {
    /// What a whole [`Action::Compare`] instruction compares with.
    pub comparand: fn(&[u8]) -> Comparand,
    pub branch: fn(super::Test) -> BranchClass,
}
