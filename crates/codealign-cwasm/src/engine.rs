//! The section that says which Wasmtime compiled a file, for what target, and with what settings.

use crate::Error;
use crate::release::{Release, ReleaseOptions, Tunable};
use codealign_core::{Arch, Boundary, OptLevel};
use serde::Deserialize;

#[derive(Debug)]
pub(crate) struct Engine {
    pub release: &'static Release,
    pub target: String,
    pub arch: Arch,
    pub opt_level: OptLevel,
    /// What Cranelift was told to align every function to.
    pub least_alignment: Boundary,
    pub honours_branch_hints: bool,
    /// Why its functions may use registers in ways that their convention does not say, if they may.
    pub keeps_moves: Option<&'static str>,
    /// Whether its code has loads that fault to interrupt it, and are then resumed.
    pub is_interrupted_by_faults: bool,
    /// Where in the section the settings for the address map and the symbols are.
    pub address_map_setting: usize,
    pub symbols_setting: Option<usize>,
}

#[derive(Deserialize)]
enum FlagValue<'a> {
    Enum(&'a str),
    Number(u8),
    Bool(bool),
}

/// What every release writes ahead of its tunables, and the first of those.
#[derive(Deserialize)]
struct Head<'a> {
    target: &'a str,
    #[serde(borrow)]
    shared_flags: Vec<(&'a str, FlagValue<'a>)>,
    _isa_flags: Vec<(&'a str, FlagValue<'a>)>,
    _collector: Option<u32>,
    _memory_sizes: [u64; 3],
}

impl Engine {
    pub fn read(section: &[u8], options: ReleaseOptions) -> Result<Self, Error> {
        let damaged = || Error::damaged("its engine section cannot be read");
        let [0, len, rest @ ..] = section else { return Err(damaged()) };
        let (version, rest) = rest.split_at_checked(usize::from(*len)).ok_or_else(damaged)?;
        let major = options.major_of(&String::from_utf8_lossy(version))?;
        let release = Release::of(major, options)?;
        let (head, rest) = postcard::take_from_bytes::<Head>(rest).map_err(|_| damaged())?;
        let arch = match head.target.split('-').next() {
            Some("x86_64" | "x86_64h") => Arch::X86_64,
            Some("aarch64") => Arch::Aarch64,
            _ if head.target.starts_with("pulley") => {
                return Err(Error::Unsupported("Pulley".into()));
            }
            _ => return Err(Error::Unsupported(head.target.escape_debug().to_string())),
        };
        let switches = Switches::read(section, section.len() - rest.len(), release).ok_or_else(|| {
            Error::damaged(format!(
                "its settings are not those of Wasmtime {}, so its code cannot be told from Winch's",
                release.major
            ))
        })?;
        if switches.is_winch {
            return Err(Error::Unsupported("Winch".into()));
        }
        let flag = |name: &str| {
            head.shared_flags.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
        };
        let opt_level = match flag("opt_level") {
            Some(FlagValue::Enum("none")) => OptLevel::None,
            Some(FlagValue::Enum("speed_and_size")) => OptLevel::Size,
            _ => OptLevel::Speed,
        };
        let least_alignment = match flag("log2_min_function_alignment") {
            Some(&FlagValue::Number(log2)) => {
                Boundary::from_log2(log2.into()).unwrap_or(Boundary::MAX)
            }
            _ => Boundary::NONE,
        };
        let is_on = |name| matches!(flag(name), Some(FlagValue::Bool(true)));
        let keeps_moves = if major > release.major {
            Some("the calling conventions of so new a release are not known")
        } else if is_on("enable_pinned_reg") {
            Some("the host has pinned a register")
        } else if is_on("enable_probestack")
            && !matches!(flag("probestack_strategy"), Some(FlagValue::Enum("inline")))
        {
            Some("the host calls a stack probe")
        } else if switches.is_interrupted_by_faults {
            Some("the host resumes code after a fault")
        } else {
            None
        };
        Ok(Self {
            release,
            keeps_moves,
            is_interrupted_by_faults: switches.is_interrupted_by_faults,
            target: head.target.to_owned(),
            arch,
            opt_level,
            least_alignment,
            honours_branch_hints: release.has(Tunable::BranchHinting)
                && is_last_tunable_on(section),
            address_map_setting: switches.address_map,
            symbols_setting: switches.symbols,
        })
    }
}

/// What we need of the run of switches among the tunables.
struct Switches {
    symbols: Option<usize>,
    address_map: usize,
    is_winch: bool,
    is_interrupted_by_faults: bool,
}

impl Switches {
    /// `start` is the offset of the first, which is for native debug information.
    fn read(section: &[u8], start: usize, release: &Release) -> Option<Self> {
        let count = |tunable| usize::from(release.has(tunable));
        let symbols = start + 1 + count(Tunable::DebugGuest);
        // Then come the parsing of the Wasm's DWARF, and fuel.
        let costs = symbols + count(Tunable::DebugSymbols) + 2;
        let epochs = match (release.operator_costs_len(), section.get(costs)?) {
            (None, _) => costs,
            (Some(len), 0) => costs + 1 + len,
            (Some(_), 1) => costs + 1,
            (Some(_), _) => return None,
        };
        // Three switches for memories and tables lie before the address map, and two more before Winch.
        let address_map = epochs + 1 + count(Tunable::MmuInterruption) + 3;
        let winch = address_map + 3;
        // After Winch come signals, copy-on-write memory and inlining, and then a size that is no switch.
        let mut switches = section.get(start..costs)?.iter().chain(section.get(epochs..winch + 3)?);
        switches.all(|&byte| byte <= 1).then(|| Self {
            symbols: release.has(Tunable::DebugSymbols).then_some(symbols),
            address_map,
            is_winch: section[winch] == 1,
            is_interrupted_by_faults: release.has(Tunable::MmuInterruption)
                && section[epochs + 1] == 1,
        })
    }
}

/// The section ends with the last tunable and one varint, the Wasm features.
fn is_last_tunable_on(section: &[u8]) -> bool {
    section.iter().rev().skip(1).find(|&&byte| byte < 0x80) == Some(&1)
}
