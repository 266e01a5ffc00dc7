//! Named sets of defaults.

use super::{Fitting, GccAlignment, Ordering, Peer};
use crate::arch::Arch;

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
    Speed,
}

/// What a preset gives on one target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Defaults {
    pub functions: GccAlignment,
    pub jumps: GccAlignment,
    pub loops: GccAlignment,
    pub short_branches: bool,
    pub fitting: Option<Fitting>,
    pub ordering: Option<Ordering>,
    pub elides_moves: bool,
    pub peer: Option<Peer>,
}

impl Preset {
    pub const NAMES: [(&str, Self); 9] = [
        ("stock", Self::Stock),
        ("gcc-2.95", Self::Gcc295),
        ("gcc", Self::Gcc),
        ("llvm", Self::Llvm),
        ("ryujit", Self::Ryujit),
        ("none", Self::None),
        ("size", Self::Size),
        ("fit", Self::Fit),
        ("speed", Self::Speed),
    ];

    /// `None` if the compiler that the preset follows has no such target.
    pub fn defaults(self, arch: Arch) -> Option<Defaults> {
        if self == Self::Speed {
            return Self::Fit.defaults(arch).map(|fit| Defaults { elides_moves: true, ..fit });
        }
        let plain = |bytes: [u32; 3]| bytes.map(GccAlignment::plain);
        let peer_defaults = &arch.target().peer_defaults;
        let [functions, jumps, loops] = match self {
            Self::Stock => plain(peer_defaults.stock),
            Self::Gcc295 => plain([32, 16, 16]),
            Self::Gcc => peer_defaults.gcc.map(GccAlignment),
            Self::Llvm => plain(peer_defaults.llvm?),
            Self::Ryujit => peer_defaults.ryujit_settles.map(|_| plain([1, 1, 1]))?,
            Self::None | Self::Size | Self::Fit | Self::Speed => plain([1, 1, 1]),
        };
        let peer = match self {
            Self::Gcc => Some(Peer::Gcc),
            Self::Llvm => Some(Peer::Llvm),
            _ => None,
        };
        let ordering = (self == Self::Fit).then_some(Ordering::ByWeight);
        let fitting = match self {
            Self::Ryujit => Some(Fitting::Adaptive),
            Self::Fit => Some(Fitting::Flow),
            _ => None,
        };
        let short_branches = matches!(self, Self::Size | Self::Fit);
        Some(Defaults {
            functions,
            jumps,
            loops,
            short_branches,
            fitting,
            ordering,
            elides_moves: false,
            peer,
        })
    }
}
