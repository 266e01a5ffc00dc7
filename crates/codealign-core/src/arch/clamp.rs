//! The instructions with which Cranelift clamps the index of a jump table, and those that its register
//! allocator may put among them. Only the low 32 bits of each value matter here.

/// More instructions than this never lie between a table's constant and its dispatch.
pub(crate) const MOST_STEPS: usize = 64;

/// A place that holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Register(u8),
    /// By its offset from the stack pointer.
    Slot(i32),
}

/// What an index is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Immediate(u32),
    In(Holder),
}

/// What one such instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Constant {
        to: Holder,
        value: u32,
    },
    /// Replaces the bits of `mask`.
    Insert {
        to: Holder,
        mask: u32,
        bits: u32,
    },
    Copy {
        to: Holder,
        from: Holder,
    },
    /// Puts something there that is of no interest.
    Overwrite {
        to: Holder,
    },
    Compare(Limit),
    /// Takes an index that is below the limit, and otherwise the number of the last entry.
    ClampToLast {
        to: Holder,
        last: Holder,
    },
    /// Takes an index that is below the limit, and otherwise zero. Older releases do this on aarch64,
    /// after a branch to the default.
    ClampToFirst {
        to: Holder,
    },
    /// Changes no flag, general register or slot.
    Idle,
}

impl Step {
    pub fn destination(self) -> Option<Holder> {
        match self {
            Self::Constant { to, .. }
            | Self::Insert { to, .. }
            | Self::Copy { to, .. }
            | Self::Overwrite { to }
            | Self::ClampToLast { to, .. }
            | Self::ClampToFirst { to } => Some(to),
            Self::Compare(_) | Self::Idle => None,
        }
    }
}
