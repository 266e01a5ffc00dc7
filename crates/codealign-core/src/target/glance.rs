//! What an instruction looks like at a glance, for guessing and for recognising code. A wrong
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
    /// From this register.
    Copy(u8),
    Constant,
    AddConstant,
    Add,
    Mask,
    Shift,
    /// It makes a value of the flags.
    Select,
    /// It sets only the flags.
    Compare(Comparand),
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
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Glance {
    pub action: Action,
    /// The register that it writes, or that it compares. `None` for memory.
    pub register: Option<u8>,
    pub is_wide: bool,
}

impl Glance {
    pub const OTHER: Self = Self { action: Action::Other, register: None, is_wide: false };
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

/// How a target's instructions are glanced at.
pub(crate) struct Glancing {
    /// The instruction that these bytes start with.
    pub instruction: fn(&[u8]) -> Glance,
    /// A branch's condition, and the comparison if the branch makes that itself.
    pub branch: fn(super::Test) -> (Condition, Option<Glance>),
}
