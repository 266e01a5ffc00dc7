//! Named sets of defaults.

use super::GccAlignment;
use crate::Arch;
use crate::fit::Fitting;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Preset {
    Stock,
    Gcc295,
    Gcc,
    Llvm,
    Ryujit,
    None,
    Size,
    Fit,
}

/// What a preset gives on one target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Defaults {
    pub functions: GccAlignment,
    pub jumps: GccAlignment,
    pub loops: GccAlignment,
    pub short_branches: bool,
    pub fitting: Option<Fitting>,
}

impl Preset {
    pub const NAMES: [(&str, Self); 8] = [
        ("stock", Self::Stock),
        ("gcc-2.95", Self::Gcc295),
        ("gcc", Self::Gcc),
        ("llvm", Self::Llvm),
        ("ryujit", Self::Ryujit),
        ("none", Self::None),
        ("size", Self::Size),
        ("fit", Self::Fit),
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
            (Self::Llvm | Self::Ryujit, Arch::Alpha) => return None,
            (Self::Stock | Self::Ryujit | Self::None | Self::Size | Self::Fit, _) => {
                plain([1, 1, 1])
            }
        };
        let fitting = match self {
            Self::Ryujit => Some(Fitting::Adaptive),
            Self::Fit => Some(Fitting::Flow),
            _ => None,
        };
        let short_branches = matches!(self, Self::Size | Self::Fit);
        Some(Defaults { functions, jumps, loops, short_branches, fitting })
    }
}
