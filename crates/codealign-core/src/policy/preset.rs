//! Named sets of defaults.

use super::GccAlignment;
use crate::Arch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Preset {
    Stock,
    Gcc295,
    Gcc,
    Llvm,
    None,
    Size,
}

/// What a preset gives on one target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Defaults {
    pub functions: GccAlignment,
    pub jumps: GccAlignment,
    pub loops: GccAlignment,
    pub short_branches: bool,
}

impl Preset {
    pub const NAMES: [(&str, Self); 6] = [
        ("stock", Self::Stock),
        ("gcc-2.95", Self::Gcc295),
        ("gcc", Self::Gcc),
        ("llvm", Self::Llvm),
        ("none", Self::None),
        ("size", Self::Size),
    ];

    /// `None` if the compiler that the preset follows has no such target.
    pub fn defaults(self, arch: Arch) -> Option<Defaults> {
        let plain = |bytes: [u32; 3]| bytes.map(GccAlignment::plain);
        let [functions, jumps, loops] = match (self, arch) {
            (Self::Gcc295, _) | (Self::Stock, Arch::Alpha) => plain([32, 16, 16]),
            (Self::Gcc, Arch::X86_64) => {
                [[16, 0, 0, 0], [16, 11, 8, 0], [16, 11, 8, 0]].map(GccAlignment)
            }
            (Self::Gcc, Arch::Aarch64) => {
                [[16, 12, 0, 0], [4, 0, 0, 0], [8, 0, 0, 0]].map(GccAlignment)
            }
            (Self::Gcc, Arch::Alpha) => plain([16, 16, 16]),
            (Self::Llvm, Arch::X86_64) => plain([16, 1, 16]),
            (Self::Llvm, Arch::Aarch64) => plain([4, 1, 1]),
            (Self::Llvm, Arch::Alpha) => return None,
            (Self::Stock | Self::None | Self::Size, _) => plain([1, 1, 1]),
        };
        Some(Defaults { functions, jumps, loops, short_branches: self == Self::Size })
    }
}
